"""Additive noise, speed perturbation and telephone simulation, in training and in `eval`."""

import shutil
from collections import defaultdict

import datasets
import numpy as np
import pytest
import torch
import transformers
from helpers import generate_noise, load_speech, load_weights, read_record
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.recordings import write_audio
from dondo import DondoError, Recognizer
from dondo.audio.fbank import compute_frame_count, extract_features
from dondo.data.noise import NoiseMixer
from dondo.training.data.augmentation import Augmenter, change_tempo, simulate_telephone
from dondo.training.recipe.schema import AugmentSection

ONE_STAGE = "stages=[{name: main, learning_rate: 1e-3, steps: 3, evaluations: 1, warmup_share: 0}]"


def generate_tone(frequency_hz, sample_count=32_000):
    return (0.3 * np.sin(2 * np.pi * frequency_hz * np.arange(sample_count) / 16_000)).astype(np.float32)


def estimate_pitch_hz(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 16_000 / len(samples)


def compute_level_db(samples):
    return 10 * np.log10(np.square(samples, dtype=np.float64).mean())


@pytest.fixture(scope="module")
def noise_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("noise")
    (directory / "street").mkdir()
    write_audio(directory / "short.wav", generate_noise(4000))
    write_audio(directory / "street" / "long.flac", generate_noise(160_000, 1), 44_100)
    write_audio(directory / "silent.wav", np.zeros(9000, np.float32))
    (directory / "broken.mp3").write_text("not audio")
    (directory / "licence.csv").write_text("name,licence\n")
    return directory


@pytest.fixture(scope="module")
def noise_source(noise_directory):
    return NoiseMixer.from_sources([str(noise_directory)])


@settings(max_examples=30)
@given(st.integers(600, 200_000), st.floats(-10, 40), st.integers(0, 99))
def test_noise_is_added_at_the_requested_snr(noise_source, sample_count, snr_db, seed):
    speech = generate_tone(300, sample_count)
    added = noise_source.add_noise(speech, np.random.default_rng(seed), snr_db) - speech
    assert compute_level_db(speech) - compute_level_db(added) == pytest.approx(snr_db, abs=0.01)


def test_unusable_noise_files_are_skipped_or_rejected(noise_source, noise_directory, tmp_path):
    assert sorted(row.duration_s for row in noise_source.recordings) == pytest.approx([0.25, 10], abs=0.01)
    for source, message in (
        (noise_directory / "silent.wav", "is silent"),
        (tmp_path, "no audio files"),
        (tmp_path / "x", "not exist"),
    ):
        with pytest.raises(DondoError, match=message):
            NoiseMixer.from_sources([str(source)])


def test_noise_loads_from_a_dataset_without_transcripts(noise_directory, tmp_path):
    cells = [{"bytes": (noise_directory / "short.wav").read_bytes(), "path": "a.wav"}]
    datasets.Dataset.from_dict({"audio": cells, "class": ["traffic"]}).to_parquet(tmp_path / "train.parquet")
    added = NoiseMixer.from_sources([str(tmp_path)]).add_noise(
        generate_tone(300), np.random.default_rng(0), 5
    ) - generate_tone(300)
    assert compute_level_db(generate_tone(300)) - compute_level_db(added) == pytest.approx(5, abs=0.01)


@pytest.mark.parametrize("speed", [0.9, 1.1])
def test_speed_perturbation_changes_length_and_pitch_unless_too_short_for_ctc(speed):
    augmenter, rng = (
        Augmenter(AugmentSection(speeds=[speed], synthetic_noise_share=0), None, 2),
        np.random.default_rng(0),
    )
    perturbed = augmenter.augment_training_waveform(generate_tone(1000), rng, 10)
    assert (len(perturbed), estimate_pitch_hz(perturbed)) == pytest.approx((32_000 / speed, 1000 * speed), rel=0.002)
    dense = augmenter.augment_training_waveform(generate_tone(1000), rng, compute_frame_count(32_000) // 2)
    assert len(dense) == (32_000 if speed > 1 else len(perturbed))


@pytest.mark.parametrize(("frequency_hz", "is_in_band"), [(100, False), (400, True), (3300, True), (5000, False)])
def test_telephone_simulation_attenuates_out_of_band_frequencies(frequency_hz, is_in_band):
    attenuation_db = compute_level_db(generate_tone(frequency_hz)) - compute_level_db(
        simulate_telephone(generate_tone(frequency_hz))
    )
    assert abs(attenuation_db) < 0.2 if is_in_band else attenuation_db > 30


def test_augmentation_varies_by_step_and_is_shared_with_the_teacher(train, noise_directory, microbatches):
    augment = [f"augment.noise={noise_directory}", "augment.noise_share=1", "augment.speeds=[0.8, 1.2]"]
    stream = ["stages.main.streaming=true", "streaming.select_on=offline", "stages.main.steps=6"]
    train(
        ONE_STAGE,
        *augment,
        *stream,
        "batch.seconds=200",
        "model.frozen_layers=1",
        "augment.copies=0",
        "streaming.joined_share=0",
    )
    assert not any(batch.inputs.is_cached for batch in microbatches)
    assert len({sum(batch.inputs.metadata.lengths) for batch in microbatches}) == len(microbatches)
    length_differences = {
        student_length - teacher_length
        for batch in microbatches
        if batch.full_context_inputs
        for student_length, teacher_length in zip(
            batch.inputs.metadata.lengths, batch.full_context_inputs.metadata.lengths, strict=True
        )
    }
    assert length_differences
    assert (
        max(length_differences) - min(length_differences) <= 1
    )  # Streaming features end with a fixed number of silent frames.


def test_augmented_training_is_deterministic_and_validates_on_augmented_dev(train, noise_directory):
    settings = [ONE_STAGE, f"augment.noise={noise_directory}", "augment.telephone_share=0.5"]
    run = train(*settings)
    torch.testing.assert_close(load_weights(run), load_weights(train(*settings, "batch.workers=1", name="again")))
    assert not torch.equal(
        load_weights(run)["lm_head.weight"], load_weights(train(ONE_STAGE, name="clean"))["lm_head.weight"]
    )
    (scores,) = read_record(run)["stages"][0]["evaluations"]
    assert scores["distorted"] != scores["languages"]
    rates = [rates["cer"] for part in ("languages", "distorted") for rates in scores[part].values()]
    assert scores["score"] == pytest.approx(np.mean(rates), abs=1e-3)


def test_eval_noise_is_independent_of_the_corpus_path(cli, baseline_checkpoint, corpus, noise_directory, tmp_path):
    options = ["--noise", noise_directory, "--snr-db", "60,-5", "--json"]
    result = cli("eval", baseline_checkpoint, corpus, *options).json()
    high_snr, low_snr = result["noise"]
    assert (high_snr["snr_db"], low_snr["snr_db"]) == (60, -5)
    assert low_snr["cer"] != result["cer"]
    moved = shutil.copytree(corpus, tmp_path / "moved")
    assert (
        cli("eval", baseline_checkpoint, moved, "-l", "tsn", *options).json()["noise"][1]["cer"]
        == low_snr["languages"]["tsn"]["cer"]
    )
    cli("eval", baseline_checkpoint, corpus, "--snr-db", "5", error="needs --noise")


@given(st.integers(1, 400), st.floats(0.5, 2))
def test_tempo_perturbation_keeps_windows_intact_and_in_order(frame_count, factor):
    features = np.arange(frame_count * 160, dtype=np.float32).reshape(frame_count, 160)
    windows = change_tempo(features, factor).reshape(-1, 80)
    assert len(windows) // 2 == pytest.approx(frame_count / factor, abs=1)
    assert (np.diff(windows, axis=1) == 1).all()
    assert (np.diff(windows[:, 0]) >= 0).all()
    assert windows[-1, 0] >= features[-1, 0] - 2 * 160
    assert np.array_equal(change_tempo(features, 1), features)


@pytest.mark.parametrize(("label_count", "expected_frames"), [(10, 49), (32, 80), (90, 99)])
def test_tempo_perturbation_stops_at_20_labels_a_second(label_count, expected_frames):
    augmenter = Augmenter(AugmentSection(tempo=(2, 2)), None, 1)
    rng = np.random.default_rng(0)
    features = augmenter.extract_training_features(generate_noise(32_000), extract_features, rng, label_count)
    assert len(features) == expected_frames


def test_frozen_layers_train_on_fixed_copies_with_or_without_the_cache(train, microbatches):
    settings = [ONE_STAGE, "stages.main.steps=8", "batch.seconds=200", "model.frozen_layers=2", "augment.tempo=[1, 2]"]
    settings += ["data.languages=swh", "spec_augment.time_share=0"]
    cached = train(*settings)
    assert all(batch.inputs.is_cached for batch in microbatches)
    lengths_by_text = defaultdict(set)
    for batch in microbatches:
        for labels, length in zip(batch.labels.split(batch.label_lengths), batch.inputs.metadata.lengths, strict=True):
            lengths_by_text[tuple(labels.tolist())].add(length)
    assert max(map(len, lengths_by_text.values())) == 2
    uncached = train(*settings, "cache_gb=0", name="uncached")
    assert not microbatches[-1].inputs.is_cached
    losses = [read_record(run)["stages"][0]["log"][-1]["loss"] for run in (cached, uncached)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_default_model_has_20_ms_frames_and_loads_in_transformers(train):
    run = train(ONE_STAGE, "model.adapter=null", "augment={}", "data.languages=swh")
    samples, model = load_speech(2), transformers.AutoModelForCTC.from_pretrained(run / "model")
    inputs = transformers.AutoProcessor.from_pretrained(run / "model")(
        samples, sampling_rate=16_000, return_tensors="pt"
    )
    log_probs = Recognizer.from_pretrained(run).log_probs(samples)
    assert len(log_probs) == compute_frame_count(len(samples))
    np.testing.assert_allclose(log_probs, model(**inputs).logits[0].log_softmax(-1).detach(), atol=1e-4)


def test_synthetic_noise_is_added_to_its_share_of_rows_within_the_snr_range():
    augmenter, speech = Augmenter(AugmentSection(snr_db=(5, 15)), None, 1), generate_tone(300, 8000)
    added = [
        augmenter.augment_training_waveform(speech, np.random.default_rng(seed), 1) - speech for seed in range(100)
    ]
    snrs_db = [compute_level_db(speech) - compute_level_db(noise) for noise in added if noise.any()]
    assert len(snrs_db) == pytest.approx(30, abs=10)
    assert 5 <= min(snrs_db) < 7 < 13 < max(snrs_db) <= 15
