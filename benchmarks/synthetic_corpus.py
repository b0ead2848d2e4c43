"""A corpus of any size for timing: shuffled segments of the demo's synthetic speech, with random words as text."""

from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.recordings import write_audio
from dondo.audio.decoding import SAMPLE_RATE, Waveform, decode_audio
from dondo.files import write_json_lines
from dondo.resources import get_cpu_count

SAMPLE = Path(__file__).parents[1] / "dondo" / "sample" / "train.opus"
SEGMENT_SAMPLES = SAMPLE_RATE // 4
WORDS_PER_S = 2


def draw_durations(total_s: float) -> list[float]:
    """Like read speech: from 2 to 30 s, with a median of 7 s."""
    durations = np.random.default_rng(0).lognormal(2, 0.6, int(total_s / 2) + 1).clip(2, 30).round(2)
    return durations[: durations.cumsum().searchsorted(total_s) + 1].tolist()


def write_corpus(directory: Path, durations: list[float]) -> Path:
    """Write one FLAC file per duration, and return the manifest."""
    directory.mkdir(parents=True)
    with ProcessPoolExecutor(get_cpu_count()) as pool:
        rows = pool.map(partial(_write_row, directory), range(len(durations)), durations, chunksize=16)
        write_json_lines(manifest := directory / "manifest.jsonl", rows)
    return manifest


@cache
def _load_speech() -> Waveform:
    return decode_audio(SAMPLE, SAMPLE, 0, 60).samples


def _write_row(directory: Path, index: int, duration_s: float) -> dict[str, Any]:
    rng, speech, sample_count = np.random.default_rng(index), _load_speech(), round(duration_s * SAMPLE_RATE)
    starts = rng.integers(len(speech) - SEGMENT_SAMPLES, size=sample_count // SEGMENT_SAMPLES + 1)
    samples = np.concatenate([speech[start : start + SEGMENT_SAMPLES] for start in starts])[:sample_count]
    write_audio(directory / (name := f"{index}.flac"), 0.8 * samples)
    letters = rng.choice(list("abcdefghijklmnoprstuvwyz"), (round(WORDS_PER_S * duration_s), 4))
    return {"audio_filepath": name, "text": " ".join(map("".join, letters)), "language": "swh"}
