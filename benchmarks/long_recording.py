"""Concatenates clips into one long file and transcribes it: `python -m benchmarks.long_recording MODEL CORPUS`.

The clips are those of dev and test, reshuffled and repeated to reach the duration.
"""

import argparse
import json
import sys
import tempfile
import wave
from itertools import pairwise
from pathlib import Path
from typing import Any

import jiwer
import numpy as np

from benchmarks.serving import encode_pcm
from benchmarks.timing import measure_command
from dondo import Recognizer, Word, normalize
from dondo.audio.decoding import SAMPLE_RATE, Waveform
from dondo.data.readers import ReadOptions, read_corpus
from dondo.inference.segmentation import OVERLAP_FRAMES, VAD_FRAME_SAMPLES, segment_audio

MAX_BOUNDARY_DISTANCE_S = 1.0
MIN_CONFIDENCE = 0.5


def transcribe_concatenated(model: str, clips: list[Waveform], options: list[str]) -> tuple[list[Word], float, float]:
    """The words, seconds and peak megabytes of the whole command."""
    with tempfile.TemporaryDirectory() as directory:
        audio, output = Path(directory, "long.wav"), Path(directory, "long.json")
        with wave.open(str(audio), "wb") as file:
            file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            for clip in clips:
                file.writeframes(encode_pcm(clip))
        usage = measure_command(
            [sys.executable, "-m", "dondo", "transcribe", model, str(audio), "-o", str(output), *options]
        )
        return [Word(**word) for word in json.loads(output.read_text(encoding="utf-8"))["words"]], *usage


def count_boundary_errors(
    long_words: list[Word], clip_words: list[Word], boundaries: np.ndarray
) -> tuple[int, int, int]:
    """Count the clips' confident words near a window boundary: all, the deleted and the duplicated."""
    starts, ends = np.array([(word.start_s, word.end_s) for word in long_words]).T
    boundary_words = [
        word
        for word in clip_words
        if word.confidence > MIN_CONFIDENCE and np.abs(boundaries - word.start_s).min() < MAX_BOUNDARY_DISTANCE_S
    ]
    lost_count = sum(not ((starts < word.end_s + 0.1) & (ends > word.start_s - 0.1)).any() for word in boundary_words)

    def count_copies(words: list[Word], word: Word) -> int:
        return sum(
            other.text == word.text and abs(other.start_s - word.start_s) < MAX_BOUNDARY_DISTANCE_S for other in words
        )

    def is_doubled(word: Word) -> bool:
        """An extra copy where the clips have another word is a substitution, and not a duplicate."""
        extra = [
            item
            for item in long_words
            if item.text == word.text and abs(item.start_s - word.start_s) < MAX_BOUNDARY_DISTANCE_S
        ]
        substitutions = sum(
            any(
                other.text != word.text and other.start_s < item.end_s and other.end_s > item.start_s
                for other in clip_words
            )
            for item in extra
        )
        return len(extra) - substitutions > count_copies(clip_words, word)

    return len(boundary_words), lost_count, sum(map(is_doubled, boundary_words))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus")
    parser.add_argument("--language", default="swh")
    parser.add_argument("--minutes", type=float, nargs="+", default=[10, 60])
    parser.add_argument(
        "--no-vad", action="store_true", help="so that every boundary is an overlap, most in mid-speech"
    )
    args: Any = parser.parse_args()
    corpus = read_corpus([args.corpus], ReadOptions(languages=[args.language]))
    if not (held_out := [row for row in corpus if row.split in ("dev", "test")]):
        sys.exit(f"{args.corpus} has no dev or test rows.")
    distinct = [row.decode().samples for row in held_out]
    transcripts = Recognizer.from_pretrained(args.model).transcribe(distinct, args.language)
    rng, order = np.random.default_rng(0), list[int]()
    while sum(len(distinct[at]) for at in order) < 60 * max(args.minutes) * SAMPLE_RATE:
        order += rng.permutation(len(distinct)).tolist()
    rows, clips, clip_transcripts = (
        [held_out[at] for at in order],
        [distinct[at] for at in order],
        [transcripts[at] for at in order],
    )
    starts = np.cumsum([0, *map(len, clips)]) / SAMPLE_RATE

    print("| Minutes | Peak MB | Times real time | WER, clips | WER, joined | Words at seams | Lost | Doubled |")
    print("|---" * 8 + "|")
    for minutes in args.minutes:
        count = int(np.searchsorted(starts, 60 * minutes))
        long_words, seconds, megabytes = transcribe_concatenated(
            args.model, clips[:count], ["-l", args.language] + ["--no-vad"] * args.no_vad
        )
        clip_words = [
            Word(word.text, word.start_s + start, word.end_s + start, word.confidence)
            for transcript, start in zip(clip_transcripts[:count], starts, strict=False)
            for word in transcript.words
        ]
        reference = " ".join(normalize(row.text or "", args.language) for row in rows[:count])
        texts = (normalize(" ".join(word.text for word in words), args.language) for words in (clip_words, long_words))
        error_rates = [f"{100 * jiwer.wer(reference, text):.1f}" for text in texts]
        windows = list(segment_audio(clips[:count], use_vad=not args.no_vad))
        overlaps = [
            (a.start + len(a.samples) > b.start) * OVERLAP_FRAMES * VAD_FRAME_SAMPLES / 2 for a, b in pairwise(windows)
        ]
        boundaries = (np.array([window.start for window in windows[1:]]) + overlaps) / SAMPLE_RATE
        cells = [f"{starts[count] / 60:.0f}", f"{megabytes:.0f}", f"{starts[count] / seconds:.1f}", *error_rates]
        print(
            f"| {' | '.join(map(str, (*cells, *count_boundary_errors(long_words, clip_words, boundaries))))} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
