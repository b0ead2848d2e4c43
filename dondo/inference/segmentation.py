"""VAD segmentation of long recordings into windows as long as training clips, in bounded memory."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from dondo.audio.decoding import SAMPLE_RATE, Waveform
from dondo.inference.prefetching import map_rest_in_threads
from dondo.inference.vad import VAD_HOP_SAMPLES, generate_speech_probabilities, is_brief_speech

MAX_UNSEGMENTED_S = 30  # A recording up to this long is not segmented.
HOPS_PER_VAD_FRAME = 5
VAD_FRAME_SAMPLES = HOPS_PER_VAD_FRAME * VAD_HOP_SAMPLES  # 160 ms, which is also a whole number of model frames.

# Lengths in VAD frames.
BLOCK_FRAMES = 190  # The input of one VAD call, and the minimum that is buffered.
WARMUP_FRAMES = 6  # Prepended from the previous block, since the VAD's recurrent state is not carried over.
SEARCH_FRAMES = 3  # The input of one VAD call on an unsegmented recording, until speech is found.
MIN_WINDOW_FRAMES, MAX_WINDOW_FRAMES = 19, 125
MIN_SENTENCE_PAUSE_FRAMES = 3  # Pauses within a sentence are mostly shorter.
SPEECH_PAD_FRAMES = 6  # The silence kept on each side of speech.
# Speech without a pause is split into overlapping windows. They are short, since accuracy falls with the length.
OVERLAPPING_WINDOW_FRAMES, OVERLAP_FRAMES = 60, 19

# Thresholds on a VAD frame's speech probability.
SILENCE_THRESHOLD, SPEECH_THRESHOLD = 0.2, 0.5


class Window(NamedTuple):
    """A segment of a recording that is encoded in one forward pass."""

    start: int  # In samples.
    samples: Waveform
    is_whole: bool = False  # Whether it is the entire recording.


def segment_audio(blocks: Iterable[Waveform], *, use_vad: bool, thread_count: int = 0) -> Iterator[Window]:
    """Split a recording at pauses, and skip the parts without speech. Where there is no pause, windows overlap.

    Args:
        blocks: Consecutive blocks of mono samples at 16 kHz, of any sizes.
        use_vad: If False, all audio is treated as speech.
        thread_count: The threads that run VAD ahead of the caller. The result does not depend on it.
    """
    blocks = _resize_blocks(blocks, BLOCK_FRAMES * VAD_FRAME_SAMPLES)  # Makes VAD independent of the input's sizes.
    if (first_block := next(blocks, None)) is None:
        return
    if len(first_block) <= MAX_UNSEGMENTED_S * SAMPLE_RATE:  # It is not a full block, so it is the last.
        if not use_vad or _has_speech(first_block):
            yield Window(0, first_block, is_whole=True)
        return
    block_pairs = pairwise(chain([first_block[:0], first_block], blocks))
    vad_blocks = map_rest_in_threads(partial(_run_vad, use_vad), block_pairs, thread_count)
    samples, probabilities, start = np.zeros(0, np.float32), np.zeros(0), 0
    while True:
        while len(probabilities) < BLOCK_FRAMES and (block := next(vad_blocks, None)):
            samples, probabilities = np.concatenate([samples, block[0]]), np.concatenate([probabilities, block[1]])
        if not len(probabilities):
            return
        end, next_start = _find_split(probabilities < SILENCE_THRESHOLD)
        if probabilities[:end].max(initial=0) >= SPEECH_THRESHOLD:
            yield Window(start, samples[: end * VAD_FRAME_SAMPLES])
        samples, probabilities = samples[next_start * VAD_FRAME_SAMPLES :], probabilities[next_start:]
        start += next_start * VAD_FRAME_SAMPLES


def get_disjoint_spans(windows: Iterable[Window]) -> list[tuple[int, int]]:
    """Return the start and end of each window in samples. An overlap is split at its frame of lowest energy."""
    spans: list[tuple[int, int]] = []
    for start, samples, _ in windows:
        end = start + len(samples)
        if spans and (frame_count := (min(spans[-1][1], end) - start) // VAD_FRAME_SAMPLES) > 0:
            energies = samples[: frame_count * VAD_FRAME_SAMPLES].reshape(frame_count, -1).var(axis=1)
            start += int(energies.argmin()) * VAD_FRAME_SAMPLES + VAD_FRAME_SAMPLES // 2
            spans[-1] = (spans[-1][0], start)
        spans.append((start, end))
    return spans


def _find_split(is_silent: np.ndarray) -> tuple[int, int]:
    """The VAD frame at which the next window ends, and the one at which the following window may start."""
    pause_starts, pause_ends = np.flatnonzero(np.diff(is_silent, prepend=False, append=False)).reshape(-1, 2).T
    if is_silent[0] and pause_ends[0] > SPEECH_PAD_FRAMES:
        return 0, pause_ends[0] - SPEECH_PAD_FRAMES
    pause_lengths, length = pause_ends - pause_starts, len(is_silent)
    splits = pause_starts + np.minimum(pause_lengths // 2, SPEECH_PAD_FRAMES)
    is_candidate = (pause_starts > 0) & (splits <= MAX_WINDOW_FRAMES)
    is_candidate &= (splits >= MIN_WINDOW_FRAMES) | (pause_lengths > 2 * SPEECH_PAD_FRAMES)
    if (sentence_pauses := np.flatnonzero(is_candidate & (pause_lengths >= MIN_SENTENCE_PAUSE_FRAMES))).size:
        index = sentence_pauses[0]
        split = splits[index] if pause_ends[index] < length else min(pause_starts[index] + SPEECH_PAD_FRAMES, length)
    elif length <= MIN_WINDOW_FRAMES + (MAX_WINDOW_FRAMES if is_candidate.any() else OVERLAPPING_WINDOW_FRAMES):
        split = length
    elif is_candidate.any():
        split = splits[is_candidate][::-1][pause_lengths[is_candidate][::-1].argmax()]  # The last of the longest.
    else:
        return OVERLAPPING_WINDOW_FRAMES, OVERLAPPING_WINDOW_FRAMES - OVERLAP_FRAMES
    return int(split), int(split)


def _has_speech(samples: Waveform) -> bool:
    """The VAD is causal, so it stops at the first speech, which is usually in the first second."""
    blocks = generate_speech_probabilities(samples, SEARCH_FRAMES * HOPS_PER_VAD_FRAME)
    return any(_pool_hops(block).max() >= SPEECH_THRESHOLD for block in blocks) or is_brief_speech(samples)


def _run_vad(use_vad: bool, block_pair: tuple[Waveform, Waveform]) -> tuple[Waveform, np.ndarray]:
    """Return the second of two consecutive blocks, and the speech probability of each of its VAD frames."""
    previous_block, block = block_pair
    if not use_vad:
        return block, np.ones(-(-len(block) // VAD_FRAME_SAMPLES))
    warmup = previous_block[-WARMUP_FRAMES * VAD_FRAME_SAMPLES :]
    (probabilities,) = generate_speech_probabilities(np.concatenate([warmup, block]))
    return block, _pool_hops(probabilities[len(warmup) // VAD_HOP_SAMPLES :])


def _pool_hops(probabilities: np.ndarray) -> np.ndarray:
    return np.add.reduceat(probabilities, np.arange(0, len(probabilities), HOPS_PER_VAD_FRAME)) / HOPS_PER_VAD_FRAME


def _resize_blocks(blocks: Iterable[Waveform], block_samples: int) -> Iterator[Waveform]:
    buffer = np.zeros(0, np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, block]) if len(buffer) else block
        while len(buffer) >= block_samples:
            yield buffer[:block_samples]
            buffer = buffer[block_samples:]
    if len(buffer):
        yield buffer
