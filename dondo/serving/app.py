"""The FastAPI application, and the entry point that runs it with its workers."""

import asyncio
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dondo.errors import DondoError
from dondo.resources import get_cpu_count
from dondo.serving import openai_api, realtime, vosk
from dondo.serving.auth import AuthMiddleware, build_error_response
from dondo.serving.connections import ACCEPT_BATCH_SIZE, IdleConnectionTracker, UvicornServer
from dondo.serving.limits import MAX_MESSAGE_BYTES, Limits, get_status_code
from dondo.serving.messages import LoadRequest
from dondo.serving.metrics import Metrics
from dondo.serving.models import ServedModel
from dondo.serving.sessions import SessionRegistry

PAGE_DIRECTORY = Path(__file__).with_name("page")
PAGE_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
PAGE_FILES = {f"/{path.name}": path for path in PAGE_DIRECTORY.iterdir() if path.suffix in PAGE_MEDIA_TYPES}
PAGE_FILES["/"] = PAGE_FILES["/index.html"]
SHUTDOWN_TIMEOUT_S = 3  # For requests in flight when the server is stopped.

router = APIRouter()


async def get_page_file(request: Request) -> Response:
    path = PAGE_FILES[request.scope["path"]]
    return FileResponse(path, media_type=PAGE_MEDIA_TYPES[path.suffix])


@router.get("/health")
async def get_health(request: Request) -> Response:
    ready = [model.is_ready for model in request.app.state.models]
    return JSONResponse(
        {"status": "ok" if all(ready) else "degraded" if any(ready) else "down"}, 200 if any(ready) else 503
    )


@router.get("/metrics")
async def get_metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def create_app(
    models: Sequence[ServedModel],
    token: str,
    limits: Limits,
    metrics: Metrics,
    connections: IdleConnectionTracker,
    sessions: SessionRegistry,
) -> AuthMiddleware:
    handlers: dict[Any, Any] = {
        DondoError: lambda _, error: build_error_response(str(error), get_status_code(error)),
        HTTPException: lambda _, error: build_error_response(error.detail, error.status_code),
        ClientDisconnect: lambda *_: Response(status_code=499),
    }
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    app.state.models, app.state.limits, app.state.metrics, app.state.sessions = models, limits, metrics, sessions
    app.state.upload_slots, app.state.start_time = asyncio.Semaphore(limits.max_uploads), int(time.time())
    for routes in (router, openai_api.router, realtime.router, vosk.router):
        app.include_router(routes)
    for path in PAGE_FILES:
        app.add_api_route(path, get_page_file)
    return AuthMiddleware(app, token, {*PAGE_FILES, "/health"}, metrics, connections)


def create_listener(host: str, port: int) -> socket.socket:
    """Bind a listening TCP socket. Port 0 selects a free port; a failure raises `DondoError`."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise DondoError(f"Cannot listen on {host}, port {port}: {error.strerror}. Give another --port.") from None


async def run_server(
    load_requests: Mapping[str, LoadRequest],
    listener: socket.socket,
    token: str,
    limits: Limits,
    on_ready: Callable[[], None],
) -> None:
    """Start a worker for each model, and serve until SIGINT or SIGTERM.

    Args:
        load_requests: The models, by the name that clients use.
        listener: A socket from `create_listener`.
        token: The bearer token that clients must send.
        limits: Request size, concurrency and timeout limits.
        on_ready: Called once every model is loaded.

    Raises:
        DondoError: If a model fails to load at startup.
    """
    metrics, thread_count = Metrics(), max(1, get_cpu_count() // len(load_requests))
    models = [ServedModel(name, request, thread_count, limits, metrics) for name, request in load_requests.items()]
    connections, sessions = IdleConnectionTracker(limits.idle_timeout_s), SessionRegistry()
    config = uvicorn.Config(
        create_app(models, token, limits, metrics, connections, sessions),
        http=connections.build_protocol(),
        proxy_headers=False,  # They would replace the peer address, which identifies a connection.
        backlog=ACCEPT_BATCH_SIZE,
        lifespan="off",
        log_level="warning",  # At lower levels uvicorn logs each websocket URL, including its token.
        access_log=False,
        server_header=False,
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # Blocking clients answer pings only when they read. `max_silence_s` applies.
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
    )
    tasks = [asyncio.create_task(model.start_worker()) for model in models]
    try:
        await asyncio.gather(*tasks)
        tasks = [asyncio.create_task(model.supervise_worker()) for model in models]
        on_ready()
        await UvicornServer(config, sessions.close_all).serve([listener])
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*(model.stop_worker() for model in models))
