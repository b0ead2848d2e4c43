"""`Recognizer`, the public inference API."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Self, overload

import numpy as np

from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.language_model import LanguageModel
from dondo.audio.decoding import MAX_CLIP_S, SAMPLE_RATE, Waveform
from dondo.audio.fbank import FRAMES_PER_S, compute_frame_count
from dondo.decoding.decoder import CtcDecoder
from dondo.decoding.greedy import WORD_PAUSE_S
from dondo.decoding.language_model import LanguageModels, choose_language_models
from dondo.errors import AudioError
from dondo.inference.backends.base import Backend, load_backend
from dondo.inference.checkpoint import find_checkpoint
from dondo.inference.inputs import Audio, AudioBatch, Languages, build_sources
from dondo.inference.language_id import LanguageIdAccumulator
from dondo.inference.offline import (
    AudioSource,
    ProgressCallback,
    RecordingOutput,
    SegmentedAudio,
    Segmenter,
    get_host_thread_count,
    run_batched_inference,
)
from dondo.inference.segmentation import Window, segment_audio
from dondo.inference.stitching import stitch_segments
from dondo.inference.stream import DEFAULT_ENDPOINT_S, Stream, advance_streams
from dondo.inference.transcript import Transcript, insert_gaps

Hotwords = str | Iterable[str]

NON_SPEECH_LOG_PROB = -100.0  # For every label but the blank, in frames where VAD found no speech.


class Recognizer:
    """Transcribes recordings and live streams with a CTC model. Create one with `from_pretrained`."""

    def __init__(
        self, backend: Backend, info: ModelInfo, language_models: Sequence[LanguageModel] = (), *, vad: bool = True
    ) -> None:
        self.backend = backend
        self.info = info
        self.decoder = CtcDecoder(info, backend.frame_s, language_models)
        self.vad = vad
        self.checkpoint: Path | None = None  # Set by `from_pretrained`. Evaluation finds the run through it.

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path,
        *,
        device: str | None = None,
        precision: str | None = None,
        prefix_frames: int | None = None,
        lm: LanguageModels = True,
        vad: bool = True,
    ) -> Self:
        """Load a model for inference.

        Args:
            model: A run directory, a checkpoint directory, an ONNX export or a Hub id.
            device: A torch device name. By default, a GPU if there is one. An export runs on the CPU.
            precision: "fp32", "bf16", "fp16", or "auto" for half precision where the hardware supports it. By
                default "auto" on a GPU, and "fp32" on a CPU.
            prefix_frames: The length of the language prefix, for a checkpoint that does not record it.
            lm: True for the language models stored with the model, False for none, or one or more ARPA paths.
            vad: Whether to use voice activity detection. If False, all audio is treated as speech.

        Raises:
            DondoError: If the model or a language model cannot be found or loaded.
        """
        directory = find_checkpoint(model)
        info = ModelInfo.from_directory(directory)
        if prefix_frames is not None:
            info = info.with_prefix_frames(prefix_frames)
        language_models = choose_language_models(lm, directory, info)
        recognizer = cls(load_backend(directory, device, precision), info, language_models, vad=vad)
        recognizer.checkpoint = directory.absolute()
        return recognizer

    @property
    def languages(self) -> list[str]:
        """The codes of the training languages; empty if the checkpoint does not record them."""
        return sorted(self.info.languages)

    @property
    def labels(self) -> tuple[str, ...]:
        """The token of each column of `log_probs`."""
        return self.info.vocabulary.tokens

    def with_prefix_frames(self, frames: int) -> Self:
        """A recogniser that shares these weights and uses a language prefix of `frames` frames."""
        recognizer = copy(self)
        recognizer.info = self.info.with_prefix_frames(frames)
        return recognizer

    def with_hotwords(self, hotwords: Hotwords, weight: float | None = None) -> Self:
        """A recogniser that shares these weights and boosts `hotwords`, such as names, by `weight` (0 to 100)."""
        recognizer = copy(self)
        recognizer.decoder = self.decoder.with_hotwords([hotwords] if isinstance(hotwords, str) else hotwords, weight)
        return recognizer

    @overload
    def transcribe(
        self, audio: Audio, language: str | None = None, *, sampling_rate: int | None = None, hotwords: Hotwords = ()
    ) -> Transcript: ...
    @overload
    def transcribe(
        self,
        audio: AudioBatch,
        language: Languages = None,
        *,
        sampling_rate: int | None = None,
        hotwords: Hotwords = (),
    ) -> list[Transcript]: ...
    def transcribe(
        self,
        audio: Audio | AudioBatch,
        language: Languages = None,
        *,
        sampling_rate: int | None = None,
        hotwords: Hotwords = (),
    ) -> Transcript | list[Transcript]:
        """Transcribe recordings of any length.

        Args:
            audio: A path to an audio file, a directory or a manifest; a NumPy array or a tensor of float samples; a
                `datasets` audio value (a dict with `array` and `sampling_rate` or with `bytes` or `path`, or an
                `AudioDecoder`); or a sequence of these. A 2-D array or tensor is one recording, whose channels are
                mixed down.
            language: A language name or code; for a sequence, one for all items or one for each. If None, a model
                with a language ID head predicts it.
            sampling_rate: The rate of arrays and tensors in Hz, 16,000 by default. They are resampled as needed.
            hotwords: Words or phrases to boost.

        Returns:
            A `Transcript`, or a list of them for a sequence, a directory or a manifest.

        Raises:
            DondoError: At the first recording that cannot be read, if `sampling_rate` is passed with a file or
                conflicts with an audio value's own, or if the model does not support `language` or a hotword.
        """
        sources, is_batch = build_sources(audio, language, sampling_rate, self.info)
        transcripts = []
        for result in self.with_hotwords(hotwords).transcribe_each(sources):
            if isinstance(result, AudioError):
                raise result
            transcripts.append(result)
        return transcripts if is_batch else transcripts[0]

    def transcribe_each(
        self, sources: Sequence[AudioSource], on_progress: ProgressCallback = float
    ) -> Iterator[Transcript | AudioError]:
        """Yield a result for each source, in order, as soon as it is ready. An unreadable source yields its error."""
        return map(itemgetter(0), self.transcribe_with_scores(sources, on_progress))

    def transcribe_with_scores(
        self, sources: Sequence[AudioSource], on_progress: ProgressCallback = float
    ) -> Iterator[tuple[Transcript | AudioError, float]]:
        """`transcribe_each`, with the log-probability of each recording's best CTC path, which no n-gram affects."""
        for language in {source.language for source in sources}:
            self.decoder.prepare(language)  # Rejects an invalid language model or hotword before any audio is encoded.
        return map(
            self._decode, run_batched_inference(self.backend, self.info, sources, self._split_audio, on_progress)
        )

    def segment(self, source: AudioSource) -> SegmentedAudio:
        """Run only the front end of `transcribe_each`, for a caller that transcribes a recording repeatedly."""
        recording = RecordingOutput(source)
        return SegmentedAudio(list(recording.generate_segments(self._split_audio)), recording.sample_count)

    @overload
    def log_probs(
        self, audio: Audio, language: str | None = None, *, sampling_rate: int | None = None, windowed: bool = False
    ) -> np.ndarray: ...
    @overload
    def log_probs(
        self, audio: AudioBatch, language: Languages = None, *, sampling_rate: int | None = None, windowed: bool = False
    ) -> list[np.ndarray]: ...
    def log_probs(
        self,
        audio: Audio | AudioBatch,
        language: Languages = None,
        *,
        sampling_rate: int | None = None,
        windowed: bool = False,
    ) -> np.ndarray | list[np.ndarray]:
        """Compute CTC log-probabilities.

        Args:
            audio: As for `transcribe`.
            language: As for `transcribe`.
            sampling_rate: As for `transcribe`.
            windowed: Whether to segment the audio as `transcribe` does. By default, each recording is encoded in one
                full-context forward pass.

        Returns:
            A [frames, labels] array that includes the prefix frames, or a list of them for a batch.

        Raises:
            DondoError: As for `transcribe`, or if a recording exceeds MAX_CLIP_S and `windowed` is False.
        """
        sources, is_batch = build_sources(audio, language, sampling_rate, self.info)
        segmenter: Segmenter = self._split_audio if windowed else _join_blocks
        recordings = run_batched_inference(self.backend, self.info, sources, segmenter)
        results = [self._assemble_log_probs(recording) for recording in recordings]
        return results if is_batch else results[0]

    def stream(
        self,
        language: str | None = None,
        chunk_ms: int | None = None,
        *,
        look_ahead_ms: int | None = None,
        endpoint_s: float = DEFAULT_ENDPOINT_S,
        hotwords: Hotwords = (),
    ) -> Stream:
        """Start streaming recognition.

        Args:
            language: A language name or code. If None, a model with a language ID head predicts it.
            chunk_ms: The audio encoded in each step. Longer chunks are more accurate and cheaper, and add latency.
                The default is 320 for a chunk-trained model (or its smallest chunk size, if larger), else 1120.
            look_ahead_ms: The newest audio whose output is provisional, and is re-encoded with the next chunk. The
                default is 320 for a chunk-trained model (or `chunk_ms`, if smaller), else 960. With 0, text is never
                revised by the encoder, and a chunk-trained model needs as little as half the compute.
            endpoint_s: The time without a token after which an utterance ends.
            hotwords: Words or phrases to boost.

        Raises:
            DondoError: If the model does not support a setting, or there is no memory for another stream's cache.
        """
        code, decoder = self.info.resolve_language(language), self.with_hotwords(hotwords).decoder
        return Stream(self.backend, self.info, decoder, code, chunk_ms, look_ahead_ms, endpoint_s)

    def accept(self, packets: Mapping[Stream, np.ndarray | None]) -> dict[Stream, Transcript]:
        """`Stream.accept` for many streams in one batch. A packet of None finishes its stream."""
        return advance_streams(self.backend, packets)

    def _split_audio(self, blocks: Iterable[Waveform]) -> Iterable[Window]:
        return segment_audio(blocks, use_vad=self.vad, thread_count=get_host_thread_count(self.backend))

    def _decode(self, recording: RecordingOutput) -> tuple[Transcript | AudioError, float]:
        frame_s, code = self.backend.frame_s, recording.source.language
        language_id, words = LanguageIdAccumulator(self.info, code, frame_s), []
        log_prob = 0.0
        for start_frame, frames, is_whole in stitch_segments(recording.outputs, self.info.vocabulary, frame_s):
            language_id.update(frames)
            log_prob += float(frames[:, : len(self.labels)].max(axis=1).sum())
            segment_words = self.decoder.decode_words(
                frames[:, : len(self.labels)],
                language_id.predict_language()[0],
                start_s=start_frame * frame_s - self.info.get_prefix_s(code),
                duration_s=recording.sample_count / SAMPLE_RATE,
                pause_s=math.inf if is_whole else WORD_PAUSE_S,  # An unsegmented clip is decoded as in Transformers.
            )
            words += segment_words
            if recording.source.on_words:
                recording.source.on_words(insert_gaps(segment_words, recording.gaps))
        transcript = Transcript.from_words(insert_gaps(words, recording.gaps), *language_id.predict_language())
        duration_s = recording.sample_count / SAMPLE_RATE + sum(gap.duration_s for gap in recording.gaps)
        return recording.error or replace(transcript, duration_s=duration_s, id=recording.source.id), log_prob

    def _assemble_log_probs(self, recording: RecordingOutput) -> np.ndarray:
        """Place the segment outputs on the recording's timeline. Frames that VAD skipped are blank."""
        outputs = list(stitch_segments(recording.outputs, self.info.vocabulary, self.backend.frame_s))
        if recording.error:
            raise recording.error
        audio_s = compute_frame_count(recording.sample_count) / FRAMES_PER_S
        length = audio_s and (audio_s + self.info.get_prefix_s(recording.source.language)) / self.backend.frame_s
        log_probs = np.full((math.ceil(round(length, 3)), len(self.labels)), NON_SPEECH_LOG_PROB, np.float32)
        log_probs[:, self.info.vocabulary.blank_id] = 0
        for output in outputs:
            log_probs[output.start_frame : output.end_frame] = output.frames[:, : len(self.labels)]
        return log_probs


def _join_blocks(blocks: Iterable[Waveform]) -> list[Window]:
    """The segmenter for a full-context forward pass: one window with the entire recording."""
    buffered, sample_count = [], 0
    for block in blocks:
        buffered.append(block)
        if (sample_count := sample_count + len(block)) > MAX_CLIP_S * SAMPLE_RATE:
            raise AudioError(f"Audio duration exceeds MAX_CLIP_S ({MAX_CLIP_S} s) for log_probs(). Pass windowed=True.")
    return [Window(0, np.concatenate(buffered), is_whole=True)]
