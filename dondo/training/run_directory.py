"""The run directory. Writing `run.json` is the commit point: a checkpoint that it does not reference is deleted.

`StageCache` shares finished stages between run directories whose first stages are identical.
"""

import platform
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from dondo.artifacts.fingerprints import FINGERPRINTS_FILE
from dondo.artifacts.integrity import CHECKSUMS_FILE, verify_checkpoint, write_checksums
from dondo.artifacts.run import (
    CHECKPOINTS_DIRECTORY,
    DEFAULTS_VERSION,
    DEV_ROWS_FILE,
    DROPPED_ROWS_FILE,
    MODEL_DIRECTORY,
    PSEUDO_LABELS_DIRECTORY,
    RECIPE_FILE,
    SHARDED_WEIGHTS_FILE,
    RunRecord,
    StageRecord,
    is_run_directory,
    read_run_record,
    read_stage_record,
    write_run_record,
    write_stage_record,
)
from dondo.data.fingerprints import Fingerprints
from dondo.errors import DondoError
from dondo.evaluation.report import ScoredRow
from dondo.files import flush_to_disk, is_nonempty, link_or_copy, write_json_lines, write_text
from dondo.google_drive import release_drive_quota
from dondo.training.recipe.migration import restore_defaults
from dondo.training.recipe.schema import OPERATIONAL_KEYS, Recipe
from dondo.training.timing import PhaseTimer

RECORDED_LIBRARIES = ("dondo", "torch", "transformers", "accelerate", "numpy", "av", "ftfy", "jiwer")
TRAINER_STATE_FILES = (
    "*.pt",
    "*.pth",
    "trainer_state.json",
    "training_args.bin",
    "optimizer.bin",
    SHARDED_WEIGHTS_FILE,
)
# Stored in each checkpoint until the run finishes; not part of the model.
TRAINING_WEIGHTS_FILE = "training_weights.safetensors"
CACHE_DIRECTORY = ".cache"
DATASETS_DIRECTORY = ".datasets"
STAGE_FILE = "stage.json"
BEST_CHECKPOINT_DIRECTORY = "best"
MAX_REPORTED_DIFFERENCES = 5
# The files that a run writes into `.cache` and `checkpoints`. Any other file there is the user's, and is never deleted.
_CACHE_FILES = (f"probes/{'[0-9a-f]' * 32}.json", *(f"{name}-{'[0-9a-f]' * 16}/*" for name in ("frozen", "teacher")))
_CHECKPOINT_NAME = re.compile(r"checkpoint-\d+")
_DATA_LOCATION_KEYS = ("data.train", "data.dev", "data.test", "data.replay", "data.audio_root")


class RunDirectory:
    """The state of one run. Every process holds the record in memory; only the main process writes to disk.

    Args:
        recipe: Its `output` is the directory.
        is_writer: Whether this process writes. If false, the methods update only the in-memory record.
        cache_directory: For audio metadata and cached activations. By default `.cache` in the run directory.
        defaults_version: For a new run. One that has begun keeps its own, which `self.recipe` reflects.

    Raises:
        DondoError: If the directory is neither empty nor a run of the same recipe.
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        is_writer: bool,
        cache_directory: Path | None = None,
        defaults_version: int = DEFAULTS_VERSION,
    ) -> None:
        self.path = Path(recipe.output).expanduser()
        self.cache_directory = cache_directory or self.path / CACHE_DIRECTORY
        self.is_writer = is_writer
        self.recipe, self.record = self._load_record(recipe, defaults_version)
        self.timer = PhaseTimer(self.record.wall_time_s)

    def _load_record(self, recipe: Recipe, defaults_version: int) -> tuple[Recipe, RunRecord]:
        record = read_run_record(self.path) if is_run_directory(self.path) else None
        if not record and is_nonempty(self.path):
            raise DondoError(f"{self.path} exists and is not a run directory. Choose another with output=PATH.")
        if not (record and record.stages):  # Before its first step, a run has no progress to protect.
            recipe, wandb_id = restore_defaults(recipe, defaults_version), record.wandb_id if record else None
            return recipe, RunRecord.from_recipe(recipe.model_dump(mode="json"), wandb_id, defaults_version)
        # Validation fills in the defaults of keys that the stored recipe lacks.
        stored_recipe = restore_defaults(Recipe.model_validate(record.recipe), record.defaults_version)
        recipe = restore_defaults(recipe, record.defaults_version)
        record.recipe = recipe.model_dump(mode="json")
        if differences := list(_describe_differences(stored_recipe.model_dump(mode="json"), record.recipe)):
            raise DondoError(
                f"{self.path} holds a different run: {'; '.join(differences[:MAX_REPORTED_DIFFERENCES])}. "
                f"Choose another directory with output=PATH, or resume it with `dondo train {self.path / RECIPE_FILE}`."
            )
        return recipe, record

    @property
    def model_directory(self) -> Path:
        """Where the best checkpoint is moved when the run finishes."""
        return self.path / MODEL_DIRECTORY

    @property
    def audio_info_directory(self) -> Path:
        """The cache of each row's duration, peak and checksum."""
        return self.cache_directory / "probes"

    @property
    def datasets_directory(self) -> Path:
        """Parquet copies of in-memory datasets. They outlive the run, because its recipe references them."""
        return self.path / DATASETS_DIRECTORY

    @property
    def pseudo_label_cache_directory(self) -> Path:
        """The decoded audio metadata, segments and hypotheses of `data.unlabeled`. No other run shares it."""
        return self.path / PSEUDO_LABELS_DIRECTORY / CACHE_DIRECTORY

    def get_pseudo_label_directory(self, stage_name: str) -> Path:
        """The prepared corpus that is labelled at the start of a stage. It outlives the run."""
        return self.path / PSEUDO_LABELS_DIRECTORY / stage_name

    @property
    def best_checkpoint(self) -> Path | None:
        """The checkpoint with the best dev score so far."""
        return self.path / self.record.best_checkpoint if self.record.best_checkpoint else None

    @property
    def latest_checkpoint(self) -> Path | None:
        """The checkpoint that training continues from: the unfinished stage's, or else the best."""
        name = self.record.resumable_checkpoint or self.record.best_checkpoint
        if name and not (self.path / name).exists():  # Interrupted inside `finish`, or the model was deleted.
            name = MODEL_DIRECTORY if self.model_directory.exists() else None if self.record.finished else name
        return self.path / name if name else None

    def get_stage_directory(self, stage_name: str) -> Path:
        """The parent directory of a stage's checkpoints."""
        return self.path / CHECKPOINTS_DIRECTORY / stage_name

    def get_checkpoint_directory(self, stage_name: str, step: int) -> Path:
        return self.get_stage_directory(stage_name) / f"checkpoint-{step}"

    def set_best_checkpoint(self, checkpoint: Path) -> None:
        """Reference `checkpoint` in the record. The next `commit` stores the reference."""
        self.record.best_checkpoint = checkpoint.relative_to(self.path).as_posix()

    def record_launch(
        self, corpus_summaries: list[dict[str, Any]], dropped_rows: Iterable[dict[str, Any]], hardware: dict[str, Any]
    ) -> None:
        """Store the recipe, the data summary and the environment of a first launch or a resumption.

        Raises:
            DondoError: If the data's fingerprints differ from those that the run started with.
        """

        def get_fingerprints(summaries: list[dict[str, Any]]) -> list[str]:
            return [summary[split]["fingerprint"] for summary in summaries for split in ("train", "dev")]

        if self.record.data and get_fingerprints(self.record.data) != get_fingerprints(corpus_summaries):
            raise DondoError(
                f"{self.path} holds a run on different data: the audio or text has changed since it started. "
                "Restore the data, or choose another directory with output=PATH."
            )
        self.record.data = corpus_summaries
        versions = {name: version(name) for name in RECORDED_LIBRARIES}
        self.record.environments.append({"python": platform.python_version(), **versions, **hardware})
        self.commit()
        if self.is_writer:
            write_text(self.path / RECIPE_FILE, yaml.safe_dump(self.record.recipe, sort_keys=False))
            write_json_lines(self.path / DROPPED_ROWS_FILE, dropped_rows)

    def record_wandb_id(self, wandb_id: str) -> None:
        self.record.wandb_id = wandb_id
        self.commit()

    def write_fingerprints(self, parts: Iterable[Fingerprints]) -> None:
        """Store the audio fingerprints for leakage checks. A resumed run that has them does not consume `parts`."""
        if self.is_writer and not (self.record.stages and (self.path / FINGERPRINTS_FILE).exists()):
            Fingerprints.concatenate(list(parts)).save(self.path / FINGERPRINTS_FILE)

    def add_fingerprints(self, fingerprints: Fingerprints) -> None:
        """Add the audio that a stage is about to train on."""
        if self.is_writer:
            path = self.path / FINGERPRINTS_FILE
            Fingerprints.concatenate([Fingerprints.from_file(path), fingerprints]).save(path)

    def write_dev_rows(self, checkpoint: Path, rows: Iterable[ScoredRow]) -> None:
        if self.is_writer:
            write_json_lines(checkpoint / DEV_ROWS_FILE, (row.as_json() for row in rows))

    def import_stage(self, stage: StageRecord, source_checkpoint: Path) -> None:
        """Append a stage that another run finished, with `source_checkpoint` as the best checkpoint."""
        checkpoint = self.get_checkpoint_directory(stage.name, stage.best.step)
        if self.is_writer:
            shutil.rmtree(checkpoint, ignore_errors=True)
            shutil.copytree(source_checkpoint, checkpoint, copy_function=link_or_copy)
        self.record.stages.append(stage)
        self.set_best_checkpoint(checkpoint)
        self.commit(checkpoint)

    def commit(self, new_checkpoint: Path | None = None) -> None:
        """Flush `new_checkpoint` to disk, write `run.json`, then delete the checkpoints that it does not reference."""
        if not self.is_writer:
            return
        if new_checkpoint:
            if not (new_checkpoint / CHECKSUMS_FILE).exists():
                write_checksums(new_checkpoint)
            for file in new_checkpoint.iterdir():
                flush_to_disk(file)
        write_run_record(self.path, self.record)
        resumable = {self.path / stage.checkpoint for stage in self.record.stages if stage.checkpoint}
        for checkpoint in self._list_checkpoints() - resumable:
            if checkpoint == self.best_checkpoint:
                release_drive_quota(state_files := _glob_files(checkpoint, TRAINER_STATE_FILES))
                for file in state_files:
                    file.unlink()
            else:
                release_drive_quota(checkpoint.iterdir())
                shutil.rmtree(checkpoint)

    def _list_checkpoints(self) -> set[Path]:
        paths = (path for stage in self.recipe.stages for path in self.get_stage_directory(stage.name).glob("*"))
        return {path for path in paths if _CHECKPOINT_NAME.fullmatch(path.name)}

    def verify_checkpoints(self) -> None:
        """Raise `DondoError` if a checkpoint that the run would continue from is incomplete or damaged."""
        resumable = self.record.resumable_checkpoint
        is_moved = self.record.finished or self.model_directory.exists()
        for name in filter(None, {resumable, None if is_moved else self.record.best_checkpoint}):
            verify_checkpoint(self.path / name, resumable=name == resumable)

    def finish(self) -> None:
        """Move the best checkpoint to `model_directory` and delete the caches. Safe to repeat after a crash."""
        if self.is_writer:
            self._move_best_checkpoint()
        if not self.record.finished:
            self.timer.update()
        self.set_best_checkpoint(self.model_directory)
        self.record.finished = True
        self.commit()
        if self.is_writer:
            self._delete_temporary_files()

    def _move_best_checkpoint(self) -> None:
        model_directory = self.model_directory
        if not model_directory.exists():
            if self.record.finished:
                raise DondoError(
                    f"The run in {self.path} is finished, but {model_directory} is missing. "
                    "Restore it, or choose another directory with output=PATH."
                )
            (self.path / str(self.record.best_checkpoint)).rename(model_directory)
        for name in (TRAINING_WEIGHTS_FILE, CHECKSUMS_FILE):
            (model_directory / name).unlink(missing_ok=True)
        if (model_directory / DEV_ROWS_FILE).exists():
            (model_directory / DEV_ROWS_FILE).replace(self.path / DEV_ROWS_FILE)

    def _delete_temporary_files(self) -> None:
        shutil.rmtree(self.pseudo_label_cache_directory, ignore_errors=True)
        files = _glob_files(self.path / CACHE_DIRECTORY, _CACHE_FILES)
        for file in files:
            file.unlink()
        for directory in (
            *{file.parent for file in files},
            *(self.get_stage_directory(stage.name) for stage in self.recipe.stages),
            self.path / CACHE_DIRECTORY,
            self.path / CHECKPOINTS_DIRECTORY,
        ):
            with suppress(OSError):  # It is absent, or contains the user's files.
                directory.rmdir()


def _glob_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in directory.glob(pattern)]


def _describe_differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """One clause for each recipe key that prevents resumption. Data is compared by fingerprint, not by path."""
    if key in OPERATIONAL_KEYS or key.endswith(_DATA_LOCATION_KEYS):
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in new:
            yield from _describe_differences(old.get(name), new[name], f"{key}.{name}".lstrip("."))
    elif old != new:
        yield "it has other stages" if key == "stages" else f"{key} was {old} and is now {new}"


@dataclass(frozen=True)
class StageCache:
    """Stages by the key that `plan.compute_stage_key` gives."""

    directory: Path

    def __contains__(self, key: str) -> bool:
        return (self.directory / key).exists()

    def load_stage(self, key: str, run: RunDirectory, stage_name: str) -> None:
        """Append the cached stage to `run`, under `stage_name`."""
        entry = self.directory / key
        stage = replace(read_stage_record(entry / STAGE_FILE), name=stage_name)
        run.import_stage(stage, entry / BEST_CHECKPOINT_DIRECTORY)

    def store_stage(self, key: str, run: RunDirectory) -> None:
        """Cache the stage that `run` has just finished, atomically, unless `key` is cached already."""
        if not run.is_writer or key in self:
            return
        temporary = self.directory / f"{key}.tmp"
        shutil.rmtree(temporary, ignore_errors=True)
        shutil.copytree(str(run.best_checkpoint), temporary / BEST_CHECKPOINT_DIRECTORY, copy_function=link_or_copy)
        write_stage_record(temporary / STAGE_FILE, run.record.stages[-1])
        temporary.rename(self.directory / key)
