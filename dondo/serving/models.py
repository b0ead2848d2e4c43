"""The served models. Each runs in a worker process that is restarted if it exits or stops responding."""

import asyncio
import itertools
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from dondo.errors import DondoError
from dondo.serving.limits import HttpError, Limits
from dondo.serving.messages import (
    ClientClosed,
    LoadRequest,
    LoadResponse,
    PingRequest,
    read_messages,
    serialize_message,
)
from dondo.serving.metrics import Metrics
from dondo.text.languages import resolve_language_code

MAX_RESTART_BACKOFF_S = 60
PING_INTERVAL_S = 0.25
PING_TIMEOUT_S = 5  # A worker that has not answered a ping for this long is reported as down.
EXIT_TIMEOUT_S = 3
MAX_LATENCY_CHUNKS = 2  # New streams are rejected while the mean response latency exceeds this many chunks.
_IMPORT_ROOT = Path(__file__).parents[__name__.count(".")]  # The directory that contains the dondo package.

log = logging.getLogger(__name__)


class WorkerConnection:
    """Request-response messaging with one worker process. Its streams do not survive a restart.

    No method blocks the event loop, even if the worker is frozen: requests go through asyncio's pipe transport, and
    responses are read in a thread.
    """

    def __init__(self, name: str, process: asyncio.subprocess.Process, response_pipe: BinaryIO) -> None:
        assert process.stdin
        self.name, self.process, self._writer = name, process, process.stdin
        self._loop = asyncio.get_running_loop()
        self._responses: dict[int, asyncio.Queue[Any]] = {}  # By client id.
        self._client_ids = itertools.count()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        threading.Thread(target=self._read_responses, args=(response_pipe,), daemon=True).start()

    @classmethod
    async def spawn_worker(cls, name: str, thread_count: int) -> Self:
        environment = {"OMP_NUM_THREADS": str(thread_count)} | dict(os.environ) | {"DONDO_TOKEN": ""}
        # The worker imports this copy of dondo; -P keeps the working directory off its sys.path.
        code = f"import sys; sys.path.append({str(_IMPORT_ROOT)!r}); from {__package__}.worker import main; main()"
        command = (sys.executable, "-P", "-c", code)
        read_fd, write_fd = os.pipe()
        response_pipe = os.fdopen(read_fd, "rb")
        with os.fdopen(write_fd, "wb") as stdout:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.PIPE, stdout=stdout, env=environment, start_new_session=True
            )
        return cls(name, process, response_pipe)

    @contextmanager
    def open_client(self) -> Iterator[int]:
        """Yield a client id, under which the worker keeps a stream or an upload until the block exits."""
        client_id = next(self._client_ids)
        self._responses[client_id] = asyncio.Queue()
        try:
            yield client_id
        finally:
            del self._responses[client_id]
            if not self.closed.done():
                self._writer.write(serialize_message(client_id, ClientClosed()))

    def require_alive(self) -> None:
        if self.closed.done():
            raise self._build_stopped_error()

    async def send_message(self, client_id: int, message: object) -> None:
        """Send a message, with backpressure."""
        self.require_alive()
        self._writer.write(serialize_message(client_id, message))
        try:
            await self._writer.drain()
        except ConnectionError:
            raise self._build_stopped_error() from None

    async def receive_response(self, client_id: int) -> Any:
        """Return the worker's next message. Raises the worker's `DondoError`, or a 503 `HttpError` if it exits."""
        if isinstance(response := await self._responses[client_id].get(), DondoError):
            raise response
        return response

    async def send_request(self, client_id: int, request: object) -> Any:
        """Send a message that has exactly one response, and return that response."""
        await self.send_message(client_id, request)
        return await self.receive_response(client_id)

    async def stop_worker(self) -> int:
        """Return the exit status. A worker exits when its stdin closes, or is killed after `EXIT_TIMEOUT_S`."""
        self._writer.close()
        try:
            return await asyncio.wait_for(self.process.wait(), EXIT_TIMEOUT_S)
        except TimeoutError:
            self.process.kill()
            return await self.process.wait()

    def _read_responses(self, pipe: BinaryIO) -> None:
        with pipe, suppress(RuntimeError):  # Raised if the event loop has already closed.
            try:
                for client_id, response in read_messages(pipe):
                    self._loop.call_soon_threadsafe(self._enqueue_response, client_id, response)
            finally:
                self._loop.call_soon_threadsafe(self._mark_closed)

    def _enqueue_response(self, client_id: int, response: object) -> None:
        if client_id in self._responses:
            self._responses[client_id].put_nowait(response)

    def _mark_closed(self) -> None:
        self.closed.set_result(None)
        for responses in self._responses.values():
            responses.put_nowait(self._build_stopped_error())

    def _build_stopped_error(self) -> HttpError:
        return HttpError(f"The model {self.name} has stopped, and is being restarted. Try again in a moment.", 503)


class ServedModel:
    """One model's worker supervision and admission control."""

    connection: WorkerConnection
    metadata: LoadResponse
    _stream_slots: asyncio.Semaphore

    def __init__(
        self, name: str, load_request: LoadRequest, thread_count: int, limits: Limits, metrics: Metrics
    ) -> None:
        self.name, self.load_request, self.thread_count, self.metrics = name, load_request, thread_count, metrics
        self.capacity = limits.max_streams or 0
        self.is_ready = False
        self.slot_timeout_s = limits.idle_timeout_s
        self.kill_timeout_s = PING_TIMEOUT_S + limits.idle_timeout_s
        self.stream_count = 0
        self.mean_latency_s = 0.0  # An exponential moving average over recent chunks.
        metrics.model_up.labels(name).set_function(lambda: self.is_ready)
        metrics.streams.labels(name).set_function(lambda: self.stream_count)
        metrics.capacity.labels(name).set_function(lambda: self.capacity)

    async def start_worker(self) -> None:
        connection = self.connection = await WorkerConnection.spawn_worker(self.name, self.thread_count)
        request = self.load_request._replace(measure_capacity=not self.capacity)
        with connection.open_client() as client_id:
            try:
                self.metadata = await connection.send_request(client_id, request)
            except HttpError:
                raise DondoError(
                    f"The worker process for {self.name} failed while loading the model. Check the free memory."
                ) from None
        if not (self.capacity or self.metadata.capacity):
            log.warning("%s is slower than real time here. Serve an ONNX export of it, or raise --chunk-ms.", self.name)
        self.capacity, self.is_ready = self.capacity or max(1, self.metadata.capacity), True
        if not hasattr(self, "_stream_slots"):  # The capacity is kept across restarts.
            self._stream_slots = asyncio.Semaphore(self.capacity)
        log.info("%s is ready in process %d, for %d live streams.", self.name, connection.process.pid, self.capacity)

    async def supervise_worker(self) -> None:
        """Restart the worker, with exponential backoff, whenever it exits or freezes. Runs until cancelled."""
        backoff_s = 0.0
        while True:
            start_time = time.monotonic()
            with suppress(HttpError):  # The worker exited.
                await self._ping_until_frozen()
            self.is_ready = False
            log.error("%s stopped with status %s, and is being restarted.", self.name, await self.stop_worker())
            self.metrics.restarts.labels(self.name).inc()
            was_stable = time.monotonic() - start_time > MAX_RESTART_BACKOFF_S
            backoff_s = 0.5 if was_stable else min(2 * backoff_s + 0.5, MAX_RESTART_BACKOFF_S)
            await asyncio.sleep(backoff_s)
            try:
                await self.start_worker()
            except (DondoError, OSError) as error:
                log.error("%s", error)
                await self.stop_worker()

    async def _ping_until_frozen(self) -> None:
        connection = self.connection
        with connection.open_client() as client_id:
            while True:
                ping = asyncio.ensure_future(connection.send_request(client_id, PingRequest()))
                try:
                    await asyncio.wait([ping], timeout=PING_TIMEOUT_S)
                    self.is_ready = ping.done()
                    await asyncio.wait_for(ping, self.kill_timeout_s - PING_TIMEOUT_S)
                except TimeoutError:
                    log.error("%s has not answered a ping for %g s, and is killed.", self.name, self.kill_timeout_s)
                    connection.process.kill()
                    return
                finally:
                    ping.cancel()
                self.is_ready = True
                await asyncio.wait([connection.closed], timeout=PING_INTERVAL_S)

    async def stop_worker(self) -> int | None:
        """Return the worker's exit status, or None if it was never started."""
        return await self.connection.stop_worker() if hasattr(self, "connection") else None

    def get_connection(self) -> WorkerConnection:
        if not self.is_ready:
            raise HttpError(f"The model {self.name} is unresponsive or being restarted. Try again in a moment.", 503)
        return self.connection

    async def acquire_stream_slot(self, *, is_resuming: bool) -> WorkerConnection:
        """Take one of `capacity` slots, which `release_stream_slot` returns.

        Args:
            is_resuming: Whether the stream was admitted before, and released its slot while idle. It then waits up to
                `slot_timeout_s` for a slot, and has priority over new streams, which are rejected immediately.

        Raises:
            HttpError: 503, if the model is down, at capacity, or falling behind its current streams.
        """
        self.get_connection()
        if not self.stream_count:
            self.mean_latency_s = 0.0
        is_overloaded = self.mean_latency_s > MAX_LATENCY_CHUNKS * self.metadata.chunk_ms / 1000
        if is_resuming or not (self._stream_slots.locked() or is_overloaded):
            with suppress(TimeoutError):
                async with asyncio.timeout(self.slot_timeout_s):
                    await self._stream_slots.acquire()
                self.stream_count += 1
                return self.connection
        raise HttpError(f"The model {self.name} is busy with {self.stream_count} live streams. Try again later.", 503)

    def release_stream_slot(self) -> None:
        self.stream_count -= 1
        self._stream_slots.release()

    def record_chunk(self, audio_s: float, latency_s: float) -> None:
        self.mean_latency_s += (latency_s - self.mean_latency_s) / (4 * self.stream_count)
        self.metrics.chunk_latency.labels(self.name).observe(latency_s)
        self.metrics.audio_seconds.labels(self.name, "stream").inc(audio_s)


def is_wildcard_name(name: str | None) -> bool:
    """Whether `name` leaves the choice of model to the server. Many clients can send only OpenAI's model names."""
    return not name or bool(re.fullmatch(r"(whisper|gpt)-[\w.-]+", name))


def find_models(models: Sequence[ServedModel], name: str | None) -> Sequence[ServedModel]:
    """Return the model called `name`, or all models for a wildcard name. Any other name raises a 404 `HttpError`."""
    if matches := [model for model in models if model.name == name]:
        return matches
    if not is_wildcard_name(name):
        raise HttpError(f"No such model is served. The models are: {_format_models(models)}.", 404)
    return models


def select_model(
    models: Sequence[ServedModel], name: str | None, languages: Sequence[str]
) -> tuple[ServedModel, str | None]:
    """Route a request by its model name and the languages that its audio may be in.

    For a wildcard name, the order of preference is: the model that supports the most of `languages`, that supports
    the earlier of them, and that has the fewest languages.

    Returns:
        The model, and its code for the language. The code is None if the model runs without being told the language.

    Raises:
        DondoError: If no model matches, or if the model must be told the language and several of `languages` remain.
    """
    candidates = find_models(models, name)
    languages_by_code = {resolve_language_code(language): language for language in languages}

    def get_support_flags(model: ServedModel) -> list[bool]:
        model_codes = set(map(resolve_language_code, model.metadata.info.languages))
        return [code in model_codes for code in languages_by_code]

    model = max(
        candidates,
        key=lambda model: (sum(flags := get_support_flags(model)), flags, -len(model.metadata.info.languages)),
    )
    info, supported = (
        model.metadata.info,
        list(itertools.compress(languages_by_code.values(), get_support_flags(model))),
    )
    if len(candidates) > 1 and not supported:
        raise DondoError(
            f"Name a model, or a language that one of them supports. The models are: {_format_models(models)}."
        )
    if len(supported) > 1 and info.prefix_frames and not info.prefix_optional:
        raise DondoError(
            f"The model {model.name} cannot detect the language. Send only one of: {', '.join(supported)}."
        )
    return model, info.resolve_language(None if len(supported) > 1 else next(iter(supported or languages), None))


def _format_models(models: Sequence[ServedModel]) -> str:
    return "; ".join(f"{model.name} ({', '.join(sorted(model.metadata.info.languages)) or 'any'})" for model in models)
