"""The language head and self-conditioning."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import transformers
from helpers import build_model, generate_noise, load_weights, read_lines, read_record
from stream_helpers import INITIAL_STATS, SPEECH, VOCABULARY, assert_close, run_masked_forward, run_stream

from dondo import Recognizer
from dondo.artifacts.checkpoint import ModelInfo, StreamingInfo
from dondo.audio.chunking import CHUNK_SIZES_MS
from dondo.audio.decoding import load_audio
from dondo.inference.backends.pytorch import TorchBackend
from dondo.inference.language_id import LanguageIdAccumulator
from dondo.training.api import train as train_recipe
from dondo.training.recipe.schema import load_recipe

SELF_CONDITIONED = ["language_id.self_conditioning=true", "model.prefix_frames=0"]
INFO = ModelInfo(VOCABULARY, {"swh": 27, "luo": 20}, 1, language_id_classes=("luo", "swh"))


def build_recognizer(prefix=1, cached=True, **changes):
    options = {"add_adapter": True, "num_hidden_layers": 2, "num_languages": 2} | changes
    model = build_model(self_conditioned=True, **options)
    streaming = StreamingInfo(CHUNK_SIZES_MS, 1280, INITIAL_STATS) if cached else None
    return Recognizer(TorchBackend(model), replace(INFO, prefix_frames=prefix, streaming=streaming))


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory, recipe):
    output_directory = tmp_path_factory.mktemp("trained_run")
    stage = "stages=[{name: main, learning_rate: 3e-3, steps: 120, evaluations: 1}]"
    settings = [
        stage,
        "model.layers=1",
        "model.unprefixed_share=0.7",
        "language_id.weight=2",
        f"output={output_directory}",
    ]
    train_recipe(load_recipe(recipe, settings))
    return output_directory


def test_the_head_learns_the_languages_and_eval_reports_it(cli, trained_run, corpus):
    rows = read_lines(corpus / "train.jsonl")
    transcripts = Recognizer.from_pretrained(trained_run).transcribe([corpus / row["audio_filepath"] for row in rows])
    pairs = Counter((row["language"], each.language) for row, each in zip(rows, transcripts, strict=True))
    report = cli("eval", trained_run, corpus, "--split", "train", "--no-prefix", "--json").json()["language_id"]
    assert {
        (reference, code): n for reference, counts in report["confusion"].items() for code, n in counts.items()
    } == pairs
    assert report["accuracy"] == pytest.approx(100 * (pairs["swh", "swh"] + pairs["tsn", "tsn"]) / len(rows), abs=0.01)
    assert report["accuracy"] > 80
    assert all(0.5 <= each.language_probability <= 1 for each in transcripts)
    assert "Language identification" in cli("eval", trained_run, corpus, "--no-prefix").out
    assert "language_id" not in cli("eval", trained_run, corpus, "--json").json()


def test_an_explicit_language_overrides_language_id(trained_run, corpus):
    transcripts = Recognizer.from_pretrained(trained_run).transcribe(
        [corpus / "audio" / "train-0.wav"] * 2, ["swh", "tsn"]
    )
    assert [(each.language, each.language_probability) for each in transcripts] == [("swh", None), ("tsn", None)]


def test_a_stream_of_an_offline_model_identifies_the_language(trained_run, corpus):
    asr = Recognizer.from_pretrained(trained_run)
    clips = [load_audio(corpus / "audio" / f"train-{index}.wav") for index in range(24)]
    pairs = [(run_stream(asr, [clip], None, 1120)[1].language, asr.transcribe(clip).language) for clip in clips]
    assert {streaming for streaming, _ in pairs} == {"swh", "tsn"}
    assert sum(streaming == offline for streaming, offline in pairs) >= 20


def test_the_loss_counts_only_rows_without_a_prefix(train, microbatches):
    train("model.unprefixed_share=0.5")
    rows = [
        (batch.inputs.frames[0, offset], target)
        for batch in microbatches
        for offset, target in zip(batch.inputs.metadata.offsets, batch.language.values.tolist(), strict=True)
    ]
    kinds = {(bool(first_frame.count_nonzero() == 1), target) for first_frame, target in rows}
    assert kinds == {(True, -1), (False, 0), (False, 1)}


@pytest.mark.parametrize("override", ["data.languages=swh", "language_id.weight=0", "model.unprefixed_share=0"])
def test_language_head_is_omitted_without_a_training_signal(train, override):
    assert not [name for name in load_weights(train(override)) if "language_head" in name]
    train(override, "language_id.self_conditioning=true", name="other", error="needs a language head")


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize(("prefix", "chunk_ms"), [(0, 80), (1, 320), (4, 1120)])
def test_a_self_conditioned_stream_equals_the_masked_pass(prefix, chunk_ms, adapter):
    asr, samples = build_recognizer(prefix, add_adapter=adapter), SPEECH[:70_321]
    conditioned = run_stream(asr, [samples], chunk_ms=chunk_ms, look_ahead_ms=0)[0]
    assert_close(conditioned, run_masked_forward(asr, samples, chunk_ms))
    asr.backend.model.wav2vec2_bert.language_head.classifier.weight.data *= -1
    assert np.abs(conditioned - run_stream(asr, [samples], chunk_ms=chunk_ms, look_ahead_ms=0)[0]).max() > 1e-2


def test_look_ahead_does_not_count_a_frame_twice():
    asr = build_recognizer()
    stream, baseline = asr.stream(None, 320, look_ahead_ms=160), asr.stream(None, 320, look_ahead_ms=0)
    for each in (stream, baseline):
        each.accept(SPEECH[:50_000])
    slots = [each._encoder.slot for each in (stream, baseline)]
    counts = [slot.pool.storage[-1].conv[slot.index + 1, 0, -1] for slot in slots]
    assert counts[1] - counts[0] == 4


def test_log_probs_text_and_language_are_independent_of_the_batch():
    asr, clips = build_recognizer(), [SPEECH[:30_000], SPEECH[9000:26_333], SPEECH[50_000:61_000]]
    for batched, clip in zip(asr.log_probs(clips), clips, strict=True):
        assert_close(batched, asr.log_probs(clip))
    streams = [asr.stream(None, 160) for _ in clips]
    streams[0].accept(clips[0][:8000])
    asr.accept(dict(zip(streams, [clips[0][8000:], *clips[1:]], strict=True)))
    for actual, clip in zip(asr.accept(dict.fromkeys(streams)).values(), clips, strict=True):
        expected = run_stream(asr, [clip], None, 160)[1]
        assert (actual.text, actual.language) == (expected.text, expected.language)
        assert actual.language_probability == pytest.approx(expected.language_probability, abs=1e-3)


def test_language_posterior_is_not_dominated_by_blank_frames():
    def build_frames(count, token, language_logits):
        return np.tile([*np.eye(len(VOCABULARY.tokens))[VOCABULARY.ids[token]], *language_logits], (count, 1))

    recording = np.concatenate(
        [build_frames(500, "[PAD]", [1, 0]), build_frames(100, "a", [0, 3]), build_frames(500, "[PAD]", [1, 0])]
    )
    predictions = set()
    for chunk_count in (1, 7, 300):
        accumulator = LanguageIdAccumulator(INFO, None, 0.04)
        assert accumulator.predict_language() == (None, None)
        for chunk in np.array_split(recording, chunk_count):
            accumulator.update(chunk)
        predictions.add(accumulator.predict_language())
    assert predictions == {("swh", round(1 / (1 + np.exp(-1)), 4))}


def test_self_conditioned_checkpoint_is_rejected_by_transformers_and_trainable_in_dondo(cli, train, corpus):
    run = train(*SELF_CONDITIONED, "stages.main.streaming=true", "streaming.select_on=offline")
    for model_class in (transformers.AutoModelForCTC, transformers.Wav2Vec2BertForCTC):
        with pytest.raises(ValueError, match=r"dondo-self-conditioned|vocabulary size"):
            model_class.from_pretrained(run / "model")
    assert load_weights(run)["wav2vec2_bert.language_head.feedback.weight"].any()
    best = min(each["score"] for each in read_record(run)["stages"][-1]["evaluations"])
    assert cli("eval", run, corpus, "--split", "dev", "--json").json()["macro"]["cer"] == best
    continued_run = train(f"model.base={run}", name="continued_run")
    assert Recognizer.from_pretrained(continued_run).backend.model.wav2vec2_bert.language_head.feedback is not None
    train(f"model.base={run}", "language_id.self_conditioning=false", name="unconditioned", error="Keep that")


def test_adding_self_conditioning_preserves_the_base_log_probs(train, run):
    frozen_stage = "stages=[{name: main, learning_rate: 1e-30, steps: 1, evaluations: 1}]"
    after = train(frozen_stage, f"model.base={run}", "language_id.self_conditioning=true")
    before, after = (Recognizer.from_pretrained(each).log_probs(generate_noise(9000), "swh") for each in (run, after))
    assert_close(after, before)
