"""dondo and the Transformers baseline, with equal settings. Needs only torch, transformers and accelerate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from dondo.artifacts.checkpoint import ModelInfo, StreamingInfo
from dondo.audio.chunking import CHUNK_SIZES_MS, LEFT_CONTEXT_MS
from dondo.audio.decoding import SAMPLE_RATE, Waveform
from dondo.audio.fbank import FRAMES_PER_S, compute_frame_count, extract_features
from dondo.audio.online_cmvn import CmvnStats
from dondo.inference.backends.pytorch import TorchBackend
from dondo.inference.batching import create_length_sorted_batches
from dondo.inference.recognizer import Recognizer
from dondo.model.ops import cpu
from dondo.model.ops.selection import select_kernels
from dondo.model.precision import autocast, choose_device, choose_dtype
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.text.normalizer import TextRules
from dondo.text.vocabulary import Vocabulary
from dondo.training.data.dataset import Example, MicrobatchDataset
from dondo.training.data.sampler import DurationBatchSampler
from dondo.training.data.spec_augment import SpecAugment
from dondo.training.distributed import disable_malloc_trim, get_dataloader_worker_count
from dondo.training.trainer import CtcTrainer, build_training_arguments

LABEL_COUNT = 40
CHARACTERS_PER_S = 10
NO_RULES = TextRules({})  # The standard ones need more than the core stack.


@dataclass(frozen=True)
class Setup:
    layers: int
    precision: str
    device_name: str | None
    step_s: float
    weights: str | None  # A Hub id or directory; None for random weights.
    baseline_attention: str = "sdpa"
    onednn: bool = True

    @property
    def device(self) -> torch.device:
        return choose_device(self.device_name)

    @property
    def dtype(self) -> torch.dtype:
        return choose_dtype(self.precision, self.device)

    def build_config(self, **options: Any) -> transformers.Wav2Vec2BertConfig:
        """The defaults are w2v-BERT 2.0's. LayerDrop would make the baseline's work vary from step to step."""
        return transformers.Wav2Vec2BertConfig(num_hidden_layers=self.layers, layerdrop=0.0, **options)

    def build_model(self, system: str) -> Any:
        cpu.USE_ONEDNN &= self.onednn
        options = {"attn_implementation": self.baseline_attention} if system == "baseline" else {}
        config = self.build_config(
            vocab_size=LABEL_COUNT, add_adapter=True, apply_spec_augment=False, ctc_loss_reduction="mean", **options
        )
        model_class = transformers.Wav2Vec2BertForCTC if system == "baseline" else Wav2Vec2BertForCTC
        torch.manual_seed(0)
        if self.weights:
            return model_class.from_pretrained(self.weights, config=config).to(self.device)
        with self.device:
            return model_class(config).to(self.device)


def generate_noise(seconds: float) -> Waveform:
    return np.random.default_rng(0).normal(0, 0.1, round(seconds * SAMPLE_RATE)).astype(np.float32)


def build_recognizer(setup: Setup) -> Recognizer:
    backend = TorchBackend.from_model(setup.build_model("dondo"), setup.device, setup.dtype)
    vocabulary = Vocabulary().add_characters(
        chr(ord("A") + label) for label in range(LABEL_COUNT - len(Vocabulary().tokens))
    )
    streaming = StreamingInfo(CHUNK_SIZES_MS, LEFT_CONTEXT_MS, CmvnStats.from_waveforms([generate_noise(1)]))
    return Recognizer(backend, ModelInfo(vocabulary, rules=NO_RULES, streaming=streaming))


def build_inference_function(system: str, setup: Setup) -> Callable[[Waveform], np.ndarray]:
    """Samples to log-probabilities, front end included."""
    if system == "dondo":
        return build_recognizer(setup).log_probs
    model, device, dtype = setup.build_model(system).eval(), setup.device, setup.dtype
    extractor = transformers.SeamlessM4TFeatureExtractor()

    def run_baseline(samples: Waveform) -> np.ndarray:
        inputs = extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").to(device)
        with torch.inference_mode(), autocast(device, dtype):
            return model(**inputs).logits[0].float().log_softmax(dim=-1).cpu().numpy()

    return run_baseline


def _build_arguments(setup: Setup, directory: str, **options: Any) -> transformers.TrainingArguments:
    options |= {"learning_rate": 1e-5, "dataloader_num_workers": get_dataloader_worker_count(setup.device)}
    return build_training_arguments(directory, setup.device, setup.dtype, **options)


def _draw_labels(duration_s: float) -> np.ndarray:
    return np.random.default_rng(0).integers(1, LABEL_COUNT, int(CHARACTERS_PER_S * duration_s))


def build_dondo_trainer(setup: Setup, durations: Sequence[float], epochs: int, directory: str) -> Any:
    """It extracts features at each step."""
    if setup.device.type == "cpu":
        disable_malloc_trim()
    examples = [
        Example(
            partial(extract_features, clip := generate_noise(seconds)),
            compute_frame_count(len(clip)),
            0,
            _draw_labels(seconds),
        )
        for seconds in durations
    ]
    frames = [example.frame_count for example in examples]
    sampler = DurationBatchSampler(frames, ["und"] * len(frames), setup.step_s * FRAMES_PER_S, 0, [0], stride=2)
    step_count = sum(len(shard) for epoch in range(epochs) for shard in sampler.generate_epoch(epoch))
    model = setup.build_model("dondo")
    model.freeze_layers(0)
    model.set_kernels(select_kernels(model.config, setup.device, setup.dtype, training=True))
    multiple = model.kernels.capacity_multiple
    dataset = MicrobatchDataset(examples, sampler, step_count, SpecAugment(), capacity_multiple=multiple)
    return CtcTrainer(model, _build_arguments(setup, directory, max_steps=step_count), dataset)


def build_baseline_trainer(
    setup: Setup, durations: Sequence[float], epochs: int, directory: str, *, by_duration: bool = False
) -> Any:
    """Its features are precomputed, as in Transformers' recipe.

    With `by_duration`, a batch holds clips of similar length up to `setup.step_s`, instead of a fixed clip count.
    """
    rows: list[Any] = [
        {
            "input_features": torch.from_numpy(extract_features(generate_noise(seconds))),
            "labels": torch.from_numpy(labels),
        }
        for seconds, labels in zip(durations, map(_draw_labels, durations), strict=True)
    ]
    options: dict[str, Any] = {
        "per_device_train_batch_size": max(1, round(setup.step_s / np.mean(durations))),
        "train_sampling_strategy": "group_by_length",
    }
    if by_duration:
        rows = [
            pad_rows([rows[index] for index in batch])
            for batch in create_length_sorted_batches(durations, setup.step_s)
        ]
        options = {"per_device_train_batch_size": 1}
    trainer = transformers.Trainer(
        setup.build_model("baseline"),
        _build_arguments(setup, directory, num_train_epochs=epochs, **options),
        train_dataset=rows,
        data_collator=itemgetter(0) if by_duration else pad_rows,
        processing_class=transformers.SeamlessM4TFeatureExtractor(),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def pad_rows(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    features = [row["input_features"] for row in rows]
    return {
        "input_features": pad_sequence(features, batch_first=True),
        "attention_mask": pad_sequence([torch.ones(len(row), dtype=torch.long) for row in features], batch_first=True),
        "labels": pad_sequence([row["labels"] for row in rows], batch_first=True, padding_value=-100),
    }
