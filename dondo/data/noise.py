"""Background noise from recordings, mixed into speech at a chosen signal-to-noise ratio."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dondo.audio.decoding import MAX_CLIP_S, SAMPLE_RATE, Waveform
from dondo.data.audio_info import inspect_all_audio
from dondo.data.checks import MIN_PEAK_AMPLITUDE
from dondo.data.readers.sources import read_recordings
from dondo.data.utterance import Utterance
from dondo.errors import AudioError, DondoError

MAX_ABS_SNR_DB = 60
MAX_SAMPLING_ATTEMPTS = 20  # A sampled segment can be digital silence.

log = logging.getLogger(__name__)


def mix_at_snr(speech: Waveform, noise: Waveform, snr_db: float) -> Waveform:
    """Return `speech` plus `noise`, which must not be silent, scaled to `snr_db` over the whole clip."""
    power_ratio = np.square(speech, dtype=np.float64).sum() / np.square(noise, dtype=np.float64).sum()
    return speech + noise * np.float32(np.sqrt(power_ratio) * 10 ** (-snr_db / 20))


@dataclass(frozen=True)
class NoiseMixer:
    """A collection of noise recordings. Only the segment that a clip needs is decoded, so memory use is constant."""

    recordings: Sequence[Utterance]
    checksums: Sequence[int]

    @classmethod
    def from_sources(
        cls, sources: Sequence[str], cache_directory: Path | None = None, *, progress: bool = True
    ) -> "NoiseMixer":
        """Read and decode the noise in `sources`, skipping silent or undecodable recordings with a warning.

        Raises:
            DondoError: If no recording is usable.
        """
        rows = [
            replace(row, offset_s=0.0, duration_s=MAX_CLIP_S) if row.offset_s is None else row
            for source in sources
            for row in read_recordings(source)
        ]
        inspected = list(
            zip(rows, inspect_all_audio(rows, cache_directory=cache_directory, progress=progress), strict=True)
        )
        usable = [(row, audio_info) for row, audio_info in inspected if audio_info.peak >= MIN_PEAK_AMPLITUDE]
        if len(usable) < len(rows):
            first_problem = next(
                audio_info.message or f"{row.id} is silent."
                for row, audio_info in inspected
                if audio_info.peak < MIN_PEAK_AMPLITUDE
            )
            if not usable:
                raise DondoError(f"No noise in {', '.join(sources)} can be used. {first_problem}")
            log.warning("Skipped %d of %d noise recordings. %s", len(rows) - len(usable), len(rows), first_problem)
        recordings = [replace(row, duration_s=audio_info.duration_s) for row, audio_info in usable]
        return cls(recordings, [audio_info.checksum for _, audio_info in usable])

    def add_noise(self, speech: Waveform, rng: np.random.Generator, snr_db: float) -> Waveform:
        """Return `speech` plus random noise at `snr_db`, measured over the whole clip. Shorter noise is looped."""
        if not speech.any():
            return speech
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            noise = self._sample_segment(len(speech), rng)
            if noise.any():
                return mix_at_snr(speech, noise, snr_db)
        return speech

    def _sample_segment(self, sample_count: int, rng: np.random.Generator) -> Waveform:
        row = self.recordings[int(rng.integers(len(self.recordings)))]
        offset_s, recording_s = row.offset_s or 0.0, row.duration_s or 0.0
        length_s = min(recording_s, sample_count / SAMPLE_RATE)
        segment = replace(row, offset_s=offset_s + rng.random() * (recording_s - length_s), duration_s=length_s)
        try:
            return np.resize(segment.decode().samples, sample_count)
        except AudioError as error:  # An AudioError would be attributed to the speech clip.
            raise DondoError(f"A noise recording has become unreadable. {error}") from None
