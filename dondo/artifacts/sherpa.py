"""The files of a sherpa-onnx export, as its Omnilingual CTC loader reads them."""

import re
from pathlib import Path

import numpy as np

from dondo.errors import DondoError
from dondo.text.vocabulary import Vocabulary

TOKENS_FILE = "tokens.txt"
INPUT_NAME, OUTPUT_NAME = "x", "logits"
FRAME_S = 0.02  # sherpa-onnx assumes this frame shift, and reads no metadata.
VARIANCE_EPSILON = 1e-5

_BLANK = "<blk>"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # As in SentencePiece.
# sherpa-onnx decodes a table as byte-level BPE if its highest UTF-8 byte is 0xC6, as in ƙ or ƒ. This has a higher one.
_UNUSED_SYMBOL = "\N{EMPTY SET}"


def standardize_waveform(samples: np.ndarray) -> np.ndarray:
    """The graph's input, as sherpa-onnx computes it from a clip."""
    return (samples - samples.mean()) / np.sqrt(samples.var() + np.float32(VARIANCE_EPSILON))


def write_tokens(directory: Path, vocabulary: Vocabulary) -> None:
    """Write TOKENS_FILE: the blank at index 0, then the labels that decode to text, in their order.

    Raises:
        DondoError: If a token contains whitespace, which separates the file's columns.
    """
    symbols = [_BLANK]
    for text in filter(None, vocabulary.token_texts):
        if text == " ":
            symbols.append(_SPACE)
        elif re.search(r"\s", text, re.ASCII):
            raise DondoError(
                f"The token {text!r} contains whitespace, which sherpa-onnx cannot read. Use --target onnx."
            )
        else:
            symbols.append(_SPACE + text if vocabulary.is_phonemic else text)
    lines = (f"{symbol} {index}\n" for index, symbol in enumerate([*symbols, _UNUSED_SYMBOL]))
    (directory / TOKENS_FILE).write_text("".join(lines), encoding="utf-8", newline="\n")
