"""Writing checkpoints. On a GPU, training continues while a host copy of the state goes to disk."""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from dondo.artifacts.integrity import CHECKSUMS_FILE
from dondo.errors import DondoError
from dondo.evaluation.report import ScoredRow
from dondo.model.ops.selection import describe_error
from dondo.resources import get_total_memory
from dondo.training.adaptation import TrainingModules
from dondo.training.distributed import is_sharded
from dondo.training.run_directory import TRAINING_WEIGHTS_FILE, RunDirectory

MAX_SNAPSHOT_MEMORY_RATIO = 0.25  # Of the host's memory. A larger checkpoint is written while training waits.


def can_write_in_background(device: torch.device, byte_count: int) -> bool:
    return device.type == "cuda" and byte_count <= MAX_SNAPSHOT_MEMORY_RATIO * get_total_memory()


@contextmanager
def _convert_write_errors(directory: Path) -> Iterator[None]:
    """Convert the errors that PyTorch and safetensors raise for a full disk to `DondoError`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, SafetensorError) as error:
        raise DondoError(
            f"Cannot write the checkpoint {directory} ({describe_error(error)}). If the disk is full, free some space. "
            "The same command resumes from the previous checkpoint."
        ) from None


class CheckpointWriter:
    """Writes one checkpoint at a time in Trainer's format, and commits it to `run.json` once it is on disk.

    Leaving the `with` block waits for the last write. A failed write raises from the next call.
    """

    def __init__(self, run: RunDirectory, adaptation: TrainingModules) -> None:
        self.run, self.adaptation = run, adaptation
        self._executor = ThreadPoolExecutor(4, "checkpoint")
        self._pending: list[Future[Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()
        self.wait()

    @property
    def is_busy(self) -> bool:
        return not all(future.done() for future in self._pending)

    def wait(self) -> None:
        pending, self._pending = self._pending, []
        for future in pending:
            future.result()

    def save(self, trainer: Trainer, directory: Path, *, resumable: bool) -> None:
        """Start writing the model, and with `resumable` the optimiser too. All processes must call this."""
        self.wait()
        if self.run.is_writer:  # An interrupted save may have left stale checksums.
            (directory / CHECKSUMS_FILE).unlink(missing_ok=True)
        if is_sharded():  # Gathering the shards is a collective operation, which Trainer implements.
            with _convert_write_errors(directory):
                if resumable:
                    Trainer._save_checkpoint(trainer, trainer.model, None)
                else:
                    trainer.save_model(str(directory))
            trainer.accelerator.wait_for_everyone()
        elif self.run.is_writer:
            with _convert_write_errors(directory):
                self._save_unsharded(trainer, directory, resumable)

    def commit(self, directory: Path | None, dev_rows: Sequence[ScoredRow] | None) -> None:
        """Once `directory` is written, add `dev_rows` to it and store a snapshot of the run's record taken now."""
        if not self.run.is_writer:
            return
        writes, run = list(self._pending), copy.copy(self.run)
        run.record = copy.deepcopy(run.record)

        def commit_after_writes() -> None:
            for future in writes:
                future.result()
            if directory and dev_rows is not None:
                run.write_dev_rows(directory, dev_rows)
            run.commit(directory)

        if writes:
            self._pending.append(self._executor.submit(commit_after_writes))
        else:
            commit_after_writes()

    def _save_unsharded(self, trainer: Trainer, directory: Path, resumable: bool) -> None:
        model = self.adaptation.model
        directory.mkdir(parents=True, exist_ok=True)
        trainer.processing_class.save_pretrained(directory)
        writes: list[tuple[Callable[[Any], object], Any]] = [
            (lambda state: model.save_pretrained(directory, state_dict=state), dict(model.state_dict()))
        ]
        if training_weights := self.adaptation.get_training_weights():
            writes.append((partial(save_file, filename=directory / TRAINING_WEIGHTS_FILE), training_weights))
        if resumable:
            writes.append((partial(torch.save, f=directory / OPTIMIZER_NAME), trainer.optimizer.state_dict()))
            torch.save(trainer.lr_scheduler.state_dict(), directory / SCHEDULER_NAME)
            if trainer.accelerator.scaler:
                torch.save(trainer.accelerator.scaler.state_dict(), directory / SCALER_NAME)
            trainer.state.save_to_json(directory / TRAINER_STATE_NAME)
        byte_count = sum(leaf.nbytes for leaf in tree_leaves(writes) if isinstance(leaf, Tensor))
        for write, state in writes:
            if can_write_in_background(model.device, byte_count):
                self._pending.append(
                    self._executor.submit(_convert_write_errors(directory)(write), _copy_to_host(state))
                )
            else:
                write(state)


def _copy_to_host(state: Any) -> Any:
    """A non-blocking copy from a GPU goes to pinned memory, which PyTorch reuses for the next checkpoint."""
    snapshot = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", non_blocking=True, copy=True), state)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return snapshot
