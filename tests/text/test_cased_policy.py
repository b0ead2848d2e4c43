"""The `cased` policy, which keeps capitals and punctuation."""

import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dondo import DondoError
from dondo.data.audio_info import AudioInfo
from dondo.data.checks import RowLimits, check_row
from dondo.data.utterance import Utterance
from dondo.text.normalizer import TextRules
from dondo.text.policy import load_policy
from dondo.text.vocabulary import Vocabulary

CASED, STANDARD = load_policy("cased"), load_policy()
FRAGMENTS = st.sampled_from([*"\"aNGY'’ -.,:3)(!?“”«…|εΕŪÐ\u0303", "ng", "NG", "[cs]", "(P)"])


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("kik", "Ūtukū, nÄ© KŨRAURA!", "Ũtukũ, nĩ KŨRAURA!"),
        ("ewe", "Ðe Εkpɔ ↄ?", "Ɖe Ɛkpɔ ɔ?"),
        ("swh", "Moja,mbili ; tatu .", "Moja, mbili; tatu."),
        ("swh", "[Noise], Neno (PAUSE), <Laugh> tena", "Neno, tena"),
        ("swh", 'Alisema:“Njoo…” kisha "nenda"', 'Alisema: "Njoo..." kisha "nenda"'),
        ("fra", "Il dit « Oui ! » et part", 'Il dit "Oui!" et part'),
        ("swh", "Gari (jipya) - ‘lake’ | 1,500.50.", "Gari jipya lake 1,500.50."),
        ("luo", 'CHIENG’, NG"ato', "CHIENG', NG'ato"),
        ("hau", "’Yan gida.", "'Yan gida."),
        ("naq", "!Nâ ge!", "ǃNâ ge!"),
        ("amh", "ውሃ፡ጠጣ።", "ውሃ ጠጣ።"),
        ("swh", "[noise] ... ?", ""),
    ],
)
def test_cased_policy_gives_expected_text(language, text, expected):
    assert CASED.normalize(text, language) == expected


@settings(max_examples=300)
@given(st.lists(FRAGMENTS, max_size=12).map("".join), st.sampled_from([None, "kik", "hau", "ewe", "dag", "naq"]))
def test_cased_text_has_the_words_of_the_standard_text(text, language):
    cased, standard = CASED.normalize(text, language), STANDARD.normalize(text, language)
    assert STANDARD.normalize(cased, language) == standard
    assert [word.strip(CASED.punctuation).lower() for word in cased.split()] == standard.split()


@pytest.mark.parametrize(
    ("name", "digest"), [("standard", "0bfa13232d36"), ("informal", "609c539fc485"), ("kenyan-strict", "4632283fa13a")]
)
def test_released_policy_tables_are_unchanged(name, digest):
    """Checkpoints store the table, and the index of a prepared corpus stores a hash of it."""
    assert hashlib.sha256(json.dumps(load_policy(name).table, sort_keys=True).encode()).hexdigest()[:12] == digest


def test_stored_copy_of_the_cased_policy_gives_the_standard_policy():
    assert TextRules(json.loads(json.dumps(CASED.table))).unformatted == STANDARD


@pytest.mark.parametrize(
    ("content", "expected", "unformatted_policy"),
    [
        ("extends: informal\nkeep_case: true", "Ɔdɔ yɛ jingle", "informal-3"),
        ("extends: cased\nkeep_case: false\npunctuation: '?'", "ɔdɔ y3 jingle?", "standard-3"),
        ("extends: cased\nmarkers: [jingle]", "Ɔdɔ, y3?", "mine-unformatted-1"),
    ],
)
def test_user_policy_chooses_case_and_punctuation(tmp_path, content, expected, unformatted_policy):
    (path := tmp_path / "mine.yaml").write_text(f"name: mine\nversion: 1\n{content}")
    rules = load_policy(str(path))
    assert (rules.normalize("Ɔdɔ, y3 [jingle]?", "twi"), rules.unformatted.policy) == (expected, unformatted_policy)


def test_policy_cannot_keep_the_word_delimiter(tmp_path):
    (path := tmp_path / "mine.yaml").write_text("name: mine\nversion: 1\npunctuation: '.|'")
    with pytest.raises(DondoError, match=r"punctuation: .*'\|' cannot be kept"):
        load_policy(str(path))


@pytest.mark.parametrize("text", ["Ũtukũ, NĨ!", "Mūndū [CS] ŊA", "Дом", "#NAME?", "?ria", "..."])
def test_audit_findings_do_not_depend_on_formatting(text):
    row, audio_info = Utterance("", "", text, "kik"), AudioInfo(error_kind="missing_audio")
    cased, standard = (check_row(row, audio_info, rules, RowLimits()).findings for rules in (CASED, STANDARD))
    assert cased.keys() == standard.keys()


def test_vocabulary_stops_lowercasing_when_trained_on_capitals():
    vocabulary = Vocabulary(do_lower_case=True).add_characters(["a"])
    assert vocabulary.do_lower_case
    assert vocabulary.add_characters(["Aa."]).token_texts[3:] == ("a", ".", "A")
