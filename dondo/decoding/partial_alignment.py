"""Viterbi alignment of words to CTC frames where either side may have parts that the other lacks.

Scores are log-likelihood ratios against the greedy path. A filler state between two words follows that path at no cost,
and so absorbs speech that is not in the text; a skip from one filler state to a later one omits words. Each aligned
token earns TOKEN_BONUS, so a run of words is aligned only if it fits the audio better than arbitrary text would.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BLANK = 0  # The column for the blank and the word delimiter.

TOKEN_BONUS = 2.0
FILLER_PENALTY = 12.0  # For entering a filler state.
WILDCARD_PENALTY = 3.0  # For entering it at a wildcard.
SKIP_PENALTY = 12.0  # For omitting any number of consecutive words.
INNER_BLANK_PENALTY = 0.1  # For each blank frame inside a word, so that a word does not span a pause.
FILLER_FRAME_PENALTY = 0.001  # Breaks the tie for a token's frames in favour of its word.

_MAX_STEP = 3  # From a word's last token, over the filler and the blank, to the next word's first token.


class WordSpan(NamedTuple):
    """An aligned word. `cost` is the negative sum of its frames' scores, which is 0 on the greedy path."""

    word_index: int
    start_frame: int
    end_frame: int
    cost: float


class _Graph(NamedTuple):
    """For each word: a filler state, a blank, and its tokens with blanks between. A last filler state ends it."""

    columns: np.ndarray  # [states] The column of the scores that each state emits; -1 for a filler.
    weights: np.ndarray  # [_MAX_STEP + 1, states] Row i is the transition from _MAX_STEP - i states earlier.
    fillers: np.ndarray  # [words + 1] State indices.


def align_words(scores: np.ndarray, words: Sequence[np.ndarray], has_wildcard: np.ndarray) -> list[WordSpan]:
    """Return the spans of the words that are spoken, in order. Time and memory are O(frames * tokens).

    Args:
        scores: [frames, columns] log-probabilities relative to each frame's maximum.
        words: The columns of each word's tokens; at least one per word.
        has_wildcard: [words + 1] Whether other speech is expected before each word, and after the last.
    """
    graph = _build_graph(words, has_wildcard)
    emissions = np.pad(scores.astype(np.float32), ((0, 0), (0, 1)))
    states = _trace_back(graph, _run_viterbi(graph, emissions))
    columns = graph.columns[states]
    cumulative_costs = np.concatenate([[0], -emissions[np.arange(len(states)), columns].cumsum(dtype=float)])
    token_frames = np.flatnonzero(columns > BLANK)
    word_indices = graph.fillers.searchsorted(states[token_frames]) - 1
    spoken = np.unique(word_indices)
    starts = token_frames[word_indices.searchsorted(spoken)]
    ends = token_frames[word_indices.searchsorted(spoken, "right") - 1] + 1
    costs = cumulative_costs[ends] - cumulative_costs[starts]
    return list(map(WordSpan, spoken.tolist(), starts.tolist(), ends.tolist(), costs.tolist()))


def _build_graph(words: Sequence[np.ndarray], has_wildcard: np.ndarray) -> _Graph:
    fillers = np.cumsum([0, *(2 * len(word) + 1 for word in words)])
    columns = np.full(fillers[-1] + 1, BLANK)
    columns[fillers] = -1
    for filler, word in zip(fillers, words, strict=False):
        columns[filler + 2 : filler + 2 * len(word) + 1 : 2] = word
    is_token, first_tokens = columns > BLANK, fillers[:-1] + 2
    weights = np.full((_MAX_STEP + 1, len(columns)), -np.inf, np.float32)
    step_3, step_2, step_1, self_loop = weights
    self_loop[:] = step_1[:] = np.where(columns == BLANK, -INNER_BLANK_PENALTY, 0)
    self_loop[first_tokens - 1] = step_1[first_tokens - 1] = step_2[first_tokens - 1] = 0
    step_1[is_token] = TOKEN_BONUS
    self_loop[fillers] = -FILLER_FRAME_PENALTY
    step_1[fillers] = -np.where(has_wildcard, WILDCARD_PENALTY, FILLER_PENALTY)
    # A blank is optional between different tokens, within a word and between two.
    step_2[is_token & (columns != np.roll(columns, 2))] = TOKEN_BONUS
    step_3[first_tokens[columns[first_tokens] != columns[first_tokens - 3]]] = TOKEN_BONUS
    return _Graph(columns, weights, fillers)


def _run_viterbi(graph: _Graph, emissions: np.ndarray) -> np.ndarray:
    """Return the [frames + 1, _MAX_STEP + states] best scores. Row 0 is before the first frame; the left is padding."""
    trellis = np.full((len(emissions) + 1, _MAX_STEP + len(graph.columns)), -np.inf, np.float32)
    trellis[0, _MAX_STEP] = 0
    predecessors = sliding_window_view(trellis, len(graph.columns), axis=1)
    for emission, previous, current in zip(emissions, predecessors, trellis[1:, _MAX_STEP:], strict=False):
        np.maximum.reduce(previous + graph.weights, out=current)
        skips = np.maximum.accumulate(previous[-1].take(graph.fillers)) - SKIP_PENALTY
        current[graph.fillers] = np.maximum(current.take(graph.fillers), skips)
        current += emission.take(graph.columns)
    return trellis


def _trace_back(graph: _Graph, trellis: np.ndarray) -> np.ndarray:
    """Return the state of each frame. The path may end after any word."""
    states = np.zeros(len(trellis) - 1, np.int64)
    final_states = np.concatenate([graph.fillers, graph.fillers[:-1] + 1, graph.fillers[1:] - 1])
    state = int(final_states[trellis[-1, _MAX_STEP + final_states].argmax()])
    for frame in reversed(range(len(states))):
        states[frame] = state
        candidates = trellis[frame, state : state + _MAX_STEP + 1] + graph.weights[:, state]
        if graph.columns[state] < BLANK and trellis[frame + 1, _MAX_STEP + state] > candidates.max():
            sources = graph.fillers[graph.fillers < state]
            state = int(sources[trellis[frame, _MAX_STEP + sources].argmax()])
        else:
            state -= _MAX_STEP - int(candidates.argmax())
    return states
