"""The segments that alignment finds in a long row, and their conversion to rows."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from dondo.data.utterance import ReadFailure, Utterance

CONFIDENCE_COLUMN = "alignment_confidence"


class AlignedSegment(NamedTuple):
    """A segment of a long row, with times relative to the row's start."""

    start_s: float
    end_s: float
    text: str  # As written.
    rejection_reason: str | None  # A finding kind; None if the segment is accepted.
    confidence: float | None = None  # None if no word is aligned.
    detail: str = ""


def build_segment_rows(parent: Utterance, segments: Iterable[AlignedSegment]) -> list[Utterance]:
    """Return a row for each segment. The `audio` of a rejected one is a `ReadFailure`, so it is never decoded."""
    return [
        replace(
            parent,
            id=f"{parent.id}#{number}",
            audio=ReadFailure(segment.rejection_reason, segment.detail) if segment.rejection_reason else parent.audio,
            text=segment.text,
            offset_s=round((parent.offset_s or 0) + segment.start_s, 3),
            duration_s=round(segment.end_s - segment.start_s, 3),
            metadata=(parent.metadata or {}) | {CONFIDENCE_COLUMN: segment.confidence},
        )
        for number, segment in enumerate(segments, 1)
    ]


def describe_span(row: Utterance) -> dict[str, Any]:
    """Return the ledger fields of a row that alignment created; none for any other row."""
    if not row.metadata or CONFIDENCE_COLUMN not in row.metadata:
        return {}
    return {"offset": row.offset_s, "duration": row.duration_s, CONFIDENCE_COLUMN: row.metadata[CONFIDENCE_COLUMN]}
