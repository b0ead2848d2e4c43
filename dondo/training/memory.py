"""Fitting a step to memory before training: gradient accumulation, gradient checkpointing and CUDA graphs."""

import gc
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from dondo.audio.fbank import FEATURE_DIM, FRAMES_PER_S
from dondo.audio.online_cmvn import TAIL_PADDING_FRAMES
from dondo.errors import DondoError
from dondo.model.ops.reference import MAX_SAVED_KEYS
from dondo.model.precision import autocast
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.resources import get_available_memory
from dondo.training.data.dataset import Example, MicrobatchDataset
from dondo.training.data.sampler import get_max_part_frames
from dondo.training.distributed import get_local_process_count, is_sharded
from dondo.training.losses import compute_loss_terms, sum_loss_terms

HEADROOM_RATIO = 0.08  # Of the GPU's memory, for fragmentation over a long run.
MAX_HOST_MEMORY_RATIO = 0.6  # Of the available memory, for the estimate of a step on a CPU.
# The graphs' pool, its fragmentation, and the eager passes each need one microbatch's activations.
CUDA_GRAPH_MEMORY_FACTOR = 3


class MemoryPlan(NamedTuple):
    accumulation: int
    gradient_checkpointing: bool
    fits_cuda_graphs: bool = False

    @classmethod
    def merge(cls, plans: "list[MemoryPlan]") -> "MemoryPlan":
        """Return the plan that fits every process."""
        accumulation, checkpointing, fits_cuda_graphs = zip(*plans, strict=True)
        return cls(max(accumulation), any(checkpointing), all(fits_cuda_graphs))


def raises_out_of_memory(device: torch.device) -> bool:
    """Whether exhausting `device`'s memory raises an error. On a CPU the operating system kills the process."""
    return device.type == "cuda"


def fits_in_host_memory(model: Wav2Vec2BertForCTC, dataset: MicrobatchDataset, dtype: torch.dtype) -> bool:
    """Whether a step fits in the host's memory without gradient checkpointing, which leaves results unchanged."""
    frames = sum(_get_worst_case_shapes(dataset)[0])
    trained_bytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    required = 3 * trained_bytes + estimate_activation_bytes(model, frames, dtype)  # Gradients and AdamW's moments.
    return required <= MAX_HOST_MEMORY_RATIO * get_available_memory() / get_local_process_count()


def estimate_activation_bytes(model: Wav2Vec2BertForCTC, frame_count: int, dtype: torch.dtype) -> int:
    """Return an upper bound on the bytes that the CPU kernels save for the backward pass."""
    config, layers = model.config, model.wav2vec2_bert.encoder.layers
    layer_count = config.add_adapter + sum(
        any(weight.requires_grad for weight in layer.parameters()) for layer in layers
    )
    frame_values = 4 * config.intermediate_size + 26 * config.hidden_size + config.num_attention_heads * MAX_SAVED_KEYS
    return layer_count * frame_count * frame_values * dtype.itemsize


def fit_by_trial(
    model: Wav2Vec2BertForCTC,
    dataset: MicrobatchDataset,
    dtype: torch.dtype,
    start_layer: int,
    gradient_checkpointing: bool | None,
) -> MemoryPlan:
    """Find the cheapest plan under which the largest possible microbatch runs.

    Accumulation is raised first, since it adds no computation. If `gradient_checkpointing` is None,
    checkpointing is enabled only if the longest clip does not fit alone.

    Raises:
        DondoError: The longest clip does not fit under any allowed plan.
    """
    for checkpointing in (False, True) if gradient_checkpointing is None else (gradient_checkpointing,):
        if checkpointing:
            model.activation_checkpointing_enable()
        trial = dataset
        while True:
            shapes = _get_worst_case_shapes(trial)
            try:
                fits_cuda_graphs = [_run_trial_step(model, trial, lengths, dtype, start_layer) for lengths in shapes]
                return MemoryPlan(trial.accumulation, checkpointing, all(fits_cuda_graphs))
            except torch.OutOfMemoryError:
                pass
            finally:
                model.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()
            if _get_max_microbatch_frames(trial) <= trial.sampler.frames.max():
                break
            trial = replace(trial, accumulation=trial.accumulation + 1 + trial.accumulation // 2)
    remedy = "Set lora.rank=32" if checkpointing else "Set gradient_checkpointing=true, lora.rank=32"
    raise DondoError(
        f"One clip of {shapes[0][0] / FRAMES_PER_S:.0f} s does not fit in the GPU's memory. "
        f"{remedy} or model.frozen_layers, or lower data.max_duration_s."
    )


def _get_max_microbatch_frames(dataset: MicrobatchDataset) -> float:
    sampler = dataset.sampler
    step_frames = min(sampler.max_frames, len(sampler.frames) * sampler.frames.max())
    return get_max_part_frames(step_frames, int(sampler.frames.max()), dataset.microbatches_per_step)


def _get_worst_case_shapes(dataset: MicrobatchDataset) -> list[list[int]]:
    """Return the clip lengths of two worst-case microbatches: longest clips, and most saved attention scores."""
    frames = dataset.sampler.frames
    max_length_factor = dataset.augmenter.max_length_factor if dataset.augmenter else 1
    tail_frames = TAIL_PADDING_FRAMES if dataset.chunk_sampler else 0
    max_length = math.ceil(frames.max() * max_length_factor) + tail_frames
    total = max(
        max_length, math.ceil(_get_max_microbatch_frames(dataset) * (max_length_factor + tail_frames / frames.mean()))
    )
    lengths = dict.fromkeys((max_length, min(max_length, MAX_SAVED_KEYS)))
    return [[min(length, total - start) for start in range(0, total, length)] for length in lengths]


def _create_zero_features(frame_count: int, **_: object) -> np.ndarray:
    return np.zeros((frame_count, FEATURE_DIM), np.float32)


def _run_trial_step(
    model: Wav2Vec2BertForCTC, dataset: MicrobatchDataset, lengths: list[int], dtype: torch.dtype, start_layer: int
) -> bool:
    """Run a forward and backward pass with the rest of training's memory reserved. No weight is updated.

    Returns:
        Whether there is memory left for CUDA graphs.
    """
    template = dataset.examples[int(dataset.sampler.frames.argmax())]
    examples = [
        Example(
            load_features=partial(_create_zero_features, length),
            frame_count=length,
            prefix_length=0,
            labels=template.labels[: max(1, length // 2)],
            language=template.language,
            semantic_embedding=template.semantic_embedding,
        )
        for length in lengths
    ]
    trial = replace(dataset, examples=examples, accumulation=1, rank=0, process_count=1)
    trial.get_cached = trial.soft_targets = None
    trial.chunk_sampler = dataset.chunk_sampler and replace(dataset.chunk_sampler, chunk_probability=1.0)
    device, trained_weights = model.device, [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained_weights:  # Gradient accumulation keeps these between microbatches.
        weight.grad = torch.zeros_like(weight)
    # AdamW's two moments, and DDP's buckets.
    copies = 2 / dataset.process_count if is_sharded() else 2 + (dataset.process_count > 1)
    trained_bytes, is_cuda = sum(weight.nbytes for weight in trained_weights), device.type == "cuda"
    headroom = HEADROOM_RATIO * torch.cuda.mem_get_info(device)[1] if is_cuda else 0
    reserved = torch.empty(int(copies * trained_bytes + headroom), dtype=torch.uint8, device=device)
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    with autocast(device, dtype):
        batch = trial.build_microbatch(range(len(examples)), 0, 0).to(device)
        loss = sum_loss_terms(compute_loss_terms(model.train(), model.config, batch, start_layer))
    loss.backward()
    if not is_cuda:
        return False
    allocated = torch.cuda.memory_allocated(device)
    activation_bytes = torch.cuda.max_memory_allocated(device) - allocated
    free_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - allocated
    del reserved
    return CUDA_GRAPH_MEMORY_FACTOR * activation_bytes + 2 * trained_bytes <= free_bytes
