"""The evaluation records in a run directory, from which the model card takes its scores.

Each evaluation is one JSON file under `evaluations/`. A record holds no transcripts, row ids or local paths.
"""

import os
import time
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from dondo.files import read_json, require_known_format, write_json

EVALUATION_FORMAT = 1
EVALUATIONS_DIRECTORY = "evaluations"


class EvaluationRecord(TypedDict):
    """One evaluation of a run's checkpoint. Records of earlier releases can lack the `NotRequired` keys."""

    format: int
    date: str
    final_model: bool  # False for an intermediate checkpoint.
    data: str | None  # A Hub id; None for local data.
    split: str | None  # None if the source has no splits, or the rows are from several.
    training_row_count: NotRequired[int | None]  # Rows in the run's training set; None if leakage was not checked.
    dev_row_count: NotRequired[int | None]  # Rows used for checkpoint selection.
    rows: str  # A digest of the unformatted references, which identifies the evaluation set.
    failed: int  # Rows scored as empty hypotheses.
    training_speaker_share: float | None  # The ratio of rows whose speaker is in the source's training split.
    policy: str
    language_id: float | None  # Accuracy in percent.
    prefix: bool
    prefix_frames: list[int]  # Empty for the checkpoint's own length.
    precision: str | None  # None for a recognizer that the caller loaded.
    decoding: dict[str, Any]  # Language model weights and the hotword count; empty for greedy decoding.
    vad: NotRequired[bool]
    # Pooled, macro-averaged and per-language scores. If `policy` keeps capitals or punctuation, the key `standard` has
    # the same scores without them, and their `policy`.
    offline: dict[str, Any]
    # The same for each chunk size, with `chunk_ms`, `look_ahead_ms` and, except in older records, `word_delay_ms`.
    streaming: list[dict[str, Any]]


def save_evaluation(run_directory: Path, record: EvaluationRecord) -> None:
    """Add a record. File names sort by time, and differ between concurrent processes."""
    write_json(run_directory / EVALUATIONS_DIRECTORY / f"{time.time_ns()}-{os.getpid()}.json", record)


def load_evaluations(run_directory: Path) -> list[EvaluationRecord]:
    """Load a run's records, oldest first.

    Raises:
        DondoError: A record is not valid JSON, or its format is newer than `EVALUATION_FORMAT`.
    """
    directory = run_directory / EVALUATIONS_DIRECTORY
    records = [read_json(path) for path in sorted(directory.glob("*.json"))]
    for record in records:
        require_known_format(record, EVALUATION_FORMAT, directory)
    return records
