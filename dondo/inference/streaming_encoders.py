"""The two streaming encoders: cache-aware, for chunk-trained models, and buffered, for all others."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dondo.audio.chunking import FRAME_MS, Chunking
from dondo.audio.decoding import Waveform
from dondo.audio.fbank import MEL_BINS, STACK_FACTOR, Features, compute_log_mel
from dondo.audio.online_cmvn import TAIL_PADDING, CmvnStats, OnlineCmvn, apply_cmvn, extract_chunk_features
from dondo.inference.backends.base import Backend
from dondo.inference.batching import create_batches
from dondo.inference.offline import SegmentOutput, get_host_thread_count
from dondo.inference.prefetching import map_rest_in_threads
from dondo.inference.stitching import Stitcher, find_stable_boundary

MAX_BOUNDARY_SEARCH_MS = 320
MAX_FILTERBANK_THREADS = 4  # Enough to keep ahead of CMVN, which the caller's thread computes.


class StepOutput(NamedTuple):
    """The output frames that follow those already committed, as [streams, frames, columns]."""

    committed: np.ndarray
    lookahead: np.ndarray  # Provisional: these frames are encoded again in the next step.


class CacheAwareEncoder:
    """Encodes each frame once, except the last `lookahead_frames` of a chunk, which are re-encoded with the next."""

    end_padding = TAIL_PADDING

    def __init__(
        self, backend: Backend, chunking: Chunking, prefix: Features, lookahead_frames: int, initial_stats: CmvnStats
    ) -> None:
        self.stride, self.lookahead_frames = chunking.stride, lookahead_frames
        self.cmvn = OnlineCmvn(initial_stats)
        self.slot = backend.get_slot_pool(len(prefix), chunking.left_frames).allocate_slot()
        self.pending = prefix  # The frames that are not in the cache yet.

    def prepare_input(self, samples: Waveform, frame_count: int, is_last: bool) -> Hashable:
        """Take the next chunk, of `frame_count` frames. Encoders that return equal keys can share a batch."""
        self.samples, self.input_frames = samples, len(self.pending) + frame_count
        self.step_lookahead_frames = 0 if is_last else self.lookahead_frames
        return self.slot.pool, frame_count, self.input_frames, self.step_lookahead_frames, not self.slot.frame_count

    def close(self) -> None:
        self.slot.close()

    @staticmethod
    def encode_batches(backend: Backend, encoders: Sequence["CacheAwareEncoder"]) -> Iterator[StepOutput]:
        """Encode the prepared chunks, and yield the outputs of consecutive groups of `encoders`."""
        first = encoders[0]
        batch_size = max(1, min(first.slot.pool.max_batch_size, backend.batch_frames // first.input_frames))
        lookahead_frames, commit_frames = first.step_lookahead_frames, first.input_frames - first.step_lookahead_frames
        if not first.slot.frame_count and commit_frames <= first.slot.pool.prefix_frames:
            commit_frames = lookahead_frames = 0  # All audio so far is lookahead, so the cache is discarded.
        mapper = partial(map_rest_in_threads, thread_count=min(MAX_FILTERBANK_THREADS, get_host_thread_count(backend)))
        for start in range(0, len(encoders), batch_size):
            batch = encoders[start : start + batch_size]
            chunks = extract_chunk_features([each.samples for each in batch], [each.cmvn for each in batch], mapper)
            if chunks.shape[1] < first.input_frames:
                chunks = np.concatenate([np.array([encoder.pending for encoder in batch]), chunks], axis=1)
            frames = backend.step(chunks, [encoder.slot for encoder in batch], lookahead_frames)
            for encoder, pending in zip(batch, chunks[:, commit_frames:], strict=True):
                encoder.pending = pending.copy()  # A view would keep the whole batch in memory.
                if not commit_frames:
                    encoder.slot.frame_count = 0
            yield StepOutput(*np.split(frames, [-(-commit_frames // first.stride)], axis=1))


class BufferedEncoder:
    """Re-encodes a sliding window of recent audio with full context, and commits all but its last frames."""

    end_padding = TAIL_PADDING[:0]

    def __init__(self, chunking: Chunking, prefix: Features, lookahead_frames: int, label_count: int) -> None:
        self.chunking, self.prefix = chunking, prefix
        self.lookahead_frames, self.label_count = lookahead_frames, label_count
        self.cmvn = OnlineCmvn()
        self.log_mels = np.zeros((0, MEL_BINS))
        self.window_start = 0  # In output frames.
        self.stitcher: Stitcher | None = None

    def prepare_input(self, samples: Waveform, frame_count: int, is_last: bool) -> Hashable:
        """Set `features` for the next step. All buffered encoders can share a batch, so the key is constant."""
        if frame_count:
            log_mels = compute_log_mel(samples)
            self.latest_stats = [history[-1] for history in self.cmvn.update(log_mels)]
            self.log_mels = np.concatenate([self.log_mels, log_mels])
        self.is_last = is_last
        self.features = np.concatenate([self.prefix, apply_cmvn(self.log_mels, *self.latest_stats)])
        return None

    def close(self) -> None:
        """It holds nothing of the backend's."""

    @staticmethod
    def encode_batches(backend: Backend, encoders: Sequence["BufferedEncoder"]) -> Iterator[StepOutput]:
        """Encode the prepared windows, and yield the output of each encoder."""
        lengths = [len(encoder.features) for encoder in encoders]
        for batch in create_batches(range(len(encoders)), lengths, backend.batch_frames):
            results = backend.log_probs([encoders[index].features for index in batch])
            yield from (encoders[index]._commit(frames) for index, frames in zip(batch, results, strict=True))

    def _commit(self, frames: np.ndarray) -> StepOutput:
        output, stride = SegmentOutput(self.window_start, frames), self.chunking.stride
        stitcher = self.stitcher = self.stitcher or Stitcher(output)
        stitcher.splice(output, first_pending := stitcher.pending.start_frame)
        boundary = len(frames) if self.is_last else self._find_boundary(frames, first_pending - self.window_start)
        committed = stitcher.commit(self.window_start + boundary)
        dropped_frames = max(0, boundary - (len(self.prefix) + self.chunking.left_frames) // stride)
        self.log_mels = self.log_mels[dropped_frames * stride * STACK_FACTOR :]
        self.window_start += dropped_frames
        return StepOutput(committed.frames[None], stitcher.pending.frames[None])

    def _find_boundary(self, frames: np.ndarray, committed_count: int) -> int:
        """The index in the window up to which to commit: at, or shortly before, the start of the lookahead."""
        stride = self.chunking.stride
        max_index = max(committed_count, len(frames) - self.lookahead_frames // stride)
        min_index = max(committed_count, max_index - MAX_BOUNDARY_SEARCH_MS // (stride * FRAME_MS) + 1)
        return find_stable_boundary(frames[:, : self.label_count].argmax(axis=1), min_index, max_index)
