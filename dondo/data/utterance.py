"""`Utterance`, the record type for one row of a corpus."""

import base64
import binascii
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from dondo.artifacts.prepared_corpus import AUDIO_DIRECTORY, MANIFEST_SPLITS, MODEL_ORIGIN, TEXT_ORIGIN_COLUMN
from dondo.audio.decoding import (
    BlockReader,
    DecodedAudio,
    MissingAudioError,
    Waveform,
    decode_audio,
    read_header_duration,
)
from dondo.errors import AudioError
from dondo.files import atomic_write
from dondo.text.languages import UNDETERMINED

SPLITS = MANIFEST_SPLITS
_SUFFIXES_BY_MAGIC = {
    b"RIFF": ".wav",
    b"fLaC": ".flac",
    b"OggS": ".ogg",
    b"ID3": ".mp3",
    b"\xff": ".mp3",
    b"\x1aE": ".webm",
}


class AudioStore(Protocol):
    """A table with encoded audio in its cells, which are read one at a time."""

    def read_cell(self, column: str, row: int) -> bytes | None: ...

    def get_cell_size(self, column: str, row: int) -> int: ...

    def get_version(self) -> object:
        """Return a value whose `repr` changes with the content."""

    def get_reference(self, column: str, row: int) -> str | None:
        """Return a `HubAudioReference` as text, or None if the table is not from the Hub."""


class EmbeddedAudio(NamedTuple):
    """Audio inside a Parquet file or a `datasets.Dataset`."""

    dataset: AudioStore
    column: str
    row: int

    def get_size(self) -> int:
        return self.dataset.get_cell_size(self.column, self.row)

    def get_reference(self) -> str | None:
        return self.dataset.get_reference(self.column, self.row)

    def read(self) -> bytes:
        if not (content := self.dataset.read_cell(self.column, self.row)):
            raise MissingAudioError(f"Row {self.row + 1} has no audio in its '{self.column}' column.")
        # Some corpora hold base64 text in place of bytes. No audio format is itself valid base64.
        text = content.partition(b";base64,")[2] if content.startswith(b"data:") else content
        try:
            return base64.b64decode(b"".join(text.split()), validate=True) if text[:64].isascii() else content
        except binascii.Error:
            return content

    def extract(self, corpus_directory: Path) -> str:
        """Store the audio unchanged in a prepared corpus, and return its path relative to `corpus_directory`."""
        digest = hashlib.sha256(content := self.read()).hexdigest()
        suffix = next((suffix for magic, suffix in _SUFFIXES_BY_MAGIC.items() if content.startswith(magic)), ".audio")
        name = f"{AUDIO_DIRECTORY}/{digest[:2]}/{digest[:24]}{suffix}"
        if not (path := corpus_directory / name).exists():
            with atomic_write(path) as temporary:
                temporary.write_bytes(content)
        return name


class ReadFailure(NamedTuple):
    """Why a reader could not produce a usable row: a finding kind and a message."""

    kind: str
    message: str


@dataclass(slots=True)
class Utterance:
    """One row of a corpus. `source` and `line` locate it in its manifest."""

    id: str
    audio: str | EmbeddedAudio | ReadFailure
    text: str | None = None
    language: str = UNDETERMINED
    speaker: str | None = None
    split: str | None = None
    offset_s: float | None = None  # If set, the row is a segment of its file with length `duration_s`.
    duration_s: float | None = None
    source: str = ""
    line: int = 0
    metadata: dict[str, Any] | None = None  # The source's other columns.
    channel: int | None = None  # Zero-based. By default the channels are mixed down.
    checksum: int | None = None  # If set, `decode` raises when the audio has a different checksum.

    @property
    def source_location(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source or self.id

    @property
    def is_pseudo_labeled(self) -> bool:
        """Whether a model wrote `text`, which must then never be a dev or test reference."""
        return bool(self.metadata and self.metadata.get(TEXT_ORIGIN_COLUMN) == MODEL_ORIGIN)

    def decode(self) -> DecodedAudio:
        """Decode the audio to 16 kHz mono. Raises `AudioError` if it is missing, undecodable or has changed."""
        recording = decode_audio(*self._get_decode_arguments(), self.channel)
        if self.checksum not in (None, recording.checksum):
            raise AudioError(f"The audio of {self.source_location} has changed since it was checked. Restore it.")
        return recording

    def iter_blocks(self) -> Iterable[Waveform]:
        """Return the waveform in blocks, for audio of any duration."""
        return self.create_reader() if self.checksum is None else [self.decode().samples]

    def create_reader(self) -> BlockReader:
        """Return a reader of the waveform's blocks, which does not verify `checksum`."""
        return BlockReader(*self._get_decode_arguments(), self.channel)

    def get_expected_duration_s(self) -> float:
        """Return the duration from the manifest or the file header, for progress bars; 0 if it is unknown."""
        try:
            return self.duration_s or read_header_duration(*self._get_decode_arguments()[:2])
        except AudioError:
            return 0.0

    def _get_decode_arguments(self) -> tuple[str | bytes, str, float, float | None]:
        if isinstance(self.audio, ReadFailure):
            raise AudioError(f"{self.source_location}: {self.audio.message}")
        source, name = (
            (self.audio, self.audio) if isinstance(self.audio, str) else (self.audio.read(), self.source_location)
        )
        return source, name, self.offset_s or 0.0, None if self.offset_s is None else self.duration_s

    def get_audio_version(self) -> str:
        """Return a cache key that changes whenever the result of `decode` may change."""
        if isinstance(self.audio, str):
            try:
                status = Path(self.audio).stat()
                identity: object = (self.audio, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            except (OSError, ValueError):
                identity = self.audio
        elif isinstance(self.audio, EmbeddedAudio):
            identity = (self.audio.dataset.get_version(), self.audio.column, self.audio.row)
        else:
            identity = self.audio
        return repr((identity, self.offset_s, self.duration_s, *([] if self.channel is None else [self.channel])))


def format_segment_name(audio_name: str, offset_s: float | None) -> str:
    """The name of a segment in default ids and in hypothesis keys, which must agree."""
    return f"{audio_name}@{offset_s:.10g}" if offset_s else audio_name


def list_files(rows: Iterable[Utterance]) -> set[str]:
    """Return the paths of the manifests and audio files that `rows` refer to."""
    return {name for row in rows for name in (row.source, row.audio) if isinstance(name, str)}


def assign_default_language(rows: Iterable[Utterance], language: str) -> None:
    """Set `language` in place on the rows that have none."""
    for row in rows:
        if row.language == UNDETERMINED:
            row.language = language
