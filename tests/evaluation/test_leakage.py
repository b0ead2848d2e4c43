"""Evaluation excludes the model's training audio, and keeps every dev and test row."""

import json
import shutil

import numpy as np
import pytest
from helpers import generate_noise, load_speech, read_lines, read_record, write_lines
from transformers import TrainerCallback

from benchmarks.recordings import write_audio
from dondo import DondoError
from dondo.audio.decoding import load_audio
from dondo.training.api import run_recipe
from dondo.training.recipe.schema import load_recipe

ONE_STEP = "stages=[{name: main, learning_rate: 1e-3, steps: 1, evaluations: 1}]"


def render_card(cli, run, directory):
    cli("publish", run, "org/name", "--dry-run", "-o", directory)
    return (directory / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_eval_on_the_training_manifest_scores_the_held_out_rows(cli, train, own_corpus, tmp_path, has_fingerprints):
    manifest = (own_corpus / "train.jsonl").rename(own_corpus / "all.jsonl")
    run = train(ONE_STEP, f"data.train={manifest}")
    if not has_fingerprints:  # As in a run of the last release.
        (run / "fingerprints.npz").unlink()
    result = cli("eval", run, manifest, "--json", "-o", tmp_path / "rows.jsonl")
    held_out = [row["id"] for row in read_lines(run / "dev_rows.jsonl")]
    assert [row["id"] for row in read_lines(tmp_path / "rows.jsonl")] == held_out
    assert f"trained on {24 - len(held_out)} of these 24 rows" in result.err
    assert "The checkpoint was selected on dev" in render_card(cli, run, tmp_path / "card")


def test_renamed_and_reencoded_training_audio_is_rejected(cli, train, run, own_corpus, train_rows, tmp_path):
    rows = read_lines(own_corpus / "test.jsonl")
    for index, row in enumerate(train_rows[:2]):
        write_audio(own_corpus / f"new-{index}.mp3", 0.5 * load_audio(own_corpus / row["audio_filepath"]), 44_100)
        rows.append(row | {"audio_filepath": f"new-{index}.mp3"})
    write_lines(own_corpus / "test.jsonl", rows)
    cli("eval", run, own_corpus, error="trained on 2 of these 8 rows")
    other_manifest = write_lines(own_corpus / "others.jsonl", train_rows[2:])
    descendant = train(ONE_STEP, f"model.base={run}", f"data.train={other_manifest}")
    cli("eval", descendant, own_corpus, error="trained on 2 of these 8 rows")
    copy = shutil.copytree(run / "model", tmp_path / "copy")
    cli("eval", copy, own_corpus, "--against", run, error="trained on 2 of these 8 rows")


def test_segment_that_overlaps_training_audio_is_rejected(cli, train, corpus, tmp_path):
    write_audio(tmp_path / "long.wav", load_speech(100)[-20 * 16_000 :])

    def write_manifest(name, audio, offsets):
        rows = [
            {"audio": audio, "offset": offset, "duration": 3, "text": "habari za leo", "lang": "swh"}
            for offset in offsets
        ]
        return write_lines(tmp_path / name, rows)

    sources = [f"data.train={write_manifest('a.jsonl', 'long.wav', [0, 3, 6])}", f"data.dev={corpus / 'dev.jsonl'}"]
    run = train(ONE_STEP, *sources, "data.languages=swh")
    shutil.copy(tmp_path / "long.wav", tmp_path / "renamed.wav")
    cli("eval", run, write_manifest("b.jsonl", "renamed.wav", [1.5, 12]), error="trained on 1 of these 2 rows")
    assert cli("eval", run, write_manifest("c.jsonl", "renamed.wav", [9, 12]), "--json").json()["rows"] == 2


def test_model_card_states_whether_leakage_was_checked(cli, run, corpus, tmp_path):
    run = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))
    assert "trained on 24 of these 24 rows" in cli("eval", run, corpus, "--split", "train").err
    assert "No evaluation is on record" in render_card(cli, run, tmp_path / "first")
    (run / "fingerprints.npz").rename(tmp_path / "fingerprints.npz")
    cli("eval", run, corpus)
    assert "It was not checked whether audio in the test split" in render_card(cli, run, tmp_path / "second")
    (tmp_path / "fingerprints.npz").rename(run / "fingerprints.npz")
    cli("eval", run, corpus)
    assert "No recording in the test split" in render_card(cli, run, tmp_path / "third")


@pytest.mark.parametrize("split", ["dev", "test"])
def test_difficult_dev_and_test_rows_are_not_filtered(cli, train, baseline_checkpoint, own_corpus, tmp_path, split):
    rows = read_lines(own_corpus / f"{split}.jsonl")
    for row, text in zip(rows, ["saa 3 usiku", "[kelele] habari", "[noise]", "ndiyo " * 40], strict=False):
        row["text"] = text
    write_audio(own_corpus / rows[4]["audio_filepath"], load_speech(200)[-12 * 16_000 :])
    write_lines(own_corpus / f"{split}.jsonl", [*rows, rows[0] | {"audio_filepath": "gone.wav"}])
    summary = cli("prepare", own_corpus, "-o", tmp_path / "prepared", "--max-duration-s", 10, "--json").json()
    assert (summary["splits"][split]["rows"], summary["dropped"]) == (len(rows), {"missing_audio": 1})
    findings = cli("audit", own_corpus, "--json").json()["findings"]
    assert (findings["digits"]["drops"], findings["missing_audio"]["drops"]) == (False, True)
    write_lines(own_corpus / f"{split}.jsonl", rows)
    scores = [
        cli("eval", baseline_checkpoint, source, "--split", split, "--json").json()
        for source in (own_corpus, tmp_path / "prepared")
    ]
    assert scores[0] == scores[1]
    if split == "dev":
        assert (
            len(read_lines(train(ONE_STEP, f"data.train={own_corpus}", "data.max_duration_s=10") / "dev_rows.jsonl"))
            == 5
        )


@pytest.mark.parametrize("index", [1, 10, 22])
def test_audio_that_changes_after_prepare_is_checked_again(cli, train, own_corpus, tmp_path, index):
    cli("prepare", own_corpus, "-o", tmp_path / "prepared")
    shutil.copyfile(own_corpus / "audio" / "test-0.wav", own_corpus / "audio" / f"train-{index}.wav")
    train(ONE_STEP, f"data.train={tmp_path / 'prepared'}", error="Dev or test audio is in another split")


@pytest.mark.parametrize("split", ["train", "dev"])
def test_audio_that_changes_during_a_run_stops_it(recipe, own_corpus, tmp_path, split):
    class ReplaceAudio(TrainerCallback):
        def on_train_begin(self, *_, **__):
            for path in (own_corpus / "audio").glob(f"{split}-*.wav"):
                write_audio(path, np.roll(load_audio(path), 999) + generate_noise(len(load_audio(path))) / 100)

    settings = [ONE_STEP, f"data.train={own_corpus}", f"output={tmp_path / 'run'}"]
    with pytest.raises(DondoError, match="has changed since it was checked"):
        run_recipe(load_recipe(recipe, settings), callbacks=[ReplaceAudio()])


def test_run_with_a_newer_format_is_rejected(cli, run, corpus, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "run.json").write_text(json.dumps(read_record(run) | {"format": 2}))
    for model in (copy, copy / "model"):
        cli("eval", model, corpus, error="newer dondo")
        cli("publish", model, "org/name", "--dry-run", "-o", tmp_path / "staged", error="newer dondo")
