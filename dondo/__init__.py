"""Fine-tune, evaluate and run w2v-BERT 2.0 speech recognisers for African languages."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dondo.decoding.greedy import Word
    from dondo.errors import DondoError
    from dondo.evaluation.api import EvaluationResult, evaluate
    from dondo.inference.recognizer import Recognizer
    from dondo.inference.stream import Stream
    from dondo.inference.transcript import Transcript
    from dondo.text.policy import normalize
    from dondo.training.api import TrainResult, train
    from dondo.training.recipe.schema import Recipe

    __version__: str

__all__ = [
    "DondoError",
    "EvaluationResult",
    "Recipe",
    "Recognizer",
    "Stream",
    "TrainResult",
    "Transcript",
    "Word",
    "evaluate",
    "normalize",
    "train",
]

# Imported on first use, so that the command line starts quickly and `import dondo` does not import torch.
_MODULE_BY_NAME = {
    "DondoError": "dondo.errors",
    "EvaluationResult": "dondo.evaluation.api",
    "Recipe": "dondo.training.recipe.schema",
    "Recognizer": "dondo.inference.recognizer",
    "Stream": "dondo.inference.stream",
    "TrainResult": "dondo.training.api",
    "Transcript": "dondo.inference.transcript",
    "Word": "dondo.decoding.greedy",
    "evaluate": "dondo.evaluation.api",
    "normalize": "dondo.text.policy",
    "train": "dondo.training.api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version("dondo")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'dondo' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
