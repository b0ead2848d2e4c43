"""`torch.compile` for training: one compiled conformer layer serves all layers and batches."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dondo.model.attention_metadata import AttentionMetadata, PackedMetadata
from dondo.model.cache import LayerState
from dondo.model.layers import ConformerLayer, LayerOutput, run_conformer_layer
from dondo.model.ops.selection import describe_error, require_close
from dondo.model.precision import autocast, fork_seeded_rng, uncached_autocast
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC

MAX_CHECK_CAPACITY = 8192  # The check runs before the microbatch size is fitted to memory.
INDUCTOR_OPTIONS = {
    "fallback_random": True,  # The dropout masks of eager mode, so that compiling does not change the training run.
    "triton.autotune_pointwise": False,
}

log = logging.getLogger(__name__)


def has_trained_layers(model: Wav2Vec2BertForCTC) -> bool:
    return any(parameter.requires_grad for parameter in model.wav2vec2_bert.encoder.layers[-1].parameters())


def compile_layers(model: Wav2Vec2BertForCTC, dtype: torch.dtype, capacity: int, backend: Any = "inductor") -> bool:
    """Compile the conformer layers for passes with gradients, and check the result against eager mode.

    Args:
        model: A model on its device, with its kernel set chosen and at least one trained layer.
        dtype: The autocast dtype.
        capacity: A typical frame count, for which the kernels are tuned. Other counts cause no recompilation.
        backend: A `torch.compile` backend.

    Returns:
        False if compiling failed or gave other results. That is logged, and the layers stay eager.
    """
    layers: list[Any] = list(model.wav2vec2_bert.encoder.layers)
    if not (kernels := model.kernels).is_traceable:  # The graph then breaks around these two calls.
        attention, depthwise_conv = map(torch.compiler.disable, (kernels.attention, kernels.depthwise_conv))
        model.set_kernels(replace(kernels, attention=attention, depthwise_conv=depthwise_conv))
    options: Any = INDUCTOR_OPTIONS if backend == "inductor" else None
    compiled = torch.compile(run_conformer_layer, backend=backend, options=options)
    implementation = partial(_run_compiled, compiled)
    try:
        capacity = min(capacity, MAX_CHECK_CAPACITY)
        lengths = [1 + capacity // 3, 1 + capacity // 2]
        metadata = PackedMetadata.from_lengths(lengths, 1, capacity).to(model.device)
        model.train()
        actual = _run_check_pass(implementation, layers[-1], metadata, dtype)
        require_close(actual, _run_check_pass(run_conformer_layer, layers[-1], metadata, dtype), dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compiler errors share no base class.
        log.warning("Training without torch.compile, which is slower: %s.", describe_error(error))
        return False
    for layer in layers:
        layer.implementation = implementation
    return True


def _run_compiled(
    compiled: Callable[..., LayerOutput],
    layer: ConformerLayer,
    hidden: Tensor,
    metadata: AttentionMetadata,
    state: LayerState,
) -> LayerOutput:
    """Normalises all that the graph is guarded on, so that the first trained layer needs no graph of its own."""
    if not (torch.is_grad_enabled() and isinstance(metadata, PackedMetadata)):
        return run_conformer_layer(layer, hidden, metadata, state)
    hidden = hidden.float()
    if layer.training and not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_()
    torch._dynamo.maybe_mark_dynamic(hidden, 1)
    torch._dynamo.maybe_mark_dynamic(metadata.bounds, 0)
    # The weight cache has no effect in a compiled graph, but CUDA graph capture disables it, which is guarded.
    with uncached_autocast(hidden.device):
        return compiled(layer, hidden, metadata, state)


def _run_check_pass(
    implementation: Callable[..., LayerOutput], layer: ConformerLayer, metadata: PackedMetadata, dtype: torch.dtype
) -> dict[str, Tensor]:
    device, parameters = metadata.bounds.device, [each for each in layer.parameters() if each.requires_grad]
    with fork_seeded_rng(device, 0):
        hidden, grad_output = torch.randn(
            2, 1, metadata.capacity, *layer.final_layer_norm.normalized_shape, device=device
        )
        hidden = hidden.clone().requires_grad_()
        with autocast(device, dtype):
            output = implementation(layer, hidden, metadata, LayerState())[0]
        grad_hidden, *gradients = torch.autograd.grad(output, [hidden, *parameters], grad_output.to(output.dtype))
    parameter_gradient = torch.cat([gradient.flatten() for gradient in gradients])
    return {"layer output": output, "input gradient": grad_hidden, "parameter gradient": parameter_gradient}
