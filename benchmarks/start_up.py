"""Start-up time of training on a large prepared corpus: `python -m benchmarks.start_up --hours 3000`.

Preparing that much real audio would take days. So a few clips are listed repeatedly under different text,
and the index is given a different fingerprint for each row, as different recordings would have.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.recordings import write_audio
from benchmarks.timing import measure_command
from dondo.artifacts.fingerprints import FINGERPRINT_BYTES
from dondo.artifacts.prepared_corpus import PREPARED_FILE, PREPARED_FORMAT
from dondo.audio.decoding import SAMPLE_RATE, decode_audio
from dondo.data.audio_info import inspect_audio
from dondo.data.index import write_index
from dondo.data.utterance import Utterance
from dondo.files import write_json, write_json_lines
from dondo.text.policy import load_policy

SAMPLE = Path(__file__).parents[1] / "dondo" / "sample"
CLIPS_S = (4, 6, 8, 10, 12, 20)
HELD_OUT_ROW_COUNT = 2000
# `dondo train`, until its first batch is passed to the model.
FIRST_STEP = """
import os, sys
from dondo.cli import main
from dondo.training.trainer import CtcTrainer
CtcTrainer.compute_loss = lambda *_, **__: os._exit(0)
main(["train", *sys.argv[1:]])
"""


def write_corpus(directory: Path, hours: float) -> int:
    rng, words = np.random.default_rng(0), (SAMPLE / "swh.txt").read_text(encoding="utf-8").lower().split()
    words = [word for word in words if word.isalpha()]
    speech = decode_audio(SAMPLE / "train.opus", "the sample", 0, max(CLIPS_S)).samples
    paths = [str(write_audio(directory / f"{length}.wav", speech[: length * SAMPLE_RATE])) for length in CLIPS_S]
    audio_infos = [inspect_audio(Utterance("", path)) for path in paths]
    sizes = {"train": round(hours * 3600 / np.mean(CLIPS_S)), "dev": HELD_OUT_ROW_COUNT, "test": HELD_OUT_ROW_COUNT}
    row_infos = []
    for split, size in sizes.items():
        clips = rng.integers(len(paths), size=size).tolist()
        row_infos += [audio_infos[clip]._replace(fingerprint=rng.bytes(FINGERPRINT_BYTES).hex()) for clip in clips]
        rows = (
            {
                "id": f"{split}-{row_index}",
                "audio_filepath": paths[clip],
                "duration": CLIPS_S[clip],
                "text": " ".join(
                    words[index] for index in rng.integers(len(words), size=3 * CLIPS_S[clip] // 2).tolist()
                ),
                "language": ("swh", "kik", "luo")[row_index % 3],
                "speaker": f"{split}-{row_index % 997}",
            }
            for row_index, clip in enumerate(clips)
        )
        write_json_lines(directory / f"{split}.jsonl", rows)
    write_json(directory / PREPARED_FILE, {"format": PREPARED_FORMAT, "finished": True, "settings": {"sources": []}})
    write_index(directory, row_infos, load_policy())
    return sizes["train"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=3000)
    parser.add_argument("--corpus", type=Path, help="a directory in which to keep the corpus for another run")
    parser.add_argument("overrides", nargs="*", default=["batch.seconds=20"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if not ((corpus := args.corpus or Path(temporary_directory, "corpus")) / PREPARED_FILE).exists():
            corpus.mkdir(exist_ok=True)
            print(f"{write_corpus(corpus, args.hours)} training rows.")
        command = [
            sys.executable,
            "-c",
            FIRST_STEP,
            f"data.train={corpus}",
            f"output={temporary_directory}/run",
            *args.overrides,
        ]
        usage = measure_command(command)
        print(f"The first step began after {usage.seconds:.0f} s, in {usage.megabytes / 1000:.1f} GB.")


if __name__ == "__main__":
    main()
