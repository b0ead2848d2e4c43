"""dondo train"""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from dondo.cli import options
from dondo.cli.printing import print_json, print_table

if TYPE_CHECKING:
    from dondo.training.api import TrainResult

MAX_CONVERGED_CER_PERCENT = 80

log = logging.getLogger(__name__)


def command(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[CONFIG] [KEY=VALUE]...",
            help="A recipe file or built-in recipe name, then overrides such as data.train=PATH.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Fine-tune a model. The same command resumes an interrupted run."""
    from dondo.training.recipe.schema import load_recipe

    arguments = arguments or []
    has_recipe = bool(arguments) and ("=" not in arguments[0] or Path(arguments[0]).is_file())
    recipe = load_recipe(Path(arguments[0]) if has_recipe else None, arguments[has_recipe:])

    from dondo.training.api import run_recipe
    from dondo.training.distributed import init_distributed

    result = run_recipe(recipe)
    if not init_distributed().is_main_process:
        return
    _warn_if_not_converged(result)
    if as_json:
        stages = [{"name": stage.name, "steps": stage.step, "best": asdict(stage.best)} for stage in result.stages]
        print_json({"run": recipe.output, "stages": stages, "data": result.record.data})
    else:
        print_stages(result)
        print(f"The best model is in {result.model_directory}.")


def _warn_if_not_converged(result: "TrainResult") -> None:
    languages = result.stages[-1].best.languages
    if codes := [code for code, rates in languages.items() if rates["cer"] > MAX_CONVERGED_CER_PERCENT]:
        log.warning(
            "The dev CER is above %d%% for %s after %d steps. Train for at least a few hundred steps; "
            "if the run already has, lower learning_rate and check that the transcripts match their audio.",
            MAX_CONVERGED_CER_PERCENT,
            ", ".join(codes),
            sum(stage.step for stage in result.stages),
        )


def print_stages(result: "TrainResult") -> None:
    """Print the dev scores of each stage's best checkpoint, by language and condition."""
    print_table(
        ("stage", "language", "best step", "dev WER", "dev CER"),
        (
            (
                stage.name,
                code + label,
                f"{stage.best.step} of {stage.step}",
                f"{rates['wer']:.2f}",
                f"{rates['cer']:.2f}",
            )
            for stage in result.stages
            for label, languages in [
                ("", stage.best.languages),
                (" distorted", stage.best.distorted),
                *((f" at {chunk_ms} ms", scores) for chunk_ms, scores in stage.best.streaming.items()),
            ]
            for code, rates in languages.items()
        ),
        text_columns=2,
    )
