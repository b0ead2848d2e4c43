"""The audit as a self-contained HTML file, with SVG plots and embedded MP3 examples."""

import base64
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dondo.audio.decoding import encode_mp3
from dondo.data.audit import MAX_EXAMPLES, MAX_REPORTED_MISMATCHES, Audit
from dondo.data.findings import CheckedRow, group_by_language
from dondo.html_pages import render_page

MAX_EXCERPT_S = 15
MAX_LISTED_ROWS = 1000  # Dropped rows per finding kind, which bounds the page's size.
HISTOGRAM_BIN_COUNT = 30


def write_audit_page(audit: Audit, title: str, path: Path) -> None:
    """Write `audit` to `path` as HTML."""
    render_page(
        Path(__file__).with_suffix(".html"),
        path,
        {"excerpt": _encode_excerpt},
        title=title,
        summary=audit.summary,
        listings={kind: _select_rows(rows, kind, audit.drop_kinds) for kind, rows in audit.rows_by_kind.items()},
        mismatches=audit.mismatches[:MAX_REPORTED_MISMATCHES],
        languages={code: _summarize_language(rows) for code, rows in group_by_language(audit.rows).items()},
        excerpt_s=MAX_EXCERPT_S,
    )


def _select_rows(rows: Sequence[CheckedRow], kind: str, drop_kinds: tuple[str, ...]) -> dict[str, Any]:
    """Split the `rows` of one finding into examples with audio, further dropped rows, and counts of the rest.

    A dropped row is listed under its drop reason. Rows that are kept, or dropped for another reason, are only examples.
    """
    dropped = [row for row in rows if row.get_drop_reason(drop_kinds) == kind]
    others = [row for row in rows if row.get_drop_reason(drop_kinds) != kind]
    shown = dropped[:MAX_LISTED_ROWS] + others[: max(0, MAX_EXAMPLES - len(dropped))]
    unlisted_dropped_count = len(dropped[MAX_LISTED_ROWS:])
    return {
        "examples": shown[:MAX_EXAMPLES],
        "rows": shown[MAX_EXAMPLES:],
        "unlisted_dropped_count": unlisted_dropped_count,
        "unlisted_other_count": len(rows) - len(shown) - unlisted_dropped_count,
    }


def _summarize_language(rows: Sequence[CheckedRow]) -> dict[str, Any]:
    decoded = [row for row in rows if row.audio_info.sample_count]
    character_counts = Counter("".join(row.text for row in rows).replace(" ", ""))
    return {
        "plots": {
            "Clip duration, seconds": _compute_histogram([row.audio_info.duration_s for row in decoded]),
            "Characters per second": _compute_histogram(
                [len(row.text) / row.audio_info.duration_s for row in decoded if row.text]
            ),
        },
        "alphabet": [
            ("◌" * bool(unicodedata.combining(character)) + character, unicodedata.name(character, ""), count)
            for character, count in sorted(character_counts.items())
        ],
        "sample": next((row for row in decoded if not row.findings.keys() - {"speaker_overlap"}), None),
    }


def _compute_histogram(values: Sequence[float]) -> dict[str, Any]:
    """The last bin includes the outliers, which would otherwise compress all other values into one bin."""
    upper_bound = max(1.0, float(np.percentile(values, 99))) * 1.2 if values else 1.0
    upper_bound = 6 * np.ceil(upper_bound / 6)
    counts, edges = np.histogram(np.minimum(values, upper_bound), HISTOGRAM_BIN_COUNT, (0, upper_bound))
    return {
        "upper_bound": int(upper_bound),
        "max_count": max(1, int(counts.max())),
        "bins": list(zip(edges, counts, strict=False)),
    }


def _encode_excerpt(row: CheckedRow) -> str:
    if not row.audio_info.sample_count:
        return ""
    duration_s = min(row.audio_info.duration_s, MAX_EXCERPT_S)
    excerpt = replace(row.utterance, offset_s=row.utterance.offset_s or 0.0, duration_s=duration_s, checksum=None)
    samples = np.clip(excerpt.decode().samples, -1, 1)
    return "data:audio/mpeg;base64," + base64.b64encode(encode_mp3(samples)).decode()
