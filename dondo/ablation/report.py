"""The report of a study: result tables and learning curves."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from dondo.ablation.results import StudyResults
from dondo.artifacts.run import RunRecord
from dondo.escaping import escape_markdown
from dondo.files import atomic_write, write_json, write_text

MAX_SMOOTHING_WINDOW = 5  # In log entries, for the moving average of the training loss.


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    text_columns: int  # The number of leading columns that are left-aligned.


def write_report(results: StudyResults, directory: Path) -> None:
    """Write `results.json`, `report.md` and `curves.png` to `directory`."""
    write_json(directory / "results.json", results.to_json())
    sections = [f"## {escape_markdown(table.title)}\n\n{_render_markdown(table)}" for table in build_tables(results)]
    title = f"# {escape_markdown(results.name)}"
    write_text(directory / "report.md", "\n\n".join([title, *sections, "![Learning curves](curves.png)"]) + "\n")
    with atomic_write(directory / "curves.png") as temporary_path:
        _plot_curves(results).savefig(temporary_path, format="png", dpi=110)


def build_tables(results: StudyResults) -> Iterator[Table]:
    """Yield the WER and CER of every arm and stage, then each arm's difference from the control."""
    stages = [(name, stage) for name, arm in results.arms.items() for stage in arm.stages]
    codes = sorted({code for _, stage in stages for code in stage.languages})
    seeds = ", ".join(map(str, results.seeds))
    for metric in ("wer", "cer"):
        rows = [
            (
                name,
                stage.name,
                stage.steps,
                *(f"{stage.languages[code][metric]:.1f}" if code in stage.languages else "" for code in codes),
                f"{stage.average_languages(metric):.2f}",
            )
            for name, stage in stages
        ]
        yield Table(
            f"Dev {metric.upper()}, averaged over seeds {seeds}", ("arm", "stage", "steps", *codes, "mean"), rows, 2
        )
    difference_rows: list[Sequence[object]] = []
    for name in results.arms:
        if difference := results.differences.get(name):
            macro = difference.overall.macro
            cells = (
                "{:+.2f} ({:+.2f} to {:+.2f})".format(
                    macro.get_error_rates()[metric], *macro.compute_intervals()[metric]
                )
                for metric in ("wer", "cer")
            )
            by_seed = ", ".join(f"{rates[results.metric]:+.2f}" for rates in difference.by_seed.values())
            difference_rows.append((name, macro.row_count, *cells, by_seed))
        elif name != results.control:
            difference_rows.append((name, 0, "", "", "no dev row in common"))
    yield Table(
        f"Each arm minus {results.control}, averaged over languages, with 95% paired bootstrap intervals",
        ("arm", "rows", "WER", "CER", f"{results.metric.upper()} by seed"),
        difference_rows,
        1,
    )


def _render_markdown(table: Table) -> str:
    separator = ["---" if column < table.text_columns else "--:" for column in range(len(table.header))]
    header, *rows = ([escape_markdown(str(cell)) for cell in row] for row in (table.header, *table.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, separator, *rows))


def _plot_curves(results: StudyResults) -> Figure:
    """Plot the dev error rate and the training loss: one line for each run, one colour for each arm."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    dev_axes, loss_axes = figure.subplots(1, 2)
    handles = []
    for arm_index, arm in enumerate(results.arms.values()):
        style: dict[str, Any] = {"color": colormaps["tab10"](arm_index % 10), "linewidth": 1.2, "alpha": 0.8}
        for record in arm.all_records:
            scores, losses = _collect_curve_points(record, results.metric)
            (line,) = dev_axes.plot(*zip(*scores, strict=True), marker="o", markersize=3, **style)
            if losses:
                window = np.full(size := min(MAX_SMOOTHING_WINDOW, 1 + len(losses) // 10), 1 / size)
                loss_axes.plot(*(np.convolve(series, window, "valid") for series in zip(*losses, strict=True)), **style)
        handles.append(line)
    dev_axes.set(xlabel="Step", ylabel=f"Dev {results.metric.upper()} (%), macro average")
    loss_axes.set(xlabel="Step", ylabel="Training CTC loss")
    for text in loss_axes.legend(handles, list(results.arms), fontsize=8).get_texts():
        text.set_parse_math(False)
    return figure


def _collect_curve_points(record: RunRecord, metric: str) -> tuple[list[tuple[int, float]], list[tuple[float, float]]]:
    """Return the dev error rates and the CTC losses of a run, each paired with its cumulative step."""
    scores, losses = [], []
    for first_step, stage in zip(
        accumulate((stage.step for stage in record.stages), initial=0), record.stages, strict=False
    ):
        for evaluation in stage.evaluations:
            macro_average = float(np.mean([rates[metric] for rates in evaluation.languages.values()]))
            scores.append((first_step + evaluation.step, macro_average))
        losses += [(first_step + (entry["step"] or 0), loss) for entry in stage.log if (loss := entry.get("ctc"))]
    return scores, losses
