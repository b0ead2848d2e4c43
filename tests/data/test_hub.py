"""Hub ids, through the real clients, against a mock Hub on the loopback interface."""

import json
import shutil
from subprocess import CompletedProcess

import datasets
from helpers import read_lines, run_python, write_lines

from benchmarks.layout_writers import write_audiofolder, write_next_voices, write_waxal
from dondo.data.readers import read_corpus

CARD = """---
configs:
- config_name: swh_asr
  data_files:
  - {split: train, path: data/train-*}
  - {split: validation, path: data/validation-*}
  - {split: test, path: data/test-*}
  - {split: unlabeled, path: data/unlabeled-*}
- config_name: other
  data_files: data/test-*
---
"""
RUN_COMMANDS = """
import contextlib, io, json, sys
from dondo.cli import main
results = []
for command in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            main(command)
        except SystemExit as stop:
            results.append((stop.code or 0, out.getvalue(), err.getvalue()))
print(json.dumps(results))
"""


def run_commands(hub, *commands):
    """Run the commands in one subprocess, since the Hub clients read their endpoint at import and import slowly."""
    arguments = json.dumps([[*map(str, command), "--json"] for command in commands])
    process = run_python("-c", RUN_COMMANDS, arguments, env=hub.environment)
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr
    return [
        CompletedProcess(command, *result) for command, result in zip(commands, json.loads(process.stdout), strict=True)
    ]


def parse_output(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def count_kept_rows_by_split(result, language):
    return {split: part["kept"] for split, part in parse_output(result)["languages"][language].items()}


def test_config_is_required_and_unlabeled_split_is_not_downloaded(hub, corpus):
    (write_waxal(read_corpus([corpus]), hub.root / "waxal") / "README.md").write_text(CARD)
    without_config, with_config = run_commands(hub, ["audit", "org/waxal"], ["audit", "org/waxal:swh_asr"])
    assert "org/waxal:CONFIG, with one of: swh_asr, other" in without_config.stderr
    assert count_kept_rows_by_split(with_config, "swh") == {
        "train": 12,
        "dev": 3,
        "test": 4,
    }
    assert {name.partition("-")[0] for name in hub.fetched if "parquet" in name} == {"train", "validation", "test"}


def test_next_voices_language_and_splits_are_detected(hub, corpus):
    write_next_voices(read_corpus([corpus]), hub.root)
    assert count_kept_rows_by_split(hub.dondo("audit", "org/Swahili"), "swh") == {"train": 12, "dev": 3, "test": 4}


def test_eval_accepts_hub_ids_for_model_data_and_noise(hub, cli, run, baseline_checkpoint, corpus, own_corpus):
    name = "w2v-bert-kik_mer_sna_en_fra"
    shutil.copytree(baseline_checkpoint, hub.root / name)
    noise_clips = [{"bytes": (own_corpus / "audio" / "train-0.wav").read_bytes(), "path": "a.wav"}]
    (hub.root / "noise").mkdir()
    datasets.Dataset.from_dict({"audio": noise_clips}).to_parquet(hub.root / "noise" / "train.parquet")
    rows = write_lines(
        own_corpus / "kik.jsonl", [row | {"language": "kik"} for row in read_lines(own_corpus / "test.jsonl")]
    )
    write_audiofolder(read_corpus([corpus]), hub.root / "speech")
    shutil.copytree(run / "model", hub.root / "model")
    released, trained, missing = run_commands(
        hub,
        ["eval", f"KhayaAI/{name}", rows, "--noise", "org/noise"],
        ["eval", "org/model", "org/speech"],
        ["audit", "org/nothing"],
    )
    local = ["--noise", own_corpus / "audio" / "train-0.wav", "--json"]
    assert parse_output(released) == cli("eval", baseline_checkpoint, rows, "--prefix-frames", 1, *local).json()
    assert parse_output(released) != cli("eval", baseline_checkpoint, rows, *local).json()
    assert parse_output(trained) == cli("eval", run, corpus, "--json").json()
    assert "could not be fetched" in missing.stderr
    assert "Traceback" not in missing.stderr
