"""The audio column of a Parquet file, read in place."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dondo.artifacts.dataset_cache import UNLOCATED, CellRange, read_cell_ranges, write_cell_ranges
from dondo.artifacts.prepared_corpus import HubAudioReference
from dondo.audio.decoding import MissingAudioError
from dondo.data.parallel import open_process_map
from dondo.data.parquet_cells import locate_cells, read_cell, read_row_group
from dondo.errors import AudioError, DondoError
from dondo.hub import DatasetSnapshot
from dondo.progress import create_progress_bar
from dondo.resources import get_cpu_count

MAX_INDEXING_WORKERS = 4  # Each holds about three copies of a row group.
MIN_PARALLEL_BYTES = 2**28
MAX_FAST_READ_BYTES = 2**23  # Decompressing more for one clip takes longer than decoding it.

_FileVersion = tuple[str, int, int]
_ranges_by_key: dict[tuple[_FileVersion, str], np.ndarray] = {}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ParquetShard:
    """An `AudioStore` for one Parquet file. It holds no data, so it is cheap to send to a worker process."""

    name: str  # The path on disk or, with `snapshot`, in the repository.
    snapshot: DatasetSnapshot | None = None

    @property
    def path(self) -> Path:
        return self.snapshot.directory / self.name if self.snapshot else Path(self.name)

    def read_cell(self, column: str, row: int) -> bytes | None:
        if not (version := self.get_version()):
            remedy = "Run the command again to download it." if self.snapshot else "Restore it."
            raise MissingAudioError(f"{self.path} no longer exists. {remedy}")
        if row >= len(ranges := self.load_cell_ranges(column)):
            return None
        cell = CellRange(*ranges[row].tolist())
        with convert_parquet_errors(self.path):
            if cell.codec != UNLOCATED:
                return read_cell(str(self.path), version, cell)
            return _read_unlocated_cell(version, column, row) if cell.length else None

    def get_cell_size(self, column: str, row: int) -> int:
        return CellRange(*self.load_cell_ranges(column)[row].tolist()).length

    def get_version(self) -> _FileVersion | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return str(self.path), status.st_size, status.st_mtime_ns

    def get_reference(self, column: str, row: int) -> str | None:
        snapshot = self.snapshot
        return HubAudioReference(snapshot.repo, snapshot.commit, self.name, column, row).to_text() if snapshot else None

    def load_cell_ranges(self, column: str) -> np.ndarray:
        """Return a `CellRange` per row, from the cache or by scanning the file."""
        if (ranges := self._find_cached_ranges(column)) is None:
            ranges = self._store_ranges(column, _scan_shard((self, column)))
        return ranges

    def _find_cached_ranges(self, column: str) -> np.ndarray | None:
        key: Any = self.get_version(), column
        if key not in _ranges_by_key and (ranges := read_cell_ranges(key)) is not None:
            _ranges_by_key[key] = ranges
        return _ranges_by_key.get(key)

    def _store_ranges(self, column: str, ranges: list[CellRange]) -> np.ndarray:
        key: Any = self.get_version(), column
        return _ranges_by_key.setdefault(key, write_cell_ranges(key, ranges))


def index_shards(columns: Iterable[tuple[ParquetShard, str]]) -> None:
    """Cache the cell ranges of each shard and column, so that no worker process has to scan a file."""
    pending = [(shard, column) for shard, column in columns if shard._find_cached_ranges(column) is None]
    is_large = sum(shard.path.stat().st_size for shard, _ in pending) > MIN_PARALLEL_BYTES
    workers = min(get_cpu_count(), MAX_INDEXING_WORKERS, len(pending)) if is_large else 1
    slow_paths = []
    with open_process_map(workers) as mapper, create_progress_bar("indexing", len(pending), "shard") as bar:
        for (shard, column), ranges in zip(pending, mapper(_scan_shard, pending), strict=True):
            shard._store_ranges(column, ranges)
            slow_paths += [shard.path] * (2 * sum(map(_is_slow_to_read, ranges)) > len(ranges))
            bar.update()
    if slow_paths:
        log.warning(
            "The compression of %d Parquet files, such as %s, makes shuffled reads slow. "
            "For training, extract the audio with `dondo prepare --copy-audio`.",
            *(len(slow_paths), slow_paths[0]),
        )


def fetch_shards(columns: Iterable[tuple[ParquetShard, str]]) -> None:
    """Download the Hub shards that are not in the cache, and index all of them."""
    names_by_snapshot, columns = defaultdict(list), list(columns)
    for shard, _ in columns:
        if shard.snapshot:
            names_by_snapshot[shard.snapshot].append(shard.name)
    for snapshot, names in names_by_snapshot.items():
        snapshot.download(names)
    index_shards(columns)


@contextmanager
def convert_parquet_errors(path: Path) -> Iterator[None]:
    """Convert an error from reading the Parquet file at `path` into an `AudioError`."""
    try:
        yield
    except DondoError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise AudioError(
            f"Cannot read {path.resolve()}: {error}. Copy it again, or delete it if it is from the Hub."
        ) from None


def _scan_shard(task: tuple[ParquetShard, str]) -> list[CellRange]:
    with convert_parquet_errors(path := task[0].path):
        return locate_cells(str(path), task[1])


def _is_slow_to_read(cell: CellRange) -> bool:
    return bool(cell.length) and (cell.codec == UNLOCATED or cell.decoded_size - cell.length > MAX_FAST_READ_BYTES)


def _read_unlocated_cell(version: _FileVersion, column: str, row: int) -> bytes:
    metadata, group = pq.read_metadata(version[0]), 0
    while row >= (row_count := metadata.row_group(group).num_rows):
        row, group = row - row_count, group + 1
    return _load_row_group(version, column, group)[row].as_buffer().to_pybytes()


@lru_cache(maxsize=1)
def _load_row_group(version: _FileVersion, column: str, group: int) -> Any:
    with pq.ParquetFile(version[0]) as file:
        return read_row_group(file, group, column)
