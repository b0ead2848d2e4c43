"""The language model file format: ARPA text, whose first line is a comment with its language and fusion weights."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, Self

from dondo.errors import DondoError
from dondo.files import atomic_write, require_known_format
from dondo.text.languages import UNDETERMINED

LM_FORMAT = 1
LM_FILE_TEMPLATE = "lm-{}.arpa"  # In a checkpoint directory, by language code.
MAX_HEADER_BYTES = 4096
_HEADER_PREFIX = "# dondo "


class FusionWeights(NamedTuple):
    """Shallow fusion weights. The field names are stored keys."""

    alpha: float = 0.5  # The scale of the language model's log-probability.
    beta: float = 2.5  # The word insertion bonus.
    unknown: float = -2.0  # Added to the log10 probability of an out-of-vocabulary word.


@dataclass(frozen=True)
class LanguageModel:
    """An ARPA file and the contents of its header."""

    path: Path
    language: str = UNDETERMINED  # An undetermined model is used for any language.
    weights: FusionWeights = field(default_factory=FusionWeights)
    policy: str | None = None  # The text policy that normalised its training text.

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read the header. A file from another toolkit has none, and gets the default weights.

        Raises:
            DondoError: If the file cannot be read, or its header is corrupt or of a newer format.
        """
        try:
            with path.open("rb") as file:
                header = file.readline(MAX_HEADER_BYTES)
        except OSError as error:
            raise DondoError(f"Cannot read the language model {path}: {error.strerror}. Check the path.") from None
        if not header.startswith(_HEADER_PREFIX.encode()):
            return cls(path)
        try:
            require_known_format(record := json.loads(header[len(_HEADER_PREFIX) :]), LM_FORMAT, path)
            weights = FusionWeights(**{name: float(value) for name, value in record["weights"].items()})
            return cls(path, record["language"], weights, record["policy"])
        except (ValueError, KeyError, TypeError):
            raise DondoError(f"The header line of {path} is corrupt. Build it again with `dondo lm`.") from None

    def read_unigrams(self) -> list[str]:
        """The vocabulary, with which beam search scores incomplete words. Raises ValueError if the file is not ARPA."""
        with self.path.open(encoding="utf-8") as file:
            if not any(line.strip() == "\\1-grams:" for line in file):
                raise ValueError("it is not ARPA text.")
            rows = map(str.split, takewhile(lambda line: not line.startswith("\\"), file))
            return [row[1] for row in rows if len(row) > 1]

    @contextmanager
    def open_lowercase(self) -> Iterator[tuple[Path, list[str]]]:
        """Yield an ARPA path and its unigrams. Hypotheses are lower case, so an upper-case file is converted."""
        words = self.read_unigrams()
        if any(word != word.upper() for word in words if not word.startswith("<")) or not any(map(str.isupper, words)):
            yield self.path, words
            return
        with tempfile.TemporaryDirectory() as directory, self.path.open(encoding="utf-8") as source:
            with (path := Path(directory, "lowercase.arpa")).open("w", encoding="utf-8", newline="\n") as target:
                target.writelines(map(str.lower, source))
            yield path, [word.lower() for word in words]

    def write(self, arpa_lines: Iterable[str]) -> None:
        """Write the header and `arpa_lines` to `self.path`, atomically."""
        record = {
            "format": LM_FORMAT,
            "language": self.language,
            "weights": self.weights._asdict(),
            "policy": self.policy,
        }
        with atomic_write(self.path) as temporary, temporary.open("w", encoding="utf-8", newline="\n") as file:
            file.write(f"{_HEADER_PREFIX}{json.dumps(record)}\n")
            file.writelines(arpa_lines)

    def copy_to(self, path: Path) -> None:
        """Copy the n-grams to `path`, with a header from this object's fields."""
        with self.path.open(encoding="utf-8") as file:
            replace(self, path=path).write(line for line in file if not line.startswith(_HEADER_PREFIX))


def list_language_models(directory: Path) -> list[Path]:
    """The language model files in a checkpoint or export directory."""
    return sorted(directory.glob(LM_FILE_TEMPLATE.format("*")))
