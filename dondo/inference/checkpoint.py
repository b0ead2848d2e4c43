"""Resolving a model name (a run directory, a checkpoint directory or a Hub id) to a local checkpoint directory."""

import logging
from pathlib import Path

from dondo.artifacts.checkpoint import (
    CONFIG_FILE,
)
from dondo.artifacts.export import (
    EXPORT_DIRECTORY,
    ONNX_FILE,
    is_export,
)
from dondo.artifacts.language_model import LM_FILE_TEMPLATE
from dondo.artifacts.run import CHECKPOINTS_DIRECTORY, MODEL_DIRECTORY, RUN_FILE, is_run_directory, read_run_record
from dondo.errors import DondoError
from dondo.files import list_file_versions
from dondo.hub import convert_hub_errors, is_hub_id

log = logging.getLogger(__name__)


def find_checkpoint(model: str | Path) -> Path:
    """Return the local checkpoint or export directory for `model`, downloading it if necessary.

    Args:
        model: A run directory, a checkpoint or export directory, or a Hub id, with `:onnx` for its export. An
            unfinished run resolves to its best checkpoint so far.

    Raises:
        DondoError: If there is no such model, it is a PEFT adapter, or its run has a newer format.
    """
    path = Path(model).expanduser()
    directory = next((each for each in (path, path / MODEL_DIRECTORY) if (each / CONFIG_FILE).is_file()), None)
    if directory is None and is_run_directory(path):
        return _find_best_checkpoint(path)
    if directory is None and path.exists():
        _reject_peft_adapter(path)
        raise DondoError(
            f"{path} holds no {CONFIG_FILE} or {RUN_FILE}. Pass a run directory or a checkpoint directory."
        )
    directory = directory or _download_checkpoint(model)
    _reject_peft_adapter(directory)
    if run_directory := find_run_directory(directory):
        read_run_record(run_directory)  # Rejects a run of a newer format.
    return directory


def find_run_directory(directory: Path) -> Path | None:
    """The directory of the run whose final model or intermediate checkpoint is `directory`, if there is one."""
    directory = directory.resolve()
    if directory.name == MODEL_DIRECTORY:
        candidate = directory.parent
    elif directory.parts[-3:-2] == (CHECKPOINTS_DIRECTORY,):
        candidate = directory.parents[2]
    else:
        return None
    return candidate if is_run_directory(candidate) else None


def _find_best_checkpoint(run_directory: Path) -> Path:
    if not (best_checkpoint := read_run_record(run_directory).best_checkpoint):
        raise DondoError(f"The run in {run_directory} has no model yet. Let it train until its first evaluation.")
    log.warning("The run in %s is not finished; using its best checkpoint so far.", run_directory)
    return run_directory / best_checkpoint


def _reject_peft_adapter(directory: Path) -> None:
    if (directory / "adapter_config.json").is_file():
        raise DondoError(
            f"{directory} holds a PEFT adapter (adapter_config.json), which dondo does not load. Merge it with "
            "`PeftModel.merge_and_unload()`, and save the result and its processor in a new directory."
        )


def _download_checkpoint(model: str | Path) -> Path:
    if isinstance(model, Path) or not is_hub_id(model.removesuffix(f":{EXPORT_DIRECTORY}")):
        raise DondoError(
            f"There is no model at {Path(model).expanduser()}. Pass a run directory, a checkpoint directory, "
            "or a Hub id whose owner is not also the name of a local directory."
        )
    from huggingface_hub import snapshot_download

    repo_id, _, subdirectory = model.partition(":")
    with convert_hub_errors(repo_id):
        if subdirectory:
            directory = Path(snapshot_download(repo_id, allow_patterns=f"{subdirectory}/*"), subdirectory)
            if not is_export(directory):
                raise DondoError(
                    f"{repo_id} has no export in {subdirectory}/. Omit ':{subdirectory}', or run `dondo export` on it."
                )
            return directory
        patterns = ["*.json", "model*.safetensors", LM_FILE_TEMPLATE.format("*")]
        directory = Path(snapshot_download(repo_id, allow_patterns=patterns, ignore_patterns="*/*"))
        if not any(directory.glob("*.safetensors")):
            snapshot_download(repo_id, allow_patterns=["pytorch_model*.bin", f"{ONNX_FILE}*"])
    return directory


def list_weight_versions(checkpoint: Path) -> list[tuple[str, int, int]]:
    """Return a cache key for the model's outputs. Storing a language model with it does not change the key."""
    files = (path for path in checkpoint.iterdir() if path.is_file() and not path.match(LM_FILE_TEMPLATE.format("*")))
    return list_file_versions(sorted(files))
