"""`eval --chunk-ms` and `transcribe -`."""

import io
import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from helpers import ROOT, read_lines

from dondo import Recognizer, Transcript, Word
from dondo.audio.decoding import load_audio, read_raw_audio
from dondo.evaluation.streaming import StreamTrace


def encode_pcm(samples):
    return (samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes()


class ShortReadBuffer(io.BytesIO):
    def read1(self, size):
        return self.read(777)  # An odd size, which splits samples.


@pytest.mark.parametrize(("fixture", "cached"), [("streaming_run", True), ("baseline_checkpoint", False)])
def test_streaming_eval_matches_recognizer_stream(cli, request, corpus, tmp_path, fixture, cached):
    run, rows, plot = request.getfixturevalue(fixture), tmp_path / "rows.jsonl", tmp_path / "latency.svg"
    options = ["--chunk-ms", "1120,320", "--streams", 4, "-o", rows, "--plot", plot, "--json"]
    scores = cli("eval", run, corpus, *options).json()
    short, long = scores.pop("streaming")
    assert scores == cli("eval", run, corpus, "--json").json() == cli("score", corpus, rows, "--json").json()
    assert (short["chunk_ms"], long["chunk_ms"], short["cached"], short["rows"]) == (320, 1120, cached, 6)
    assert short["look_ahead_ms"] == (320 if cached else 960)
    assert short["revised_partials"] > 0
    assert short["real_time_factor"] > 0
    assert "<svg" in plot.read_text(encoding="utf-8")
    recognizer = Recognizer.from_pretrained(run)
    for source, row in zip(read_lines(corpus / "test.jsonl"), read_lines(rows), strict=True):
        stream = recognizer.stream(row["language"], 320)
        stream.accept(load_audio(corpus / source["audio_filepath"]))
        assert recognizer.info.rules.normalize(stream.finish().text, row["language"]) == row["hypothesis_320ms"]


def test_cache_aware_stream_without_lookahead_never_revises_text(cli, streaming_run, corpus):
    (scores,) = cli("eval", streaming_run, corpus, "--chunk-ms", 320, "--look-ahead-ms", 0, "--json").json()[
        "streaming"
    ]
    assert scores["revised_partials"] == 0


def test_eval_counts_unreadable_rows_and_rejects_invalid_options(cli, streaming_run, own_corpus):
    (own_corpus / "audio" / "test-0.wav").unlink()
    command = ("eval", streaming_run, own_corpus)
    table = cli(*command, "--chunk-ms", 560, error="1 rows were scored as empty").out
    assert all(
        fragment in table for fragment in ("macro offline", "macro at 560 ms", "word delay", "Cache-aware streaming")
    )
    cli(*command, "--chunk-ms", "fast", error="list of integers")
    cli(*command, "--chunk-ms", 300, error="multiple of 40")
    cli(*command, "--plot", "a.png", error="Add --chunk-ms")
    cli(*command, "--chunk-ms", 320, "--plot", "a.txt", error="png, svg, pdf")


def test_word_latency_is_measured_to_its_last_revision():
    def build_transcript(text, *ends):
        return Transcript.from_words(
            [Word(word, 0, (*ends, 0, 0, 0)[index]) for index, word in enumerate(text.split())], None
        )

    trace = StreamTrace()
    for second, text in enumerate(["", "ha", "habari", "habari ya", "habari za", "habari za leo", "habari za leo"]):
        trace.update(build_transcript(text), second)
    assert (trace.stable_since_s, trace.last_change_s, trace.update_count, trace.revision_count) == ([2, 4, 5], 5, 5, 1)
    assert list(trace.generate_word_delays_s(build_transcript("habari gani leo", 1.5, 3, 4.75))) == [0.5, 0.25]


@pytest.mark.parametrize("fixture", ["streaming_run", "baseline_checkpoint"])
def test_stdin_transcription_matches_recognizer_stream(cli, request, corpus, monkeypatch, fixture):
    run = request.getfixturevalue(fixture)
    content = encode_pcm(np.concatenate([load_audio(path) for path in sorted(corpus.glob("audio/train-1*"))]))
    stream = Recognizer.from_pretrained(run).stream("swh")
    stream.accept(np.frombuffer(content, "<i2") / 32768)
    assert stream.finish().text
    outputs = []
    for options in ([], ["--json"]):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(ShortReadBuffer(content)))
        outputs.append(cli("transcribe", run, "-", "-l", "swh", *options).out.splitlines())
    events = [json.loads(line) for line in outputs[1]]
    assert (
        outputs[0] == [final.text for final in stream.finals] == [event["text"] for event in events if event["final"]]
    )
    assert not events[0]["final"]


def test_raw_pcm_is_resampled_and_container_input_is_rejected(cli, run, corpus, monkeypatch):
    def generate_tone(sample_rate):
        return np.sin(2 * np.pi * 440 * np.arange(sample_rate) / sample_rate) / 2

    samples = np.concatenate(list(read_raw_audio(ShortReadBuffer(encode_pcm(generate_tone(8000))), 8000)))
    np.testing.assert_allclose(samples[99:-99], generate_tone(16_000)[99:-99], atol=2e-3)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((corpus / "audio" / "dev-0.wav").read_bytes())))
    cli("transcribe", run, "-", error="not raw samples")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    assert cli("transcribe", run, "-").out == ""
    cli("transcribe", run, "-", "a.wav", error="Give - alone")
    cli("transcribe", run, "a.wav", "--chunk-ms", 320, error="for live audio")


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_stdin_prints_partials_before_eof_and_flushes_on_sigint(streaming_run, corpus):
    command = [sys.executable, "-m", "dondo", "transcribe", streaming_run, "-", "--json"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        process.stdin.write(encode_pcm(load_audio(corpus / "audio" / "dev-0.wav")))
        process.stdin.flush()
        first = json.loads(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        last = json.loads(process.stdout.read().splitlines()[-1])
    watchdog.cancel()
    assert (first["final"], last["final"], process.returncode) == (False, True, 0)
