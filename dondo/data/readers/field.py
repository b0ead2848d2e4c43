"""Reading a directory of field recordings, whose transcripts are in text, linker, ELAN or TextGrid files."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dondo.data.readers.aikuma import parse_linker, read_linkers
from dondo.data.readers.annotations import ANNOTATION_SUFFIXES, read_annotations
from dondo.data.readers.audio_paths import find_directory_split
from dondo.data.readers.audio_tree import AudioTree, get_name_key, list_visible_files
from dondo.data.readers.columns import LayoutError, ReadOptions
from dondo.data.readers.manifest import is_manifest, read_manifest
from dondo.data.readers.transcript_files import read_lines, read_sidecars, read_transcript_list
from dondo.data.utterance import ReadFailure, Utterance
from dondo.errors import DondoError

_SIDECAR_SUFFIXES = (".txt", ".lab")
_LIST_SUFFIXES = (".txt", ".csv", ".tsv")
_KALDI_MAP = re.compile(r"(utt|spk|reco)2")

log = logging.getLogger(__name__)


def read_field_file(path: Path, options: ReadOptions) -> list[Utterance]:
    """Read one annotation file, linker or transcript list. Returns no rows if it is none of these."""
    path = path.absolute()
    tree = AudioTree(options.audio_root or path.parent)
    if path.suffix.lower() in ANNOTATION_SUFFIXES:
        return read_annotations(path, tree, options)
    if links := parse_linker(lines := read_lines(path)):
        return read_linkers({path: links}, list_visible_files(path.parent, [".txt"]), tree)
    rows = read_transcript_list(path, lines, tree, options)
    _assign_directory_splits(rows, path.parent, tree)
    return rows if any(row.text for row in rows) else []


def read_field_directory(directory: Path, options: ReadOptions) -> list[Utterance]:
    """Pair the recordings under `directory` with their transcripts. Returns no rows if none has one.

    Raises:
        LayoutError: If two files give different transcripts for one recording, or a file is ambiguous.
    """
    directory = directory.absolute()
    tree = AudioTree(options.audio_root or directory)
    files = list_visible_files(directory, {*ANNOTATION_SUFFIXES, *_SIDECAR_SUFFIXES, *_LIST_SUFFIXES})
    annotation_files = [path for path in files if path.suffix.lower() in ANNOTATION_SUFFIXES]
    rows = [row for path in annotation_files for row in read_annotations(path, tree, options)]
    if not (rows and "text" in options.columns):  # Naming a tier chooses the annotation files.
        rows += _read_text_files(sorted(set(files) - set(annotation_files)), directory, tree, options)
    if not any(row.text for row in rows):
        for row in rows:
            if isinstance(row.audio, ReadFailure) and row.audio.kind == "malformed_row":
                raise LayoutError(f"No transcript in {directory} can be read. {row.audio.message}")
        return []
    rows = _merge_rows(rows)
    # A recording without a transcript is a row too, so that the audit reports it.
    paired = {get_name_key(row.audio) for row in rows if isinstance(row.audio, str)}
    unpaired = [path for path in tree.files if get_name_key(str(path)) not in paired]
    rows += [Utterance(path.relative_to(tree.root).as_posix(), str(path), source=str(path)) for path in unpaired]
    _assign_directory_splits(rows, directory, tree)
    return rows


def _read_text_files(files: list[Path], directory: Path, tree: AudioTree, options: ReadOptions) -> list[Utterance]:
    rows = read_sidecars([path for path in files if path.suffix.lower() in _SIDECAR_SUFFIXES], directory, tree)
    sidecars, linkers = {row.source for row in rows}, {}
    for path in files if tree.files else ():
        if str(path) in sidecars or path.suffix.lower() not in _LIST_SUFFIXES or _KALDI_MAP.match(path.name):
            continue
        try:
            lines = read_lines(path)
        except DondoError as error:
            log.warning("Skipped a file. %s", error)
            continue
        if links := parse_linker(lines):
            linkers[path] = links
        elif path.suffix.lower() == ".txt" and is_manifest(path, options, requires_text=True):
            rows += read_manifest(path, options)
        else:
            rows += read_transcript_list(path, lines, tree, options)
    return rows + read_linkers(linkers, files, tree)


def _merge_rows(rows: Sequence[Utterance]) -> list[Utterance]:
    """Keep one source for each recording. Other sources may repeat its transcript, or give only its split."""
    sources_by_audio: dict[str, dict[str, list[Utterance]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if isinstance(row.audio, str):
            sources_by_audio[row.audio][row.source].append(row)
    redundant_ids: set[int] = set()
    for audio, sources in sources_by_audio.items():
        first, *others = sorted(sources.values(), key=lambda group: not group[0].text)
        if len(whole_file_texts := {row.text for row in first if row.offset_s is None and row.text}) > 1:
            raise LayoutError(
                f"{first[0].source_location} and {first[-1].source_location} are among {len(whole_file_texts)} "
                f"different transcripts of {audio}. Remove the wrong ones."
            )
        for other in others:
            if other[0].text and _summarize_transcripts(other) != _summarize_transcripts(first):
                raise LayoutError(
                    f"{first[0].source_location} and {other[0].source_location} give different transcripts for "
                    f"{audio}. Give the file to use, name a tier with --column text=TIER, or move the other files away."
                )
            if first[0].split and other[0].split not in (None, first[0].split):
                continue  # The audit reports the overlap, and keeps the later split.
            for row in first:
                row.split = row.split or other[0].split
            redundant_ids.update(map(id, other))
    return [row for row in rows if id(row) not in redundant_ids]


def _summarize_transcripts(rows: Sequence[Utterance]) -> set[tuple[object, ...]]:
    return {(round(row.offset_s or 0, 2), *(row.text or "").split()) for row in rows}


def _assign_directory_splits(rows: Sequence[Utterance], directory: Path, tree: AudioTree) -> None:
    for row in rows:
        audio_name = row.audio.removeprefix(str(tree.root)) if isinstance(row.audio, str) else ""
        names = (Path(name).as_posix() for name in (audio_name, row.source.removeprefix(str(directory))))
        row.split = row.split or next(filter(None, map(find_directory_split, names)), None)
