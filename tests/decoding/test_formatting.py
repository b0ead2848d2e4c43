"""Capitals and punctuation in greedy decoding, beam search and language models."""

import json
import shutil

import numpy as np
import pytest
from helpers import write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.language_model import LanguageModel
from dondo.decoding.decoder import CtcDecoder
from dondo.decoding.greedy import GreedyDecoder
from dondo.decoding.ngrams import generate_arpa_lines
from dondo.text.policy import load_policy
from dondo.text.vocabulary import Vocabulary

RULES = load_policy("cased")
INFO = ModelInfo(Vocabulary().add_characters(['abdmnoABDMNO15.,?"']), rules=RULES)
FRAME_S, PAUSE_S = 0.1, 0.5


def build_log_probs(frames):
    """Each frame lists its tokens, of which the first is slightly more probable. `_` is the blank."""
    probabilities = np.full((len(frames), len(INFO.vocabulary.tokens)), 1e-6)
    for row, tokens in zip(probabilities, frames, strict=True):
        row[[INFO.vocabulary.ids.get(token, 0) for token in tokens]] = [0.6, 0.4][: len(tokens)]
    return np.log(probabilities / probabilities.sum(axis=1, keepdims=True)).astype(np.float32)


def decode_words(decoder, frames):
    return decoder.decode_words(build_log_probs(frames), None, 0, 99, PAUSE_S)


def decode_text(decoder, frames):
    return " ".join(word.text for word in decode_words(decoder, frames))


def decode_incrementally(frames):
    decoder = GreedyDecoder(INFO.vocabulary, FRAME_S, 0, PAUSE_S, RULES.punctuation)
    words = []
    for index, frame in enumerate(build_log_probs(frames)):
        pending_start_s = decoder.pending_start_s
        new_words = decoder.decode_frames(frame[None], 99, is_last=index == len(frames) - 1)
        assert all(word.start_s >= pending_start_s for word in new_words)
        words += new_words
    return words


@pytest.fixture(scope="module")
def lm_decoder(tmp_path_factory):
    model = LanguageModel(tmp_path_factory.mktemp("lm") / "lm.arpa")
    model.write(generate_arpa_lines(["mama baba", "baba mama", "mama", "ona"] * 3, 3))
    return CtcDecoder(INFO, FRAME_S, [model])


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ("Mama,,|ona_?", "Mama, ona?"),
        ("Mama_______.__Baba", "Mama. Baba"),
        ("mama.Baba", "mama. Baba"),
        ("mama|,|baba._._.", "mama, baba..."),
        ('"Mama,"|ona|"baba"', '"Mama," ona "baba"'),
        (".|mama", "mama"),
        ("__.__", ""),
    ],
)
def test_marks_attach_to_words_in_every_decoder(lm_decoder, frames, expected):
    words = decode_words(CtcDecoder(INFO, FRAME_S), frames)
    assert " ".join(word.text for word in words) == expected
    assert decode_incrementally(frames) == decode_words(lm_decoder, frames) == words


@settings(max_examples=60)
@given(st.text('aB.,"|_', min_size=1, max_size=10))
def test_incremental_decoding_equals_offline_decoding_within_the_timeout(frames):
    assert decode_incrementally(frames) == decode_words(CtcDecoder(INFO, FRAME_S), frames)


def test_late_mark_keeps_the_timestamps_and_is_dropped_after_the_incremental_timeout():
    frames = "mama" + "_" * 20 + "._"
    (word,) = decode_words(CtcDecoder(INFO, FRAME_S), frames)
    assert (word.text, word.start_s, word.end_s) == ("mama.", 0, 0.4)
    assert [word.text for word in decode_incrementally(frames)] == ["mama"]


def test_greedy_decoding_does_not_split_a_number():
    assert decode_text(CtcDecoder(INFO, FRAME_S), "1,,5|mama") == "1,5 mama"


@pytest.mark.parametrize(
    ("frames", "expected"),
    [(["1", "_", ",_", "_|", "5"], "1,5"), (["1", "_|", "._", "5"], "1.5"), ("1,|5", "1, 5"), ("a,5", "a, 5")],
)
def test_beam_search_splits_a_number_only_where_the_model_emits_a_space(frames, expected):
    assert decode_text(CtcDecoder(INFO, FRAME_S).with_hotwords(["mama"]), frames) == expected


def test_lowercase_language_model_corrects_a_capital_and_keeps_the_marks(lm_decoder):
    frames = [*"Mama,|", "DB", *"aba."]
    assert decode_text(CtcDecoder(INFO, FRAME_S), frames) == "Mama, Daba."
    assert decode_text(lm_decoder, frames) == "Mama, Baba."


def test_mark_is_dropped_inside_a_word_that_the_language_model_joins(lm_decoder):
    assert decode_text(lm_decoder, [*"ma", ",_", *"ma."]) == "mama."


@pytest.mark.parametrize(("hotword", "expected"), [("Mona!", '"Mona,'), ("mona", '"mona,'), ("Ana Mona", '"mona,')])
def test_hotword_is_boosted_in_any_case_and_a_single_word_keeps_its_capitals(hotword, expected):
    assert decode_text(CtcDecoder(INFO, FRAME_S).with_hotwords([hotword]), ['"', "nm", *"ona,"]) == expected


def test_language_model_of_a_cased_model_is_unformatted_and_excludes_test_sentences(cli, run, tmp_path):
    model = shutil.copytree(run / "model", tmp_path / "model")
    config = json.loads((model / "config.json").read_text("utf-8"))
    config["dondo"]["text_rules"] = RULES.table
    (model / "config.json").write_text(json.dumps(config))
    (tmp_path / "text.txt").write_text("Habari, Amina!\nasante sana\n")
    data = write_lines(tmp_path / "test.jsonl", [{"audio": "a.wav", "text": "Asante, sana.", "split": "test"}])
    cli("lm", tmp_path / "text.txt", "--model", model, "-l", "swh", "--data", data, "-o", tmp_path / "lm.arpa")
    language_model = LanguageModel.from_file(tmp_path / "lm.arpa")
    assert (language_model.policy, language_model.read_unigrams()[3:]) == ("standard-2", ["habari", "amina"])
