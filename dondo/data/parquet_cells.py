"""Random access to the binary cells of a Parquet file.

pyarrow reads a whole row group, often 100 MB or more, to return one cell. `locate_cells` therefore records the byte
range of every cell once. Snappy, the default codec, compresses independent 64 KiB fragments, so a range can start at
any fragment. With another codec, a range is a whole page. Each range is verified against the value that pyarrow reads.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dondo.artifacts.dataset_cache import CODECS, UNLOCATED, CellRange

_UNCOMPRESSED, _SNAPPY = CODECS.index("UNCOMPRESSED"), CODECS.index("SNAPPY")
_FRAGMENT_BYTES = 2**16
_LENGTH_PREFIX_BYTES = 4  # Of a value in the PLAIN encoding.
# Types of Thrift's compact protocol, and field ids in parquet.thrift.
_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12
_PAGE_SIZE, _STORED_PAGE_SIZE, _V2_HEADER = 2, 3, 8
_DEFINITION_BYTES, _REPETITION_BYTES, _IS_COMPRESSED = 5, 6, 7
# By Snappy tag byte: the element's size in the stream, and in the output. Zero for a literal with a length field.
_TAG_STORED_SIZES = [((tag >> 2) + 2 if tag < 240 else 0, 2, 3, 5)[tag & 3] for tag in range(256)]
_TAG_OUTPUT_SIZES = [(tag >> 2 & 7) + 4 if tag & 3 == 1 else (tag >> 2) + 1 for tag in range(256)]


class _Page(NamedTuple):
    """A decompressed page. Its boundaries are the positions, in the file and in `content`, where decoding can start."""

    codec: int
    content: bytes
    file_boundaries: list[int]
    content_boundaries: list[int]

    def get_range(self, start: int, length: int) -> CellRange:
        if self.codec == _UNCOMPRESSED:
            return CellRange(length, self.codec, self.file_boundaries[0] + start, length, length, 0)
        stored, decoded = self.file_boundaries, self.content_boundaries
        first, last = bisect_right(decoded, start) - 1, bisect_left(decoded, start + length)
        sizes = stored[last] - stored[first], decoded[last] - decoded[first]
        return CellRange(length, self.codec, stored[first], *sizes, start - decoded[first])


def get_leaf_name(file: Any, column: str) -> str:
    """Return the Parquet column that holds the bytes of `column`, which may be a `datasets.Audio` struct."""
    return f"{column}.bytes" if pa.types.is_struct(file.schema_arrow.field(column).type) else column


def read_row_group(file: Any, group: int, column: str) -> Any:
    """Return the cells of `column` in one row group of a `ParquetFile`, as a chunked binary or string array."""
    return file.read_row_group(group, [get_leaf_name(file, column)], use_threads=False).flatten().column(0)


def locate_cells(path: str, column: str) -> list[CellRange]:
    """Return the range of each row's cell. Its codec is `UNLOCATED` if the cell is not stored contiguously."""
    ranges: list[CellRange] = []
    with pq.ParquetFile(path) as file, open(path, "rb") as stream:  # noqa: PTH123
        leaf_index = [leaf.path for leaf in file.schema].index(get_leaf_name(file, column))
        for group in range(file.num_row_groups):
            try:
                pages = list(_read_pages(stream, file.metadata.row_group(group).column(leaf_index)))
            except (ValueError, LookupError, OSError):  # pyarrow either reads the row group or reports the damage.
                pages = []
            ranges += _find_cells(read_row_group(file, group, column), pages)
    return ranges


def read_cell(path: str, version: object, cell: CellRange) -> bytes:
    """Return the content of a located cell. `version` must change whenever the file does."""
    content = _read_range(path, version, cell.codec, cell.file_offset, cell.stored_size, cell.decoded_size)
    return content[cell.start : cell.start + cell.length]


@lru_cache(maxsize=1)  # Consecutive rows can share a page.
def _read_range(path: str, _version: object, codec: int, file_offset: int, stored_size: int, size: int) -> bytes:
    with open(path, "rb") as file:  # noqa: PTH123
        file.seek(file_offset)
        return _decompress(file.read(stored_size), codec, size)


def _decompress(stored: bytes, codec: int, size: int) -> bytes:
    if codec == _UNCOMPRESSED:
        return stored
    prefix = _encode_varint(size) if codec == _SNAPPY else b""
    return pa.decompress(prefix + stored, size, CODECS[codec].lower().replace("lz4", "lz4_raw"), asbytes=True)


def _find_cells(cells: Any, pages: Sequence[_Page]) -> Iterator[CellRange]:
    """Search for each value from the end of the previous one. A dictionary's repeated value is found earlier."""
    page_index, position = 0, 0
    for cell in cells:
        value = cell.as_buffer().to_pybytes() if cell.is_valid else b""
        searches = [(index, position if index == page_index else 0) for index in range(page_index, len(pages))]
        for index, origin in [*searches, *((index, 0) for index in range(len(pages)))] if value else ():
            content, start = pages[index].content, origin + _LENGTH_PREFIX_BYTES
            if content.startswith(value, start) or (start := content.find(value, origin)) >= 0:
                page_index, position = max((page_index, position), (index, start + len(value)))
                yield pages[index].get_range(start, len(value))
                break
        else:
            yield CellRange(len(value), UNLOCATED, 0, 0, 0, 0)


def _read_pages(stream: BinaryIO, chunk: Any) -> Iterator[_Page]:
    chunk_codec = CODECS.index(chunk.compression)
    origin = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
    stream.seek(origin)
    data, end = stream.read(chunk.total_compressed_size), 0
    while end < len(data):
        header, start = _parse_struct(data, end)
        end, v2_header = start + header[_STORED_PAGE_SIZE], header.get(_V2_HEADER, {})
        level_bytes = v2_header.get(_DEFINITION_BYTES, 0) + v2_header.get(_REPETITION_BYTES, 0)  # Never compressed.
        codec = chunk_codec if v2_header.get(_IS_COMPRESSED, True) else _UNCOMPRESSED
        if size := header[_PAGE_SIZE] - level_bytes:
            start = _parse_varint(data, start + level_bytes)[1] if codec == _SNAPPY else start + level_bytes
            yield _decode_page(data[start:end], codec, size, origin + start)


def _decode_page(stored: bytes, codec: int, size: int, file_offset: int) -> _Page:
    def decode(boundaries: list[tuple[int, int]]) -> _Page:
        parts = (
            _decompress(stored[start:end], codec, output_end - output_start)
            for (start, output_start), (end, output_end) in pairwise(boundaries)
        )
        positions, output_positions = zip(*boundaries, strict=True)
        return _Page(codec, b"".join(parts), [file_offset + each for each in positions], list(output_positions))

    if codec == _SNAPPY:
        with suppress(OSError):  # The format allows references between fragments, and some compressors write them.
            return decode(_find_snappy_fragments(stored, size))
    return decode([(0, 0), (len(stored), size)])


def _find_snappy_fragments(stored: bytes, size: int) -> list[tuple[int, int]]:
    """Return the position in `stored` and in the output of each fragment's start, and of the end."""
    boundaries, position, output_position = [(0, 0)], 0, 0
    stored_sizes, output_sizes = _TAG_STORED_SIZES, _TAG_OUTPUT_SIZES
    while output_position < size:
        fragment_end = min(output_position + _FRAGMENT_BYTES, size)
        while output_position < fragment_end:
            if stored_size := stored_sizes[tag := stored[position]]:
                position += stored_size
                output_position += output_sizes[tag]
            else:
                literal_start = position + (tag >> 2) - 58
                length = int.from_bytes(stored[position + 1 : literal_start], "little") + 1
                position, output_position = literal_start + length, output_position + length
        boundaries.append((position, output_position))
    return boundaries


def _parse_struct(data: bytes, position: int) -> tuple[dict[int, Any], int]:
    """Parse a Thrift struct of booleans, non-negative integers and structs. Binary fields are skipped."""
    fields: dict[int, Any] = {}
    field_id = 0
    while byte := data[position]:
        field_id, kind, position = field_id + (byte >> 4), byte & 15, position + 1
        if byte < 16:
            raise ValueError("A page header has an unsupported field id.")
        if kind in (_TRUE, _FALSE):
            fields[field_id] = kind == _TRUE
        elif kind == _STRUCT:
            fields[field_id], position = _parse_struct(data, position)
        elif kind in (_I16, _I32, _I64, _BINARY):
            number, position = _parse_varint(data, position)
            fields[field_id], position = number >> 1, position + (number if kind == _BINARY else 0)
        else:
            raise ValueError(f"A page header has the unsupported type {kind}.")
    return fields, position + 1


def _parse_varint(data: bytes, position: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(data[position : position + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, position + index + 1
    raise ValueError("A varint is unterminated.")


def _encode_varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encode_varint(number >> 7)
