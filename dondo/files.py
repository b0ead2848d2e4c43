"""Reading text files, atomic writes and directory locks."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dondo.errors import DondoError


def read_text(path: Path) -> str:
    """Read UTF-8 text with an optional BOM. Raises `DondoError` if the file is unreadable or not UTF-8."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DondoError(f"{path} is not UTF-8 text (byte {error.start}). Save it again as UTF-8.") from None
    except OSError as error:
        raise DondoError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_json(path: Path) -> Any:
    """Parse a JSON file. Raises `DondoError` if the file is unreadable or invalid."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise DondoError(f"{path} is not valid JSON ({error}). Restore it from a backup.") from None


def require_known_format(record: dict[str, Any], max_version: int, path: Path) -> None:
    """Raise `DondoError` if `record`, read from `path`, has a format version above `max_version`."""
    if record["format"] > max_version:
        raise DondoError(f"{path} was written by a newer dondo (format {record['format']}). Upgrade dondo.")


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def is_special_file(path: Path) -> bool:
    """Whether `path` is a pipe, a device or a file descriptor, which must be written to and never replaced."""
    is_descriptor = re.fullmatch(r"/dev/(std(out|err)|fd/\d+)|/proc/\w+/fd/\d+", path.as_posix())
    return bool(is_descriptor) or (path.exists() and not (path.is_file() or path.is_dir()))


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. A crash leaves the old content or the new.

    A symbolic link is kept, and its target is replaced. A replaced file keeps its permissions.
    """
    if is_special_file(path):
        with tempfile.TemporaryDirectory() as directory:
            yield (temporary := Path(directory, path.name))
            with temporary.open("rb") as source, path.open("ab") as target:
                shutil.copyfileobj(source, target)
        return
    path = path.resolve() if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = _get_temporary_path(path)
    try:
        yield temporary
        flush_to_disk(temporary)
        with suppress(OSError):  # `path` does not exist yet, or the file system has no permission bits.
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_create_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that becomes `path` if the block succeeds.

    Raises:
        DondoError: `path` exists and is not empty.
    """
    if is_nonempty(path):
        raise DondoError(f"{path} already exists and is not empty. Choose another directory, or delete it.")
    path = path.resolve()
    temporary = _get_temporary_path(path)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for file in filter(Path.is_file, temporary.rglob("*")):
            flush_to_disk(file)
        if path.exists():  # It may be the working directory, or contain hidden files.
            for entry in temporary.iterdir():
                entry.replace(path / entry.name)
        else:
            temporary.replace(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.tmp")


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Hard-link `source`, or copy it if that fails. Only for files that are never modified in place."""
    try:
        os.link(Path(source).resolve(), target)
    except OSError:  # Cloud drive mounts do not support hard links.
        flush_to_disk(Path(shutil.copyfile(source, target)))


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def write_json_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and hold an exclusive inter-process lock on it.

    Raises:
        DondoError: Another process holds the lock, or `directory` is not writable.
    """
    from filelock import FileLock, Timeout

    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise DondoError(f"Another dondo process is writing to {directory}. Wait, or choose another output.") from None
    except OSError as error:
        raise DondoError(f"Cannot write to {directory}: {error.strerror}. Choose another output.") from None
    with lock:
        yield


def is_nonempty(path: Path) -> bool:
    """Whether `path` is a file, or a directory with an entry that is not hidden."""
    return path.is_file() or any(not entry.name.startswith(".") for entry in path.glob("*"))


def list_file_versions(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Return each path's name, size and modification time, for a cache key that changes when a file does."""
    return [(path.name, (status := path.stat()).st_size, status.st_mtime_ns) for path in paths]
