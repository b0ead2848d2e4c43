"""Loading weights. A missing weight is an error, where Transformers would initialise it randomly."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub.utils.tqdm import progress_bar_states
from safetensors import SafetensorError
from transformers import Wav2Vec2BertConfig
from transformers.utils import logging

from dondo.errors import DondoError
from dondo.files import read_json
from dondo.model.config import build_config
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC

LANGUAGE_HEAD_PREFIX = "wav2vec2_bert.language_head."


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress Transformers' warnings and progress bars within the block, and restore the settings afterwards."""
    verbosity, has_progress_bars = logging.get_logger().level, logging.is_progress_bar_enabled()
    hub_states = dict(progress_bar_states)  # Transformers' two switches also overwrite the Hub client's settings.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()
        progress_bar_states.clear()
        progress_bar_states.update(hub_states)


def load_model(
    directory: Path, config: Wav2Vec2BertConfig | None = None, new_modules: tuple[str, ...] = ()
) -> Wav2Vec2BertForCTC:
    """Load a checkpoint in fp32.

    Args:
        directory: Contains the weights and config.json.
        config: Overrides config.json.
        new_modules: Name prefixes of the weights that may be missing. They are initialised from the global RNG, which
            the caller seeds. Without any, the RNG state is unchanged.

    Raises:
        DondoError: The weights are unreadable, or another weight is missing or has the wrong shape.
    """
    config = config or build_config(read_json(directory / "config.json"))
    try:
        with silence_transformers(), torch.random.fork_rng([], enabled=not new_modules):
            model, report = Wav2Vec2BertForCTC.from_pretrained(
                directory, config=config, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
            )
    except (OSError, SafetensorError) as error:
        raise DondoError(f"Cannot load the weights in {directory}: {error} Copy or download the model again.") from None
    missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    head = model.wav2vec2_bert.language_head
    if head and not head.feedback and any(key.startswith(LANGUAGE_HEAD_PREFIX) for key in missing):
        # Transformers' own class drops these weights when it saves. An all-zero head predicts no language.
        head.init_from(None)
        new_modules = (*new_modules, LANGUAGE_HEAD_PREFIX)
    if missing := {key for key in missing if not key.startswith((*new_modules, "wav2vec2_bert.masked_spec_embed"))}:
        raise DondoError(
            f"{directory} lacks {len(missing)} weights of the shape its config.json describes, such as {min(missing)}. "
            "Use a complete checkpoint with its own config."
        )
    return model
