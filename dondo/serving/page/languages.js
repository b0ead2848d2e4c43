// The language selector, which also selects the model.
import { getElement } from "./dom.js";
import { loadValue, saveValue } from "./storage.js";

const select = getElement("language");
select.onchange = () => saveValue("language", select.value);

/** Lists the languages of `models`, and selects the saved one if it is still served. */
export function showLanguages(models) {
  const options = models.flatMap(({ id, languages, detects_language: detectsLanguage }) => {
    const unspecified = { code: "", name: detectsLanguage ? "Detect" : "Any" };
    const defaults = detectsLanguage || !languages.length ? [unspecified] : [];
    return [...defaults, ...languages].map(({ code, name }) => {
      const value = JSON.stringify({ model: id, language: code });
      return new Option(models.length > 1 ? `${name} (${id})` : name, value, false, value === loadValue("language"));
    });
  });
  select.replaceChildren(...options);
}

/** Returns `{model, language}`. */
export function getSelectedLanguage() {
  return JSON.parse(select.value);
}
