"""Rendering HTML pages from Jinja templates, with autoescaping."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dondo.files import read_text, write_text


def render_page(template: Path, path: Path, filters: Mapping[str, Callable[..., Any]], **values: Any) -> None:
    """Render `template` with the variables `values` and the Jinja `filters`, and write it atomically to `path`."""
    environment = Environment(
        loader=PackageLoader("dondo", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(filters)
    write_text(path, environment.from_string(read_text(template)).render(values))
