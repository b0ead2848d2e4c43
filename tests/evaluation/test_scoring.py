"""`dondo score` and `dondo eval`: error rates, intervals, and rows that cannot be scored."""

import json
import shutil

import jiwer
import numpy as np
import pytest
from helpers import load_weights, read_lines, write_lines
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from dondo.data.utterance import Utterance
from dondo.evaluation.metrics import count_errors
from dondo.evaluation.report import Report, ScoredRow
from dondo.text.policy import load_policy

SENTENCES = st.lists(st.text("abũ", min_size=1, max_size=4), max_size=6).map(" ".join)
ROWS = [
    {"id": "a", "audio": "clips/a.wav", "text": "Maa ya ng’ombe.", "language": "swh"},
    {"id": "b", "audio": "clips/b.wav", "text": "moja mbili tatu", "language": "swh"},
    {"id": "c", "audio": "clips/c.wav", "text": "Mbũri ĩno", "language": "kik"},
]
HYPOTHESES = ["ma ya ng'ombe", "mojambili tatu", "MBŪRI īno"]


@pytest.fixture
def score(cli, tmp_path):
    def run_score(name, content, *options, rows=ROWS, error=None):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return cli(
            "score", write_lines(tmp_path / "data.jsonl", rows), tmp_path / name, "--json", *options, error=error
        )

    return run_score


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("h.txt", "\n".join(HYPOTHESES) + "\n"),
        ("h.txt", "\n \n".join(HYPOTHESES) + "\n\n\n"),
        ("h.txt", "c {2}\na {0}\nb {1}".format(*HYPOTHESES)),
        ("h.csv", "ID,Target\nb,{1}\na,{0}\nc,{2}".format(*HYPOTHESES)),
        ("h.tsv", "audio\ttext\nx\\clips\\b.wav\t{1}\na.wav\t{0}\nc\t{2}".format(*HYPOTHESES)),
        (
            "h.jsonl",
            "\n".join(json.dumps(row | {"pred_text": text}) for row, text in zip(ROWS, HYPOTHESES, strict=True)),
        ),
    ],
)
def test_error_rates_match_precomputed_values(score, name, content):
    report = score(name, content).json()
    rates = {key: report[key] for key in ("wer", "cer", "ns_cer")}
    assert rates == pytest.approx({"wer": 300 / 8, "cer": 200 / 38, "ns_cer": 100 / 33}, abs=1e-3)
    assert (report["languages"]["swh"]["wer"], report["languages"]["kik"]["wer"], report["macro"]["wer"]) == (50, 0, 25)
    assert report["policy"] == "standard-3"


@given(SENTENCES, SENTENCES)
def test_error_counts_satisfy_edit_distance_properties(first, second):
    forward, backward = count_errors(first, second), count_errors(second, first)
    assert forward[:, 1].tolist() == [len(first.split()), len(first), len(first.replace(" ", ""))]
    assert forward[:, 0].tolist() == backward[:, 0].tolist()
    assert (forward[0, 0] == 0) == (first == second)
    assert not first or forward[0, 0] / forward[0, 1] == pytest.approx(jiwer.wer(first, second))


def test_bootstrap_intervals_match_the_binomial_and_are_deterministic():
    rows = [
        ScoredRow.from_utterance(Utterance("", "", "a", "swh"), "a" if index % 4 else "b", load_policy())
        for index in range(400)
    ]
    intervals = Report.from_rows(rows, "").pooled.compute_intervals()
    margin = 196 * np.sqrt(0.25 * 0.75 / 400)
    assert intervals["wer"] == pytest.approx([25 - margin, 25 + margin], abs=0.6)
    assert intervals == Report.from_rows(rows, "").pooled.compute_intervals()


def test_failed_and_excluded_rows_are_reported(score):
    rows = [*ROWS[:2], {"id": "c", "audio": "c.wav", "text": None}, {"id": "d", "audio": "d.wav", "text": "[noise]"}]
    result = score("h.csv", "id,text\na,maa ya ng'ombe\nc,x\nd,neno", rows=rows, error="1 rows were scored as empty")
    report = result.json()
    assert (report["rows"], report["wer"]) == (3, pytest.approx(400 / 6, abs=1e-3))
    assert ([row["id"] for row in report["failed"]], [row["id"] for row in report["left_out"]]) == (["b"], ["c"])
    assert "Excluded from the scores: 1 rows" in result.err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("h.txt", "one\ntwo", "2 hypotheses for 3 rows"),
        ("h.csv", "id,text\nz,x", "'z' matches no row"),
        ("h.csv", "id,text\na,x\na,y", "two hypotheses for 'a'"),
        ("h.csv", "id,guess\na,x", "no hypothesis"),
    ],
)
def test_unmatched_hypotheses_are_rejected(score, name, content, message):
    score(name, content, error=message)


def test_rows_excluded_by_the_text_policy_are_listed(score):
    rows = [
        {"audio": f"{index}.wav", "text": text, "language": "kln"} for index, text in enumerate(["ko ne mi", "ko ne"])
    ]
    report = score("h.txt", "ko ne mi\nx", "--policy", "kenyan-strict", rows=rows).json()
    assert (report["policy"], report["wer"]) == ("kenyan-strict-3", 0)
    assert report["left_out"] == [{"id": "1.wav", "reason": "kenyan-strict-3: under 3 words"}]


def test_score_reproduces_eval_from_its_output_file(cli, run, corpus, tmp_path):
    report = cli("eval", run, corpus, "--json", "-o", tmp_path / "rows.jsonl").json()
    rows = read_lines(tmp_path / "rows.jsonl")
    assert report["wer"] == pytest.approx(100 * sum(row["word_errors"] for row in rows) / report["words"], abs=1e-3)
    assert cli("score", corpus, tmp_path / "rows.jsonl", "--json").json() == report
    swahili = cli("score", corpus, tmp_path / "rows.jsonl", "-l", "swh", "--json").json()
    assert swahili["languages"] == {"swh": report["languages"]["swh"]}


def test_eval_normalises_references_and_hypotheses_with_the_models_rules(cli, run, corpus, tmp_path):
    model = shutil.copytree(run / "model", tmp_path / "model")
    config = json.loads((model / "config.json").read_text("utf-8"))
    config["dondo"]["text_rules"] |= {"name": "old", "shared": {"folds": {"z": "abcdefghijklmnopqrstuvwxy"}}}
    (model / "config.json").write_text(json.dumps(config))
    tensors = load_weights(run)
    tensors["lm_head.bias"][json.loads((model / "vocab.json").read_text("utf-8"))["a"]] = 100
    save_file(tensors, model / "model.safetensors")
    assert cli("eval", model, corpus, "--json", "-o", tmp_path / "rows.jsonl").json()["policy"] == "old-3"
    for side in ("reference", "hypothesis"):
        assert set("".join(row[side] for row in read_lines(tmp_path / "rows.jsonl"))) - set(" '") == {"z"}


def test_eval_counts_unreadable_audio_and_does_not_overwrite_inputs(cli, run, own_corpus):
    (own_corpus / "audio" / "test-1.wav").unlink()
    assert cli("eval", run, own_corpus, "--json", error="test-1.wav does not exist").json()["rows"] == 6
    cli("eval", run, own_corpus, "-o", own_corpus / "train.jsonl", error="one of the inputs")
