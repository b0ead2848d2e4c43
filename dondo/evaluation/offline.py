"""Offline (full-context) transcription of corpus rows, and scoring of the transcripts."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dondo.artifacts.checkpoint import ModelInfo, is_baseline
from dondo.audio.decoding import Waveform
from dondo.data.parallel import ProcessGroup
from dondo.data.utterance import Utterance, assign_default_language
from dondo.errors import AudioError
from dondo.evaluation.report import ScoredRow
from dondo.evaluation.sharding import distributed_map, is_main_process
from dondo.inference.offline import AudioSource, ProgressCallback
from dondo.inference.recognizer import Recognizer
from dondo.inference.transcript import Transcript
from dondo.progress import create_progress_bar
from dondo.text.normalizer import TextRules

WaveformTransform = Callable[[Waveform, np.random.Generator], Waveform]


class Transcriber(Protocol):
    """What evaluation needs of a model. `Recognizer` and `TransformersBaseline` implement it."""

    info: ModelInfo

    def transcribe_each(
        self, sources: Sequence[AudioSource], on_progress: ProgressCallback, /
    ) -> Iterator[Transcript | AudioError]: ...


def load_transcriber(
    model: str, checkpoint: Path, device: str | None, precision: str | None, **decoding: Any
) -> Transcriber:
    """Load a w2v-BERT checkpoint, or any other Transformers ASR model. `checkpoint` is the directory of `model`."""
    if not is_baseline(checkpoint):
        return Recognizer.from_pretrained(checkpoint, device=device, precision=precision, **decoding)
    from dondo.evaluation.baseline import TransformersBaseline

    return TransformersBaseline(model, device=device, precision=precision)


def transcribe_rows(
    recognizer: Transcriber,
    utterances: Sequence[Utterance],
    *,
    prefix: bool = True,
    transform: WaveformTransform | None = None,
    progress: bool = True,
    processes: ProcessGroup | None = None,
) -> Iterator[Transcript | AudioError]:
    """Transcribe corpus rows. Memory does not grow with the amount of audio.

    Args:
        recognizer: The model.
        utterances: The rows.
        prefix: Whether to condition the model on each row's language.
        transform: Applied to each waveform first, for example to add noise.
        progress: Whether to show a progress bar.
        processes: The processes to split the rows between. All must call this, and all get every result.

    Yields:
        For each row in order, its transcript, or the error if its audio cannot be read.
    """
    if processes:
        progress = progress and is_main_process(processes)
        transcribe_shard = partial(transcribe_rows, recognizer, prefix=prefix, transform=transform, progress=progress)
        yield from distributed_map(processes, transcribe_shard, utterances)
        return
    total_s = sum(row.get_expected_duration_s() for row in utterances) if progress else 0
    sources = build_sources(recognizer, utterances, prefix=prefix, transform=transform)
    yield from transcribe_sources(recognizer, sources, total_s, progress=progress)


def build_sources(
    recognizer: Transcriber,
    utterances: Sequence[Utterance],
    *,
    prefix: bool = True,
    transform: WaveformTransform | None = None,
) -> list[AudioSource]:
    """Convert rows to the audio sources of `transcribe_each`, with the arguments of `transcribe_rows`."""
    return [
        AudioSource(
            partial(_load_transformed, row, transform) if transform else row.iter_blocks,
            recognizer.info.resolve_language(row.language if prefix else None),
            row.id,
        )
        for row in utterances
    ]


def transcribe_sources(
    recognizer: Transcriber, sources: Sequence[AudioSource], total_s: float, *, progress: bool = True
) -> Iterator[Transcript | AudioError]:
    """Run `transcribe_each` with a progress bar of `total_s` seconds of audio."""
    with create_progress_bar("transcribing", math.ceil(total_s), "s", enabled=progress) as bar:
        yield from recognizer.transcribe_each(sources, lambda seconds: bar.update(int(seconds) - bar.n))


def _load_transformed(row: Utterance, transform: WaveformTransform) -> list[Waveform]:
    """The seed comes from the recording, so that every model and every evaluation gets the same waveform."""
    recording = row.decode()
    seed = [recording.checksum, zlib.crc32(repr(row.offset_s or 0).encode())]
    return [transform(recording.samples, np.random.default_rng(seed))]


def transcribe_and_score(
    recognizer: Transcriber,
    utterances: Sequence[Utterance],
    rules: TextRules | None = None,
    *,
    prefix: bool = True,
    transform: WaveformTransform | None = None,
    progress: bool = True,
    processes: ProcessGroup | None = None,
) -> list[ScoredRow]:
    """Run `transcribe_rows` and score its output under `rules`, by default the model's own."""
    results = transcribe_rows(
        recognizer, utterances, prefix=prefix, transform=transform, progress=progress, processes=processes
    )
    return score_transcripts(recognizer, utterances, results, rules or recognizer.info.rules)


def label_rows(utterances: Iterable[Utterance], info: ModelInfo) -> None:
    """Label the rows that have no language with the model's, if it is monolingual."""
    if len(info.languages) == 1:
        assign_default_language(utterances, *info.languages)


def score_transcripts(
    recognizer: Transcriber,
    utterances: Sequence[Utterance],
    results: Iterable[Transcript | AudioError],
    rules: TextRules,
) -> list[ScoredRow]:
    """Score one result for each utterance. An `AudioError` is scored as an empty hypothesis, with `problem` set."""
    utterances = [replace(row) for row in utterances]
    label_rows(utterances, recognizer.info)
    rows = []
    for utterance, result in zip(utterances, results, strict=True):
        if isinstance(result, AudioError):
            rows.append(ScoredRow.from_utterance(utterance, "", rules, str(result)))
        else:
            identified = result.language if result.language_probability else None
            row = ScoredRow.from_utterance(utterance, result.text, rules)
            rows.append(replace(row, identified=identified, duration_s=result.duration_s))
    return rows
