"""Feature extraction: the Kaldi-style log-mel filterbank of w2v-BERT 2.0, and DONDO's language prefix."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from dondo.audio.decoding import SAMPLE_RATE, Waveform

WIN_LENGTH = 400
HOP_LENGTH = 160
N_FFT = 512
MEL_BINS = 80
STACK_FACTOR = 2
FEATURE_DIM = MEL_BINS * STACK_FACTOR
FRAMES_PER_S = SAMPLE_RATE // (HOP_LENGTH * STACK_FACTOR)

_PREEMPHASIS = 0.97
_ENERGY_FLOOR = float(np.finfo(np.float32).eps)
_POVEY_WINDOW = np.hanning(WIN_LENGTH) ** 0.85 * 2**15  # Kaldi works on the 16-bit scale.
BLOCK_WINDOWS = 256  # STFT windows processed at a time, few enough to fit the CPU cache.
# The filterbank is applied in matmuls this small, since larger ones would start BLAS threads that compete with torch's.
_MATMUL_WINDOWS, _MATMUL_FILTERS = 64, 20

Features = NDArray[np.float32]


def compute_frame_count(sample_count: int) -> int:
    """Return the number of stacked feature frames. A trailing unpaired STFT window is dropped."""
    return max(0, 1 + (sample_count - WIN_LENGTH) // HOP_LENGTH) // STACK_FACTOR


def compute_sample_count(frame_count: int) -> int:
    """Return the number of samples that `frame_count` feature frames read."""
    return (frame_count * STACK_FACTOR - 1) * HOP_LENGTH + WIN_LENGTH


def extract_features(samples: Waveform) -> Features:
    """Return [frames, 160] log-mel energies, with per-utterance CMVN, stacked in pairs."""
    frames = compute_frame_count(len(samples))
    if not frames:
        return np.zeros((0, FEATURE_DIM), np.float32)
    # Same dtype and summation order as Transformers: on some clips the encoder amplifies a 1-ULP difference 1000x.
    energies = np.asfortranarray(compute_log_mel(samples), np.float32)
    energies = (energies - energies.mean(axis=0)) / np.sqrt(energies.var(axis=0, ddof=1) + 1e-7)
    return energies[: frames * STACK_FACTOR].reshape(frames, FEATURE_DIM)


def compute_log_mel(samples: Waveform) -> NDArray[np.float64]:
    """Return the [..., windows, 80] log-mel energies of [..., samples], without CMVN."""
    starts = range(0, samples.shape[-1] - WIN_LENGTH + 1, BLOCK_WINDOWS * HOP_LENGTH)
    block_samples = (BLOCK_WINDOWS - 1) * HOP_LENGTH + WIN_LENGTH
    blocks = [_compute_log_mel_block(samples[..., start : start + block_samples]) for start in starts]
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=-2)


def prepend_language_prefix(features: Features, language_id: int, prefix_frames: int) -> Features:
    """Prepend `prefix_frames` frames that are one-hot at `language_id`."""
    prefix = np.zeros((prefix_frames, FEATURE_DIM), np.float32)
    prefix[:, language_id] = 1.0
    return np.concatenate([prefix, features])


def _compute_log_mel_block(samples: Waveform) -> NDArray[np.float64]:
    signal = np.ascontiguousarray(samples, np.float64)  # A float32 FFT would change quiet bins by over 1e-4.
    # Pre-emphasis is applied once to the signal, and not to each of the overlapping windows. It scales a window's
    # mean by a constant, and differs only at its first sample, where the Povey window is zero.
    emphasized = signal * -_PREEMPHASIS
    emphasized[..., 1:] = emphasized[..., :-1] + signal[..., 1:]
    offsets = np.einsum("...i->...", _view_windows(signal)) * ((1 - _PREEMPHASIS) / WIN_LENGTH)
    windows = _view_windows(emphasized) - offsets[..., None]
    padded = np.zeros((offsets.size, N_FFT))
    np.multiply(windows.reshape(-1, WIN_LENGTH), _POVEY_WINDOW, out=padded[:, :WIN_LENGTH])
    parts = np.square(np.fft.rfft(padded).astype(np.complex64).view(np.float32), dtype=np.float64)  # As Transformers.
    power = np.zeros((-(-offsets.size // _MATMUL_WINDOWS), _MATMUL_WINDOWS, N_FFT // 2 + 1))
    np.add(parts[:, ::2], parts[:, 1::2], out=power.reshape(-1, power.shape[2])[: offsets.size])
    energies = np.concatenate([power[..., bins] @ weights for bins, weights in _build_mel_filters()], axis=2)
    energies = energies.reshape(-1, MEL_BINS)[: offsets.size].reshape(*offsets.shape, MEL_BINS)
    return np.log(np.maximum(energies, _ENERGY_FLOOR, out=energies), out=energies)


def _view_windows(signal: np.ndarray) -> np.ndarray:
    """[..., windows, WIN_LENGTH] of a contiguous array. `sliding_window_view` has more overhead."""
    shape = (*signal.shape[:-1], 1 + (signal.shape[-1] - WIN_LENGTH) // HOP_LENGTH, WIN_LENGTH)
    strides = (*signal.strides[:-1], HOP_LENGTH * signal.itemsize, signal.itemsize)
    return np.ndarray(shape, signal.dtype, signal.data, strides=strides)


@cache
def _build_mel_filters() -> list[tuple[slice, np.ndarray]]:
    """The triangular filters in groups: the FFT bins that a group covers, and its [bins, filters] weights."""

    def hertz_to_mel(hertz: np.ndarray) -> np.ndarray:
        return 1127.0 * np.log1p(hertz / 700.0)

    low, high = hertz_to_mel(np.array([20.0, SAMPLE_RATE / 2]))
    edges, spacing = np.linspace(low, high, MEL_BINS + 2, retstep=True)
    distance = np.abs(hertz_to_mel(np.fft.rfftfreq(N_FFT, 1 / SAMPLE_RATE)) - edges[1:-1, None]) / spacing
    groups = []
    for weights in np.split(np.maximum(1 - distance, 0), MEL_BINS // _MATMUL_FILTERS):
        first, *_, last = np.flatnonzero(weights.any(axis=0))
        groups.append((slice(first, last + 1), np.ascontiguousarray(weights[:, first : last + 1].T)))
    return groups
