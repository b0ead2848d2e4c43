"""The self-contained HTML report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from dondo.data.utterance import Utterance
from dondo.evaluation.comparison import Comparison
from dondo.evaluation.error_analysis import align_words, count_confusions, score_groups
from dondo.evaluation.report import Report, ScoredRow
from dondo.html_pages import render_page

MAX_DISPLAYED_ROWS = 500
MAX_DISPLAYED_GROUPS = 50
MAX_DISPLAYED_CONFUSIONS = 20


def write_report_page(
    path: Path,
    title: str,
    reports: Mapping[str, Report],
    utterances: Sequence[Utterance],
    comparison: Comparison | None = None,
) -> None:
    """Write the scores of all `reports`, and the error analysis of the first, whose rows match `utterances`."""
    report = next(iter(reports.values()))
    scored = [pair for pair in zip(report.rows, utterances, strict=True) if not pair[0].left_out]
    rows = [row for row, _ in scored]
    pairs: list[tuple[ScoredRow, ScoredRow | None]] = list(
        comparison.pairs if comparison else ((row, None) for row in rows)
    )
    pairs.sort(key=lambda pair: -abs(pair[0].counts[0, 0] - (pair[1].counts[0, 0] if pair[1] else 0)))
    render_page(
        Path(__file__).with_suffix(".html"),
        path,
        {"align_words": align_words},
        title=title,
        report=report,
        reports=reports,
        standard_reports={label: entry.standard for label, entry in reports.items()},
        comparison=comparison,
        groups=score_groups(rows, [utterance for _, utterance in scored]),
        confusions={
            unit: counts.most_common(MAX_DISPLAYED_CONFUSIONS) for unit, counts in count_confusions(rows).items()
        },
        pairs=pairs[:MAX_DISPLAYED_ROWS],
        row_count=len(pairs),
        max_groups=MAX_DISPLAYED_GROUPS,
    )
