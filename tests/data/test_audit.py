import base64
import re
import shutil

import numpy as np
import pytest
from helpers import ROOT, SAMPLE, load_speech, read_lines, write_lines

from benchmarks.defects import check_findings, inject_defects
from benchmarks.recordings import write_audio
from dondo.artifacts.fingerprints import FINGERPRINT_BYTES
from dondo.audio import decoding
from dondo.audio.decoding import decode_audio
from dondo.data.findings import FINDING_KINDS
from dondo.data.spectral_fingerprint import group_matching_fingerprints


def test_audit_summarizes_clean_corpus_without_modifying_it(cli, own_corpus):
    before = {path: path.stat().st_mtime_ns for path in own_corpus.rglob("*")}
    report = cli("audit", own_corpus, "--json").json()
    assert (report["rows"], report["kept"], report["dropped"]) == (35, 35, {})
    assert report["findings"].keys() == {"speaker_overlap"}
    train = report["languages"]["swh"]["train"]
    assert (train["rows"], train["speakers"], train["sample_rates"], train["channels"]) == (
        12,
        2,
        {"16000": 12},
        {"1": 12},
    )
    assert train["alphabet"]["a"] == sum(
        row["text"].lower().count("a") for row in read_lines(own_corpus / "train.jsonl") if row["language"] == "swh"
    )
    assert "35 of 35 rows are usable" in cli("audit", own_corpus).out
    assert before == {path: path.stat().st_mtime_ns for path in own_corpus.rglob("*")}


def test_audit_finds_injected_defects_and_drops_nothing_else(cli, tmp_path):
    injected = inject_defects(SAMPLE, tmp_path / "corpus")
    report = cli("audit", tmp_path / "corpus", "-o", tmp_path / "rows.jsonl", "--json", "--workers", 2).json()
    missed = [
        name for name, is_detected in check_findings(tmp_path / "rows.jsonl", injected).items() if not is_detected
    ]
    assert missed == ["swapped transcripts, 1", "swapped transcripts, 2"]  # These need a model.
    dropped = {row["id"] for row in read_lines(tmp_path / "rows.jsonl") if not row["kept"]}
    assert len(dropped - {row for row, _ in injected.values()}) == 1  # The other side of the conflicting transcripts.
    assert report["kept"] + sum(report["dropped"].values()) == report["rows"]


@pytest.mark.parametrize("text", ["Uko wapi? Njoo.", "Kweli?? Ndiyo", "Alisema “nani?” kisha", "(a) kwanza", "Ça va ?"])
def test_ordinary_punctuation_drops_no_row(cli, own_corpus, train_rows, text):
    manifest = write_lines(own_corpus / "one.jsonl", [train_rows[0] | {"text": text, "language": "twi"}])
    assert cli("audit", manifest, "--json").json()["dropped"] == {}


def test_sentence_delimiters_and_frequent_symbols_do_not_hide_other_findings(cli, own_corpus, train_rows):
    for row, suffix in zip(train_rows, [" % ##"] * 8 + [" & ##", " #"] + ["##"] * 14, strict=True):
        row["text"] += suffix
    output = cli("audit", write_lines(own_corpus / "one.jsonl", train_rows), "--workers", 1).out
    assert "10 × stray_characters" in output
    assert re.findall(r"one.jsonl:(\d+)  (.)\n", output) == [("1", "%"), ("9", "&"), ("10", "#")]
    assert "Resolved by the normaliser: 23 × markers." in output


def test_only_findings_that_the_normalizer_resolves_have_no_remedy():
    assert {name for name, kind in FINDING_KINDS.items() if not kind.remedy} == {
        "repaired_text",
        "markers",
        "lookalikes",
    }


def test_commands_print_why_no_row_is_usable(cli, recipe, own_corpus, train_rows, run, tmp_path):
    manifest = write_lines(own_corpus / "one.jsonl", [*train_rows[:2], train_rows[2] | {"audio_filepath": "gone.wav"}])
    options = ("--max-duration-s", 1, "--workers", 1)
    audit_output = cli("audit", manifest, *options).out
    assert audit_output.endswith("Dropped: 2 too_long, 1 missing_audio.\n")
    prepare_output = cli("prepare", manifest, "-o", tmp_path / "out", *options, error="No row is usable").err
    overrides = (f"data.train={manifest}", "data.max_duration_s=1")
    train_output = cli("train", recipe, f"output={tmp_path / 'run'}", *overrides, error="No usable train rows").err
    for output in (audit_output, prepare_output, train_output):
        assert re.search(r"2 (× )?too_long.*`dondo align`.*\n.*one.jsonl:1", output)
        assert re.search(r"1 (× )?missing_audio.*--audio-root.*\n.*gone.wav", output)
    manifest = write_lines(own_corpus / "markers.jsonl", [train_rows[0] | {"text": "[noise] ##"}])
    cli("eval", run, manifest, "--split", "train", error="1 rows (no words after normalisation)")


def test_overlapping_segments_across_splits_are_audio_overlap(cli, tmp_path):
    spans = [("train", 0, 9), ("train", 9, 3), ("test", 5, 3), ("test", 11.8, 3)]
    rows = [
        {"audio": str(SAMPLE / "dev.opus"), "offset": start, "duration": length, "split": split, "text": "neno " * 5}
        for split, start, length in spans
    ]
    cli("audit", write_lines(tmp_path / "m.jsonl", rows), "-o", tmp_path / "rows.jsonl")
    assert [row["reason"] for row in read_lines(tmp_path / "rows.jsonl")] == ["audio_overlap", None, None, None]


def test_near_duplicate_fingerprints_are_grouped():
    rng = np.random.default_rng(0)
    bits, spreads = rng.random((20_000, 8 * FINGERPRINT_BYTES)) < 0.5, rng.uniform(1, 3, 20_000)
    bits[-100:], spreads[-100:] = bits[:100] ^ (rng.random((100, 8 * FINGERPRINT_BYTES)) < 0.04), spreads[:100] * 1.01
    groups = group_matching_fingerprints([row.tobytes() for row in np.packbits(bits, axis=1)], spreads)
    assert groups == [[row, 19_900 + row] for row in range(100)]
    assert group_matching_fingerprints([b""], [0.0]) == []


def test_html_report_is_self_contained_and_escapes_text(cli, own_corpus, train_rows, tmp_path):
    train_rows[0]["text"] = "<script>alert(1)</script> \x1b[2J {{ 7 * 7 }}"
    write_lines(own_corpus / "train.jsonl", train_rows)
    assert "\x1b" not in cli("audit", own_corpus, "--html", tmp_path / "audit.html").out
    page = (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert "{{ 7 * 7 }}" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(source.startswith("data:audio/mpeg;base64,") for source in sources)
    assert len(decode_audio(base64.b64decode(sources[0].partition(",")[2]), "").samples) > 16_000


def test_every_finding_kind_is_documented():
    manual = (ROOT / "docs" / "data.md").read_text(encoding="utf-8")
    assert [kind for kind in FINDING_KINDS if f"`{kind}`" not in manual] == []


def test_audit_accepts_a_directory_of_audio_without_text(cli, corpus, tmp_path, monkeypatch):
    (directory := tmp_path / "raw").mkdir()
    write_audio(directory / "long.wav", load_speech(25))
    monkeypatch.setattr(decoding, "MAX_CLIP_S", 20)
    write_audio(directory / "silent.wav", np.zeros(16_000))
    (directory / "broken.mp3").write_text("not audio")
    (directory / "notes.csv").write_text("station,day\nKBC,Monday\n")
    shutil.copy(directory / "long.wav", directory / "long copy.wav")
    shutil.copy(corpus / "audio" / "train-0.wav", directory)
    report = cli("audit", directory, "--json", "--workers", 1, "--html", tmp_path / "audit.html").json()
    assert (report["kept"], report["dropped"]) == (2, {"undecodable_audio": 1, "silent_audio": 1, "duplicate_audio": 1})
    assert report["languages"]["und"]["none"]["duration_s"]["max"] == 25
    assert "data:audio/mpeg" in (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert "1 of 1 rows are usable as untranscribed audio" in cli("audit", directory / "train-0.wav").out


def test_audit_of_a_manifest_without_text_warns_and_keeps_its_columns(cli, own_corpus, train_rows, run):
    rows = [{name: value for name, value in row.items() if name != "text"} for row in train_rows[:3]]
    manifest = write_lines(own_corpus / "pool.jsonl", rows)
    result = cli("audit", manifest, "--json", "--workers", 1)
    assert (result.json()["kept"], set(result.json()["languages"])) == (3, {row["language"] for row in rows})
    assert "--column text=NAME" in result.err
    cli("audit", manifest, "--model", run, error="No row has a transcript")


def test_audit_does_not_fall_back_to_audio_files_when_the_manifest_is_invalid(cli, own_corpus):
    (own_corpus / "train.jsonl").write_text('{"audio": "a.w')
    cli("audit", own_corpus, error="not valid JSON")
