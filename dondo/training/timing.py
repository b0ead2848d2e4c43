"""Attributing a run's wall time to its phases."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

Phase = Literal[
    "data_checks",
    "model_loading",
    "kernel_setup",
    "activation_cache",
    "pseudo_labeling",
    "teacher",
    "steps",
    "data_loading",
    "validation",
    "checkpoints",
    "other",
]


class PhaseTimer:
    """Adds each second to exactly one entry of `totals`: that of the innermost active phase."""

    def __init__(self, totals: dict[str, float] | None = None) -> None:
        self.totals = {} if totals is None else totals
        self._phase: Phase = "other"
        self._started_at = time.perf_counter()

    @contextmanager
    def measure(self, phase: Phase, *, synchronize: bool = True) -> Iterator[None]:
        """With `synchronize`, GPU work that is already queued counts towards the enclosing phase."""
        outer_phase = self._phase
        self.update(synchronize=synchronize)
        self._phase = phase
        try:
            yield
        finally:
            self.update(synchronize=False)
            self._phase = outer_phase

    def update(self, *, synchronize: bool = True) -> None:
        """Add the time since the last update to the active phase."""
        if synchronize and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.totals[self._phase] = round(self.totals.get(self._phase, 0.0) + now - self._started_at, 6)
        self._started_at = now

    def get_step_seconds(self) -> float:
        """Return the time spent in optimiser steps, including data loading."""
        return self.totals.get("steps", 0.0) + self.totals.get("data_loading", 0.0)
