"""Parsing JSON lines, CSV, TSV and xlsx files into records, tolerating common formatting irregularities."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from dondo.data.readers.columns import format_column_hint, get_cell_text, normalize_column_name
from dondo.errors import DondoError
from dondo.files import read_text

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".xlsx")
DELIMITERS = "\t,;|"
HEADER_SEARCH_ROWS = 20

NumberedRow = tuple[int, Sequence[Any]]


class Record(NamedTuple):
    """One row of a table: its line number and its cells by column name."""

    line: int
    cells: dict[str, Any]
    malformed: str | None = None
    sheet: str = ""
    truncated_columns: frozenset[str] = frozenset()  # Columns whose text seems to continue after an unquoted separator.

    def get_error(self, text_column: str | None) -> str | None:
        """Return why the record is malformed, given that its transcript is in `text_column`; None if it is valid."""
        if not self.malformed and text_column in self.truncated_columns:
            return "Its text appears to be truncated by an unquoted separator. Put the text in quotes."
        return self.malformed


def read_records(path: Path, known_columns: Set[str]) -> Iterator[Record]:
    """Parse a table file.

    Args:
        path: A JSON, JSON lines, xlsx or delimited text file.
        known_columns: Normalized column names, which distinguish the header from title rows.

    Raises:
        DondoError: If the file cannot be parsed or has no header.
    """
    if path.suffix.lower() == ".xlsx":
        return _parse_workbook(path, known_columns)
    text = read_text(path)
    if path.suffix.lower() in JSON_SUFFIXES or text.lstrip().startswith("{"):
        return _parse_json(path, text)
    return _parse_delimited(path, text, known_columns)


def read_json_records(path: Path) -> Iterator[Record]:
    """Parse a JSON array or JSON lines, which may be gzipped. Raises `DondoError` if the file is invalid."""
    if path.suffix.lower() != ".gz":
        return _parse_json(path, read_text(path))
    try:
        return _parse_json(path, gzip.decompress(path.read_bytes()).decode("utf-8-sig"))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DondoError(f"Cannot read {path} as gzipped UTF-8 ({error}). Copy it again.") from None


def _parse_json(path: Path, text: str) -> Iterator[Record]:
    # One scan handles JSON lines and JSON arrays, indented or not.
    decoder = json.JSONDecoder()
    start = text.find("{")
    line, position = 1, 0
    while start >= 0:
        line += text.count("\n", position, start)
        try:
            cells, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DondoError(f"{path}, line {line} is not valid JSON: {error.msg}. Correct that line.") from None
        yield Record(line, cells)
        position, start = start, text.find("{", end)
        separator = text[end : start if start >= 0 else None]
        if invalid_lines := [
            part for part in separator.split("\n") if part.strip("[], \t\x1a") and part.lstrip()[0] != "#"
        ]:
            invalid_line = line + text.count("\n", position, end + separator.index(invalid_lines[0]))
            raise DondoError(
                f"{path}, line {invalid_line} is not a JSON object: {invalid_lines[0][:40]!r}. Correct or remove it."
            )


def _parse_delimited(path: Path, text: str, known_columns: Set[str]) -> Iterator[Record]:
    lines = list(islice(io.StringIO(text), HEADER_SEARCH_ROWS))
    candidates = [
        (_count_known_columns(line.split(delimiter), known_columns), -index, delimiter)
        for index, line in enumerate(lines)
        for delimiter in DELIMITERS
    ]
    if not candidates or not max(candidates)[0]:
        raise _build_header_error(path, lines)
    _, skipped_lines, delimiter = max(candidates)
    skipped_lines, header = -skipped_lines, lines[-skipped_lines]
    body = text[sum(map(len, lines[:skipped_lines])) :]
    # Common Voice's read speech is never quoted, and holds bare quotation marks. Other TSV files may do either.
    is_common_voice = "client_id" in header and "audio_file" not in header
    is_quoted = delimiter != "\t" or (not is_common_voice and _has_valid_quoting(body))
    top_rows = islice(_split_rows(path, body, delimiter, is_quoted, skipped_lines), 1, HEADER_SEARCH_ROWS)
    min_cell_count = min((len(cells) for _, cells in top_rows if any(cells)), default=0)
    raw_lines = (
        text.split("\n") if delimiter != "\t" and f"{delimiter} " in body and f"{delimiter} " not in header else None
    )

    def find_truncated_columns(line: int, names: Sequence[str], cells: Sequence[str]) -> Iterator[str]:
        """Detect an unquoted delimiter in text: a space follows it, or the row has an extra cell."""
        has_extra_cell = delimiter != "\t" and len(cells) > max(len(names), min_cell_count)
        raw = raw_lines[line - 1] if raw_lines else ""
        if not (has_extra_cell or f"{delimiter} " in raw):
            return
        for name, cell, next_cell in zip(names, cells, cells[1:], strict=False):
            is_prose = f"{cell}{delimiter} {next_cell}" in raw and f"{delimiter} {cell}" not in raw
            if cell and next_cell and (has_extra_cell or is_prose):
                yield name

    return _build_records(path, _split_rows(path, body, delimiter, is_quoted, skipped_lines), find_truncated_columns)


def _has_valid_quoting(body: str) -> bool:
    try:
        rows = csv.reader(io.StringIO(body), delimiter="\t", strict=True)
        return not any("\t" in cell for row in rows for cell in row)
    except csv.Error:
        return False


def _split_rows(path: Path, body: str, delimiter: str, is_quoted: bool, skipped_lines: int) -> Iterator[NumberedRow]:
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    line = skipped_lines + 1
    try:
        for cells in reader:
            if skipped_lines + reader.line_num > line:
                _require_one_row(cells, delimiter)
            yield line, cells
            line = skipped_lines + reader.line_num + 1
    except csv.Error as error:
        raise DondoError(
            f"{path}, line {line}: a quotation mark is misplaced ({error}). "
            'Put the cell in "quotes" and double those inside it.'
        ) from None


def _require_one_row(cells: Sequence[str], delimiter: str) -> None:
    """Reject a cell in which an unclosed quotation mark has absorbed the following rows."""
    suffixes = {Path(cell).suffix for cell in cells if "\n" not in cell and Path(cell).suffix[1:2].isalpha()}
    if any("\n" in cell and suffix + delimiter in cell for cell in cells for suffix in suffixes):
        raise csv.Error("the quoted cell extends into the following rows")


def _parse_workbook(path: Path, known_columns: Set[str]) -> Iterator[Record]:
    from openpyxl import load_workbook

    try:
        workbook = load_workbook(path, read_only=True, data_only=True)
    except (OSError, BadZipFile, KeyError) as error:
        raise DondoError(f"Cannot open {path} as a workbook ({error}). Save it again as .xlsx or CSV UTF-8.") from None
    has_header = False
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs record too small a size.
        rows = enumerate(sheet.iter_rows(values_only=True), 1)
        top_rows = list(islice(rows, HEADER_SEARCH_ROWS))
        scores = [_count_known_columns(cells, known_columns) for _, cells in top_rows]
        if sheet.sheet_state == "visible" and any(scores):
            has_header = True
            for record in _build_records(path, chain(top_rows[scores.index(max(scores)) :], rows)):
                yield record._replace(sheet=sheet.title)
    workbook.close()
    if not has_header:
        raise _build_header_error(path, [])


def _count_known_columns(cells: Iterable[Any], known_columns: Set[str]) -> int:
    return sum(normalize_column_name(str(cell)) in known_columns for cell in cells)


def _build_header_error(path: Path, lines: Sequence[str]) -> DondoError:
    start = f" It starts with {lines[0].strip()[:80]!r}." if lines else ""
    return DondoError(
        f"{path} has no header row with a recognized column name.{start} {format_column_hint('audio')} "
        "If it is a list of ids and transcripts, give the directory of its recordings with --audio-root."
    )


def _build_records(
    path: Path, rows: Iterator[NumberedRow], find_truncated_columns: Callable[..., Iterable[str]] = lambda *_: ()
) -> Iterator[Record]:
    header = [get_cell_text(cell) or "" for cell in next(rows)[1]]
    if duplicates := {name for name in header if name and header.count(name) > 1}:
        raise DondoError(f"{path} has two columns named '{min(duplicates)}'. Rename or remove one.")
    column_count = max(index for index, name in enumerate(header, 1) if name)
    for line, cells in rows:
        texts = [get_cell_text(cell) or "" for cell in cells]
        if not any(texts) or texts[:column_count] == header[:column_count]:
            continue
        malformed = (
            "It has more cells than the header. Put text with separators in quotes."
            if any(texts[column_count:])
            else None
        )
        yield Record(
            line,
            {name: cell for name, cell in zip(header, chain(cells, [None] * column_count), strict=False) if name},
            malformed,
            truncated_columns=frozenset(find_truncated_columns(line, header, cells)),
        )
