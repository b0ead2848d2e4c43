"""Recording an evaluation in the run directory, so that the model card can report it and count test-set uses."""

import hashlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from dondo.artifacts.evaluation import EVALUATION_FORMAT, EvaluationRecord, save_evaluation
from dondo.artifacts.run import MODEL_DIRECTORY
from dondo.data.utterance import Utterance
from dondo.evaluation.leakage import RowSelection
from dondo.evaluation.result import EvaluationResult
from dondo.hub import get_public_hub_id
from dondo.inference.checkpoint import find_run_directory

log = logging.getLogger(__name__)


def record_evaluation(
    checkpoint: Path,
    result: EvaluationResult,
    source: str,
    corpus: Sequence[Utterance],
    selection: RowSelection,
    *,
    prefix: bool,
    prefix_frames: list[int],
    precision: str | None,
    vad: bool,
) -> None:
    """Save `result` in the run that `checkpoint` belongs to, if any. The keyword arguments are stored as they are."""
    if not (run_directory := find_run_directory(checkpoint)):
        return
    report, rows = result.report, selection.rows
    unformatted_rows = (report.standard or report).rows
    splits = {row.split for row in rows}
    record = EvaluationRecord(
        format=EVALUATION_FORMAT,
        date=time.strftime("%Y-%m-%d"),
        final_model=checkpoint.resolve() == run_directory / MODEL_DIRECTORY,
        data=get_public_hub_id(source),
        split="dev" if selection.dev_row_count == len(rows) else splits.pop() if len(splits) == 1 else None,
        training_row_count=selection.training_row_count,
        dev_row_count=selection.dev_row_count,
        rows=hashlib.sha256(ascii(sorted(row.reference for row in unformatted_rows)).encode()).hexdigest()[:16],
        failed=len(report.failed),
        training_speaker_share=_compute_speaker_overlap(rows, corpus),
        policy=report.policy,
        language_id=report.language_id.accuracy if report.language_id else None,
        prefix=prefix,
        prefix_frames=prefix_frames,
        precision=precision,
        decoding=result.decoding,
        vad=vad,
        offline=report.scores_as_json(),
        streaming=[
            {"chunk_ms": chunk_ms, "look_ahead_ms": streaming.look_ahead_ms, "word_delay_ms": streaming.word_delay_ms}
            | streaming.scores.scores_as_json()
            for chunk_ms, streaming in result.streaming.items()
        ],
    )
    try:
        save_evaluation(run_directory, record)
    except OSError as error:  # A read-only run can still be evaluated.
        log.warning("Cannot record the evaluation in %s: %s.", run_directory, error.strerror)


def _compute_speaker_overlap(rows: Sequence[Utterance], corpus: Sequence[Utterance]) -> float | None:
    """The ratio of the rows with a speaker whose speaker is in the training split of `corpus`."""
    training_speakers = {row.speaker for row in corpus if row.split == "train"} - {None}
    speakers = [row.speaker for row in rows if row.speaker]
    if not (training_speakers and speakers):
        return None
    return sum(speaker in training_speakers for speaker in speakers) / len(speakers)
