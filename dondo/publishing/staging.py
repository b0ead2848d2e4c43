"""Staging a repository's files. They are copied from an allowlist, so that no other file of a run is published."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dondo.artifacts.checkpoint import CONFIG_FILE, CONFIG_KEY, ModelInfo
from dondo.artifacts.export import EXPORT_DIRECTORY, ONNX_FILE, is_export
from dondo.artifacts.language_model import LM_FILE_TEMPLATE, LanguageModel, list_language_models
from dondo.artifacts.transformers_files import CONFIG_FILES, TOKENIZER_FILES
from dondo.errors import DondoError
from dondo.files import link_or_copy, read_json, write_json, write_text
from dondo.inference.parity import MAX_TV_DISTANCE, compute_tv_distance, load_sample_speech
from dondo.inference.recognizer import Recognizer
from dondo.publishing.card import render_model_card
from dondo.publishing.card_rendering import CARD_FILE, PublisherInfo

REPLACED_PATTERNS = (
    *CONFIG_FILES,
    *TOKENIZER_FILES,
    "model*.safetensors*",
    LM_FILE_TEMPLATE.format("*"),
    f"{EXPORT_DIRECTORY}/*",
)
_WEIGHT_PATTERNS = ("model*.safetensors", "model.safetensors.index.json")
_VOCABULARY_FILES = ("vocab.json", "added_tokens.json")  # Their keys are tokens, so they are not filtered.


def stage_repository(
    checkpoint_directory: Path,
    run_directory: Path | None,
    staging_directory: Path,
    repo_id: str,
    publisher_info: PublisherInfo,
    export_directory: Path | None,
    *,
    include_lm: bool,
) -> str:
    """Copy a checkpoint's publishable files, write its model card, and verify that the copy reloads.

    Args:
        checkpoint_directory: The checkpoint to publish.
        run_directory: Its training run, if it has one.
        staging_directory: An empty directory to fill.
        repo_id: OWNER/NAME on the Hub.
        publisher_info: The licence, credits and domain for the model card.
        export_directory: An ONNX export to include.
        include_lm: Whether to include the stored language models.

    Returns:
        The staged model's transcript of a sample clip.

    Raises:
        DondoError: If a requested file is missing, or the staged model or export fails its parity check.
    """
    weights = [file for pattern in _WEIGHT_PATTERNS for file in checkpoint_directory.glob(pattern)]
    if not weights:
        raise DondoError(
            f"{checkpoint_directory} has no safetensors weights. Save it again with a recent Transformers."
        )
    lm_paths = list(list_language_models(checkpoint_directory)) if include_lm else []
    language_models = [LanguageModel.from_file(path) for path in lm_paths]
    if include_lm and not language_models:
        raise DondoError(
            f"No language model is stored in {checkpoint_directory}. Run `dondo lm --store`, or leave out --lm."
        )
    if export_directory and not is_export(export_directory):
        raise DondoError(f"{export_directory} is not an export. Create one with `dondo export`.")
    _copy_model_files(checkpoint_directory, staging_directory, weights, language_models)
    if export_directory:
        graph_files = [export_directory / ONNX_FILE, *export_directory.glob(f"{ONNX_FILE}.data")]
        _copy_model_files(checkpoint_directory, staging_directory / EXPORT_DIRECTORY, graph_files, language_models)
    card = render_model_card(
        repo_id, checkpoint_directory, run_directory, publisher_info, language_models, has_export=bool(export_directory)
    )
    write_text(staging_directory / CARD_FILE, card)
    return _verify_staged_model(checkpoint_directory, staging_directory, lm_paths, export_directory)


def _copy_model_files(
    checkpoint_directory: Path,
    target_directory: Path,
    weights: Sequence[Path],
    language_models: Sequence[LanguageModel],
) -> None:
    target_directory.mkdir(exist_ok=True)
    for file in weights:
        link_or_copy(file, target_directory / file.name)
    for model in language_models:
        shutil.copyfile(model.path, target_directory / LM_FILE_TEMPLATE.format(model.language))
    for name in (*CONFIG_FILES, *TOKENIZER_FILES):
        if (checkpoint_directory / name).is_file():
            content = read_json(checkpoint_directory / name)
            write_json(target_directory / name, content if name in _VOCABULARY_FILES else _remove_private_keys(content))
    # A released checkpoint's languages are inferred from its name, so they are stored before it is renamed.
    entry = ModelInfo.from_directory(checkpoint_directory).to_config_entry()
    write_json(target_directory / CONFIG_FILE, read_json(target_directory / CONFIG_FILE) | {CONFIG_KEY: entry})


def _remove_private_keys(config: Any) -> Any:
    """Remove the local paths and access tokens that Transformers records in its config files."""
    if not isinstance(config, dict):
        return config
    suffixes = ("name_or_path", "_file", "_path", "_dir", "auth_token")
    return {
        key: _remove_private_keys(value)
        for key, value in config.items()
        if key != "token" and not key.endswith(suffixes)
    }


def _verify_staged_model(
    checkpoint_directory: Path, staging_directory: Path, lm_paths: Sequence[Path], export_directory: Path | None
) -> str:
    def transcribe_sample(model: Path, lm: Any) -> tuple[str, np.ndarray]:
        recognizer = Recognizer.from_pretrained(model, device="cpu", lm=lm)
        language, speech = next(iter(recognizer.languages), None), load_sample_speech(6)
        return recognizer.transcribe(speech, language).text, recognizer.log_probs(speech, language)

    text, expected = transcribe_sample(checkpoint_directory, lm_paths)
    staged_text, actual = transcribe_sample(staging_directory, True)
    if text != staged_text or compute_tv_distance(expected, actual) > MAX_TV_DISTANCE["fp32"]:
        raise DondoError(
            f"Nothing was published: the staged model's output ({staged_text!r}) differs from "
            f"that of {checkpoint_directory} ({text!r})."
        )
    if export_directory:
        _, actual = transcribe_sample(staging_directory / EXPORT_DIRECTORY, True)
        if compute_tv_distance(expected, actual) > MAX_TV_DISTANCE["int8"]:
            raise DondoError(
                f"Nothing was published: {export_directory} is not an export of this model. Export it again."
            )
    return text
