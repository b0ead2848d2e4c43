"""dondo's own ONNX graph, for clips and streams: `(features, state)` to `(frames, new state)`."""

from pathlib import Path

import numpy as np
import onnx_ir
import torch
from torch import Tensor, nn

from dondo.artifacts.export import INPUT_NAMES, NEW_STATE_PREFIX, OUTPUT_NAME, SLOT_INPUT_NAMES
from dondo.audio.fbank import FEATURE_DIM
from dondo.export.functions import extend_cache
from dondo.export.kernels import GraphSlotMetadata, call_function
from dondo.export.tracing import DYNAMIC, trace_module
from dondo.model.attention_metadata import StreamMetadata
from dondo.model.cache import LayerState, State
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC


class _FlatStateModel(nn.Module):
    """Wraps the model with its state as a flat list, since ONNX graphs take only tensors."""

    def __init__(self, model: Wav2Vec2BertForCTC, layout: State) -> None:
        super().__init__()
        self.model = model
        self.layout = [[tensor is not None for tensor in layer] for layer in layout]

    def forward(
        self,
        features: Tensor,
        past_lengths: Tensor,
        lookahead_frames: int,
        tensors: list[Tensor],
        slots: Tensor,
        past_positions: Tensor,
    ) -> list[Tensor]:
        tensor_iterator = iter(tensors)
        state = tuple(
            LayerState(*(next(tensor_iterator) if is_present else None for is_present in layer))
            for layer in self.layout
        )
        torch._check(lookahead_frames >= 0)
        torch._check(lookahead_frames <= features.shape[1])
        metadata = GraphSlotMetadata(past_lengths, lookahead_frames, slots=slots, past_positions=past_positions)
        output = self.model(features, metadata, state)
        outputs = [output.frames]
        for past, new in zip(tensors, _flatten_state(output.state).values(), strict=True):
            if past.ndim == 4:
                shape = (*new.shape[:2], past.shape[2] + new.shape[2], new.shape[3])
                new = call_function(extend_cache, (past, new, slots), shape)
            outputs.append(new)
        return outputs


def _flatten_state(state: State) -> dict[str, Tensor]:
    """The tensors of `state`, by input name."""
    return {
        f"{index}.{name}": tensor
        for index, layer in enumerate(state)
        for name, tensor in layer._asdict().items()
        if tensor is not None
    }


def build_example_state(model: Wav2Vec2BertForCTC) -> State:
    with torch.no_grad():
        return model(torch.zeros(3, 20, FEATURE_DIM), StreamMetadata(), model.wav2vec2_bert.create_empty_state()).state


def trace_graph(model: Wav2Vec2BertForCTC, state: State, path: Path, metadata: dict[str, str]) -> None:
    """Write a graph with dynamic batch, chunk and cache sizes. `state` comes from `build_example_state`."""
    tensors_by_name = _flatten_state(state)
    tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors_by_name.values()]
    slot_inputs = (torch.arange(3), torch.zeros(3, 20, dtype=torch.int64))
    onnx_model = trace_module(
        _FlatStateModel(model, state),
        (torch.zeros(3, 52, FEATURE_DIM), torch.full((3,), 20), 8, tensors, *slot_inputs),
        (
            {0: DYNAMIC, 1: DYNAMIC},
            {0: DYNAMIC},
            DYNAMIC,
            [{0: DYNAMIC, 2: DYNAMIC} if tensor.ndim == 4 else {0: DYNAMIC} for tensor in tensors],
            *(dict.fromkeys(range(tensor.ndim), DYNAMIC) for tensor in slot_inputs),
        ),
        [*INPUT_NAMES, *tensors_by_name, *SLOT_INPUT_NAMES],
        [OUTPUT_NAME, *(NEW_STATE_PREFIX + name for name in tensors_by_name)],
    )
    graph = onnx_model.graph
    # An input that has an initializer is optional. OpenVINO would read an empty one as a scalar.
    for value, example in zip(graph.inputs[-len(slot_inputs) :], slot_inputs, strict=True):
        value.const_value = onnx_ir.tensor(np.full([1] * example.ndim, -1, np.int64), name=value.name)
        graph.register_initializer(value)
    # The cache length of an output depends on `slots`, and ONNX Runtime reuses buffers whose dimensions have one name.
    for value in graph.outputs:
        if value.shape is not None and len(value.shape) == 4:
            value.shape = onnx_ir.Shape([*value.shape[:2], f"{value.name}.length", value.shape[3]])
    onnx_model.metadata_props.update(metadata)
    onnx_ir.save(onnx_model, path, external_data=f"{path.name}.data")
