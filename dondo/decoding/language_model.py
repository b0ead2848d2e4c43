"""Selecting the n-gram language models for shallow fusion."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.language_model import LanguageModel, list_language_models
from dondo.errors import DondoError
from dondo.files import read_json
from dondo.text.languages import UNDETERMINED

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")

log = logging.getLogger(__name__)

LanguageModels = bool | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def choose_language_models(lm: LanguageModels, directory: Path, info: ModelInfo) -> list[LanguageModel]:
    """Resolve the `lm` argument to at most one language model for each language.

    Args:
        lm: True for the files stored in `directory`, False for none, or one or more ARPA paths.
        directory: The checkpoint or export directory.
        info: The acoustic model's metadata.

    Raises:
        DondoError: If a file is unreadable, is for a language that the model lacks, or repeats a language.
    """
    if isinstance(lm, bool):
        use_stored, lm = lm, list_language_models(directory) if lm else []
        if use_stored and not lm and _has_transformers_language_model(directory):
            log.warning(
                "%s has a Wav2Vec2ProcessorWithLM, whose language_model/ dondo does not load, so decoding is greedy. "
                "Pass its ARPA file with --lm or lm=, or build one with `dondo lm`.",
                directory,
            )
    paths = [lm] if isinstance(lm, str | os.PathLike) else lm
    models: dict[str, LanguageModel] = {}
    for model in (LanguageModel.from_file(Path(path).expanduser()) for path in paths):
        if info.languages.keys() - {UNDETERMINED} and model.language not in {UNDETERMINED, *info.languages}:
            raise DondoError(
                f"{model.path} is for '{model.language}', which this model was not trained on. "
                f"Pass a language model for one of: {', '.join(sorted(info.languages))}."
            )
        if (first := models.setdefault(model.language, model)) != model:
            raise DondoError(f"{first.path} and {model.path} are for the same language ({model.language}). Pass one.")
    return list(models.values())


def _has_transformers_language_model(directory: Path) -> bool:
    """The subdirectory is not downloaded from the Hub, so the processor class is checked too."""
    configs = [read_json(path) for name in _PROCESSOR_FILES if (path := directory / name).is_file()]
    has_lm_processor = any(str(config.get("processor_class")).endswith("WithLM") for config in configs)
    return has_lm_processor or (directory / "language_model").is_dir()
