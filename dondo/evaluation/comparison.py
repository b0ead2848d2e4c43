"""The difference between two systems on the same rows, with paired bootstrap intervals."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dondo.errors import DondoError
from dondo.evaluation.report import Report, ScoredRow, Scores, ScoreTable


@dataclass(frozen=True)
class Comparison(ScoreTable):
    """The first system's error rates minus the second's. A negative value means that the first is better."""

    pairs: Sequence[tuple[ScoredRow, ScoredRow]] = field(repr=False)

    @classmethod
    def from_rows(cls, first: Sequence[ScoredRow], second: Sequence[ScoredRow]) -> "Comparison":
        """Compare two systems on the rows that both have.

        Raises:
            DondoError: They have no scored row in common.
        """
        pairs = [(first_row, second_row) for first_row, second_row in pair_rows([first, second])]
        if not pairs:
            raise DondoError("The two systems have no scored row in common. Score both on the same data.")
        # Bootstrap indices depend only on the language and its row count, so both reports resample the same rows.
        first_report, second_report = (Report.from_rows(rows, "") for rows in zip(*pairs, strict=True))
        return cls(
            _subtract_scores(first_report.pooled, second_report.pooled),
            _subtract_scores(first_report.macro, second_report.macro),
            {
                code: _subtract_scores(scores, second_report.languages[code])
                for code, scores in first_report.languages.items()
            },
            pairs,
        )

    @classmethod
    def from_reports(cls, first: Report, second: Report) -> "Comparison":
        """Compare two reports of one text policy, and their `standard` scores if they have them."""
        standard = cls.from_reports(first.standard, second.standard) if first.standard and second.standard else None
        return replace(cls.from_rows(first.rows, second.rows), standard=standard)

    def count_outcomes(self) -> dict[str, int]:
        """Count the rows in which the first system has fewer, equally many and more word errors."""
        signs = Counter(int(np.sign(first.counts[0, 0] - second.counts[0, 0])) for first, second in self.pairs)
        return {"better": signs[-1], "same": signs[0], "worse": signs[1]}

    def as_json(self) -> dict[str, Any]:
        standard = {"standard": self.standard.as_json()} if self.standard else {}
        return super().as_json() | self.count_outcomes() | standard


def pair_rows(systems: Sequence[Iterable[ScoredRow]]) -> list[tuple[ScoredRow, ...]]:
    """Join the systems' rows on id, language and reference. Omit excluded rows, and rows that a system lacks."""
    indexes = [_index_rows(rows) for rows in systems]
    return [tuple(index[key] for index in indexes) for key in indexes[0] if all(key in index for index in indexes)]


def _index_rows(rows: Iterable[ScoredRow]) -> dict[Hashable, ScoredRow]:
    occurrences: Counter[tuple[str, str, str]] = Counter()
    index: dict[Hashable, ScoredRow] = {}
    for row in rows:
        if not row.left_out:
            occurrences[key := (row.id, row.language, row.reference)] += 1
            index[key, occurrences[key]] = row
    return index


def _subtract_scores(first: Scores, second: Scores) -> Scores:
    return Scores(first.row_count, first.word_count, first.samples - second.samples, first.counts - second.counts)
