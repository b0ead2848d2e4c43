"""Time to a target dev CER, beside the baseline: `python -m benchmarks.time_to_accuracy CORPUS DIRECTORY`.

Each clock starts with its command. dondo's counts everything, and the baseline's excludes its earlier evaluations.
It trains for the budget at several learning rates. A curve that is already in DIRECTORY is reused.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

from matplotlib.figure import Figure

from dondo.files import read_json, write_json
from dondo.training.recipe.schema import load_recipe

Curve = list[tuple[float, float]]  # Seconds and CER.


def measure_dondo_curve(args: argparse.Namespace) -> Iterator[tuple[float, float]]:
    if (run := args.directory / "run").exists():
        sys.exit(f"{run} would be resumed, and so timed wrongly. Delete it.")
    command = [sys.executable, "-m", "dondo", "train", args.recipe, f"data.train={args.corpus}", f"output={run}"]
    started_at = time.time()
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        for line in process.stderr or ():
            print(line, end="", file=sys.stderr)
            if match := re.search(r"dev WER/CER \w+ [\d.]+/([\d.]+)", line):
                yield time.time() - started_at, float(match[1])
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def measure_baseline_curve(args: argparse.Namespace, rate: float) -> Iterator[tuple[float, float]]:
    recipe = load_recipe(Path(args.recipe), ["data.train=any"])
    options = {"layers": recipe.model.layers, "language": recipe.data.languages[0], "rate": rate, "clips": args.clips}
    times = {"started": time.time(), "budget-s": args.budget_s}
    command = [sys.executable, "-m", "benchmarks.baseline_recipe", args.corpus]
    command += [f"--{name}={value}" for name, value in (options | times).items()]
    for line in subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines():
        yield (point := json.loads(line))["seconds"], point["cer"]


def find_crossing_s(curve: Curve, target: float, *, interpolate: bool) -> float | None:
    """With `interpolate`, the crossing is interpolated linearly between two evaluations, which is earlier."""
    for (early_s, high), (late_s, low) in pairwise([curve[0], *curve]):
        if low <= target:
            return (
                late_s - (late_s - early_s) * (target - low) / (high - low) if interpolate and high > target else late_s
            )
    return None


def plot_curves(curves: dict[str, Curve], target: float, path: Path) -> None:
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot([seconds / 60 for seconds, _ in curve], [cer for _, cer in curve], marker="o", label=name)
    axes.axhline(target, color="grey", linestyle=":")
    axes.set(xlabel="Minutes from the command's start", ylabel="Dev CER", xlim=(0, None), ylim=(0, 3 * target))
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--recipe", default="swahili-quick-cpu")
    parser.add_argument("--target", type=float, default=12)
    parser.add_argument("--budget-s", type=float, default=1100)
    parser.add_argument(
        "--rates", type=float, nargs="*", default=[5e-5, 1e-4, 2e-4], help="the baseline's learning rates"
    )
    parser.add_argument("--clips", type=int, default=1, help="the baseline's batch size")
    args = parser.parse_args()

    def load_or_measure(name: str, run: Callable[[], Iterator[tuple[float, float]]]) -> Curve:
        if not (path := args.directory / f"{name}.json").exists():
            write_json(path, list(run()))
        return read_json(path)

    curves = {"dondo": load_or_measure("dondo", partial(measure_dondo_curve, args))}
    for rate in args.rates:
        name = f"Transformers at {rate:g}"
        curves[name] = load_or_measure(name, partial(measure_baseline_curve, args, rate))
    plot_curves(curves, args.target, args.directory / "time-to-accuracy.png")
    dondo_s = find_crossing_s(curves["dondo"], args.target, interpolate=False)
    print(f"| System | Seconds to CER {args.target:g} | Times dondo's | Best CER | After, s |\n" + "|---" * 5 + "|")
    for name, curve in curves.items():
        seconds, end_s = find_crossing_s(curve, args.target, interpolate=name != "dondo"), curve[-1][0]
        over, seconds = "" if seconds else "over ", seconds or end_s
        ratio = f"{over}{seconds / dondo_s:.1f}" if dondo_s else "-"
        print(f"| {name} | {over}{seconds:.0f} | {ratio} | {min(cer for _, cer in curve):.1f} | {end_s:.0f} |")


if __name__ == "__main__":
    main()
