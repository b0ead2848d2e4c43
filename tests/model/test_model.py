import pytest
import torch
import transformers
from helpers import build_baseline_model, build_tiny_config
from huggingface_hub import utils as hub_utils
from torch.utils._python_dispatch import TorchDispatchMode

from dondo.audio.chunking import Chunking
from dondo.errors import DondoError
from dondo.model.attention_metadata import PackedMetadata, StreamMetadata
from dondo.model.loading import load_model, silence_transformers
from dondo.model.ops import cpu, reference
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC, get_subsampling_factor

VARIANTS = [
    {},
    {"add_adapter": True},
    {
        "add_adapter": True,
        "num_adapter_layers": 2,
        "output_hidden_size": 16,
        "use_intermediate_ffn_before_adapter": True,
    },
]


def build_model_pair(kernels=reference.KERNELS, **changes):
    """The Transformers baseline, and dondo's model with the same weights."""
    baseline = build_baseline_model(**changes)
    model = Wav2Vec2BertForCTC(baseline.config).eval()
    model.load_state_dict(baseline.state_dict())
    model.set_kernels(kernels)
    return baseline, model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(params=[reference, cpu], ids=["reference", "cpu"])
def kernels(request, monkeypatch):
    """With attention blocks so small that a short clip has several."""
    monkeypatch.setattr(request.param, "MAX_BLOCK_SCORES", 1)
    monkeypatch.setattr(reference, "MAX_SAVED_KEYS", 100)
    return request.param.KERNELS


def run_packed(model, clips, chunking=None):
    stride = get_subsampling_factor(model.config)
    metadata = PackedMetadata.from_lengths([len(clip) for clip in clips], stride, 1, chunking)
    return metadata.subsample(stride).unpack(model(metadata.pack(list(clips))[None], metadata).logits[0])


@pytest.mark.parametrize("changes", VARIANTS)
@pytest.mark.parametrize("frames", [1, 2, 9, 65, 201])
def test_logits_match_transformers(changes, frames, kernels):
    baseline, model = build_model_pair(kernels, num_attention_heads=4, **changes)
    features = torch.randn(2, frames, 160)
    with torch.no_grad():
        assert_close(model(features).logits, baseline(features).logits)
        assert_close(torch.stack(run_packed(model, features)), baseline(features).logits)


@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize("frames", [50, 151])
def test_gradients_match_transformers(frames, onednn, kernels, monkeypatch):
    monkeypatch.setattr(cpu, "USE_ONEDNN", onednn)
    monkeypatch.setattr(cpu, "MIN_ONEDNN_WEIGHT_SIZE", 0)
    baseline, model = build_model_pair(kernels, add_adapter=True, num_attention_heads=4)
    features = torch.randn(2, frames, 160)
    for logits in (baseline(features).logits, torch.stack(run_packed(model, features))):
        logits.square().mean().backward()
    assert_close(*({name: weight.grad for name, weight in each.named_parameters()} for each in (model, baseline)))


@pytest.mark.parametrize("changes", VARIANTS)
def test_logits_are_independent_of_the_batch(changes, kernels):
    _, model = build_model_pair(kernels, **changes)
    lengths = [90, 37, 1, 64, 89]
    clips = [torch.randn(length, 160) for length in lengths]
    with torch.no_grad():
        assert_close(run_packed(model, clips), [model(clip[None]).logits[0] for clip in clips])


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("chunk_frames", [4, 56])
def test_cache_aware_streaming_equals_the_chunk_masked_pass(adapter, chunk_frames, kernels):
    _, model = build_model_pair(kernels, add_adapter=adapter)
    features = torch.randn(2, 131, 160)
    chunking = Chunking(chunk_frames, left_chunks=131, stride=2)
    state, chunk_logits = model.wav2vec2_bert.create_empty_state(), []
    with torch.no_grad():
        for chunk in features.tensor_split(list(range(chunking.get_first_chunk_frames(0), 131, chunk_frames)), dim=1):
            output = model(chunk, state=state)
            state = output.state
            chunk_logits.append(output.logits)
        masked = torch.stack(run_packed(model, features, chunking))
        assert not torch.allclose(masked, model(features).logits, atol=1e-2)
    assert_close(torch.cat(chunk_logits, dim=1), masked)


def test_chunk_mask_excludes_future_frames_and_those_beyond_the_left_context():
    _, model = build_model_pair(num_hidden_layers=1, conv_depthwise_kernel_size=3)
    chunking = Chunking(10, left_chunks=1, stride=2)  # The first chunk has 8 frames.
    features = torch.randn(1, 80, 160)
    changed = features.clone()
    changed[:, 28:38] = torch.randn(10, 160)
    with torch.no_grad():
        difference = run_packed(model, features, chunking)[0] - run_packed(model, changed, chunking)[0]
    assert (difference.abs().amax(dim=1) > 1e-5).nonzero().flatten().tolist() == list(range(28, 50))


def test_no_tensor_is_quadratic_in_the_clip_length():
    class MaxTensorSize(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            MaxTensorSize.size = max(MaxTensorSize.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, frames, saved_sizes = build_model_pair(cpu.KERNELS, num_hidden_layers=1)[1], 4000, []
    with (
        MaxTensorSize(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved_sizes.append(x.numel()) or x, lambda x: x),
    ):
        run_packed(model, torch.randn(1, frames, 160))[0].sum().backward()
    assert 0 < MaxTensorSize.size < frames**2 / 4
    assert sum(saved_sizes) < frames**2


def test_layerdrop_never_skips_the_adapter():
    model = Wav2Vec2BertForCTC(build_tiny_config(add_adapter=True, layerdrop=0.99)).train()
    assert {model(torch.randn(1, 20, 160)).logits.shape[1] for _ in range(10)} == {10}


def test_start_layer_continues_from_end_layer():
    _, model = build_model_pair(add_adapter=True)
    features = torch.randn(1, 30, 160)
    lower = model.wav2vec2_bert(features, StreamMetadata(), end_layer=2).hidden
    assert_close(model(lower, start_layer=2).logits, model(features).logits)


def test_saved_checkpoint_loads_in_transformers(tmp_path):
    baseline, model = build_model_pair(add_adapter=True)
    model.save_pretrained(tmp_path)
    loaded, report = transformers.AutoModelForCTC.from_pretrained(tmp_path, output_loading_info=True)
    assert loaded.config.architectures == ["Wav2Vec2BertForCTC"]
    assert not any(report.values())
    assert_close(loaded.state_dict(), baseline.state_dict())


def test_missing_or_truncated_weights_raise(tmp_path):
    build_baseline_model().save_pretrained(tmp_path)
    with pytest.raises(DondoError, match=r"lacks \d+ weights"):
        load_model(tmp_path, build_tiny_config(num_hidden_layers=4))
    (tmp_path / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(DondoError, match="Cannot load the weights"):
        load_model(tmp_path)


@pytest.mark.parametrize("has_progress_bars", [False, True])
def test_load_model_preserves_rng_state_and_logging_settings(tmp_path, has_progress_bars):
    build_baseline_model(mask_time_prob=0.0).save_pretrained(tmp_path)
    logging = transformers.logging
    with silence_transformers():  # Restores the settings that this test changes.
        logging.set_verbosity_info()
        if has_progress_bars:
            logging.enable_progress_bar()
        (hub_utils.disable_progress_bars if has_progress_bars else hub_utils.enable_progress_bars)()
        rng_state, is_hub_disabled = torch.get_rng_state(), hub_utils.are_progress_bars_disabled()
        load_model(tmp_path, build_tiny_config(mask_time_prob=0.1))  # Initialises the missing mask embedding randomly.
        assert torch.get_rng_state().equal(rng_state)
        assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == (logging.INFO, has_progress_bars)
        assert hub_utils.are_progress_bars_disabled() == is_hub_disabled
        logging.disable_progress_bar()


def test_unsupported_position_embedding_type_raises():
    with pytest.raises(DondoError, match="position_embeddings_type=rotary"):
        Wav2Vec2BertForCTC(build_tiny_config(position_embeddings_type="rotary"))
