"""Data augmentation of a waveform and its features: speed and tempo, additive noise and the telephone channel."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dondo.audio.decoding import SAMPLE_RATE, Waveform, resample
from dondo.audio.fbank import FEATURE_DIM, FRAMES_PER_S, MEL_BINS, STACK_FACTOR, Features, compute_frame_count
from dondo.data.noise import NoiseMixer, mix_at_snr
from dondo.training.recipe.schema import AugmentSection

TELEPHONE_BAND_HZ = (300, 3400)
TELEPHONE_TRANSITION_HZ = 100
MAX_LABELS_PER_S = 20  # Tempo perturbation stops at this speaking rate. Broadcast Swahili averages 16.
NOISE_PERIOD_SAMPLES = 2**15
NOISE_BAND_COUNT = 8
MU = 255  # G.711 mu-law companding, with 8 bits per sample.

FrontEnd = Callable[[Waveform], Features]
FeatureAugmentation = Callable[[Waveform, FrontEnd], Features]


@dataclass(frozen=True)
class Augmenter:
    """Applies a recipe's `augment` section."""

    settings: AugmentSection
    noise: NoiseMixer | None
    subsampling_factor: int

    @cached_property
    def key(self) -> str:
        """A hash that is equal for augmenters that give equal results from the same random generator."""
        settings = self.settings.model_dump_json(exclude={"noise", "copies"})
        inputs = (settings, self.noise and list(self.noise.checksums), self.subsampling_factor)
        return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:12]

    @property
    def max_length_factor(self) -> float:
        """An upper bound on the ratio of an augmented clip's length to the original's."""
        return 1 / min(1, *self.settings.speeds) / min(1, *self.settings.tempo)

    def extract_training_features(
        self, samples: Waveform, front_end: FrontEnd, rng: np.random.Generator, min_output_frames: int
    ) -> Features:
        """Return the augmented features of `samples`, with at least the `min_output_frames` that CTC needs."""
        samples = self.augment_training_waveform(samples, rng, min_output_frames)
        # The tail is the silence that a streaming front end appends.
        speech, tail = np.split(front_end(samples), [compute_frame_count(len(samples))])
        min_frames = min_output_frames * max(FRAMES_PER_S / MAX_LABELS_PER_S, self.subsampling_factor)
        tempo = rng.uniform(*np.minimum(self.settings.tempo, max(1, len(speech) / min_frames)))
        return np.concatenate([change_tempo(speech, tempo), tail])

    def augment_training_waveform(
        self, samples: Waveform, rng: np.random.Generator, min_output_frames: int
    ) -> Waveform:
        """Speed perturbation is skipped if it leaves fewer than the `min_output_frames` that CTC needs."""
        settings = self.settings
        if (speed := rng.choice(settings.speeds)) != 1:
            perturbed = resample(samples, round(SAMPLE_RATE * speed))
            if compute_frame_count(len(perturbed)) >= min_output_frames * self.subsampling_factor:
                samples = perturbed
        if self.noise and rng.random() < settings.noise_share:
            samples = self.noise.add_noise(samples, rng, rng.uniform(*settings.snr_db))
        elif settings.synthetic_noise_share and rng.random() < settings.synthetic_noise_share:
            samples = mix_at_snr(samples, synthesize_noise(len(samples), rng), rng.uniform(*settings.snr_db))
        return simulate_telephone(samples) if rng.random() < settings.telephone_share else samples

    def augment_validation_waveform(self, samples: Waveform, rng: np.random.Generator) -> Waveform:
        """Augment every row, so that the score is not mostly that of clean rows."""
        if not self.noise:
            return simulate_telephone(samples)
        samples = self.noise.add_noise(samples, rng, float(np.mean(self.settings.snr_db)))
        return simulate_telephone(samples) if rng.random() < self.settings.telephone_share else samples


def synthesize_noise(sample_count: int, rng: np.random.Generator) -> Waveform:
    """Return Gaussian noise with a random spectrum, from white to brown, whose level varies up to 8 times a second."""

    def sample_gains(positions: np.ndarray, knot_count: int, std_db: float) -> np.ndarray:
        knots = np.linspace(0, positions[-1], knot_count)
        return np.interp(positions, knots, 10 ** (rng.normal(0, std_db, knot_count) / 20))

    frequencies = np.fft.rfftfreq(NOISE_PERIOD_SAMPLES, 1 / SAMPLE_RATE)
    slope = np.maximum(frequencies, 50) ** -rng.random()
    spectrum = slope * sample_gains(np.log1p(frequencies / 700), NOISE_BAND_COUNT, 5)  # Bands on the mel scale.
    period = np.fft.irfft(np.fft.rfft(rng.standard_normal(NOISE_PERIOD_SAMPLES)) * spectrum)
    knot_count = 2 + int(sample_count / SAMPLE_RATE * rng.uniform(0.5, 8))
    envelope = sample_gains(np.arange(sample_count), knot_count, rng.uniform(0, 8))
    return (np.resize(period, sample_count) * envelope).astype(np.float32)


def change_tempo(features: Features, factor: float) -> Features:
    """Speed up by `factor` with the same pitch, by dropping or repeating 10 ms filterbank windows."""
    window_count = max(1, int(len(features) / factor)) * STACK_FACTOR
    windows = features.reshape(-1, MEL_BINS)
    return windows[np.arange(window_count) * len(windows) // window_count].reshape(-1, FEATURE_DIM)


def simulate_telephone(samples: Waveform) -> Waveform:
    """Apply the telephone band-pass filter and 8-bit mu-law quantization."""
    if not samples.any():
        return samples
    fft_size = 1 << len(samples).bit_length()
    low_hz, high_hz = TELEPHONE_BAND_HZ
    edges = (low_hz - TELEPHONE_TRANSITION_HZ, low_hz, high_hz, high_hz + TELEPHONE_TRANSITION_HZ)
    frequency_response = np.interp(np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE), edges, (0, 1, 1, 0))

    def apply_band_pass(signal: np.ndarray) -> np.ndarray:
        return np.fft.irfft(np.fft.rfft(signal, fft_size) * frequency_response)[: len(samples)]

    filtered = apply_band_pass(samples)
    peak = np.abs(filtered).max()
    levels = np.round(127 * np.log1p(MU * np.abs(filtered) / peak) / np.log1p(MU))
    return apply_band_pass(np.sign(filtered) * peak * np.expm1(levels / 127 * np.log1p(MU)) / MU).astype(np.float32)
