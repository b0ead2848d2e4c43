"""Transcripts in the JSON schemas of OpenAI's API, which the HTTP and Realtime endpoints share."""

import math
import zlib
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any

from dondo.decoding.greedy import Word
from dondo.inference.subtitles import build_cues
from dondo.inference.transcript import Transcript
from dondo.text.languages import UNDETERMINED, get_language_name, resolve_language_code

MIN_CONFIDENCE = 1e-3  # Confidences are rounded to this precision, and JSON cannot represent log(0).


def format_delta(words: Sequence[Word], *, is_first: bool) -> str:
    """The text that appends `words` to a transcript, which is empty if `is_first`."""
    text = "".join(f" {word.text}" for word in words)
    return text[1:] if is_first else text


def describe_words(words: Sequence[Word]) -> list[dict[str, Any]]:
    return [
        {"word": word.text, "start": word.start_s, "end": word.end_s, "probability": word.confidence} for word in words
    ]


def describe_log_probs(words: Sequence[Word]) -> list[dict[str, Any]]:
    """Each word is reported as one token."""
    return [
        {"token": word.text, "bytes": list(word.text.encode()), "logprob": _compute_log_prob(word)} for word in words
    ]


def describe_languages(code: str | None) -> list[dict[str, str]]:
    return [{"code": _get_iso_639_1_code(code) or code}] if code and code != UNDETERMINED else []


def describe_usage(duration_s: float) -> dict[str, Any]:
    return {"type": "duration", "seconds": round(duration_s, 3)}


def build_verbose_json(transcript: Transcript, granularities: set[str]) -> dict[str, Any]:
    """Whisper-specific fields are zero or empty."""
    segments = [
        {
            "id": index,
            "start": cue.start_s,
            "end": cue.end_s,
            "text": cue.text,
            "avg_logprob": round(fmean(_compute_log_prob(word) for word in cue.words), 4),
            "compression_ratio": round(len(cue.text.encode()) / len(zlib.compress(cue.text.encode())), 3),
            **{"seek": 0, "tokens": [], "temperature": 0.0, "no_speech_prob": 0.0},
        }
        for index, cue in enumerate(build_cues(transcript))
    ]
    words = describe_words(transcript.words)
    timestamps = {f"{name}s": part for name, part in (("segment", segments), ("word", words)) if name in granularities}
    language = get_language_name(transcript.language or UNDETERMINED).lower()
    return {
        "task": "transcribe",
        "language": language,
        "duration": transcript.duration_s,
        "text": transcript.text,
    } | timestamps


def _compute_log_prob(word: Word) -> float:
    return math.log(max(word.confidence, MIN_CONFIDENCE))


@cache
def _get_iso_639_1_code(code: str) -> str | None:
    """The two-letter code that resolves to `code`. It may be a macrolanguage's, as `sw` is for `swh`."""
    from iso639 import Lang, is_language

    if not is_language(code):
        return None
    candidates = [language.pt1 for language in (Lang(code), Lang(code).macro()) if language and language.pt1]
    return next((candidate for candidate in candidates if resolve_language_code(candidate) == code), None)
