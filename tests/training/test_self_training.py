"""Self-training on `data.unlabeled`, and distillation from `model.teacher`."""

import logging

import numpy as np
import pytest
import torch
from helpers import load_weights, read_lines, read_record, save_baseline_checkpoint
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import TrainerCallback

import dondo
from dondo.artifacts.run import Evaluation, StageRecord
from dondo.evaluation.report import Report, ScoredRow
from dondo.inference.backends.pytorch import TorchBackend
from dondo.text.vocabulary import Vocabulary
from dondo.training import self_training
from dondo.training.data.output_cache import OutputCacheBackend
from dondo.training.data.sampler import DurationBatchSampler
from dondo.training.data.soft_targets import resample_posteriors
from dondo.training.data.tensor_store import TensorStore
from dondo.training.distillation import Teacher, build_label_projection

STAGE = {"learning_rate": 1e-4, "steps": 2, "evaluations": 1}
ROUNDS = [STAGE | {"name": name, "pseudo_label": name != "last"} for name in ("first", "second", "last")]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    save_baseline_checkpoint(directory := tmp_path_factory.mktemp("teacher"))
    return directory


@pytest.fixture(autouse=True)
def propagate_logs(monkeypatch):
    """The command line turns propagation off, and `caplog` needs it."""
    monkeypatch.setattr(logging.getLogger("dondo"), "propagate", True)


@pytest.fixture
def settings(baseline_checkpoint, unlabeled_pool, tmp_path):
    return {
        "model.base": baseline_checkpoint,
        "model.frozen_layers": 1,
        "data.languages": "swh",
        "data.unlabeled": unlabeled_pool,
        "augment": {},
        "stages": ROUNDS,
        "output": tmp_path / "run",
    }


def test_unlabeled_audio_adds_two_rounds_after_the_main_stage():
    recipe = dondo.Recipe.load(None, {"data.train": "a", "data.unlabeled": "b"})
    assert [stage.name for stage in recipe.stages if stage.pseudo_label] == ["self-train-1", "self-train-2"]
    assert [stage.learning_rate for stage in recipe.stages] == [5e-4, 5e-5, 5e-5, 5e-5, 5e-6, 5e-7]
    assert recipe.with_overrides({}) == recipe
    assert len(dondo.Recipe.load(None, {"data.train": "a", "data.unlabeled": "b", "model.teacher": "c"}).stages) == 4


def test_a_round_needs_audio_and_a_model_with_a_head(train, unlabeled_pool):
    train("stages.head.pseudo_label=true", error="Set data.unlabeled")
    train("stages.head.pseudo_label=true", f"data.unlabeled={unlabeled_pool}", error="has no CTC head")


@pytest.mark.parametrize(("transcribed_count", "pseudo_count"), [(50, 900), (900, 50)])
def test_an_epoch_has_the_set_mixture_and_covers_both_parts(transcribed_count, pseudo_count):
    row_count = transcribed_count + pseudo_count + 100
    sampler = DurationBatchSampler(
        [100] * row_count,
        ["swh"] * row_count,
        800,
        0.5,
        [0],
        100,
        0.2,
        pseudo_row_count=pseudo_count,
        pseudo_ratio=0.75,
    )
    rows = np.concatenate([step for shard in sampler.generate_epoch(0) for step in shard])
    counts, _ = np.histogram(rows, [0, transcribed_count, row_count - 100, row_count])
    assert counts / len(rows) == pytest.approx([0.2, 0.6, 0.2], abs=0.01)
    assert set(range(row_count - 100)) <= set(rows)


def test_self_training_refreshes_labels_skips_dev_audio_and_resumes_exactly(recipe, settings, unlabeled_pool, tmp_path):
    class StopAfterFirstStep(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 1

    settings |= {"stages.first.evaluations": 2, "self_training.keep_share": 1}
    run = dondo.train(recipe, settings).output_directory
    first, second = (read_lines(run / "pseudo_labels" / name / "train.jsonl") for name in ("first", "second"))
    assert [row["confidence"] for row in first] != [row["confidence"] for row in second]
    assert {row["audio_filepath"] for row in first} == {str(unlabeled_pool / f"{index}.wav") for index in range(6)}
    assert [stage["pseudo_labeled"]["swh"]["rows"] for stage in read_record(run)["stages"]] == [6, 6, 6]
    assert sorted(path.name for path in (run / "pseudo_labels").iterdir()) == ["first", "second"]
    with pytest.raises(dondo.DondoError, match="train"):
        dondo.evaluate(run, run / "pseudo_labels" / "first" / "train.jsonl")

    settings["output"] = tmp_path / "interrupted"
    finished = [dondo.train(recipe, settings, callbacks=[StopAfterFirstStep()]).finished for _ in range(4)]
    assert finished == [False, False, False, True]
    torch.testing.assert_close(load_weights(settings["output"]), load_weights(run), rtol=0, atol=0)


def test_cpu_recipe_continues_all_layers_of_its_base_for_two_rounds(corpus, settings):
    del settings["stages"]
    steps = {"stages.first.steps": 1, "stages.second.steps": 1}
    result = dondo.train(dondo.Recipe.load("cpu-self-training", settings | steps | {"data.train": corpus}))
    assert [(stage.name, bool(stage.pseudo_labeled)) for stage in result.stages] == [("first", True), ("second", True)]
    character_count = sum(
        len(row.reference) for row in dondo.evaluate(result.output_directory, corpus, split="dev", language="swh").rows
    )
    assert [stage.dev_token_count for stage in result.stages] == [character_count] * 2
    assert (
        load_weights(result.output_directory).keys() == load_file(settings["model.base"] / "model.safetensors").keys()
    )


def test_a_collapse_discards_the_checkpoint_and_ends_self_training(recipe, settings, caplog):
    class SuppressTokens(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.bias.data[model.config.pad_token_id] += 100 * args.output_dir.endswith("first")

    result = dondo.train(recipe, settings | {"self_training.dev_tolerance": 100}, callbacks=[SuppressTokens()])
    assert result.finished
    assert result.stages[0].best.step == 0
    assert [bool(stage.pseudo_labeled) for stage in result.stages] == [True, False, False]
    assert load_weights(result.output_directory)["lm_head.bias"].max() < 50
    assert "collapsed at step 2" in caplog.text


@pytest.mark.parametrize(
    ("hypothesis", "expected"), [("habari ya leo", False), ("habari yaleo", False), ("hab ya", True), ("a" * 13, True)]
)
def test_collapse_is_mostly_empty_or_unrelated_text(hypothesis, expected):
    row = ScoredRow.from_json({"id": "a", "language": "swh", "reference": "habari ya leo", "hypothesis": hypothesis})
    assert self_training.has_collapsed(Report.from_rows([row], "standard", resamples=0)) == expected


@pytest.mark.parametrize(("score", "best_step", "message"), [(9, 5, ""), (10.5, 5, "was kept"), (12, 0, "vetoed")])
def test_dev_vetoes_a_round_only_beyond_the_tolerance_and_says_so(caplog, score, best_step, message):
    record = StageRecord("round", 5, evaluations=[Evaluation(0, 10, {}), Evaluation(5, score, {})], dev_tolerance=0.1)
    self_training.report_dev_selection(record)
    assert record.best.step == best_step
    assert message in caplog.text if message else not caplog.text


@pytest.mark.parametrize(
    ("token_count", "tolerance", "score", "is_kept"),
    [
        (2500, 0.1, 4.7, True),  # 100 errors, so two standard errors are 0.8 points.
        (2500, 0.1, 4.9, False),
        (250_000, 0.1, 4.3, True),
        (250_000, 0.1, 4.5, False),
        (2500, 0, 4.1, False),
    ],
)
def test_sampling_error_of_a_small_dev_set_does_not_veto_a_round(token_count, tolerance, score, is_kept):
    evaluations = [Evaluation(0, 4, {}), Evaluation(5, score, {})]
    record = StageRecord("round", 5, evaluations=evaluations, dev_tolerance=tolerance, dev_token_count=token_count)
    assert (record.best is evaluations[1]) == is_kept


def test_a_student_approaches_its_teacher_whose_outputs_are_computed_once(
    cli, recipe, settings, base, teacher, microbatches, monkeypatch, tmp_path
):
    loads, load_recognizer = [], Teacher.load_recognizer
    monkeypatch.setattr(
        Teacher, "load_recognizer", lambda *args, **options: loads.append(args) or load_recognizer(*args, **options)
    )
    stages = [
        STAGE | {"name": "main", "learning_rate": 1e-2, "steps": 20},
        STAGE | {"name": "stream", "streaming": True},
    ]
    student = {"model": {"base": base, "layers": 1, "teacher": teacher}, "stages": stages, "stages.stream.steps": 4}
    result = dondo.train(recipe, settings | student | {"streaming": {"select_on": "offline"}})
    assert len(loads) == 2  # For the pool's labels, and for the posteriors.
    assert all(stage.pseudo_labeled for stage in result.stages)
    first, last = (entry["teacher"] for entry in result.stages[0].log)
    assert last < first
    assert {batch.inputs.metadata.is_chunked for batch in microbatches} == {False, True}
    for batch in microbatches:
        assert (batch.soft_targets is None) == batch.inputs.metadata.is_chunked
        if batch.soft_targets:
            expected = batch.inputs.metadata.build_frame_mask().float()
            torch.testing.assert_close(batch.soft_targets.values.sum(dim=1), expected, atol=2e-3, rtol=0)
    assert not (result.output_directory / ".cache").exists()
    cli("publish", result.output_directory, "you/student", "--dry-run", "-o", tmp_path / "staged")
    card = (tmp_path / "staged" / "README.md").read_text()
    assert "distilled from a local teacher model" in card
    assert (
        f"Model-written rows | Hours |\n|---|--:|--:|\n| Swahili | {result.stages[0].pseudo_labeled['swh']['rows']:g} |"
        in card
    )
    assert str(teacher) not in card


def test_a_teacher_encodes_each_clip_once_for_its_label_and_posteriors(recipe, settings, base, teacher, monkeypatch):
    teacher_clips, log_probs = [], TorchBackend.log_probs

    def record_clips(backend, clips):
        if backend.model.config.num_hidden_layers > 1:
            teacher_clips.extend(clip.tobytes() for clip in clips)
        return log_probs(backend, clips)

    monkeypatch.setattr(TorchBackend, "log_probs", record_clips)
    student = {"model": {"base": base, "layers": 1, "teacher": teacher}, "stages": [STAGE | {"name": "main"}]}
    result = dondo.train(recipe, settings | student)
    assert len(teacher_clips) == len(set(teacher_clips)) > result.stages[0].pseudo_labeled["swh"]["rows"] > 0


def test_cached_outputs_equal_the_backends_for_stored_new_and_repeated_clips(teacher, tmp_path):
    backend, rng = TorchBackend.from_directory(teacher, "cpu", None), np.random.default_rng(0)
    clips = [rng.standard_normal((length, 160), np.float32) for length in (20, 31, 20)]
    OutputCacheBackend(backend, TensorStore(tmp_path), stores_outputs=True).log_probs(clips[:2])
    stored_files, batch = set(tmp_path.iterdir()), [clips[index] for index in (2, 1, 2, 0)]
    outputs = OutputCacheBackend(backend, TensorStore(tmp_path), stores_outputs=False).log_probs(batch)
    for output, expected in zip(outputs, backend.log_probs(batch), strict=True):
        np.testing.assert_allclose(output, expected, atol=1e-5)
    assert set(tmp_path.iterdir()) == stored_files


def test_an_export_can_be_the_teacher(cli, recipe, settings, base, teacher, tmp_path):
    cli("export", teacher, "-o", tmp_path / "export")
    student = {"model": {"base": base, "layers": 1, "teacher": tmp_path / "export"}}
    (stage,) = dondo.train(recipe, settings | student | {"stages": [STAGE | {"name": "main", "steps": 10}]}).stages
    assert stage.pseudo_labeled["swh"]["rows"] > 0
    assert 0 < stage.log[0]["teacher"] < np.inf


def test_a_teacher_must_know_the_training_languages(train, run, own_corpus):
    for path in own_corpus.glob("*.jsonl"):
        path.write_text(path.read_text().replace('"tsn"', '"luo"'))
    train(f"model.teacher={run}", f"data.train={own_corpus}", error="cannot label the data")


def test_teacher_labels_map_to_the_student_tokens_with_the_same_text():
    teacher = Vocabulary(("|", "a", "B", "x", "[UNK]", "[PAD]"))
    student = Vocabulary().add_characters(["ab"])
    labels = build_label_projection(teacher, student).argmax(axis=1)
    assert [student.tokens[label] for label in labels] == ["|", "a", "b", "[PAD]", "[PAD]", "[PAD]"]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=30), st.floats(0.34, 3))
def test_resampled_posteriors_keep_the_transcript(tokens, factor):
    path = torch.tensor([label for token in tokens for label in (0, 0, 0, token, 0, 0, 0)])
    frame_count = int(np.ceil(len(path) * factor))
    resampled = resample_posteriors(torch.eye(5)[path], frame_count, 0)
    assert len(resampled) == frame_count
    assert [label for label in resampled.argmax(dim=1).unique_consecutive().tolist() if label] == tokens
