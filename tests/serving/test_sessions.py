"""Idle and closing websocket sessions, against a loopback server with a mock backend."""

import asyncio
import base64
import json
import os
import signal
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from server_clients import (
    EOF,
    create_openai_client,
    exchange_messages,
    get_metric,
    join_final_texts,
    run_mock_server,
    split_bytes,
    wait_until,
)
from tones import LateToneModel
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from benchmarks.serving import encode_config, encode_pcm
from dondo.serving import sessions
from dondo.serving.limits import HttpError, Limits
from dondo.serving.messages import LoadResponse
from dondo.serving.metrics import Metrics
from dondo.serving.models import ServedModel, WorkerConnection

PENDING_WORD = encode_pcm(LateToneModel.synthesize(0.5, "abc", 0.15))  # Its last letter is in an incomplete chunk.
PENDING_WORD_S = len(PENDING_WORD) / 32_000


@pytest.fixture(scope="module")
def idle_server(tmp_path_factory):
    arguments = ("swh", "--max-streams", 1, "--idle-s", 1, "--max-silence-s", 6)
    with run_mock_server(tmp_path_factory.mktemp("idle"), *arguments) as server:
        yield server
    assert "Traceback" not in server.log.read_text()


@pytest.fixture
def server(idle_server):
    yield idle_server
    wait_for_free_slot(idle_server)


def wait_for_free_slot(server):
    wait_until(lambda: get_metric(server, 'dondo_streams{model="swh"}') == 0)


@contextmanager
def open_call(server, model="swh", **config):
    with connect(server.get_stream_url(model=model), proxy=None) as call:
        call.send(encode_config(sample_rate=16_000, **config))
        yield call


def read_until_closed(websocket):
    """Return the remaining messages and the close code."""
    messages = []
    with pytest.raises(ConnectionClosed) as close_info:
        while True:
            messages.append(json.loads(websocket.recv(60)))
    return messages, close_info.value.rcvd.code


def start_realtime_turn(connection, **audio_input):
    audio_input["format"] = {"type": "audio/pcm", "rate": 16_000}
    connection.session.update(session={"type": "transcription", "audio": {"input": audio_input}})
    connection.input_audio_buffer.append(audio=base64.b64encode(PENDING_WORD).decode())


def receive_event(connection, type_suffix):
    return next(event for event in connection if event.type.endswith(type_suffix))


def test_idle_call_releases_its_slot_and_resumes_with_its_words(server):
    with open_call(server) as call:
        replies = exchange_messages(call, PENDING_WORD + b"\0")
        wait_for_free_slot(server)
        with open_call(server) as other_call:
            assert join_final_texts(exchange_messages(other_call, PENDING_WORD, EOF)) == "abc"
        replies += exchange_messages(call, b"\0", *split_bytes(PENDING_WORD, 3200), EOF)
        assert read_until_closed(call) == ([], 1000)  # Each message had exactly one reply.
    first, second = (word for reply in replies for word in reply.get("result", ()))
    assert (first["word"], second["word"]) == ("abc", "abc")
    assert second["start"] - first["start"] == pytest.approx(PENDING_WORD_S, abs=0.03)


@pytest.mark.parametrize("message", [b"", b"\0\0", '{"reset": 1}'])
def test_call_below_minimum_throughput_releases_its_slot(server, message):
    with open_call(server) as call:

        def is_slot_released():
            assert "error" not in exchange_messages(call, message)[0]
            return get_metric(server, 'dondo_streams{model="swh"}') == 0

        wait_until(is_slot_released)


def test_call_closed_for_silence_gets_its_pending_words(server):
    with open_call(server) as call:
        exchange_messages(call, PENDING_WORD)
        (reply,), code = read_until_closed(call)
    assert (reply["text"], "--max-silence-s" in reply["error"], code) == ("abc", True, 1008)


def test_call_closed_for_an_invalid_message_gets_its_pending_words(server):
    with open_call(server, partial_words=True) as call:
        first, second, last = exchange_messages(call, PENDING_WORD, b"", "hello")
    assert [word["word"] for word in first["partial_result"]] == [first["partial"]] == ["abc"]
    assert second == {"partial": "abc"}
    assert (last["text"], "Invalid message" in last["error"]) == ("abc", True)
    assert last["result"][0]["start"] == first["partial_result"][0]["start"]


def test_idle_realtime_session_completes_its_turn_and_resumes(server):
    with create_openai_client(server).realtime.connect(websocket_connection_options={"proxy": None}) as connection:
        for _ in range(2):
            start_realtime_turn(connection)
            assert receive_event(connection, "completed").transcript == "abc"
            wait_for_free_slot(server)


def test_worker_failure_and_shutdown_deliver_pending_words(tmp_path):
    with run_mock_server(tmp_path, "swh", "tsn", "--max-streams", 2) as server:
        realtime = create_openai_client(server).realtime.connect(
            model="swh", websocket_connection_options={"proxy": None}
        )
        with open_call(server) as call, open_call(server, "tsn") as failing_call, realtime as connection:
            start_realtime_turn(connection, turn_detection=None)
            start_realtime_turn(connection, turn_detection=None)
            assert receive_event(connection, "delta").delta == "abc"
            exchange_messages(call, PENDING_WORD)
            (partial_reply,) = exchange_messages(failing_call, PENDING_WORD)

            os.kill(server.get_worker_pid("tsn"), signal.SIGKILL)
            failing_call.send(PENDING_WORD)
            (reply,), code = read_until_closed(failing_call)
            assert (reply["text"], code) == (partial_reply["partial"], 1013) and reply["text"]

            server.process.terminate()
            (reply,), code = read_until_closed(call)
            assert (reply["text"], "is stopping" in reply["error"], code) == ("abc", True, 1012)
            assert receive_event(connection, "completed").transcript == "abc abc"
            assert "is stopping" in receive_event(connection, "error").error.message


def test_resuming_stream_waits_for_a_slot_ahead_of_new_streams(monkeypatch):
    async def spawn_mock_worker(*_):
        async def send_request(*_):
            return LoadResponse(None, chunk_ms=320, capacity=1)

        connection = Mock(send_request=send_request, process=SimpleNamespace(pid=0))
        connection.open_client.return_value = Mock(__enter__=Mock(), __exit__=Mock(return_value=False))
        return connection

    async def compete_for_slot():
        model = ServedModel("mock", Mock(), 1, Limits(), Metrics())
        await model.start_worker()
        await model.acquire_stream_slot(is_resuming=False)
        resuming = asyncio.create_task(model.acquire_stream_slot(is_resuming=True))
        await asyncio.sleep(0)
        assert not resuming.done()
        model.release_stream_slot()
        with pytest.raises(HttpError, match="busy"):
            await model.acquire_stream_slot(is_resuming=False)
        await resuming
        model.slot_timeout_s = 0
        with pytest.raises(HttpError, match="busy with 1 live streams"):
            await model.acquire_stream_slot(is_resuming=True)

    monkeypatch.setattr(WorkerConnection, "spawn_worker", spawn_mock_worker)
    asyncio.run(compete_for_slot())


def test_longest_suspended_session_is_closed_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SUSPENDED_SESSIONS", 2)
    registry, mock_sessions = sessions.SessionRegistry(), [Mock() for _ in range(4)]
    for index, is_suspended in ((0, True), (1, True), (0, False), (2, True), (1, True), (3, True)):
        registry.set_suspended(mock_sessions[index], is_suspended)
    assert [session.request_close.called for session in mock_sessions] == [False, True, False, False]
