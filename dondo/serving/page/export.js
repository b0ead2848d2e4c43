// Copying and saving transcripts. Neither contacts the server.
import { formatSrt, formatText, formatVtt } from "./formats.js";

const FORMATTERS = { txt: (words) => `${formatText(words)}\n`, srt: formatSrt, vtt: formatVtt };
const DOWNLOAD_URL_LIFETIME_MS = 60_000;

export function saveTranscript(transcript, format) {
  const content = FORMATTERS[format](transcript.getVisibleWords(), transcript.durationS);
  const link = document.createElement("a");
  link.download = `${transcript.fileStem}.${format}`;
  link.href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_URL_LIFETIME_MS);
}

export async function copyTranscripts(transcripts) {
  const text = transcripts
    .map((transcript) => formatText(transcript.getVisibleWords()))
    .filter(Boolean)
    .join("\n\n");
  try {
    await navigator.clipboard.writeText(text);
  } catch { // The Clipboard API needs HTTPS or localhost.
    document.oncopy = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    const isCopied = document.execCommand("copy");
    document.oncopy = null;
    if (!isCopied) throw new Error("The browser blocked copying. Select the text and copy it, or use Save TXT.");
  }
}
