"""CUDA graphs for inference, which replace the thousand kernel launches of a forward pass with one."""

import logging
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from dondo.model.ops.selection import describe_error

MAX_GRAPH_COUNT = 256

log = logging.getLogger(__name__)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class GraphRunner:
    """Runs functions of tensors on `device`. If `is_enabled`, it captures one graph for each key and input shape.

    The graphs share one memory pool, and are valid only while the tensors that they read stay at their addresses.
    """

    def __init__(self, device: torch.device, *, is_enabled: bool) -> None:
        self.device, self.is_enabled = device, is_enabled
        self.graphs: dict[Hashable, _Graph] = {}
        self._lock = threading.Lock()

    def run(self, function: Callable[..., Tensor], key: Hashable, *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`, whose side effects happen once. `key` identifies all else that it depends on."""
        key = (key, *(tensor.shape for tensor in inputs))
        with self._lock:
            if captured := self.graphs.get(key):
                for buffer, tensor in zip(captured.inputs, inputs, strict=True):
                    buffer.copy_(tensor)
                captured.graph.replay()
                return captured.output.clone()
            buffers = [tensor.to(self.device, copy=True) for tensor in inputs]
            output = function(*buffers)  # Also compiles the kernels and initialises cuBLAS, which a capture cannot.
            if self.is_enabled and len(self.graphs) < MAX_GRAPH_COUNT:
                try:
                    self.graphs[key] = self._capture(function, buffers)
                except Exception as error:  # A failed capture raises whatever the offending operation does.
                    log.warning("Running without CUDA graphs, which is slower: %s.", describe_error(error))
                    self.is_enabled = False
            return output

    def _capture(self, function: Callable[..., Tensor], buffers: list[Tensor]) -> _Graph:
        graph, first = torch.cuda.CUDAGraph(), next(iter(self.graphs.values()), None)
        if not first:
            self._stream = torch.cuda.Stream(self.device)  # Only graphs of one stream share memory.
        # Unlike `torch.cuda.graph`, this neither synchronises nor empties the allocator's cache, which stalls streams.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=first.graph.pool() if first else None, capture_error_mode="thread_local")
            try:
                output = function(*buffers)
            finally:
                graph.capture_end()
        return _Graph(graph, buffers, output)
