"""Times dondo beside the Transformers baseline: `python -m benchmarks.speed`."""

import argparse
import ctypes
import math
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.systems import (
    Setup,
    build_baseline_trainer,
    build_dondo_trainer,
    build_inference_function,
    generate_noise,
)
from benchmarks.timing import measure_median_seconds

SYSTEMS = ("baseline", "dondo")
MIXED = "2-30"
MIXED_STEPS = 8


def read_resident_bytes(field: str, process: int | str = "self") -> float:
    match = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(match[1]) * 1024 if match else math.nan


class StepMeter(transformers.TrainerCallback):
    """Times the steps after the first, and finds the most memory that one takes above the weights and optimiser."""

    def __init__(self, device: torch.device) -> None:
        self.gpu = device.type == "cuda"
        self.on_linux = Path("/proc/self/clear_refs").exists()
        self.step_end_times: list[float] = []
        self.idle_bytes = math.nan

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.gpu:
            torch.cuda.synchronize()
        if not self.step_end_times and self.gpu:
            torch.cuda.reset_peak_memory_stats()
            self.idle_bytes = torch.cuda.memory_allocated()
        elif not self.step_end_times and self.on_linux:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            self.idle_bytes = read_resident_bytes("VmRSS")
        self.step_end_times.append(time.perf_counter())

    def get_step_memory_gb(self) -> float:
        peak = (
            torch.cuda.max_memory_allocated()
            if self.gpu
            else read_resident_bytes("VmHWM")
            if self.on_linux
            else math.nan
        )
        return (peak - self.idle_bytes) / 1e9


def time_training(system: str, setup: Setup, clip: str, repeats: int) -> tuple[float, float]:
    """Seconds of audio a second, and step memory in GB."""
    transformers.logging.set_verbosity_error()
    if clip == MIXED:
        count = round(MIXED_STEPS * setup.step_s / 9)
        durations, epochs = np.random.default_rng(0).lognormal(2, 0.6, count).clip(2, 30).tolist(), 2
    else:
        durations, epochs = [float(clip)] * max(1, int(setup.step_s // float(clip))), 1 + repeats
    with tempfile.TemporaryDirectory() as directory:
        build_trainer = build_dondo_trainer if system == "dondo" else build_baseline_trainer
        run, meter = build_trainer(setup, durations, epochs, directory), StepMeter(setup.device)
        run.add_callback(meter)
        run.train()
    if clip == MIXED:  # The whole second epoch, so that both systems are timed on the same clips.
        first_epoch = run.train_dataset.sampler.steps_per_epoch if system == "dondo" else len(meter.step_end_times) // 2
        return sum(durations) / (
            meter.step_end_times[-1] - meter.step_end_times[first_epoch - 1]
        ), meter.get_step_memory_gb()
    return sum(durations) / float(np.median(np.diff(meter.step_end_times))), meter.get_step_memory_gb()


def time_inference(setup: Setup, clips: list[float], repeats: int) -> None:
    systems = {name: build_inference_function(name, setup) for name in SYSTEMS}
    for seconds in clips:
        samples = generate_noise(seconds)
        tasks = [partial(run, samples) for run in systems.values()]
        baseline, dondo = (seconds / elapsed_s for elapsed_s in measure_median_seconds(tasks, repeats))
        print(
            f"| inference | {seconds:g} s | {baseline:.1f} | {dondo:.1f} | {dondo / baseline:.2f} | | | |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    gpu = torch.cuda.is_available()
    parser.add_argument("--layers", type=int, default=24 if gpu else 4)
    parser.add_argument("--precision", default="auto" if gpu else "fp32")
    parser.add_argument("--device")
    parser.add_argument("--step-s", type=float, default=60 if gpu else 30, help="audio in one training step")
    parser.add_argument("--weights", help="such as facebook/w2v-bert-2.0; by default random")
    parser.add_argument("--baseline-attention", default="sdpa", choices=("sdpa", "eager"))
    parser.add_argument(
        "--no-onednn", action="store_true", help="leave dondo's fp32 matmuls to MKL, like the baseline's"
    )
    parser.add_argument("--inference", type=float, nargs="*", default=[1, 5, 30, 60], metavar="SECONDS")
    parser.add_argument("--training", nargs="*", default=["6", "15", "30", MIXED], metavar="SECONDS")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    setup = Setup(
        args.layers, args.precision, args.device, args.step_s, args.weights, args.baseline_attention, not args.no_onednn
    )
    transformers.logging.set_verbosity_error()

    on_gpu = setup.device.type == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}, {setup.dtype}, ", end="")
    print(f"{setup.layers} layers and the adapter. Speeds are seconds of audio a second.\n")
    print(
        "| Task | Clip | Transformers | dondo | Ratio | Transformers step memory | dondo step memory | Memory ratio |"
    )
    print("|---|---|---|---|---|---|---|---|")
    if args.inference:
        time_inference(setup, args.inference, args.repeats)
    for clip in args.training:
        # A fresh process for each, so that neither inherits the other's memory.
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            (baseline, baseline_gb), (dondo, dondo_gb) = (
                pool.submit(time_training, system, setup, clip, args.repeats).result() for system in SYSTEMS
            )
        print(f"| training | {clip} s | {baseline:.1f} | {dondo:.1f} | {dondo / baseline:.2f} ", end="")
        print(f"| {baseline_gb:.2f} GB | {dondo_gb:.2f} GB | {dondo_gb / baseline_gb:.0%} |", flush=True)


if __name__ == "__main__":
    main()
