"""dondo transcribe"""

import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dondo.cli import options
from dondo.cli.processes import init_processes
from dondo.errors import AudioError, DondoError
from dondo.escaping import escape_control_characters
from dondo.outputs import list_model_files

if TYPE_CHECKING:
    from dondo.inference.transcript import Transcript

log = logging.getLogger(__name__)


def command(
    model: options.Model,
    audio: Annotated[
        list[str],
        Argument(metavar="AUDIO...", help="Audio files, directories or manifests; or - for 16-bit mono PCM on stdin."),
    ],
    language: options.Language = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A file, whose suffix gives the format; or a directory for subtitles."),
    ] = None,
    output_format: Annotated[str | None, Option("--format", "-f", help="text, json, csv, srt or vtt.")] = None,
    as_json: Annotated[bool, Option("--json", help="One JSON line per recording, with word timestamps.")] = False,
    header: Annotated[str | None, Option(metavar="ID,TEXT", help="The names of the CSV's two columns.")] = None,
    overwrite: options.Overwrite = False,
    lm: options.Lm = None,
    no_lm: options.NoLm = False,
    hotwords: options.Hotwords = None,
    hotwords_file: options.HotwordsFile = None,
    hotword_weight: options.HotwordWeight = None,
    vad: options.Vad = True,
    split: Annotated[str | None, Option(help="Only this split of a corpus.")] = None,
    column: options.Columns = None,
    audio_root: options.AudioRoot = None,
    chunk_ms: Annotated[
        int | None, Option(help="For -: the chunk size. Larger is more accurate, but adds latency.")
    ] = None,
    look_ahead_ms: options.LookAhead = None,
    rate: Annotated[
        int | None, Option(min=4000, max=192_000, help="For -: the sample rate in Hz, if not 16000.")
    ] = None,
    prefix_frames: options.PrefixFrames = None,
    device: options.Device = None,
    precision: options.Precision = None,
) -> None:
    """Transcribe recordings of any length, or live audio from stdin."""
    from dondo.audio.decoding import SAMPLE_RATE
    from dondo.cli.live import transcribe_stdin
    from dondo.cli.transcripts import TranscriptWriter
    from dondo.data.readers.sources import is_corpus_source, select_recordings
    from dondo.decoding.options import read_hotwords, resolve_lm_options
    from dondo.evaluation.offline import transcribe_rows
    from dondo.inference.recognizer import Recognizer

    if as_json and output_format not in (None, "json"):
        raise DondoError(f"--json and --format {output_format} contradict each other. Give one.")
    output_format = "json" if as_json else output_format
    processes = init_processes()
    if is_live := "-" in audio:
        if processes:
            raise DondoError("Live audio is transcribed by one process. Run the command without `accelerate launch`.")
        if len(audio) > 1 or sys.stdin.isatty():
            raise DondoError("Give - alone, and pipe audio to it, as from `arecord -t raw -f S16_LE -r 16000`.")
        if output or header or output_format not in (None, "text", "json"):
            raise DondoError(
                "Live audio is transcribed to stdout as text or JSON. For other formats, give an audio file."
            )
    elif {chunk_ms, look_ahead_ms, rate} != {None}:
        raise DondoError("--chunk-ms, --look-ahead-ms and --rate are for live audio. Give - in place of the files.")
    else:
        rows = select_recordings(
            audio, options.build_read_options([language] if language else None, column, audio_root), split
        )
        is_batch = len(audio) > 1 or is_corpus_source(audio[0])
        inputs = [hotwords_file, *(lm or ()), *list_model_files(model)]
        writer = TranscriptWriter(
            rows, output_format, output, header, is_batch=is_batch, other_inputs=inputs, overwrite=overwrite
        )

    boosted_words = read_hotwords(hotwords, hotwords_file)
    recognizer = Recognizer.from_pretrained(
        model,
        device=device,
        precision=precision,
        prefix_frames=prefix_frames,
        lm=resolve_lm_options(lm, no_lm),
        vad=vad,
    ).with_hotwords(boosted_words, hotword_weight)
    if is_live:
        stream = recognizer.stream(language, chunk_ms, look_ahead_ms=look_ahead_ms)
        transcribe_stdin(stream, rate or SAMPLE_RATE, output_format == "json")
        return
    results = transcribe_rows(recognizer, rows, processes=processes)
    if processes and not processes.is_main_process:
        list(results)  # Transcribes this process's rows, and sends them to the main process.
        return
    failures: list[AudioError] = []
    writer.write(_log_failures(results, failures))
    if failures:
        raise DondoError(f"{len(failures)} of {len(rows)} recordings could not be transcribed; see the errors above.")


def _log_failures(
    results: Iterable["Transcript | AudioError"], failures: list[AudioError]
) -> Iterator["Transcript | None"]:
    """Replace each error with None, after logging it and appending it to `failures`."""
    for result in results:
        if isinstance(result, AudioError):
            log.error("%s", escape_control_characters(str(result)))
            failures.append(result.with_traceback(None))
        yield None if isinstance(result, AudioError) else result
