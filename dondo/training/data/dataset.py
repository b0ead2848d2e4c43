"""Builds one process's microbatches on demand: feature extraction, augmentation and packing."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from dondo.audio.fbank import Features
from dondo.errors import DondoError
from dondo.model.attention_metadata import PackedMetadata, round_up
from dondo.text.vocabulary import count_required_frames
from dondo.training.data.microbatch import Microbatch, PackedInputs, RowTargets
from dondo.training.data.sampler import DurationBatchSampler, DynamicChunkSampler, partition_rows
from dondo.training.data.spec_augment import SpecAugment

if TYPE_CHECKING:
    from dondo.training.data.augmentation import Augmenter, FrontEnd
    from dondo.training.data.soft_targets import SoftTargets

# The last entry of a generator's seed, which makes these random streams independent.
MASK_STREAM, DROPOUT_STREAM, CHUNK_STREAM, AUGMENT_STREAM = 1, 2, 3, 4


@dataclass(frozen=True, slots=True)
class Example:
    """One training clip, with lazily computed features."""

    load_features: Callable[..., Features]  # Prefix included. It takes a `FeatureAugmentation` as `augment`.
    frame_count: int
    prefix_length: int
    labels: np.ndarray
    load_streaming_features: Callable[..., Features] | None = None  # With online CMVN, as in streaming inference.
    key: str = ""  # The activation cache's key, equal for equal features.
    audio_keys: tuple[str, ...] = ()  # The key of each of its rows among a teacher's outputs.
    language: int = -1  # Its class in the language head; -1 if it has none, or has a prefix that reveals it.
    semantic_embedding: np.ndarray | None = None  # The target of the semantic loss.


class AuxiliaryLosses(NamedTuple):
    """Settings of the language ID and semantic losses. A weight of 0 disables one."""

    language_weight: float = 0.0
    semantic_weight: float = 0.0
    semantic_distance: Literal["cosine", "mse"] = "cosine"
    embedding_size: int = 0


@dataclass
class MicrobatchDataset(Dataset[Microbatch | DondoError]):
    """Item `i` is this process's `i`th microbatch of a stage. The microbatches of a step partition its rows."""

    examples: Sequence[Example]
    sampler: DurationBatchSampler
    step_count: int
    spec_augment: SpecAugment
    accumulation: int = 1  # Gradient accumulation steps.
    rank: int = 0
    process_count: int = 1
    capacity_multiple: int = 1
    get_cached: Callable[[str], Tensor] | None = None  # The frozen layers' output for an example's key.
    chunk_sampler: DynamicChunkSampler | None = None
    augmenter: "Augmenter | None" = None
    augmented_copies: int = 0  # The number of distinct augmentations of each example; 0 for a new one at each use.
    soft_targets: "SoftTargets | None" = None
    auxiliary: AuxiliaryLosses = field(default_factory=AuxiliaryLosses)

    def __len__(self) -> int:
        return self.step_count * self.accumulation

    def __getitem__(self, index: int) -> Microbatch | DondoError:
        try:
            step, microbatch_index = divmod(index, self.accumulation)
            return self.build_microbatch(self.sampler.get_rows(step), step, microbatch_index)
        except DondoError as error:
            return DondoError(str(error))  # DataLoader would add a worker's traceback to a raised error.

    @property
    def microbatches_per_step(self) -> int:
        """The number of microbatches in one optimiser step, over all processes."""
        return self.accumulation * self.process_count

    @property
    def typical_capacity(self) -> int:
        """The capacity of a microbatch when a step is full and divides evenly."""
        step_frames = min(self.sampler.max_frames, self.sampler.frames.sum())
        return round_up(math.ceil(step_frames / self.microbatches_per_step), self.capacity_multiple)

    def list_distinct_examples(self) -> list[Example]:
        """Return each augmented copy, or plain example, that the stage uses. Not for augmentation without copies."""
        examples: dict[tuple[int, int], Example] = {}
        for step in range(self.step_count):
            for index, row in enumerate(self.sampler.get_rows(step)):
                if (pair := (row, self._choose_copy(row, step))) not in examples:
                    examples[pair] = self._get_example(row, step, index)
            if len(examples) == len(self.examples) * max(1, self.augmented_copies):
                break
        return list(examples.values())

    def build_microbatch(self, rows: Sequence[int], step: int, microbatch_index: int) -> Microbatch:
        """Build this process's microbatch `microbatch_index` of the optimiser step that consists of `rows`."""
        examples = [self.examples[row] for row in rows]
        lengths = [example.frame_count for example in examples]
        part_index = microbatch_index * self.process_count + self.rank
        local_indices = partition_rows(lengths, self.microbatches_per_step)[part_index]
        # DDP averages over the processes. One without rows repeats the shortest at weight 0, to join the all-reduce.
        scale = self.process_count if local_indices else 0.0
        local_indices = local_indices or [int(np.argmin(lengths))]
        local = {index: self._get_example(rows[index], step, index) for index in local_indices}
        chunking = (
            self.chunk_sampler.sample(self._create_generator(step, 0, CHUNK_STREAM)) if self.chunk_sampler else None
        )

        masked = (self._load_masked(example, step, index, bool(chunking)) for index, example in local.items())
        clips, time_masks = zip(*masked, strict=True)
        prefix_lengths = [example.prefix_length for example in local.values()]
        metadata = PackedMetadata.from_lengths(
            list(map(len, clips)), self.sampler.stride, self.capacity_multiple, chunking, prefix_lengths
        )
        full_context_inputs, distillation_weight = None, 0.0
        if chunking and self.chunk_sampler and self.chunk_sampler.distillation_weight:
            unmasked = list(map(self._load_unmasked, local.values()))
            layout = PackedMetadata.from_offsets(metadata.offsets, list(map(len, unmasked)), metadata.capacity)
            full_context_inputs = PackedInputs(layout.pack(unmasked)[None], layout, bool(self.get_cached))
            distillation_weight = self.chunk_sampler.distillation_weight * scale / sum(lengths)
        ctc_weight = scale / sum(len(example.labels) for example in examples)
        return Microbatch(
            PackedInputs(metadata.pack(clips)[None], metadata, bool(self.get_cached) and not chunking),
            metadata.pack(time_masks)[None],
            torch.from_numpy(np.concatenate([example.labels for example in local.values()])).long(),
            tuple(len(example.labels) for example in local.values()),
            ctc_weight,
            int(np.random.SeedSequence([*self.sampler.seed, step, part_index, DROPOUT_STREAM]).generate_state(1)[0]),
            full_context_inputs,
            distillation_weight,
            self._build_language_targets(examples, list(local.values()), scale),
            self._build_semantic_targets(examples, list(local.values()), scale),
            self.auxiliary.semantic_distance,
            None if chunking else self._build_soft_targets(list(local.values()), metadata, ctc_weight),
        )

    def _build_soft_targets(self, local: list[Example], metadata: PackedMetadata, scale: float) -> RowTargets | None:
        """For full-context steps only: a chunked model needs to emit tokens later than its teacher does."""
        if not (targets := self.soft_targets):
            return None
        stride = self.sampler.stride
        output_metadata = metadata.subsample(stride)
        clips = [
            targets.load(example.audio_keys, frame_count, example.prefix_length // stride)
            for example, frame_count in zip(local, output_metadata.lengths, strict=True)
        ]
        return RowTargets(output_metadata.pack(clips), len(clips), targets.weight * scale)

    def _build_language_targets(self, examples: list[Example], local: list[Example], scale: float) -> RowTargets | None:
        if not (weight := self.auxiliary.language_weight):
            return None
        global_count, local_count = (sum(example.language >= 0 for example in part) for part in (examples, local))
        classes = torch.tensor([example.language for example in local])
        return RowTargets(classes, local_count, weight * scale / max(1, global_count))

    def _build_semantic_targets(self, examples: list[Example], local: list[Example], scale: float) -> RowTargets | None:
        if not (weight := self.auxiliary.semantic_weight):
            return None
        global_count, local_count = (
            sum(example.semantic_embedding is not None for example in part) for part in (examples, local)
        )
        zeros = np.zeros(self.auxiliary.embedding_size, np.float32)
        embeddings = np.stack(
            [zeros if example.semantic_embedding is None else example.semantic_embedding for example in local]
        )
        return RowTargets(torch.from_numpy(embeddings).float(), local_count, weight * scale / max(1, global_count))

    def _create_generator(self, step: int, index: int, stream: int) -> np.random.Generator:
        return np.random.default_rng([*self.sampler.seed, step, index, stream])

    def _choose_copy(self, row: int, step: int) -> int:
        return zlib.crc32(f"{step} {row}".encode()) * self.augmented_copies >> 32

    def _get_example(self, row: int, step: int, index: int) -> Example:
        """Return example `row` as it is augmented at position `index` of `step`."""
        example, augmenter = self.examples[row], self.augmenter
        if not augmenter:
            return example
        # A copy depends on the run's seed and not on the stage's, so that all stages share its cached activations.
        key = f"{example.key}-{augmenter.key}-{self.sampler.seed[0]}-{self._choose_copy(row, step)}"
        seed = list(key.encode()) if self.augmented_copies else [*self.sampler.seed, step, index, AUGMENT_STREAM]
        min_frames = count_required_frames(example.labels.tolist())

        def augment(samples: np.ndarray, front_end: "FrontEnd") -> Features:
            return augmenter.extract_training_features(samples, front_end, np.random.default_rng(seed), min_frames)

        load_streaming = example.load_streaming_features
        return replace(
            example,
            key=key,
            load_features=partial(example.load_features, augment=augment),
            load_streaming_features=load_streaming and partial(load_streaming, augment=augment),
        )

    def _load_unmasked(self, example: Example) -> Tensor:
        return self.get_cached(example.key) if self.get_cached else torch.from_numpy(example.load_features())

    def _load_masked(self, example: Example, step: int, index: int, is_chunked: bool) -> tuple[Tensor, Tensor]:
        """Return the clip with SpecAugment's frequency masks applied, and its time mask."""
        rng = self._create_generator(step, index, MASK_STREAM)
        load_streaming = example.load_streaming_features if is_chunked else None
        is_cached = bool(self.get_cached) and not is_chunked
        clip = torch.from_numpy(load_streaming()) if load_streaming else self._load_unmasked(example)
        mask = self.spec_augment.sample_time_mask(min(example.frame_count, len(clip)), example.prefix_length, rng)
        if not is_cached:
            clip = torch.from_numpy(self.spec_augment.mask_frequencies(clip.numpy(), example.prefix_length, rng))
        return clip, torch.from_numpy(np.pad(mask, (0, len(clip) - len(mask))))
