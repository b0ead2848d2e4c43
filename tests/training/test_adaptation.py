"""LoRA, int8 quantization of the base model, the semantic loss, and fitting a step into device memory."""

import numpy as np
import pytest
import torch
import transformers
from helpers import ROOT, generate_noise, load_weights, read_lines, read_record, write_lines
from safetensors.torch import load_file
from stage_recording import get_layer_indices, record_stages

from dondo import DondoError, Recognizer, resources
from dondo.audio.fbank import FRAMES_PER_S
from dondo.model.ops import cpu
from dondo.model.ops.reference import MAX_SAVED_KEYS
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.training import memory, stages
from dondo.training.run_directory import RunDirectory

ONE_STAGE = "stages=[{name: main, learning_rate: 1e-2, steps: 4, evaluations: 1, warmup_share: 0}]"
SAMPLES = generate_noise(20_000)


@pytest.fixture
def validation_log_probs(monkeypatch):
    """The log-probabilities of the model in training, at each evaluation."""
    from dondo.inference.backends.pytorch import TorchBackend

    log_probs, original = [], stages.StageRunner.score_dev

    def score(self, model, *arguments):
        log_probs.append(Recognizer(TorchBackend(model), self.context.info).log_probs(SAMPLES, "swh"))
        return original(self, model, *arguments)

    monkeypatch.setattr(stages.StageRunner, original.__name__, score)
    return log_probs


def find_changed_encoder_weights(run, base):
    after, before = load_weights(run), load_file(base / "model.safetensors")
    return {name for name in before if not torch.equal(before[name], after[f"wav2vec2_bert.{name}"])}


@pytest.mark.parametrize(("int8", "tolerance"), [("false", 1e-4), ("true", 0.05)])
def test_lora_is_merged_into_a_standard_checkpoint(train, run, base, validation_log_probs, int8, tolerance):
    lora = train(ONE_STAGE, "lora.rank=2", f"lora.int8_base={int8}", "model.frozen_layers=1")
    assert load_weights(lora).keys() == load_weights(run).keys()
    assert sorted(path.name for path in (lora / "model").iterdir()) == sorted(
        path.name for path in (run / "model").iterdir()
    )
    projections = {f"encoder.layers.{n}.self_attn.linear_{p}.weight" for n in (1, 2) for p in ("q", "k", "v", "out")}
    assert find_changed_encoder_weights(lora, base) == projections
    name = "encoder.layers.2.self_attn.linear_v.weight"
    update = load_weights(lora)[f"wav2vec2_bert.{name}"] - load_file(base / "model.safetensors")[name]
    assert torch.linalg.matrix_rank(update, rtol=1e-3) == 2
    difference = np.abs(Recognizer.from_pretrained(lora).log_probs(SAMPLES, "swh") - validation_log_probs[-1]).max()
    assert difference < tolerance
    assert (difference > 1e-5) == (int8 == "true")


def test_lora_trains_every_new_module(train):
    settings = [ONE_STAGE, "lora.rank=2", "lora.targets=[attention, feed_forward]", "model.unprefixed_share=0.5"]
    trained, untrained = (
        load_weights(train(*settings)),
        load_weights(train(*settings, "stages.main.learning_rate=1e-30", name="untrained")),
    )
    for suffix in (
        "lm_head.weight",
        "adapter.layers.0.ffn.output_dense.weight",
        "classifier.weight",
        "0.ffn1.output_dense.weight",
    ):
        (name,) = [name for name in trained if name.endswith(suffix)]
        assert not torch.allclose(trained[name], untrained[name]), name


@pytest.mark.parametrize("int8", ["false", "true"])
def test_resumption_restores_training_only_weights(train, embedder, monkeypatch, int8):
    settings = ["lora.rank=2", f"lora.int8_base={int8}", "semantic.weight=1", f"semantic.model={embedder}"]
    settings.append("model.layers=1")
    uninterrupted, original = train(*settings, name="uninterrupted"), RunDirectory.commit

    def interrupt(self, checkpoint=None):
        original(self, checkpoint)
        if checkpoint and checkpoint.name == "checkpoint-4":
            raise DondoError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "commit", interrupt)
        assert Recognizer.from_pretrained(train(*settings, error="stopped")).languages == ["swh", "tsn"]
    resumed = train(*settings)
    torch.testing.assert_close(load_weights(resumed), load_weights(uninterrupted), atol=0, rtol=0)
    assert read_record(resumed)["stages"][1]["log"] == read_record(uninterrupted)["stages"][1]["log"]


def test_semantic_loss_trains_the_encoder_and_its_head_is_not_saved(train, embedder):
    overrides = [ONE_STAGE, "stages.main.steps=20", "model.layers=1"]
    baseline = load_weights(train(*overrides, name="baseline"))
    name = "wav2vec2_bert.encoder.layers.0.ffn1.output_dense.weight"
    overrides += ["semantic.weight=1", f"semantic.model={embedder}"]
    for distance in ("cosine", "mse"):
        lau = train(*overrides, f"semantic.distance={distance}", name=distance)
        first, last = (entry["semantic"] for entry in read_record(lau)["stages"][0]["log"])
        assert last < first / 2, distance
        assert load_weights(lau).keys() == baseline.keys()
        assert [path.name for path in lau.rglob("*.safetensors")] == ["model.safetensors"]
        assert not torch.allclose(load_weights(lau)[name], baseline[name], atol=1e-4), distance


def test_semantic_target_is_the_translation_column_if_not_empty(train, embedder, own_corpus, microbatches):
    from sentence_transformers import SentenceTransformer

    rows = read_lines(own_corpus / "train.jsonl")
    write_lines(
        own_corpus / "train.jsonl",
        [row | {"translatedText": "good day" * (index % 2)} for index, row in enumerate(rows)],
    )
    settings = [ONE_STAGE, f"data.train={own_corpus}", "semantic.weight=1", f"semantic.model={embedder}"]
    assert not (train(*settings, "semantic.column=english", error="(translatedText)") / "run.json").exists()
    train(*settings, "semantic.column=translated_text")
    targets = torch.cat([batch.semantic.values.cpu() for batch in microbatches])
    nonzero_targets = torch.stack([target for target in targets if target.any()])
    assert 0 < len(nonzero_targets) < len(targets)
    expected = SentenceTransformer(str(embedder)).encode(["good day"] * len(nonzero_targets))
    np.testing.assert_allclose(nonzero_targets, expected, atol=2e-3)


def test_t4_recipe_trains_rank_32_lora_on_every_layer(cli, baseline_checkpoint, corpus, tmp_path, monkeypatch):
    traces = record_stages(monkeypatch)
    one_step_each = [f"stages.{name}.steps=1" for name in ("head", "main", "anneal")]
    result = cli(
        "train",
        ROOT / "configs" / "t4.yaml",
        f"data.train={corpus}",
        f"model.base={baseline_checkpoint}",
        f"output={tmp_path}",
        *one_step_each,
    )
    assert "anneal" in result.out
    assert [get_layer_indices(trace.changed_parameters) for trace in traces] == [set(), {0, 1, 2}, {0, 1, 2}]
    assert all(".lora_" in name for name in traces[1].changed_parameters if ".encoder." in name)
    assert read_record(tmp_path)["recipe"]["lora"]["rank"] == 32


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.int8_base=true"], "Set lora.rank too"),
        (["lora.rank=2", "model.frozen_layers=3"], "every layer is frozen"),
    ],
)
def test_lora_without_trainable_parameters_is_rejected(train, overrides, message):
    train(*overrides, error=message)


@pytest.fixture
def memory_limit(monkeypatch):
    """Simulates a device that runs out of memory when trainable layers get more than `limit["s"]` seconds of audio,
    or four times that with gradient checkpointing."""
    limit, original = {}, Wav2Vec2BertForCTC.forward

    def forward(self, inputs, *arguments, **options):
        trains_layers = self.training and self.wav2vec2_bert.encoder.layers[-1].final_layer_norm.weight.requires_grad
        is_checkpointed = self.wav2vec2_bert.encoder.layers[-1].gradient_checkpointing
        if trains_layers and inputs.shape[1] > limit["s"] * FRAMES_PER_S * (4 if is_checkpointed else 1):
            raise torch.OutOfMemoryError
        return original(self, inputs, *arguments, **options)

    monkeypatch.setattr(Wav2Vec2BertForCTC, "forward", forward)
    monkeypatch.setattr(memory, "raises_out_of_memory", lambda device: True)
    return limit


def test_automatic_gradient_accumulation_preserves_the_loss(train, memory_limit, monkeypatch):
    settings = ["batch.seconds=40", "model.dropout=0", "augment.speeds=[0.8, 1]", "stages.main.steps=9"]
    memory_limit["s"] = 1000
    unconstrained = train(*settings, name="unconstrained")
    memory_limit["s"] = 12
    logs = [read_record(run)["stages"][1]["log"] for run in (unconstrained, train(*settings))]
    assert logs[0] == [pytest.approx(entry, rel=1e-2) for entry in logs[1]]
    monkeypatch.setattr(memory, "raises_out_of_memory", lambda device: False)
    train(*settings, name="out_of_memory", error="Out of GPU memory")


@pytest.mark.parametrize(
    ("limit_s", "setting", "expected"),
    [
        (1000, "null", (False, False)),
        (6, "null", (True, False)),
        (2, "null", (True, True)),
        (1000, "true", (False, True)),
    ],
)
def test_gradient_checkpointing_is_enabled_only_if_accumulation_is_insufficient(
    train, memory_limit, limit_s, setting, expected
):
    memory_limit["s"] = limit_s
    execution = read_record(train(ONE_STAGE, f"gradient_checkpointing={setting}"))["stages"][0]["execution"]
    assert (execution["accumulation"] > 1, execution["gradient_checkpointing"]) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="GPU memory is measured with a trial step")
def test_cpu_enables_gradient_checkpointing_only_if_memory_is_insufficient(train, monkeypatch):
    unconstrained = train(ONE_STAGE, name="unconstrained")
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**6)
    runs = (unconstrained, train(ONE_STAGE))
    assert [read_record(run)["stages"][0]["execution"]["gradient_checkpointing"] for run in runs] == [False, True]
    torch.testing.assert_close(*map(load_weights, runs), atol=0, rtol=0)


def test_activation_estimate_bounds_the_saved_tensors_of_a_full_size_layer():
    model = Wav2Vec2BertForCTC(
        transformers.Wav2Vec2BertConfig(num_hidden_layers=1, vocab_size=9, layerdrop=0.0)
    ).train()
    model.set_kernels(cpu.KERNELS)
    saved_bytes = {}

    def record_size(tensor):
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        model(*model.pack_inputs([torch.randn(MAX_SAVED_KEYS, 160)]))
    for weight in model.parameters():
        saved_bytes.pop(weight.untyped_storage().data_ptr(), None)
    assert 0.7 < sum(saved_bytes.values()) / memory.estimate_activation_bytes(model, MAX_SAVED_KEYS, torch.float32) <= 1


def test_parent_cgroup_memory_limit_applies(tmp_path):
    (tmp_path / "cgroup").write_text("0::/job/step\n4:memory:/old\n")
    for name, limit in {
        "job/step/memory.max": "max",
        "job/memory.max": 5,
        "memory/old/memory.limit_in_bytes": 7,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert resources._read_cgroup_limits(tmp_path / "cgroup", tmp_path) == [5, 7]


def test_out_of_memory_in_a_later_stage_is_reported_before_the_first_step(train, memory_limit):
    memory_limit["s"] = 2
    settings = ["gradient_checkpointing=false"]
    assert read_record(train(*settings, error="does not fit in the GPU's memory"))["stages"] == []
    memory_limit["s"] = 1000
    train(*settings, "lora.rank=2")  # The output directory accepts the changed recipe that the error suggests.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_gradient_accumulation_is_raised_on_a_real_gpu(cli, recipe, tmp_path, monkeypatch):
    transformers.Wav2Vec2BertModel(transformers.Wav2Vec2BertConfig(num_hidden_layers=2)).save_pretrained(tmp_path / "b")
    monkeypatch.setattr(memory, "HEADROOM_RATIO", 0.002)
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.mem_get_info()[1])
    try:
        settings = [ONE_STAGE, f"model.base={tmp_path / 'b'}", "batch.seconds=2000", f"output={tmp_path / 'run'}"]
        cli("train", recipe, *settings)
        assert read_record(tmp_path / "run")["stages"][0]["execution"]["accumulation"] > 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
