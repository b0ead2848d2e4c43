"""The results of a finished study, computed from the dev scores of its runs."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dondo.ablation.study import Study
from dondo.artifacts.run import DEV_ROWS_FILE, RunRecord, read_run_record
from dondo.errors import DondoError
from dondo.evaluation.comparison import Comparison, pair_rows
from dondo.evaluation.metrics import METRICS
from dondo.evaluation.report import ScoredRow
from dondo.files import read_text
from dondo.training.recipe.schema import Recipe


@dataclass(frozen=True)
class StageScores:
    """The dev error rates of a stage's best checkpoint, averaged over seeds. The field names are JSON keys."""

    name: str
    steps: int  # Cumulative from the start of the run, summed over the models of a per-language arm.
    languages: dict[str, dict[str, float]]

    def average_languages(self, metric: str) -> float:
        return statistics.fmean(rates[metric] for rates in self.languages.values())


@dataclass(frozen=True)
class ArmResults:
    """The run records and scored dev rows of one arm."""

    records: dict[int, list[RunRecord]]  # By seed.
    rows: dict[int, list[ScoredRow]]  # By seed.

    @classmethod
    def from_recipes(cls, recipes_by_seed: dict[int, list[Recipe]]) -> "ArmResults":
        records, rows = {}, {}
        for seed, recipes in recipes_by_seed.items():
            directories = [Path(recipe.output).expanduser() for recipe in recipes]
            records[seed] = [read_run_record(directory) for directory in directories]
            rows[seed] = [row for directory in directories for row in _read_scored_rows(directory / DEV_ROWS_FILE)]
        return cls(records, rows)

    @property
    def all_records(self) -> list[RunRecord]:
        return list(chain.from_iterable(self.records.values()))

    @property
    def stages(self) -> list[StageScores]:
        records = self.all_records
        stage_scores = []
        for index, stage in enumerate(records[0].stages):
            rates_by_language = defaultdict(list)
            for record in records:
                for code, rates in record.stages[index].best.languages.items():
                    rates_by_language[code].append(rates)
            means = {
                code: {name: round(statistics.fmean(rates[name] for rates in seed_rates), 4) for name in METRICS}
                for code, seed_rates in sorted(rates_by_language.items())
            }
            steps = sum(past.step for record in records for past in record.stages[: index + 1]) / len(self.records)
            stage_scores.append(StageScores(stage.name, round(steps), means))
        return stage_scores

    @property
    def pooled_rows(self) -> list[ScoredRow]:
        """Each dev row once, with its error counts and reference length summed over seeds."""
        return [
            replace(seed_rows[0], counts=np.sum([row.counts for row in seed_rows], axis=0))
            for seed_rows in pair_rows(list(self.rows.values()))
        ]


@dataclass(frozen=True)
class ArmDifference:
    """An arm minus the control. The interval covers the sampling of dev rows; `by_seed` shows training variance."""

    overall: Comparison
    by_seed: dict[int, dict[str, float]]


@dataclass(frozen=True)
class StudyResults:
    """Every arm's scores, and their differences from the control."""

    name: str
    control: str
    metric: str
    arms: dict[str, ArmResults]
    differences: dict[str, ArmDifference]  # An arm that shares no dev row with the control has none.

    @classmethod
    def from_study(cls, study: Study) -> "StudyResults":
        arms = {name: ArmResults.from_recipes(recipes) for name, recipes in study.arms.items()}
        control = arms[study.control]
        differences = {
            name: ArmDifference(
                Comparison.from_rows(arm.pooled_rows, control.pooled_rows),
                {
                    seed: Comparison.from_rows(arm.rows[seed], control.rows[seed]).macro.get_error_rates()
                    for seed in study.seeds
                },
            )
            for name, arm in arms.items()
            if arm is not control and pair_rows([arm.pooled_rows, control.pooled_rows])
        }
        metric = study.arms[study.control][study.seeds[0]][0].select_by
        return cls(study.directory.name, study.control, metric, arms, differences)

    @property
    def seeds(self) -> Sequence[int]:
        return list(self.arms[self.control].records)

    def to_json(self) -> dict[str, Any]:
        arms: dict[str, Any] = {name: {"stages": list(map(vars, arm.stages))} for name, arm in self.arms.items()}
        for name, difference in self.differences.items():
            arms[name] |= {"difference": difference.overall.as_json(), "difference_by_seed": difference.by_seed}
        return {"study": self.name, "split": "dev", "control": self.control, "seeds": self.seeds, "arms": arms}


def _read_scored_rows(path: Path) -> list[ScoredRow]:
    try:
        return [ScoredRow.from_json(json.loads(line)) for line in read_text(path).split("\n") if line]
    except (ValueError, KeyError):
        raise DondoError(f"{path} is corrupt. Delete {path.parent} and run the study again.") from None
