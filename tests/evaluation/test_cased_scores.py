"""Edit counts, both scores under the `cased` policy, and the `evaluate` metric."""

import re
import shutil
import socket

import pytest
from helpers import read_lines, write_lines

import dondo
from dondo.artifacts.evaluation import load_evaluations
from dondo.evaluation import METRIC_PATH
from dondo.evaluation.leakage import read_dev_references

ROWS = [
    {"id": "a", "audio": "a.wav", "text": "Habari, Amina?", "language": "swh"},
    {"id": "b", "audio": "b.wav", "text": "Moja mbili tatu nne.", "language": "swh"},
    {"id": "c", "audio": "c.wav", "text": "Mbũri", "language": "kik"},
    {"id": "d", "audio": "d.wav", "text": " ", "language": "kik"},
]
HYPOTHESES = ["habari Amina?", "Moja tatu nna.", "Mbūri ĩno", "neno"]
SCORE_KEYS = ("wer", "cer", "ns_cer", "intervals", "macro", "languages", "word_edits", "character_edits", "policy")


@pytest.fixture
def score(cli, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", ROWS)
    hypotheses = write_lines(tmp_path / "hypotheses.jsonl", [{"hypothesis": text} for text in HYPOTHESES])
    return lambda *options, path=hypotheses: cli("score", data, path, *options)


@pytest.fixture(scope="module")
def metric(tmp_path_factory):
    import evaluate

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("The metric used the network."))
        yield evaluate.load(METRIC_PATH, cache_dir=str(tmp_path_factory.mktemp("metric")))


def select_scores(report):
    return {key: report[key] for key in SCORE_KEYS}


def test_edit_counts_are_in_the_json_the_rows_the_table_and_the_page(score, tmp_path):
    report = score("--json", "-o", tmp_path / "rows.jsonl", "--html", tmp_path / "page.html").json()
    assert report["word_edits"] == {"substitutions": 1, "deletions": 1, "insertions": 1}
    assert report["character_edits"] == {"substitutions": 1, "deletions": 6, "insertions": 4}
    assert report["languages"]["kik"]["word_edits"] == {"substitutions": 0, "deletions": 0, "insertions": 1}
    assert not {"standard", "waxal_score"} & report.keys()
    assert list(read_lines(tmp_path / "rows.jsonl")[1]["character_edits"].values()) == [1, 6, 0]
    assert re.search(r"^swh +1 +1 +0 +1 +6 +0 *$", score().out, re.M)
    assert "".join(f"<td>{count}</td>" for count in (1, 1, 1, 1, 6, 4)) in (tmp_path / "page.html").read_text("utf-8")


def test_cased_report_has_the_scores_of_both_policies(score, tmp_path):
    report = score("--json", "--policy", "cased", "-o", tmp_path / "rows.jsonl").json()
    assert (report["policy"], report["wer"], report["cer"]) == pytest.approx(("cased-2", 400 / 7, 1300 / 39), abs=1e-3)
    assert report["waxal_score"] == pytest.approx(1 - ((1 / 2 + 2 / 4 + 1) / 3 + 13 / 39) / 2, abs=1e-5)
    assert select_scores(report["standard"]) == select_scores(score("--json").json())
    assert score("--json", "--policy", "cased", path=tmp_path / "rows.jsonl").json() == report


def test_waxal_word_errors_ignore_case_and_character_errors_do_not(score, tmp_path):
    path = write_lines(tmp_path / "lowercase.jsonl", [{"hypothesis": row["text"].lower()} for row in ROWS])
    report = score("--json", "--policy", "cased", path=path).json()
    assert (report["waxal_score"], report["standard"]["wer"]) == pytest.approx((1 - 4 / 39 / 2, 0), abs=1e-5)


def test_cased_table_page_and_comparison_have_both_scores(score, tmp_path):
    other = write_lines(tmp_path / "other.jsonl", [{"hypothesis": row["text"]} for row in ROWS])
    options = ("--policy", "cased", "--against", other)
    for text in (score(*options, "--html", tmp_path / "page.html").out, (tmp_path / "page.html").read_text("utf-8")):
        assert re.search(r"(?s)57\.14.*score: 0\.5000.*42\.86.*\+57\.14.*\+42\.86", text)
        assert "cased-2" in text
        assert "standard-3" in text
    difference = score(*options, "--json").json()["difference"]
    assert [scores["word_edits"]["substitutions"] for scores in (difference, difference["standard"])] == [2, 1]


def test_dev_references_of_a_cased_run_are_read_unformatted(score, tmp_path):
    score("--policy", "cased", "-o", tmp_path / "dev_rows.jsonl")
    assert ("a", "habari amina") in read_dev_references(tmp_path)


def test_evaluate_returns_and_records_both_scores(streaming_run, corpus, tmp_path):
    run = shutil.copytree(streaming_run, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))
    cased, standard = (
        dondo.evaluate(run, corpus, language="swh", chunk_ms=1120, policy=policy) for policy in ("cased", None)
    )
    assert standard.standard is standard.waxal_score is None
    assert cased.character_edits != cased.standard.character_edits == standard.character_edits
    assert sum(standard.word_edits) == round(standard.wer * standard.report.pooled.word_count / 100)
    assert cased.standard.streaming[1120].scores.as_json() == standard.streaming[1120].scores.as_json()
    cased_record, standard_record = load_evaluations(run)
    assert cased_record["rows"] == standard_record["rows"]
    assert cased_record["offline"]["standard"] == standard_record["offline"] | {"policy": "standard-3"}
    assert cased_record["streaming"][0]["standard"]["cer"] == standard_record["streaming"][0]["cer"]


@pytest.mark.parametrize("policy", ["standard", "cased"])
def test_evaluate_metric_gives_the_scores_of_the_score_command(metric, score, policy):
    for row, hypothesis in zip(ROWS, HYPOTHESES, strict=True):
        metric.add(prediction=hypothesis, reference=row["text"])
    actual = metric.compute(language=[row["language"] for row in ROWS], policy=policy)
    report = score("--json", "--policy", policy).json()
    expected = {"waxal_score": report["waxal_score"]} if policy == "cased" else {}
    for prefix, scores in ({"": report} | ({"standard_": report["standard"]} if expected else {})).items():
        expected |= {prefix + name: scores[name] for name in ("wer", "cer", "ns_cer")}
        for unit in ("word", "character"):
            expected |= {f"{prefix}{unit}_{name}": count for name, count in scores[f"{unit}_edits"].items()}
    assert actual == expected


def test_evaluate_metric_applies_the_rules_of_one_language(metric):
    inputs = {"predictions": ["mbūri"], "references": ["Mbũri!"]}
    assert (metric.compute(**inputs)["wer"], metric.compute(**inputs, language="Kikuyu")["wer"]) == (100, 0)
    with pytest.raises(dondo.DondoError, match="2 entries for 1 references"):
        metric.compute(**inputs, language=["kik", "swh"])
