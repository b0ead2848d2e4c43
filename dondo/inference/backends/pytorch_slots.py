"""The PyTorch backend's stream caches: one preallocated tensor for each part of a layer's state, updated in place."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dondo.audio.fbank import FEATURE_DIM
from dondo.errors import DondoError
from dondo.inference.backends.cache_slots import CacheSlot, SlotPool
from dondo.inference.backends.graphs import GraphRunner
from dondo.model.attention_metadata import SlotMetadata, StreamMetadata, round_up
from dondo.model.cache import LayerState
from dondo.model.precision import autocast
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.resources import get_available_memory

MAX_GPU_BATCH_SIZE = 512
GRAPH_BATCH_MULTIPLE = 32  # A smaller batch is padded to a power of two.
MAX_FREE_MEMORY_RATIO = 0.8  # Of the free memory that one resize may take. The rest is for activations.


class TorchSlotPool(SlotPool):
    """Slot `index` is row `index + 1` of the storage. The padding of a batch reads and writes row 0."""

    def __init__(
        self, model: Wav2Vec2BertForCTC, dtype: torch.dtype, prefix_frames: int, left_frames: int, *, use_graphs: bool
    ) -> None:
        super().__init__(prefix_frames, left_frames)
        self.model, self.dtype, self.device = model, dtype, model.device
        self.strides = model.wav2vec2_bert.strides
        self.runner = GraphRunner(self.device, is_enabled=use_graphs)
        if self.device.type == "cuda":
            self.max_batch_size = MAX_GPU_BATCH_SIZE
        with torch.no_grad(), autocast(self.device, dtype):
            features = torch.zeros(1, max(self.strides), FEATURE_DIM, device=self.device)
            example_state = model(features, StreamMetadata(), model.wav2vec2_bert.create_empty_state()).state
        self.storage = [
            _create_empty_storage(layer, -(-(prefix_frames + left_frames) // stride))
            for layer, stride in zip(example_state, self.strides, strict=True)
        ]

    def resize_storage(self, capacity: int) -> None:
        tensors = (tensor for layer in self.storage for tensor in layer if tensor is not None)
        slot_bytes = sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in tensors)
        error = DondoError(
            f"Device '{self.device}' has no memory for another stream: {self.used_count} are open, and the cache of "
            f"each takes {slot_bytes / 1e6:.1f} MB. Finish or close some streams."
        )
        if (capacity - self.capacity) * slot_bytes > MAX_FREE_MEMORY_RATIO * _get_free_bytes(self.device):
            raise error
        self.runner = GraphRunner(self.device, is_enabled=self.runner.is_enabled)  # The storage moves.
        try:
            for index in range(len(self.storage)):  # One layer at a time, so that the storage never exists twice.
                self.storage[index] = LayerState(*(_resize_rows(part, capacity + 1) for part in self.storage[index]))
        except torch.OutOfMemoryError:
            raise error from None

    def step(self, chunks: np.ndarray, slots: Sequence[CacheSlot], lookahead_frames: int) -> np.ndarray:
        """Implements `Backend.step`."""
        row_count, is_first = len(slots), not slots[0].frame_count
        padding = _get_graph_batch_size(row_count) - row_count if self.runner.is_enabled else 0
        rows = torch.tensor([(slot.index + 1, slot.frame_count) for slot in slots] + [(0, 0)] * padding)
        features = torch.from_numpy(np.pad(chunks, ((0, padding), (0, 0), (0, 0))) if padding else chunks)
        with self.lock:
            function = partial(self._encode, lookahead_frames, is_first)
            frames = self.runner.run(function, (lookahead_frames, is_first), features, rows)
        for slot in slots:
            slot.frame_count += chunks.shape[1] - lookahead_frames
        return frames[:row_count].cpu().numpy()

    @torch.no_grad()
    def _encode(self, lookahead_frames: int, is_first: bool, features: Tensor, rows: Tensor) -> Tensor:
        slots, frame_counts = rows.T.contiguous()
        metadata = SlotMetadata(
            frame_counts, lookahead_frames, slots=slots, prefix_frames=self.prefix_frames, left_frames=self.left_frames
        )
        for values in (layer.values for layer in self.storage if is_first and layer.values is not None):
            values.index_fill_(0, slots, 0)  # A weight of 0 would not hide a NaN that an earlier stream left.
        # Attention reads the keys and values in place. Only the few frames of convolution history are gathered.
        state = tuple(layer._replace(conv=None if is_first else layer.conv[slots]) for layer in self.storage)
        with autocast(self.device, self.dtype, cache_enabled=False):
            output = self.model(features, metadata, state)
        layouts = {stride: metadata.subsample(stride) for stride in set(self.strides)}
        indices: dict[int, Tensor] = {}
        for stored, new, stride in zip(self.storage, output.state, self.strides, strict=True):
            stored.conv[slots] = new.conv
            if stored.keys is None:
                continue
            layout, frame_count = layouts[stride], new.keys.shape[2]
            sink_count = layout.prefix_frames if is_first else 0
            start = max(sink_count, frame_count - layout.left_frames)
            if stride not in indices:
                indices[stride] = layout.compute_ring_indices(start, frame_count)
            for cache, frames in ((stored.keys, new.keys), (stored.values, new.values)):
                if is_first:
                    cache[slots, :, :sink_count] = frames[:, :, :sink_count]
                cache[slots[:, None], :, indices[stride]] = frames[:, :, start:].transpose(1, 2)
        return output.frames


def _create_empty_storage(example: LayerState, cached_frames: int) -> LayerState:
    keys, values = (
        None if part is None else part.new_zeros(0, part.shape[1], cached_frames, part.shape[3]) for part in example[:2]
    )
    return LayerState(keys, values, example.conv.new_zeros(0, *example.conv.shape[1:]))


def _resize_rows(tensor: Tensor | None, row_count: int) -> Tensor | None:
    if tensor is None or len(tensor) >= row_count:
        return tensor
    resized = tensor.new_zeros(row_count, *tensor.shape[1:])
    resized[: len(tensor)] = tensor
    return resized


def _get_graph_batch_size(row_count: int) -> int:
    return round_up(row_count, min(GRAPH_BATCH_MULTIPLE, 1 << (row_count - 1).bit_length()))


def _get_free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return get_available_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
