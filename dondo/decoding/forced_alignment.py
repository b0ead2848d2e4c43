"""CTC forced alignment (Viterbi) in NumPy, since an export runs without torch."""

from collections.abc import Sequence

import numpy as np


def forced_align(log_probs: np.ndarray, labels: Sequence[int], blank: int) -> np.ndarray | None:
    """The most probable label path through [frames, labels] that collapses to `labels`; None if frames are too few."""
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    skip_scores = np.where(states[2:] != states[:-2], 0.0, -np.inf)  # A blank between different labels is optional.
    scores = np.full(len(states), -np.inf)
    scores[0] = 0.0
    candidates = np.full((3, len(states)), -np.inf)
    backpointers = np.zeros((len(log_probs), len(states)), np.int8)
    for frame, backpointer in zip(log_probs, backpointers, strict=True):
        candidates[0], candidates[1, 1:], candidates[2, 2:] = scores, scores[:-1], scores[:-2] + skip_scores
        backpointer[:], scores = candidates.argmax(axis=0), candidates.max(axis=0) + frame[states]
    state = len(states) - 1 - int(scores[::-1][:2].argmax())
    if scores[state] == -np.inf:
        return None
    path = np.zeros(len(log_probs), np.int64)
    for index in reversed(range(len(log_probs))):
        path[index] = states[state]
        state -= int(backpointers[index, state])
    return path
