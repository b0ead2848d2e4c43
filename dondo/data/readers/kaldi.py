"""Reading a Kaldi data directory."""

from pathlib import Path

from dondo.data.readers.audio_paths import AudioLocator
from dondo.data.readers.columns import ReadOptions, build_utterance, parse_split_name
from dondo.data.utterance import ReadFailure, Utterance
from dondo.errors import DondoError
from dondo.files import read_text

_COLUMNS = {role: role for role in ("id", "text", "speaker", "language", "offset", "end")}
_COMMAND_FAILURE = ReadFailure(
    "command_entry", "Its wav.scp entry is a command, which is never run. Give an audio file."
)


def read_kaldi(directory: Path, options: ReadOptions) -> list[Utterance]:
    if not options.is_untranscribed and not (directory / "text").is_file():
        raise DondoError(f"{directory} has a wav.scp but no file named text. Add the transcripts.")
    recordings, texts, segments, speakers, languages = (
        _read_key_value_file(directory / name) for name in ("wav.scp", "text", "segments", "utt2spk", "utt2lang")
    )
    files = {key: entry for key, entry in recordings.items() if not (entry.endswith("|") or entry.startswith("|"))}
    locate = AudioLocator(list(files.values()), directory, options.audio_root)
    rows = []
    # An id with only audio or only text still becomes a row, so that the audit reports it.
    for line, key in enumerate(texts | (segments or recordings), 1):
        recording, *times = segments.get(key, "").split() or [key]
        record = {"id": key, "text": texts.get(key), "speaker": speakers.get(key), "language": languages.get(key)}
        record.update(zip(("offset", "end"), (None if time == "-1" else time for time in times), strict=False))
        audio = _COMMAND_FAILURE if recording in recordings and recording not in files else locate(files.get(recording))
        if segments and len(times) < 2:
            audio = ReadFailure(
                "malformed_row", "Its entry in segments is missing or incomplete. Give recording, start and end."
            )
        row = build_utterance(record, _COLUMNS, audio, str(directory / "text"), line)
        row.split = parse_split_name(directory.absolute().name)
        rows.append(row)
    return rows


def _read_key_value_file(path: Path) -> dict[str, str]:
    entries: dict[str, str] = {}
    for line_number, line in enumerate(read_text(path).split("\n") if path.is_file() else (), 1):
        if fields := line.strip().split(maxsplit=1):
            if fields[0] in entries:
                raise DondoError(f"{path}, line {line_number}: the id '{fields[0]}' is given twice. Remove one.")
            entries[fields[0]] = "".join(fields[1:])
    return entries
