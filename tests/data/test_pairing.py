"""Detecting transcripts that are paired with the wrong audio."""

import numpy as np
import pytest
from helpers import SAMPLE, read_lines, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from dondo.data.audio_info import AudioInfo
from dondo.data.findings import CheckedRow
from dondo.data.pairing import mark_mispaired
from dondo.data.utterance import Utterance
from dondo.inference.transcript import Transcript
from dondo.workflows import align

SEEDS = st.integers(0, 10_000)


def generate_rows(seed, count=240, deviation=0.45):
    """Three speakers in turn, each with a speaking rate that varies by 12% from clip to clip."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        speaker, length = 3 * index // count, rng.lognormal(4.3, deviation)
        duration_s = 0.5 + length / (10 + 2 * speaker) * rng.lognormal(0, 0.12)
        utterance = Utterance(str(index), "", speaker=f"s{speaker}", source="train.csv")
        rows.append(CheckedRow(utterance, AudioInfo(round(16_000 * duration_s)), "a" * round(length)))
    return rows


def find_mispaired(rows, indices=(), sources=()):
    """Give each row at `indices` the text of the row at `sources`, and return the findings by row index."""
    for index, text in zip(indices, [rows[source].text for source in sources], strict=True):
        rows[index].text = text
    mark_mispaired(rows)
    return {index: row.findings["mispaired_text"] for index, row in enumerate(rows) if row.findings}


@given(SEEDS, st.integers(15, 300), st.sampled_from([0.0, 0.05, 0.15, 0.45, 0.8]))
def test_correctly_paired_rows_are_kept(seed, count, deviation):
    assert find_mispaired(generate_rows(seed, count, deviation)) == {}


@settings(max_examples=30)
@given(SEEDS, st.sampled_from([1, 15, -2]), st.sampled_from([0, 100]))
def test_shift_is_detected_with_its_lag(seed, lag, start):
    details = find_mispaired(generate_rows(seed), range(start, 240), np.roll(range(start, 240), lag))
    assert len(details.keys() ^ set(range(start, 240))) <= 12
    assert f"{abs(lag)} row{'s' * (abs(lag) > 1)} {'later' if lag > 0 else 'earlier'}" in details[170]


@settings(max_examples=30)
@given(SEEDS)
def test_only_the_shuffled_speaker_is_flagged(seed):
    details = find_mispaired(
        generate_rows(seed), range(80, 160), np.random.default_rng(seed).permutation(range(80, 160))
    )
    assert list(details) == list(range(80, 160))


def test_audit_and_train_drop_a_shifted_file(cli, train, tmp_path):
    """Each row spans one to three sentences of the sample, so that the lengths vary."""
    sentences, rows = read_lines(SAMPLE / "train.jsonl")[:120], []
    while len(sentences) >= 3:
        group, sentences = sentences[: (count := 1 + len(rows) ** 2 % 7 % 3)], sentences[count:]
        duration_s = group[-1]["offset"] + group[-1]["duration"] - group[0]["offset"]
        text = " ".join(sentence["text"] for sentence in group)
        rows.append(
            {"audio": str(SAMPLE / "train.opus"), "offset": group[0]["offset"], "duration": duration_s, "text": text}
        )
    shifted = [row | {"text": rows[index - 1]["text"]} for index, row in enumerate(rows)]
    assert cli("audit", write_lines(tmp_path / "paired.jsonl", rows), "--json").json()["dropped"] == {}
    summary = cli("audit", write_lines(tmp_path / "shifted.jsonl", shifted), "--json").json()
    assert summary["kept"] == 0
    assert "shifted" in summary["findings"]["mispaired_text"]["examples"][0]["detail"]
    train(f"data.train={tmp_path / 'shifted.jsonl'}", error="mispaired_text")


@pytest.mark.parametrize(("is_accurate", "expected"), [(True, {"wrong_text": 1}), (False, {})])
def test_prepare_drops_rows_that_an_accurate_model_contradicts(
    cli, baseline_checkpoint, own_corpus, train_rows, tmp_path, monkeypatch, is_accurate, expected
):
    hypotheses = {row["audio_filepath"]: row["text"] if is_accurate else "zzz" for row in train_rows}
    monkeypatch.setattr(
        align, "transcribe_rows", lambda _, rows, **__: [Transcript(hypotheses[row.id], None, ()) for row in rows]
    )
    write_lines(own_corpus / "train.jsonl", [train_rows[0] | {"text": train_rows[20]["text"]}, *train_rows[1:]])
    assert (
        cli("prepare", own_corpus, "-o", tmp_path / "out", "--model", baseline_checkpoint, "--json").json()["dropped"]
        == expected
    )


@settings(max_examples=30)
@given(SEEDS)
def test_shuffled_speaker_next_to_shifted_one_is_not_reported_as_shifted(seed):
    sources = [*np.roll(range(80), 1), *np.random.default_rng(seed).permutation(range(80, 160))]
    details = find_mispaired(generate_rows(seed), range(160), sources)
    assert "1 row later" in details[40]
    assert all("for speaker s1" in details[index] for index in range(100, 160))
