"""Times a cache-aware chunk beside Transformers re-encoding the context: `python -m benchmarks.stream_speed`."""

import argparse
from functools import partial

import torch
import transformers

from benchmarks.systems import Setup, build_inference_function, build_recognizer, generate_noise
from benchmarks.timing import Task, measure_median_seconds
from dondo.audio.chunking import LEFT_CONTEXT_MS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--device")
    parser.add_argument(
        "--no-onednn", action="store_true", help="leave dondo's fp32 matmuls to MKL, like the baseline's"
    )
    parser.add_argument("--chunk-ms", type=int, nargs="+", default=[80, 320, 1120])
    parser.add_argument("--streams", type=int, default=8, help="in the batch that is also timed")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    setup = Setup(args.layers, args.precision, args.device, 0, None, onednn=not args.no_onednn)
    transformers.logging.set_verbosity_error()
    baseline, asr = build_inference_function("baseline", setup), build_recognizer(setup)

    print(f"{setup.device}, {torch.get_num_threads()} threads, {setup.dtype}, {setup.layers} layers and the adapter.\n")
    print(f"| Chunk | Transformers, ms | dondo, ms | Ratio | ms per stream of {args.streams} |\n|---|---|---|---|---|")
    for chunk_ms in args.chunk_ms:
        window, packet = generate_noise((LEFT_CONTEXT_MS + chunk_ms) / 1000), generate_noise(chunk_ms / 1000)
        streams = [asr.stream(chunk_ms=chunk_ms) for _ in range(args.streams)]
        asr.accept(dict.fromkeys(streams, window))  # Fills the caches.
        packets = dict.fromkeys(streams, packet)
        tasks: list[Task] = [
            partial(baseline, window),
            partial(streams[0].accept, packet),
            partial(asr.accept, packets),
        ]
        baseline_ms, single_ms, batch_ms = (
            1000 * elapsed_s for elapsed_s in measure_median_seconds(tasks, args.repeats)
        )
        print(
            f"| {chunk_ms} ms | {baseline_ms:.0f} | {single_ms:.0f} "
            f"| {baseline_ms / single_ms:.1f} | {batch_ms / args.streams:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
