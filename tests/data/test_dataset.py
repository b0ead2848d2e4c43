"""Writing a `datasets.Dataset` as a corpus."""

import io
import wave

import datasets
import numpy as np
import pyarrow as pa
import pytest
from helpers import run_python

from dondo.data.readers import ReadOptions, read_corpus
from dondo.data.readers.dataset import is_dataset, materialize_dataset
from dondo.errors import DondoError

PCM = [np.random.default_rng(seed).integers(-8000, 8000, 4000 + seed, np.int16) for seed in range(4)]
WAVEFORMS = [samples.astype(np.float32) / 32768 for samples in PCM]
TEXTS = ["moja", "mbili", "tatu", "nne"]


def encode_wav(samples):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return buffer.getvalue()


def build_dataset(layout="arrays"):
    names = [f"{index}.wav" for index in range(4)]
    columns = {"text": TEXTS, "language": [0, 1, 0, -1], "token_ids": [[1, 2]] * 4}
    if layout == "arrays":
        columns["audio"] = [{"array": samples, "sampling_rate": 16000} for samples in WAVEFORMS]
    elif layout == "array_column":
        columns |= {"audio": WAVEFORMS, "sampling_rate": [16000] * 4}
    elif layout == "paths":
        columns["audio"] = names
    else:
        contents = [encode_wav(samples) if layout == "feature_bytes" else None for samples in PCM]
        cells = [{"bytes": content, "path": name} for content, name in zip(contents, names, strict=True)]
        columns["audio"] = pa.array(cells, datasets.Audio().pa_type)
    dataset = datasets.Dataset.from_dict(columns).cast_column("language", datasets.ClassLabel(names=["swh", "kik"]))
    return dataset.cast_column("audio", datasets.Audio()) if layout.startswith("feature") else dataset


@pytest.mark.parametrize("layout", ["arrays", "array_column", "paths", "feature_bytes", "feature_paths"])
def test_materialized_dataset_has_the_selected_rows(layout, tmp_path, monkeypatch):
    (audio_directory := tmp_path / "source" / "audio").mkdir(parents=True)
    for index, samples in enumerate(PCM):
        (audio_directory / f"{index}.wav").write_bytes(encode_wav(samples))
    monkeypatch.chdir(audio_directory)
    dataset = build_dataset(layout).shuffle(seed=1).filter(lambda text: text != "mbili", input_columns="text")
    dataset = dataset.select([2, 0, 1])
    path = materialize_dataset(dataset, tmp_path / ".cache")
    monkeypatch.chdir(tmp_path)
    rows = read_corpus([path])
    assert [row.text for row in rows] == list(dataset["text"])
    for row in rows:
        index = TEXTS.index(row.text)
        assert (row.language, row.split) == (["swh", "kik", "swh", "und"][index], None)
        np.testing.assert_array_equal(row.decode().samples, WAVEFORMS[index])


def test_dataset_dict_keeps_its_splits(tmp_path):
    indices = {"train": [0] * 250, "validation": [1], "test": [2], "extra/1": [3], "empty": []}
    splits = datasets.DatasetDict({name: build_dataset().select(each) for name, each in indices.items()})
    rows = read_corpus([materialize_dataset(splits, tmp_path)])
    expected = [("train", "moja")] * 250 + [("dev", "mbili"), ("test", "tatu"), ("extra/1", "nne")]
    assert [(row.split, row.text) for row in rows] == expected


def test_array_keeps_its_sample_rate_in_any_column(tmp_path):
    dataset = datasets.Dataset.from_dict({"speech": [{"array": np.zeros((2, 8000)), "sampling_rate": 8000}, None]})
    path = materialize_dataset(dataset.add_column("text", TEXTS[:2]), tmp_path)
    stereo, missing = read_corpus([path], ReadOptions({"audio": "speech"}))
    assert (stereo.decode().source_sample_rate, len(stereo.decode().samples)) == (8000, 16000)
    assert missing.audio.kind == "missing_audio"


def test_directory_name_depends_only_on_the_content(tmp_path):
    path = materialize_dataset(build_dataset(), tmp_path)
    modified_times = [file.stat().st_mtime_ns for file in path.iterdir()]
    assert materialize_dataset(build_dataset().select([3, 2, 1, 0]).select([3, 2, 1, 0]), tmp_path) == path
    assert [file.stat().st_mtime_ns for file in path.iterdir()] == modified_times
    assert materialize_dataset(build_dataset().select([1, 0, 2, 3]), tmp_path) != path


def test_invalid_datasets_are_rejected_without_output(tmp_path):
    def build_audio_dataset(array, sample_rate):
        return datasets.Dataset.from_dict({"audio": [{"array": array, "sampling_rate": sample_rate}]})

    for dataset, message in [
        (build_dataset().to_iterable_dataset(), "IterableDataset.*streaming=False"),
        (build_dataset().select([]), "no rows"),
        (build_audio_dataset([0.5], 0), "sampling_rate=0"),
        (build_audio_dataset([1, 2], 16000), r"dataset\[0\]\['audio'\].*int64"),
    ]:
        assert is_dataset(dataset)
        with pytest.raises(DondoError, match=message):
            materialize_dataset(dataset, tmp_path)
    assert not list(tmp_path.iterdir())


def test_is_dataset_does_not_import_datasets():
    assert not is_dataset({"train": []})
    code = (
        "import sys; from dondo.data.readers.dataset import is_dataset; print(is_dataset(1), 'datasets' in sys.modules)"
    )
    assert run_python("-c", code).stdout.split() == ["False", "False"]
