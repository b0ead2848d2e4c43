"""Resumption after SIGKILL, and two processes under `accelerate launch`."""

import multiprocessing
import os
import pkgutil
import signal

import pytest
import torch
from helpers import NONZERO_GRADIENT_SEED, find_free_port, load_weights, read_record, run_python

from dondo import Recognizer
from dondo.cli import main
from dondo.training.recipe.builtin import list_builtin_files

HAS_CUDA = torch.cuda.is_available()
# On a CPU a resumed run is bit-identical. CUDA's CTC gradient uses atomic additions, so its rounding varies between any
# two runs; that can also flip an argmax, and one character of the dev set is under 1 point of CER.
CUDA_WEIGHT_TOLERANCE, CUDA_LOSS_RELATIVE_TOLERANCE, CUDA_CER_TOLERANCE = 1e-4, 1e-3, 1.0

# By test id: the owner and name of a function, the call to kill at, and which calls count. Checkpoints are identified
# by their arguments, because a GPU run writes them in the background and skips one if the writer is busy.
KILL_POINTS = {
    "mid-stage": ("dondo.training.trainer:CtcTrainer", "compute_loss", 12, lambda *_: True),
    "mid-save": ("torch", "save", 3, lambda *_: True),
    "before-the-commit": ("dondo.training.run_directory", "flush_to_disk", 2, lambda file: file.match("main/*-2/*")),
    "filling-the-cache": ("dondo.training.data.tensor_store", "save_file", 2, lambda *_: True),
    "moving-the-model": ("dondo.training.run_directory:RunDirectory", "commit", 1, lambda run, *_: run.record.finished),
}


def train_until_killed(kill_point, arguments):
    """Run `dondo train`, and send this process SIGKILL at `kill_point`."""
    owner_name, function_name, fatal_call_number, is_counted = KILL_POINTS[kill_point]
    owner, call_count = pkgutil.resolve_name(owner_name), 0
    original = getattr(owner, function_name)

    def call_or_kill(*args, **kwargs):
        nonlocal call_count
        call_count += is_counted(*args)
        if call_count == fatal_call_number:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, function_name, call_or_kill)
    torch.set_num_threads(1)
    main(["train", *map(str, arguments)])


def run_in_subprocess(function, *arguments):
    """Return the exit code. A fork server imports torch once for all tests, but its children cannot use CUDA."""
    context = multiprocessing.get_context("spawn" if HAS_CUDA else "forkserver")
    context.set_forkserver_preload(["dondo.training.api"])
    process = context.Process(target=function, args=arguments)
    process.start()
    process.join(300)
    return process.exitcode


@pytest.fixture(scope="module")
def uninterrupted_runs():
    """Run directories by their command's arguments."""
    return {}


def get_history(run):
    return [(stage["evaluations"], stage["log"]) for stage in read_record(run)["stages"]]


def assert_runs_close(actual, expected):
    # A key projection's bias has a true gradient of zero, so AdamW scales its rounding error up to the learning rate.
    actual_weights, expected_weights = (
        {name: weight for name, weight in load_weights(run).items() if "linear_k.bias" not in name}
        for run in (actual, expected)
    )
    torch.testing.assert_close(actual_weights, expected_weights, atol=CUDA_WEIGHT_TOLERANCE, rtol=0)
    for (evaluations, log), (expected_evaluations, expected_log) in zip(
        get_history(actual), get_history(expected), strict=True
    ):
        expected_scores = {evaluation["step"]: evaluation["score"] for evaluation in expected_evaluations}
        scores = {evaluation["step"]: evaluation["score"] for evaluation in evaluations}
        assert scores == pytest.approx(expected_scores, abs=CUDA_CER_TOLERANCE)
        assert log == [pytest.approx(entry, rel=CUDA_LOSS_RELATIVE_TOLERANCE) for entry in expected_log]


@pytest.mark.parametrize("kill_point", KILL_POINTS)
def test_a_killed_run_resumes_to_the_same_weights(cli, recipe, uninterrupted_runs, tmp_path, kill_point):
    arguments = [recipe, "model.frozen_layers=1", "model.layerdrop=0.2", "batch.accumulation=2", "batch.seconds=25"]
    arguments += ["stages.main.streaming=true", "streaming.select_on=1120"] * (kill_point == "mid-stage")
    arguments += [NONZERO_GRADIENT_SEED, "compile=false"] * HAS_CUDA  # Each process would compile again.
    expected, killed = uninterrupted_runs.setdefault(tuple(arguments), tmp_path / "expected"), tmp_path / "killed"
    if not expected.exists():
        cli("train", *arguments, f"output={expected}")
    assert run_in_subprocess(train_until_killed, kill_point, [*arguments, f"output={killed}"]) == -signal.SIGKILL
    assert not read_record(killed)["finished"]
    assert len(list(killed.glob("checkpoints/*/checkpoint-*"))) <= 3
    if read_record(killed)["best_checkpoint"]:
        assert Recognizer.from_pretrained(killed).languages == ["swh", "tsn"]
    cli("train", *arguments, f"output={killed}")
    assert_runs_close(killed, expected)
    if not HAS_CUDA:
        torch.testing.assert_close(load_weights(killed), load_weights(expected), atol=0, rtol=0)
        assert get_history(killed) == get_history(expected)


def launch_two_processes(*arguments):
    """On the CPU, also on a GPU machine."""
    options = ["--config_file", list_builtin_files()["accelerate/ddp"], "--main_process_port", find_free_port()]
    return run_python("-m", "accelerate.commands.launch", *options, *arguments)


@pytest.mark.parametrize(
    "overrides",
    [
        ["batch.seconds=4", "model.frozen_layers=1"],
        ["stages.main.streaming=true", "language_id.self_conditioning=true", "lora={rank: 2, dropout: 0}"],
    ],
    ids=["fewer rows than processes", "chunked, self-conditioned and LoRA"],
)
def test_two_processes_match_a_single_process(cli, recipe, tmp_path, overrides):
    single, distributed = tmp_path / "single", tmp_path / "distributed"
    arguments = [
        recipe,
        "stages.head.learning_rate=1e-3",
        "stages.main.learning_rate=1e-4",
        "model.dropout=0",
        NONZERO_GRADIENT_SEED,
        *overrides,
    ]
    if HAS_CUDA:  # The subprocess sees no GPU, like the two that it is compared with.
        result = run_python("train.py", *arguments, f"output={single}")
        assert result.returncode == 0, result.stderr
    else:
        cli("train", *arguments, f"output={single}")
    result = launch_two_processes("train.py", *arguments, f"output={distributed}")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("The best model is in") == 1
    assert read_record(distributed)["environments"][0]["processes"] == 2
    torch.testing.assert_close(load_weights(distributed), load_weights(single), atol=2e-5, rtol=0)
    for (evaluations, log), (expected_evaluations, expected_log) in zip(
        get_history(distributed), get_history(single), strict=True
    ):
        assert evaluations == expected_evaluations  # Over five dev rows, which two processes cannot split evenly.
        assert log == [pytest.approx(entry, rel=1e-4) for entry in expected_log]
