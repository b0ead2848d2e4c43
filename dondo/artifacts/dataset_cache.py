"""Small records in the Hugging Face assets cache: a Hub dataset's file list, and the cell ranges of a Parquet file.

They can be recomputed, so a missing, damaged or read-only cache is never an error.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dondo.errors import DondoError
from dondo.files import atomic_write, read_json, write_json

CACHE_FORMAT = 1
CODECS = ("UNCOMPRESSED", "SNAPPY", "GZIP", "BROTLI", "ZSTD", "LZ4")  # As pyarrow names them.
UNLOCATED = -1


class CellRange(NamedTuple):
    """A cell is `length` bytes at `start` in the decompressed content of `stored_size` bytes at `file_offset`."""

    length: int
    codec: int  # An index into `CODECS`, or `UNLOCATED`.
    file_offset: int
    stored_size: int
    decoded_size: int
    start: int


class DatasetListing(NamedTuple):
    """The files of one config of a Hub dataset."""

    commit: str
    sizes: dict[str, int]  # Bytes by path in the repository.
    declared_splits: dict[str, str]  # By Parquet shard, in the dataset's order. Empty for any other format.


def read_listing(repo: str, config: str | None) -> DatasetListing | None:
    with suppress(DondoError, TypeError):
        return DatasetListing(**read_json(_get_path((repo, config), ".json")))
    return None


def write_listing(repo: str, config: str | None, listing: DatasetListing) -> None:
    with suppress(OSError):
        write_json(_get_path((repo, config), ".json"), listing._asdict())


def read_cell_ranges(key: object) -> np.ndarray | None:
    """Return an array with the fields of a `CellRange` in each row."""
    with suppress(OSError, ValueError, EOFError):
        return np.load(_get_path(key, ".npy"))
    return None


def write_cell_ranges(key: object, ranges: Sequence[CellRange]) -> np.ndarray:
    """Store `ranges`, and return them as `read_cell_ranges` does."""
    array = np.array(ranges, np.int64).reshape(-1, len(CellRange._fields))
    with suppress(OSError), atomic_write(_get_path(key, ".npy")) as temporary, temporary.open("wb") as file:
        np.save(file, array)
    return array


def _get_path(key: object, suffix: str) -> Path:
    from huggingface_hub import constants

    name = hashlib.sha256(ascii((CACHE_FORMAT, key)).encode()).hexdigest()[:32]
    return Path(constants.HF_ASSETS_CACHE, "dondo", name + suffix)
