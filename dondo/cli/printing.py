"""Printing results to stdout."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from dondo.escaping import escape_control_characters


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> None:
    """Left-align the first `text_columns` columns and right-align the rest. Cells are never parsed as markup."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (
        Column(name, justify="left" if index < text_columns else "right", overflow="fold")
        for index, name in enumerate(header)
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_control_characters(str(cell))) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)
