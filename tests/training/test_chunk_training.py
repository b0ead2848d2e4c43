import json
import shutil

import numpy as np
import pytest
import torch
from helpers import load_weights, read_lines, read_record

from dondo import Recognizer, normalize
from dondo.artifacts.checkpoint import ModelInfo
from dondo.audio.decoding import load_audio
from dondo.model.attention_metadata import Bound
from dondo.training import losses
from dondo.training.data.sampler import DynamicChunkSampler

STREAMING_STAGE = (
    "stages=[{name: stream, streaming: true, learning_rate: 1e-3, steps: 3, evaluations: 1, warmup_share: 0}]"
)
FAST_VALIDATION = "streaming.select_on=1120"


@pytest.fixture
def forward_calls(monkeypatch):
    """The inputs and output of each forward pass of training."""
    calls, run_model = [], losses._run_model

    def record_call(model, inputs, *arguments):
        calls.append((inputs, run_model(model, inputs, *arguments)))
        return calls[-1][1]

    monkeypatch.setattr(losses, "_run_model", record_call)
    return calls


@pytest.mark.parametrize("frozen_layers", [0, 2])
def test_chunked_training_log_probs_match_streaming_inference(
    train, forward_calls, microbatches, corpus, train_rows, frozen_layers
):
    no_regularization = ["model.dropout=0", "spec_augment.time_share=0", "spec_augment.frequency_bins=0"]
    no_regularization.append("streaming.joined_share=0")  # Each clip is compared with one file.
    chunks = ["streaming.chunk_ms=160", "streaming.left_context_ms=1280", "streaming.chunked_share=1", FAST_VALIDATION]
    no_update = ["stages.stream.learning_rate=1e-12", "stages.stream.steps=1", f"model.frozen_layers={frozen_layers}"]
    run = train(
        STREAMING_STAGE, *no_regularization, *chunks, *no_update, "batch.seconds=40", "model.unprefixed_share=0.4"
    )
    asr = Recognizer.from_pretrained(run)
    batch, metadata = microbatches[-1], microbatches[-1].inputs.metadata
    teacher, student = (
        inputs.metadata.subsample(2).unpack(output.logits[0].detach().log_softmax(1).cpu())
        for inputs, output in forward_calls[-2:]
    )
    prefix_lengths = [int(metadata.bounds[offset, Bound.PREFIX_END]) - offset for offset in metadata.offsets]
    assert set(prefix_lengths) == {0, 1}
    by_labels = {
        tuple(asr.info.vocabulary.encode(asr.info.rules.normalize(row["text"], row["language"]))): row
        for row in train_rows
    }
    for index, labels in enumerate(batch.labels.split(batch.label_lengths)):
        row = by_labels[tuple(labels.tolist())]
        samples = load_audio(corpus / row["audio_filepath"])
        language = row["language"] if prefix_lengths[index] else None
        stream = asr.stream(language, 160, look_ahead_ms=0)
        stream.accept(samples)
        initial_log_probs = stream.log_probs
        stream.finish()
        np.testing.assert_allclose(np.concatenate([initial_log_probs, stream.log_probs]), student[index], atol=1e-4)
        np.testing.assert_allclose(teacher[index], asr.log_probs(samples, language), atol=1e-4)


def test_steps_mix_full_context_with_every_chunk_size(train, microbatches, monkeypatch):
    chunkings, sample = [], DynamicChunkSampler.sample
    monkeypatch.setattr(
        DynamicChunkSampler, "sample", lambda *arguments: chunkings.append(sample(*arguments)) or chunkings[-1]
    )
    train(
        STREAMING_STAGE,
        FAST_VALIDATION,
        "stages.stream.steps=50",
        "batch.seconds=4",
        "streaming.distillation=0",
        "model.layers=1",
        "batch.workers=0",
    )
    left_chunks = [chunking and chunking.left_chunks for chunking in chunkings[-50:]]
    assert [batch.inputs.metadata.is_chunked for batch in microbatches] == list(map(bool, left_chunks))
    assert len(microbatches) == 50
    assert set(left_chunks) == {None, 56, 28, 14, 8, 4}
    assert 12 < left_chunks.count(None) < 28


def test_distillation_reduces_the_distance_to_full_context(train):
    settings = [
        STREAMING_STAGE,
        FAST_VALIDATION,
        "stages.stream.steps=30",
        "stages.stream.learning_rate=5e-3",
        "streaming.chunked_share=1",
        "batch.seconds=4",
    ]
    low_weight_distance, high_weight_distance = (
        read_record(train(*settings, f"streaming.distillation={weight}", name=str(weight)))["stages"][0]["log"][-1][
            "distance"
        ]
        for weight in (1e-6, 100)
    )
    assert high_weight_distance < 0.8 * low_weight_distance


def test_operational_settings_do_not_change_a_chunked_update(train):
    settings = [
        STREAMING_STAGE,
        FAST_VALIDATION,
        "streaming.chunked_share=1",
        "model.frozen_layers=1",
        "model.dropout=0",
    ]
    expected = read_record(train(*settings))["stages"][0]["log"][0]
    for index, override in enumerate(["batch.accumulation=3", "gradient_checkpointing=true", "cache_gb=0"]):
        actual = read_record(train(*settings, override, name=f"override-{index}"))["stages"][0]["log"][0]
        for key in ("loss", "grad_norm"):
            assert actual[key] == pytest.approx(expected[key], rel=1e-4), (override, key)


def test_offline_initial_checkpoint_is_not_a_candidate_in_a_streaming_stage(train, baseline_checkpoint, streaming_run):
    assert Recognizer.from_pretrained(baseline_checkpoint).info.streaming is None
    assert Recognizer.from_pretrained(streaming_run).info.streaming.chunk_ms == (80, 160, 320, 560, 1120)
    assert [evaluation["step"] for evaluation in read_record(streaming_run)["stages"][0]["evaluations"]] == [3]
    two_stage_run = train(
        "stages.head.streaming=false", "stages.main.streaming=true", "stages.main.evaluations=1", FAST_VALIDATION
    )
    assert [evaluation["step"] for evaluation in read_record(two_stage_run)["stages"][1]["evaluations"]] == [6]
    assert Recognizer.from_pretrained(two_stage_run).info.streaming


def test_streaming_is_inherited_from_the_base_unless_disabled(train, streaming_run):
    base = [f"model.base={streaming_run}", STREAMING_STAGE]
    inherited = train(*base, "stages.stream.streaming=null", FAST_VALIDATION)
    assert (
        Recognizer.from_pretrained(inherited).info.streaming == Recognizer.from_pretrained(streaming_run).info.streaming
    )
    assert [evaluation["step"] for evaluation in read_record(inherited)["stages"][0]["evaluations"]] == [0, 3]
    assert Recognizer.from_pretrained(train(*base, "stages.stream.streaming=false", name="b")).info.streaming is None


def test_checkpoint_selection_scores_match_eval(cli, streaming_run, corpus):
    (evaluation,) = read_record(streaming_run)["stages"][0]["evaluations"]
    scores = cli(
        "eval", streaming_run, corpus, "--split", "dev", "--chunk-ms", 320, "--look-ahead-ms", 0, "--json"
    ).json()
    offline_cer, streaming_cer = scores["macro"]["cer"], scores["streaming"][0]["macro"]["cer"]
    assert offline_cer != streaming_cer
    assert evaluation["score"] == pytest.approx((offline_cer + streaming_cer) / 2)
    assert evaluation["streaming"]["320"]["swh"]["wer"] == scores["streaming"][0]["languages"]["swh"]["wer"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["streaming.chunk_ms=320"], "no stage streams"),
        ([STREAMING_STAGE, "streaming.chunk_ms=[100]"], "multiple of 40"),
        ([STREAMING_STAGE, "streaming.left_context_ms=640"], "1280 or more"),
        ([STREAMING_STAGE, "streaming.chunk_ms=320", "streaming.select_on=[offline, 80]"], "below every size"),
    ],
)
def test_invalid_streaming_settings_fail_before_training(train, overrides, message):
    assert not (train(*overrides, error=message) / "run.json").exists()


def test_run_without_streaming_keys_loads(train, run, tmp_path):
    old_run = shutil.copytree(run, tmp_path / "run")
    saved, config = read_record(old_run), json.loads((old_run / "model" / "config.json").read_text(encoding="utf-8"))
    evaluations = [evaluation for stage in saved["stages"] for evaluation in stage["evaluations"]]
    for part in (saved["recipe"], *saved["recipe"]["stages"], *evaluations, config["dondo"]):
        del part["streaming"]
    (old_run / "run.json").write_text(json.dumps(saved))
    (old_run / "model" / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(load_weights(train()), load_weights(run))
    assert read_record(old_run)["stages"] == read_record(run)["stages"]
    assert Recognizer.from_pretrained(old_run).stream("swh").chunk_ms == 1120


def test_streaming_stages_join_rows_of_one_language_and_keep_all_the_text(train, corpus, microbatches):
    stage = "stages=[{name: main, streaming: true, learning_rate: 1e-3, steps: 1, evaluations: 1}]"
    settings = ["streaming.select_on=offline", "streaming.joined_share=1", "batch.seconds=500", "data.balance=0"]
    vocabulary = ModelInfo.from_directory(train(stage, *settings) / "model").vocabulary
    (batch,) = microbatches
    clips = [
        "".join(vocabulary.token_texts[label] for label in labels) for labels in batch.labels.split(batch.label_lengths)
    ]
    rows = read_lines(corpus / "train.jsonl")
    texts = {normalize(row["text"], row["language"]): row["language"] for row in rows}
    assert len(clips) < len(rows)
    assert sorted(" ".join(clips).split()) == sorted(" ".join(texts).split())
    assert all(len({code for text, code in texts.items() if text in clip}) == 1 for clip in clips)
    assert max(batch.inputs.metadata.lengths) <= 31 * 50
