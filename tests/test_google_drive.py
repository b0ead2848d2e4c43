"""Releasing Google Drive quota, on a mock mount whose trash is a set of hard links."""

import mmap
import sys
from types import SimpleNamespace

import psutil
import pytest

from dondo.google_drive import DRIVE_FILE_SYSTEM_TYPE, release_drive_quota
from dondo.training.recipe.schema import load_recipe
from dondo.training.run_directory import RunDirectory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Colab runs Linux.")


@pytest.fixture
def mount_point(tmp_path, monkeypatch):
    (directory := tmp_path / "drive").mkdir()
    partitions = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(directory), fstype=DRIVE_FILE_SYSTEM_TYPE),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    return directory


def test_only_unmapped_regular_files_on_the_mount_are_truncated(mount_point, tmp_path):
    files = [mount_point / "unused", mount_point / "mapped", mount_point / "link_target", tmp_path / "local"]
    for file in files:
        file.write_bytes(b"weights")
    unused, mapped, link_target, local = files
    (link := mount_point / "link").symlink_to(link_target)
    with mapped.open("rb") as source, mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ):
        release_drive_quota([unused, mapped, link, local, mount_point, mount_point / "missing"])
    assert [file.stat().st_size for file in files] == [0, 7, 7, 7]


def test_replaced_checkpoint_is_empty_in_the_trash(mount_point, recipe, tmp_path):
    run = RunDirectory(load_recipe(recipe, [f"output={mount_point / 'run'}"]), is_writer=True)
    replaced, best = (run.get_checkpoint_directory("main", step) / "model.safetensors" for step in (1, 2))
    for file in (replaced, best):
        file.parent.mkdir(parents=True)
        file.write_bytes(b"weights")
    (trashed := tmp_path / "trashed").hardlink_to(replaced)
    run.set_best_checkpoint(best.parent)
    run.commit()
    assert (replaced.exists(), trashed.read_bytes(), best.read_bytes()) == (False, b"", b"weights")
