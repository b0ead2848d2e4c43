"""Reading lhotse manifests: supervisions with their recordings, or cuts. Importing lhotse would import torch."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dondo.data.readers.audio_paths import AudioLocator
from dondo.data.readers.columns import LayoutError, ReadOptions, build_utterance, parse_split_name
from dondo.data.readers.tables import read_json_records
from dondo.data.utterance import ReadFailure, Utterance
from dondo.errors import DondoError

_FILE_NAME = re.compile(r"(.*[\W_])?(cuts|supervisions?)([\W_].*)?\.jsonl?(\.gz)?", re.IGNORECASE)
_COLUMNS = {role: role for role in ("id", "text", "speaker", "language", "offset", "duration")}
_MAX_WHOLE_FILE_DIFFERENCE_S = 0.01

_Json = dict[str, Any]


def is_lhotse_manifest(path: Path) -> bool:
    """Whether `path` is named like a manifest of cuts or supervisions, and starts with one."""
    if not _FILE_NAME.fullmatch(path.name) or not (record := next(read_json_records(path), None)):
        return False
    keys = record.cells.keys()
    is_cut = "supervisions" in keys or str(record.cells.get("type")).endswith("Cut")
    return is_cut or keys >= {"id", "recording_id", "start", "duration"}


def read_lhotse(paths: Sequence[Path], options: ReadOptions) -> list[Utterance]:
    """Return a row for each supervision. Cuts are read only if `paths` has no supervision manifest.

    Raises:
        DondoError: If a manifest is invalid, or the recordings of a supervision manifest are missing.
    """
    paths = [path for path in paths if "supervision" in path.name.lower()] or paths
    rows: dict[object, Utterance] = {}
    # A manifest of the whole corpus repeats the rows of the split manifests.
    for path in sorted(paths, key=lambda path: not parse_split_name(path.name)):
        try:
            manifest_rows = _read_manifest(path, options)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise LayoutError(f"{path} is not a valid lhotse manifest ({error!r}). Run `lhotse validate`.") from None
        for row in manifest_rows:
            rows.setdefault((row.id, row.audio, row.offset_s), row)
    return list(rows.values())


def _read_manifest(path: Path, options: ReadOptions) -> list[Utterance]:
    rows, names = [], []
    for line, supervision, recording in _iter_supervisions(path):
        name, channel = _find_source(recording, supervision.get("channel", 0))
        record = {**(supervision.get("custom") or {}), "gender": supervision.get("gender")}
        record |= {role: supervision.get(role) for role in _COLUMNS} | {"offset": round(supervision["start"], 6)}
        columns = {role: options.columns.get(role, role) for role in _COLUMNS}
        if not record["offset"] >= 0:
            name, record["offset"] = ReadFailure("malformed_row", "Its start is not in its recording. Correct it."), 0
        elif not record["offset"] and recording.get("duration", 0) - record["duration"] < _MAX_WHOLE_FILE_DIFFERENCE_S:
            record["offset"] = None
        row = build_utterance(record, columns, name, str(path), line)
        row.split, row.channel = parse_split_name(path.name), channel
        rows.append(row)
        names.append(name if isinstance(name, str) else None)
    locate = AudioLocator(list(dict.fromkeys(names)), path.parent, options.audio_root)
    for row in rows:
        row.audio = locate(row.audio) if isinstance(row.audio, str) else row.audio
    return rows


def _iter_supervisions(path: Path) -> Iterator[tuple[int, _Json, _Json]]:
    """Yield each supervision's line, the supervision with times in its recording, and that recording or {}."""
    recordings = None
    for line, entry, *_ in read_json_records(path):
        if "recording_id" in entry:
            recordings = _read_recordings(path) if recordings is None else recordings
            yield line, entry, recordings.get(entry["recording_id"], {})
        elif "supervisions" not in entry:  # Padding, or a mix of other cuts.
            yield line, {"id": entry["id"], "start": 0, "duration": entry.get("duration", 0)}, {}
        for supervision in entry.get("supervisions", ()):
            yield line, supervision | {"start": entry["start"] + supervision["start"]}, entry.get("recording") or {}


def _read_recordings(supervisions: Path) -> dict[str, _Json]:
    stem = re.sub(r"supervisions?", "recordings", supervisions.name.partition(".json")[0])
    names = [stem + suffix for suffix in (".jsonl.gz", ".jsonl", ".json.gz", ".json")]
    if not (path := next(filter(Path.is_file, map(supervisions.with_name, names)), None)) or path == supervisions:
        raise DondoError(f"{supervisions} needs its recording manifest. Put {names[0]} beside it.")
    return {record.cells["id"]: record.cells for record in read_json_records(path)}


def _find_source(recording: _Json, channel: int | list[int]) -> tuple[str | ReadFailure, int | None]:
    """Return the path of the file that has the channels, and the index in it of a single channel."""
    if not recording:
        return ReadFailure("missing_audio", "It has no recording. Features and mixed cuts are not read."), None
    if transforms := {transform["name"] for transform in recording.get("transforms") or ()} - {"Resample"}:
        return ReadFailure("malformed_row", f"Its recording has the transform {min(transforms)}. Remove it."), None
    channels = [channel] if isinstance(channel, int) else channel
    if not (source := next((each for each in recording["sources"] if set(channels) <= set(each["channels"])), None)):
        return ReadFailure("missing_audio", f"No file of its recording has the channels {channels}. Choose one."), None
    if source["type"] == "command":
        return ReadFailure("command_entry", "Its source is a command, which is never run. Give an audio file."), None
    if source["type"] != "file":
        return ReadFailure("missing_audio", f"Its source has the type {source['type']}. Give an audio file."), None
    is_single = len(channels) == 1 < len(source["channels"])
    return str(source["source"]), source["channels"].index(channels[0]) if is_single else None
