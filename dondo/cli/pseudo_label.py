"""dondo pseudo-label"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dondo.cli import options
from dondo.cli.printing import print_json, print_table
from dondo.cli.processes import init_processes


def command(
    model: options.Model,
    audio: Annotated[list[str], Argument(metavar="AUDIO...", help="Audio files, directories, manifests or Hub ids.")],
    output: Annotated[Path, Option("--output", "-o", help="The output directory for the manifest and the ledger.")],
    language: options.Languages = None,
    keep_share: Annotated[
        float | None, Option(help="The fraction of each language's segments to keep, by confidence. By default 0.75.")
    ] = None,
    min_confidence: Annotated[float, Option(help="Also drop segments below this confidence, from 0 to 1.")] = 0.0,
    exclude: Annotated[
        list[str] | None, Option(metavar="DATA", help="Do not label this corpus's dev and test audio; repeatable.")
    ] = None,
    review: Annotated[
        Path | None, Option(help="Write the least confident segments to this .xlsx or .csv file, for correction.")
    ] = None,
    review_rows: Annotated[int, Option(min=1, max=100_000, help="The number of segments for --review.")] = 100,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    lm: options.Lm = None,
    no_lm: options.NoLm = False,
    vad: options.Vad = True,
    column: options.Columns = None,
    audio_root: options.AudioRoot = None,
    workers: options.Workers = None,
    prefix_frames: options.PrefixFrames = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
) -> None:
    """Turn untranscribed audio into a training corpus with model-written text. Rerun the command to resume."""
    from dondo.artifacts.prepared_corpus import LEDGER_FILE
    from dondo.decoding.options import resolve_lm_options
    from dondo.inference.recognizer import Recognizer
    from dondo.workflows.pseudo_label import pseudo_label_audio
    from dondo.workflows.pseudo_label_review import validate_review_path, write_review_sheet
    from dondo.workflows.pseudo_label_segments import DEFAULT_KEEP_SHARE, ConfidenceFilter

    confidence_filter = ConfidenceFilter(DEFAULT_KEEP_SHARE if keep_share is None else keep_share, min_confidence)
    read_options = options.build_read_options(language, column, audio_root)
    if review:
        validate_review_path(review, audio, output, overwrite)
    processes = init_processes()
    recognizer = Recognizer.from_pretrained(
        model,
        device=device,
        precision=precision,
        prefix_frames=prefix_frames,
        lm=resolve_lm_options(lm, no_lm),
        vad=vad,
    )
    result = pseudo_label_audio(
        recognizer,
        audio,
        output,
        confidence_filter=confidence_filter,
        options=read_options,
        exclude=exclude or (),
        processes=processes,
        workers=workers,
    )
    if processes and not processes.is_main_process:
        return
    review_count = review and write_review_sheet(result.segments, review, output, review_rows, overwrite=overwrite)
    if as_json:
        print_json(result.record.to_dict())
        return
    outcomes = {"kept": None} | {reason: reason for reason in result.record.dropped or ()}
    durations_s = {
        name: [segment.row.audio_info.duration_s for segment in result.segments if segment.drop_reason == reason]
        for name, reason in outcomes.items()
    }
    print_table(
        ("outcome", "segments", "hours"),
        ((name, len(values), f"{sum(values) / 3600:.2f}") for name, values in durations_s.items()),
    )
    print(f"The text in {output} is model-written. The outcome of every segment is in {output / LEDGER_FILE}.")
    if review:
        print(f"The {review_count} least confident segments are in {review}. Type corrections in its text column.")
