import tracemalloc
from itertools import groupby, pairwise

import av
import numpy as np
import pytest
from helpers import generate_noise, load_speech, save_baseline_checkpoint
from hypothesis import given
from hypothesis import strategies as st
from tones import LateToneModel, build_tone_recognizer

from benchmarks.recordings import write_audio
from dondo import DondoError, Recognizer
from dondo.audio.decoding import SAMPLE_RATE, BlockReader, decode_audio, load_audio
from dondo.audio.fbank import extract_features
from dondo.decoding.greedy import WORD_PAUSE_S, GreedyDecoder
from dondo.inference import offline, segmentation
from dondo.inference.offline import AudioSource, SegmentOutput
from dondo.inference.segmentation import VAD_FRAME_SAMPLES, segment_audio
from dondo.inference.stitching import stitch_segments


@pytest.fixture(scope="module")
def asr(baseline_checkpoint):
    """Its random weights emit tokens for any input."""
    return Recognizer.from_pretrained(baseline_checkpoint)


@given(st.lists(st.integers(1, 160), min_size=1, max_size=12), st.booleans())
def test_windows_are_bounded_ordered_and_cover_all_speech(run_lengths, starts_with_speech):
    is_speech = np.repeat((np.arange(len(run_lengths)) + starts_with_speech) % 2, run_lengths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            segmentation,
            "generate_speech_probabilities",
            lambda samples, *_: [samples[:: segmentation.VAD_HOP_SAMPLES]],
        )
        segments = list(segment_audio([np.repeat(is_speech, VAD_FRAME_SAMPLES).astype(np.float32)], use_vad=True))
    is_covered = np.zeros(len(is_speech), bool)
    for start, samples, _ in segments:
        assert len(samples) <= 30 * SAMPLE_RATE
        assert samples.any()
        np.testing.assert_array_equal(
            samples[::VAD_FRAME_SAMPLES], is_speech[start // VAD_FRAME_SAMPLES :][: len(samples) // VAD_FRAME_SAMPLES]
        )
        is_covered[start // VAD_FRAME_SAMPLES :][: len(samples) // VAD_FRAME_SAMPLES] = True
    assert is_covered[is_speech == 1].all()
    overlaps = {max(0, a.start + len(a.samples) - b.start) for a, b in pairwise(segments)}
    assert overlaps <= {0, segmentation.OVERLAP_FRAMES * VAD_FRAME_SAMPLES}


def test_segmentation_splits_at_sentence_pauses_and_not_at_short_ones(monkeypatch):
    sentence = np.repeat([0, 1, 0, 1, 0], [2, 22, 2, 13, 1])
    monkeypatch.setattr(
        segmentation, "generate_speech_probabilities", lambda samples, *_: [samples[:: segmentation.VAD_HOP_SAMPLES]]
    )
    segments = list(
        segment_audio([np.repeat(np.tile(sentence, 9), VAD_FRAME_SAMPLES).astype(np.float32)], use_vad=True)
    )
    assert [window.samples.sum() / VAD_FRAME_SAMPLES for window in segments] == [35] * 9


@pytest.mark.parametrize("duration_s", [30.5, 39, 61])
def test_speech_without_pauses_is_split_into_short_overlapping_windows(duration_s):
    windows = list(segment_audio([np.ones(int(duration_s * SAMPLE_RATE), np.float32)], use_vad=False))
    assert {len(window.samples) / SAMPLE_RATE for window in windows[:-1]} == {9.6}
    assert 6 < len(windows[-1].samples) / SAMPLE_RATE < 13
    assert windows[-1].start + len(windows[-1].samples) == duration_s * SAMPLE_RATE


@pytest.mark.parametrize("frame_s", [0.02, 0.04, 0.08])
def test_overlap_is_stitched_at_any_frame_rate(frame_s):
    windows = segment_audio([np.ones(40 * SAMPLE_RATE, np.float32)], use_vad=False)
    frame_samples = round(frame_s * SAMPLE_RATE)
    frames = np.eye(7)[np.arange(40 * SAMPLE_RATE // frame_samples) % 7]
    outputs = [
        SegmentOutput(start // frame_samples, frames[start // frame_samples :][: len(samples) // frame_samples])
        for start, samples, _ in windows
    ]
    stitched = stitch_segments(outputs, LateToneModel.vocabulary, frame_s)
    np.testing.assert_array_equal(np.concatenate([output.frames for output in stitched]), frames)


@pytest.mark.parametrize("seed", range(3))
def test_no_word_is_lost_or_repeated_where_windows_overlap(seed):
    random = np.random.default_rng(seed)
    words = ["".join(random.permutation(list("abcd"))[: random.integers(2, 5)]) for _ in range(100)]
    samples = LateToneModel.synthesize(*(part for word in words for part in (word, random.uniform(0.6, 0.8))))
    transcript = build_tone_recognizer().transcribe(samples)
    assert transcript.text.split() == words
    assert all(a.end_s < b.start_s for a, b in pairwise(transcript.words))
    assert transcript.duration_s - 0.9 < transcript.words[-1].end_s < transcript.duration_s


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("index", range(145, 155))
def test_token_that_two_windows_align_differently_is_emitted_once(index, shift):
    earlier, later = np.zeros(200, int), np.zeros(200, int)
    earlier[index], later[index - 100 + shift] = 3, 3
    outputs = [SegmentOutput(first, np.eye(7)[path], False) for first, path in ((0, earlier), (100, later))]
    path = np.concatenate(
        [output.frames for output in stitch_segments(outputs, LateToneModel.vocabulary, 0.02)]
    ).argmax(axis=1)
    assert (len(path), path.sum()) == (300, 3)


@pytest.mark.parametrize("run_frames", [2, 7, 300])
def test_stitching_does_not_split_a_token_when_there_is_no_blank(run_frames):
    path = 3 + np.arange(300) // run_frames % 4
    outputs = [SegmentOutput(start, np.eye(7)[path[start : start + 200]]) for start in (0, 100)]
    segments = stitch_segments(outputs, LateToneModel.vocabulary, 0.02)
    tokens = [label for segment in segments for label, _ in groupby(segment.frames.argmax(axis=1))]
    assert tokens == [label for label, _ in groupby(path)]


def test_vad_skips_silence_and_noise_and_preserves_timestamps(asr, baseline_checkpoint):
    non_speech = np.concatenate([np.zeros(40 * SAMPLE_RATE, np.float32), generate_noise(40 * SAMPLE_RATE)])
    assert [
        transcript.text
        for transcript in asr.transcribe([non_speech, non_speech[:SAMPLE_RATE], generate_noise(9 * SAMPLE_RATE)])
    ] == ["", "", ""]
    assert Recognizer.from_pretrained(baseline_checkpoint, vad=False).transcribe(generate_noise(9 * SAMPLE_RATE)).text
    words = asr.transcribe(np.concatenate([non_speech, load_speech(5), non_speech])).words
    assert 78.5 < words[0].start_s < words[-1].end_s < 86.5
    assert all(0 <= word.confidence < 1 for word in words)


def test_vad_detects_low_level_speech(asr):
    assert asr.transcribe(load_speech(3) / 1000).text


@pytest.mark.parametrize("duration_s", [30.01, 34.02, 61])
@pytest.mark.parametrize("prefix", [0, 1, 4])
def test_windowed_log_probs_match_each_vad_segment_encoded_alone(asr, duration_s, prefix):
    asr = asr.with_prefix_frames(prefix)
    samples = load_speech(duration_s)
    actual = asr.log_probs(samples, "swh", windowed=True)
    assert len(actual) == -(-((len(samples) - 240) // 320 + prefix) // 2)
    segments = list(segment_audio([samples], use_vad=True))
    assert len(segments) >= 3
    expected = np.full_like(actual, -100)
    expected[:, asr.info.vocabulary.blank_id] = 0
    for start, clip, _ in segments:
        log_probs = asr.log_probs(clip, "swh")
        expected[start // 640 :][: len(log_probs)] = log_probs
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("duration_s", [30.01, 34, 34.02, 49.5])
@pytest.mark.parametrize("prefix", [0, 1])
def test_each_stitched_frame_comes_from_a_window_that_covers_it(baseline_checkpoint, duration_s, prefix):
    asr = Recognizer.from_pretrained(baseline_checkpoint, vad=False, prefix_frames=prefix)
    samples = generate_noise(round(duration_s * SAMPLE_RATE))
    actual = asr.log_probs(samples, "swh", windowed=True)
    assert actual.shape == asr.log_probs(samples, "swh").shape
    segments = list(segment_audio([samples], use_vad=False))
    errors = np.full((len(segments), len(actual)), np.inf)
    for row, (start, clip, _) in zip(errors, segments, strict=True):
        log_probs = asr.log_probs(clip, "swh")
        frames = slice(start // 640, start // 640 + len(log_probs))
        row[frames] = np.abs(actual[frames] - log_probs).max(axis=1)
    assert errors.min(axis=0).max() < 1e-4
    window_indices = [index for index, _ in groupby(errors.argmin(axis=0))]
    assert window_indices == list(range({30.01: 4, 34: 5, 34.02: 5, 49.5: 7}[duration_s]))
    decoder = GreedyDecoder(asr.info.vocabulary, 0.04, prefix * 0.02, WORD_PAUSE_S)
    words = decoder.decode_frames(actual, duration_s, is_last=True)
    # Random weights emit few delimiters, so stitching may split a word, or a run of one token, to bound its buffer.
    actual_tokens, expected_tokens = (
        [token for token, _ in groupby("".join(word.text for word in hypothesis))]
        for hypothesis in (asr.transcribe(samples, "swh").words, words)
    )
    assert actual_tokens == expected_tokens != []


def test_windowed_log_probs_match_a_full_context_forward_pass_without_attention(tmp_path):
    """Convolutions have a short receptive field, and a periodic signal has the same CMVN statistics in every window."""
    model = save_baseline_checkpoint(tmp_path, num_hidden_layers=1, conv_depthwise_kernel_size=3)
    for name, weight in model.state_dict().items():
        weight *= "linear_out" not in name
    model.save_pretrained(tmp_path)
    asr = Recognizer.from_pretrained(tmp_path, vad=False)
    samples = np.tile(generate_noise(4 * SAMPLE_RATE // 5), 53)  # 42.4 s: six windows of 12 periods.
    assert len(list(segment_audio([samples], use_vad=False))) == 6
    expected = asr.log_probs(samples)
    np.testing.assert_allclose(asr.log_probs(samples, windowed=True), expected, atol=0.05)
    assert np.abs(expected[1:] - expected[:-1]).max(axis=1).min() > 0.1  # A shift of one frame would fail.


def test_transcript_is_independent_of_block_sizes(asr):
    samples = load_speech(70)
    source = AudioSource(lambda: np.array_split(samples, 37), None)
    assert list(asr.transcribe_each([source])) == [asr.transcribe(samples)]


def test_memory_does_not_grow_with_the_length(monkeypatch):
    monkeypatch.setattr(offline, "POOL_BATCHES", 1)
    asr, block, peaks = build_tone_recognizer(), LateToneModel.synthesize(*["abcd", 0.65] * 8).astype(np.float32), []
    for count in (12, 66):
        tracemalloc.start()
        [transcript] = asr.transcribe_each(
            [AudioSource(lambda count=count: (block.copy() for _ in range(count)), None)]
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert transcript.text.split().count("abcd") == 8 * count
    assert peaks[1] - peaks[0] < 4e6  # The extra audio is 35 MB, and its features 17 MB.


@pytest.mark.parametrize("suffix", [".wav", ".opus"])
@pytest.mark.parametrize("segment", [(0, None), (0.3, 25), (12.5, None), (11, 0.5)])
def test_concatenated_blocks_match_the_decoded_clip(tmp_path, suffix, segment):
    path = write_audio(tmp_path / f"a{suffix}", load_speech(26))
    joined = np.concatenate(list(BlockReader(path, path, *segment)))
    np.testing.assert_array_equal(joined, decode_audio(path, path, *segment).samples)
    start = round(segment[0] * SAMPLE_RATE)
    assert len(joined) == round(segment[1] * SAMPLE_RATE if segment[1] else 26 * SAMPLE_RATE - start)
    assert np.corrcoef(joined, load_speech(26)[start:][: len(joined)])[0, 1] > 0.9


def write_video(path, samples):
    with av.open(path, "w") as container:
        video_stream = container.add_stream("mpeg4", rate=5, width=32, height=32)
        audio_stream = container.add_stream("aac", rate=SAMPLE_RATE, layout="mono") if len(samples) else None
        for _ in range(10):
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        container.mux(video_stream.encode(None))
        if audio_stream:
            frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="fltp", layout="mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, 0
            container.mux([*audio_stream.encode(frame), *audio_stream.encode(None)])
    return path


def test_unusual_audio_formats_give_the_reference_features(asr, tmp_path):
    reference = load_speech(4) + generate_noise(4 * SAMPLE_RATE) / 30
    paths = [
        write_audio(tmp_path / "8k.wav", reference, 8000),
        write_audio(tmp_path / "96k.flac", reference, 96_000),
        write_audio(tmp_path / "right.wav", np.stack([0 * reference, reference])),
        write_audio(tmp_path / "clipped.wav", (3.1 * reference).clip(-1, 1)),
        write_video(tmp_path / "video.mp4", reference),
    ]
    for path, transcript in zip(paths, asr.transcribe(paths), strict=True):
        assert transcript.text
        assert transcript.duration_s == pytest.approx(4, abs=0.1)
        low = [extract_features(samples)[:195, :50].ravel() for samples in (reference, load_audio(path))]
        assert np.corrcoef(low)[0, 1] > 0.9, path


def test_degenerate_audio_gives_no_words_or_a_specific_error(asr, tmp_path):
    for name, samples in (("10ms", load_speech(1)[8000:8160]), ("silent", np.zeros(SAMPLE_RATE))):
        assert asr.transcribe(write_audio(tmp_path / f"{name}.wav", samples)).text == ""
    (tmp_path / "header.wav").write_bytes((tmp_path / "silent.wav").read_bytes()[:78])
    assert asr.transcribe(tmp_path / "header.wav").text == ""
    (tmp_path / "empty.wav").touch()
    cases = {
        "empty.wav is an empty file": tmp_path / "empty.wav",
        "mute.mp4 has no audio track": write_video(tmp_path / "mute.mp4", ()),
        "holds int16": np.zeros(SAMPLE_RATE, np.int16),
        "holds NaN": np.append(load_speech(40), np.nan),
        "out-of-range": np.full(SAMPLE_RATE, 1e300),
    }
    for message, audio in cases.items():
        with pytest.raises(DondoError, match=message):
            asr.transcribe(audio)


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".opus", ".m4a"])
def test_truncated_file_is_partly_transcribed_or_named_in_the_error(asr, tmp_path, suffix):
    path = write_audio(tmp_path / f"cut{suffix}", load_speech(8))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10 + 1])
    if suffix == ".m4a":
        with pytest.raises(DondoError, match=f"cut{suffix}.*audio file is complete"):
            asr.transcribe(path)
    else:
        assert (transcript := asr.transcribe(path)).text
        assert 3.5 < transcript.duration_s < 5.5


def test_full_context_log_probs_have_a_duration_limit():
    with pytest.raises(DondoError, match=r"exceeds MAX_CLIP_S .* windowed=True"):
        build_tone_recognizer().log_probs(np.zeros(601 * SAMPLE_RATE, np.float32))
