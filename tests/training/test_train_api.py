"""`train()` as a notebook calls it, and the stage planning and run record behind it."""

import gc
import json
import logging
import os
import random
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, replace

import datasets
import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from helpers import NO_AUGMENTATION, load_weights, read_lines, read_record
from transformers import TrainerCallback

from dondo import DondoError, Recognizer
from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.run import Evaluation, StageRecord, read_run_record, write_run_record
from dondo.training import api
from dondo.training.plan import CorpusSummary, compute_stage_key, plan_stages
from dondo.training.recipe.schema import Recipe

ONE_STEP = {"stages": [{"name": "main", "learning_rate": 1e-3, "steps": 1, "evaluations": 1}]}
WEIGHT_TOLERANCE = 1e-4 if torch.cuda.is_available() else 0  # CUDA's CTC gradient is non-deterministic.


class EventCallback(TrainerCallback):
    """Calls `action(control)` on one event of the `main` stage, when `state.global_step` is `step`."""

    def __init__(self, event, step, action):
        def handle_event(args, state, control, **_):
            if args.output_dir.endswith("main") and state.global_step == step:
                action(control)

        setattr(self, event, handle_event)


def request_stop(control):
    control.should_training_stop = True


def get_process_settings():
    numpy_state = np.random.get_state()
    return {
        "environment": dict(os.environ),
        "random": random.getstate(),
        "numpy": (numpy_state[1].tolist(), *numpy_state[2:]),
        "torch": [state.tolist() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())],
        "threads": torch.get_num_threads(),
        "matmul": torch.get_float32_matmul_precision(),
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warnings": list(warnings.filters),
        "transformers": (transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()),
        "log_level": logging.getLogger("dondo").level,
        "signals": [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)],
        "gc": (gc.isenabled(), gc.get_threshold()),
        "accelerate": dict(AcceleratorState._shared_state),
    }


def load_dataset(corpus, split):
    rows = read_lines(corpus / f"{split}.jsonl")
    return datasets.Dataset.from_list([row | {"audio_filepath": str(corpus / row["audio_filepath"])} for row in rows])


@pytest.fixture
def notebook_settings():
    """Settings that differ from the defaults, and the caller's own Accelerator."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_info()
    gc.disable()
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)
    gc.enable()
    transformers.logging.set_verbosity(verbosity)


def test_train_matches_the_command_and_passes_callbacks_to_every_stage(recipe, run, tmp_path):
    steps = []

    class StepRecorder(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            steps.append(state.global_step)

    result = api.train(recipe, {"output": tmp_path}, callbacks=[StepRecorder()])
    assert steps == [1, 2, 1, 2, 3, 4, 5, 6]
    assert (result.output_directory, result.model_directory, result.finished) == (tmp_path, tmp_path / "model", True)
    assert [(stage.name, stage.step) for stage in result.stages] == [("head", 2), ("main", 6)]
    best = result.stages[-1].best
    assert result.cer == pytest.approx(best.score, abs=1e-3)
    assert result.wer == pytest.approx(np.mean([rates["wer"] for rates in best.languages.values()]), abs=1e-3)
    assert result.record == read_run_record(tmp_path)
    torch.testing.assert_close(load_weights(tmp_path), load_weights(run), atol=WEIGHT_TOLERANCE, rtol=0)


@pytest.mark.parametrize("source", [None, "t4", "object"])
def test_train_accepts_the_defaults_a_built_in_name_and_a_recipe(recipe, base, corpus, tmp_path, source):
    overrides = ONE_STEP | {"output": tmp_path, "data.train": corpus, "model.base": base, "model.frozen_layers": 0}
    source = Recipe.load(recipe) if source == "object" else source
    result = api.train(source, overrides | {"batch.seconds": 5, "precision": "fp32"})
    assert (result.finished, result.stages[0].step, result.record.recipe["batch"]["seconds"]) == (True, 1, 5)
    assert not isinstance(source, Recipe) or source == Recipe.load(recipe)


def test_train_runs_twice_with_different_precisions_and_restores_process_settings(recipe, tmp_path, notebook_settings):
    before, precisions = get_process_settings(), []

    def change_settings(_):
        precisions.append(AcceleratorState().mixed_precision)
        torch.set_num_threads(before["threads"] + 1)
        torch.set_float32_matmul_precision("high")
        warnings.simplefilter("ignore", BytesWarning)

    for precision in ("bf16", "fp32"):
        overrides = ONE_STEP | {"output": tmp_path / precision, "precision": precision}
        assert api.train(recipe, overrides, callbacks=[EventCallback("on_train_end", 1, change_settings)]).finished
        assert get_process_settings() == before
    assert precisions == ["bf16", "no"]
    assert notebook_settings.mixed_precision == "no"


def test_an_error_restores_process_settings_and_releases_the_run(recipe, tmp_path):
    before, overrides = get_process_settings(), ONE_STEP | {"output": tmp_path}
    nested_call = EventCallback("on_step_end", 1, lambda _: api.train(recipe, overrides))
    with pytest.raises(DondoError, match="already running in this process"):
        api.train(recipe, overrides, callbacks=[nested_call])
    assert get_process_settings() == before
    with ThreadPoolExecutor(1) as executor:  # Only the main thread may set a signal handler.
        assert executor.submit(api.train, recipe, overrides).result().finished
    assert get_process_settings() == before


@pytest.mark.parametrize(
    ("event", "step", "action", "saved_step"),
    [
        pytest.param("on_step_end", 3, request_stop, 3, id="between-evaluations"),
        pytest.param("on_step_begin", 1, request_stop, 2, id="before-an-evaluated-step"),
        pytest.param("on_evaluate", 4, request_stop, 4, id="after-an-evaluation"),
        pytest.param("on_step_begin", 2, lambda _: signal.raise_signal(signal.SIGTERM), 3, id="sigterm"),
    ],
)
def test_a_stopped_run_is_unfinished_and_resumes(recipe, run, tmp_path, event, step, action, saved_step):
    stopped = api.train(recipe, {"output": tmp_path}, callbacks=[EventCallback(event, step, action)])
    assert (stopped.finished, stopped.stages[-1].finished, stopped.stages[-1].step) == (False, False, saved_step)
    assert read_record(tmp_path)["stages"][-1]["checkpoint"] == f"checkpoints/main/checkpoint-{saved_step}"
    assert Recognizer.from_pretrained(stopped.model_directory).languages == ["swh", "tsn"]
    assert api.train(recipe, {"output": tmp_path}).finished
    torch.testing.assert_close(load_weights(tmp_path), load_weights(run), atol=WEIGHT_TOLERANCE, rtol=0)


def test_a_run_that_stops_before_its_first_evaluation_has_no_scores(recipe, tmp_path):
    overrides = ONE_STEP | {"output": tmp_path, "stages.main.steps": 3}
    result = api.train(recipe, overrides, callbacks=[EventCallback("on_step_end", 1, request_stop)])
    assert (result.finished, result.model_directory, result.wer, result.cer) == (False, None, None, None)


def test_an_evaluation_that_a_callback_requests_gets_a_checkpoint(recipe, tmp_path):
    saved = []
    callbacks = [
        EventCallback("on_step_end", 1, lambda control: setattr(control, "should_evaluate", True)),
        EventCallback("on_step_end", 2, lambda _: saved.extend(tmp_path.glob("checkpoints/main/*"))),
    ]
    result = api.train(recipe, ONE_STEP | {"output": tmp_path, "stages.main.steps": 2}, callbacks=callbacks)
    assert [evaluation.step for evaluation in result.stages[0].evaluations] == [1, 2]
    assert [path.name for path in saved] == ["checkpoint-1"]


def test_train_accepts_datasets_and_resumes_on_equal_content(recipe, run, corpus, tmp_path):
    def train_on_datasets(**options):
        train_rows = load_dataset(corpus, "train")
        sources = {"data.train": [train_rows.take(12), train_rows.skip(12)], "data.dev": load_dataset(corpus, "dev")}
        return api.train(recipe, sources | {"output": tmp_path}, **options)

    stopped = train_on_datasets(callbacks=[EventCallback("on_step_end", 1, request_stop)])
    resumed = train_on_datasets()
    assert (stopped.finished, resumed.finished, len(resumed.record.environments)) == (False, True, 2)
    data = resumed.record.recipe["data"]
    assert sorted(map(str, (tmp_path / ".datasets").iterdir())) == sorted(data["train"] + data["dev"])
    torch.testing.assert_close(load_weights(tmp_path), load_weights(run), atol=WEIGHT_TOLERANCE, rtol=0)


def test_a_dataset_dict_supplies_its_dev_split(recipe, run, corpus, tmp_path):
    splits = datasets.DatasetDict(train=load_dataset(corpus, "train"), validation=load_dataset(corpus, "dev"))
    result = api.train(recipe, ONE_STEP | {"output": tmp_path, "data": {"train": splits}})
    assert result.record.data == read_record(run)["data"]


@pytest.mark.parametrize(("overrides", "message"), [({}, "not a run directory"), ({"sead": 1}, "Did you mean 'seed'")])
def test_an_invalid_call_writes_no_dataset(recipe, corpus, tmp_path, overrides, message):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(DondoError, match=message):
        api.train(recipe, overrides | {"output": tmp_path, "data.train": load_dataset(corpus, "train")})
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def plan(overrides):
    """Three layers, and a corpus whose activations take 1 GB for each cached depth: 0.8 train and 0.2 dev."""
    settings = {"data.train": "absent", "model.base": "absent", "model.frozen_layers": 1, "augment": NO_AUGMENTATION}
    recipe = Recipe.load(None, settings | overrides)
    corpora = [CorpusSummary("train", "dev", 16_000, 4_000)] * len(recipe.stages)
    infos = [ModelInfo()] * len(recipe.stages)
    return recipe, plan_stages(recipe, corpora, infos, layer_count=3, activation_bytes_per_frame=1000)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, (1,)),
        ({"spec_augment.time_share": 0}, (1, 3)),
        ({"spec_augment.time_share": 0, "lora.rank": 2}, (1,)),
        ({"spec_augment.time_share": 0, "cache_gb": 1.5}, (1,)),
        ({"cache_gb": 0.5}, ()),
        ({"cache_gb": 0.5, "augment.noise": "absent", "augment.copies": 0}, (1,)),
        ({"cache_gb": 2.1, "augment.noise": "absent", "augment.copies": 2}, (1,)),
        ({"cache_gb": 2.1, "augment.noise": "absent", "augment.copies": 3}, ()),
        ({"model.frozen_layers": 0}, ()),
    ],
)
def test_plan_caches_only_constant_activations_that_fit(overrides, expected):
    _, stages = plan(overrides)
    assert stages[0].cached_depths == expected


def test_plan_resolves_each_stage_into_a_frozen_config():
    _, stages = plan({"stages.anneal.steps": 7})
    assert [(stage.frozen_layers, stage.reuses_dev_set) for stage in stages] == [(3, False), *[(1, True)] * 3]
    assert [config.stage.get_step_count(20) for config in stages] == [100, 400, 7, 40]
    with pytest.raises(FrozenInstanceError):
        stages[0].frozen_layers = 0


def test_a_stage_key_depends_only_on_what_determines_the_weights():
    def compute_key(overrides):
        recipe, stages = plan(overrides)
        return compute_stage_key(recipe, stages[:2], {})

    unrelated = {"output": "other", "data.train": "moved", "batch.accumulation": 2, "stages.anneal.epochs": 1}
    assert compute_key(unrelated) == compute_key({})
    assert len({compute_key(overrides) for overrides in ({}, {"seed": 1}, {"stages.head.epochs": 1})}) == 3


def test_the_best_evaluation_is_the_later_of_a_tie_and_early_stopping_counts_from_the_earlier():
    evaluations = [Evaluation(step, score, {}) for step, score in enumerate([50, 30, 30, 40])]
    stage = StageRecord("main", 3, evaluations=evaluations)
    assert (stage.best.step, stage.evaluations_without_improvement) == (2, 2)


def test_the_run_record_round_trips_and_a_malformed_one_is_rejected(run, tmp_path):
    write_run_record(tmp_path, saved := read_run_record(run))
    assert (tmp_path / "run.json").read_bytes() == (run / "run.json").read_bytes()
    write_run_record(tmp_path, replace(saved, format=2))
    with pytest.raises(DondoError, match="newer dondo"):
        read_run_record(tmp_path)
    for content, key in (
        (read_record(run) | {"stages": [{"name": "main"}]}, "stages.0.planned_steps"),
        ([], "top level"),
    ):
        (tmp_path / "run.json").write_text(json.dumps(content))
        with pytest.raises(DondoError, match=f"malformed .{key}"):
            read_run_record(tmp_path)


def test_a_run_from_before_the_current_defaults_resumes_with_its_adapter_and_without_augmentation(
    recipe, run, tmp_path
):
    class StopAtOnce(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    assert not api.train(recipe, {"output": tmp_path}, callbacks=[StopAtOnce()]).finished
    stored = read_record(tmp_path)
    del stored["defaults_version"], stored["recipe"]["augment"], stored["recipe"]["streaming"]["joined_share"]
    stored["recipe"]["model"]["adapter"] = None
    (tmp_path / "run.json").write_text(json.dumps(stored))
    todays_defaults = {"output": tmp_path, "model.adapter": None, "augment": {}}
    with pytest.raises(DondoError, match="tempo"):
        api.train(recipe, todays_defaults | {"augment.tempo": [1, 1.5]})
    assert api.train(recipe, todays_defaults).finished
    torch.testing.assert_close(load_weights(tmp_path), load_weights(run), rtol=0, atol=0)
