// An AudioWorklet that posts `{pcm, isLast}`, with 16-bit samples in blocks of 80 ms. Any message stops it.
registerProcessor("microphone", class extends AudioWorkletProcessor {
  blockSize = Math.round(sampleRate * 0.08);
  buffer = [];
  isStopped = false;

  constructor() {
    super();
    this.port.onmessage = () => {
      this.isStopped = true;
      this.postBlock();
    };
  }

  process([[samples]]) {
    if (this.isStopped) return false;
    for (const sample of samples ?? []) {
      this.buffer.push(Math.max(-32768, Math.min(32767, Math.round(sample * 32768))));
      if (this.buffer.length === this.blockSize) this.postBlock();
    }
    return true;
  }

  postBlock() {
    this.port.postMessage({ pcm: Int16Array.from(this.buffer.splice(0)), isLast: this.isStopped });
  }
});
