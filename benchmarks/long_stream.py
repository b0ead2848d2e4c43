"""One long stream: the dev clips repeated, with silences between.

python -m benchmarks.long_stream MODEL CORPUS
"""

import argparse
import statistics
import time
from itertools import cycle

import jiwer
import numpy as np

from benchmarks.speed import read_resident_bytes
from dondo import Recognizer, normalize
from dondo.audio.decoding import SAMPLE_RATE
from dondo.data.readers import ReadOptions, read_corpus, select_split

NOISE_LEVELS = {"digital silence": 0.0, "noise at -66 dB": 0.0005, "noise at -40 dB": 0.01}
MAX_EMISSION_DELAY_S = 1  # The last word of a round may be timed a little after it.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus")
    parser.add_argument("--language", default="swh")
    parser.add_argument("--chunk-ms", type=int)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--silence-s", type=float, default=90)
    parser.add_argument("--clips", type=int, help="in a round; by default all")
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    rows = select_split(read_corpus([args.corpus], ReadOptions(languages=[args.language])), "dev", args.corpus)
    rows = rows[: args.clips]
    speech = np.concatenate([row.decode().samples for row in rows])
    reference = " ".join(normalize(row.text or "", args.language) for row in rows)
    stream = Recognizer.from_pretrained(args.model, precision=args.precision).stream(args.language, args.chunk_ms)
    chunk_samples = stream.chunk_ms * SAMPLE_RATE // 1000
    # Whole chunks, so that rounds differ only in what came before them.
    chunk_count = -(-(len(speech) + int(args.silence_s * SAMPLE_RATE)) // chunk_samples)
    round_s, speech_s = chunk_count * chunk_samples / SAMPLE_RATE, len(speech) / SAMPLE_RATE
    rng = np.random.default_rng(0)

    print(f"Rounds of {speech_s:.0f} s and {len(reference.split())} words, in chunks of {stream.chunk_ms} ms.\n")
    print(
        "| Minute | WER | CER | Silence | Words in silence | ms a chunk | Memory, MB |\n|---|---|---|---|---|---|---|"
    )
    for start_s, silence in zip(np.arange(0, 60 * args.minutes, round_s), cycle(NOISE_LEVELS), strict=False):
        times = []
        for start in range(0, chunk_count * chunk_samples, chunk_samples):
            samples = speech[start : start + chunk_samples]
            packet = np.concatenate([samples, rng.normal(0, NOISE_LEVELS[silence], chunk_samples - len(samples))])
            started_at = time.perf_counter()
            transcript = stream.accept(packet)
            times.append(1000 * (time.perf_counter() - started_at))
        words = [word for word in transcript.words if word.start_s >= start_s - 0.05]
        spoken = [word.text for word in words if word.start_s < start_s + speech_s + MAX_EMISSION_DELAY_S]
        hypothesis = normalize(" ".join(spoken), args.language)
        cells = (
            f"{start_s / 60:.0f}",
            f"{100 * jiwer.wer(reference, hypothesis):.1f}",
            f"{100 * jiwer.cer(reference, hypothesis):.1f}",
            silence,
            str(len(words) - len(spoken)),
            f"{statistics.median(times[: len(speech) // chunk_samples]):.1f}",
            f"{read_resident_bytes('VmRSS') / 1e6:.0f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
