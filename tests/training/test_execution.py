"""Training through the Triton kernels, compilation and CUDA graphs. All but the marked tests run on a CPU too."""

import warnings
from functools import partial, partialmethod

import pytest
import torch
from helpers import load_weights, read_record
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import gpu_training, systems
from dondo.model import compilation
from dondo.model.compilation import compile_layers
from dondo.model.ops import selection
from dondo.training import execution
from dondo.training.callbacks import StageMonitor

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STAGE = "stages=[{name: main, streaming: true, learning_rate: 1e-3, steps: 9, evaluations: 1}]"
OFFLINE_DEV = "streaming.select_on=offline"


def call_between_steps(monkeypatch, start, stop):
    """Call `start` after step 1 and `stop` after step 8. No step in between is logged."""
    original = StageMonitor.on_step_end

    def on_step_end(self, args, state, control, **options):
        original(self, args, state, control, **options)
        {1: start, 8: stop}.get(state.global_step, lambda: None)()

    monkeypatch.setattr(StageMonitor, "on_step_end", on_step_end)


def get_last_log(run):
    return read_record(run)["stages"][-1]["log"][-1]


@pytest.fixture
def step_gradients(monkeypatch):
    """Collects every parameter's gradient before each optimiser step."""
    steps = []

    def record_gradients(self, args, state, control, model, **_):
        steps.append(
            {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}
        )

    monkeypatch.setattr(StageMonitor, "on_pre_optimizer_step", record_gradients)
    return steps


def find_gradient_mismatches(actual, expected):
    """Return the parameters whose worst element differs by over 0.1% of that parameter's largest gradient."""
    assert actual.keys() == expected.keys()
    assert any(".encoder.layers." in name for name in expected)
    # The attention key bias has a true gradient of zero, and so consists of rounding error.
    noise_floor = 1e-7 * max(gradient.abs().max() for gradient in expected.values())
    return [
        name
        for name, gradient in expected.items()
        if not (actual[name] - gradient).abs().max() <= 1e-3 * gradient.abs().max() + noise_floor
    ]


def test_training_step_has_no_synchronizing_operators(train, monkeypatch):
    operations = set()

    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.add(operation.overloadpacket.__name__)
            return operation(*args, **kwargs or {})

    recorder = OperationRecorder()
    call_between_steps(monkeypatch, recorder.__enter__, lambda: recorder.__exit__(None, None, None))
    train(STAGE, OFFLINE_DEV, "batch.accumulation=2", "compile=false", "cuda_graphs=false")
    assert {"_fused_adamw_", "_ctc_loss"} <= operations
    assert not operations & {"_local_scalar_dense", "nonzero", "masked_select", "scatter_add"}


@pytest.mark.usefixtures("reduce_triton_interpreter_overhead")
def test_triton_training_matches_the_reference_with_every_loss(train, embedder, own_corpus, monkeypatch):
    """With a cached frozen layer, LoRA, chunk masks, self-conditioning and gradient accumulation."""
    pytest.importorskip("triton")
    monkeypatch.setattr(selection, "_CHECK_LENGTHS", (70, 1, 9))
    dev = own_corpus / "dev.jsonl"
    dev.write_text(dev.read_text().splitlines()[0])
    settings = [STAGE, OFFLINE_DEV, "stages.main.steps=2", "stages.main.warmup_share=0", f"data.train={own_corpus}"]
    settings += ["data.max_hours=0.0005", "batch.accumulation=2", "model.layers=2", "model.frozen_layers=1"]
    settings += ["model.dropout=0", "lora={rank: 2, dropout: 0}", "semantic.weight=1", f"semantic.model={embedder}"]
    settings += ["language_id.self_conditioning=true", "model.unprefixed_share=0.6", "streaming.chunked_share=1"]
    actual, expected = (train(*settings, f"kernels={name}", name=name) for name in ("triton", "reference"))
    assert read_record(actual)["stages"][0]["execution"]["kernels"] == "triton"
    assert {"ctc", "distance", "language", "semantic"} <= get_last_log(expected).keys()
    assert get_last_log(actual) == pytest.approx(get_last_log(expected), rel=1e-3)


def test_compiled_training_matches_eager_gradients_and_does_not_recompile(train, step_gradients, monkeypatch):
    torch.compiler.reset()
    counter, counts = CompileCounterWithBackend("aot_eager"), []  # It traces the backward pass too.
    monkeypatch.setattr(execution, "compile_layers", partial(compile_layers, backend=counter))
    eager = train(STAGE, "compile=false", "cuda_graphs=false", name="eager")
    call_between_steps(monkeypatch, lambda: counts.append(counter.frame_count), lambda: None)
    compiled = train(STAGE, "compile=true", "cuda_graphs=false")
    torch.compiler.reset()
    assert read_record(compiled)["stages"][0]["execution"]["compile"]
    assert counts == [counter.frame_count]
    assert get_last_log(compiled) == pytest.approx(get_last_log(eager), rel=1e-4)
    assert len(step_gradients) == 18
    # On a GPU, PyTorch's CTC gradient is not deterministic, so the weights diverge after the first update.
    for step in range(1 if torch.cuda.is_available() else 9):
        assert find_gradient_mismatches(step_gradients[9 + step], step_gradients[step]) == [], step


def test_gradient_comparison_detects_a_one_percent_error_in_one_parameter(train, step_gradients, monkeypatch):
    def compile_with_wrong_gradient(graph, example_inputs):
        def run_graph(*inputs):
            inputs = list(inputs)
            for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
                if "final_layer_norm_parameters_bias" in node.name:  # The same value, with 1.01 times the gradient.
                    inputs[index] = inputs[index] + 0.01 * (inputs[index] - inputs[index].detach())
            return graph(*inputs)

        return run_graph

    torch.compiler.reset()
    monkeypatch.setattr(execution, "compile_layers", partial(compile_layers, backend=compile_with_wrong_gradient))
    monkeypatch.setattr(compilation, "require_close", lambda *_: None)  # The start-up check would fall back to eager.
    settings = [STAGE, OFFLINE_DEV, "stages.main.steps=1", "model.layers=1", "kernels=reference", "cuda_graphs=false"]
    for is_compiled in ("true", "false"):
        train(*settings, f"compile={is_compiled}", name=is_compiled)
    torch.compiler.reset()
    assert find_gradient_mismatches(*step_gradients) == ["wav2vec2_bert.encoder.layers.0.final_layer_norm.bias"]


@needs_gpu
def test_inductor_training_matches_eager_gradients(train, step_gradients):
    """The learning rate is negligible, so that every step compares gradients at the same weights."""
    torch.compiler.reset()
    settings = [STAGE, OFFLINE_DEV, "stages.main.learning_rate=1e-12", "batch.accumulation=2", "cuda_graphs=false"]
    train(*settings, "compile=false", name="eager")
    assert read_record(train(*settings, "compile=true"))["stages"][0]["execution"]["compile"]
    torch.compiler.reset()
    for expected, actual in zip(step_gradients[:9], step_gradients[9:], strict=True):
        assert find_gradient_mismatches(actual, expected) == []


def test_the_gpu_benchmark_prints_all_its_tables(monkeypatch, capsys):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    monkeypatch.setattr(systems.Setup, "build_config", partialmethod(systems.Setup.build_config, **sizes))
    monkeypatch.setattr(gpu_training, "run_in_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(gpu_training.os, "environ", dict(gpu_training.os.environ))
    settings = ["--set", "batch.seconds=12", "compile=false", "--baselines", "length-grouped", "duration-bucketed"]
    gpu_training.main(["--layers", "1", "--hours", "0.01", "--steps", "8", *settings])
    output = capsys.readouterr().out
    assert all(text in output for text in ("| validation |", "| dondo | 60 s |", "as fast as the fastest baseline"))
    assert "nan |" not in output.replace("| nan |\n", "")  # Only peak GPU memory is unknown on a CPU.


@needs_gpu
@pytest.mark.parametrize(
    "settings",
    [
        ["precision=bf16"],
        ["precision=fp16", "batch.accumulation=2"],
        ["precision=bf16", "lora.rank=2", "model.frozen_layers=1"],
        ["precision=bf16", "gradient_checkpointing=true"],
    ],
    ids=" ".join,
)
def test_the_default_gpu_path_trains_like_the_reference(train, settings):
    torch.compiler.reset()
    settings = [STAGE, OFFLINE_DEV, "stages.main.steps=30", "model.dropout=0", "lora.dropout=0", *settings]
    default, reference = train(*settings), train(*settings, "kernels=reference", name="reference")
    execution_record = read_record(default)["stages"][0]["execution"]
    assert (execution_record["kernels"], execution_record["compile"]) == ("triton", True)
    assert execution_record["cuda_graphs"] != execution_record["gradient_checkpointing"]
    assert get_last_log(default)["loss"] == pytest.approx(get_last_log(reference)["loss"], rel=0.02)
    assert all(weight.isfinite().all() for weight in load_weights(default).values())


@needs_gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_on_a_gpu_only_the_ctc_loss_synchronizes(train, monkeypatch, precision):
    set_mode = torch.cuda.set_sync_debug_mode
    call_between_steps(monkeypatch, lambda: set_mode(1), lambda: set_mode(0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = train(STAGE, OFFLINE_DEV, f"precision={precision}", "compile=false", "cuda_graphs=false")
    sources = {warning.filename.rpartition("torch/")[2] for warning in caught if "synchroniz" in str(warning.message)}
    assert sources <= {"nn/functional.py", "autograd/graph.py"}
    assert read_record(run)["environments"][0]["device"] == torch.cuda.get_device_name()
