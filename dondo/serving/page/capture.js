// Opening the microphone, and connecting it to the AudioWorklet in microphone.js.

const MICROPHONE_ERRORS = {
  NotAllowedError: "The microphone is blocked. Allow it for this page in the browser's settings, and try again.",
  NotFoundError: "No microphone was found. Connect one, or choose a file.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

/** Returns `{port, sampleRate, track, close}`. The worklet's `port` queues audio until it has a message handler. */
export async function openMicrophone() {
  if (!navigator.mediaDevices) throw new Error("The microphone needs HTTPS, or a server on this computer.");
  const audio = { channelCount: 1, echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  const media = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    throw new Error(MICROPHONE_ERRORS[error.name] ?? `The microphone failed: ${error.message}`);
  });
  let context = new AudioContext({ sampleRate: 16000 });
  const close = () => {
    media.getTracks().forEach((track) => track.stop());
    if (context.state !== "closed") context.close();
  };
  try {
    let source;
    try {
      source = context.createMediaStreamSource(media);
    } catch { // Some browsers record only at the device's native sample rate.
      context.close();
      source = (context = new AudioContext()).createMediaStreamSource(media);
    }
    await context.audioWorklet.addModule("microphone.js");
    const node = new AudioWorkletNode(context, "microphone", { channelCount: 1, channelCountMode: "explicit" });
    source.connect(node).connect(context.destination);
    await context.resume();
    return { port: node.port, sampleRate: context.sampleRate, track: media.getTracks()[0], close };
  } catch (error) {
    close();
    throw new Error(`The microphone failed: ${error.message}`);
  }
}
