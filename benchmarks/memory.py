"""The peak memory of whole training runs on 30 s clips: `python -m benchmarks.memory DIRECTORY`."""

import argparse
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from benchmarks.recordings import write_audio
from benchmarks.speed import read_resident_bytes
from dondo.audio.decoding import SAMPLE_RATE
from dondo.files import write_json_lines
from dondo.training.api import run_recipe
from dondo.training.recipe.schema import load_recipe

CLIP_S = 30
MODES = {
    "full": [],
    "frozen-lower": ["model.frozen_layers=12"],
    "lora": ["lora.rank=32"],
    "lora-int8": ["lora.rank=32", "lora.int8_base=true"],
}


def write_corpus(directory: Path, clips: int) -> None:
    """Noise with synthetic text: memory depends only on their lengths."""
    rng = np.random.default_rng(0)
    for split, count, seconds in (("train", clips, CLIP_S), ("dev", 1, 3)):
        rows = []
        for index in range(count):
            write_audio(
                directory / (name := f"{split}-{index}.wav"), rng.normal(0, 0.1, seconds * SAMPLE_RATE).astype("f")
            )
            words = ("".join(rng.choice(list("abdeikmnou"), 4)) for _ in range(2 * seconds))
            rows.append({"audio_filepath": name, "text": " ".join(words), "language": "swh"})
        write_json_lines(directory / f"{split}.jsonl", rows)


def measure_peak_gb(overrides: list[str]) -> float:
    run_recipe(load_recipe(None, overrides))
    return (torch.cuda.max_memory_reserved() if torch.cuda.is_available() else read_resident_bytes("VmHWM")) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the runs, each of which needs 10 GB until it is deleted")
    parser.add_argument("--modes", nargs="+", default=list(MODES), choices=MODES)
    parser.add_argument("--clips", type=int, default=1, help="clips in one microbatch")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="recipe overrides")
    args = parser.parse_args()
    (corpus := args.directory / "corpus").mkdir(parents=True)
    write_corpus(corpus, 2 * args.clips)
    # The second step is the first that holds the optimiser's state.
    common = [f"data.train={corpus}", f"batch.seconds={CLIP_S * args.clips}", "gradient_checkpointing=true", *args.set]
    common.append("stages=[{name: main, learning_rate: 1e-5, steps: 2, evaluations: 1}]")
    print("| Training | Peak memory |\n|---|---|")
    for mode in args.modes:
        run = args.directory / mode
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            peak = pool.submit(measure_peak_gb, [*common, *MODES[mode], f"output={run}"]).result()
        print(f"| {mode} | {peak:.1f} GB |", flush=True)
        shutil.rmtree(run)


if __name__ == "__main__":
    main()
