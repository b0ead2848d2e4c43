"""dondo serve"""

import os
import re
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dondo.cli import options
from dondo.errors import DondoError
from dondo.serving.limits import Limits

MIN_OPEN_FILE_LIMIT = 10_240  # The most that macOS allows by default.


def command(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Runs, checkpoints, exports or Hub ids. NAME=MODEL sets a name.")
    ],
    host: Annotated[str, Option(help="0.0.0.0 accepts remote clients; use it behind an HTTPS proxy.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    chunk_ms: Annotated[
        int | None, Option(help="Streaming chunk size. Larger chunks are more accurate and cheaper, but add latency.")
    ] = None,
    look_ahead_ms: options.LookAhead = None,
    max_streams: Annotated[
        int | None, Option(min=1, help="Maximum concurrent streams per model. By default its measured capacity.")
    ] = None,
    max_uploads: Annotated[int, Option(min=1, help="Maximum concurrent uploads.")] = Limits.max_uploads,
    max_upload_mb: Annotated[float, Option(min=0.01, help="Maximum upload size.")] = Limits.max_upload_mb,
    max_duration_s: Annotated[
        float, Option(min=1, help="Maximum audio duration of an upload.")
    ] = Limits.max_duration_s,
    idle_s: Annotated[
        float, Option(min=0.1, help="Time without data after which an upload fails and a stream releases its slot.")
    ] = Limits.idle_timeout_s,
    max_silence_s: Annotated[
        float, Option(min=0.1, help="Time without audio after which a websocket is closed.")
    ] = Limits.max_silence_s,
    no_lm: options.NoLm = False,
    device: options.Device = None,
    precision: options.Precision = "fp32",
) -> None:
    """Serve a web page for live transcription, OpenAI's file and Realtime transcription, and Vosk's websocket."""
    import asyncio

    from dondo.serving.app import create_listener, run_server
    from dondo.serving.messages import LoadRequest

    configured_token = os.environ.get("DONDO_TOKEN", "").strip()
    if not re.fullmatch(r"[!-~]*", configured_token):
        raise DondoError("DONDO_TOKEN must be ASCII with no spaces, to be valid in an HTTP header. Set another value.")
    token = configured_token or secrets.token_urlsafe(24)
    load_options = {"device": device, "precision": precision, "lm": not no_lm}
    load_requests = {
        name: LoadRequest(model, load_options, chunk_ms, look_ahead_ms) for name, model in _assign_names(models).items()
    }
    limits = Limits(max_upload_mb, max_duration_s, max_uploads, max_streams, idle_s, max_silence_s)
    _raise_open_file_limit()
    with create_listener(host, port) as listener, suppress(KeyboardInterrupt):
        url_host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        url = f"http://{url_host}:{listener.getsockname()[1]}/"
        # A configured token may be long-lived and stdout may be logged, so only a generated token is printed.
        ready_message = f"Open {url} and enter DONDO_TOKEN." if configured_token else f"Open {url}#token={token}"
        asyncio.run(run_server(load_requests, listener, token, limits, lambda: print(ready_message, flush=True)))


def _raise_open_file_limit() -> None:
    """Each connection needs a file descriptor, and a GPU serves more streams than the usual soft limit of 1,024."""
    if sys.platform == "win32":
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft_limit < (target := min(hard_limit, MIN_OPEN_FILE_LIMIT) if hard_limit >= 0 else MIN_OPEN_FILE_LIMIT):
        resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard_limit))


def _assign_names(models: list[str]) -> dict[str, str]:
    """Map served names to models. The default name is the directory name or Hub id, so clients never see a path."""
    models_by_name: dict[str, str] = {}
    for model in models:
        if (match := re.fullmatch(r"([\w.-]+)=(.+)", model)) and not Path(model).exists():
            name, model = match.groups()
        elif (path := Path(model).expanduser().absolute()).exists():
            path = Path(os.path.normpath(path))
            name = (path.parent if path.name in ("model", "onnx") else path).name
        else:
            name = model
        if name in models_by_name:
            raise DondoError(f"Two models would both be called '{name}'. Name one, as in other={model}.")
        models_by_name[name] = model
    return models_by_name
