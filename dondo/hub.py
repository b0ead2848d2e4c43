"""The Hugging Face Hub: distinguishing its ids from local paths, downloading datasets, and reporting errors."""

import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dondo.errors import DondoError

MIN_FREE_BYTES = 2**28  # After a download.
MAX_SMALL_FILE_BYTES = 2**25  # Smaller files are downloaded concurrently.
DOWNLOAD_THREAD_COUNT = 8

log = logging.getLogger(__name__)


class DownloadError(DondoError):
    """Files are not in the Hub cache, and cannot be downloaded to it."""


class DatasetSnapshot(NamedTuple):
    """One commit of a dataset repository, whose files are downloaded to the Hub cache on request."""

    repo: str
    commit: str

    @property
    def directory(self) -> Path:
        from huggingface_hub import constants

        name = f"datasets--{self.repo.replace('/', '--')}"
        return Path(constants.HF_HUB_CACHE, name, "snapshots", self.commit).expanduser().absolute()

    def list_files(self) -> dict[str, Any]:
        """Return the Hub's `RepoFile` for each path."""
        from huggingface_hub import HfApi, RepoFile

        entries = HfApi().list_repo_tree(self.repo, recursive=True, revision=self.commit, repo_type="dataset")
        return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}

    def download(self, paths: Iterable[str]) -> None:
        """State the size of the `paths` that are not cached, and download them. Repeating the call resumes.

        Raises:
            DownloadError: If the Hub is disabled or unreachable, or the disk cannot hold the files.
        """
        from huggingface_hub import constants

        directory = self.directory
        if not (missing := [path for path in dict.fromkeys(paths) if not (directory / path).is_file()]):
            return
        cache_directory = directory.parents[2]
        if constants.HF_HUB_OFFLINE:
            raise DownloadError(
                f"{len(missing)} files of {self.repo}, such as {missing[0]}, are not in {cache_directory}, and "
                "HF_HUB_OFFLINE is set. Run the command once with a network connection and the same HF_HOME."
            )
        with convert_hub_errors(self.repo):
            files = self.list_files()
            # A file that an earlier commit shares is linked, and not downloaded again.
            blobs = {files[path].lfs.sha256 if files[path].lfs else path: files[path].size for path in missing}
            size = sum(size for name, size in blobs.items() if not (directory.parents[1] / "blobs" / name).exists())
            _require_free_space(cache_directory, size, self.repo)
            log.info(
                "Downloading %s (%d files) of %s to %s.", format_size(size), len(missing), self.repo, cache_directory
            )
            self._download_files(missing, are_small=size < len(missing) * MAX_SMALL_FILE_BYTES)

    def _download_files(self, paths: list[str], *, are_small: bool) -> None:
        from huggingface_hub import hf_hub_download
        from tqdm import tqdm

        from dondo.progress import create_progress_bar

        download = partial(hf_hub_download, self.repo, repo_type="dataset", revision=self.commit)
        silent_bar: Any = lambda **_: tqdm(disable=True)  # noqa: E731
        pool = ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT)
        try:
            # Large files are downloaded in this thread, where Ctrl+C stops them.
            results = pool.map(partial(download, tqdm_class=silent_bar), paths) if are_small else map(download, paths)
            with create_progress_bar("downloading", len(paths), "file") as bar:
                for _ in results:
                    bar.update()
        finally:
            pool.shutdown(cancel_futures=True)


def format_size(byte_count: int) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"


def _require_free_space(directory: Path, byte_count: int, repo: str) -> None:
    free_bytes = shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free
    if byte_count + MIN_FREE_BYTES > free_bytes:
        raise DownloadError(
            f"The download of {repo} needs {format_size(byte_count)} and a reserve of {format_size(MIN_FREE_BYTES)}, "
            f"but {directory} has {format_size(free_bytes)} free. Set HF_HOME to a larger disk, or use a subset: "
            "`dondo prepare --max-hours H`, or data.max_hours in a recipe."
        )


def is_hub_id(name: str) -> bool:
    """Whether `name` has the form `owner/repo`, and `owner` is not a local directory.

    A mistyped local path must not be sent to the Hub, nor download a third party's repository of that name.
    """
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.is_dir()


def get_public_hub_id(source: str) -> str | None:
    """Return `source` if it is a Hub id, with any `:config`. Return None for a local path, which is private."""
    repo = source.partition(":")[0]
    return source if is_hub_id(repo) and not Path(repo).exists() else None


@contextmanager
def convert_hub_errors(repo: str) -> Iterator[None]:
    """Convert any error from downloading `repo` into a `DownloadError`."""
    try:
        yield
    except DondoError:
        raise
    except Exception as error:  # The Hub client raises its own, HTTP and OS errors, with no common base class.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DownloadError(
            f"'{repo}' is not a local path, and could not be fetched from the Hub ({cause}). Check the name and the "
            "connection; if it is gated or private, accept its terms and run `hf auth login`. Completed files are kept."
        ) from None
