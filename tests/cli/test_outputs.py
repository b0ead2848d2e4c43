"""No command destroys a file that it did not write."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import read_lines, write_lines


@pytest.fixture
def clip(corpus):
    return corpus / "audio" / "test-0.wav"


def test_training_keeps_the_users_files_in_its_directories(train, tmp_path):
    user_files = [tmp_path / "run" / name for name in (".cache/huggingface/model.bin", ".cache/probes/notes.json")]
    for file in user_files:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    run = train("model.frozen_layers=1")
    assert sorted(path for path in (run / ".cache").rglob("*") if path.is_file()) == user_files
    (run / "checkpoints" / "main" / "checkpoint-2-copy").mkdir(parents=True)
    assert (train("model.frozen_layers=1") / "checkpoints" / "main" / "checkpoint-2-copy").exists()


@pytest.mark.parametrize("command", ["transcribe", "eval", "score", "audit", "lm"])
def test_only_an_unchanged_output_is_replaced(cli, baseline_checkpoint, corpus, clip, tmp_path, command):
    hypotheses = write_lines(tmp_path / "h.jsonl", [{"text": "neno"}] * 6)
    inputs = {
        "transcribe": [baseline_checkpoint, clip],
        "eval": [baseline_checkpoint, corpus],
        "score": [corpus, hypotheses],
    }
    arguments = [command, *inputs.get(command, [corpus]), "-o", output := tmp_path / "output.txt"]
    cli(*arguments)
    cli(*arguments)
    written = output.read_bytes()
    output.write_bytes(written + b"corrected")
    cli(*arguments, error="was edited or was not written by dondo")
    assert output.read_bytes().endswith(b"corrected")
    cli(*arguments, "--overwrite")
    assert output.read_bytes() == written


def test_corrected_subtitles_are_kept(cli, baseline_checkpoint, corpus, tmp_path):
    arguments = [
        "transcribe",
        baseline_checkpoint,
        corpus / "dev.jsonl",
        "--format",
        "srt",
        "-o",
        tmp_path / "subtitles",
    ]
    cli(*arguments)
    (corrected := sorted((tmp_path / "subtitles").rglob("*.srt"))[-1]).write_text("corrected")
    cli(*arguments, error=str(corrected))
    assert corrected.read_text() == "corrected"


def test_an_input_is_never_replaced(cli, baseline_checkpoint, own_corpus, clip, tmp_path):
    (hotwords_file := tmp_path / "words.txt").write_text("amina")
    cli(
        "transcribe",
        baseline_checkpoint,
        clip,
        "--hotwords-file",
        hotwords_file,
        "-o",
        hotwords_file,
        "--overwrite",
        error="one of the inputs",
    )
    for name in ("train.jsonl", "audio/dev-0.wav"):
        cli("lm", own_corpus, "-o", own_corpus / name, "--overwrite", error="one of the inputs")
    model = shutil.copytree(baseline_checkpoint, tmp_path / "model")
    cli("transcribe", model, clip, "-o", model / "vocab.json", "--overwrite", error="one of the inputs")
    assert (hotwords_file.read_text(), len(read_lines(own_corpus / "train.jsonl"))) == ("amina", 24)


def test_output_is_written_through_a_symlink_or_fifo(cli, baseline_checkpoint, clip, tmp_path):
    expected = cli("transcribe", baseline_checkpoint, clip).out
    (tmp_path / "target").touch(0o600)
    (tmp_path / "link").symlink_to("target")
    cli("transcribe", baseline_checkpoint, clip, "-o", tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "target").read_text(), (tmp_path / "target").stat().st_mode & 0o777) == (expected, 0o600)
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool, open(os.open(pipe, os.O_RDWR | os.O_NONBLOCK), "rb", 0) as reader:  # noqa: PTH123
        pool.submit(cli, "transcribe", baseline_checkpoint, clip, "-o", pipe).result()
        assert (pipe.is_fifo(), reader.read()) == (True, expected.encode())


def test_prepare_keeps_edited_manifests(cli, corpus, tmp_path):
    cli("prepare", corpus, "-o", tmp_path / "out")
    edited = write_lines(tmp_path / "out" / "train.jsonl", read_lines(tmp_path / "out" / "train.jsonl")[1:])
    cli("prepare", corpus, "-o", tmp_path / "out", error="were edited")
    assert len(read_lines(edited)) == 23
