"""Background checkpoint writes, the run's timings, and resuming what the last release wrote."""

import errno
import resource
import shutil
import threading

import pytest
import torch
from helpers import load_weights, read_record
from transformers import TrainerCallback

from dondo import DondoError
from dondo.inference import offline
from dondo.training import checkpointing, stages, validation
from dondo.training.api import run_recipe
from dondo.training.recipe.schema import load_recipe

TOLERANCE = 1e-4 if torch.cuda.is_available() else 0  # PyTorch's CTC gradient uses atomic additions on a GPU.


@pytest.fixture
def background_writes(monkeypatch):
    monkeypatch.setattr(checkpointing, "can_write_in_background", lambda *_: True)


def test_training_continues_during_a_write_and_the_checkpoint_resumes_exactly(
    train, recipe, run, tmp_path, monkeypatch, background_writes
):
    next_step_done, save = threading.Event(), torch.save

    def save_after_next_step(state, f):
        if f.match("main/checkpoint-2/optimizer.pt"):
            assert next_step_done.wait(60)
            assert read_record(tmp_path / "run")["stages"][-1]["name"] == "head"  # Not committed before it is written.
        save(state, f)

    class Interrupt(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                next_step_done.set()
                raise DondoError("interrupted")

    with monkeypatch.context() as patch, pytest.raises(DondoError, match="interrupted"):
        patch.setattr(torch, "save", save_after_next_step)
        run_recipe(load_recipe(recipe, [f"output={tmp_path / 'run'}"]), callbacks=[Interrupt()])
    assert read_record(tmp_path / "run")["stages"][-1]["checkpoint"] == "checkpoints/main/checkpoint-2"
    torch.testing.assert_close(load_weights(train()), load_weights(run), atol=TOLERANCE, rtol=0)


def test_a_busy_writer_skips_checkpoints_that_are_not_the_best(train, monkeypatch):
    scores, score = iter([50, 60, 40, 45]), stages.StageRunner.score_dev
    saved_steps, save = [], checkpointing.CheckpointWriter.save

    def override_score(*arguments):
        (report := score(*arguments)).macro.samples[:] = next(scores)
        return report

    def record_step(self, trainer, *arguments, **options):
        saved_steps.append(trainer.state.global_step)
        save(self, trainer, *arguments, **options)

    monkeypatch.setattr(stages.StageRunner, "score_dev", override_score)
    monkeypatch.setattr(checkpointing.CheckpointWriter, "is_busy", True)
    monkeypatch.setattr(checkpointing.CheckpointWriter, "save", record_step)
    stage = read_record(train())["stages"][1]
    assert (saved_steps, stage["step"], stage["finished"]) == ([2, 4], 6, True)


def test_a_failed_background_write_stops_the_run_and_is_never_committed(train, run, monkeypatch, background_writes):
    monkeypatch.setattr(checkpointing.CheckpointWriter, "is_busy", False)  # So that no checkpoint is skipped.
    save = torch.save

    def fail_on_optimizer(state, f):
        if f.match("checkpoint-4/optimizer.pt"):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, f)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fail_on_optimizer)
        assert read_record(train(error="No space left"))["stages"][-1]["step"] == 2
    torch.testing.assert_close(load_weights(train()), load_weights(run), atol=TOLERANCE, rtol=0)


def test_a_run_records_its_throughput_and_wall_time(train, microbatches):
    saved = read_record(train("model.frozen_layers=1"))
    frame_count = sum(sum(batch.inputs.metadata.lengths) for batch in microbatches)
    assert sum(stage["audio_seconds"] for stage in saved["stages"]) == pytest.approx(frame_count / 50)
    phases = saved["wall_time_s"]
    assert phases.keys() >= {"data_checks", "model_loading", "activation_cache", "validation", "checkpoints"}
    step_seconds = sum(stage["step_seconds"] for stage in saved["stages"])
    assert 0 < step_seconds <= phases["steps"] + phases["data_loading"] + 0.01


@pytest.mark.parametrize(("cache_bytes", "extractions_per_row"), [(2**30, 1), (0, 4)])
def test_dev_features_are_extracted_once_if_they_fit(train, run, monkeypatch, cache_bytes, extractions_per_row):
    calls, extract = [], offline.extract_features
    monkeypatch.setattr(offline, "extract_features", lambda samples: calls.append(1) or extract(samples))
    monkeypatch.setattr(validation, "MAX_FEATURE_CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(validation, "PREFETCH_ROWS", 2)
    assert read_record(train())["stages"][0]["evaluations"] == read_record(run)["stages"][0]["evaluations"]
    assert len(calls) == 5 * extractions_per_row


@pytest.fixture(scope="module")
def interrupted_run(tmp_path_factory, recipe):
    """A run with a checkpoint at step 2 of the second stage."""

    class Interrupt(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                raise DondoError("interrupted")

    with pytest.raises(DondoError, match="interrupted"):
        run_recipe(load_recipe(recipe, [f"output={(run := tmp_path_factory.mktemp('run'))}"]), callbacks=[Interrupt()])
    return run


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json"])
@pytest.mark.parametrize("damage", ["missing", "truncated", "overwritten"])
def test_resume_rejects_a_corrupt_checkpoint_and_names_the_file(train, interrupted_run, tmp_path, name, damage):
    file = shutil.copytree(interrupted_run, tmp_path / "run") / "checkpoints" / "main" / "checkpoint-2" / name
    content = file.read_bytes()
    file.unlink()
    if damage != "missing":
        head, tail = content[: len(content) // 3], content[len(content) // 3 + 200 :]
        file.write_bytes(head if damage == "truncated" else head + b"\x01" * 200 + tail)
    train(error=f"{file} is {'missing' if damage == 'missing' else 'damaged'}")
    assert read_record(tmp_path / "run") == read_record(interrupted_run)


@pytest.mark.parametrize("max_file_bytes", [100_000, 500_000], ids=["weights", "optimizer"])
def test_full_disk_reports_an_error_and_the_run_resumes(train, run, interrupted_run, tmp_path, max_file_bytes):
    shutil.copytree(interrupted_run, tmp_path / "run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        train(error="Cannot write the checkpoint")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    torch.testing.assert_close(load_weights(train()), load_weights(run), atol=TOLERANCE, rtol=0)
