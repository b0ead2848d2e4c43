"""Choosing a kernel set for a device, and checking it there against the reference."""

import logging
import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor
from transformers import Wav2Vec2BertConfig

from dondo.audio.chunking import Chunking
from dondo.errors import DondoError
from dondo.model.attention_metadata import PackedMetadata, SlotMetadata
from dondo.model.cache import LayerState
from dondo.model.ops import KernelSet, RelativePositions, cpu, reference
from dondo.model.precision import autocast

KernelChoice = Literal["auto", "reference", "triton"]

MIN_TRITON_CAPABILITY = (8, 0)  # Triton does not use the tensor cores of older GPUs, such as the T4.
MAX_RELATIVE_ERRORS = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_CHECK_LENGTHS = (301, 1, 74)
_CHECK_PREFIX_LENGTHS = (4, 0, 1)
_CHECK_CHUNKING = Chunking(frames=16, left_chunks=4, stride=2)

log = logging.getLogger(__name__)


class KernelMismatchError(Exception):
    """An optimised implementation disagrees with its reference."""


def select_kernels(
    config: Wav2Vec2BertConfig,
    device: torch.device,
    dtype: torch.dtype,
    choice: KernelChoice = "auto",
    *,
    training: bool = False,
) -> KernelSet:
    """Return the fastest kernel set that is correct on `device`.

    Args:
        config: The model whose sizes the kernels are built for.
        device: Where the model runs.
        dtype: The autocast dtype.
        choice: `auto` logs why Triton is unusable on a GPU and returns the reference. `triton` raises instead.
        training: Whether to check the gradients too.

    Raises:
        DondoError: `choice` is `triton`, and those kernels are unsupported, fail to build or are wrong.
    """
    if choice == "reference":
        return reference.KERNELS
    if choice == "auto" and device.type != "cuda":
        return cpu.KERNELS if device.type == "cpu" else reference.KERNELS
    level, reason = logging.INFO, _get_unsupported_reason(config, device)
    if reason is None:
        try:
            from dondo.model.ops import triton

            check_kernels(triton.KERNELS, config, device, dtype, training=training)
            return triton.KERNELS
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's build errors share no base class.
            level, reason = logging.WARNING, describe_error(error)
    if choice == "triton":
        raise DondoError(f"kernels=triton cannot run here: {reason}. Use kernels=auto.")
    log.log(level, "Using the reference kernels, which are slower than the Triton kernels: %s.", reason)
    return reference.KERNELS


def describe_error(error: Exception) -> str:
    """One line from a compiler's error, which can hold a whole source listing."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('.')}" if lines else type(error).__name__


def _get_unsupported_reason(config: Wav2Vec2BertConfig, device: torch.device) -> str | None:
    if not find_spec("triton"):
        return "the triton package is not installed"
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return f"device '{device.type}' is not a GPU, and TRITON_INTERPRET=1 is not set"
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < MIN_TRITON_CAPABILITY:
        return "the GPU's compute capability ({}.{}) is below {}.{}".format(*capability, *MIN_TRITON_CAPABILITY)
    if config.add_adapter and config.num_adapter_layers > 1:
        return f"num_adapter_layers ({config.num_adapter_layers}) exceeds 1"
    for hidden_size in (config.hidden_size, config.output_hidden_size if config.add_adapter else config.hidden_size):
        if (head_size := hidden_size // config.num_attention_heads) not in (16, 32, 64, 128):
            return f"the attention head size ({head_size}) is not 16, 32, 64 or 128"
    return None


def check_kernels(
    kernels: KernelSet, config: Wav2Vec2BertConfig, device: torch.device, dtype: torch.dtype, *, training: bool
) -> None:
    """Compare `kernels` in `dtype` with the reference in fp32, on random packed clips with and without chunk masks.

    Raises:
        KernelMismatchError: An output, or with `training` a gradient, differs.
    """
    generator = torch.Generator().manual_seed(0)
    head_count, head_size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    max_left, max_right = config.left_max_position_embeddings, config.right_max_position_embeddings

    def run_kernels(kernel_set: KernelSet, inputs: Sequence[Tensor], metadata: PackedMetadata) -> dict[str, Tensor]:
        inputs = [tensor.detach().requires_grad_(training) for tensor in inputs]
        query, key, value, embedding, frames, weight = inputs
        attended = kernel_set.attention(
            query, key, value, RelativePositions(embedding, max_left, max_right), metadata, 0.0
        )
        convolved = kernel_set.depthwise_conv(frames, weight, metadata)
        mask = metadata.build_frame_mask()[:, None]
        results = {"attention": attended.flatten(2) * mask, "convolution": convolved * mask}
        if training:
            gradients = torch.autograd.grad([each.float().square().sum() for each in results.values()], inputs)
            names = ("query", "key", "value", "distance embedding", "convolution input", "convolution weight")
            results |= {f"{name} gradient": gradient for name, gradient in zip(names, gradients, strict=True)}
        return results

    for chunking in (None, _CHECK_CHUNKING):
        layout = (_CHECK_LENGTHS, 2, kernels.capacity_multiple, chunking, _CHECK_PREFIX_LENGTHS)
        metadata = PackedMetadata.from_lengths(*layout).to(device)
        shapes = [
            *[(1, head_count, metadata.capacity, head_size)] * 3,
            (max_left + max_right + 1, head_size),
            (1, metadata.capacity, config.hidden_size),
            (config.hidden_size, 1, config.conv_depthwise_kernel_size),
        ]
        inputs = [(0.5 * torch.randn(shape, generator=generator)).to(device, dtype) for shape in shapes]
        with torch.set_grad_enabled(training):
            expected = run_kernels(reference.KERNELS, [tensor.float() for tensor in inputs], metadata)
            require_close(run_kernels(kernels, inputs, metadata), expected, dtype)
    with torch.no_grad():
        expected = _run_inference_kernels(reference.KERNELS, config, device, torch.float32)
        require_close(_run_inference_kernels(kernels, config, device, dtype), expected, dtype)


def _run_inference_kernels(
    kernels: KernelSet, config: Wav2Vec2BertConfig, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The kernels that have no gradient, on three streams whose caches are empty, partly filled and wrapped around."""
    generator, size = torch.Generator().manual_seed(0), config.hidden_size
    head_count, head_size = config.num_attention_heads, size // config.num_attention_heads
    limits = (config.left_max_position_embeddings, config.right_max_position_embeddings)

    def draw_tensor(*shape: int) -> Tensor:
        return (0.5 * torch.randn(shape, generator=generator)).to(device, dtype)

    lengths, slots = torch.tensor([[0, 20, 150], [3, 0, 2]], device=device)
    metadata = SlotMetadata(lengths, slots=slots, prefix_frames=2, left_frames=64)
    query, key, value = draw_tensor(3, 3, head_count, 18, head_size)
    positions = RelativePositions(draw_tensor(sum(limits) + 1, head_size), *limits)
    storage = LayerState(*draw_tensor(2, 4, head_count, 66, head_size))
    conv_inputs = draw_tensor(3, config.conv_depthwise_kernel_size + 4, size)
    conv_weight = draw_tensor(size, 1, config.conv_depthwise_kernel_size)
    norm = torch.nn.LayerNorm(size, config.layer_norm_eps, device=device)
    norm.weight.data, norm.bias.data = draw_tensor(size).float(), draw_tensor(size).float()
    with autocast(device, dtype):
        total, normalized = kernels.add_layer_norm(draw_tensor(1, 5, size).float(), draw_tensor(1, 5, size), 0.5, norm)
        return {
            "slot attention": kernels.slot_attention(query, key, value, positions, metadata, storage),
            "stream convolution": kernels.depthwise_conv(conv_inputs, conv_weight, metadata),
            "residual sum": total,
            "layer norm": normalized,
            "layer norm without a branch": kernels.add_layer_norm(total, None, 1, norm)[1],
        }


def require_close(actual: dict[str, Tensor], expected: dict[str, Tensor], dtype: torch.dtype) -> None:
    """Raise `KernelMismatchError` if a tensor's relative L2 error exceeds the limit for `dtype`, or is NaN."""
    for name, tensor in expected.items():
        error, norm = (float(each.detach().float().norm()) for each in (actual[name] - tensor, tensor))
        if not error <= MAX_RELATIVE_ERRORS[dtype] * norm:
            raise KernelMismatchError(
                f"the {name} has relative error {error / (norm or 1):.2g}, above {MAX_RELATIVE_ERRORS[dtype]}"
            )
