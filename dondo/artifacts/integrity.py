"""Detecting a damaged checkpoint before a run resumes from it."""

import zipfile
import zlib
from pathlib import Path

from safetensors import SafetensorError, safe_open

from dondo.artifacts.run import DEV_ROWS_FILE, SHARDED_WEIGHTS_FILE
from dondo.errors import DondoError
from dondo.files import read_json, write_json

CHECKSUMS_FILE = "checksums.json"
ARCHIVE_SUFFIXES = (".pt", ".pth", ".bin")  # `torch.save` writes ZIP files, which hold their own CRCs.
CRC_BLOCK_BYTES = 2**24


def write_checksums(checkpoint: Path) -> None:
    """Write `checksums.json`, which lists every file of `checkpoint` with its CRC-32, or with null for an archive."""
    files = [file for file in sorted(checkpoint.iterdir()) if file.name not in (DEV_ROWS_FILE, CHECKSUMS_FILE)]
    checksums = {file.name: None if file.suffix in ARCHIVE_SUFFIXES else _compute_crc(file) for file in files}
    write_json(checkpoint / CHECKSUMS_FILE, checksums)


def verify_checkpoint(checkpoint: Path, *, resumable: bool) -> None:
    """Raise `DondoError` if a file is missing or damaged. Only `resumable` includes the optimiser's state.

    Without `checksums.json`, weights are checked for truncation only.
    """
    if (checkpoint / CHECKSUMS_FILE).is_file():
        checksums = read_json(checkpoint / CHECKSUMS_FILE)
    else:
        checksums = dict.fromkeys([file.name for file in checkpoint.glob("*.safetensors")] or ["model.safetensors"])
    if resumable:
        is_sharded = SHARDED_WEIGHTS_FILE in checksums or (checkpoint / SHARDED_WEIGHTS_FILE).exists()
        required = ["optimizer.bin" if is_sharded else "optimizer.pt", "scheduler.pt", "trainer_state.json"]
        checksums = dict.fromkeys(required) | checksums
    for name, checksum in checksums.items():
        file = checkpoint / name
        if not resumable and (file.suffix in ARCHIVE_SUFFIXES or name == "trainer_state.json"):
            continue
        if not (file.is_file() and _is_intact(file, checksum)):
            raise DondoError(
                f"Cannot resume: {file} is {'damaged' if file.exists() else 'missing'}. Restore it, or start a new "
                "run with another output. If the weights are intact, model.base can name their directory."
            )


def _is_intact(file: Path, checksum: int | None) -> bool:
    if checksum is not None:
        return _compute_crc(file) == checksum
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "np"):
                return True
        if file.suffix == ".json":
            return bool(read_json(file))
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (SafetensorError, zipfile.BadZipFile, DondoError):
        return False


def _compute_crc(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(CRC_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
