"""Experiment tracking, with the real wandb client in offline mode."""

import json
import struct

import pytest
from helpers import read_record
from transformers import TrainerCallback

from dondo.training import api

BLOCK_BYTES, HEADER_BYTES = 32768, 7


def read_wandb_records(path):
    """A .wandb file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, payload = path.read_bytes(), HEADER_BYTES, b""
    while offset + HEADER_BYTES <= len(content):
        if BLOCK_BYTES - offset % BLOCK_BYTES < HEADER_BYTES:
            offset += BLOCK_BYTES - offset % BLOCK_BYTES
            continue
        _, size, fragment_type = struct.unpack_from("<IHB", content, offset)
        payload, offset = (
            payload + content[offset + HEADER_BYTES : offset + HEADER_BYTES + size],
            offset + HEADER_BYTES + size,
        )
        if fragment_type in (1, 4):  # FULL or LAST.
            yield Record.FromString(payload)
            payload = b""


@pytest.fixture
def read_sessions(tmp_path, monkeypatch):
    """A function that yields the run metadata and the logged values of each `wandb.init`."""
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("DIR", "CACHE_DIR", "DATA_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))

    def read_sessions():
        wandb.teardown()
        for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
            entries = list(read_wandb_records(path))
            history = [entry.history.item for entry in entries if entry.HasField("history")]
            logs = [
                {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in history
            ]
            yield next(entry.run for entry in entries if entry.HasField("run")), logs

    yield read_sessions
    wandb.teardown()


def test_one_wandb_run_spans_stages_and_a_resumption(recipe, tmp_path, read_sessions):
    class StopAtStepThree(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 3

    overrides = {"output": tmp_path / "run", "report_to": ["wandb", "tensorboard"]}
    assert not api.train(recipe, overrides, callbacks=[StopAtStepThree()]).finished
    api.train(recipe, overrides)
    runs, logs = zip(*read_sessions(), strict=True)
    assert [run.run_id for run in runs] == [read_record(tmp_path / "run")["wandb_id"]] * 2
    scores = [entry for session in logs for entry in session if "eval/swh_cer" in entry]
    assert [(entry["step"], entry["stage"]) for entry in scores] == [(2, "head"), (4, "main"), (6, "main"), (8, "main")]
    assert (
        scores[-1]["eval/tsn_wer"]
        == read_record(tmp_path / "run")["stages"][1]["evaluations"][-1]["languages"]["tsn"]["wer"]
    )
    assert all("train/loss" in session[0] for session in logs)
    table = json.loads(next(tmp_path.glob("wandb/*/files/media/table/eval/samples*")).read_text("utf-8"))
    assert (table["columns"][1], {row[0] for row in table["data"]}) == ("reference", {"swh", "tsn"})
    assert {path.parent.name for path in (tmp_path / "run").rglob("events.out*")} == {"head", "main"}


def test_study_arms_are_grouped_and_tracked_only_with_report_to(cli, recipe, tmp_path, read_sessions):
    study = {"arms": {"untracked": {"report_to": []}, "slow": {"stages.main.learning_rate": 1e-5}}, "seeds": [0]}
    path = tmp_path / "rates.yaml"
    path.write_text(json.dumps({"extends": str(recipe), "output": str(tmp_path), "report_to": "wandb", "study": study}))
    cli("ablate", path, "stages.main.steps=1")
    assert [(run.run_group, run.job_type, run.display_name) for run, _ in read_sessions()] == [
        ("rates", "slow", "slow/seed-0")
    ]
