"""The worker process of one model. The main thread steps all streams as a batch; each upload has its own thread."""

import math
import os
import queue
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dondo.audio.decoding import BlockReader, Resampler, exceeds_duration, read_header_duration
from dondo.errors import DondoError
from dondo.inference.offline import AudioSource
from dondo.inference.recognizer import Recognizer
from dondo.inference.stream import Stream
from dondo.serving.capacity import measure_capacity
from dondo.serving.limits import HttpError
from dondo.serving.messages import (
    ChunkRequest,
    ChunkResponse,
    ClientClosed,
    LoadRequest,
    LoadResponse,
    OpenStreamRequest,
    PingRequest,
    TranscribeRequest,
    UploadPart,
    UploadProgress,
    read_messages,
    serialize_message,
)

UPLOAD_NICENESS = 15
UPLOAD_NAME = "The upload"
DURATION_TOLERANCE_S = 1  # Packets include the codec's padding. Decoding applies the exact limit.

RequestQueue = queue.SimpleQueue[tuple[int, Any]]


class _StreamState(NamedTuple):
    stream: Stream
    resampler: Resampler


class _UploadCancelledError(Exception):
    pass


class Worker:
    def __init__(self, response_pipe: BinaryIO) -> None:
        self.response_pipe, self.write_lock = response_pipe, threading.Lock()
        self.streams: dict[int, _StreamState] = {}
        self.uploads: dict[int, list[bytes]] = defaultdict(list)

    def serve_forever(self, requests: RequestQueue) -> None:
        while True:
            # Dynamic batching: every request that arrived during the previous step joins the next one.
            pending = [requests.get(), *(requests.get() for _ in range(requests.qsize()))]
            for client_id, request in pending:
                with self._report_errors(client_id):
                    self._handle_request(client_id, request)
            batch = {
                client_id: request
                for client_id, request in pending
                if isinstance(request, ChunkRequest) and client_id in self.streams
            }
            if batch:
                self._step_streams(batch)

    def _handle_request(self, client_id: int, request: object) -> None:
        match request:
            case LoadRequest():
                self._send_response(client_id, self._load_model(request))
            case OpenStreamRequest(language, sample_rate, hotwords, endpoint_s):
                stream = self.create_stream(language, hotwords=hotwords, endpoint_s=endpoint_s)
                self.streams[client_id] = _StreamState(stream, Resampler(sample_rate))
                self._send_response(client_id, None)
            case UploadPart(content):
                self.uploads[client_id].append(content)
            case TranscribeRequest():
                content, self.uploads[client_id] = b"".join(self.uploads[client_id]), []
                arguments = (client_id, content, request)
                threading.Thread(target=self._transcribe_upload, args=arguments, daemon=True).start()
            case PingRequest():
                self._send_response(client_id, None)
            case ClientClosed():
                if state := self.streams.pop(client_id, None):
                    state.stream.close()
                self.uploads.pop(client_id, None)

    def _load_model(self, request: LoadRequest) -> LoadResponse:
        recognizer = self.recognizer = Recognizer.from_pretrained(request.model, **request.options)
        self.create_stream = partial(recognizer.stream, chunk_ms=request.chunk_ms, look_ahead_ms=request.look_ahead_ms)
        for language in recognizer.languages:
            recognizer.decoder.prepare(language)
        create_trial_stream = partial(self.create_stream, next(iter(recognizer.languages), None))
        chunk_ms = create_trial_stream().chunk_ms
        capacity = measure_capacity(recognizer, create_trial_stream) if request.measure_capacity else 0
        return LoadResponse(recognizer.info, chunk_ms, capacity)

    def _step_streams(self, requests: dict[int, ChunkRequest]) -> None:
        with self._report_errors(*requests):
            batch = {self.streams[client_id]: request for client_id, request in requests.items()}
            final_counts = [len(state.stream.finals) for state in batch]
            self.recognizer.accept(
                {
                    state.stream: state.resampler(np.frombuffer(request.pcm, "<i2"), flush=request.is_last)
                    for state, request in batch.items()
                }
            )
            if finished_streams := [state.stream for state, request in batch.items() if request.is_last]:
                self.recognizer.accept(dict.fromkeys(finished_streams))
            self._write_responses(
                (client_id, ChunkResponse.from_stream(state.stream, requests[client_id], final_count))
                for client_id, state, final_count in zip(requests, batch, final_counts, strict=True)
            )

    def _transcribe_upload(self, client_id: int, content: bytes, request: TranscribeRequest) -> None:
        if sys.platform == "linux":  # Priorities are per thread there, so streams are scheduled before uploads.
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), UPLOAD_NICENESS)

        def check_progress(decoded_s: float) -> None:
            if client_id not in self.uploads:
                raise _UploadCancelledError
            if decoded_s > request.max_duration_s:
                raise HttpError(
                    f"The audio is longer than the limit of {request.max_duration_s:g} s (--max-duration-s). "
                    "Split it into shorter files.",
                    413,
                )

        def send_progress(**fields: Any) -> None:
            if request.is_incremental:
                self._send_response(client_id, UploadProgress(**fields))

        def handle_progress(processed_s: float) -> None:
            check_progress(processed_s)
            send_progress(processed_s=processed_s)

        with self._report_errors(client_id), suppress(_UploadCancelledError):
            if exceeds_duration(content, UPLOAD_NAME, request.max_duration_s + DURATION_TOLERANCE_S):
                check_progress(math.inf)
            recognizer = self.recognizer.with_hotwords(request.hotwords)
            source = AudioSource(
                partial(BlockReader, content, UPLOAD_NAME, on_progress=check_progress), request.language
            )
            if request.is_incremental:
                source = source._replace(on_words=lambda words: send_progress(words=words))
            transcripts = recognizer.transcribe_each([source], handle_progress)
            send_progress(duration_s=read_header_duration(content, UPLOAD_NAME))
            self._send_response(client_id, next(transcripts))

    @contextmanager
    def _report_errors(self, *client_ids: int) -> Iterator[None]:
        """Send an exception to `client_ids` as their response, so that the process survives for other clients."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, DondoError):
                # The exception's message is omitted because it might quote a transcript.
                print(type(error).__name__, *traceback.format_tb(error.__traceback__), sep="\n", file=sys.stderr)
                error = HttpError(f"Inference failed ({type(error).__name__}). The server log has the traceback.", 500)
            for client_id in client_ids:
                self._send_response(client_id, error)

    def _send_response(self, client_id: int, message: object) -> None:
        self._write_responses([(client_id, message)])

    def _write_responses(self, responses: Iterable[tuple[int, object]]) -> None:
        content = b"".join(serialize_message(*response) for response in responses)  # One system call for a batch.
        with self.write_lock:
            self.response_pipe.write(content)
            self.response_pipe.flush()


def _enqueue_requests(pipe: BinaryIO, requests: RequestQueue) -> None:
    for request in read_messages(pipe):
        requests.put(request)
    os._exit(0)  # The server closed the pipe, or exited.


def main() -> None:
    response_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Anything that a library prints goes to stderr, so that it cannot corrupt the responses.
    requests = RequestQueue()
    threading.Thread(target=_enqueue_requests, args=(sys.stdin.buffer, requests), daemon=True).start()
    Worker(response_pipe).serve_forever(requests)


if __name__ == "__main__":
    main()
