import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from helpers import generate_noise, load_speech, save_baseline_checkpoint

from benchmarks.recordings import write_audio
from dondo import DondoError, Recognizer, Word
from dondo.artifacts import run as run_format
from dondo.artifacts.checkpoint import ModelInfo
from dondo.audio.decoding import load_audio, resample
from dondo.decoding.greedy import greedy_decode
from dondo.inference.inputs import build_sources
from dondo.text.vocabulary import Vocabulary


def compute_transformers_log_probs(directory, samples, prefix=None):
    model = transformers.AutoModelForCTC.from_pretrained(directory)
    inputs = transformers.AutoProcessor.from_pretrained(directory)(
        audio=samples, sampling_rate=16_000, return_tensors="pt"
    )
    features = inputs["input_features"][:, : inputs["attention_mask"].sum()]
    with torch.no_grad():
        return model(features if prefix is None else torch.cat([prefix, features], 1)).logits[0].log_softmax(-1).numpy()


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes))


@pytest.fixture(scope="module")
def recognizer(run):
    return Recognizer.from_pretrained(run)


@pytest.mark.parametrize("length", [16_000, 16_160, 16_320, 16_480])
def test_transformers_checkpoint_matches_transformers_output(tmp_path, length):
    save_baseline_checkpoint(tmp_path)
    recognizer, samples = Recognizer.from_pretrained(tmp_path, vad=False), generate_noise(length)
    expected = compute_transformers_log_probs(tmp_path, samples)
    np.testing.assert_allclose(recognizer.log_probs(samples), expected, atol=1e-3)
    text = transformers.AutoTokenizer.from_pretrained(tmp_path).decode(expected.argmax(axis=1))
    for special in ("<s>", "</s>", "[UNK]"):
        text = text.replace(special, "")
    assert recognizer.transcribe(samples, "swh").text == " ".join(text.split()) != ""


def test_trained_checkpoint_gives_the_same_output_in_transformers(run, recognizer):
    samples, directory = generate_noise(20_000), run / "model"
    np.testing.assert_allclose(
        recognizer.log_probs(samples), compute_transformers_log_probs(directory, samples), atol=1e-3
    )
    for language, index in (("Swahili", 27), ("tsn", 32)):
        expected = compute_transformers_log_probs(directory, samples, torch.eye(160)[index].view(1, 1, 160))
        np.testing.assert_allclose(recognizer.log_probs(samples, language), expected, atol=1e-3)
    pipeline = transformers.pipeline("automatic-speech-recognition", model=str(directory))
    assert pipeline(load_speech(2.015))["text"].split() == recognizer.transcribe(load_speech(2.015)).text.split()


def test_saved_tokenizer_matches_the_ctc_head(run, recognizer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    config = transformers.AutoConfig.from_pretrained(run / "model")
    assert (len(tokenizer), tokenizer.pad_token_id) == (config.vocab_size, config.pad_token_id)
    assert tokenizer("maa na").input_ids == recognizer.info.vocabulary.encode("maa na")


def test_metadata_survives_a_transformers_save(run, recognizer, tmp_path):
    for auto_class in (transformers.AutoModelForCTC, transformers.AutoProcessor):
        auto_class.from_pretrained(run / "model").save_pretrained(tmp_path)
    assert Recognizer.from_pretrained(tmp_path).info == recognizer.info


def test_batched_log_probs_match_single_clips_in_order(recognizer, monkeypatch):
    monkeypatch.setattr(recognizer.backend, "batch_frames", 150)
    clips = [generate_noise(length, length) for length in (9_000, 100, 30_000, 8_700, 0, 9_100) * 20]
    languages = ["swh", None, "tsn", "swh", "tsn"] * 24
    expected = [recognizer.log_probs(*pair) for pair in zip(clips[:30], languages, strict=False)] * 4  # Period 30.
    for batched, single in zip(recognizer.log_probs(clips, languages), expected, strict=True):
        np.testing.assert_allclose(batched, single, atol=1e-4)  # Every value, so the worst case is bounded.
    assert recognizer.transcribe([]) == []


@pytest.mark.parametrize("length", [0, 160, 559])
def test_clip_shorter_than_one_frame_gives_an_empty_transcript(recognizer, length):
    transcript = recognizer.transcribe(generate_noise(length), "swh")
    assert (transcript.text, transcript.language, transcript.words) == ("", "swh", ())


def test_greedy_decoding_keeps_doubled_characters_and_timestamps_words():
    vocabulary = Vocabulary().add_characters(["ma"])
    path = [vocabulary.ids.get(token, vocabulary.blank_id) for token in "_mma_a||_|am"]
    words = greedy_decode(np.eye(5)[path], vocabulary, frame_s=0.04, offset_s=0.02, duration_s=0.45)
    assert words == (Word("maa", 0.02, 0.22), Word("am", 0.38, 0.45))


def test_unsupported_language_is_rejected(recognizer):
    with pytest.raises(DondoError, match=r"not trained on 'kik'.*swh, tsn"):
        recognizer.transcribe(generate_noise(9000), "Kikuyu")


@pytest.mark.parametrize(
    ("changes", "message"), [({"pad_token_id": 0}, "blank .PAD. is 9"), ({"vocab_size": 6}, "tokens beyond")]
)
def test_tokenizer_that_mismatches_the_ctc_head_is_rejected(tmp_path, changes, message):
    save_baseline_checkpoint(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(DondoError, match=message):
        Recognizer.from_pretrained(tmp_path)


def test_ctc_head_without_rows_for_added_tokens_loads(tmp_path):
    save_baseline_checkpoint(tmp_path, vocab_size=10)
    assert Recognizer.from_pretrained(tmp_path).labels[-1] == "[PAD]"


def test_invalid_model_argument_raises_a_specific_error(base, run, tmp_path):
    newer = shutil.copytree(run / "model", tmp_path / "newer")
    edit_config(newer, dondo={"format": 99})
    cases = {
        base: "no CTC head",
        tmp_path: "holds no config.json",
        "tests/typo": "There is no model",
        "nobody/nothing": "could not be fetched from the Hub",
        newer: "Upgrade dondo",
    }
    for model, message in cases.items():
        with pytest.raises(DondoError, match=message):
            Recognizer.from_pretrained(model)


def test_transcribe_command_continues_after_a_missing_file(cli, run, corpus, recognizer):
    valid_path = corpus / "audio" / "test-0.wav"
    expected = recognizer.transcribe(load_audio(valid_path), "swh").text
    assert cli("transcribe", run, valid_path, "-l", "swh").out == expected + "\n"
    result = cli("transcribe", run, "gone.wav", valid_path, "-l", "swh", "--json", error="gone.wav does not exist")
    assert (result.json()["audio"], result.json()["text"]) == (str(valid_path), expected)


@pytest.mark.parametrize("name", ["w2v-bert-{}", "models--KhayaAI--w2v-bert-{}/snapshots/1f0"])
def test_released_regional_checkpoint_requires_its_language_prefix(tmp_path, name):
    directory = tmp_path / name.format("kik_mer_sna_en_fra")
    directory.mkdir(parents=True)
    save_baseline_checkpoint(directory)
    recognizer = Recognizer.from_pretrained(directory)
    with pytest.raises(DondoError, match="Name one of: en, fra, kik, mer, sna"):
        recognizer.transcribe(generate_noise(8000))
    expected = compute_transformers_log_probs(directory, generate_noise(8000), torch.eye(160)[None, [15]])
    np.testing.assert_allclose(recognizer.log_probs(generate_noise(8000), "Kikuyu"), expected, atol=1e-3)


@pytest.mark.parametrize("subdirectory", ["", "model"])
def test_loading_a_run_reads_its_record_once(run, subdirectory, monkeypatch):
    paths, read_json = [], run_format.read_json
    monkeypatch.setattr(run_format, "read_json", lambda path: paths.append(path.name) or read_json(path))
    Recognizer.from_pretrained(run / subdirectory)
    assert paths == ["run.json"]


class FakeAudioDecoder:
    """The part of torchcodec's `AudioDecoder` that dondo uses."""

    def __init__(self, channels, sample_rate):
        self.samples = SimpleNamespace(data=torch.from_numpy(np.stack(channels)), sample_rate=sample_rate)

    def get_all_samples(self):
        return self.samples


@pytest.fixture(scope="module")
def random_recognizer(baseline_checkpoint):
    """Its random weights make the output sensitive to any change in the audio."""
    return Recognizer.from_pretrained(baseline_checkpoint, vad=False)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_tensor_matches_the_equal_array(random_recognizer, dtype, device):
    tensor = torch.tensor(load_speech(1)).to(device, dtype)
    expected = random_recognizer.transcribe(tensor.float().cpu().numpy())
    assert expected.text
    for audio in (tensor, tensor[None], tensor.expand(2, -1), tensor.clone().requires_grad_()):
        assert random_recognizer.transcribe(audio) == expected


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_every_in_memory_type_is_resampled_from_its_sampling_rate(random_recognizer, rate):
    samples = generate_noise(2 * rate)
    expected = random_recognizer.log_probs(resample(samples, rate))
    tensor = torch.from_numpy(samples)
    cases = [
        (samples, rate),
        (tensor, float(rate)),
        ({"array": samples}, rate),
        ({"array": samples, "sampling_rate": rate, "path": "unread.wav"}, None),
        ({"array": samples.tolist(), "sampling_rate": rate}, rate),
        ({"array": tensor, "sampling_rate": torch.tensor(rate)}, None),
        (FakeAudioDecoder([samples, samples], rate), None),
    ]
    for audio, sampling_rate in cases:
        np.testing.assert_array_equal(random_recognizer.log_probs(audio, sampling_rate=sampling_rate), expected)
        assert random_recognizer.transcribe(audio, sampling_rate=sampling_rate).duration_s == pytest.approx(2, abs=1e-3)
    assert random_recognizer.transcribe(samples[:0], sampling_rate=rate).text == ""


def test_undecoded_datasets_audio_matches_the_file(random_recognizer, tmp_path):
    import datasets
    import pyarrow

    path = write_audio(tmp_path / "clip.wav", load_speech(1), 22_050)
    values = [{"bytes": path.read_bytes(), "path": None}, {"bytes": None, "path": str(path)}]
    dataset = datasets.Dataset(pyarrow.table({"audio": values})).cast_column("audio", datasets.Audio(decode=False))
    expected = random_recognizer.transcribe(path)
    assert expected.text
    assert random_recognizer.transcribe(dataset[0]["audio"]) == expected
    transcripts = random_recognizer.transcribe(dataset["audio"])
    assert transcripts == [expected, expected]
    assert [transcript.id for transcript in transcripts] == [None, str(path)]


@pytest.mark.parametrize(
    ("audio", "sampling_rate", "message"),
    [
        (torch.zeros(4, 9000), None, r"shape \(4, 9000\).*batch or multichannel"),
        (torch.zeros(9000, dtype=torch.int16), None, "int16"),
        ((torch.zeros(9000), 44_100), None, r"number \(44100\).*sampling_rate="),
        ([0.0, 0.1], None, "one NumPy array or tensor"),
        (b"RIFF", None, "type bytes"),
        ({"array": generate_noise(9000)}, None, "no 'sampling_rate'"),
        ({"array": generate_noise(9000), "sampling_rate": 8000}, 16_000, r"\(16000\) differs .* \(8000\)"),
        (FakeAudioDecoder([generate_noise(9000)], 8000), 16_000, r"\(16000\) differs .* \(8000\)"),
        ({"audio": {}, "path": "clip.mp3"}, None, r"row\['audio'\]"),
        ({"bytes": None, "path": None}, None, "needs a value for"),
        ({"bytes": b"RIFF"}, 8000, "stores its own rate"),
        ("clip.wav", 8000, "stores its own rate"),
        *(
            (generate_noise(9000), rate, "must be an integer")
            for rate in (0, 16, 44_100.5, "16000", True, np.nan, 10**9)
        ),
    ],
)
def test_ambiguous_audio_is_rejected(random_recognizer, audio, sampling_rate, message):
    with pytest.raises(DondoError, match=message):
        random_recognizer.transcribe(audio, sampling_rate=sampling_rate)


def test_arrays_and_dicts_are_converted_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    sources, _ = build_sources([generate_noise(8000), {"array": generate_noise(8000)}], None, 8000, ModelInfo())
    assert [len(source.read_blocks()[0]) for source in sources] == [16_000, 16_000]
