"""Matching another system's output to the rows of a corpus."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from dondo.data.readers.audio_paths import AUDIO_SUFFIXES
from dondo.data.utterance import Utterance, format_segment_name
from dondo.errors import DondoError
from dondo.escaping import escape_control_characters, escape_csv_cell, escape_path
from dondo.evaluation.hypothesis_files import HypothesisEntry, read_hypotheses
from dondo.evaluation.report import ScoredRow
from dondo.text.normalizer import TextRules

MAX_PATH_PARTS = 4  # Trailing components of an audio path that a hypothesis key may use.


def score_hypotheses(
    rows: Sequence[Utterance], supersets: Sequence[Sequence[Utterance]], path: Path, rules: TextRules
) -> list[ScoredRow]:
    """Score the hypotheses in a file against `rows`.

    Args:
        rows: The rows to score.
        supersets: The row sets that `rows` were selected from, smallest first. The file may cover one of them.
        path: A file of hypotheses, or a directory of subtitles.
        rules: The text normalisation for both sides.

    Returns:
        One scored row for each of `rows`. A row without a hypothesis is scored as empty, with `problem` set.

    Raises:
        DondoError: The file is ambiguous, or a hypothesis matches no row or several.
    """
    matcher = _RowMatcher([rows, *supersets], path)
    entries = read_hypotheses(
        path, matcher.find_rows, [len(scope) for scope in matcher.scopes], matcher.match, rules.unformatted
    )
    hypotheses = {id(row): entry.text for row, entry in zip(matcher.match(entries), entries, strict=True)}
    return [
        ScoredRow.from_utterance(
            row, hypotheses.get(id(row), ""), rules, None if id(row) in hypotheses else "It has no hypothesis."
        )
        for row in rows
    ]


class _RowMatcher:
    def __init__(self, scopes: Sequence[Sequence[Utterance]], path: Path) -> None:
        self.scopes, self.path = scopes, path
        self._indexes: dict[tuple[int, bool], dict[str, list[Utterance]]] = {}

    def find_rows(self, key: str) -> list[Utterance]:
        """Look up ids before audio names, and the scored rows before the supersets: ids may repeat between splits."""
        lookups = (
            self._get_index(scope_index, by_id).get(name)
            for name in _generate_key_variants(key)
            for by_id in (True, False)
            for scope_index in range(len(self.scopes))
        )
        return next(filter(None, lookups), [])

    def match(self, entries: Sequence[HypothesisEntry]) -> Sequence[Utterance]:
        """Return the corpus row of each entry."""
        for rows in self.scopes:
            if len(entries) == len(rows) and (
                not any(entry.key for entry in entries)
                or all(
                    entry.key == row.id or entry.key in _escape_name(row.id)
                    for entry, row in zip(entries, rows, strict=True)
                )
            ):
                return rows
        if not all(entry.key for entry in entries):
            raise DondoError(
                f"{self.path} has {len(entries)} hypotheses for {len(self.scopes[0])} rows, and not all have an id. "
                "Give each the id or audio path of its row."
            )
        matched: dict[int, Utterance] = {}
        for entry in entries:
            if len(rows := self.find_rows(str(entry.key))) != 1:
                matches = "several rows" if rows else "no row"
                raise DondoError(
                    f"{self.path}: '{entry.key}' matches {matches} of the data. Give each hypothesis its own row's id."
                )
            if id(rows[0]) in matched:
                raise DondoError(f"{self.path} has two hypotheses for '{rows[0].id}'. Remove one.")
            matched[id(rows[0])] = rows[0]
        return list(matched.values())

    def _get_index(self, scope_index: int, by_id: bool) -> dict[str, list[Utterance]]:
        if (scope_index, by_id) not in self._indexes:
            index = self._indexes[scope_index, by_id] = defaultdict(list)
            for row in self.scopes[scope_index]:
                for name in _escape_name(row.id) if by_id else _get_audio_names(row):
                    index[name].append(row)
        return self._indexes[scope_index, by_id]


def _generate_key_variants(key: str) -> Iterator[str]:
    """Yield the key, its absolute path, and its path suffixes from longest to shortest."""
    yield key
    yield (key := key.replace("\\", "/"))
    yield str(Path(key).absolute())
    parts = PurePosixPath(key).parts
    yield from ("/".join(parts[start:]) for start in range(1, len(parts)))


def _get_audio_names(row: Utterance) -> set[str]:
    if not isinstance(row.audio, str):  # Its default id is then the audio's name in the manifest.
        return {row.id.removesuffix(suffix)} if (suffix := PurePosixPath(row.id).suffix) in AUDIO_SUFFIXES else set()
    file = PurePosixPath(row.audio)
    path_suffixes = ["/".join(file.parts[-count:]) for count in range(1, MAX_PATH_PARTS + 1)]
    names = {row.audio, *path_suffixes, *(name.removesuffix(file.suffix) for name in path_suffixes)}
    return {format_segment_name(form, row.offset_s) for name in names for form in _escape_name(name)}


def _escape_name(name: str) -> set[str]:
    """Return the name, and each escaped form in which `dondo transcribe` writes it."""
    return {
        name,
        escape_csv_cell(name),
        name if name.isprintable() else escape_control_characters(name),
        escape_path(name),
    }
