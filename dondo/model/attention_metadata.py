"""Clip boundaries, chunk ranges and cache lengths, from which each kernel set builds its attention mask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dondo.audio.chunking import Chunking


class Bound(IntEnum):
    """Columns of `PackedMetadata.bounds`. Values are indices into the packed sequence, and ends are exclusive.

    A frame attends to `[KEY_START, KEY_END)` and to the attention sinks `[CLIP_START, PREFIX_END)`. The frames in
    `[QUERY_START, QUERY_END)` attend to it. A padding frame attends only to itself, and its clip is empty.
    """

    CLIP_START = 0
    CLIP_END = 1
    PREFIX_END = 2
    KEY_START = 3
    KEY_END = 4
    QUERY_START = 5
    QUERY_END = 6


@dataclass  # If it were frozen, torch 2.11 would guard compiled layers on the length of its tuples, the clip count.
class PackedMetadata:
    """Layout of clips that are concatenated in one `[1, capacity, hidden]` tensor.

    Compiled layers and CUDA graphs read only `bounds`, so the layout is data to them and not a shape.
    """

    bounds: Tensor  # [capacity, len(Bound)], int32
    offsets: tuple[int, ...]
    lengths: tuple[int, ...]
    is_chunked: bool = False

    @classmethod
    def from_lengths(
        cls,
        lengths: Sequence[int],
        stride: int = 1,
        capacity_multiple: int = 1,
        chunking: Chunking | None = None,
        prefix_lengths: Sequence[int] | None = None,
    ) -> "PackedMetadata":
        """Lay out clips end to end.

        Args:
            lengths: Frames in each clip, prefix included.
            stride: The model's subsampling factor. Each clip starts at a multiple of it.
            capacity_multiple: The capacity is rounded up to a multiple of this.
            chunking: Chunk size and left context, or None for full context.
            prefix_lengths: Prefix frames in each clip. With `chunking` they are attention sinks.
        """
        *offsets, end = accumulate((round_up(length, stride) for length in lengths), initial=0)
        return cls.from_offsets(offsets, lengths, round_up(end, capacity_multiple), chunking, prefix_lengths)

    @classmethod
    def from_offsets(
        cls,
        offsets: Sequence[int],
        lengths: Sequence[int],
        capacity: int,
        chunking: Chunking | None = None,
        prefix_lengths: Sequence[int] | None = None,
    ) -> "PackedMetadata":
        """As `from_lengths`, with the start of each clip and the capacity given."""
        bounds = np.arange(capacity, dtype=np.int32)[:, None].repeat(len(Bound), axis=1)
        bounds[:, [Bound.KEY_END, Bound.QUERY_END]] += 1
        for offset, length, prefix in zip(offsets, lengths, prefix_lengths or [0] * len(lengths), strict=True):
            bounds[offset : offset + length] = offset + _compute_clip_bounds(length, prefix, chunking)
        return cls(torch.from_numpy(bounds), tuple(offsets), tuple(lengths), chunking is not None)

    @property
    def capacity(self) -> int:
        return self.bounds.shape[0]

    def to(self, device: torch.device, non_blocking: bool = False) -> "PackedMetadata":
        return replace(self, bounds=self.bounds.to(device, non_blocking=non_blocking))

    def subsample(self, stride: int) -> "PackedMetadata":
        """The layout after a strided layer. Clips and chunks must start at multiples of `stride`."""
        return PackedMetadata(
            (self.bounds[::stride] + stride - 1) // stride,
            tuple(offset // stride for offset in self.offsets),
            tuple(-(-length // stride) for length in self.lengths),
            self.is_chunked,
        )

    def build_frame_mask(self) -> Tensor:
        """[capacity], false on padding."""
        return self.bounds[:, Bound.CLIP_START] < self.bounds[:, Bound.CLIP_END]

    def build_window_mask(self, kernel_size: int, stride: int) -> Tensor:
        """[capacity / stride, kernel_size], true where a centred convolution window reads its own clip."""
        bounds, device = self.bounds[::stride], self.bounds.device
        centers = torch.arange(0, self.capacity, stride, device=device)
        frames = centers[:, None] + torch.arange(kernel_size, device=device) - kernel_size // 2
        return (frames >= bounds[:, Bound.CLIP_START, None]) & (frames < bounds[:, Bound.CLIP_END, None])

    def unpack(self, frames: Tensor) -> list[Tensor]:
        """`[capacity, ...]` to one view per clip."""
        sizes = [size for pair in zip(self.lengths, self._get_gaps(), strict=True) for size in pair]
        return list(frames.split(sizes)[::2])

    def pack(self, clips: Sequence[Tensor]) -> Tensor:
        """One tensor per clip to `[capacity, ...]`, with zeros on padding."""
        return concatenate_with_gaps(clips, self._get_gaps())

    def compute_clip_means(self, frames: Tensor) -> Tensor:
        """`[capacity, size]` to `[clips, size]`, in fp32."""
        return torch.stack([clip.mean(dim=0) for clip in self.unpack(frames.float())])

    def _get_gaps(self) -> list[int]:
        ends = (*self.offsets[1:], self.capacity)
        return [end - offset - length for offset, length, end in zip(self.offsets, self.lengths, ends, strict=True)]


@dataclass(frozen=True)
class StreamMetadata:
    """Equal-length chunks in a `[batch, frames, hidden]` tensor. Each attends to itself and to its cache."""

    cache_lengths: Tensor | None = None  # [batch] cached frames after the left padding; None without padding
    lookahead_frames: int = 0  # Trailing frames that are left out of the new cache

    def subsample(self, stride: int) -> "StreamMetadata":
        """The metadata after a strided layer."""
        cache_lengths = None if self.cache_lengths is None else (self.cache_lengths + stride - 1) // stride
        return StreamMetadata(cache_lengths, self.lookahead_frames // stride)

    def build_attention_mask(self, cached_frames: int, frame_count: int) -> Tensor | None:
        """[batch, 1, 1, cached_frames + frame_count], true on the cache's padding."""
        if self.cache_lengths is None:
            return None
        positions = torch.arange(-cached_frames, frame_count, device=self.cache_lengths.device)
        return positions < -self.cache_lengths[:, None, None, None]


@dataclass(frozen=True, kw_only=True)
class SlotMetadata(StreamMetadata):
    """Chunks whose cached keys and values are rows of `[slots, heads, prefix_frames + left_frames, head_size]` tensors.

    A row is the prefix, followed by a ring buffer of the left context. `cache_lengths` counts evicted frames too.
    The state that a layer returns has only the chunk's new keys and values, for the caller to store.
    """

    slots: Tensor  # [batch] row indices, int64
    prefix_frames: int
    left_frames: int

    def subsample(self, stride: int) -> "SlotMetadata":
        sizes: dict[str, Any] = {
            "prefix_frames": -(-self.prefix_frames // stride),
            "left_frames": self.left_frames // stride,
        }
        return replace(self, **vars(super().subsample(stride)) | sizes)

    @cached_property
    def cache_positions(self) -> Tensor:
        """[batch, cached frames], int32: each entry's position relative to the chunk, or 0 if it is unused."""
        assert self.cache_lengths is not None
        entries = torch.arange(self.prefix_frames + self.left_frames, device=self.slots.device)
        first_positions = entries - self.cache_lengths[:, None]  # Before the ring buffer wraps around.
        is_in_ring = (entries >= self.prefix_frames) & (first_positions < 0)
        ring_positions = first_positions % self.left_frames - self.left_frames
        return torch.where(is_in_ring, ring_positions, first_positions.clamp(max=0)).int()

    def compute_ring_indices(self, start: int, end: int) -> Tensor:
        """[batch, end - start]: the entries that store the chunk's frames from `start` to `end`."""
        assert self.cache_lengths is not None
        positions = self.cache_lengths[:, None] + torch.arange(start, end, device=self.slots.device)
        return self.prefix_frames + (positions - self.prefix_frames) % self.left_frames


AttentionMetadata = PackedMetadata | StreamMetadata


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def concatenate_with_gaps(clips: Sequence[Tensor], gaps: Sequence[int]) -> Tensor:
    """Concatenate along the first dimension, with `gaps[i]` zero frames after `clips[i]`."""
    zeros = clips[0].new_zeros(max(gaps), *clips[0].shape[1:])
    parts = [part for clip, gap in zip(clips, gaps, strict=True) for part in (clip, zeros[:gap]) if len(part)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def pad_clips(clips: Sequence[Tensor]) -> Tensor:
    """`[clips, max_length, ...]`. Unlike that of `pad_sequence`, its backward pass is linear in the clip count."""
    max_length = max(map(len, clips))
    return concatenate_with_gaps(clips, [max_length - len(clip) for clip in clips]).unflatten(0, (-1, max_length))


def _compute_clip_bounds(length: int, prefix_length: int, chunking: Chunking | None) -> np.ndarray:
    """The rows of `bounds` for a clip at offset 0. With full context all rows are equal, and one is returned."""
    if chunking is None:
        return np.array([0, length, 0, 0, length, 0, length])
    chunks = chunking.compute_chunk_indices(prefix_length, length)
    columns = np.broadcast_arrays(
        0,
        length,
        prefix_length,
        chunks.searchsorted(chunks - chunking.left_chunks),
        chunks.searchsorted(chunks, "right"),
        chunks.searchsorted(chunks),
        chunks.searchsorted(chunks + chunking.left_chunks, "right"),
    )
    bounds = np.stack(columns, axis=1)
    bounds[:prefix_length, Bound.QUERY_END] = length
    return bounds
