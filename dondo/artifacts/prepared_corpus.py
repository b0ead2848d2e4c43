"""The directory that `dondo prepare` writes: its file names, its record, and the container of its index."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from dondo.files import atomic_write, read_json, require_known_format, write_json

PREPARED_FILE = "prepared.json"
PREPARED_FORMAT = 2  # Written only if the manifests hold a `HubAudioReference`; otherwise 1.
LEDGER_FILE = "ledger.jsonl"
INDEX_FILE = "index.arrow"
INDEX_FORMAT = 1
CACHE_DIRECTORY = ".cache"
AUDIO_DIRECTORY = "audio"  # Audio that the source embedded.
MANIFEST_SPLITS = ("train", "dev", "test")
OTHER_MANIFEST = "other"  # Holds the rows of all other splits.
# The manifest column, and its value, that mark a transcript as a pseudo-label.
TEXT_ORIGIN_COLUMN, MODEL_ORIGIN = "text_origin", "model"
# The columns of a review sheet that hold the hypothesis, and a person's confirmation that it needs no correction.
DRAFT_COLUMN, CONFIRMED_COLUMN = "model_draft", "draft_is_correct"

INDEX_UTTERANCE_COLUMNS = ("id", "audio", "text", "language", "speaker", "split", "offset_s", "duration_s", "line")
# In the order of the fields of `AudioInfo`.
INDEX_AUDIO_COLUMNS = (
    "probe.samples",
    "probe.rate",
    "probe.channels",
    "probe.checksum",
    "probe.peak",
    "probe.clipped_share",
    "probe.signature",
    "probe.spread_s",
    "probe.fault",
    "probe.message",
)


_HUB_REFERENCE = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)@([0-9a-f]{40})/(.+\.parquet)#(.+)/(\d{1,12})")


class HubAudioReference(NamedTuple):
    """A manifest's audio path for one cell of a Parquet file on the Hub. The commit makes it immutable."""

    repo: str
    commit: str
    path: str
    column: str
    row: int

    @classmethod
    def from_text(cls, text: str) -> "HubAudioReference | None":
        match = _HUB_REFERENCE.fullmatch(text)
        if not match or not {"", ".."}.isdisjoint(re.split(r"[/\\:]", match[3])):
            return None
        return cls(match[1], match[2], match[3], match[4], int(match[5]))

    def to_text(self) -> str:
        return f"hf://datasets/{self.repo}@{self.commit}/{self.path}#{self.column}/{self.row}"


class SegmentCounts(TypedDict):
    kept: int
    dropped: dict[str, int]  # By finding kind.


class SplitSize(TypedDict):
    rows: int
    hours: float


@dataclass(frozen=True)
class PreparedRecord:
    """The content of prepared.json. Field names are its keys; the counts are None until `finished` is set."""

    finished: bool
    settings: dict[str, Any]
    rows: int | None = None
    kept: int | None = None
    dropped: dict[str, int] | None = None  # By finding kind.
    pieces: SegmentCounts | None = None  # The segments of long rows.
    splits: dict[str, SplitSize] | None = None
    splits_made_by: dict[str, dict[str, str]] | None = None  # "speaker" or "sentence", by split and language.
    uses_hub_cache: bool | None = None  # True if the manifests hold references in place of audio files.

    @property
    def sources(self) -> list[str]:
        """The absolute paths and Hub ids that the corpus was prepared from."""
        return self.settings["sources"]

    def to_dict(self) -> dict[str, Any]:
        values = {key: value for key, value in asdict(self).items() if value is not None}
        return {"format": PREPARED_FORMAT if self.uses_hub_cache else 1} | values


class IndexKey(NamedTuple):
    """Hashes of the inputs that an index was computed from."""

    manifests: str
    checks: str  # The dondo version and the text policy.


def is_prepared_corpus(directory: Path) -> bool:
    """Whether `directory` has a record, finished or not."""
    return (directory / PREPARED_FILE).is_file()


def read_prepared_record(directory: Path) -> PreparedRecord:
    """Read the record of a prepared corpus.

    Raises:
        DondoError: If the record is unreadable or has a newer format.
    """
    content = read_json(directory / PREPARED_FILE)
    require_known_format(content, PREPARED_FORMAT, directory)
    return PreparedRecord(**{field.name: content.get(field.name) for field in fields(PreparedRecord)})


def write_prepared_record(directory: Path, record: PreparedRecord) -> None:
    """Write the record atomically."""
    write_json(directory / PREPARED_FILE, record.to_dict())


def get_manifest_path(directory: Path, split: str) -> Path:
    return directory / f"{split}.jsonl"


def list_manifests(directory: Path) -> list[Path]:
    """Return those of the train, dev and test manifests that exist, in that order."""
    return [path for split in MANIFEST_SPLITS if (path := get_manifest_path(directory, split)).is_file()]


def hash_manifests(directory: Path) -> str:
    """Hash the manifests and `INDEX_FORMAT`, so that an index of another format never matches."""
    digest = hashlib.sha256(f"{INDEX_FORMAT}".encode())
    for path in list_manifests(directory):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def write_index_table(directory: Path, columns: Mapping[str, Any], key: IndexKey) -> None:
    """Write `columns` atomically as an Arrow IPC file, with `key` in its schema metadata."""
    import pyarrow as pa

    table = pa.table(columns, metadata={"key": json.dumps(key)})
    with atomic_write(directory / INDEX_FILE) as temporary, pa.ipc.new_file(str(temporary), table.schema) as file:
        file.write(table)


def read_index_table(directory: Path) -> tuple[Any, IndexKey] | None:
    """Return the memory-mapped `pyarrow.Table` and its key, or None if the index is missing or unreadable."""
    import pyarrow as pa

    try:
        table = pa.ipc.open_file(pa.memory_map(str(directory / INDEX_FILE))).read_all()
    except (OSError, pa.ArrowException):
        return None
    return table, IndexKey(*json.loads(table.schema.metadata[b"key"]))


def has_edited_manifests(directory: Path) -> bool:
    """Whether the manifests differ from those that the index was written for. False without a readable index."""
    index = read_index_table(directory)
    return index is not None and index[1].manifests != hash_manifests(directory)
