"""The audio types that `Recognizer` accepts, converted to lazily read sources."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Number
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from dondo.artifacts.checkpoint import ModelInfo
from dondo.audio.decoding import MIN_SAMPLE_RATE, SAMPLE_RATE, BlockReader, Waveform, resample, validate_waveform
from dondo.data.readers.sources import is_corpus_source, read_recordings
from dondo.errors import AudioError, DondoError
from dondo.inference.offline import AudioSource

MAX_SAMPLING_RATE_HZ = 768_000
MAX_TENSOR_CHANNELS = 2


class Tensor(Protocol):
    """A `torch.Tensor`, described without importing torch."""

    def detach(self) -> Any: ...


@runtime_checkable
class AudioDecoder(Protocol):
    """torchcodec's `AudioDecoder`, which is what `datasets` returns for an audio column from version 4."""

    def get_all_samples(self) -> Any:
        """An object with `data`, a [channels, samples] tensor, and `sample_rate`."""


Audio = str | os.PathLike[str] | np.ndarray | Tensor | Mapping[str, Any] | AudioDecoder
AudioBatch = list[Any] | tuple[Audio, ...]
Languages = str | Sequence[str | None] | None


def build_sources(
    audio: Audio | AudioBatch, language: Languages, sampling_rate: int | None, info: ModelInfo
) -> tuple[list[AudioSource], bool]:
    """Convert the arguments of `Recognizer.transcribe`. No audio is decoded yet.

    Returns:
        A source for each recording, and whether `audio` is a batch: a sequence, a directory or a manifest.
    """
    is_batch, items = False, [audio]
    if isinstance(audio, Sequence) and not isinstance(audio, str | bytes | bytearray):
        is_batch, items = True, list(audio)
    languages = [language] * len(items) if language is None or isinstance(language, str) else language
    if len(languages) != len(items):
        raise DondoError(
            f"language has {len(languages)} entries and audio has {len(items)}. Pass one, or one for each."
        )
    rate = None if sampling_rate is None else _validate_sampling_rate(sampling_rate)
    sources = []
    for item, item_language in zip(items, languages, strict=True):
        if corpus_path := _get_corpus_path(item):
            _reject_sampling_rate(rate, item)
            is_batch = True
            sources += [
                AudioSource(row.iter_blocks, info.resolve_language(item_language or row.language), row.id)
                for row in read_recordings(corpus_path)
            ]
        else:
            code = info.resolve_language(item_language)
            sources.append(AudioSource(_create_reader(item, rate), code, _get_path(item)))
    return sources, is_batch


def _get_corpus_path(item: object) -> str | None:
    """The path, if `item` is a local directory or manifest. A mistyped path is not looked up on the Hub."""
    path = Path(item).expanduser() if isinstance(item, str | os.PathLike) and item else None
    return str(path) if path and path.exists() and is_corpus_source(str(path)) else None


def _get_path(item: object) -> str | None:
    path = item.get("path") if isinstance(item, Mapping) else item
    return str(path) if isinstance(path, str | os.PathLike) else None


def _create_reader(item: object, sampling_rate: int | None) -> Callable[[], Iterable[Waveform]]:
    if isinstance(item, str | os.PathLike):
        _reject_sampling_rate(sampling_rate, item)
        return partial(BlockReader, Path(item).expanduser(), item)
    if isinstance(item, np.ndarray) or _is_tensor(item):
        return partial(_read_waveform, item, sampling_rate or SAMPLE_RATE)
    if isinstance(item, AudioDecoder):
        return partial(_read_decoder, item, sampling_rate)
    if isinstance(item, Mapping):
        return _create_dict_reader(item, sampling_rate)
    if isinstance(item, Number):
        raise AudioError(
            f"audio is or contains a number ({item}), but a list or tuple is a batch of recordings. "
            "Pass the samples as one NumPy array or tensor, and their rate as sampling_rate=."
        )
    raise AudioError(
        f"Cannot transcribe audio of type {type(item).__name__}. "
        "Pass a path, a NumPy array, a tensor or a `datasets` audio value."
    )


def _create_dict_reader(value: Mapping[str, Any], sampling_rate: int | None) -> Callable[[], Iterable[Waveform]]:
    """Read a `datasets` audio value: decoded (array, sampling_rate) or encoded (bytes, path)."""
    if value.get("array") is not None:
        return partial(_read_waveform, value["array"], _resolve_rate(value.get("sampling_rate"), sampling_rate))
    if isinstance(content := value.get("bytes"), bytes | bytearray):
        name = _get_path(value) or "audio['bytes']"
        _reject_sampling_rate(sampling_rate, name)
        return partial(BlockReader, bytes(content), name)
    if "audio" not in value and (path := _get_path(value)):  # A Common Voice row has both keys.
        return _create_reader(path, sampling_rate)
    raise AudioError(
        f"audio is a dict with keys {list(value)}, but needs a value for 'array' and 'sampling_rate', for 'bytes' or "
        "for 'path'. If it is a dataset row, pass its audio column: row['audio']."
    )


def _read_decoder(decoder: AudioDecoder, sampling_rate: int | None) -> list[Waveform]:
    try:
        decoded = decoder.get_all_samples()
    except RuntimeError as error:
        raise AudioError(f"The AudioDecoder failed ({error}). Check that its audio file is complete.") from None
    return _read_waveform(_to_numpy(decoded.data), _resolve_rate(decoded.sample_rate, sampling_rate))


def _read_waveform(waveform: Any, sampling_rate: int) -> list[Waveform]:
    is_tensor = _is_tensor(waveform)
    if is_tensor and waveform.ndim == 2 and min(waveform.shape) > MAX_TENSOR_CHANNELS:
        raise AudioError(
            f"The tensor has shape {tuple(waveform.shape)}, which could be a batch or multichannel audio. "
            "Pass list(tensor) for a batch, or mix the channels down to one."
        )
    samples = validate_waveform(_to_numpy(waveform), "The tensor" if is_tensor else "The array")
    return [samples if sampling_rate == SAMPLE_RATE else resample(samples, sampling_rate)]


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # A tensor can exist only if the caller has imported torch.
    return torch is not None and isinstance(value, torch.Tensor)


def _to_numpy(waveform: Any) -> np.ndarray:
    if not _is_tensor(waveform):
        return np.asarray(waveform)
    tensor = waveform.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # NumPy has no bfloat16.


def _validate_sampling_rate(sampling_rate: Any) -> int:
    rate = _to_numpy(sampling_rate)  # `datasets` formats it as a scalar array or tensor, if it formats the samples so.
    if rate.ndim or rate.dtype.kind not in "iuf" or not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLING_RATE_HZ or rate % 1:
        raise AudioError(
            f"sampling_rate ({sampling_rate!r}) must be an integer from {MIN_SAMPLE_RATE} to {MAX_SAMPLING_RATE_HZ} Hz."
        )
    return int(rate)


def _resolve_rate(stored_rate: object, sampling_rate: int | None) -> int:
    """Reconcile the rate that an audio value carries with the `sampling_rate` argument."""
    if stored_rate is None:
        if sampling_rate is None:
            raise AudioError("audio has an 'array' but no 'sampling_rate'. Add that key, or pass sampling_rate=.")
        return sampling_rate
    if (rate := _validate_sampling_rate(stored_rate)) != (sampling_rate or rate):
        raise AudioError(f"sampling_rate ({sampling_rate}) differs from the audio's own ({rate}). Omit sampling_rate.")
    return rate


def _reject_sampling_rate(sampling_rate: int | None, name: object) -> None:
    if sampling_rate is not None:
        raise AudioError(
            f"sampling_rate ({sampling_rate}) applies to arrays and tensors, but {name} is encoded audio, "
            "which stores its own rate. Omit sampling_rate."
        )
