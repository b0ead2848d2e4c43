"""Timeouts for idle or slow clients, which would otherwise exhaust file descriptors and request slots."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

MAX_IDLE_CONNECTIONS = 256  # Well below the usual limit of 1,024 open files.
# asyncio accepts this many in each loop iteration, and several iterations pass before one can be closed.
ACCEPT_BATCH_SIZE = 32

Peer = tuple[str, int]


class UvicornServer(uvicorn.Server):
    """Awaits `before_shutdown` while websockets are still open, since uvicorn closes them without notifying the app."""

    def __init__(self, config: uvicorn.Config, before_shutdown: Callable[[], Awaitable[None]]) -> None:
        super().__init__(config)
        self.before_shutdown = before_shutdown

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio uses `backlog` as its accept batch size and as the kernel's queue length. This restores a long queue.
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.before_shutdown()
        await super().shutdown(sockets)


class IdleConnectionTracker:
    """Closes connections with no authenticated request in progress, on timeout or beyond `MAX_IDLE_CONNECTIONS`."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._idle: dict[Peer, tuple[asyncio.Transport, asyncio.TimerHandle]] = {}  # The oldest first.

    def build_protocol(self) -> type[asyncio.Protocol]:
        """Subclass uvicorn's HTTP protocol, which has no timeout for a connection's first request."""
        tracker, base = self, AutoHTTPProtocol

        class TrackedProtocol(base):  # type: ignore[misc, valid-type]
            def connection_made(self, transport: Any) -> None:
                super().connection_made(transport)
                self.peer = tuple((transport.get_extra_info("peername") or ())[:2])
                tracker._track_peer(self.peer, transport)

            def connection_lost(self, error: Exception | None) -> None:
                tracker._untrack_peer(self.peer)
                super().connection_lost(error)

        return TrackedProtocol

    @contextmanager
    def mark_busy(self, peer: Peer) -> Iterator[None]:
        transport = self._untrack_peer(peer)
        try:
            yield
        finally:
            if transport and not transport.is_closing():
                self._track_peer(peer, transport)

    def restart_timeout(self, peer: Peer) -> None:
        if transport := self._untrack_peer(peer):
            self._track_peer(peer, transport)

    def _track_peer(self, peer: Peer, transport: asyncio.Transport) -> None:
        self._untrack_peer(peer)
        self._idle[peer] = (transport, asyncio.get_running_loop().call_later(self.timeout_s, self._close_peer, peer))
        if len(self._idle) > MAX_IDLE_CONNECTIONS:
            self._close_peer(next(iter(self._idle)))

    def _untrack_peer(self, peer: Peer) -> asyncio.Transport | None:
        if peer not in self._idle:
            return None
        transport, timer = self._idle.pop(peer)
        timer.cancel()
        return transport

    def _close_peer(self, peer: Peer) -> None:
        if transport := self._untrack_peer(peer):
            transport.abort()


class ThroughputDeadline:
    """Enforces a minimum throughput: received data extends the deadline by `amount / min_rate` seconds."""

    def __init__(self, idle_timeout_s: float, min_rate: float) -> None:
        self.idle_timeout_s, self.min_rate = idle_timeout_s, min_rate
        self._deadline = time.monotonic() + idle_timeout_s

    def extend(self, amount: float, paused_s: float = 0.0) -> None:
        """`paused_s` is the server's processing time, which does not count against the client."""
        now = time.monotonic()
        self._deadline = min(max(self._deadline + paused_s, now) + amount / self.min_rate, now + self.idle_timeout_s)

    @property
    def remaining_s(self) -> float:
        return self._deadline - time.monotonic()

    def create_timeout(self) -> asyncio.Timeout:
        """Raises `TimeoutError` immediately if the deadline has passed, since reading buffered data never awaits."""
        if (remaining_s := self.remaining_s) <= 0:
            raise TimeoutError
        return asyncio.timeout(remaining_s)
