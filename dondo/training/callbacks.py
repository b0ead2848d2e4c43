"""The Trainer callback that schedules a stage's validation, checkpoints and early stopping, and logs progress."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from accelerate import PartialState
from transformers import Trainer, TrainerCallback

from dondo.artifacts.run import Evaluation, StageRecord
from dondo.audio.fbank import FRAMES_PER_S
from dondo.evaluation.report import Report, ScoredRow
from dondo.progress import create_progress_bar
from dondo.training.checkpointing import CheckpointWriter
from dondo.training.data.sampler import DurationBatchSampler
from dondo.training.distributed import StopRequest, all_reduce_any
from dondo.training.losses import LOSS_NAMES
from dondo.training.recipe.schema import Stage
from dondo.training.run_directory import RunDirectory
from dondo.training.validation import DISTORTED, ValidationCondition

RECORDED_METRICS = ("loss", *LOSS_NAMES, "grad_norm", "learning_rate")
_CONDITION_LABELS: dict[ValidationCondition, tuple[str, str]] = {
    None: ("", ""),
    DISTORTED: ("distorted ", "_distorted"),
}

log = logging.getLogger(__name__)


class StageMonitor(TrainerCallback):
    """Keeps a stage's record up to date, and decides when to evaluate, save and stop.

    Args:
        run: The run's directory and record.
        stage: The stage's settings.
        record: The stage's entry in the run's record, which is updated in place.
        score_dev: Scores the dev set under one condition.
        detect_collapse: In self-training, tells whether the model's transcripts of the pool have degenerated.
        select_on: The conditions whose mean score selects the best checkpoint.
        distributed_state: The processes of the run.
        stop_request: Reports SIGTERM.
        writer: Writes the checkpoints.
        sampler: The stage's batch sampler, for measuring throughput.
    """

    def __init__(
        self,
        run: RunDirectory,
        stage: Stage,
        record: StageRecord,
        score_dev: Callable[[ValidationCondition], Report],
        detect_collapse: Callable[[], bool] | None,
        select_on: Sequence[ValidationCondition],
        distributed_state: PartialState,
        stop_request: StopRequest,
        writer: CheckpointWriter,
        sampler: DurationBatchSampler,
    ) -> None:
        self.dev_rows: Sequence[ScoredRow] = ()  # Of the latest evaluation.
        self.select_on, self.stop_request, self.writer, self.sampler = select_on, stop_request, writer, sampler
        self.run, self.stage, self.record, self.score_dev = run, stage, record, score_dev
        self.detect_collapse = detect_collapse
        self.is_main_process = distributed_state.is_main_process
        step_count, count = record.planned_steps, stage.evaluations
        self.evaluation_steps = {math.ceil(step_count * number / count) for number in range(1, count + 1)}
        self.step, self.is_complete = record.step, False
        self.saved_at = time.monotonic()
        self.saved_step_seconds, self.unsaved_frames = run.timer.get_step_seconds(), 0

    def validate(self) -> dict[str, float]:
        """Score the dev set under every condition, record the evaluation, and return its metrics."""
        with self.run.timer.measure("validation"):
            reports = {condition: self.score_dev(condition) for condition in dict.fromkeys([None, *self.select_on])}
            has_collapsed = bool(self.step and self.detect_collapse and self.detect_collapse())
        log_prefix = f"{self.stage.name}, step {self.step} of {self.record.planned_steps}"
        languages = {}
        metrics: dict[str, float] = {}
        for condition, report in reports.items():
            scores = languages[condition] = {
                code: scores.get_error_rates() for code, scores in report.languages.items()
            }
            summary = ", ".join(f"{code} {rates['wer']:.1f}/{rates['cer']:.1f}" for code, rates in scores.items())
            label, suffix = _CONDITION_LABELS.get(condition, (f"at {condition} ms ", f"_{condition}ms"))
            log.info("%s: dev WER/CER %s%s", log_prefix, label, summary)
            language_metrics = {
                f"{code}_{name}": rate for code, rates in scores.items() for name, rate in rates.items()
            }
            metrics |= {
                name + suffix: rate for name, rate in (report.macro.get_error_rates() | language_metrics).items()
            }
        self.dev_rows = reports[None].rows
        self.record.evaluations.append(
            Evaluation(
                step=self.step,
                score=statistics.fmean(
                    reports[condition].macro.get_error_rates()[self.run.recipe.select_by]
                    for condition in self.select_on
                ),
                languages=languages[None],
                streaming={size: scores for size, scores in languages.items() if isinstance(size, int)},
                distorted=languages.get(DISTORTED, {}),
                collapsed=has_collapsed,
            )
        )
        return metrics

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.progress_bar = create_progress_bar(
            self.stage.name, self.record.planned_steps, "step", enabled=self.is_main_process, initial=self.step
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.step = state.global_step
        self.unsaved_frames += int(self.sampler.frames[self.sampler.get_rows(self.step - 1)].sum())
        self.progress_bar.update()
        if not self.writer.is_busy:
            self.writer.wait()  # Raises the error of a failed write.
        control.should_evaluate = self.step in self.evaluation_steps
        self.is_complete, should_stop = self.step >= state.max_steps, self.stop_request.is_requested()
        control.should_training_stop |= should_stop
        control.should_log |= control.should_evaluate or should_stop
        control.should_save = control.should_evaluate or should_stop or (control.should_log and self._is_save_due())

    def _is_save_due(self) -> bool:
        # Clocks differ, and all processes must save together.
        return all_reduce_any(time.monotonic() - self.saved_at >= 60 * self.run.recipe.save_every_minutes)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            values = {name: value for name, value in logs.items() if name in RECORDED_METRICS}
            self.record.log.append({"step": self.step, **values})
            self.progress_bar.set_postfix(loss=f"{logs['loss']:.3f}", refresh=False)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.record.evaluations[-1].collapsed:
            log.warning(
                "%s: self-training has stopped, because the transcripts of data.unlabeled collapsed at step %d. The "
                "run continues from the best earlier checkpoint, on transcribed data only. A lower learning_rate or "
                "data.unlabeled_share makes a collapse less likely.",
                self.stage.name,
                self.step,
            )
            control.should_training_stop = self.is_complete = True
        elif self.stage.patience and self.record.evaluations_without_improvement >= self.stage.patience:
            log.info(
                "%s: early stopping after %d evaluations without improvement.", self.stage.name, self.stage.patience
            )
            control.should_training_stop = self.is_complete = True

    def save_checkpoint(self, trainer: Trainer) -> None:
        """Write a checkpoint if it is the best or is needed to resume, and commit the record."""
        record, timer = self.record, self.run.timer
        is_best = bool(record.evaluations) and record.best.step == self.step
        if self.writer.is_busy and not (is_best or trainer.control.should_training_stop):
            return  # The disk is slower than the evaluations. Only a later resumption would need this checkpoint.
        directory = self.run.get_checkpoint_directory(self.stage.name, self.step)
        with timer.measure("checkpoints"):
            is_required = is_best or not self.is_complete  # A finished stage is never resumed.
            self.writer.wait()
            if is_required:
                self.writer.save(trainer, directory, resumable=not self.is_complete)
            timer.update()
            now, step_seconds = time.monotonic(), timer.get_step_seconds()
            record.step, record.finished = self.step, self.is_complete
            record.checkpoint = None if record.finished else directory.relative_to(self.run.path).as_posix()
            record.seconds, self.saved_at = round(record.seconds + now - self.saved_at, 1), now
            record.step_seconds = round(record.step_seconds + step_seconds - self.saved_step_seconds, 3)
            record.audio_seconds = round(record.audio_seconds + self.unsaved_frames / FRAMES_PER_S, 2)
            self.saved_step_seconds, self.unsaved_frames = step_seconds, 0
            if is_best:
                self.run.set_best_checkpoint(directory)
            self.writer.commit(directory if is_required else None, self.dev_rows if is_best else None)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.progress_bar.close()
