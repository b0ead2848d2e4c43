"""Formatting a transcript as SRT or WebVTT subtitles."""

import html
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from dondo.decoding.greedy import Word
from dondo.inference.transcript import Transcript

MAX_LINE_CHARACTERS = 42
MAX_CUE_LINES = 2
MAX_CUE_S = 7.0
MIN_CUE_S = 1.0
CUE_PAUSE_S = 0.8  # A pause this long starts a new cue.


class Cue(NamedTuple):
    start_s: float
    end_s: float
    words: tuple[Word, ...]

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


def build_cues(transcript: Transcript) -> Iterator[Cue]:
    """Group words into cues. Each is extended to MIN_CUE_S, but not into the next cue or past the recording's end."""
    groups: list[list[Word]] = []
    for word in transcript.words:
        if groups and _fits_in_cue(groups[-1], word):
            groups[-1].append(word)
        else:
            groups.append([word])
    max_end_times = [*(group[0].start_s for group in groups[1:]), transcript.duration_s or float("inf")]
    for group, max_end_s in zip(groups, max_end_times, strict=False):
        start_s = group[0].start_s
        yield Cue(start_s, round(max(group[-1].end_s, min(start_s + MIN_CUE_S, max_end_s)), 3), tuple(group))


def format_srt(transcript: Transcript) -> str:
    # SRT has no escapes, so brackets that a player would parse as a tag are replaced with similar characters.
    bracket_table = str.maketrans("<>{}", "‹›()")
    return "".join(
        f"{number}\n{_format_time_range(cue, ',')}\n{_wrap_text(cue.text).translate(bracket_table)}\n\n"
        for number, cue in enumerate(build_cues(transcript), 1)
    )


def format_vtt(transcript: Transcript) -> str:
    blocks = (
        f"{_format_time_range(cue, '.')}\n{html.escape(_wrap_text(cue.text), quote=False)}\n\n"
        for cue in build_cues(transcript)
    )
    return "WEBVTT\n\n" + "".join(blocks)


def _fits_in_cue(group: list[Word], word: Word) -> bool:
    if word.start_s - group[-1].end_s >= CUE_PAUSE_S or word.end_s - group[0].start_s > MAX_CUE_S:
        return False
    return _wrap_text(" ".join(item.text for item in (*group, word))).count("\n") < MAX_CUE_LINES


def _wrap_text(text: str) -> str:
    return textwrap.fill(text, MAX_LINE_CHARACTERS, break_long_words=False, break_on_hyphens=False)


def _format_time_range(cue: Cue, decimal_separator: str) -> str:
    milliseconds = (round(1000 * seconds) for seconds in (cue.start_s, cue.end_s))
    return " --> ".join(
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{decimal_separator}{ms % 1000:03}"
        for ms in milliseconds
    )
