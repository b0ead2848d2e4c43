// Replaces the microphone's worklet, so that a test supplies exact samples, faster than real time.
window.AudioWorkletNode = class extends GainNode {
  constructor(context) {
    super(context, { gain: 0 });
    const { port1, port2 } = new MessageChannel();
    this.port = port1;
    port2.onmessage = () => port2.postMessage({ pcm: new Int16Array(), isLast: true });
    window.postAudio = (base64, blockSize) => {
      const samples = new Int16Array(Uint8Array.from(atob(base64), (character) => character.charCodeAt()).buffer);
      for (let offset = 0; offset < samples.length; offset += blockSize) {
        port2.postMessage({ pcm: samples.slice(offset, offset + blockSize), isLast: false });
      }
    };
  }
};
