"""`dondo train` on a GPU beside the Transformers baseline, with random weights: `python -m benchmarks.gpu_training`.

Prints the throughput of both, dondo's throughput on 60 s clips, where a run's wall time goes, and a kernel profile.
"""

import argparse
import gc
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.synthetic_corpus import draw_durations, write_corpus
from benchmarks.systems import Setup, build_baseline_trainer
from dondo.artifacts.run import RunRecord, read_run_record
from dondo.training.api import run_recipe
from dondo.training.recipe.schema import Stage, load_recipe

BASELINES = {  # Batch size as a multiple of dondo's, whether batches are formed by duration, and torch.compile.
    "length-grouped": (1, False, False),
    "duration-bucketed": (2, True, False),
    "compiled": (2, True, True),
}
# The baseline has the adapter, and tempo perturbation would shorten the audio that dondo encodes.
BASELINE_WORKLOAD = ("model.adapter=true", "augment.tempo=[1, 1]")
EVALUATIONS_PER_SHORT_STAGE = 2
LONG_CLIP_S = 59.9
WARMUP_STEPS, PROFILED_STEPS = 10, 3
PROFILE_ROWS = 14


class StepMeter(transformers.TrainerCallback):
    """Times the steps in `(first_step, last_step]`, profiles any that follow, and synchronises at no other step."""

    def __init__(self, first_step: int, last_step: int) -> None:
        self.first_step, self.last_step = first_step, last_step
        self.seconds = self.peak_gb = math.nan
        self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.kernel_ms: Counter[str] = Counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step not in (self.first_step, self.last_step, state.max_steps):
            return
        is_cuda = args.device.type == "cuda"
        if is_cuda:
            torch.cuda.synchronize()
        if state.global_step == self.first_step:
            self.started_at = time.perf_counter()
        elif state.global_step == self.last_step:
            self.seconds = time.perf_counter() - self.started_at
            self.peak_gb = torch.cuda.max_memory_reserved() / 1e9 if is_cuda else math.nan
            if is_cuda and self.last_step < state.max_steps:
                self.profiler.start()
        elif is_cuda:
            self.profiler.stop()
            for event in self.profiler.key_averages():
                step_ms = event.device_time_total / 1000 / (state.max_steps - self.last_step)
                self.kernel_ms[classify_kernel(event.key)] += step_ms


def classify_kernel(name: str) -> str:
    groups = {
        "matmul": ("nvjet", "gemm", "cutlass", "splitKreduce"),
        "compiled normalisation, activation and cast": ("triton_",),
        "AdamW": ("FusedOptimizer", "FusedAdam"),
        "gradient clipping and copies": ("multi_tensor_apply", "lpnorm"),
        "CTC": ("ctc_loss",),
        "other PyTorch kernels": ("at::native", "Memcpy", "Memset"),
    }
    return next((group for group, parts in groups.items() if any(part in name for part in parts)), name[:60])


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def measure_baselines(names: list[str], setup: Setup, total_s: float) -> dict[str, tuple[float, float]]:
    """Audio seconds a second over the second epoch, and peak memory in GB, by configuration."""
    transformers.logging.set_verbosity_error()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for every new length, which slows the baseline.
    durations, results = draw_durations(total_s), {}
    for name in names:
        batch_multiple, by_duration, is_compiled = BASELINES[name]
        with tempfile.TemporaryDirectory() as directory:
            sized = replace(setup, step_s=batch_multiple * setup.step_s)
            trainer = build_baseline_trainer(sized, durations, 2, directory, by_duration=by_duration)
            for layer in trainer.model.wav2vec2_bert.encoder.layers if is_compiled else ():
                layer.compile(dynamic=True)
            step_count = len(trainer.get_train_dataloader())
            trainer.add_callback(meter := StepMeter(step_count, 2 * step_count))
            try:
                trainer.train()
                results[name] = (sum(durations) / meter.seconds, meter.peak_gb)
            except torch.OutOfMemoryError:
                results[name] = (0.0, math.inf)
        del trainer
        release_memory()
    return results


def measure_steps(overrides: list[str], step_count: int) -> tuple[float, float, Counter[str]]:
    """One stage of `dondo train`: audio seconds a second after warm-up, peak memory in GB, and ms by kernel."""
    last_step = WARMUP_STEPS + step_count
    stage = f"stages=[{{name: main, learning_rate: 1e-5, steps: {last_step + PROFILED_STEPS}, evaluations: 1}}]"
    meter = StepMeter(WARMUP_STEPS, last_step)
    (record,) = run_recipe(load_recipe(None, [*overrides, stage]), callbacks=[meter]).stages
    release_memory()
    return record.audio_seconds / record.step * step_count / meter.seconds, meter.peak_gb, meter.kernel_ms


def get_epochs(stage: Stage) -> float:
    """Ignores the step bounds of `auto_length`, which the default corpus of 10 hours does not reach."""
    return stage.epochs or (stage.auto_length.epochs if stage.auto_length else 1)


def run_default_recipe(overrides: list[str], output: Path, *, is_full: bool) -> tuple[RunRecord, float, int]:
    """Run the command without early stopping. Unless `is_full`, stages are cut after their first evaluations.

    Returns:
        The record, the command's wall time, and the number of evaluations in the full schedule.
    """
    stages = load_recipe(None, overrides).stages
    for stage in stages:
        count = stage.evaluations if is_full else min(stage.evaluations, EVALUATIONS_PER_SHORT_STAGE)
        settings = {"patience": "null", "evaluations": count, "epochs": get_epochs(stage) * count / stage.evaluations}
        overrides = [*overrides, *(f"stages.{stage.name}.{key}={value}" for key, value in settings.items())]
    started_at = time.perf_counter()
    command = [sys.executable, "-m", "dondo", "train", *overrides, f"output={output}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    wall_s = time.perf_counter() - started_at
    return read_run_record(output), wall_s, sum(item.evaluations for item in stages)


def print_wall_time(record: RunRecord, wall_s: float, full_evaluation_count: int, overrides: list[str]) -> None:
    """The projection scales steps by epochs, and validation and checkpoints by evaluations, start-up costs included."""
    measured = {"start and exit": wall_s - sum(record.wall_time_s.values()), **record.wall_time_s}
    measured["steps"] += measured.pop("data_loading")
    full_stages = zip(load_recipe(None, overrides).stages, record.recipe["stages"], record.stages, strict=True)
    step_s = sum(stage.step_seconds * get_epochs(full) / short["epochs"] for full, short, stage in full_stages)
    evaluation_ratio = full_evaluation_count / sum(stage["evaluations"] for stage in record.recipe["stages"])
    projected = measured | {phase: measured[phase] * evaluation_ratio for phase in ("validation", "checkpoints")}
    projected["steps"] += step_s - sum(stage.step_seconds for stage in record.stages)
    print("\n| Phase | Measured, s | Full schedule, s | Share |\n|---|--:|--:|--:|")
    for phase, seconds in sorted(projected.items(), key=lambda item: -item[1]):
        print(f"| {phase} | {measured[phase]:.1f} | {seconds:.1f} | {seconds / sum(projected.values()):.1%} |")
    print(f"\nOutside the steps: {1 - projected['steps'] / sum(projected.values()):.1%} of the full schedule.")
    print(f"Waiting for data, counted in the steps: {record.wall_time_s['data_loading']:.1f} s.")
    for stage in record.stages:
        print(f"Stage {stage.name}: {stage.audio_seconds / stage.step_seconds:.0f} audio s per s, {stage.execution}.")


def save_random_base(setup: Setup, directory: Path) -> None:
    with setup.device:
        transformers.Wav2Vec2BertModel(setup.build_config()).save_pretrained(directory)


def measure_dondo(overrides: list[str], manifests: list[Path], step_count: int) -> list[Any]:
    return [
        measure_steps([*overrides, f"data.train={item}", f"output={item.parent}-run"], step_count) for item in manifests
    ]


def run_in_process(function: Any, *arguments: Any) -> Any:
    """So that no measurement inherits another's GPU memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--hours", type=float, default=10, help="size of the corpus for the default recipe")
    parser.add_argument("--full", action="store_true", help="run the whole default schedule instead of projecting it")
    parser.add_argument("--steps", type=int, default=60, help="timed steps of dondo")
    parser.add_argument("--baselines", nargs="*", default=list(BASELINES), choices=BASELINES)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="recipe overrides")
    args = parser.parse_args(arguments)
    started_at = time.perf_counter()
    step_s = load_recipe(None, ["data.train=unused", *args.set]).batch.seconds
    setup = Setup(args.layers, "auto", None, step_s, None)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # Empty, so that the default run compiles as on a new machine.
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": f"{name}/inductor", "TRITON_CACHE_DIR": f"{name}/triton"}
        corpus = write_corpus(directory / "corpus", draw_durations(args.hours * 3600))
        short_clips = write_corpus(directory / "short", draw_durations(args.steps * step_s))
        long_clips = write_corpus(directory / "long", [min(LONG_CLIP_S, step_s / 2 - 0.1)] * 40)
        save_random_base(setup, directory / "base")
        release_memory()
        hardware = torch.cuda.get_device_name() if setup.device.type == "cuda" else "CPU"
        print(
            f"{hardware}, torch {torch.__version__}, {setup.dtype}, {setup.layers} layers and the adapter.", flush=True
        )

        overrides = [f"model.base={directory / 'base'}", *BASELINE_WORKLOAD, *args.set]
        on_corpus = [*overrides, f"data.train={corpus}"]
        print_wall_time(*run_default_recipe(on_corpus, directory / "run", is_full=args.full), on_corpus)
        dondo = run_in_process(measure_dondo, overrides, [short_clips, long_clips], args.steps)
    (short_rate, short_gb, short_ms), (long_rate, long_gb, long_ms) = dondo
    print("\n| GPU time of a step, ms | 2 to 30 s | 60 s |\n|---|--:|--:|")
    for kernel, milliseconds in short_ms.most_common(PROFILE_ROWS):
        print(f"| {kernel} | {milliseconds:.1f} | {long_ms[kernel]:.1f} |")
    print(f"| total | {short_ms.total():.1f} | {long_ms.total():.1f} |")
    print("\n| System | Clips | Audio s per s | Peak memory, GB |\n|---|---|--:|--:|")
    print(f"| dondo | 2 to 30 s | {short_rate:.0f} | {short_gb:.1f} |")
    print(f"| dondo | 60 s | {long_rate:.0f} ({long_rate / short_rate:.0%}) | {long_gb:.1f} |", flush=True)
    if args.baselines:
        baselines = run_in_process(measure_baselines, args.baselines, setup, args.steps * step_s / 4)
        for name, (rate, peak_gb) in baselines.items():
            print(f"| Transformers, {name} | 2 to 30 s | {rate:.0f} | {peak_gb:.1f} |")
        print(f"\ndondo is {short_rate / max(baselines.values())[0]:.2f} times as fast as the fastest baseline.")
    print(f"The benchmark took {time.perf_counter() - started_at:.0f} s.")


if __name__ == "__main__":
    main()
