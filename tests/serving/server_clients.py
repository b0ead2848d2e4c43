"""Helpers for the tests that run `dondo serve` on the loopback interface."""

import json
import os
import re
import time
from http.client import HTTPConnection
from pathlib import Path

import openai

from benchmarks.serving import run_server

EOF = '{"eof" : 1}'
TESTS_DIRECTORY = Path(__file__).parents[1]


def run_mock_server(directory, *arguments):
    """Serve models that `mock_backend/sitecustomize.py` builds. Its batch budget file is `directory / "budget"`."""
    import_paths = (TESTS_DIRECTORY / "serving" / "mock_backend", TESTS_DIRECTORY, TESTS_DIRECTORY.parent)
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, import_paths)),
        "MOCK_BATCH_BUDGET_FILE": str(directory / "budget"),
        "OMP_NUM_THREADS": "1",
    }
    return run_server(directory / "log", *arguments, environment=environment)


def create_openai_client(server, token=None):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=token or server.token, max_retries=0, timeout=60)


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def send_http_request(server, path, method="GET", body=None, **headers):
    connection = HTTPConnection(server.url.removeprefix("http://"))
    request_headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body, {"Authorization": f"Bearer {server.token}"} | request_headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def get_metric(server, name):
    return float(re.search(rf"^{re.escape(name)} (.*)", send_http_request(server, "/metrics")[1], re.M)[1])


def exchange_messages(stream, *messages):
    """Send each message and wait for its reply, as Vosk's clients do."""
    replies = []
    for message in messages:
        stream.send(message)
        replies.append(json.loads(stream.recv(60)))
    return replies


def split_bytes(content, size):
    return [content[offset : offset + size] for offset in range(0, len(content), size)]


def join_final_texts(replies):
    return " ".join(reply["text"] for reply in replies if reply.get("text"))
