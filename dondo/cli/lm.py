"""dondo lm"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dondo.cli import options
from dondo.cli.printing import print_json
from dondo.errors import DondoError

if TYPE_CHECKING:
    from dondo.workflows.build_lm import BuildResult


def command(
    text: Annotated[list[str], Argument(metavar="TEXT...", help="Text files with one sentence per line, or corpora.")],
    output: Annotated[Path | None, Option("--output", "-o", help="The ARPA file to write.")] = None,
    model: Annotated[str | None, Option(help="Use this model's text rules, and tune the weights for it.")] = None,
    store: Annotated[bool, Option("--store", help="Save it with the model, which then uses it by default.")] = False,
    data: Annotated[
        list[str] | None, Option("--data", metavar="DATA", help="Dev and test rows. By default TEXT's, or the run's.")
    ] = None,
    language: options.Language = None,
    order: Annotated[int, Option(min=2, max=6, help="The n-gram order.")] = 3,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    column: options.Columns = None,
    audio_root: options.AudioRoot = None,
    device: options.Device = None,
    precision: options.Precision = None,
) -> None:
    """Build an n-gram language model, without the dev and test sentences, and tune its weights on dev."""
    from dondo.workflows.build_lm import build_language_model

    result = build_language_model(
        text,
        output=output,
        model=model,
        store=store,
        data=data or (),
        language=language,
        order=order,
        overwrite=overwrite,
        read_options=options.build_read_options(None, column, audio_root),
        device=device,
        precision=precision,
    )
    if as_json:
        print_json(result.as_json())
    else:
        _print_summary(result)
    if store and result.tuning and result.tuning.is_worse_than_greedy:
        raise DondoError(
            f"The language model raises dev WER from {result.tuning.greedy_wer} to {result.tuning.wer}, so it was not "
            "stored. Give text from the domain of the speech."
        )


def _print_summary(result: "BuildResult") -> None:
    print(f"Trained on {result.sentence_count} sentences; excluded {result.excluded_count} that are in dev or test.")
    weights = ", ".join(f"{name} {value:g}" for name, value in result.weights._asdict().items())
    if tuning := result.tuning:
        print(f"Tuned on {tuning.row_count} dev rows: {weights}.")
        print(f"Dev WER is {tuning.greedy_wer} with greedy decoding and {tuning.wer} with the language model.")
    else:
        print(f"The weights are not tuned ({weights}). Tuning needs --model, and dev rows with audio.")
    for path in result.files:
        print(f"Wrote {path}.")
