import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    NONZERO_GRADIENT_SEED,
    generate_noise,
    load_weights,
    read_lines,
    read_record,
    save_baseline_checkpoint,
    write_lines,
)
from safetensors.torch import load_file

from benchmarks.recordings import write_audio
from dondo import DondoError, Recognizer
from dondo.audio.decoding import load_audio
from dondo.evaluation.report import Report
from dondo.files import lock_directory
from dondo.model.attention_metadata import StreamMetadata
from dondo.model.precision import choose_dtype
from dondo.training import api, stages
from dondo.training.model_init import BaseCheckpoint
from dondo.training.recipe.schema import load_recipe
from dondo.training.trainer import CtcTrainer

ONE_STAGE = "stages=[{name: main, learning_rate: 1e-3, steps: 3, evaluations: 1, warmup_share: 0}]"
BASELINE_OVERRIDES = [
    ONE_STAGE,
    "model.frozen_layers=1",
    "model.dropout=0",
    "max_grad_norm=1000",
    NONZERO_GRADIENT_SEED,
]


@pytest.fixture(scope="module")
def baseline(recipe, tmp_path_factory):
    """A run with `BASELINE_OVERRIDES` and the default operational settings."""
    output = tmp_path_factory.mktemp("baseline")
    return api.train(load_recipe(recipe, [*BASELINE_OVERRIDES, f"output={output}"])).output_directory


@pytest.fixture
def dev_scores(monkeypatch):
    """A list of mock dev scores, one for each evaluation, and a list that receives the LM head's weight at each."""
    scores, heads, original = [], [], stages.StageRunner.score_dev

    def override_score(self, model, *rest) -> Report:
        report = original(self, model, *rest)
        report.macro.samples[:] = scores[len(heads)]
        heads.append(model.lm_head.weight.detach().clone())
        return report

    monkeypatch.setattr(stages.StageRunner, "score_dev", override_score)
    return scores, heads


def assert_weights_close(first, second, tolerance=0.0):
    # A key projection's bias has a true gradient of zero, so AdamW amplifies its rounding error.
    first, second = (
        {name: weight for name, weight in load_weights(run).items() if "linear_k.bias" not in name}
        for run in (first, second)
    )
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def test_train_writes_recipe_versions_and_dev_scores(train):
    saved = read_record(run := train())
    visible = sorted(path.name for path in run.iterdir() if path.name != ".lock")
    assert visible == ["dev_rows.jsonl", "dropped.jsonl", "fingerprints.npz", "model", "recipe.yaml", "run.json"]
    assert not list(run.rglob("optimizer.pt"))
    assert saved["environments"][0]["transformers"] == transformers.__version__
    assert sum(amount["rows"] for amount in saved["data"][0]["train"]["languages"].values()) == 24
    assert [[evaluation["step"] for evaluation in stage["evaluations"]] for stage in saved["stages"]] == [
        [2],
        [0, 2, 4, 6],
    ]
    assert saved["stages"][1]["evaluations"][-1]["languages"].keys() == {"swh", "tsn"}
    assert all(entry["loss"] > 0 for stage in saved["stages"] for entry in stage["log"])


def test_the_saved_recipe_reproduces_the_run(cli, run, tmp_path):
    cli("train", run / "recipe.yaml", f"output={tmp_path}")
    assert_weights_close(run, tmp_path)


def test_validation_score_matches_the_eval_command(cli, run, corpus):
    best = min(evaluation["score"] for evaluation in read_record(run)["stages"][-1]["evaluations"])
    assert cli("eval", run, corpus, "--split", "dev", "--json").json()["macro"]["cer"] == best


def test_a_tiny_model_overfits_three_rows(train, own_corpus, train_rows, dev_scores):
    dev_scores[0].append(0)
    rows = train_rows[:3]
    write_lines(own_corpus / "train.jsonl", rows)
    stage = "stages=[{name: main, learning_rate: 5e-3, steps: 150, evaluations: 1}]"
    unregularized = ["model.layers=1", "model.dropout=0", "spec_augment.time_share=0", "spec_augment.frequency_bins=0"]
    recognizer = Recognizer.from_pretrained(
        train(f"data.train={own_corpus}", "data.languages=swh", stage, *unregularized)
    )
    assert (recognizer.info.prefix_frames, recognizer.languages) == (0, ["swh"])
    transcripts = recognizer.transcribe([own_corpus / row["audio_filepath"] for row in rows])
    assert [transcript.text for transcript in transcripts] == [row["text"].lower()[:-1] for row in rows]


def test_a_stage_stops_early_and_the_next_starts_from_its_best_checkpoint(train, dev_scores):
    scores, heads = dev_scores
    scores += [50, 30, 40, 45, 35]
    first = "{name: first, learning_rate: 1e-2, steps: 9, evaluations: 9, patience: 2, warmup_share: 0}"
    run = train(f"stages=[{first}, {{name: second, learning_rate: 1e-12, steps: 1}}]")
    assert [stage["step"] for stage in read_record(run)["stages"]] == [4, 1]
    assert not torch.allclose(heads[3], heads[1], atol=1e-4)
    torch.testing.assert_close(heads[4], heads[1])
    assert torch.equal(load_weights(run)["lm_head.weight"], heads[1])


@pytest.mark.parametrize(
    ("override", "trained"), [("stages.main.head_only=true", set()), ("model.frozen_layers=2", {"2"})]
)
def test_frozen_layers_are_not_updated(train, base, override, trained):
    after, before = load_weights(train(ONE_STAGE, override)), load_file(base / "model.safetensors")
    changed = {name for name in before if not torch.equal(before[name], after[f"wav2vec2_bert.{name}"])}
    assert {name.removeprefix("encoder.layers.")[0] for name in changed} == trained


@pytest.mark.parametrize(
    "change", ["batch.accumulation=4", "gradient_checkpointing=true", "cache_gb=0", "batch.workers=1"]
)
def test_operational_settings_do_not_change_the_update(train, baseline, change):
    changed = train(*BASELINE_OVERRIDES, change)
    assert_weights_close(baseline, changed, 1e-4)
    first, second = (read_record(run)["stages"][0]["log"][0] for run in (baseline, changed))
    assert first == pytest.approx(second, rel=1e-4)


def test_frozen_layers_run_once_for_each_row(train, monkeypatch):
    from dondo.training.data import examples

    calls, original = [], examples._load_features
    monkeypatch.setattr(
        examples, "_load_features", lambda clip, *rest: calls.append(clip[0].utterance.id) or original(clip, *rest)
    )
    train("model.frozen_layers=1", "stages.main.steps=15")
    assert len(calls) == len(set(calls)) == 24


def test_without_time_masks_the_head_stage_caches_every_layer(train, monkeypatch):
    start_layers, original = [], CtcTrainer.compute_loss

    def record_start_layer(self, *args, **kwargs):
        start_layers.append(self.start_layer)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(CtcTrainer, "compute_loss", record_start_layer)
    common = ["model.frozen_layers=1", "spec_augment.time_share=0", "model.dropout=0"]
    cached = read_record(train(*common))
    assert start_layers == [3] * 2 + [1] * 6
    for actual, expected in zip(
        cached["stages"], read_record(train(*common, "cache_gb=0", name="uncached"))["stages"], strict=True
    ):
        assert actual["log"][-1] == pytest.approx(expected["log"][-1], rel=1e-3)
        assert actual["evaluations"] == expected["evaluations"]


def test_time_masks_reach_the_head_when_every_layer_is_frozen(train):
    common = [ONE_STAGE, "model.frozen_layers=3"]
    runs = [train(*common, f"spec_augment.time_share={ratio}", name=str(ratio)) for ratio in (0, 0.5)]
    assert len({read_record(run)["stages"][0]["log"][0]["loss"] for run in runs}) == 2


def test_a_fraction_of_rows_is_trained_without_the_prefix(train, microbatches):
    train(ONE_STAGE, "batch.seconds=200", "model.unprefixed_share=0.3")
    first_frames = [
        batch.inputs.frames[0, offset] for batch in microbatches for offset in batch.inputs.metadata.offsets
    ]
    ids = [int(row.argmax()) if row.count_nonzero() == 1 else None for row in first_frames]
    assert set(ids) == {27, 32, None}
    assert 0.1 < ids.count(None) / len(ids) < 0.5
    strict = Recognizer.from_pretrained(train(ONE_STAGE, "model.unprefixed_share=0", name="strict"))
    with pytest.raises(DondoError, match="must be told the language"):
        strict.transcribe(generate_noise(9000))


def test_unusable_rows_are_dropped_and_counted(train, own_corpus, train_rows):
    train_rows[0]["text"] = "a" * 50  # Fewer labels than frames, but not once repeats are counted.
    train_rows[1]["audio_filepath"] = "gone.wav"
    train_rows[2]["text"] = "saa 3 usiku"
    write_lines(own_corpus / "train.jsonl", train_rows)
    run = train(ONE_STAGE, f"data.train={own_corpus}", "batch.seconds=200")
    assert [row["reason"] for row in read_lines(run / "dropped.jsonl")] == ["too_dense", "missing_audio", "digits"]
    assert read_record(run)["stages"][0]["skipped_steps"] == []
    kept = train(ONE_STAGE, f"data.train={own_corpus}", "data.keep=digits", name="kept")
    assert read_record(kept)["data"][0]["dropped"] == {"too_dense": 1, "missing_audio": 1}


def test_non_finite_steps_are_skipped_and_five_in_a_row_stop_the_run(train, monkeypatch):
    nan_steps, original = {1}, CtcTrainer.compute_loss

    def inject_nan(self, model, inputs, **options):
        return original(self, model, inputs) * (np.nan if self.state.global_step in nan_steps else 1)

    monkeypatch.setattr(CtcTrainer, "compute_loss", inject_nan)
    run = train(ONE_STAGE)
    stage = read_record(run)["stages"][0]
    assert (stage["skipped_steps"], stage["log"][0]["loss"]) == ([2], None)
    assert all(weight.isfinite().all() for weight in load_weights(run).values())
    nan_steps.update(range(99))
    train(ONE_STAGE, "stages.main.steps=20", name="stopped", error="5 steps in a row")


def test_dev_rows_are_held_out_of_a_manifest_without_splits(train, corpus):
    data = read_record(train(ONE_STAGE, f"data.train={corpus / 'train.jsonl'}"))["data"][0]
    assert data["dev"]["held_out_by"] == {"swh": "sentence", "tsn": "sentence"}
    assert sum(amount["rows"] for split in ("train", "dev") for amount in data[split]["languages"].values()) == 24


@pytest.mark.parametrize(("source", "target"), [("dev", "train"), ("test", "train"), ("test", "dev")])
def test_held_out_audio_in_another_split_is_rejected(train, own_corpus, source, target):
    row = read_lines(own_corpus / f"{source}.jsonl")[0]
    write_audio(own_corpus / "copy.mp3", load_audio(own_corpus / row["audio_filepath"]), 44_100)
    manifest = own_corpus / f"{target}.jsonl"
    write_lines(manifest, [*read_lines(manifest), row | {"audio_filepath": "copy.mp3"}])
    assert not (train(f"data.train={own_corpus}", error=f"also in {source}") / "run.json").exists()


def test_a_stage_can_change_the_data(train):
    run = train("stages.head.data.languages=swh", "stages.main.data.languages=tsn")
    scored = [
        {code for evaluation in stage["evaluations"] for code in evaluation["languages"]}
        for stage in read_record(run)["stages"]
    ]
    assert scored == [{"swh"}, {"tsn"}]
    assert Recognizer.from_pretrained(run).languages == ["swh", "tsn"]


def test_training_on_another_stages_dev_rows_is_rejected(train, corpus):
    main = [f"stages.main.data.train={corpus / 'dev.jsonl'}", f"stages.main.data.dev={corpus / 'test.jsonl'}"]
    train(*main, error="Dev or test audio is in another split")


def test_continuing_from_a_ctc_checkpoint_keeps_its_labels(train, tmp_path, dev_scores):
    dev_scores[0].extend([10, 20])
    save_baseline_checkpoint(tmp_path / "baseline_checkpoint")
    before = Recognizer.from_pretrained(tmp_path / "baseline_checkpoint")
    after = Recognizer.from_pretrained(
        train(ONE_STAGE, f"model.base={tmp_path / 'baseline_checkpoint'}", "data.languages=swh")
    )
    assert after.labels[:12] == before.labels != after.labels
    assert after.transcribe(generate_noise(30_000)).text == before.transcribe(generate_noise(30_000)).text


def test_a_run_directory_is_never_overwritten_by_a_different_run(train, run, own_corpus, train_rows, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    train("seed=1", error="seed was 0 and is now 1")
    train("stages.main.steps=7", error="stages.1.steps was 6")
    train(f"data.train={own_corpus}", "batch.accumulation=2")  # Moved data is the same run.
    write_lines(own_corpus / "train.jsonl", train_rows[1:])
    train(f"data.train={own_corpus}", error="different data")
    with lock_directory(copy):
        train(error="Another dondo process")
    assert_weights_close(run, copy)
    train(name="corpus", error="not a run directory")
    assert not (own_corpus / ".lock").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layers=9", "has 3"),
        ("model.frozen_layers=4", "has 3 layers"),
        ("precision=fp16", "requires a GPU"),
        ("data.languages=[swh, kik]", "kik, which no training row has"),
        ("data.max_duration_s=1", "too_long"),
        ("data.keep=digit", "Did you mean 'digits'"),
    ],
)
def test_invalid_settings_fail_before_run_json_is_written(train, override, message):
    if override == "precision=fp16" and torch.cuda.is_available():
        pytest.skip("there is a GPU")
    assert not (train(override, error=message) / "run.json").exists()


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_auto_precision_depends_on_the_compute_capability(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_dtype("auto", torch.device("cuda")) == dtype


@pytest.mark.parametrize(
    "precision",
    ["bf16", pytest.param("fp16", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))],
)
def test_mixed_precision_loss_is_close_to_fp32(train, run, precision):
    mixed = train(f"precision={precision}")
    losses = [read_record(path)["stages"][0]["log"][0]["loss"] for path in (run, mixed)]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)
    assert losses[0] != losses[1]
    assert {weight.dtype for weight in load_weights(mixed).values()} == {torch.float32}


def test_the_demo_runs_from_start_to_end(cli, base, tmp_path):
    result = cli("demo", f"model.base={base}", "model.layers=2", ONE_STAGE, f"output={tmp_path}")
    assert all(fragment in result.out for fragment in ("synthetic", "macro", "Hypothesis:"))
    assert json.loads((tmp_path / "run.json").read_text())["finished"]


def test_a_new_adapter_can_be_initialized_as_mean_pooling(recipe):
    base = BaseCheckpoint.from_recipe(settings := load_recipe(recipe, ["model.adapter_start=mean"]))
    encoder = base.initialize_model(base.build_model_info(settings, ["ab"], {"swh"}), settings).eval().wav2vec2_bert
    hidden, before, *_ = encoder(torch.randn(1, 10, 160), StreamMetadata())
    expected = encoder.adapter.layers[0].residual_layer_norm(before).unflatten(1, (5, 2)).mean(dim=2)
    torch.testing.assert_close(hidden, expected)


def test_output_learning_rate_applies_only_to_the_lm_head(train):
    stage = "stages=[{name: one, head_only: true, learning_rate: 1e-9, steps: 1, warmup_share: 0, evaluations: 1}]"
    slow, fast = (
        load_weights(train(stage)),
        load_weights(train(stage, "stages.one.output_learning_rate=0.1", name="fast")),
    )
    assert {name for name in slow if (slow[name] - fast[name]).abs().max() > 1e-6} == {"lm_head.weight", "lm_head.bias"}


@pytest.mark.parametrize(("cer", "warned"), [(95, True), (30, False)])
def test_a_high_dev_cer_logs_a_warning(cli, recipe, run, tmp_path, cer, warned):
    content = read_record(copy := shutil.copytree(run, tmp_path / "run"))
    for evaluation in content["stages"][-1]["evaluations"]:
        evaluation["languages"] = {"swh": {"wer": 100, "cer": cer}, "tsn": {"wer": 50, "cer": 10}}
    (copy / "run.json").write_text(json.dumps(content))
    assert ("above 80% for swh after 8 steps" in cli("train", recipe, f"output={copy}").err) == warned
