"""The size limit for word boosting, which commands check before they load a model."""

from collections.abc import Iterable

import regex

from dondo.errors import DondoError

MAX_HOTWORDS = 1000
MAX_HOTWORD_CHARACTERS = 30_000
_WORD_PATTERN = regex.compile(r"[\p{L}\p{M}\p{N}]+(?:['’ʼ-][\p{L}\p{M}\p{N}]+)*")


def check_hotword_limit(hotwords: Iterable[str]) -> None:
    """Raise DondoError if there are too many. Each word of a phrase counts, and a repeated entry counts once."""
    text = " ".join(dict.fromkeys(hotwords))
    if len(text) > MAX_HOTWORD_CHARACTERS or len(_WORD_PATTERN.findall(text)) > MAX_HOTWORDS:
        raise DondoError(
            f"There are over {MAX_HOTWORDS} hotwords, or over {MAX_HOTWORD_CHARACTERS} characters of them. "
            "Add them to a language model's training text instead."
        )
