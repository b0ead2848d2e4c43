"""Spectral audio fingerprints that are robust to re-encoding, resampling, padding and gain."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dondo.artifacts.fingerprints import FINGERPRINT_BYTES
from dondo.audio.decoding import SAMPLE_RATE, Waveform

_WIN_LENGTH, _HOP_LENGTH = 512, 128
_HANN_WINDOW = np.hanning(_WIN_LENGTH).astype(np.float32)
_BAND_EDGES = (np.geomspace(280, 3300, 10) * _WIN_LENGTH / SAMPLE_RATE).astype(int)  # The telephone band.
_TIME_BINS = np.linspace(-1.7, 1.7, 33)  # Time bin centres, in standard deviations of the energy over time.
assert (len(_BAND_EDGES) - 2) * (len(_TIME_BINS) - 1) == 8 * FINGERPRINT_BYTES
MIN_CLIP_SAMPLES = 16 * _HOP_LENGTH + _WIN_LENGTH
MAX_DIFFERING_BITS = 48  # Of 256. Unrelated clips differ in about half.
MAX_SPREAD_CHANGE_RATIO = 0.05
_NEIGHBOUR_COUNT = 4


def compute_fingerprint(samples: Waveform) -> tuple[bytes, float]:
    """Return 256 bits that encode changes of the spectral slope, and the energy's standard deviation in seconds.

    Time is measured from the energy centroid in standard deviations, so codec delay and added silence have no effect.
    The bits are empty for silent or very short audio.
    """
    if len(samples) < MIN_CLIP_SAMPLES:
        return b"", 0.0
    spectrum = np.fft.rfft(sliding_window_view(samples, _WIN_LENGTH)[::_HOP_LENGTH] * _HANN_WINDOW)[
        :, : _BAND_EDGES[-1]
    ]
    bands = np.add.reduceat(spectrum.real**2 + spectrum.imag**2, _BAND_EDGES[:-1], axis=1, dtype=np.float64)
    energy = bands.sum(axis=1)
    if not energy.any():
        return b"", 0.0
    weights, times = energy / energy.sum(), np.arange(len(bands))
    centroid = (weights * times).sum()
    spread = max(np.sqrt((weights * (times - centroid) ** 2).sum()), 1.0)
    # Sum over overlapping time bins, as differences of the cumulative sum at fractional frame indices.
    cumulative = np.cumsum(np.sqrt(bands), axis=0)
    bin_width = _TIME_BINS[1] - _TIME_BINS[0]
    edges = centroid + spread * np.stack([_TIME_BINS - bin_width, _TIME_BINS + bin_width])
    bin_sums = np.stack(
        [np.diff(np.interp(edges, times, band_cumulative), axis=0)[0] for band_cumulative in cumulative.T]
    )
    log_sums = np.log(bin_sums + 0.01 * bin_sums.mean())
    return np.packbits(np.diff(np.diff(log_sums, axis=0), axis=1).T > 0).tobytes(), float(
        spread * _HOP_LENGTH / SAMPLE_RATE
    )


def group_matching_fingerprints(fingerprints: Sequence[bytes], spreads: Sequence[float]) -> list[list[int]]:
    """Return groups of indices whose fingerprints match, in O(n log n).

    Copies almost surely share one of the 16-bit words, so sorting by that word and then by spread makes them adjacent.
    """
    indices = np.flatnonzero([bool(bits) for bits in fingerprints])
    bits = np.frombuffer(b"".join(fingerprints), np.uint16).reshape(-1, FINGERPRINT_BYTES // 2)
    spread = np.asarray(spreads)[indices]
    by_spread = np.argsort(spread, kind="stable")
    pairs = np.zeros(0, np.int64)
    for keys in bits.T:
        order = by_spread[np.argsort(keys[by_spread], kind="stable")]
        sorted_bits, sorted_spread = bits[order].view(np.uint64), spread[order]
        for distance in range(1, _NEIGHBOUR_COUNT + 1):
            differing = np.bitwise_count(sorted_bits[distance:] ^ sorted_bits[:-distance]).sum(axis=1)
            is_close = np.abs(sorted_spread[distance:] / sorted_spread[:-distance] - 1) <= MAX_SPREAD_CHANGE_RATIO
            matches = np.flatnonzero(is_close & (differing <= MAX_DIFFERING_BITS))
            pairs = np.union1d(pairs, indices[order[matches]] * len(fingerprints) + indices[order[matches + distance]])

    groups: dict[int, list[int]] = {}
    for pair in pairs.tolist():
        smaller, larger = sorted((groups.setdefault(row, [row]) for row in divmod(pair, len(fingerprints))), key=len)
        if smaller is not larger:
            larger += smaller
            groups.update(dict.fromkeys(smaller, larger))
    return sorted(sorted(group) for index, group in groups.items() if index == group[0])
