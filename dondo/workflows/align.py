"""A model applied to transcribed audio: aligning long recordings, and detecting transcripts that do not match."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dondo.audio.decoding import SAMPLE_RATE, Gap
from dondo.data.audit import TranscriptMismatch
from dondo.data.findings import CheckedRow
from dondo.data.parallel import map_rows
from dondo.data.segments import AlignedSegment
from dondo.data.utterance import ReadFailure, Utterance
from dondo.decoding.long_alignment import align_text
from dondo.errors import AudioError, DondoError
from dondo.escaping import escape_control_characters
from dondo.evaluation.metrics import METRICS, compute_error_rates, count_errors
from dondo.evaluation.offline import transcribe_rows
from dondo.files import list_file_versions
from dondo.inference.offline import AudioSource, run_batched_inference
from dondo.inference.recognizer import Recognizer
from dondo.inference.segmentation import segment_audio
from dondo.inference.stitching import stitch_segments
from dondo.inference.transcript import Transcript
from dondo.progress import create_progress_bar
from dondo.text.languages import UNDETERMINED
from dondo.text.normalizer import TextRules
from dondo.text.punctuation import remove_formatting
from dondo.text.vocabulary import Vocabulary
from dondo.workflows.alignment_segments import SegmentLimits, TimedWord, build_timeline, create_segments
from dondo.workflows.alignment_text import TextWord, split_words

ALIGNMENT_VERSION = 1  # Part of the cache key. Raise it with any change to the words or their alignment.
ROWS_PER_TASK = 64
MIN_ALIGNED_WORD_RATIO = 0.5  # Below this, a recording gets a warning.

log = logging.getLogger(__name__)


class Emissions(NamedTuple):
    """A model's output for the parts of a recording that have speech."""

    log_probs: np.ndarray  # [frames, labels]
    times_s: np.ndarray  # The start of each frame in the container.
    frame_s: float
    duration_s: float


class RecordingAlignment(NamedTuple):
    words: list[TextWord]
    timeline: list[TimedWord]
    segments: list[AlignedSegment]
    duration_s: float


def _compute_cer(reference: str, hypothesis: str) -> float:
    return float(compute_error_rates(count_errors(reference, hypothesis))[METRICS.index("cer")])


def _supports_language(recognizer: Recognizer, language: str) -> bool:
    try:
        recognizer.info.resolve_language(language)
    except DondoError:
        return False
    return True


def find_transcript_mismatches(
    recognizer: Recognizer, rows: Sequence[CheckedRow], rules: TextRules
) -> list[TranscriptMismatch]:
    """Transcribe each row that has audio and text in a language of the model, and compute its CER under `rules`.

    Raises:
        DondoError: There is no such row.
    """
    if not (mismatches := _compare_hypotheses(recognizer, rows, rules, None)):
        raise DondoError(f"No row has audio and text in the model's languages ({', '.join(recognizer.languages)}).")
    return mismatches


def _compare_hypotheses(
    recognizer: Recognizer, rows: Sequence[CheckedRow], rules: TextRules, cache_directory: Path | None
) -> list[TranscriptMismatch]:
    def transcribe(chunk: Sequence[Utterance]) -> list[str | None]:
        results = transcribe_rows(recognizer, chunk, progress=False)
        return [result.text if isinstance(result, Transcript) else None for result in results]

    rows = [
        row
        for row in rows
        if row.audio_info.sample_count and row.text and _supports_language(recognizer, row.utterance.language)
    ]
    utterances = [row.utterance for row in rows]
    texts = map_rows(
        transcribe,
        utterances,
        "transcribing",
        chunk_rows=ROWS_PER_TASK,
        cache_directory=cache_directory,
        is_batched=True,
    )
    pairs = zip(rows, texts, strict=True)
    normalize = rules.unformatted.normalize
    hypotheses = [(row, normalize(text, row.utterance.language)) for row, text in pairs if text is not None]
    return [TranscriptMismatch(row, text, _compute_cer(row.unformatted_text, text)) for row, text in hypotheses]


def compute_emissions(recognizer: Recognizer, row: Utterance, language: str | None) -> Emissions:
    """Encode a recording of any length in windows, as `transcribe` does. `language` is a code of the model.

    Raises:
        AudioError: If the recording cannot be decoded.
        DondoError: If the model's output contains NaN.
    """
    backend, info, label_count = recognizer.backend, recognizer.info, len(recognizer.labels)
    parts, frame_indices = [np.zeros((0, label_count), np.float16)], [np.arange(0)]
    with create_progress_bar("encoding", round(row.get_expected_duration_s()), "s") as bar:
        recordings = run_batched_inference(
            backend,
            info,
            [AudioSource(row.iter_blocks, language)],
            partial(segment_audio, use_vad=recognizer.vad),
            lambda processed_s: bar.update(round(processed_s) - bar.n),
        )
        recording = next(recordings)
        for output in stitch_segments(recording.outputs, info.vocabulary, backend.frame_s):
            if np.isnan(output.frames).any():
                raise DondoError("The model output contains NaN. Use --precision fp32, or another model.")
            parts.append(output.frames[:, :label_count].astype(np.float16))
            frame_indices.append(np.arange(output.start_frame, output.end_frame))
    if recording.error:
        raise recording.error
    times_s = np.concatenate(frame_indices) * backend.frame_s - info.get_prefix_s(language)
    audio_s = recording.sample_count / SAMPLE_RATE
    frames = slice(*times_s.searchsorted([-1e-6, audio_s - 0.005]))  # Without the prefix and the padding.
    times_s = _add_gaps(times_s[frames].clip(0), recording.gaps)
    duration_s = round(audio_s + sum(gap.duration_s for gap in recording.gaps), 3)
    return Emissions(np.concatenate(parts)[frames], times_s, backend.frame_s, duration_s)


def _add_gaps(times_s: np.ndarray, gaps: Sequence[Gap]) -> np.ndarray:
    """Convert times in the decoded samples to times in the container, which is what an offset seeks to."""
    delays_s = np.cumsum([0.0, *(gap.duration_s for gap in gaps)])
    return times_s + delays_s[np.searchsorted([gap.position_s for gap in gaps], times_s + 1e-6, "right")]


def align_emissions(emissions: Emissions, vocabulary: Vocabulary, words: Sequence[TextWord]) -> list[TimedWord]:
    """Return the spoken words, and the speech that is not in the text, in order. A number is a wildcard."""
    texts = ["" if word.is_number else remove_formatting(word.normalized) for word in words]
    alignment = align_text(emissions.log_probs, vocabulary, emissions.frame_s, texts)
    return build_timeline(words, alignment, emissions.times_s, emissions.frame_s)


class CtcSegmenter:
    """Aligns recordings of any length to their text, and splits them into sentence-sized segments.

    Args:
        recognizer: A model of the text's language, or of a related one.
        checkpoint: The model's directory, which identifies it in cache keys.
        rules: The text policy.
        limits: What makes a segment acceptable.
        model_language: The language to run the model in. By default the text's or, if the model lacks that, none.

    Raises:
        DondoError: If the model has a phoneme tokenizer, or lacks `model_language`.
    """

    def __init__(
        self,
        recognizer: Recognizer,
        checkpoint: Path,
        rules: TextRules,
        limits: SegmentLimits,
        model_language: str | None = None,
    ) -> None:
        recognizer.info.vocabulary.require_characters("Alignment")
        self.recognizer, self.rules, self.limits = recognizer, rules, limits
        self.model_language = model_language and recognizer.info.resolve_language(model_language)
        files = list_file_versions(sorted(checkpoint.iterdir()))
        self.model_identity, self.identity = _hash_key(files), _hash_key(files, limits.max_duration_s)
        self._alignment_key = _hash_key(files, rules.table, self.model_language, recognizer.vad, ALIGNMENT_VERSION)

    def choose_model_language(self, language: str) -> str | None:
        """Return the model's code for running on text in `language`. Raises `DondoError` if it needs a choice."""
        for candidate in (self.model_language or language, UNDETERMINED):
            if _supports_language(self.recognizer, candidate):
                return self.recognizer.info.resolve_language(candidate)
        raise DondoError(
            f"The model needs one of its languages ({', '.join(self.recognizer.languages)}), and the text's is "
            f"'{language}'. Give `dondo align` --language, and if the model lacks it, the closest as --model-language."
        )

    def align(self, rows: Sequence[Utterance], cache_directory: Path) -> Iterator[RecordingAlignment]:
        """Yield the alignment of each row. Each is cached under `cache_directory`, whatever the `limits`."""
        cache_directory = cache_directory / f"alignments-{self._alignment_key}"
        results = map_rows(self._align_row, rows, "aligning", chunk_rows=1, cache_directory=cache_directory)
        for row, result in zip(rows, results, strict=True):
            words = split_words(row.text or "", self.rules, row.language)
            if failure := result.get("failure"):
                kind, message = failure
                log.warning("Skipped %s: %s", escape_control_characters(row.id), message)
                yield RecordingAlignment(words, [], [AlignedSegment(0, 0, row.text or "", kind, None, message)], 0)
                continue
            timeline, duration_s = [TimedWord(*word) for word in result["timeline"]], result["duration_s"]
            if (count := sum(word.token_count > 0 for word in timeline)) < MIN_ALIGNED_WORD_RATIO * len(words):
                name = escape_control_characters(row.id)
                log.warning(
                    "Only %d of %d words were found in %s. Check its text and the model.", count, len(words), name
                )
            yield RecordingAlignment(
                words, timeline, create_segments(words, timeline, duration_s, self.limits), duration_s
            )

    def segment(self, rows: Sequence[Utterance], cache_directory: Path) -> Iterator[list[AlignedSegment]]:
        return (alignment.segments for alignment in self.align(rows, cache_directory))

    def compare(self, rows: Sequence[CheckedRow], cache_directory: Path) -> list[TranscriptMismatch]:
        """Compute each row's CER against the model's hypothesis. Hypotheses are cached in `cache_directory`."""
        return _compare_hypotheses(self.recognizer, rows, self.rules, cache_directory / "hypotheses")

    def _align_row(self, row: Utterance) -> dict[str, Any]:
        """Return the timeline and the duration, or a `failure` with a finding kind and a message."""
        if isinstance(row.audio, ReadFailure):
            return {"failure": row.audio}
        if not (words := split_words(row.text or "", self.rules, row.language)):
            return {"failure": ("empty_text", f"{row.source} has no words.")}
        try:
            language = self.choose_model_language(row.language)
        except DondoError as error:
            return {"failure": ("unaligned", str(error))}
        try:
            emissions = compute_emissions(self.recognizer, row, language)
        except AudioError as error:
            return {"failure": ("undecodable_audio", str(error))}
        timeline = align_emissions(emissions, self.recognizer.info.vocabulary, words)
        return {"timeline": timeline, "duration_s": emissions.duration_s}


def _hash_key(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
