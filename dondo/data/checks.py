"""The checks that the audit, `dondo prepare` and training share. They record findings and never modify the data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import regex

from dondo.audio.fbank import compute_frame_count
from dondo.data.audio_info import AudioInfo
from dondo.data.findings import CheckedRow
from dondo.data.overlap import mark_cross_row_conflicts
from dondo.data.pairing import mark_mispaired
from dondo.data.utterance import Utterance
from dondo.text.normalizer import Orthography, TextRules
from dondo.text.vocabulary import count_required_frames

MIN_DURATION_S = 0.2
MIN_PEAK_AMPLITUDE = 0.001
MAX_CLIPPED_RATIO = 0.01
MIN_SAMPLE_RATE_HZ = 16_000
DURATION_TOLERANCE_S = 0.3
DURATION_TOLERANCE_RATIO = 0.05
MIN_CHARACTERS_PER_S = 2.0
MAX_CHARACTERS_PER_S = 25.0
SILENCE_ALLOWANCE_S = 3.0  # Silence around a short phrase, which does not count towards the minimum speaking rate.
MAX_DURATION_S = 60.0

_DAMAGED_TEXT = regex.compile(r"[\ufffd\x00-\x08\x0e-\x1f\x7f-\x9f\p{Cs}]|â€|^#(?:name\?|value!|ref!|n/a|div/0!)$")
_LOST_LETTER = regex.compile(r"\?\p{Ll}|(?<![\p{L}\p{M}?!]\s?)\?\?|^\?")
_SPOKEN_SYMBOL = regex.compile(r"[%&@#+=\p{Sc}]|\|(?=\|?\p{L})|(?<!\S)!(?=\p{L})")  # The last two may be clicks.
_SENTENCE_DELIMITER = regex.compile(r"#{2,}")  # LIG-Aikuma ends every sentence with it.
_IN_SQUARE_BRACKETS = regex.compile(r"\[[^\[\]]*\]")
_DIGIT = regex.compile(r"\p{N}")
_NOT_LATIN = regex.compile(r"[^\p{Latin}\p{Common}\p{Inherited}]")


@dataclass(frozen=True)
class RowLimits:
    """The limits that depend on the recipe and the model."""

    max_duration_s: float = MAX_DURATION_S
    subsampling_factor: int = 2  # Feature frames per CTC output frame; 2 with DONDO's adapter.


def check_row(utterance: Utterance, audio_info: AudioInfo, rules: TextRules, limits: RowLimits) -> CheckedRow:
    """Normalize the transcript, and run the text and audio checks that need no other row."""
    text = rules.normalize(utterance.text or "", utterance.language)
    findings = dict(_check_text(utterance, text, rules))
    findings.update(
        [(audio_info.error_kind, audio_info.message)]
        if audio_info.error_kind
        else _check_audio(utterance, audio_info, text, limits)
    )
    return CheckedRow(utterance, audio_info, text, findings)


def check_recording(utterance: Utterance, audio_info: AudioInfo) -> CheckedRow:
    """Run the checks that apply to untranscribed audio, which may have any duration."""
    if audio_info.error_kind:
        return CheckedRow(utterance, audio_info, "", {audio_info.error_kind: audio_info.message})
    return CheckedRow(utterance, audio_info, "", dict(_check_audio(utterance, audio_info, "", RowLimits(math.inf))))


def check_rows(
    utterances: Sequence[Utterance], audio_infos: Sequence[AudioInfo], rules: TextRules, limits: RowLimits
) -> list[CheckedRow]:
    """Run `check_row` on each utterance and its audio statistics."""
    return [check_row(*pair, rules, limits) for pair in zip(utterances, audio_infos, strict=True)]


def check_across_rows(rows: Sequence[CheckedRow], pairing_rows: Sequence[CheckedRow] | None = None) -> None:
    """Add, in place, every finding that depends on other rows and can drop a row.

    Args:
        rows: The rows of all splits.
        pairing_rows: The rows to check for mispaired transcripts, in file order. By default, all of `rows`.
    """
    mark_cross_row_conflicts(rows)
    mark_mispaired(rows if pairing_rows is None else pairing_rows)


def check_duration(audio_info: AudioInfo, limits: RowLimits) -> list[tuple[str, str]]:
    """Return the `too_long` finding with its detail, if it applies."""
    return [("too_long", f"{audio_info.duration_s:.1f} s")] if audio_info.duration_s > limits.max_duration_s else []


def _check_audio(
    utterance: Utterance, audio_info: AudioInfo, text: str, limits: RowLimits
) -> Iterator[tuple[str, str]]:
    duration_s, stated_duration = audio_info.duration_s, utterance.duration_s
    if stated_duration and not any(
        abs(stated_duration / unit - duration_s) <= max(DURATION_TOLERANCE_S, DURATION_TOLERANCE_RATIO * duration_s)
        for unit in ((1, 1000) if utterance.offset_s is None else (1,))  # Some manifests count milliseconds.
    ):
        yield "wrong_duration", f"{duration_s:.2f} s, stated {stated_duration:.2f} s"
    if audio_info.message:
        yield "damaged_audio", audio_info.message
    if duration_s < MIN_DURATION_S:
        yield "too_short", f"{duration_s:.2f} s"
        return
    yield from check_duration(audio_info, limits)
    if audio_info.peak < MIN_PEAK_AMPLITUDE:
        yield "silent_audio", f"peak {audio_info.peak:.5f}"
    elif audio_info.clipped_ratio > MAX_CLIPPED_RATIO:
        yield "clipped_audio", f"{audio_info.clipped_ratio:.1%} of samples"
    if audio_info.sample_rate < MIN_SAMPLE_RATE_HZ:
        yield "low_sample_rate", f"{audio_info.sample_rate} Hz"
    output_frames = -(-compute_frame_count(audio_info.sample_count) // limits.subsampling_factor)
    if 2 * len(text) > output_frames and (required_frames := count_required_frames(text)) > output_frames:
        yield "too_dense", f"needs {required_frames} frames, has {output_frames}"
    elif (
        text
        and not MIN_CHARACTERS_PER_S * (duration_s - SILENCE_ALLOWANCE_S)
        <= len(text)
        <= MAX_CHARACTERS_PER_S * duration_s
    ):
        yield "speaking_rate", f"{len(text) / duration_s:.1f} characters per second"


def _check_text(utterance: Utterance, text: str, rules: TextRules) -> Iterator[tuple[str, str]]:
    raw, orthography = utterance.text or "", rules.get_orthography(utterance.language)
    repaired, cleaned = rules.repair_encoding(raw), rules.clean_text(raw)
    if not text:
        yield "empty_text", ""
    elif exclusion_reason := rules.find_exclusion_reason(raw, text, utterance.language):
        yield "policy", exclusion_reason
    if repaired != raw:
        yield "repaired_text", repaired
    matches = {
        "damaged_text": _DAMAGED_TEXT.search(cleaned),
        "question_marks": "?" in raw and _LOST_LETTER.search(repaired),
        "typed_letters": orthography.substitutes
        and not orthography.folds_substitutes
        and orthography.substitute_pattern.search(cleaned),
        "unknown_marker": "[" in cleaned and _IN_SQUARE_BRACKETS.search(rules.marker_pattern.sub("", cleaned)),
        "digits": _DIGIT.search(text),
        "foreign_script": orthography.alphabet and not text.isascii() and _find_foreign_script(text, orthography),
        "markers": rules.marker_pattern.search(cleaned) or _SENTENCE_DELIMITER.search(cleaned),
    }
    yield from ((kind, match[0]) for kind, match in matches.items() if match)
    unexpected = _SPOKEN_SYMBOL.findall(_SENTENCE_DELIMITER.sub(" ", orthography.replace_forms(cleaned)))
    if not cleaned.isascii():
        if homoglyphs := {character for character in set(cleaned) if ord(character) in orthography.folds}:
            yield "lookalikes", " ".join(sorted(homoglyphs))
        unexpected += [character for character in set(text) if _is_outside_alphabet(orthography, character)]
    if unexpected:
        yield "stray_characters", " ".join(sorted(set(unexpected)))


def _find_foreign_script(text: str, orthography: Orthography) -> "regex.Match[str] | None":
    return next((match for match in _NOT_LATIN.finditer(text) if _is_outside_alphabet(orthography, match[0])), None)


_is_outside_alphabet = lru_cache(maxsize=4096)(Orthography.is_outside_alphabet)
