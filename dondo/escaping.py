"""Escaping untrusted text for terminals, spreadsheets, Markdown and file paths."""

import re

# Cells that a spreadsheet evaluates. An id such as -Xy3 calls no function, and submission files need it unchanged.
_FORMULA = re.compile(r"[=@\t\r]|[-+].*[^\w.-]", re.S)
# An underscore between two alphanumeric characters cannot delimit emphasis, so identifiers stay readable.
_MARKDOWN_INLINE = re.compile(r"[\\`*\[\]<>|#~&$!]|(?<![^\W_])_|_(?![^\W_])")
# The position before a leading list marker, thematic break or heading underline. A signed number is none of these.
_MARKDOWN_BLOCK_START = re.compile(r"^(?=[-+=](?:[-= ]|$))|^\d+(?=[.)](?: |$))")


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that a terminal does not interpret them as control sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_csv_cell(text: str) -> str:
    """Quote a CSV cell that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def escape_markdown(text: str) -> str:
    """Escape Markdown and HTML syntax for a table cell or running text. Each run of whitespace becomes one space."""
    escaped = _MARKDOWN_INLINE.sub(r"\\\g<0>", " ".join(text.split()))
    return _MARKDOWN_BLOCK_START.sub(r"\g<0>\\", escaped)


def escape_path(name: str) -> str:
    """Return a portable relative path that cannot traverse out of its base directory."""
    parts = (re.sub(r'[\\:*?"<>|\x00-\x1f]', "_", part) for part in name.split("/") if part.strip(". "))
    return "/".join(parts) or "_"
