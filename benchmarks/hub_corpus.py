"""Serves a corpus as Parquet shards from the tests' loopback Hub, and measures downloads, disk use and offline reruns.

PYTHONPATH=tests python -m benchmarks.hub_corpus CORPUS DIRECTORY --language swh
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pytest
from helpers import save_baseline_checkpoint  # type: ignore[import-not-found]
from mock_hub import connect_clients, serve_mock_hub  # type: ignore[import-not-found]

from benchmarks.layout_writers import build_audio_cell, write_parquet
from dondo.cli import app
from dondo.data.readers import ReadOptions, read_corpus

SHARD_COUNTS = {"train": 50, "dev": 10, "test": 10}
STAGES = "stages=[{name: main, learning_rate: 1e-4, steps: 2, evaluations: 1}]"


def measure_bytes(*directories: Path) -> int:
    """Excluding models, whose size does not depend on the corpus."""
    paths = (path for directory in directories for path in directory.rglob("*") if not path.is_dir())
    return sum(path.lstat().st_size for path in paths if "models--" not in str(path) and path.suffix != ".safetensors")


def run_commands(commands: list[Any]) -> None:
    for command in commands:
        with redirect_stdout(sys.stderr):
            app(list(map(str, command)), standalone_mode=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="with one file for each row")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--language", required=True)
    args = parser.parse_args()
    rows, output = read_corpus([args.corpus], ReadOptions(languages=[args.language])), args.directory / "output"
    with serve_mock_hub(args.directory) as hub:
        for split, count in SHARD_COUNTS.items():
            part = [row for row in rows if row.split == split]
            for index in range(count):
                records = [
                    {"audio": build_audio_cell(row), "text": row.text, "language": row.language}
                    for row in part[index * len(part) // count : (index + 1) * len(part) // count]
                ]
                write_parquet(hub.root / f"speech/data/{split}-{index:05d}-of-{count:05d}.parquet", records)
        (hub.root / "model").mkdir()
        save_baseline_checkpoint(hub.root / "model")
        sizes = {path.name: path.stat().st_size for path in hub.root.rglob("*.parquet")}
        home = Path(hub.environment["HF_HOME"])

        prepare = ["prepare", "org/speech", "-o", output / "prepared"]
        train = ["train", "model.base=org/model", f"data.train={output / 'prepared'}", "batch.seconds=20", STAGES]
        tenth_h = sum(row.get_expected_duration_s() for row in rows if row.split == "train") / 36_000
        evaluate = ["eval", "org/model", "org/speech", "--no-vad"]
        connect_clients(hub, pytest.MonkeyPatch())
        scenarios: dict[str, list[Any]] = {
            "eval --split test": [evaluate],
            "prepare a tenth": [[*prepare, "--max-hours", tenth_h]],
            "prepare and train": [prepare, [*train, f"output={output / 'run'}"]],
        }
        for name, commands in scenarios.items():
            hub.fetched = []
            for directory in (home, output):
                shutil.rmtree(directory, ignore_errors=True)
            run_commands(commands)
            shards = [name for name in hub.fetched if name in sizes]
            size = sum(sizes[name] for name in shards)
            figures = {
                "shards": Counter(name.partition("-")[0] for name in shards),
                "download_mb": round(size / 1e6, 2),
                "of_corpus": round(size / sum(sizes.values()), 3),
                "disk_per_download": round(measure_bytes(home, output) / size, 3),
            }
            print(json.dumps({"scenario": name} | figures), flush=True)
    offline_commands = json.dumps([evaluate, prepare, [*train, f"output={output / 'offline'}"]], default=str)
    code = f"from benchmarks.hub_corpus import run_commands; run_commands({offline_commands})"
    process = subprocess.run([sys.executable, "-c", code], env=os.environ | hub.environment | {"HF_HUB_OFFLINE": "1"})
    print(json.dumps({"scenario": "eval, prepare and train offline", "exit_status": process.returncode}))


if __name__ == "__main__":
    main()
