"""Baselines, paired comparisons, and the HTML report."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import read_lines, write_lines

from dondo import normalize
from dondo.audio.decoding import load_audio
from dondo.data.utterance import Utterance
from dondo.evaluation.comparison import Comparison
from dondo.evaluation.error_analysis import align_words, count_confusions, score_groups
from dondo.evaluation.report import Report, ScoredRow
from dondo.text.policy import load_policy

RULES = load_policy()


def make_row(reference, hypothesis, row_id="a"):
    return ScoredRow.from_utterance(Utterance(row_id, "", reference, "swh"), hypothesis, RULES)


@pytest.fixture(scope="module")
def mms(tmp_path_factory):
    """A vocabulary and an adapter for each language, as in facebook/mms-1b-all."""
    from safetensors.torch import save_file

    directory = tmp_path_factory.mktemp("mms")
    alphabets = {"eng": "xyz", "swh": "Abc", "tsn": "mno"}
    tables = {
        code: {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", *alphabet])}
        for code, alphabet in alphabets.items()
    }
    (directory / "vocab.json").write_text(json.dumps(tables))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(directory / "vocab.json"), target_lang="eng")
    transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(directory)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(
        vocab_size=8,
        conv_dim=[8] * 7,
        adapter_attn_dim=4,
        do_stable_layer_norm=True,
        feat_extract_norm="layer",
        **sizes,
    )
    for seed, code in enumerate(alphabets):
        torch.manual_seed(seed)
        model = transformers.Wav2Vec2ForCTC(config)
        save_file(
            {name: weight.data for name, weight in model._get_adapters().items()},
            directory / f"adapter.{code}.safetensors",
        )
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whisper")
    special = [
        "<|endoftext|>",
        "<|startoftranscript|>",
        "<|en|>",
        "<|sw|>",
        "<|translate|>",
        "<|transcribe|>",
        "<|notimestamps|>",
    ]
    ids = {token: index for index, token in enumerate([*"abKm,", "Ġ", *special])}
    tokenizer = transformers.WhisperTokenizer(ids, [], pad_token=special[0], extra_special_tokens=special[1:])
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(directory)
    special_ids = {"pad_token_id": 6, "bos_token_id": 6, "eos_token_id": 6, "decoder_start_token_id": 7}
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(
            vocab_size=len(ids), d_model=16, init_std=0.5, begin_suppress_tokens=None, **sizes, **special_ids
        )
    )
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": 8, "<|sw|>": 9},
        task_to_id={"translate": 10, "transcribe": 11},
        no_timestamps_token_id=12,
        suppress_tokens=list(range(7, 13)),
        max_new_tokens=8,
        **special_ids,
    )
    model.save_pretrained(directory)
    return directory


def test_mms_loads_the_adapter_of_each_language_and_uses_the_same_text_rules(cli, mms, corpus, tmp_path):
    cli("eval", mms, corpus, "-o", tmp_path / "rows.jsonl")
    for scored in read_lines(tmp_path / "rows.jsonl"):
        code = scored["language"]
        processor = transformers.AutoProcessor.from_pretrained(mms, target_lang=code)
        model = transformers.Wav2Vec2ForCTC.from_pretrained(mms, target_lang=code)
        inputs = processor(load_audio(corpus / scored["id"]), sampling_rate=16_000, return_tensors="pt")
        assert scored["hypothesis"] == normalize(processor.decode(model(**inputs).logits[0].argmax(dim=1)), code) != ""
    cli("eval", mms, corpus, "--no-prefix", error="must be told the language")
    cli("eval", mms, corpus, "--chunk-ms", 320, error="no language prefix, streaming")


def test_whisper_is_conditioned_on_supported_languages(cli, whisper, corpus, monkeypatch):
    calls, generate = [], transformers.WhisperForConditionalGeneration.generate

    def record_generate(self, *arguments, **options):
        calls.append((options["language"], options["task"]))
        return generate(self, *arguments, **options)

    monkeypatch.setattr(transformers.WhisperForConditionalGeneration, "generate", record_generate)
    result = cli("eval", whisper, corpus, "--json")
    assert calls == [("sw", "transcribe"), (None, "transcribe")]
    assert "no language 'tsn'" in result.err
    assert (result.json()["rows"], result.json()["policy"]) == (6, "standard-3")


def test_baseline_uses_the_text_rules_of_the_compared_model(cli, train, mms, corpus):
    run = train("model.text_policy=informal", "stages=[{name: main, learning_rate: 1e-3, steps: 1, evaluations: 1}]")
    assert cli("eval", mms, corpus, "--against", run, "--json").json()["policy"] == "informal-3"


def test_text_model_is_rejected(cli, embedder, corpus):
    cli("eval", embedder, corpus, error="speech recogniser")


def test_against_accepts_a_model_or_its_output_file(cli, run, baseline_checkpoint, corpus, tmp_path):
    other_scores = cli("eval", baseline_checkpoint, corpus, "-o", tmp_path / "rows.jsonl", "--json").json()
    by_model, by_file = (
        cli("eval", run, corpus, "--against", other, "--json").json()
        for other in (baseline_checkpoint, tmp_path / "rows.jsonl")
    )
    assert by_model == by_file
    assert by_model["other"] == other_scores
    difference = by_model["difference"]
    assert difference["cer"] == pytest.approx(by_model["cer"] - other_scores["cer"], abs=1e-3)
    assert difference["better"] + difference["same"] + difference["worse"] == 6
    assert (
        cli("eval", run, corpus, "-l", "tsn", "--against", tmp_path / "rows.jsonl", "--json").json()["difference"][
            "rows"
        ]
        == 2
    )
    assert "this minus the other system" in cli("eval", run, corpus, "--against", baseline_checkpoint).out
    cli(
        "eval",
        run,
        corpus,
        "--against",
        tmp_path / "rows.jsonl",
        "--html",
        tmp_path / "rows.jsonl",
        error="one of the inputs",
    )


def test_paired_bootstrap_detects_a_difference_within_overlapping_intervals():
    errors = np.random.default_rng(0).integers(0, 19, 40)
    first, second = (
        [
            make_row("a " * 20, "b " * (count + extra) + "a " * (20 - count - extra), str(index))
            for index, count in enumerate(errors)
        ]
        for extra in (0, 1)
    )
    assert (
        Report.from_rows(first, "").pooled.compute_intervals()["wer"][1]
        > Report.from_rows(second, "").pooled.get_error_rates()["wer"]
    )
    comparison = Comparison.from_rows(first, second[::-1][1:])
    assert comparison.pooled.compute_intervals()["wer"] == [-5, -5]
    assert comparison.count_outcomes() == {"better": 39, "same": 0, "worse": 0}


def test_word_alignment_and_confusion_counts():
    rows = [
        make_row("habari ya leo sana", "ya reo sana tu"),
        make_row("leo", "reo"),
        make_row("[noise]", "eh"),
        make_row("ndiyo", ""),
    ]
    assert align_words(rows[0]) == [("habari", ""), ("ya", "ya"), ("leo", "reo"), ("sana", "sana"), ("", "tu")]
    confusions = count_confusions(rows)
    assert confusions["words"].most_common(1) == [(("leo", "reo"), 2)]
    assert confusions["words"].total() == sum(row.counts[0, 0] for row in rows)
    assert confusions["characters"]["l", "r"] == 2


def test_rows_are_grouped_by_speaker_duration_and_any_column():
    rows = [make_row("moja mbili", "moja" if index < 4 else "moja mbili") for index in range(16)]
    utterances = [
        Utterance(
            "",
            "",
            speaker="ab"[index >= 4],
            duration_s=1 + index,
            metadata={"age": 20 + index, "note": f"n{index}", "region": index % 2},
        )
        for index in range(16)
    ]
    tables = {name: [group[:3] for group in table] for name, table in score_groups(rows, utterances)}
    assert list(tables) == ["speaker", "duration", "age", "region"]
    assert tables["speaker"] == [("b", 12, 0), ("a", 4, 50)]
    assert tables["duration"] == [("under 2 s", 1, 50), ("2 to 5 s", 3, 50), ("5 to 10 s", 5, 0), ("10 to 20 s", 7, 0)]
    assert tables["age"][0] == ("under 24", 4, 50)


def test_html_report_has_every_section_and_escapes_user_text(cli, run, baseline_checkpoint, own_corpus, tmp_path):
    markup = "<script>alert(1)</script>{{7*7}}"
    rows = [
        row | {"speaker": markup, markup: markup, "id": f"{markup}{index}"}
        for index, row in enumerate(read_lines(own_corpus / "test.jsonl"))
    ]
    write_lines(own_corpus / "test.jsonl", rows)
    model = shutil.copytree(run, tmp_path / "<i>")
    cli(
        "eval",
        model,
        own_corpus,
        "--no-prefix",
        "--against",
        baseline_checkpoint,
        "--html",
        tmp_path / "page.html",
        "-o",
        tmp_path / "rows.jsonl",
    )
    cli(
        "score",
        own_corpus,
        tmp_path / "rows.jsonl",
        "--against",
        tmp_path / "rows.jsonl",
        "--html",
        tmp_path / "score.html",
    )
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    for part in (
        "Difference from the other system",
        "<th>duration</th>",
        "Common confusions",
        "<del>",
        "&lt;script&gt;alert(1)&lt;/script&gt;{{7*7}}",
    ):
        assert part in page
    assert not re.search(r"<script|<i>|https?:", page + (tmp_path / "score.html").read_text(encoding="utf-8"))
