"""The w2v-BERT 2.0 encoder and its CTC head, interchangeable on disk with Transformers' `Wav2Vec2BertForCTC`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Wav2Vec2BertConfig
from transformers import initialization as init

from dondo.errors import DondoError
from dondo.model.attention_metadata import AttentionMetadata, PackedMetadata, StreamMetadata
from dondo.model.cache import LayerState, State
from dondo.model.config import SelfConditionedConfig, build_config
from dondo.model.language_head import LanguageHead
from dondo.model.layers import (
    AdapterLayer,
    ConformerLayer,
    FeedForward,
    KernelModule,
    Linear,
    WindowProjection,
    build_layer_norm,
)
from dondo.model.ops import KernelSet, reference


class EncoderOutput(NamedTuple):
    hidden: Tensor  # [batch, output frames, hidden]
    conformer_output: Tensor  # [batch, frames, hidden], before the adapter
    language_logits: Tensor | None  # [batch, output frames, languages]
    state: State | None


class CtcOutput(NamedTuple):
    logits: Tensor  # [batch, output frames, labels]
    conformer_output: Tensor
    language_logits: Tensor | None
    state: State | None
    semantic_embedding: Tensor | None  # [clips, size], in training with a semantic head

    @property
    def frames(self) -> Tensor:
        """A backend's output: label log-probabilities, followed by any language logits."""
        log_probs = self.logits.float().log_softmax(dim=-1)
        return log_probs if self.language_logits is None else torch.cat([log_probs, self.language_logits], dim=-1)


def get_subsampling_factor(config: Wav2Vec2BertConfig) -> int:
    """Feature frames per output frame."""
    return AdapterLayer.STRIDE**config.num_adapter_layers if config.add_adapter else 1


def _build_language_head(config: Wav2Vec2BertConfig) -> LanguageHead | None:
    if not (language_count := getattr(config, "num_languages", 0)):
        return None
    stride, self_conditioned = get_subsampling_factor(config), isinstance(config, SelfConditionedConfig)
    return LanguageHead(config.hidden_size, language_count, stride, self_conditioned=self_conditioned)


class FeatureProjection(nn.Module):
    def __init__(self, config: Wav2Vec2BertConfig) -> None:
        super().__init__()
        self.layer_norm = build_layer_norm(config, config.feature_projection_input_dim)
        self.projection = Linear(config.feature_projection_input_dim, config.hidden_size)
        self.dropout = nn.Dropout(config.feat_proj_dropout)

    def forward(self, features: Tensor) -> Tensor:
        return self.dropout(self.projection(self.layer_norm(features)))


class ConformerStack(nn.Module):
    def __init__(self, config: Wav2Vec2BertConfig) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.hidden_dropout)
        self.layers = nn.ModuleList(ConformerLayer(config) for _ in range(config.num_hidden_layers))


class Adapter(nn.Module):
    def __init__(self, config: Wav2Vec2BertConfig) -> None:
        super().__init__()
        is_resized = config.output_hidden_size != config.hidden_size
        self.proj = Linear(config.hidden_size, config.output_hidden_size) if is_resized else nn.Identity()
        self.proj_layer_norm = build_layer_norm(config, config.output_hidden_size) if is_resized else nn.Identity()
        self.layers = nn.ModuleList(AdapterLayer(config) for _ in range(config.num_adapter_layers))


class Encoder(nn.Module):
    def __init__(self, config: Wav2Vec2BertConfig) -> None:
        super().__init__()
        self.layerdrop = config.layerdrop
        self.feature_projection = FeatureProjection(config)
        self.encoder = ConformerStack(config)
        self.intermediate_ffn = (
            FeedForward(config, config.hidden_size, "relu") if config.use_intermediate_ffn_before_adapter else None
        )
        self.adapter = Adapter(config) if config.add_adapter else None
        self.language_head = _build_language_head(config)
        has_mask_vector = config.mask_time_prob > 0 or config.mask_feature_prob > 0
        self.masked_spec_embed = nn.Parameter(torch.zeros(config.hidden_size)) if has_mask_vector else None

    @property
    def strides(self) -> list[int]:
        """Feature frames per cached frame, for each entry of a `State`. Self-conditioning has the last entry."""
        adapter_count = len(self.adapter.layers) if self.adapter else 0
        adapter_strides = [AdapterLayer.STRIDE**depth for depth in range(1, adapter_count + 1)]
        is_self_conditioned = bool(self.language_head and self.language_head.feedback)
        return [1] * len(self.encoder.layers) + adapter_strides + [1] * is_self_conditioned

    def create_empty_state(self) -> State:
        return (LayerState(),) * len(self.strides)

    def forward(
        self,
        inputs: Tensor,
        metadata: AttentionMetadata,
        state: State | None = None,
        *,
        time_mask: Tensor | None = None,
        time_mask_layer: int = 0,
        start_layer: int = 0,
        end_layer: int | None = None,
    ) -> EncoderOutput:
        """The forward pass for all modes: offline, chunk-masked and cache-aware.

        Args:
            inputs: [batch, frames, size] features, or the output of the first `start_layer` conformer layers.
            metadata: The layout of `inputs`.
            state: The streams' caches. The new state is returned only if one is given.
            time_mask: [batch, frames], true where SpecAugment masks the input of layer `time_mask_layer`.
            time_mask_layer: An index up to the layer count, which masks the last layer's output.
            start_layer: The first conformer layer to run.
            end_layer: If given, the output of this many conformer layers is returned.
        """
        hidden = inputs if start_layer else self.encoder.dropout(self.feature_projection(inputs))
        states, layers = list(self.create_empty_state() if state is None else state), self.encoder.layers

        def run_layer(layer: nn.Module, index: int) -> Tensor:
            output, layer_state = layer(hidden, metadata, states[index])
            if state is not None:
                states[index] = layer_state
            return output

        for index in range(start_layer, len(layers) + 1 if end_layer is None else end_layer):
            if time_mask is not None and index == time_mask_layer:
                hidden = self._apply_time_mask(hidden, time_mask, index)
            if index < len(layers) and not self._should_drop(layers[index]):
                hidden = run_layer(layers[index], index)
        if end_layer is not None:
            return EncoderOutput(hidden, hidden, None, None)
        conformer_output, language_logits = hidden, None
        if self.language_head:
            # Without self-conditioning the head has no state, and returns the last layer's unchanged.
            hidden, language_logits, states[-1] = self.language_head(hidden, metadata, states[-1])
        if self.intermediate_ffn:
            hidden = hidden.add(self.intermediate_ffn(hidden), alpha=0.5)
        if self.adapter:
            hidden = self.adapter.proj_layer_norm(self.adapter.proj(hidden))
            for index, layer in enumerate(self.adapter.layers, len(layers)):
                hidden, metadata = run_layer(layer, index), metadata.subsample(AdapterLayer.STRIDE)
        return EncoderOutput(hidden, conformer_output, language_logits, None if state is None else tuple(states))

    def _should_drop(self, layer: nn.Module) -> bool:
        return bool(layer.training and self.layerdrop and torch.rand(()) < self.layerdrop)

    def _apply_time_mask(self, hidden: Tensor, time_mask: Tensor, layer_index: int) -> Tensor:
        # The mask embedding was pretrained as an input of the first layer only.
        if layer_index == 0 and self.masked_spec_embed is not None:
            return torch.where(time_mask[..., None], self.masked_spec_embed.to(hidden.dtype), hidden)
        return hidden.masked_fill(time_mask[..., None], 0.0)


class Wav2Vec2BertForCTC(PreTrainedModel):
    """Has the name of Transformers' class, because `save_pretrained` records it as the architecture."""

    config: Wav2Vec2BertConfig
    config_class = Wav2Vec2BertConfig
    base_model_prefix = "wav2vec2_bert"
    main_input_name = "inputs"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ("ConformerLayer", "AdapterLayer")

    def __init__(self, config: Wav2Vec2BertConfig) -> None:
        super().__init__(config)
        _require_supported(config)
        self.wav2vec2_bert = Encoder(config)
        self.dropout = nn.Dropout(config.final_dropout)
        self.lm_head = Linear(
            config.output_hidden_size if config.add_adapter else config.hidden_size, config.vocab_size
        )
        self.frozen_modules: list[nn.Module] = []
        self.semantic_head: nn.Module | None = None
        self.kernels = reference.KERNELS
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Encoder) and module.masked_spec_embed is not None:
            init.uniform_(module.masked_spec_embed)

    def forward(
        self, inputs: Tensor, metadata: AttentionMetadata | None = None, state: State | None = None, **options: Any
    ) -> CtcOutput:
        """See `Encoder.forward`. Without `metadata`, each row of `inputs` is one unpadded clip."""
        metadata = metadata or StreamMetadata()
        hidden, *other_outputs = self.wav2vec2_bert(inputs, metadata, state, **options)
        semantic_embedding = None
        if self.semantic_head and self.training and isinstance(metadata, PackedMetadata):
            output_metadata = metadata.subsample(get_subsampling_factor(self.config))
            semantic_embedding = self.semantic_head(output_metadata.compute_clip_means(hidden.squeeze(0)))
        return CtcOutput._make((self.lm_head(self.dropout(hidden)), *other_outputs, semantic_embedding))

    def pack_inputs(self, clips: Sequence[Tensor]) -> tuple[Tensor, PackedMetadata]:
        """The `inputs` and `metadata` of a full-context pass over `clips`, on the model's device."""
        lengths, stride = [len(clip) for clip in clips], get_subsampling_factor(self.config)
        metadata = PackedMetadata.from_lengths(lengths, stride, self.kernels.capacity_multiple)
        return metadata.pack(clips)[None].to(self.device), metadata.to(self.device)

    def set_kernels(self, kernels: KernelSet) -> None:
        self.kernels = kernels
        for module in self.modules():
            if isinstance(module, KernelModule):
                module.kernels = kernels

    def cast_matmul_weights(self, dtype: torch.dtype) -> None:
        """For inference: convert once the weights that autocast would convert in every forward pass."""
        for module in self.modules():
            if isinstance(module, Linear | WindowProjection):
                module.to(dtype)

    def get_input_embeddings(self) -> None:
        """accelerate calls this before it shards a model, and the inherited method raises."""

    def freeze_layers(self, layer_count: int) -> None:
        """Train only the modules above the first `layer_count` conformer layers. Frozen layers have no dropout."""
        encoder = self.wav2vec2_bert
        lower_modules = [encoder.feature_projection, encoder.encoder.dropout, *encoder.encoder.layers[:layer_count]]
        self.frozen_modules = lower_modules if layer_count else []
        self.requires_grad_(True)
        for module in self.frozen_modules:
            module.requires_grad_(False)
        if encoder.masked_spec_embed is not None:
            encoder.masked_spec_embed.requires_grad_(False)  # Not every batch uses it, which DDP would not accept.
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.frozen_modules:
            module.eval()
        return self

    def resize_lm_head(self, label_count: int, source_labels: Mapping[int, int] | None = None) -> None:
        """Append rows for new labels. Each starts with a low logit, or as a copy of its row in `source_labels`."""
        old_head, old_count = self.lm_head, self.lm_head.out_features
        self.lm_head = Linear(old_head.in_features, label_count)
        with torch.no_grad():
            self.lm_head.weight[:old_count], self.lm_head.weight[old_count:] = (
                old_head.weight,
                old_head.weight.mean(dim=0),
            )
            self.lm_head.bias[:old_count], self.lm_head.bias[old_count:] = old_head.bias, old_head.bias.min()
            for label, source in (source_labels or {}).items():
                self.lm_head.weight[label], self.lm_head.bias[label] = old_head.weight[source], old_head.bias[source]
        self.config.vocab_size = label_count

    def resize_language_head(self, language_count: int, *, self_conditioned: bool) -> None:
        """A `language_count` of 0 removes the head. The label logits do not change."""
        if self_conditioned:
            self.config = build_config(self.config.to_dict(), self_conditioned=True)
        self.config.num_languages = language_count
        if head := _build_language_head(self.config):
            head.init_from(self.wav2vec2_bert.language_head)
        self.wav2vec2_bert.language_head = head


def _require_supported(config: Wav2Vec2BertConfig) -> None:
    required: dict[str, object] = {"position_embeddings_type": "relative_key"}
    if config.add_adapter:
        required |= {"adapter_kernel_size": AdapterLayer.KERNEL_SIZE, "adapter_stride": AdapterLayer.STRIDE}
    for key, value in required.items():
        if getattr(config, key) != value:
            raise DondoError(
                f"This checkpoint has {key}={getattr(config, key)}, and dondo supports only {key}={value}, "
                "as in facebook/w2v-bert-2.0. Load it with Transformers instead."
            )
