"""Writing an in-memory `datasets.Dataset` or `DatasetDict` as a Parquet corpus that the readers can open."""

import hashlib
import json
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dondo.audio.decoding import validate_waveform
from dondo.data.readers.columns import COLUMN_ROLES, normalize_column_name, parse_split_name
from dondo.errors import DondoError
from dondo.files import atomic_create_directory

_ROW_GROUP_SIZE = 100  # Bounds memory use when the rows hold audio.
_AUDIO_COLUMN_NAMES = frozenset(" ".join(COLUMN_ROLES["audio"]).split())
_WAVE_FORMAT_IEEE_FLOAT = 3


def is_dataset(value: object) -> bool:
    """Whether `value` is a `datasets` dataset or dataset dict, iterable ones included. Never imports `datasets`."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(
        value, datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset | datasets.IterableDatasetDict
    )


def materialize_dataset(dataset: Any, directory: Path) -> Path:
    """Write `dataset` atomically as a Parquet corpus, unless one with the same content is already in `directory`.

    Audio is an `Audio` feature (bytes or paths), plain paths, or an array with its `sampling_rate`. Files that paths
    name are not copied. `ClassLabel` columns are written as their names. Other nested columns are omitted, and a
    transform from `set_transform` is not applied.

    Args:
        dataset: A `datasets.Dataset`, or a `DatasetDict` whose keys name the splits.
        directory: The parent directory of the corpus. It is created if necessary.

    Returns:
        The corpus directory, which is named after a hash of the content.

    Raises:
        DondoError: If `dataset` is iterable or empty, or if an audio array is invalid.
    """
    import datasets
    import pyarrow.parquet as pq

    if not isinstance(dataset, datasets.Dataset | datasets.DatasetDict):
        raise DondoError(
            f"dataset has the type {type(dataset).__name__}, but a Dataset or DatasetDict with random access is "
            "required. Load it with streaming=False, or convert it with Dataset.from_generator."
        )
    splits = dataset if isinstance(dataset, datasets.DatasetDict) else {"": dataset}
    if not (splits := {str(name): split for name, split in splits.items() if len(split)}):
        raise DondoError("dataset has no rows. Check its filters and selections.")
    path = directory / f"dataset-{_hash_splits(splits)}"
    if path.is_dir():
        return path
    try:
        with atomic_create_directory(path) as temporary:
            for index, (name, split) in enumerate(splits.items()):
                # The reader takes the split from the file name. The index keeps names unique and in order.
                file_name = f"{index:03d}_{re.sub(r'[^A-Za-z0-9]', '_', name)[:64] or 'data'}.parquet"
                tables = _convert_batches(split, name)
                first_table = next(tables)
                with pq.ParquetWriter(temporary / file_name, first_table.schema) as writer:
                    writer.write_table(first_table)
                    for table in tables:
                        writer.write_table(table)
    except (DondoError, OSError):
        if not path.is_dir():  # Otherwise another process has just written the same corpus.
            raise
    return path


def _hash_splits(splits: dict[str, Any]) -> str:
    """Hash the converted rows. `Dataset._fingerprint` would differ between two derivations of the same rows."""

    def serialize(value: object) -> str:
        return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)

    digest = hashlib.sha256()
    for name, split in splits.items():
        for table in _convert_batches(split, name):
            digest.update(json.dumps([name, table.to_pydict()], default=serialize).encode())
    return digest.hexdigest()[:24]


def _convert_batches(dataset: Any, split_name: str) -> Iterator[Any]:
    """Yield Arrow tables without `datasets` features, so that reading them needs no audio decoder."""
    import pyarrow as pa

    # A file name can only express train, dev and test.
    needs_split_column = (
        split_name
        and not parse_split_name(split_name)
        and "split" not in map(normalize_column_name, dataset.column_names)
    )
    for batch_index, batch in enumerate(dataset.with_format("arrow").iter(_ROW_GROUP_SIZE)):
        first_row = batch_index * _ROW_GROUP_SIZE
        columns = {
            name: column
            for name in batch.column_names
            if (column := _convert_column(batch, name, dataset.features[name], first_row)) is not None
        }
        if needs_split_column:
            columns["split"] = pa.array([split_name] * len(batch))
        yield pa.table(columns)


def _convert_column(batch: Any, name: str, feature: Any, first_row: int) -> Any:
    """Return the column in a form that the Parquet reader accepts, or None to omit it."""
    import datasets
    import pyarrow as pa

    column, is_audio_name = batch[name], normalize_column_name(name) in _AUDIO_COLUMN_NAMES
    field_names = {field.name for field in column.type} if pa.types.is_struct(column.type) else set()
    if isinstance(feature, datasets.ClassLabel):
        labels = [None if value in (None, -1) else feature.int2str(value) for value in column.to_pylist()]
        return pa.array(labels, pa.string())
    if not pa.types.is_nested(column.type):
        if is_audio_name and (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
            return pa.array(map(_resolve_path, column.to_pylist()), column.type)
        return column

    empty = pa.nulls(len(batch))
    fields = dict(zip((field.name for field in column.type), column.flatten(), strict=True)) if field_names else {}
    if is_audio_name and not field_names and "sampling_rate" in batch.column_names:
        fields = {"array": column, "sampling_rate": batch["sampling_rate"]}
    if fields.keys() >= {"array", "sampling_rate"}:
        rows = enumerate(zip(fields["array"], fields["sampling_rate"].to_pylist(), strict=True), first_row)
        contents = [_encode_wav(array, rate, f"dataset[{index}][{name!r}]") for index, (array, rate) in rows]
    elif fields.keys() & {"bytes", "path"} and not isinstance(feature, datasets.Image):
        contents = fields.get("bytes", empty).to_pylist()
    else:
        return None
    cells = [
        {"bytes": content, "path": path if content else _resolve_path(path)}
        for content, path in zip(contents, fields.get("path", empty).to_pylist(), strict=True)
    ]
    return pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))


def _resolve_path(name: str | None) -> str | None:
    """Make the path of an existing file absolute. Any other value is left for the reader and `audio_root`."""
    try:
        return str(Path(name).absolute()) if name and Path(name).is_file() else name
    except OSError:  # Base64 audio is too long to be a file name.
        return name


def _encode_wav(array: Any, sample_rate: int | None, description: str) -> bytes | None:
    """Encode an Arrow list scalar as mono float32 WAV, which loses no precision. None if the cell is empty."""
    if not array.is_valid or not len(array):
        return None
    if not sample_rate or not 0 < sample_rate < 2**30:
        raise DondoError(f"{description} has sampling_rate={sample_rate}. Set it to the sample rate in Hz.")
    samples = array.values.to_numpy(zero_copy_only=False)
    content = validate_waveform(np.stack(samples) if samples.dtype == object else samples, description).tobytes()
    sample_rate = int(sample_rate)
    format_chunk = struct.pack(
        "<4sIHHIIHH", b"fmt ", 16, _WAVE_FORMAT_IEEE_FLOAT, 1, sample_rate, 4 * sample_rate, 4, 32
    )
    body = b"WAVE" + format_chunk + struct.pack("<4sI", b"data", len(content)) + content
    return struct.pack("<4sI", b"RIFF", len(body)) + body
