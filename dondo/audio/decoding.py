"""Decoding and resampling audio to mono float32 waveforms at 16 kHz."""

import io
import logging
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dondo.errors import AudioError

if TYPE_CHECKING:
    from av import AudioFrame
    from av.audio.codeccontext import AudioCodecContext
    from av.container import InputContainer

SAMPLE_RATE = 16_000
MAX_CLIP_S = 600
MIN_SAMPLE_RATE = 2000
MIN_GAP_S = 0.1  # A smaller difference between timestamps and samples is jitter, until it accumulates to this.
MAX_LOST_S = 0.3  # Skipped tags and padding can make a header overstate the duration by this much.
MAX_INVERTED_CORRELATION = -0.5
AMBIGUOUS_CHANNEL = -1  # Decodes a mono recording, and is an error for any other.
_SEEK_MARGIN_S = 0.5  # Decoder pre-roll: lossy codecs give wrong samples directly after a seek.
_OPEN_OPTIONS = {
    "protocol_whitelist": "none",  # A playlist cannot open another file or address.
    "max_probe_packets": "1",  # Searching a WAV for a hidden compressed stream takes longer than decoding it.
}
_FILE_SIGNATURES = (b"RIFF", b"RF64", b"OggS", b"fLaC", b"FORM", b".snd", b"ID3", b"#!AMR", b"\x1aE\xdf\xa3")
_HEADER_BYTES = 8
_MAX_AMPLITUDE = 2.0**32  # Floats on the int32 scale still give correct features, because of CMVN.
_READ_BYTES = 2**15
_BLOCK_SAMPLES = 10 * SAMPLE_RATE

Waveform = NDArray[np.float32]

log = logging.getLogger(__name__)


class AudioTooLongError(AudioError):
    def __init__(self, name: object) -> None:
        super().__init__(
            f"{name} is longer than the limit of {MAX_CLIP_S} s for one clip. "
            "Split it into segments; with its text, `dondo align` does that."
        )


class MissingAudioError(AudioError):
    pass


@dataclass(frozen=True)
class DecodedAudio:
    samples: Waveform
    source_sample_rate: int
    source_channels: int
    checksum: int  # CRC-32 of the encoded packets, which unlike the decoded samples are equal on every machine.
    lost_s: float = 0.0  # Header duration minus decoded duration, if packets were skipped.


def load_audio(path: str | Path) -> Waveform:
    """Decode a file to a mono waveform at 16 kHz. See `decode_audio` for the errors."""
    return decode_audio(path, path).samples


def decode_audio(
    source: str | Path | bytes,
    name: object,
    offset_s: float = 0.0,
    duration_s: float | None = None,
    channel: int | None = None,
) -> DecodedAudio:
    """Decode one clip to a mono waveform at 16 kHz.

    Args:
        source: A path, or the bytes of an audio file.
        name: Identifies the source in error messages.
        offset_s: Start of the segment to decode.
        duration_s: Length of the segment, or None to decode to the end.
        channel: Index of the channel to decode, or None to downmix all channels.

    Raises:
        MissingAudioError: The path does not exist.
        AudioTooLongError: The clip exceeds `MAX_CLIP_S`. `BlockReader` has no such limit.
        AudioError: The source cannot be decoded, ends before `offset_s` or has no such `channel`.
    """
    max_s = MAX_CLIP_S + 1 if duration_s is None else min(duration_s, MAX_CLIP_S + 1)
    reader = BlockReader(source, name, offset_s, max_s, channel)
    samples = np.concatenate(list(reader))
    if len(samples) > MAX_CLIP_S * SAMPLE_RATE:
        raise AudioTooLongError(name)
    return DecodedAudio(samples, reader.source_sample_rate, reader.source_channels, reader.checksum, reader.lost_s)


class Gap(NamedTuple):
    """Time in the container that has no audio: before a late audio track, or where packets were lost."""

    position_s: float  # In the decoded samples
    duration_s: float


@dataclass
class BlockReader:
    """Decodes a recording of any length in blocks of about 10 s. It yields at least one block.

    A packet that cannot be decoded is skipped, and the sample rate or channel layout may change mid-file. The fields
    that are not arguments describe what has been decoded so far.
    """

    source: str | Path | bytes
    name: object
    offset_s: float = 0.0
    duration_s: float | None = None
    channel: int | None = None
    on_progress: Callable[[float], object] = float  # Called with the seconds decoded. It may raise to stop.
    source_sample_rate: int = field(default=0, init=False)
    source_channels: int = field(default=0, init=False)
    checksum: int = field(default=0, init=False)
    lost_s: float = field(default=0.0, init=False)
    gaps: list[Gap] = field(default_factory=list, init=False)

    def __iter__(self) -> Iterator[Waveform]:
        with _open_container(self.source, self.name) as container:
            yield from self._read_blocks(container)

    def _read_blocks(self, container: "InputContainer") -> Iterator[Waveform]:
        import av

        stream = container.streams.audio[0]
        origin_s = float((stream.start_time or 0) * (stream.time_base or 0))
        if is_seeking := self.offset_s > _SEEK_MARGIN_S:
            container.seek(round((origin_s + self.offset_s - _SEEK_MARGIN_S) * av.time_base))
        start = round(self.offset_s * SAMPLE_RATE)
        length = sys.maxsize if self.duration_s is None else round(self.duration_s * SAMPLE_RATE)
        converter = _FrameConverter(self.name, self.channel)
        yielded_count = 0
        for frames in self._decode_packets(container):
            for frame in frames:
                if is_seeking:
                    if frame.time is None:
                        raise ValueError("it has no timestamps, which seeking to an offset requires.")
                    start, is_seeking = max(0, start - round((frame.time - origin_s) * SAMPLE_RATE)), False
                converter.add(frame)
            if converter.sample_count >= start + length:
                break
            if converter.sample_count - yielded_count >= _BLOCK_SAMPLES:
                self.on_progress(converter.sample_count / SAMPLE_RATE)
                yield converter.take_samples()[max(0, start - yielded_count) :]
                yielded_count = converter.sample_count
        else:
            converter.flush()
        last_block = converter.take_samples()[max(0, start - yielded_count) : start + length - yielded_count]
        if self.offset_s and yielded_count <= start and not len(last_block):
            raise AudioError(f"{self.name} ends before the offset of {self.offset_s} s. Offsets are in seconds.")
        self.source_sample_rate, self.source_channels = (
            _get_source_sample_rate(stream.codec_context),
            stream.codec_context.channels,
        )
        if self.channel is not None and self.source_channels > 1:
            self.checksum = zlib.crc32(bytes([self.channel]), self.checksum)
        self.on_progress(converter.sample_count / SAMPLE_RATE)
        yield last_block

    def _decode_packets(self, container: "InputContainer") -> Iterator[list["AudioFrame"]]:
        import av

        stream = container.streams.audio[0]
        stream.codec_context.thread_count = 1
        expected_s, decoded_s = (container.start_time or 0) / av.time_base, 0.0
        self.checksum, self.gaps, byte_count, skipped_bytes, last_error = 0, [], 0, 0, None
        for packet in container.demux(stream):
            self.checksum = zlib.crc32(packet, self.checksum) if packet.size else self.checksum
            byte_count += packet.size
            try:
                frames = packet.decode()
            except av.InvalidDataError as error:
                skipped_bytes, last_error = skipped_bytes + packet.size, error
                continue
            for frame in frames if not self.offset_s else ():  # A segment's times are relative to its start.
                if frame.time is not None and (gap_s := frame.time - expected_s) >= MIN_GAP_S:
                    self.gaps.append(Gap(decoded_s, gap_s))
                    expected_s += gap_s
                frame_s = frame.samples / frame.sample_rate
                expected_s, decoded_s = expected_s + frame_s, decoded_s + frame_s
            yield frames
        if last_error and 2 * skipped_bytes > byte_count:
            raise last_error
        if last_error and not self.offset_s:
            self.lost_s = max(0.0, (container.duration or 0) / av.time_base - decoded_s)
        if self.lost_s > MAX_LOST_S and self.duration_s is None:  # For a clip, the audit reports it.
            log.warning("%.1f s of %r cannot be decoded, and were skipped.", self.lost_s, str(self.name))


class _FrameConverter:
    """Collects decoded frames as mono samples at 16 kHz."""

    def __init__(self, name: object, channel: int | None) -> None:
        self.name, self.channel, self.sample_count = name, channel, 0
        self._format: object = None
        self._resampler: Any = None
        self._frames: list[AudioFrame] = []  # Resampled, and all of one channel layout.
        self._samples: list[Waveform] = []

    def add(self, frame: "AudioFrame") -> None:
        if (frame_format := (frame.sample_rate, frame.layout, frame.format.name)) != self._format:
            import av

            if frame.sample_rate < MIN_SAMPLE_RATE:  # One frame at 1 Hz would resample to gigabytes.
                raise ValueError(f"its sample rate ({frame.sample_rate} Hz) is below {MIN_SAMPLE_RATE} Hz.")
            self.flush()
            # Resampler threads would persist until garbage collection, which deadlocks on them in a forked worker.
            self._resampler = av.AudioResampler(format="fltp", rate=SAMPLE_RATE, threads=1)
            self._format = frame_format
        frame.pts = None
        self._resample(frame)

    def flush(self) -> None:
        if self._resampler:
            self._resample(None)
        self._mix_frames()

    def take_samples(self) -> Waveform:
        self._mix_frames()
        samples, self._samples = np.concatenate([np.zeros(0, np.float32), *self._samples]), []
        return validate_waveform(samples, self.name)

    def _resample(self, frame: "AudioFrame | None") -> None:
        for resampled_frame in self._resampler.resample(frame):
            self._frames.append(resampled_frame)
            self.sample_count += resampled_frame.samples

    def _mix_frames(self) -> None:
        channels, self._frames = _concatenate_frames(self._frames), []
        if self.channel is not None and len(channels) > 1:
            if not 0 <= self.channel < len(channels):
                raise AudioError(
                    f"{self.name} has {len(channels)} channels, and the channel column does not identify one of them. "
                    "Write left or right there, or count from 0 in a column named channel_index."
                )
            channels = channels[self.channel, None]
        self._samples.append(downmix_to_mono(channels))


def exceeds_duration(source: str | Path | bytes, name: object, max_s: float) -> bool:
    """Whether the packets hold more than `max_s` of audio. Nothing is decoded, and the header is not trusted."""
    with _open_container(source, name) as container:
        stream = container.streams.audio[0]
        max_ticks = max_s / float(stream.time_base or 1)
        return any(
            ticks > max_ticks for ticks in accumulate(packet.duration or 0 for packet in container.demux(stream))
        )


def read_header_duration(source: str | Path | bytes, name: object) -> float:
    """Return the duration in seconds from the container header, which may be wrong, or 0 if it has none."""
    import av

    with _open_container(source, name) as container:
        return (container.duration or 0) / av.time_base


@contextmanager
def _open_container(source: str | Path | bytes, name: object) -> Iterator["InputContainer"]:
    import av

    try:
        # FFmpeg gets a file object, so that it cannot interpret the path as a URL or protocol.
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            if file.seekable() and not (file.read(1) and file.seek(0) == 0):
                raise AudioError(f"{name} is an empty file. Copy or record it again.")
            with av.open(file, "r", options=_OPEN_OPTIONS) as container:
                if not container.streams.audio:
                    raise AudioError(f"{name} has no audio track. Use a file that contains audio.")
                yield container
    except av.FFmpegError as error:
        raise AudioError(f"Cannot decode {name}: {error.strerror}. Check that the audio file is complete.") from None
    except FileNotFoundError:
        raise MissingAudioError(f"{name} does not exist. Check the path.") from None
    except OSError as error:
        raise AudioError(f"Cannot read {name}: {error.strerror}. Check that the audio file is complete.") from None
    except ValueError as error:
        raise AudioError(f"Cannot decode {name}: {error} Convert it to WAV or FLAC.") from None


def _concatenate_frames(frames: list["AudioFrame"]) -> Waveform:
    """[channels, samples] from planar float frames."""
    planes = [
        [np.frombuffer(plane, np.float32, frame.samples) for plane in frame.planes]  # type: ignore[call-overload]
        for frame in frames
    ]
    tracks = [np.concatenate(track) for track in zip(*planes, strict=True)]
    return np.stack(tracks) if tracks else np.zeros((1, 0), np.float32)


def downmix_to_mono(channels: np.ndarray) -> np.ndarray:
    """Average [channels, samples] to mono. A channel whose polarity is inverted is flipped, since it would cancel."""
    if len(channels) == 1:
        return channels[0]
    products = np.einsum("cs,s->c", channels, channels[0], dtype=np.float64)
    energies = np.einsum("cs,cs->c", channels, channels, dtype=np.float64)
    is_inverted = products < MAX_INVERTED_CORRELATION * np.sqrt(energies * energies[0])
    return (np.where(is_inverted[:, None], -channels, channels) if is_inverted.any() else channels).mean(axis=0)


def _get_source_sample_rate(codec: "AudioCodecContext") -> int:
    """Opus always decodes at 48 kHz. Its header may give the original sample rate (RFC 7845, 5.1)."""
    header = codec.extradata or b""
    return (header.startswith(b"OpusHead") and int.from_bytes(header[12:16], "little")) or codec.sample_rate


class Resampler:
    """Streaming resampler to 16 kHz. Input chunks are mono, and either all float32 or all int16."""

    def __init__(self, sample_rate: int) -> None:
        import av

        self.sample_rate = sample_rate
        self._resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE, threads=1)

    def __call__(self, samples: np.ndarray, *, flush: bool = False) -> Waveform:
        """Resample the next chunk. `flush` ends the stream, and also returns the buffered samples."""
        if self.sample_rate == SAMPLE_RATE and samples.dtype == np.int16:  # FFmpeg's result, without its overhead.
            return samples * np.float32(2**-15)
        import av

        frames = []
        if len(samples):
            sample_format = "s16" if samples.dtype == np.int16 else "flt"
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), format=sample_format, layout="mono")
            frame.sample_rate = self.sample_rate
            frames += self._resampler.resample(frame)
        if flush:
            frames += self._resampler.resample(None)
        return _concatenate_frames(frames)[0]


def read_raw_audio(pipe: Any, sample_rate: int) -> Iterator[Waveform]:
    """Yield 16 kHz waveforms from a pipe of mono 16-bit little-endian PCM, as soon as data is available."""
    resampler, content = Resampler(sample_rate), pipe.read(_HEADER_BYTES)
    if content.startswith(_FILE_SIGNATURES) or content[4:] == b"ftyp":
        raise AudioError(
            "The input is an audio file, not raw samples. Pass its path, or pipe it through "
            "`ffmpeg -i - -f s16le -ac 1 -ar 16000 -`."
        )
    while True:
        sample_count = len(content) // 2
        yield resampler(np.frombuffer(content, "<i2", sample_count))
        if not (received := pipe.read1(_READ_BYTES)):
            break
        content = content[2 * sample_count :] + received
    yield resampler(np.zeros(0, np.int16), flush=True)


def resample(samples: Waveform, sample_rate: int) -> Waveform:
    """Resample a mono waveform from `sample_rate` to 16 kHz."""
    return Resampler(sample_rate)(samples, flush=True)


def encode_mp3(samples: Waveform) -> bytes:
    """Encode a 16 kHz waveform as mono MP3 at 32 kbit/s."""
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp3") as container:
        stream = container.add_stream("mp3", rate=SAMPLE_RATE, layout="mono", bit_rate=32_000)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), format="fltp", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def validate_waveform(samples: np.ndarray, name: object = "The array") -> Waveform:
    """Validate a waveform and convert it to mono float32.

    Args:
        samples: [samples], [channels, samples] or [samples, channels], with at most 8 channels.
        name: Identifies the array in error messages.

    Raises:
        AudioError: The dtype is not floating-point, the shape is ambiguous, or a sample is NaN or out of range.
    """
    if not np.issubdtype(samples.dtype, np.floating):
        raise AudioError(f"{name} holds {samples.dtype}. Pass floats in [-1, 1]; for 16-bit audio, samples / 32768.")
    if samples.ndim == 2 and 0 < min(samples.shape) <= 8:
        samples = downmix_to_mono(samples.T if np.argmin(samples.shape) else samples)
    if samples.ndim != 1:
        raise AudioError(f"{name} has shape {samples.shape}. Pass one clip of up to 8 channels, or a list of clips.")
    if len(samples) and not float(max(samples.max(), -samples.min())) <= _MAX_AMPLITUDE:
        raise AudioError(f"{name} holds NaN, infinite or out-of-range (over 2**32) samples. Check its source.")
    return samples.astype(np.float32, copy=False)
