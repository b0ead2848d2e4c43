"""Estimating an n-gram language model with interpolated modified Kneser-Ney smoothing, in ARPA format."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

UNK_ID, BOS_ID, EOS_ID = range(3)
DEFAULT_DISCOUNTS = (0.0, 0.5, 1.0, 1.5)  # For a text too small to estimate discounts from.
_LOG_ZERO = -99.0
_BLOCK_LINES = 2**16


@dataclass
class _NgramTable:
    """The distinct n-grams of one order. `context` and `suffix` are indices into the next lower order."""

    word: np.ndarray
    context: np.ndarray  # Without the last word.
    suffix: np.ndarray  # Without the first.
    counts: np.ndarray
    starts_sentence: np.ndarray


def generate_arpa_lines(sentences: Iterable[str], order: int) -> Iterator[str]:
    """Yield the lines of an ARPA file of `order`. `sentences` must be normalized, and not all empty."""
    ids: dict[str, int] = defaultdict(count(3).__next__, {"<unk>": UNK_ID, "<s>": BOS_ID, "</s>": EOS_ID})
    tokens = array("q")
    for sentence in sentences:
        tokens.extend((BOS_ID, *map(ids.__getitem__, sentence.split()), EOS_ID))
    orders = _count_ngrams(np.asarray(tokens), len(ids), order)
    probabilities, backoffs = _estimate_probabilities(orders)
    yield "\\data\\\n"
    yield from (f"ngram {length}={len(table.word)}\n" for length, table in enumerate(orders, 1))
    words = np.array(list(ids), object)
    for length, (probability, backoff) in enumerate(zip(probabilities, [*backoffs, None], strict=True), 1):
        yield f"\n\\{length}-grams:\n"
        for start in range(0, len(probability), _BLOCK_LINES):
            block = slice(start, start + _BLOCK_LINES)
            indices, columns = np.arange(start, start + len(probability[block])), []
            for table in reversed(orders[:length]):
                columns.append(words[table.word[indices]])
                indices = table.context[indices]
            line_ends = (
                ["\n"] * len(indices)
                if backoff is None
                else [f"\t{weight:.4f}\n" for weight in backoff[block].tolist()]
            )
            for value, end, *ngram in zip(probability[block].tolist(), line_ends, *reversed(columns), strict=True):
                yield f"{value:.4f}\t{' '.join(ngram)}{end}"
    yield "\n\\end\\\n"


def _count_ngrams(tokens: np.ndarray, vocabulary_size: int, max_order: int) -> list[_NgramTable]:
    word_ids, zeros = np.arange(vocabulary_size), np.zeros(vocabulary_size, np.int64)
    orders = [_NgramTable(word_ids, zeros, zeros, np.bincount(tokens, minlength=vocabulary_size), word_ids == BOS_ID)]
    ngram_indices = tokens  # The index of the n-gram that ends at each token, or -1.
    for _ in range(1, max_order):
        ends = np.flatnonzero((ngram_indices[:-1] >= 0) & (tokens[1:] != BOS_ID)) + 1
        if not len(ends):
            break
        keys, first, inverse, counts = np.unique(
            ngram_indices[ends - 1] * vocabulary_size + tokens[ends], True, True, True
        )
        lower, context, suffix = orders[-1], keys // vocabulary_size, ngram_indices[ends[first]]
        # Lower orders use continuation counts: the number of distinct preceding words.
        lower.counts = np.where(lower.starts_sentence, lower.counts, np.bincount(suffix, minlength=len(lower.counts)))
        orders.append(_NgramTable(keys % vocabulary_size, context, suffix, counts, lower.starts_sentence[context]))
        ngram_indices = np.full(len(tokens), -1)
        ngram_indices[ends] = inverse
    orders[0].counts[BOS_ID] = 0
    return orders


def _estimate_probabilities(orders: list[_NgramTable]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the log10 probabilities of each order, and the log10 backoff weights of all but the highest."""
    lower = np.array([1 / (len(orders[0].word) - 1)])
    probabilities, backoffs = [], []
    for order in orders:
        discount = _estimate_discounts(order.counts)[order.counts.clip(max=3)]
        total, discounted_mass = (
            np.bincount(order.context, weights, len(lower)) for weights in (order.counts, discount)
        )
        backoff = np.divide(discounted_mass, total, out=np.ones(len(lower)), where=total > 0)
        lower = (order.counts - discount) / total[order.context] + backoff[order.context] * lower[order.suffix]
        probabilities.append(np.log10(lower))
        backoffs.append(np.log10(backoff))
    probabilities[0][BOS_ID] = _LOG_ZERO
    return probabilities, backoffs[1:]


def _estimate_discounts(counts: np.ndarray) -> np.ndarray:
    """Return the discounts for counts of 0, 1, 2 and 3 or more, after Chen and Goodman (1998)."""
    # The number of n-grams that occur 1, 2, 3 and 4 times.
    frequencies, ranks = np.bincount(counts.clip(max=5), minlength=5)[1:5], np.arange(1, 4)
    if frequencies.all():
        scale = (ranks + 1) * frequencies[0] / (frequencies[0] + 2 * frequencies[1])
        discounts = ranks - scale * frequencies[1:] / frequencies[:-1]
        if (discounts > 0).all():
            return np.array([0.0, *discounts])
    return np.array(DEFAULT_DISCOUNTS)
