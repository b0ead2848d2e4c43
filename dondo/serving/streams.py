"""The web process's side of a live stream: buffering its audio, holding its slot, and collecting its results."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from dondo.decoding.greedy import Word
from dondo.inference.transcript import Transcript
from dondo.serving.connections import ThroughputDeadline
from dondo.serving.limits import MIN_STREAM_SPEED
from dondo.serving.messages import ChunkRequest, ChunkResponse, OpenStreamRequest
from dondo.serving.models import ServedModel, WorkerConnection

BYTES_PER_SAMPLE = 2


class StreamSettings(NamedTuple):
    model: ServedModel
    request: OpenStreamRequest
    include_partial_words: bool


class LiveStream:
    """The audio of one connection, on one timeline, which passes through a sequence of the worker's streams.

    A worker stream starts with the first complete chunk, and ends at `flush`. Audio is buffered up to a chunk, so that
    small messages need no round trip to the worker, and a client that sends almost nothing needs no slot.

    Attributes:
        settings: Set by `configure`, which must precede the audio.
        partial: The text of the utterance in progress.
        partial_words: Its words, if `settings.include_partial_words`.
        stable_word_count: How many of those words will not change.
        processed_s: The duration of the audio that the worker has processed.
        last_audio_time: The `time.monotonic()` at which audio was last received.
        deadline: Passes when the client is too slow to keep its slot.
    """

    settings: StreamSettings

    def __init__(self, idle_timeout_s: float) -> None:
        self.partial, self.stable_word_count = "", 0
        self.partial_words: tuple[Word, ...] = ()
        self.processed_s, self.last_audio_time = 0.0, time.monotonic()
        self.deadline = ThroughputDeadline(idle_timeout_s, MIN_STREAM_SPEED)
        self._buffer, self._time_offset_s = b"", 0.0
        self._finals: list[Transcript] = []
        self._connection: WorkerConnection | None = None  # Set while the stream holds a slot.
        self._was_admitted = False
        self._client_id: int | None = None  # Set while a worker stream is open.
        self._worker_stream = ExitStack()

    @property
    def has_slot(self) -> bool:
        return self._connection is not None

    @property
    def is_configured(self) -> bool:
        return hasattr(self, "settings")

    async def configure(self, settings: StreamSettings) -> None:
        """Finalize the audio so far with the previous settings, and use `settings` from now on."""
        if self.is_configured and settings != self.settings:
            await self.flush()
            if settings.model is not self.settings.model:
                self.release_slot()
                self._was_admitted = False
        self.settings = settings

    async def acquire_slot(self) -> WorkerConnection:
        """Raises a 503 `HttpError` as `ServedModel.acquire_stream_slot` does."""
        if self._connection is None:
            self._connection = await self.settings.model.acquire_stream_slot(is_resuming=self._was_admitted)
            self._was_admitted = True
        return self._connection

    def release_slot(self) -> None:
        """Release the worker stream too. Its `partial` becomes a final, so call `flush` first if possible."""
        self._close_worker_stream()
        if self._connection is not None:
            self._connection = None
            self.settings.model.release_stream_slot()

    async def open_worker_stream(self) -> int:
        """Return the client id of the worker stream. Raises the worker's `DondoError` for an invalid setting."""
        if self._client_id is None:
            connection = await self.acquire_slot()
            with ExitStack() as stack:
                client_id = stack.enter_context(connection.open_client())
                await connection.send_request(client_id, self.settings.request)
                self._client_id, self._worker_stream, self._time_offset_s = client_id, stack.pop_all(), self.processed_s
        return self._client_id

    def get_duration_s(self, pcm: bytes) -> float:
        return len(pcm) / BYTES_PER_SAMPLE / self.settings.request.sample_rate

    async def process_audio(self, pcm: bytes) -> None:
        """Add any number of bytes of mono 16-bit PCM, and process each complete chunk."""
        if self._connection is not None:
            self._connection.require_alive()
        if not pcm:
            return
        start_time = time.monotonic()
        chunk_samples = math.ceil(self.settings.request.sample_rate * self.settings.model.metadata.chunk_ms / 1000)
        chunk_bytes = BYTES_PER_SAMPLE * chunk_samples
        self._buffer += pcm
        while len(self._buffer) >= chunk_bytes:
            await self._process_chunk(chunk_bytes, is_last=False)
        self.last_audio_time = time.monotonic()
        self.deadline.extend(self.get_duration_s(pcm), paused_s=self.last_audio_time - start_time)

    async def flush(self, *, keep_odd_byte: bool = False) -> None:
        """Process the buffered audio, and end the worker stream, which finalizes its words.

        Args:
            keep_odd_byte: Whether the next audio continues this audio, and may thus complete a split sample.
        """
        byte_count = len(self._buffer) - len(self._buffer) % BYTES_PER_SAMPLE
        if byte_count or self._client_id is not None:
            await self._process_chunk(byte_count, is_last=True)
        self._close_worker_stream()
        if not keep_odd_byte:
            self._buffer = b""

    def pop_finals(self) -> list[Transcript]:
        """Return the utterances that have ended since the previous call."""
        finals, self._finals = self._finals, []
        return finals

    async def _process_chunk(self, byte_count: int, *, is_last: bool) -> None:
        """Process the first `byte_count` bytes of the buffer."""
        pcm, self._buffer = self._buffer[:byte_count], self._buffer[byte_count:]
        client_id, connection = await self.open_worker_stream(), await self.acquire_slot()
        request = ChunkRequest(pcm, is_last, self.settings.include_partial_words)
        start_time, audio_s = time.perf_counter(), self.get_duration_s(pcm)
        response: ChunkResponse = await connection.send_request(client_id, request)
        self.settings.model.record_chunk(audio_s, time.perf_counter() - start_time)
        self.processed_s += audio_s
        self._finals += [replace(final, words=self._shift_words(final.words)) for final in response.finals]
        self.partial, self.stable_word_count = response.partial, response.stable_word_count
        self.partial_words = self._shift_words(response.partial_words)

    def _shift_words(self, words: Sequence[Word]) -> tuple[Word, ...]:
        """Convert timestamps from the worker stream's timeline to the connection's."""
        if not (offset_s := self._time_offset_s):
            return tuple(words)
        return tuple(
            replace(word, start_s=round(offset_s + word.start_s, 3), end_s=round(offset_s + word.end_s, 3))
            for word in words
        )

    def _close_worker_stream(self) -> None:
        self._worker_stream.close()
        if self.partial:  # The worker failed before it could finalize these words.
            self._finals.append(Transcript(self.partial, self.settings.request.language, self.partial_words))
        self._client_id, self.partial, self.partial_words, self.stable_word_count = None, "", (), 0
