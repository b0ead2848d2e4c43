"""`Recognizer.stream`, on tiny random models and on a mock that maps tones to characters."""

import gc
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import generate_noise
from hypothesis import given, settings
from hypothesis import strategies as st
from stream_helpers import (
    INITIAL_STATS,
    LEFT_CONTEXT_MS,
    SPEECH,
    VOCABULARY,
    assert_close,
    build_recognizer,
    run_masked_forward,
    run_stream,
)
from tones import LateToneModel, build_tone_recognizer

from dondo import DondoError, Recognizer
from dondo.artifacts.checkpoint import StreamingInfo
from dondo.audio.chunking import CHUNK_SIZES_MS
from dondo.audio.fbank import compute_log_mel, extract_features
from dondo.audio.online_cmvn import OnlineCmvn, extract_streaming_features
from dondo.decoding.greedy import GreedyDecoder, greedy_decode
from dondo.inference.backends.pytorch import TorchBackend


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("prefix", [0, 1, 3, 4])
@pytest.mark.parametrize("chunk_ms", CHUNK_SIZES_MS)
def test_cache_aware_streaming_matches_the_chunk_masked_forward_pass(chunk_ms, prefix, adapter):
    asr, samples = build_recognizer(prefix, add_adapter=adapter), SPEECH[: 70_000 + 321 * prefix + chunk_ms]
    actual = run_stream(asr, [samples], chunk_ms=chunk_ms, look_ahead_ms=0)[0]
    assert_close(actual, run_masked_forward(asr, samples, chunk_ms))


@pytest.mark.parametrize(("changes", "chunk_ms"), [({"left_context_ms": 4480}, 200), ({"num_adapter_layers": 2}, 80)])
@pytest.mark.parametrize("samples", [560, 5120, 150_001])
def test_streaming_matches_the_masked_forward_pass_for_other_configs_and_lengths(changes, chunk_ms, samples):
    asr = build_recognizer(4, **changes)
    actual = run_stream(asr, [SPEECH[:samples]], chunk_ms=chunk_ms, look_ahead_ms=0)[0]
    assert_close(actual, run_masked_forward(asr, SPEECH[:samples], chunk_ms))


@pytest.mark.parametrize("prefix", [0, 1, 4])
@pytest.mark.parametrize(("chunk_ms", "look_ahead_ms"), [(80, 320), (320, 320), (1120, 160)])
def test_lookahead_has_no_effect_when_attention_output_is_zero(prefix, chunk_ms, look_ahead_ms):
    asr = build_recognizer(prefix)
    for name, weight in asr.backend.model.state_dict().items():
        weight *= "linear_out" not in name
    actual = run_stream(asr, [SPEECH[:50_000]], chunk_ms=chunk_ms, look_ahead_ms=look_ahead_ms)
    assert_close(actual[0], run_masked_forward(asr, SPEECH[:50_000], chunk_ms))


@pytest.mark.parametrize(("chunk_ms", "expected_ms"), [(80, 80), (320, 320), (1120, 320)])
def test_default_lookahead_is_320_ms_and_at_most_one_chunk(chunk_ms, expected_ms):
    asr, packets = build_recognizer(), [SPEECH[:30_000]]
    assert asr.stream("swh", chunk_ms).look_ahead_ms == expected_ms
    default, explicit, disabled = (
        run_stream(asr, packets, chunk_ms=chunk_ms, look_ahead_ms=value)[0] for value in (None, expected_ms, 0)
    )
    np.testing.assert_array_equal(default, explicit)
    assert np.abs(default - disabled).max() > 1e-3


def test_committed_frames_attend_to_the_lookahead():
    asr = build_recognizer(left_context_ms=4480, num_hidden_layers=1, add_adapter=False, conv_depthwise_kernel_size=1)
    features = torch.from_numpy(asr.info.add_language_prefix(extract_streaming_features(SPEECH, INITIAL_STATS), "swh"))
    stream = asr.stream("swh", 320, look_ahead_ms=160)
    for count, packet in enumerate(np.split(SPEECH[: 6 * 5120], 6), 1):
        stream.accept(packet)
        expected = asr.backend.log_probs([features[: 16 * count].numpy()])[0]
        assert_close(stream.log_probs, expected[-24:-8])
    with pytest.raises(DondoError, match=r"look_ahead_ms \(-40\) must be"):
        asr.stream("swh", look_ahead_ms=-40)


def test_prefix_stays_in_the_cache_after_left_context_is_evicted():
    asr, changed = build_recognizer(), np.concatenate([SPEECH[:3000] / 2, SPEECH[3000:], SPEECH])
    first, other_start, other_language = (
        run_stream(asr, [samples], language)[0][-20:]
        for samples, language in ((np.tile(SPEECH, 2), "swh"), (changed, "swh"), (np.tile(SPEECH, 2), "luo"))
    )
    assert np.abs(first - other_language).max() > max(1e-3, 5 * np.abs(first - other_start).max())


@pytest.mark.parametrize("cache_aware", [True, False])
def test_later_audio_does_not_change_committed_output(cache_aware):
    asr, split_index = build_recognizer(cache_aware=cache_aware), 20 * 5120
    stream = asr.stream("swh", 320)
    stream.accept(SPEECH[:split_index])
    early, words = stream.log_probs, [word for final in stream.finals for word in final.words]
    words += stream.partial.words[: stream.stable_words]
    assert len(early) > 120
    assert words
    for rest in (SPEECH[split_index:], generate_noise(30_000) * 9):
        log_probs, transcript = run_stream(asr, [np.concatenate([SPEECH[:split_index], rest])])
        np.testing.assert_array_equal(log_probs[: len(early)], early)
        assert list(transcript.words[: len(words)]) == words


@pytest.mark.parametrize("cache_aware", [True, False])
def test_output_is_independent_of_packet_sizes(cache_aware):
    asr, samples = build_recognizer(cache_aware=cache_aware), SPEECH[:40_000]
    expected = run_stream(asr, [samples])

    @settings(max_examples=10)
    @given(split_indices=st.lists(st.integers(0, 40_000), max_size=30))
    def check_packets(split_indices):
        actual = run_stream(asr, np.split(samples, sorted(split_indices)))
        np.testing.assert_array_equal(actual[0], expected[0])
        assert actual[1] == expected[1]

    check_packets()


@pytest.mark.parametrize(("cache_aware", "lookahead_ms"), [(True, 0), (True, 400), (False, 960), (False, 0)])
@pytest.mark.parametrize("prefix", [1, 4])
def test_output_is_independent_of_other_streams_in_the_batch(cache_aware, lookahead_ms, prefix, monkeypatch):
    asr = build_recognizer(prefix, cache_aware)
    # Language, chunk, audio and the step at which it starts.
    clients = [
        ("swh", 320, SPEECH[:90_000], 0),
        (None, 320, SPEECH[20_000:100_000], 0),
        ("luo", 320, SPEECH[50_000:111_111], 3),
        ("swh", 320, SPEECH[9000:60_000], 8),
        ("luo", 320, SPEECH[30_000:70_000], 7),
        ("luo", 160, SPEECH[:50_001], 1),
    ]
    unbatched = [
        run_stream(asr, [samples], language, chunk_ms, look_ahead_ms=lookahead_ms)
        for language, chunk_ms, samples, _ in clients
    ]
    sizes, name = [], "step" if cache_aware else "log_probs"
    original = getattr(asr.backend, name)
    monkeypatch.setattr(asr.backend, name, lambda inputs, *rest: sizes.append(len(inputs)) or original(inputs, *rest))
    streams = {
        asr.stream(language, chunk_ms, look_ahead_ms=lookahead_ms): (samples, start)
        for language, chunk_ms, samples, start in clients
    }
    parts = {stream: [] for stream in streams}
    for step in range(22):
        packets = {
            stream: clip[(step - start) * 5120 :][:5120] for stream, (clip, start) in streams.items() if step >= start
        }
        transcripts = asr.accept({stream: packet if len(packet) else None for stream, packet in packets.items()})
        for stream in packets:
            parts[stream].append(stream.log_probs)
    assert max(sizes) >= 4
    for stream, (log_probs, transcript) in zip(streams, unbatched, strict=True):
        assert_close(np.concatenate(parts[stream]), log_probs)
        assert transcripts[stream] == transcript


@pytest.mark.parametrize("prefix", [0, 1, 4])
def test_packet_of_one_chunk_is_encoded_immediately(prefix):
    stream = build_recognizer(prefix).stream("swh", 320, look_ahead_ms=0)
    for packet in np.split(SPEECH[: 4 * 5120], 4):
        stream.accept(packet)
        assert len(stream.log_probs) >= 7


@pytest.mark.parametrize("prefix", [0, 1, 4])
@pytest.mark.parametrize("samples", [560, 16_000, 150_240, 20 * 5120 + 240])
def test_buffered_streaming_commits_each_frame_once(prefix, samples):
    asr = build_recognizer(prefix, cache_aware=False)
    assert run_stream(asr, [SPEECH[:samples]])[0].shape == asr.log_probs(SPEECH[:samples], "swh").shape


@pytest.mark.parametrize("cache_aware", [True, False])
def test_memory_does_not_grow_with_the_stream(cache_aware):
    stream, sizes = build_recognizer(cache_aware=cache_aware, num_hidden_layers=1).stream("swh", 1120), []
    tracemalloc.start()
    for _ in range(8):
        stream.accept(SPEECH[: 10 * 17_920])
        gc.collect()
        tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
        sizes.append((tracemalloc.get_traced_memory()[0], sum(tensor.untyped_storage().nbytes() for tensor in tensors)))
        del tensors
    tracemalloc.stop()
    assert sizes[-1][0] - sizes[2][0] < 200_000  # Allows the transcript. The audio is 3.6 MB, its features 1.8 MB.
    assert sizes[-1][1] == sizes[2][1]


@pytest.fixture
def tone_asr():
    return build_tone_recognizer()


@pytest.mark.parametrize("chunk_ms", CHUNK_SIZES_MS)
@pytest.mark.parametrize("trimmed_samples", [0, 777, 1200])
def test_speech_that_ends_on_the_last_sample_keeps_its_last_word(tone_asr, chunk_ms, trimmed_samples):
    samples = LateToneModel.synthesize(0.3, "abc", 0.7, "dab")[: -trimmed_samples or None]
    for asr in (tone_asr, Recognizer(tone_asr.backend, replace(tone_asr.info, streaming=None))):
        _, transcript = run_stream(asr, [samples], None, chunk_ms)
        assert transcript.text.split()[-1] == "dab"
        assert transcript.words[-1].end_s <= len(samples) / 16_000 + 1e-3


@pytest.mark.parametrize("look_ahead_ms", [0, 160])
def test_short_pause_ends_a_word_and_long_pause_ends_the_utterance(tone_asr, look_ahead_ms):
    samples = LateToneModel.synthesize(0.3, "abc", 0.7, "dab", 30, "cad", 0.7, "b")
    stream, endpoint_index = tone_asr.stream(chunk_ms=160, look_ahead_ms=look_ahead_ms), 56_000 + 16 * look_ahead_ms
    assert stream.accept(samples[:48_000]).text == stream.partial.text == "abc dab"
    assert not stream.finals
    stream.accept(samples[48_000:endpoint_index])
    assert ([final.text for final in stream.finals], stream.partial.text) == (["abc dab"], "")
    stream.accept(samples[endpoint_index:])
    transcript = stream.finish()
    assert [final.text for final in stream.finals] == ["abc dab", "cad b"]
    assert [word.start_s for word in transcript.words] == pytest.approx([0.4, 1.55, 32.0, 33.15], abs=0.04)
    assert stream.finish() == transcript


def test_max_utterance_duration_splits_between_words(tone_asr):
    stream = tone_asr.stream()
    stream.accept(LateToneModel.synthesize(*["abcd", 0.7] * 40))
    assert stream.finish().text.split() == ["abcd"] * 40
    assert len(stream.finals) == 3
    assert all(final.words[-1].end_s - final.words[0].start_s <= 20 for final in stream.finals)


@pytest.mark.parametrize("level", [0, 0.001, 0.05])
def test_long_silence_does_not_update_online_cmvn(level):
    statistics = OnlineCmvn(INITIAL_STATS)
    before = statistics.update(compute_log_mel(np.concatenate([SPEECH, level * 10 * generate_noise(16_000)])))
    after = statistics.update(compute_log_mel(level * 10 * generate_noise(60 * 16_000, seed=1)))
    assert_close(after[0][-1], before[0][-1])
    assert_close(after[1][-1], before[1][-1])


def test_online_cmvn_converges_to_utterance_cmvn_at_any_gain():
    loud, quiet = (
        extract_streaming_features(np.tile(SPEECH + generate_noise(len(SPEECH)) / 50, 2) * gain, INITIAL_STATS)
        for gain in (1, 0.03)
    )
    assert_close(loud[-300:-20], quiet[-300:-20])
    expected = extract_features(np.tile(SPEECH + generate_noise(len(SPEECH)) / 50, 2))
    assert np.abs(loud[900:1100] - expected[900:1100]).mean() < 0.2


@given(st.lists(st.integers(0, 5), max_size=40), st.lists(st.integers(0, 40), max_size=6))
def test_incremental_greedy_decoding_matches_offline_decoding(labels, split_indices):
    log_probs, decoder = np.eye(12)[labels].reshape(-1, 12), GreedyDecoder(VOCABULARY, 0.04, 0.02)
    words = [
        word
        for part in np.split(log_probs, sorted(split_indices))
        for word in decoder.decode_frames(part, 9, is_last=False)
    ]
    words += decoder.decode_frames(log_probs[:0], 9, is_last=True)
    assert tuple(words) == greedy_decode(log_probs, VOCABULARY, 0.04, 0.02, 9)
    expected_text = "".join(
        VOCABULARY.token_texts[label] for before, label in pairwise([-1, *labels]) if label != before
    )
    assert [word.text for word in words] == expected_text.split()


@pytest.mark.parametrize("cache_aware", [True, False])
def test_invalid_packet_is_rejected_and_changes_no_stream(cache_aware):
    asr = build_recognizer(cache_aware=cache_aware)
    valid, invalid = asr.stream("swh", 320), asr.stream("swh", 320)
    for packet, message in [
        (np.ones(99, np.int16), "int16"),
        (np.full(99, np.nan), "NaN"),
        (np.zeros((1, 2)), "one channel"),
        (b"\0\0", "bytes"),
    ]:
        with pytest.raises(DondoError, match=message):
            asr.accept({valid: SPEECH[:9000], invalid: packet})
    with pytest.raises(DondoError, match="another recogniser"):
        build_recognizer().accept({valid: SPEECH})
    reused = SPEECH[:3000, None].copy()
    valid.accept(reused)
    reused[:] = 0
    valid.accept(SPEECH[3000:20_000].astype(np.float64))
    assert valid.finish() == run_stream(asr, [SPEECH[:20_000]])[1]
    with pytest.raises(DondoError, match="finished"):
        valid.accept(SPEECH)
    invalid.accept(SPEECH[:300])
    assert invalid.finish().text == ""


def test_unsupported_chunk_sizes_are_rejected():
    asr = build_recognizer()
    assert (asr.stream("swh").chunk_ms, build_recognizer(cache_aware=False).stream("swh").chunk_ms) == (320, 1120)
    for chunk_ms in (0, 40, 500, 20_000):
        with pytest.raises(DondoError, match="a multiple of 40"):
            asr.stream("swh", chunk_ms)
    asr.info = replace(asr.info, streaming=StreamingInfo((560,), LEFT_CONTEXT_MS, INITIAL_STATS))
    assert asr.stream("swh").chunk_ms == 560
    with pytest.raises(DondoError, match=r"below the smallest chunk size.*560"):
        asr.stream("swh", 320)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_half_precision_streaming_is_close_to_fp32(device):
    asr = build_recognizer()
    expected, _ = run_stream(asr, [SPEECH[:60_000]])
    half = TorchBackend(asr.backend.model.to(device), torch.bfloat16 if device == "cpu" else torch.float16)
    assert 0 < np.abs(run_stream(Recognizer(half, asr.info), [SPEECH[:60_000]])[0] - expected).mean() < 0.1
