"""Resolves a recipe's streaming settings for each stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from dondo.artifacts.checkpoint import StreamingInfo
from dondo.audio.chunking import CHUNK_SIZES_MS, FRAME_MS, LEFT_CONTEXT_MS, Chunking
from dondo.audio.online_cmvn import CmvnStats
from dondo.errors import DondoError
from dondo.model.wav2vec2_bert import get_subsampling_factor
from dondo.training.data.corpus import Corpus
from dondo.training.data.sampler import DynamicChunkSampler
from dondo.training.model_init import BaseCheckpoint
from dondo.training.recipe.schema import Recipe

MAX_CMVN_ROWS = 200


@dataclass(frozen=True)
class StreamingPlan:
    """The chunk sizes, left context and CMVN statistics of a run, and which stages train with them."""

    recipe: Recipe
    base: BaseCheckpoint
    training: StreamingInfo | None  # None if no stage streams.

    @classmethod
    def from_recipe(cls, recipe: Recipe, base: BaseCheckpoint, corpora: Sequence[Corpus]) -> "StreamingPlan":
        """Combine the recipe's settings with the base model's. `corpora` has one entry for each stage.

        Raises:
            DondoError: The streaming settings are unused, or inconsistent with each other or with the model.
        """
        settings, inherited = recipe.streaming, base.info.streaming
        streaming_corpora = [
            corpus for index, corpus in enumerate(corpora) if recipe.is_streaming_after(index, bool(inherited))
        ]
        if not streaming_corpora:
            is_configured = settings.model_dump(exclude_defaults=True) not in ({}, {"joined_share": 0})
            if is_configured and all(stage.streaming is None for stage in recipe.stages):
                raise DondoError("The recipe has streaming settings, but no stage streams. Give one `streaming: true`.")
            return cls(recipe, base, None)
        sizes_ms = tuple(sorted(set(settings.chunk_ms))) or (inherited.chunk_ms if inherited else CHUNK_SIZES_MS)
        left_context_ms = settings.left_context_ms or (inherited.left_context_ms if inherited else LEFT_CONTEXT_MS)
        # The cache puts the prefix just before the left context, which is valid only if relative positions are clamped.
        if left_context_ms < (min_left_context_ms := base.config.left_max_position_embeddings * FRAME_MS):
            raise DondoError(
                f"streaming.left_context_ms={left_context_ms} is too short for this model. "
                f"Use {min_left_context_ms} or more."
            )
        if too_small := [size for size in settings.select_on if size != "offline" and size < sizes_ms[0]]:
            raise DondoError(
                f"streaming.select_on has {too_small[0]}, below every size in streaming.chunk_ms. Raise it."
            )
        rows = streaming_corpora[-1].train
        waveforms = (row.utterance.decode().samples for row in rows[:: -(-len(rows) // MAX_CMVN_ROWS)])
        statistics = inherited.statistics if inherited else CmvnStats.from_waveforms(waveforms)
        return cls(recipe, base, StreamingInfo(sizes_ms, left_context_ms, statistics))

    def get_chunk_training(self, index: int) -> StreamingInfo | None:
        """Return the model's streaming settings after stage `index`, or the base model's for -1."""
        if index < 0:
            return self.base.info.streaming
        return self.training if self.recipe.is_streaming_after(index, bool(self.base.info.streaming)) else None

    def build_chunk_sampler(self, index: int) -> DynamicChunkSampler | None:
        """Return the chunk sampler of stage `index`, or None if it trains with full context only."""
        if not (training := self.get_chunk_training(index)):
            return None
        settings, config = self.recipe.streaming, self.base.config
        chunkings = [
            Chunking.from_milliseconds(size, training.left_context_ms, get_subsampling_factor(config))
            for size in training.chunk_ms
        ]
        depth = config.num_hidden_layers
        trains_encoder = self.recipe.get_frozen_layer_count(self.recipe.stages[index], depth) < depth
        return DynamicChunkSampler(chunkings, settings.chunked_share, settings.distillation if trains_encoder else 0.0)

    def get_validation_chunk_sizes(self, index: int) -> list[int | None]:
        """Return the chunk sizes in ms on which stage `index` selects its best checkpoint; None means offline."""
        if not (training := self.get_chunk_training(index)):
            return [None]
        conditions = self.recipe.streaming.select_on or ["offline", training.chunk_ms[len(training.chunk_ms) // 2]]
        return [size if isinstance(size, int) else None for size in conditions]
