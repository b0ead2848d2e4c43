"""Error analysis: word alignments, confusion counts, and error rates by group of rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jiwer
import numpy as np

from dondo.data.readers.columns import get_cell_text
from dondo.data.utterance import Utterance
from dondo.evaluation.metrics import compute_error_rates
from dondo.evaluation.report import ScoredRow

DURATION_BIN_EDGES_S = (2, 5, 10, 20, 30, 60)
MAX_CATEGORICAL_VALUES = 10  # A numeric column with more distinct values is binned by quartile.
MISSING_LABEL = "(none)"

GroupKey = tuple[float, str]  # The sort order, then the label.


class AlignedPair(NamedTuple):
    reference: str  # Empty for an insertion.
    hypothesis: str  # Empty for a deletion.


class GroupScores(NamedTuple):
    name: str
    row_count: int
    wer: float
    cer: float


def align_words(row: ScoredRow) -> list[AlignedPair]:
    """Return the word alignment of the whole row, correct words included."""
    return list(_generate_pairs(jiwer.process_words(row.reference, row.hypothesis)))


def count_confusions(rows: Sequence[ScoredRow]) -> dict[str, Counter[AlignedPair]]:
    """Count each substitution, insertion and deletion, under the keys `words` and `characters`."""
    return {
        unit: Counter(
            pair
            for row in rows
            for pair in _generate_pairs(align(row.reference, row.hypothesis))
            if pair.reference != pair.hypothesis
        )
        for unit, align in (("words", jiwer.process_words), ("characters", jiwer.process_characters))
    }


def score_groups(rows: Sequence[ScoredRow], utterances: Sequence[Utterance]) -> list[tuple[str, list[GroupScores]]]:
    """Return a named table of error rates by speaker, by duration, and by each metadata column that groups rows."""
    durations = [row.duration_s or utterance.duration_s for row, utterance in zip(rows, utterances, strict=True)]
    columns: list[tuple[str, list[GroupKey]]] = [
        ("speaker", [(0, utterance.speaker or MISSING_LABEL) for utterance in utterances]),
        ("duration", [_find_bin(duration_s, DURATION_BIN_EDGES_S, " s") for duration_s in durations]),
    ]
    for name in dict.fromkeys(name for utterance in utterances for name in utterance.metadata or ()):
        keys = _get_group_keys([(utterance.metadata or {}).get(name) for utterance in utterances])
        if len(set(keys)) < len(rows):  # Otherwise the column is an id or free text.
            columns.append((name, keys))
    return [
        (name, _aggregate_groups(rows, keys))
        for name, keys in columns
        if {label for _, label in keys} != {MISSING_LABEL}
    ]


def _generate_pairs(alignment: Any) -> Iterator[AlignedPair]:
    for chunk in alignment.alignments[0]:
        reference = alignment.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
        hypothesis = alignment.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
        yield from map(AlignedPair, reference or [""] * len(hypothesis), hypothesis or [""] * len(reference))


def _get_group_keys(values: Sequence[Any]) -> list[GroupKey]:
    texts = [get_cell_text(value) for value in values]
    try:
        numbers = {text: float(text.replace(",", ".")) for text in texts if text}
    except ValueError:
        numbers = {}
    if len(numbers) <= MAX_CATEGORICAL_VALUES or not np.isfinite(list(numbers.values())).all():
        return [(0, text or MISSING_LABEL) for text in texts]
    edges = np.unique(np.percentile([numbers[text] for text in texts if text], [25, 50, 75], method="nearest"))
    return [_find_bin(numbers.get(text or ""), edges.tolist(), "") for text in texts]


def _find_bin(value: float | None, edges: Sequence[float], unit: str) -> GroupKey:
    if value is None:
        return np.inf, MISSING_LABEL
    index = int(np.searchsorted(edges, value, "right"))
    if index == 0:
        return index, f"under {edges[0]:g}{unit}"
    if index == len(edges):
        return index, f"{edges[-1]:g}{unit} and over"
    return index, f"{edges[index - 1]:g} to {edges[index]:g}{unit}"


def _aggregate_groups(rows: Sequence[ScoredRow], keys: Sequence[GroupKey]) -> list[GroupScores]:
    counts = defaultdict(list)
    for row, key in zip(rows, keys, strict=True):
        counts[key].append(row.counts)
    return [
        GroupScores(key[1], len(counts[key]), *compute_error_rates(np.sum(counts[key], axis=0))[:2])
        for key in sorted(counts, key=lambda key: (key[0], -len(counts[key]), key[1]))
    ]
