"""Runs `dondo serve` on the loopback interface, and encodes Vosk messages for it."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import numpy as np


@dataclass
class Server:
    url: str
    token: str
    process: "subprocess.Popen[str]"
    log: Path

    def get_stream_url(self, **query: str) -> str:
        return f"{self.url.replace('http', 'ws')}/?{urlencode({'token': self.token} | query)}"

    def get_worker_pid(self, name: str) -> int:
        return int(re.findall(rf"{name} is ready in process (\d+)", self.log.read_text(encoding="utf-8"))[-1])


@contextmanager
def run_server(log: Path, *arguments: object, environment: dict[str, str] | None = None) -> Iterator[Server]:
    command = [sys.executable, "-m", "dondo", "serve", *map(str, arguments), "--port", "0"]
    settings = os.environ | {"DONDO_TOKEN": ""} | (environment or {})
    with log.open("w") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=settings)
    try:
        assert process.stdout
        if not (link := re.search(r"(http://[\d.:]+)/(?:#token=(\S+))?", process.stdout.readline())):
            raise RuntimeError(log.read_text(encoding="utf-8"))
        yield Server(link[1], link[2] or settings["DONDO_TOKEN"], process, log)
    finally:
        process.terminate()
        process.wait(30)


def encode_pcm(samples: np.ndarray) -> bytes:
    return (samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes()


def encode_config(**settings: Any) -> str:
    return json.dumps({"config": settings})
