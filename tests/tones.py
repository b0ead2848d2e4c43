"""A mock backend whose correct transcript is known."""

import numpy as np

from dondo import Recognizer
from dondo.artifacts.checkpoint import ModelInfo, StreamingInfo
from dondo.audio.chunking import CHUNK_SIZES_MS
from dondo.audio.online_cmvn import CmvnStats
from dondo.inference.backends.cache_slots import SlotPool
from dondo.text.vocabulary import Vocabulary


class LateToneModel:
    """Maps each of four pitches to a token. Like a chunk-trained model, it emits 100 ms late when streaming."""

    batch_frames, frame_s = 1500, 0.02
    vocabulary = Vocabulary().add_characters(["abcd"])

    def log_probs(self, clips):
        levels = [clip[:, [16, 27, 42, 60]] for clip in clips]
        labels = [
            np.where(level.max(axis=1) - np.median(level, axis=1) > 1.4, 3 + level.argmax(axis=1), 0)
            for level in levels
        ]
        return [np.where(np.eye(7)[row], 0, [-9, -9, -6, -9, -9, -9, -9]).astype(np.float32) for row in labels]

    def __init__(self):
        self.pool, self.histories = SlotPool(0, 224), {}
        self.pool.resize_storage = lambda _: None

    def get_slot_pool(self, prefix_frames, left_frames):
        return self.pool

    def step(self, chunks, slots, lookahead_frames):
        outputs = []
        for chunk, slot in zip(chunks, slots, strict=True):
            frames = np.concatenate([self.histories[slot.index] if slot.frame_count else np.zeros((5, 160)), chunk])
            self.histories[slot.index] = frames[: len(frames) - lookahead_frames][-5:]
            slot.frame_count += len(chunk) - lookahead_frames
            outputs += self.log_probs([frames[:-5]])
        return np.stack(outputs)

    @staticmethod
    def synthesize(*parts):
        """Each part is a word, or a pause in seconds."""
        time = np.arange(2400) / 16_000
        tones = {k: np.sin(2 * np.pi * v * time) / 3 for k, v in zip("abcd", (500, 1000, 2000, 4000), strict=True)}
        sounds = [[tones[c] for c in p] if isinstance(p, str) else [np.zeros(int(p * 16_000))] for p in parts]
        audio = np.concatenate([segment for sound in sounds for segment in sound])
        return audio + np.random.default_rng(0).normal(0, 0.01, len(audio))


def build_tone_recognizer(language_models=()):
    initial_stats = CmvnStats.from_waveforms([LateToneModel.synthesize("abcd", 0.3, "dcba")])
    info = ModelInfo(LateToneModel.vocabulary, streaming=StreamingInfo(CHUNK_SIZES_MS, 4480, initial_stats))
    return Recognizer(LateToneModel(), info, language_models, vad=False)
