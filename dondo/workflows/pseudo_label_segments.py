"""The segments of a pseudo-labelling job: VAD segmentation, transcription and filtering."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple

from dondo.audio.decoding import SAMPLE_RATE
from dondo.audio.fbank import extract_features
from dondo.data.checks import RowLimits, check_row
from dondo.data.findings import CheckedRow, get_drop_kinds
from dondo.data.utterance import Utterance
from dondo.errors import AudioError, DondoError
from dondo.inference.offline import AudioSource, Segment, SegmentedAudio
from dondo.inference.recognizer import Recognizer
from dondo.inference.segmentation import get_disjoint_spans, segment_audio
from dondo.inference.transcript import Transcript
from dondo.text.languages import UNDETERMINED, resolve_language_code
from dondo.text.normalizer import TextRules

DEFAULT_KEEP_SHARE = 0.75
MAX_SPEAKING_RATE_FACTOR = 2.0  # Relative to the language's median, in either direction.
PADDING_ALLOWANCE_S = 2.0  # The silence that segmentation leaves around speech.

# The reasons to drop a segment that are not among the audit's finding kinds.
HELD_OUT, NO_SPEECH, OTHER_LANGUAGE, LOW_CONFIDENCE = "held_out", "no_speech", "other_language", "low_confidence"
SPEAKING_RATE = "speaking_rate"
DROP_REASONS = (HELD_OUT, OTHER_LANGUAGE, *get_drop_kinds(()), NO_SPEECH, LOW_CONFIDENCE)


@dataclass(frozen=True)
class ConfidenceFilter:
    """Which segments to keep, of those that pass the other checks. Field names are keys in prepared.json.

    Attributes:
        keep_share: The fraction of each language's segments to keep, the most confident first.
        min_confidence: An absolute threshold, applied as well.
    """

    keep_share: float = DEFAULT_KEEP_SHARE
    min_confidence: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.keep_share <= 1:
            raise DondoError(f"keep_share ({self.keep_share}) is out of range. Use over 0 and up to 1.")
        if not 0 <= self.min_confidence <= 1:
            raise DondoError(f"min_confidence ({self.min_confidence}) is out of range. Use 0 to 1.")


@dataclass(slots=True)
class LabeledSegment:
    """A segment and its pseudo-label, or a recording that was dropped before segmentation."""

    row: CheckedRow
    recording_id: str
    confidence: float | None = None  # None if there is no hypothesis.

    @property
    def drop_reason(self) -> str | None:
        """Why the segment is not in the corpus; None if it is."""
        return self.row.find_first(DROP_REASONS)


class Hypothesis(NamedTuple):
    """The cached result for one segment."""

    text: str = ""
    language: str | None = None  # The model's prediction if it made one, and otherwise the language it was given.
    confidence: float | None = None
    error: str | None = None


def find_speech_spans(recording: Utterance, *, use_vad: bool) -> list[tuple[float, float]] | str:
    """Return the offset in the file and the duration of each speech segment, or the message of a decoding error."""
    try:
        spans = get_disjoint_spans(segment_audio(reader := recording.create_reader(), use_vad=use_vad))
    except AudioError as error:
        return str(error)

    def get_offset_s(position_s: float) -> float:
        """An offset is on the container's timeline, which includes the gaps where packets were lost."""
        gaps_s = sum(gap.duration_s for gap in reader.gaps if 0 < gap.position_s <= position_s)
        return round((recording.offset_s or 0) + position_s + gaps_s, 4)

    return [(get_offset_s(start / SAMPLE_RATE), round((end - start) / SAMPLE_RATE, 4)) for start, end in spans]


def compute_confidence(text: str, best_path_log_prob: float) -> float | None:
    """The probability of the best CTC path, as a geometric mean per character; None if there is no text.

    Unlike word confidences, it covers the frames between words, where omitted words and delimiters lower it.
    """
    return round(math.exp(best_path_log_prob / len(text)), 5) if text else None


def transcribe_segments(recognizer: Recognizer, segments: Sequence[Utterance]) -> list[Hypothesis]:
    """Transcribe each segment in one forward pass, after a pass without the language prefix if the model has LID."""
    info, hypotheses, sources = recognizer.info, {}, {}
    for index, segment in enumerate(segments):
        try:
            sources[index] = _build_source(segment, info.resolve_language(segment.language))
        except AudioError as error:
            hypotheses[index] = Hypothesis(error=str(error))

    def transcribe(selected: dict[int, AudioSource]) -> None:
        results = recognizer.transcribe_with_scores(list(selected.values()))
        for index, (result, log_prob) in zip(selected, results, strict=True):
            assert isinstance(result, Transcript)  # The audio is already decoded.
            hypotheses[index] = Hypothesis(result.text, result.language, compute_confidence(result.text, log_prob))

    identifiable = {
        index: source._replace(language=None)
        for index, source in sources.items()
        if source.language in info.language_id_classes
    }
    if identifiable:
        transcribe(identifiable)
    transcribe(
        {
            index: source
            for index, source in sources.items()
            if index not in identifiable or (info.prefix_frames and hypotheses[index].language == source.language)
        }
    )
    return [hypotheses[index] for index in range(len(segments))]


def _build_source(segment: Utterance, language: str | None) -> AudioSource:
    """A source that bypasses the recognizer's own VAD, and whose features serve both passes."""
    features = extract_features(samples := segment.decode().samples)
    audio = SegmentedAudio([Segment(0, len(samples), segment.offset_s is None, features)], len(samples))
    return AudioSource(list, language, segment.id, lambda: audio)


def apply_hypothesis(segment: LabeledSegment, cached: Sequence[Any], rules: TextRules) -> None:
    """Set the text, language and confidence of `segment` from a `Hypothesis`, and run the audit's row checks."""
    hypothesis, utterance = Hypothesis(*cached), segment.row.utterance
    if hypothesis.error:
        segment.row.findings["undecodable_audio"] = hypothesis.error
        return
    predicted = resolve_language_code(hypothesis.language or utterance.language)
    language = predicted if utterance.language == UNDETERMINED else utterance.language
    utterance = replace(utterance, text=hypothesis.text, language=language)
    segment.row = check_row(utterance, segment.row.audio_info, rules, RowLimits())
    segment.confidence = hypothesis.confidence
    if predicted != language:
        segment.row.findings[OTHER_LANGUAGE] = f"identified as {predicted}"


def filter_segments(segments: Sequence[LabeledSegment], confidence_filter: ConfidenceFilter) -> None:
    """Drop outliers in speaking rate, and then the least confident segments, within each language."""
    segments_by_language = defaultdict(list)
    for segment in segments:
        if not segment.drop_reason:
            segments_by_language[segment.row.utterance.language].append(segment)
    for group in segments_by_language.values():
        _mark_rate_outliers([segment.row for segment in group])
        ranked = sorted((each for each in group if not each.drop_reason), key=lambda each: -(each.confidence or 0))
        keep_count = math.ceil(round(confidence_filter.keep_share * len(ranked), 6))
        for rank, segment in enumerate(ranked):
            if rank >= keep_count or (segment.confidence or 0) < confidence_filter.min_confidence:
                segment.row.findings[LOW_CONFIDENCE] = f"rank {rank + 1} of {len(ranked)}"


def _mark_rate_outliers(rows: Sequence[CheckedRow]) -> None:
    """A hypothesis that omits most of the speech can still have a high confidence."""
    rates = [len(row.text) / row.audio_info.duration_s for row in rows]
    median_rate = median(rates)
    for row, rate in zip(rows, rates, strict=True):
        min_length = median_rate / MAX_SPEAKING_RATE_FACTOR * (row.audio_info.duration_s - PADDING_ALLOWANCE_S)
        if len(row.text) < min_length or rate > median_rate * MAX_SPEAKING_RATE_FACTOR:
            row.findings[SPEAKING_RATE] = f"{rate:.1f} characters per second; the median is {median_rate:.1f}"
