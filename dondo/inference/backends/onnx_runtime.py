"""The ONNX Runtime backend, which runs an export on a CPU."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from dondo.artifacts.export import INPUT_NAMES, NEW_STATE_PREFIX, OUTPUT_NAME, ExportMetadata
from dondo.audio.fbank import FRAMES_PER_S, Features
from dondo.errors import DondoError
from dondo.inference.backends.cache_slots import CacheSlot
from dondo.inference.backends.onnx_cache import Arrays, OnnxSlotPool, create_state
from dondo.resources import get_cpu_count

MAX_BATCH_S = 30
MAX_UNBLOCKED_S = 120  # A graph without blocked attention holds all scores: several gigabytes at this length.


def open_session(path: Path, thread_count: int) -> Any:
    """Create an ONNX Runtime CPU session. Raises DondoError if the file cannot be loaded."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # It would make and keep an allocation plan for every input length.
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Spinning threads slow feature extraction.
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise DondoError(f"Cannot load {path}: {error} Copy or export it again.") from None


class OnnxBackend:
    """Implements `Backend` for the ONNX file at `path`."""

    batch_frames = MAX_BATCH_S * FRAMES_PER_S

    def __init__(self, path: Path) -> None:
        # By default ONNX Runtime counts all the host's cores, even in a container.
        requested_threads = os.environ.get("OMP_NUM_THREADS", "")
        self.session = open_session(path, int(requested_threads) if requested_threads.isdigit() else get_cpu_count())
        metadata = ExportMetadata.from_properties(self.session.get_modelmeta().custom_metadata_map, path)
        self.strides, self.frame_s = metadata.strides, metadata.frame_s
        self.state_shapes = {
            node.name: [size if isinstance(size, int) else None for size in node.shape[1:]]
            for node in self.session.get_inputs()
            if node.name not in INPUT_NAMES
        }
        # Graphs from earlier releases have neither the optional slot inputs nor blocked attention.
        self.has_slot_inputs = bool(self.session.get_overridable_initializers())
        self.pools: dict[tuple[int, int], OnnxSlotPool] = {}

    def log_probs(self, clips: Sequence[Features]) -> list[np.ndarray]:
        if not self.has_slot_inputs and (duration_s := max(map(len, clips)) / FRAMES_PER_S) > MAX_UNBLOCKED_S + 1:
            raise DondoError(
                f"Audio duration ({duration_s:.1f} s) exceeds this export's limit for a full-context forward pass "
                f"({MAX_UNBLOCKED_S} s). Pass `windowed=True`, or export the checkpoint again."
            )
        # Batching gains nothing on a CPU. Marking every frame as lookahead keeps the graph from building a cache.
        state = create_state(self.state_shapes, 1)
        return [self._run_graph([OUTPUT_NAME], clip[None], [0], len(clip), state)[0][0] for clip in clips]

    def get_slot_pool(self, prefix_frames: int, left_frames: int) -> OnnxSlotPool:
        if (key := (prefix_frames, left_frames)) not in self.pools:
            self.pools.setdefault(key, OnnxSlotPool(*key, self.state_shapes, self.strides))  # Threads may race here.
        return self.pools[key]

    def step(self, chunks: np.ndarray, slots: Sequence[CacheSlot], lookahead_frames: int) -> np.ndarray:
        pool, committed_count = cast(OnnxSlotPool, slots[0].pool), chunks.shape[1] - lookahead_frames
        output_names = [OUTPUT_NAME, *(NEW_STATE_PREFIX + name for name in self.state_shapes)]
        with pool.lock:
            state, lengths = pool.build_inputs(slots, in_place=self.has_slot_inputs), pool.get_cached_lengths(slots)
            frames, *tensors = self._run_graph(output_names, chunks, lengths, lookahead_frames, state)
            # Only a stream's last step ends inside an output frame. The graph's new state is undefined there.
            if committed_count % max(self.strides) == 0:
                pool.write_state(slots, dict(zip(self.state_shapes, tensors, strict=True)), committed_count)
        for slot in slots:
            slot.frame_count += committed_count
        return frames

    def _run_graph(
        self, output_names: list[str], chunks: np.ndarray, lengths: list[int], lookahead_frames: int, state: Arrays
    ) -> list[np.ndarray]:
        inputs = (chunks, np.array(lengths, np.int64), np.array(lookahead_frames, np.int64))
        return self.session.run(output_names, dict(zip(INPUT_NAMES, inputs, strict=True)) | state)
