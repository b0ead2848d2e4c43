"""The language model and hotword options that the commands and `dondo.evaluate` share."""

import re
from collections.abc import Iterable
from pathlib import Path

from dondo.errors import DondoError
from dondo.files import read_text


def resolve_lm_options(files: list[Path] | None, no_lm: bool) -> list[Path] | bool:
    """Combine `--lm` and `--no-lm` into the `lm` argument of `Recognizer.from_pretrained`."""
    if files and no_lm:
        raise DondoError("--lm and --no-lm contradict each other. Give one.")
    return files or not no_lm


def read_hotwords(entries: Iterable[str] | None, path: Path | None) -> list[str]:
    """Split `entries` and the text of `path` into hotwords, at commas, semicolons, tabs and line breaks.

    Raises:
        DondoError: The file cannot be read, or the hotwords exceed the limit.
    """
    from dondo.decoding.hotwords import check_hotword_limit  # Not at startup: `--help` imports this module.

    text = "\n".join([*(entries or ()), read_text(path) if path else ""])
    hotwords = [word.strip() for word in re.split(r"[,;\t\n]", text) if word.strip()]
    check_hotword_limit(hotwords)
    return hotwords
