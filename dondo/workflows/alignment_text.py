"""The text side of `dondo align`: pairing text files with recordings, and splitting a text into words."""

import logging
import unicodedata
from collections import defaultdict
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import regex

from dondo.data.readers.audio_paths import AUDIO_SUFFIXES
from dondo.data.readers.sources import is_corpus_source
from dondo.data.readers.tables import TABLE_SUFFIXES
from dondo.data.utterance import ReadFailure, Utterance
from dondo.errors import DondoError
from dondo.files import read_text
from dondo.text.normalizer import TextRules

TEXT_SUFFIX = ".txt"
_MARKUP_SUFFIXES = {".srt", ".vtt", ".usfm", ".sfm", ".xml", ".html", ".rtf", ".textgrid", ".eaf", *TABLE_SUFFIXES}

_CLOSING = r"""(?:[\p{Pe}\p{Pf}"'\s]|\[[^\[\]]*\])*"""  # Closing quotes, brackets and markers.
_SENTENCE_END = regex.compile(rf"\p{{Sentence_Terminal}}{_CLOSING}$")
_CLAUSE_END = regex.compile(rf"[\p{{Terminal_Punctuation}}—–]{_CLOSING}$")
# Text in square brackets stays in one token, so that its segment gets the finding `unknown_marker`. A verse number or
# punctuation that has no space after it ends a token.
_TOKEN = regex.compile(
    r"((?:\[[^\[\]\n]{1,80}\]|\([\p{L} _-]{1,20}\)|\S)+?"
    r"(?:(?=\s|$)|(?<=[,;—–])(?=\p{L})|(?<=\p{Ll}\.)(?=\p{Lu})|(?<=(?<!\S)\d{1,3})(?=\p{Lu}\p{Ll})|(?<=\p{No})(?=\p{L})))"
    r"(\s*)"
)
_DIGIT = regex.compile(r"\p{N}")

log = logging.getLogger(__name__)


class Boundary(IntEnum):
    WORD = 0
    CLAUSE = 1
    SENTENCE = 2


class TextWord(NamedTuple):
    """A word as written, with the punctuation and markers after it."""

    raw: str
    normalized: str
    boundary: Boundary  # After the word.

    @property
    def is_number(self) -> bool:
        return bool(_DIGIT.search(self.normalized))


def split_words(text: str, rules: TextRules, language: str) -> list[TextWord]:
    """Split a text into the words that `rules` leave. A line break ends a sentence, unless the text is hard-wrapped."""
    tokens: list[list[str]] = []  # Each word, and the whitespace after it.
    prefix = ""
    for raw, space in _TOKEN.findall(rules.repair_encoding(text)):
        if rules.normalize(raw, language):
            tokens.append([prefix + raw, space])
            prefix = ""
        elif tokens:
            tokens[-1] = [f"{tokens[-1][0]} {raw}", tokens[-1][1] + space]
        else:
            prefix += f"{raw} "
    ends_line = ["\n" in space for raw, space in tokens if _SENTENCE_END.search(raw)]
    is_wrapped = 2 * sum(ends_line) < len(ends_line)
    words = []
    for raw, space in tokens:
        is_sentence_end = _SENTENCE_END.search(raw) or space.count("\n") > is_wrapped
        boundary = Boundary.SENTENCE if is_sentence_end else Boundary(bool(_CLAUSE_END.search(raw)))
        words.append(TextWord(raw, rules.normalize(raw, language), boundary))
    return words


def read_pairs(audio: Path, text: Path, language: str) -> list[Utterance]:
    """Return a row for each recording, with its whole text. A row's id is its path under `audio`, without the suffix.

    In directories, a recording pairs with the .txt file of the same relative path or, failing that, of the same name.
    The `audio` of a recording without text is a `ReadFailure`.

    Raises:
        DondoError: If a path is missing or of the wrong kind, a text is not UTF-8, or no recording has a text.
    """
    for path in (audio, text):
        if not path.exists():
            raise DondoError(f"{path} does not exist. Check the path.")
    if audio.is_file() and is_corpus_source(str(audio)):
        raise DondoError(f"{audio} is a manifest. To segment its rows, run `dondo prepare --model`.")
    if text.suffix.lower() in AUDIO_SUFFIXES or audio.suffix.lower() == TEXT_SUFFIX:
        raise DondoError(f"AUDIO is {audio} and TEXT is {text}. Give the recording first, then its text.")
    if audio.is_dir() and not text.is_dir():
        raise DondoError(f"AUDIO ({audio}) is a directory, so TEXT must be one too, with a .txt file per recording.")
    recordings = _list_files(audio, set(AUDIO_SUFFIXES))
    texts = (
        _pair_files(recordings, _list_files(text, {TEXT_SUFFIX})) if text.is_dir() else dict.fromkeys(recordings, text)
    )
    if not texts:
        raise DondoError(
            f"No recording in {audio} has a text in {text}. Name each text after its recording: 01.mp3 and 01.txt."
        )
    rows = []
    for name, path in recordings.items():
        row = Utterance(name, str(path.absolute()), language=language, source=str(texts.get(name, path)), line=1)
        if name in texts:
            row.text = _read_plain_text(texts[name])
        else:
            row.audio = ReadFailure("missing_text", f"{path} has no {TEXT_SUFFIX} file in {text}.")
        rows.append(row)
    return rows


def _list_files(root: Path, suffixes: set[str]) -> dict[str, Path]:
    """Return `root` if it is a file, or else the visible files under it, by relative path without the suffix."""
    if not root.is_dir():
        return {root.stem: root}
    files: dict[str, Path] = {}
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root)
        if path.suffix.lower() not in suffixes or any(part.startswith(".") for part in relative.parts):
            continue
        if (other := files.setdefault(relative.with_suffix("").as_posix(), path)) != path:
            raise DondoError(f"{other} and {path} differ only in their suffix. Move or rename one of them.")
    return files


def _pair_files(recordings: dict[str, Path], texts: dict[str, Path]) -> dict[str, Path]:
    def group_by_stem(files: dict[str, Path]) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for name, path in files.items():
            groups[unicodedata.normalize("NFC", path.stem).casefold()].append(name)
        return groups

    pairs, text_names = {name: texts[name] for name in recordings if name in texts}, group_by_stem(texts)
    for stem, names in group_by_stem(recordings).items():
        if len(names) == len(text_names[stem]) == 1:
            pairs[names[0]] = texts[text_names[stem][0]]
    if pairs and len(recordings) > 1 and (unused := sorted(set(texts.values()) - set(pairs.values()))):
        log.warning("%d text files have no recording, such as %s.", len(unused), unused[0])
    return pairs


def _read_plain_text(path: Path) -> str:
    if path.suffix.lower() in _MARKUP_SUFFIXES or "\0" in (text := read_text(path)):
        raise DondoError(f"{path} is not plain UTF-8 text. Save only its words, as UTF-8, in a {TEXT_SUFFIX} file.")
    return text
