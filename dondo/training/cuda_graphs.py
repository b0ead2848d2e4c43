"""CUDA graphs of the encoder's forward and backward passes, which replace thousands of launches with two.

`torch.cuda.make_graphed_callables` captures one shape ahead of time, and returns gradients that the next replay
overwrites, which breaks gradient accumulation. These graphs are captured on demand, and share their memory.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dondo.audio.fbank import FEATURE_DIM
from dondo.model.attention_metadata import AttentionMetadata, PackedMetadata
from dondo.model.cache import State
from dondo.model.ops.selection import describe_error, require_close
from dondo.model.precision import autocast, fork_seeded_rng, uncached_autocast
from dondo.model.wav2vec2_bert import Encoder, EncoderOutput, Wav2Vec2BertForCTC
from dondo.training.distributed import pause_gc

WARMUP_PASSES = 2  # Per shape. They compile and tune its kernels, and keep rare shapes from being captured.
MAX_GRAPH_COUNT = 12
MAX_GRAPH_CAPACITY = 16_384  # Frames. The kernels of a larger microbatch run longer than their launches take.

log = logging.getLogger(__name__)


@dataclass
class _CapturedPass:
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    inputs: tuple[Tensor, ...]
    outputs: list[Tensor]
    grad_outputs: list[Tensor | None]  # None for an output that no trained parameter affects
    gradients: list[Tensor]


class _GraphReplay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: _CapturedPass, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.captured = captured
        captured.forward.replay()
        outputs = tuple(output.clone() for output in captured.outputs)
        pairs = zip(outputs, captured.grad_outputs, strict=True)
        ctx.mark_non_differentiable(*(output for output, buffer in pairs if buffer is None))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        for buffer, grad_output in zip(ctx.captured.grad_outputs, grad_outputs, strict=True):
            if buffer is not None:
                buffer.copy_(grad_output)
        ctx.captured.backward.replay()
        return None, *(gradient.detach() for gradient in ctx.captured.gradients)


class GraphedForward:
    """Replaces `Encoder.forward`. Each training pass must be followed by its backward pass before the next."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.eager_forward = encoder, encoder.forward
        self.parameters = {name: weight for name, weight in encoder.named_parameters() if weight.requires_grad}
        self.pass_counts: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, _CapturedPass] = {}
        self.is_capturing = False

    def __call__(
        self, inputs: Tensor, metadata: AttentionMetadata, state: State | None = None, **options: Any
    ) -> EncoderOutput:
        is_training = self.encoder.training and torch.is_grad_enabled()
        if self.is_capturing or not (is_training and isinstance(metadata, PackedMetadata)):
            return self.eager_forward(inputs, metadata, state, **options)
        tensors = (inputs, metadata.bounds, options["time_mask"])
        key = (inputs.shape, inputs.dtype, options["time_mask_layer"], options["start_layer"])
        self.pass_counts[key] += 1
        if key not in self.graphs:
            if self.pass_counts[key] <= WARMUP_PASSES or len(self.graphs) >= MAX_GRAPH_COUNT:
                return self.eager_forward(inputs, metadata, state, **options)
            if all(metadata.capacity > graph.inputs[0].shape[1] for graph in self.graphs.values()):
                self.graphs.clear()  # A smaller graph can reuse the memory blocks of a larger one, but not vice versa.
            self.graphs[key] = self._capture(tensors, metadata, options)
        captured = self.graphs[key]
        for parameter, gradient in zip(self.parameters.values(), captured.gradients, strict=True):
            # Under gradient accumulation, `grad` can still be the buffer that this replay overwrites.
            if parameter.grad is not None and parameter.grad.data_ptr() == gradient.data_ptr():
                parameter.grad = parameter.grad.clone()
        for buffer, tensor in zip(captured.inputs, tensors, strict=True):
            buffer.copy_(tensor)
        hidden, conformer_output, *language_logits = _GraphReplay.apply(captured, *self.parameters.values())
        return EncoderOutput(hidden, conformer_output, language_logits[0] if language_logits else None, None)

    def _capture(self, tensors: tuple[Tensor, ...], metadata: PackedMetadata, options: dict[str, Any]) -> _CapturedPass:
        inputs, bounds, time_mask = buffers = tuple(tensor.clone() for tensor in tensors)
        # Aliases of the parameters, whose autograd nodes are not tied to the default stream or to DDP's hooks.
        aliases: dict[str, Any] = {name: nn.Parameter(weight.detach()) for name, weight in self.parameters.items()}
        largest = next(iter(self.graphs.values()), None)
        pool = largest.forward.pool() if largest else torch.cuda.graph_pool_handle()
        # The loader's and the checkpoint writer's threads allocate pinned memory meanwhile.
        settings: dict[str, Any] = {"pool": pool, "capture_error_mode": "thread_local"}
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        device = inputs.device
        self.is_capturing = True
        try:
            with pause_gc(), uncached_autocast(device), torch.cuda.graph(forward, **settings):
                arguments = (inputs, replace(metadata, bounds=bounds))
                result = torch.func.functional_call(
                    self.encoder, aliases, arguments, options | {"time_mask": time_mask}
                )
        finally:
            self.is_capturing = False
        outputs = [output for output in result if output is not None]
        grad_outputs = [torch.zeros_like(output) if output.requires_grad else None for output in outputs]
        with pause_gc(), torch.autocast(device.type, enabled=False), torch.cuda.graph(backward, **settings):
            trained_outputs = [output for output in outputs if output.requires_grad]
            buffered = [buffer for buffer in grad_outputs if buffer is not None]
            gradients = list(torch.autograd.grad(trained_outputs, list(aliases.values()), buffered))
            if largest:  # One set of gradient buffers serves all graphs.
                torch._foreach_copy_(largest.gradients, gradients)
            gradients = largest.gradients if largest else [gradient.contiguous() for gradient in gradients]
        outputs = [output.detach() for output in outputs]
        return _CapturedPass(forward, backward, buffers, outputs, grad_outputs, gradients)


def enable_cuda_graphs(model: Wav2Vec2BertForCTC, dtype: torch.dtype, capacity: int, start_layer: int) -> bool:
    """Capture the first graph, and use graphs from now on if its replay agrees with eager mode.

    Args:
        model: A model with its trained parameters set, a traceable kernel set, and no LayerDrop.
        dtype: The autocast dtype.
        capacity: The frame count of the first graph.
        start_layer: The layer at which time masks apply.

    Returns:
        False if the encoder has no trained parameter, or if the check failed, which is logged.
    """
    forward = GraphedForward(model.train().wav2vec2_bert)
    if not forward.parameters:
        return False
    try:
        # Each pass has a different layout, so a graph that ignored its inputs would differ.
        for seed in range(WARMUP_PASSES + 2):
            actual = _run_graph_check_pass(forward, forward, dtype, capacity, start_layer, seed)
        require_close(
            actual, _run_graph_check_pass(forward, forward.eager_forward, dtype, capacity, start_layer, seed), dtype
        )
    except Exception as error:  # A failed capture raises whatever the offending operation does.
        log.warning("Training without CUDA graphs, which is slower: %s.", describe_error(error))
        return False
    model.wav2vec2_bert.forward = forward  # type: ignore[method-assign]
    return True


def _run_graph_check_pass(
    graphed: GraphedForward,
    forward: Callable[..., EncoderOutput],
    dtype: torch.dtype,
    capacity: int,
    start_layer: int,
    seed: int,
) -> dict[str, Tensor]:
    parameters = list(graphed.parameters.values())
    device = parameters[0].device
    metadata = PackedMetadata.from_lengths([capacity // 4 + seed, capacity // 2], 2, capacity).to(device)
    with fork_seeded_rng(device, seed):
        features, time_mask = (
            torch.randn(1, capacity, FEATURE_DIM, device=device),
            torch.rand(1, capacity, device=device) < 0.1,
        )
        with autocast(device, dtype):
            output = forward(features, metadata, time_mask=time_mask, time_mask_layer=start_layer, start_layer=0)
        candidates = (output.hidden, output.language_logits)
        outputs = [tensor for tensor in candidates if tensor is not None and tensor.requires_grad]
        gradients = torch.autograd.grad(outputs, parameters, list(map(torch.randn_like, outputs)))
    return {"encoder output": output.hidden.detach(), "gradient norm": torch.stack([grad.norm() for grad in gradients])}
