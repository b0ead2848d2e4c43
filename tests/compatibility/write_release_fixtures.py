"""Writes one artifact of each stored format, and the results that they give, with the code of release 584de0f.

Usage: python write_release_fixtures.py RECIPE CORPUS, in the output directory, with that release on PYTHONPATH.
The names imported from dondo are that release's.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np

import dondo
from dondo.cli import main
from dondo.training.trainer import CtcTrainer

INTERRUPTED_STEP = 4


def run_command(*arguments):
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as system_exit:
        assert not system_exit.code, arguments


def save_stdout(path, *arguments):
    with Path(path).open("w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
        run_command(*arguments)


def train_until_sigterm(*arguments):
    compute_loss, step_count = CtcTrainer.compute_loss, 0

    def count_step(*args, **kwargs):
        nonlocal step_count
        if (step_count := step_count + 1) == INTERRUPTED_STEP:
            os.kill(os.getpid(), signal.SIGTERM)
        return compute_loss(*args, **kwargs)

    CtcTrainer.compute_loss = count_step
    run_command("train", *arguments)
    CtcTrainer.compute_loss = compute_loss


def write_fixtures(recipe, corpus):
    run_command("prepare", corpus, "-o", "prepared")
    save_stdout("audit.json", "audit", "prepared", "--json")
    settings = [recipe, f"data.train={Path('prepared').absolute()}"]
    run_command("train", *settings, "output=finished")
    train_until_sigterm(*settings, "output=interrupted")
    shutil.copytree("finished/model", "checkpoint")
    run_command("export", "finished", "-o", "export")
    run_command("lm", "prepared", "--model", "finished", "--language", "swh", "-o", "swh.arpa")

    clip = corpus / "audio" / "test-0.wav"
    for name in ("checkpoint", "finished", "interrupted", "export"):
        recognizer = dondo.Recognizer.from_pretrained(name)
        np.save(f"{name}.npy", recognizer.log_probs(clip, "swh"))
        save_stdout(f"{name}.txt", "transcribe", name, clip, "--language", "swh")
    save_stdout("lm.txt", "transcribe", "finished", clip, "--language", "swh", "--lm", "swh.arpa")
    save_stdout("eval.json", "eval", "finished", "prepared", "--chunk-ms", "1120", "--json", "-o", "rows.jsonl")
    Path("origin.json").write_text(json.dumps(dondo.__file__))


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]), Path(sys.argv[2]))
