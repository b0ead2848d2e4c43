"""The cache slots of the ONNX Runtime backend: preallocated ring buffers, which the graph reads in place."""

from collections.abc import Mapping, Sequence

import numpy as np

from dondo.artifacts.export import SLOT_INPUT_NAMES
from dondo.errors import DondoError
from dondo.inference.backends.cache_slots import CacheSlot, SlotPool

Arrays = dict[str, np.ndarray]
StateShapes = Mapping[str, Sequence[int | None]]  # By input name, without the batch. None is the cache length.


def create_state(shapes: StateShapes, batch_size: int) -> Arrays:
    """The state at the start of a stream: zeros, and keys and values of length 0."""
    return {name: np.zeros([batch_size, *(size or 0 for size in shape)], np.float32) for name, shape in shapes.items()}


class OnnxSlotPool(SlotPool):
    """Holds an array for each state input of the graph, with a row for each slot.

    Keys and values fill a slot from its end, since the graph masks padding at the front: first the prefix, then a ring
    buffer of the left context.
    """

    def __init__(self, prefix_frames: int, left_frames: int, shapes: StateShapes, strides: Sequence[int]) -> None:
        super().__init__(prefix_frames, left_frames)
        self.shapes = shapes
        self.cache_strides = {name: strides[int(name.split(".")[0])] for name in shapes if None in shapes[name]}
        self.storage = {
            name: np.zeros([0, *(size or self._get_cache_size(self.cache_strides[name]) for size in shape)], np.float32)
            for name, shape in shapes.items()
        }

    def resize_storage(self, capacity: int) -> None:
        for name, array in self.storage.items():  # One array at a time, so that the storage never exists twice.
            try:
                resized = np.zeros([capacity, *array.shape[1:]], np.float32)
            except MemoryError:
                raise DondoError(f"No memory for the caches of {capacity} streams. Finish or close some.") from None
            resized[: self.capacity] = array[: self.capacity]
            self.storage[name] = resized

    def get_cached_lengths(self, slots: Sequence[CacheSlot]) -> list[int]:
        """The feature frames that each slot holds."""
        return [min(slot.frame_count, self.prefix_frames + self.left_frames) for slot in slots]

    def build_inputs(self, slots: Sequence[CacheSlot], *, in_place: bool) -> Arrays:
        """The graph's state inputs. `in_place` needs a graph with SLOT_INPUT_NAMES; otherwise caches are copied."""
        if not slots[0].frame_count:
            return create_state(self.shapes, len(slots))
        indices = np.array([slot.index for slot in slots], np.int64)
        inputs = {name: array[indices] for name, array in self.storage.items() if name not in self.cache_strides}
        if in_place:
            inputs |= {name: self.storage[name] for name in self.cache_strides}
            return inputs | dict(zip(SLOT_INPUT_NAMES, (indices, self._compute_positions(slots, 1)), strict=True))
        orders = {
            stride: self._compute_positions(slots, stride).argsort() for stride in set(self.cache_strides.values())
        }
        for name, stride in self.cache_strides.items():
            array = self.storage[name]
            inputs[name] = array[indices[:, None, None], np.arange(array.shape[1])[:, None], orders[stride][:, None]]
        return inputs

    def write_state(self, slots: Sequence[CacheSlot], new_state: Arrays, frame_count: int) -> None:
        """Store `frame_count` more feature frames in each slot. The keys and values of `new_state` end with them."""
        indices = np.array([slot.index for slot in slots])
        writes = {stride: self._plan_writes(slots, frame_count, stride) for stride in set(self.cache_strides.values())}
        for name, array in self.storage.items():
            if name not in self.cache_strides:
                array[indices] = new_state[name]
                continue
            if not slots[0].frame_count:
                array[indices] = 0  # A NaN that an earlier stream left would pass through the mask.
            rows, source_columns, columns = writes[self.cache_strides[name]]
            array[indices[rows], :, columns] = new_state[name][rows, :, source_columns]

    def _get_cache_size(self, stride: int) -> int:
        return _subsample(self.prefix_frames + self.left_frames, stride)

    def _locate_frames(self, frame_count: int, stride: int) -> tuple[np.ndarray, np.ndarray]:
        """The frames that a layer caches after `frame_count` feature frames, in order, and the column of each."""
        total, sink_count = _subsample(frame_count, stride), _subsample(self.prefix_frames, stride)
        ring_size = self._get_cache_size(stride) - sink_count
        sinks, recent = np.arange(sink_count), np.arange(max(sink_count, total - ring_size), total)
        offsets = np.concatenate([sinks, sink_count + (recent - sink_count) % ring_size])
        return np.concatenate([sinks, recent]), -1 - offsets

    def _compute_positions(self, slots: Sequence[CacheSlot], stride: int) -> np.ndarray:
        """[slots, cache size], the position of each column relative to the next chunk. Padding has the lowest."""
        cache_size = self._get_cache_size(stride)
        positions = np.full((len(slots), cache_size), -cache_size, np.int64)
        for row, slot in zip(positions, slots, strict=True):
            _, columns = self._locate_frames(slot.frame_count, stride)
            row[columns] = np.arange(-len(columns), 0)
        return positions

    def _plan_writes(self, slots: Sequence[CacheSlot], frame_count: int, stride: int) -> np.ndarray:
        """[3, new cached frames]: the batch row, the column in the graph's output and the column in the slot."""
        writes = []
        for row, slot in enumerate(slots):
            frames, columns = self._locate_frames(total := slot.frame_count + frame_count, stride)
            plan = np.stack([np.full_like(frames, row), frames - _subsample(total, stride), columns])
            writes.append(plan[:, frames >= _subsample(slot.frame_count, stride)])
        return np.concatenate(writes, axis=1)


def _subsample(frame_count: int, stride: int) -> int:
    return -(-frame_count // stride)
