"""Readers that turn every supported corpus layout into `Utterance` rows."""

from dondo.data.readers.columns import ReadOptions
from dondo.data.readers.sources import read_corpus, select_split

__all__ = ["ReadOptions", "read_corpus", "select_split"]
