// DOM helpers, and the page's error and status messages.

export const getElement = (id) => document.getElementById(id);

/** Ignores the second click of a double click, which would act on whatever the first one put under the pointer. */
export function addClickHandler(button, handler) {
  button.addEventListener("click", (event) => event.detail > 1 || handler());
}

/** Changes only what differs, which preserves the selection and stops screen readers from repeating the text. */
export function setText(element, text) {
  const currentText = element.textContent;
  if (!text.startsWith(currentText)) element.textContent = text;
  else if (text !== currentText) element.append(text.slice(currentText.length));
}

export function showError(message) {
  getElement("error").textContent = message;
  getElement("error").hidden = !message;
}

/** Replaces the status message. If `undo` is given, an Undo button calls it. */
export function showStatus(message, undo = null) {
  getElement("status").textContent = message;
  getElement("undo").hidden = !undo;
  getElement("undo").onclick = undo;
}

/** Runs `action`, and shows its error in place of the previous one. */
export async function reportErrors(action) {
  showError("");
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
  }
}
