"""The typed input of one forward and backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from dondo.model.attention_metadata import PackedMetadata


@dataclass(frozen=True)
class PackedInputs:
    frames: Tensor  # [1, capacity, size]
    metadata: PackedMetadata
    is_cached: bool  # Whether `frames` holds the frozen layers' output instead of features


@dataclass(frozen=True)
class RowTargets:
    """The targets of an auxiliary loss."""

    values: Tensor
    row_count: int  # Clips that have a target
    weight: float


@dataclass(frozen=True)
class Microbatch:
    """One process's rows for one accumulation step. The weights make a step's losses sum to their weighted mean."""

    inputs: PackedInputs
    time_mask: Tensor  # [1, capacity]
    labels: Tensor  # Of all clips, concatenated
    label_lengths: tuple[int, ...]
    ctc_weight: float  # 0 if the microbatch only repeats a row to keep the processes synchronised
    seed: int  # For dropout
    full_context_inputs: PackedInputs | None = None  # The same clips at the same offsets, with full context
    distillation_weight: float = 0.0
    language: RowTargets | None = None  # Class indices, with -1 for none
    semantic: RowTargets | None = None  # Sentence embeddings, with zeros for none
    semantic_distance: Literal["cosine", "mse"] = "cosine"
    soft_targets: RowTargets | None = None  # A teacher's [output frames, labels] posteriors, with zeros for none

    def to(self, device: torch.device) -> Self:
        return _map_tensors(self, lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        """Called by `DataLoader`."""
        return _map_tensors(self, Tensor.pin_memory)


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{field.name: _map_tensors(getattr(value, field.name), function) for field in fields(value)}
        )
    return value
