// Transcribes files one at a time, each into its own transcript.
import { Transcript } from "./transcript.js";

export class Uploader {
  #queue = Promise.resolve();

  /** `getClient` returns the current `ApiClient`, which changes when the user signs in again. */
  constructor(getClient) {
    this.getClient = getClient;
  }

  /** Queues `file`, and returns its transcript. `selection` is `{model, language}`. */
  addFile(file, selection) {
    const transcript = new Transcript(file.name, file.name.replace(/(.)\.[^.]*$/, "$1"));
    this.#enqueue(file, selection, transcript);
    return transcript;
  }

  #enqueue(file, selection, transcript) {
    const abortController = new AbortController();
    const { signal } = abortController;
    const finish = (changes) => transcript.update({ progress: null, abortController: null, ...changes });
    const retry = () => this.#enqueue(file, selection, transcript);
    transcript.update({ progress: { label: "Queued", ratio: 0 }, error: "", retry: null, abortController });
    signal.addEventListener("abort", () => finish({ error: "The transcription was cancelled.", retry }));
    this.#queue = this.#queue.then(async () => {
      try {
        const { words, duration_s: durationS } = await this.#transcribeFile(file, selection, transcript, signal);
        finish({ words, durationS, error: words.length ? "" : "No speech was found." });
      } catch (error) {
        // The server uses "The upload" in place of a file name, also in mid-sentence.
        if (!signal.aborted) finish({ error: error.message.replace("decode The upload", "decode the file"), retry });
      }
    });
  }

  async #transcribeFile(file, selection, transcript, signal) {
    signal.throwIfAborted();
    const client = this.getClient();
    const [{ max_upload_mb: maxMegabytes }] = await client.fetchModels(signal);
    await checkFile(file, maxMegabytes);
    signal.throwIfAborted();
    let words = []; // After Retry, the earlier attempt's words stay on screen until the server answers.
    const onUploadProgress = (ratio) => {
      const progress = ratio < 1 ? { label: "Uploading", ratio } : { label: "Transcribing", ratio: null };
      transcript.update({ progress });
    };
    const onDelta = (delta) => {
      words = words.concat(delta.words);
      const ratio = delta.duration_s ? delta.processed_s / delta.duration_s : null;
      transcript.update({ words, progress: { label: "Transcribing", ratio } });
    };
    onUploadProgress(0);
    return client.transcribeFile(file, selection, { signal, onUploadProgress, onDelta });
  }
}

async function checkFile(file, maxMegabytes) {
  if (file.size > maxMegabytes * 1e6) {
    throw new Error(`The file is over the server's limit of ${maxMegabytes} MB. Compress or split it.`);
  }
  // An upload of an unreadable file fails like a lost connection.
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error("The file cannot be read. If it is a directory, drop the files that it contains.");
  });
}
