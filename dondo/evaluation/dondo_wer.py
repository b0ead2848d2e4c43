"""The scores of `dondo score` as a metric of the `evaluate` package: `evaluate.load(dondo.evaluation.METRIC_PATH)`.

`evaluate` copies this script to its cache, imports it from there, and names the metric after the class.
"""

import os
from collections.abc import Sequence

import datasets
import evaluate

from dondo.data.readers.columns import get_cell_text
from dondo.data.utterance import Utterance
from dondo.errors import DondoError
from dondo.evaluation.report import Report, ScoredRow
from dondo.text.languages import UNDETERMINED, resolve_language_code
from dondo.text.policy import STANDARD_POLICY, load_policy

_DESCRIPTION = "Word, character and no-space character error rates in percent, after dondo's text normalization."
_INPUTS_DESCRIPTION = """
Args:
    predictions: The hypotheses.
    references: The transcripts. A row with an empty one is not scored.
    language: A language code or name, or one for each row. Without it, only the shared text rules apply.
    policy: A text policy's name or YAML file. By default `standard`.

Returns:
    `wer`, `cer` and `ns_cer` in percent, pooled over all rows, and the counts `word_substitutions`, `word_deletions`,
    `word_insertions` and the same three for `character`. A policy that keeps capitals or punctuation adds
    `waxal_score`, and each of the others with the prefix `standard_`.
"""


class DondoWer(evaluate.Metric):
    """Normalized WER and CER."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=_DESCRIPTION,
            citation="",
            inputs_description=_INPUTS_DESCRIPTION,
            features=datasets.Features({name: datasets.Value("string") for name in ("predictions", "references")}),
        )

    def _compute(
        self,
        predictions: Sequence[str | None],
        references: Sequence[str | None],
        language: str | Sequence[str | None] | None = None,
        policy: str | os.PathLike[str] = STANDARD_POLICY,
    ) -> dict[str, float]:
        rules = load_policy(os.fspath(policy))
        languages = [language] * len(references) if language is None or isinstance(language, str) else language
        if len(languages) != len(references):
            raise DondoError(
                f"language has {len(languages)} entries for {len(references)} references. Give one, or one per row."
            )
        utterances = (
            Utterance(str(index), "", get_cell_text(reference), resolve_language_code(name or UNDETERMINED))
            for index, (reference, name) in enumerate(zip(references, languages, strict=True))
        )
        rows = [
            ScoredRow.from_utterance(utterance, prediction or "", rules)
            for utterance, prediction in zip(utterances, predictions, strict=True)
        ]
        report = Report.from_rows(rows, rules.policy, resamples=0)
        scores = _flatten_scores(report)
        if report.standard:
            scores |= {f"standard_{name}": value for name, value in _flatten_scores(report.standard).items()}
        return scores if report.waxal_score is None else scores | {"waxal_score": report.waxal_score}


def _flatten_scores(report: Report) -> dict[str, float]:
    """A flat dictionary of numbers, which a Trainer can log."""
    edits = {"word": report.pooled.word_edits, "character": report.pooled.character_edits}
    return report.pooled.get_error_rates() | {
        f"{unit}_{name}": count for unit, counts in edits.items() for name, count in counts._asdict().items()
    }
