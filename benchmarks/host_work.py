"""CPU time outside the encoder, which is replaced by a constant: `python -m benchmarks.host_work`."""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import dondo
from dondo.artifacts.checkpoint import ModelInfo, StreamingInfo
from dondo.audio.chunking import CHUNK_SIZES_MS, LEFT_CONTEXT_MS
from dondo.audio.decoding import SAMPLE_RATE, Waveform, decode_audio
from dondo.audio.fbank import FRAMES_PER_S, Features
from dondo.audio.online_cmvn import CmvnStats, OnlineCmvn, extract_chunk_features
from dondo.inference.backends.cache_slots import CacheSlot, SlotPool
from dondo.inference.recognizer import Recognizer
from dondo.text.normalizer import TextRules
from dondo.text.vocabulary import Vocabulary

CHUNK_MS = 320
CHUNK_SAMPLES = CHUNK_MS * SAMPLE_RATE // 1000
SPEECH_S = 110
VOCABULARY = Vocabulary().add_characters(["abcdefghijklmnopqrstuvwxyz0123456789'"])
LABEL_PATTERN = "h__aa_b__a__r__ii___||__"  # One character for each frame: 2 words and 15 tokens a second.


class ConstantSlotPool(SlotPool):
    max_batch_size = 512

    def resize_storage(self, capacity: int) -> None:
        pass


class ConstantBackend:
    """Emits `LABEL_PATTERN` whatever the audio, in batches of a GPU's size."""

    batch_frames, frame_s = 240 * FRAMES_PER_S, 1 / FRAMES_PER_S

    def __init__(self, *, is_accelerated: bool = False) -> None:
        self.is_accelerated, self.pool = is_accelerated, ConstantSlotPool(0, 0)
        labels = [VOCABULARY.ids.get(character, VOCABULARY.blank_id) for character in LABEL_PATTERN * 100]
        self.frames = np.where(np.eye(len(VOCABULARY.tokens))[labels], -0.1, -6).astype(np.float32)

    def log_probs(self, clips: Sequence[Features]) -> list[np.ndarray]:
        return [self.frames[: len(clip)] for clip in clips]

    def get_slot_pool(self, prefix_frames: int, left_frames: int) -> SlotPool:
        return self.pool

    def step(self, chunks: np.ndarray, slots: Sequence[CacheSlot], lookahead_frames: int) -> np.ndarray:
        frames = self.frames[slots[0].frame_count % len(LABEL_PATTERN) :][: chunks.shape[1]]
        for slot in slots:
            slot.frame_count += len(frames) - lookahead_frames
        return np.tile(frames, (len(slots), 1, 1))


def load_speech() -> Waveform:
    """Synthetic sentences from the demo's training set."""
    return decode_audio(Path(dondo.__file__).parent / "sample" / "train.opus", "sample", 0, SPEECH_S).samples


def build_model_info(speech: Waveform) -> ModelInfo:
    streaming = StreamingInfo(CHUNK_SIZES_MS, LEFT_CONTEXT_MS, CmvnStats.from_waveforms([speech[: 10 * SAMPLE_RATE]]))
    return ModelInfo(VOCABULARY, rules=TextRules({}), streaming=streaming)


def draw_clips(speech: Waveform, total_s: float) -> list[Waveform]:
    """Clips of 2 to 30 s that start anywhere in `speech`."""
    random, clips = np.random.default_rng(0), []
    while total_s > 0:
        length = round(random.uniform(2, 30) * SAMPLE_RATE)
        clips.append(speech[random.integers(len(speech) - length) :][:length])
        total_s -= length / SAMPLE_RATE
    return clips


def get_packet(speech: Waveform, stream_index: int, chunk_index: int) -> Waveform:
    """Each stream starts at a different position in `speech`, and wraps around."""
    start = (7 * stream_index + chunk_index) % (len(speech) // CHUNK_SAMPLES) * CHUNK_SAMPLES
    return speech[start : start + CHUNK_SAMPLES]


def measure_cpu_s(task: Callable[[], object]) -> float:
    start_s = time.process_time()
    task()
    return time.process_time() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=40, help="the median of the last quarter is reported")
    parser.add_argument("--offline-s", type=float, default=600)
    args = parser.parse_args()
    speech = load_speech()
    recognizer = Recognizer(ConstantBackend(), info := build_model_info(speech))

    streams, step_times_s = [recognizer.stream(chunk_ms=CHUNK_MS) for _ in range(args.streams)], []
    for step in range(args.steps):
        packets = {stream: get_packet(speech, index, step) for index, stream in enumerate(streams)}
        step_times_s.append(measure_cpu_s(partial(recognizer.accept, packets)))
    assert info.streaming
    states = [OnlineCmvn(info.streaming.statistics) for _ in streams]
    task = partial(extract_chunk_features, [speech[: CHUNK_SAMPLES + 240]] * len(states), states)
    chunk_ms = 1000 * np.median(step_times_s[-args.steps // 4 :]) / args.streams
    features_ms = 1000 * np.median([measure_cpu_s(task) for _ in range(3)]) / args.streams
    print(
        f"One {CHUNK_MS} ms chunk in a batch of {args.streams}: {chunk_ms:.3f} ms; its features: {features_ms:.3f} ms"
    )

    workloads = {
        "clips of 2 to 30 s": draw_clips(speech, args.offline_s),
        "one long recording": [np.resize(speech, round(args.offline_s * SAMPLE_RATE))],
    }
    for name, clips in workloads.items():
        audio_s, speeds = sum(map(len, clips)) / SAMPLE_RATE, []
        for recognizer.vad in (True, False):
            speeds.append(audio_s / np.median([measure_cpu_s(partial(recognizer.transcribe, clips)) for _ in range(3)]))
        print(f"Offline, {name}: {speeds[0]:.0f} times real time on one core; without VAD: {speeds[1]:.0f}")


if __name__ == "__main__":
    main()
