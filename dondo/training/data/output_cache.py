"""A cache of a backend's full-context outputs, so that a teacher encodes each clip of the unlabelled pool once."""

from collections.abc import Sequence

import numpy as np
import torch

from dondo.audio.fbank import Features
from dondo.inference.backends.base import Backend, is_accelerated
from dondo.training.data.tensor_store import TensorStore, hash_features


class OutputCacheBackend:
    """Implements `Backend`, and runs `backend` only on the clips whose output is not in `store`.

    Args:
        backend: The model's own backend.
        store: Outputs of this model alone, by `hash_features`.
        stores_outputs: Whether new outputs are added to `store`.
    """

    def __init__(self, backend: Backend, store: TensorStore, *, stores_outputs: bool) -> None:
        self.backend, self.store, self.stores_outputs = backend, store, stores_outputs
        self.batch_frames, self.frame_s = backend.batch_frames, backend.frame_s
        self.is_accelerated = is_accelerated(backend)
        self.get_slot_pool, self.step = backend.get_slot_pool, backend.step

    def log_probs(self, clips: Sequence[Features]) -> list[np.ndarray]:
        keys, outputs = list(map(hash_features, clips)), {}
        if missing := {key: clip for key, clip in zip(keys, clips, strict=True) if key not in self.store}:
            outputs = dict(zip(missing, self.backend.log_probs(list(missing.values())), strict=True))
            if self.stores_outputs:
                self.store.save({key: torch.tensor(frames).contiguous() for key, frames in outputs.items()})
        return [outputs[key] if key in outputs else self.store.load(key).numpy() for key in keys]
