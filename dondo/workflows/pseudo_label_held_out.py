"""Finding the dev and test audio that must not be pseudo-labelled."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dondo.artifacts.fingerprints import EVALUATION_ROLES, ROLE_TEST
from dondo.artifacts.run import read_run_record
from dondo.data.audio_info import AudioInfo
from dondo.data.fingerprints import Fingerprints
from dondo.data.readers import ReadOptions, read_corpus
from dondo.data.readers.audio_paths import find_directory_split
from dondo.data.readers.columns import parse_split_name
from dondo.data.readers.manifest import is_manifest, read_manifest
from dondo.data.readers.sources import WHOLE_CORPUS_TABLES
from dondo.data.readers.tables import TABLE_SUFFIXES
from dondo.data.readers.untranscribed import read_untranscribed
from dondo.data.utterance import SPLITS, Utterance
from dondo.errors import DondoError
from dondo.evaluation.leakage import find_fingerprints, read_dev_references
from dondo.inference.checkpoint import find_run_directory

EVALUATION_SPLITS = SPLITS[1:]

log = logging.getLogger(__name__)


def read_held_out_rows(sources: Sequence[str], exclude: Sequence[str], options: ReadOptions) -> list[Utterance]:
    """Return the dev and test rows of the manifests near `sources`, and those of the corpora in `exclude`.

    A corpus in `exclude` that has neither split counts in full.
    """
    manifests = dict.fromkeys(path for source in sources for path in _find_manifests(Path(source).expanduser()))
    rows = [row for path in manifests for row in _read_evaluation_rows(*path, options)]
    for source in exclude:
        corpus = read_untranscribed(source, ReadOptions())
        rows += [row for row in corpus if row.split in EVALUATION_SPLITS] or corpus
    return rows


def collect_held_out_fingerprints(
    checkpoint: Path | None,
    rows: Sequence[Utterance],
    known: Fingerprints | None,
    inspect_rows: Callable[[Sequence[Utterance]], list[AudioInfo]],
) -> Fingerprints:
    """Return the fingerprints of `rows`, and of the dev and test audio in `known` and in the checkpoint's run."""
    path = checkpoint and find_fingerprints(checkpoint)
    stored = [Fingerprints.from_file(path)] if path else []
    run_directory = checkpoint and find_run_directory(checkpoint)
    # A run from an earlier release has no fingerprints of its test audio.
    if run_directory and not any(len(part.select_role(ROLE_TEST).rows) for part in stored):
        rows = [*rows, *_read_run_rows(run_directory, has_fingerprints=bool(stored))]
    parts = [*stored, *filter(None, [known]), Fingerprints.from_rows(rows, inspect_rows(rows), ROLE_TEST)]
    if not len((fingerprints := Fingerprints.concatenate(parts).select_role(*EVALUATION_ROLES)).rows):
        log.warning("No dev or test audio is known for this model. If the audio may contain any, give --exclude DATA.")
    return fingerprints


def _find_manifests(source: Path) -> Iterator[tuple[Path, str | None]]:
    """Yield each table under or beside `source`, with the split of its subdirectory."""
    if not source.exists():
        return
    source = source.resolve()
    for path in sorted([*source.parent.glob("*"), *source.rglob("*")]):
        if path.suffix.lower() in TABLE_SUFFIXES and path != source:
            is_inside = path.is_relative_to(source)
            name = path.relative_to(source if is_inside else source.parent)
            is_hidden = any(part.startswith((".", "~$")) for part in name.parts)
            may_have_splits = parse_split_name(path.stem) in EVALUATION_SPLITS or path.stem in WHOLE_CORPUS_TABLES
            if not is_hidden and (is_inside or may_have_splits):
                yield path, find_directory_split(name.as_posix())


def _read_evaluation_rows(path: Path, directory_split: str | None, options: ReadOptions) -> list[Utterance]:
    # The caller's column names and audio root apply if they fit, since the table may be of another corpus.
    for candidate in (options, ReadOptions()):
        if is_manifest(path, candidate):
            rows = read_manifest(path, replace(candidate, requires_text=False))
            return [row for row in rows if (row.split or directory_split) in EVALUATION_SPLITS]
    return []


def _read_run_rows(run_directory: Path, *, has_fingerprints: bool) -> Iterator[Utterance]:
    """Yield the dev and test rows of the sources in a run's recipe, where they are still on this machine."""
    recipe = read_run_record(run_directory).recipe
    dev_ids = set() if has_fingerprints else {row_id for row_id, _ in read_dev_references(run_directory)}
    for data in [recipe["data"], *filter(None, (stage["data"] for stage in recipe["stages"]))]:
        options = ReadOptions(data["columns"], (), Path(data["audio_root"]) if data["audio_root"] else None)
        for split, source in [(name, path) for name in SPLITS for path in data[name]]:
            try:
                rows = read_corpus([source], options) if Path(source).expanduser().exists() else []
            except DondoError:
                rows = []
            if not rows:
                log.warning("Cannot check for the run's dev and test audio in %s. Give it with --exclude.", source)
            held_out = [row for row in rows if row.split in EVALUATION_SPLITS or row.id in dev_ids]
            yield from held_out if held_out or split == "train" else rows
