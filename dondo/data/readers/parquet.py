"""Reading the rows of Parquet files and of `save_to_disk` directories. Embedded audio is neither copied nor decoded."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dondo.data.parquet_shard import ParquetShard, convert_parquet_errors, index_shards
from dondo.data.readers.audio_paths import AudioLocator
from dondo.data.readers.channels import assign_channels
from dondo.data.readers.columns import (
    ReadOptions,
    build_default_id,
    build_utterance,
    find_columns,
    format_column_hint,
    get_cell_text,
    parse_split_name,
)
from dondo.data.utterance import EmbeddedAudio, ReadFailure, Utterance
from dondo.errors import DondoError
from dondo.text.languages import UNDETERMINED, is_known_language, resolve_language_code

_UNLABELED_SPLIT = re.compile(r"unlabell?ed")  # Skipped by default: WAXAL's is very large and has no transcripts.
_MAX_PATH_BYTES = 1024  # A longer string in an audio column is base64-encoded audio.


class ShardEntry(NamedTuple):
    """A shard, its path within the dataset, and the split that the path or the dataset gives it."""

    shard: ParquetShard
    path: str
    split: str | None


class _TableRow(NamedTuple):
    cells: dict[str, Any]  # Those of the scalar columns.
    columns: dict[str, str]
    audio_name: str | None
    embedded_audio: EmbeddedAudio | None


@dataclass(frozen=True, eq=False)
class _SavedDataset:
    """An `AudioStore` for a memory-mapped `datasets.Dataset`."""

    dataset: Any

    def read_cell(self, column: str, row: int) -> bytes | None:
        cell = self.dataset.data.column(column)[row].as_py()
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        return content.encode() if isinstance(content, str) else content

    def get_cell_size(self, column: str, row: int) -> int:
        return len(self.read_cell(column, row) or b"")

    def get_version(self) -> object:
        return self.dataset.cache_files[:1]

    def get_reference(self, column: str, row: int) -> None:
        return None


def read_parquet(files: Sequence[Path], root: Path, options: ReadOptions) -> list[Utterance]:
    shards = {ParquetShard(str(file.absolute())): str(file.relative_to(root)) for file in files}
    return read_shards(list_shard_entries(shards, {}, options), root, str(root), options)


def read_saved_dataset(directory: Path, options: ReadOptions) -> list[Utterance]:
    """Read a directory written by `Dataset.save_to_disk` or `DatasetDict.save_to_disk`."""
    import datasets

    loaded, rows = datasets.load_from_disk(str(directory)), []
    for name, part in loaded.items() if isinstance(loaded, datasets.DatasetDict) else [("", loaded)]:
        if options.is_untranscribed or not _UNLABELED_SPLIT.search(name):
            source, table = str(directory / name), part.data.table
            columns = _find_required_columns(table.schema, source, options)
            audio_names = _get_audio_names(table.column(columns["audio"]))
            is_embedded = _find_embedded_cells(table.column(columns["audio"]))
            table_rows = _build_table_rows(table, columns, _SavedDataset(part), audio_names, is_embedded)
            rows += _build_utterances(list(table_rows), source, parse_split_name(name), directory, options)
    return rows


def index_audio_by_id(files: Sequence[Path]) -> dict[str, EmbeddedAudio | ReadFailure]:
    """Map each id in the Parquet `files` to its embedded audio."""
    audio: dict[str, EmbeddedAudio | ReadFailure] = {}
    indexed = []
    for file in (file for file in files if not _UNLABELED_SPLIT.search(file.name)):
        shard = ParquetShard(str(file.absolute()))
        columns = find_columns(_read_schema(shard).names, ReadOptions(), file)
        if not columns.keys() >= {"id", "audio"}:
            continue
        indexed.append((shard, columns["audio"]))
        for index, value in enumerate(_read_columns(shard, [columns["id"]]).column(0).to_pylist()):
            key = get_cell_text(value) or ""
            ambiguous = ReadFailure(
                "ambiguous_audio", f"Several Parquet rows have the id '{key}'. Give the audio root."
            )
            audio[key] = ambiguous if key in audio else EmbeddedAudio(shard, columns["audio"], index)
    index_shards(indexed)
    return audio


def list_shard_entries(
    paths: Mapping[ParquetShard, str], declared_splits: Mapping[str, str], options: ReadOptions
) -> list[ShardEntry]:
    """A split in a shard's path overrides the declared one, since `datasets` lists `dev_test` under two splits."""
    entries = []
    for shard, path in paths.items():
        names = [*Path(path).parts, declared_splits.get(path, "")]
        if options.is_untranscribed or not _UNLABELED_SPLIT.search(" ".join(names)):
            entries.append(ShardEntry(shard, path, next(filter(None, map(parse_split_name, names)), None)))
    return entries


def read_shards(
    entries: Sequence[ShardEntry], root: Path, name: str, options: ReadOptions, *, is_subset: bool = False
) -> list[Utterance]:
    """Read shards that are on disk. Rows are numbered across the shards of one name pattern, unless `is_subset`."""
    groups = defaultdict(list)
    for shard, path, split in entries:
        source = f"{name}/{path if is_subset else _get_name_pattern(path)}"
        groups[source, split].append((shard, _find_required_columns(_read_schema(shard), source, options)))
    index_shards((shard, columns["audio"]) for group in groups.values() for shard, columns in group)
    rows = []
    for (source, split), group in groups.items():
        table_rows = [row for shard, columns in group for row in _read_shard(shard, columns)]
        rows += _build_utterances(table_rows, source, split, root, options)
    # African Next Voices keeps each language in a repository of that name, with no language column.
    if is_known_language(repo_name := Path(name).absolute().name):
        for row in rows:
            row.language = resolve_language_code(repo_name) if row.language == UNDETERMINED else row.language
    return rows


def _get_name_pattern(path: str) -> str:
    return re.sub(r"\d+-of-\d+.*|\d+(?=\.parquet$)", "*", path)


def _read_schema(shard: ParquetShard) -> Any:
    with convert_parquet_errors(shard.path):
        return pq.read_schema(shard.path)


def _read_columns(shard: ParquetShard, names: list[str]) -> Any:
    with convert_parquet_errors(shard.path), pq.ParquetFile(shard.path) as file:
        return file.read(names, use_threads=False).replace_schema_metadata(file.schema_arrow.metadata)


def _find_required_columns(schema: Any, source: str, options: ReadOptions) -> dict[str, str]:
    columns = find_columns(schema.names, options, source)
    for role in ("audio", "text") if options.requires_text else ("audio",):
        if role not in columns:
            raise DondoError(
                f"{source} has no {role} column among: {', '.join(schema.names)}. {format_column_hint(role)}"
            )
    audio_type = schema.field(columns["audio"]).type
    if pa.types.is_struct(audio_type):
        audio_type = audio_type["bytes"].type if audio_type.get_field_index("bytes") >= 0 else audio_type
    if not (_is_string_type(audio_type) or _is_binary_type(audio_type) or pa.types.is_null(audio_type)):
        raise DondoError(
            f"The column '{columns['audio']}' of {source} holds {audio_type}, not paths or encoded audio. "
            "If these are decoded samples, cast it to `datasets.Audio` and save again."
        )
    return columns


def _read_shard(shard: ParquetShard, columns: dict[str, str]) -> Iterator[_TableRow]:
    schema, column = _read_schema(shard), columns["audio"]
    audio_type, sizes = schema.field(column).type, shard.load_cell_ranges(column)[:, 0].tolist()
    names: list[str | None] = [None] * len(sizes)
    is_embedded = [size > (_MAX_PATH_BYTES if _is_string_type(audio_type) else 0) for size in sizes]
    if pa.types.is_struct(audio_type) and audio_type.get_field_index("path") >= 0:
        names = _get_audio_names(_read_columns(shard, [f"{column}.path"]).column(0))
    elif _is_string_type(audio_type) and not any(is_embedded):
        names = _get_audio_names(_read_columns(shard, [column]).column(0))
    elif _is_string_type(audio_type):  # Mostly base64, which is too large to load.
        names = [
            None if flag else (shard.read_cell(column, row) or b"").decode() for row, flag in enumerate(is_embedded)
        ]
    return _build_table_rows(
        _read_columns(shard, _list_scalar_columns(schema, column)), columns, shard, names, is_embedded
    )


def _get_audio_names(column: Any) -> list[str | None]:
    if pa.types.is_struct(column.type) and column.type.get_field_index("path") >= 0:
        return [name for chunk in column.chunks for name in chunk.field("path").to_pylist()]
    if not _is_string_type(column.type):
        return [None] * len(column)
    return [text if len(text := cell.as_py() or "") <= _MAX_PATH_BYTES else None for cell in column]


def _find_embedded_cells(column: Any) -> list[bool]:
    if pa.types.is_struct(column.type):
        return [flag for chunk in column.chunks for flag in chunk.field("bytes").is_valid().to_pylist()]
    return [name is None for name in _get_audio_names(column)]


def _build_table_rows(
    table: Any, columns: dict[str, str], store: Any, audio_names: Iterable[str | None], is_embedded: list[bool]
) -> Iterator[_TableRow]:
    features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    scalar_columns = _list_scalar_columns(table.schema, columns["audio"])
    labels = {name: features[name]["names"] for name in scalar_columns if "names" in features.get(name, ())}
    records = table.select(scalar_columns).to_pylist() if scalar_columns else [{} for _ in is_embedded]
    for index, (record, name, flag) in enumerate(zip(records, audio_names, is_embedded, strict=True)):
        for column, names in labels.items():  # `datasets.ClassLabel`
            record[column] = names[record[column]] if record[column] in range(len(names)) else None
        if "raw_transcription" in record:
            record.pop("id", None)  # In FLEURS, `id` identifies the sentence and is not unique.
        yield _TableRow(record, columns, name, EmbeddedAudio(store, columns["audio"], index) if flag else None)


def _build_utterances(
    table_rows: Sequence[_TableRow], source: str, split: str | None, root: Path, options: ReadOptions
) -> list[Utterance]:
    locate = AudioLocator([row.audio_name for row in table_rows if not row.embedded_audio], root, options.audio_root)
    rows = []
    for line, (cells, columns, name, embedded_audio) in enumerate(table_rows, 1):
        row = build_utterance(cells, columns, embedded_audio or locate(name), source, line)
        row.id = row.id or build_default_id(name, row)
        row.split = row.split or split
        rows.append(row)
    assign_channels(rows)
    return rows


def _list_scalar_columns(schema: Any, audio_column: str) -> list[str]:
    return [
        field.name
        for field in schema
        if field.name != audio_column and not (pa.types.is_nested(field.type) or _is_binary_type(field.type))
    ]


def _is_string_type(arrow_type: Any) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def _is_binary_type(arrow_type: Any) -> bool:
    return arrow_type in (pa.binary(), pa.large_binary(), pa.binary_view())
