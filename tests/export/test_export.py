import json
import re
import shutil
from importlib.metadata import packages_distributions

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from helpers import ROOT, build_tiny_config, generate_noise, load_speech, run_python

from dondo import DondoError, Recognizer
from dondo.artifacts.language_model import LanguageModel
from dondo.audio.fbank import FEATURE_DIM
from dondo.decoding.ngrams import generate_arpa_lines
from dondo.export import api as export_module
from dondo.export.api import export_onnx
from dondo.export.quantization import Int8Linear, quantize_model
from dondo.export.tracing import trace_module
from dondo.inference.backends.onnx_runtime import open_session
from dondo.inference.parity import MAX_TV_DISTANCE
from dondo.model.layers import Linear
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.training.api import train
from dondo.training.recipe.schema import load_recipe


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, recipe, baseline_checkpoint):
    """A run with every stateful feature: a language prefix, the adapter and self-conditioning."""
    directory = tmp_path_factory.mktemp("conditioned")
    stage = "stages=[{name: stream, streaming: true, learning_rate: 3e-3, steps: 3, evaluations: 1}]"
    overrides = [f"model.base={baseline_checkpoint}", "model.layers=1", "language_id.self_conditioning=true", stage]
    train(load_recipe(recipe, [f"output={directory}", *overrides]))
    LanguageModel(directory / "model" / "lm-tsn.arpa", "tsn").write(generate_arpa_lines(["ba ka"], 2))
    return directory


@pytest.fixture(scope="module")
def exports(checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    for precision in ("fp32", "int8"):
        export_onnx(checkpoint, directory / precision, precision)
    return directory


CHUNK_SAMPLES = 5120  # 320 ms.


def get_speech_chunks(chunk_count):
    return load_speech(7)[-CHUNK_SAMPLES * chunk_count :]


def stream_batch(recognizer, waveforms, **options):
    """Return each stream's log-probabilities. The streams end together, so shorter ones join the batch later."""
    streams = [recognizer.stream(language, 320, **options) for language in ("swh", None, "swh")[: len(waveforms)]]
    chunks = {stream: audio.reshape(-1, CHUNK_SAMPLES) for stream, audio in zip(streams, waveforms, strict=True)}
    log_probs = {stream: [] for stream in streams}
    for remaining in range(max(map(len, chunks.values())), -1, -1):
        active = [stream for stream in streams if len(chunks[stream]) >= remaining]
        for stream in recognizer.accept(
            {stream: chunks[stream][-remaining] if remaining else None for stream in active}
        ):
            log_probs[stream].append(stream.log_probs)
    return [np.concatenate(parts) for parts in log_probs.values()]


@pytest.mark.parametrize(("precision", "atol", "rtol"), [("fp32", 1e-3, 0), ("int8", 0.5, 0.025)])
def test_export_matches_checkpoint_in_every_frame(checkpoint, exports, precision, atol, rtol):
    def assert_frames_match(actual_outputs, expected_outputs):
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            # The quantization error of a log-probability is proportional to its magnitude.
            np.testing.assert_allclose(actual, expected, rtol, atol)
            # The worst frame meets the limit that `dondo export` applies to the mean over frames.
            tv_distances = np.abs(np.exp(actual) - np.exp(expected)).sum(axis=1) / 2
            assert tv_distances.max() < MAX_TV_DISTANCE[precision]

    original, exported = (Recognizer.from_pretrained(path) for path in (checkpoint, exports / precision))
    assert exported.info == original.info
    assert list(exported.decoder.language_models) == ["tsn"]
    clips = [load_speech(9)[-length:] for length in (560, 880, 1200, 16_000, 16_320, 140_000)]
    for language in ("swh", None):
        assert_frames_match(exported.log_probs(clips, language), original.log_probs(clips, language))
    waveforms = [get_speech_chunks(count) for count in (20, 9, 3)]
    for look_ahead_ms in (0, 80, 640):
        assert_frames_match(
            stream_batch(exported, waveforms, look_ahead_ms=look_ahead_ms),
            stream_batch(original, waveforms, look_ahead_ms=look_ahead_ms),
        )
    probabilities = [recognizer.transcribe(load_speech(3)).language_probability for recognizer in (exported, original)]
    assert probabilities[0] == pytest.approx(probabilities[1], abs=atol / 10)


@pytest.mark.parametrize(("noise_chunks", "speech_chunks"), [(12, 12), (5, 20), (20, 5)])
def test_int8_stream_is_independent_of_its_batch_in_every_frame(exports, noise_chunks, speech_chunks):
    """A longer stream pads this one's cache, which reorders fp32 sums."""
    recognizer, waveform = Recognizer.from_pretrained(exports / "int8"), get_speech_chunks(12)
    others = [5 * generate_noise(CHUNK_SAMPLES * noise_chunks), load_speech(7)[: CHUNK_SAMPLES * speech_chunks]]
    unbatched, batched = (stream_batch(recognizer, batch)[0] for batch in ([waveform], [waveform, *others]))
    np.testing.assert_allclose(batched, unbatched, rtol=0, atol=1e-4)
    assert np.median(np.abs(batched - unbatched)) < 1e-5


def generate_features(*shape):
    return np.random.default_rng(0).normal(size=(*shape, FEATURE_DIM)).astype(np.float32)


@pytest.mark.parametrize("has_slot_inputs", [True, False])  # False runs the graph as those of earlier releases.
@pytest.mark.parametrize("prefix_frames", [0, 3])
def test_slots_match_pytorch_through_eviction_growth_and_reuse(checkpoint, exports, has_slot_inputs, prefix_frames):
    def run_streams(backend):
        pool, features = backend.get_slot_pool(prefix_frames, 64), generate_features(2, 200)
        earlier = pool.allocate_slot()
        backend.step(np.full_like(features[:1, :80], np.nan), [earlier], 0)
        earlier.close()
        slots, outputs = [], []
        for first_frames in (6, 90):  # The second stream grows the storage, and overflows its ring buffer at once.
            slots.insert(0, pool.allocate_slot())
            outputs.append(backend.step(features[:1, :first_frames], slots[:1], 0))
        assert slots[1].index == earlier.index
        for start in range(90, 190, 10):
            outputs.append(backend.step(features[:, start : start + 12], slots, 4))
        return np.concatenate(outputs, axis=None)

    original, exported = (Recognizer.from_pretrained(path).backend for path in (checkpoint, exports / "fp32"))
    assert exported.has_slot_inputs
    exported.has_slot_inputs = has_slot_inputs
    np.testing.assert_allclose(run_streams(exported), run_streams(original), atol=1e-3, equal_nan=False)


def test_graph_streams_with_only_the_documented_required_inputs(checkpoint, exports):
    onnx.checker.check_model(exports / "fp32" / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(exports / "fp32" / "model.onnx")
    state = {
        node.name: np.zeros([1, *(size if isinstance(size, int) else 0 for size in node.shape[1:])], np.float32)
        for node in session.get_inputs()[3:]
    }
    assert all(re.fullmatch(r"\d+\.(keys|values|conv)", name) for name in state)
    backend, features = Recognizer.from_pretrained(checkpoint).backend, generate_features(1, 100)
    slot = backend.get_slot_pool(0, 100).allocate_slot()
    for start in range(0, 96, 16):
        chunk = features[:, start : start + 20]
        inputs = {"features": chunk, "past_lengths": np.array([start]), "tentative": np.array(4)}
        frames, *new_state = session.run(["frames", *(f"new.{name}" for name in state)], inputs | state)
        state = dict(zip(state, new_state, strict=True))
        np.testing.assert_allclose(frames, backend.step(chunk, [slot], 4), atol=1e-3)
    assert state["0.keys"].shape[2] == 96


def test_slots_beyond_the_address_space_are_refused(exports):
    pool = Recognizer.from_pretrained(exports / "int8").backend.get_slot_pool(0, 224)
    with pytest.raises(DondoError, match="No memory"):
        pool.reserve_slots(10**13)
    assert pool.allocate_slot().index == 0


def test_int8_keeps_adapter_residual_in_fp32():
    model = Wav2Vec2BertForCTC(build_tiny_config(add_adapter=True))
    (layer,) = model.wav2vec2_bert.adapter.layers
    layer.init_as_mean_pooling()
    trained_weight = layer.residual_conv.weight.data.add_(0.005).clone()
    quantize_model(model)
    assert isinstance(layer.self_attn_conv, Int8Linear)
    assert torch.equal(layer.residual_conv.weight, trained_weight)


@pytest.mark.parametrize("zero_point", [40, 128])
def test_int8_matmul_is_accurate_and_does_not_saturate(zero_point, tmp_path):
    torch.manual_seed(0)
    layer, inputs = Linear(64, 16).requires_grad_(False), torch.randn(6, 64)
    layer.weight[0], layer.weight[1], layer.weight[2, ::2] = 0.1, -0.1, 0  # Worst cases for the sum of a pair.
    inputs[0], inputs[1], inputs[2] = 1, -1, 0
    model = trace_module(Int8Linear(layer, zero_point), (inputs,), (None,), ["inputs"], ["outputs"])
    onnx_ir.save(model, tmp_path / "model.onnx")
    (actual,) = open_session(tmp_path / "model.onnx", 1).run(None, {"inputs": inputs.numpy()})
    np.testing.assert_allclose(actual, layer(inputs).numpy(), rtol=0.01, atol=0.05)


def test_export_contains_no_local_paths(exports):
    assert not [
        file for file in (exports / "int8").iterdir() if re.search(rb"site-packages|pytest-", file.read_bytes())
    ]


def test_export_runs_with_the_documented_minimal_install(exports, corpus):
    line = re.search(r"^pip install (numpy .*)$", (ROOT / "docs" / "export.md").read_text("utf-8"), re.M)[1]
    # The transitive dependencies of ftfy, pydantic, typer, rich and onnxruntime.
    transitive = (
        "wcwidth pydantic-core annotated-types typing-extensions typing-inspection click shellingham annotated-doc"
    )
    allowed = {*line.split(), *transitive.split(), "dondo", "markdown-it-py", "mdurl", "pygments", "packaging"}
    blocked = [
        module
        for module, names in packages_distributions().items()
        if not allowed & {name.lower().replace("_", "-") for name in names}
    ]
    assert {"torch", "transformers", "onnx"} <= set(blocked)
    clip = str(corpus / "audio" / "test-0.wav")
    code = f"""
import sys; sys.modules.update(dict.fromkeys(set({blocked!r}) - set(sys.modules)))
import dondo, dondo.cli, numpy
stream = dondo.Recognizer.from_pretrained({str(exports / "int8")!r}).stream("swh")
stream.accept(numpy.zeros(9000))
dondo.cli.main(["transcribe", {str(exports / "int8")!r}, {clip!r}, "-l", "swh"])
"""
    result = run_python("-c", code)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == Recognizer.from_pretrained(exports / "int8").transcribe(clip, "swh").text != ""


def test_export_that_fails_parity_is_not_written(cli, checkpoint, exports, tmp_path, monkeypatch):
    original = Recognizer.from_pretrained(checkpoint)

    def write_graph(directory, path, info, precision):
        shutil.copytree(exports / "int8", path.parent, dirs_exist_ok=True)
        return export_module._compute_parity_outputs(original.backend, info)

    monkeypatch.setattr(export_module, "_write_graph", write_graph)
    assert len(cli("export", checkpoint, "-o", tmp_path / "good", "--json").json()["differences"]) == 5
    original.backend.model.wav2vec2_bert.adapter.layers[0].residual_conv.weight.data.neg_()
    cli("export", checkpoint, "-o", tmp_path / "bad", error="Nothing was written")
    assert [path.name for path in tmp_path.iterdir()] == ["good"]


def test_invalid_export_usage_reports_the_cause(cli, checkpoint, exports, train, tmp_path):
    cli("export", checkpoint, "-o", exports, error="is not empty")
    cli("export", checkpoint, "-o", tmp_path / "a", "--precision", "int4", error="Use int8 or fp32")
    cli("export", exports / "int8", "-o", tmp_path / "a", error="can only be run")
    train(f"model.base={exports / 'int8'}", error="can only be run")
    with pytest.raises(DondoError, match="runs on a CPU"):
        Recognizer.from_pretrained(exports / "int8", device="cuda")
    unblocked = Recognizer.from_pretrained(exports / "int8")
    unblocked.backend.has_slot_inputs = False
    with pytest.raises(DondoError, match="windowed=True"):
        unblocked.log_probs(np.zeros(130 * 16_000))
    truncated = shutil.copytree(exports / "int8", tmp_path / "cut")
    (truncated / "model.onnx.data").write_bytes(b"")
    with pytest.raises(DondoError, match="export it again"):
        Recognizer.from_pretrained(truncated)


def test_published_export_must_match_its_checkpoint_and_loads_by_hub_id(hub, cli, checkpoint, run, exports, corpus):
    cli(
        "publish",
        run,
        "org/a",
        "--dry-run",
        "-o",
        hub.root / "a",
        "--export",
        exports / "int8",
        error="not an export of",
    )
    cli("publish", checkpoint, "org/b", "--dry-run", "-o", hub.root / "b", "--export", exports / "int8")
    assert not list(hub.root.rglob("*.arpa"))
    result = hub.dondo("transcribe", "org/b:onnx", clip := corpus / "audio" / "test-0.wav", "-l", "swh")
    assert (
        json.loads(result.stdout)["text"] == Recognizer.from_pretrained(exports / "int8").transcribe(clip, "swh").text
    )
    assert "model.safetensors" not in hub.fetched
