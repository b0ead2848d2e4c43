"""Concatenates held-out clips to 60-90 s, segments them with `dondo prepare`, and counts correctly assigned words.

python -m benchmarks.cutting MODEL CORPUS DIRECTORY [--split test] [--language swh]

A word is correct if its segment was kept and contains its audio. If a segment contains the whole clip, that is exact.
If a boundary falls inside a clip, the word's time comes from decoding that clip alone, and a word that is not
recognised there gets a time interpolated from its neighbours.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import jiwer
import numpy as np

from benchmarks.recordings import run_dondo_json, write_audio
from dondo import Recognizer, Transcript, normalize
from dondo.audio.decoding import SAMPLE_RATE
from dondo.data.readers import ReadOptions, read_corpus, select_split
from dondo.files import read_text, write_json_lines


def estimate_word_times(text: str, transcript: Transcript, duration_s: float) -> np.ndarray:
    """The middle of each word of `text` within its clip."""
    word_indices, times = [-1], [0.0]
    for chunk in jiwer.process_words(text, transcript.text).alignments[0]:
        if chunk.type in ("equal", "substitute"):
            word_indices += range(chunk.ref_start_idx, chunk.ref_end_idx)
            times += [
                (word.start_s + word.end_s) / 2 for word in transcript.words[chunk.hyp_start_idx : chunk.hyp_end_idx]
            ]
    count = len(text.split())
    return np.interp(range(count), [*word_indices, count], [*times, duration_s])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--language", action="append", default=[])
    args = parser.parse_args()
    recognizer = Recognizer.from_pretrained(args.model, precision="auto")
    speakers = defaultdict(list)
    for row in select_split(read_corpus([args.corpus], ReadOptions(languages=args.language)), args.split, args.corpus):
        speakers[row.language, row.speaker].append(row)

    args.directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    concatenated_rows: list[dict[str, str]] = []
    word_times_by_id = {}
    for (language, _), rows in speakers.items():
        clips, texts, times, length_s, target_s = [], [], [], 0.0, rng.uniform(60, 75)
        for row in rows:
            clips.append(clip := row.decode().samples)
            texts.append(text := normalize(row.text or "", language))
            times.append(
                length_s + estimate_word_times(text, recognizer.transcribe(clip, language), len(clip) / SAMPLE_RATE)
            )
            if (length_s := length_s + len(clip) / SAMPLE_RATE) >= target_s:
                name = write_audio(args.directory / f"{len(concatenated_rows)}.flac", np.concatenate(clips)).name
                concatenated_rows.append({"id": name, "audio": name, "text": " ".join(texts), "language": language})
                word_times_by_id[name] = np.concatenate(times)
                print(f"{name}: {language}, {length_s:.0f} s")
                clips, texts, times, length_s, target_s = [], [], [], 0.0, rng.uniform(60, 75)
    # `prepare` segments only training rows.
    manifest, output = args.directory / "train.jsonl", args.directory / "prepared"
    write_json_lines(manifest, concatenated_rows)
    options = ("--model", args.model, "--keep", "digits", "--dev-share", "0", "--test-share", "0")
    print(run_dondo_json("prepare", manifest, "-o", output, *options)["pieces"])

    def read_lines(name: str) -> list[dict]:
        return [json.loads(line) for line in read_text(output / name).split("\n") if line]

    kept = {segment["id"]: segment for segment in read_lines("train.jsonl")}
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3, int))
    for entry in read_lines("ledger.jsonl"):
        remaining, correct_count, dropped_count = word_times_by_id[entry["id"]], 0, 0
        for segment in entry.get("pieces", ()):
            segment_times, remaining = np.split(remaining, [len(segment["text"].split())])
            if span := kept.get(segment["id"]):
                correct_count += int(
                    ((segment_times >= span["offset"]) & (segment_times <= span["offset"] + span["duration"])).sum()
                )
            else:
                dropped_count += len(segment_times)
        for group in (entry["language"], "all"):
            counts[group] += (correct_count, dropped_count + len(remaining), len(word_times_by_id[entry["id"]]))
    for group, (correct_count, dropped_count, word_count) in counts.items():
        print(
            f"{group}: {correct_count} of {word_count} words in the correct segment "
            f"({correct_count / word_count:.2%}); {dropped_count} in dropped segments"
        )


if __name__ == "__main__":
    main()
