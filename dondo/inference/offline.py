"""Batched offline inference: the segments of many recordings are pooled, sorted by length and batched.

With an accelerator, three stages overlap: threads read, segment and extract features for one pool, while the previous
pool is encoded and the caller decodes the one before that.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, takewhile
from typing import NamedTuple

import numpy as np

from dondo.artifacts.checkpoint import ModelInfo
from dondo.audio.decoding import SAMPLE_RATE, BlockReader, Gap, Waveform
from dondo.audio.fbank import Features, extract_features
from dondo.decoding.greedy import Word
from dondo.errors import AudioError
from dondo.inference.backends.base import Backend, is_accelerated
from dondo.inference.batching import create_length_sorted_batches
from dondo.inference.prefetching import map_in_threads, map_rest_in_threads, prefetch_items
from dondo.inference.segmentation import Window
from dondo.resources import get_cpu_count

POOL_BATCHES = 16  # The number of batches whose segments are buffered and sorted by length together.
MAX_HOST_THREADS = 12
PREFETCH_SOURCES_PER_THREAD = 4
ENCODER_THREADS = 2  # One packs its batch while the accelerator runs the other's.

Segmenter = Callable[[Iterable[Waveform]], Iterable[Window]]
ProgressCallback = Callable[[float], object]  # Called with the seconds of audio processed so far, on any thread.


class Segment(NamedTuple):
    """The features of a window, without a prefix. `start` and `end` are in samples."""

    start: int
    end: int
    is_whole: bool
    features: Features


class SegmentedAudio(NamedTuple):
    """A recording after the steps that do not depend on the model's weights: decoding, VAD and feature extraction."""

    segments: list[Segment]
    sample_count: int


class AudioSource(NamedTuple):
    """A recording to transcribe, which is read lazily."""

    read_blocks: Callable[[], Iterable[Waveform]]  # Returns consecutive blocks of mono samples at 16 kHz.
    language: str | None  # A code from `ModelInfo.resolve_language`.
    id: str | None = None
    load_segmented: Callable[[], SegmentedAudio] | None = None  # If given, it is used instead of `read_blocks`.
    on_words: Callable[[Sequence[Word]], object] | None = None  # Called with each segment's words, in order.


class SegmentOutput(NamedTuple):
    """A backend's output for one segment, and its position among the output frames of the whole recording."""

    start_frame: int
    frames: np.ndarray
    is_whole: bool = False  # Whether the segment is the entire recording.

    @property
    def end_frame(self) -> int:
        return self.start_frame + len(self.frames)


@dataclass
class RecordingOutput:
    """The outputs for one recording. `sample_count`, `gaps` and `error` are final once `outputs` is exhausted."""

    source: AudioSource
    outputs: Iterator[SegmentOutput] = field(init=False)
    sample_count: int = 0
    gaps: list[Gap] = field(default_factory=list)
    error: AudioError | None = None

    def generate_segments(self, segmenter: Segmenter, thread_count: int = 0) -> Iterator[Segment]:
        if self.source.load_segmented:
            segments, self.sample_count = self.source.load_segmented()
            yield from segments
            return
        for segment in map_rest_in_threads(_extract_segment, segmenter(self._count_samples()), thread_count):
            if len(segment.features):
                yield segment

    def _count_samples(self) -> Iterator[Waveform]:
        """Yield the source's blocks, and record their total length and the container's gaps."""
        for block in (reader := self.source.read_blocks()):
            self.sample_count += len(block)
            if isinstance(reader, BlockReader):
                self.gaps = reader.gaps
            yield block


def _extract_segment(window: Window) -> Segment:
    return Segment(window.start, window.start + len(window.samples), window.is_whole, extract_features(window.samples))


class _Job(NamedTuple):
    """A segment to encode. A job without features marks the end of a recording."""

    recording: RecordingOutput
    progress_samples: int  # Since the end of the previous job.
    features: Features | None = None
    start: int = 0
    is_whole: bool = False


def get_host_thread_count(backend: Backend) -> int:
    """The threads that prepare audio for `backend`: none if it computes on the CPU, whose cores it needs itself."""
    if not is_accelerated(backend):
        return 0
    return max(1, min(MAX_HOST_THREADS, get_cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def run_batched_inference(
    backend: Backend,
    info: ModelInfo,
    sources: Iterable[AudioSource],
    segmenter: Segmenter,
    on_progress: ProgressCallback = float,
) -> Iterator[RecordingOutput]:
    """Yield each recording in order. As with `itertools.groupby`, exhaust its `outputs` before advancing."""
    thread_count = get_host_thread_count(backend)
    generate_jobs = partial(_generate_jobs, info, segmenter, thread_count)

    def start_source(source: AudioSource) -> Iterator[_Job]:
        """Compute the first job now, which for a short recording is all its work."""
        jobs = generate_jobs(source)
        return jobs if source.load_segmented else chain(list(islice(jobs, 1)), jobs)  # That need not be thread-safe.

    jobs = chain.from_iterable(
        map_in_threads(start_source, sources, thread_count, PREFETCH_SOURCES_PER_THREAD * thread_count)
    )
    prefetch = prefetch_items if thread_count else iter
    pools = prefetch(iter(lambda: list(_take_jobs(jobs, POOL_BATCHES * backend.batch_frames)), []))
    results = chain.from_iterable(prefetch(_run_pools(backend, pools, on_progress)))
    for job, first_output in results:
        outputs = chain([first_output], (output for _, output in results))
        job.recording.outputs = filter(None, takewhile(bool, outputs))
        yield job.recording


def _generate_jobs(info: ModelInfo, segmenter: Segmenter, thread_count: int, source: AudioSource) -> Iterator[_Job]:
    recording, previous_end = RecordingOutput(source), 0
    try:
        for start, end, is_whole, features in recording.generate_segments(segmenter, thread_count):
            features = info.add_language_prefix(features, source.language)
            yield _Job(recording, end - previous_end, features, start, is_whole)
            previous_end = end
    except AudioError as error:
        recording.error = error
    yield _Job(recording, recording.sample_count - previous_end)


def _run_pools(
    backend: Backend, pools: Iterable[list[_Job]], on_progress: ProgressCallback
) -> Iterator[list[tuple[_Job, SegmentOutput | None]]]:
    processed_samples, frame_samples = 0, round(backend.frame_s * SAMPLE_RATE)
    thread_count = ENCODER_THREADS if is_accelerated(backend) else 0
    for pool in pools:
        job_indices = [index for index, job in enumerate(pool) if job.features is not None]
        clips = [job.features for job in pool if job.features is not None]
        batches = list(create_length_sorted_batches([len(clip) for clip in clips], backend.batch_frames))
        results = map_in_threads(backend.log_probs, [[clips[i] for i in batch] for batch in batches], thread_count)
        outputs = {}
        for batch, result in zip(batches, results, strict=True):
            for clip_index, frames in zip(batch, result, strict=True):
                job = pool[job_index := job_indices[clip_index]]
                outputs[job_index] = SegmentOutput(job.start // frame_samples, frames, job.is_whole)
                processed_samples += job.progress_samples
            on_progress(processed_samples / SAMPLE_RATE)
        processed_samples += sum(job.progress_samples for job in pool if job.features is None)
        on_progress(processed_samples / SAMPLE_RATE)
        yield [(job, outputs.get(index)) for index, job in enumerate(pool)]


def _take_jobs(jobs: Iterator[_Job], frame_budget: int) -> Iterator[_Job]:
    while frame_budget > 0 and (job := next(jobs, None)):
        weight = POOL_BATCHES if job.recording.source.on_words else 1  # Pooling would delay the words.
        frame_budget -= 1 if job.features is None else weight * len(job.features)
        yield job
