"""Leakage checks, which keep a model's training audio out of its evaluation set."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dondo.artifacts.fingerprints import FINGERPRINTS_FILE, ROLE_DEV, ROLE_HELD_OUT, ROLE_TRAIN
from dondo.artifacts.run import DEV_ROWS_FILE, read_run_record
from dondo.data.fingerprints import Fingerprints
from dondo.data.readers.tables import read_records
from dondo.data.utterance import Utterance
from dondo.errors import DondoError
from dondo.inference.checkpoint import find_run_directory
from dondo.text.normalizer import TextRules

log = logging.getLogger(__name__)


class RowSelection(NamedTuple):
    rows: Sequence[Utterance]
    training_row_count: int | None  # None if the model has no fingerprints, and nothing was checked
    dev_row_count: int | None  # Rows used for checkpoint selection


def find_fingerprints(checkpoint: Path) -> Path | None:
    """Return the fingerprint file of the checkpoint's run, or an export's copy of it, if there is one."""
    directories = (checkpoint, find_run_directory(checkpoint))
    return next(
        (path for directory in directories if directory and (path := directory / FINGERPRINTS_FILE).is_file()), None
    )


def read_dev_references(run_directory: Path) -> set[tuple[str, str]]:
    """Return the id and unformatted reference of each dev row of a run; empty if the run has not saved them."""
    if not (path := run_directory / DEV_ROWS_FILE).is_file():
        return set()
    rows = (record.cells for record in read_records(path, set()))
    return {(row["id"], row.get("standard", row)["reference"]) for row in rows}


def select_unseen_rows(
    checkpoint: Path | None, rows: Sequence[Utterance], rules: TextRules, *, is_unsplit: bool, allow_training: bool
) -> RowSelection:
    """Select the rows to score.

    Args:
        checkpoint: The model's directory. With None, nothing is checked.
        rows: The rows that the user requested.
        rules: The model's text rules.
        is_unsplit: Whether `rows` are a whole source. If the run trained on it, its held-out rows are selected.
        allow_training: Whether the user asked for the training split, which is then scored with a warning.

    Raises:
        DondoError: The model was trained on some of the rows.
    """
    if not checkpoint:
        return RowSelection(rows, None, None)
    path = find_fingerprints(checkpoint)
    roles = Fingerprints.from_file(path).find_roles(rows).tolist() if path else _infer_roles(checkpoint, rows, rules)
    if roles is None:
        return RowSelection(rows, None, None)
    training_count, dev_count = roles.count(ROLE_TRAIN), roles.count(ROLE_DEV) + roles.count(ROLE_HELD_OUT)
    if training_count and allow_training:
        log.warning(
            "The model was trained on %d of these %d rows, so the scores are biased.", training_count, len(rows)
        )
    elif training_count and is_unsplit and ROLE_HELD_OUT in roles:
        held_out = [row for row, role in zip(rows, roles, strict=True) if role == ROLE_HELD_OUT]
        log.warning(
            "The model was trained on %d of these %d rows. Scoring the %d that its run held out as dev rows.",
            *(training_count, len(rows), len(held_out)),
        )
        return RowSelection(held_out, 0, len(held_out))
    elif training_count:
        raise DondoError(
            f"The model in {checkpoint} was trained on {training_count} of these {len(rows)} rows, such as "
            f"{rows[roles.index(ROLE_TRAIN)].source_location}. Score held-out audio, or give --split train."
        )
    return RowSelection(rows, training_count, dev_count)


def _infer_roles(checkpoint: Path, rows: Sequence[Utterance], rules: TextRules) -> list[int] | None:
    """For a run without fingerprints: a source that contains the rows it held out is its training manifest."""
    run_directory = find_run_directory(checkpoint)
    if not (run_directory and read_run_record(run_directory).has_held_out_dev_rows):
        return None
    held_out = read_dev_references(run_directory)
    roles = [
        ROLE_HELD_OUT if (row.id, rules.unformatted.normalize(row.text or "", row.language)) in held_out else ROLE_TRAIN
        for row in rows
    ]
    return roles if ROLE_HELD_OUT in roles else None
