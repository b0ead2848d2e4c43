"""dondo eval"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from dondo.cli import options
from dondo.cli.processes import init_processes
from dondo.cli.scores import print_result
from dondo.errors import DondoError


def command(
    model: options.AnyModel,
    data: options.Data,
    split: options.Split = "test",
    language: options.Languages = None,
    prefix: Annotated[bool, Option(help="Condition on each row's language. Otherwise, score language ID too.")] = True,
    prefix_frames: Annotated[
        list[str] | None, Option(metavar="N", help="Use a language prefix of this length, or compare several: 1,4.")
    ] = None,
    chunk_ms: Annotated[
        list[str] | None, Option(metavar="MS", help="Also stream the audio in chunks of this size, or sizes: 320,1120.")
    ] = None,
    look_ahead_ms: options.LookAhead = None,
    streams: Annotated[int, Option(min=1, max=256, help="The number of concurrent streams.")] = 16,
    noise: Annotated[
        list[str] | None, Option(metavar="SOURCE", help="Also score with noise: a file, a directory or a Hub data set.")
    ] = None,
    snr_db: Annotated[
        list[str] | None, Option(metavar="DB", help="Signal-to-noise ratios. By default 20,10,5.")
    ] = None,
    against: Annotated[
        str | None, Option(metavar="OTHER", help="Compare row by row with another model, or a file of hypotheses.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Plot error rate against latency, as PNG, SVG or PDF.")] = None,
    html: options.Html = None,
    lm: options.Lm = None,
    no_lm: options.NoLm = False,
    hotwords: options.Hotwords = None,
    hotwords_file: options.HotwordsFile = None,
    hotword_weight: options.HotwordWeight = None,
    vad: options.Vad = True,
    policy: options.Policy = None,
    output: options.RowsOutput = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    column: options.Columns = None,
    audio_root: options.AudioRoot = None,
    device: options.Device = None,
    precision: options.Precision = None,
) -> None:
    """Transcribe a corpus and score it, under the model's own text rules."""
    from dondo.evaluation.api import evaluate

    evaluate(
        model,
        data,
        split=split,
        language=options.split_commas(language),
        prefix=prefix,
        prefix_frames=_parse_integers("--prefix-frames", prefix_frames, "1,4"),
        chunk_ms=_parse_integers("--chunk-ms", chunk_ms, "320,1120"),
        look_ahead_ms=look_ahead_ms,
        streams=streams,
        noise=noise,
        snr_db=_parse_integers("--snr-db", snr_db, "20,10,5"),
        against=against,
        lm=lm,
        no_lm=no_lm,
        hotwords=hotwords,
        hotwords_file=hotwords_file,
        hotword_weight=hotword_weight,
        vad=vad,
        policy=policy,
        column=options.parse_columns(column),
        audio_root=audio_root,
        device=device,
        precision=precision,
        processes=init_processes(),
        output=output,
        html=html,
        plot=plot,
        overwrite=overwrite,
        on_result=partial(print_result, as_json=as_json),
    )


def _parse_integers(option: str, values: list[str] | None, example: str) -> list[int]:
    try:
        return [int(part) for part in options.split_commas(values)]
    except ValueError:
        raise DondoError(f"{option} {' '.join(values or ())} is not a list of integers, such as {example}.") from None
