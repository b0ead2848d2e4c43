"""Transformers' config, and the subclass that Transformers must refuse to load."""

from typing import Any

from transformers import Wav2Vec2BertConfig

from dondo.artifacts.checkpoint import SELF_CONDITIONED_TYPE


class SelfConditionedConfig(Wav2Vec2BertConfig):
    """Transformers would run such a model without its conditioning, and give wrong logits.

    `AutoModel` and `pipeline` reject the unknown `model_type`. `Wav2Vec2BertForCTC` only warns about it, but rejects
    a `vocab_size` of None, so the vocabulary size is stored as `head_size`.
    """

    model_type = SELF_CONDITIONED_TYPE

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"vocab_size": None, "head_size": self.vocab_size}


def build_config(entries: dict[str, Any], *, self_conditioned: bool = False) -> Wav2Vec2BertConfig:
    """Build a config from the entries of a config.json."""
    entries = dict(entries)
    self_conditioned |= entries.pop("model_type", None) == SelfConditionedConfig.model_type
    if "head_size" in entries:
        entries["vocab_size"] = entries.pop("head_size")
    return (SelfConditionedConfig if self_conditioned else Wav2Vec2BertConfig).from_dict(entries)
