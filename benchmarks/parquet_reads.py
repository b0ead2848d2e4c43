"""Compares the CPU time of shuffled clip reads from a Parquet shard, from files, and through pyarrow's row groups.

python -m benchmarks.parquet_reads CORPUS DIRECTORY
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.recordings import write_audio
from dondo.data.parquet_cells import read_row_group
from dondo.data.readers import read_corpus
from dondo.data.utterance import Utterance

ROW_COUNT = 100  # One row group, as `datasets` long wrote them for audio.


def measure_ms(function: Callable[[Any], object], items: Sequence[Any]) -> float:
    start_s = time.process_time()
    for item in random.Random(0).sample(items, len(items)):
        function(item)
    return round(1000 * (time.process_time() - start_s) / len(items), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()
    args.directory.mkdir(parents=True)
    files = [
        write_audio(args.directory / f"{index}.wav", row.decode().samples, 44_100)
        for index, row in enumerate(read_corpus([args.corpus])[:ROW_COUNT])
    ]
    print(json.dumps({"files_ms": measure_ms(Utterance.decode, [Utterance("", str(path)) for path in files])}))
    table = pa.table({"audio": [{"bytes": path.read_bytes()} for path in files], "text": ["a"] * len(files)})
    for codec in ("none", "snappy"):
        pq.write_table(table, path := args.directory / f"{codec}.parquet", compression=codec)
        figures = {
            "mb": round(path.stat().st_size / 1e6, 1),
            "indexing_ms": measure_ms(read_corpus, [[path]]),
            "in_place_ms": measure_ms(Utterance.decode, read_corpus([path])),
            "row_group_ms": measure_ms(lambda file: read_row_group(file, 0, "audio"), [pq.ParquetFile(path)] * 3),
        }
        print(json.dumps({"codec": codec} | figures))


if __name__ == "__main__":
    main()
