"""dondo ablate"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from dondo.cli import options
from dondo.cli.printing import print_json, print_table
from dondo.escaping import escape_control_characters


def command(
    config: Annotated[Path, Argument(metavar="CONFIG", help="A YAML recipe with a `study` section.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Overrides for every arm, such as data.train=PATH.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Train the arms of an ablation study and compare them on the dev set. Rerun the command to resume."""
    from dondo.ablation.study import load_study

    study = load_study(config, overrides or [])

    from dondo.ablation.report import build_tables
    from dondo.ablation.runner import run_study

    if not (results := run_study(study)):
        return
    if as_json:
        print_json(results.to_json())
        return
    for table in build_tables(results):
        print(escape_control_characters(table.title))
        print_table(table.header, table.rows, text_columns=table.text_columns)
        print()
    print(f"The tables and learning curves are in {study.directory}.")
