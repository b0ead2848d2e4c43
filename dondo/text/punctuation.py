"""Attaching punctuation marks to words, in normalized text and in decoded hypotheses."""

from collections.abc import Sequence

import regex

QUOTE = '"'
NUMBER_SEPARATORS = ".,:"

_ASCII_FORMS = str.maketrans(dict.fromkeys("“„«”»", QUOTE) | {"…": "..."})
# The part of a separator that belongs to the next word: from an opening quote, or from the last whitespace.
_OPENING_PART = regex.compile(r"[“„«]|\s(?=\S*+\Z)")
_ATTACHED_MARKS = regex.compile(r'"|\p{Terminal_Punctuation}++(?![\p{L}\p{N}])')


def remove_formatting(normalized: str) -> str:
    """Return normalized text without the capitals and punctuation that its policy may have kept."""
    return _ATTACHED_MARKS.sub("", normalized).lower()


def split_separator(separator: str, punctuation: str) -> tuple[str, str]:
    """Split the text between two words into the marks that end the first and the quotes that start the second.

    Characters that are not in `punctuation` are removed. A `separator` at the start of a text must begin with
    whitespace, and one at the end must end with it.
    """
    index = match.start() if (match := _OPENING_PART.search(separator)) else len(separator)
    closing, opening = (
        "".join(mark for mark in part.translate(_ASCII_FORMS) if mark in punctuation)
        for part in (separator[:index], separator[index:])
    )
    return closing + opening.replace(QUOTE, ""), QUOTE * opening.count(QUOTE)


def join_words(words: Sequence[str], separators: Sequence[str], punctuation: str) -> str:
    """Join `words` with single spaces, each with its marks. `separators` has the text before, between and after."""
    padded = [f" {separators[0]}", *separators[1:-1], f"{separators[-1]} "]
    marks = [("", "") if separator == " " else split_separator(separator, punctuation) for separator in padded]
    return " ".join(marks[index][1] + word + marks[index + 1][0] for index, word in enumerate(words))
