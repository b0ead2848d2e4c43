"""Choosing the reader for a source (a file, a directory or a Hub id), and selecting languages and splits."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from dondo.artifacts.prepared_corpus import (
    MODEL_ORIGIN,
    PREPARED_FILE,
    TEXT_ORIGIN_COLUMN,
    read_prepared_record,
)
from dondo.data.readers.annotations import ANNOTATION_SUFFIXES
from dondo.data.readers.audio_paths import AUDIO_SUFFIXES, find_directory_split
from dondo.data.readers.audio_tree import list_visible_files
from dondo.data.readers.columns import SPLIT_NAMES, ReadOptions, parse_split_name, resolve_split_name
from dondo.data.readers.field import read_field_directory, read_field_file
from dondo.data.readers.hub_audio import fetch_hub_audio
from dondo.data.readers.kaldi import read_kaldi
from dondo.data.readers.lhotse import is_lhotse_manifest, read_lhotse
from dondo.data.readers.manifest import is_manifest, read_manifest
from dondo.data.readers.spontaneous_speech import CORPUS_FILE_NAME, read_spontaneous_speech
from dondo.data.readers.tables import JSON_SUFFIXES, TABLE_SUFFIXES
from dondo.data.utterance import SPLITS, Utterance, assign_default_language
from dondo.errors import DondoError
from dondo.hub import is_hub_id
from dondo.text.languages import UNDETERMINED, resolve_language_code

WHOLE_CORPUS_TABLES = ("metadata", "manifest", "validated")
_COMMON_VOICE_TABLES = {"validated", "invalidated", "other", "reported", "clip_durations"}
_CORPUS_SUFFIXES = (*TABLE_SUFFIXES, *ANNOTATION_SUFFIXES, ".parquet")

log = logging.getLogger(__name__)


def read_corpus(sources: Sequence[str | Path], options: ReadOptions | None = None) -> list[Utterance]:
    """Read the rows of several sources without opening any audio.

    Args:
        sources: Manifests, corpus directories or Hub ids (`repo` or `repo:config`).
        options: Column names, languages and the audio root.

    Returns:
        The rows in `options.languages`, in source order. Where a row is invalid, its `audio` is a `ReadFailure`.

    Raises:
        DondoError: If a source is missing, empty or ambiguous, or if no row is in the requested languages.
    """
    options = options or ReadOptions()
    return select_languages([row for source in sources for row in _read_rows(str(source), options)], options.languages)


def read_recordings(source: str, options: ReadOptions | None = None) -> list[Utterance]:
    """Read audio that needs no transcript: one file, all audio files under a directory, or any corpus."""
    if not is_corpus_source(source):
        return [Utterance(source, str(Path(source).expanduser()))]
    return _read_rows(source, replace(options or ReadOptions(), requires_text=False))


def select_recordings(sources: Sequence[str], options: ReadOptions, split: str | None) -> list[Utterance]:
    """Read `sources` as `read_recordings` does, and keep the rows in `split` and `options.languages`."""
    rows, options = [], replace(options, splits=[split] if split else [])
    for source in sources:
        # With a split, read the directory as a corpus and not as a tree of audio files.
        source_rows = (
            _read_rows(source, options) if split and Path(source).is_dir() else read_recordings(source, options)
        )
        rows += select_split(source_rows, split, source) if split else source_rows
    if skipped_count := len(rows) - len(selected := select_languages(rows, options.languages)):
        log.warning("Skipped %d rows in other languages.", skipped_count)
    return selected


def is_corpus_source(source: str) -> bool:
    """Whether `source` is a directory, a manifest or a Hub dataset rather than a single recording."""
    path = Path(source).expanduser()
    if path.is_dir() or path.name == "wav.scp" or _get_suffix(path) in _CORPUS_SUFFIXES:
        return True
    is_file_name = path.suffix.lower() in (*AUDIO_SUFFIXES, ".txt")
    return not path.exists() and not is_file_name and is_hub_id(source.partition(":")[0])


def select_languages(rows: list[Utterance], languages: Sequence[str]) -> list[Utterance]:
    """Keep the rows in `languages` and those without a language; all rows if `languages` is empty.

    With exactly one language, rows without a language are assigned to it in place.

    Raises:
        DondoError: If no row is in any of `languages`.
    """
    codes = {resolve_language_code(name) for name in languages}
    if len(codes) == 1:
        assign_default_language(rows, *codes)
    present = {row.language for row in rows}
    if codes and not codes & present:
        raise DondoError(f"No row is in {', '.join(sorted(codes))}. The data has: {', '.join(sorted(present))}.")
    return [row for row in rows if row.language in codes | {UNDETERMINED}] if codes else rows


def select_split(rows: list[Utterance], split: str, source: object) -> list[Utterance]:
    """Return the rows of `split`, or all rows if they share one split. `source` is used in the error message.

    Raises:
        DondoError: If there are several splits and `split` is not among them, or if pseudo-labelled rows would stand
            in for a split other than train.
    """
    present = Counter(row.split for row in rows)
    split = resolve_split_name(split)
    if len(present) == 1:
        _reject_pseudo_labels(rows if split != "train" else (), split)
        return rows
    if not (selected := [row for row in rows if (row.split or "train") == split]):
        raise DondoError(f"{source} has no {split} split. It has: {', '.join(name or 'train' for name in present)}.")
    return selected


def _reject_pseudo_labels(rows: Iterable[Utterance], split: str) -> None:
    if row := next((row for row in rows if row.is_pseudo_labeled), None):
        raise DondoError(
            f"The text of {row.source_location} is model-written ({TEXT_ORIGIN_COLUMN}: {MODEL_ORIGIN}), so it cannot "
            f"be a {split} reference. Use it only for training, and score on human transcripts."
        )


def _read_rows(source: str, options: ReadOptions) -> list[Utterance]:
    if not (rows := _read_source(source, options)):
        raise DondoError(f"{source} has no rows. Check that it is the right file.")
    _reject_pseudo_labels((row for row in rows if row.split in SPLITS[1:]), "dev or test")
    fetch_hub_audio(rows, options.splits)
    return rows


def _read_source(source: str, options: ReadOptions) -> list[Utterance]:
    path = Path(source).expanduser()
    suffix = _get_suffix(path)
    if path.is_dir():
        return _read_directory(path, options)
    if path.is_file():
        if suffix in AUDIO_SUFFIXES:
            raise DondoError(f"{path} is a recording. Give a manifest that lists recordings and their transcripts.")
        if path.name == "wav.scp":
            return read_kaldi(path.parent, options)
        return _read_parquet([path], path.parent, options) if suffix == ".parquet" else _read_file(path, options)
    repo, _, config = source.partition(":")
    if suffix in _CORPUS_SUFFIXES or not is_hub_id(repo):
        raise DondoError(f"{path} does not exist. Give a manifest, a corpus directory or a Hub id.")
    from dondo.data.readers.hub_dataset import read_hub_dataset

    result = read_hub_dataset(repo, config or None, options)
    return _read_directory(result, options) if isinstance(result, Path) else result


def _get_suffix(path: Path) -> str:
    """The lower-case suffix, which for gzipped JSON is that of its content."""
    inner_suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return inner_suffix if inner_suffix in JSON_SUFFIXES else path.suffix.lower()


def _read_file(path: Path, options: ReadOptions) -> list[Utterance]:
    if is_lhotse_manifest(path):
        return read_lhotse([path], options)
    if CORPUS_FILE_NAME.fullmatch(path.name):
        return read_spontaneous_speech(path, options)
    if path.suffix.lower() in ANNOTATION_SUFFIXES:
        return read_field_file(path, options)
    try:
        return read_manifest(path, options)
    except DondoError:
        if path.suffix.lower() in (*JSON_SUFFIXES, ".xlsx") or not (rows := read_field_file(path, options)):
            raise
        return rows


def _read_directory(directory: Path, options: ReadOptions) -> list[Utterance]:
    if options.is_untranscribed:
        if not _is_corpus_directory(directory, options) and (rows := _read_audio_directory(directory)):
            return rows
    elif not options.requires_text and (recordings := list_audio_files(directory)):
        return [Utterance(str(path), str(path)) for path in recordings]
    entries = {entry.name: entry for entry in sorted(directory.iterdir()) if not entry.name.startswith((".", "~$"))}
    if PREPARED_FILE in entries and not read_prepared_record(directory).finished:
        raise DondoError(f"{directory} is only partly prepared. Run the command that created it again.")
    if "wav.scp" in entries:
        return read_kaldi(directory, options)
    if entries.keys() & {"dataset_dict.json", "state.json"}:
        from dondo.data.readers.parquet import read_saved_dataset

        return read_saved_dataset(directory, options)

    if PREPARED_FILE not in entries and (lhotse_manifests := list(filter(is_lhotse_manifest, entries.values()))):
        return read_lhotse(lhotse_manifests, options)
    if corpus_files := [entry for name, entry in entries.items() if CORPUS_FILE_NAME.fullmatch(name)]:
        return [row for path in corpus_files for row in read_spontaneous_speech(path, options)]

    tables = [entry for entry in entries.values() if entry.suffix.lower() in TABLE_SUFFIXES]
    # Exclude JSON files that hold settings or statistics.
    tables = [
        table
        for table in tables
        if table.suffix.lower() != ".json" or table.stem.lower() in SPLIT_NAMES or is_manifest(table, options)
    ] or [table for table in tables if len(entries) == 1]
    # Split files take precedence over a whole-corpus table, such as Common Voice's validated.tsv, which overlaps them.
    groups = [[table for table in tables if parse_split_name(table.stem) == split] for split in SPLITS]
    if not any(groups):
        groups = [[table for table in tables if table.stem.lower() in WHOLE_CORPUS_TABLES]]
    if any(groups):
        manifests = [_get_single_table(group) for group in groups if group]
        rows = [row for manifest in manifests for row in _read_file(manifest, options)]
        other_tables = [] if PREPARED_FILE in entries else [table for table in tables if table not in manifests]
        return rows + _read_other_manifests(other_tables, rows, options)
    if shards := sorted(
        path for path in directory.rglob("*.parquet") if ".cache" not in path.relative_to(directory).parts
    ):
        return _read_parquet(shards, directory, options)
    if not _is_corpus_directory(directory, options) and (rows := read_field_directory(directory, options)):
        return rows
    directories = {entry: parse_split_name(name) for name, entry in entries.items() if entry.is_dir()}
    if any(directories.values()):
        parts = {
            entry: split or entry.name.lower() for entry, split in directories.items() if split or _has_manifest(entry)
        }
        return [
            row for part, split in parts.items() for row in _assign_default_split(_read_directory(part, options), split)
        ]
    if tables:
        return _read_file(_get_single_table(tables), options)
    if "data" in entries and entries["data"].is_dir():
        return _read_directory(entries["data"], options)
    expected = "transcript files, list of `id|text`, manifest" if options.requires_text else "audio files, manifest"
    raise DondoError(f"{directory} contains no {expected} or Parquet files. The layouts are in docs/data.md.")


def _read_other_manifests(tables: list[Path], listed_rows: list[Utterance], options: ReadOptions) -> list[Utterance]:
    """Read rows that no split file lists. Each table becomes a split named after it, so that it is reported."""
    stems = {table.stem.lower() for table in tables}
    is_common_voice = any(Path(row.source).suffix == ".tsv" for row in listed_rows[:1]) and stems & _COMMON_VOICE_TABLES
    tables = [table for table in tables if not is_common_voice or table.stem.lower() not in _COMMON_VOICE_TABLES]
    if not (tables := [table for table in tables if is_manifest(table, options)]):
        return []
    listed_segments = {(row.audio, row.offset_s) for row in listed_rows if isinstance(row.audio, str)}
    ids, rows = {row.id for row in listed_rows}, []
    for table in tables:
        try:
            table_rows = read_manifest(table, replace(options, requires_text=False))
        except DondoError as error:
            log.warning("Skipped %s, which is not named after a split and cannot be read: %s", table, error)
            continue
        for row in table_rows:
            is_listed = (row.audio, row.offset_s) in listed_segments if isinstance(row.audio, str) else row.id in ids
            if not is_listed:
                row.split = table.stem.lower()
                rows.append(row)
    return rows


def _is_corpus_directory(directory: Path, options: ReadOptions) -> bool:
    """Whether `directory`, or a subdirectory named `data` or after a split, has a file that lists recordings."""
    entries = [entry for entry in directory.iterdir() if not entry.name.startswith((".", "~$"))]
    if any(entry.name in (PREPARED_FILE, "wav.scp") or is_lhotse_manifest(entry) for entry in entries):
        return True
    tables = [entry for entry in entries if entry.suffix.lower() in TABLE_SUFFIXES]
    parts = [entry for entry in entries if entry.is_dir() and (entry.name == "data" or parse_split_name(entry.name))]
    return any(
        table.stem.lower() in (*SPLIT_NAMES, *WHOLE_CORPUS_TABLES) or is_manifest(table, options) for table in tables
    ) or any(_is_corpus_directory(part, options) for part in parts)


def _read_audio_directory(directory: Path) -> list[Utterance]:
    """Return a row for each audio file under `directory`. A subdirectory named after a split gives its split."""
    names = {path: path.relative_to(directory).as_posix() for path in list_audio_files(directory)}
    return [
        Utterance(name, str(path.absolute()), split=find_directory_split(name), source=str(path))
        for path, name in names.items()
    ]


def _has_manifest(directory: Path) -> bool:
    names = ["wav.scp", *(stem + suffix for stem in WHOLE_CORPUS_TABLES for suffix in (".jsonl", ".csv", ".tsv"))]
    return any((directory / name).is_file() for name in names)


def list_audio_files(directory: Path) -> list[Path]:
    """Return the audio files under `directory` that are not hidden, sorted."""
    return list_visible_files(directory, AUDIO_SUFFIXES)


def _get_single_table(tables: list[Path]) -> Path:
    if len(tables) > 1:
        raise DondoError(f"Both {tables[0]} and {tables[1]} could be the manifest. Name the files to use.")
    return tables[0]


def _assign_default_split(rows: list[Utterance], split: str) -> list[Utterance]:
    for row in rows:
        row.split = row.split or split
    return rows


def _read_parquet(files: list[Path], root: Path, options: ReadOptions) -> list[Utterance]:
    from dondo.data.readers.parquet import read_parquet  # pyarrow is slow to import.

    return read_parquet(files, root, options)
