"""`dondo.evaluate`, the evaluation records that it stores, and `dondo --version`."""

import gc
import json
import logging
import os
import random
import shutil
import warnings
from importlib.metadata import version
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from helpers import read_lines, run_python

import dondo
from dondo.artifacts.evaluation import EvaluationRecord, load_evaluations
from dondo.audio.decoding import load_audio


@pytest.fixture
def run_copy(run, tmp_path):
    """A run with no evaluation records."""
    return shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))


def load_split(corpus, split):
    rows = read_lines(corpus / f"{split}.jsonl")
    audio = [{"array": load_audio(corpus / row.pop("audio_filepath")), "sampling_rate": 16_000} for row in rows]
    return datasets.Dataset.from_list([row | {"audio": value} for row, value in zip(rows, audio, strict=True)])


def get_process_settings():
    logger = logging.getLogger("dondo")
    return {
        "environment": dict(os.environ),
        "working_directory": Path.cwd(),
        "logging": (logger.level, logger.propagate, list(logger.handlers), transformers.logging.get_verbosity()),
        "warnings": list(warnings.filters),
        "gc": gc.get_threshold(),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "rng": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    }


def test_result_and_output_file_equal_those_of_the_command(cli, baseline_checkpoint, run, corpus, tmp_path):
    noise = corpus / "audio" / "train-0.wav"
    flags = ["--chunk-ms", 1120, "--noise", noise, "--snr-db", 5, "--against", run, "-o", tmp_path / "cli.jsonl"]
    expected = cli("eval", baseline_checkpoint, corpus, *flags, "--json").json()
    result = dondo.evaluate(
        baseline_checkpoint, corpus, chunk_ms=1120, noise=noise, snr_db=5, against=run, output=tmp_path / "api.jsonl"
    )
    actual = json.loads(json.dumps(result.as_json()))
    for scores in (actual, expected):
        assert scores["streaming"][0].pop("real_time_factor") > 0
    assert actual == expected
    assert read_lines(tmp_path / "api.jsonl") == read_lines(tmp_path / "cli.jsonl")

    assert isinstance(result, dondo.EvaluationResult)
    assert (result.wer, result.cer, result.ns_cer) == (expected["wer"], expected["cer"], expected["ns_cer"])
    assert [row.hypothesis for row in result.rows] == [row["hypothesis"] for row in read_lines(tmp_path / "cli.jsonl")]
    assert {code: scores.cer for code, scores in result.languages.items()} == {
        code: scores["cer"] for code, scores in expected["languages"].items()
    }
    assert result.macro.cer == expected["macro"]["cer"]
    assert result.streaming[1120].scores.pooled.cer == expected["streaming"][0]["cer"]
    assert result.noise[5].pooled.cer == expected["noise"][0]["cer"]
    assert result.difference.pooled.cer == expected["difference"]["cer"]
    assert f"wer={result.wer:.2f}" in repr(result)


def test_repeated_calls_are_silent_recorded_and_change_no_process_setting(cli, run_copy, corpus, capsys):
    cli("eval", run_copy, corpus)
    settings = get_process_settings()
    first, second = dondo.evaluate(str(run_copy), str(corpus)), dondo.evaluate(run_copy, corpus)
    assert get_process_settings() == settings
    assert capsys.readouterr().out == ""
    assert first.as_json() == second.as_json()
    by_command, *by_function = (record | {"date": None} for record in load_evaluations(run_copy))
    assert by_function == [by_command, by_command]
    assert by_command.keys() == EvaluationRecord.__annotations__.keys()
    assert (by_command["split"], by_command["training_row_count"]) == ("test", 0)


def test_dataset_and_dataset_dict_give_the_scores_of_the_corpus(baseline_checkpoint, corpus):
    splits = datasets.DatasetDict({name: load_split(corpus, name) for name in ("dev", "test")})
    expected = dondo.evaluate(baseline_checkpoint, corpus)
    assert any(row.hypothesis for row in expected.rows)
    for data in (splits, splits["test"]):
        result = dondo.evaluate(baseline_checkpoint, data)
        assert [row.hypothesis for row in result.rows] == [row.hypothesis for row in expected.rows]
        assert result.as_json() == expected.as_json()
    assert len(dondo.evaluate(baseline_checkpoint, splits, split="dev").rows) == 5


def test_training_audio_in_a_dataset_is_rejected(run, corpus):
    with pytest.raises(dondo.DondoError, match="trained on 2 of these 2 rows"):
        dondo.evaluate(run, load_split(corpus, "train").select([0, 1]))


def test_loaded_recognizer_is_scored_checked_and_recorded_like_its_path(run_copy, corpus):
    recognizer = dondo.Recognizer.from_pretrained(run_copy, vad=False)
    assert dondo.evaluate(recognizer, corpus).as_json() == dondo.evaluate(run_copy, corpus, vad=False).as_json()
    loaded, by_path = load_evaluations(run_copy)
    assert (loaded["vad"], loaded["prefix_frames"]) == (False, [recognizer.info.prefix_frames])
    assert loaded["offline"] == by_path["offline"]
    with pytest.raises(dondo.DondoError, match="trained on 24 of these 24 rows"):
        dondo.evaluate(recognizer, corpus / "train.jsonl")
    with pytest.raises(dondo.DondoError, match="cannot be changed for a loaded Recognizer"):
        dondo.evaluate(recognizer, corpus, precision="bf16")


def test_unreadable_audio_is_scored_as_empty_with_a_warning(baseline_checkpoint, own_corpus, monkeypatch):
    messages = []
    monkeypatch.setattr("dondo.evaluation.api.log.warning", lambda _, message: messages.append(message))
    (own_corpus / "audio" / "test-1.wav").unlink()
    result = dondo.evaluate(baseline_checkpoint, own_corpus)
    assert [(row.id, row.hypothesis) for row in result.failed] == [("audio/test-1.wav", "")]
    assert result.report.pooled.row_count == 6
    assert "1 rows were scored as empty hypotheses; result.failed lists them" in messages[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"chunk_ms": "320"}, "chunk_ms .* must be an integer"),
        ({"chunk_ms": 320, "streams": 0}, r"streams \(0\) is out of range"),
        ({"snr_db": 0}, "needs --noise"),
        ({"prefix": False, "prefix_frames": 0}, "contradict"),
        ({"model": None}, "model is of type NoneType"),
        ({"data": []}, "data is of type list"),
    ],
)
def test_invalid_arguments_are_rejected(baseline_checkpoint, corpus, arguments, message):
    with pytest.raises(dondo.DondoError, match=message):
        dondo.evaluate(**{"model": baseline_checkpoint, "data": corpus} | arguments)


def test_output_cannot_replace_an_input(baseline_checkpoint, own_corpus):
    with pytest.raises(dondo.DondoError, match="one of the inputs"):
        dondo.evaluate(baseline_checkpoint, own_corpus, output=str(own_corpus / "test.jsonl"), overwrite=True)


def test_record_with_a_newer_format_is_rejected(tmp_path):
    (tmp_path / "evaluations").mkdir()
    (tmp_path / "evaluations" / "1-1.json").write_text('{"format": 2}')
    with pytest.raises(dondo.DondoError, match="newer dondo"):
        load_evaluations(tmp_path)


def test_version_option_prints_the_installed_version(cli):
    assert cli("--version").out == f"dondo {version('dondo')}\n"


def test_help_and_version_import_no_numerical_library():
    code = """
import sys
from dondo.cli import app
for option in ("--help", "--version"):
    app([option], standalone_mode=False)
assert not {"numpy", "torch", "transformers", "pydantic"} & sys.modules.keys()
"""
    result = run_python("-c", code)
    assert result.returncode == 0, result.stderr
    assert "--version" in result.stdout
