import json
import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from dondo.audio.decoding import decode_audio
from dondo.model.config import build_config
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "dondo" / "sample"
# For comparing updates. With seed 0 the first step has one unprefixed row of each language, so the language head's bias
# has a true gradient of zero, whose rounding error AdamW scales up to the learning rate.
NONZERO_GRADIENT_SEED = "seed=1"
NO_AUGMENTATION = {"tempo": [1, 1], "synthetic_noise_share": 0}


def build_tiny_config(**changes):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "num_hidden_layers": 3}
    return transformers.Wav2Vec2BertConfig(**sizes | {"vocab_size": 12, "layerdrop": 0.0} | changes)


def build_baseline_model(**changes):
    """With weights large enough that positions and masks matter."""
    torch.manual_seed(0)
    return perturb_weights(transformers.Wav2Vec2BertForCTC(build_tiny_config(**changes)).eval())


def build_model(self_conditioned=False, **changes):
    """dondo's model, with weights like those of `build_baseline_model`."""
    torch.manual_seed(0)
    config = build_config(build_tiny_config(**changes).to_dict(), self_conditioned=self_conditioned)
    return perturb_weights(Wav2Vec2BertForCTC(config).eval())


def perturb_weights(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def assert_gradients_close(actual_model, expected_model):
    actual, expected = (
        {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}
        for model in (actual_model, expected_model)
    )
    assert expected
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


def save_baseline_checkpoint(directory, tokens=("|", *"abikmnu", "[UNK]", "[PAD]"), **changes):
    """As a notebook saves it: the blank in the middle, and <s> and </s> added after it."""
    directory.mkdir(exist_ok=True)
    (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(directory / "vocab.json"), unk_token="[UNK]", pad_token="[PAD]")
    transformers.Wav2Vec2BertProcessor(transformers.SeamlessM4TFeatureExtractor(), tokenizer).save_pretrained(directory)
    model = build_baseline_model(**{"add_adapter": True, "pad_token_id": 9} | changes)
    model.save_pretrained(directory)
    return model


def generate_noise(samples, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, samples).astype(np.float32)


@cache
def load_speech(seconds):
    """Synthetic sentences, with pauses between them."""
    return decode_audio(SAMPLE / "train.opus", "sample", 0, seconds).samples


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_record(run):
    return json.loads((run / "run.json").read_text(encoding="utf-8"))


def load_weights(run):
    return load_file(run / "model" / "model.safetensors")


def find_free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def run_python(*arguments, gpus=False, **options):
    hidden = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | hidden | options.pop("env", {})
    command = [sys.executable, *map(str, arguments)]
    options = {"cwd": ROOT} | options
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, **options)
