// The client of the server's API. URLs are relative, so that the page works under a proxy's path prefix.

const NETWORK_ERROR = "The server cannot be reached. Check the connection, and try again.";
export const CONNECTION_LOST_ERROR = "The connection to the server was lost.";

export class ApiClient {
  /** `onUnauthorized` is called whenever the server rejects `token`. */
  constructor(token, onUnauthorized) {
    this.token = token.replace(/[^!-~]/g, "?"); // Other characters make an invalid header, and no token has them.
    this.onUnauthorized = onUnauthorized;
  }

  /** Also checks the token: a rejected websocket or a half-sent upload exposes no status code. */
  async fetchModels(signal) {
    let response, body;
    try {
      response = await fetch("v1/models", { headers: { Authorization: `Bearer ${this.token}` }, signal });
      body = await response.text();
    } catch (error) {
      throw error.name === "AbortError" ? error : new Error(NETWORK_ERROR);
    }
    if (!response.ok) throw this.#buildError(response.status, body);
    return JSON.parse(body).data;
  }

  /** Opens a Vosk websocket for `selection`, which is `{model, language}`. */
  openSocket(selection) {
    const url = new URL(`./?${new URLSearchParams({ ...selection, token: this.token })}`, location.href);
    return new WebSocket(url.href.replace("http", "ws"));
  }

  /**
   * Uploads `file`, and resolves when it is transcribed. It uses XMLHttpRequest, since fetch has no upload progress.
   * `onUploadProgress` gets the ratio of bytes sent, and `onDelta` each `transcript.text.delta` event.
   */
  transcribeFile(file, selection, { signal, onUploadProgress, onDelta }) {
    const form = new FormData();
    for (const [name, value] of Object.entries({ ...selection, stream: true, file })) form.append(name, value);
    const request = new XMLHttpRequest();
    let parsedLength = 0;
    return new Promise((resolve, reject) => {
      const parseEvents = () => {
        if (request.status !== 200) return;
        const completeLines = request.responseText.slice(parsedLength, request.responseText.lastIndexOf("\n") + 1);
        parsedLength += completeLines.length;
        for (const line of completeLines.split("\n").filter((line) => line.startsWith("data:"))) {
          const event = JSON.parse(line.slice("data:".length));
          if (event.error) reject(new Error(event.error.message));
          else if (event.type === "transcript.text.delta") onDelta(event);
          else if (event.type === "transcript.text.done") resolve(event);
        }
      };
      request.upload.onprogress = ({ loaded, total }) => onUploadProgress(loaded / total);
      request.onprogress = parseEvents;
      request.onloadend = () => {
        parseEvents();
        if (signal.aborted) reject(signal.reason);
        else if (request.status > 200) reject(this.#buildError(request.status, request.responseText));
        else reject(new Error(CONNECTION_LOST_ERROR)); // No effect after a done or error event.
      };
      signal.addEventListener("abort", () => request.abort());
      request.open("POST", "v1/audio/transcriptions");
      request.setRequestHeader("Authorization", `Bearer ${this.token}`);
      request.send(form);
    });
  }

  #buildError(statusCode, body) {
    if (statusCode === 401) {
      this.onUnauthorized();
      return new Error("The server rejected the token. Sign in with its current one.");
    }
    try {
      return new Error(JSON.parse(body).error.message);
    } catch { // A proxy's error page.
      return new Error(`The server answered with HTTP status ${statusCode}.`);
    }
  }
}
