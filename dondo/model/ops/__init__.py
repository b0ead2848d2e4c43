"""Kernel sets: the operations that have an implementation per device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from dondo.model.attention_metadata import AttentionMetadata, SlotMetadata
from dondo.model.cache import LayerState


class RelativePositions(NamedTuple):
    """w2v-BERT's `relative_key` embedding. Key-to-query distances are clamped to `[-max_left, max_right]`."""

    embedding: Tensor  # [max_left + max_right + 1, head_size]
    max_left: int
    max_right: int


@dataclass(frozen=True)
class KernelSet:
    """The outputs of these functions are unspecified, but finite, on the padding frames of a packed batch.

    Attributes:
        name: The value of the recipe key `kernels` that selects this set.
        linear: `(inputs, weight, bias)`, as `torch.nn.functional.linear`.
        attention: `(query, key, value, positions, metadata, dropout)`, from `[batch, heads, frames, head_size]` to
            `[batch, frames, heads, head_size]`. In a stream, `key` and `value` start with the cached frames.
        depthwise_conv: `(inputs, weight, metadata)`, causal over `[batch, frames, channels]`. In a stream, `inputs`
            starts with `kernel_size - 1` cached frames, which have no output.
        slot_attention: `(query, key, value, positions, metadata, storage)`, as `attention` for inference. `key` and
            `value` have only the chunk's frames, and the cached ones are read from `storage`.
        add_layer_norm: `(hidden, branch, scale, norm)` to the sum `hidden + scale * branch` and its layer norm.
            `branch` may be None. The layer norm may be in the autocast dtype.
        capacity_multiple: The capacity of a packed batch must be a multiple of this.
        is_traceable: Whether the functions read a packed layout from tensors only, as `torch.compile` and CUDA graphs
            require.
    """

    name: str
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    attention: Callable[[Tensor, Tensor, Tensor, RelativePositions | None, AttentionMetadata, float], Tensor]
    depthwise_conv: Callable[[Tensor, Tensor, AttentionMetadata], Tensor]
    slot_attention: Callable[[Tensor, Tensor, Tensor, RelativePositions | None, SlotMetadata, LayerState], Tensor]
    add_layer_norm: Callable[[Tensor, Tensor | None, float, nn.LayerNorm], tuple[Tensor, Tensor]]
    capacity_multiple: int = 1
    is_traceable: bool = False
