"""The plain PyTorch kernel set: the parity oracle, and any GPU without Triton.

Transformers gathers a `head_size`-wide embedding for every pair of frames. There are only 73 distances, so each query
is scored against those instead. Queries are processed in blocks, which keeps memory linear in the clip length.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from dondo.model.attention_metadata import (
    AttentionMetadata,
    Bound,
    SlotMetadata,
    StreamMetadata,
    concatenate_with_gaps,
    pad_clips,
)
from dondo.model.cache import LayerState
from dondo.model.ops import KernelSet, RelativePositions

MAX_BLOCK_SCORES = 2**27
MIN_BLOCK_QUERIES = 32
# Up to this key count, the scores saved for the backward pass are smaller than the layer's other activations.
MAX_SAVED_KEYS = 768
MAX_GROUP_PADDING_RATIO = 0.2
# cuDNN attention is excluded: it builds a plan for every new length, which takes longer than the layer.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# From a slice of the queries to [batch, 1, queries or 1, keys], true where attention is not allowed.
MaskBuilder = Callable[[slice], Tensor | None]
Attend = Callable[[Tensor, Tensor, Tensor, RelativePositions | None, MaskBuilder, float], Tensor]
AttendBlock = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]


def attend_per_clip(
    attend: Attend,
    max_padding_ratio: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: RelativePositions | None,
    metadata: AttentionMetadata,
    dropout: float,
) -> Tensor:
    """`KernelSet.attention` in terms of `attend`, which takes one padded batch.

    Packed clips share a batch if that pads none of them by more than `max_padding_ratio`.
    """
    if isinstance(metadata, StreamMetadata):
        mask = metadata.build_attention_mask(key.shape[2] - query.shape[2], query.shape[2])
        return attend(query.contiguous(), key.contiguous(), value.contiguous(), positions, lambda _: mask, dropout)
    inputs = [metadata.unpack(tensor.squeeze(0).transpose(0, 1)) for tensor in (query, key, value)]
    clip_bounds = metadata.unpack(metadata.bounds)
    outputs: dict[int, Tensor] = {}
    for group in _group_by_length(metadata.lengths, max_padding_ratio):
        query, key, value = (pad_clips([clips[i] for i in group]).transpose(1, 2).contiguous() for clips in inputs)
        needs_mask = metadata.is_chunked or metadata.lengths[group[-1]] < query.shape[2]
        bounds = pad_clips([clip_bounds[index] for index in group]) if needs_mask else None
        attended = attend(query, key, value, positions, partial(_build_clip_mask, bounds), dropout)
        outputs |= {index: clip[: metadata.lengths[index]] for index, clip in zip(group, attended, strict=True)}
    return metadata.pack([outputs[index] for index in sorted(outputs)])[None]


def _group_by_length(lengths: Sequence[int], max_padding_ratio: float) -> Iterator[list[int]]:
    """Clip indices, longest first."""
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if group and lengths[index] < (1 - max_padding_ratio) * lengths[group[0]]:
            yield group
            group = []
        group.append(index)
    yield group


def _build_clip_mask(bounds: Tensor | None, queries: slice) -> Tensor | None:
    """`bounds` is [clips, frames, len(Bound)]."""
    if bounds is None:
        return None
    keys = bounds[:, :1, Bound.CLIP_START, None] + torch.arange(bounds.shape[1], device=bounds.device)
    rows = bounds[:, queries, :, None]
    is_before_window = (keys < rows[:, :, Bound.KEY_START]) & (keys >= rows[:, :, Bound.PREFIX_END])
    return (is_before_window | (keys >= rows[:, :, Bound.KEY_END]))[:, None]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: RelativePositions | None,
    build_mask: MaskBuilder,
    dropout: float,
) -> Tensor:
    return attend_in_blocks(attend_fused, MAX_BLOCK_SCORES, query, key, value, positions, build_mask, dropout)


def attend_in_blocks(
    attend_block: AttendBlock,
    max_block_scores: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: RelativePositions | None,
    build_mask: MaskBuilder,
    dropout: float,
    *,
    allow_recompute: bool = True,
) -> Tensor:
    """Attention over one padded batch, with at most `max_block_scores` scores in memory at a time."""
    key_count, cached_frames = key.shape[2], key.shape[2] - query.shape[2]
    block_size = max(MIN_BLOCK_QUERIES, max_block_scores // key.shape[:3].numel())

    def run_block(block: Tensor, key: Tensor, value: Tensor, start: int) -> Tensor:
        mask = build_mask(slice(start, start + block_size))
        bias = _build_bias(block, positions, cached_frames + start, key_count, mask)
        return attend_block(block, key, value, bias, dropout).transpose(1, 2)

    recompute = allow_recompute and key.requires_grad and key_count > MAX_SAVED_KEYS
    run = partial(checkpoint, run_block, use_reentrant=False) if recompute else run_block
    blocks = query.split(block_size, dim=2)
    return torch.cat([run(block, key, value, index * block_size) for index, block in enumerate(blocks)], dim=1)


def attend_fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    with sdpa_kernel(SDPA_BACKENDS) if query.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout)


def attend_unfused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    scores = (query * query.shape[3] ** -0.5) @ key.mT
    return functional.dropout((scores if bias is None else scores.add_(bias)).softmax(dim=-1), dropout) @ value


def _build_bias(
    query: Tensor, positions: RelativePositions | None, first_position: int, key_count: int, mask: Tensor | None
) -> Tensor | None:
    """The position bias and the mask, as one additive term."""
    bias = None if positions is None else _build_position_bias(query, positions, first_position, key_count)
    if mask is None:
        return bias
    # Finite, so that a fully masked padding row does not produce NaN.
    penalty = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(mask, torch.finfo(query.dtype).min / 2)
    return penalty if bias is None else bias.add_(penalty)


def _build_position_bias(query: Tensor, positions: RelativePositions, start: int, key_count: int) -> Tensor:
    """[batch, heads, queries, keys] for queries at positions from `start`."""
    embedding, max_left, max_right = positions
    table = query @ (embedding * query.shape[3] ** -0.5).T
    end, rows = start + query.shape[2], table.shape[:3]

    def pad_with_edges(scores: Tensor, left: int, right: int) -> Tensor:
        return torch.cat([table[..., :1].expand(*rows, left), scores, table[..., -1:].expand(*rows, right)], -1)

    # Outside this band of keys the distance is clamped, so the bias is constant along a row.
    low, high = max(0, start - max_left), min(key_count, end + max_right)
    # Inside it, each row is shifted by one key, which a strided view expresses. The gradient of a gather would be
    # atomic additions, most of them to the same two scores.
    padded = pad_with_edges(table, end - 1 - low, high - start).contiguous()
    strides = (*padded.stride()[:2], padded.shape[3] - 1, 1)
    band = padded.as_strided((*rows, high - low), strides, rows[2] - 1 + max_left)
    return pad_with_edges(band, low, key_count - high)


def attend_to_slots(
    multiply_slots: Callable[[Tensor, Tensor, Tensor, bool], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: RelativePositions | None,
    metadata: SlotMetadata,
    storage: LayerState,
) -> Tensor:
    """`KernelSet.slot_attention` in terms of `multiply_slots`, which computes the same as `_multiply_gathered`."""
    query, cache_positions = query * query.shape[3] ** -0.5, metadata.cache_positions
    cached_scores = multiply_slots(query, storage.keys, metadata.slots, True)
    cached_scores.masked_fill_(cache_positions[:, None, None] == 0, -torch.inf)
    scores = torch.cat([cached_scores, query @ key.mT], dim=3)
    if positions is not None:
        embedding, max_left, max_right = positions
        frames = torch.arange(query.shape[2], device=query.device)
        distance = torch.cat([cache_positions, frames.expand(len(query), -1)], dim=1)[:, None, None] - frames[:, None]
        scores += (query @ embedding.T).gather(3, (distance.clamp(-max_left, max_right) + max_left).expand_as(scores))
    cached_weights, weights = scores.softmax(dim=3).to(value.dtype).tensor_split([cache_positions.shape[1]], dim=3)
    return (multiply_slots(cached_weights, storage.values, metadata.slots, False) + weights @ value).transpose(1, 2)


def _multiply_gathered(inputs: Tensor, storage: Tensor, slots: Tensor, is_transposed: bool) -> Tensor:
    return inputs @ (storage[slots].mT if is_transposed else storage[slots])


def add_layer_norm(hidden: Tensor, branch: Tensor | None, scale: float, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    if branch is not None:
        hidden = hidden + branch if scale == 1 else hidden.add(branch, alpha=scale)
    return hidden, norm(hidden)


def convolve_per_clip(
    convolve: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, weight: Tensor, metadata: AttentionMetadata
) -> Tensor:
    """`KernelSet.depthwise_conv` in terms of the unpadded convolution `convolve`. Zeros separate packed clips."""
    if isinstance(metadata, StreamMetadata):
        return convolve(inputs, weight)
    left_context, clips = weight.shape[2] - 1, metadata.unpack(inputs.squeeze(0))
    gaps = [left_context] * len(clips)
    separated = concatenate_with_gaps([clips[0].detach()[:0], *clips], [*gaps, 0])
    sizes = [size for length in metadata.lengths for size in (length, left_context)][:-1]
    return metadata.pack(convolve(separated[None], weight).squeeze(0).split(sizes)[::2])[None]


def convolve_channels_last(inputs: Tensor, weight: Tensor) -> Tensor:
    # As a channels-last image, the frames need no transposing copy. Time is the height, because oneDNN's backward
    # pass is ten times slower for a wide kernel than for a tall one.
    image = inputs[:, :, None].permute(0, 3, 1, 2)
    return functional.conv2d(image, weight[..., None], groups=inputs.shape[2]).permute(0, 2, 3, 1).squeeze(2)


def _convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    # cuDNN runs the channels-last form one channel at a time.
    return functional.conv1d(inputs.mT.contiguous(), weight, groups=inputs.shape[2]).mT


KERNELS = KernelSet(
    "reference",
    functional.linear,
    partial(attend_per_clip, _attend, MAX_GROUP_PADDING_RATIO),
    partial(convolve_per_clip, _convolve),
    partial(attend_to_slots, _multiply_gathered),
    add_layer_norm,
)
