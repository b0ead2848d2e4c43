"""Compatibility with recordings, checkpoints and language models written by other tools."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
import transformers
from helpers import build_baseline_model, generate_noise, load_speech, save_baseline_checkpoint, write_lines
from hypothesis import given
from hypothesis import strategies as st
from tones import LateToneModel, build_tone_recognizer

from benchmarks.recordings import write_audio
from dondo import DondoError, Recognizer
from dondo.audio.decoding import load_audio, validate_waveform
from dondo.decoding.greedy import greedy_decode
from dondo.decoding.ngrams import generate_arpa_lines
from dondo.errors import AudioError
from dondo.inference.offline import SegmentOutput
from dondo.inference.segmentation import segment_audio
from dondo.inference.stitching import stitch_segments


def encode_mp3(directory, samples, rate=44_100):
    return write_audio(directory / "part.mp3", samples, rate).read_bytes()


@pytest.mark.parametrize("case", ["concatenated", "zero padding", "new rate", "new channels"])
def test_decoding_tolerates_invalid_packets_and_format_changes(tmp_path, case):
    samples = load_speech(3)
    second = {
        "concatenated": encode_mp3(tmp_path, samples),
        "zero padding": encode_mp3(tmp_path, samples) + bytes(2048),
        "new rate": encode_mp3(tmp_path, samples, 48_000),
        "new channels": encode_mp3(tmp_path, np.tile(samples, (2, 1))),
    }[case]
    (tmp_path / "radio.mp3").write_bytes(encode_mp3(tmp_path, samples) + second)
    decoded = load_audio(tmp_path / "radio.mp3")
    assert len(decoded) / 16_000 == pytest.approx(6, abs=0.25)
    assert [half.std() for half in np.array_split(decoded, 2)] == pytest.approx([samples.std()] * 2, rel=0.2)


def test_audit_drops_a_truncated_clip(cli, tmp_path):
    path = write_audio(tmp_path / "cut.flac", load_speech(8))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    manifest = write_lines(tmp_path / "train.jsonl", [{"audio": "cut.flac", "text": "habari za asubuhi rafiki"}])
    assert cli("audit", manifest, "--json").json()["dropped"] == {"damaged_audio": 1}


def test_inverted_stereo_does_not_cancel(tmp_path):
    stereo = np.stack([load_speech(2), -load_speech(2)])
    np.testing.assert_allclose(load_audio(write_audio(tmp_path / "a.wav", stereo)), load_speech(2), atol=1e-4)
    np.testing.assert_allclose(validate_waveform(stereo.T), load_speech(2))


def test_a_sample_rate_below_the_minimum_raises(tmp_path):
    content = bytearray(write_audio(tmp_path / "a.wav", load_speech(1)).read_bytes())
    content[24:28] = (1).to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(content[:200])
    with pytest.raises(AudioError, match=r"sample rate \(1 Hz\)"):
        load_audio(tmp_path / "a.wav")


def test_word_times_follow_the_containers_timestamps(baseline_checkpoint, tmp_path):
    """The audio starts 5 s after the video, and 3 s of its packets are missing in the middle."""
    segments = np.array_split(load_speech(8), 2)
    with av.open(tmp_path / "video.mkv", "w") as container:
        video = container.add_stream("mpeg4", rate=1, width=16, height=16, pix_fmt="yuv420p")
        audio = container.add_stream("pcm_f32le", rate=16_000, layout="mono")
        container.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode(None)])
        for start, samples in zip((5 * 16_000, 8 * 16_000 + len(segments[0])), segments, strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None].astype("f"), format="flt", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = 16_000, start, Fraction(1, 16_000)
            container.mux(audio.encode(frame))
    asr = Recognizer.from_pretrained(baseline_checkpoint)
    asr.backend.model.lm_head.bias.data[0] += 3  # More spaces, and so more words.
    expected, actual = asr.transcribe([load_speech(8), tmp_path / "video.mkv"])
    assert (actual.text, round(actual.duration_s)) == (expected.text, 16)
    delays = [round(word.start_s - each.start_s, 1) for word, each in zip(actual.words, expected.words, strict=True)]
    assert delays == [5 if each.start_s + each.end_s < 8 else 8 for each in expected.words]
    assert set(delays) == {5, 8}


@pytest.mark.parametrize("padding", [0, 8000])
def test_vad_keeps_very_short_utterances(padding):
    utterances = [each for each in load_speech(60)[: 300 * 2400].reshape(300, -1) if np.abs(each).mean() > 0.03]
    rejected = [each for each in utterances if not list(segment_audio([np.pad(each, padding)], use_vad=True))]
    assert len(utterances) > 100
    assert len(rejected) <= 0.02 * len(utterances)
    assert not [size for size in (2400, 8000, 40_000) if list(segment_audio([generate_noise(size)], use_vad=True))]


@given(st.integers(20, 70), st.integers(-14, 14))
def test_stitching_emits_a_word_once_when_windows_disagree_on_its_time(start, delay):
    vocabulary = LateToneModel.vocabulary

    def build_window(start_frame, length, spikes):
        labels = np.zeros(length, int)
        for frame, text in spikes.items():
            labels[frame - start_frame : frame - start_frame + len(text)] = vocabulary.encode(text)
        return SegmentOutput(start_frame, np.log(np.eye(7)[labels] + 1e-9), False)

    earlier = build_window(0, 300, {100: "dc ", 200 + start: "ab "})
    later = build_window(200, 300, {200 + start + delay: "ab ", 400: "cd "})
    parts = stitch_segments([earlier, later], vocabulary, 0.04)
    assert [word.text for part in parts for word in greedy_decode(part.frames, vocabulary, 0.04, 0, 99)] == [
        "dc",
        "ab",
        "cd",
    ]


@pytest.mark.parametrize("kind", ["do_lower_case", "phonemes", "nested"])
def test_decoded_text_matches_the_transformers_tokenizer(tmp_path, kind):
    tokens = {"do_lower_case": ["|", *"ABIKMNU"], "phonemes": ["a", "aː", "tʃ", "ŋ", "kp", "i", "u", "m"]}
    token_ids = {token: index for index, token in enumerate([*tokens.get(kind, "|abikmnu"), "[UNK]", "[PAD]"])}
    (tmp_path / "vocab.json").write_text(json.dumps({"swh": token_ids} if kind == "nested" else token_ids))
    options = {
        "do_lower_case": {"do_lower_case": True},
        "phonemes": {"do_phonemize": False},
        "nested": {"target_lang": "swh"},
    }
    tokenizer_class = (
        transformers.Wav2Vec2PhonemeCTCTokenizer if kind == "phonemes" else transformers.Wav2Vec2CTCTokenizer
    )
    tokenizer = tokenizer_class(str(tmp_path / "vocab.json"), unk_token="[UNK]", pad_token="[PAD]", **options[kind])
    model = build_baseline_model(add_adapter=True, pad_token_id=9)
    model.lm_head.bias.data[[8, 10, 11]] = -100
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    asr = Recognizer.from_pretrained(tmp_path)
    labels = torch.from_numpy(asr.log_probs(load_speech(4))).argmax(dim=1)
    expected = " ".join(tokenizer.decode(labels.tolist()).split())
    assert len(expected) > 10
    assert asr.transcribe(load_speech(4)).text == expected


def test_transcribe_warns_about_a_transformers_language_model(cli, baseline_checkpoint, corpus, tmp_path):
    model, clip = shutil.copytree(baseline_checkpoint, tmp_path / "model"), corpus / "audio" / "test-0.wav"
    (model / "language_model").mkdir()
    assert "language_model/" in cli("transcribe", model, clip).err
    assert "language_model/" not in cli("transcribe", model, clip, "--no-lm").err


def test_an_upper_case_arpa_file_decodes_like_the_lower_case_one(tmp_path):
    save_baseline_checkpoint(tmp_path / "model", ("|", *"ABIKMNU", "[UNK]", "[PAD]"))
    sentences, texts = ["baba mama kaka", "nini mimi kubu", "mama nina kuku"] * 3, []
    for name, text in (("lower", sentences), ("upper", list(map(str.upper, sentences)))):
        (tmp_path / name).write_text("".join(generate_arpa_lines(text, 2)))
        texts.append(Recognizer.from_pretrained(tmp_path / "model", lm=tmp_path / name).transcribe(load_speech(4)).text)
    assert (
        texts[0] == texts[1] != Recognizer.from_pretrained(tmp_path / "model").transcribe(load_speech(4)).text.lower()
    )


def test_loading_a_peft_adapter_raises(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(DondoError, match="PEFT adapter"):
        Recognizer.from_pretrained(tmp_path)


@pytest.mark.parametrize("hotwords", [" ".join(["baba"] * 1001), "/".join(["mama"] * 1001), "a" * 10**6])
def test_hotwords_on_one_line_count_against_the_limit(hotwords):
    with pytest.raises(DondoError, match="over 1000 hotwords"):
        build_tone_recognizer().with_hotwords(hotwords)


def test_too_many_hotwords_are_rejected_before_the_model_is_loaded(cli, corpus, tmp_path):
    clip = corpus / "audio" / "dev-0.wav"
    cli("transcribe", tmp_path / "absent", clip, "--hotwords", "baba " * 1001, error="over 1000 hotwords")
