"""Finding transcripts that are paired with the wrong audio, from durations and text lengths alone.

In correctly paired speech, log duration and log text length correlate at 0.8 or more. Mispaired rows correlate at
about 0, and if the transcripts are merely shifted, the correlation returns at that lag.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from dondo.data.findings import CheckedRow

FINDING_KIND = "mispaired_text"
MIN_GROUP_ROWS = 15
BLOCK_ROWS = 30  # A shift is searched for in blocks, since it can start in the middle of a file.
MAX_LAG = 100
MAX_MISPAIRED_CORRELATION = 0.4
PAIRED_CORRELATION = 0.75
MIN_SHIFT_Z_SCORE = 5.0  # Of the correlation at the best lag, which is one of 200 candidates.
MIN_SHUFFLE_Z_SCORE = 3.0  # Of the difference from PAIRED_CORRELATION.
# Clips or texts of nearly equal length, and single words, correlate weakly even when they are paired correctly.
MIN_LOG_DEVIATION = 0.2
MIN_MEDIAN_CHARACTERS = 15


class _Group(NamedTuple):
    rows: list[CheckedRow]
    durations: np.ndarray  # Logarithms, with NaN for a row without audio
    lengths: np.ndarray  # Logarithms, with NaN for a row without text


def mark_mispaired(rows: Sequence[CheckedRow]) -> None:
    """Add the finding `mispaired_text` to shifted ranges and shuffled speakers or files. `rows` are in file order."""
    files = _group_rows(rows, lambda row: row.utterance.source)
    speakers = _group_rows(rows, lambda row: row.utterance.speaker and (row.utterance.source, row.utterance.speaker))
    for group in (*files, *speakers):
        _mark_shifts(group)
    classified_ids: set[int] = set()
    for group in speakers:
        is_shuffled = _mark_if_shuffled(group, f"speaker {group.rows[0].utterance.speaker}")
        if is_shuffled or _correlate(group.durations, group.lengths)[0] >= PAIRED_CORRELATION:
            classified_ids.update(map(id, group.rows))
    for group in _group_rows([row for row in rows if id(row) not in classified_ids], lambda row: row.utterance.source):
        _mark_if_shuffled(group, "this file")


def _group_rows(rows: Sequence[CheckedRow], get_key: Callable[[CheckedRow], Hashable]) -> list[_Group]:
    groups = defaultdict(list)
    for row in rows:
        groups[get_key(row)].append(row)
    return [
        _Group(group, *np.log([(row.audio_info.duration_s or math.nan, len(row.text) or math.nan) for row in group]).T)
        for key, group in groups.items()
        if key and len(group) >= MIN_GROUP_ROWS
    ]


def _correlate(first: np.ndarray, second: np.ndarray) -> tuple[float, int]:
    """Pearson's coefficient over the pairs without NaN, and their count. It is NaN if those are too few or constant."""
    is_valid = ~np.isnan(first + second)
    if (count := int(is_valid.sum())) < MIN_GROUP_ROWS:
        return math.nan, count
    first, second = first[is_valid] - first[is_valid].mean(), second[is_valid] - second[is_valid].mean()
    scale = math.sqrt((first @ first) * (second @ second))
    return (float(first @ second) / scale if scale > 1e-9 else math.nan), count


def _get_z_score(correlation: float, count: int) -> float:
    """Fisher's transformation, in standard errors from no correlation."""
    return math.atanh(min(max(correlation, -0.999), 0.999)) * math.sqrt(max(count - 3, 0))


def _mark_shifts(group: _Group) -> None:
    row_count = len(group.rows)
    padded = np.pad(group.lengths, MAX_LAG, constant_values=math.nan)
    shifted = np.lib.stride_tricks.sliding_window_view(padded, row_count)  # Row i is the lag i - MAX_LAG.
    end = 0
    for start in range(0, max(1, row_count - MIN_GROUP_ROWS), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        if start < end or FINDING_KIND in group.rows[start].findings:
            continue
        if not _correlate(group.durations[block], group.lengths[block])[0] < MAX_MISPAIRED_CORRELATION:
            continue
        correlations = _correlate_lags(group.durations[block], shifted[:, block])
        best = int(correlations.argmax())
        correlation, count = _correlate(group.durations[block], shifted[best, block])
        if not (correlation >= PAIRED_CORRELATION and _get_z_score(correlation, count) >= MIN_SHIFT_Z_SCORE):
            continue
        first, end = _find_shifted_range(group, shifted[best], block)
        lag = best - MAX_LAG
        # The rows that hold the displaced texts are mispaired too.
        first, end = max(0, first + min(lag, 0)), end + max(lag, 0)
        direction = "later" if lag > 0 else "earlier"
        detail = f"the transcripts are shifted: a clip's own text is {abs(lag)} row{'s' * (abs(lag) > 1)} {direction}"
        for row in group.rows[first:end]:
            row.findings.setdefault(FINDING_KIND, detail)


def _correlate_lags(durations: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A score per row of `lengths` that ranks the lags. Missing values count as the mean, which lowers the score."""
    durations = np.nan_to_num(durations - np.nanmean(durations))
    counts = np.maximum((~np.isnan(lengths)).sum(axis=1, keepdims=True), 1)
    lengths = np.nan_to_num(lengths - np.nansum(lengths, axis=1, keepdims=True) / counts)
    return lengths @ durations / np.maximum(np.linalg.norm(lengths, axis=1), 1e-9)


def _find_shifted_range(group: _Group, shifted_lengths: np.ndarray, block: slice) -> tuple[int, int]:
    """Extend `block` both ways for as long as the shifted texts explain the durations better than the given ones."""
    residuals = group.durations - shifted_lengths
    log_rate, deviation = np.nanmedian(residuals[block]), np.nanstd(residuals[block])
    given_errors, shifted_errors = np.abs(group.durations - group.lengths - log_rate), np.abs(residuals - log_rate)
    # The cap stops the range at rows that neither text explains.
    given_errors = np.minimum(given_errors, 3 * deviation)
    # A clip whose own text is beyond the end of the file is scored by its given text alone.
    gains = np.nan_to_num(given_errors - np.where(np.isnan(shifted_errors), 1.5 * deviation, shifted_errors))
    center = min(block.start + BLOCK_ROWS // 2, len(gains))
    totals = np.concatenate([[0.0], gains.cumsum()])
    return int(totals[: center + 1].argmin()), len(gains) - int(totals[center:][::-1].argmax())


def _mark_if_shuffled(group: _Group, description: str) -> bool:
    is_unflagged = np.array([FINDING_KIND not in row.findings for row in group.rows])
    durations, lengths = group.durations[is_unflagged], group.lengths[is_unflagged]
    correlation, count = _correlate(durations, lengths)
    z_difference = _get_z_score(PAIRED_CORRELATION, count) - _get_z_score(correlation, count)
    if not (correlation < MAX_MISPAIRED_CORRELATION and z_difference >= MIN_SHUFFLE_Z_SCORE):
        return False
    deviation = min(_compute_robust_deviation(durations), _compute_robust_deviation(lengths))
    if deviation < MIN_LOG_DEVIATION or np.nanmedian(lengths) < math.log(MIN_MEDIAN_CHARACTERS):
        return False
    # Ranks, so that a few extreme rows cannot flag a group that is otherwise paired correctly.
    is_valid = ~np.isnan(durations + lengths)
    ranks = (values[is_valid].argsort().argsort().astype(float) for values in (durations, lengths))
    if not _correlate(*ranks)[0] < MAX_MISPAIRED_CORRELATION:
        return False
    for row in group.rows:
        row.findings.setdefault(
            FINDING_KIND, f"duration and text length correlate at {correlation:.2f} for {description}"
        )
    return True


def _compute_robust_deviation(values: np.ndarray) -> float:
    """The standard deviation of a normal distribution with this interquartile range."""
    low, high = np.nanpercentile(values, [25, 75])
    return float(high - low) / 1.349
