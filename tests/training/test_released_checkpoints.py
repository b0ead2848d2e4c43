"""The released DONDO checkpoints, as tiny random models with the same layout, and fine-tuning from a CTC checkpoint."""

import json
import string

import numpy as np
import pytest
import torch
import transformers
from helpers import generate_noise, load_weights, read_lines, read_record, save_baseline_checkpoint, write_lines

from dondo import DondoError, Recognizer
from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.released import MONOLINGUAL_SUFFIXES, REGIONAL_SUFFIXES
from dondo.audio.decoding import load_audio
from dondo.text.languages import DONDO_IDS
from dondo.training.data.sampler import DurationBatchSampler

SOUTHERN_GHANA = "w2v-bert-ada_ewe_fat_fra_gaa_nzi_twi_en"
NO_OP_STAGE = "stages=[{name: main, learning_rate: 1e-30, steps: 1, evaluations: 1}]"


def save_released_checkpoint(directory, extra_tokens="ɛɔɖŋ"):
    """87 labels: | is 0, [UNK] 36, the blank 37, <s> 85 and </s> 86."""
    characters = [*string.ascii_lowercase, *extra_tokens, *map(chr, range(0x1200, 0x1260))]
    tokens = ["|", *characters[:35], "[UNK]", "[PAD]", *characters[35:82]]
    save_baseline_checkpoint(directory, tokens, vocab_size=87, pad_token_id=37)
    return directory


@pytest.fixture
def released(tmp_path):
    return save_released_checkpoint(tmp_path / SOUTHERN_GHANA)


def compute_transformers_logits(directory, samples, language_id, frames=1):
    features = transformers.SeamlessM4TFeatureExtractor()(samples, sampling_rate=16_000, return_tensors="pt")
    inputs = torch.cat([torch.eye(160)[None, [language_id] * frames], features.input_features], dim=1)
    with torch.no_grad():
        return transformers.Wav2Vec2BertForCTC.from_pretrained(directory)(inputs).logits[0]


def relabel_corpus(corpus, languages, text=lambda row: row["text"]):
    for path in corpus.glob("*.jsonl"):
        rows = [row | {"language": languages.get(row["language"], row["language"])} for row in read_lines(path)]
        write_lines(path, [row | {"text": text(row)} for row in rows])


def write_pseudo_labels(model, corpus, frames):
    """Replace the dev transcripts with the model's hypotheses for a prefix of `frames` frames."""
    asr, rows = Recognizer.from_pretrained(model, prefix_frames=frames), read_lines(corpus / "dev.jsonl")
    hypotheses = asr.transcribe([corpus / row["audio_filepath"] for row in rows], [row["language"] for row in rows])
    write_lines(
        corpus / "dev.jsonl",
        [row | {"text": hypothesis.text} for row, hypothesis in zip(rows, hypotheses, strict=True)],
    )


def test_all_26_released_checkpoints_are_identified_by_name(tmp_path, baseline_checkpoint):
    assert (len(set(MONOLINGUAL_SUFFIXES)), len(set(REGIONAL_SUFFIXES))) == (21, 5)
    for suffix in MONOLINGUAL_SUFFIXES + REGIONAL_SUFFIXES:
        directory = tmp_path / f"models--khayaai--w2v-bert-{suffix}" / "snapshots" / "0a1b"
        directory.parent.mkdir(parents=True)
        directory.symlink_to(baseline_checkpoint)
        info, codes = ModelInfo.from_directory(directory), suffix.replace("-", "_").split("_")
        assert info.languages == {code: DONDO_IDS[code] for code in codes}
        assert (info.prefix_frames, info.prefix_optional) == ((1, False) if len(codes) > 1 else (0, True))


@pytest.mark.parametrize("frames", [None, 4])
def test_released_layout_matches_transformers_log_probs(released, frames):
    asr, samples = Recognizer.from_pretrained(released, prefix_frames=frames), generate_noise(16_240)
    assert (len(asr.labels), asr.labels[37], asr.labels[85:]) == (87, "[PAD]", ("<s>", "</s>"))
    expected = compute_transformers_logits(released, samples, 5, frames or 1).log_softmax(dim=1)
    np.testing.assert_allclose(asr.log_probs(samples, "Ewe"), expected, atol=1e-4)


def test_regional_checkpoint_requires_the_language_prefix(cli, released, own_corpus):
    relabel_corpus(own_corpus, {"swh": "twi", "tsn": "ewe"})
    cli("eval", released, own_corpus, "--no-prefix", error="must be told the language")
    cli("eval", released, own_corpus, "--prefix-frames", "0,1", error="never trained without a prefix")
    with pytest.raises(DondoError, match="must be told the language"):
        Recognizer.from_pretrained(released).stream()


def test_renamed_checkpoint_accepts_explicit_prefix_frames(released, tmp_path):
    expected = Recognizer.from_pretrained(released).log_probs(generate_noise(9000), "twi")
    renamed = Recognizer.from_pretrained(released.rename(tmp_path / "renamed"), prefix_frames=1)
    assert np.array_equal(renamed.log_probs(generate_noise(9000), "twi"), expected)


@pytest.mark.parametrize("frames", [1, 4])
def test_eval_and_training_calibrate_the_prefix_length(cli, train, tmp_path, own_corpus, frames):
    save_baseline_checkpoint(model := tmp_path / SOUTHERN_GHANA)
    relabel_corpus(own_corpus, {"swh": "twi", "tsn": "ewe"})
    write_pseudo_labels(model, own_corpus, frames)
    results = cli("eval", model, own_corpus, "--split", "dev", "--prefix-frames", "1,4", "--json").json()["prefixes"]
    scores = {result["prefix_frames"]: result["cer"] for result in results}
    assert scores[frames] == 0 < scores[5 - frames]
    assert results[1]["difference"]["cer"] == pytest.approx(scores[4] - scores[1], abs=1e-3)
    settings = [NO_OP_STAGE, f"model.base={model}", f"data.train={own_corpus}"]
    run = train(*settings)
    assert Recognizer.from_pretrained(run).info.prefix_frames == frames
    assert read_record(run)["prefix_scores"][str(frames)] == 0
    assert (
        Recognizer.from_pretrained(train(*settings, "model.prefix_frames=2", name="explicit")).info.prefix_frames == 2
    )


def test_new_language_and_tokens_leave_existing_logits_unchanged(train, released, own_corpus):
    relabel_corpus(own_corpus, {"swh": "twi", "tsn": "kln"}, lambda row: row["text"] + " ng'ẽ")
    run = train(NO_OP_STAGE, f"model.base={released}", f"data.train={own_corpus}", "model.prefix_frames=1")
    asr, samples = Recognizer.from_pretrained(run), generate_noise(16_240)
    assert asr.labels[:87] == Recognizer.from_pretrained(released).labels
    assert {"'", "ẽ"} <= set(asr.labels[87:])
    assert (asr.info.languages["twi"], asr.info.languages["kln"]) == (2, 32)
    torch.testing.assert_close(
        compute_transformers_logits(run / "model", samples, 2)[:, :87],
        compute_transformers_logits(released, samples, 2),
    )


def test_prefix_stays_required_if_the_base_model_is_the_best_checkpoint(train, tmp_path, own_corpus):
    save_baseline_checkpoint(model := tmp_path / SOUTHERN_GHANA)
    relabel_corpus(own_corpus, {"swh": "twi", "tsn": "ewe"})
    write_pseudo_labels(model, own_corpus, 1)
    run = train(NO_OP_STAGE, "stages.main.learning_rate=0.1", f"model.base={model}", f"data.train={own_corpus}")
    with pytest.raises(DondoError, match="must be told the language"):
        Recognizer.from_pretrained(run).transcribe(generate_noise(9000))


@pytest.mark.parametrize(("languages", "optional"), [("twi", False), ("twi,ewe", True)])
def test_prefix_becomes_optional_only_after_multilingual_fine_tuning(train, released, own_corpus, languages, optional):
    relabel_corpus(own_corpus, {"swh": "twi", "tsn": "ewe"})
    run = train(NO_OP_STAGE, f"model.base={released}", f"data.train={own_corpus}", f"data.languages={languages}")
    assert Recognizer.from_pretrained(run).info.prefix_optional == optional


def test_token_reuses_the_lm_head_row_of_its_homoglyph(train, tmp_path, own_corpus):
    base = save_released_checkpoint(tmp_path / "w2v-bert-maw", "ↄī")
    relabel_corpus(own_corpus, {"swh": "maw", "tsn": "kik"}, lambda row: row["text"] + " kɔ ĩ")
    before, run = Recognizer.from_pretrained(base), train(NO_OP_STAGE, f"model.base={base}", f"data.train={own_corpus}")
    labels, head = Recognizer.from_pretrained(run).labels, load_weights(run)["lm_head.weight"]
    assert labels.index("ɔ") == before.labels.index("ↄ")
    assert torch.equal(head[:87], before.backend.model.lm_head.weight)
    # ī is a homoglyph of ĩ only in Kikuyu, so ī keeps its lm_head row and ĩ is initialized with a copy.
    assert labels.index("ī") == before.labels.index("ī") < 87 <= labels.index("ĩ")
    assert torch.equal(head[labels.index("ĩ")], head[labels.index("ī")])


@pytest.mark.parametrize("predicted_token", ["ↄ", "ɔ"])
def test_token_takes_the_homoglyph_row_that_the_model_predicts(train, tmp_path, own_corpus, predicted_token):
    base = save_released_checkpoint(tmp_path / "base", "ↄɔ")
    row, model = (
        json.loads((base / "vocab.json").read_text())[predicted_token],
        transformers.AutoModelForCTC.from_pretrained(base),
    )
    model.lm_head.bias.data[row] += 100
    model.save_pretrained(base)
    assert Recognizer.from_pretrained(train(NO_OP_STAGE, f"model.base={base}")).labels[row] == "ɔ"


def test_replay_trains_on_and_evaluates_the_base_languages(train, run, own_corpus, corpus):
    for path in own_corpus.glob("*.jsonl"):
        rows = read_lines(path)
        write_lines(
            own_corpus / "old" / path.name,
            [row | {"audio_filepath": f"../{row['audio_filepath']}"} for row in rows if row["language"] == "swh"],
        )
        write_lines(path, [row | {"language": "luo"} for row in rows if row["language"] == "tsn"])
    settings = [f"model.base={run}", f"data.train={own_corpus}", "data.languages=luo"]
    replayed = train(*settings, f"data.replay={own_corpus / 'old'}")
    assert read_record(replayed)["stages"][-1]["evaluations"][-1]["languages"].keys() == {"luo", "swh"}
    info = Recognizer.from_pretrained(replayed).info
    assert (info.languages, info.language_id_classes) == ({"swh": 27, "tsn": 32, "luo": 20}, ("swh", "tsn", "luo"))
    train(*settings, f"data.replay={corpus / 'dev.jsonl'}", name="leak", error="in another split")


@pytest.mark.parametrize("replay_row_count", [50, 5000])
def test_replay_ratio_is_independent_of_the_replay_corpus_size(replay_row_count):
    sampler = DurationBatchSampler(
        [100] * (400 + replay_row_count),
        ["luo"] * 400 + ["swh"] * replay_row_count,
        1000,
        0.5,
        [0],
        replay_row_count,
        0.2,
    )
    sampled = np.concatenate(next(sampler.generate_epoch(0)))
    assert (sorted(sampled[sampled < 400]), np.sum(sampled >= 400)) == (list(range(400)), 100)


def test_max_hours_limits_each_language(train):
    hours = [
        part["hours"]
        for part in read_record(train(NO_OP_STAGE, "data.max_hours=0.003"))["data"][0]["train"]["languages"].values()
    ]
    assert len(hours) == 2
    assert all(0.003 <= language_hours < 0.0045 for language_hours in hours)


def test_run_stored_without_language_id_keys_resumes_without_a_language_head(train, monkeypatch, corpus):
    from dondo.training.run_directory import RunDirectory

    original = RunDirectory.commit

    def interrupt(self, checkpoint=None):
        original(self, checkpoint)
        if checkpoint:
            raise DondoError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "commit", interrupt)
        run = train("language_id.weight=0", error="stopped")
    saved = read_record(run)
    for section in ("language_id", "lora", "semantic", "augment"):
        del saved["recipe"][section]
    del saved["defaults_version"]
    (run / "run.json").write_text(json.dumps(saved))
    checkpoint = run / saved["best_checkpoint"]
    config = json.loads((checkpoint / "config.json").read_text())
    del config["dondo"]["identifies"]
    (checkpoint / "config.json").write_text(json.dumps(config))
    for name in ("dev_rows.jsonl", "checksums.json"):
        (checkpoint / name).unlink()
    resumed = Recognizer.from_pretrained(train())
    assert resumed.transcribe(load_audio(corpus / "audio" / "dev-0.wav")).language is None
    torch.testing.assert_close(
        load_weights(run), load_weights(train("language_id.weight=0", name="uninterrupted")), atol=0, rtol=0
    )
