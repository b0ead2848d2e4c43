"""What is downloaded from a Hub dataset of many shards, and what is kept on disk."""

import io
import shutil
import wave
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from accelerate import PartialState
from helpers import read_lines
from huggingface_hub import constants
from mock_hub import connect_clients

from benchmarks.layout_writers import write_audiofolder
from benchmarks.layouts import summarize_rows
from dondo.artifacts.prepared_corpus import HubAudioReference
from dondo.data.readers import ReadOptions, read_corpus
from dondo.errors import DondoError
from dondo.training.data.corpus import load_corpora
from dondo.training.model_init import BaseCheckpoint
from dondo.training.recipe.schema import load_recipe

SHARD_COUNTS = {"train": 30, "validation": 10, "test": 3}
SHARD_HOURS = 2 / 3600


def write_shard(path, seed, language="swh"):
    """Two clips of one second."""
    rng, records = np.random.default_rng(seed), []
    for _ in range(2):
        with wave.open(buffer := io.BytesIO(), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes((rng.normal(0, 2000, 16_000) * rng.random(20).repeat(800)).astype(np.int16).tobytes())
        text = "".join(rng.choice(list("abikmnu"), 8))
        records.append({"audio": {"bytes": buffer.getvalue(), "path": None}, "text": text, "language": language})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records), path)


@pytest.fixture
def hub(hub, monkeypatch):
    connect_clients(hub, monkeypatch)
    for split_index, (split, count) in enumerate(SHARD_COUNTS.items()):
        for index in range(count):
            write_shard(hub.root / f"speech/data/{split}-{index:05d}-of-{count:05d}.parquet", [split_index, index])
    return hub


def count_fetched_shards(hub):
    splits, hub.fetched = [name.partition("-")[0] for name in hub.fetched if name.endswith(".parquet")], []
    return {split: splits.count(split) for split in splits}


def measure_bytes(*directories):
    return sum(path.lstat().st_size for each in directories for path in Path(each).rglob("*") if not path.is_dir())


def test_eval_downloads_only_its_split_and_repeats_offline(hub, cli, baseline_checkpoint, monkeypatch):
    shutil.copytree(baseline_checkpoint, hub.root / "model")
    online = cli("eval", "org/model", "org/speech", "--json")
    assert count_fetched_shards(hub) == {"test": 3}
    assert "Downloading 0.2 MB (3 files) of org/speech" in online.err
    cli("eval", "org/model", "org/speech", "--split", "tset", error="no tset split. It has: train, dev, test")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("eval", "org/model", "org/speech", "--json").json() == online.json()
    cli("eval", "org/model", "org/speech", "--split", "validation", error="HF_HUB_OFFLINE is set")
    assert not count_fetched_shards(hub)


def test_prepared_subset_refers_to_the_cache_and_survives_its_loss(hub, cli, tmp_path, monkeypatch):
    output = tmp_path / "out"
    command = ["prepare", "org/speech", "-o", output, "--max-hours", 2.4 * SHARD_HOURS, "--workers", 1, "--json"]
    record = cli(*command).json()
    assert count_fetched_shards(hub) == {"train": 3, "validation": 1, "test": 1}
    assert (record["format"], record["splits"]["train"]["rows"], record["dropped"]) == (2, 5, {"over_max_hours": 1})
    assert measure_bytes(hub.environment["HF_HOME"], output) < 1.2 * measure_bytes(hub.root) * 5 / 43
    expected = summarize_rows(read_corpus([output]))
    cli(*command[:4], error="prepared with other max_hours")

    shutil.rmtree(hub.environment["HF_HOME"])
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        cli("audit", output, error="refers to audio in the Hub cache. 5 files of org/speech")
    read_corpus([output], ReadOptions(splits=["test"]))
    assert count_fetched_shards(hub) == {"test": 1}
    assert summarize_rows(read_corpus([output])) == expected

    assert cli(*command, "--copy-audio").json()["format"] == cli(*command).json()["format"] == 1
    shutil.rmtree(hub.environment["HF_HOME"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert summarize_rows(read_corpus([output])) == expected
    assert read_lines(output / "dev.jsonl")[0]["audio_filepath"].startswith("audio/")


def test_training_downloads_for_its_largest_limit_unless_it_resumes_a_released_run(hub, cli, recipe, tmp_path):
    def load(source, *shard_counts, is_released_run=False):
        recipes = [
            load_recipe(recipe, [f"data.train={source}", f"data.max_hours={count * SHARD_HOURS}"])
            for count in shard_counts
        ]
        base, sections = BaseCheckpoint.from_recipe(recipes[0]), [each.data for each in recipes]
        options = {"text_info": base.info, "drops_dev_rows": is_released_run}
        return load_corpora(sections, base, PartialState(), tmp_path / "cache", **options)

    small, large = load("org/speech", 0.9, 5.9)
    assert count_fetched_shards(hub) == {"train": 6, "validation": 2, "test": 1}
    assert (len(small.train), len(large.train), len(large.dev)) == (2, 12, 4)
    assert small.summary.dev_fingerprint == large.summary.dev_fingerprint
    [resumed], [local] = load("org/speech", 5.9, is_released_run=True), load(hub.root / "speech", 5.9)
    assert resumed.summary == local.summary != large.summary
    cli("prepare", "org/speech", "-o", tmp_path / "out", "--max-hours", 5.9 * SHARD_HOURS, "--workers", 1)
    shutil.rmtree(hub.environment["HF_HOME"])
    assert load(tmp_path / "out", 9)[0].summary == large.summary


def test_limit_applies_to_each_language_of_a_sorted_dataset(hub):
    for index in range(15, 30):
        write_shard(hub.root / f"speech/data/train-{index:05d}-of-00030.parquet", index, "hau")
    options = {"splits": ["train"], "max_hours": 2.9 * SHARD_HOURS}
    languages = [row.language for row in read_corpus(["org/speech"], ReadOptions(languages=["swh", "hau"], **options))]
    assert min(languages.count("swh"), languages.count("hau")) >= 6
    assert len(languages) < 20
    assert len(read_corpus(["org/speech"], ReadOptions(**options))) == 60


def test_download_is_refused_without_space_and_resumes_after_a_failure(hub, cli, monkeypatch):
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(hub.root)._replace(free=2**28 + 10**6)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        assert "--max-hours" in cli("audit", "org/speech", error="org/speech needs 2.8 MB").err
    assert not count_fetched_shards(hub)
    hub.unavailable = {"validation-00009-of-00010.parquet"}
    with pytest.raises(DondoError, match="Completed files are kept"):
        read_corpus(["org/speech"], ReadOptions(splits=["dev"]))
    assert count_fetched_shards(hub) == {"validation": 9}
    hub.unavailable = set()
    assert len(read_corpus(["org/speech"], ReadOptions(splits=["dev"]))) == 20
    assert count_fetched_shards(hub) == {"validation": 1}


def test_audiofolder_downloads_only_the_audio_of_its_split(hub, corpus):
    write_audiofolder(read_corpus([corpus]), hub.root / "folder")
    rows = [row for row in read_corpus(["org/folder"], ReadOptions(splits=["test"])) if row.split == "test"]
    assert summarize_rows(rows) == summarize_rows(read_corpus([corpus / "test.jsonl"]))
    assert {name.partition("-")[0] for name in hub.fetched if name.endswith(".wav")} == {"test"}


@pytest.mark.parametrize("path", ["../a.parquet", "/a.parquet", "C:\\a.parquet", "a\\..\\..\\a.parquet"])
def test_reference_stays_inside_its_repository(path):
    reference = HubAudioReference("org/speech", "c" * 40, "data/a b#1.parquet", "audio", 7)
    assert HubAudioReference.from_text(reference.to_text()) == reference
    assert HubAudioReference.from_text(reference._replace(path=path).to_text()) is None
