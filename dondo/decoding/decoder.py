"""CTC decoding: greedy, or beam search with shallow fusion of an n-gram language model and word boosting."""

import math
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np

from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.language_model import LanguageModel
from dondo.decoding.forced_alignment import forced_align
from dondo.decoding.formatting import FormattingRestorer, capitalize_words, get_capitalized_hotwords
from dondo.decoding.greedy import GreedyDecoder, Word
from dondo.decoding.hotwords import check_hotword_limit
from dondo.errors import DondoError, require_package
from dondo.text.languages import UNDETERMINED
from dondo.text.vocabulary import Vocabulary

BEAM_WIDTH = 64
BEAM_PRUNE_LOG_PROB = -16.0  # Hypotheses further below the best are pruned.
MIN_TOKEN_LOG_PROB = -9.0  # Less probable tokens do not extend a hypothesis.
HOTWORD_WEIGHT = 6.0
MAX_HOTWORD_WEIGHT = 100
_BLANK_COLUMN, _SPACE_COLUMN = 0, 1
_STDERR_LOCK = threading.Lock()


class CtcDecoder:
    """Decodes log-probabilities to words: by beam search if there is a language model or a hotword, else greedily."""

    def __init__(self, info: ModelInfo, frame_s: float, language_models: Sequence[LanguageModel] = ()) -> None:
        self.info, self.frame_s = info, frame_s
        self.language_models = {model.language: model for model in language_models}
        self.hotwords: tuple[str, ...] = ()
        self.hotword_weight = HOTWORD_WEIGHT
        # Shared with copies, since a language model is slow to load.
        self._beam_searches: dict[str | None, _BeamSearch] = {}

    def with_hotwords(self, hotwords: Iterable[str], weight: float | None = None) -> Self:
        """A copy that also boosts `hotwords`. Raises DondoError if there are too many or `weight` is out of range."""
        decoder = copy(self)
        decoder.hotwords = tuple(dict.fromkeys((*self.hotwords, *filter(str.strip, hotwords))))
        decoder.hotword_weight = self.hotword_weight if weight is None else weight
        check_hotword_limit(decoder.hotwords)
        if not 0 <= decoder.hotword_weight <= MAX_HOTWORD_WEIGHT:
            raise DondoError(
                f"The hotword weight ({weight}) is out of range. "
                f"Use 0 to {MAX_HOTWORD_WEIGHT}; the default is {HOTWORD_WEIGHT:g}."
            )
        return decoder

    def get_settings(self) -> dict[str, Any]:
        """The decoding settings, for an evaluation report. Empty if decoding is greedy."""
        weights = {code: model.weights._asdict() for code, model in self.language_models.items()}
        settings = {"language_models": weights, "hotwords": len(self.hotwords)}
        return {name: value for name, value in settings.items() if value}

    def prepare(self, language: str | None) -> bool:
        """Load the language models that a recording in `language` may need, and validate the hotwords.

        Returns:
            Whether such a recording may be decoded by beam search.

        Raises:
            DondoError: If a language model cannot be loaded, or a hotword cannot be tokenized.
        """
        codes: Sequence[str | None] = (
            self.info.language_id_classes if self.info.language_id_classes and not language else [language]
        )
        beam_searches = list(filter(None, map(self._get_beam_search, codes)))
        for hotword in self.hotwords:
            if not any(beam_search.normalize_hotwords([hotword]) for beam_search in beam_searches):
                raise DondoError(
                    f"This model cannot spell the hotword {hotword!r}. "
                    "Write it as it is pronounced, with characters from the model's vocabulary."
                )
        return bool(beam_searches)

    def decode_words(
        self, log_probs: np.ndarray, language: str | None, start_s: float, duration_s: float, pause_s: float = math.inf
    ) -> list[Word]:
        """Decode a segment.

        Args:
            log_probs: [frames, labels].
            language: The code that selects the language model and the normalisation of hotwords.
            start_s: The time of the first frame.
            duration_s: The duration of the recording, to which timestamps are clamped.
            pause_s: A pause of this duration ends a word.
        """
        punctuation = self.info.rules.punctuation
        greedy = GreedyDecoder(self.info.vocabulary, self.frame_s, -start_s, pause_s, punctuation)
        words = greedy.decode_frames(log_probs, duration_s, is_last=True)
        if not words or not (beam_search := self._get_beam_search(language)):
            return words
        merged = beam_search.merge_labels(log_probs, pause_s / self.frame_s)
        labels, spellings = beam_search.find_best_labels(merged, self.hotwords, self.hotword_weight)
        vocabulary, merged, path = beam_search.align_labels(labels, log_probs, merged)
        path_decoder = GreedyDecoder(vocabulary, self.frame_s, -start_s, punctuation=punctuation)
        words = path_decoder.decode_frames(merged, duration_s, is_last=True, path=path)
        return capitalize_words(words, spellings, punctuation) if spellings else words

    def _get_language_model(self, language: str | None) -> LanguageModel | None:
        models = self.language_models
        if language is None and not self.info.languages and len(models) == 1:
            return next(iter(models.values()))
        return models.get(language or UNDETERMINED) or models.get(UNDETERMINED)

    def _get_beam_search(self, language: str | None) -> "_BeamSearch | None":
        if not (model := self._get_language_model(language)) and not self.hotwords:
            return None
        if language not in self._beam_searches:
            text_language = model.language if model and not language else language
            self._beam_searches[language] = _BeamSearch(self.info, text_language, model)
        return self._beam_searches[language]


class _BeamSearch:
    """Searches over normalised tokens: labels that the text policy folds together, such as ↄ and ɔ, share a column.

    Under any policy the search is unformatted: a capital shares its letter's column, and a mark that of the space. One
    language model therefore serves every policy, and its counts are not divided among `neno`, `Neno` and `neno,`.
    """

    def __init__(self, info: ModelInfo, language: str | None, model: LanguageModel | None) -> None:
        info.vocabulary.require_characters("Decoding with a language model or hotwords")
        self.rules, self.language = info.rules, language
        labels_by_token: dict[str, list[int]] = defaultdict(list, {"": [], " ": []})
        folds, marks = info.rules.get_orthography(language).folds, set(info.rules.punctuation)
        for label, text in enumerate(info.vocabulary.token_texts):
            labels_by_token[" " if text in marks else info.rules.clean_text(text).translate(folds)].append(label)
        self.column_labels, tokens = list(labels_by_token.values()), list(labels_by_token)
        self.vocabulary = Vocabulary(tuple(tokens), blank_token="", unknown_token="", delimiter=" ")
        self.token_pattern = re.compile("|".join(map(re.escape, sorted(filter(None, tokens), key=len, reverse=True))))
        self.restorer = (
            FormattingRestorer(info.vocabulary, self.vocabulary, self.column_labels, info.rules.punctuation)
            if info.rules.keeps_formatting
            else None
        )
        self.decoder = _load_beam_decoder(tokens, model)
        self.lock = threading.Lock()  # The library does not document that a decoder is thread-safe.
        self.last_hotwords: Sequence[str] = ()
        self.normalized_hotwords: list[str] = []
        self.hotword_spellings: dict[str, str] = {}

    def normalize_hotwords(self, hotwords: Sequence[str]) -> list[str]:
        """The normalised words of those hotwords that can be tokenized."""
        texts = (self.rules.unformatted.normalize(hotword, self.language) for hotword in hotwords)
        return [word for text in texts if not self.token_pattern.sub("", text) for word in text.split()]

    def merge_labels(self, log_probs: np.ndarray, pause_frames: float) -> np.ndarray:
        """Sum the probabilities of each column's labels, and force a space into each pause over `pause_frames`."""
        merged = np.stack([np.logaddexp.reduce(log_probs[:, labels], axis=1) for labels in self.column_labels], axis=1)
        token_indices = np.flatnonzero(merged.argmax(axis=1) > _SPACE_COLUMN)
        for index in np.flatnonzero(np.diff(token_indices) > pause_frames):
            pause = merged[token_indices[index] + 1 : token_indices[index + 1]]
            pause[pause[:, _SPACE_COLUMN].argmax()] = np.where(np.arange(pause.shape[1]) == _SPACE_COLUMN, 0.0, -np.inf)
        return merged.clip(min=-100.0)

    def find_best_labels(
        self, merged: np.ndarray, hotwords: Sequence[str], weight: float
    ) -> tuple[list[int], dict[str, str]]:
        """Run beam search, and return the columns of its best hypothesis, and the spellings of capitalized hotwords."""
        with self.lock:
            if self.last_hotwords != hotwords:
                self.last_hotwords, self.normalized_hotwords = hotwords, self.normalize_hotwords(hotwords)
                self.hotword_spellings = get_capitalized_hotwords(hotwords, self.rules, self.language)
            text = self.decoder.decode(
                merged, BEAM_WIDTH, BEAM_PRUNE_LOG_PROB, MIN_TOKEN_LOG_PROB, self.normalized_hotwords, weight
            )
            return [self.vocabulary.ids[token] for token in self.token_pattern.findall(text)], self.hotword_spellings

    def align_labels(
        self, labels: Sequence[int], log_probs: np.ndarray, merged: np.ndarray
    ) -> tuple[Vocabulary, np.ndarray, np.ndarray | None]:
        """Force-align `labels`. Returns a vocabulary, its log-probabilities, and a label for each frame if they fit."""
        if not self.restorer:
            return self.vocabulary, merged, forced_align(merged, labels, _BLANK_COLUMN)
        path = forced_align(self.restorer.merge_marks_into_blank(log_probs, merged), labels, _BLANK_COLUMN)
        path = merged.argmax(axis=1) if path is None else path
        return self.restorer.vocabulary, *self.restorer.restore_path(log_probs, merged, path)


def require_beam_decoder() -> None:
    """Raise DondoError if the optional beam search package is not installed."""
    require_package("ctc-beam-decoder", "Decoding with a language model or hotwords")


def _load_beam_decoder(tokens: list[str], model: LanguageModel | None) -> Any:
    require_beam_decoder()
    from ctc_beam_decoder import build_ctcdecoder

    if not model:
        return build_ctcdecoder(tokens)
    try:
        with model.open_lowercase() as (path, unigrams), _STDERR_LOCK, _suppress_stderr():
            return build_ctcdecoder(tokens, path, unigrams, *model.weights)
    except (ValueError, OSError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise DondoError(f"Cannot load the language model {model.path}: {cause} Build it with `dondo lm`.") from None


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """At every load, KenLM's C++ code prints a progress bar and recommends a tool that is not installed."""
    saved_descriptor = os.dup(2)
    try:
        with Path(os.devnull).open("w") as devnull:
            os.dup2(devnull.fileno(), 2)
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
