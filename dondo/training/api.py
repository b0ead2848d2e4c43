"""`train()`, and the stage loop: each stage starts from the best checkpoint of the previous one."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import TrainerCallback

from dondo.artifacts.run import DEFAULTS_VERSION, Evaluation, RunRecord, StageRecord
from dondo.data.readers.dataset import is_dataset, materialize_dataset
from dondo.errors import DondoError, JobInterrupted, require_package
from dondo.files import lock_directory
from dondo.model.loading import silence_transformers
from dondo.training.context import prepare_run
from dondo.training.distributed import disable_malloc_trim, init_distributed, validate_fsdp_settings
from dondo.training.execution import ExecutionPlanner
from dondo.training.process_state import isolate_process_state
from dondo.training.recipe.schema import Recipe
from dondo.training.run_directory import RunDirectory, StageCache
from dondo.training.stages import StageRunner
from dondo.training.tracking import open_wandb_run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """The outcome of a run, over all its launches.

    Attributes:
        output_directory: The run directory.
        model_directory: The checkpoint with the best dev score: `output_directory / "model"` once the run has
            finished, and None if it stopped before its first evaluation.
        finished: False if SIGTERM or a callback stopped the run. The same call then resumes it.
        wer: That checkpoint's offline dev WER in percent, macro-averaged over languages; None without a checkpoint.
        cer: Its dev CER, likewise.
        stages: Each started stage's step count, training log and evaluations; `stage.best` is its best evaluation.
        record: The whole content of `run.json`.
    """

    output_directory: Path
    model_directory: Path | None
    finished: bool
    wer: float | None
    cer: float | None
    stages: tuple[StageRecord, ...] = field(repr=False)
    record: RunRecord = field(repr=False)

    @classmethod
    def from_run(cls, run: RunDirectory) -> "TrainResult":
        record = run.record
        best = next((stage.best for stage in reversed(record.stages) if stage.evaluations), None)
        wer, cer = (_average_languages(best, metric) if best else None for metric in ("wer", "cer"))
        return cls(run.path, run.best_checkpoint, record.finished, wer, cer, tuple(record.stages), record)


def _average_languages(evaluation: Evaluation, metric: str) -> float:
    return round(fmean(rates[metric] for rates in evaluation.languages.values()), 4)


def train(
    recipe: Recipe | str | Path | None,
    overrides: Mapping[str, Any] | None = None,
    *,
    callbacks: Sequence[TrainerCallback] | None = None,
) -> TrainResult:
    """Fine-tune a model, or resume the run in the recipe's `output` directory.

    The process's environment variables, random number generators and library settings are restored on return.
    Progress messages go to the `dondo` logger at the INFO level.

    Args:
        recipe: The name of a built-in recipe, the path of a YAML file, a `Recipe`, or None for the defaults.
        overrides: Values by dotted recipe key, such as `{"data.train": "corpus", "stages.main.epochs": 3}`. A data
            source may be a `datasets.Dataset` or `DatasetDict`, which is copied to `<output>/.datasets` as Parquet.
        callbacks: Added to the Trainer of every stage, where `state.global_step` counts that stage's steps. Setting
            `control.should_training_stop` saves a checkpoint and stops the whole run, unfinished. At the last step
            of a stage the flag is set already, and the next stage starts as usual.

    Returns:
        The directories, the best dev scores and the record of each stage.

    Raises:
        DondoError: If the recipe, the data or the base model is invalid, `output` holds a different run, training
            diverges, or another `train()` call is active in this process.
    """
    with isolate_process_state():
        resolved_recipe = _resolve_recipe(recipe, overrides or {})
        with _open_run(resolved_recipe) as run:
            try:
                _train_run(run, callbacks or ())
            except JobInterrupted as stop:
                log.warning("%s", stop)
        return TrainResult.from_run(run)


def run_recipe(
    recipe: Recipe,
    shared_directory: Path | None = None,
    *,
    study: str | None = None,
    arm: str | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    defaults_version: int = DEFAULTS_VERSION,
) -> TrainResult:
    """`train` for a command that owns its process: on a CPU it tunes the allocator, and it restores no settings.

    Args:
        recipe: The validated recipe.
        shared_directory: Runs that are given the same directory share finished stages and cached activations.
        study: The Weights & Biases group.
        arm: The Weights & Biases job type.
        callbacks: As for `train`.
        defaults_version: The recipe defaults of a new run.

    Raises:
        JobInterrupted: After saving a checkpoint, if SIGTERM or a callback stopped the run.
        DondoError: As for `train`.
    """
    with _open_run(recipe, shared_directory and shared_directory / "cache", defaults_version) as run:
        if not torch.cuda.is_available():
            disable_malloc_trim()
        _train_run(run, callbacks, StageCache(shared_directory / "stages") if shared_directory else None, study, arm)
    return TrainResult.from_run(run)


def require_packages(recipe: Recipe) -> None:
    """Raise `DondoError` if `recipe` enables a feature whose optional package is not installed."""
    for tracker in recipe.report_to:
        require_package(tracker, f"report_to={tracker}")
    if recipe.lora.int8_base:
        require_package("bitsandbytes", "lora.int8_base")
    if recipe.self_training.language_model:
        require_package("ctc-beam-decoder", "self_training.language_model")
    if recipe.semantic.weight:
        require_package("sentence-transformers", "semantic.weight")


def _resolve_recipe(recipe: Recipe | str | Path | None, overrides: Mapping[str, Any]) -> Recipe:
    """Apply `overrides`, with each in-memory dataset replaced by the path of its Parquet copy."""

    def load(get_path: Callable[[Any], str]) -> Recipe:
        values = _replace_datasets(overrides, get_path)
        return recipe.with_overrides(values) if isinstance(recipe, Recipe) else Recipe.load(recipe, values)

    # A placeholder path first, so that nothing is written for an invalid recipe or into another run's directory.
    directory = RunDirectory(load(lambda _: "dataset"), is_writer=False).datasets_directory.absolute()
    with init_distributed().main_process_first():
        return load(lambda dataset: str(materialize_dataset(dataset, directory)))


def _replace_datasets(value: Any, get_path: Callable[[Any], str]) -> Any:
    if is_dataset(value):
        return get_path(value)
    if isinstance(value, Mapping):
        return {key: _replace_datasets(item, get_path) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_datasets(item, get_path) for item in value]
    return value


@contextmanager
def _open_run(
    recipe: Recipe, cache_directory: Path | None = None, defaults_version: int = DEFAULTS_VERSION
) -> Iterator[RunDirectory]:
    """Initialise the process group, lock the run directory and read its record."""
    require_packages(recipe)
    validate_fsdp_settings(recipe)
    state = init_distributed()
    if state.device.type != "cpu" and state.num_processes == 1 and (gpu_count := torch.cuda.device_count()) > 1:
        log.warning("Training on 1 of %d GPUs. To use all, start with `accelerate launch -m dondo`.", gpu_count)
    with ExitStack() as stack:
        if state.is_main_process:
            # Validated before locking, so that no lock file is left in a directory that is not this run's.
            stack.enter_context(lock_directory(RunDirectory(recipe, is_writer=False).path))
        state.wait_for_everyone()
        yield RunDirectory(
            recipe, is_writer=state.is_main_process, cache_directory=cache_directory, defaults_version=defaults_version
        )


def _train_run(
    run: RunDirectory,
    callbacks: Sequence[TrainerCallback],
    stage_cache: StageCache | None = None,
    study: str | None = None,
    arm: str | None = None,
) -> None:
    try:
        with silence_transformers():
            with run.timer.measure("checkpoints"):
                run.verify_checkpoints()
            context = prepare_run(run, init_distributed())
            with open_wandb_run(run, study, arm) as wandb_run:
                _run_stages(StageRunner(run, context, ExecutionPlanner(context), wandb_run, callbacks), stage_cache)
    except torch.OutOfMemoryError:
        raise DondoError(
            "Out of GPU memory. If no other process is using the GPU, run the command again with a higher "
            "batch.accumulation and gradient_checkpointing=true: the run resumes, and its updates are the same."
        ) from None
    except SafetensorError as error:  # From a `TensorStore`.
        raise DondoError(
            f"Cannot use the activation cache in {run.cache_directory} ({error}). "
            "Free some disk space, or set cache_gb=0."
        ) from None


def _run_stages(runner: StageRunner, stage_cache: StageCache | None) -> None:
    run, context, record = runner.run, runner.context, runner.run.record
    if record.finished:
        log.info("The run in %s is already finished.", run.path)
    # The last recorded stage is revisited: it may be unfinished, or missing from the stage cache.
    for config in () if record.finished else context.stages[max(0, len(record.stages) - 1) :]:
        key = context.compute_stage_key(config.index) if stage_cache else None
        context.distributed_state.wait_for_everyone()
        is_new = config.index == len(record.stages)
        if stage_cache and key and is_new and key in stage_cache:
            log.info("%s was trained by another run.", config.name)
            stage_cache.load_stage(key, run, config.name)
        elif is_new or not record.stages[config.index].finished:
            runner.run_stage(config.index, config.stage)
            gc.collect()  # Trainer holds the stage's weights and optimiser in reference cycles.
        if stage_cache and key and not run.model_directory.exists():
            stage_cache.store_stage(key, run)
    run.finish()
    context.distributed_state.wait_for_everyone()
