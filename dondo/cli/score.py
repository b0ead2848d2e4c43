"""dondo score"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dondo.cli import options
from dondo.cli.scores import print_result
from dondo.outputs import check_outputs


def command(
    data: options.Data,
    hypotheses: Annotated[Path, Argument(metavar="HYPOTHESES", help="A table, text lines or subtitles.")],
    split: options.Split = "test",
    language: options.Languages = None,
    model: Annotated[str | None, Option(help="Use the text rules saved with this model.")] = None,
    against: Annotated[Path | None, Option(metavar="FILE", help="Compare row by row with other hypotheses.")] = None,
    html: options.Html = None,
    policy: options.Policy = None,
    output: options.RowsOutput = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    column: options.Columns = None,
) -> None:
    """Score any system's transcripts against a corpus. No audio is opened."""
    from dondo.artifacts.checkpoint import ModelInfo
    from dondo.data.readers import read_corpus, select_split
    from dondo.data.readers.sources import select_languages
    from dondo.data.utterance import list_files
    from dondo.evaluation.hypotheses import score_hypotheses
    from dondo.evaluation.report import Report
    from dondo.evaluation.result import EvaluationResult, write_outputs
    from dondo.inference.checkpoint import find_checkpoint
    from dondo.text.policy import STANDARD_POLICY, load_policy

    corpus = read_corpus([data], options.build_read_options(None, column, None, split))
    check_outputs([output, html], [hypotheses, against, policy, *list_files(corpus)], overwrite)
    rows = select_split(corpus, split, data)
    rules = load_policy(policy or STANDARD_POLICY)
    if model:
        info = ModelInfo.from_directory(find_checkpoint(model))
        rules = rules if policy else info.rules
        language = language or (list(info.languages) if len(info.languages) == 1 else None)
    selected = select_languages(rows, options.split_commas(language))
    result = EvaluationResult(
        Report.from_rows(score_hypotheses(selected, [rows, corpus], hypotheses, rules), rules.policy)
    )
    if against:
        result = result.with_other(score_hypotheses(selected, [rows, corpus], against, rules))
    try:
        print_result(result, as_json=as_json)
    finally:  # Rows without a hypothesis raise an error, and the files are written all the same.
        write_outputs(result, selected, f"{hypotheses} on {data}", output=output, html=html, overwrite=overwrite)
