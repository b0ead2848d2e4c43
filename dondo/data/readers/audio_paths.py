"""Resolving the audio paths of a manifest to files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from dondo.data.readers.columns import parse_split_name
from dondo.data.utterance import ReadFailure
from dondo.errors import DondoError

AUDIO_SUFFIXES = {
    *(".wav", ".flac", ".mp3", ".opus", ".ogg", ".oga", ".m4a", ".mp4", ".aac", ".webm"),
    *(".amr", ".3gp", ".wma", ".aif", ".aiff", ".sph", ".caf", ".mka"),
    *(".mkv", ".mov", ".avi", ".m4v", ".mpg", ".mpeg"),
}
MAX_SAMPLED_ROWS = 64
_ABSOLUTE_PATH = re.compile(r"[A-Za-z]:/|/")


class AudioLocator:
    """Infers one base directory for a whole manifest, so that a missing file never resolves to a same-named one.

    Args:
        names: The audio path or id of every row.
        manifest_directory: The directory that contains the manifest.
        audio_root: The user's base directory. It replaces `manifest_directory`.

    Raises:
        DondoError: If `audio_root` is not a directory.
    """

    def __init__(self, names: Sequence[str | None], manifest_directory: Path, audio_root: Path | None) -> None:
        if audio_root and not audio_root.is_dir():
            raise DondoError(f"The audio root ({audio_root}) is not a directory. Check the path.")
        self.directory = (audio_root or manifest_directory).absolute()
        sampled_names = [name.replace("\\", "/") for name in names[:: len(names) // MAX_SAMPLED_ROWS + 1] if name]
        roots = [self.directory, self.directory / "clips"]
        if not audio_root:
            roots += [Path.cwd(), *self.directory.parents[:2]]
        self._list_directory = cache(_list_directory)
        self.base = max(map(str, roots), key=lambda base: self._count_existing(sampled_names, base, 0))
        self.strip_count = 0  # Leading path components to remove.
        is_found = bool(self._count_existing(sampled_names, self.base, 0))
        # For paths from another machine, or with extra leading directories, strip the fewest components.
        self.strips_relative_paths = not is_found
        unresolved = [name for name in sampled_names if self.strips_relative_paths or _ABSOLUTE_PATH.match(name)]
        # Bare names and ids are searched for in all subdirectories.
        self.matches_by_name = not is_found and not any("/" in name for name in sampled_names)
        if self.matches_by_name or not unresolved or self._count_existing(unresolved, self.base, 0):
            return
        distinct_names = {name.replace("\\", "/") for name in names if name}
        for strip_count in range(1, max(name.count("/") for name in unresolved) + 1):
            # A bare file name that matches in an unrelated directory would be a coincidence.
            is_bare = any(name.count("/") <= strip_count for name in unresolved)
            bases = [self.base] if is_found else list(map(str, roots[:2] if is_bare else roots))
            base = max(bases, key=lambda base: self._count_existing(unresolved, base, strip_count))
            if self._count_existing(unresolved, base, strip_count):
                if len({self._join_path(name, base, strip_count) for name in distinct_names}) == len(distinct_names):
                    self.base, self.strip_count = base, strip_count
                return
        if is_found or not all(map(_ABSOLUTE_PATH.match, unresolved)):
            return
        file_names = {unicodedata.normalize("NFC", name.rpartition("/")[2]) for name in distinct_names}
        self.matches_by_name = len(file_names) == len(distinct_names) and not file_names.isdisjoint(self._files_by_name)

    def __call__(self, name: str | None) -> str | ReadFailure:
        if not name:
            return ReadFailure("missing_audio", "The row has no audio path. Fill in its audio column.")
        name = name.replace("\\", "/")
        if not self.matches_by_name:
            return self._join_path(name, self.base, self.strip_count)
        paths = self._files_by_name.get(unicodedata.normalize("NFC", name.rpartition("/")[2]), [])
        if split := find_directory_split(name):  # `test/1.wav` is not `train/1.wav`.
            root = str(self.directory)
            paths = [path for path in paths if find_directory_split(path.removeprefix(root)) in (None, split)]
        if len(paths) == 1:
            return paths[0]
        if paths:
            return ReadFailure("ambiguous_audio", f"'{name}' matches both {paths[0]} and {paths[1]}. Give its path.")
        return ReadFailure(
            "missing_audio", f"No audio file under {self.directory} is named '{name}'. Set the audio root."
        )

    def _count_existing(self, names: Sequence[str], base: str, strip_count: int) -> int:
        return sum(_is_file(self._join_path(name, base, strip_count)) for name in names)

    def _join_path(self, name: str, base: str, strip_count: int) -> str:
        if strip_count and (self.strips_relative_paths or _ABSOLUTE_PATH.match(name)):
            name = name.split("/", strip_count)[-1]
        path = os.path.join(base, name)  # noqa: PTH118 (pathlib is several times slower, on millions of rows)
        return path if path.isascii() or _is_file(path) else self._match_normal_form(Path(path))

    def _match_normal_form(self, path: Path) -> str:
        """macOS decomposes the accents in file names, and most editors compose them."""
        resolved = Path(path.anchor)
        for part in path.parts[1:]:
            entries = {} if part.isascii() else self._list_directory(str(resolved))
            resolved /= entries.get(unicodedata.normalize("NFC", part), part)
        return str(resolved)

    @cached_property
    def _files_by_name(self) -> dict[str, list[str]]:
        """Audio files by name and by stem, for manifests that give only an id."""
        files = defaultdict(list)
        for directory, _, names in os.walk(self.directory):
            for name in names:
                stem, dot, suffix = unicodedata.normalize("NFC", name).rpartition(".")
                if dot + suffix.lower() in AUDIO_SUFFIXES:
                    files[stem + dot + suffix].append(f"{directory}/{name}")
                    files[stem].append(f"{directory}/{name}")
        return files


def find_directory_split(path: str) -> str | None:
    """Return the split named by the innermost directory of `path` that names one."""
    return next(filter(None, map(parse_split_name, reversed(path.split("/")[:-1]))), None)


def _list_directory(directory: str) -> dict[str, str]:
    """Map the NFC name of each entry to its name on disk."""
    try:
        return {unicodedata.normalize("NFC", name): name for name in os.listdir(directory)}  # noqa: PTH208
    except (OSError, ValueError):
        return {}


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib raises for a name that is too long)
