"""The real `openai` client against a loopback server with a mock backend. Responses are validated with its types."""

import base64
import json
from contextlib import contextmanager

import av
import numpy as np
import openai
import pytest
from openai.types import Model
from openai.types.audio import Transcription, TranscriptionStreamEvent
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from server_clients import create_openai_client, get_metric, run_mock_server, split_bytes, wait_until
from tones import LateToneModel, build_tone_recognizer
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from benchmarks.recordings import write_audio
from benchmarks.serving import encode_pcm

SPEECH = LateToneModel.synthesize(0.5, "abc", 0.7, "cab", 2, "ba", 0.2)
DELTA, COMPLETED = (f"conversation.item.input_audio_transcription.{name}" for name in ("delta", "completed"))
SERVER_EVENT, STREAM_EVENT = TypeAdapter(RealtimeServerEvent), TypeAdapter(TranscriptionStreamEvent)
AUDIO_FORMATS = {
    "audio/pcm": ("pcm_s16le", 24_000),
    "audio/pcmu": ("pcm_mulaw", 8000),
    "audio/pcma": ("pcm_alaw", 8000),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("openai")
    arguments = ("swahili=swh", "regional=swh+tsn+en+prefixed", "--max-streams", 2, "--max-uploads", 1)
    with run_mock_server(directory, *arguments) as server:
        yield server
    assert "Traceback" not in server.log.read_text()


@pytest.fixture
def client(server):
    with create_openai_client(server) as client:
        yield client
    wait_until(lambda: get_metric(server, 'dondo_streams{model="swahili"}') == 0)


@pytest.fixture
def batch_budget(server):
    yield (path := server.log.with_name("budget"))
    path.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("clip") / "clip.wav", SPEECH)


@pytest.fixture(scope="module")
def long_recording(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("long") / "long.wav", np.tile(SPEECH, 30))


def encode_audio(samples, format_type="audio/pcm"):
    codec = av.CodecContext.create(AUDIO_FORMATS[format_type][0], "w")
    codec.sample_rate, codec.layout, codec.format = AUDIO_FORMATS[format_type][1], "mono", "s16"
    frame = av.AudioFrame.from_ndarray(np.frombuffer(encode_pcm(samples), "<i2")[None], format="s16", layout="mono")
    frame.sample_rate = 16_000
    return b"".join(bytes(packet) for packet in (*codec.encode(frame), *codec.encode(None)))


def receive_events(connection, last_type):
    """Return the events up to the first of `last_type`. An unexpected error event fails the test."""
    events = []
    while not events or events[-1].type != last_type:
        assert not events or events[-1].type != "error", events[-1]
        events.append(connection.recv())
        SERVER_EVENT.validate_python(events[-1].to_dict())
    return events


def update_session(connection, last_type="session.updated", **audio_input):
    connection.session.update(session={"type": "transcription", "audio": {"input": audio_input}})
    return receive_events(connection, last_type)[-1]


@contextmanager
def connect_realtime(client, model="swahili"):
    with client.realtime.connect(model=model, websocket_connection_options={"proxy": None}) as connection:
        assert len(receive_events(connection, "session.created")) == 1
        yield connection


def append_audio(connection, content, size=4801):
    for part in split_bytes(content, size):
        connection.input_audio_buffer.append(audio=base64.b64encode(part).decode())


def commit_audio(connection):
    connection.input_audio_buffer.commit()
    return receive_events(connection, COMPLETED)


def get_deltas(events):
    return [event.delta for event in events if event.type == DELTA]


@pytest.mark.parametrize("model", ["gpt-transcribe", "gpt-4o-mini-transcribe-2025-12-15", "whisper-1"])
def test_any_openai_model_name_transcribes(client, clip, model):
    response = client.audio.transcriptions.create(file=clip, model=model, languages=["sw"], include=["logprobs"])
    Transcription.model_validate(response.to_dict())
    assert response.text == build_tone_recognizer().transcribe(clip).text != ""
    assert [entry.token for entry in response.logprobs] == response.text.split()
    assert response.usage.seconds == pytest.approx(len(SPEECH) / 16_000, abs=0.001)


@pytest.mark.parametrize(
    ("model", "languages", "served_name", "code"),
    [
        ("gpt-transcribe", ["sw"], "swahili", "sw"),
        ("gpt-transcribe", ["fr", "tn"], "regional", "tn"),
        ("swahili", ["en", "sw"], "swahili", "sw"),
        ("regional", ["sw", "swh"], "regional", "sw"),
    ],
)
def test_languages_select_the_model_and_language(server, client, clip, model, languages, served_name, code):
    client.audio.transcriptions.create(file=clip, model=served_name, language="sw")  # Creates the metric.
    previous_s = get_metric(server, metric := f'dondo_audio_seconds_total{{kind="upload",model="{served_name}"}}')
    response = client.audio.transcriptions.create(file=clip, model=model, languages=languages)
    assert [language.code for language in response.languages] == [code]
    assert get_metric(server, metric) > previous_s


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "regional", "languages": ["sw", "en"]}, "cannot detect the language. Send only one of: sw, en"),
        ({"model": "gpt-transcribe", "languages": ["fr"]}, "Name a model, or a language"),
        ({"languages": ["fr", "yo"]}, "not trained on 'fra'"),
        ({"file": b"not audio"}, "Cannot decode"),
        ({"keywords": ["日本"]}, "cannot spell"),
    ],
)
def test_invalid_upload_gets_status_400(client, clip, options, message, stream):
    with pytest.raises(openai.BadRequestError, match=message):
        client.audio.transcriptions.create(**{"file": clip, "model": "swahili", "stream": stream} | options)


def test_models_retrieve_accepts_served_and_openai_names(client):
    models = [client.models.retrieve(name) for name in ("regional", "gpt-transcribe")]
    assert [Model.model_validate(model.to_dict()).id for model in models] == ["regional", "gpt-transcribe"]
    assert models[0] == client.models.list().data[1]
    with pytest.raises(openai.NotFoundError, match="The models are"):
        client.models.retrieve("owner/other")


def test_deltas_arrive_before_the_file_is_transcribed(client, long_recording, batch_budget):
    batch_budget.write_text("3")
    stream = client.audio.transcriptions.create(file=long_recording, model="swahili", stream=True)
    events = [next(stream)]
    while not events[-1].delta:
        events.append(next(stream))
    assert 0 < events[-1].processed_s < events[-1].duration_s == pytest.approx(30 * len(SPEECH) / 16_000)
    with pytest.raises(openai.InternalServerError, match="busy with 1 uploads"):
        client.audio.transcriptions.create(file=b"", model="swahili")
    batch_budget.unlink()
    *deltas, done = events = [*events, *stream]
    for event in events:
        STREAM_EVENT.validate_python(event.to_dict())
    expected = build_tone_recognizer().transcribe(long_recording)
    assert "".join(event.delta for event in deltas) == done.text == expected.text
    assert [word for event in deltas for word in event.words] == done.words
    assert [word["start"] for word in done.words] == [word.start_s for word in expected.words]
    progress = [event.processed_s for event in deltas]
    assert (progress, progress[-1]) == (sorted(progress), done.duration_s)


def test_failure_after_the_first_event_raises_in_the_client(client, long_recording, batch_budget):
    batch_budget.write_text("0")
    stream = client.audio.transcriptions.create(file=long_recording, model="swahili", stream=True)
    batch_budget.write_text("fail")
    with pytest.raises(openai.APIError, match="Inference failed"):
        list(stream)


def test_closing_an_event_stream_releases_its_upload_slot(client, clip, batch_budget):
    def is_upload_accepted():
        with pytest.raises(openai.APIStatusError) as error_info:
            client.audio.transcriptions.create(file=b"", model="swahili")
        return error_info.value.status_code != 503

    batch_budget.write_text("0")
    with client.audio.transcriptions.create(file=clip, model="swahili", stream=True):
        assert not is_upload_accepted()
    wait_until(is_upload_accepted)


@pytest.mark.parametrize("format_type", AUDIO_FORMATS)
def test_realtime_server_vad_commits_each_turn(client, format_type):
    samples = LateToneModel.synthesize(0.5, "abc", 0.7, "cab", 2, "ba", 1.8)
    with connect_realtime(client, "gpt-realtime") as connection:
        update_session(
            connection,
            format={"type": format_type},
            transcription={"model": "gpt-transcribe", "languages": ["sw"]},
            turn_detection={"type": "server_vad", "silence_duration_ms": 1000, "prefix_padding_ms": 100},
        )
        append_audio(connection, encode_audio(samples, format_type))
        first, second = (receive_events(connection, COMPLETED) for _ in range(2))
    assert [event.type.rpartition(".")[2] for event in first] == (
        ["speech_started", "delta", "delta", "speech_stopped", "committed", "added", "done", "completed"]
    )
    assert [get_deltas(turn) for turn in (first, second)] == [["abc", " cab"], ["ba"]]
    assert [(turn[-1].transcript, turn[-1].languages[0].code) for turn in (first, second)] == (
        [("abc cab", "sw"), ("ba", "sw")]
    )
    assert (first[0].audio_start_ms, first[3].audio_end_ms) == pytest.approx((500, 3200), abs=60)
    item_ids = [{getattr(event, "item_id", None) or event.item.id for event in turn} for turn in (first, second)]
    assert item_ids == [{second[-4].previous_item_id}, {second[0].item_id}]
    assert item_ids[0] != item_ids[1]


def test_realtime_manual_commit_and_clear(client):
    with connect_realtime(client) as connection:
        session = update_session(connection, transcription={"model": "gpt-live-transcribe"}).session
        assert session.audio.input.turn_detection is None
        append_audio(connection, encode_audio(SPEECH))
        assert get_deltas(receive_events(connection, DELTA)) == ["abc"]  # Before the commit.
        events = commit_audio(connection)
        assert (get_deltas(events), events[-1].transcript) == ([" cab", " ba"], "abc cab ba")
        assert events[-1].usage.seconds == pytest.approx(len(SPEECH) / 16_000, abs=0.01)
        assert not [event for event in events if "speech" in event.type]

        append_audio(connection, encode_audio(SPEECH))
        connection.input_audio_buffer.clear()
        receive_events(connection, "input_audio_buffer.cleared")
        connection.input_audio_buffer.commit(event_id="empty")
        error = receive_events(connection, "error")[-1].error
        assert (error.code, error.event_id) == ("input_audio_buffer_commit_empty", "empty")
        append_audio(connection, encode_audio(LateToneModel.synthesize(0.5, "ca", 0.2)))
        assert commit_audio(connection)[-1].transcript == "ca"


def test_realtime_commit_during_speech_ends_one_turn(client):
    with connect_realtime(client) as connection:
        connection.session.update(
            session={"type": "transcription", "include": ["item.input_audio_transcription.logprobs"]}
        )
        append_audio(connection, encode_audio(LateToneModel.synthesize(0.5, "abc", 0.2)))
        completed = commit_audio(connection)[-1]
        assert (completed.transcript, [entry.token for entry in completed.logprobs]) == ("abc", ["abc"])
        connection.input_audio_buffer.clear()
        assert len(receive_events(connection, "input_audio_buffer.cleared")) == 1


def test_realtime_update_keeps_omitted_fields_and_pending_words(server, client):
    word = LateToneModel.synthesize(0.5, "abc", 0.2)
    with connect_realtime(client, "gpt-realtime") as connection:
        update_session(connection, format={"type": "audio/pcmu"}, turn_detection=None)
        update_session(connection, transcription={"model": "gpt-transcribe", "languages": ["sw"]})
        append_audio(connection, encode_audio(word, "audio/pcmu"))
        updated = update_session(connection, format={"type": "audio/pcm"}, transcription={"language": "tn"})
        assert updated.session.audio.input.to_dict() == {
            "format": {"type": "audio/pcm", "rate": 24_000},
            "transcription": {"model": "gpt-transcribe", "language": "tn", "languages": [], "keywords": []},
            "turn_detection": None,
        }
        assert [get_metric(server, f'dondo_streams{{model="{name}"}}') for name in ("swahili", "regional")] == [0, 1]
        append_audio(connection, encode_audio(word))
        completed = commit_audio(connection)[-1]
        assert (completed.transcript.split()[0], completed.languages[0].code) == ("abc", "tn")


def test_realtime_reports_the_effective_turn_detection(client):
    with connect_realtime(client) as connection:
        for requested, expected_ms in (({"type": "semantic_vad"}, 1200), ({"silence_duration_ms": 200}, 500)):
            session = update_session(connection, turn_detection={"type": "server_vad"} | requested).session
            vad = session.audio.input.turn_detection
            assert (vad.type, vad.silence_duration_ms) == ("server_vad", expected_ms)


def test_realtime_invalid_events_leave_the_session_usable(client):
    def build_update(**audio_input):
        return {"type": "session.update", "session": {"type": "transcription", "audio": {"input": audio_input}}}

    cases = [
        ("{", "Send events as JSON objects", None),
        ({"type": "response.create"}, "only transcribes", "type"),
        ({"type": "session.update"}, "needs a `session`", "session"),
        ({"type": "input_audio_buffer.append"}, "Base64", "audio"),
        ({"type": "input_audio_buffer.append", "audio": "é"}, "Base64", "audio"),
        (build_update(format={"type": "audio/mp3"}), "audio/pcma", "session.audio.input.format.type"),
        (build_update(transcription={"language": "fr"}), "not trained on 'fra'", None),
        (build_update(transcription={"model": "other"}), "No such model", None),
        (build_update(transcription={"keywords": ["日本"]}), "cannot spell", None),
    ]
    with connect_realtime(client) as connection:
        update_session(connection, turn_detection=None)
        for event, message, parameter in cases:
            append_audio(connection, encode_audio(LateToneModel.synthesize(0.1)))
            connection.send_raw(event if isinstance(event, str) else json.dumps(event))
            error = receive_events(connection, "error")[-1].error
            assert (message in error.message, error.param, error.type) == (True, parameter, "invalid_request_error")
        append_audio(connection, encode_audio(SPEECH))
        assert commit_audio(connection)[-1].transcript == "abc cab ba"


def test_realtime_shares_the_stream_limit_with_vosk(server, client):
    with connect(server.get_stream_url(model="swahili"), proxy=None), connect_realtime(client) as admitted:
        update_session(admitted, transcription={"language": "sw"})
        with connect_realtime(client) as extra:
            error = update_session(extra, "error", transcription={"language": "sw"}).error
            assert (error.type, "busy with 2 live streams" in error.message) == ("server_error", True)
            with pytest.raises(ConnectionClosed, match="1013"):
                extra.recv()


def test_realtime_requires_the_token_in_a_header_or_subprotocol(server):
    def connect_as_browser(token):
        url = f"{server.url.replace('http', 'ws')}/v1/realtime?intent=transcription"
        return connect(url, subprotocols=["realtime", f"openai-insecure-api-key.{token}"], proxy=None)

    with pytest.raises(InvalidStatus, match="401"), connect_realtime(create_openai_client(server, "wrong")):
        pass
    with pytest.raises(InvalidStatus, match="401"):
        connect_as_browser("wrong")
    with connect_as_browser(server.token) as websocket:
        assert (websocket.subprotocol, json.loads(websocket.recv())["type"]) == ("realtime", "session.created")
