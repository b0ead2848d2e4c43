"""The lifecycle that the Vosk and Realtime websockets share: suspension while idle, timeouts, and graceful closing.

A session whose client stops sending audio is suspended: its words are finalized and its slot is released, but its
connection stays open, because a telephony client sends audio only while it listens and never reconnects.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import ValidationError
from starlette.types import Message

from dondo.errors import DondoError
from dondo.serving.limits import HttpError, Limits, get_status_code
from dondo.serving.models import ServedModel
from dondo.serving.streams import LiveStream

MAX_SUSPENDED_SESSIONS = 1024
FLUSH_TIMEOUT_S = 5  # For the last chunk of a closing session. After it, the partial hypothesis is sent as final.
# Websocket close codes by HTTP status. Other errors use 1008 (policy violation).
CLOSE_CODES = {200: 1000, 500: 1011, 503: 1013}
SERVICE_RESTART_CLOSE_CODE = 1012


class ServerStoppingError(HttpError):
    def __init__(self) -> None:
        super().__init__("The server is stopping. Connect again when it has restarted.", 503)


class InvalidMessageError(DondoError):
    """A client's message failed validation. `field` is the dotted path of the first invalid value, or empty."""

    def __init__(self, error: ValidationError) -> None:
        first_error = error.errors()[0]
        self.field = ".".join(map(str, first_error["loc"]))
        super().__init__(f"Invalid message: {self.field or 'text'}: {first_error['msg']}.")


class SessionRegistry:
    """The open sessions. Beyond `MAX_SUSPENDED_SESSIONS` without a slot, the one suspended longest is closed."""

    def __init__(self) -> None:
        self._tasks: dict[WebsocketSession, asyncio.Task[Any]] = {}
        self._suspended: dict[WebsocketSession, None] = {}  # An ordered set, the oldest first.

    def add_session(self, session: "WebsocketSession") -> None:
        task = asyncio.current_task()
        assert task
        self._tasks[session] = task

    def remove_session(self, session: "WebsocketSession") -> None:
        del self._tasks[session]
        self._suspended.pop(session, None)

    def set_suspended(self, session: "WebsocketSession", is_suspended: bool) -> None:
        if not is_suspended:
            self._suspended.pop(session, None)
            return
        self._suspended[session] = None
        if len(self._suspended) > MAX_SUSPENDED_SESSIONS:
            del self._suspended[oldest := next(iter(self._suspended))]
            message = f"The server has over {MAX_SUSPENDED_SESSIONS} idle streams, and this one was idle the longest."
            oldest.request_close(HttpError(message, 503))

    async def close_all(self) -> None:
        """Make every session send its pending words and close."""
        for session in self._tasks:
            session.request_close(ServerStoppingError())
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=FLUSH_TIMEOUT_S + 1)


class WebsocketSession(ABC):
    """One websocket connection. A subclass implements a protocol's messages, and passes the audio to `stream`."""

    subprotocol: ClassVar[str | None] = None  # Accepted if the client offers it.

    def __init__(self, websocket: WebSocket) -> None:
        self.websocket = websocket
        self.models: Sequence[ServedModel] = websocket.app.state.models
        self.limits: Limits = websocket.app.state.limits
        self.stream = LiveStream(self.limits.idle_timeout_s)
        self.is_finished = False  # Set by a subclass to close the connection normally.
        self._registry: SessionRegistry = websocket.app.state.sessions
        self._close_error: DondoError | None = None
        self._receive_timeout: asyncio.Timeout | None = None

    @abstractmethod
    async def handle_connect(self) -> None:
        """Called once, after the handshake."""

    @abstractmethod
    async def handle_message(self, content: str | bytes) -> None:
        """Process one message. A `DondoError` closes the connection."""

    @abstractmethod
    async def handle_suspend(self) -> None:
        """Called when `stream` has been flushed because the client is idle."""

    @abstractmethod
    async def send_closing_error(self, error: DondoError) -> None:
        """Send the finals that `stream` still holds, and `error`. The connection then closes."""

    async def run(self) -> None:
        """Serve the connection until it closes."""
        is_offered = self.subprotocol in self.websocket.scope["subprotocols"]
        await self.websocket.accept(self.subprotocol if is_offered else None)
        self.websocket.state.status = 200
        self._registry.add_session(self)
        try:
            with suppress(WebSocketDisconnect, TimeoutError):
                close_code = await self._run_protocol()
                await asyncio.wait_for(self.websocket.close(close_code), self.limits.idle_timeout_s)
        finally:
            self.stream.release_slot()
            self._registry.remove_session(self)

    def request_close(self, error: DondoError) -> None:
        """Close the connection with `error`, once the message in progress has been processed."""
        self._close_error = error
        if self._receive_timeout and not self._receive_timeout.expired():
            self._receive_timeout.reschedule(0)

    async def send_json(self, message: dict[str, Any]) -> None:
        async with asyncio.timeout(self.limits.idle_timeout_s):  # The send blocks if the client never reads.
            await self.websocket.send_json(message)

    async def _run_protocol(self) -> int:
        """Return the close code."""
        try:
            await self.handle_connect()
            while not self.is_finished:
                if message := await self._receive_message():
                    if message["type"] == "websocket.disconnect":
                        raise WebSocketDisconnect
                    await self.handle_message(text if (text := message.get("text")) is not None else message["bytes"])
                await self._apply_timeouts()
        except DondoError as error:
            self.websocket.state.status = get_status_code(error)
            if self.stream.has_slot:
                with suppress(DondoError, TimeoutError):
                    await asyncio.wait_for(self.stream.flush(), FLUSH_TIMEOUT_S)
            self.stream.release_slot()
            await self.send_closing_error(error)
            if isinstance(error, ServerStoppingError):
                return SERVICE_RESTART_CLOSE_CODE
        return CLOSE_CODES.get(self.websocket.state.status, 1008)

    @property
    def _remaining_silence_s(self) -> float:
        return self.stream.last_audio_time + self.limits.max_silence_s - time.monotonic()

    async def _receive_message(self) -> Message | None:
        """Return the next ASGI message, or None if a timeout or `request_close` comes first."""
        self._registry.set_suspended(self, not self.stream.has_slot)
        timeout_s = self._remaining_silence_s
        if self.stream.has_slot:
            timeout_s = min(timeout_s, self.stream.deadline.remaining_s)
        try:
            async with asyncio.timeout(0 if self._close_error else timeout_s) as self._receive_timeout:
                return await self.websocket.receive()
        except TimeoutError:
            return None
        finally:
            self._receive_timeout = None

    async def _apply_timeouts(self) -> None:
        if self.is_finished:
            return
        if self._close_error:
            raise self._close_error
        if self._remaining_silence_s <= 0:
            raise HttpError(
                f"No audio was received for {self.limits.max_silence_s:g} s (--max-silence-s). Connect again.",
                408,
            )
        if self.stream.has_slot and self.stream.deadline.remaining_s <= 0:
            await self.stream.flush(keep_odd_byte=True)
            self.stream.release_slot()
            await self.handle_suspend()
