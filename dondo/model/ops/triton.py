"""The Triton kernel set, as PyTorch custom operators where training needs them."""

import math
from typing import Any

import torch
import triton
from torch import Tensor, nn
from torch.nn import functional

from dondo.model.attention_metadata import AttentionMetadata, Bound, SlotMetadata, StreamMetadata, round_up
from dondo.model.cache import LayerState
from dondo.model.ops import KernelSet, RelativePositions, reference, triton_kernels

ATTENTION_BLOCK_FRAMES = triton_kernels.BLOCK.value
CAPACITY_MULTIPLE = 2 * ATTENTION_BLOCK_FRAMES  # Leaves whole blocks after one adapter layer.
TABLE_SIZE_MULTIPLE = 16  # Aligns the table's matmuls for tensor cores.
FORWARD_OPTIONS = {"num_warps": 4, "num_stages": 3}
BACKWARD_QUERY_OPTIONS = {"num_warps": 4, "num_stages": 2}
BACKWARD_KEY_VALUE_OPTIONS = {"num_warps": 4, "num_stages": 2}
SLOT_ATTENTION_OPTIONS = {"BLOCK_QUERIES": 16, "num_warps": 4, "num_stages": 2}
LAYER_NORM_BLOCK_ELEMENTS = 2048
CONV_OPTIONS = {"BLOCK_FRAMES": 32, "BLOCK_CHANNELS": 128, "num_warps": 4}
CONV_WEIGHT_OPTIONS = {"BLOCK_FRAMES": 64, "BLOCK_CHANNELS": 64, "num_warps": 2}


def _launch(kernel: Any, grid: tuple[int, int], *tensors: Tensor | None, **options: Any) -> None:
    with torch.cuda.device_of(tensors[0]):  # Triton launches on the current device.
        kernel[grid](*tensors, **options)


def _launch_attention(
    kernel: Any,
    tensors: tuple[Tensor, ...],
    max_left: int,
    max_right: int,
    options: dict[str, Any],
    grid: tuple[int, int] | None = None,
) -> None:
    """`tensors` starts with the query, key, value and table."""
    frame_count, head_count, head_size = tensors[0].shape
    is_fp32 = tensors[0].dtype == torch.float32
    _launch(
        kernel,
        grid or (frame_count // ATTENTION_BLOCK_FRAMES, head_count),
        *tensors,
        HEADS=head_count,
        HEAD_SIZE=head_size,
        TABLE_SIZE=tensors[3].shape[2],
        MAX_LEFT=max_left,
        MAX_RIGHT=max_right,
        SCALE=head_size**-0.5,
        PRECISION="tf32x3" if is_fp32 else "tf32",  # Three TF32 matmuls keep fp32 accuracy. 16-bit inputs ignore it.
        **options | ({"num_stages": 1} if is_fp32 else {}),  # Pipelined fp32 tiles exceed sm89's shared memory.
    )


@torch.library.custom_op("dondo::attention", mutates_args=())
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    table: Tensor,
    bounds: Tensor,
    seed: Tensor | None,
    max_left: int,
    max_right: int,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    output, stats = _allocate_attention_outputs(query)
    inputs = (tensor.contiguous() for tensor in (query, key, value, table, bounds))
    tensors: Any = (*inputs, seed, output, stats)
    options = FORWARD_OPTIONS | {"DROPOUT": dropout}
    _launch_attention(triton_kernels.attention_forward, tensors, max_left, max_right, options)
    return output, stats


@_attention.register_fake
def _allocate_attention_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], 3, query.shape[0], dtype=torch.float32)


@torch.library.custom_op("dondo::attention_backward", mutates_args=())
def _attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    table: Tensor,
    bounds: Tensor,
    seed: Tensor | None,
    output: Tensor,
    stats: Tensor,
    grad_output: Tensor,
    max_left: int,
    max_right: int,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_query, grad_key, grad_value, grad_table = _allocate_attention_gradients(query, key, value, table)
    inputs: Any = (*(tensor.contiguous() for tensor in (query, key, value, table, bounds)), seed)
    shared = (stats, grad_output.contiguous(), stats.new_empty(query.shape[1], query.shape[0]))
    limits, constants = (max_left, max_right), {"DROPOUT": dropout}
    tensors = (*inputs, output, *shared, grad_query, grad_table.zero_())
    _launch_attention(triton_kernels.attention_backward_query, tensors, *limits, BACKWARD_QUERY_OPTIONS | constants)
    tensors = (*inputs, *shared, grad_key, grad_value)
    _launch_attention(
        triton_kernels.attention_backward_key_value, tensors, *limits, BACKWARD_KEY_VALUE_OPTIONS | constants
    )
    return grad_query, grad_key, grad_value, grad_table


@_attention_backward.register_fake
def _allocate_attention_gradients(*inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:4])


def _save_attention_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.settings = inputs[6:]


def _differentiate_attention(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_attention_backward(*ctx.saved_tensors, grad_output, *ctx.settings), *[None] * 5


_attention.register_autograd(_differentiate_attention, setup_context=_save_attention_context)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: RelativePositions | None,
    metadata: AttentionMetadata,
    dropout: float,
) -> Tensor:
    if isinstance(metadata, StreamMetadata):
        return reference.KERNELS.attention(query, key, value, positions, metadata, dropout)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    table, max_left, max_right = _build_bias_table(query, positions)
    seed = torch.randint(2**30, (1,), dtype=torch.int32, device=query.device) if dropout else None
    return _attention(query, key, value, table, metadata.bounds, seed, max_left, max_right, dropout)[0][None]


def _build_bias_table(query: Tensor, positions: RelativePositions | None) -> tuple[Tensor, int, int]:
    """The bias of each `[frames, heads, head_size]` query at each distance, and the limits of the distance."""
    if positions is None:  # A table of zeros with w2v-BERT 2.0's limits reuses the conformer layers' compiled kernels.
        max_left, max_right = 64, 8
        table = query.new_zeros(*query.shape[:2], round_up(max_left + max_right + 1, TABLE_SIZE_MULTIPLE))
    else:
        embedding, max_left, max_right = positions
        padding = -embedding.shape[0] % TABLE_SIZE_MULTIPLE
        table = functional.linear(query, functional.pad(embedding * query.shape[2] ** -0.5, (0, 0, 0, padding)))
    return table, max_left, max_right


def slot_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: RelativePositions | None,
    metadata: SlotMetadata,
    storage: LayerState,
) -> Tensor:
    row_count, head_count, frame_count, _ = query.shape
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1).contiguous() for tensor in (query, key, value))
    table, max_left, max_right = _build_bias_table(query, positions)
    output = torch.empty_like(query)
    tensors = (query, key, value, table, storage.keys, storage.values, metadata.slots, metadata.cache_positions, output)
    grid = (row_count * triton.cdiv(frame_count, SLOT_ATTENTION_OPTIONS["BLOCK_QUERIES"]), head_count)
    options = SLOT_ATTENTION_OPTIONS | {"frame_count": frame_count, "cached_count": storage.keys.shape[2]}
    _launch_attention(triton_kernels.slot_attention, tensors, max_left, max_right, options, grid)
    return output.unflatten(0, (row_count, frame_count))


def add_layer_norm(hidden: Tensor, branch: Tensor | None, scale: float, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    """Under autocast, PyTorch adds, normalises and casts in three passes over memory. This takes one."""
    if torch.is_grad_enabled():  # In training, `torch.compile` fuses them.
        return reference.add_layer_norm(hidden, branch, scale, norm)
    hidden, size, device_type = hidden.contiguous(), hidden.shape[-1], hidden.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else hidden.dtype
    total, output = hidden if branch is None else torch.empty_like(hidden), torch.empty_like(hidden, dtype=dtype)
    tensors = (hidden, None if branch is None else branch.contiguous(), norm.weight, norm.bias, total, output)
    row_count, block_size = hidden.numel() // size, triton.next_power_of_2(size)
    block_rows = max(1, LAYER_NORM_BLOCK_ELEMENTS // block_size)
    sizes = {"row_count": row_count, "SIZE": size, "BLOCK_SIZE": block_size, "BLOCK_ROWS": block_rows}
    grid = (triton.cdiv(row_count, block_rows), 1)
    _launch(triton_kernels.add_layer_norm, grid, *tensors, **sizes, SCALE=float(scale), EPS=norm.eps)
    return total, output


def _launch_conv(kernel: Any, tensors: tuple[Tensor, ...], options: dict[str, int], **constants: int) -> None:
    frame_count, channel_count = tensors[0].shape
    block_channels = math.gcd(channel_count, options["BLOCK_CHANNELS"])
    grid = (frame_count // options["BLOCK_FRAMES"], channel_count // block_channels)
    _launch(kernel, grid, *tensors, CHANNELS=channel_count, **options | constants | {"BLOCK_CHANNELS": block_channels})


@torch.library.custom_op("dondo::depthwise_conv", mutates_args=())
def _depthwise_conv(inputs: Tensor, weight: Tensor, bounds: Tensor, transposed: bool) -> Tensor:
    output = inputs.new_empty(inputs.shape)
    tensors = (inputs.contiguous(), weight.contiguous(), bounds.contiguous(), output)
    _launch_conv(triton_kernels.depthwise_conv, tensors, CONV_OPTIONS, KERNEL_SIZE=len(weight), TRANSPOSED=transposed)
    return output


@torch.library.custom_op("dondo::depthwise_conv_backward_weight", mutates_args=())
def _depthwise_conv_backward_weight(inputs: Tensor, weight: Tensor, bounds: Tensor, grad_output: Tensor) -> Tensor:
    partial_sums = weight.new_empty(len(inputs) // CONV_WEIGHT_OPTIONS["BLOCK_FRAMES"], *weight.shape)
    tensors = (inputs.contiguous(), grad_output.contiguous(), bounds.contiguous(), partial_sums)
    sizes = {"KERNEL_SIZE": len(weight), "BLOCK_LAGS": triton.next_power_of_2(len(weight))}
    _launch_conv(triton_kernels.depthwise_conv_backward_weight, tensors, CONV_WEIGHT_OPTIONS, **sizes)
    return partial_sums.sum(0)


def _save_conv_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _differentiate_conv(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    inputs, weight, bounds = ctx.saved_tensors
    needs_weight = ctx.needs_input_grad[1]
    grad_weight = _depthwise_conv_backward_weight(inputs, weight, bounds, grad_output) if needs_weight else None
    return _depthwise_conv(grad_output, weight, bounds, True), grad_weight, None, None


_depthwise_conv.register_fake(lambda inputs, *_: inputs.new_empty(inputs.shape))
_depthwise_conv_backward_weight.register_fake(lambda _, weight, *__: weight.new_empty(weight.shape))
_depthwise_conv.register_autograd(_differentiate_conv, setup_context=_save_conv_context)


def depthwise_conv(inputs: Tensor, weight: Tensor, metadata: AttentionMetadata) -> Tensor:
    if isinstance(metadata, StreamMetadata) and not isinstance(metadata, SlotMetadata):
        return reference.KERNELS.depthwise_conv(inputs, weight, metadata)
    weight = weight.squeeze(1).T.float().contiguous()
    if not isinstance(metadata, StreamMetadata):
        return _depthwise_conv(inputs.squeeze(0), weight, metadata.bounds, False)[None]
    # The rows are convolved as one clip. Only the outputs of the cached frames, which are dropped, read another row.
    frames = inputs.flatten(0, 1)
    if padding := -len(frames) % CONV_OPTIONS["BLOCK_FRAMES"]:
        frames = functional.pad(frames, (0, 0, 0, padding))
    output = _depthwise_conv(frames, weight, frames.new_zeros(len(frames), len(Bound), dtype=torch.int32), False)
    return output[: len(frames) - padding].view_as(inputs)[:, len(weight) - 1 :]


KERNELS = KernelSet(
    "triton",
    functional.linear,
    attention,
    depthwise_conv,
    slot_attention,
    add_layer_norm,
    CAPACITY_MULTIPLE,
    is_traceable=True,
)
