"""The graph for sherpa-onnx: from a standardised waveform to log-probabilities, with the front end inside."""

from pathlib import Path
from typing import cast

import numpy as np
import onnx_ir
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import SeamlessM4TFeatureExtractor

from dondo.artifacts import sherpa
from dondo.artifacts.checkpoint import ModelInfo
from dondo.audio.fbank import FEATURE_DIM, FRAMES_PER_S, HOP_LENGTH, N_FFT, STACK_FACTOR, WIN_LENGTH
from dondo.errors import DondoError
from dondo.export.tracing import DYNAMIC, trace_module
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC, get_subsampling_factor
from dondo.text.vocabulary import Vocabulary

MAX_WEIGHT_BYTES = 2_100_000_000  # Protocol Buffers has a limit of 2 GiB, and Android reads the model as one buffer.
IR_VERSION = 9  # The oldest that has the opset, since apps bundle their own ONNX Runtime.
MIN_SAMPLES = WIN_LENGTH + (STACK_FACTOR - 1) * HOP_LENGTH
EXCLUDED_LOG_PROB = -1e4


class FrontEnd(nn.Module):
    """`extract_features` for [batch, samples] that sherpa-onnx has standardised, in operators that ONNX has."""

    def __init__(self) -> None:
        super().__init__()
        extractor = SeamlessM4TFeatureExtractor()
        # DC removal, pre-emphasis, the window and the DFT are linear, so their impulse responses are one kernel.
        impulses = (np.eye(WIN_LENGTH) - 1 / WIN_LENGTH) * 2**15
        impulses[:, 1:] -= 0.97 * impulses[:, :-1]
        spectra = np.fft.rfft(impulses * extractor.window, N_FFT).T
        self.dft_kernel = nn.Buffer(torch.tensor(np.concatenate([spectra.real, spectra.imag])[:, None]).float())
        self.mel_filters = nn.Buffer(torch.tensor(np.tile(extractor.mel_filters.T, 2)).float())

    def forward(self, samples: Tensor) -> Tensor:
        # CMVN cancels any gain except in digital silence, where energies are floored. Standardising a clip of variance
        # v leaves the variance v / (v + epsilon), from which the gain is recovered.
        variance = samples.double().square().mean(dim=1, keepdim=True).float()
        gain = (sherpa.VARIANCE_EPSILON / (1 - variance).clamp(min=sherpa.VARIANCE_EPSILON)).sqrt()
        padding = cast(int, torch.sym_max(0, MIN_SAMPLES - samples.shape[1]))
        samples = functional.pad(samples * gain, (0, padding))
        spectra = functional.conv1d(samples[:, None], self.dft_kernel, stride=HOP_LENGTH)
        energies = (self.mel_filters @ spectra.square()).clamp(min=torch.finfo(torch.float32).eps).log().mT
        window_count = energies.shape[1]
        centered = energies - energies.mean(dim=1, keepdim=True)
        normalized = centered / (centered.square().sum(dim=1, keepdim=True) / (window_count - 1) + 1e-7).sqrt()
        frame_count = window_count // STACK_FACTOR
        return normalized[:, : frame_count * STACK_FACTOR].reshape(samples.shape[0], frame_count, FEATURE_DIM)


class OutputMapping(nn.Module):
    """Converts [..., frames, labels] log-probabilities to the frame rate and the tokens that sherpa-onnx reads.

    The labels that decode to nothing join the blank, and 40 ms frames are repeated. Neither changes the greedy text.
    """

    def __init__(self, vocabulary: Vocabulary, stride: int) -> None:
        super().__init__()
        has_text = torch.tensor([bool(text) for text in vocabulary.token_texts])
        self.text_labels = nn.Buffer(has_text.nonzero()[:, 0])
        self.blank_labels = nn.Buffer((~has_text).nonzero()[:, 0])
        self.repeat_count = round(stride / FRAMES_PER_S / sherpa.FRAME_S)

    def forward(self, log_probs: Tensor) -> Tensor:
        blank = log_probs.index_select(-1, self.blank_labels).amax(dim=-1, keepdim=True)
        mapped = torch.cat([blank, log_probs.index_select(-1, self.text_labels)], dim=-1)
        return torch.stack([mapped] * self.repeat_count, dim=-2).flatten(-3, -2)


class _WaveformModel(nn.Module):
    def __init__(self, model: Wav2Vec2BertForCTC, info: ModelInfo, language: str | None) -> None:
        super().__init__()
        self.front_end, self.model = FrontEnd(), model
        self.output_mapping = OutputMapping(info.vocabulary, get_subsampling_factor(model.config))
        prefix = info.add_language_prefix(np.zeros((0, FEATURE_DIM), np.float32), language)
        self.prefix = nn.Buffer(torch.from_numpy(prefix))
        self.silence = nn.Buffer(torch.tensor([0.0] + [EXCLUDED_LOG_PROB] * len(self.output_mapping.text_labels)))

    def forward(self, samples: Tensor) -> Tensor:
        features = self.front_end(samples)
        if len(self.prefix):
            features = torch.cat([self.prefix[None], features], dim=1)
        log_probs = self.output_mapping(self.model(features).logits.log_softmax(dim=-1))
        # A clip shorter than one frame was padded, because an error in the graph would end the app. It has no text.
        return torch.where(torch.full((), samples.shape[1], dtype=torch.int64) < MIN_SAMPLES, self.silence, log_probs)


def trace_sherpa_graph(model: Wav2Vec2BertForCTC, info: ModelInfo, language: str | None, path: Path) -> None:
    """Write the graph and its weights to one file, with the prefix of `language`, a code of `info.languages`.

    Raises:
        DondoError: If the weights exceed MAX_WEIGHT_BYTES.
    """
    if (size_bytes := sum(tensor.nbytes for tensor in model.state_dict().values())) > MAX_WEIGHT_BYTES:
        raise DondoError(
            f"The weights ({size_bytes / 1e9:.1f} GB) exceed the {MAX_WEIGHT_BYTES / 1e9:.1f} GB that fit in one ONNX "
            "file, as sherpa-onnx needs on Android. Use --precision int8, or a model with fewer layers."
        )
    onnx_model = trace_module(
        _WaveformModel(model, info, language),
        (torch.zeros(1, 16_000),),  # sherpa-onnx passes one clip at a time.
        ({1: DYNAMIC},),
        [sherpa.INPUT_NAME],
        [sherpa.OUTPUT_NAME],
    )
    onnx_model.ir_version = IR_VERSION
    onnx_ir.save(onnx_model, path)
