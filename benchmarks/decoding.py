"""Accuracy and cost of shallow fusion and hotwords: `python -m benchmarks.decoding MODEL CORPUS LM`."""

import argparse
import math
import time
from collections import Counter
from functools import partial
from pathlib import Path

import jiwer
import regex

from benchmarks.systems import Setup, build_recognizer
from benchmarks.timing import measure_median_seconds
from dondo import Recognizer, normalize
from dondo.artifacts.language_model import LanguageModel
from dondo.data.readers import ReadOptions, read_corpus, select_split
from dondo.decoding.decoder import HOTWORD_WEIGHT, CtcDecoder

NAME = regex.compile(r"(?<=[\p{L},] )\p{Lu}\p{Ll}{2,}")  # Capitalised inside a sentence.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus")
    parser.add_argument("lm", type=Path)
    parser.add_argument("--language", default="swh")
    parser.add_argument("--split", default="test")
    parser.add_argument("--hotword-weights", type=float, nargs="+", default=[HOTWORD_WEIGHT])
    parser.add_argument("--timed-clips", type=int, default=10, help="encoded by 24 layers in fp32, for the cost")
    args = parser.parse_args()
    code = args.language
    rows = select_split(read_corpus([args.corpus], ReadOptions(languages=[code])), args.split, args.corpus)
    clips, references = [row.decode().samples for row in rows], [normalize(row.text or "", code) for row in rows]
    names = {normalize(name, code) for row in rows for name in NAME.findall(row.text or "")}
    asr = Recognizer.from_pretrained(args.model, lm=False)
    log_probs = asr.log_probs(clips, code, windowed=True)

    def decode_rows(decoder: CtcDecoder, count: int = len(rows)) -> list[str]:
        return [
            " ".join(word.text for word in decoder.decode_words(frames, code, 0, math.inf))
            for frames in log_probs[:count]
        ]

    def count_names(texts: list[str]) -> Counter[tuple[int, str]]:
        return Counter((row, word) for row, text in enumerate(texts) for word in text.split() if word in names)

    def build_lm_decoder() -> CtcDecoder:
        return CtcDecoder(asr.info, asr.backend.frame_s, [LanguageModel.from_file(args.lm)])

    reference_names = count_names(references)
    print(f"{len(names)} names are spoken {reference_names.total()} times. All are hotwords in every row.\n")
    print("| Decoder | WER | CER | Name recall, % | False positives |\n|---|---|---|---|---|")
    for label, base_decoder in (("No language model", asr.decoder), ("Language model", build_lm_decoder())):
        decoders = {
            f"{label}, hotwords at {item:g}": base_decoder.with_hotwords(names, item) for item in args.hotword_weights
        }
        for name, decoder in {label: base_decoder, **decoders}.items():
            texts = [normalize(text, code) for text in decode_rows(decoder)]
            error_rates = [100 * rate(references, texts) for rate in (jiwer.wer, jiwer.cer)]
            recall, false_positive_count = (
                100 * (count_names(texts) & reference_names).total() / max(1, reference_names.total()),
                (count_names(texts) - reference_names).total(),
            )
            print(
                f"| {name} | {error_rates[0]:.1f} | {error_rates[1]:.1f} | {recall:.0f} | {false_positive_count} |",
                flush=True,
            )

    if count := args.timed_clips:
        started_at, decoder = time.perf_counter(), build_lm_decoder()
        decoder.prepare(code)
        load_s = time.perf_counter() - started_at
        transcribe_full_depth = partial(build_recognizer(Setup(24, "fp32", "cpu", 0, None)).transcribe, clips[:count])
        model_s, search_s = measure_median_seconds(
            [transcribe_full_depth, partial(decode_rows, decoder, count)], 1, warm_up=False
        )
        print(f"\nOn {count} clips, 24 layers take {model_s:.1f} s. The search adds {search_s / model_s:.1%}, ", end="")
        print(f"and loading the language model {load_s:.2f} s, once.")


if __name__ == "__main__":
    main()
