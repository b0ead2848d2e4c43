"""What release 584de0f stored still opens and gives the same results, and its documented commands are still valid."""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from helpers import NONZERO_GRADIENT_SEED, ROOT, load_weights, read_lines, read_record, run_python

from dondo import Recognizer
from dondo.cli import app
from dondo.training.recipe.schema import load_recipe

RELEASE = "584de0f"
# Each launcher in the release's docs, and the command that it runs.
LAUNCHERS = {
    r"dondo": "",
    r"accelerate launch .*?-m dondo": "",
    r"(python|accelerate launch) train\.py": "train",
    r"python eval\.py": "eval",
    r'sbatch .*\)"': "train",
}


@pytest.fixture(scope="module")
def release_source(tmp_path_factory):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a git clone, to check out the release")
    directory = tmp_path_factory.mktemp("release")
    archive = directory / "source.tar"
    subprocess.run(["git", "archive", RELEASE, "-o", archive], cwd=ROOT, check=True)
    subprocess.run(["tar", "-xf", archive], cwd=directory, check=True)
    return directory


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory, release_source, recipe, baseline_checkpoint, corpus):
    directory = tmp_path_factory.mktemp("fixtures")
    content = json.loads(recipe.read_text())
    # The random CTC head gives non-empty hypotheses. Dropout masks are not the same across releases.
    content["model"] = {"base": str(baseline_checkpoint), "dropout": 0, "layers": 2, "frozen_layers": 1}
    del content["augment"]  # The release has none by default, and its runs must resume without today's.
    content["seed"] = int(NONZERO_GRADIENT_SEED.removeprefix("seed="))
    for stage in content["stages"]:
        stage["learning_rate"] /= 10
    (directory / "recipe.yaml").write_text(json.dumps(content))
    script = Path(__file__).with_name("write_release_fixtures.py")
    result = run_python(script, "recipe.yaml", corpus, cwd=directory, env={"PYTHONPATH": str(release_source)})
    assert result.returncode == 0, result.stderr
    assert Path(json.loads((directory / "origin.json").read_text())).is_relative_to(release_source)
    return directory


@pytest.fixture
def fixtures(release_directory, tmp_path, monkeypatch):
    """The working directory is a copy of the release's artifacts."""
    monkeypatch.chdir(directory := shutil.copytree(release_directory, tmp_path / "fixtures"))
    return directory


def read_text(path):
    return Path(path).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["checkpoint", "finished", "interrupted", "export"])
def test_model_gives_the_same_log_probs_and_text(fixtures, cli, corpus, name):
    clip = corpus / "audio" / "test-0.wav"
    log_probs = Recognizer.from_pretrained(name, device="cpu").log_probs(clip, "swh")
    np.testing.assert_allclose(log_probs, np.load(f"{name}.npy"), atol=1e-4, rtol=0)
    assert read_text(f"{name}.txt").strip()
    assert cli("transcribe", name, clip, "--language", "swh").out == read_text(f"{name}.txt")


def test_language_model_gives_the_same_text(fixtures, cli, corpus):
    clip = corpus / "audio" / "test-0.wav"
    assert read_text("lm.txt") != read_text("finished.txt")
    assert cli("transcribe", "finished", clip, "--language", "swh", "--lm", "swh.arpa").out == read_text("lm.txt")


def test_prepared_corpus_has_the_same_rows(fixtures, cli):
    actual, expected = cli("audit", "prepared", "--json").json(), json.loads(read_text("audit.json"))
    for key in ("rows", "kept", "dropped", "hours"):
        assert actual[key] == expected[key]


def test_eval_gives_the_same_scores_and_hypotheses(fixtures, cli):
    actual = cli("eval", "finished", "prepared", "--chunk-ms", "1120", "--json", "-o", "new.jsonl").json()
    expected = json.loads(read_text("eval.json"))
    assert actual.keys() >= expected.keys()
    for key in ("wer", "cer", "ns_cer", "intervals", "rows", "words", "policy"):
        assert actual[key] == expected[key]
    assert actual["streaming"][0]["cer"] == expected["streaming"][0]["cer"]
    for row, expected_row in zip(read_lines(Path("new.jsonl")), read_lines(Path("rows.jsonl")), strict=True):
        assert row.items() >= expected_row.items()


def test_stored_evaluation_is_on_the_model_card(fixtures, cli):
    cli("publish", "finished", "owner/name", "--dry-run")
    expected, card = json.loads(read_text("eval.json")), read_text("name/README.md")
    for scores in (expected, expected["streaming"][0]):
        for language_scores in scores["languages"].values():
            assert f"{language_scores['cer']:.1f}" in card


def test_finished_run_is_not_trained_again(fixtures, release_directory, cli, microbatches):
    cli("train", "recipe.yaml", f"data.train={release_directory / 'prepared'}", "output=finished")
    assert microbatches == []
    torch.testing.assert_close(
        load_weights(Path("finished")), load_weights(release_directory / "finished"), atol=0, rtol=0
    )


def test_interrupted_run_resumes_to_the_weights_of_the_finished_run(fixtures, release_directory, cli, microbatches):
    run = Path("interrupted")
    assert not read_record(run)["finished"]
    assert "batching" not in read_record(run)
    cli("train", "recipe.yaml", f"data.train={release_directory / 'prepared'}", f"output={run}")
    assert len(microbatches) == 4  # Of eight steps.
    for stage, expected_stage in zip(read_record(run)["stages"], read_record(Path("finished"))["stages"], strict=True):
        expected_losses = [entry["loss"] for entry in expected_stage["log"]]
        assert [entry["loss"] for entry in stage["log"]] == pytest.approx(expected_losses, rel=1e-4)
    torch.testing.assert_close(load_weights(run), load_weights(Path("finished")), atol=2e-5, rtol=0)


def read_documented_commands(source):
    for page in [source / "README.md", *source.glob("docs/*.md")]:
        for block in re.findall(r"```sh\n(.*?)```", read_text(page), re.S):
            for line in block.replace("\\\n", " ").splitlines():
                command_line = line.rpartition(" | ")[2].partition(" < ")[0]
                for launcher, command in LAUNCHERS.items():
                    if match := re.match(rf"{launcher} ", command_line):
                        yield shlex.split(f"{command} {command_line[match.end() :]}", comments=True)


def test_documented_commands_have_valid_options_and_recipe_keys(release_source):
    commands, documented = typer.main.get_command(app).commands, list(read_documented_commands(release_source))
    assert len(documented) > 80
    for name, *arguments in documented:
        commands[name].make_context(name, list(arguments))
        if name == "train":
            recipe = None if "=" in arguments[0] else arguments.pop(0)
            assert load_recipe(recipe and Path(recipe), arguments).stages


def test_documented_benchmarks_exist(release_source):
    names = set(re.findall(r"python -m (benchmarks\.\w+)", read_text(release_source / "docs" / "results.md")))
    assert names
    assert [name for name in names if not importlib.util.find_spec(name)] == []
