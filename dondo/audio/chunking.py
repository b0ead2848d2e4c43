"""The chunk layout shared by chunked attention masks in training and by cache-aware streaming."""

from dataclasses import dataclass

import numpy as np

from dondo.audio.fbank import FRAMES_PER_S
from dondo.errors import DondoError

FRAME_MS = 1000 // FRAMES_PER_S
CHUNK_SIZES_MS = (80, 160, 320, 560, 1120)
LEFT_CONTEXT_MS = 4480
MIN_CHUNK_MS = 80
MAX_CHUNK_MS = 10_000


@dataclass(frozen=True)
class Chunking:
    """The chunk size in feature frames, and the left context in chunks."""

    frames: int
    left_chunks: int
    stride: int  # The model's subsampling factor

    @classmethod
    def from_milliseconds(cls, chunk_ms: int, left_context_ms: int, stride: int) -> "Chunking":
        """Round the left context up to whole chunks.

        Raises:
            DondoError: `chunk_ms` is out of range, or not a multiple of the output frame duration.
        """
        step_ms = stride * FRAME_MS
        if chunk_ms % step_ms or not MIN_CHUNK_MS <= chunk_ms <= MAX_CHUNK_MS:
            raise DondoError(
                f"Invalid chunk size: chunk_ms={chunk_ms}. Use a multiple of {step_ms} "
                f"from {MIN_CHUNK_MS} to {MAX_CHUNK_MS}, such as 320."
            )
        return cls(int(chunk_ms // FRAME_MS), int(-(-left_context_ms // chunk_ms)), stride)

    @property
    def left_frames(self) -> int:
        return self.left_chunks * self.frames

    def get_first_chunk_frames(self, prefix_frames: int) -> int:
        """Return the audio frame count of the first chunk. With the prefix, it is a multiple of `stride`.

        It is shorter than the other chunks, because a frame's STFT window extends 15 ms into the next frame.
        Otherwise a caller that sends one chunk of audio at a time would get every result one chunk late.
        """
        return self.frames - 1 - (prefix_frames - 1) % self.stride or self.frames

    def compute_chunk_indices(self, prefix_frames: int, frame_count: int) -> np.ndarray:
        """Return the [frame_count] chunk index of each frame of a clip that starts with the prefix."""
        first_chunk_end = prefix_frames + self.get_first_chunk_frames(prefix_frames)
        return np.maximum(0, 1 + (np.arange(frame_count) - first_chunk_end) // self.frames)
