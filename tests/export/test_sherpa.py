"""Exports for sherpa-onnx, run by the real package."""

import numpy as np
import pytest
import sherpa_onnx
import torch
from helpers import load_speech, save_baseline_checkpoint

from dondo import DondoError, Recognizer
from dondo.artifacts.sherpa import standardize_waveform, write_tokens
from dondo.audio.fbank import extract_features
from dondo.export import sherpa
from dondo.text.vocabulary import Vocabulary

# The blank is not first, <s> and </s> follow it, and the highest UTF-8 byte is that of sherpa-onnx's byte-level BPE.
TOKENS = ("|", *"abiƙmn3", "[UNK]", "[PAD]")


def save_checkpoint(directory, **changes):
    """A random model that emits every kind of token."""
    model = save_baseline_checkpoint(directory, TOKENS, num_hidden_layers=1, **changes)
    with torch.no_grad():
        logits = model(torch.from_numpy(extract_features(load_speech(7)))[None]).logits[0]
        model.lm_head.bias -= logits.mean(dim=0)
    model.save_pretrained(directory)
    return directory


def transcribe_with_sherpa(directory, clips):
    recognizer = sherpa_onnx.OfflineRecognizer.from_omnilingual_asr_ctc(
        str(directory / "model.onnx"), str(directory / "tokens.txt")
    )
    streams = [recognizer.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips, strict=True):
        stream.accept_waveform(16_000, clip)
    recognizer.decode_streams(streams)
    return [stream.result for stream in streams]


@pytest.mark.parametrize(("add_adapter", "prefix_frames"), [(True, 0), (False, 1)])
def test_sherpa_onnx_gives_dondos_text_and_times(cli, tmp_path, add_adapter, prefix_frames):
    checkpoint, directory = save_checkpoint(tmp_path / "checkpoint", add_adapter=add_adapter), tmp_path / "export"
    options = ("--target", "sherpa-onnx", "--precision", "fp32", "--prefix-frames", prefix_frames, "-l", "Ewe")
    cli("export", checkpoint, "-o", directory, *options)
    assert sorted(file.name for file in directory.iterdir()) == ["model.onnx", "tokens.txt"]
    recognizer = Recognizer.from_pretrained(checkpoint, prefix_frames=prefix_frames, vad=False)
    clips = [load_speech(7)[-length:] for length in (400, 559, 880, 16_000, 16_320, 112_000)]
    expected_transcripts = recognizer.transcribe(clips, "ewe")
    assert expected_transcripts[0].text == ""
    assert set(expected_transcripts[-1].text) == set("abiƙmn3 ")
    for actual, expected in zip(transcribe_with_sherpa(directory, clips), expected_transcripts, strict=True):
        assert actual.text.split() == expected.text.split()  # sherpa-onnx keeps repeated spaces.
    word_starts = [
        start_s - 0.02 * prefix_frames
        for start_s, token, previous in zip(actual.timestamps, actual.tokens, [" ", *actual.tokens], strict=False)
        if previous == " " != token
    ]
    np.testing.assert_allclose(np.maximum(word_starts, 0), [word.start_s for word in expected.words], atol=1e-3)


@pytest.mark.parametrize("gain", [0.01, 1])
@pytest.mark.parametrize("silent_samples", [0, 8160])
def test_front_end_matches_dondos_features_despite_standardization(gain, silent_samples):
    samples = np.pad(gain * load_speech(7)[-32_000:], (silent_samples, 0))
    actual = sherpa.FrontEnd()(torch.from_numpy(standardize_waveform(samples))[None])[0]
    np.testing.assert_allclose(actual, extract_features(samples), atol=0.01)


def test_phoneme_tokens_are_separated_and_whitespace_is_rejected(tmp_path):
    write_tokens(tmp_path, Vocabulary(("[PAD]", "tʃ", "a"), is_phonemic=True))
    assert (tmp_path / "tokens.txt").read_text("utf-8").splitlines()[:3] == ["<blk> 0", "▁tʃ 1", "▁a 2"]
    with pytest.raises(DondoError, match="contains whitespace"):
        write_tokens(tmp_path, Vocabulary(("[PAD]", "a b")))


def test_invalid_sherpa_export_reports_the_cause(cli, baseline_checkpoint, tmp_path, monkeypatch):
    command = ("export", baseline_checkpoint, "-o", tmp_path / "export")
    cli(*command, "--target", "coreml", error="Use onnx or sherpa-onnx")
    cli(*command, "-l", "swh", error="Omit --language")
    cli(*command, "--target", "sherpa-onnx", "--prefix-frames", 1, error="must be told the language")
    monkeypatch.setattr(sherpa, "MAX_WEIGHT_BYTES", 1000)
    cli(*command, "--target", "sherpa-onnx", "--precision", "fp32", error="Use --precision int8")
    assert not list(tmp_path.iterdir())
