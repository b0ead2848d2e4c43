"""Restoring capitals and punctuation after a beam search over unformatted tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from dondo.decoding.greedy import Word
from dondo.text.normalizer import TextRules
from dondo.text.punctuation import NUMBER_SEPARATORS
from dondo.text.vocabulary import Vocabulary


class FormattingRestorer:
    """Takes the case of each token, and the marks between words, from the acoustic model's probabilities.

    Args:
        model_vocabulary: The labels of the acoustic model.
        search_vocabulary: The unformatted token of each beam search column.
        column_labels: The model's labels in each column.
        punctuation: The marks of the model's text policy.

    Attributes:
        vocabulary: The search's tokens, then their capitals, then the model's marks.
    """

    def __init__(
        self,
        model_vocabulary: Vocabulary,
        search_vocabulary: Vocabulary,
        column_labels: Sequence[Sequence[int]],
        punctuation: str,
    ) -> None:
        texts, tokens = model_vocabulary.token_texts, search_vocabulary.tokens
        self.column_labels, self.label_texts = column_labels, texts
        self.is_capital = np.array([text != text.lower() for text in texts])
        self.mark_labels = [label for label, text in enumerate(texts) if text in set(punctuation)]
        self.blank_column, self.space_column = tokens.index(""), tokens.index(" ")
        self.vocabulary = replace(
            search_vocabulary,
            tokens=(*tokens, *map(str.upper, tokens), *(texts[label] for label in self.mark_labels)),
        )

    def merge_marks_into_blank(self, log_probs: np.ndarray, merged: np.ndarray) -> np.ndarray:
        """Return a copy of `merged` for forced alignment, in which a mark's frame may be a blank as well as a space."""
        merged = merged.copy()
        marks = np.logaddexp.reduce(log_probs[:, self.mark_labels], axis=1)
        merged[:, self.blank_column] = np.logaddexp(merged[:, self.blank_column], marks).clip(max=0)
        return merged

    def restore_path(
        self, log_probs: np.ndarray, merged: np.ndarray, path: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Convert `merged` and `path`, which are over the search's columns, to the columns of `self.vocabulary`."""
        column_count, restored, start = merged.shape[1], path.copy(), 0
        for column, run in groupby(path.tolist()):
            frames, labels = slice(start, start := start + len(list(run))), self.column_labels[column]
            if labels and self.is_capital[labels[np.exp(log_probs[frames, labels]).sum(axis=0).argmax()]]:
                restored[frames] += column_count
        # A mark inside a word would split it, so only the frames between two words can have one.
        best_labels = log_probs.argmax(axis=1)
        token_frames = np.flatnonzero((path != self.blank_column) & (path != self.space_column))
        for frame in np.flatnonzero(np.isin(best_labels, self.mark_labels)):
            index = np.searchsorted(token_frames, frame)
            is_at_edge = index in (0, len(token_frames))
            if path[frame] in (self.blank_column, self.space_column) and (
                is_at_edge or self.space_column in path[token_frames[index - 1] : token_frames[index]]
            ):
                restored[frame] = 2 * column_count + self.mark_labels.index(best_labels[frame])
                if not is_at_edge:
                    span = slice(token_frames[index - 1], token_frames[index] + 1)
                    if self._is_inside_number(path[span], best_labels[span]):  # The search read the mark as a space.
                        restored[span][restored[span] == self.space_column] = self.blank_column
        return np.concatenate([merged, merged, log_probs[:, self.mark_labels]], axis=1), restored

    def _is_inside_number(self, path: np.ndarray, best_labels: np.ndarray) -> bool:
        """Whether `path` runs from a digit to a digit, between which the model emits one separator and no space."""
        between = "".join(self.label_texts[label] for label, _ in groupby(best_labels[1:-1].tolist()))
        is_digit = [self.vocabulary.tokens[column].isdigit() for column in (path[0], path[-1])]
        return all(is_digit) and between in set(NUMBER_SEPARATORS)


def get_capitalized_hotwords(hotwords: Sequence[str], rules: TextRules, language: str | None) -> dict[str, str]:
    """Map each one-word hotword that has a capital from its unformatted text to its text without punctuation."""
    texts = (rules.normalize(hotword, language).strip(rules.punctuation) for hotword in hotwords)
    return {text.lower(): text for text in texts if " " not in text and text != text.lower()}


def capitalize_words(words: Sequence[Word], spellings: dict[str, str], punctuation: str) -> list[Word]:
    """Give each word in `spellings` that spelling. Its marks are kept."""

    def capitalize_word(word: Word) -> Word:
        text = word.text.strip(punctuation)
        return replace(word, text=word.text.replace(text, spellings.get(text.lower(), text)))

    return list(map(capitalize_word, words))
