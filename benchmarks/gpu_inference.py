"""Offline RTFx and live-stream delay on a GPU, with random weights: `python -m benchmarks.gpu_inference`.

`--tiny` runs every part at a small size, on any device.
"""

import argparse
import gc
import json
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks import host_work
from benchmarks.host_work import CHUNK_MS, VOCABULARY, ConstantBackend, draw_clips, get_packet
from dondo.audio.chunking import LEFT_CONTEXT_MS
from dondo.audio.decoding import SAMPLE_RATE, Waveform
from dondo.audio.fbank import FRAMES_PER_S, extract_features
from dondo.errors import DondoError
from dondo.inference.backends.pytorch import TorchBackend
from dondo.inference.backends.pytorch_slots import GRAPH_BATCH_MULTIPLE, MAX_GPU_BATCH_SIZE
from dondo.inference.parity import compute_tv_distance
from dondo.inference.recognizer import Recognizer
from dondo.model.precision import choose_device, choose_dtype
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.resources import get_cpu_count

TINY_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
TINY_ARGUMENTS = {"layers": 1, "offline_s": 60, "baseline_s": 20, "streams": [3], "live_s": 1}
BASELINE_BATCH_SIZE = 16
CHUNK_S = CHUNK_MS / 1000


def build_model(model_class: Any, args: argparse.Namespace, device: torch.device) -> Any:
    """The default sizes are w2v-BERT 2.0's."""
    options: dict[str, Any] = {"num_hidden_layers": args.layers, "add_adapter": args.adapter}
    options |= TINY_SIZES if args.tiny else {}
    torch.manual_seed(0)
    with device:
        return model_class(transformers.Wav2Vec2BertConfig(vocab_size=len(VOCABULARY.tokens), **options)).eval()


def measure_rtfx(transcribe: Callable[[list[Waveform]], object], clips: list[Waveform]) -> float:
    """Seconds of audio per second of wall time, after a warm-up on a fifth of the clips."""
    transcribe(clips[::5])
    start_s = time.perf_counter()
    transcribe(clips)
    return sum(map(len, clips)) / SAMPLE_RATE / (time.perf_counter() - start_s)


def measure_encoder(backend: TorchBackend, speech: Waveform) -> tuple[float, float]:
    """The RTFx of the encoder alone, and the distance between its first pass, which is eager, and a later one."""
    clip = extract_features(speech[: 15 * SAMPLE_RATE])
    clips = [clip] * (backend.batch_frames // len(clip))
    expected, pass_count = backend.log_probs(clips), 10
    start_s = time.perf_counter()
    for _ in range(pass_count):
        actual = backend.log_probs(clips)
    rtfx = pass_count * len(clips) * len(clip) / FRAMES_PER_S / (time.perf_counter() - start_s)
    return rtfx, compute_tv_distance(expected[-1], actual[-1])


def measure_stream_delays(recognizer: Recognizer, speech: Waveform, stream_count: int, live_s: float) -> np.ndarray:
    """The seconds from each chunk's arrival to its text. As in the server, all waiting chunks form the next batch.

    The streams have full caches, and their chunks arrive in real time at evenly spread phases.
    """
    streams = [recognizer.stream(chunk_ms=CHUNK_MS) for _ in range(stream_count)]
    chunk_indices = np.zeros(stream_count, int)

    def step_streams(indices: Sequence[int]) -> None:
        recognizer.accept({streams[index]: get_packet(speech, index, chunk_indices[index]) for index in indices})
        chunk_indices[indices] += 1

    for _ in range(LEFT_CONTEXT_MS // CHUNK_MS + 1):
        step_streams(list(range(stream_count)))
    for batch_size in (1, 2, 4, 8, 16, *range(GRAPH_BATCH_MULTIPLE, MAX_GPU_BATCH_SIZE + 1, GRAPH_BATCH_MULTIPLE)):
        step_streams(list(range(min(batch_size, stream_count))))  # Captures the graph of each batch size.
    start_s, delays_s = time.perf_counter(), []
    arrivals_s = start_s + np.linspace(0, CHUNK_S, stream_count, endpoint=False)
    while (now_s := time.perf_counter()) < start_s + live_s:
        if not len(waiting := np.flatnonzero(arrivals_s <= now_s)):
            time.sleep(arrivals_s.min() - now_s)
            continue
        step_streams(waiting.tolist())
        delays_s.append(time.perf_counter() - arrivals_s[waiting])  # A backlog shows, since arrivals are not delayed.
        arrivals_s[waiting] += CHUNK_S
    return np.concatenate(delays_s)


def build_baseline_pipeline(args: argparse.Namespace, device: torch.device) -> Callable[[list[Waveform]], object]:
    """The Transformers pipeline in bf16, on batches of clips that are sorted by length."""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "vocab.json").write_text(json.dumps(VOCABULARY.ids))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(
            str(path), unk_token=VOCABULARY.unknown_token, pad_token=VOCABULARY.blank_token
        )
    pipeline: Any = transformers.AutomaticSpeechRecognitionPipeline(
        build_model(transformers.Wav2Vec2BertForCTC, args, device).to(torch.bfloat16),
        feature_extractor=transformers.SeamlessM4TFeatureExtractor(),
        tokenizer=tokenizer,
        device=device,
    )
    return lambda clips: pipeline(sorted(clips, key=len, reverse=True), batch_size=BASELINE_BATCH_SIZE)


def print_row(name: str, value: str) -> None:
    print(f"| {name} | {value} |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--device")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--adapter", action="store_true")
    parser.add_argument("--no-graphs", action="store_true")
    parser.add_argument("--no-vad", action="store_true", help="on noise; needs neither PyAV nor ONNX Runtime")
    parser.add_argument("--offline-s", type=float, default=10 * 3600, help="the audio that dondo transcribes")
    parser.add_argument("--baseline-s", type=float, default=1800, help="the audio that Transformers transcribes")
    parser.add_argument("--streams", type=int, nargs="+", default=[1200])
    parser.add_argument("--live-s", type=float, default=15, help="the duration of the streams")
    if parser.parse_args().tiny:
        parser.set_defaults(**TINY_ARGUMENTS)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    logging.basicConfig(format="%(message)s")
    transformers.logging.set_verbosity_error()
    device = choose_device(args.device)
    if device.type == "cpu" and not args.tiny:
        raise SystemExit("At full size this would take days on a CPU. Pass --tiny.")
    dtype = choose_dtype(None, device)
    noise = np.random.default_rng(0).normal(0, 0.1, host_work.SPEECH_S * SAMPLE_RATE).astype(np.float32)
    speech = noise if args.no_vad else host_work.load_speech()
    backend = TorchBackend.from_model(build_model(Wav2Vec2BertForCTC, args, device), device, dtype)
    if args.no_graphs:
        backend = TorchBackend(backend.model, dtype)
    recognizer = Recognizer(backend, host_work.build_model_info(speech), vad=not args.no_vad)
    gc.freeze()  # A full collection would traverse torch's objects, which the command line also avoids.
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(
        f"{device_name}, {get_cpu_count()} cores, {dtype}, {args.layers} layers, {backend.model.kernels.name} kernels"
    )
    print("\n| Measurement | Result |\n|---|---|")

    encoder_rtfx, distance = measure_encoder(backend, speech)
    print_row("Encoder alone, RTFx", f"{encoder_rtfx:.0f}")
    print_row("CUDA graphs; distance from the eager pass", f"{len(backend.runner.graphs)}; {distance:.1e}")
    clips = draw_clips(speech, args.offline_s)
    rtfx = measure_rtfx(recognizer.transcribe, clips)
    print_row("**dondo, RTFx**", f"{rtfx:.0f}")
    for stream_count in args.streams:
        try:
            delays_ms = 1000 * measure_stream_delays(recognizer, speech, stream_count, args.live_s)
            result = "p50 {:.0f} ms, p95 {:.0f} ms, maximum {:.0f} ms".format(*np.percentile(delays_ms, [50, 95, 100]))
        except DondoError as error:
            result = str(error)
        print_row(f"**Delay of {stream_count} live streams at {CHUNK_MS} ms**", result)
    host_recognizer = Recognizer(ConstantBackend(is_accelerated=True), recognizer.info, vad=recognizer.vad)
    print_row("Host work alone, RTFx", f"{measure_rtfx(host_recognizer.transcribe, clips[::3]):.0f}")

    del recognizer, backend
    torch.cuda.empty_cache()
    baseline_rtfx = measure_rtfx(build_baseline_pipeline(args, device), draw_clips(speech, args.baseline_s))
    print_row("Transformers pipeline, RTFx", f"{baseline_rtfx:.0f}")
    print_row("**Ratio**", f"{rtfx / baseline_rtfx:.1f}")


if __name__ == "__main__":
    main()
