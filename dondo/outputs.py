"""Protecting existing files from a command's output options.

A command replaces only a file that dondo wrote and that has not changed since. To detect this, it stores the SHA-256 of
each output in the user's cache directory, under a hash of its path.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dondo.errors import DondoError
from dondo.files import is_special_file

_MODEL_FILES = ("*config.json", "vocab.json", "*tokens*.json", "run.json", "*.safetensors", "*.bin", "*.onnx*")


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None], overwrite: bool) -> None:
    """Reject output paths that would destroy a file. Call it before any slow work.

    Args:
        outputs: The paths that the command will write. None, pipes and devices are skipped.
        inputs: The paths that the command reads, which are never replaced.
        overwrite: Allows replacing a file that was edited or that dondo did not write.

    Raises:
        DondoError: If an output is repeated, is a directory or an input, or needs `overwrite`.
    """
    paths = [path for path in outputs if path and not is_special_file(path)]
    if len({path.resolve() for path in paths}) < len(paths):
        raise DondoError("Two outputs have the same name. Give each its own file.")
    existing = [path for path in paths if path.exists()]
    input_ids = {_get_file_id(Path(name)) for name in set(inputs) if name} if existing else set()
    for path in existing:
        if path.is_dir():
            raise DondoError(f"{path} is a directory. Give a file name.")
        if _get_file_id(path) in input_ids:
            raise DondoError(f"{path} is one of the inputs. Write to another file.")
        if not (overwrite or path.stat().st_size == 0 or _is_unchanged_output(path)):
            raise DondoError(
                f"{path} exists, and was edited or was not written by dondo. Choose another name, or give --overwrite."
            )


@contextmanager
def writing_output(path: Path, overwrite: bool) -> Iterator[Path]:
    """Check `path` again, since it may have been edited during the work, and record what the block writes to it."""
    check_outputs([path], (), overwrite)
    yield path
    if not is_special_file(path):
        with suppress(OSError, RuntimeError):  # Without a writable home directory, replacing it needs --overwrite.
            (record_path := _get_record_path(path)).parent.mkdir(parents=True, exist_ok=True)
            record_path.write_bytes(_hash_file(path))


def list_model_files(model: str | Path | None) -> list[Path]:
    """List the files that loading a local model reads, other than its language models."""
    directories = [Path(model).expanduser(), Path(model, "model").expanduser()] if model else []
    return [file for directory in directories for pattern in _MODEL_FILES for file in directory.glob(pattern)]


def _is_unchanged_output(path: Path) -> bool:
    try:
        return _get_record_path(path).read_bytes() == _hash_file(path)
    except (OSError, RuntimeError):
        return False


def _get_record_path(path: Path) -> Path:
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache_directory / "dondo" / "outputs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        stat_result = path.expanduser().stat()
    except (OSError, ValueError, RuntimeError):
        return None
    return stat_result.st_dev, stat_result.st_ino
