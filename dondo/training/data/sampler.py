"""Batch sampling. The rows and chunk size of a step depend only on the seed and the step, not on the hardware."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Literal

import numpy as np

from dondo.audio.chunking import Chunking
from dondo.inference.batching import create_batches

# `length_grouped` is the order of runs whose `run.json` has no `batching` key, which resume with it.
Batching = Literal["packed", "length_grouped"]

MAX_SHARD_ROWS = 8192  # An epoch is packed one shard at a time, so that training starts without delay.
MIN_CANDIDATE_ROWS = 24
LENGTH_JITTER = 0.05


class DurationBatchSampler:
    """Draws rows in random order, and fills each step to `max_frames` as closely as their lengths allow.

    Args:
        frames: The length of each row.
        languages: The language of each row.
        max_frames: The frames in one step. A longer row gets a step of its own.
        balance: From 0, which draws languages in proportion to their audio, to 1, which draws them equally.
        seed: Entropy for every random choice.
        replay_row_count: This many final rows are drawn in addition to the others.
        replay_ratio: The fraction of an epoch's audio that comes from those rows.
        pseudo_row_count: This many rows before the replay rows are pseudo-labelled.
        pseudo_ratio: Their fraction of the audio that is not replay. An epoch has at least one pass over them and
            one over the first rows.
        stride: Each row occupies a multiple of this many frames.
        batching: How rows are grouped into steps.
    """

    def __init__(
        self,
        frames: Sequence[int] | np.ndarray,
        languages: Sequence[str] | np.ndarray,
        max_frames: float,
        balance: float,
        seed: Sequence[int],
        replay_row_count: int = 0,
        replay_ratio: float = 0.0,
        *,
        pseudo_row_count: int = 0,
        pseudo_ratio: float = 0.0,
        stride: int = 1,
        batching: Batching = "packed",
    ) -> None:
        self.frames = np.asarray(frames)
        self.max_frames, self.seed, self.stride, self.batching = max_frames, tuple(seed), stride, batching
        codes = np.asarray(languages)
        replay_start = len(codes) - replay_row_count
        *new_parts, replay_rows = np.split(np.arange(len(codes)), [replay_start - pseudo_row_count, replay_start])
        ratios = (1 - pseudo_ratio, pseudo_ratio) if pseudo_row_count else (1,)
        new_frames = max(self.frames[rows].sum() / ratio for rows, ratio in zip(new_parts, ratios, strict=False))
        parts = [(rows, new_frames * ratio) for rows, ratio in zip(new_parts, ratios, strict=False)]
        if replay_row_count:
            parts.append((replay_rows, new_frames * replay_ratio / (1 - replay_ratio)))
        self.groups: list[np.ndarray] = []  # Row indices by language, with replay and pseudo-labelled rows separate.
        self.repeat_factors: list[float] = []  # Passes over each group in one epoch.
        for rows, total_frames in parts:
            groups = [rows[codes[rows] == code] for code in np.unique(codes[rows])]
            group_frames = np.array([self.frames[group].sum() for group in groups], float)
            weights = group_frames ** (1 - balance)
            self.groups += groups
            self.repeat_factors += (weights / weights.sum() * total_frames / group_frames).tolist()
        self._shards: Iterator[list[list[int]]] | None = None
        self._first_step, self._steps = 0, next(self.generate_epoch(0))
        epoch_row_count = sum(self._get_epoch_sizes())
        # Exact for an epoch of one shard, and otherwise extrapolated from the first.
        self.steps_per_epoch = round(len(self._steps) * epoch_row_count / sum(map(len, self._steps)))

    def generate_epoch(self, epoch: int) -> Iterator[list[list[int]]]:
        """Yield the steps of each shard. A step is a list of row indices."""
        rng = np.random.default_rng([*self.seed, epoch])
        sizes = zip(self.groups, self._get_epoch_sizes(), strict=True)
        rows = np.concatenate([np.resize(rng.permutation(group), size) for group, size in sizes])
        if self.batching == "length_grouped":
            jittered = self.frames[rows] * rng.uniform(1 - LENGTH_JITTER, 1 + LENGTH_JITTER, len(rows))
            shards = iter(
                [list(create_batches(rows[np.argsort(jittered)].tolist(), self.frames.tolist(), self.max_frames))]
            )
        else:
            shards = map(self._fill_steps, np.array_split(rng.permutation(rows), -(-len(rows) // MAX_SHARD_ROWS)))
        for steps in shards:
            yield [steps[index] for index in rng.permutation(len(steps))]

    def get_rows(self, step: int) -> list[int]:
        """Return the row indices of `step`, in amortised constant time if steps are requested in order."""
        if step < self._first_step or (self._shards is None and step >= len(self._steps)):
            self._shards = (shard for epoch in count() for shard in self.generate_epoch(epoch))
            self._first_step, self._steps = 0, []
        while self._shards and step >= self._first_step + len(self._steps):
            self._first_step, self._steps = self._first_step + len(self._steps), next(self._shards)
        return self._steps[step - self._first_step]

    def _get_epoch_sizes(self) -> list[int]:
        return [
            max(1, round(len(group) * factor)) for group, factor in zip(self.groups, self.repeat_factors, strict=True)
        ]

    def _fill_steps(self, rows: np.ndarray) -> list[list[int]]:
        """Each step takes the next row, and the subset of the following rows that comes closest to `max_frames`."""
        capacity = int(self.max_frames) // self.stride
        queue = deque(zip(rows.tolist(), (-(-self.frames[rows] // self.stride)).tolist(), strict=True))
        steps = []
        while queue:
            first_row, first_length = queue.popleft()
            candidates: list[tuple[int, int]] = []
            total_length = 0
            while queue and (len(candidates) < MIN_CANDIDATE_ROWS or total_length < 2 * capacity):
                candidates.append(queue.popleft())
                total_length += candidates[-1][1]
            is_chosen = _solve_subset_sum([length for _, length in candidates], max(0, capacity - first_length))
            choices = list(zip(candidates, is_chosen, strict=True))
            steps.append([first_row, *(row for (row, _), chosen in choices if chosen)])
            queue.extendleft(candidate for candidate, chosen in reversed(choices) if not chosen)
        return steps


def _solve_subset_sum(lengths: Sequence[int], limit: int) -> list[bool]:
    """Select the lengths with the largest sum up to `limit`, preferring earlier ones."""
    limit_mask = (2 << min(limit, sum(lengths))) - 1
    reachable = [1]  # Bit s of entry i is set if a subset of the last i lengths sums to s.
    for length in reversed(lengths):
        reachable.append((reachable[-1] | reachable[-1] << length) & limit_mask)
    target, is_chosen = reachable.pop().bit_length() - 1, []
    for length, later_sums in zip(lengths, reversed(reachable), strict=True):
        is_chosen.append(length <= target and bool(later_sums >> (target - length) & 1))
        target -= length * is_chosen[-1]
    return is_chosen


def partition_rows(lengths: Sequence[int], part_count: int) -> list[list[int]]:
    """Split indices into parts of similar total length: longest first, each to the shortest part."""
    parts: list[list[int]] = [[] for _ in range(part_count)]
    loads = [(0, part) for part in range(part_count)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, part = loads[0]
        parts[part].append(index)
        heapq.heapreplace(loads, (load + lengths[index], part))
    return parts


def get_max_part_frames(total_frames: float, max_row_frames: int, part_count: int) -> float:
    """Return an upper bound on the frames in any part that `partition_rows` returns."""
    # A row that joins a non-empty part is no longer than `part_count` others, and joins a part of at most mean load.
    joining_frames = min(max_row_frames, total_frames / (part_count + 1))
    return max(max_row_frames, (total_frames - joining_frames) / part_count + joining_frames)


@dataclass(frozen=True)
class DynamicChunkSampler:
    """Chooses between full context and the chunk sizes that the model is trained for."""

    chunkings: Sequence[Chunking]
    chunk_probability: float
    distillation_weight: float  # Of the loss between a chunked and a full-context forward pass.

    def sample(self, rng: np.random.Generator) -> Chunking | None:
        """Return one step's chunking, or None for full context."""
        if rng.random() >= self.chunk_probability:
            return None
        return self.chunkings[int(rng.integers(len(self.chunkings)))]
