"""Writes a corpus in each layout that dondo reads."""

import base64
import csv
import gzip
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from praatio.textgrid import IntervalTier, Textgrid  # type: ignore[import-untyped]
from pympi import Eaf  # type: ignore[import-untyped]

from dondo.data.utterance import SPLITS, Utterance
from dondo.files import write_json_lines, write_text

Rows = Sequence[Utterance]
LANGUAGE_NAMES = {
    "swh": "Swahili",
    "twi": "Twi",
    "hau": "Hausa",
    "pcm": "Nigerian Pidgin",
    "yor": "Yoruba",
    "tsn": "Setswana",
}
HEADER = ("audio", "text", "language", "speaker", "split")


def _get_file_name(row: Utterance) -> str:
    return Path(str(row.audio)).name


def _copy_audio(rows: Rows, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for row in rows:
        shutil.copyfile(str(row.audio), directory / _get_file_name(row))


def _group_by_split(rows: Rows) -> Iterable[tuple[str, Rows]]:
    return [(split, part) for split in SPLITS if (part := [row for row in rows if row.split == split])]


def _write_csv(path: Path, table: Iterable[Sequence[Any]], encoding: str = "utf-8", **dialect: Any) -> Path:
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(table)
    return path


def _build_cells(rows: Rows, prefix: str = "audio/") -> list[Sequence[Any]]:
    return [(prefix + _get_file_name(row), row.text, row.language, row.speaker, row.split) for row in rows]


def write_parquet(path: Path, records: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records), path)


def build_audio_cell(row: Utterance) -> dict[str, Any]:
    return {"bytes": Path(str(row.audio)).read_bytes(), "path": _get_file_name(row)}


def write_nemo_manifests(rows: Rows, directory: Path) -> Path:
    _copy_audio(rows, directory / "audio")
    for split, part in _group_by_split(rows):
        keys = ("audio_filepath", "text", "lang", "speaker_id")
        write_json_lines(
            directory / f"{split}_manifest.json", (dict(zip(keys, row, strict=False)) for row in _build_cells(part))
        )
    return directory


def write_plain_csv(rows: Rows, directory: Path) -> Path:
    _copy_audio(rows, directory / "audio")
    return _write_csv(directory / "corpus.csv", [HEADER, *_build_cells(rows)], lineterminator="\n")


def write_quoted_tsv(rows: Rows, directory: Path) -> Path:
    _copy_audio(rows, directory / "audio")
    return _write_csv(directory / "corpus.tsv", [HEADER, *_build_cells(rows)], delimiter="\t")


def write_windows_csv(rows: Rows, directory: Path) -> Path:
    """A BOM, CRLF, semicolons, capitals, a title, blank rows, and paths from another machine."""
    _copy_audio(rows, directory / "audio")
    cells = _build_cells(rows, "C:\\Users\\me\\corpus\\audio\\")
    top = [["Recordings, by language", "", ""], [], [f" {name.upper()}" for name in HEADER]]
    return _write_csv(
        directory / "Corpus.CSV", [*top, *cells[:2], [], [""] * 5, *cells[2:]], "utf-8-sig", delimiter=";"
    )


def write_workbook(rows: Rows, directory: Path) -> Path:
    _copy_audio(rows, directory / "audio")
    book = openpyxl.Workbook()
    for split, part in _group_by_split(rows):
        sheet = book.create_sheet(split.title())
        for cells in [
            ["Our corpus"],
            [],
            ["File Name", "Sentence", "Language", "Speaker ID"],
            *_build_cells(part, "audio\\"),
        ]:
            sheet.append(cells[:4])
    book.save(directory / "corpus.xlsx")
    return directory / "corpus.xlsx"


def write_audiofolder(rows: Rows, directory: Path) -> Path:
    for split, part in _group_by_split(rows):
        _copy_audio(part, own := directory / "data" / split.replace("dev", "validation"))
        header = ("file_name", "transcription", "language", "speaker")
        _write_csv(own / "metadata.csv", [header, *(cells[:4] for cells in _build_cells(part, ""))])
    return directory


def write_common_voice(rows: Rows, directory: Path) -> Path:
    _copy_audio(rows, directory / "clips")
    for split, part in [*_group_by_split(rows), ("validated", rows)]:
        lines = [f"{row.speaker}\t{_get_file_name(row)}\t{row.text}\t2\t{row.language}\n" for row in part]
        write_text(directory / f"{split}.tsv", "".join(["client_id\tpath\tsentence\tup_votes\tlocale\n", *lines]))
    return directory


def write_kaldi(rows: Rows, directory: Path) -> Path:
    for split, part in _group_by_split(rows):
        for file, field in {"wav.scp": "audio", "text": "text", "utt2spk": "speaker", "utt2lang": "language"}.items():
            write_text(
                directory / split / file, "".join(f"{_get_file_name(row)} {getattr(row, field)}\n" for row in part)
            )
    return directory


def write_zindi(rows: Rows, directory: Path) -> Path:
    _copy_audio(rows, directory / "recordings")
    for split, part in _group_by_split(rows):
        cells = [(Path(_get_file_name(row)).stem, row.text, row.language, row.speaker) for row in part]
        _write_csv(directory / f"{split.title()}.csv", [("ID", "transcription", "language", "speaker"), *cells])
    return directory


def write_next_voices(rows: Rows, directory: Path) -> list[Path]:
    """One repository for each language, `dev_test` for test, and some audio as base64 text."""
    repositories = {code: directory / LANGUAGE_NAMES[code] for code in sorted({row.language for row in rows})}
    for code, repository in repositories.items():
        for split, part in _group_by_split([row for row in rows if row.language == code]):
            records = [
                {
                    "audio": build_audio_cell(row),
                    "transcription": row.text,
                    "recorder_uuid": row.speaker,
                    "translatedText": "no",
                }
                for row in part
            ]
            cell: Any = records[0]["audio"]
            cell["bytes"] = base64.b64encode(cell["bytes"])
            write_parquet(
                repository / split.replace("test", "dev_test") / "scripted/audios/scripted_000.parquet", records
            )
    return list(repositories.values())


def write_waxal(rows: Rows, directory: Path) -> Path:
    for split, part in [*_group_by_split(rows), ("unlabeled", rows[:1])]:
        records = [
            {
                "audio": build_audio_cell(row),
                "transcription": row.text,
                "speaker_id": row.speaker,
                "language": row.language,
            }
            for row in part
        ]
        write_parquet(directory / "data" / f"{split.replace('dev', 'validation')}-00000-of-00001.parquet", records)
    return directory


def write_fleurs(rows: Rows, directory: Path) -> Path:
    for split, part in _group_by_split(rows):
        records = [
            {
                "id": 7,
                "path": "/gone.wav",
                "audio": build_audio_cell(row),
                "transcription": row.text,
                "raw_transcription": "no",
            }
            | {"language": LANGUAGE_NAMES[row.language], "speaker": row.speaker}
            for row in part
        ]
        write_parquet(directory / split / "0000.parquet", records)
    return directory


def write_salt(rows: Rows, directory: Path) -> Path:
    """Written by `save_to_disk`."""
    parts = {
        split: datasets.Dataset.from_list(
            [
                {
                    "audio": build_audio_cell(row),
                    "text": row.text,
                    "speaker_id": row.speaker,
                    "audio_language": row.language,
                }
                for row in part
            ]
        ).cast_column("audio", datasets.Audio(decode=False))
        for split, part in _group_by_split(rows)
    }
    datasets.DatasetDict(parts).save_to_disk(directory)
    return directory


def _write_by_language(write_split: Callable[[Rows, Path], None]) -> Callable[[Rows, Path], dict[Path, str]]:
    """For a layout that stores no language: one corpus for each, with a directory for each split."""

    @wraps(write_split)
    def write_corpora(rows: Rows, directory: Path) -> dict[Path, str]:
        languages = {directory / row.language: row.language for row in rows}
        for root, code in languages.items():
            for split, part in _group_by_split([row for row in rows if row.language == code]):
                write_split(part, root / split)
        return languages

    return write_corpora


def _get_stem(row: Utterance) -> str:
    return Path(str(row.audio)).stem


def _get_duration_ms(row: Utterance) -> int:
    return round(1000 * row.get_expected_duration_s())


def _write_list(rows: Rows, directory: Path, name: str, template: str) -> None:
    _copy_audio(rows, directory / "wavs")
    write_text(directory / name, "".join(template.format(id=_get_stem(row), text=row.text) + "\n" for row in rows))


@_write_by_language
def write_sidecars(rows: Rows, directory: Path) -> None:
    _copy_audio(rows, directory)
    for row in rows:
        (directory / f"{_get_stem(row)}.txt").write_text(f"{row.text}\n", encoding="utf-8")


@_write_by_language
def write_space_list(rows: Rows, directory: Path) -> None:
    _write_list(rows, directory, "transcripts.txt", "{id} {text}")


@_write_by_language
def write_pipe_list(rows: Rows, directory: Path) -> None:
    """As in LJSpeech."""
    _write_list(rows, directory, "metadata.csv", "{id}|{text}|{text}")


@_write_by_language
def write_colon_list(rows: Rows, directory: Path) -> None:
    _write_list(rows, directory, "text.txt", "{id}: {text}")


@_write_by_language
def write_textgrids(rows: Rows, directory: Path) -> None:
    _copy_audio(rows, directory)
    for row in rows:
        grid = Textgrid(0, end_s := _get_duration_ms(row) / 1000)
        for name, text in ((f"transcription@{row.speaker}", row.text), ("translation", "no")):
            grid.addTier(IntervalTier(name, [(0, end_s, text)], 0, end_s))
        grid.save(str(directory / f"{_get_stem(row)}.TextGrid"), "long_textgrid", includeBlankSpaces=True)


def write_elan(rows: Rows, directory: Path) -> Path:
    """A reference tier with dependent transcript and translation tiers, and a link from another machine."""
    for split, part in _group_by_split(rows):
        _copy_audio(part, directory / split)
        for row in part:
            document, end_ms = Eaf(), _get_duration_ms(row)
            document.add_linked_file(f"file:///C:/corpus/{_get_file_name(row)}", mimetype="audio/x-wav")
            document.add_linguistic_type("dependent", "Symbolic_Association", timealignable=False)
            document.add_language(row.language)
            document.add_tier("ref@A")
            document.add_annotation("ref@A", 0, end_ms, "001")
            for name, text in (("tx@A", row.text), ("ft@A", "no")):
                document.add_tier(name, "dependent", "ref@A", part=row.speaker, language=row.language)
                document.add_ref_annotation(name, "ref@A", end_ms // 2, text)
            document.to_file(str(directory / split / f"{_get_stem(row)}.eaf"))
    return directory


def write_aikuma(rows: Rows, directory: Path) -> Path:
    """A sitting for each speaker and split, in which the first sentence was skipped."""
    sittings = defaultdict(list)
    for row in rows:
        sittings[row.split, row.speaker, row.language].append(row)
    for index, ((split, speaker, language), part) in enumerate(sittings.items()):
        name = f"200701-{index:06d}_{language}_ba0_elicit"
        (sitting := directory / str(split) / name).mkdir(parents=True)
        write_text(
            directory / "prompts" / f"{index}.txt",
            "".join(f"{text} ## \n" for text in ["no", *(row.text for row in part)]),
        )
        links = []
        for number, row in enumerate(part, 1):
            shutil.copyfile(str(row.audio), sitting / f"{name}_{number}.wav")
            metadata = {"recording_lang": language, "speaker_name": speaker}
            (sitting / f"{name}_{number}-metadata.json").write_text(json.dumps(metadata))
            links.append(f"/storage/{index}.txt (line {number + 1}) ; /storage/{name}/{name}_{number}.wav\n")
        write_text(sitting / f"{name}_linker.txt", "".join(links))
    return directory


def _build_lhotse_entries(row: Utterance) -> tuple[dict[str, Any], dict[str, Any]]:
    common = {"id": _get_stem(row), "duration": _get_duration_ms(row) / 1000}
    source = {"type": "file", "channels": [0], "source": f"audio/{_get_file_name(row)}"}
    supervision = {"recording_id": _get_stem(row), "start": 0, "channel": 0, "text": row.text, "speaker": row.speaker}
    return common | {"sources": [source]}, common | supervision | {"language": LANGUAGE_NAMES[row.language]}


def _write_gzipped_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress("".join(json.dumps(record) + "\n" for record in records).encode()))


def write_lhotse_supervisions(rows: Rows, directory: Path) -> Path:
    _copy_audio(rows, directory / "audio")
    for split, part in _group_by_split(rows):
        recordings, supervisions = zip(*map(_build_lhotse_entries, part), strict=True)
        _write_gzipped_lines(directory / "manifests" / f"corpus_recordings_{split}.jsonl.gz", recordings)
        _write_gzipped_lines(directory / "manifests" / f"corpus_supervisions_{split}.jsonl.gz", supervisions)
    return directory / "manifests"


def write_lhotse_cuts(rows: Rows, directory: Path) -> Path:
    _copy_audio(rows, directory / "audio")
    for split, part in _group_by_split(rows):
        cuts = (
            {"id": recording["id"], "start": 0, "duration": recording["duration"], "channel": 0, "type": "MonoCut"}
            | {"recording": recording, "supervisions": [supervision]}
            for recording, supervision in map(_build_lhotse_entries, part)
        )
        _write_gzipped_lines(directory / f"corpus_cuts_{split}.jsonl.gz", cuts)
    return directory


def write_spontaneous_speech(rows: Rows, directory: Path) -> list[Path]:
    roots = {row.language: directory / f"sps-corpus-1.0-{row.language}" for row in rows}
    header = "client_id\taudio_id\taudio_file\tduration_ms\tprompt\ttranscription\tlanguage\tsplit\n"
    for code, root in roots.items():
        _copy_audio(part := [row for row in rows if row.language == code], root / "audios")
        lines = [
            f"{row.speaker}\t{_get_stem(row)}\t{_get_file_name(row)}\t1\tno\t{row.text}\t{LANGUAGE_NAMES[code]}\t{row.split}\n"
            for row in part
        ]
        write_text(root / f"ss-corpus-{code}.tsv", "".join([header, *lines]))
        write_text(root / f"ss-reported-audios-{code}.tsv", "client_id\taudio_id\taudio_file\treason\n")
        write_text(root / f"ss-corpus-{code}-qa-summary.json", '{"language": "no"}')
    return list(roots.values())


# A layout returns its sources and, if it stores no language, the language of each.
Layout = Callable[[Rows, Path], Path | list[Path] | dict[Path, str]]
LAYOUTS_WITHOUT_SPEAKERS: tuple[Layout, ...] = (write_sidecars, write_space_list, write_pipe_list, write_colon_list)
LAYOUTS: tuple[Layout, ...] = (
    *(write_nemo_manifests, write_plain_csv, write_quoted_tsv, write_windows_csv, write_workbook),
    *(write_audiofolder, write_common_voice, write_kaldi, write_zindi),
    *LAYOUTS_WITHOUT_SPEAKERS,
    *(write_textgrids, write_elan, write_aikuma, write_lhotse_supervisions, write_lhotse_cuts),
    *(write_spontaneous_speech, write_next_voices, write_waxal, write_fleurs, write_salt),
)
