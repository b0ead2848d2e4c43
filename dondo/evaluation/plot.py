"""The plot of error rate against streaming latency."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from dondo.errors import DondoError
from dondo.evaluation.report import Report
from dondo.evaluation.streaming import StreamingReport
from dondo.files import atomic_write

PLOT_FORMATS = ("png", "svg", "pdf")


def get_plot_format(path: Path) -> str:
    """Return the image format that the suffix of `path` names, or raise `DondoError`."""
    if (image_format := path.suffix.lower().removeprefix(".")) not in PLOT_FORMATS:
        raise DondoError(f"--plot {path} has an unsupported suffix. Use one of: {', '.join(PLOT_FORMATS)}.")
    return image_format


def plot_latency(offline: Report, streaming: Sequence[StreamingReport], path: Path) -> None:
    """Plot WER and CER against the median word delay, or against chunk size if a delay is unknown."""
    # The delay is unknown if no streamed word matches the offline transcript.
    delays = [report.word_delay_ms["p50"] for report in streaming]
    measured = [delay for delay in delays if delay is not None]
    has_delays = len(measured) == len(delays)
    positions = measured if has_delays else [report.chunk_ms for report in streaming]
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2), ("wer", "cer"), strict=True):
        rates = [report.scores.pooled.get_error_rates()[metric] for report in streaming]
        low, high = zip(*(report.scores.pooled.compute_intervals()[metric] for report in streaming), strict=True)
        axes.vlines(positions, low, high, alpha=0.35)
        axes.plot(positions, rates, marker="o", label="streaming, by chunk size")
        for report, position, rate in zip(streaming, positions, rates, strict=True):
            axes.annotate(f"{report.chunk_ms}", (position, rate), xytext=(4, 5), textcoords="offset points", fontsize=8)
        axes.axhline(offline.pooled.get_error_rates()[metric], color="grey", linestyle="--", label="offline")
        axes.set(xlabel="Median word delay (ms)" if has_delays else "Chunk (ms)", ylabel=f"{metric.upper()} (%)")
        axes.margins(x=0.12)
        axes.set_ylim(bottom=0)
    axes.legend(loc="lower right")
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format=get_plot_format(path), dpi=110)
