"""The result of recognition."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from dondo.audio.decoding import Gap
from dondo.decoding.greedy import Word


@dataclass(frozen=True)
class Transcript:
    """The hypothesis for a recording, a stream or one utterance of a stream.

    Attributes:
        text: The words, separated by spaces.
        language: The specified or predicted language code, if any.
        words: The words, with timestamps and confidences.
        language_probability: The probability of `language`, if the model predicted it.
        duration_s: The duration of the recording; None in a stream.
        id: The recording's path, or its row's id.
    """

    text: str
    language: str | None
    words: tuple[Word, ...]
    language_probability: float | None = None
    duration_s: float | None = field(default=None, compare=False)
    id: str | None = field(default=None, compare=False)

    @classmethod
    def from_words(cls, words: Sequence[Word], language: str | None, probability: float | None = None) -> "Transcript":
        return cls(" ".join([word.text for word in words]), language, tuple(words), probability)

    def concatenate(self, other: "Transcript") -> "Transcript":
        """These words followed by those of `other`, whose language is kept."""
        text = " ".join(filter(None, (self.text, other.text)))
        return Transcript(text, other.language, self.words + other.words, other.language_probability)

    def __str__(self) -> str:
        return self.text


def insert_gaps(words: Sequence[Word], gaps: Sequence[Gap]) -> Sequence[Word]:
    """Convert timestamps from the timeline of the decoded samples to that of the container, which a player shows."""
    if not gaps:
        return words
    positions, delays = [gap.position_s for gap in gaps], [0.0, *accumulate(gap.duration_s for gap in gaps)]

    def delay_word(word: Word) -> Word:
        delay_s = delays[bisect_right(positions, (word.start_s + word.end_s) / 2)]
        return replace(word, start_s=round(word.start_s + delay_s, 3), end_s=round(word.end_s + delay_s, 3))

    return list(map(delay_word, words))
