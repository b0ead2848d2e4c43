"""Grouping clips into batches by total duration."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np


def create_batches(
    order: Iterable[int], lengths: Sequence[float] | np.ndarray, max_padded_size: float
) -> Iterator[list[int]]:
    """Split the indices `order` into consecutive batches whose padded size is at most `max_padded_size`.

    The padded size is the batch size times its maximum length. A clip that exceeds the limit is a batch of one.
    """
    batch: list[int] = []
    max_length = 0.0
    for index in order:
        max_length = max(max_length, lengths[index])
        if batch and max_length * (len(batch) + 1) > max_padded_size:
            yield batch
            batch, max_length = [], lengths[index]
        batch.append(index)
    if batch:
        yield batch


def create_length_sorted_batches(lengths: Sequence[float] | np.ndarray, max_padded_size: float) -> Iterator[list[int]]:
    """As `create_batches`, with the clips sorted by length to minimise padding."""
    return create_batches(np.argsort(lengths, kind="stable").tolist(), lengths, max_padded_size)
