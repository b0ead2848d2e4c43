"""The stored format of a training run: the file names in its directory, and the records in `run.json`.

Field names are the stored keys. The records are standard dataclasses, and pydantic is imported only to parse or
serialise one, so that inference on a plain checkpoint does not depend on it.
"""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from dondo.errors import DondoError
from dondo.files import read_json, require_known_format, write_text

if TYPE_CHECKING:
    from pydantic import TypeAdapter

RUN_FORMAT = 1
RUN_FILE = "run.json"
RECIPE_FILE = "recipe.yaml"
DEV_ROWS_FILE = "dev_rows.jsonl"
DROPPED_ROWS_FILE = "dropped.jsonl"
# FSDP's own weights file in a checkpoint, which also holds the model in Transformers' format.
SHARDED_WEIGHTS_FILE = "pytorch_model_fsdp.bin"
MODEL_DIRECTORY = "model"
CHECKPOINTS_DIRECTORY = "checkpoints"
PSEUDO_LABELS_DIRECTORY = "pseudo_labels"
DEFAULTS_VERSION = 2
TOLERATED_STANDARD_ERRORS = 2

ErrorRates = dict[str, float]  # In percent, by metric name: `wer`, `cer`, `ns_cer`.
Record = TypeVar("Record")


@dataclass
class Evaluation:
    """The dev scores of one stage at one step."""

    step: int  # 0 is the model that the stage started from.
    score: float  # The macro average of the `select_by` metric, averaged over the model selection conditions.
    languages: dict[str, ErrorRates]  # Offline, by language.
    streaming: dict[int, dict[str, ErrorRates]] = field(default_factory=dict)  # By chunk size in ms, then language.
    distorted: dict[str, ErrorRates] = field(default_factory=dict)  # With noise or telephone-band augmentation.
    collapsed: bool = False  # Whether its transcripts of the unlabelled audio had degenerated, which disqualifies it.


@dataclass
class StageRecord:
    """The progress and results of one stage, as of its latest checkpoint."""

    name: str
    planned_steps: int
    step: int = 0
    finished: bool = False
    seconds: float = 0.0
    audio_seconds: float = 0.0  # Of training audio, summed over all processes.
    step_seconds: float = 0.0  # The part of `seconds` that was spent in optimiser steps.
    execution: dict[str, str | int | bool] = field(default_factory=dict)  # Kernels etc., as of the latest launch.
    checkpoint: str | None = None  # The resumable checkpoint, relative to the run directory.
    skipped_steps: list[int] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    log: list[dict[str, int | float | None]] = field(default_factory=list)
    pseudo_labeled: dict[str, dict[str, int | float]] = field(default_factory=dict)  # Of `data.unlabeled`, by language.
    dev_tolerance: float = 0.0  # The initial model is the best only if the others' scores exceed its own by this ratio.
    dev_token_count: int = 0  # If set, the tolerance is at least the sampling error of a score on this many tokens.

    @property
    def best(self) -> Evaluation:
        """The evaluation with the lowest score; on a tie the later one, which has trained longer."""
        return min(reversed(self.evaluations), key=self._get_rank)

    @property
    def evaluations_without_improvement(self) -> int:
        """The early stopping counter: evaluations since the best score was first reached."""
        ranks = list(map(self._get_rank, self.evaluations))
        return len(ranks) - 1 - ranks.index(min(ranks))

    def _get_rank(self, evaluation: Evaluation) -> tuple[bool, float]:
        margin = 0.0 if evaluation.step else self._compute_margin(evaluation.score)
        return evaluation.collapsed, evaluation.score + margin

    def _compute_margin(self, initial_score: float) -> float:
        """The tolerated increase of the score, in points. The sampling error is that of a Poisson error count."""
        margin = self.dev_tolerance * initial_score
        if not (self.dev_tolerance and self.dev_token_count):
            return margin
        error_count = max(1.0, initial_score / 100 * self.dev_token_count)
        return max(margin, TOLERATED_STANDARD_ERRORS * 100 * error_count**0.5 / self.dev_token_count)


@dataclass
class Origins:
    """The provenance that a model card may publish: Hub ids of the base model and the data, and never local paths."""

    base: str | None = None
    data: list[str] = field(default_factory=list)
    noise: list[str] = field(default_factory=list)
    has_local_data: bool = True
    teacher: str | None = None


@dataclass(kw_only=True)
class RunRecord:
    """The content of `run.json`. Defaults are what a stored record without the key means; see `from_recipe`."""

    format: int = RUN_FORMAT
    recipe: dict[str, Any]
    environments: list[dict[str, Any]] = field(default_factory=list)  # One for each launch, resumptions included.
    data: list[dict[str, Any]] = field(default_factory=list)  # One summary for each distinct corpus.
    prefix_scores: dict[int, float] = field(default_factory=dict)  # The base's dev score by calibrated prefix length.
    stages: list[StageRecord] = field(default_factory=list)
    origins: Origins | None = None
    wandb_id: str | None = None
    best_checkpoint: str | None = None  # Relative to the run directory.
    finished: bool = False
    batching: Literal["packed", "length_grouped"] = "length_grouped"
    drops_dev_rows: bool = True  # A run that filtered its dev rows resumes with the same filter.
    defaults_version: int = 1  # A run resumes with the recipe defaults that it began with.
    wall_time_s: dict[str, float] = field(default_factory=dict)  # By phase, summed over all launches.

    @classmethod
    def from_recipe(
        cls, recipe: dict[str, Any], wandb_id: str | None = None, defaults_version: int = DEFAULTS_VERSION
    ) -> "RunRecord":
        """The record of a new run."""
        return cls(
            recipe=recipe, wandb_id=wandb_id, batching="packed", drops_dev_rows=False, defaults_version=defaults_version
        )

    @property
    def resumable_checkpoint(self) -> str | None:
        """The checkpoint of the unfinished stage, relative to the run directory."""
        return next((stage.checkpoint for stage in self.stages if stage.checkpoint), None)

    @property
    def has_collapsed(self) -> bool:
        """Whether self-training has been stopped."""
        return any(evaluation.collapsed for stage in self.stages for evaluation in stage.evaluations)

    @property
    def has_held_out_dev_rows(self) -> bool:
        """Whether any dev set was split from the training data by the run itself."""
        return any(corpus["dev"]["held_out_by"] for corpus in self.data)


def is_run_directory(directory: Path) -> bool:
    """Whether `directory` contains a `run.json`."""
    return (directory / RUN_FILE).is_file()


def read_run_record(run_directory: Path) -> RunRecord:
    """Parse `run.json` in `run_directory`.

    Raises:
        DondoError: If the file is missing or malformed, or has a newer format than `RUN_FORMAT`.
    """
    path = run_directory / RUN_FILE
    content = read_json(path)
    if isinstance(content, dict) and isinstance(content.get("format"), int):
        require_known_format(content, RUN_FORMAT, run_directory)
    return _parse_record(RunRecord, content, path)


def write_run_record(run_directory: Path, record: RunRecord) -> None:
    """Replace `run.json` in `run_directory` atomically. Non-finite numbers are stored as null."""
    write_text(run_directory / RUN_FILE, _get_adapter(RunRecord).dump_json(record, indent=1).decode() + "\n")


def read_stage_record(path: Path) -> StageRecord:
    """Parse a stage that is stored apart from its run, as in an ablation study's stage cache."""
    return _parse_record(StageRecord, read_json(path), path)


def write_stage_record(path: Path, record: StageRecord) -> None:
    """Store a stage apart from its run, atomically."""
    write_text(path, _get_adapter(StageRecord).dump_json(record).decode())


def _parse_record(record_type: type[Record], content: Any, path: Path) -> Record:
    from pydantic import ValidationError

    try:
        record: Record = _get_adapter(cast(type, record_type)).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "top level"
        raise DondoError(f"{path} is malformed ({key}: {first['msg']}). Restore it from a good copy.") from None
    return record


@cache
def _get_adapter(record_type: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(record_type)
