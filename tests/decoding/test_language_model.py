import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import load_speech, read_lines
from hypothesis import given
from hypothesis import strategies as st
from tones import LateToneModel, build_tone_recognizer

from dondo import DondoError, Recognizer, normalize
from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.language_model import FusionWeights, LanguageModel
from dondo.decoding.decoder import CtcDecoder
from dondo.decoding.forced_alignment import forced_align
from dondo.decoding.ngrams import generate_arpa_lines
from dondo.text.vocabulary import Vocabulary
from dondo.workflows import build_lm

INFO = ModelInfo(Vocabulary(("|", *"abdmnoↄ", "[UNK]", "[PAD]", "ɔ", "<s>"), special_tokens=frozenset({"<s>"})))


def build_language_model(path, sentences, **options):
    model = LanguageModel(path, **options)
    model.write(generate_arpa_lines(sentences, 3))
    return model


def build_log_probs(*parts):
    """Each part lists a frame's tokens, of which the first is slightly more probable. `_` is the blank."""
    probabilities = np.full((len(parts), len(INFO.vocabulary.tokens)), 1e-6)
    for row, part in zip(probabilities, parts, strict=True):
        row[[INFO.vocabulary.ids.get(token, INFO.vocabulary.blank_id) for token in part]] = [0.6, 0.4][: len(part)]
    return np.log(probabilities / probabilities.sum(axis=1, keepdims=True)).astype(np.float32)


def decode_words(decoder, *parts):
    return [
        (word.text, word.start_s, word.end_s) for word in decoder.decode_words(build_log_probs(*parts), None, 10, 99)
    ]


@given(st.lists(st.lists(st.sampled_from("abcdé"), min_size=1, max_size=7), min_size=1, max_size=30), st.integers(2, 5))
def test_ngram_probabilities_sum_to_one_in_every_context(sentences, order):
    cells = [
        line.rstrip("\n").split("\t") for line in generate_arpa_lines(map(" ".join, sentences), order) if "\t" in line
    ]
    table = {tuple(gram.split()): (float(value), float(rest[0]) if rest else 0.0) for value, gram, *rest in cells}

    def log10(gram):
        return table[gram][0] if gram in table else table.get(gram[:-1], (0, 0))[1] + log10(gram[1:])

    words = [gram for gram in table if len(gram) == 1]
    for context in [(), ("<unk>",), *(gram for gram in table if len(gram) < order)]:
        assert sum(10 ** log10(context + word) for word in words) == pytest.approx(1, abs=1e-3)


def test_unigram_probability_follows_kneser_ney_continuation_counts():
    lines = generate_arpa_lines(["dar salaam"] * 9 + [f"{word} na" for word in "abcd"], 2)
    unigrams = {cells[1]: float(cells[0]) for line in lines if len(cells := line.split("\t")) == 3}
    assert unigrams["na"] > unigrams["salaam"] > unigrams["<unk>"]


@given(st.integers(0, 999), st.lists(st.integers(1, 2), max_size=4), st.integers(1, 5))
def test_forced_alignment_matches_exhaustive_search(seed, labels, length):
    log_probs = np.random.default_rng(seed).normal(size=(length, 3))
    paths = [
        path
        for path in itertools.product(range(3), repeat=length)
        if [k for k, _ in itertools.groupby(path) if k] == labels
    ]
    actual = forced_align(log_probs, labels, 0)
    expected = max(paths, key=lambda path: log_probs[range(length), path].sum(), default=None)
    assert (actual if actual is None else tuple(actual)) == expected


def test_shallow_fusion_resolves_ambiguity_and_keeps_timestamps_and_doubled_characters(tmp_path, capfd):
    frame_tokens = ("_", "m", "a", "_", "a", "|", "db", "a", "b", "a", "_")
    decoder = CtcDecoder(INFO, 0.04, [build_language_model(tmp_path / "lm.arpa", ["maa baba", "maa", "dada"])])
    assert decode_words(CtcDecoder(INFO, 0.04), *frame_tokens) == [("maa", 10.04, 10.2), ("daba", 10.24, 10.4)]
    assert decode_words(decoder, *frame_tokens) == [("maa", 10.04, 10.2), ("baba", 10.24, 10.4)]
    assert [
        word.confidence for word in decoder.decode_words(build_log_probs(*frame_tokens), None, 0, 9)
    ] == pytest.approx([1, 0.4], abs=1e-3)
    assert decode_words(decoder, "_m", "_a", "_", "_a") == []
    assert capfd.readouterr().err == ""


def test_homoglyph_label_is_merged_with_its_normalised_character(tmp_path):
    decoder = CtcDecoder(INFO, 0.04, [build_language_model(tmp_path / "lm.arpa", ["nɔ"] * 5)])
    assert decode_words(decoder, "n", "oↄ")[0][0] == "nɔ"


def test_hotwords_are_normalised_and_boosted_without_false_insertions():
    greedy = CtcDecoder(INFO, 0.04)
    decoder = greedy.with_hotwords(["Bob", "Ana Mona!"])
    assert [decode_words(candidate, "nm", "o", "n", "a")[0][0] for candidate in (greedy, decoder, greedy)] == [
        "nona",
        "mona",
        "nona",
    ]
    assert decode_words(decoder, "d", "a")[0][0] == "da"
    for word in ("Zoe", "!"):
        with pytest.raises(DondoError, match=f"cannot spell the hotword '{word}'"):
            greedy.with_hotwords([word]).prepare(None)


@pytest.mark.parametrize("packet_count", [1, 50])
def test_stream_finals_use_beam_search_and_release_their_frames(tmp_path, packet_count):
    model = build_language_model(tmp_path / "lm.arpa", ["ab cd", "dab"] * 9, weights=FusionWeights(1, 4, -9))
    samples = LateToneModel.synthesize(0.3, "abcd", 20, "dab", 0.7, "dab", 20)
    streams = [build_tone_recognizer(models).stream() for models in ([], [model])]
    for packet in np.array_split(samples, packet_count):
        for stream in streams:
            stream.accept(packet)
        assert streams[1].stable_words == 0
    assert len(streams[1]._beam_buffer) < 30
    assert [[final.text for final in stream.finals] for stream in streams] == [
        ["abcd", "dab dab"],
        ["ab cd", "dab dab"],
    ]
    assert streams[0].finals[1] == streams[1].finals[1]
    assert streams[1].finish().text == "ab cd dab dab"


def test_held_out_sentence_matching():
    held_out = build_lm.HeldOutSentences(["one two three four five", "yes sir"])
    assert all(line in held_out for line in ("yes sir", "so one two three four five ends", "two three four five"))
    assert not any(line in held_out for line in ("yes sir we can", "two three", "one two three four fives"))


@pytest.fixture
def run_copy(run, tmp_path, monkeypatch):
    monkeypatch.setattr(build_lm, "WEIGHT_GRID", {"beta": (0.0, 4.0)})
    return shutil.copytree(run, tmp_path / "run")


def test_lm_command_applies_the_text_policy_and_excludes_dev_and_test(cli, run_copy, corpus, tmp_path):
    held_out_rows = [read_lines(corpus / f"{split}.jsonl")[0] for split in ("dev", "test")]
    text = tmp_path / "text.txt"
    text.write_text(
        "\n".join(["Habari, [pause] ZAKO!", "", *(row["text"].upper() for row in held_out_rows)]), "utf-8-sig"
    )
    report = cli("lm", text, "--model", run_copy, "-l", "Swahili", "-o", tmp_path / "lm.arpa", "--json").json()
    assert (report["sentences"], report["left_out"], report["language"]) == (1, 2, "swh")
    assert report["dev_rows"] == sum(row["language"] == "swh" for row in read_lines(corpus / "dev.jsonl"))
    model = LanguageModel.from_file(tmp_path / "lm.arpa")
    assert (model.read_unigrams(), model.weights._asdict()) == (
        ["<unk>", "<s>", "</s>", "habari", "zako"],
        report["weights"],
    )


def test_lm_command_uses_only_the_train_split_of_a_corpus(cli, corpus, tmp_path):
    cli("lm", corpus, "-l", "swh", "-o", tmp_path / "lm.arpa")
    texts = [row["text"] for row in read_lines(corpus / "train.jsonl") if row["language"] == "swh"]
    assert set(LanguageModel.from_file(tmp_path / "lm.arpa").read_unigrams()[3:]) == set(
        normalize(" ".join(texts)).split()
    )
    cli("lm", corpus / "test.jsonl", "-o", tmp_path / "test.arpa", error="only dev and test sentences")


def test_tuning_finds_fusion_weights_that_minimise_dev_wer(tmp_path):
    from benchmarks.recordings import write_audio
    from dondo.data.utterance import Utterance

    row = Utterance("1", str(write_audio(tmp_path / "a.wav", LateToneModel.synthesize(0.3, "abcd", 0.3))), "ab cd")
    model = build_language_model(tmp_path / "lm.arpa", ["ab cd"] * 9, weights=FusionWeights(0.01, 0, -7))
    tuning = build_lm.tune_weights(build_tone_recognizer(), model, [row])
    assert (tuning.greedy_wer, tuning.wer) == (100, 0)
    assert tuning.weights != model.weights


def test_stored_language_model_is_used_for_its_language_unless_disabled(
    cli, baseline_checkpoint, corpus, tmp_path, monkeypatch
):
    directory = shutil.copytree(baseline_checkpoint, tmp_path / "model")
    (tmp_path / "text.txt").write_text("ba ka\nmi nu\n" * 9)
    assert "none were left out" in cli("lm", tmp_path / "text.txt", "--model", directory, "-l", "swh", "--store").err
    stored, without_lm = (Recognizer.from_pretrained(directory, lm=lm) for lm in (True, False))
    assert stored.transcribe(load_speech(3), "swh").text != without_lm.transcribe(load_speech(3), "swh").text
    assert stored.transcribe(load_speech(3), "luo") == without_lm.transcribe(load_speech(3), "luo")
    assert list(cli("eval", directory, corpus / "dev.jsonl", "--json").json()["decoding"]["language_models"]) == ["swh"]
    assert "decoding" not in cli("eval", directory, corpus / "dev.jsonl", "--json", "--no-lm").json()

    before = (directory / "lm-swh.arpa").read_bytes()
    monkeypatch.setattr(
        build_lm, "tune_weights", lambda *_: build_lm.TuningResult(FusionWeights(1, 1, 1), 5, greedy_wer=20, wer=30)
    )
    cli("lm", corpus, "--model", directory, "-l", "swh", "--store", error="so it was not stored")
    assert (directory / "lm-swh.arpa").read_bytes() == before


def test_invalid_language_model_raises_a_specific_error(cli, run, corpus, tmp_path):
    valid = build_language_model(tmp_path / "valid.arpa", ["na wa"], language="swh")
    replace(valid, language="kik").copy_to(tmp_path / "kik.arpa")
    valid.copy_to(tmp_path / "again.arpa")
    (tmp_path / "cut.arpa").write_bytes(valid.path.read_bytes()[:-40])
    (tmp_path / "text.arpa").write_text("na wa")
    cases = {
        "Cannot read the language model": ["gone.arpa"],
        "is for 'kik'": ["kik.arpa"],
        "for the same language": ["valid.arpa", "again.arpa"],
        "Cannot load the language model": ["cut.arpa"],
        "not ARPA text": ["text.arpa"],
    }
    for message, names in cases.items():
        files = [f"--lm={tmp_path / name}" for name in names]
        cli("transcribe", run, corpus / "audio" / "test-0.wav", "-l", "swh", *files, error=message)
    cli("lm", corpus, "--model", run, "-o", tmp_path / "lm.arpa", error="for one language")
