"""Decoding each row once and keeping only summary statistics of its audio."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dondo.audio.decoding import MAX_LOST_S, SAMPLE_RATE, AudioTooLongError, MissingAudioError, Waveform
from dondo.data.parallel import ProcessGroup, map_rows, map_rows_distributed
from dondo.data.spectral_fingerprint import compute_fingerprint
from dondo.data.utterance import ReadFailure, Utterance
from dondo.errors import AudioError
from dondo.resources import get_cpu_count

CHUNK_ROWS = 128
MIN_CHUNK_COUNT = 256


class AudioInfo(NamedTuple):
    """Statistics of one decoded clip. The cache and the prepared index store the fields in this order."""

    sample_count: int = 0
    sample_rate: int = 0
    channel_count: int = 0
    checksum: int = 0
    peak: float = 0.0
    clipped_ratio: float = 0.0
    fingerprint: str = ""
    spread_s: float = 0.0  # Standard deviation of the energy over time.
    error_kind: str = ""  # The finding kind, if the audio could not be decoded.
    message: str = ""  # The error message or, for decoded audio, how much of it is damaged.

    @property
    def duration_s(self) -> float:
        return self.sample_count / SAMPLE_RATE


def inspect_audio(row: Utterance) -> AudioInfo:
    """Decode `row` and summarize its audio. A decoding error is returned in `error_kind`, not raised."""
    if isinstance(row.audio, ReadFailure):
        return AudioInfo(error_kind=row.audio.kind, message=row.audio.message)
    try:
        recording = row.decode()
    except AudioError as error:
        kinds = {MissingAudioError: "missing_audio", AudioTooLongError: "over_limit"}
        return AudioInfo(error_kind=kinds.get(type(error), "undecodable_audio"), message=str(error))
    sample_count, (peak, clipped_count) = len(recording.samples), _measure_clipping(recording.samples)
    fingerprint, spread_s = compute_fingerprint(recording.samples)
    details = (recording.source_sample_rate, recording.source_channels, recording.checksum)
    clipped_ratio, message = clipped_count / max(sample_count, 1), _describe_damage(recording.lost_s)
    return AudioInfo(sample_count, *details, peak, clipped_ratio, fingerprint.hex(), spread_s, message=message)


def inspect_recording(row: Utterance) -> AudioInfo:
    """`inspect_audio` for any duration. Over `MAX_CLIP_S`, the fingerprint matches only an exact copy."""
    if (audio_info := inspect_audio(row)).error_kind != "over_limit":
        return audio_info
    reader = row.create_reader()
    try:
        blocks = [(len(block), *_measure_clipping(block)) for block in reader]
    except AudioError as error:
        return AudioInfo(error_kind="undecodable_audio", message=str(error))
    sample_count, peak = sum(length for length, _, _ in blocks), max(block_peak for _, block_peak, _ in blocks)
    clipped_count = sum(count for _, block_peak, count in blocks if block_peak > _get_clipping_level(peak))
    return AudioInfo(
        *(sample_count, reader.source_sample_rate, reader.source_channels, reader.checksum),
        peak=peak,
        clipped_ratio=clipped_count / sample_count,
        fingerprint=hashlib.sha256(f"{reader.checksum} {sample_count}".encode()).hexdigest(),
        spread_s=sample_count / SAMPLE_RATE,
        message=_describe_damage(reader.lost_s),
    )


def _measure_clipping(samples: Waveform) -> tuple[float, int]:
    """Return the peak amplitude, and the number of samples near it."""
    peak = float((amplitudes := np.abs(samples)).max(initial=0.0))
    return peak, int(np.count_nonzero(amplitudes > _get_clipping_level(peak)))


def _get_clipping_level(peak: float) -> float:
    """Just below full scale, or below a lower peak if the gain was reduced after clipping."""
    return 0.98 * min(peak, 1.0)


def _describe_damage(lost_s: float) -> str:
    return f"{lost_s:.1f} s cannot be decoded" if lost_s > MAX_LOST_S else ""


def inspect_all_audio(
    rows: Sequence[Utterance], workers: int | None = None, cache_directory: Path | None = None, *, progress: bool = True
) -> list[AudioInfo]:
    """Run `inspect_audio` on every row.

    Args:
        rows: The rows to decode.
        workers: The number of processes; by default, one per usable core.
        cache_directory: Where to cache results, so that unchanged audio is not decoded again.
        progress: Whether to show a progress bar.

    Returns:
        One result per row, in order.
    """
    workers = workers or get_cpu_count()
    results = map_rows(
        inspect_audio,
        rows,
        "decoding",
        chunk_rows=CHUNK_ROWS,
        workers=workers,
        cache_directory=cache_directory,
        progress=progress,
    )
    return [AudioInfo(*result) for result in results]


def inspect_all_recordings(
    rows: Sequence[Utterance],
    workers: int | None = None,
    cache_directory: Path | None = None,
    processes: ProcessGroup | None = None,
) -> list[AudioInfo]:
    """Run `inspect_recording` on every row. The arguments are those of `map_rows_distributed`."""
    results = map_rows_distributed(
        inspect_recording,
        rows,
        "decoding",
        chunk_rows=choose_chunk_rows(len(rows)),
        workers=workers or get_cpu_count(),
        cache_directory=cache_directory,
        processes=processes,
    )
    return [AudioInfo(*result) for result in results]


def choose_chunk_rows(row_count: int) -> int:
    """The chunk size for recordings of unknown duration: a few long ones must still be spread over the workers."""
    return min(CHUNK_ROWS, row_count // MIN_CHUNK_COUNT or 1)
