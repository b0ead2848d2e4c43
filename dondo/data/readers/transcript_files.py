"""Reading plain-text transcripts: one file for each recording, or a list with an id and a text on each line."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from dondo.data.readers.audio_tree import AudioTree, select_single_file
from dondo.data.readers.columns import (
    LayoutError,
    ReadOptions,
    get_known_columns,
    normalize_column_name,
    parse_split_name,
)
from dondo.data.readers.tables import HEADER_SEARCH_ROWS
from dondo.data.utterance import ReadFailure, Utterance
from dondo.errors import DondoError
from dondo.files import read_text

_FIELD_SEPARATORS = ("\t", "|")  # Unlike a colon or a space, these do not occur in a transcript.
_SEPARATORS = (*_FIELD_SEPARATORS, ":", None)


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines of a UTF-8 file. Raises `DondoError` for any other encoding."""
    if "\0" in (text := read_text(path)):
        raise DondoError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    return [line.strip().strip("\ufeff\x1a") for line in text.split("\n")]


def read_sidecars(text_files: Sequence[Path], directory: Path, tree: AudioTree) -> list[Utterance]:
    """Return a row for each text file under `directory` that is named after a recording.

    The recording is in the same directory or, if that has no audio, in a parallel one: `txt/s1/a.txt`, `wav/s1/a.wav`.
    """
    rows = []
    for path in text_files:
        parts = path.parent.relative_to(directory).parts
        distances = {
            audio: _count_differences(parts, audio.parent.relative_to(tree.root).parts)
            for audio in tree.find_files(path.stem + ".wav")
        }
        max_distance = 0 if tree.root.joinpath(*parts) in tree.directories else 1
        if not (matches := [audio for audio, distance in distances.items() if distance <= max_distance]):
            continue
        name = matches[0].relative_to(tree.root).as_posix()
        row = Utterance(name, select_single_file(matches, path.stem, tree.root), source=str(path), line=1)
        try:
            row.text = " ".join(filter(None, read_lines(path))) or None
        except DondoError as error:
            row.audio = ReadFailure("malformed_row", str(error))
        rows.append(row)
    return rows


def _count_differences(first: Sequence[str], second: Sequence[str]) -> int:
    """The number of path components that differ. Directories of different depths or splits never correspond."""
    pairs = [pair for pair in zip(first, second, strict=False) if pair[0] != pair[1]]
    is_other_split = any(parse_split_name(name) != parse_split_name(other) for name, other in pairs)
    return 2 if len(first) != len(second) or is_other_split else len(pairs)


def read_transcript_list(path: Path, lines: Sequence[str], tree: AudioTree, options: ReadOptions) -> list[Utterance]:
    """Read `id text`, `id|text`, `id:text` or tab-separated lines. A line with only an id gives a row without text.

    Returns:
        No rows if the file has a header, or if fewer than a tenth of its lines start with the name of a recording.

    Raises:
        LayoutError: If the lines have several fields that could be the transcript.
    """
    numbered = {number: line for number, line in enumerate(lines, 1) if line.strip("|:") and not line.startswith("#")}

    def count_matches(separator: str | None) -> int:
        return sum(bool(tree.find_files(_split_line(line, separator)[0])) for line in numbered.values())

    match_count, separator = max(((count_matches(each), each) for each in _SEPARATORS), key=lambda pair: pair[0])
    records = {number: _split_line(line, separator) for number, line in numbered.items()}
    if not match_count or 10 * match_count < len(records):
        return []
    top_names = [fields[0] for fields in islice(records.values(), HEADER_SEARCH_ROWS) if not tree.find_files(fields[0])]
    if not get_known_columns(ReadOptions()).isdisjoint(map(normalize_column_name, top_names)):
        return []
    listed = [fields for fields in records.values() if tree.find_files(fields[0])]
    field_count = max(2, Counter(map(len, listed)).most_common(1)[0][0])
    indices = _find_field_indices(path, listed, field_count, options)
    locate, rows = tree.create_locator((fields[0] for fields in records.values()), path), list[Utterance]()
    ids_have_digits = all(re.search(r"\d", fields[0]) for fields in listed)
    for number, fields in records.items():
        is_id = len(fields) > 1 and (not ids_have_digits or re.search(r"\d", fields[0]))
        if rows and rows[-1].text and not is_id and not tree.find_files(fields[0]):
            rows[-1].audio = ReadFailure("malformed_row", f"Its text seems to continue on line {number}. Join them.")
            continue
        cells = {role: fields[index] or None for role, index in indices.items() if index < len(fields)}
        row = Utterance(fields[0], locate(fields[0]), cells.get("text"), speaker=cells.get("speaker"))
        if len(fields) > field_count:
            row.audio = ReadFailure("malformed_row", f"It has over {field_count} fields. Remove the extra separator.")
        row.source, row.line, row.split = str(path), number, parse_split_name(path.stem)
        rows.append(row)
    return rows


def _split_line(line: str, separator: str | None) -> list[str]:
    if separator in _FIELD_SEPARATORS:
        name, *fields = map(str.strip, line.rstrip(separator).split(separator))
        return [name.strip('"'), *fields]
    return [field.strip() for field in line.split(separator, 1)]


def _find_field_indices(path: Path, records: list[list[str]], field_count: int, options: ReadOptions) -> dict[str, int]:
    indices: dict[str, int] = {}
    for role, number in options.columns.items():
        if role not in ("text", "speaker") or number not in map(str, range(2, field_count + 1)):
            raise LayoutError(
                f"{path} has no header, so only text and speaker can be set, to a field number from 2 to "
                f"{field_count}. Correct the column {role}={number}."
            )
        indices[role] = int(number) - 1
    if "text" in indices or field_count == 2:
        return {"text": 1} | indices
    # LJSpeech has the raw text and then the normalized one.
    equal_count = sum(len({re.sub(r"\W", "", field.lower()) for field in fields[1:]}) == 1 for fields in records)
    if 2 * equal_count < len(records):
        raise LayoutError(
            f"{path} has {field_count} fields in each line and no header, so the transcript is ambiguous. "
            "Give its field number with --column text=2, or data.columns.text=2 in a recipe."
        )
    return {"text": field_count - 1} | indices
