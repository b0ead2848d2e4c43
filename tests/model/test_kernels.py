"""Every kernel set against the reference. Without a GPU, the Triton kernels run in Triton's interpreter."""

import copy
import logging
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from helpers import assert_gradients_close, build_model, build_tiny_config, run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from dondo import DondoError
from dondo.artifacts.checkpoint import MAX_PREFIX_FRAMES
from dondo.audio.chunking import Chunking
from dondo.model import compilation
from dondo.model.attention_metadata import Bound, PackedMetadata
from dondo.model.ops import RelativePositions, cpu, reference, selection
from dondo.model.ops.selection import select_kernels

pytestmark = pytest.mark.usefixtures("reduce_triton_interpreter_overhead")
GPU = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
OPTIMIZED_KERNEL_NAMES = ["cpu", pytest.param("triton", marks=needs_triton)]
KERNEL_NAMES = ["reference", *OPTIMIZED_KERNEL_NAMES]
CHUNKING = Chunking(frames=16, left_chunks=4, stride=2)
LAYOUTS = {  # Clip lengths, chunking and prefix lengths.
    "offline": ([301, 1, 2, 63, 1, 64], None, None),
    "chunked": ([7, 330, 1, 65], CHUNKING, [1, 4, 0, 3]),
    "long chunks": ([297, 57], Chunking(frames=140, left_chunks=1, stride=2), [0, 1]),
}


def get_kernels(name):
    """The kernel set, and the device that it runs on."""
    if name == "triton":
        from dondo.model.ops import triton

        return triton.KERNELS, GPU
    return {"reference": (reference.KERNELS, GPU), "cpu": (cpu.KERNELS, torch.device("cpu"))}[name]


def run_packed(model, name, clips, chunking=None, prefix_lengths=None):
    """Each clip's logits, from a copy of `model` with that kernel set, and the copy."""
    kernels, device = get_kernels(name)
    model = copy.deepcopy(model).to(device)
    model.set_kernels(kernels)
    metadata = PackedMetadata.from_lengths(
        list(map(len, clips)), 2, kernels.capacity_multiple, chunking, prefix_lengths
    )
    logits = model(metadata.pack(clips)[None].to(device), metadata.to(device)).logits
    return metadata.subsample(2).unpack(logits[0].cpu()), model


def compute_dense_mask(length, prefix_length, chunking):
    """[queries, keys], true where attention is allowed, from the definition of chunked attention."""
    chunks = torch.from_numpy(chunking.compute_chunk_indices(prefix_length, length))
    chunk_distance = chunks[:, None] - chunks
    return (chunk_distance >= 0) & ((chunk_distance <= chunking.left_chunks) | (torch.arange(length) < prefix_length))


@contextmanager
def assert_rng_state_unchanged():
    def get_states():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    expected = get_states()
    yield
    torch.testing.assert_close(get_states(), expected, atol=0, rtol=0)


@pytest.fixture(autouse=True)
def disable_tf32_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@given(st.integers(1, 200), st.integers(0, MAX_PREFIX_FRAMES), st.integers(2, 30), st.integers(0, 5))
def test_bounds_describe_the_chunk_mask_by_rows_and_by_columns(speech_length, prefix_length, half_chunk, left_chunks):
    chunking, length = Chunking(2 * half_chunk, left_chunks, 2), prefix_length + speech_length
    packed = PackedMetadata.from_lengths([3, length], 2, 1, chunking, [0, prefix_length])
    expected = compute_dense_mask(length, prefix_length, chunking)
    for metadata, mask in [(packed, expected), (packed.subsample(2), expected[::2, ::2])]:
        bounds, frames = metadata.unpack(metadata.bounds)[1] - metadata.offsets[1], torch.arange(len(mask))

        def is_between(start, end, bounds=bounds, frames=frames):
            return (frames >= bounds[:, start, None]) & (frames < bounds[:, end, None])

        assert mask.equal(is_between(Bound.KEY_START, Bound.KEY_END) | is_between(Bound.CLIP_START, Bound.PREFIX_END))
        assert mask.T.equal(is_between(Bound.QUERY_START, Bound.QUERY_END))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OPTIMIZED_KERNEL_NAMES)
def test_logits_and_all_gradients_match_the_reference(name, layout):
    lengths, *chunking = LAYOUTS[layout]
    model = build_model(self_conditioned=True, add_adapter=True, num_hidden_layers=1, num_languages=2)
    clips = [torch.randn(length, 160) for length in lengths]
    (actual, optimized), (expected, oracle) = (
        run_packed(model, each, clips, *chunking) for each in (name, "reference")
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    for logits in (actual, expected):
        torch.cat(logits).square().mean().backward()
    assert_gradients_close(optimized, oracle)


@pytest.mark.parametrize("name", OPTIMIZED_KERNEL_NAMES)
def test_attention_matches_the_reference_for_every_prefix_length(name):
    """The clips are longer than the left context, and begin at different offsets within a tile."""
    kernels, device = get_kernels(name)
    prefix_lengths = list(range(MAX_PREFIX_FRAMES + 1))
    lengths = [prefix_length + 23 for prefix_length in prefix_lengths]
    chunking = Chunking(frames=4, left_chunks=2, stride=2)
    metadata = PackedMetadata.from_lengths(lengths, 2, 128, chunking, prefix_lengths).to(device)
    compare_attention(kernels, metadata)


@needs_triton
@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(1, 280), st.integers(0, MAX_PREFIX_FRAMES)), min_size=1, max_size=3), st.data())
def test_triton_attention_matches_the_reference_on_random_layouts(clips, data):
    chunking = Chunking(2 * data.draw(st.integers(2, 40)), data.draw(st.integers(0, 6)), 2)
    lengths, prefix_lengths = [length + prefix for length, prefix in clips], [prefix for _, prefix in clips]
    metadata = PackedMetadata.from_lengths(lengths, 2, 64, chunking, prefix_lengths).to(GPU)
    compare_attention(get_kernels("triton")[0], metadata)


def compare_attention(kernels, metadata):
    torch.manual_seed(0)
    device, results = metadata.bounds.device, []
    inputs = [torch.randn(1, 1, metadata.capacity, 16, device=device, requires_grad=True) for _ in range(3)]
    embedding = torch.randn(73, 16, device=device, requires_grad=True)
    for kernel_set in (kernels, reference.KERNELS):
        output = kernel_set.attention(*inputs, RelativePositions(embedding, 64, 8), metadata, 0.0)
        output = output[0, metadata.build_frame_mask()]
        results.append([output, *torch.autograd.grad(output.square().sum(), [*inputs, embedding])])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("chunking", [None, CHUNKING], ids=["offline", "chunked"])
@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_packed_clips_are_independent(name, chunking):
    model = build_model(add_adapter=True, num_hidden_layers=1)
    clips = [torch.randn(length, 160, requires_grad=True) for length in (40, 37, 38, 1)]
    logits, _ = run_packed(model, name, clips, chunking, [1, 1, 0, 0])
    gradients = torch.autograd.grad(logits[1].sum() + logits[3].sum(), clips)
    assert [bool(gradient.any()) for gradient in gradients] == [False, True, False, True]
    changed, _ = run_packed(model, name, [-9 * clips[0], clips[1], clips[2] ** 2, clips[3]], chunking, [1, 1, 0, 0])
    assert [before.equal(after) for before, after in zip(logits, changed, strict=True)] == [False, True, False, True]


@needs_triton
def test_triton_attention_dropout_has_the_gradient_of_its_mask():
    kernels, metadata = get_kernels("triton")[0], PackedMetadata.from_lengths([64]).to(GPU)
    query, key, value = (torch.randn(1, 2, 64, 64, device=GPU, requires_grad=True) for _ in range(3))

    def attend(value):
        torch.manual_seed(0)
        return kernels.attention(query, key, value, None, metadata, 0.25).transpose(1, 2)

    is_kept = attend(torch.eye(64, device=GPU).expand(1, 2, -1, -1)) > 0
    assert is_kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert not is_kept[0, 0].equal(is_kept[0, 1])
    outputs = (attend(value), ((query @ key.mT / 8).softmax(dim=-1) * is_kept / 0.75) @ value)
    results = [(each, *torch.autograd.grad(each.square().sum(), (query, key, value))) for each in outputs]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@needs_triton
def test_triton_kernels_compile_for_gpus():
    architectures = (80, 89, 90)
    result = run_python("tests/model/compile_kernels.py", *architectures, env={"TRITON_INTERPRET": "0"})
    assert result.returncode == 0, result.stderr
    shared_bytes = [int(line.split()[1]) for line in result.stdout.splitlines()]
    assert len(shared_bytes) == 9 * len(architectures)
    assert max(shared_bytes) <= 99 * 1024  # The limit of sm89, which is the lowest.


@needs_triton
def test_one_compiled_graph_serves_all_layers_and_batches():
    torch.compiler.reset()
    counter, kernels = CompileCounterWithBackend("aot_eager"), get_kernels("triton")[0]
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 1, "conv_depthwise_kernel_size": 3}
    eager = build_model(add_adapter=True, **sizes).to(GPU).train()
    eager.set_kernels(kernels)
    compiled = copy.deepcopy(eager)
    with assert_rng_state_unchanged():
        assert compilation.compile_layers(compiled, torch.float32, 128, counter)
    for lengths, chunking in [([100], None), ([1, 33, 64], CHUNKING), ([131, 9], None)]:
        metadata = PackedMetadata.from_lengths(lengths, 2, 128, chunking).to(GPU)
        features, outputs = torch.randn(1, metadata.capacity, 160, device=GPU), []
        for model in (compiled, eager):
            torch.manual_seed(0)
            outputs.append(torch.cat(metadata.subsample(2).unpack(model(features, metadata).logits[0])))
            outputs[-1].square().mean().backward()
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    assert_gradients_close(compiled, eager)
    assert counter.frame_count == 1  # A graph break or a recompilation would add a frame.
    torch.compiler.reset()


@pytest.mark.parametrize("failure", ["error", "wrong result"])
def test_layers_stay_eager_if_compiling_fails(failure, logged_warnings):
    def compile_graph(graph, _):
        if failure == "error":
            raise RuntimeError("no C compiler")
        return lambda *inputs: [1.1 * output for output in graph(*inputs)]

    torch.compiler.reset()
    model = build_model(num_hidden_layers=1)
    with assert_rng_state_unchanged():
        assert not compilation.compile_layers(model, torch.float32, 64, compile_graph)
    torch.compiler.reset()
    assert model.wav2vec2_bert.encoder.layers[0].implementation is compilation.run_conformer_layer
    assert "without torch.compile" in logged_warnings[0]


@pytest.fixture
def logged_warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(logging.Logger, "log", lambda _, level, text, *values: messages.append(text % values))
    monkeypatch.setattr(logging.Logger, "warning", lambda _, text, *values: messages.append(text % values))
    return messages


@pytest.fixture
def fake_gpu(monkeypatch):
    """A CUDA device whose check runs wherever the Triton kernels run."""
    check = selection.check_kernels
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(selection, "_CHECK_LENGTHS", (70, 1, 9))
    monkeypatch.setattr(
        selection,
        "check_kernels",
        lambda kernels, config, _, dtype, **options: check(kernels, config, GPU, dtype, **options),
    )
    return torch.device("cuda")


@needs_triton
def test_triton_is_the_default_on_a_gpu(fake_gpu, logged_warnings):
    with assert_rng_state_unchanged():
        assert select_kernels(build_tiny_config(), fake_gpu, torch.float32, training=True).name == "triton"
    assert select_kernels(build_tiny_config(), torch.device("cpu"), torch.float32).name == "cpu"
    assert logged_warnings == []


@needs_triton
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("build", "RuntimeError: no C compiler"),
        ("gradient", "convolution input gradient has relative error"),
        ("T4", "compute capability (7.5) is below 8.0"),
        ("no package", "not installed"),
    ],
)
def test_unusable_triton_kernels_fall_back_to_the_reference(fake_gpu, monkeypatch, logged_warnings, fault, reason):
    from dondo.model.ops import triton

    def convolve(inputs, *arguments):
        if fault == "build":
            raise RuntimeError("no C compiler\nlong listing")
        return reference.KERNELS.depthwise_conv(2 * inputs - inputs.detach(), *arguments)

    monkeypatch.setattr(triton, "KERNELS", replace(reference.KERNELS, name="triton", depthwise_conv=convolve))
    if fault == "T4":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    if fault == "no package":
        monkeypatch.setattr(selection, "find_spec", lambda _: None)
    assert select_kernels(build_tiny_config(), fake_gpu, torch.float32, training=True) is reference.KERNELS
    (message,) = logged_warnings
    assert reason in message
    with pytest.raises(DondoError, match="kernels=triton cannot run here"):
        select_kernels(build_tiny_config(), fake_gpu, torch.float32, "triton", training=True)


@pytest.mark.skipif(GPU.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["reference", pytest.param("triton", marks=needs_triton)])
def test_kernels_pass_their_check_at_full_size(name, dtype):
    config = build_tiny_config(hidden_size=1024, num_attention_heads=16)
    selection.check_kernels(get_kernels(name)[0], config, GPU, dtype, training=True)
