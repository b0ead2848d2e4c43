"""Writing transcripts, for `transcribe`."""

import csv
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from dondo.data.utterance import Utterance, list_files
from dondo.errors import DondoError
from dondo.escaping import escape_control_characters, escape_csv_cell, escape_path
from dondo.files import atomic_write, write_text
from dondo.inference.subtitles import format_srt, format_vtt
from dondo.inference.transcript import Transcript
from dondo.outputs import check_outputs, writing_output

FORMATS_BY_SUFFIX = {".txt": "text", ".json": "json", ".jsonl": "json", ".csv": "csv", ".srt": "srt", ".vtt": "vtt"}
SUBTITLE_FORMATTERS = {"srt": format_srt, "vtt": format_vtt}


def serialize_transcript(transcript: Transcript) -> dict[str, Any]:
    return {name: value for name, value in asdict(transcript).items() if name != "id"}


class TranscriptWriter:
    """Writes transcripts to stdout, a file or a directory. The constructor validates the options before inference."""

    def __init__(
        self,
        rows: Sequence[Utterance],
        output_format: str | None,
        output: Path | None,
        header: str | None,
        *,
        is_batch: bool,
        other_inputs: Iterable[Path | None],
        overwrite: bool,
    ) -> None:
        self.rows, self.output, self.is_batch, self.overwrite = rows, output, is_batch, overwrite
        self.output_format = _resolve_format(output_format, output, header)
        self.header = [name.strip() for name in (header or "id,text").split(",")]
        if len(self.header) != 2 or not all(self.header):
            raise DondoError(f"--header {header} does not name two columns, for the id and the text, as in ID,Target.")
        self.subtitle_files: list[Path] = []
        if self.output_format in SUBTITLE_FORMATTERS and (is_batch or (output and output.is_dir())):
            if not output or output.is_file() or output.suffix.lower() in FORMATS_BY_SUFFIX:
                raise DondoError(
                    f"Each recording needs its own subtitle file. Give --format {self.output_format} -o DIRECTORY."
                )
            self.subtitle_files = [
                output / f"{escape_path(name)}.{self.output_format}" for name in get_output_ids(rows)
            ]
            path_counts = Counter(str(path).lower() for path in self.subtitle_files)
            if duplicates := [path for path, count in path_counts.items() if count > 1]:
                raise DondoError(f"Two recordings would both be written to {duplicates[0]}. Give each its own id.")
        check_outputs(self.subtitle_files or [output], [*other_inputs, *list_files(rows)], overwrite)

    def write(self, transcripts: Iterable[Transcript | None]) -> None:
        """Write one transcript per row, in order. None marks a recording that failed."""
        if self.output_format in SUBTITLE_FORMATTERS:
            paths: Sequence[Path | None] = self.subtitle_files
            for path, transcript in zip(paths or [self.output], transcripts, strict=True):
                if transcript and path:
                    with writing_output(path, self.overwrite):
                        write_text(path, SUBTITLE_FORMATTERS[self.output_format](transcript))
                elif transcript:
                    sys.stdout.write(SUBTITLE_FORMATTERS[self.output_format](transcript))
            return
        with self._open_output() as file:
            if self.output_format == "csv":  # A submission must have every id, so a failure is an empty row.
                texts = (transcript.text if transcript else "" for transcript in transcripts)
                csv_writer = csv.writer(file, lineterminator="\n")
                csv_writer.writerow(map(escape_csv_cell, self.header))
                csv_writer.writerows(
                    map(escape_csv_cell, cells) for cells in zip(get_output_ids(self.rows), texts, strict=True)
                )
                return
            for transcript in filter(None, transcripts):
                if self.output_format == "json":
                    line = json.dumps({"audio": transcript.id, **serialize_transcript(transcript)}, ensure_ascii=False)
                else:
                    line = (
                        f"{escape_control_characters(str(transcript.id))}\t" * self.is_batch
                        + escape_control_characters(transcript.text)
                    )
                print(line, file=file, flush=True)

    @contextmanager
    def _open_output(self) -> Iterator[TextIO]:
        if not self.output:
            yield sys.stdout
            return
        with (
            writing_output(self.output, self.overwrite),
            atomic_write(self.output) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="") as file,
        ):
            yield file


def get_output_ids(rows: Sequence[Utterance]) -> list[str]:
    """Return each row's manifest id, or its path from the files' common directory, without suffix if unambiguous."""
    paths = [Path(row.id).absolute() for row in rows if not row.source]
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    names = [path.relative_to(root) for path in paths]
    stem_counts = Counter(name.with_suffix("") for name in set(names))
    file_ids = (name.with_suffix("") if stem_counts[name.with_suffix("")] == 1 else name for name in names)
    return [row.id if row.source else next(file_ids).as_posix() for row in rows]


def _resolve_format(output_format: str | None, output: Path | None, header: str | None) -> str:
    suffix_format = FORMATS_BY_SUFFIX.get(output.suffix.lower()) if output else None
    output_format = output_format.lower() if output_format else suffix_format or ("csv" if header else "text")
    if (output_format := FORMATS_BY_SUFFIX.get(f".{output_format}", output_format)) not in FORMATS_BY_SUFFIX.values():
        raise DondoError(f"Unknown output format '{output_format}'. Use text, json, csv, srt or vtt.")
    if suffix_format not in (None, "text", output_format):
        raise DondoError(f"The suffix of {output} does not match --format {output_format}. Change one of them.")
    if header and output_format != "csv":
        raise DondoError("--header applies only to CSV. Omit it, or give --format csv.")
    return output_format
