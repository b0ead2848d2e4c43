"""Restoring the process-wide state that Trainer, accelerate and seeding change, for callers such as a notebook."""

import gc
import logging
import os
import random
import threading
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from dondo.errors import DondoError

_training_lock = threading.Lock()


@contextmanager
def isolate_process_state() -> Iterator[None]:
    """Start the block with fresh accelerate singletons, and restore the process's settings when it exits.

    Restores environment variables, random number generators, PyTorch's thread count and matmul precision, warning
    filters, dondo's log level, the garbage collector's switch, and accelerate's singletons. These are global, so a
    change that another thread makes to them during the block is reverted too.

    Raises:
        DondoError: If another such block is active: the two would share generators and accelerate's state.
    """
    if not _training_lock.acquire(blocking=False):
        raise DondoError("train() is already running in this process. Wait for it to return, or use another process.")
    with ExitStack() as stack:
        stack.callback(_training_lock.release)
        stack.callback(_restore_mapping, os.environ, dict(os.environ))
        stack.enter_context(warnings.catch_warnings())
        stack.callback(gc.enable if gc.isenabled() else gc.disable)
        stack.callback(logging.getLogger("dondo").setLevel, logging.getLogger("dondo").level)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_available():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        stack.callback(_restore_thread_count, torch.get_num_threads())
        with suppress(RuntimeError):  # The getter raises if the caller has used the per-backend precision settings.
            stack.callback(_restore_matmul_precision, torch.get_float32_matmul_precision())
        # Each class keeps its singleton's attributes in this dictionary, and has no public way to save or reset it.
        for singleton in (PartialState, AcceleratorState, GradientState):
            stack.callback(_restore_mapping, singleton._shared_state, dict(singleton._shared_state))
            singleton._shared_state.clear()
        yield


def _restore_mapping(mapping: MutableMapping[str, Any], saved: dict[str, Any]) -> None:
    """Never clears `mapping`, which other threads may be reading."""
    for key in mapping.keys() - saved.keys():
        del mapping[key]
    mapping.update(saved)


def _restore_thread_count(thread_count: int) -> None:
    if torch.get_num_threads() != thread_count:  # The setter also disables MKL's dynamic thread count.
        torch.set_num_threads(thread_count)


def _restore_matmul_precision(precision: str) -> None:
    if torch.get_float32_matmul_precision() != precision:  # The setter also overwrites the per-backend settings.
        torch.set_float32_matmul_precision(precision)
