import gc
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
from helpers import generate_noise
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.recordings import write_audio
from dondo.audio import decoding
from dondo.audio.decoding import decode_audio, load_audio, validate_waveform
from dondo.audio.fbank import compute_frame_count, extract_features, prepend_language_prefix
from dondo.errors import AudioError

TIME = np.arange(48_000) / 16_000
TONE = (0.3 * np.sin(2 * np.pi * 440 * TIME)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "sample_rate", "channels"),
    [
        ("a.wav", 8000, 1),
        ("a.wav", 96000, 6),
        ("a.flac", 44100, 2),
        ("a.mp3", 22050, 2),
        ("a.opus", 48000, 1),
        ("a.m4a", 44100, 2),
        ("a.webm", 48000, 2),
    ],
)
def test_common_formats_decode_to_16_khz_mono(tmp_path, name, sample_rate, channels):
    recording = decode_audio(write_audio(tmp_path / name, np.tile(TONE, (channels, 1)), sample_rate), name)
    samples = recording.samples
    assert (recording.source_sample_rate, recording.source_channels, samples.dtype) == (
        sample_rate,
        channels,
        np.float32,
    )
    assert len(samples) == pytest.approx(len(TONE), abs=1000)
    assert np.abs(np.fft.rfft(samples, 16_000)).argmax() == pytest.approx(440, abs=1)
    assert samples.std() == pytest.approx(TONE.std(), rel=0.3)


def test_amr_decodes(tmp_path):
    # PyAV has no AMR encoder, but any 31 bytes are a 20 ms frame.
    rng = np.random.default_rng(0)
    (tmp_path / "a.amr").write_bytes(b"#!AMR\n" + b"".join(b"\x3c" + rng.bytes(31) for _ in range(50)))
    recording = decode_audio(tmp_path / "a.amr", "a")
    assert (recording.source_sample_rate, len(recording.samples)) == (8000, 16_000)
    assert recording.samples.std() > 0.001


def test_downmix_keeps_a_signal_in_the_right_channel_only(tmp_path):
    stereo = np.stack([0 * TONE, TONE])
    np.testing.assert_allclose(load_audio(write_audio(tmp_path / "a.wav", stereo)), TONE / 2, atol=1e-4)
    for array in (stereo, stereo.T):
        np.testing.assert_allclose(validate_waveform(array), TONE / 2)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.opus", "a.m4a", "a.webm"])
@pytest.mark.parametrize("offset_s", [0.25, 1.7])
def test_decoded_segment_aligns_with_the_full_waveform(tmp_path, name, offset_s):
    path = write_audio(tmp_path / name, 0.3 * np.sin(2 * np.pi * (100 + 150 * TIME) * TIME), 48_000)
    waveform, segment = load_audio(path), decode_audio(path, name, offset_s, 1.0).samples
    assert len(segment) == 16_000
    assert np.correlate(waveform, segment).argmax() == pytest.approx(offset_s * 16_000, abs=32)


@pytest.mark.parametrize(
    "content", [b"", b"RIFF", b"<html></html>", b"#EXTM3U\n#EXTINF:1,\nreal.wav\n#EXT-X-ENDLIST\n"]
)
def test_decode_error_names_the_file(tmp_path, content):
    write_audio(tmp_path / "real.wav", TONE)
    (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(AudioError, match=r"bad\.wav"):
        load_audio(tmp_path / "bad.wav")


def test_invalid_offset_array_or_duration_raises(tmp_path, monkeypatch):
    path = write_audio(tmp_path / "a.wav", TONE)
    with pytest.raises(AudioError, match="ends before the offset"):
        decode_audio(path, "a", 9.0, 1.0)
    for array, message in (
        (np.zeros(9, np.int16), "int16"),
        (np.full(9, np.nan), "NaN"),
        (np.zeros((20, 30)), "shape"),
    ):
        with pytest.raises(AudioError, match=message):
            validate_waveform(array)
    monkeypatch.setattr(decoding, "MAX_CLIP_S", 1)
    with pytest.raises(AudioError, match="longer than the limit"):
        load_audio(path)


@pytest.mark.parametrize("length", [560, 719, 720, 16_000, 100_160])
def test_features_match_transformers_on_unpadded_frames(length):
    samples = generate_noise(length)
    baseline = transformers.SeamlessM4TFeatureExtractor()(samples, sampling_rate=16_000)
    expected = baseline["input_features"][0][baseline["attention_mask"][0] == 1]
    np.testing.assert_allclose(extract_features(samples), expected, atol=1e-5)


@given(st.integers(0, 3000), st.sampled_from([0.0, 1.0]))
def test_any_clip_gives_finite_features_of_the_predicted_length(length, level):
    features = extract_features(level * generate_noise(length))
    assert features.shape == (compute_frame_count(length), 160)
    assert np.isfinite(features).all()


def test_language_prefix_prepends_one_hot_frames():
    features = extract_features(generate_noise(4000))
    prefixed = prepend_language_prefix(features, 15, 4)
    np.testing.assert_array_equal(prefixed, np.concatenate([np.eye(160)[[15] * 4], features]))


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_decoding_leaves_no_threads_for_a_forked_worker_to_wait_on(tmp_path):
    path = write_audio(tmp_path / "a.wav", generate_noise(8000), 44_100)
    gc.collect()
    gc.disable()
    try:
        before = set(Path("/proc/self/task").iterdir())
        load_audio(path)
        assert set(Path("/proc/self/task").iterdir()) <= before
    finally:
        gc.enable()


def test_non_utf8_metadata_is_ignored(tmp_path):
    original = write_audio(tmp_path / "original.flac", generate_noise(8000))
    content = original.read_bytes()
    assert b"encoder=Lavf" in content
    (tmp_path / "tagged.flac").write_bytes(content.replace(b"encoder=Lavf", b"encoder=\xe9\xff\xee\xfb"))
    np.testing.assert_array_equal(load_audio(tmp_path / "tagged.flac"), load_audio(original))


def test_opus_reports_the_original_sample_rate(tmp_path):
    assert (
        decode_audio(write_audio(tmp_path / "call.opus", generate_noise(8000), 8000), "call").source_sample_rate == 8000
    )
