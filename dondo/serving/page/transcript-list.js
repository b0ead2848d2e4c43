// The list of transcripts: adding, clearing with undo, and keeping them in storage.
import { copyWithStatus, createCard, renderCard } from "./card.js";
import { addClickHandler, getElement, showError, showStatus } from "./dom.js";
import { listKeys, loadValue, removeValue, saveValue } from "./storage.js";
import { Transcript } from "./transcript.js";

const KEY_PREFIX = "transcript:";
const SAVE_INTERVAL_MS = 2000;
const AUTOSCROLL_MARGIN_PX = 40;

export class TranscriptList extends EventTarget {
  #container = getElement("transcripts");
  #entries = new Map(); // `{id, card}` by transcript. The id is the sort key and the storage key.
  #unsaved = new Set();
  #nextId = 0;

  constructor() {
    super();
    const ids = listKeys(KEY_PREFIX).map((key) => Number(key.slice(KEY_PREFIX.length)));
    for (const id of ids) this.#insert(Transcript.fromJSON(loadValue(KEY_PREFIX + id)), id);
    this.#nextId = Math.max(-1, ...ids) + 1;
    addClickHandler(getElement("copy-all"), () => copyWithStatus(this.transcripts));
    addClickHandler(getElement("clear-all"), () => this.#clear(this.transcripts));
    setInterval(() => this.#save(), SAVE_INTERVAL_MS);
    addEventListener("pagehide", () => this.#save());
    document.addEventListener("visibilitychange", () => this.#save()); // A phone may discard a tab without pagehide.
  }

  get transcripts() {
    return [...this.#entries].sort(([, a], [, b]) => a.id - b.id).map(([transcript]) => transcript);
  }

  /** Appends `transcripts`, and scrolls to the first. */
  add(transcripts) {
    const cards = transcripts.map((transcript) => this.#insert(transcript, this.#nextId++));
    this.#container.scrollTop = cards[0].offsetTop;
  }

  /** Aborts the recording or upload of `transcript`, and deletes it from the page and from storage. */
  remove(transcript) {
    const entry = this.#entries.get(transcript);
    if (!entry) return;
    this.#entries.delete(transcript);
    this.#unsaved.delete(transcript);
    removeValue(KEY_PREFIX + entry.id);
    transcript.removeEventListener("change", this.#handleChange);
    transcript.abortController?.abort();
    entry.card.remove();
    this.#renderContainer();
  }

  #insert(transcript, id) {
    const card = createCard(transcript, () => this.#clear([transcript]));
    const nextTranscript = this.transcripts.find((other) => this.#entries.get(other).id > id);
    this.#container.insertBefore(card, this.#entries.get(nextTranscript)?.card ?? null);
    this.#entries.set(transcript, { id, card });
    this.#unsaved.add(transcript);
    transcript.addEventListener("change", this.#handleChange);
    this.#renderContainer();
    return card;
  }

  #handleChange = ({ target: transcript }) => {
    const container = this.#container;
    const isAtBottom = container.scrollHeight - container.scrollTop - container.clientHeight < AUTOSCROLL_MARGIN_PX;
    renderCard(this.#entries.get(transcript).card, transcript);
    if (isAtBottom) container.scrollTop = container.scrollHeight;
    this.#unsaved.add(transcript);
  };

  #renderContainer() {
    this.#container.hidden = !this.#entries.size;
    getElement("bulk-actions").hidden = this.#entries.size < 2;
    this.dispatchEvent(new Event("change"));
  }

  /** Removes `transcripts`, except that a live one continues without the words that are on screen. */
  #clear(transcripts) {
    const snapshots = transcripts.map((transcript) => {
      const { clearedUntilS } = transcript;
      const snapshot = { transcript, clearedUntilS, id: this.#entries.get(transcript).id };
      const lastEndS = transcript.getVisibleWords().at(-1)?.end ?? clearedUntilS;
      if (transcript.isLive) transcript.update({ clearedUntilS: lastEndS });
      else this.remove(transcript);
      return snapshot;
    });
    showStatus("Cleared", () => {
      for (const { transcript, clearedUntilS, id } of snapshots) {
        if (!this.#entries.has(transcript)) this.#insert(transcript, id);
        transcript.update({ clearedUntilS });
      }
      showStatus("Restored");
      this.#container.focus();
    });
    getElement("undo").focus();
  }

  #save() {
    for (const transcript of this.#unsaved) {
      if (!saveValue(KEY_PREFIX + this.#entries.get(transcript).id, transcript)) {
        showError(`${transcript.title}: The browser's storage is full or blocked. Save the text before you reload.`);
      }
    }
    this.#unsaved.clear();
  }
}
