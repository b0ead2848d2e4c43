"""The character vocabulary (tokenizer) of a CTC head."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from dondo.errors import DondoError
from dondo.files import read_json


@dataclass(frozen=True)
class Vocabulary:
    """Tokens in label order, with the blank, unknown and word delimiter tokens."""

    tokens: tuple[str, ...] = ("[PAD]", "[UNK]", "|")
    blank_token: str = "[PAD]"
    unknown_token: str = "[UNK]"
    delimiter: str = "|"
    # Tokens that decode to nothing, such as the <s> and </s> that the Transformers tokenizer adds.
    special_tokens: frozenset[str] = frozenset()
    do_lower_case: bool = False
    is_phonemic: bool = False  # A phoneme tokenizer writes a space between every two tokens.

    @classmethod
    def from_directory(cls, directory: Path, label_count: int, blank_id: int | None) -> "Vocabulary":
        """Read the files of a `Wav2Vec2CTCTokenizer`.

        Args:
            directory: The checkpoint directory.
            label_count: The output size of the CTC head.
            blank_id: The `pad_token_id` in config.json.

        Raises:
            DondoError: If vocab.json is missing or ambiguous, or disagrees with `label_count` or `blank_id`.
        """
        if not (directory / "vocab.json").is_file():
            raise DondoError(
                f"{directory} has no vocab.json. Save the model's tokenizer or processor beside its weights."
            )
        optional_files = (directory / "tokenizer_config.json", directory / "added_tokens.json")
        contents: list[dict[str, Any]] = [read_json(path) if path.is_file() else {} for path in optional_files]
        settings, added = contents
        added |= {token["content"]: int(index) for index, token in settings.get("added_tokens_decoder", {}).items()}
        table = read_json(directory / "vocab.json")
        if table and all(isinstance(entry, dict) for entry in table.values()):  # One table per language, as for MMS.
            language = settings.get("target_lang") or (next(iter(table)) if len(table) == 1 else None)
            if language not in table:
                raise DondoError(
                    f"{directory}/vocab.json has a table for each of {', '.join(table)}. "
                    "Set target_lang in tokenizer_config.json to the one that the model was trained with."
                )
            table = table[language]
        ids = added | table
        if not all(isinstance(index, int) for index in ids.values()):
            raise DondoError(f"{directory}/vocab.json is not one flat table of tokens. Save one language's tokenizer.")

        def get_token(role: str, *defaults: str) -> str:
            value: Any = settings.get(f"{role}_token") or next((name for name in defaults if name in ids), defaults[0])
            return value["content"] if isinstance(value, dict) else value

        pad, unknown = get_token("pad", "<pad>", "[PAD]"), get_token("unk", "<unk>", "[UNK]")
        if ids.get(pad) != blank_id:
            raise DondoError(
                f"In {directory}, config.json has pad_token_id={blank_id} but the tokenizer's blank {pad} is "
                f"{ids.get(pad)}. Set both to the blank that the model was trained with."
            )
        special = {get_token("bos", "<s>"), get_token("eos", "</s>")}
        out_of_range = [name for name, index in ids.items() if index >= label_count and name not in special | {unknown}]
        if out_of_range:
            raise DondoError(
                f"The tokenizer in {directory} has tokens beyond the model's {label_count} labels, such as "
                f"{out_of_range[0]!r}. Use the tokenizer that the model was trained with."
            )
        names = {index: name for name, index in ids.items()}
        tokens = tuple(names.get(index, f"<unused{index}>") for index in range(label_count))
        special |= {name for name in tokens if name.startswith("<unused")}
        is_phonemic = settings.get("tokenizer_class") == "Wav2Vec2PhonemeCTCTokenizer"
        options = (frozenset(special & set(tokens)), bool(settings.get("do_lower_case")), is_phonemic)
        return cls(tokens, pad, unknown, get_token("word_delimiter", "|"), *options)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @property
    def blank_id(self) -> int:
        return self.ids[self.blank_token]

    @cached_property
    def token_texts(self) -> tuple[str, ...]:
        """The text that each label decodes to."""
        special = {self.blank_token, self.unknown_token, *self.special_tokens}
        texts = ("" if token in special else " " if token == self.delimiter else token for token in self.tokens)
        return tuple(map(str.lower, texts) if self.do_lower_case else texts)

    def require_characters(self, purpose: str) -> None:
        """Raise `DondoError`, naming `purpose`, if this is a phoneme tokenizer."""
        if self.is_phonemic:
            raise DondoError(f"{purpose} needs a character tokenizer, and this model has Wav2Vec2PhonemeCTCTokenizer.")

    def add_characters(self, texts: Iterable[str]) -> "Vocabulary":
        """Return a copy with the new characters of `texts` appended. Existing tokens keep their ids.

        If `texts` has capitals, the copy no longer lowercases its output.
        """
        characters = {self.delimiter}.union(*map(set, texts))
        return replace(
            self,
            tokens=self.tokens + tuple(sorted(characters - {" ", *self.tokens})),
            do_lower_case=self.do_lower_case and all(character == character.lower() for character in characters),
        )

    def rename_tokens(self, names: Mapping[str, str]) -> "Vocabulary":
        """Return a copy in which the tokens in `names` are replaced by their values."""
        return replace(self, tokens=tuple(names.get(token, token) for token in self.tokens))

    def encode(self, text: str) -> list[int]:
        """Tokenize normalized text. Raises `KeyError` for a character outside the vocabulary."""
        return [self.ids[self.delimiter if character == " " else character] for character in text]


def count_required_frames(text: str | Sequence[int]) -> int:
    """Return the minimum number of CTC frames: one per token, plus a blank between repeated tokens."""
    return len(text) + sum(first == second for first, second in pairwise(text))
