"""Times an int8 export beside Transformers in fp32, and a batch of streams: `python -m benchmarks.export_speed`."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.systems import Setup, build_inference_function, build_recognizer, generate_noise
from benchmarks.timing import Task, measure_median_seconds
from dondo import Recognizer
from dondo.audio.chunking import LEFT_CONTEXT_MS
from dondo.export.api import export_onnx
from dondo.training.model_init import build_processor

CHUNK_MS = 320


def export_recognizer(setup: Setup, directory: Path) -> Recognizer:
    source = build_recognizer(setup)
    model = source.backend.model  # type: ignore[attr-defined]
    model.config.update({"dondo": source.info.to_config_entry(), "pad_token_id": 0})
    model.save_pretrained(directory / "checkpoint")
    build_processor(source.info.vocabulary).save_pretrained(directory / "checkpoint")
    export_onnx(directory / "checkpoint", directory / "export")
    return Recognizer.from_pretrained(directory / "export")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--weights", help="such as facebook/w2v-bert-2.0; by default random, which is as fast")
    parser.add_argument("--seconds", type=float, nargs="+", default=[5, 30, 60])
    parser.add_argument("--audio-s", type=float, default=15, help="a clip is timed until this much has been encoded")
    parser.add_argument("--repeats", type=int, help="time every clip this many times instead")
    parser.add_argument("--streams", type=int, default=4, help="the batch size of the streaming step")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    setup = Setup(args.layers, "fp32", "cpu", 0, args.weights)
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as directory:
        exported, baseline = export_recognizer(setup, Path(directory)), build_inference_function("baseline", setup)
        print(f"{torch.get_num_threads()} threads, {setup.layers} layers and the adapter.\n")
        print("| Input | Transformers fp32, s | int8 export, s | Ratio |\n|---|---|---|---|")
        window, chunk = generate_noise((LEFT_CONTEXT_MS + CHUNK_MS) / 1000), generate_noise(CHUNK_MS / 1000)
        streams = [exported.stream(chunk_ms=CHUNK_MS) for _ in range(args.streams)]
        exported.accept(dict.fromkeys(streams, window))  # Fills the caches, and with the next line warms both up.
        baseline(window)
        tasks: dict[str, tuple[int, list[Task]]] = {
            f"A {CHUNK_MS} ms chunk": (3, [partial(baseline, window), partial(streams[0].accept, chunk)])
        }
        for seconds in args.seconds:
            repeats, clip = args.repeats or max(1, round(args.audio_s / seconds)), generate_noise(seconds)
            tasks[f"{seconds:g} s"] = (repeats, [partial(baseline, clip), partial(exported.log_probs, clip)])
        for name, (repeats, pair) in tasks.items():
            baseline_s, dondo_s = measure_median_seconds(pair, repeats, warm_up=False)
            print(f"| {name} | {baseline_s:.2f} | {dondo_s:.3f} | {baseline_s / dondo_s:.1f} |", flush=True)
        (step_s,) = measure_median_seconds([partial(exported.accept, dict.fromkeys(streams, chunk))], 5)
        print(
            f"\nA {CHUNK_MS} ms step of {args.streams} streams takes {step_s:.3f} s, "
            f"a capacity of {args.streams * CHUNK_MS / 1000 / step_s:.1f} streams in real time."
        )


if __name__ == "__main__":
    main()
