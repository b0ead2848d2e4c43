"""The audio files under a directory, for the layouts that pair them with transcripts by name."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path, PurePath

from dondo.data.readers.audio_paths import AUDIO_SUFFIXES
from dondo.data.utterance import ReadFailure


def list_visible_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files under `directory` that have one of `suffixes` and are not hidden, sorted."""
    files = (path for path in directory.rglob("*") if path.suffix.lower() in suffixes)
    return sorted(path for path in files if not any(part.startswith(".") for part in path.relative_to(directory).parts))


def get_name_key(name: str) -> str:
    """Return a path or an id with forward slashes, composed accents, and no audio suffix."""
    stem, suffix = os.path.splitext(name := unicodedata.normalize("NFC", name.replace("\\", "/")))  # noqa: PTH122
    return stem if suffix.lower() in AUDIO_SUFFIXES else name


def select_single_file(paths: Sequence[Path], name: str, directory: Path) -> str | ReadFailure:
    """Return the only one of `paths`, the matches for `name` under `directory`, or else why there is none."""
    if len(paths) > 1:
        return ReadFailure("ambiguous_audio", f"'{name}' matches both {paths[0]} and {paths[1]}. Rename or move one.")
    if not paths:
        return ReadFailure("missing_audio", f"No audio file under {directory} is named '{name}'. Set the audio root.")
    return str(paths[0])


class AudioTree:
    """An index of the audio files under `root` by stem."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.files = list_visible_files(self.root, AUDIO_SUFFIXES)
        self.directories = {path.parent for path in self.files}
        self._ancestors = {parent for directory in self.directories for parent in (directory, *directory.parents)}
        self._files_by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in self.files:
            self._files_by_stem[get_name_key(path.name)].append(path)

    def find_files(self, name: str) -> list[Path]:
        """Return the files with the stem of `name`, in any directory."""
        return self._files_by_stem.get(get_name_key(name).rpartition("/")[2], [])

    def find_scope(self, transcript_file: Path) -> Path:
        """Return the directory with the audio of a transcript file: the one named after it, or the nearest."""
        candidates = (transcript_file.with_suffix(""), *transcript_file.parents)
        return next((path for path in candidates if path in self._ancestors and self._contains(path)), self.root)

    def create_locator(self, names: Iterable[str], transcript_file: Path) -> Callable[[str], str | ReadFailure]:
        """Return a function from each of `names` to its file.

        The scope, and the number of directories of a name that must match, are decided once for all names. A missing
        file therefore never resolves to another speaker's file of the same name.
        """
        scope = self.find_scope(transcript_file)
        scope_parts = scope.parts
        scores = {
            name: {
                path: _count_common_directories(name, path)
                for path in self.find_files(name)
                if path.parts[: len(scope_parts)] == scope_parts
            }
            for name in names
        }
        required_count = max((score for by_path in scores.values() for score in by_path.values()), default=0)

        def locate_audio(name: str) -> str | ReadFailure:
            min_score = min(required_count, get_name_key(name).count("/"))
            paths = [path for path, score in scores[name].items() if score >= min_score]
            same_suffix = [path for path in paths if name.lower().endswith(path.suffix.lower())]
            return select_single_file(same_suffix or paths, name, scope)

        return locate_audio

    def _contains(self, path: Path) -> bool:
        return path.is_relative_to(self.root)


def _count_common_directories(name: str, path: PurePath) -> int:
    pairs = zip(reversed(get_name_key(name).split("/")[:-1]), reversed(path.parts[:-1]), strict=False)
    matches = [first == unicodedata.normalize("NFC", second) for first, second in pairs]
    return [*matches, False].index(False)
