"""Inference with the threads that an accelerator gets, and with rows split between processes."""

import threading
from functools import partial
from itertools import count, islice, permutations
from types import SimpleNamespace

import accelerate.utils
import numpy as np
import pytest
from helpers import generate_noise, load_speech
from tones import LateToneModel, build_tone_recognizer

import dondo
from dondo import Recognizer
from dondo.audio.decoding import SAMPLE_RATE, Resampler
from dondo.errors import AudioError
from dondo.inference import offline, segmentation, vad
from dondo.inference.offline import AudioSource
from dondo.inference.prefetching import map_in_threads, prefetch_items


def build_threaded_recognizer(monkeypatch):
    monkeypatch.setattr(offline, "get_cpu_count", lambda: 4)
    monkeypatch.setattr(offline, "POOL_BATCHES", 1)
    asr = build_tone_recognizer()
    asr.backend.is_accelerated = True
    return asr


def test_threads_give_the_results_and_errors_of_the_serial_pipeline_in_order(monkeypatch):
    def read_truncated():
        yield generate_noise(31 * SAMPLE_RATE)
        raise AudioError("truncated")

    clips = [LateToneModel.synthesize(*["abc", 0.7, "db", 0.7] * size).astype(np.float32) for size in (1, 30, 4, 2, 9)]
    sources = [
        AudioSource(partial(list, [clip]), None, str(index)) for index, clip in enumerate([*clips, clips[0][:0]])
    ]
    sources.insert(2, AudioSource(read_truncated, None))
    results, progress = [], ([], [])
    for asr, seconds in zip((build_tone_recognizer(), build_threaded_recognizer(monkeypatch)), progress, strict=True):
        results.append(list(map(repr, asr.transcribe_each(sources, seconds.append))))
    assert results[0] == results[1]
    assert "abc db" in results[1][1]
    assert "truncated" in results[1][2]
    assert progress[1] == sorted(progress[1])
    assert progress[1][-1] == progress[0][-1]


def test_streams_whose_filterbanks_run_in_threads_get_their_own_text(monkeypatch):
    asr, words = build_threaded_recognizer(monkeypatch), list(map("".join, permutations("abcd", 3)))
    streams = {asr.stream(): LateToneModel.synthesize(0.3, word) for word in words}
    asr.accept(streams)
    assert [transcript.text for transcript in asr.accept(dict.fromkeys(streams)).values()] == words


def test_later_batches_are_encoded_while_the_caller_holds_a_result(monkeypatch):
    asr, is_done = build_threaded_recognizer(monkeypatch), threading.Event()
    sources = [AudioSource(partial(list, [generate_noise(16 * SAMPLE_RATE)]), None)] * 4
    results = asr.transcribe_each(sources, lambda seconds: seconds >= 48 and is_done.set())
    next(results)
    assert is_done.wait(60)


def test_encoder_error_reaches_the_caller(monkeypatch):
    asr = build_threaded_recognizer(monkeypatch)
    asr.backend.log_probs = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        asr.transcribe(generate_noise(4000))


def test_prefetching_reads_a_bounded_number_of_items_ahead():
    items = count()
    assert list(islice(prefetch_items(map_in_threads(str, items, 2)), 3)) == ["0", "1", "2"]
    assert next(items) <= 6


def test_vad_is_the_same_in_threads_and_in_blocks():
    speech = load_speech(62)
    serial, threaded = (
        [(start, len(samples)) for start, samples, _ in segmentation.segment_audio([speech], use_vad=True, **options)]
        for options in ({}, {"thread_count": 2})
    )
    assert serial == threaded
    whole, blocks = (list(vad.generate_speech_probabilities(speech[:50_000], hops)) for hops in (None, 15))
    np.testing.assert_allclose(np.concatenate(blocks), *whole, atol=1e-4)


def test_16_khz_pcm_is_converted_as_ffmpeg_converts_it():
    pcm = np.array([-32768, -1, 0, 5, 32767], np.int16)
    np.testing.assert_array_equal(Resampler(SAMPLE_RATE)(pcm), Resampler(SAMPLE_RATE)(pcm / np.float32(32768)))


def test_evaluation_split_between_processes_equals_one_process(baseline_checkpoint, corpus, tmp_path, monkeypatch):
    evaluate = partial(dondo.evaluate, Recognizer.from_pretrained(baseline_checkpoint), corpus, split="dev")
    shards = []  # The second process runs first, and its own gathered result is only a placeholder.
    monkeypatch.setattr(accelerate.utils, "gather_object", lambda own: shards.extend(own) or [own[0] * 2, shards[0]])
    for index in (1, 0):
        result = evaluate(processes=SimpleNamespace(num_processes=2, process_index=index), output=tmp_path / str(index))
    assert list(map(len, shards)) == [2, 3]
    assert result.rows == evaluate().rows
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
