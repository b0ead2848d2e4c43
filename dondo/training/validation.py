"""Scoring the dev rows during training, with the decoder, text rules and scorer of `dondo eval`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Final, Literal

from accelerate import PartialState

from dondo.data.utterance import Utterance
from dondo.errors import AudioError, DondoError
from dondo.evaluation.offline import WaveformTransform, build_sources, score_transcripts, transcribe_sources
from dondo.evaluation.report import Report, ScoredRow
from dondo.evaluation.sharding import distributed_map
from dondo.evaluation.streaming import get_final_transcripts, stream_rows
from dondo.inference.offline import AudioSource, SegmentedAudio
from dondo.inference.recognizer import Recognizer
from dondo.training.distributed import get_cores_per_process

DISTORTED: Final = "distorted"
ValidationCondition = (
    int | Literal["distorted"] | None
)  # A chunk size in ms, offline with augmentation, or None for offline.

MAX_FEATURE_CACHE_BYTES = 2**30  # 9 hours of audio.
PREFETCH_ROWS = 64


@dataclass
class Validator:
    """Scores one dev set. Its offline features are computed once, in parallel, and kept for later evaluations."""

    utterances: Sequence[Utterance]
    duration_s: float
    distort: WaveformTransform | None
    distributed_state: PartialState
    _cache: dict[tuple[ValidationCondition, int], SegmentedAudio] = field(default_factory=dict)
    _cached_bytes: int = 0

    def score(self, recognizer: Recognizer, condition: ValidationCondition) -> Report:
        """Transcribe the dev rows, split between the processes, and return the same report to all of them.

        Raises:
            DondoError: A row's audio cannot be read.
        """
        rows = distributed_map(
            self.distributed_state, partial(self._score_rows, recognizer, condition), self.utterances
        )
        if problems := [row.problem for row in rows if row.problem]:
            raise DondoError(f"Cannot score dev. {problems[0]} Then run the command again to resume.")
        return Report.from_rows(rows, recognizer.info.rules.policy, resamples=0)

    def _score_rows(
        self, recognizer: Recognizer, condition: ValidationCondition, rows: Sequence[Utterance]
    ) -> list[ScoredRow]:
        progress, rules = self.distributed_state.is_main_process, recognizer.info.rules
        if isinstance(condition, int):
            # Without look-ahead, the stream has the attention pattern that was trained, and needs half the compute.
            traces = stream_rows(recognizer, rows, condition, look_ahead_ms=0, progress=progress)
            return score_transcripts(recognizer, rows, get_final_transcripts(traces), rules)
        sources = build_sources(recognizer, rows, transform=self.distort if condition == DISTORTED else None)
        prefetched: dict[int, SegmentedAudio | AudioError] = {}

        def try_segment(source: AudioSource) -> SegmentedAudio | AudioError:
            try:
                return recognizer.segment(source)
            except AudioError as error:
                return error

        def load_segmented(index: int) -> SegmentedAudio:
            if (condition, index) not in self._cache and index not in prefetched:
                with ThreadPoolExecutor(get_cores_per_process()) as pool:
                    prefetched.update(enumerate(pool.map(try_segment, sources[index : index + PREFETCH_ROWS]), index))
            audio = prefetched.pop(index, None) or self._cache[condition, index]
            if isinstance(audio, AudioError):
                raise audio
            if (condition, index) not in self._cache and self._cached_bytes < MAX_FEATURE_CACHE_BYTES:
                self._cache[condition, index] = audio
                self._cached_bytes += sum(segment.features.nbytes for segment in audio.segments)
            return audio

        cached_sources = [
            source._replace(load_segmented=partial(load_segmented, index)) for index, source in enumerate(sources)
        ]
        total_s = self.duration_s / self.distributed_state.num_processes
        return score_transcripts(
            recognizer, rows, transcribe_sources(recognizer, cached_sources, total_s, progress=progress), rules
        )
