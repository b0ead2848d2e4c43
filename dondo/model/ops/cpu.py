"""The CPU kernel set: cache-sized attention blocks, a channels-last convolution and oneDNN matmuls.

PyTorch sends fp32 matmuls to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which ships beside it and
already serves bf16, uses it and is about twice as fast there.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dondo.model.ops import KernelSet, RelativePositions, reference

_CPU = torch.cpu.get_capabilities()
USE_ONEDNN = torch.backends.mkldnn.is_available() and bool(_CPU.get("avx512_f")) and "AMD" in str(_CPU.get("cpu_name"))
MIN_ONEDNN_WEIGHT_SIZE = 2**18  # Below this, creating a oneDNN primitive for a new shape costs more than it saves.
MAX_BLOCK_SCORES = 2**21  # Fits the processor's cache.
TARGET_BLOCK_QUERIES = 256


def _run_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _run_onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        grad_rows = grads[0].flatten(0, -2)
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _run_onednn_linear(grads[0], weight.T) if needs_inputs else None,
            _run_onednn_linear(grad_rows.T, inputs.flatten(0, -2).T) if needs_weight else None,
            grad_rows.sum(0) if needs_bias else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (
        USE_ONEDNN
        and inputs.dtype == weight.dtype == torch.float32
        and weight.numel() >= MIN_ONEDNN_WEIGHT_SIZE
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    ):
        return _OneDnnLinear.apply(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: RelativePositions | None,
    build_mask: reference.MaskBuilder,
    dropout: float,
) -> Tensor:
    """Processes the heads in groups: few heads with many queries give faster matmuls than all heads with few."""
    scores_per_head = len(key) * min(query.shape[2], TARGET_BLOCK_QUERIES) * key.shape[2]
    group_size = 2 * max(1, MAX_BLOCK_SCORES // (2 * scores_per_head))
    is_split = query.shape[:3].numel() * key.shape[2] > MAX_BLOCK_SCORES
    attend = partial(reference.attend_in_blocks, _attend_block, MAX_BLOCK_SCORES, allow_recompute=is_split)
    groups = zip(*(tensor.split(group_size, dim=1) for tensor in (query, key, value)), strict=True)
    return torch.cat([attend(q, k, v, positions, build_mask, dropout) for q, k, v in groups], dim=2)


def _attend_block(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    # The fused CPU kernel has no gradient for a bias, and is slow with one in bf16.
    is_unfused = bias is not None and (bias.requires_grad or query.dtype == torch.bfloat16)
    return (reference.attend_unfused if is_unfused else reference.attend_fused)(query, key, value, bias, dropout)


def _multiply_in_place(inputs: Tensor, storage: Tensor, slots: Tensor, is_transposed: bool) -> Tensor:
    """One matmul for each stream, on a view of its slot."""
    storage = storage.mT if is_transposed else storage
    return torch.stack([row @ storage[slot] for row, slot in zip(inputs, slots.tolist(), strict=True)])


KERNELS = KernelSet(
    "cpu",
    linear,
    partial(reference.attend_per_clip, _attend, 0.0),
    partial(reference.convolve_per_clip, reference.convolve_channels_last),
    partial(reference.attend_to_slots, _multiply_in_place),
    reference.add_layer_norm,
)
