// Signing in and out.
import { ApiClient } from "./api.js";
import { getElement, reportErrors } from "./dom.js";
import { showLanguages } from "./languages.js";
import { listKeys, loadValue, removeValue, saveValue } from "./storage.js";

/** Dispatches "change" when `state` changes, and "signout" when the user's data must be deleted. */
export class Session extends EventTarget {
  state = "loading"; // Then "signed-in" or "signed-out".
  client = null;
  #channel = new BroadcastChannel("dondo:sign-out"); // A duplicated tab has its own copy of sessionStorage.

  /** Signs in with the token in the URL fragment, or else with the saved one. */
  start() {
    this.#channel.onmessage = () => this.#deleteData();
    getElement("sign-in").onsubmit = (event) => {
      event.preventDefault();
      this.#signIn(getElement("token").value.replace(/^.*#token=/, "")); // Accepts the whole link too.
    };
    // A page from the back/forward cache could show text from before a sign-out.
    addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
    (window.onhashchange = () => {
      const token = new URLSearchParams(location.hash.slice(1)).get("token");
      history.replaceState(null, "", location.pathname);
      this.#signIn(token ?? loadValue("token") ?? "");
    })();
  }

  /** Signs out every tab of this browser that has the page open. */
  signOut() {
    this.#channel.postMessage(null);
    this.#deleteData();
  }

  #deleteData() {
    this.client = null;
    this.dispatchEvent(new Event("signout"));
    listKeys().forEach(removeValue);
    this.#setState("signed-out");
  }

  #signIn(token) {
    if (!token.trim()) return this.#setState("signed-out");
    const client = (this.client = new ApiClient(token.trim(), () => this.#setState("signed-out")));
    reportErrors(async () => {
      const models = await client.fetchModels().catch((error) => {
        this.#setState("signed-out");
        throw error;
      });
      if (client !== this.client) return; // The user has since signed out, or entered another token.
      saveValue("token", client.token);
      getElement("sign-in").reset();
      showLanguages(models);
      this.#setState("signed-in");
    });
  }

  #setState(state) {
    this.state = state;
    this.dispatchEvent(new Event("change"));
  }
}
