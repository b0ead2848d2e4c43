// The state of one recording or file. Its timestamps count from the start of that audio, and never shift.

const INTERRUPTED_ERROR = "The page was reloaded before this transcript was complete.";

export class Transcript extends EventTarget {
  words = []; // Final words, each `{word, start, end}` in seconds.
  partialWords = []; // The hypothesis for the utterance in progress.
  clearedUntilS = 0; // Words that start earlier are hidden, also when their final result arrives later.
  durationS = null;
  error = "";
  isLive = false;
  progress = null; // `{label, ratio}` while a file is queued or in progress. `ratio` is null if it is unknown.
  abortController = null; // Set while a recording or upload writes to this transcript.
  retry = null; // A function that repeats a failed upload.

  /** `fileStem` names the saved files. */
  constructor(title, fileStem) {
    super();
    Object.assign(this, { title, fileStem });
  }

  static fromJSON({ title, fileStem, words, durationS, error }) {
    const parsedWords = words.map(([word, start, end]) => ({ word, start, end }));
    return Object.assign(new Transcript(title, fileStem), { words: parsedWords, durationS, error });
  }

  toJSON() {
    const { title, fileStem, durationS } = this;
    const words = this.getVisibleWords().map(({ word, start, end }) => [word, start, end]);
    return { title, fileStem, words, durationS, error: this.abortController ? INTERRUPTED_ERROR : this.error };
  }

  update(changes) {
    Object.assign(this, changes);
    this.dispatchEvent(new Event("change"));
  }

  /** Returns the words on screen, by default with the partial hypothesis. */
  getVisibleWords({ includePartial = true } = {}) {
    const words = includePartial ? this.words.concat(this.partialWords) : this.words;
    return words.filter(({ start }) => start >= this.clearedUntilS);
  }
}
