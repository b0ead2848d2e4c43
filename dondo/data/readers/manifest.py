"""Reading a manifest with one row per clip: NeMo, audiofolder, Common Voice, Zindi or a spreadsheet."""

from collections.abc import Callable, Sequence
from pathlib import Path

from dondo.data.readers.audio_paths import AudioLocator
from dondo.data.readers.channels import assign_channels
from dondo.data.readers.columns import (
    ReadOptions,
    build_default_id,
    build_utterance,
    find_columns,
    format_column_hint,
    get_cell_text,
    get_known_columns,
    normalize_column_name,
    parse_split_name,
)
from dondo.data.readers.hub_audio import resolve_hub_audio
from dondo.data.readers.tables import read_records
from dondo.data.utterance import EmbeddedAudio, ReadFailure, Utterance
from dondo.errors import DondoError


def read_manifest(path: Path, options: ReadOptions) -> list[Utterance]:
    source, file_split = str(path), parse_split_name(path.stem)
    rows, names = [], []
    columns_by_keys: dict[tuple[str, ...], dict[str, str]] = {}  # JSON rows need not all have the same keys.
    for record in read_records(path, get_known_columns(options)):
        line, cells, sheet = record.line, record.cells, record.sheet
        keys = tuple(cells)
        if keys not in columns_by_keys:
            columns_by_keys[keys] = find_columns(keys, options, f"{path}, line {line}" if columns_by_keys else path)
        columns = columns_by_keys[keys]
        audio = cells[columns.get("audio") or columns["id"]]
        name = get_cell_text(audio.get("path") if isinstance(audio, dict) else audio)
        if malformed := record.get_error(columns.get("text")):
            row = Utterance("", ReadFailure("malformed_row", malformed), source=source, line=line)
        else:
            row = build_utterance(cells, columns, "", source, line)
        row.split = row.split or (sheet and parse_split_name(sheet)) or file_split
        rows.append(row)
        names.append(name)
    if (
        rows
        and options.requires_text
        and file_split != "test"
        and not any("text" in columns for columns in columns_by_keys.values())
    ):
        candidates = [
            key for key in next(iter(columns_by_keys)) if not normalize_column_name(key).startswith("translat")
        ]
        raise DondoError(
            f"{path} has no transcript column among: {', '.join(candidates)}. {format_column_hint('text')}"
        )
    file_names = [name for name in names if not resolve_hub_audio(name)]
    locate = _build_audio_locator(
        file_names, path.parent, options, by_id=not any("audio" in columns for columns in columns_by_keys.values())
    )
    for row, name in zip(rows, names, strict=True):
        row.audio = row.audio or resolve_hub_audio(name) or locate(name)
    _require_segment_ends(rows)
    assign_channels(rows)
    for row, name in zip(rows, names, strict=True):
        row.id = row.id or build_default_id(name, row)
    return rows


def is_manifest(path: Path, options: ReadOptions, *, requires_text: bool = False) -> bool:
    """Whether the first record of a table has a transcript or, without `requires_text`, names audio."""
    try:
        record = next(read_records(path, get_known_columns(options)), None)
        roles = find_columns(record.cells, options, path).keys() if record else set()
    except DondoError:
        return False
    return "text" in roles or ("audio" in roles and not requires_text)


def _require_segment_ends(rows: Sequence[Utterance]) -> None:
    """Reject several segments of one file that have no end time, since each would run to the end of the file."""
    open_ended = [
        row for row in rows if row.offset_s is not None and row.duration_s is None and isinstance(row.audio, str)
    ]
    first_segments: dict[object, Utterance] = {}
    for row in open_ended:
        if (first := first_segments.setdefault(row.audio, row)).offset_s != row.offset_s:
            raise DondoError(
                f"{first.source_location} and {row.source_location} are segments of one recording, "
                "with start times but no ends. "
                f"{format_column_hint('end')}"
            )


def _build_audio_locator(
    names: list[str | None], directory: Path, options: ReadOptions, *, by_id: bool
) -> Callable[[str | None], str | EmbeddedAudio | ReadFailure]:
    """Return a function from an audio name to its audio. With `by_id`, Parquet files are searched first."""
    locator = AudioLocator(names, directory, options.audio_root)
    if not by_id or not (shards := sorted(locator.directory.rglob("*.parquet"))):
        return locator
    from dondo.data.readers.parquet import index_audio_by_id  # Deferred: pyarrow is slow to import.

    embedded = index_audio_by_id(shards)
    return lambda name: embedded.get(name or "") or locator(name)
