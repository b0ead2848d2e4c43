"""Printing evaluation results, for `eval`, `score` and `demo`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dondo.cli.printing import print_json, print_table
from dondo.errors import DondoError

if TYPE_CHECKING:
    from dondo.evaluation.comparison import Comparison
    from dondo.evaluation.report import LanguageIdScores, Scores
    from dondo.evaluation.result import EvaluationResult
    from dondo.evaluation.streaming import StreamingReport

SCORE_COLUMNS = ("rows", "WER", "CER", "no-space CER")
EDIT_COLUMNS = ("word sub", "del", "ins", "char sub", "del", "ins")


def print_result(result: "EvaluationResult", *, as_json: bool = False) -> None:
    """Print the scores, as tables or as JSON.

    Raises:
        DondoError: After printing, if some rows were scored as empty hypotheses.
    """
    from dondo.evaluation.result import describe_failed_rows, log_excluded_rows

    if as_json:
        print_json(result.as_json())
    else:
        _print_tables(result)
    log_excluded_rows(result, "--json")
    if message := describe_failed_rows(result, "--json"):
        raise DondoError(message)


def _print_tables(result: "EvaluationResult") -> None:
    _print_error_rates(result)
    if standard := result.standard:
        print(f"WAXAL challenge score: {result.waxal_score:.4f}.\n\nWithout capitals and punctuation:")
        _print_error_rates(standard)
    if language_models := result.decoding.get("language_models"):
        print(f"With a language model for {', '.join(language_models)}.")
    if hotword_count := result.decoding.get("hotwords"):
        print(f"With {hotword_count} hotwords.")
    _print_edit_counts(result)
    for frames, difference in result.compare_prefixes().items():
        _print_difference(f"prefix {frames} minus prefix {next(iter(result.prefixes))}", difference)
    if result.difference:
        _print_difference("this minus the other system", result.difference)
    for label, report in result.get_labelled_reports().items():
        if language_id := report.language_id:
            _print_language_id(label, language_id)
    if result.streaming:
        _print_latency(list(result.streaming.values()))


def _list_table_rows(result: "EvaluationResult") -> list[tuple[str, str, "Scores"]]:
    """Return the language, the label and the scores of each table row."""
    return [
        (name, f"{name} {label}".strip(), scores)
        for label, report in result.get_labelled_reports().items()
        for name, scores in report.get_table_rows().items()
    ]


def _print_error_rates(result: "EvaluationResult") -> None:
    print_table(("language", *SCORE_COLUMNS), (_format_row(*row[1:]) for row in _list_table_rows(result)))
    print(f"In percent, with 95% bootstrap intervals. Text policy: {result.report.policy}.")


def _print_edit_counts(result: "EvaluationResult") -> None:
    """A table of its own, since that of the error rates already fills an 80-column terminal."""
    for variant in filter(None, (result, result.standard)):
        print()
        print_table(
            (f"errors, {variant.report.policy}", *EDIT_COLUMNS),
            (
                (label, *scores.word_edits, *scores.character_edits)
                for name, label, scores in _list_table_rows(variant)
                if name != "macro"
            ),
        )
    print("Substitutions, deletions and insertions, of words and of characters.")


def _print_difference(title: str, comparison: "Comparison") -> None:
    print()
    rows = (_format_row(name, scores, signed=True) for name, scores in comparison.get_table_rows().items())
    print_table((title, *SCORE_COLUMNS), rows)
    template = "Paired intervals. Rows by word errors: {better} better, {same} the same, {worse} worse."
    print(template.format_map(comparison.count_outcomes()))
    if comparison.standard:
        _print_difference("without capitals and punctuation", comparison.standard)


def _print_language_id(label: str, scores: "LanguageIdScores") -> None:
    print(f"\n{f'Language identification {label}'.strip()}: {scores.accuracy:.1f}% accuracy.")
    rows = ((code, *(counts[predicted] for predicted in scores.labels)) for code, counts in scores.confusion.items())
    print_table(("reference / predicted", *scores.labels), rows)


def _print_latency(reports: Sequence["StreamingReport"]) -> None:
    print()
    print_table(
        ("chunk", "word delay p50", "p90", "end delay p50", "p90", "revised partials", "real-time factor"),
        (
            (
                f"{report.chunk_ms} ms",
                *("-" if ms is None else ms for ms in (*report.word_delay_ms.values(), *report.end_delay_ms.values())),
                f"{report.revised_partials:.1f}%",
                f"{report.real_time_factor:.3f}",
            )
            for report in reports
        ),
    )
    mode = "Cache-aware streaming" if reports[0].cached else "Buffered streaming"
    print(f"{mode} with {reports[0].look_ahead_ms} ms of look-ahead, in batches of {reports[0].streams}.")
    print("Delays are in ms, and exclude compute time.")


def _format_row(name: str, scores: "Scores", *, signed: bool = False) -> list[object]:
    template = "{:+.2f} ({:+.1f} to {:+.1f})" if signed else "{:.2f} ({:.1f}-{:.1f})"
    estimates = zip(scores.get_error_rates().values(), scores.compute_intervals().values(), strict=True)
    return [name, scores.row_count, *(template.format(rate, *interval) for rate, interval in estimates)]
