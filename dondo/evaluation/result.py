"""The result of an evaluation, and the files that can be written from it."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dondo.data.utterance import Utterance
from dondo.escaping import escape_control_characters
from dondo.evaluation.comparison import Comparison
from dondo.evaluation.metrics import EditCounts
from dondo.evaluation.report import Report, ScoredRow, Scores
from dondo.files import write_json_lines
from dondo.outputs import writing_output

if TYPE_CHECKING:
    from dondo.evaluation.streaming import StreamingReport

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class EvaluationResult:
    """The offline scores of a model, and its scores on the same rows under each other condition requested.

    Error rates are percentages. The properties, such as `wer`, `word_edits` and `rows`, are those of `report`.

    Attributes:
        report: Offline scores on the clean audio.
        streaming: Scores and latencies by chunk size in ms.
        noise: Scores by signal-to-noise ratio in dB.
        prefixes: Scores by prefix length, if several were compared. The first is `report`.
        other: The scores of the system given as `against`.
        difference: `report` minus `other`, with paired bootstrap intervals.
        decoding: Language model weights and the hotword count. Empty if decoding was greedy or is unknown.
    """

    report: Report
    streaming: dict[int, "StreamingReport"] = field(default_factory=dict)
    noise: dict[int, Report] = field(default_factory=dict)
    prefixes: dict[int, Report] = field(default_factory=dict)
    other: Report | None = None
    difference: Comparison | None = None
    decoding: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return (
            f"EvaluationResult(wer={self.wer:.2f}, cer={self.cer:.2f}, ns_cer={self.ns_cer:.2f}, "
            f"rows=<{len(self.rows)} rows>, languages={list(self.languages)})"
        )

    @property
    def wer(self) -> float:
        """The word error rate, pooled over all rows."""
        return self.report.pooled.wer

    @property
    def cer(self) -> float:
        """The character error rate, pooled over all rows."""
        return self.report.pooled.cer

    @property
    def ns_cer(self) -> float:
        """The character error rate with spaces removed, pooled over all rows."""
        return self.report.pooled.ns_cer

    @property
    def word_edits(self) -> EditCounts:
        """The word substitutions, deletions and insertions in all rows."""
        return self.report.pooled.word_edits

    @property
    def character_edits(self) -> EditCounts:
        """The character substitutions, deletions and insertions in all rows, spaces included."""
        return self.report.pooled.character_edits

    @property
    def standard(self) -> "EvaluationResult | None":
        """The same evaluation without capitals and punctuation. None unless the text policy keeps them."""
        if not self.report.standard:
            return None

        def get_standard(report: Report) -> Report:
            return report.standard or report

        return EvaluationResult(
            self.report.standard,
            {ms: replace(entry, scores=get_standard(entry.scores)) for ms, entry in self.streaming.items()},
            {snr_db: get_standard(report) for snr_db, report in self.noise.items()},
            {frames: get_standard(report) for frames, report in self.prefixes.items()},
            self.other and self.other.standard,
            self.difference and self.difference.standard,
            self.decoding,
        )

    @property
    def waxal_score(self) -> float | None:
        """The WAXAL challenge's score, of which 1 is best. None unless the policy keeps capitals or punctuation."""
        return self.report.waxal_score

    @property
    def rows(self) -> Sequence[ScoredRow]:
        """Each row's normalised reference, hypothesis and error counts, in corpus order."""
        return self.report.rows

    @property
    def languages(self) -> dict[str, Scores]:
        """Scores by language code."""
        return self.report.languages

    @property
    def macro(self) -> Scores:
        """The unweighted mean over languages."""
        return self.report.macro

    @property
    def failed(self) -> list[ScoredRow]:
        """The rows scored as empty hypotheses, such as unreadable audio, under the condition that has most."""
        return max((report.failed for report in self.get_labelled_reports().values()), key=len)

    def with_other(self, other_rows: Sequence[ScoredRow]) -> "EvaluationResult":
        """Return a copy that is compared with another system's rows."""
        other = Report.from_rows(other_rows, self.report.policy)
        return replace(self, other=other, difference=Comparison.from_reports(self.report, other))

    def get_labelled_reports(self) -> dict[str, Report]:
        """Return every report under the label of its condition, `report` first."""
        by_prefix = {f"with prefix {frames}": report for frames, report in self.prefixes.items()}
        return (
            (by_prefix or {"offline" if self.streaming else "": self.report})
            | {f"at {snr_db} dB": report for snr_db, report in self.noise.items()}
            | {f"at {chunk_ms} ms": streaming.scores for chunk_ms, streaming in self.streaming.items()}
            | ({"(other system)": self.other} if self.other else {})
        )

    def compare_prefixes(self) -> dict[int, Comparison]:
        """Compare each later prefix length with the first."""
        return {
            frames: Comparison.from_reports(report, self.report) for frames, report in list(self.prefixes.items())[1:]
        }

    def as_json(self) -> dict[str, Any]:
        """Return what `dondo eval --json` prints."""
        differences = {
            frames: {"difference": comparison.as_json()} for frames, comparison in self.compare_prefixes().items()
        }
        sections = {
            "decoding": self.decoding,
            "streaming": [streaming.as_json() for streaming in self.streaming.values()],
            "noise": [{"snr_db": snr_db, **report.as_json()} for snr_db, report in self.noise.items()],
            "prefixes": [
                {"prefix_frames": frames, **report.as_json(), **differences.get(frames, {})}
                for frames, report in self.prefixes.items()
            ],
            "other": self.other and self.other.as_json(),
            "difference": self.difference and self.difference.as_json(),
        }
        return self.report.as_json() | {name: section for name, section in sections.items() if section}

    def generate_row_records(self) -> Iterator[dict[str, Any]]:
        """Yield the lines of `dondo eval --output`: each row, with its hypothesis under every other condition."""
        reports = (
            {f"{chunk_ms}ms": streaming.scores for chunk_ms, streaming in self.streaming.items()}
            | {f"{snr_db}db": report for snr_db, report in self.noise.items()}
            | {f"prefix{frames}": report for frames, report in self.prefixes.items()}
            | ({"other": self.other} if self.other else {})
        )
        for index, row in enumerate(self.rows):
            hypotheses = {f"hypothesis_{name}": report.rows[index].hypothesis for name, report in reports.items()}
            yield row.as_json() | hypotheses


def log_excluded_rows(result: EvaluationResult, listed_by: str) -> None:
    """Warn of the rows that are not in the scores. `listed_by` names where the user finds them."""
    for reason, count in Counter(row.left_out for row in result.report.excluded).items():
        log.warning("Excluded from the scores: %d rows (%s). %s lists them.", count, reason, listed_by)


def describe_failed_rows(result: EvaluationResult, listed_by: str) -> str | None:
    """Return a message about the rows that were scored as empty hypotheses, or None if there are none."""
    if not (failed := result.failed):
        return None
    first = escape_control_characters(f"{failed[0].id}: {failed[0].problem}")
    return f"{len(failed)} rows were scored as empty hypotheses; {listed_by} lists them. The first is {first}"


def write_outputs(
    result: EvaluationResult,
    utterances: Sequence[Utterance],
    title: str,
    *,
    output: Path | None,
    html: Path | None,
    plot: Path | None = None,
    overwrite: bool,
) -> None:
    """Write the requested files. One that cannot be written does not prevent the others.

    Args:
        result: The scores.
        utterances: The corpus row of each of `result.rows`, for the HTML report's groups.
        title: The HTML report's title.
        output: A JSON Lines file for the rows.
        html: A file for the HTML report.
        plot: A file for the plot of error rate against latency.
        overwrite: Whether to replace a file that dondo did not write, or that was edited since.
    """

    def write_rows(path: Path) -> None:
        with writing_output(path, overwrite):
            write_json_lines(path, result.generate_row_records())

    def write_plot(path: Path) -> None:
        from dondo.evaluation.plot import plot_latency

        with writing_output(path, overwrite):
            plot_latency(result.report, list(result.streaming.values()), path)

    def write_html(path: Path) -> None:
        from dondo.evaluation.report_page import write_report_page

        with writing_output(path, overwrite):
            write_report_page(path, title, result.get_labelled_reports(), utterances, result.difference)

    with ExitStack() as stack:  # Runs every callback, last first, even if one raises.
        for write, path in ((write_html, html), (write_plot, plot), (write_rows, output)):
            if path:
                stack.callback(write, path)
