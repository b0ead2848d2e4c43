"""A real `dondo serve` with two models, on the loopback interface, tested with the OpenAI and websockets clients."""

import asyncio
import io
import json
import os
import re
import resource
import select
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import openai
import pytest
from helpers import load_speech
from openai.types.audio import TranscriptionVerbose
from server_clients import (
    EOF,
    exchange_messages,
    get_metric,
    join_final_texts,
    send_http_request,
    split_bytes,
    wait_until,
)
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from benchmarks.recordings import write_audio
from benchmarks.serving import encode_config, encode_pcm, run_server
from dondo import Recognizer
from dondo.audio.decoding import resample
from dondo.inference.subtitles import format_srt, format_vtt
from dondo.serving import capacity
from dondo.serving.limits import HttpError
from dondo.serving.messages import UploadPart, read_messages, serialize_message
from dondo.serving.models import WorkerConnection

PCM = encode_pcm(load_speech(5))
SAMPLES = np.frombuffer(PCM, "<i2") / np.float32(32768)
LIMITS = ("--max-streams", 3, "--max-uploads", 2, "--max-upload-mb", 3, "--max-duration-s", 600, "--idle-s", 4)


@pytest.fixture(scope="module")
def server(tmp_path_factory, streaming_run, baseline_checkpoint):
    directory = tmp_path_factory.mktemp("server")
    (directory / "temporary").mkdir()
    environment = {"OMP_NUM_THREADS": "1", "TMPDIR": str(directory / "temporary")}
    with run_server(
        directory / "log", f"live={streaming_run}", f"plain={baseline_checkpoint}", *LIMITS, environment=environment
    ) as server:
        yield server
        workers = [server.get_worker_pid(name) for name in ("live", "plain")]
    wait_until(lambda: not any(map(is_running, workers)))


@pytest.fixture(scope="module")
def recognizer(streaming_run):
    return Recognizer.from_pretrained(streaming_run)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("clip") / "secret-name.wav", load_speech(9))


@pytest.fixture
def client(server):
    yield openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.token, max_retries=0)
    wait_until(lambda: get_metric(server, 'dondo_streams{model="live"}') == 0)


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and ") Z " not in status.read_text()


def open_stream(server, **query):
    return connect(server.get_stream_url(**{"model": "live", "language": "swh"} | query), proxy=None)


def transcribe_streaming(recognizer, samples, language="swh"):
    stream = recognizer.stream(language)
    stream.accept(samples)
    return stream.finish()


def test_openai_client_gets_every_response_format(client, recognizer, clip):
    def create(**options):
        return client.audio.transcriptions.create(file=clip, **{"model": "live", "language": "sw"} | options)

    expected = recognizer.transcribe(clip, "swh")
    assert create().text == create(model="whisper-1").text == expected.text != ""
    texts = [create(response_format=name) for name in ("text", "srt", "vtt")]
    assert texts == [f"{expected.text}\n", format_srt(expected), format_vtt(expected)]
    verbose = create(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    TranscriptionVerbose.model_validate(verbose.model_dump())
    assert [(word.word, word.start) for word in verbose.words] == [(word.text, word.start_s) for word in expected.words]
    assert (" ".join(segment.text for segment in verbose.segments), verbose.language) == (expected.text, "swahili")
    assert create(keywords=["kimu"]).text == recognizer.transcribe(clip, "swh", hotwords="kimu").text != expected.text
    assert [(model.id, len(model.languages)) for model in client.models.list()] == [("live", 2), ("plain", 0)]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"model": "../other"}, 404, "The models are: live (swh, tsn); plain (any)"),
        ({"model": "whisper-1"}, 400, "Name a model, or a language"),
        ({"language": "kik"}, 400, "not trained on 'kik'"),
        ({"response_format": "diarized_json"}, 400, "not supported"),
        ({"stream": True, "response_format": "srt"}, 400, "cannot be streamed"),
        ({"keywords": ["日本"]}, 400, "cannot spell"),
        ({"file": b"not audio"}, 400, "Cannot decode The upload"),
        ({"file": bytes(3_200_000)}, 413, "over the limit of 3 MB"),
    ],
)
def test_invalid_request_returns_status_and_reason(client, clip, options, status, message):
    with pytest.raises(openai.APIStatusError) as error_info:
        client.audio.transcriptions.create(**{"file": clip, "model": "live"} | options)
    assert error_info.value.status_code == status
    assert message in error_info.value.body["message"]


def test_oversized_malformed_or_stalled_uploads_are_rejected(server, client, tmp_path):
    with pytest.raises(openai.APIStatusError, match="longer than the limit of 600 s"):
        client.audio.transcriptions.create(file=write_audio(tmp_path / "a.flac", np.zeros(610 * 16_000)), model="live")
    path, form = "/v1/audio/transcriptions", "multipart/form-data; boundary=x"
    start = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    assert send_http_request(server, path, "POST", iter([start, *[bytes(100_000)] * 31]), Content_Type=form)[0] == 413
    assert [
        send_http_request(server, path, "POST", b"?", Content_Type=value)[0] for value in (form, "application/json")
    ] == [400, 400]

    stalled = [HTTPConnection(server.url.removeprefix("http://")) for _ in range(2)]
    for connection in stalled:
        headers = {"Authorization": f"Bearer {server.token}", "Content-Type": form, "Content-Length": "2900000"}
        connection.request("POST", path, start + bytes(2_000_000), headers)
    wait_until(lambda: send_http_request(server, path, "POST")[0] == 503)
    open_files = [str(link.readlink()) for link in Path(f"/proc/{server.process.pid}/fd").iterdir() if link.exists()]
    assert not [name for name in open_files if "temporary" in name]
    assert [connection.getresponse().status for connection in stalled] == [408, 408]


def test_uploaded_playlist_opens_no_file_or_url(client, clip):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"
        playlists = [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{entry}\n#EXT-X-ENDLIST\n" for entry in (clip, address)
        ]
        for text in (*playlists, f"ffconcat version 1.0\nfile {clip}\n"):
            with pytest.raises(openai.BadRequestError):
                client.audio.transcriptions.create(file=("a.m3u8", text.encode()), model="live")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("size", [640, 4001, 10**6])
def test_blocking_client_matches_recognizer_stream(server, client, recognizer, size):
    with open_stream(server) as stream:
        stream.send(encode_config(sample_rate=16_000.0, words=1))
        replies = exchange_messages(stream, *split_bytes(PCM, size), EOF)
        with pytest.raises(ConnectionClosed) as close_info:
            stream.recv(5)
    expected = transcribe_streaming(recognizer, SAMPLES)
    assert (join_final_texts(replies), close_info.value.rcvd.code) == (expected.text, 1000)
    words = [word for reply in replies for word in reply.get("result", ())]
    assert [(word["word"], word["end"]) for word in words] == [(word.text, word.end_s) for word in expected.words]
    assert any(reply.get("partial") for reply in replies)


def test_default_sample_rate_is_8000_and_reset_clears_state(server, client, recognizer):
    narrowband = np.frombuffer(PCM, "<i2")[::2]
    with open_stream(server) as stream:
        first = exchange_messages(stream, *split_bytes(narrowband.tobytes(), 320), '{"reset": 1}')
        second = exchange_messages(stream, narrowband.tobytes(), EOF)
    assert (
        join_final_texts(first)
        == join_final_texts(second)
        == transcribe_streaming(recognizer, resample(narrowband / np.float32(32768), 8000)).text
        != ""
    )
    assert second[-1]["result"][-1]["end"] == pytest.approx(first[-1]["result"][-1]["end"] + 5)


def test_batched_streams_are_independent_during_a_long_upload(server, client, recognizer, tmp_path):
    long_recording, barrier = write_audio(tmp_path / "long.mp3", np.tile(load_speech(60), 5)), threading.Barrier(3)

    def run_stream(start):
        with open_stream(server) as stream:
            stream.send(encode_config(sample_rate=16_000))
            barrier.wait()
            return join_final_texts(exchange_messages(stream, *split_bytes(PCM[2 * start :], 10_240), EOF))

    with ThreadPoolExecutor(4) as pool:
        upload = pool.submit(client.audio.transcriptions.create, file=long_recording, model="live")
        assert list(pool.map(run_stream, starts := (0, 9000, 30_000))) == [
            transcribe_streaming(recognizer, SAMPLES[offset:]).text for offset in starts
        ]
        assert not upload.done()
        assert upload.result().text


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        (["hello"], "Invalid message"),
        (["[1]"], "Invalid message"),
        (["{}"], "Invalid message"),
        ([encode_config(sample_rate=1)], "config.sample_rate"),
        ([encode_config(model="/some/path")], "config.model is not supported"),
        ([b"\0\0", encode_config(sample_rate=16_000)], "before the audio"),
    ],
)
def test_invalid_stream_gets_an_error_and_is_closed(server, client, messages, error):
    with open_stream(server) as stream:
        for message in messages:
            stream.send(message)
        replies = []
        with pytest.raises(ConnectionClosed, match="1008"):
            replies.extend(map(json.loads, stream))
    assert error in replies[-1]["error"]


def test_oversized_message_and_stream_over_capacity_are_rejected(server, client):
    with open_stream(server) as stream, pytest.raises(ConnectionClosed):
        exchange_messages(stream, bytes(2**20 + 2))
    wait_until(lambda: get_metric(server, 'dondo_streams{model="live"}') == 0)
    with open_stream(server) as first, open_stream(server), open_stream(server) as third:
        exchange_messages(third, b"")
        with open_stream(server) as extra:
            assert "busy with 3 live streams" in json.loads(extra.recv())["error"]
        assert "partial" in exchange_messages(first, PCM[:9000])[0]
        third.socket.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: get_metric(server, 'dondo_streams{model="live"}') == 2)


def test_only_page_and_health_check_are_unauthenticated(server):
    for header in ("", "Bearer wrong", "Bearer é", server.token):
        for method, path in (("GET", "/v1/models"), ("GET", "/metrics"), ("POST", "/v1/audio/transcriptions")):
            assert send_http_request(server, f"{path}?token={server.token}", method, Authorization=header)[0] == 401
    for token in ("", "wrong"):
        with pytest.raises(InvalidStatus, match="401"):
            open_stream(server, token=token)
    bearer = {"Authorization": f"Bearer {server.token}"}
    with connect(server.get_stream_url(token="", model="plain"), additional_headers=bearer, proxy=None) as stream:
        assert exchange_messages(stream, EOF) == [{"text": ""}]
    assert send_http_request(server, "/health", Authorization="") == (200, '{"status":"ok"}')
    files = [
        send_http_request(server, path, Authorization="") for path in ("/", "/page.js", "/page.css", "/microphone.js")
    ]
    assert all(status == 200 and not re.search("https?://", text) for status, text in files)


def test_killed_worker_fails_only_its_clients_and_restarts(server, client, recognizer, baseline_checkpoint, clip):
    with open_stream(server) as other_stream, open_stream(server, model="plain") as killed_stream:
        other_stream.send(encode_config(sample_rate=16_000))
        replies = exchange_messages(other_stream, PCM[:50_000])
        exchange_messages(killed_stream, PCM[:50_000])
        os.kill(server.get_worker_pid("plain"), signal.SIGKILL)
        assert "plain has stopped, and is being restarted" in exchange_messages(killed_stream, PCM[:50_000])[0]["error"]
        with pytest.raises(openai.InternalServerError, match="being restarted"):
            client.audio.transcriptions.create(file=clip, model="plain")
        assert send_http_request(server, "/health") == (200, '{"status":"degraded"}')
        assert (
            join_final_texts(replies + exchange_messages(other_stream, PCM[50_000:], EOF))
            == transcribe_streaming(recognizer, SAMPLES).text
        )
    wait_until(lambda: "ok" in send_http_request(server, "/health")[1])
    response = client.audio.transcriptions.create(file=clip, model="plain")
    assert response.text == Recognizer.from_pretrained(baseline_checkpoint).transcribe(clip).text
    assert get_metric(server, 'dondo_worker_restarts_total{model="plain"}') == 1


def test_idle_connections_are_closed_and_do_not_block_health_check(server):
    address = server.url.removeprefix("http://").split(":")
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (700, limits[1]))
    with ExitStack() as stack:
        stack.callback(resource.prlimit, server.process.pid, resource.RLIMIT_NOFILE, limits)
        sockets = [stack.enter_context(socket.create_connection((address[0], int(address[1])), 30)) for _ in range(800)]
        assert send_http_request(server, "/health", Authorization="")[0] == 200
        assert [peer.recv(1) for peer in (sockets[0], sockets[-1])] == [b"", b""]  # Evicted, and timed out.


def test_upload_below_minimum_throughput_times_out(server):
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "multipart/form-data; boundary=x"}
    start = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    connection.request("POST", "/v1/audio/transcriptions", start, headers | {"Content-Length": "9999"})
    for _ in range(100):
        if select.select([connection.sock], [], [], 0.2)[0]:
            break
        connection.send(b"a")
    else:
        pytest.fail("the upload kept its slot")
    assert connection.getresponse().status == 408


def test_frozen_worker_is_reported_and_restarted(server, client, clip):
    frozen_pid = server.get_worker_pid("plain")
    os.kill(frozen_pid, signal.SIGSTOP)
    try:
        wait_until(lambda: send_http_request(server, "/health") == (200, '{"status":"degraded"}'))
        assert client.audio.transcriptions.create(file=clip, model="live").text
        wait_until(lambda: server.get_worker_pid("plain") != frozen_pid)
    finally:
        with suppress(ProcessLookupError):
            os.kill(frozen_pid, signal.SIGCONT)
    assert not is_running(frozen_pid)


def test_frozen_worker_with_a_full_pipe_does_not_block_the_event_loop():
    async def send_to_frozen_worker():
        connection = await WorkerConnection.spawn_worker("frozen", 1)
        connection.process.send_signal(signal.SIGSTOP)
        try:
            with connection.open_client() as client_id:
                request = asyncio.create_task(connection.send_request(client_id, UploadPart(bytes(2**22))))
                assert not (await asyncio.wait([request], timeout=0.2))[0]
                connection.process.kill()
                with pytest.raises(HttpError, match="frozen has stopped"):
                    await asyncio.wait_for(request, 30)
        finally:
            await connection.stop_worker()

    asyncio.run(send_to_frozen_worker())


def test_truncated_worker_message_ends_the_message_stream():
    messages = [(1, UploadPart(bytes(100_000))), (2, None)]
    content = b"".join(serialize_message(*message) for message in messages)
    for length in (0, 1, 5, 50_000, len(serialize_message(*messages[0])) - 1):
        assert list(read_messages(io.BytesIO(content + content[:length]))) == messages


def test_log_contains_no_token_file_name_or_transcript(server, client, clip):
    text = client.audio.transcriptions.create(file=clip, model="live").text
    with open_stream(server) as stream:
        exchange_messages(stream, EOF)
    send_http_request(server, f"/{server.token}")
    wait_until(lambda: "other 404" in server.log.read_text())
    log = server.log.read_text() + send_http_request(server, "/metrics")[1]
    assert "/v1/audio/transcriptions 200" in log
    assert not [secret for secret in (server.token, "secret-name", text[:12], "Traceback") if secret in log]


@pytest.mark.parametrize(("fixed_s", "per_stream_s", "expected"), [(0.012, 0.02, 10), (0.1, 0.1, 1), (0.3, 0.1, 0)])
def test_capacity_is_extrapolated_from_step_time(recognizer, monkeypatch, fixed_s, per_stream_s, expected):
    clock = [0.0]
    monkeypatch.setattr(capacity.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(
        recognizer, "accept", lambda packets: clock.insert(0, clock[0] + fixed_s * 0.99 + per_stream_s * len(packets))
    )
    assert capacity.measure_capacity(recognizer, lambda: recognizer.stream("swh")) == expected


def test_invalid_arguments_fail_at_startup(cli, server, baseline_checkpoint, monkeypatch):
    cli("serve", baseline_checkpoint, "--port", server.url.rpartition(":")[2], error="Give another --port")
    cli("serve", baseline_checkpoint, baseline_checkpoint, error="Two models would both be called")
    cli("serve", baseline_checkpoint / "gone", "--port", 0, error="There is no model at")
    monkeypatch.setenv("DONDO_TOKEN", "two words")
    cli("serve", baseline_checkpoint, error="DONDO_TOKEN must be ASCII")
