"""Reading hypotheses from tables, text lines and subtitles, including every format that dondo writes."""

import csv
import html
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from dondo.data.readers.columns import (
    COLUMN_ROLES,
    ReadOptions,
    get_cell_text,
    get_known_columns,
    normalize_column_name,
)
from dondo.data.readers.tables import DELIMITERS, HEADER_SEARCH_ROWS, Record, read_records
from dondo.data.utterance import Utterance, format_segment_name
from dondo.errors import DondoError
from dondo.files import read_text
from dondo.text.normalizer import TextRules

# Column names that only hypotheses have, in order of precedence.
HYPOTHESIS_NAMES = ("hypothesis", "hyp", "predtext", "prediction", "pred", "predicted", "predictedtext")
# Column names that references can have too.
TEXT_NAMES = ("target", "text", "transcription", "transcript", "sentence")
REFERENCE_NAMES = ("reference", "ref", "truth", "groundtruth", "gold", "label")
ID_NAMES, AUDIO_NAMES = (tuple(" ".join(COLUMN_ROLES[role]).split()) for role in ("id", "audio"))
SUBTITLE_SUFFIXES = (".srt", ".vtt")
MIN_REFERENCE_MATCH_RATIO = 0.9  # A column equal to this ratio of the references is a copy of them.
MIN_SHARED_WORD_RATIO = 0.2  # An unknown column with this ratio of its words in the references is a transcript.

_SUBTITLE_START = re.compile(r"\s*(WEBVTT|\d+\n[\d:,.]+ --> )")
_TRAILING_KEY = re.compile(r"(.*?)\s*\(([^()\s]+)\)\s*")  # sclite's trn format.
_KEY_LIKE = re.compile(r"[\d_/\\]|\w\.\w")


class HypothesisEntry(NamedTuple):
    key: str | None  # The id or audio name of its row; None if entries are matched by position.
    text: str


FindRows = Callable[[str], list[Utterance]]
MatchRows = Callable[[Sequence[HypothesisEntry]], Sequence[Utterance]]


def read_hypotheses(
    path: Path, find_rows: FindRows, row_counts: Sequence[int], match: MatchRows, rules: TextRules
) -> list[HypothesisEntry]:
    """Read a file or a directory of subtitles. The content decides the format, since `-o` allows any suffix.

    Args:
        path: The hypotheses.
        find_rows: The corpus rows that a key names.
        row_counts: The numbers of rows that a file without keys may cover.
        match: The corpus row of each entry.
        rules: For comparing a column with the references.
    """
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() in SUBTITLE_SUFFIXES)
        if not files:
            raise DondoError(f"{path} holds no SRT or VTT files. Give a file of hypotheses.")
        return [
            HypothesisEntry(file.relative_to(path).with_suffix("").as_posix(), _read_subtitles(file)) for file in files
        ]
    known_columns = {*HYPOTHESIS_NAMES, *TEXT_NAMES, *ID_NAMES, *AUDIO_NAMES}
    if path.suffix.lower() != ".xlsx":
        text = read_text(path)
        if _SUBTITLE_START.match(text) or path.suffix.lower() in SUBTITLE_SUFFIXES:
            return [HypothesisEntry(None if row_counts[0] == 1 else path.stem, _read_subtitles(path))]
        lines = text.removesuffix("\n").split("\n")
        if custom_header := _find_custom_header(lines, find_rows):
            known_columns = set(map(normalize_column_name, custom_header))
        elif not _is_table(path, lines, known_columns, find_rows):
            return _parse_lines(path, lines, find_rows, row_counts)
    return _parse_table(path, list(read_records(path, known_columns)), match, rules)


def _read_subtitles(path: Path) -> str:
    text = read_text(path)
    cues = [block.partition("-->")[2].partition("\n")[2] for block in re.split(r"\n\s*\n", text)]
    return html.unescape(" ".join(cues)) if text.lstrip().startswith("WEBVTT") else " ".join(cues)


def _find_custom_header(lines: Sequence[str], find_rows: FindRows) -> list[str] | None:
    """Return the two arbitrary column names of a file from `dondo transcribe --header`, if it is one."""
    rows = csv.reader(line[:10_000] for line in lines[:2])  # The csv module limits a cell's length.
    header, first_row = next(rows, []), next(rows, [])
    if len(header) == len(first_row) == 2 and not find_rows(header[0]) and find_rows(first_row[0]):
        return header if "\t" not in lines[0] and all(map(normalize_column_name, header)) else None
    return None


def _is_table(path: Path, lines: Sequence[str], known_columns: set[str], find_rows: FindRows) -> bool:
    top_lines = [line for line in lines[:HEADER_SEARCH_ROWS] if line.strip()]
    if not top_lines or top_lines[0].lstrip().startswith(('{"', "[{")):
        return bool(top_lines)
    if "\t" in top_lines[0] and find_rows(top_lines[0].partition("\t")[0]):  # `transcribe`'s text format.
        return False
    if path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".ndjson"):
        return len(top_lines) > 1 or path.suffix.lower() != ".tsv"
    return any(
        len(known_columns & set(map(normalize_column_name, line.split(delimiter)))) > 1
        for line in top_lines
        for delimiter in DELIMITERS
    )


def _parse_lines(path: Path, lines: list[str], find_rows: FindRows, row_counts: Sequence[int]) -> list[HypothesisEntry]:
    """Parse `key text`, `text (key)`, or one line for each row in order."""
    nonblank = [line for line in lines if line.strip()]
    if nonblank and all("\t" in line.lstrip() for line in nonblank):
        return [HypothesisEntry(key.strip(), text) for key, _, text in (line.partition("\t") for line in nonblank)]
    trailing = [match for line in nonblank if line.rstrip().endswith(")") and (match := _TRAILING_KEY.fullmatch(line))]
    if 2 * sum(bool(find_rows(match[2])) for match in trailing) > len(nonblank) == len(trailing):
        return [HypothesisEntry(match[2], match[1]) for match in trailing]
    entries = [HypothesisEntry(*[*line.split(maxsplit=1), ""][:2]) for line in nonblank]
    keys = [str(entry.key) for entry in entries]
    matches = [(key, rows[0]) for key in keys if (rows := find_rows(key))]
    if 2 * len(matches) > len(keys):
        first_word_count = sum((row.text or "").lower().split()[:1] == [key.lower()] for key, row in matches)
        if 2 * first_word_count > len(matches):
            raise DondoError(
                f"{path}: the first word of each line, such as '{matches[0][0]}', is both a row's name and the first "
                "word of its reference. Put a tab after each id, or use a table with the columns id and hypothesis."
            )
        return entries
    if len(set(keys)) == len(keys) > 1 and all(map(_KEY_LIKE.search, keys)):  # Ids of some other corpus.
        return entries
    # A blank line is an empty hypothesis, unless the other lines already give one for each row.
    is_padded = len(lines) not in row_counts and len(nonblank) in row_counts
    return [HypothesisEntry(None, line) for line in (nonblank if is_padded else lines)]


def _parse_table(path: Path, records: Sequence[Record], match: MatchRows, rules: TextRules) -> list[HypothesisEntry]:
    names = list(dict.fromkeys(name for record in records for name in record.cells))
    by_simplified = {normalize_column_name(name): name for name in names}
    key_columns = [by_simplified[name] for name in (*ID_NAMES, *AUDIO_NAMES) if name in by_simplified]
    if (
        not key_columns
        and len(names) == 2
        and normalize_column_name(names[0]) not in (*HYPOTHESIS_NAMES, *TEXT_NAMES, *REFERENCE_NAMES)
    ):
        key_columns = names[:1]
    keys = [_get_key(record, key_columns, by_simplified.get("offset")) for record in records]

    def read_column(name: str) -> list[HypothesisEntry]:
        return [
            HypothesisEntry(key, get_cell_text(record.cells.get(name)) or "")
            for key, record in zip(keys, records, strict=True)
        ]

    column = next((by_simplified[name] for name in HYPOTHESIS_NAMES if name in by_simplified), None)
    if records and not column:
        # Beside a key, a sole column is the hypothesis whatever its name.
        reserved = {*REFERENCE_NAMES, *(get_known_columns(ReadOptions()) - {*TEXT_NAMES} if len(names) > 2 else ())}
        other_columns = [
            name for name in names if name not in key_columns and normalize_column_name(name) not in reserved
        ]
        text_columns = [
            name for name in other_columns if any(isinstance(record.cells.get(name), str) for record in records)
        ]
        candidates = {
            name: read_column(name)
            for name in other_columns
            if name in text_columns or normalize_column_name(name) in TEXT_NAMES
        }
        column = (
            other_columns[0]
            if len(other_columns) == 1 and len(names) <= 2
            else _choose_column(path, candidates, match, rules)
        )
    for record in records:
        if cause := record.get_error(column) or (column not in record.cells and f"It has no '{column}'. Add it."):
            raise DondoError(f"{path}, line {record.line}: {cause}")
    return read_column(column or "")


def _get_key(record: Record, key_columns: Sequence[str], offset_column: str | None) -> str | None:
    for column in key_columns:
        if key := get_cell_text(record.cells.get(column)):
            offset = (
                get_cell_text(record.cells.get(offset_column or ""))
                if normalize_column_name(column) in AUDIO_NAMES
                else None
            )
            is_number = offset and re.fullmatch(r"\d+[.,]?\d*", offset)
            offset_s = float(offset.replace(",", ".")) if offset and is_number else 0
            return format_segment_name(key, offset_s)
    return None


def _choose_column(path: Path, candidates: dict[str, list[HypothesisEntry]], match: MatchRows, rules: TextRules) -> str:
    """Return the only transcript column that is not a copy of the references. Ambiguity is an error."""
    named_columns = [name for name in candidates if normalize_column_name(name) in TEXT_NAMES]
    if not named_columns:
        raise DondoError(f"{path} has no hypothesis column. Name that column `hypothesis`.")
    if len(candidates) == 1:
        return named_columns[0]
    rows = match(candidates[named_columns[0]])
    references = [rules.normalize(row.text or "", row.language) for row in rows]
    copies, transcripts, unrelated = [], [], []
    for name, entries in candidates.items():
        texts = [rules.normalize(entry.text, row.language) for entry, row in zip(entries, rows, strict=True)]
        pairs = list(zip(texts, references, strict=True))
        shared_count = sum(len(set(text.split()) & set(reference.split())) for text, reference in pairs)
        if sum(text == reference for text, reference in pairs) >= MIN_REFERENCE_MATCH_RATIO * len(pairs):
            copies.append(name)
        elif name in named_columns or shared_count > MIN_SHARED_WORD_RATIO * sum(len(text.split()) for text in texts):
            transcripts.append(name)
        elif any(" " in text and not text.replace(" ", "").isdigit() for text in texts):
            unrelated.append(name)
    if len(transcripts) == 1 and transcripts[0] in named_columns:
        return transcripts[0]
    if not transcripts and not unrelated and len(copies) == 1:
        return copies[0]
    columns = ", ".join(f"'{name}'" for name in (*copies, *transcripts, *unrelated))
    raise DondoError(f"{path}: the hypothesis could be in any of the columns {columns}. Name its column `hypothesis`.")
