"""Middleware for every request: token authentication, security headers, and an access log without client data."""

import hmac
import logging
import time
from collections.abc import Collection
from typing import Any

from fastapi.responses import JSONResponse
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dondo.serving.connections import IdleConnectionTracker
from dondo.serving.metrics import Metrics

SECURITY_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src data:; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]
TOKEN_SUBPROTOCOL_PREFIX = "openai-insecure-api-key."  # How OpenAI's Realtime client sends its key from a browser.

log = logging.getLogger(__name__)


def describe_error(message: str, status_code: int) -> dict[str, Any]:
    """Use OpenAI's error schema, so that its clients display `message`."""
    error_type = "server_error" if status_code >= 500 else "invalid_request_error"
    return {"message": message, "type": error_type, "param": None, "code": None}


def build_error_response(message: str, status_code: int) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}.get(status_code)
    return JSONResponse({"error": describe_error(message, status_code)}, status_code, headers)


class AuthMiddleware:
    """Requires `token` for every websocket, and for every HTTP path outside `public_paths`."""

    def __init__(
        self,
        app: ASGIApp,
        token: str,
        public_paths: Collection[str],
        metrics: Metrics,
        connections: IdleConnectionTracker,
    ) -> None:
        self.connections = connections
        self.app, self.token, self.public_paths, self.metrics = app, token.encode(), public_paths, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status_code, is_websocket = time.perf_counter(), 499, scope["type"] == "websocket"

        async def send_with_headers(message: Message) -> None:
            nonlocal status_code
            if "status" in message:
                status_code, message["headers"] = message["status"], [*message.get("headers", ()), *SECURITY_HEADERS]
            await send(message)

        try:
            peer: Any = tuple(scope.get("client") or ())
            if not is_websocket and scope["path"] in self.public_paths:
                self.connections.restart_timeout(peer)
                await self.app(scope, receive, send_with_headers)
            elif self._is_authenticated(HTTPConnection(scope), is_websocket):
                with self.connections.mark_busy(peer):
                    await self.app(scope, receive, send_with_headers)
            else:
                message = "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
                await build_error_response(message, 401)(scope, receive, send_with_headers)
        finally:
            # Log the route template, because the requested URL could contain a token.
            route = "stream" if is_websocket else getattr(scope.get("route"), "path", "other")
            status_code = scope.get("state", {}).get("status", status_code)
            self.metrics.requests.labels(route, status_code).inc()
            if route not in ("/health", "/metrics"):
                log.info("%s %d in %.2f s", route, status_code, time.perf_counter() - start_time)

    def _is_authenticated(self, request: HTTPConnection, is_websocket: bool) -> bool:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            credentials = _get_websocket_token(request) if is_websocket else ""
        return hmac.compare_digest(credentials.strip().encode(), self.token)


def _get_websocket_token(request: HTTPConnection) -> str:
    """Read the token from a subprotocol or the URL, since browsers and most Vosk clients cannot set headers."""
    for subprotocol in request.scope["subprotocols"]:
        if subprotocol.startswith(TOKEN_SUBPROTOCOL_PREFIX):
            return subprotocol.removeprefix(TOKEN_SUBPROTOCOL_PREFIX)
    return request.query_params.get("token", "")
