"""Writes a corpus in every layout that dondo reads, and checks that each gives the same rows.

python -m benchmarks.layouts CORPUS DIRECTORY
"""

import argparse
import json
import zlib
from pathlib import Path
from typing import Any

from benchmarks.layout_writers import LAYOUTS, LAYOUTS_WITHOUT_SPEAKERS, Layout, Rows
from dondo.data.readers import ReadOptions, read_corpus
from dondo.data.utterance import EmbeddedAudio, Utterance


def summarize_rows(rows: Rows, layout: Layout | None = None) -> list[tuple[Any, ...]]:
    """Return the split, language, speaker (if `layout` stores one), text and audio checksum of each row."""

    def summarize_row(row: Utterance) -> tuple[Any, ...]:
        content = row.audio.read() if isinstance(row.audio, EmbeddedAudio) else Path(str(row.audio)).read_bytes()
        speaker = "" if layout in LAYOUTS_WITHOUT_SPEAKERS else row.speaker
        return row.split, row.language, speaker, row.text, row.offset_s or 0, zlib.crc32(content)

    return sorted(map(summarize_row, rows))


def round_trip_rows(rows: Rows, layout: Layout, directory: Path) -> list[Utterance]:
    sources = layout(rows, directory)
    if isinstance(sources, dict):
        return [row for path, code in sources.items() for row in read_corpus([path], ReadOptions(languages=[code]))]
    return read_corpus(sources if isinstance(sources, list) else [sources], ReadOptions())


def inject_edge_case_texts(rows: list[Utterance]) -> list[Utterance]:
    """With transcripts that table libraries like to misread."""
    for row, text in zip(rows, ("null", "NaN", '"Njoo, alisema; "sasa', '"Sawa"', 'ndiyo"', "007"), strict=False):
        row.text = text
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="with one file for each row")
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()
    rows = inject_edge_case_texts(read_corpus([args.corpus]))
    for layout in LAYOUTS:
        found = round_trip_rows(rows, layout, args.directory / layout.__name__)
        is_same = summarize_rows(found, layout) == summarize_rows(rows, layout)
        print(json.dumps({"layout": layout.__name__, "rows": len(found), "same": is_same}))


if __name__ == "__main__":
    main()
