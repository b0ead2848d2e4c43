"""Checking that two copies of a model, such as a checkpoint and its ONNX export, give the same output."""

from pathlib import Path

import numpy as np

from dondo.audio.decoding import Waveform, decode_audio

MAX_TV_DISTANCE = {"int8": 0.15, "fp32": 0.002}  # By precision.
MIN_AVERAGED_FRAMES = 25  # So that one uncertain frame cannot fail a very short clip.
_SAMPLE_AUDIO = Path(__file__).parents[1] / "sample" / "dev.opus"


def load_sample_speech(duration_s: float) -> Waveform:
    """Load synthetic speech from the demo's dev set."""
    return decode_audio(_SAMPLE_AUDIO, _SAMPLE_AUDIO, 0.4, duration_s).samples


def compute_tv_distance(expected: np.ndarray, actual: np.ndarray) -> float:
    """Compute the mean total variation distance between two `[frames, tokens]` arrays of log-probabilities.

    Returns:
        The sum over frames divided by their number, or by `MIN_AVERAGED_FRAMES` if larger; 1.0 if the shapes differ.
    """
    if expected.shape != actual.shape:
        return 1.0
    distances = np.abs(np.exp(expected) - np.exp(actual)).sum(axis=1) / 2
    return float(distances.sum() / max(len(distances), MIN_AVERAGED_FRAMES))
