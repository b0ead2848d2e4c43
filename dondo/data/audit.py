"""Auditing a corpus: all checks, and summary statistics."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from dondo.data.audio_info import inspect_all_audio, inspect_all_recordings
from dondo.data.checks import RowLimits, check_across_rows, check_recording, check_rows
from dondo.data.findings import FINDING_KINDS, CheckedRow, get_drop_kinds, group_by_language
from dondo.data.overlap import mark_cross_row_conflicts, mark_duplicate_recordings, mark_shared_metadata
from dondo.data.utterance import SPLITS, Utterance
from dondo.text.normalizer import TextRules

MAX_EXAMPLES = 5
MAX_REPORTED_MISMATCHES = 20
MISMATCH_CER_THRESHOLD = 50.0
WRONG_TEXT_MEDIAN_FACTOR = 2
NO_SPLIT = "none"


@dataclass(frozen=True)
class TranscriptMismatch:
    """A row with a model's hypothesis for it, and the CER in percent against its transcript."""

    row: CheckedRow
    hypothesis: str
    cer: float


@dataclass
class Audit:
    """The checked rows of a corpus, with the policy name and the finding kinds that drop a row."""

    rows: list[CheckedRow]
    policy: str
    drop_kinds: tuple[str, ...]
    mismatches: list[TranscriptMismatch] = field(default_factory=list)  # By descending CER.

    @classmethod
    def from_utterances(
        cls,
        utterances: Sequence[Utterance],
        rules: TextRules,
        limits: RowLimits,
        *,
        keep: Collection[str] = (),
        workers: int | None = None,
        cache_directory: Path | None = None,
    ) -> "Audit":
        """Decode and check every row.

        Args:
            utterances: The rows of all splits.
            rules: The text policy.
            limits: The maximum duration and the model's subsampling factor.
            keep: Finding kinds that must not drop a row.
            workers: The number of decoding processes; by default, one per usable core.
            cache_directory: Where to cache decoding results.

        Raises:
            DondoError: If `keep` has a kind that is not optional.
        """
        drop_kinds = get_drop_kinds(keep)
        rows = check_rows(utterances, inspect_all_audio(utterances, workers, cache_directory), rules, limits)
        check_across_rows(rows)
        mark_shared_metadata(rows)
        return cls(rows, rules.policy, drop_kinds)

    @classmethod
    def from_recordings(
        cls, utterances: Sequence[Utterance], policy: str, *, keep: Collection[str] = (), workers: int | None = None
    ) -> "Audit":
        """Decode and check untranscribed audio of any duration. `keep` and `workers` are as for `from_utterances`."""
        drop_kinds = get_drop_kinds(keep)
        rows = list(map(check_recording, utterances, inspect_all_recordings(utterances, workers)))
        mark_cross_row_conflicts(rows)
        mark_duplicate_recordings([row for row in rows if "audio_overlap" not in row.findings])
        mark_shared_metadata(rows)
        return cls(rows, policy, drop_kinds)

    def add_mismatches(self, mismatches: Sequence[TranscriptMismatch]) -> None:
        """Store `mismatches` by descending CER, and add the findings `text_mismatch` and `wrong_text`."""
        self.mismatches = sorted(mismatches, key=lambda mismatch: -mismatch.cer)
        cers_by_language = defaultdict(list)
        for mismatch in mismatches:
            cers_by_language[mismatch.row.utterance.language].append(mismatch.cer)
        # Relative to the median, so that a model which is weak in a language does not drop its rows.
        thresholds = {code: WRONG_TEXT_MEDIAN_FACTOR * np.median(values) for code, values in cers_by_language.items()}
        for mismatch in self.mismatches:
            if mismatch.cer > MISMATCH_CER_THRESHOLD:
                findings = mismatch.row.findings
                findings["text_mismatch"] = f"CER {mismatch.cer:.0f}%; hypothesis: {mismatch.hypothesis}"
                if mismatch.cer > thresholds[mismatch.row.utterance.language]:
                    findings["wrong_text"] = findings["text_mismatch"]

    @cached_property
    def rows_by_kind(self) -> dict[str, list[CheckedRow]]:
        """The rows with each finding. The first rows of a kind are its examples."""
        groups = defaultdict(list)
        for row in self.rows:
            for kind in row.findings:
                groups[kind].append(row)
        return {kind: _sort_examples_first(groups[kind], kind) for kind in FINDING_KINDS if kind in groups}

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The report that `dondo audit --json` prints."""
        reasons = Counter(row.get_drop_reason(self.drop_kinds) for row in self.rows)
        return {
            "rows": len(self.rows),
            "kept": reasons[None],
            "dropped": {kind: reasons[kind] for kind in FINDING_KINDS if reasons[kind]},
            "hours": _sum_hours(self.rows),
            "policy": self.policy,
            "findings": {
                kind: {
                    "rows": len(rows),
                    "drops": kind in self.drop_kinds and any(row.get_drop_reason((kind,)) == kind for row in rows),
                    "meaning": FINDING_KINDS[kind].explanation,
                    "examples": [_describe_row(row) | {"detail": row.findings[kind]} for row in rows[:MAX_EXAMPLES]],
                }
                for kind, rows in self.rows_by_kind.items()
            },
            "languages": {
                code: {
                    split: self._summarize_split(list(split_rows))
                    for (_, split), split_rows in groupby(sorted(rows, key=_get_split_sort_key), _get_split_sort_key)
                }
                for code, rows in group_by_language(self.rows).items()
            },
            "suspects": [
                _describe_row(mismatch.row) | {"heard": mismatch.hypothesis, "cer": round(mismatch.cer, 1)}
                for mismatch in self.mismatches[:MAX_REPORTED_MISMATCHES]
            ],
        }

    def _summarize_split(self, rows: Sequence[CheckedRow]) -> dict[str, Any]:
        kept = [row for row in rows if not row.get_drop_reason(self.drop_kinds)]
        decoded = [row.audio_info for row in rows if not row.audio_info.error_kind]
        percentiles = np.percentile([audio_info.duration_s for audio_info in decoded] or [0], [0, 50, 95, 100])
        alphabet = Counter("".join(row.text for row in rows).replace(" ", ""))
        return {
            "rows": len(rows),
            "kept": len(kept),
            "hours": _sum_hours(rows),
            "kept_hours": _sum_hours(kept),
            "speakers": len({row.utterance.speaker for row in rows} - {None}),
            "duration_s": dict(zip(("min", "median", "p95", "max"), percentiles.round(2).tolist(), strict=True)),
            "sample_rates": dict(Counter(audio_info.sample_rate for audio_info in decoded).most_common()),
            "channels": dict(Counter(audio_info.channel_count for audio_info in decoded).most_common()),
            "alphabet": dict(sorted(alphabet.items())),
        }


def _sort_examples_first(rows: Sequence[CheckedRow], kind: str) -> list[CheckedRow]:
    """Move the first row with each distinct detail to the front, so that a frequent one does not hide the others."""
    first_rows: dict[str, CheckedRow] = {}
    for row in rows:
        first_rows.setdefault(row.findings[kind], row)
    return [*first_rows.values(), *(row for row in rows if first_rows[row.findings[kind]] is not row)]


def _describe_row(row: CheckedRow) -> dict[str, Any]:
    return {"source": row.utterance.source_location, "id": row.utterance.id, "text": row.utterance.text}


def _sum_hours(rows: Sequence[CheckedRow]) -> float:
    return round(sum(row.audio_info.duration_s for row in rows) / 3600, 4)


def _get_split_sort_key(row: CheckedRow) -> tuple[int, str]:
    split = row.utterance.split or NO_SPLIT
    return SPLITS.index(split) if split in SPLITS else len(SPLITS), split
