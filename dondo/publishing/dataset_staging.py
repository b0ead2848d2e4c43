"""Staging a prepared corpus as Parquet shards, with an allowlist of columns and no original id, speaker or path."""

import io
import logging
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dondo.artifacts.prepared_corpus import (
    MODEL_ORIGIN,
    OTHER_MANIFEST,
    TEXT_ORIGIN_COLUMN,
    get_manifest_path,
    read_prepared_record,
)
from dondo.audio.decoding import SAMPLE_RATE
from dondo.data.parallel import map_rows
from dondo.data.readers import read_corpus
from dondo.data.utterance import Utterance
from dondo.errors import DondoError, format_suggestion
from dondo.files import write_text
from dondo.publishing.card_rendering import CARD_FILE, PublisherInfo
from dondo.publishing.dataset_card import SHARD_PATTERN, render_dataset_card
from dondo.resources import get_cpu_count
from dondo.text.languages import UNDETERMINED

HUB_SPLITS = {"train": "train", "dev": "validation", "test": "test"}
REPLACED_PATTERNS = tuple(SHARD_PATTERN.format(split=split) for split in HUB_SPLITS.values())
MEAN_SHARD_DURATION_S = 7200
FLAC_BYTES_PER_S = 20_000  # An estimate for speech; uncompressed audio has 32,000.
_ROW_GROUP_SIZE = 100
_INT16_SCALE = 32768

log = logging.getLogger(__name__)


def stage_dataset(
    corpus_directory: Path,
    staging_directory: Path,
    repo_id: str,
    publisher_info: PublisherInfo,
    metadata_columns: Sequence[str] = (),
    workers: int | None = None,
) -> None:
    """Write the train, dev and test rows of a prepared corpus in their manifest order, and a dataset card.

    Args:
        corpus_directory: The output of `dondo prepare`, `align` or `pseudo-label`.
        staging_directory: An empty directory to fill.
        repo_id: OWNER/NAME on the Hub.
        publisher_info: The licence, credits and domain for the card.
        metadata_columns: Other manifest columns to publish.
        workers: The number of encoding processes; by default, one per usable core.

    Raises:
        DondoError: If the corpus is unfinished or was prepared from `repo_id`, a column does not exist, a recording
            cannot be decoded, or the disk is too small.
    """
    record = read_prepared_record(corpus_directory)
    if repo_id.lower() in {source.partition(":")[0].lower() for source in record.sources}:
        raise DondoError(
            f"{corpus_directory} was prepared from {repo_id}, which it would replace. Choose another name."
        )
    rows = read_corpus([corpus_directory])
    if (other_manifest := get_manifest_path(corpus_directory, OTHER_MANIFEST)).exists():
        log.warning("The rows in %s are not published, because they are not in train, dev or test.", other_manifest)
    if unsplit := next((row for row in rows if row.split not in HUB_SPLITS), None):
        raise DondoError(f"{unsplit.source_location} has the split {unsplit.split!r}. Use train, dev or test.")
    splits = {
        name: group for split, name in HUB_SPLITS.items() if (group := [row for row in rows if row.split == split])
    }
    rows = [row for group in splits.values() for row in group]
    metadata_columns = [name for name in dict.fromkeys(metadata_columns) if name != TEXT_ORIGIN_COLUMN]
    table = _build_table(splits, rows, repo_id.rpartition("/")[2], metadata_columns)
    _require_disk_space(staging_directory, rows)
    card = render_dataset_card(repo_id, record, splits, table.column_names, metadata_columns, publisher_info)
    write_text(staging_directory / CARD_FILE, card)

    clips = map_rows(_encode_clip, rows, "Encoding audio", chunk_rows=16, workers=workers or get_cpu_count())
    start = 0
    for split, group in splits.items():
        shard_count = min(len(group), max(1, math.ceil(_sum_durations(group) / MEAN_SHARD_DURATION_S)))
        for index in range(shard_count):
            row_count = len(range(index, len(group), shard_count))
            name = SHARD_PATTERN.format(split=split).replace("*", f"{index:05d}-of-{shard_count:05d}")
            _write_shard(staging_directory / name, table.slice(start, row_count), clips)
            start += row_count
    next(clips, None)  # Ends the generator, which stops its worker processes.


def _build_table(
    splits: Mapping[str, Sequence[Utterance]], rows: Sequence[Utterance], name: str, metadata_columns: Sequence[str]
) -> Any:
    """Return the `pyarrow.Table` of all columns but the audio and its duration.

    Ids and speaker pseudonyms start with the repository's `name`, so that they stay distinct when datasets are
    combined. Pseudonyms are numbered in order of appearance, since a hash of a name can be reversed by guessing.
    """
    speakers = dict.fromkeys(row.speaker for row in rows if row.speaker)
    pseudonyms = {speaker: f"{name}-speaker-{number}" for number, speaker in enumerate(speakers, 1)}
    values = {
        "id": [f"{name}-{split}-{index + 1}" for split, group in splits.items() for index in range(len(group))],
        "text": [row.text or "" for row in rows],
        "language": [None if row.language == UNDETERMINED else row.language for row in rows],
        "speaker": [row.speaker and pseudonyms[row.speaker] for row in rows],
        TEXT_ORIGIN_COLUMN: [MODEL_ORIGIN if row.is_pseudo_labeled else None for row in rows],
    }
    columns = {key: pa.array(cells, pa.string()) for key, cells in values.items() if set(cells) != {None}}  # type: ignore[call-overload]
    available = sorted({key for row in rows for key in row.metadata or ()})
    for key in metadata_columns:
        if key not in available:
            raise DondoError(
                f"The corpus has no metadata column {key!r}.{format_suggestion(key, available)} "
                f"--include-column can be one of: {', '.join(map(repr, available)) or 'none'}."
            )
        cells = [(row.metadata or {}).get(key) for row in rows]
        try:
            columns[key] = pa.array(cells)
        except (pa.ArrowException, OverflowError):  # A manifest column can mix numbers and text.
            columns[key] = pa.array([None if cell is None else str(cell) for cell in cells])
    return pa.table(columns)


def _sum_durations(rows: Sequence[Utterance]) -> float:
    return sum(row.duration_s or 0 for row in rows)


def _require_disk_space(directory: Path, rows: Sequence[Utterance]) -> None:
    required_bytes, free_bytes = _sum_durations(rows) * FLAC_BYTES_PER_S, shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise DondoError(
            f"Staging the audio needs about {required_bytes / 1e9:.1f} GB, and {directory.parent} has "
            f"{free_bytes / 1e9:.1f} GB free. Stage it on another disk with --output."
        )


def _write_shard(path: Path, table: Any, clips: Iterator[tuple[bytes, float]]) -> None:
    """Write `table`, with the next clip of `clips` in each row."""
    features = datasets.Features.from_arrow_schema(table.schema)
    audio_features = {"audio": datasets.Audio(SAMPLE_RATE), "duration": datasets.Value("float64")}
    schema = datasets.Features({"id": features["id"], **audio_features, **features}).arrow_schema
    path.parent.mkdir(exist_ok=True)
    with pq.ParquetWriter(path, schema) as writer:
        for batch in table.to_batches(_ROW_GROUP_SIZE):
            records = [
                record | {"audio": {"bytes": content, "path": f"{record['id']}.flac"}, "duration": duration_s}
                for record, (content, duration_s) in zip(batch.to_pylist(), islice(clips, len(batch)), strict=True)
            ]
            writer.write_table(pa.Table.from_pylist(records, schema))


def _encode_clip(row: Utterance) -> tuple[bytes, float]:
    """Return the row's audio as 16-bit mono FLAC, and its duration in seconds.

    Copying the file would also publish its tags, its other channels and the audio outside the row's segment.
    """
    import av

    samples = np.concatenate(list(row.iter_blocks()))
    scale = _INT16_SCALE / np.abs(samples).max(initial=1)  # Audio over full scale is attenuated, not clipped.
    pcm = np.minimum(np.rint(samples * scale), _INT16_SCALE - 1).astype(np.int16)
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="flac", container_options={"metadata_header_padding": "0"}) as container:
        stream = container.add_stream("flac", rate=SAMPLE_RATE, layout="mono", format="s16")
        container.start_encoding()
        if len(pcm):
            frame = av.AudioFrame.from_ndarray(pcm[None], format="s16", layout="mono")
            frame.sample_rate = SAMPLE_RATE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue(), len(pcm) / SAMPLE_RATE
