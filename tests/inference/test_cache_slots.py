"""Cache slots, and CUDA graphs for inference. Without a GPU, Triton is interpreted and the graphs are mocks."""

from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from stream_helpers import INITIAL_STATS, SPEECH, assert_close, build_recognizer, run_masked_forward, run_stream
from training.test_cuda_graphs import MockGraph, attend_densely

from dondo import DondoError, Recognizer
from dondo.audio import online_cmvn
from dondo.audio.fbank import extract_features
from dondo.inference.backends import pytorch_slots
from dondo.inference.backends.pytorch import TorchBackend
from dondo.inference.stream import DEFAULT_LOOKAHEAD_MS
from dondo.model.ops import cpu, reference

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def disable_tf32_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def compute_expected(asr, clip, chunk_ms, look_ahead_ms):
    """No attention mask is equivalent to look-ahead, so its reference is an eager stream that runs alone."""
    if look_ahead_ms:
        return run_stream(asr, [clip], chunk_ms=chunk_ms, look_ahead_ms=look_ahead_ms)[0]
    return run_masked_forward(asr, clip, chunk_ms)


def run_staggered_streams(asr, clips, chunk_ms, look_ahead_ms):
    """Each stream starts one step after the previous one. Returns the log-probabilities of each."""
    streams, parts, size = [], [[] for _ in clips], 16 * chunk_ms
    for step in range(len(clips) + max(map(len, clips)) // size + 1):
        streams += [asr.stream("swh", chunk_ms, look_ahead_ms=look_ahead_ms)] if step < len(clips) else []
        packets = [clips[index][(step - index) * size :][:size] for index in range(len(streams))]
        asr.accept({stream: packet if len(packet) else None for stream, packet in zip(streams, packets, strict=True)})
        for part, stream in zip(parts, streams, strict=False):
            part.append(stream.log_probs)
    return list(map(np.concatenate, parts))


@pytest.mark.usefixtures("reduce_triton_interpreter_overhead")
@pytest.mark.parametrize(
    "name", ["cpu", pytest.param("triton", marks=pytest.mark.skipif(not find_spec("triton"), reason="needs Triton"))]
)
@pytest.mark.parametrize("look_ahead_ms", [0, DEFAULT_LOOKAHEAD_MS])
def test_kernel_sets_match_the_reference_while_the_pool_grows(name, look_ahead_ms):
    asr, clips = build_recognizer(3, num_hidden_layers=1, conv_depthwise_kernel_size=3), [SPEECH[:36_000], SPEECH[:700]]
    expected = [compute_expected(asr, clip, 560, look_ahead_ms) for clip in clips]
    model = asr.backend.model.to(DEVICE if name == "triton" else "cpu")
    model.set_kernels(cpu.KERNELS if name == "cpu" else pytest.importorskip("dondo.model.ops.triton").KERNELS)
    actual = run_staggered_streams(Recognizer(TorchBackend(model), asr.info), clips, 560, look_ahead_ms)
    assert_close(np.concatenate(actual), np.concatenate(expected))


def test_slot_is_released_by_finish_close_and_garbage_collection():
    asr = build_recognizer()
    finished, closed, dropped = (asr.stream("swh") for _ in range(3))
    pool = closed._encoder.slot.pool
    text = closed.accept(SPEECH[:12_000]).text
    assert pool.used_count == 3
    finished.finish()
    del dropped
    with closed:
        assert pool.used_count == 1
    closed.close()
    assert pool.used_count == 0
    assert closed.finish().text == text
    with pytest.raises(DondoError, match="finished"):
        closed.accept(SPEECH[:100])


def test_reused_slot_keeps_its_address_and_nothing_of_the_previous_stream():
    asr = build_recognizer()
    expected, _ = run_stream(asr, [SPEECH[:12_000]])
    (pool,) = asr.backend._pools.values()
    addresses = [tensor.fill_(torch.nan).data_ptr() for layer in pool.storage for tensor in layer]
    np.testing.assert_array_equal(run_stream(asr, [SPEECH[:12_000]])[0], expected)
    assert addresses == [tensor.data_ptr() for layer in pool.storage for tensor in layer]


def test_stream_is_refused_only_when_no_slot_fits_in_memory(monkeypatch):
    asr = build_recognizer()
    streams = [asr.stream("swh")]
    pool = streams[0]._encoder.slot.pool
    slot_bytes = sum(tensor[0].nbytes for layer in pool.storage for tensor in layer)
    monkeypatch.setattr(pytorch_slots, "_get_free_bytes", lambda _: (9.5 - pool.capacity) * slot_bytes)
    streams += [asr.stream("swh") for _ in range(7)]
    with pytest.raises(DondoError, match="no memory for another stream: 9 are open"):
        streams += (asr.stream("swh") for _ in range(2))
    streams.pop().close()
    assert asr.stream("swh").accept(SPEECH[:6000]) == streams[0].accept(SPEECH[:6000])


@pytest.fixture
def graph_asr(monkeypatch):
    """An eager recogniser on the CPU, and one with the same weights and graphs."""
    eager, graphed = (build_recognizer(2, num_hidden_layers=1) for _ in range(2))
    if DEVICE.type == "cuda":
        return eager, Recognizer(TorchBackend.from_model(graphed.backend.model, DEVICE, torch.float32), eager.info)
    backend = TorchBackend(graphed.backend.model, use_graphs=True)

    class InferenceMockGraph(MockGraph):
        """A real capture runs nothing, so the caches are restored after it."""

        def capture_begin(self, **_):
            tensors = [tensor for pool in backend._pools.values() for layer in pool.storage for tensor in layer]
            self.saved = [(tensor, tensor.clone()) for tensor in tensors]
            self.__enter__()

        def capture_end(self):
            self.__exit__(None, None, None)
            for tensor, saved in self.saved:
                tensor.copy_(saved)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", InferenceMockGraph)
    monkeypatch.setattr(torch.cuda, "Stream", str)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    return eager, Recognizer(backend, eager.info)


@pytest.mark.parametrize("look_ahead_ms", [0, DEFAULT_LOOKAHEAD_MS])
def test_graph_replays_on_padded_batches_match_the_reference(graph_asr, look_ahead_ms):
    eager, graphed = graph_asr
    clips = [SPEECH[start : start + 34_000] for start in (0, 40_000, 80_000)]
    for clip, actual in zip(clips, run_staggered_streams(graphed, clips, 320, look_ahead_ms), strict=True):
        assert_close(actual, compute_expected(eager, clip, 320, look_ahead_ms))
    (pool,) = graphed.backend._pools.values()
    assert {len(graph.output) for graph in pool.runner.graphs.values()} == {1, 2, 4}


def test_one_graph_serves_offline_batches_of_different_layouts(graph_asr):
    eager, graphed = (asr.backend for asr in graph_asr)
    if DEVICE.type == "cpu":  # Kernels that read the layout from tensors only.
        kernels = replace(reference.KERNELS, attention=attend_densely, depthwise_conv=lambda inputs, *_: inputs)
        for backend in (eager, graphed):
            backend.model.set_kernels(kernels)
    graphed.batch_frames, graphed.runner.is_enabled, features = 500, True, extract_features(SPEECH)
    batches = [np.split(features[:400], [151]), np.split(features[100:450], [7, 200]), [features[:333]]]
    results = list(map(graphed.log_probs, batches))
    for clips, actual in zip(batches, results, strict=True):
        assert_close(np.concatenate(actual), np.concatenate(eager.log_probs(clips)))
    assert len(graphed.runner.graphs) == 1


def test_failed_capture_falls_back_to_eager_mode(graph_asr, monkeypatch):
    eager, graphed = graph_asr
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    assert_close(run_stream(graphed, [SPEECH[:12_000]])[0], run_stream(eager, [SPEECH[:12_000]])[0])


def test_batched_cmvn_matches_its_definition_after_the_history_wraps_around():
    random = np.random.default_rng(0)
    energies = (random.normal(9, 1, (2, 1700, 80)) + random.normal(0, 2, (2, 1700, 1))).astype(np.float32)
    energies[0, 300:500], energies[1, 900:1000] = 5, -16  # Stationary noise, and silence.
    states = [online_cmvn.OnlineCmvn(INITIAL_STATS) for _ in energies]
    blocks = [online_cmvn.update_cmvn_batch(states, block) for block in np.split(energies, [31, 32, 1400], axis=1)]
    prior_mean, prior_variance = np.array([INITIAL_STATS.mean, INITIAL_STATS.variance])
    for row, mean, std in zip(energies.astype(float), *np.concatenate(blocks, axis=2), strict=True):
        levels = row.mean(axis=1)
        is_active = [(i < 49 or np.ptp(levels[i - 49 : i + 1]) > 1) and level > -8 for i, level in enumerate(levels)]
        for end in (1, 450, 1001, 1700):
            history = row[:end][is_active[:end]][-1000:]
            total = len(history) + (weight := 200 * (1 - len(history) / 1000))
            expected_mean = (history.sum(axis=0) + weight * prior_mean) / total
            expected_square = ((history**2).sum(axis=0) + weight * (prior_variance + prior_mean**2)) / total
            assert_close([mean[end - 1], std[end - 1]], [expected_mean, np.sqrt(expected_square - expected_mean**2)])
