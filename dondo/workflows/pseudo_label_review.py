"""The review sheet: the least confident segments as a spreadsheet, with a clip of each to listen to."""

import csv
import hashlib
import heapq
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from dondo.artifacts.prepared_corpus import CONFIRMED_COLUMN, DRAFT_COLUMN
from dondo.audio.decoding import encode_mp3
from dondo.data.prepare import require_outside_sources
from dondo.data.readers.channels import CHANNEL_INDEX_COLUMN
from dondo.errors import DondoError
from dondo.escaping import escape_csv_cell
from dondo.files import atomic_write
from dondo.outputs import check_outputs, writing_output
from dondo.workflows.pseudo_label import iter_manifest_entries
from dondo.workflows.pseudo_label_segments import LOW_CONFIDENCE, SPEAKING_RATE, LabeledSegment

MIN_REVIEW_DURATION_S = 1.0
_CLIP_COLUMN = "listen"
_COLUMN_WIDTHS = {_CLIP_COLUMN: 16, DRAFT_COLUMN: 60, "text": 60, CONFIRMED_COLUMN: 16, "confidence": 12}
_SOURCE_COLUMNS = ("language", "speaker", "id", "audio_filepath", "offset", "duration", CHANNEL_INDEX_COLUMN)


def validate_review_path(path: Path, sources: Sequence[str], corpus_directory: Path, overwrite: bool) -> None:
    """Raise `DondoError` if a review sheet cannot be written to `path`. Call it before any slow work."""
    if path.suffix.lower() not in (".xlsx", ".csv"):
        raise DondoError(f"The review sheet ({path}) has an unknown format. End its name in .xlsx or .csv.")
    if path.resolve().is_relative_to(corpus_directory.resolve()):
        raise DondoError(f"The review sheet ({path}) is inside the corpus {corpus_directory}. Choose another path.")
    require_outside_sources(path, sources)
    check_outputs([path], (), overwrite)


def write_review_sheet(
    segments: Sequence[LabeledSegment], path: Path, corpus_directory: Path, row_count: int, *, overwrite: bool = False
) -> int:
    """Write the least confident segments as a manifest with an empty `text` column, and their clips beside it.

    Args:
        segments: The result of `pseudo_label_audio`.
        path: An .xlsx or .csv file. The clips go in a directory named after it.
        corpus_directory: The `output` of `pseudo_label_audio`.
        row_count: The maximum number of segments.
        overwrite: Whether to replace a sheet that was edited.

    Returns:
        The number of segments written.
    """
    candidates = (
        segment
        for segment in segments
        if segment.drop_reason in (None, LOW_CONFIDENCE, SPEAKING_RATE)
        and segment.row.audio_info.duration_s >= MIN_REVIEW_DURATION_S
    )
    selected = heapq.nsmallest(row_count, candidates, key=lambda segment: segment.confidence or 0)
    records = [
        entry
        | {
            _CLIP_COLUMN: _write_clip(segment, path),
            DRAFT_COLUMN: entry["text"],
            "text": None,
            "audio_filepath": str(corpus_directory.absolute() / entry["audio_filepath"]),
        }
        for segment, entry in zip(selected, iter_manifest_entries(selected, corpus_directory), strict=True)
    ]
    header = [*_COLUMN_WIDTHS, *(name for name in _SOURCE_COLUMNS if any(name in record for record in records))]
    rows: list[list[Any]] = [header, *([record.get(name) for name in header] for record in records)]
    with writing_output(path, overwrite), atomic_write(path) as temporary:
        (_write_csv if path.suffix.lower() == ".csv" else _write_workbook)(rows, temporary)
    return len(records)


def _write_clip(segment: LabeledSegment, sheet_path: Path) -> str:
    """Return the clip's path relative to the sheet. It is named after its content, so it replaces no other clip."""
    content = encode_mp3(np.clip(segment.row.utterance.decode().samples, -1, 1))
    name = f"{sheet_path.stem}-clips/{hashlib.sha256(content).hexdigest()[:12]}.mp3"
    with atomic_write(sheet_path.parent / name) as temporary:
        temporary.write_bytes(content)
    return name


def _write_csv(rows: Sequence[Sequence[Any]], path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM to read UTF-8.
        csv.writer(file).writerows(
            [escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
        )


def _write_workbook(rows: Sequence[Sequence[Any]], path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import Alignment

    workbook = Workbook()
    sheet = workbook.worksheets[0]
    sheet.title, sheet.freeze_panes = "review", "A2"
    for row_number, row in enumerate(rows, 1):
        for column_number, (name, value) in enumerate(zip(rows[0], row, strict=True), 1):
            cell = sheet.cell(row_number, column_number)
            cell.value = ILLEGAL_CHARACTERS_RE.sub("\ufffd", value) if isinstance(value, str) else value
            cell.alignment = Alignment(wrap_text=name in (DRAFT_COLUMN, "text"), vertical="top")
            sheet.column_dimensions[cell.column_letter].width = _COLUMN_WIDTHS.get(name, 14)
            if isinstance(value, str):
                cell.data_type = "s"  # Never a formula.
            if name == "text":
                cell.number_format = "@"  # What a person types stays text.
            if name == _CLIP_COLUMN and row_number > 1:
                cell.hyperlink = quote(value)
    workbook.save(path)
