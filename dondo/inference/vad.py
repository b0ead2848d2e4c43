"""Voice activity detection (VAD) with Silero."""

from collections.abc import Iterator
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dondo.audio.decoding import Waveform
from dondo.inference.backends.onnx_runtime import open_session

VAD_HOP_SAMPLES = 512  # Silero gives one probability for each hop.
MAX_BRIEF_HOPS = 32  # About a second.
MIN_BRIEF_PROBABILITY = 0.4
MIN_ACTIVE_ENERGY_RATIO = 0.01  # Relative to the loudest hop.
_CONTEXT_SAMPLES = 64
_INITIAL_STATE = np.zeros((1, 1, 128), np.float32)
_TARGET_RMS = 0.1


@cache
def _load_vad_session() -> Any:
    # Located without importing the package, which would import torch and set it to one thread.
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    return open_session(Path(str(path)), thread_count=1)


def is_brief_speech(samples: Waveform) -> bool:
    """Whether the recording's only sound may be one short word, which ends before the VAD probability has risen."""
    padded = np.pad(samples, (0, -len(samples) % VAD_HOP_SAMPLES))
    energies = np.square(padded, dtype=np.float64).reshape(-1, VAD_HOP_SAMPLES).sum(axis=1)
    is_brief = np.count_nonzero(energies > MIN_ACTIVE_ENERGY_RATIO * energies.max()) <= MAX_BRIEF_HOPS
    return bool(is_brief and next(generate_speech_probabilities(samples)).max() >= MIN_BRIEF_PROBABILITY)


def generate_speech_probabilities(samples: Waveform, block_hops: int | None = None) -> Iterator[np.ndarray]:
    """One probability for each hop, computed lazily in blocks of `block_hops`, or in one. `samples` is not empty.

    The level is normalised first, since the recogniser is gain-invariant too.
    """
    hop_count = -(-len(samples) // VAD_HOP_SAMPLES)
    centered = np.zeros(_CONTEXT_SAMPLES + hop_count * VAD_HOP_SAMPLES, np.float32)
    np.subtract(samples, samples.mean(), out=centered[_CONTEXT_SAMPLES:][: len(samples)])
    windows = sliding_window_view(centered, _CONTEXT_SAMPLES + VAD_HOP_SAMPLES)[::VAD_HOP_SAMPLES]
    if not (rms := np.sqrt(np.square(centered).sum() / len(samples))):
        yield np.zeros(hop_count, np.float32)
        return
    state, block_hops = {"h": _INITIAL_STATE, "c": _INITIAL_STATE}, block_hops or hop_count
    for start in range(0, hop_count, block_hops):
        inputs = {"input": windows[start : start + block_hops] * np.float32(_TARGET_RMS / rms)} | state
        probabilities, state["h"], state["c"] = _load_vad_session().run(["speech_probs", "hn", "cn"], inputs)
        yield probabilities.ravel()
