"""Publishing a model or a prepared corpus: stage its files, and upload them unless it is a dry run."""

import logging
import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from dondo.artifacts.export import require_weights
from dondo.artifacts.run import is_run_directory
from dondo.errors import DondoError
from dondo.escaping import escape_control_characters
from dondo.files import atomic_create_directory
from dondo.inference.checkpoint import find_checkpoint, find_run_directory
from dondo.publishing.card_rendering import PublisherInfo
from dondo.publishing.upload import Repository

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    """Where the files go.

    Attributes:
        repo_id: OWNER/NAME on the Hub.
        public: Whether to make the repository public.
        dry_run: Whether to skip the upload.
        output_directory: Where to keep the staged files. A dry run defaults to NAME.
    """

    repo_id: str
    public: bool = False
    dry_run: bool = False
    output_directory: Path | None = None


@dataclass(frozen=True)
class PublishResult:
    url: str | None  # None after a dry run.
    output_directory: Path | None
    file_sizes: dict[str, int]  # In bytes, by path in the repository.


def publish_model(
    path: Path, destination: Destination, publisher_info: PublisherInfo, export: Path | None, *, include_lm: bool
) -> PublishResult:
    """Publish the finished run or the checkpoint at `path`, optionally with an ONNX export and its language models.

    Raises:
        DondoError: If `path` has no finished model, staging fails, or the Hub refuses the upload.
    """
    repository = Repository(destination.repo_id, "model")
    try:
        checkpoint_directory = find_checkpoint(path)
    except DondoError as error:
        if not path.exists() or is_run_directory(path):
            raise
        raise DondoError(f"{error} To publish a corpus, pass the output directory of `dondo prepare`.") from None
    require_weights(checkpoint_directory)
    run_directory = find_run_directory(checkpoint_directory)
    if run_directory and checkpoint_directory.resolve().parent != run_directory:
        raise DondoError(f"The run in {run_directory} is not finished. Run its training command again first.")
    from dondo.publishing.staging import REPLACED_PATTERNS, stage_repository  # Deferred: it imports torch.

    def stage_files(directory: Path) -> None:
        transcript = stage_repository(
            checkpoint_directory,
            run_directory,
            directory,
            repository.repo_id,
            publisher_info,
            export,
            include_lm=include_lm,
        )
        log.info(
            "The staged model reloads, and transcribes a synthetic sample as the original does: %s",
            escape_control_characters(transcript),
        )

    return _stage_and_upload(repository, destination, stage_files, REPLACED_PATTERNS)


def publish_dataset(
    path: Path,
    destination: Destination,
    publisher_info: PublisherInfo,
    metadata_columns: Sequence[str] = (),
    workers: int | None = None,
) -> PublishResult:
    """Publish the prepared corpus at `path` as a dataset. See `stage_dataset` for the last two arguments.

    Raises:
        DondoError: If staging fails, or the Hub refuses the upload.
    """
    repository = Repository(destination.repo_id, "dataset")
    from dondo.publishing.dataset_staging import REPLACED_PATTERNS, stage_dataset  # Deferred: it imports `datasets`.

    def stage_files(directory: Path) -> None:
        stage_dataset(path, directory, repository.repo_id, publisher_info, metadata_columns, workers)

    return _stage_and_upload(repository, destination, stage_files, REPLACED_PATTERNS)


def _stage_and_upload(
    repository: Repository,
    destination: Destination,
    stage_files: Callable[[Path], None],
    replaced_patterns: Collection[str],
) -> PublishResult:
    output_directory, url = destination.output_directory, None
    if destination.dry_run:
        output_directory = output_directory or Path(repository.repo_id.partition("/")[2])
    else:
        repository.require_access(public=destination.public)
    with ExitStack() as stack:
        # The output directory appears only after the upload, so that a failed command can be repeated unchanged.
        directory = Path(
            stack.enter_context(atomic_create_directory(output_directory))
            if output_directory
            else stack.enter_context(tempfile.TemporaryDirectory())
        )
        stage_files(directory)
        files = {
            path.relative_to(directory).as_posix(): path for path in sorted(directory.rglob("*")) if path.is_file()
        }
        file_sizes = {name: path.stat().st_size for name, path in files.items()}
        if not destination.dry_run:
            url = repository.upload_files(files, replaced_patterns, public=destination.public)
    return PublishResult(url, output_directory, file_sizes)
