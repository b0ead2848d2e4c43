"""Uploading staged files to the Hub in one commit, so that a repository never holds a partial model or dataset."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoCard, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from dondo.errors import DondoError
from dondo.escaping import escape_control_characters
from dondo.files import read_text
from dondo.publishing.card_rendering import CARD_FILE

_RETRY_STATUS_CODES = (408, 429)  # Other client errors fail in the same way on every attempt.


@dataclass(frozen=True)
class Repository:
    """A repository on the Hub, which need not exist. Raises `DondoError` unless `repo_id` is a valid OWNER/NAME."""

    repo_id: str
    repo_type: Literal["model", "dataset"]

    def __post_init__(self) -> None:
        with suppress(HFValidationError):
            validate_repo_id(self.repo_id)
            if "/" in self.repo_id:
                return
        raise DondoError("The repository must be named OWNER/NAME, in letters, digits, '-', '_' and '.'.")

    def require_access(self, *, public: bool) -> None:
        """Raise `DondoError` if the token is missing or rejected, or the repository is public and `public` is False."""
        if not get_token():
            raise DondoError("Publishing needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")
        with self._convert_errors():
            HfApi().whoami()
            try:
                is_private = HfApi().repo_info(self.repo_id, repo_type=self.repo_type).private
            except RepositoryNotFoundError:
                return
        if not is_private and not public:
            raise DondoError(
                f"{self.repo_id} exists and is public. Add --public to publish there, or choose another name."
            )

    def upload_files(self, files: Mapping[str, Path], replaced_patterns: Collection[str], *, public: bool) -> str:
        """Have the Hub validate the card, create the repository as private if it does not exist, and commit `files`.

        Args:
            files: Local files, by their path in the repository. One is the card.
            replaced_patterns: Globs of an earlier upload's files that would be loaded with the new ones. They are
                deleted, and other files are kept.
            public: Whether to make the repository public once the commit has succeeded.

        Returns:
            The repository's URL.

        Raises:
            DondoError: If the Hub refuses a request, with its reason, or if the upload fails.
        """
        api, repo_id, repo_type = HfApi(), self.repo_id, self.repo_type
        with self._convert_errors():
            self._validate_card(read_text(files[CARD_FILE]))
            url = api.create_repo(repo_id, repo_type=repo_type, private=True, exist_ok=True)
            deletions = [
                CommitOperationDelete(name)
                for name in api.list_repo_files(repo_id, repo_type=repo_type)
                if name not in files and any(fnmatch(name, pattern) for pattern in replaced_patterns)
            ]
            additions = [CommitOperationAdd(name, path) for name, path in files.items()]
            api.create_commit(
                repo_id, [*deletions, *additions], repo_type=repo_type, commit_message="Publish with dondo"
            )
            if public:
                api.update_repo_settings(repo_id, repo_type=repo_type, private=False)
        return str(url)

    def _validate_card(self, content: str) -> None:
        try:
            RepoCard(content).validate(self.repo_type)
        except ValueError as error:
            raise DondoError(
                f"The Hub refused the card's metadata ({_get_reason(error)}), so nothing was created or uploaded. "
                "Use --dry-run to inspect the card."
            ) from None

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except DondoError:
            raise
        except Exception as error:  # The Hub client raises its own errors, its HTTP library's, and OSError.
            http_error, reason = _find_http_error(error), _get_reason(error)
            status_code = http_error.response.status_code if http_error else 0
            if status_code == 401:
                message = (
                    f"The Hub rejected the token (401): {reason}. It needs write access to {self.repo_id}: "
                    "run `hf auth login`, or set HF_TOKEN, which takes precedence."
                )
            elif 400 <= status_code < 500 and status_code not in _RETRY_STATUS_CODES:
                hint = ", and check that the token has write access" * (status_code == 403)
                message = f"The Hub refused to publish {self.repo_id} ({status_code}): {reason}. Resolve that{hint}."
            else:
                message = f"Publishing to {self.repo_id} did not finish ({reason}). Run the same command again."
            raise DondoError(message) from None


def _find_http_error(error: BaseException | None) -> HfHubHTTPError | None:
    """The Hub client wraps some HTTP errors in a `ValueError` or a `RuntimeError`."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return error if isinstance(error, HfHubHTTPError) else None


def _get_reason(error: Exception) -> str:
    """Return the Hub's own message if it sent one, else the client's, on one line and without the token."""
    http_error = _find_http_error(error)
    reason = (http_error and http_error.server_message) or str(error).strip() or type(error).__name__
    return escape_control_characters(" ".join(reason.split())).replace(get_token() or "hf_", "***").rstrip(".")
