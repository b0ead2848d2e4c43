"""Online cepstral mean and variance normalisation (CMVN), for streams, which have no per-utterance statistics."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dondo.audio.decoding import SAMPLE_RATE, Waveform
from dondo.audio.fbank import (
    BLOCK_WINDOWS,
    FEATURE_DIM,
    FRAMES_PER_S,
    HOP_LENGTH,
    MEL_BINS,
    WIN_LENGTH,
    Features,
    compute_frame_count,
    compute_log_mel,
    compute_sample_count,
)

# Checkpoints are trained with these values, so changing one changes the checkpoint format.
HISTORY_WINDOWS = 10 * SAMPLE_RATE // HOP_LENGTH
PRIOR_WINDOWS = 2 * SAMPLE_RATE // HOP_LENGTH
STATIONARITY_WINDOWS = SAMPLE_RATE // HOP_LENGTH // 2
MAX_STATIONARY_RANGE = 1.0  # Peak-to-peak mean log energy of stationary noise: about 4 dB.
SILENCE_LOG_ENERGY = -8.0  # Far below the mean log energy of a one-bit signal.
VARIANCE_FLOOR = 0.01
TAIL_PADDING_FRAMES = 16  # Trailing silence, which covers the emission delay of a chunk-trained model.

TAIL_PADDING = np.zeros(TAIL_PADDING_FRAMES * SAMPLE_RATE // FRAMES_PER_S, np.float32)


@dataclass(frozen=True)
class CmvnStats:
    """Global CMVN statistics: the per-bin mean and variance of the log-mel energies of an average clip."""

    mean: tuple[float, ...]
    variance: tuple[float, ...]

    @classmethod
    def from_waveforms(cls, clips: Iterable[Waveform]) -> "CmvnStats":
        """Average the statistics of `clips`, excluding silence and stationary noise."""
        log_mels = map(compute_log_mel, clips)
        active = (energies[_detect_activity([OnlineCmvn()], energies[None])[0]] for energies in log_mels)
        moments = [(energies.mean(axis=0), energies.var(axis=0)) for energies in active if len(energies)]
        mean, variance = np.mean(moments or [(np.zeros(MEL_BINS), np.ones(MEL_BINS))], axis=0).round(3).tolist()
        return cls(tuple(mean), tuple(variance))


class OnlineCmvn:
    """Sliding-window CMVN over the last 10 s of active audio. The weight of `prior` decays to 0 as the window fills.

    Silence and stationary noise are excluded, so a long pause does not change how the next speech is normalised.
    """

    def __init__(self, prior: CmvnStats | None = None) -> None:
        mean, variance = np.array([prior.mean, prior.variance] if prior else np.zeros((2, MEL_BINS)))
        self._prior_moments = np.stack([mean, variance + mean**2])
        self._prior_windows = PRIOR_WINDOWS if prior else 1e-6
        self._levels = np.full(STATIONARITY_WINDOWS - 1, np.inf)
        self._active_count = 0
        # A ring buffer of the active energies, and a last row of zeros for the inactive windows.
        self._history = np.zeros((HISTORY_WINDOWS + 1, MEL_BINS), np.float32)
        self._sums = np.zeros((2, MEL_BINS))  # Of the energies in the ring buffer, and of their squares.

    def update(self, energies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Consume the next STFT windows, and return the mean and standard deviation after each, as [windows, bins]."""
        mean, std = update_cmvn_batch([self], energies[None])
        return mean[0], std[0]


def update_cmvn_batch(states: Sequence[OnlineCmvn], energies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`OnlineCmvn.update` for each row of [streams, windows, bins] energies."""
    starts = range(0, energies.shape[1], BLOCK_WINDOWS)  # A block must not be longer than the ring buffer.
    blocks = [_update_block(states, energies[:, start : start + BLOCK_WINDOWS]) for start in starts]
    mean, std = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=2)
    return mean, std


def _detect_activity(states: Sequence[OnlineCmvn], energies: np.ndarray) -> np.ndarray:
    """Consume the next STFT windows. The [streams, windows] result is false on silence and stationary noise."""
    level = energies.mean(axis=2)
    high = low = levels = np.concatenate([np.array([state._levels for state in states]), level], axis=1)
    for state, latest_levels in zip(states, levels[:, level.shape[1] :], strict=True):
        state._levels[:] = latest_levels
    width = 1
    while shift := min(width, STATIONARITY_WINDOWS - width):  # A sliding maximum and minimum, by doubling the width.
        high, low = np.maximum(high[:, shift:], high[:, :-shift]), np.minimum(low[:, shift:], low[:, :-shift])
        width += shift
    return (high - low > MAX_STATIONARY_RANGE) & (level > SILENCE_LOG_ENERGY)


def _update_block(states: Sequence[OnlineCmvn], energies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_active = _detect_activity(states, energies)
    active_counts = np.array([[state._active_count] for state in states]) + is_active.cumsum(axis=1)
    ring_indices = np.where(is_active, (active_counts - 1) % HISTORY_WINDOWS, HISTORY_WINDOWS)
    added = np.multiply(energies, is_active[..., None], dtype=np.float32)
    evicted = np.empty_like(added)
    for row, state in enumerate(states):
        evicted[row] = state._history.take(ring_indices[row], axis=0)
        state._history[ring_indices[row]] = added[row]
    # [moment, stream, window, bin], in float64, so that they do not drift in a stream of any length.
    sums = np.empty((2, *added.shape))
    np.subtract(added, evicted, out=sums[0], dtype=np.float64)
    np.multiply(sums[0], np.add(added, evicted, dtype=np.float64), out=sums[1])
    sums[:, :, 0] += np.array([state._sums for state in states]).swapaxes(0, 1)
    sums.cumsum(axis=2, out=sums)
    for row, (state, active_count) in enumerate(zip(states, active_counts[:, -1].tolist(), strict=True)):
        state._sums[:], state._active_count = sums[:, row, -1], active_count
    counts = np.minimum(active_counts, HISTORY_WINDOWS)[..., None]
    weights = np.array([[[state._prior_windows]] for state in states]) * (1 - counts / HISTORY_WINDOWS)
    if weights.any():
        sums += weights * np.array([state._prior_moments for state in states]).swapaxes(0, 1)[:, :, None]
    mean, variance = np.multiply(sums, 1 / (counts + weights), out=sums)
    variance -= mean * mean
    return mean, np.sqrt(np.maximum(variance, VARIANCE_FLOOR, out=variance), out=variance)


def apply_cmvn(energies: np.ndarray, mean: np.ndarray, std: np.ndarray) -> Features:
    """Normalise [..., windows, bins] log-mel energies, and stack them into feature frames."""
    return ((energies - mean) / std).astype(np.float32).reshape(*energies.shape[:-2], -1, FEATURE_DIM)


def extract_chunk_features(
    chunks: Sequence[Waveform], states: Sequence[OnlineCmvn], mapper: Callable[..., Iterable[np.ndarray]] = map
) -> Features:
    """Return the [streams, frames, 160] features of equal-length chunks, each of a whole number of frames.

    `mapper` is `map` or a parallel equivalent, and computes the log-mel energies of each group of chunks.
    """
    group_size = max(1, BLOCK_WINDOWS * HOP_LENGTH // (len(chunks[0]) - WIN_LENGTH))
    groups = [slice(start, start + group_size) for start in range(0, len(chunks), group_size)]
    log_mels = mapper(compute_log_mel, (np.array(chunks[group]) for group in groups))
    return np.concatenate(
        [
            apply_cmvn(energies, *update_cmvn_batch(states[group], energies))
            for group, energies in zip(groups, log_mels, strict=True)
        ]
    )


def extract_streaming_features(samples: Waveform, prior: CmvnStats) -> Features:
    """Return the features that streaming inference computes for a clip, including the trailing silence."""
    samples = np.concatenate([samples, TAIL_PADDING])
    sample_count = compute_sample_count(compute_frame_count(len(samples)))
    return extract_chunk_features([samples[:sample_count]], [OnlineCmvn(prior)])[0]
