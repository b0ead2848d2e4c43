"""SpecAugment, proportional to each clip's length. The language prefix is never masked."""

from dataclasses import dataclass

import numpy as np

from dondo.audio.fbank import MEL_BINS, STACK_FACTOR

FREQUENCY_MASK_COUNT = 2


@dataclass(frozen=True)
class SpecAugment:
    """SpecAugment's time and frequency masks. The defaults mask nothing."""

    time_mask_ratio: float = 0.0  # The expected fraction of frames that is masked, before overlaps.
    time_mask_frames: int = 10  # The length of one time mask.
    max_frequency_mask_bins: int = 0

    def sample_time_mask(self, frame_count: int, prefix_length: int, rng: np.random.Generator) -> np.ndarray:
        """Return a boolean [frame_count] array, true where the encoder's input is masked."""
        mask = np.zeros(frame_count, bool)
        speech_frames, span_frames = frame_count - prefix_length, self.time_mask_frames
        if speech_frames >= 2 * span_frames:
            span_count = int(self.time_mask_ratio * speech_frames / span_frames + rng.random())
            for start in rng.integers(prefix_length, frame_count - span_frames, span_count, endpoint=True):
                mask[start : start + span_frames] = True
        return mask

    def mask_frequencies(self, features: np.ndarray, prefix_length: int, rng: np.random.Generator) -> np.ndarray:
        """Return a copy of `features` with random mel bands set to zero."""
        keep_mask = np.ones(MEL_BINS, np.float32)
        for bin_count in rng.integers(0, self.max_frequency_mask_bins, FREQUENCY_MASK_COUNT, endpoint=True):
            start = rng.integers(0, MEL_BINS - bin_count, endpoint=True)
            keep_mask[start : start + bin_count] = 0
        return np.concatenate([features[:prefix_length], features[prefix_length:] * np.tile(keep_mask, STACK_FACTOR)])
