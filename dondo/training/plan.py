"""From a recipe and summaries of its corpora to one frozen `StageConfig` for each stage. No I/O."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dondo.artifacts.checkpoint import ModelInfo
from dondo.audio.fbank import FRAMES_PER_S
from dondo.training.recipe.schema import OPERATIONAL_KEYS, AugmentSection, DataSection, Recipe, Stage

# Recipe keys that `compute_stage_key` hashes separately, or that do not affect the trained weights.
_UNHASHED_RECIPE_KEYS = {"stages", "data", "batch", *OPERATIONAL_KEYS}
_DATA_LOCATION_KEYS = {"train", "dev", "test", "replay", "unlabeled", "audio_root"}


@dataclass(frozen=True)
class CorpusSummary:
    """The identity and size of a stage's training and dev sets."""

    train_fingerprint: str
    dev_fingerprint: str
    train_seconds: float
    dev_seconds: float
    replay_row_count: int = 0


@dataclass(frozen=True)
class StageConfig:
    """The settings of one stage, with every default and dependency on other stages resolved."""

    index: int
    stage: Stage  # The stage's own recipe section: learning rates, schedule, early stopping.
    data: DataSection
    corpus: CorpusSummary
    info: ModelInfo  # As saved with this stage's checkpoints.
    frozen_layers: int
    start_layer: int  # The layers below this index are frozen in every stage of the run.
    cached_depths: tuple[int, ...]  # The layer counts whose output the activation cache stores; empty disables it.
    reuses_dev_set: bool  # Whether the previous stage has the same dev set, and so comparable scores.
    labeling_stage: int | None  # The index of the stage at whose start its pseudo-labels are made, if it has any.
    unprefixed_ratio: float
    language_id_weight: float
    augmented_copies: int  # 0 if rows are augmented anew at each use, or not at all.
    time_mask_ratio: float
    time_mask_frames: int
    frequency_mask_bins: int

    @property
    def name(self) -> str:
        return self.stage.name


def plan_stages(
    recipe: Recipe,
    corpora: Sequence[CorpusSummary],
    infos: Sequence[ModelInfo],
    *,
    layer_count: int,
    activation_bytes_per_frame: int,
) -> tuple[StageConfig, ...]:
    """Resolve the settings of every stage of `recipe`.

    Args:
        recipe: The validated recipe.
        corpora: One summary for each stage.
        infos: For each stage, the model's vocabulary, languages and streaming settings after it.
        layer_count: The number of conformer layers in the model.
        activation_bytes_per_frame: The size of one layer's output for one feature frame.
    """
    frozen_layers = [recipe.get_frozen_layer_count(stage, layer_count) for stage in recipe.stages]
    start_layer = min(frozen_layers)
    copies = recipe.augment.copies if start_layer and recipe.augment.is_enabled else 0
    bytes_per_depth = _sum_cached_seconds(corpora, recipe.augment) * FRAMES_PER_S * activation_bytes_per_frame
    labeling_stages = _find_labeling_stages(recipe)
    time_mask_ratios = [
        max(recipe.spec_augment.time_share, recipe.self_training.time_share)
        if index is not None and recipe.stages[index].pseudo_label
        else recipe.spec_augment.time_share
        for index in labeling_stages
    ]
    return tuple(
        StageConfig(
            index=index,
            stage=stage.model_copy(deep=True),
            data=recipe.get_stage_data(stage).model_copy(deep=True),
            corpus=corpus,
            info=info,
            frozen_layers=frozen_layers[index],
            start_layer=start_layer,
            cached_depths=_select_cached_depths(recipe, frozen_layers, index, bytes_per_depth, time_mask_ratios[index]),
            reuses_dev_set=index > 0 and corpus.dev_fingerprint == corpora[index - 1].dev_fingerprint,
            labeling_stage=labeling_stages[index],
            unprefixed_ratio=recipe.model.unprefixed_share if info.prefix_optional else 0.0,
            language_id_weight=recipe.language_id.weight if info.language_id_classes else 0.0,
            augmented_copies=copies,
            time_mask_ratio=time_mask_ratios[index],
            time_mask_frames=round(recipe.spec_augment.time_ms / 1000 * FRAMES_PER_S),
            frequency_mask_bins=0 if start_layer else recipe.spec_augment.frequency_bins,
        )
        for index, (stage, corpus, info) in enumerate(zip(recipe.stages, corpora, infos, strict=True))
    )


def _find_labeling_stages(recipe: Recipe) -> list[int | None]:
    """A stage trains on the latest labels of its own pool. A teacher labels each pool at its first stage."""
    latest: dict[tuple[str, ...], int] = {}
    labeling_stages = []
    for index, stage in enumerate(recipe.stages):
        pool = tuple(recipe.get_stage_data(stage).unlabeled)
        if stage.pseudo_label or (pool and recipe.model.teacher and pool not in latest):
            latest[pool] = index
        labeling_stages.append(latest.get(pool))
    return labeling_stages


def _sum_cached_seconds(corpora: Sequence[CorpusSummary], augment: AugmentSection) -> float:
    """The dev sets, clean and augmented, and each copy of the training sets."""
    dev_copies, train_copies = 1 + augment.applies_to_dev, augment.copies if augment.is_enabled else 1
    seconds = {corpus.dev_fingerprint: corpus.dev_seconds * dev_copies for corpus in corpora}
    seconds |= {corpus.train_fingerprint: corpus.train_seconds * train_copies for corpus in corpora}
    return sum(seconds.values())


def _select_cached_depths(
    recipe: Recipe, frozen_layers: Sequence[int], index: int, bytes_per_depth: float, time_mask_ratio: float
) -> tuple[int, ...]:
    start_layer, max_bytes = min(frozen_layers), recipe.cache_gb * 1e9
    if not start_layer or bytes_per_depth > max_bytes:
        return ()
    # Above `start_layer`, an output is constant only without time masks, and while the weights are still the base's.
    has_base_weights = not recipe.lora.rank and frozen_layers[index] == min(frozen_layers[: index + 1])
    is_constant = has_base_weights and not time_mask_ratio
    if is_constant and bytes_per_depth * len(set(frozen_layers)) <= max_bytes:
        return tuple(sorted({start_layer, frozen_layers[index]}))
    return (start_layer,)


def compute_stage_key(recipe: Recipe, stages: Sequence[StageConfig], run_inputs: Mapping[str, Any]) -> str:
    """Hash everything that determines the weights after the last of `stages`.

    Later stages affect the key only through what they fix for the whole run: the vocabulary and `start_layer`.
    The key does not cover pseudo-labels, so it does not identify a stage that has any, or a later one.

    Args:
        recipe: The run's recipe.
        stages: The run's first stages, up to the one to identify.
        run_inputs: JSON values for the inputs that the recipe does not determine, such as the base model's files.
    """
    inputs = {
        **run_inputs,
        "recipe": recipe.model_dump(mode="json", include=set(Recipe.model_fields) - _UNHASHED_RECIPE_KEYS),
        "step_s": recipe.batch.seconds,
        "start_layer": stages[-1].start_layer,
        "labels": stages[-1].info.vocabulary.tokens,
        "stages": [
            (
                config.stage.model_dump(mode="json", exclude={"name", "data"}),
                config.data.model_dump(mode="json", exclude=_DATA_LOCATION_KEYS),
                (config.corpus.train_fingerprint, config.corpus.dev_fingerprint, config.corpus.replay_row_count),
                config.info.to_config_entry(),
            )
            for config in stages
        ],
    }
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:20]
