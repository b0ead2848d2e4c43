"""Replayed training passes against eager ones. Without a GPU, a mock graph records and replays PyTorch operators."""

import copy
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from helpers import assert_gradients_close, build_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dondo.model.attention_metadata import Bound, PackedMetadata
from dondo.model.ops import reference
from dondo.training import cuda_graphs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class MockGraph(TorchDispatchMode):
    """As in a CUDA graph, a replay runs no Python code of the model, and writes to the captured tensors' memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for captured, value in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(value, torch.Tensor) and value.data_ptr() != captured.data_ptr():
                    captured.data.copy_(value)

    def pool(self):
        return None


@contextmanager
def capture_mock_graph(graph, **_):
    with torch.random.fork_rng([]), graph:  # Capturing draws no random numbers.
        yield


def attend_densely(query, key, value, positions, metadata, dropout):
    """Like the Triton kernel, it reads the layout from `bounds` alone, but it is fast without a GPU."""
    mask = reference._build_clip_mask(metadata.bounds[None], slice(None))
    mask = mask | (torch.arange(metadata.capacity) < metadata.bounds[:, Bound.CLIP_START, None])
    return reference._attend(query, key, value, positions, lambda _: mask, dropout)


@pytest.fixture
def kernels(monkeypatch):
    if DEVICE.type == "cuda":
        return pytest.importorskip("dondo.model.ops.triton").KERNELS
    monkeypatch.setattr(torch.cuda, "CUDAGraph", MockGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture_mock_graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    return replace(
        reference.KERNELS,
        attention=attend_densely,
        depthwise_conv=lambda inputs, weight, _: inputs * weight.sum((1, 2)),
    )


def build_training_model(kernels, frozen_layers=0):
    model = build_model(self_conditioned=True, add_adapter=True, num_hidden_layers=2, num_languages=2).to(DEVICE)
    model.set_kernels(kernels)
    model.freeze_layers(frozen_layers)
    return model.train()


@pytest.mark.parametrize("frozen_layers", [0, 1, 2])
def test_graphs_reproduce_eager_training_with_accumulation_and_changing_capacities(kernels, frozen_layers):
    eager = build_training_model(kernels, frozen_layers)
    graphed = copy.deepcopy(eager)
    assert cuda_graphs.enable_cuda_graphs(graphed, torch.float32, 256, 0)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (graphed, eager)]
    for index, capacity in enumerate([256] * 4 + [384] * 4 + [128, 256, 384] * 4):
        metadata = PackedMetadata.from_lengths([1 + index, capacity - 50], 2, 128).to(DEVICE)
        features, time_mask = torch.randn(1, capacity, 160).to(DEVICE), torch.rand(1, capacity).to(DEVICE) < 0.1
        outputs = []
        for model in (graphed, eager):
            torch.manual_seed(index)
            output = model(features, metadata, time_mask=time_mask, time_mask_layer=0, start_layer=0)
            outputs.append(torch.cat(metadata.subsample(2).unpack(output.frames[0])))
            (outputs[-1].square().mean() + output.conformer_output[0, :9].mean()).backward()
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
        if index % 3 == 2:
            assert_gradients_close(graphed, eager)
            for optimizer in optimizers:
                torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
                optimizer.step()
                optimizer.zero_grad()
    assert len(graphed.wav2vec2_bert.forward.graphs) == 3


def test_a_graph_that_disagrees_with_eager_mode_is_not_used(kernels, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    model = build_training_model(kernels)
    assert not cuda_graphs.enable_cuda_graphs(model, torch.float32, 128, 0)
    assert not isinstance(model.wav2vec2_bert.forward, cuda_graphs.GraphedForward)
