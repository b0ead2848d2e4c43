"""Reading a language directory of Common Voice spontaneous speech."""

import re
from dataclasses import replace
from pathlib import Path

from dondo.data.readers.columns import ReadOptions, get_cell_text
from dondo.data.readers.manifest import read_manifest
from dondo.data.readers.tables import read_records
from dondo.data.utterance import SPLITS, Utterance
from dondo.text.languages import resolve_language_code

CORPUS_FILE_NAME = re.compile(r"ss-corpus-[A-Za-z]{2,3}(-\w+)*\.tsv")


def read_spontaneous_speech(path: Path, options: ReadOptions) -> list[Utterance]:
    """Read `ss-corpus-LOCALE.tsv`. Reported rows, and those that its splits leave out, get splits of their own."""
    locale = path.stem.removeprefix("ss-corpus-")
    audio_directory, report = path.with_name("audios"), path.with_name(f"ss-reported-audios-{locale}.tsv")
    audio_root = options.audio_root or (audio_directory if audio_directory.is_dir() else None)
    rows = read_manifest(path, replace(options, audio_root=audio_root))
    records = read_records(report, {"audioid"}) if report.is_file() and report.stat().st_size else ()
    reported_ids = {get_cell_text(record.cells.get("audio_id")) for record in records}
    has_splits = any(row.split for row in rows)
    for row in rows:
        if "language" not in options.columns:  # The column holds a name, which may not be that of ISO 639.
            row.language = resolve_language_code(locale.partition("-")[0].lower())
        if row.id in reported_ids and row.split not in SPLITS[1:]:
            row.split = "reported"
        elif has_splits and not row.split:  # Their speakers may be those of dev or test.
            row.split = "unassigned"
    return rows
