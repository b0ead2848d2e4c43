"""The `cased` policy in streams, the audit and the model card."""

import shutil
from dataclasses import replace

import pytest
from helpers import write_lines
from tones import LateToneModel, build_tone_recognizer

from dondo import Recognizer
from dondo.text.policy import load_policy


@pytest.mark.parametrize("hotwords", [(), ["ab"]])
def test_stream_attaches_a_mark_that_follows_a_pause(hotwords):
    info = build_tone_recognizer().info
    info = replace(info, vocabulary=info.vocabulary.rename_tokens({"c": "A", "d": "."}), rules=load_policy("cased"))
    recognizer = Recognizer(LateToneModel(), info, vad=False)
    stream = recognizer.stream(hotwords=hotwords)
    stream.accept(LateToneModel.synthesize(0.3, "cb", 0.7, "d", 2, "ab", "d", 0.3))
    stream.finish()
    assert [final.text for final in stream.finals] == ["Ab.", "ab."]


def test_audit_finds_a_test_sentence_that_differs_only_in_formatting(cli, own_corpus, train_rows):
    rows = [train_rows[0] | {"text": '"Habari, Amina?"'}, train_rows[1] | {"text": "habari amina", "split": "test"}]
    manifest = write_lines(own_corpus / "rows.jsonl", [{"split": "train"} | row | {"language": "swh"} for row in rows])
    assert cli("audit", manifest, "--policy", "cased", "--json").json()["findings"]["text_overlap"]["rows"] == 1


def test_card_has_the_cased_and_the_standard_scores(cli, run, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("evaluations"))
    cli("eval", "run", corpus, "--policy", "cased", "-l", "swh")
    cli("publish", "run", "owner/name", "--dry-run")
    card = (tmp_path / "name" / "README.md").read_text("utf-8")
    assert "| offline, text policy cased-2 |" in card
    assert "| offline |" in card
