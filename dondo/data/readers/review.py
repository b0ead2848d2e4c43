"""Reading back a review sheet of `dondo pseudo-label`: only what a person wrote or confirmed is a transcript."""

import unicodedata

import regex

from dondo.artifacts.prepared_corpus import CONFIRMED_COLUMN
from dondo.errors import DondoError

_TRUE_VALUES = {"yes", "y", "x", "true", "1"}
_FALSE_VALUES = {"", "no", "n", "false", "0"}


def resolve_reviewed_text(text: str | None, draft: str, confirmation: str | None) -> str | None:
    """Return the human transcript of a row, or None if it has not been reviewed.

    Args:
        text: The transcript cell. A copy of `draft` counts only with a confirmation.
        draft: The model's hypothesis.
        confirmation: The cell that says whether `draft` is correct.

    Raises:
        DondoError: If `confirmation` is neither true nor false.
    """
    answer = (confirmation or "").lower()
    if answer in _TRUE_VALUES:
        return text or draft
    if answer not in _FALSE_VALUES:
        raise DondoError(f"{CONFIRMED_COLUMN} is {confirmation!r}. Write yes or no, or leave it empty.")
    return text if text and _split_words(text) != _split_words(draft) else None


def _split_words(text: str) -> list[str]:
    """Ignore what a spreadsheet's autocorrection changes: case, spacing, punctuation and the Unicode form."""
    return regex.sub(r"[\p{P}\p{Cf}]", "", unicodedata.normalize("NFC", text.casefold())).split()
