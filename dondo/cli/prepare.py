"""dondo prepare"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dondo.cli import options
from dondo.cli.printing import print_json, print_table

DEFAULT_MAX_SEGMENT_S = 30.0

DevShare = Annotated[float, Option(min=0, max=0.4, help="The fraction for a dev split, if created.")]
TestShare = Annotated[float, Option(min=0, max=0.4, help="The fraction for a test split, if created.")]


def command(
    data: options.Sources,
    output: Annotated[Path, Option("--output", "-o", help="The output directory for the manifests and the ledger.")],
    model: Annotated[
        str | None, Option(help="Segment long clips with this model, and drop rows with a transcript mismatch.")
    ] = None,
    language: options.Languages = None,
    policy: options.Policy = None,
    max_duration_s: options.MaxDuration = None,
    max_hours: Annotated[
        float | None,
        Option(min=1e-6, help="Keep this many training hours of each language, and download only enough Hub shards."),
    ] = None,
    copy_audio: Annotated[
        bool, Option("--copy-audio", help="Extract a Hub data set's audio, instead of reading it from the Hub cache.")
    ] = False,
    keep: options.Keep = None,
    dev_share: DevShare = 0.05,
    test_share: TestShare = 0.1,
    as_json: options.Json = False,
    column: options.Columns = None,
    audio_root: options.AudioRoot = None,
    workers: options.Workers = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
) -> None:
    """Write validated train, dev and test manifests. Rerun the command to resume."""
    from dondo.data.checks import MAX_DURATION_S
    from dondo.data.prepare import PrepareSettings, prepare_corpus
    from dondo.text.policy import STANDARD_POLICY, load_policy

    normalizer = load_policy(policy or STANDARD_POLICY)
    duration_limit_s = max_duration_s or (DEFAULT_MAX_SEGMENT_S if model else MAX_DURATION_S)
    segmenter = None
    if model:
        from dondo.inference.checkpoint import find_checkpoint
        from dondo.inference.recognizer import Recognizer
        from dondo.workflows.align import CtcSegmenter
        from dondo.workflows.alignment_segments import SegmentLimits

        checkpoint = find_checkpoint(model)
        recognizer = Recognizer.from_pretrained(checkpoint, device=device, precision=precision, lm=False)
        segmenter = CtcSegmenter(
            recognizer, checkpoint, normalizer, SegmentLimits(duration_limit_s, keeps_numbers="digits" in (keep or ()))
        )
    settings = PrepareSettings(data, duration_limit_s, sorted(keep or ()), dev_share, test_share, max_hours)
    read_options = options.build_read_options(language, column, audio_root)
    record = prepare_corpus(
        settings, output, normalizer, read_options, segmenter=segmenter, workers=workers, copy_audio=copy_audio
    )
    if as_json:
        print_json(record)
    else:
        print_summary(record, output, "input row")


def print_summary(record: dict[str, Any], output: Path, row_name: str) -> None:
    """Print the splits and the drop reasons in the content of prepared.json."""
    from dondo.artifacts.prepared_corpus import LEDGER_FILE

    methods = {
        split: " and ".join(sorted(set(method_by_language.values())))
        for split, method_by_language in record["splits_made_by"].items()
    }
    print_table(
        ("split", "split by", "rows", "hours"),
        (
            (name, methods.get(name, ""), size["rows"], f"{size['hours']:.2f}")
            for name, size in record["splits"].items()
        ),
        text_columns=2,
    )
    for label, counts in ((f"{row_name}s", record), ("segments of long rows", record["pieces"])):
        dropped = ", ".join(f"{count} {reason}" for reason, count in counts["dropped"].items())
        if counts["kept"] or dropped:
            print(f"Kept {counts['kept']} {label}; dropped {dropped or 'none'}.")
    if record.get("uses_hub_cache"):
        print("The audio stays in the Hub cache, and is downloaded again if that is cleared. --copy-audio extracts it.")
    print(f"The outcome of every {row_name} is in {output / LEDGER_FILE}.")
