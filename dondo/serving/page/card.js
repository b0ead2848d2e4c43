// The view of one transcript, with its buttons.
import { addClickHandler, getElement, reportErrors, setText, showStatus } from "./dom.js";
import { copyTranscripts, saveTranscript } from "./export.js";
import { formatText } from "./formats.js";

export function copyWithStatus(transcripts) {
  reportErrors(() => copyTranscripts(transcripts).then(() => showStatus("Copied")));
}

/** Returns an element for `transcript`. Its Clear button calls `onClear`. */
export function createCard(transcript, onClear) {
  const card = getElement("card").content.firstElementChild.cloneNode(true);
  const heading = card.querySelector("h2");
  card.ariaLabel = heading.textContent = heading.title = transcript.title;
  const handlers = {
    copy: () => copyWithStatus([transcript]),
    clear: onClear,
    cancel: () => {
      transcript.abortController.abort();
      card.querySelector("[data-action=clear]").focus();
    },
    retry: () => {
      transcript.retry();
      card.querySelector("[data-action=cancel]").focus();
    },
  };
  for (const button of card.querySelectorAll("button")) {
    const { action, format } = button.dataset;
    addClickHandler(button, handlers[action] ?? (() => saveTranscript(transcript, format)));
  }
  renderCard(card, transcript);
  return card;
}

export function renderCard(card, transcript) {
  const find = (selector) => card.querySelector(selector);
  const { progress, error, title } = transcript;
  const text = formatText(transcript.getVisibleWords());
  const finalText = formatText(transcript.getVisibleWords({ includePartial: false }));
  find(".text").hidden = !text && !transcript.isLive;
  find(".final").ariaLive = transcript.isLive ? "polite" : "off";
  setText(find(".final"), finalText);
  setText(find(".partial"), text.slice(finalText.length));
  for (const button of card.querySelectorAll("[data-action=copy], [data-format]")) button.disabled = !text;

  find(".progress").hidden = !progress;
  const ratio = progress?.ratio ?? null;
  setText(find(".progress span"), (progress?.label ?? "") + (ratio ? ` ${Math.floor(100 * ratio)}%` : ""));
  if (ratio === null) find("progress").removeAttribute("value");
  else find("progress").value = ratio;

  find(".error").hidden = !error;
  setText(find(".error span"), error && `${title}: ${error}`);
  find("[data-action=retry]").hidden = !transcript.retry;
}
