"""One Weights & Biases run for all of a run's stages and resumptions. Trainer's integration starts one for each."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from dondo.errors import DondoError
from dondo.training.callbacks import StageMonitor
from dondo.training.run_directory import RunDirectory

STEP_METRIC = "step"
SAMPLE_ROWS_PER_LANGUAGE = 4


@contextmanager
def open_wandb_run(run: RunDirectory, study: str | None, arm: str | None) -> Iterator[Any]:
    """Yield the wandb run, or None unless `report_to` names wandb, this is the main process and training remains."""
    if "wandb" not in run.recipe.report_to or not run.is_writer or run.record.finished:
        yield None
        return
    import wandb

    run.record_wandb_id(run.record.wandb_id or secrets.token_hex(6))
    try:
        wandb_run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "dondo"),
            id=run.record.wandb_id,
            resume="allow",
            name=f"{arm}/{run.path.name}" if arm else run.path.resolve().name,
            group=study,
            job_type=arm,
            reinit="create_new",
        )
    except wandb.errors.Error as error:
        raise DondoError(f"wandb cannot start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    with wandb_run:
        wandb_run.config.update(run.record.recipe, allow_val_change=True)
        # wandb's built-in step must increase, so it would drop the steps that a resumed run repeats.
        wandb_run.define_metric("*", step_metric=STEP_METRIC)
        yield wandb_run


class WandbLogger(TrainerCallback):
    """Logs one stage's losses, dev scores and sample transcripts, with steps counted from the start of the run."""

    def __init__(self, wandb_run: Any, monitor: StageMonitor) -> None:
        self.wandb_run, self.monitor = wandb_run, monitor
        stages = monitor.run.record.stages
        self.step_offset = sum(stage.step for stage in stages[: stages.index(monitor.record)])

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        import wandb

        values: dict[str, Any] = {
            name.replace("_", "/", 1): value for name, value in logs.items() if name.startswith("eval_")
        }
        if "loss" in logs:
            values = {f"train/{name}": value for name, value in logs.items() if name != "epoch"}
        elif values:
            rows = self.monitor.dev_rows
            samples = [
                [code, row.reference, row.hypothesis]
                for code in sorted({row.language for row in rows})
                for row in [row for row in rows if row.language == code][:SAMPLE_ROWS_PER_LANGUAGE]
            ]
            values["eval/samples"] = wandb.Table(["language", "reference", "hypothesis"], samples)
        if values:
            self.wandb_run.log(
                {STEP_METRIC: self.step_offset + state.global_step, "stage": self.monitor.stage.name, **values}
            )
