"""Grouping aligned words into sentence-sized segments, and accounting for the text and speech that are left over."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dondo.data.segments import AlignedSegment
from dondo.decoding.long_alignment import TextAlignment
from dondo.workflows.alignment_text import Boundary, TextWord

MIN_SEGMENT_S = 2.0  # No optional split creates a shorter segment.
MAX_PAUSE_S = 2.0  # A longer pause, or music, always ends a segment.
MAX_PADDING_S = 0.5
CLAUSE_BONUS_S = 0.3  # Added to the pause at a comma when choosing where to split.
MIN_UNTRANSCRIBED_LETTERS = 3  # Fewer between two words are recognition errors.
MIN_NUMBER_LETTERS = 2
MIN_CONFIDENCE = 0.15
MIN_EDGE_CONFIDENCE = 0.2  # Of a single word next to speech that is not in the text.


@dataclass(frozen=True)
class SegmentLimits:
    max_duration_s: float
    min_confidence: float = MIN_CONFIDENCE
    keeps_numbers: bool = False  # Whether a spoken number stays in its segment, in digits.


class TimedWord(NamedTuple):
    """A spoken word of the text or, if `word_index` is None, speech that is not in the text.

    The cache stores the fields in this order.
    """

    word_index: int | None
    start_s: float
    end_s: float
    cost: float = 0.0  # In nats, against the greedy path.
    token_count: int = 0  # 0 for a number, and for speech that is not in the text.


def compute_confidence(words: Sequence[TimedWord]) -> float | None:
    """The probability of the alignment relative to the greedy path, as a geometric mean per letter."""
    token_count = sum(word.token_count for word in words)
    return round(math.exp(-sum(word.cost for word in words) / token_count), 3) if token_count else None


def build_timeline(
    words: Sequence[TextWord], alignment: TextAlignment, times_s: np.ndarray, frame_s: float
) -> list[TimedWord]:
    """Return everything that is spoken, in order. `times_s` is the start time of each frame."""

    def get_times_s(start_frame: int, end_frame: int) -> tuple[float, float]:
        return round(float(times_s[start_frame]), 3), round(float(times_s[end_frame - 1]) + frame_s, 3)

    letter_frames, timeline = alignment.letter_frames.tolist(), []
    previous_index, previous_end = -1, 0
    for index, start, end, cost in [*alignment.spans, (len(words), len(times_s), 0, 0.0)]:
        letters = letter_frames[bisect_left(letter_frames, previous_end) : bisect_left(letter_frames, start)]
        skipped = range(previous_index + 1, index)
        is_number = len(skipped) == 1 and words[skipped[0]].is_number
        if len(letters) >= (MIN_NUMBER_LETTERS if is_number else MIN_UNTRANSCRIBED_LETTERS):
            timeline.append(TimedWord(skipped[0] if is_number else None, *get_times_s(letters[0], letters[-1] + 1)))
        if index < len(words):
            timeline.append(TimedWord(index, *get_times_s(start, end), round(cost, 3), alignment.token_counts[index]))
        previous_index, previous_end = index, end
    return timeline


def create_segments(
    words: Sequence[TextWord], timeline: Sequence[TimedWord], duration_s: float, limits: SegmentLimits
) -> list[AlignedSegment]:
    """Return accepted and rejected segments in order. Each word of the text is in exactly one."""
    segments: list[AlignedSegment] = []
    next_index = 0

    def add_unspoken_text(end_index: int) -> None:
        if text := " ".join(word.raw for word in words[next_index:end_index]):
            time_s = segments[-1].end_s if segments else 0.0
            segments.append(AlignedSegment(time_s, time_s, text, "unspoken_text"))

    edge_indices = _find_unreliable_edges(timeline, limits)
    for first, last in _split_timeline(words, timeline, edge_indices, limits):
        group = timeline[first:last]
        earliest_s = (timeline[first - 1].end_s + group[0].start_s) / 2 if first else 0.0
        latest_s = (group[-1].end_s + timeline[last].start_s) / 2 if last < len(timeline) else duration_s
        slack_s = limits.max_duration_s - (group[-1].end_s - group[0].start_s)
        padding_s = min(MAX_PADDING_S, slack_s / 2 - 0.002) if slack_s > 0.004 else 0
        start_s = round(max(earliest_s, group[0].start_s - padding_s), 3)
        end_s = round(min(latest_s, group[-1].end_s + padding_s), 3)
        indices = [word.word_index for word in group if word.word_index is not None]
        if indices:
            add_unspoken_text(indices[0])
            next_index = indices[-1] + 1
        confidence = compute_confidence(group)
        reason = None
        if not indices:
            reason = "untranscribed_speech"
        elif confidence is None and not limits.keeps_numbers:
            reason = "digits"
        elif confidence is None or confidence < limits.min_confidence or first in edge_indices:
            reason = "unaligned"
        text = " ".join(words[index].raw for index in indices)
        segments.append(AlignedSegment(start_s, end_s, text, reason, confidence))
    add_unspoken_text(len(words))
    return segments


def _find_unreliable_edges(timeline: Sequence[TimedWord], limits: SegmentLimits) -> set[int]:
    """Return the indices of poorly matching words next to speech that is not in the text, or to a dropped number.

    Alignment can take such a word from that speech, or leave a part of it there, which would corrupt its segment.
    """
    edge_indices = set()
    for indices in (range(len(timeline)), reversed(range(len(timeline)))):
        is_at_edge = False
        for index in indices:
            word = timeline[index]
            confidence = compute_confidence([word])
            if is_at_edge and confidence is not None and confidence < MIN_EDGE_CONFIDENCE:
                edge_indices.add(index)
            else:
                is_at_edge = word.word_index is None or (confidence is None and not limits.keeps_numbers)
    return edge_indices


def _split_timeline(
    words: Sequence[TextWord], timeline: Sequence[TimedWord], edge_indices: set[int], limits: SegmentLimits
) -> Iterator[tuple[int, int]]:
    """Yield index ranges: split where the text and audio diverge, then at sentence ends, then at the longest pauses."""

    def is_contiguous(earlier: TimedWord, later: TimedWord) -> bool:
        return (
            earlier.word_index is not None
            and later.word_index == earlier.word_index + 1
            and (limits.keeps_numbers or min(earlier.token_count, later.token_count) > 0)
            and later.start_s - earlier.end_s <= MAX_PAUSE_S
        )

    # Index i describes the boundary before timeline[i]. Those next to untranscribed speech are never read.
    boundaries = [
        Boundary.WORD,
        *(words[word.word_index or 0].boundary if words else Boundary.WORD for word in timeline),
    ]
    pauses_s = np.array([0, *(later.start_s - earlier.end_s for earlier, later in pairwise(timeline))])
    priorities = pauses_s + CLAUSE_BONUS_S * np.array(boundaries[: len(pauses_s)])
    starts_s, ends_s = [word.start_s for word in timeline], [word.end_s for word in timeline]
    min_s = min(MIN_SEGMENT_S, limits.max_duration_s / 4)
    breaks = [
        index
        for index, pair in enumerate(pairwise(timeline), 1)
        if not is_contiguous(*pair) or (index in edge_indices) != (index - 1 in edge_indices)
    ]
    for run_start, run_end in pairwise([0, *breaks, len(timeline)] if timeline else []):
        sentence_starts = [run_start]
        for index in range(run_start + 1, run_end):
            if (
                boundaries[index] is Boundary.SENTENCE
                and min(ends_s[index - 1] - starts_s[sentence_starts[-1]], ends_s[run_end - 1] - starts_s[index])
                >= min_s / 2
            ):
                sentence_starts.append(index)
        for first, end in pairwise([*sentence_starts, run_end]):
            while first < end:
                # The range of splits that leave at most max_duration_s before them, and min_s on both sides.
                last = bisect_right(ends_s, starts_s[first] + limits.max_duration_s - 0.01, first + 1, end)
                if last < end:
                    high = min(last + 1, bisect_right(starts_s, ends_s[end - 1] - min_s, first, end))
                    low = bisect_left(ends_s, starts_s[first] + min_s, first, end) + 1
                    last = high - 1 - int(priorities[low:high][::-1].argmax()) if low < high else last
                yield first, last
                first = last
