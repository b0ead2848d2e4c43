"""Language codes, names and the prefix ids that DONDO models use."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

from dondo.errors import DondoError

UNDETERMINED = "und"

# In the order of DONDO's prefix ids. Each entry is the code, followed by its aliases.
_DONDO_LANGUAGES = (
    ("ada", "adangme", "dangme"),
    ("atw", "akuapem twi"),
    ("twi", "asante twi", "tw"),
    ("dag", "dagbani"),
    ("dga", "dagaare"),
    ("ewe", "ee"),
    ("en", "english", "african english", "eng"),
    ("fat", "fante"),
    ("fra", "french", "fr"),
    ("gaa", "ga"),
    ("gjn", "gonja"),
    ("gur", "gurene", "frafra"),
    ("hau", "hausa", "ha"),
    ("ibo", "igbo", "ig"),
    ("xsm", "kasem"),
    ("kik", "kikuyu", "gikuyu", "ki"),
    ("xon", "konkomba likpakpaanl", "likpakpaanl"),
    ("lxn", "konkomba likoonli", "likoonli"),
    ("kri", "krio"),
    ("kus", "kusaal"),
    ("luo", "dholuo"),
    ("maw", "mampruli"),
    ("men", "mende"),
    ("mer", "meru", "kimeru"),
    ("nzi", "nzema"),
    ("pcm", "nigerian pidgin"),
    ("sna", "shona", "sn"),
    ("swh", "swahili", "kiswahili", "swa", "sw"),
    ("tem", "temne"),
    ("wlx", "wali"),
    ("wol", "wolof", "wo"),
    ("yor", "yoruba", "yo"),
)
_OTHER_LANGUAGES = (
    ("kln", "kalenjin"),
    ("amh", "amharic", "am"),
    ("tsn", "setswana", "tswana", "tn"),
    # Common names that ISO 639-3 does not list.
    ("lug", "luganda"),
    ("run", "kirundi"),
    ("sot", "sesotho"),
    ("xho", "isixhosa"),
    ("zul", "isizulu"),
)
_CODES_BY_ALIAS = {name: names[0] for names in _DONDO_LANGUAGES + _OTHER_LANGUAGES for name in names}
_NAME_OVERRIDES = {"ewe": "Ewe"}
_ISO_OVERRIDES = {"atw": "twi", "lxn": "xon", UNDETERMINED: None}  # DONDO's codes for dialects are not ISO's.

DONDO_IDS = {names[0]: index for index, names in enumerate(_DONDO_LANGUAGES)}
MAX_LANGUAGE_COUNT = 160  # An id is the index of the one-hot value in a feature frame.


def get_language_name(code: str) -> str:
    """Return the English name, or `code` if it is unknown."""
    names = next((names for names in _DONDO_LANGUAGES + _OTHER_LANGUAGES if names[0] == code), None)
    return _NAME_OVERRIDES.get(code, names[1].title()) if names else _load_iso_639().names.get(code, code)


def get_iso_code(code: str) -> str | None:
    """Return the ISO 639 code for a canonical `code`, or None if the language has none."""
    return _ISO_OVERRIDES.get(code, code if is_known_language(code) or code in _load_iso_639().by_code else None)


def is_known_language(name: str) -> bool:
    """Whether `name` is a code or alias in dondo's own table. ISO 639 is not searched."""
    return name.lower() in _CODES_BY_ALIAS


@lru_cache(maxsize=1024)
def resolve_language_code(name: str) -> str:
    """Return the canonical code for a language code, name or locale: DONDO's code, or else that of ISO 639-3.

    An unknown language keeps its name, in lower case.

    Raises:
        DondoError: `name` is not a well-formed code or name.
    """
    key = " ".join(unicodedata.normalize("NFKC", name).lower().split())
    unaccented = _remove_accents(key)
    locale = re.fullmatch(r"([a-z]{2,3})(?:[-_](?:latn|arab|ethi|tfng|nkoo))?(?:[-_][a-z]{2})?", key)
    if key == UNDETERMINED:
        return key
    if code := _CODES_BY_ALIAS.get(locale[1] if locale else unaccented) or _find_iso_code(
        name, unaccented, locale and locale[1]
    ):
        return _CODES_BY_ALIAS.get(code, code)
    if not re.fullmatch(r"\w[\w '-]{0,39}", unaccented):
        raise DondoError(f"{name!r} is not a language code or name. Use one such as 'kik' or 'Swahili'.")
    return key


def _remove_accents(text: str) -> str:
    return "".join(part for part in unicodedata.normalize("NFD", text) if not unicodedata.combining(part))


class _Iso639(NamedTuple):
    by_code: dict[str, str]  # From any part of the standard to part 3
    by_name: dict[str, str]
    names: dict[str, str]


@cache
def _load_iso_639() -> _Iso639:
    from iso639 import iter_langs

    languages = [language for language in iter_langs() if language.pt3]
    by_code = {code: each.pt3 for each in languages for code in (each.pt1, each.pt2b, each.pt3) if code}
    codes_by_other_name = defaultdict(set)
    for language in languages:
        for name in language.other_names():
            codes_by_other_name[_remove_accents(name.lower())].add(language.pt3)
    by_name = {name: codes.pop() for name, codes in codes_by_other_name.items() if len(codes) == 1}
    by_name |= {_remove_accents(language.name.lower()): language.pt3 for language in languages}
    return _Iso639(by_code, by_name, {language.pt3: language.name for language in languages})


def _find_iso_code(raw_name: str, name: str, code: str | None) -> str | None:
    """If a name is also another language's code, the case decides: `Dan` is `dnj`, and `dan` is Danish."""
    standard = _load_iso_639()
    by_name, by_code = standard.by_name.get(name), standard.by_code.get(code or "")
    return (by_name or by_code) if raw_name.strip().istitle() else (by_code or by_name)


def assign_language_ids(codes: Iterable[str], existing_ids: Mapping[str, int]) -> dict[str, int]:
    """Return `existing_ids` extended with `codes`. DONDO's languages get DONDO's ids, and others get ids from 32.

    Raises:
        DondoError: The languages need more than `MAX_LANGUAGE_COUNT` ids.
    """
    ids = dict(existing_ids)
    for code in sorted(set(codes) - set(ids)):
        ids[code] = DONDO_IDS.get(code, max([len(DONDO_IDS) - 1, *ids.values()]) + 1)
        if ids[code] >= MAX_LANGUAGE_COUNT:
            raise DondoError(
                f"A model supports at most {MAX_LANGUAGE_COUNT - len(DONDO_IDS)} languages beyond DONDO's. "
                "Check the language column, or choose fewer with data.languages."
            )
    return ids
