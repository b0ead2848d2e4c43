"""Aligning a text to CTC log-probabilities of any length, in overlapping windows that anchors position in the text."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dondo.decoding.anchors import estimate_error_rate, find_anchors
from dondo.decoding.partial_alignment import BLANK, TOKEN_BONUS, WordSpan, align_words
from dondo.text.vocabulary import Vocabulary

WINDOW_S, OVERLAP_S = 30, 6
MAX_TOKENS_PER_S = 25
BLOCK_FRAMES = 10_000
MAX_WINDOW_ANCHORS = 4
ANCHOR_MARGIN_TOKENS = 100
MAX_WORD_TOKENS = 200  # A longer word is not aligned, which bounds the states in a window.
# A weak model is confident in its errors. No letter's probability is below the model's error rate divided by this.
ERROR_ALTERNATIVES = 20
MAX_ERROR_RATE = 0.4  # With a higher estimate, arbitrary text would earn more in bonuses than it costs.
UNKNOWN_LETTER_SCORE = -TOKEN_BONUS - 0.5  # So that text in another script is never aligned.


class TextAlignment(NamedTuple):
    spans: list[WordSpan]  # Of the spoken words.
    token_counts: list[int]  # Of each word.
    letter_frames: np.ndarray  # The frames at which greedy decoding starts a letter.


def align_text(log_probs: np.ndarray, vocabulary: Vocabulary, frame_s: float, words: Sequence[str]) -> TextAlignment:
    """Align words to frames, in time and memory that are linear in both.

    Args:
        log_probs: [frames, labels].
        vocabulary: The token of each label. A letter that it lacks matches its base letter, or else any letter.
        frame_s: The duration of one frame.
        words: Normalized words. An empty one is a wildcard, which matches any speech or none, and gets no span.
    """
    label_texts = [text.lower() for text in vocabulary.token_texts]
    characters = sorted(character for character in set("".join(words)) if character.isalpha())
    columns = {character: column for column, character in enumerate(characters, BLANK + 1)}
    tokenized = [np.array([columns[each] for each in word if each in columns], np.int32) for word in words]
    token_counts = list(map(len, tokenized))
    indices = np.flatnonzero([0 < count <= MAX_WORD_TOKENS for count in token_counts])
    labels = log_probs.argmax(axis=1)
    label_letters = np.array([ord(_get_base_letter(text)) if text[:1].isalpha() else 0 for text in label_texts])
    letter_frames = np.flatnonzero((np.diff(labels, prepend=-1) != 0) & (label_letters[labels] > 0))
    if not len(indices):
        return TextAlignment([], token_counts, letter_frames)

    tokenized = [tokenized[index] for index in indices]
    column_letters = np.array([0, *(ord(_get_base_letter(character)) for character in characters)])
    hypothesis, reference = label_letters[labels[letter_frames]], column_letters[np.concatenate(tokenized)]
    anchors = find_anchors(hypothesis, reference)
    min_ratio = min(estimate_error_rate(hypothesis, reference, anchors), MAX_ERROR_RATE) / ERROR_ALTERNATIVES
    anchors[:, 0] = letter_frames[anchors[:, 0]]
    has_wildcard = np.diff(indices, prepend=-1, append=len(words)) > 1
    scores = _compute_scores(log_probs, _build_projection(label_texts, characters), min_ratio)
    found = _align_windows(scores, frame_s, tokenized, has_wildcard, anchors)
    spans = [span._replace(word_index=int(indices[span.word_index])) for span in found]
    return TextAlignment(spans, token_counts, letter_frames)


def _get_base_letter(text: str) -> str:
    return unicodedata.normalize("NFD", text)[0]


def _build_projection(label_texts: Sequence[str], characters: Sequence[str]) -> np.ndarray:
    """Return the [labels, 1 + characters] weight of each label's probability in each column."""
    is_letter = np.array([text[:1].isalpha() for text in label_texts])
    columns = [~is_letter]
    for character in characters:
        base_letter = _get_base_letter(character)
        matches = np.array([bool(text) and _get_base_letter(text) == base_letter for text in label_texts])
        columns.append(matches if matches.any() else is_letter * np.exp(UNKNOWN_LETTER_SCORE))
    return np.stack(columns, axis=1).astype(np.float32)


def _compute_scores(log_probs: np.ndarray, projection: np.ndarray, min_ratio: float) -> np.ndarray:
    """Return each column's log-probability relative to the most probable label, from log(`min_ratio`) to 0."""
    scores = np.empty((len(log_probs), projection.shape[1]), np.float16)
    for start in range(0, len(scores), BLOCK_FRAMES):
        block = log_probs[start : start + BLOCK_FRAMES].astype(np.float32)
        ratios = np.exp(block - block.max(axis=1, keepdims=True)) @ projection
        scores[start : start + BLOCK_FRAMES] = np.log(ratios.clip(min_ratio, 1))
    return scores


def _align_windows(
    scores: np.ndarray, frame_s: float, words: Sequence[np.ndarray], has_wildcard: np.ndarray, anchors: np.ndarray
) -> Iterator[WordSpan]:
    """Align each window, and commit the words that start before its overlap with the next one."""
    window_frames, overlap_frames = round(WINDOW_S / frame_s), round(OVERLAP_S / frame_s)
    word_starts = np.cumsum([0, *map(len, words[:-1])])
    anchor_frames, anchor_tokens = np.ascontiguousarray(anchors.T)
    start = next_word = 0
    while start < len(scores) and next_word < len(words):
        end = min(start + window_frames, len(scores))
        ranges = _find_token_ranges(anchor_frames, anchor_tokens, start, end, word_starts[next_word], frame_s)
        word_ranges = (np.arange(first, last) for first, last in word_starts.searchsorted(ranges))
        candidates = np.unique(np.concatenate([[next_word], *word_ranges]))
        spans = align_words(
            scores[start:end],
            [words[index] for index in candidates],
            has_wildcard[np.append(candidates, candidates[-1] + 1)],
        )
        next_start = end if end == len(scores) else end - overlap_frames
        for index, start_frame, end_frame, cost in spans:
            if start + start_frame >= next_start:
                break
            yield WordSpan(int(candidates[index]), start + start_frame, start + end_frame, cost)
            next_word, next_start = candidates[index] + 1, max(next_start, start + end_frame)
        start = next_start


def _find_token_ranges(
    anchor_frames: np.ndarray, anchor_tokens: np.ndarray, start: int, end: int, next_token: int, frame_s: float
) -> np.ndarray:
    """Return the [ranges, 2] parts of the text that a window can contain: from `next_token`, and around anchors."""
    rate = MAX_TOKENS_PER_S * frame_s
    first, following = anchor_frames.searchsorted([start, end])
    ranges = [(next_token, next_token + rate * (end - start))]
    if len(nearby := np.arange(first, min(following + 1, len(anchor_frames)))):
        for index in nearby[np.linspace(0, len(nearby) - 1, MAX_WINDOW_ANCHORS, dtype=int)]:
            frame, token = min(anchor_frames[index], end + (end - start)), anchor_tokens[index]
            ranges.append((token - rate * (frame - start), token + rate * max(end - frame, 0)))
    # Text beyond the following anchor is spoken later, even if this window quotes it.
    limit = anchor_tokens[following] + ANCHOR_MARGIN_TOKENS if following < len(anchor_frames) else np.inf
    return np.clip(ranges, next_token, max(limit, next_token)).astype(np.int64)
