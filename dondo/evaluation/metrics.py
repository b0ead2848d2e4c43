"""Word, character and no-space character error rates, with bootstrap intervals."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import jiwer
import numpy as np

METRICS = ("wer", "cer", "ns_cer")
BOOTSTRAP_RESAMPLES = 1000


class EditCounts(NamedTuple):
    """The errors of a minimum edit distance alignment, by type. The field names are JSON keys."""

    substitutions: int
    deletions: int
    insertions: int


def count_errors(reference: str, hypothesis: str) -> np.ndarray:
    """Return the counts `[metric, (errors, reference length, *EditCounts)]` for one row of normalised text."""
    inputs = (
        (jiwer.process_words, reference, hypothesis),
        (jiwer.process_characters, reference, hypothesis),
        (jiwer.process_characters, reference.replace(" ", ""), hypothesis.replace(" ", "")),
    )
    counts = []
    for align, reference_text, hypothesis_text in inputs:
        alignment = align(reference_text, hypothesis_text)
        edits = EditCounts(alignment.substitutions, alignment.deletions, alignment.insertions)
        counts.append((sum(edits), alignment.hits + edits.substitutions + edits.deletions, *edits))
    return np.array(counts, np.int64)


def get_edit_counts(counts: np.ndarray, metric: str) -> EditCounts:
    """Return the edits of `metric` from the result of `count_errors`, or from a sum of such results."""
    return EditCounts(*map(int, counts[METRICS.index(metric), 2:]))


def compute_waxal_score(pairs: Sequence[tuple[str, str]], cer: float) -> float:
    """Return the WAXAL challenge's 1 - (WER + CER) / 2, as its participants describe it.

    Args:
        pairs: Each row's reference and hypothesis. WER is on their lowercase text, and is averaged over rows.
        cer: The case-sensitive CER in percent, pooled over rows.
    """
    wer = fmean(jiwer.wer(reference.lower(), hypothesis.lower()) for reference, hypothesis in pairs)
    return round(1 - (wer + cer / 100) / 2, 6)


def compute_error_rates(totals: np.ndarray) -> np.ndarray:
    """Convert `[..., metric, count]` totals to percentages. With an empty reference, each insertion is 100%."""
    return 100 * totals[..., 0] / np.maximum(totals[..., 1], 1)


def bootstrap_totals(counts: np.ndarray, resamples: int, rng: np.random.Generator) -> np.ndarray:
    """Return `[1 + resamples, metric, count]`: the observed totals, then those of rows sampled with replacement."""
    row_count = len(counts)
    flat = counts.reshape(row_count, -1).astype(float)
    totals = [np.bincount(rng.integers(0, row_count, row_count), minlength=row_count) @ flat for _ in range(resamples)]
    return np.stack([flat.sum(axis=0), *totals]).reshape(-1, *counts.shape[1:])
