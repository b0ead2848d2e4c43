"""dondo audit"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dondo.cli import options
from dondo.cli.printing import print_json, print_table
from dondo.errors import DondoError
from dondo.escaping import escape_control_characters
from dondo.outputs import check_outputs, writing_output

MAX_PRINTED_EXAMPLES = 3
MAX_PRINTED_MISMATCHES = 10


def command(
    data: options.Sources,
    html: Annotated[Path | None, Option(help="Write an HTML report with plots and playable examples.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write every row's findings as JSON lines.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    model: Annotated[
        str | None, Option(help="Transcribe with this model, and rank likely transcript mismatches.")
    ] = None,
    language: options.Languages = None,
    policy: options.Policy = None,
    max_duration_s: options.MaxDuration = None,
    keep: options.Keep = None,
    column: options.Columns = None,
    audio_root: options.AudioRoot = None,
    workers: options.Workers = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
) -> None:
    """Decode and validate a whole corpus, or audio without text, and report the findings. Nothing is modified."""
    from dondo.data.audit import Audit
    from dondo.data.checks import MAX_DURATION_S, RowLimits
    from dondo.data.readers.untranscribed import read_corpus_or_audio
    from dondo.data.utterance import list_files
    from dondo.files import write_json_lines
    from dondo.inference.checkpoint import find_checkpoint
    from dondo.text.policy import STANDARD_POLICY, load_policy

    normalizer = load_policy(policy or STANDARD_POLICY)
    checkpoint = find_checkpoint(model) if model else None
    rows = read_corpus_or_audio(data, options.build_read_options(language, column, audio_root))
    has_text = any(row.text for row in rows)
    if checkpoint and not has_text:
        raise DondoError("No row has a transcript for --model to check. Omit it, or use `dondo pseudo-label`.")
    check_outputs([html, output], [policy, *list_files(rows)], overwrite)
    if has_text:
        limits = RowLimits(max_duration_s or MAX_DURATION_S)
        audit = Audit.from_utterances(rows, normalizer, limits, keep=keep or (), workers=workers)
    else:
        audit = Audit.from_recordings(rows, normalizer.policy, keep=keep or (), workers=workers)
    if checkpoint:
        from dondo.inference.recognizer import Recognizer
        from dondo.workflows.align import find_transcript_mismatches

        recognizer = Recognizer.from_pretrained(checkpoint, device=device, precision=precision, lm=False)
        audit.add_mismatches(find_transcript_mismatches(recognizer, audit.rows, normalizer))
    if as_json:
        print_json(audit.summary)
    else:
        _print_summary(audit.summary, has_text)
    if output:
        entries = (
            row.build_ledger_entry(row.get_drop_reason(audit.drop_kinds)) | {"findings": row.findings}
            for row in audit.rows
        )
        with writing_output(output, overwrite):
            write_json_lines(output, entries)
    if html:
        from dondo.data.audit_page import write_audit_page

        with writing_output(html, overwrite):
            write_audit_page(audit, ", ".join(data), html)


def _print_summary(summary: dict[str, Any], has_text: bool) -> None:
    print_table(
        ("language", "split", "rows", "usable", "hours", "speakers", "min/median/max s", "Hz", "channels"),
        (
            (
                *(code, split, stats["rows"], stats["kept"], f"{stats['hours']:.2f}", stats["speakers"]),
                "/".join(f"{stats['duration_s'][name]:.1f}" for name in ("min", "median", "max")),
                *(",".join(map(str, stats[name])) for name in ("sample_rates", "channels")),
            )
            for code, splits in summary["languages"].items()
            for split, stats in splits.items()
        ),
        text_columns=2,
    )
    print()
    for code, splits in summary["languages"].items():
        characters = sorted({character for stats in splits.values() for character in stats["alphabet"]})
        if characters:
            print(escape_control_characters(f"{code}: {' '.join(characters)}"))
    _print_findings(summary["findings"])
    if summary["suspects"]:
        print("\nRows whose hypothesis differs most from the transcript:")
    for mismatch in summary["suspects"][:MAX_PRINTED_MISMATCHES]:
        print(escape_control_characters(f"  CER {mismatch['cer']:.0f}%  {mismatch['source']}  {mismatch['text']}"))
        print(escape_control_characters(f"    hypothesis: {mismatch['heard']}"))
    use = f"under the text policy {summary['policy']}" if has_text else "as untranscribed audio"
    print(f"\n{summary['kept']} of {summary['rows']} rows are usable {use}.")
    if summary["dropped"]:
        counts = sorted(summary["dropped"].items(), key=lambda item: -item[1])
        print(f"Dropped: {', '.join(f'{count} {kind}' for kind, count in counts)}.")


def _print_findings(findings: dict[str, Any]) -> None:
    """Print each finding that has a remedy, with its distinct examples, and then the others in one line."""
    from dondo.data.findings import FINDING_KINDS

    resolved = []
    for kind, finding in findings.items():
        if not FINDING_KINDS[kind].remedy:
            resolved.append(f"{finding['rows']} × {kind}")
            continue
        print(f"\n{finding['rows']} × {kind} ({'dropped' if finding['drops'] else 'kept'}). {finding['meaning']}")
        sources: dict[str, str] = {}
        for example in finding["examples"][:MAX_PRINTED_EXAMPLES]:
            sources.setdefault(example["detail"], example["source"])
        for detail, source in sources.items():
            print(escape_control_characters(f"  {source}  {detail}"))
    if resolved:
        print(f"\nResolved by the normaliser: {', '.join(resolved)}.")
