"""Measures the accuracy and the scaling of `dondo align`, from cached log-probabilities.

python -m benchmarks.alignment MODEL BULLETIN OTHER_SPEECH CACHE --language swh [--part dev] [--hours 1 10]

BULLETIN has a recording, and segments.jsonl with its true sentences. The model encodes it and a minute of the corpus
OTHER_SPEECH once, into CACHE. Every condition splices those log-probabilities and runs the command's own alignment and
segmentation on them. The dev part is the first third of the sentences, and the test part is the rest.

A word's reference time is its midpoint under forced alignment within its true sentence. A word is correct if an
accepted segment has it in its text and contains that time. A segment is wrong unless its text is exactly the words
whose reference times it contains, including words that were deleted from the text and those of the inserted speech.

--hours tiles the defective condition. Each tile permutes the letters of its text and its labels alike, so that no
text repeats.
"""

import argparse
import json
import resource
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dondo.artifacts.checkpoint import ModelInfo
from dondo.data.readers.sources import read_recordings
from dondo.data.segments import AlignedSegment
from dondo.decoding.forced_alignment import forced_align
from dondo.decoding.greedy import greedy_decode
from dondo.evaluation.metrics import METRICS, compute_error_rates, count_errors
from dondo.files import read_text
from dondo.inference.checkpoint import find_checkpoint
from dondo.inference.recognizer import Recognizer
from dondo.text.policy import load_policy
from dondo.text.vocabulary import Vocabulary
from dondo.workflows.align import Emissions, align_emissions
from dondo.workflows.alignment_segments import SegmentLimits, create_segments
from dondo.workflows.alignment_text import split_words

OTHER_SPEECH_S = 60
DELETED_RATIO = 0.1
NUMBERED_RATIO = 1 / 3  # Of the sentences. Numbering all would reveal every boundary.
LIMITS = SegmentLimits(max_duration_s=15)


class Sentence(NamedTuple):
    log_probs: np.ndarray
    words: list[str]
    word_frames: list[float]
    is_in_text: bool = True
    prefix: str = ""  # Text before it that is not spoken.


class Benchmark(NamedTuple):
    vocabulary: Vocabulary
    frame_s: float
    language: str

    def create_sentence(self, log_probs: np.ndarray, text: str) -> Sentence:
        words = text.split()
        known = [[self.vocabulary.ids.get(letter, -1) for letter in word] for word in words]
        # The last column stands for a letter that the model lacks. Delimiters count as blanks.
        scores = np.pad(log_probs.astype(np.float32), ((0, 0), (0, 1)), constant_values=-5)
        blank, delimiter = self.vocabulary.blank_id, self.vocabulary.ids[self.vocabulary.delimiter]
        scores[:, blank] = np.logaddexp(scores[:, blank], scores[:, delimiter])
        path = forced_align(scores.clip(-10), [label for word in known for label in word], blank)
        assert path is not None, text
        letter_frames = np.flatnonzero((path != blank) & (np.diff(path, prepend=blank) != 0))
        groups = np.split(letter_frames, np.cumsum(list(map(len, words)))[:-1])
        return Sentence(log_probs, words, [(group[0] + group[-1] + 1) / 2 for group in groups])

    def create_other_speech(self, log_probs: np.ndarray) -> Sentence:
        words = greedy_decode(log_probs, self.vocabulary, 1, 0, len(log_probs))
        frames = [(word.start_s + word.end_s) / 2 for word in words]
        return Sentence(log_probs, [word.text for word in words], frames, is_in_text=False)

    def align(self, sentences: list[Sentence]) -> list[AlignedSegment]:
        """The text is one line without punctuation, like the bulletin's own."""
        text = " ".join(" ".join([each.prefix, *(each.words if each.is_in_text else [])]) for each in sentences)
        log_probs = np.concatenate([sentence.log_probs for sentence in sentences])
        times_s = np.arange(len(log_probs)) * self.frame_s
        emissions = Emissions(log_probs, times_s, self.frame_s, len(log_probs) * self.frame_s)
        words = split_words(text, load_policy(), self.language)
        return create_segments(words, align_emissions(emissions, self.vocabulary, words), emissions.duration_s, LIMITS)

    def score(self, sentences: list[Sentence], segments: list[AlignedSegment]) -> Counter[str]:
        spoken_times: list[float] = []
        text_positions, start = [], 0  # For each word of the text, its index among the spoken ones.
        for sentence in sentences:
            text_positions += [-1] * len(sentence.prefix.split())
            if sentence.is_in_text:
                text_positions += range(len(spoken_times), len(spoken_times) + len(sentence.words))
            spoken_times += [(start + frame) * self.frame_s for frame in sentence.word_frames]
            start += len(sentence.log_probs)
        counts, times_s, next_word = (
            Counter(words=sum(index >= 0 for index in text_positions)),
            np.array(spoken_times),
            0,
        )
        for segment in segments:
            actual = text_positions[next_word : (next_word := next_word + len(segment.text.split()))]
            if not segment.rejection_reason:
                expected = list(range(*times_s.searchsorted([segment.start_s, segment.end_s])))
                counts.update(correct=len(set(actual) & set(expected)), kept=1, wrong=int(actual != expected))
                counts["several"] += len(set(actual) ^ set(expected)) > 1
        return counts

    def permute_letters(self, sentences: list[Sentence], rng: np.random.Generator) -> list[Sentence]:
        # A letter that has a variant with a diacritic stays, since alignment treats the two as one.
        letters = [token for token in self.vocabulary.tokens if token in "bcdfghjklmnprstvwyz"]
        mapping = dict(zip(letters, rng.permutation(letters).tolist(), strict=True))
        columns = np.argsort([self.vocabulary.ids[mapping.get(token, token)] for token in self.vocabulary.tokens])
        table = str.maketrans(mapping)
        return [
            each._replace(log_probs=each.log_probs[:, columns], words=[word.translate(table) for word in each.words])
            for each in sentences
        ]


def add_defects(sentences: list[Sentence], other: Sentence, rng: np.random.Generator) -> list[Sentence]:
    """Delete a tenth of the sentences from the text, add verse numbers, and insert other speech."""
    deleted = set(rng.choice(len(sentences), round(DELETED_RATIO * len(sentences)), replace=False))
    result = [
        sentence._replace(is_in_text=index not in deleted, prefix=str(index + 1) * (rng.random() < NUMBERED_RATIO))
        for index, sentence in enumerate(sentences)
    ]
    result.insert(rng.integers(len(result)), other)
    return result


def add_headings(sentences: list[Sentence], unspoken: list[Sentence], rng: np.random.Generator) -> list[Sentence]:
    """Put a sentence that is not spoken before a tenth of the sentences."""
    return [
        each._replace(prefix=" ".join(unspoken[rng.integers(len(unspoken))].words)) if rng.random() < 0.1 else each
        for each in sentences
    ]


def encode_once(args: argparse.Namespace, recording: Path) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the log-probabilities of the bulletin and the other speech, and the frame duration."""
    if not (path := args.cache / "log_probs.npz").exists():
        recognizer = Recognizer.from_pretrained(args.model, lm=False)
        rows = read_recordings(args.other_speech)
        row_count = np.cumsum([row.get_expected_duration_s() for row in rows]).searchsorted(OTHER_SPEECH_S) + 1
        clips = [row.decode().samples for row in rows[:row_count]]
        bulletin, *others = recognizer.log_probs([recording, *clips], args.model_language, windowed=True)
        args.cache.mkdir(parents=True, exist_ok=True)
        np.savez(path, bulletin=bulletin, other=np.concatenate(others), frame_s=recognizer.backend.frame_s)
    arrays = np.load(path)
    return arrays["bulletin"].astype(np.float16), arrays["other"].astype(np.float16), float(arrays["frame_s"])


def load_sentences(args: argparse.Namespace) -> tuple[Benchmark, list[Sentence], Sentence]:
    rows = [json.loads(line) for line in read_text(args.bulletin / "segments.jsonl").splitlines()]
    log_probs, other, frame_s = encode_once(args, args.bulletin / rows[0]["audio_filepath"])
    benchmark = Benchmark(ModelInfo.from_directory(find_checkpoint(args.model)).vocabulary, frame_s, args.language)
    parts = np.split(log_probs, [round(row["offset"] / frame_s) for row in rows[1:]])
    sentences = [benchmark.create_sentence(part, row["text"]) for part, row in zip(parts, rows, strict=True)]
    return benchmark, sentences, benchmark.create_other_speech(other)


def format_counts(counts: Counter[str]) -> str:
    return (
        f"{counts['correct']} of {counts['words']} words correct ({counts['correct'] / max(counts['words'], 1):.2%}); "
        f"{counts['wrong']} of {counts['kept']} kept segments wrong ({counts['wrong'] / max(counts['kept'], 1):.2%}), "
        f"{counts['several']} by more than one word"
    )


def measure_accuracy(
    benchmark: Benchmark, sentences: list[Sentence], unspoken: list[Sentence], other: Sentence, seed_count: int
) -> None:
    rngs = [np.random.default_rng(seed) for seed in range(seed_count)]
    unrelated_text = " ".join(word for sentence in unspoken for word in sentence.words)
    conditions = {
        "clean": [sentences],
        "defects": [add_defects(sentences, other, rng) for rng in rngs],
        "headings": [add_headings(sentences, unspoken, rng) for rng in rngs],
        "wrong text": [
            [other._replace(prefix=unrelated_text), *(each._replace(is_in_text=False) for each in sentences)]
        ],
    }
    for name, trials in conditions.items():
        counts = sum((benchmark.score(trial, benchmark.align(trial)) for trial in trials), Counter[str]())
        print(f"{name}: {format_counts(counts)}", flush=True)


def measure_scaling(benchmark: Benchmark, sentences: list[Sentence], other: Sentence, hours: float) -> None:
    rng, tiled = np.random.default_rng(0), list[Sentence]()
    while (duration_s := sum(len(each.log_probs) for each in tiled) * benchmark.frame_s) < hours * 3600:
        tiled += benchmark.permute_letters(add_defects(sentences, other, rng), rng)
    while duration_s > hours * 3600:
        duration_s -= len(tiled.pop().log_probs) * benchmark.frame_s
    start_s = time.process_time()
    segments = benchmark.align(tiled)
    cpu_s = time.process_time() - start_s
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    counts = benchmark.score(tiled, segments)
    print(f"{hours:g} h: {cpu_s:.1f} s of CPU; peak RSS {peak_mb:.0f} MB; {format_counts(counts)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("bulletin", type=Path)
    parser.add_argument("other_speech")
    parser.add_argument("cache", type=Path)
    parser.add_argument("--language", required=True)
    parser.add_argument("--model-language")
    parser.add_argument("--part", choices=("dev", "test", "all"), default="all")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--hours", type=float, nargs="+", help="measure scaling instead; needs a filled CACHE")
    args = parser.parse_args()
    benchmark, sentences, other = load_sentences(args)
    for hours in sorted(args.hours or ()):
        measure_scaling(benchmark, sentences, other, hours)
    if args.hours:
        return
    dev, test = sentences[: len(sentences) // 3], sentences[len(sentences) // 3 :]
    # Sentences of the other part serve as unspoken text; for all, they are spoken, so their words are shuffled.
    rng = np.random.default_rng(0)
    words = rng.permutation([word for sentence in sentences for word in sentence.words])
    shuffled = [other._replace(words=group.tolist()) for group in np.array_split(words, len(sentences))]
    selected, unspoken = {"dev": (dev, test), "test": (test, dev), "all": (sentences, shuffled)}[args.part]
    hypotheses = [" ".join(benchmark.create_other_speech(each.log_probs).words) for each in selected]
    errors = np.sum(list(map(count_errors, (" ".join(each.words) for each in selected), hypotheses)), axis=0)
    rates = dict(zip(METRICS, compute_error_rates(errors), strict=True))
    print(f"The model's WER: {rates['wer']:.1f}; CER: {rates['cer']:.1f}")
    measure_accuracy(benchmark, selected, unspoken, other, args.seeds)


if __name__ == "__main__":
    main()
