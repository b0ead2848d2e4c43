"""Times each command and the Python interface, on an input and on ten times it: `python -m benchmarks.commands CORPUS`.

The model has two layers, so that what is spent outside it shows. Times include start-up.
"""

import argparse
import contextlib
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import accumulate, cycle, islice
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np

from benchmarks.recordings import write_audio
from benchmarks.serving import run_server
from benchmarks.timing import measure_command
from dondo.data.readers import ReadOptions, read_corpus, select_split
from dondo.data.utterance import Utterance
from dondo.files import write_json_lines, write_text

TEXT_LINE_COUNT = 10_000  # Of text, at the smaller size.
RECIPE = """
data: {train: corpus}
model: {layers: 2, frozen_layers: 1}
batch: {seconds: 16}
gradient_checkpointing: false
stages: [{name: main, streaming: true, learning_rate: 4e-4, evaluations: 1}]
"""
STUDY = "{extends: recipe.yaml, study: {seeds: 0, arms: {one: {}, twin: {}}}}"
PYTHON = "import dondo, numpy; asr, audio = dondo.Recognizer.from_pretrained('export'), numpy.load('long.npy')\n"
COMMANDS = {
    "--help": "--help",
    "recipes": "recipes",
    "normalize": "normalize < text.txt",
    "audit": "audit corpus --html audit.html",
    "prepare": "prepare corpus -o prepared",
    "train": "train recipe.yaml output=run",
    "eval": "eval run corpus --split train -o rows.jsonl --html report.html",
    "score": "score corpus rows.jsonl --split train",
    "transcribe": "transcribe run long.wav -o long.srt",
    "lm": "lm text.txt --model run -o words.arpa",
    "export": "export run -o export",
    "transcribe, an export": "transcribe export long.wav --lm words.arpa",
    "eval, an export at 320 ms": "eval export corpus --split train --chunk-ms 320",
    "publish --dry-run": "publish run owner/name --dry-run",
    "ablate, two equal arms": "ablate study.yaml output=study",
}
PROGRAMS = {
    "Recognizer.transcribe": "asr.transcribe(audio)",
    "Stream.accept, 20 ms packets": "s = asr.stream()\nfor at in range(0, len(audio), 320): s.accept(audio[at:at+320])",
}


def write_inputs(rows: Sequence[Utterance], seconds: float, lines: int) -> None:
    row_count = sum(total <= seconds for total in accumulate(row.get_expected_duration_s() for row in rows))
    Path("corpus").mkdir()
    for split, part in (("train", rows[:row_count]), ("dev", rows[-2:])):
        records = (
            {"audio": str(write_audio(Path("corpus", f"{split}-{index}.flac").absolute(), row.decode().samples))}
            | {"text": row.text, "language": row.language}
            for index, row in enumerate(part)
        )
        write_json_lines(Path("corpus", f"{split}.jsonl"), records)
    np.save("long.npy", concatenated := np.concatenate([row.decode().samples for row in rows[:row_count]]))
    write_audio(Path("long.wav"), concatenated)
    rng, sentences = np.random.default_rng(0), islice(cycle(row.text or "" for row in rows), lines)
    write_text(Path("text.txt"), "\n".join(" ".join(rng.permutation(item.split())) for item in sentences))
    write_text(Path("recipe.yaml"), RECIPE)
    write_text(Path("study.yaml"), STUDY)


def time_upload() -> str:
    """From the start to the answer to one upload."""
    started_at, head = (
        time.perf_counter(),
        b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n',
    )
    with run_server(Path("server.log"), "export") as server:
        headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "multipart/form-data; boundary=edge"}
        body = head + Path("long.wav").read_bytes() + b"\r\n--edge--\r\n"
        urlopen(Request(f"{server.url}/v1/audio/transcriptions", body, headers)).read()
        return f"{time.perf_counter() - started_at:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--language", default="hau")
    parser.add_argument("--minutes", type=float, default=1, help="of audio, at the smaller size")
    args = parser.parse_args()
    rows = select_split(read_corpus([args.corpus], ReadOptions(languages=[args.language])), "train", args.corpus)
    python = shlex.quote(sys.executable)
    lines = {name: f"{python} -m dondo {command}" for name, command in COMMANDS.items()}
    lines |= {name: f"{python} -c {shlex.quote(PYTHON + code)}" for name, code in PROGRAMS.items()}
    cells: dict[str, list[str]] = {name: [] for name in (*lines, "serve, to an upload's answer")}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            write_inputs(rows, 60 * args.minutes * scale, TEXT_LINE_COUNT * scale)
            for name, results in cells.items():
                usage = measure_command(["sh", "-c", lines[name]]) if name in lines else None
                results.append(f"{usage.seconds:.1f} s, {usage.megabytes:.0f} MB" if usage else time_upload())
                print(name, results[-1], file=sys.stderr)
    print(f"| Command | {args.minutes:g} min, {TEXT_LINE_COUNT} lines | Ten times that |\n|---|--:|--:|")
    print(*(f"| {' | '.join([name, *results])} |" for name, results in cells.items()), sep="\n")


if __name__ == "__main__":
    main()
