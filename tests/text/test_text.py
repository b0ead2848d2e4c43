import unicodedata

import pytest
from helpers import run_python
from hypothesis import given, settings
from hypothesis import strategies as st

from dondo import DondoError, normalize
from dondo.text.languages import DONDO_IDS, assign_language_ids, resolve_language_code
from dondo.text.normalizer import TextRules
from dondo.text.policy import BUILT_IN_POLICIES, load_policy
from dondo.text.vocabulary import Vocabulary, count_required_frames

LANGUAGES = [None, "zzz", *DONDO_IDS, "kln"]


def make_mojibake(text):
    return "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in text.encode())


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("kik", "Ũtukũ, nĩ KŨRAURA!", "ũtukũ nĩ kũraura"),
        ("kik", unicodedata.normalize("NFD", "Irĩma rĩraya"), "irĩma rĩraya"),
        ("kik", make_mojibake("Ĩno nĩ mbũri"), "ĩno nĩ mbũri"),
        ("kik", "mbũri " + make_mojibake("ĩrĩa"), "mbũri ĩrĩa"),
        ("kik", make_mojibake(make_mojibake("mbũri yakwa")), "mbũri yakwa"),
        ("Kikuyu", "Mbūri îrïa njŭrű", "mbũri ĩrĩa njũrũ"),
        ("kik", "rũũĩ-inĩ - haha", "rũũĩ-inĩ haha"),
        ("twi", "ɛnnɛ " + make_mojibake("Wɔ hɔ"), "ɛnnɛ wɔ hɔ"),
        ("twi", "“" + make_mojibake("ɔno") + " ara”", "ɔno ara"),
        ("fra", "la lettre “É”", "la lettre é"),
        ("yor", "ilé " + make_mojibake("ọba"), "ilé ọba"),
        ("fra", "“CAFÉ” brûlé, maïs d’été…", "café brûlé maïs d'été"),
        ("luo", "‘Wang’ chieng’ ler’", "wang' chieng' ler"),
        ("kln", "kiy(PAUSE)ne [long pause] <laugh> (p) eng` yu", "kiy ne eng' yu"),
        ("swh", "gari (jipya) [la baba] [KWS] [long_pause]", "gari jipya la baba kws"),
        ("luo", "chieng ' ler, ' ber '", "chieng' ler ber"),
        ("swh", 'ng"ombe "wake"ni', "ng'ombe wake ni"),
        ("swh", "\ufeffka\u00adribu\u200btena\u00a0ra\ufb01ki\n", "karibu tena rafiki"),
        ("swh", "Shilingi 1,500.50, saa 7:30.", "shilingi 1,500.50 saa 7:30"),
        ("en", "'Keep going', the boys' coach didn't say", "keep going the boys coach didn't say"),
        ("hau", "‘Ƴaƴa’ da ʼyar Ɓarawo", "ƴaƴa da 'yar ɓarawo"),
        ("dag", "B’ chaŋ daa", "b' chaŋ daa"),
        ("maw", "Kↄŋ sεε ɡa", "kɔŋ sɛɛ ga"),
        ("ewe", "Éƒe agbalẽ", "éƒe agbalẽ"),
        ("ewe", "Èƒo nu", "èƒo nu"),
        ("ewe", "Éƒe " + make_mojibake("xɔ̃"), "éƒe xɔ̃"),
        ("ewe", make_mojibake("Éƒe xɔ̃"), "éƒe xɔ̃"),
        ("ewe", "Ƀe " + make_mojibake("xɔ"), "ƀe xɔ"),
        ("ewe", "Đa Ðe ɔ̃ ɛ́", "ɖa ɖe ɔ̃ ɛ́"),
        ("yor", "E\u0329\u0300ko\u0301\u0329 s\u0329e", "ẹ̀kọ́ ṣe"),
        ("twi", "3y3 d3", "3y3 d3"),
        ("amh", "ውሃ፡ጠጣ።", "ውሃ ጠጣ"),
        ("unlisted-name", "Ŋ̀kpɔ́ ŭ!", "ŋ̀kpɔ́ ŭ"),
    ],
)
def test_normalize_gives_expected_text(language, text, expected):
    assert normalize(text, language) == unicodedata.normalize("NFC", expected)


EDGE_CASE_CHARACTERS = "\"ang'’`y -‐.,:3)([]<>pİÅ©ÄÉƒ”ɛεīÛ\u0301\u0303\u0304\u0323\u0329\u200d\u00ad"


@settings(max_examples=1500)
@given(st.text(EDGE_CASE_CHARACTERS) | st.text(), st.sampled_from(LANGUAGES), st.sampled_from(list(BUILT_IN_POLICIES)))
def test_normalize_is_idempotent(text, language, policy):
    rules = load_policy(policy)
    once = rules.normalize(text, language)
    assert rules.normalize(once, language) == once


@pytest.mark.parametrize("policy", ["standard", "cased"])
@pytest.mark.parametrize("text", ["À²¹", "à\u200d²¹", "a\u0300²¹", "A\u0303\u200dª", "a\u0374b"])
def test_normalize_is_idempotent_when_a_step_creates_input_for_an_earlier_one(text, policy):
    rules = load_policy(policy)
    once = rules.normalize(text)
    assert rules.normalize(once) == once


@given(st.data(), st.sampled_from([*DONDO_IDS, "kln"]))
def test_every_language_keeps_its_own_letters_and_marks(data, language):
    rules = load_policy().table["languages"][language]
    letter = st.builds(
        str.__add__, st.sampled_from("an" + rules["letters"]), st.sampled_from(["", *rules.get("marks", "")])
    )
    word = unicodedata.normalize("NFC", "".join(data.draw(st.lists(letter, min_size=1))))
    assert normalize(f"“{word.title()}”!", language) == word


def test_stored_policy_without_not_mojibake_keeps_its_normal_form():
    stored = TextRules({key: value for key, value in load_policy().table.items() if key != "not_mojibake"})
    assert (stored.normalize("Éƒe", "ewe"), load_policy("cased").normalize("Éƒe", "ewe")) == ("ƀe", "Éƒe")


def test_informal_policy_folds_ascii_substitutes():
    informal = load_policy("informal")
    assert informal.normalize("3y3 )d) (ampa) afe 2013, 3", "twi") == "ɛyɛ ɔdɔ ampa afe 2013 3"
    assert informal.normalize("mp3", "swh") == "mp3"


def test_the_strict_policy_excludes_kalenjin_rows_only():
    def find_exclusion_reason(text, language, policy="kenyan-strict"):
        return load_policy(policy).find_exclusion_reason(text, normalize(text), language)

    texts = ["ko ne (Long Pause) mi yu", "ko ne 3 yu", "ko [cs] ne"]
    reasons = ["a long pause", "a digit", "under 3 words"]
    assert [find_exclusion_reason(text, "kln") for text in texts] == [
        f"kenyan-strict-3: {reason}" for reason in reasons
    ]
    assert not find_exclusion_reason("ko ne mi", "kln")
    assert not any(
        find_exclusion_reason(text, "luo") or find_exclusion_reason(text, "kln", "standard") for text in texts
    )


def test_user_policy_extends_standard_policy(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("name: mine\nversion: 2\nmarkers: [Kicheko]\nlanguages:\n  Kikuyu: {folds: {ĩ: ỉ}}\n", "utf-8")
    rules = load_policy(str(path))
    assert (rules.policy, rules.normalize("nỉ (kicheko) nī [cs]", "kik")) == ("mine-2", "nĩ nĩ")
    assert normalize("nỉ", "kik") == "nỉ"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: mine\nversion: 1\nshared: {fold: {}}", "Did you mean 'folds'"),
        ("name: mine", "version"),
        ("name: mine\nversion: 1\nnot_mojibake: [ab]", "not the mojibake of one character"),
        ("name: standard\nversion: 1", "Rename it"),
        ("name: mine\nversion: 1\nshared: {folds: {a: b, b: a}}", "both to and from"),
        ("name: mine\nversion: 1\nshared: {apostrophe_ends: '('}", "not a regular expression"),
    ],
)
def test_invalid_policy_raises_descriptive_error(tmp_path, content, message):
    (tmp_path / "p.yaml").write_text(content)
    with pytest.raises(DondoError, match=message):
        load_policy(str(tmp_path / "p.yaml"))


def test_normalize_command_writes_one_line_per_input_line():
    command = ("-m", "dondo", "normalize", "--language", unicodedata.normalize("NFD", "Gĩkũyũ"))
    result = run_python(
        *command, input="\ufeffMbūri!\r\n\n[cs]\nNĩ", encoding="utf-8", env={"PYTHONIOENCODING": "cp1252"}
    )
    assert result.stdout == "mbũri\n\n\nnĩ\n"


def test_language_ids_match_dondo_and_new_ids_start_at_32():
    codes = [
        resolve_language_code(name)
        for name in ("Swahili", "KIK", "Dholuo", "Kalenjin", "dag", "dga", "Setswana", "yo_NG")
    ]
    ids = assign_language_ids(codes, {})
    assert ids == {"dag": 3, "dga": 4, "kik": 15, "kln": 32, "luo": 20, "swh": 27, "tsn": 33, "yor": 31}
    assert assign_language_ids(["aaa"], ids) == ids | {"aaa": 34}


def test_tokens_are_single_characters_and_keep_their_ids():
    old = Vocabulary().add_characters(["ng'ombe"])
    new = old.add_characters(["ɔ̃ a"])
    assert new.tokens[: len(old.tokens)] == old.tokens
    assert [new.tokens[label] for label in new.encode("ng' ɔ̃")] == ["n", "g", "'", "|", "ɔ", "\u0303"]
    assert count_required_frames("maa a") == 6
