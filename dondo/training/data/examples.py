"""Training examples from corpus rows, built on access because a corpus may have millions."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from dondo.artifacts.checkpoint import ModelInfo
from dondo.audio.fbank import Features, compute_frame_count, extract_features
from dondo.audio.online_cmvn import extract_streaming_features
from dondo.data.findings import CheckedRow
from dondo.text.languages import UNDETERMINED
from dondo.training.data.augmentation import FeatureAugmentation, FrontEnd
from dondo.training.data.dataset import Example

MIN_UNPREFIXED_ROWS = 40  # Per language, in a model with a language head, which trains on unprefixed rows only.
JOIN_PAUSE_SAMPLES = 640  # Two feature frames of silence between joined rows, for the word delimiter.

Clip = tuple[CheckedRow, ...]  # The rows that are concatenated into one example.


def get_audio_key(row: CheckedRow) -> str:
    """A cache key that is equal for rows with equal audio."""
    audio_info = row.audio_info
    return f"{audio_info.checksum}-{audio_info.sample_count}-{audio_info.peak}-{row.utterance.offset_s}"


def join_rows(rows: Sequence[CheckedRow], ratio: float, max_duration_s: float, seed: int) -> list[Clip]:
    """Group a random `ratio` of `rows` into clips of up to `max_duration_s`, as a stream would present them.

    The rows of a clip have the same language and speaker. Every other row is a clip of its own, in its original order.
    """
    rng = np.random.default_rng(seed)
    is_joined = rng.random(len(rows)) < ratio
    clips: list[Clip] = [(rows[index],) for index in np.flatnonzero(~is_joined).tolist()]

    def get_voice(row: CheckedRow) -> tuple[str, str]:
        return row.utterance.language, row.utterance.speaker or ""

    shuffled = [rows[index] for index in rng.permutation(np.flatnonzero(is_joined)).tolist()]
    for _, voice_rows in groupby(sorted(shuffled, key=get_voice), get_voice):
        duration_s = np.inf
        for row in voice_rows:
            if (duration_s := duration_s + row.audio_info.duration_s) > max_duration_s:
                clips.append(())
                duration_s = row.audio_info.duration_s
            clips[-1] += (row,)
    return clips


class ExampleSequence(Sequence[Example]):
    """A lazy sequence of one `Example` for each clip.

    Args:
        clips: The validated training rows, from `join_rows`.
        info: The vocabulary, language prefix and streaming settings of the model.
        unprefixed_ratio: The fraction of clips that get no language prefix.
        seed: Selects those clips.
        get_embedding: Gives a row's target for the semantic loss. A joined clip has none.
    """

    def __init__(
        self,
        clips: Sequence[Clip],
        info: ModelInfo,
        unprefixed_ratio: float,
        seed: int,
        get_embedding: Callable[[CheckedRow], np.ndarray | None] | None = None,
    ) -> None:
        self.clips, self.info, self.get_embedding = clips, info, get_embedding
        self.languages = np.array([clip[0].utterance.language for clip in clips])
        self.prefix_lengths = np.zeros(len(clips), int)
        if info.prefix_frames:
            is_unprefixed = self._select_unprefixed(
                unprefixed_ratio, MIN_UNPREFIXED_ROWS if info.language_id_classes else 0, seed
            )
            self.prefix_lengths[~is_unprefixed & (self.languages != UNDETERMINED)] = info.prefix_frames
        self.frame_counts = self.prefix_lengths + [compute_frame_count(_count_samples(clip)) for clip in clips]

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: Any) -> Any:
        clip, info, prefix_frames = self.clips[index], self.info, int(self.prefix_lengths[index])
        language = clip[0].utterance.language
        load_features = partial(_load_features, clip, info, language if prefix_frames else None)
        front_end = info.streaming and partial(extract_streaming_features, prior=info.streaming.statistics)
        audio_keys = tuple(map(get_audio_key, clip))
        return Example(
            load_features,
            int(self.frame_counts[index]),
            prefix_frames,
            np.array(info.vocabulary.encode(" ".join(row.text for row in clip)), np.int16),
            load_streaming_features=partial(load_features, front_end=front_end) if front_end else None,
            key="+".join(audio_keys) + (f"-{prefix_frames}x{info.languages[language]}" if prefix_frames else ""),
            audio_keys=audio_keys,
            language=info.language_id_classes.index(language)
            if language in info.language_id_classes and not prefix_frames
            else -1,
            semantic_embedding=self.get_embedding(clip[0]) if self.get_embedding and len(clip) == 1 else None,
        )

    def _select_unprefixed(self, ratio: float, min_row_count: int, seed: int) -> np.ndarray:
        """A mask that depends only on each clip's content, so that cached activations stay valid in every epoch."""
        hashes = np.array(
            [zlib.crc32(f"{seed} {row.audio_info.checksum} {row.text}".encode()) for row, *_ in self.clips]
        )
        is_selected = hashes < ratio * 2**32
        for code in np.unique(self.languages):
            indices = np.flatnonzero(self.languages == code)
            is_selected[indices[np.argsort(hashes[indices])[: min(min_row_count, len(indices) // 3)]]] = True
        return is_selected


def _count_samples(clip: Clip) -> int:
    return sum(row.audio_info.sample_count + JOIN_PAUSE_SAMPLES for row in clip) - JOIN_PAUSE_SAMPLES


def _load_features(
    clip: Clip,
    info: ModelInfo,
    language: str | None,
    front_end: FrontEnd = extract_features,
    augment: FeatureAugmentation | None = None,
) -> Features:
    waveforms = [np.pad(row.utterance.decode().samples, (0, JOIN_PAUSE_SAMPLES)) for row in clip]
    samples = np.concatenate(waveforms)[:-JOIN_PAUSE_SAMPLES]
    return info.add_language_prefix(augment(samples, front_end) if augment else front_end(samples), language)
