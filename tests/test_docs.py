"""The manual: its Python example, its links, and the recipe keys that it names."""

import re
import shutil

import pytest
from helpers import ROOT

import dondo
from benchmarks.recordings import write_audio
from dondo.data.readers import read_corpus
from dondo.training.recipe.schema import Stage

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "model_cards" / "README.md"]


def read_page(path):
    return path.read_text(encoding="utf-8")


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", read_page(path), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_readme_example_trains_evaluates_and_transcribes(base, corpus, tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", read_page(ROOT / "README.md"), re.S)
    assert len(example.splitlines()) <= 10
    monkeypatch.chdir(tmp_path)
    # A local directory takes precedence over the Hub id, so the example runs unchanged on the tiny encoder.
    shutil.copytree(base, "facebook/w2v-bert-2.0")
    shutil.copytree(corpus, "corpus")
    write_audio(tmp_path / "call.m4a", read_corpus([corpus / "test.jsonl"])[0].decode().samples)
    monkeypatch.setattr(Stage, "get_step_count", lambda *_: 2)  # The default schedule has 700 steps or more.
    exec(example, namespace := {})
    result, report = namespace["result"], namespace["report"]
    assert result.finished
    assert [stage.name for stage in result.stages] == [stage.name for stage in namespace["recipe"].stages]
    assert len(report.rows) == len(report.streaming[1120].scores.rows) == 6
    dev_line, test_line, transcript = capsys.readouterr().out.splitlines()
    assert dev_line == f"Dev WER {result.wer:.1f}"
    assert test_line.startswith(f"Test WER {report.wer:.1f}")
    assert transcript == dondo.Recognizer.from_pretrained("runs/mine").transcribe("call.m4a", "swh").text


def test_relative_links_resolve():
    broken_links = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_page(page)):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in list_anchors(path)):
                broken_links.append(f"{page.name}: {target}#{anchor}")
    assert broken_links == []


def test_training_arguments_table_names_existing_recipe_keys():
    table = read_page(ROOT / "docs" / "recipes.md").partition("## From `TrainingArguments`")[2]
    keys = {key for row in re.findall(r"^\|.*?\|(.*?)\|", table, re.M) for key in re.findall(r"`(.*?)`", row)}
    assert "batch.seconds" in keys
    assert keys <= set(re.findall(r"^\| `(.*?)`", read_page(ROOT / "docs" / "recipe-keys.md"), re.M))


@pytest.mark.parametrize("name", dondo.__all__)
def test_public_name_is_in_the_api_reference(name):
    assert getattr(dondo, name)
    assert name in read_page(ROOT / "docs" / "python-api.md")
