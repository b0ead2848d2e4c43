"""Times `dondo audit` on synthetic corpora of growing size: `python -m benchmarks.audit_scale DIRECTORY`.

Each row is a different quarter of a second of noise, so that every one is really decoded and none is a duplicate.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np

from benchmarks.recordings import run_dondo_json, write_audio
from dondo.audio.decoding import SAMPLE_RATE
from dondo.data.utterance import SPLITS
from dondo.files import write_json_lines

ROW_S = 0.25
ROWS_PER_FILE = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="needs 8 GB for a million rows")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    for file_index in range(-(-max(args.rows) // ROWS_PER_FILE)):
        if not (path := args.directory / f"{file_index}.wav").exists():
            size = int(ROWS_PER_FILE * ROW_S * SAMPLE_RATE)
            write_audio(path, np.random.default_rng(file_index).standard_normal(size, np.float32) / 10)
    for row_count in sorted(args.rows):
        manifest = args.directory / f"rows-{row_count}.jsonl"
        rows = (
            {
                "audio": f"{row // ROWS_PER_FILE}.wav",
                "offset": row % ROWS_PER_FILE * ROW_S,
                "duration": ROW_S,
                "text": "".join(chr(ord("a") + row // 26**digit_index % 26) for digit_index in range(3)),
                "language": "swh",
                "speaker": f"speaker-{row // 500}",
                "split": SPLITS[max(0, row // 500 % 20 - 17)],
            }
            for row in range(row_count)
        )
        write_json_lines(manifest, rows)
        start = time.perf_counter()
        report = run_dondo_json("audit", manifest)
        seconds, peak_gb = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        audio_gb = report["hours"] * 3600 * SAMPLE_RATE * 4 / 2**30
        print(
            f"{row_count} rows, {report['kept']} kept: {seconds:.0f} s, {peak_gb:.2f} GB for {audio_gb:.1f} GB of audio"
        )


if __name__ == "__main__":
    main()
