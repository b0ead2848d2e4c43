// Formats words, each `{word, start, end}` in seconds, as text or subtitles. It runs in the browser so that saving
// needs no server. The subtitles must equal those of dondo/inference/subtitles.py; a test compares the two.

const PARAGRAPH_PAUSE_S = 1.2;
const MAX_LINE_CHARACTERS = 42;
const MAX_CUE_LINES = 2;
const MAX_CUE_S = 7;
const MIN_CUE_S = 1;
const CUE_PAUSE_S = 0.8;
const SRT_REPLACEMENTS = { "<": "‹", ">": "›", "{": "(", "}": ")" }; // SRT has no escapes.
const VTT_ESCAPES = { "&": "&amp;", "<": "&lt;", ">": "&gt;" };

export function formatText(words) {
  const getSeparator = (index) => (words[index].start - words[index - 1].end < PARAGRAPH_PAUSE_S ? " " : "\n\n");
  return words.map(({ word }, index) => (index ? getSeparator(index) : "") + word).join("");
}

export function formatSrt(words, durationS) {
  return buildCues(words, durationS)
    .map((cue, index) => `${index + 1}\n${formatCue(cue, ",", SRT_REPLACEMENTS)}`)
    .join("");
}

export function formatVtt(words, durationS) {
  return `WEBVTT\n\n${buildCues(words, durationS).map((cue) => formatCue(cue, ".", VTT_ESCAPES)).join("")}`;
}

/** Each cue is extended to MIN_CUE_S, but not into the next cue or past `durationS`, which may be null. */
function buildCues(words, durationS) {
  const groups = [];
  for (const word of words) {
    if (groups.length && fitsInCue(groups.at(-1), word)) groups.at(-1).push(word);
    else groups.push([word]);
  }
  return groups.map((group, index) => {
    const { start } = group[0];
    const maxEnd = groups[index + 1]?.[0].start ?? (durationS || Infinity);
    return { start, end: Math.max(group.at(-1).end, Math.min(start + MIN_CUE_S, maxEnd)), lines: wrapWords(group) };
  });
}

function fitsInCue(group, word) {
  if (word.start - group.at(-1).end >= CUE_PAUSE_S || word.end - group[0].start > MAX_CUE_S) return false;
  return wrapWords([...group, word]).length <= MAX_CUE_LINES;
}

function wrapWords(words) {
  const lines = [];
  for (const { word } of words) {
    const codePointCount = lines.length ? [...`${lines.at(-1)} ${word}`].length : Infinity;
    lines.push(codePointCount <= MAX_LINE_CHARACTERS ? `${lines.pop()} ${word}` : word);
  }
  return lines;
}

function formatCue({ start, end, lines }, decimalSeparator, replacements) {
  const timeRange = [start, end].map((seconds) => formatTimestamp(seconds, decimalSeparator)).join(" --> ");
  const text = Array.from(lines.join("\n"), (character) => replacements[character] ?? character).join("");
  return `${timeRange}\n${text}\n\n`;
}

function formatTimestamp(seconds, decimalSeparator) {
  const ms = Math.round(1000 * seconds);
  const padNumber = (value, width = 2) => String(Math.floor(value)).padStart(width, "0");
  const clockFields = [ms / 3_600_000, (ms / 60_000) % 60, (ms / 1000) % 60].map((value) => padNumber(value));
  return clockFields.join(":") + decimalSeparator + padNumber(ms % 1000, 3);
}
