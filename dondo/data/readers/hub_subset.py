"""Choosing enough shards of a Hub dataset for a number of hours, before most of them are downloaded."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from dondo.data.audio_info import inspect_audio
from dondo.data.readers.columns import ReadOptions
from dondo.data.readers.parquet import ShardEntry
from dondo.data.utterance import EmbeddedAudio, Utterance
from dondo.text.languages import UNDETERMINED, resolve_language_code

MAX_MEASURED_ROWS = 32  # Per shard. The other durations are estimated from the rows' sizes.
HELD_OUT_MARGIN = 1.2  # For a dataset without a dev split, whose dev and test rows come out of the training rows.

log = logging.getLogger(__name__)


def select_subset(
    entries: Sequence[ShardEntry],
    sizes: Mapping[str, int],
    download_and_read: Callable[[list[ShardEntry]], list[Utterance]],
    options: ReadOptions,
) -> list[ShardEntry]:
    """Return enough training shards for `options.max_hours` of each language, and that fraction of the other splits.

    The result is in the order of `entries`, and does not depend on which shards are cached.
    """
    entries_by_split = defaultdict(list)
    for entry in entries:
        entries_by_split[entry.split or "train"].append(entry)
    if not (train := _order_evenly(entries_by_split.pop("train", []))):
        return list(entries)
    has_dev = "dev" in entries_by_split or (options.splits and "dev" not in options.splits)
    target_s = (options.max_hours or 0) * 3600 * (1 if has_dev else HELD_OUT_MARGIN)
    count = _count_required_shards(train, [sizes[entry.path] for entry in train], download_and_read, options, target_s)
    selected = set(train[:count])
    for split_entries in entries_by_split.values():
        selected.update(_order_evenly(split_entries)[: max(1, round(len(split_entries) * count / len(train)))])
    return [entry for entry in entries if entry in selected]


def _order_evenly(entries: Sequence[ShardEntry]) -> list[ShardEntry]:
    """The first, the last, then repeated midpoints: any prefix covers a dataset sorted by speaker or style."""
    last = len(entries) - 1
    indices = sorted(range(len(entries)), key=lambda index: (0 < index < last, f"{index:032b}"[::-1]))
    return [entries[index] for index in indices]


def _count_required_shards(
    entries: list[ShardEntry],
    sizes: Sequence[int],
    download_and_read: Callable[[list[ShardEntry]], list[Utterance]],
    options: ReadOptions,
    target_s: float,
) -> int:
    requested = set(map(resolve_language_code, options.languages))
    seconds: dict[str, float] = defaultdict(float)
    count, next_count = 0, 1
    while count < next_count:
        rows_by_shard = defaultdict(list)
        for row in download_and_read(entries[count:next_count]):
            rows_by_shard[row.source].append(row)
        for rows in rows_by_shard.values():
            for row, duration_s in zip(rows, _estimate_durations(rows), strict=True):
                is_usable = row.text and row.split in (None, "train") and duration_s <= options.max_duration_s
                seconds[row.language] += duration_s if is_usable else 0
        count, languages = next_count, seconds.keys() - {UNDETERMINED}
        if languages and count == 1 < len(entries):  # The last shard shows whether there are several languages.
            next_count = 2
            continue
        if len(languages) > 1 and not requested:
            log.warning("Any shard may hold another language, so all are used. To use fewer, name the languages.")
            return len(entries)
        found_s = min(seconds.get(code, 0) for code in requested) if len(languages) > 1 else sum(seconds.values())
        # With nothing to extrapolate from, double the download.
        required_bytes = sum(sizes[:count]) * (target_s / found_s if found_s else 2)
        while next_count < len(entries) and sum(sizes[:next_count]) < required_bytes:
            next_count += 1
    return count


def _estimate_durations(rows: Sequence[Utterance]) -> list[float]:
    """Return the stated durations, or else estimates from the headers of a sample of the rows."""
    sizes = [row.audio.get_size() if isinstance(row.audio, EmbeddedAudio) else 0 for row in rows]
    sample = slice(None, None, len(rows) // MAX_MEASURED_ROWS + 1)
    sample_s = sum(row.get_expected_duration_s() or inspect_audio(row).duration_s for row in rows[sample])
    seconds_per_byte = sample_s / max(sum(sizes[sample]), 1)
    return [row.duration_s or size * seconds_per_byte for row, size in zip(rows, sizes, strict=True)]
