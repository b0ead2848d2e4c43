import environment  # noqa: F401

# isort: split

import gc
import json
import os
import shutil
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    NO_AUGMENTATION,
    SAMPLE,
    build_tiny_config,
    load_speech,
    read_lines,
    save_baseline_checkpoint,
    write_lines,
)
from hypothesis import settings
from mock_hub import serve_mock_hub

from benchmarks.recordings import write_audio
from dondo.cli import main
from dondo.data.readers import read_corpus

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. It must succeed, or with `error` fail with that text and no traceback."""

    def run(*arguments, error=None):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        result = Result(stop.value.code or 0, *capsys.readouterr())
        assert bool(result.code) == bool(error), result.err
        assert error is None or error in result.err
        return result

    return run


@pytest.fixture(scope="session", autouse=True)
def private_datasets_cache(tmp_path_factory):
    import datasets

    datasets.config.HF_DATASETS_CACHE = tmp_path_factory.mktemp("datasets")


@pytest.fixture(scope="session", autouse=True)
def freeze_garbage_collector():
    """Training collects garbage after each stage, which would traverse all of torch's objects each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def skip_fsync():
    """It matters only after a power failure, which no test simulates."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture
def reduce_triton_interpreter_overhead(monkeypatch):
    """Skip two costs of Triton's interpreter that do not affect its results.

    It patches `triton.language` again on every device function call, where once per module is enough, and it computes
    integer overflow checks that it asserts only in debug mode.
    """
    if torch.cuda.is_available() or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    call, patched_modules = interpreter.InterpretedFunction.__call__, set()

    def call_device_function(function, *args, **kwargs):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*args, **kwargs)
        patched_modules.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_device_function)
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny random encoder, saved like facebook/w2v-bert-2.0."""
    directory = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    transformers.Wav2Vec2BertModel(build_tiny_config(vocab_size=None, layerdrop=0.1)).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Part of the demo's sample, one WAV file a row: 24 train, 5 dev and 6 test rows in two languages."""
    directory = tmp_path_factory.mktemp("corpus")
    (directory / "audio").mkdir()
    for split, stride, count in (("train", 11, 24), ("dev", 7, 5), ("test", 5, 6)):
        rows = []
        for index, row in enumerate(read_corpus([SAMPLE / f"{split}.jsonl"])[::stride][:count]):
            name = f"audio/{split}-{index}.wav"
            write_audio(directory / name, row.decode().samples)
            rows.append({"audio_filepath": name, "text": row.text, "language": row.language, "speaker": row.speaker})
        write_lines(directory / f"{split}.jsonl", rows)
    return directory


@pytest.fixture
def own_corpus(corpus, tmp_path):
    """A copy that a test may modify."""
    return shutil.copytree(corpus, tmp_path / "corpus")


@pytest.fixture
def train_rows(own_corpus):
    return read_lines(own_corpus / "train.jsonl")


@pytest.fixture(scope="session")
def recipe(tmp_path_factory, base, corpus):
    """DONDO's architecture, which has every kind of layer, on unaugmented audio."""
    path = tmp_path_factory.mktemp("recipe") / "tiny.yaml"
    stages = [
        {"name": "head", "head_only": True, "learning_rate": 1e-2, "steps": 2, "evaluations": 1},
        {"name": "main", "learning_rate": 1e-3, "steps": 6, "evaluations": 3},
    ]
    content = {"data": {"train": str(corpus)}, "model": {"base": str(base), "adapter": True}, "batch": {"seconds": 15}}
    path.write_text(json.dumps(content | {"stages": stages, "augment": NO_AUGMENTATION, "precision": "fp32"}))
    return path


@pytest.fixture(scope="session")
def run(tmp_path_factory, recipe):
    """A finished two-language run. Its model is barely trained."""
    from dondo.training.api import train
    from dondo.training.recipe.schema import load_recipe

    directory = tmp_path_factory.mktemp("run")
    train(load_recipe(recipe, [f"output={directory}"]))
    return directory


@pytest.fixture
def train(cli, recipe, tmp_path):
    def run(*overrides, name="run", error=None):
        cli("train", recipe, f"output={tmp_path / name}", *overrides, error=error)
        return tmp_path / name

    return run


@pytest.fixture
def microbatches(monkeypatch):
    """Collects every microbatch that is trained on."""
    from dondo.training.trainer import CtcTrainer

    batches, compute_loss = [], CtcTrainer.compute_loss

    def record_batch(self, model, inputs, **options):
        batches.append(inputs["microbatch"])
        return compute_loss(self, model, inputs, **options)

    monkeypatch.setattr(CtcTrainer, "compute_loss", record_batch)
    return batches


@pytest.fixture(scope="session")
def unlabeled_pool(tmp_path_factory, corpus):
    """Six clips without text, and a copy of a dev clip."""
    directory = tmp_path_factory.mktemp("pool")
    for index, samples in enumerate(np.array_split(load_speech(18)[::-1], 6)):
        write_audio(directory / f"{index}.wav", samples.copy())
    shutil.copy(corpus / "audio" / "dev-0.wav", directory / "copy.wav")
    return directory


@pytest.fixture(scope="session")
def baseline_checkpoint(tmp_path_factory):
    """A Transformers checkpoint whose random CTC head emits many tokens."""
    save_baseline_checkpoint(directory := tmp_path_factory.mktemp("baseline_checkpoint"))
    return directory


@pytest.fixture(scope="session")
def streaming_run(tmp_path_factory, recipe, baseline_checkpoint):
    """That checkpoint after a few steps of chunk training."""
    from dondo.training.api import train
    from dondo.training.recipe.schema import load_recipe

    directory = tmp_path_factory.mktemp("streaming")
    stage = "stages=[{name: stream, streaming: true, learning_rate: 1e-5, steps: 3, evaluations: 1}]"
    train(load_recipe(recipe, [f"output={directory}", f"model.base={baseline_checkpoint}", stage]))
    return directory


@pytest.fixture
def hub(tmp_path):
    with serve_mock_hub(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A tiny random sentence embedding model."""
    directory = tmp_path_factory.mktemp("embedder")
    letters = list("abcdefghijklmnopqrstuvwxyz")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(directory)
    return directory
