"""The interface between a recogniser and the runtime that executes the model."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import numpy as np

from dondo.artifacts.export import ONNX_FILE, is_export
from dondo.audio.fbank import Features
from dondo.errors import DondoError
from dondo.inference.backends.cache_slots import CacheSlot, SlotPool


class Backend(Protocol):
    """An output frame holds the label log-probabilities, followed by the language ID logits if the model has them.

    A backend that does not compute on the CPU also sets `is_accelerated = True`, and offline inference then overlaps
    its host work with the encoder.
    """

    batch_frames: int  # The maximum number of feature frames in a batch.
    frame_s: float  # The duration of one output frame.

    def log_probs(self, clips: Sequence[Features]) -> list[np.ndarray]:
        """The output frames of each clip, from one full-context forward pass."""

    def get_slot_pool(self, prefix_frames: int, left_frames: int) -> SlotPool:
        """The pool of stream caches of this size, in feature frames. Equal arguments return the same pool."""

    def step(self, chunks: np.ndarray, slots: Sequence[CacheSlot], lookahead_frames: int) -> np.ndarray:
        """Encode the next chunk of each stream, and update the caches and each `CacheSlot.frame_count` in place.

        Args:
            chunks: [streams, frames, FEATURE_DIM] features. A first chunk starts with the prefix.
            slots: The cache of each stream, all from one pool. Either all or none have a `frame_count` of 0.
            lookahead_frames: The number of frames at the end of each chunk that are not added to the cache. At least
                one frame is added, and a multiple of the subsampling factor in all but the last step of a stream.

        Returns:
            [streams, output frames, columns], in memory that later steps do not overwrite.
        """


def is_accelerated(backend: Backend) -> bool:
    return getattr(backend, "is_accelerated", False)


def load_backend(directory: Path, device: str | None, precision: str | None) -> Backend:
    """Load an export with ONNX Runtime, which needs no torch, or a checkpoint with PyTorch."""
    if is_export(directory):
        from dondo.inference.backends.onnx_runtime import OnnxBackend

        if device not in (None, "cpu") or precision not in (None, "fp32", "auto"):
            raise DondoError(
                f"{directory} is an export, which runs on a CPU in the precision it was exported with. "
                f"Omit device ({device}) and precision ({precision})."
            )
        return OnnxBackend(directory / ONNX_FILE)
    if not find_spec("torch"):
        raise DondoError(
            f"{directory} is a checkpoint, which needs torch. Install dondo's dependencies, or pass an ONNX export."
        )

    from dondo.inference.backends.pytorch import TorchBackend

    return TorchBackend.from_directory(directory, device, precision)
