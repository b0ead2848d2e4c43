"""The `channel` column: which channel of a recording a row transcribes."""

from collections.abc import Sequence

from dondo.audio.decoding import AMBIGUOUS_CHANNEL
from dondo.data.readers.columns import get_cell_text, normalize_column_name
from dondo.data.utterance import Utterance

CHANNEL_INDEX_COLUMN = "channel_index"  # Zero-based. Written by `dondo prepare`.
_NAMED_CHANNELS = {"left": 0, "l": 0, "a": 0, "right": 1, "r": 1, "b": 1}
_MAX_CHANNEL_INDEX = 63


def assign_channels(rows: Sequence[Utterance]) -> None:
    """Set `channel` from the metadata of one source. A column of other values, such as radio stations, is ignored.

    Numbers count from 0 if any row has 0, and from 1 if rows have both 1 and 2.
    """
    names = {name for row in rows if row.metadata for name in row.metadata}
    columns = {normalize_column_name(name): name for name in names}
    if not (column := columns.get(normalize_column_name(CHANNEL_INDEX_COLUMN)) or columns.get("channel")):
        return
    cells = [(get_cell_text((row.metadata or {}).get(column)) or "").lower().removesuffix(".0") for row in rows]
    values = set(cells) - {""}
    if values <= _NAMED_CHANNELS.keys():
        indices = _NAMED_CHANNELS
    elif not all(value.isdecimal() and int(value) <= _MAX_CHANNEL_INDEX for value in values):
        return
    elif "0" in values or normalize_column_name(column) != "channel":
        indices = {value: int(value) for value in values}
    else:
        indices = {value: int(value) - 1 if {"1", "2"} <= values else AMBIGUOUS_CHANNEL for value in values}
    for row, cell in zip(rows, cells, strict=True):
        row.channel = indices.get(cell)
