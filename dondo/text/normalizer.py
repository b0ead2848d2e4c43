"""Text normalization for training and scoring: no markers, one form per letter, by default no case or punctuation."""

import string
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from dondo.text.languages import resolve_language_code
from dondo.text.punctuation import join_words
from dondo.text.repair import repair_encoding

UNFORMATTED_KEY = "unformatted"  # In a policy table: the name and version of `TextRules.unformatted`.
_FORMATTING_KEYS = ("keep_case", "punctuation", UNFORMATTED_KEY)
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("’‘‛ʼʻʹ\u0374ꞌꞋ`´′＇", "'")
    | dict.fromkeys("‐‑", "-")
    | {"\u200b": " "}
    | {
        chr(code): unicodedata.normalize("NFKC", chr(code))
        for code in (*range(0xFB00, 0xFB07), *range(0xFF21, 0xFF3B), *range(0xFF41, 0xFF5B))
    }
)
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}]")
# An apostrophe detached from its word (wang ' ma), or typed as a double quote inside one (ng"ombe).
_DETACHED_APOSTROPHE = regex.compile(r"""(?<![\p{L}\p{M}])([\p{L}\p{M}]++)(?: '(?![\p{L}\p{N}])|"(?=\p{L}))""")
_SKIP_PARENTHESIZED = r"\([^()]*\)(?!\p{L})(*SKIP)(*FAIL)|"  # A matched closing parenthesis is not a letter substitute.


def _normalize_nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _clean_characters(text: str) -> str:
    return _normalize_nfc(_INVISIBLE.sub("", text.translate(_TYPOGRAPHY)))


def _invert_folds(folds: dict[str, str], keep_case: bool) -> dict[str, str]:
    """Map each variant in `folds` to its letter and, with `keep_case`, the variant's capital to the letter's."""
    letters = {variant: letter for letter, variants in folds.items() for variant in variants}
    capitals = {
        variant.upper(): letter.upper()
        for variant, letter in letters.items()
        if keep_case and variant.upper().lower() == variant
    }
    return capitals | letters


def _compile_word_pattern(tone_letters: str) -> "regex.Pattern[str]":
    """Match a word, including internal apostrophes and hyphens, and the separators inside a number."""
    tones = regex.escape(tone_letters)
    unit = rf"{f'[{tones}]*+' if tones else ''}[\p{{L}}\p{{N}}][\p{{L}}\p{{N}}\p{{M}}{tones}]*"
    unit = rf"(?<![{tones}]){unit}" if tones else unit  # Avoids retrying at each position of a run.
    return regex.compile(rf"('?)({unit}(?:(?:'-|-'|['-]|(?<=\d)[.,:](?=\d)){unit})*)('?)")


class Orthography:
    """The normalization rules of one language: a policy's `shared` section, overridden by the language's."""

    def __init__(self, shared: dict[str, Any], overrides: dict[str, Any], keep_case: bool, punctuation: str) -> None:
        rules, self.punctuation = shared | overrides, punctuation
        self.folds = {
            ord(homoglyph): letter
            for folds in (shared.get("folds", {}), overrides.get("folds", {}))
            for homoglyph, letter in _invert_folds(folds, keep_case).items()
        }
        self.substitutes = _invert_folds(rules.get("typed", {}), keep_case)
        substitute = f"[{regex.escape(''.join(self.substitutes))}]" if self.substitutes else "(*FAIL)"
        self.substitute_pattern = regex.compile(
            rf"{_SKIP_PARENTHESIZED}(?<=[\p{{L}}\p{{M}}]){substitute}++(?!\d)|(?<!\d){substitute}++(?=\p{{L}})"
        )
        self.folds_substitutes = rules.get("fold_typed", False)
        self.apostrophe_ends = regex.compile(rules.get("apostrophe_ends", ""))
        self.apostrophe_starts = regex.compile(rules.get("apostrophe_starts", ""))
        self.alphabet = {*string.ascii_lowercase, *rules["letters"]} if "letters" in rules else None
        self.marks = dict.fromkeys(map(ord, rules.get("marks", "")))
        self.exclude = {reason: regex.compile(rule, regex.I) for reason, rule in rules.get("exclude", {}).items()}
        self.min_words = rules.get("min_words", 0)
        self.word_pattern = _compile_word_pattern(rules.get("tone_letters", ""))
        self.compatibility_forms = regex.compile(rules.get("compatibility_forms") or "(*FAIL)")
        replacements = shared.get("replacements", {}) | overrides.get("replacements", {})
        flags = regex.I if keep_case else 0  # A policy's patterns are written for lowercase text.
        self.replacements = [(regex.compile(pattern, flags), text) for pattern, text in replacements.items()]
        self._fold_case = str.lower if keep_case else str

    def replace_forms(self, text: str) -> str:
        """Apply the policy's `compatibility_forms` and `replacements`."""
        original = text
        if not text.isascii():
            text = self.compatibility_forms.sub(lambda form: unicodedata.normalize("NFKC", form[0]), text)
        for pattern, replacement in self.replacements:
            text = pattern.sub(replacement.replace("\\", "\\\\"), text)
        return text if text == original else _normalize_nfc(text)

    def normalize_words(self, text: str) -> str:
        """Fold letters, and remove all marks but `self.punctuation`. `text` is cleaned and has no markers."""
        text = self.replace_forms(text)
        if self.folds_substitutes:
            text = _normalize_nfc(
                self.substitute_pattern.sub(lambda run: "".join(map(self.substitutes.__getitem__, run[0])), text)
            )
        # A folded letter may compose with the next mark into a character that folds again.
        while (folded := _normalize_nfc(text.translate(self.folds))) != text:
            text = folded
        if " '" in text or '"' in text:
            text = _DETACHED_APOSTROPHE.sub(self._reattach_apostrophe, text)
        words = [
            (opening and "'" * bool(self.apostrophe_starts.fullmatch(self._fold_case(word))))
            + word
            + (closing and "'" * bool(self.apostrophe_ends.fullmatch(self._fold_case(word))))
            for opening, word, closing in self.word_pattern.findall(text)
        ]
        if not self.punctuation:
            return " ".join(words)
        return join_words(words, self.word_pattern.split(text)[:: self.word_pattern.groups + 1], self.punctuation)

    def _reattach_apostrophe(self, match: "regex.Match[str]") -> str:
        return f"{match[1]}'" if self.apostrophe_ends.fullmatch(self._fold_case(match[1])) else match[0]

    def is_outside_alphabet(self, character: str) -> bool:
        """Whether a letter or combining mark is outside the language's alphabet. False if that is unknown."""
        if self.alphabet is None or character in self.alphabet or unicodedata.category(character)[0] not in "LM":
            return False
        return not self.alphabet.issuperset(
            _normalize_nfc(unicodedata.normalize("NFD", self._fold_case(character)).translate(self.marks))
        )


@dataclass(frozen=True)
class TextRules:
    """A named, versioned policy, in the form of `policies/standard.yaml`."""

    table: dict[str, Any]

    @property
    def policy(self) -> str:
        return f"{self.table['name']}-{self.table['version']}"

    @property
    def keeps_case(self) -> bool:
        return self.table.get("keep_case", False)

    @property
    def punctuation(self) -> str:
        """The punctuation marks that are kept."""
        return self.table.get("punctuation", "")

    @property
    def keeps_formatting(self) -> bool:
        """Whether normalized text has capitals or punctuation."""
        return self.keeps_case or bool(self.punctuation)

    @cached_property
    def unformatted(self) -> "TextRules":
        """These rules without capitals and punctuation, such as `standard` for `cased`. Both give the same words."""
        if not self.keeps_formatting:
            return self
        table = {key: value for key, value in self.table.items() if key not in _FORMATTING_KEYS}
        return TextRules(table | self.table[UNFORMATTED_KEY])

    def normalize(self, text: str, language: str | None = None) -> str:
        """Return the normalized text. Without a known `language`, only the shared rules apply."""
        orthography, repaired = self.get_orthography(language), self.repair_encoding(text)
        while True:
            cleaned = _clean_characters(repaired if self.keeps_case else repaired.lower())
            normalized = orthography.normalize_words(self.marker_pattern.sub(" ", cleaned))
            # Lowercasing, composition and removed characters can form a new mojibake sequence.
            if (repaired := self.repair_encoding(normalized)) == normalized:
                return normalized

    def repair_encoding(self, text: str) -> str:
        """Repair mojibake, except for the sequences that this policy lists under `not_mojibake`."""
        return repair_encoding(text, self.table.get("not_mojibake", ()))

    def clean_text(self, text: str) -> str:
        """Apply the language-independent steps, and lowercase under any policy. Mojibake is repaired first."""
        return _clean_characters(self.repair_encoding(text).lower())

    def find_exclusion_reason(self, text: str, normalized: str, language: str) -> str | None:
        """Return why this policy excludes a row from training and scoring, or None."""
        orthography = self.get_orthography(language)
        for reason, pattern in orthography.exclude.items():
            if pattern.search(text):
                return f"{self.policy}: {reason}"
        if orthography.min_words and len(normalized.split()) < orthography.min_words:
            return f"{self.policy}: under {orthography.min_words} words"
        return None

    def get_orthography(self, language: str | None) -> Orthography:
        """Return the rules of `language`, or the shared rules if the policy does not list it."""
        return self._orthographies.get(language and resolve_language_code(language), self._orthographies[None])

    @cached_property
    def marker_pattern(self) -> "regex.Pattern[str]":
        """Match any <tag>, but only listed markers in other brackets, which may also enclose spoken words."""
        names = "|".join("[ _-]".join(map(regex.escape, marker.split())) for marker in self.table["markers"])
        known = rf"\s*+/?(?:{names})\s*+"
        return regex.compile(rf"\({known}\)|\[{known}\]|<{known}>|</?[a-z_]+ ?/?>", regex.I if self.keeps_case else 0)

    @cached_property
    def _orthographies(self) -> dict[str | None, Orthography]:
        languages = {None: {}, **self.table["languages"]}
        return {
            name and resolve_language_code(name): Orthography(
                self.table["shared"], overrides, self.keeps_case, self.punctuation
            )
            for name, overrides in languages.items()
        }
