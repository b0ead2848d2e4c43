"""Scored rows, and their error rates per language, pooled and macro-averaged."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from dondo.data.utterance import Utterance
from dondo.errors import DondoError
from dondo.evaluation.metrics import (
    BOOTSTRAP_RESAMPLES,
    METRICS,
    EditCounts,
    bootstrap_totals,
    compute_error_rates,
    compute_waxal_score,
    count_errors,
    get_edit_counts,
)
from dondo.text.languages import UNDETERMINED
from dondo.text.normalizer import TextRules

MAX_ROW_CHARACTERS = 150_000  # About three hours of speech. Edit distance takes time quadratic in the length.
_JSON_FIELDS = ("id", "language", "reference", "hypothesis", "problem", "left_out", "identified")


def require_references(texts: Iterable[str | None]) -> None:
    """Raise `DondoError` if every reference is missing or empty."""
    if not any(texts):
        raise DondoError("No row has a transcript to score against. Name its column, or use `dondo transcribe`.")


def require_scorable_lengths(rows: Iterable[Utterance], hypothesis: str = "") -> None:
    """Raise `DondoError` if a reference, or `hypothesis`, exceeds `MAX_ROW_CHARACTERS`."""
    for row in rows:
        if (length := max(len(row.text or ""), len(hypothesis))) > MAX_ROW_CHARACTERS:
            raise DondoError(
                f"The reference or hypothesis of {row.source_location} has {length:,} characters, "
                "and the limit for scoring one "
                f"row is {MAX_ROW_CHARACTERS:,}. Split the recording into several rows."
            )


class _HasEditCounts:
    counts: np.ndarray  # In the layout of `count_errors`.

    @property
    def word_edits(self) -> EditCounts:
        return get_edit_counts(self.counts, "wer")

    @property
    def character_edits(self) -> EditCounts:
        return get_edit_counts(self.counts, "cer")

    def _edits_as_json(self) -> dict[str, dict[str, int]]:
        return {"word_edits": self.word_edits._asdict(), "character_edits": self.character_edits._asdict()}


@dataclass(frozen=True)
class ScoredRow(_HasEditCounts):
    """One row's normalised reference and hypothesis, and their edit counts."""

    id: str
    language: str
    reference: str
    hypothesis: str
    counts: np.ndarray = field(compare=False)
    problem: str | None = None  # Why there is no hypothesis. The row is scored as an empty hypothesis.
    left_out: str | None = None  # Why the row is excluded from the scores.
    identified: str | None = None  # The predicted language, if the model was given none.
    duration_s: float | None = None
    policy: str = field(default="", compare=False)  # Empty for a row that was read from JSON.
    standard: "ScoredRow | None" = None  # The row without capitals and punctuation, if its policy keeps them.

    @classmethod
    def from_utterance(
        cls, utterance: Utterance, hypothesis: str, rules: TextRules, problem: str | None = None
    ) -> "ScoredRow":
        """Normalise the utterance's text and `hypothesis` under `rules`, and count the errors."""
        require_scorable_lengths([utterance], hypothesis)
        language, text = utterance.language, utterance.text
        standard = (
            cls.from_utterance(utterance, hypothesis, rules.unformatted, problem) if rules.keeps_formatting else None
        )
        reference, hypothesis = rules.normalize(text or "", language), rules.normalize(hypothesis, language)
        left_out = "no transcript" if text is None else rules.find_exclusion_reason(text, reference, language)
        counts = count_errors(reference, hypothesis)
        return cls(
            utterance.id,
            language,
            reference,
            hypothesis,
            counts,
            problem,
            left_out,
            policy=rules.policy,
            standard=standard,
        )

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "ScoredRow":
        counts = count_errors(record["reference"], record["hypothesis"])
        return cls(counts=counts, **{name: record.get(name) for name in _JSON_FIELDS})  # type: ignore[arg-type]

    def as_json(self) -> dict[str, Any]:
        record = {name: value for name in _JSON_FIELDS if (value := getattr(self, name)) is not None}
        record |= self._counts_as_json()
        if standard := self.standard:
            texts = {"reference": standard.reference, "hypothesis": standard.hypothesis}
            record["standard"] = texts | standard._counts_as_json()
        return record

    def _counts_as_json(self) -> dict[str, Any]:
        if self.left_out:
            return {}
        count_keys = ("word_errors", "words", "character_errors", "characters")
        return dict(zip(count_keys, self.counts[:2, :2].ravel().tolist(), strict=True)) | self._edits_as_json()


@dataclass(frozen=True)
class Scores(_HasEditCounts):
    """The error rates of a set of rows in percent, and their edit counts."""

    row_count: int
    word_count: int
    samples: np.ndarray  # [1 + resamples, metric]: the observed rates, then bootstrap replicates.
    counts: np.ndarray  # Summed over the rows, for a macro average too.

    def __repr__(self) -> str:
        return f"Scores(wer={self.wer:.2f}, cer={self.cer:.2f}, ns_cer={self.ns_cer:.2f}, row_count={self.row_count})"

    @property
    def wer(self) -> float:
        return self.get_error_rates()["wer"]

    @property
    def cer(self) -> float:
        return self.get_error_rates()["cer"]

    @property
    def ns_cer(self) -> float:
        return self.get_error_rates()["ns_cer"]

    def get_error_rates(self) -> dict[str, float]:
        """Return the error rates by metric."""
        return dict(zip(METRICS, self.samples[0].round(4).tolist(), strict=True))

    def compute_intervals(self) -> dict[str, list[float]]:
        """Return the 95% percentile bootstrap intervals by metric."""
        bounds = np.percentile(self.samples[1:], [2.5, 97.5], axis=0)
        return dict(zip(METRICS, bounds.T.round(2).tolist(), strict=True))

    def as_json(self) -> dict[str, Any]:
        return {
            **self.get_error_rates(),
            "intervals": self.compute_intervals(),
            "rows": self.row_count,
            "words": self.word_count,
            **self._edits_as_json(),
        }


@dataclass(frozen=True)
class LanguageIdScores:
    confusion: dict[str, Counter[str]]  # Row counts by reference language, then by predicted language.

    @property
    def accuracy(self) -> float:
        correct_count = sum(predictions[code] for code, predictions in self.confusion.items())
        return round(100 * correct_count / sum(predictions.total() for predictions in self.confusion.values()), 2)

    @property
    def labels(self) -> list[str]:
        """The columns of the confusion matrix."""
        return sorted(set(self.confusion).union(*self.confusion.values()))


@dataclass(frozen=True)
class ScoreTable:
    """Scores pooled over rows, macro-averaged over languages, and per language."""

    pooled: Scores
    macro: Scores
    languages: dict[str, Scores]
    # The scores without capitals and punctuation, if the text policy keeps them.
    standard: "Self | None" = field(default=None, kw_only=True, repr=False)

    def get_table_rows(self) -> dict[str, Scores]:
        """Return the scores to display: each language, then pooled and macro if there are several."""
        return self.languages | ({"pooled": self.pooled, "macro": self.macro} if len(self.languages) > 1 else {})

    def as_json(self) -> dict[str, Any]:
        languages = {code: scores.as_json() for code, scores in self.languages.items()}
        return {**self.pooled.as_json(), "macro": self.macro.as_json(), "languages": languages}


@dataclass(frozen=True)
class Report(ScoreTable):
    """One system's scores under one condition, with the rows that they come from."""

    policy: str
    rows: Sequence[ScoredRow] = field(repr=False)

    @classmethod
    def from_rows(cls, rows: Sequence[ScoredRow], policy: str, resamples: int = BOOTSTRAP_RESAMPLES) -> "Report":
        """Aggregate `rows`, which were normalised under `policy`. With `resamples=0` there are no intervals.

        Raises:
            DondoError: No row has a reference.
        """
        if not any(row.reference and not row.left_out for row in rows):
            reasons = Counter(row.left_out or "no words after normalisation" for row in rows)
            raise DondoError(
                "No row has a transcript to score against: "
                f"{', '.join(f'{count} rows ({reason})' for reason, count in reasons.most_common())}. "
                "Name the transcript column with --column text=NAME, or choose another --policy."
            )
        counts = defaultdict(list)
        for row in rows:
            if not row.left_out:
                counts[row.language].append(row.counts)
        # The bootstrap is stratified by language, so that every resample has every language.
        totals = {
            code: bootstrap_totals(np.stack(counts[code]), resamples, np.random.default_rng(list(code.encode())))
            for code in sorted(counts)
        }
        languages = {
            code: Scores(len(counts[code]), int(total[0, 0, 1]), compute_error_rates(total), total[0])
            for code, total in totals.items()
        }
        row_count = sum(scores.row_count for scores in languages.values())
        word_count = sum(scores.word_count for scores in languages.values())
        pooled_totals = np.sum(list(totals.values()), axis=0)
        pooled = Scores(row_count, word_count, compute_error_rates(pooled_totals), pooled_totals[0])
        macro = Scores(
            row_count,
            word_count,
            np.mean([scores.samples for scores in languages.values() if scores.word_count], axis=0),
            pooled.counts,
        )
        standard_rows = [row.standard for row in rows if row.standard]
        standard = cls.from_rows(standard_rows, standard_rows[0].policy, resamples) if standard_rows else None
        return cls(pooled, macro, languages, policy, rows, standard=standard)

    @cached_property
    def waxal_score(self) -> float | None:
        """The WAXAL challenge's score, of which 1 is best. None unless the policy keeps capitals or punctuation."""
        if not self.standard:
            return None
        pairs = [(row.reference, row.hypothesis) for row in self.rows if not row.left_out]
        return compute_waxal_score(pairs, self.pooled.cer)

    @property
    def failed(self) -> list[ScoredRow]:
        """The rows scored as empty hypotheses."""
        return [row for row in self.rows if row.problem]

    @property
    def excluded(self) -> list[ScoredRow]:
        """The rows that have no reference, or that the text policy excludes."""
        return [row for row in self.rows if row.left_out]

    @property
    def language_id(self) -> LanguageIdScores | None:
        """Language ID scores on the labelled rows, if it ran. A row without a prediction counts as an error."""
        labelled = [row for row in self.rows if row.language != UNDETERMINED]
        if not any(row.identified for row in labelled):
            return None
        confusion: dict[str, Counter[str]] = defaultdict(Counter)
        for row in labelled:
            confusion[row.language][row.identified or UNDETERMINED] += 1
        return LanguageIdScores(dict(sorted(confusion.items())))

    def scores_as_json(self) -> dict[str, Any]:
        """Return the scores under both policies, with no transcripts or row ids."""
        if not self.standard:
            return super().as_json()
        standard = self.standard.scores_as_json() | {"policy": self.standard.policy}
        return super().as_json() | {"standard": standard, "waxal_score": self.waxal_score}

    def as_json(self) -> dict[str, Any]:
        language_id = self.language_id
        language_id_json = (
            {"accuracy": language_id.accuracy, "confusion": language_id.confusion} if language_id else None
        )
        return {
            **self.scores_as_json(),
            **({"language_id": language_id_json} if language_id_json else {}),
            "policy": self.policy,
            "failed": [{"id": row.id, "problem": row.problem} for row in self.failed],
            "left_out": [{"id": row.id, "reason": row.left_out} for row in self.excluded],
        }
