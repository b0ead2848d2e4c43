"""The activation cache: the frozen layers' output, computed once per input and stored on disk."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from accelerate import PartialState
from torch import Tensor

from dondo.audio.fbank import Features
from dondo.inference.backends.pytorch import TorchBackend, get_batch_frames
from dondo.model.attention_metadata import PackedMetadata
from dondo.model.precision import autocast
from dondo.model.wav2vec2_bert import CtcOutput, Wav2Vec2BertForCTC
from dondo.training.data.dataset import Example
from dondo.training.data.tensor_store import TensorStore, hash_features

HASHED_VALUES_PER_TENSOR = 64  # Enough to distinguish models.


class ActivationCache:
    """Maps an input's key to the frozen layers' output.

    Args:
        root: The parent directory. Runs can share it, since the cache is named by a hash of the frozen weights.
        model: The model whose lower layers are frozen.
        depths: Ascending layer counts. The last is this cache's; the others are cached too, for stages that
            freeze fewer layers.
        dtype: The autocast and storage dtype.
    """

    def __init__(self, root: Path, model: Wav2Vec2BertForCTC, depths: Sequence[int], dtype: torch.dtype) -> None:
        *lower_depths, layer_count = depths
        self.layer_count, self.dtype = layer_count, dtype
        self.lower_cache = ActivationCache(root, model, lower_depths, dtype) if lower_depths else None
        digest = hashlib.sha256(f"{layer_count} {dtype}".encode())
        encoder = model.wav2vec2_bert
        for module in (encoder.feature_projection, *encoder.encoder.layers[:layer_count]):
            for weight in module.parameters():
                sample = weight.data.flatten()[:: max(1, weight.numel() // HASHED_VALUES_PER_TENSOR)]
                digest.update(sample.float().cpu().numpy().tobytes())
        self.store = TensorStore(root / f"frozen-{digest.hexdigest()[:16]}")

    def fill(self, model: Wav2Vec2BertForCTC, examples: Sequence[Example], distributed_state: PartialState) -> None:
        """Compute the missing activations, split between the processes. All processes must call this."""
        by_key = {example.key: example for example in examples}
        # A single autocast context, so that the weights are cast once.
        with torch.no_grad(), autocast(model.eval().device, self.dtype):
            self.store.fill(
                {key: example.frame_count for key, example in by_key.items()},
                lambda keys: self._compute(model, {key: by_key[key].load_features() for key in keys}),
                2 * get_batch_frames(model.device),
                distributed_state,
                "activation cache",
            )

    def load_packed(
        self, model: Wav2Vec2BertForCTC, clips: Sequence[tuple[str, Features]]
    ) -> tuple[Tensor, PackedMetadata]:
        """Return the packed activations of (key, features) pairs, computing those that are not cached."""
        if missing := {key: clip for key, clip in clips if key not in self.store}:
            self.store.save(self._compute(model, missing))
        return model.pack_inputs([self.store.load(key) for key, _ in clips])

    def _compute(self, model: Wav2Vec2BertForCTC, clips: Mapping[str, Features]) -> dict[str, Tensor]:
        if self.lower_cache:
            inputs, metadata = self.lower_cache.load_packed(model, list(clips.items()))
        else:
            inputs, metadata = model.pack_inputs([torch.from_numpy(clip) for clip in clips.values()])
        start_layer = self.lower_cache.layer_count if self.lower_cache else 0
        hidden = model.wav2vec2_bert(inputs, metadata, start_layer=start_layer, end_layer=self.layer_count).hidden
        return dict(zip(clips, metadata.unpack(hidden[0].to(self.dtype).cpu()), strict=True))


class ActivationCacheBackend(TorchBackend):
    """Starts from cached activations, for audio that is transcribed repeatedly: dev rows and the unlabelled pool.

    Once the cache holds `max_bytes`, other audio runs through all the layers.
    """

    def __init__(self, model: Wav2Vec2BertForCTC, cache: ActivationCache, max_bytes: float = math.inf) -> None:
        super().__init__(model, cache.dtype)
        self.activation_cache, self.max_bytes = cache, max_bytes

    def run_packed(self, clips: Sequence[Features]) -> tuple[CtcOutput, PackedMetadata]:
        cache = self.activation_cache
        keyed_clips = [(hash_features(clip), clip) for clip in clips]
        if cache.store.byte_count >= self.max_bytes and not all(key in cache.store for key, _ in keyed_clips):
            return super().run_packed(clips)
        inputs, metadata = cache.load_packed(self.model, keyed_clips)
        return self.model(inputs, metadata, start_layer=cache.layer_count), metadata
