"""The conformer and adapter layers. Attribute names are those of Transformers, because they are checkpoint keys."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import Wav2Vec2BertConfig
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from dondo.model.attention_metadata import AttentionMetadata, SlotMetadata, StreamMetadata
from dondo.model.cache import LayerState
from dondo.model.ops import KernelSet, RelativePositions, reference

LayerOutput = tuple[Tensor, LayerState]


class KernelModule(nn.Module):
    """A module that calls a kernel set. `Wav2Vec2BertForCTC.set_kernels` replaces the default."""

    kernels: KernelSet = reference.KERNELS


class Linear(KernelModule, nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return self.kernels.linear(inputs, self.weight, self.bias)


class WindowProjection(KernelModule, nn.Conv1d):
    """A `Conv1d` weight, applied as one matmul to windows of shape [batch, windows, channels × kernel_size]."""

    def forward(self, windows: Tensor) -> Tensor:
        return self.kernels.linear(windows, self.weight.flatten(1), self.bias)


def build_layer_norm(config: Wav2Vec2BertConfig, size: int) -> nn.LayerNorm:
    return nn.LayerNorm(size, eps=config.layer_norm_eps)


def _prepend_history(frames: Tensor, history: Tensor | None, left_context: int) -> Tensor:
    """Prepend the `left_context` cached frames, which are zeros at the start of a stream."""
    if history is None:
        return nn.functional.pad(frames, (0, 0, left_context, 0))
    return torch.cat([history, frames], dim=1)


class FeedForward(nn.Module):
    def __init__(self, config: Wav2Vec2BertConfig, hidden_size: int, activation: str) -> None:
        super().__init__()
        self.intermediate_dense = Linear(hidden_size, config.intermediate_size)
        self.activation = ACT2FN[activation]
        self.intermediate_dropout = nn.Dropout(config.activation_dropout)
        self.output_dense = Linear(config.intermediate_size, hidden_size)
        self.output_dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.intermediate_dropout(self.activation(self.intermediate_dense(hidden)))
        return self.output_dropout(self.output_dense(hidden))


class SelfAttention(KernelModule):
    def __init__(self, config: Wav2Vec2BertConfig, hidden_size: int, *, has_positions: bool) -> None:
        super().__init__()
        self.head_count = config.num_attention_heads
        self.dropout = config.attention_dropout
        self.max_left = config.left_max_position_embeddings
        self.max_right = config.right_max_position_embeddings
        self.linear_q = Linear(hidden_size, hidden_size)
        self.linear_k = Linear(hidden_size, hidden_size)
        self.linear_v = Linear(hidden_size, hidden_size)
        self.linear_out = Linear(hidden_size, hidden_size)
        embedding_shape = (self.max_left + self.max_right + 1, hidden_size // self.head_count)
        self.distance_embedding = nn.Embedding(*embedding_shape) if has_positions else None

    def forward(self, hidden: Tensor, metadata: AttentionMetadata, state: LayerState) -> LayerOutput:
        query, key, value = (
            project(hidden).unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for project in (self.linear_q, self.linear_k, self.linear_v)
        )
        positions = None
        if self.distance_embedding is not None:
            positions = RelativePositions(self.distance_embedding.weight, self.max_left, self.max_right)
        if isinstance(metadata, SlotMetadata):
            attended = self.kernels.slot_attention(query, key, value, positions, metadata, state)
        else:
            if state.keys is not None:
                key, value = torch.cat([state.keys, key], dim=2), torch.cat([state.values, value], dim=2)
            dropout = self.dropout if self.training else 0.0
            attended = self.kernels.attention(query, key, value, positions, metadata, dropout)
        if isinstance(metadata, StreamMetadata):
            committed = slice(key.shape[2] - metadata.lookahead_frames)
            state = state._replace(keys=key[:, :, committed], values=value[:, :, committed])
        return self.linear_out(attended.flatten(2)), state


class CausalConvolution(KernelModule):
    def __init__(self, config: Wav2Vec2BertConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.left_context = config.conv_depthwise_kernel_size - 1
        self.layer_norm = build_layer_norm(config, size)
        self.pointwise_conv1 = WindowProjection(size, 2 * size, 1, bias=False)
        self.depthwise_conv = nn.Conv1d(size, size, self.left_context + 1, groups=size, bias=False)
        self.depthwise_layer_norm = build_layer_norm(config, size)
        self.activation = ACT2FN[config.hidden_act]
        self.pointwise_conv2 = WindowProjection(size, size, 1, bias=False)
        self.dropout = nn.Dropout(config.conformer_conv_dropout)

    def forward(self, hidden: Tensor, metadata: AttentionMetadata, state: LayerState) -> LayerOutput:
        """`hidden` is the output of `self.layer_norm`, which the caller fuses with its residual addition."""
        gated = nn.functional.glu(self.pointwise_conv1(hidden))
        if isinstance(metadata, StreamMetadata):
            gated = _prepend_history(gated, state.conv, self.left_context)
            committed = hidden.shape[1] - metadata.lookahead_frames
            state = state._replace(conv=gated[:, committed : committed + self.left_context])
        convolved = self.kernels.depthwise_conv(gated, self.depthwise_conv.weight, metadata)
        _, normalized = self.kernels.add_layer_norm(convolved, None, 1, self.depthwise_layer_norm)
        return self.dropout(self.pointwise_conv2(self.activation(normalized))), state


class ConformerLayer(GradientCheckpointingLayer):
    def __init__(self, config: Wav2Vec2BertConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.ffn1_layer_norm = build_layer_norm(config, size)
        self.ffn1 = FeedForward(config, size, config.hidden_act)
        self.self_attn_layer_norm = build_layer_norm(config, size)
        self.self_attn = SelfAttention(config, size, has_positions=True)
        self.self_attn_dropout = nn.Dropout(config.attention_dropout)
        self.conv_module = CausalConvolution(config)
        self.ffn2_layer_norm = build_layer_norm(config, size)
        self.ffn2 = FeedForward(config, size, config.hidden_act)
        self.final_layer_norm = build_layer_norm(config, size)
        # `dondo.model.compilation` replaces this with one compiled function that all layers share.
        self.implementation: Callable[..., LayerOutput] = run_conformer_layer

    def forward(self, hidden: Tensor, metadata: AttentionMetadata, state: LayerState) -> LayerOutput:
        return self.implementation(self, hidden, metadata, state)


def run_conformer_layer(
    layer: ConformerLayer, hidden: Tensor, metadata: AttentionMetadata, state: LayerState
) -> LayerOutput:
    add_layer_norm = layer.self_attn.kernels.add_layer_norm
    _, normalized = add_layer_norm(hidden, None, 1, layer.ffn1_layer_norm)
    hidden, normalized = add_layer_norm(hidden, layer.ffn1(normalized), 0.5, layer.self_attn_layer_norm)
    attended, state = layer.self_attn(normalized, metadata, state)
    hidden, normalized = add_layer_norm(hidden, layer.self_attn_dropout(attended), 1, layer.conv_module.layer_norm)
    convolved, state = layer.conv_module(normalized, metadata, state)
    hidden, normalized = add_layer_norm(hidden, convolved, 1, layer.ffn2_layer_norm)
    return layer.final_layer_norm(hidden.add(layer.ffn2(normalized), alpha=0.5)), state


class AdapterLayer(GradientCheckpointingLayer):
    """Halves the frame rate. Every chunk of a stream but the last must have an even frame count."""

    KERNEL_SIZE = 3
    STRIDE = 2

    def __init__(self, config: Wav2Vec2BertConfig) -> None:
        super().__init__()
        size = config.output_hidden_size
        self.residual_layer_norm = build_layer_norm(config, size)
        self.residual_conv = WindowProjection(size, 2 * size, self.KERNEL_SIZE, self.STRIDE)
        self.self_attn_layer_norm = build_layer_norm(config, size)
        self.self_attn_conv = WindowProjection(size, 2 * size, self.KERNEL_SIZE, self.STRIDE)
        self.self_attn = SelfAttention(config, size, has_positions=False)
        self.self_attn_dropout = nn.Dropout(config.conformer_conv_dropout)
        self.ffn_layer_norm = build_layer_norm(config, size)
        self.ffn = FeedForward(config, size, config.adapter_act)

    @torch.no_grad()
    def init_as_mean_pooling(self) -> None:
        """Output the mean of each two frames, so that a new head gets the encoder's features from its first step."""
        for projection in (self.residual_conv, self.self_attn.linear_out, self.ffn.output_dense):
            nn.init.zeros_(projection.weight)
        size = self.residual_conv.in_channels
        self.residual_conv.weight[:size, :, 1:] = torch.eye(size)[..., None]  # The GLU gate, at zero, halves the sum.

    def forward(self, hidden: Tensor, metadata: AttentionMetadata, state: LayerState) -> LayerOutput:
        frame_count, window_mask = hidden.shape[1], None
        normalized = torch.cat([self.residual_layer_norm(hidden), self.self_attn_layer_norm(hidden)], dim=2)
        padded = nn.functional.pad(_prepend_history(normalized, state.conv, 1), (0, 0, 0, frame_count % 2))
        if isinstance(metadata, StreamMetadata):
            committed = frame_count - metadata.lookahead_frames
            state = state._replace(conv=normalized[:, committed - 1 : committed])
        else:
            window_mask = metadata.build_window_mask(self.KERNEL_SIZE, self.STRIDE)
        residual, hidden = (self._extract_windows(part, window_mask) for part in padded.chunk(2, dim=2))

        hidden = nn.functional.glu(self.self_attn_conv(hidden))
        attended, state = self.self_attn(hidden, metadata.subsample(self.STRIDE), state)
        hidden = nn.functional.glu(self.residual_conv(residual)) + self.self_attn_dropout(attended)
        return hidden + self.ffn(self.ffn_layer_norm(hidden)), state

    def _extract_windows(self, frames: Tensor, mask: Tensor | None) -> Tensor:
        """Where a window crosses a clip boundary, it gets the zeros that the clip would read alone."""
        windows = frames.unfold(1, self.KERNEL_SIZE, self.STRIDE)
        return (windows if mask is None else windows.where(mask[:, None], 0.0)).flatten(2)
