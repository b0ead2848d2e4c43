"""Random access to Parquet cells, for every way in which a writer can store them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dondo.artifacts.dataset_cache import UNLOCATED
from dondo.data import parquet_shard
from dondo.data.parquet_cells import locate_cells
from dondo.data.parquet_shard import ParquetShard, index_shards
from dondo.errors import AudioError


def build_cells(count=12):
    """Noise, silence and quiet samples, which Snappy stores as literals and as copies; a repeat; and empty cells."""
    rng = np.random.default_rng(0)
    cells = [
        rng.bytes(rng.integers(1, 90_000)) + bytes(5000) + rng.integers(-3, 3, 4000, np.int16).tobytes()
        for _ in range(count)
    ]
    return [*cells[:3], None, cells[1], b"", b"x", *cells[3:]]


def write_shard(path, cells, **options):
    pq.write_table(pa.table({"audio": [{"path": "a", "bytes": cell} for cell in cells]}), path, **options)
    return ParquetShard(str(path))


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "lz4"])
@pytest.mark.parametrize(
    "options",
    [
        {"row_group_size": 9},
        {"use_dictionary": False, "data_page_version": "2.0", "write_page_checksum": True},
        {"write_batch_size": 2, "dictionary_pagesize_limit": 100_000, "data_page_size": 100_000},
        {"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY"},
    ],
)
def test_every_cell_is_located_and_read_unchanged(tmp_path, compression, options):
    shard = write_shard(tmp_path / "a.parquet", cells := build_cells(), compression=compression, **options)
    ranges = locate_cells(shard.name, "audio")
    assert [cell.codec != UNLOCATED for cell in ranges] == list(map(bool, cells))
    if compression in ("none", "snappy"):
        assert max(cell.decoded_size - cell.length for cell in ranges) < 2 * 2**16
    assert [shard.read_cell("audio", row) for row in reversed(range(len(cells)))] == [
        cell or None for cell in cells[::-1]
    ]


def test_prefix_encoded_cells_are_read_from_their_row_group_with_a_warning(tmp_path, monkeypatch):
    cells, warnings = [b"RIFF" + bytes([index]) * 50 for index in range(20)], []
    monkeypatch.setattr(parquet_shard.log, "warning", lambda message, *_: warnings.append(message))
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "row_group_size": 8}
    index_shards([(shard := write_shard(tmp_path / "a.parquet", cells, **options), "audio")])
    assert [shard.read_cell("audio", row) for row in range(20)] == cells
    assert "--copy-audio" in warnings[0]


def test_ranges_are_cached_until_the_file_changes(tmp_path, monkeypatch):
    shard = write_shard(tmp_path / "a.parquet", [b"first", b"second"])
    index_shards([(shard, "audio")])
    with monkeypatch.context() as patch:
        patch.setattr(parquet_shard, "_ranges_by_key", {})
        patch.setattr(parquet_shard, "locate_cells", None)
        assert shard.read_cell("audio", 1) == b"second"
    write_shard(shard.path, [b"another first", b"another second"])
    assert shard.read_cell("audio", 1) == b"another second"
    shard.path.unlink()
    with pytest.raises(AudioError, match="no longer exists"):
        shard.read_cell("audio", 1)
