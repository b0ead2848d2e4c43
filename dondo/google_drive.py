"""Deleting large files on Colab's Google Drive mount, where a deleted file stays in the trash and uses quota."""

import os
from collections.abc import Iterable
from pathlib import Path

import psutil

DRIVE_FILE_SYSTEM_TYPE = "fuse.drive"


def release_drive_quota(paths: Iterable[Path]) -> None:
    """Truncate those of `paths` that are files on a Drive mount. Call it only on files that are about to be deleted.

    A file that this process has memory-mapped is left whole, since reading the mapping would then raise SIGBUS.
    """
    partitions = psutil.disk_partitions(all=True)
    mount_points = [partition.mountpoint for partition in partitions if partition.fstype == DRIVE_FILE_SYSTEM_TYPE]
    if not mount_points:
        return
    mapped_paths = {Path(mapping.path) for mapping in psutil.Process().memory_maps()}
    for file in {path.resolve() for path in paths if path.is_file() and not path.is_symlink()} - mapped_paths:
        if any(map(file.is_relative_to, mount_points)):
            os.truncate(file, 0)
