"""Messages between the server and its worker processes.

Each pipe carries a stream of pickled `(client_id, message)` pairs; pickles delimit themselves. Unpickling is safe here
because the only peer is the server's own child. A client id identifies one stream or upload, which has at most one
request in flight.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple, Self

from dondo.artifacts.checkpoint import ModelInfo
from dondo.decoding.greedy import Word
from dondo.inference.stream import DEFAULT_ENDPOINT_S, Stream
from dondo.inference.transcript import Transcript


class LoadRequest(NamedTuple):
    model: str
    options: dict[str, Any]  # Keyword arguments of `Recognizer.from_pretrained`.
    chunk_ms: int | None
    look_ahead_ms: int | None
    measure_capacity: bool = True


class LoadResponse(NamedTuple):
    info: ModelInfo
    chunk_ms: int
    capacity: int  # Concurrent real-time streams; 0 if one stream is already slower than real time.


class OpenStreamRequest(NamedTuple):
    language: str | None
    sample_rate: int
    hotwords: list[str]
    endpoint_s: float = DEFAULT_ENDPOINT_S


class ChunkRequest(NamedTuple):
    pcm: bytes  # At most one chunk of 16-bit samples.
    is_last: bool
    include_partial_words: bool = False  # Optional, since the whole utterance is then pickled for every chunk.


class ChunkResponse(NamedTuple):
    finals: list[Transcript]  # Finalized since the previous response.
    partial: str
    partial_words: tuple[Word, ...] = ()
    stable_word_count: int = 0  # The number of words at the start of `partial` that will not change.

    @classmethod
    def from_stream(cls, stream: Stream, request: ChunkRequest, previous_final_count: int) -> Self:
        partial = stream.partial
        words = partial.words if request.include_partial_words else ()
        return cls(stream.finals[previous_final_count:], partial.text, words, stream.stable_words)


class UploadPart(NamedTuple):
    """A block of an uploaded file. It has no response."""

    content: bytes


class TranscribeRequest(NamedTuple):
    language: str | None
    hotwords: list[str]
    max_duration_s: float
    is_incremental: bool = False  # Whether `UploadProgress` messages precede the response.


class UploadProgress(NamedTuple):
    """An intermediate result of an upload. A field that has its default value is unchanged."""

    duration_s: float = 0.0  # From the file's header, which may be wrong.
    processed_s: float = 0.0
    words: Sequence[Word] = ()  # Decoded since the previous message.


class PingRequest(NamedTuple):
    """A liveness probe, answered by the thread that steps the streams."""


class ClientClosed(NamedTuple):
    """Releases a client's stream or upload. It has no response."""


def serialize_message(client_id: int, message: object) -> bytes:
    return pickle.dumps((client_id, message))


def read_messages(pipe: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Yield `(client_id, message)` pairs until the peer exits. It blocks, so run it in a thread."""
    with suppress(EOFError, pickle.UnpicklingError):  # The latter if the peer died in the middle of a message.
        while True:
            yield pickle.load(pipe)
