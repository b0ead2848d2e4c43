"""The documented commands, on synthetic speech with the layout and the defects of African Next Voices."""

import base64
import re
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, SAMPLE, read_lines, read_record
from stage_recording import assert_stages_follow_recipe, record_stages

from benchmarks.recordings import write_audio
from dondo import Recognizer
from dondo.cli import main
from dondo.data.readers import read_corpus
from dondo.text.languages import DONDO_IDS
from dondo.training.recipe.schema import load_recipe

MANUAL = (ROOT / "docs" / "kenyan-languages.md").read_text(encoding="utf-8")
# Model-written, and unrelated to the audio.
TEXTS = {
    "kikuyu": "MÅ©ndÅ© ūcio [cs] nĩ mwega",
    "Dholuo": "Chieng’ (pause) ber ahinya",
    "Kalenjin": "Chamgei [cs] ak inye",
}


def write_shard(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records), path)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """A directory in which the Hub ids are local paths, after the manual's `dondo prepare` commands have run."""
    directory = tmp_path_factory.mktemp("kenya")
    clips = iter(read_corpus([SAMPLE / "train.jsonl"]))

    def create_rows(text, count, clips_per_row=1, **columns):
        rows = []
        for _ in range(count):
            parts = [next(clips) for _ in range(clips_per_row)]
            path = write_audio(directory / "clip.wav", np.concatenate([row.decode().samples for row in parts]), 44_100)
            words = " ".join(f"{text} {row.text.split()[-1]}" for row in parts)
            rows.append({"audio": {"bytes": path.read_bytes(), "path": None}, "transcription": words, **columns})
        return rows

    for name, text in TEXTS.items():
        train, dev, test = (create_rows(text, count, recorder_uuid=f"r{count}", type="scripted") for count in (9, 2, 3))
        train[0]["audio"]["bytes"] = base64.b64encode(train[0]["audio"]["bytes"])
        train[1]["transcription"] = None
        train[2]["transcription"] += " m\ufffdnd\ufffd"
        train[3]["transcription"] += " [long pause]"
        repository = directory / "Anv-ke" / name
        for split, split_rows in (("train", train), ("dev", dev + test * (name == "Kalenjin")), ("dev_test", test)):
            write_shard(repository / split / "scripted" / "audios" / "scripted_000.parquet", split_rows)
            (repository / split / "scripted" / "transcripts.csv").write_text("actualSentence,translatedText\na,b\n")
        long_rows = create_rows(
            text, 1, clips_per_row=30 if name == "kikuyu" else 3, recorder_uuid="r9", type="unscripted"
        )
        write_shard(repository / "train" / "unscripted" / "audios" / "unscripted_000.parquet", long_rows)
    for config, language in (("sw_ke", "Swahili"), ("luo_ke", "Luo")):
        for split, count in (("train", 4), ("validation", 2), ("test", 2)):
            split_rows = create_rows("habari ya", count, id=7, language=language, raw_transcription="Habari")
            write_shard(directory / "google" / f"fleurs:{config}" / split / "0000.parquet", split_rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for line in re.findall(r"^dondo (prepare (?!.*--model).*)", MANUAL, re.MULTILINE):
            with pytest.raises(SystemExit, match="0"):
                main([*shlex.split(line), "--workers", "1"])
        yield directory


def test_prepare_drops_defective_rows_and_dev_rows_that_overlap_test(working_directory):
    def read_drop_reasons(code):
        return sorted(
            row["reason"] for row in read_lines(working_directory / "prepared" / code / "ledger.jsonl") if row["reason"]
        )

    assert read_drop_reasons("kik") == read_drop_reasons("luo") == ["damaged_text", "empty_text"]
    assert read_drop_reasons("kln") == [*["audio_overlap"] * 3, "damaged_text", "empty_text", "policy"]
    kikuyu = read_lines(working_directory / "prepared" / "kik" / "train.jsonl")
    assert all(row["text"].startswith("mũndũ ũcio nĩ mwega") for row in kikuyu)
    assert max(row["duration"] for row in kikuyu) > 60
    assert [
        len(read_lines(working_directory / "prepared" / "kln" / f"{split}.jsonl")) for split in ("dev", "test")
    ] == [2, 3]


@pytest.mark.parametrize(
    ("name", "languages", "policy"),
    [
        ("kikuyu", {"kik"}, "standard-3"),
        ("dholuo", {"luo"}, "standard-3"),
        ("kalenjin", {"kln"}, "kenyan-strict-3"),
        ("kenya", {"kik", "luo", "kln"}, "kenyan-strict-3"),
        ("fleurs", {"swh", "luo"}, "standard-3"),
    ],
)
def test_recipe_trains_a_streaming_model_that_the_manual_evaluates(
    cli, working_directory, base, monkeypatch, name, languages, policy
):
    path = ROOT / "configs" / f"{name}.yaml"
    overrides = [f"model.base={base}", "model.layers=1", "batch.seconds=20", "precision=fp32"]
    overrides += [f"stages.{stage.name}.steps=1" for stage in load_recipe(path).stages]
    traces = record_stages(monkeypatch)
    cli("train", path, *overrides)
    recipe, run_record = load_recipe(path, overrides), read_record(working_directory / "runs" / name)
    assert_stages_follow_recipe(traces, recipe, run_record, has_adapter=False)
    bridge = [] if name == "fleurs" else [("bridge", 5e-5)]
    expected_stages = [("head", 5e-4), *bridge, ("main", 5e-5), ("anneal", 5e-6), ("polish", 5e-7)]
    assert [(stage.name, stage.learning_rate) for stage in recipe.stages] == expected_stages
    assert {stage["execution"]["accumulation"] for stage in run_record["stages"]} == {1 if name == "fleurs" else 2}
    trained_languages = [corpus["train"]["languages"].keys() for corpus in run_record["data"]]
    assert trained_languages == ([{"swh"}, languages] if bridge else [languages])

    stages = {stage["name"]: stage["evaluations"][-1] for stage in run_record["stages"]}
    assert all(evaluation["streaming"].keys() == {"320"} for evaluation in stages.values())
    assert stages["polish"]["streaming"]["320"].keys() == languages
    assert name == "fleurs" or stages["bridge"]["streaming"]["320"].keys() == {"swh"}
    recognizer = Recognizer.from_pretrained(f"runs/{name}")
    assert set(recognizer.languages) == languages | {"swh"}
    info = recognizer.info
    assert (info.streaming.chunk_ms, info.streaming.left_context_ms) == ((80, 160, 320, 560, 1120), 4480)
    assert (info.prefix_frames, len(set(info.languages.values()))) == (1, len(recognizer.languages))
    assert all(info.languages[code] == DONDO_IDS[code] for code in info.languages.keys() & DONDO_IDS.keys())
    assert ("ũ" in recognizer.labels) == ("kik" in languages)

    line = re.search(rf"^dondo (eval runs/{name} .*)", MANUAL, re.MULTILINE)[1]
    scores = cli(*shlex.split(line, comments=True), "--json").json()
    assert scores["policy"] == policy
    assert scores["streaming"]
    assert all(result["cached"] and result["rows"] == scores["rows"] for result in scores["streaming"])
