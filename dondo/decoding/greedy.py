"""Greedy CTC decoding, with word timestamps and confidences."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from dondo.errors import DondoError
from dondo.text.punctuation import NUMBER_SEPARATORS, split_separator
from dondo.text.vocabulary import Vocabulary

WORD_PAUSE_S = 0.5  # A model trained on single sentences emits no word delimiter between two, so a pause ends a word.
PUNCTUATION_TIMEOUT_S = 1.0  # How long incremental decoding withholds the last word, to which a mark may still attach.

Run = tuple[
    int, int, float
]  # Consecutive frames of one label: the label, the frame count and the peak log-probability.


@dataclass(frozen=True, slots=True)
class Word:
    """A recognised word. `confidence` is the product of the peak probabilities of its tokens and the blanks between."""

    text: str
    start_s: float
    end_s: float
    confidence: float = field(default=1.0, compare=False)


def find_runs(log_probs: np.ndarray, paths: np.ndarray | None = None) -> list[list[Run]]:
    """Run-length encode each row of [batch, frames, labels] along `paths`, which is by default the argmax.

    Raises:
        DondoError: If `log_probs` contains NaN.
    """
    if not log_probs.size:
        return [[] for _ in log_probs]
    if np.isnan(log_probs).any():
        raise DondoError("The model output contains NaN. Use precision fp32; if it persists, the weights are corrupt.")
    paths = log_probs.argmax(axis=2) if paths is None else paths
    is_start = np.ones(paths.shape, bool)
    is_start[:, 1:] = paths[:, 1:] != paths[:, :-1]
    starts = np.flatnonzero(is_start)
    peaks = np.maximum.reduceat(np.take_along_axis(log_probs, paths[..., None], axis=2).ravel(), starts)
    columns = (paths.ravel()[starts], np.diff(starts, append=paths.size), peaks)
    runs = list(zip(*(column.tolist() for column in columns), strict=True))
    return [runs[start:end] for start, end in pairwise([0, *is_start.sum(axis=1).cumsum().tolist()])]


class GreedyDecoder:
    """Decodes incrementally. Repeats are collapsed before blanks are removed, which preserves doubled characters.

    Args:
        vocabulary: The token of each label.
        frame_s: The duration of one frame.
        offset_s: Subtracted from every timestamp, such as the duration of the language prefix.
        pause_s: A run of blanks of this duration ends a word, as a word delimiter does.
        punctuation: The marks of the model's text policy. They are attached to the adjacent word, even across a pause,
            and do not count in its timestamps or confidence. A mark with no word to attach to is dropped.
    """

    def __init__(
        self, vocabulary: Vocabulary, frame_s: float, offset_s: float, pause_s: float = math.inf, punctuation: str = ""
    ) -> None:
        self.label_texts, self.frame_s, self.offset_s = vocabulary.token_texts, frame_s, offset_s
        self.tokens_are_words = vocabulary.is_phonemic
        self.pause_frames = pause_s / frame_s
        self.decoded_frames, self.previous_label = 0, -1
        self.word_text, self.word_start, self.word_end = "", 0, 0  # The incomplete word.
        # Log-probabilities: the peak of the current run of one label, the sum of the word's earlier peaks, and the
        # word's total up to its last token.
        self.run_peak = self.peak_sum = self.word_score = 0.0
        self.punctuation, self.is_mark = punctuation, False
        self.separator = " "  # The marks and delimiters since the last word.
        self.opening_marks = ""  # Of the incomplete word.
        self.withheld_words: tuple[Word, ...] = ()  # The last complete word, until its closing marks are known.

    @property
    def pending_start_s(self) -> float:
        """The earliest start time of any word that has not been returned yet."""
        is_pending = self.word_text or self.withheld_words
        return self._to_seconds(self.word_start if is_pending else self.decoded_frames, math.inf)

    def decode_frames(
        self, log_probs: np.ndarray, duration_s: float, *, is_last: bool, path: np.ndarray | None = None
    ) -> list[Word]:
        """Return the words that these frames complete.

        Args:
            log_probs: The next [frames, labels].
            duration_s: The audio duration so far, to which timestamps are clamped.
            is_last: Whether to return the incomplete word too.
            path: A label for each frame, to use instead of the argmax.

        Raises:
            DondoError: If `log_probs` contains NaN.
        """
        (runs,) = find_runs(log_probs[None], None if path is None else path[None])
        return self.decode_runs(runs, duration_s, is_last=is_last)

    def preview_words(self, runs: list[Run], duration_s: float) -> list[Word]:
        """Return the words that `runs` would complete if they were the last, without changing the state."""
        if not (runs or self.word_text or self.withheld_words):
            return []
        decoder = object.__new__(GreedyDecoder)  # `copy.copy` takes longer than decoding a chunk.
        decoder.__dict__ = self.__dict__.copy()
        return decoder.decode_runs(runs, duration_s, is_last=True)

    def decode_runs(self, runs: Iterable[Run], duration_s: float, *, is_last: bool) -> list[Word]:
        """`decode_frames` for a row of `find_runs`."""
        words, self.withheld_words = list(self.withheld_words), ()
        for label, frame_count, log_prob in runs:
            text, is_new_run = self.label_texts[label], label != self.previous_label
            self.decoded_frames += frame_count
            if is_new_run:
                if self.tokens_are_words and self.word_text:
                    words.append(self._finish_word(duration_s))
                self.peak_sum = self.peak_sum + self.run_peak if self.word_text else 0.0
                self.run_peak, self.is_mark = log_prob, bool(self.punctuation) and self._is_punctuation(text)
            elif log_prob > self.run_peak:
                self.run_peak = log_prob
            if self.punctuation and is_new_run and (self.is_mark or text == " "):
                self.separator += text
            if text and text != " " and not self.is_mark:
                if self.punctuation and not self.word_text:
                    self.opening_marks, self.separator = self._attach_closing_marks(words), ""
                self.word_score = self.peak_sum + self.run_peak
                self.word_start = self.word_start if self.word_text else self.decoded_frames - frame_count
                self.word_end = self.decoded_frames
                self.word_text += text if is_new_run else ""
            elif self.word_text and (text or self.decoded_frames - self.word_end >= self.pause_frames):
                words.append(self._finish_word(duration_s))
            self.previous_label = label
        if is_last and self.word_text:
            words.append(self._finish_word(duration_s))
        if self.punctuation and words and not self.word_text:
            if is_last or (self.decoded_frames - self.word_end) * self.frame_s >= PUNCTUATION_TIMEOUT_S:
                self.separator += " " * is_last
                self.separator = f" {self._attach_closing_marks(words)}"
            else:
                self.withheld_words = (words.pop(),)
        return words

    def _is_punctuation(self, text: str) -> bool:
        continues_number = self.word_text[-1:].isdigit() and text in NUMBER_SEPARATORS
        return len(text) == 1 and text in self.punctuation and not continues_number

    def _attach_closing_marks(self, words: list[Word]) -> str:
        """Append the closing marks in `self.separator` to the last of `words`, and return its opening marks."""
        closing, opening = split_separator(self.separator, self.punctuation)
        if words and closing:
            words[-1] = replace(words[-1], text=words[-1].text + closing)
        return opening

    def _finish_word(self, duration_s: float) -> Word:
        text, self.word_text = self.opening_marks + self.word_text, ""
        start_s, end_s = self._to_seconds(self.word_start, duration_s), self._to_seconds(self.word_end, duration_s)
        return Word(text, start_s, end_s, round(math.exp(self.word_score), 3))

    def _to_seconds(self, frame_index: int, duration_s: float) -> float:
        seconds = frame_index * self.frame_s - self.offset_s
        return round(0.0 if seconds < 0 else duration_s if seconds > duration_s else seconds, 3)


def greedy_decode(
    log_probs: np.ndarray, vocabulary: Vocabulary, frame_s: float, offset_s: float, duration_s: float
) -> tuple[Word, ...]:
    """Decode a complete [frames, labels] array. The arguments are those of `GreedyDecoder`."""
    return tuple(GreedyDecoder(vocabulary, frame_s, offset_s).decode_frames(log_probs, duration_s, is_last=True))
