"""The PyTorch backend."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dondo.audio.fbank import FRAMES_PER_S, Features
from dondo.inference.backends.cache_slots import CacheSlot
from dondo.inference.backends.graphs import GraphRunner
from dondo.inference.backends.pytorch_slots import TorchSlotPool
from dondo.model.attention_metadata import PackedMetadata
from dondo.model.loading import load_model
from dondo.model.ops.selection import select_kernels
from dondo.model.precision import autocast, choose_device, choose_dtype
from dondo.model.wav2vec2_bert import CtcOutput, Wav2Vec2BertForCTC, get_subsampling_factor

# The audio in one forward pass. On a CPU, a larger batch only evicts activations from the CPU cache.
MAX_CPU_BATCH_S = 30
MAX_GPU_BATCH_S = 240
GRAPH_CAPACITY_MULTIPLE = 512  # Frames.


def get_batch_frames(device: torch.device) -> int:
    """The maximum number of feature frames in an inference batch on `device`."""
    return (MAX_CPU_BATCH_S if device.type == "cpu" else MAX_GPU_BATCH_S) * FRAMES_PER_S


class TorchBackend:
    """Implements `Backend` for a model that is already on its device.

    Args:
        model: The model.
        dtype: The autocast dtype.
        use_graphs: Whether to capture CUDA graphs. The model's modules and parameters must not be replaced afterwards.
    """

    def __init__(
        self, model: Wav2Vec2BertForCTC, dtype: torch.dtype = torch.float32, *, use_graphs: bool = False
    ) -> None:
        self.model = model.eval()
        self.dtype, self.use_graphs = dtype, use_graphs
        self.is_accelerated = model.device.type != "cpu"
        self.batch_frames = get_batch_frames(model.device)
        self.stride = get_subsampling_factor(model.config)
        self.frame_s = self.stride / FRAMES_PER_S
        self.runner = GraphRunner(model.device, is_enabled=use_graphs and model.kernels.is_traceable)
        self._pools: dict[tuple[int, int], TorchSlotPool] = {}
        # A GPU runs one pass at a time anyway, and this bounds its memory. On a CPU, threads run passes in parallel.
        self._launch_lock = threading.Lock() if self.is_accelerated else nullcontext()

    @classmethod
    def from_directory(cls, directory: Path, device_name: str | None, precision: str | None) -> "TorchBackend":
        """Load a checkpoint. `device_name` and `precision` are as for `Recognizer.from_pretrained`."""
        device = choose_device(device_name)
        dtype = choose_dtype(precision, device)
        return cls.from_model(load_model(directory), device, dtype)

    @classmethod
    def from_model(cls, model: Wav2Vec2BertForCTC, device: torch.device, dtype: torch.dtype) -> "TorchBackend":
        """Convert `model` in place for inference only, with the fastest kernels for `device`."""
        model.cast_matmul_weights(dtype)
        model.set_kernels(select_kernels(model.config, device, dtype))
        return cls(model.to(device), dtype, use_graphs=device.type == "cuda")

    def log_probs(self, clips: Sequence[Features]) -> list[np.ndarray]:
        # Smaller batches are rare in a large job, and not worth the memory of a graph.
        if self.runner.is_enabled and self.batch_frames / 2 < sum(map(len, clips)) <= self.batch_frames:
            metadata = PackedMetadata.from_lengths(list(map(len, clips)), self.stride, GRAPH_CAPACITY_MULTIPLE)
            # NumPy, because a torch copy would start a thread pool that competes with feature extraction.
            inputs = np.zeros((1, metadata.capacity, clips[0].shape[1]), np.float32)
            for offset, clip in zip(metadata.offsets, clips, strict=True):
                inputs[0, offset : offset + len(clip)] = clip
            frames = self.runner.run(partial(self._encode, metadata), None, torch.from_numpy(inputs), metadata.bounds)
        else:
            with self._launch_lock, torch.no_grad(), autocast(self.model.device, self.dtype):
                output, metadata = self.run_packed(clips)
                frames = output.frames
        return [clip.numpy() for clip in metadata.subsample(self.stride).unpack(frames[0].cpu())]

    def run_packed(self, clips: Sequence[Features]) -> tuple[CtcOutput, PackedMetadata]:
        """Run one forward pass on the clips packed end to end. The caller sets autocast and the gradient mode."""
        inputs, metadata = self.model.pack_inputs([torch.from_numpy(clip) for clip in clips])
        return self.model(inputs, metadata), metadata

    def get_slot_pool(self, prefix_frames: int, left_frames: int) -> TorchSlotPool:
        if (key := (prefix_frames, left_frames)) not in self._pools:
            self._pools.setdefault(key, TorchSlotPool(self.model, self.dtype, *key, use_graphs=self.use_graphs))
        return self._pools[key]

    def step(self, chunks: np.ndarray, slots: Sequence[CacheSlot], lookahead_frames: int) -> np.ndarray:
        pool = self.get_slot_pool(slots[0].pool.prefix_frames, slots[0].pool.left_frames)
        return pool.step(chunks, slots, lookahead_frames)

    def _encode(self, metadata: PackedMetadata, inputs: Tensor, bounds: Tensor) -> Tensor:
        with torch.no_grad(), autocast(inputs.device, self.dtype, cache_enabled=False):
            return self.model(inputs, replace(metadata, bounds=bounds)).frames
