"""The kernel set of an ONNX trace, which records calls to `dondo.export.functions`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.onnx.ops import symbolic

from dondo.export import functions
from dondo.model.attention_metadata import AttentionMetadata, SlotMetadata
from dondo.model.cache import LayerState
from dondo.model.ops import RelativePositions, reference


@dataclass(frozen=True, kw_only=True)
class GraphSlotMetadata(SlotMetadata):
    """Slots whose layout the graph does not know, since its caller passes the position of each cached frame."""

    past_positions: Tensor
    prefix_frames: int = 0
    left_frames: int = 0


def call_function(function: Any, inputs: Sequence[Tensor | None], shape: Sequence[int], **attributes: Any) -> Tensor:
    """Record a call to a function of `dondo.export.functions`, whose fp32 output has `shape`."""
    name, version = f"{functions.DOMAIN.domain}::{function.name}", functions.DOMAIN.version
    return symbolic(name, inputs, attributes, dtype=torch.float32, shape=shape, version=version)


def _call_attention(
    function: Any, query: Tensor, key: Tensor, value: Tensor, positions: RelativePositions | None, *cache: Tensor | None
) -> Tensor:
    batch_size, head_count, frame_count, head_size = query.shape
    embedding, max_left, _ = positions or RelativePositions(torch.zeros(1, head_size), 0, 0)
    inputs = (query * head_size**-0.5, key, value, embedding, torch.tensor([max_left]), *cache)
    return call_function(function, inputs, (batch_size, frame_count, head_count, head_size))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: RelativePositions | None,
    metadata: AttentionMetadata,
    dropout: float,
) -> Tensor:
    """Only for whole, unpadded clips."""
    return _call_attention(functions.attend_in_blocks, query, key, value, positions)


def _attend_slots(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: RelativePositions | None,
    metadata: SlotMetadata,
    storage: LayerState,
) -> Tensor:
    assert isinstance(metadata, GraphSlotMetadata)
    cache = (storage.keys, storage.values, metadata.cache_lengths, metadata.slots, metadata.past_positions)
    return _call_attention(functions.attend_with_cache, query, key, value, positions, *cache)


KERNELS = replace(
    reference.KERNELS,
    name="onnx",
    attention=_attend,
    slot_attention=_attend_slots,
    depthwise_conv=lambda inputs, weight, _: reference.convolve_channels_last(inputs, weight),
)
