// Streams the microphone over the Vosk websocket, into a new transcript for each recording.
import { CONNECTION_LOST_ERROR } from "./api.js";
import { openMicrophone } from "./capture.js";
import { Transcript } from "./transcript.js";

const MAX_PENDING_MESSAGES = 125; // 10 s of audio.
const REPLY_TIMEOUT_MS = 30_000;

/** Dispatches "change" when `state` changes, and "level" when `level` does. */
export class Recorder extends EventTarget {
  state = "idle"; // Then "starting", "listening" and "finishing".
  level = 0;
  #abortController = null;
  #microphone = null;

  /** Records until `stop` or a failure. Throws if it cannot start; later errors go to the transcript. */
  async record(client, selection, transcriptList) {
    const abortController = (this.#abortController = new AbortController());
    const { signal } = abortController;
    this.#setState("starting");
    let microphone;
    try {
      await client.fetchModels(signal);
      microphone = await openMicrophone();
      signal.throwIfAborted();
      this.#microphone = microphone;
      const transcript = Object.assign(createTranscript(new Date()), { isLive: true, abortController });
      transcriptList.add([transcript]);
      this.#setState("listening");
      await this.#streamAudio(client.openSocket(selection), transcript, signal);
      const words = transcript.words.concat(transcript.partialWords);
      transcript.update({ words, partialWords: [], isLive: false, abortController: null });
      if (!words.length && !transcript.error) transcript.update({ error: "No speech was found." });
      if (!transcript.getVisibleWords().length && !transcript.error) transcriptList.remove(transcript);
    } finally {
      microphone?.close();
      if (this.#abortController === abortController) this.#setState("idle");
    }
  }

  /** Ends the capture. The recording finishes when the server has answered all the audio. Further calls do nothing. */
  stop() {
    if (this.state === "starting") {
      this.#abortController.abort();
      this.#setState("idle"); // A permission prompt cannot be cancelled, so `record` may still be waiting.
    } else if (this.state === "listening") {
      this.#microphone.port.postMessage("stop");
      this.#setState("finishing");
    }
  }

  #setState(state) {
    this.state = state;
    this.dispatchEvent(new Event("change"));
  }

  /** Resolves when the stream has ended, with any failure in `transcript.error`. */
  #streamAudio(socket, transcript, signal) {
    const { port, sampleRate, track, close: closeMicrophone } = this.#microphone;
    let pendingCount = 0;
    let replyTimer;
    let isEofSent = false;
    return new Promise((resolve) => {
      const finish = (error) => {
        clearTimeout(replyTimer);
        socket.onopen = socket.onmessage = socket.onclose = port.onmessage = track.onended = null;
        socket.close();
        if (error) transcript.update({ error });
        resolve();
      };
      const restartReplyTimer = () => {
        clearTimeout(replyTimer);
        replyTimer = setTimeout(finish, REPLY_TIMEOUT_MS, CONNECTION_LOST_ERROR);
      };
      const stopWithError = (error) => {
        if (this.state === "listening") transcript.update({ error });
        this.stop();
      };
      const sendBlock = ({ data: { pcm, isLast } }) => {
        if (pcm.length) socket.send(pcm);
        if (isLast) {
          socket.send(JSON.stringify({ eof: 1 }));
          isEofSent = true;
          closeMicrophone();
        } else if (++pendingCount > MAX_PENDING_MESSAGES) {
          stopWithError("The recording was stopped, because the connection or the server is slower than real time.");
        }
        this.level = Math.sqrt(pcm.reduce((peak, sample) => Math.max(peak, Math.abs(sample)), 0) / 32768);
        this.dispatchEvent(new Event("level"));
      };
      socket.onopen = () => {
        socket.send(JSON.stringify({ config: { sample_rate: sampleRate, partial_words: true } }));
        port.onmessage = sendBlock;
      };
      socket.onmessage = ({ data }) => {
        const reply = JSON.parse(data);
        pendingCount -= 1;
        restartReplyTimer();
        applyReply(transcript, reply);
        if (reply.error) finish(reply.error);
      };
      socket.onclose = ({ code }) => finish(code === 1000 && isEofSent ? "" : CONNECTION_LOST_ERROR);
      track.onended = () => stopWithError("The microphone was disconnected.");
      signal.addEventListener("abort", () => finish(""));
      restartReplyTimer();
    });
  }
}

function createTranscript(date) {
  const localTime = new Date(date - 60_000 * date.getTimezoneOffset()).toISOString().slice(0, 19);
  return new Transcript(`Recording at ${localTime.slice(11)}`, `recording-${localTime.replace(/[T:]/g, "-")}`);
}

/** A reply has final words, or partial words. One with neither leaves the words on screen as they are. */
function applyReply(transcript, { result, partial, partial_result: partialWords }) {
  if (result) transcript.update({ words: transcript.words.concat(result), partialWords: [] });
  else if (partialWords) transcript.update({ partialWords });
  else if (partial === "" && transcript.partialWords.length) transcript.update({ partialWords: [] });
}
