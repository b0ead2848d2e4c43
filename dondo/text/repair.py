"""Repairing mojibake: UTF-8 that was decoded as Windows-1252."""

from collections.abc import Collection

import regex

_CODEC = "sloppy-windows-1252"  # Registered by ftfy; it keeps the five bytes that Windows leaves undefined.
_CONTINUATION_BYTE = "[\x80-\xbf€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ]"
_MOJIBAKE = regex.compile(f"[Â-ß]{_CONTINUATION_BYTE}|[à-ï]{_CONTINUATION_BYTE}{{2}}")
_PLAUSIBLE_CHARACTER = regex.compile(r"[\p{Latin}\u00a0-\u00bf\u02b0-\u036f\u2000-\u206fεԑͻ]")
_CLOSING_PUNCTUATION = "’”»…–—\xa0"


def repair_encoding(text: str, valid_sequences: Collection[str] = ()) -> str:
    """Return `text` with mojibake repaired, including in lines that are only partly affected.

    Args:
        text: A transcript.
        valid_sequences: Real spellings whose Windows-1252 bytes are also valid UTF-8, such as `Éƒ` in Ewe `Éƒe`.
    """
    if not _MOJIBAKE.search(text):
        return text
    import ftfy

    if all(match[0] in valid_sequences or _is_valid_text(match) for match in _MOJIBAKE.finditer(text)):
        return text
    # ftfy decides per line, and so leaves mojibake that is next to correctly decoded letters.
    repaired = _MOJIBAKE.sub(
        lambda match: match[0] if _is_valid_text(match) else _repair_sequence(match[0]), ftfy.fix_encoding(text)
    )
    # ftfy decodes repeatedly, so it also decodes a valid sequence that its first pass has restored.
    for sequence in valid_sequences:
        if (character := _decode_sequence(sequence)) not in text:
            repaired = repaired.replace(character, sequence)
    return repaired


def is_mojibake_sequence(sequence: str) -> bool:
    """Whether the Windows-1252 bytes of `sequence` have the form of one non-ASCII UTF-8 character."""
    return bool(_MOJIBAKE.fullmatch(sequence))


def _decode_sequence(sequence: str) -> str:
    return sequence.encode(_CODEC).decode("utf-8", errors="replace")


def _repair_sequence(sequence: str) -> str:
    letter = _decode_sequence(sequence)
    return letter if _PLAUSIBLE_CHARACTER.fullmatch(letter) else sequence


def _is_valid_text(match: "regex.Match[str]") -> bool:
    """Whether the match is only a capital before punctuation, as in “CAFÉ” or “É”."""
    if len(match[0]) != 2 or match[0][1] not in _CLOSING_PUNCTUATION:
        return False
    before, after = match.string[max(0, match.start() - 2) : match.start()], match.string[match.end() : match.end() + 1]
    after_capitals = len(before) == 2 and all(map(str.isupper, before))
    quoted_alone = before[-1:] + match[0][1] in ("“”", "‘’", "«»") and not after.isalpha()
    return after_capitals or quoted_alone or _repair_sequence(match[0]) == match[0]
