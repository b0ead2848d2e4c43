"""Streaming recognition: audio packets of any size in, partial and final transcripts out."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Any, Self

import numpy as np

from dondo.artifacts.checkpoint import ModelInfo
from dondo.audio.chunking import FRAME_MS, LEFT_CONTEXT_MS, Chunking
from dondo.audio.decoding import SAMPLE_RATE, Waveform, validate_waveform
from dondo.audio.fbank import FEATURE_DIM, FRAMES_PER_S, compute_frame_count, compute_sample_count
from dondo.decoding.decoder import CtcDecoder
from dondo.decoding.greedy import PUNCTUATION_TIMEOUT_S, WORD_PAUSE_S, GreedyDecoder, Run, Word, find_runs
from dondo.errors import AudioError, DondoError
from dondo.inference.backends.base import Backend
from dondo.inference.language_id import LanguageIdAccumulator, update_language_ids
from dondo.inference.streaming_encoders import BufferedEncoder, CacheAwareEncoder, StepOutput
from dondo.inference.transcript import Transcript

DEFAULT_CHUNK_MS = 320
DEFAULT_LOOKAHEAD_MS = 320
DEFAULT_BUFFERED_CHUNK_MS = 1120  # Each step re-encodes several seconds, so short chunks are expensive.
DEFAULT_BUFFERED_LOOKAHEAD_MS = 960
DEFAULT_ENDPOINT_S = 1.2
MAX_UTTERANCE_S = 20
BEAM_SEARCH_PADDING_S = 0.3  # Around an utterance, since beam search may find a token that greedy decoding did not.


def get_default_chunk_ms(info: ModelInfo) -> int:
    return max(DEFAULT_CHUNK_MS, min(info.streaming.chunk_ms)) if info.streaming else DEFAULT_BUFFERED_CHUNK_MS


def get_default_lookahead_ms(info: ModelInfo, chunk_ms: int) -> int:
    """For a cache-aware model it is at most `chunk_ms`, so that no frame is encoded more than twice."""
    if not info.streaming:
        return DEFAULT_BUFFERED_LOOKAHEAD_MS
    return min(DEFAULT_LOOKAHEAD_MS, chunk_ms, info.streaming.left_context_ms)


class Stream:
    """One live recording. Create it with `Recognizer.stream`, and use it from one thread at a time.

    Its cache is released by `finish`, by `close`, at the end of a `with` block, or by garbage collection.

    Attributes:
        language: The language that the caller specified. A predicted language is in each transcript.
        chunk_ms: The chunk size.
        look_ahead_ms: The lookahead.
        finals: A transcript for each utterance that has ended.
        partial: The transcript of the utterance in progress.
    """

    def __init__(
        self,
        backend: Backend,
        info: ModelInfo,
        decoder: CtcDecoder,
        language: str | None,
        chunk_ms: int | None,
        look_ahead_ms: int | None,
        endpoint_s: float,
    ) -> None:
        if not endpoint_s >= WORD_PAUSE_S:
            raise DondoError(
                f"endpoint_s={endpoint_s} would end an utterance inside words. Use {WORD_PAUSE_S} or more."
            )
        streaming = info.streaming
        if chunk_ms is None:
            chunk_ms = get_default_chunk_ms(info)
        left_context_ms = streaming.left_context_ms if streaming else LEFT_CONTEXT_MS
        self._chunking = Chunking.from_milliseconds(chunk_ms, left_context_ms, round(backend.frame_s * FRAMES_PER_S))
        if streaming and chunk_ms < (min_chunk_ms := min(streaming.chunk_ms)):
            raise DondoError(
                f"chunk_ms ({chunk_ms}) is below the smallest chunk size that this model was trained on. "
                f"Use {min_chunk_ms} or more."
            )
        if look_ahead_ms is None:
            look_ahead_ms = get_default_lookahead_ms(info, chunk_ms)
        if look_ahead_ms % (frame_ms := self._chunking.stride * FRAME_MS) or not 0 <= look_ahead_ms <= left_context_ms:
            raise DondoError(
                f"look_ahead_ms ({look_ahead_ms}) must be a multiple of {frame_ms} from 0 to {left_context_ms}."
            )
        lookahead_frames = int(look_ahead_ms // FRAME_MS)
        prefix = info.add_language_prefix(np.zeros((0, FEATURE_DIM), np.float32), language)
        self._backend, self._endpoint_s, self._label_count = backend, endpoint_s, len(info.vocabulary.tokens)
        self._encoder = (
            CacheAwareEncoder(backend, self._chunking, prefix, lookahead_frames, streaming.statistics)
            if streaming
            else BufferedEncoder(self._chunking, prefix, lookahead_frames, self._label_count)
        )
        self._greedy_decoder = GreedyDecoder(
            info.vocabulary, backend.frame_s, info.get_prefix_s(language), WORD_PAUSE_S, info.rules.punctuation
        )
        self._beam_decoder = decoder if decoder.prepare(language) else None
        self._language_id = LanguageIdAccumulator(info, language, backend.frame_s)
        self._next_chunk_frames = self._chunking.get_first_chunk_frames(len(prefix))
        self._buffer: Waveform = np.zeros(0, np.float32)
        self._sample_count = 0
        self._input_finished = self._is_drained = False
        self._committed = [np.zeros((0, self._label_count), np.float32)]  # During the last call.
        self._beam_buffer = self._committed[0]  # Log-probabilities from shortly before the utterance in progress.
        self._final_transcript = self._transcript = Transcript.from_words((), language)  # Without and with `partial`.
        self._utterance_words: list[Word] = []

        self.language = language
        self.chunk_ms = chunk_ms
        self.look_ahead_ms = look_ahead_ms
        self.finals: list[Transcript] = []
        self.partial = self._transcript

    @property
    def stable_words(self) -> int:
        """The number of words at the start of `partial` that will not change: 0 with beam search."""
        return 0 if self._beam_decoder else len(self._utterance_words)

    @property
    def log_probs(self) -> np.ndarray:
        """[frames, labels] for the frames that the last call committed, prefix frames included."""
        return np.concatenate(self._committed)

    def accept(self, samples: np.ndarray) -> Transcript:
        """Add audio to the stream.

        Args:
            samples: Any number of mono float samples at 16 kHz.

        Returns:
            The transcript of the whole stream so far.

        Raises:
            DondoError: If `samples` is invalid or the stream is finished. The stream is then unchanged.
        """
        if samples is None:
            raise AudioError("samples is None. Pass a NumPy array of float samples, or call `finish`.")
        return advance_streams(self._backend, {self: samples})[self]

    def finish(self) -> Transcript:
        """Encode the buffered audio, and return the final transcript of the whole stream."""
        return advance_streams(self._backend, {self: None})[self]

    def close(self) -> None:
        """End the stream without encoding the buffered audio. Its transcripts remain."""
        self._input_finished = self._is_drained = True
        self._encoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _validate_packet(self, backend: Backend, packet: object) -> Waveform | None:
        if backend is not self._backend:
            raise DondoError("This stream belongs to another recogniser. Pass it to the one that created it.")
        if packet is None:
            return None
        if self._input_finished:
            raise DondoError("This stream is finished. Start another with `Recognizer.stream`.")
        if not isinstance(packet, np.ndarray):
            raise AudioError(f"The packet has type {type(packet).__name__}. Pass a NumPy array of float samples.")
        if packet.ndim == 2 and packet.shape[1] == 1:
            packet = packet[:, 0]
        if packet.ndim != 1:  # In a short packet, the channel axis cannot be inferred from the shape.
            raise AudioError(f"The packet has shape {packet.shape}. Mix it down to one channel.")
        return validate_waveform(packet, "The packet")

    def _buffer_packet(self, packet: Waveform | None) -> None:
        del self._committed[1:]
        if packet is not None:
            self._buffer = np.concatenate([self._buffer, packet])
            self._sample_count += len(packet)
        elif not self._input_finished:
            self._input_finished, self._is_drained = True, not compute_frame_count(self._sample_count)
            self._buffer = np.concatenate([self._buffer, self._encoder.end_padding])

    @property
    def _has_chunk(self) -> bool:
        if self._is_drained:
            return False
        return self._input_finished or compute_frame_count(len(self._buffer)) >= self._next_chunk_frames

    def _prepare_chunk(self) -> Hashable:
        """Move the next chunk from the buffer to the encoder, and return the encoder's batch key."""
        available_frames = compute_frame_count(len(self._buffer))
        chunk_frames = min(available_frames, self._next_chunk_frames)
        samples = self._buffer[: compute_sample_count(chunk_frames)]
        self._buffer = self._buffer[chunk_frames * SAMPLE_RATE // FRAMES_PER_S :]
        self._next_chunk_frames = self._chunking.frames
        self._is_drained = self._input_finished and chunk_frames == available_frames
        return self._encoder.prepare_input(samples, chunk_frames, self._is_drained)

    def _decode_step(self, committed: np.ndarray, committed_runs: list[Run], lookahead_runs: list[Run]) -> None:
        decoder, duration_s = self._greedy_decoder, self._sample_count / SAMPLE_RATE
        self._committed.append(committed.copy())  # A view would keep the whole batch in memory.
        if self._beam_decoder:
            self._beam_buffer = np.concatenate([self._beam_buffer, committed])
        for word in decoder.decode_runs(committed_runs, duration_s, is_last=self._is_drained):
            self._apply_endpointing(word.start_s, word.end_s)
            self._utterance_words.append(word)
        next_start_s = np.inf if self._is_drained else decoder.pending_start_s
        self._apply_endpointing(next_start_s, next_start_s)
        if self._beam_decoder:
            utterance_start_s = self._utterance_words[0].start_s if self._utterance_words else decoder.pending_start_s
            self._pop_beam_frames(utterance_start_s - BEAM_SEARCH_PADDING_S)
        words = (*self._utterance_words, *decoder.preview_words(lookahead_runs, duration_s))
        self.partial = Transcript.from_words(words, *self._language_id.predict_language())
        self._transcript = self._final_transcript.concatenate(self.partial) if self.finals else self.partial

    def _apply_endpointing(self, next_start_s: float, next_end_s: float) -> None:
        """Finalise the utterance if the next word follows a long pause, or would make it exceed MAX_UTTERANCE_S."""
        if not (words := self._utterance_words):
            return
        if next_start_s - words[-1].end_s < self._endpoint_s and next_end_s - words[0].start_s <= MAX_UTTERANCE_S:
            return
        language, probability = self._language_id.predict_language()
        if self._beam_decoder:
            self._pop_beam_frames(words[0].start_s - BEAM_SEARCH_PADDING_S)
            padding_s = PUNCTUATION_TIMEOUT_S if self._greedy_decoder.punctuation else BEAM_SEARCH_PADDING_S
            log_probs, start_s = self._pop_beam_frames(min(words[-1].end_s + padding_s, next_start_s))
            duration_s = self._sample_count / SAMPLE_RATE
            words = self._beam_decoder.decode_words(log_probs, language, start_s, duration_s, WORD_PAUSE_S) or words
        self.finals.append(Transcript.from_words(words, language, probability))
        self._final_transcript, self._utterance_words = self._final_transcript.concatenate(self.finals[-1]), []

    def _pop_beam_frames(self, end_s: float) -> tuple[np.ndarray, float]:
        """Remove the frames before `end_s` from the beam search buffer, and return them with their start time."""
        decoder = self._greedy_decoder
        start_s = (decoder.decoded_frames - len(self._beam_buffer)) * decoder.frame_s - decoder.offset_s
        count = max(0, int((end_s - start_s) / decoder.frame_s + 1e-6))
        log_probs, self._beam_buffer = np.split(self._beam_buffer, [count])
        return log_probs, start_s


def advance_streams(backend: Backend, packets: Mapping[Stream, np.ndarray | None]) -> dict[Stream, Transcript]:
    """Pass each stream its packet, or None to finish it, and encode all complete chunks in batches."""
    validated = {stream: stream._validate_packet(backend, packet) for stream, packet in packets.items()}
    for stream, packet in validated.items():
        stream._buffer_packet(packet)
    while ready_streams := [stream for stream in packets if stream._has_chunk]:
        streams_by_key = defaultdict(list)
        for stream in ready_streams:
            streams_by_key[stream._prepare_chunk()].append(stream)
        for streams in streams_by_key.values():
            encoders: list[Any] = [stream._encoder for stream in streams]
            remaining_streams = iter(streams)
            for output in encoders[0].encode_batches(backend, encoders):
                _decode_batch(list(islice(remaining_streams, len(output.committed))), output)
    for stream in packets:
        if stream._is_drained:
            stream.close()
    return {stream: stream._transcript for stream in packets}


def _decode_batch(streams: Sequence[Stream], output: StepOutput) -> None:
    """Does the array operations once for the batch, which leaves only plain Python for each stream."""
    committed, lookahead = (frames[..., : streams[0]._label_count] for frames in output)
    update_language_ids([stream._language_id for stream in streams], output.committed)
    rows = zip(streams, committed, find_runs(committed), find_runs(lookahead), strict=True)
    for stream, frames, committed_runs, lookahead_runs in rows:
        stream._decode_step(frames, committed_runs, lookahead_runs)
