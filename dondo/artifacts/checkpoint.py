"""The checkpoint format: a Transformers model directory, with dondo's metadata under `dondo` in config.json."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from dondo.artifacts.released import REGIONAL_PREFIX_FRAMES, get_released_languages
from dondo.audio.fbank import FRAMES_PER_S, Features, prepend_language_prefix
from dondo.audio.online_cmvn import CmvnStats
from dondo.errors import DondoError
from dondo.files import read_json, require_known_format
from dondo.text.languages import DONDO_IDS, UNDETERMINED, resolve_language_code
from dondo.text.normalizer import TextRules
from dondo.text.vocabulary import Vocabulary

CHECKPOINT_FORMAT = 1
CONFIG_FILE = "config.json"
CONFIG_KEY = "dondo"
SELF_CONDITIONED_TYPE = "dondo-self-conditioned"
MODEL_TYPES = ("wav2vec2-bert", SELF_CONDITIONED_TYPE)
MAX_PREFIX_FRAMES = 64


def _load_default_rules() -> TextRules:
    from dondo.text.policy import load_policy

    return load_policy()


@dataclass(frozen=True)
class StreamingInfo:
    """The settings of dynamic chunk training, which streaming inference must match. The field names are stored keys."""

    chunk_ms: tuple[int, ...]
    left_context_ms: int
    statistics: CmvnStats  # The initial state of online CMVN.

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> Self:
        statistics = CmvnStats(*(tuple(entry["statistics"][name]) for name in ("mean", "variance")))
        return cls(tuple(entry["chunk_ms"]), entry["left_context_ms"], statistics)


@dataclass(frozen=True)
class ModelInfo:
    """Everything except the weights that is needed to transcribe audio and score the result."""

    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    languages: dict[str, int] = field(default_factory=dict)  # Prefix ids by code; empty if the checkpoint has none.
    prefix_frames: int = 0
    prefix_optional: bool = True  # Whether some training rows had no prefix.
    rules: TextRules = field(default_factory=_load_default_rules)
    streaming: StreamingInfo | None = None
    language_id_classes: tuple[str, ...] = ()  # The classes of the language ID head; empty if there is no such head.
    is_prefix_ambiguous: bool = False  # Whether published sources disagree on `prefix_frames`.

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the metadata of a checkpoint or an export, whether dondo or Transformers saved it.

        Raises:
            DondoError: If it is not a w2v-BERT CTC model, or its format is newer than this version reads.
        """
        config = read_config(directory)
        if not has_ctc_head(config):
            raise DondoError(f"{directory} is an encoder with no CTC head. Fine-tune it first, with `dondo train`.")
        label_count = config.get("head_size") or config["vocab_size"]
        vocabulary = Vocabulary.from_directory(directory, label_count, config.get("pad_token_id", 0))
        if (entry := config.get(CONFIG_KEY)) is None:
            if len(languages := get_released_languages(directory)) > 1:
                return cls(vocabulary, languages, REGIONAL_PREFIX_FRAMES[0], False, is_prefix_ambiguous=True)
            return cls(vocabulary, languages)
        require_known_format(entry, CHECKPOINT_FORMAT, directory)
        return cls(
            vocabulary,
            entry["languages"],
            entry["prefix_frames"],
            entry["prefix_optional"],
            TextRules(entry["text_rules"]),
            StreamingInfo.from_entry(entry["streaming"]) if entry.get("streaming") else None,
            tuple(entry.get("identifies", ())),
        )

    def to_config_entry(self) -> dict[str, Any]:
        """The value of CONFIG_KEY in config.json, which Transformers preserves when it loads and saves the model."""
        return {
            "format": CHECKPOINT_FORMAT,
            "languages": self.languages,
            "prefix_frames": self.prefix_frames,
            "prefix_optional": self.prefix_optional,
            "text_rules": self.rules.table,
            "streaming": self.streaming and asdict(self.streaming),
            "identifies": list(self.language_id_classes),
        }

    def with_prefix_frames(self, frames: int) -> Self:
        """A copy with another prefix length. A checkpoint that records no languages gets DONDO's language ids."""
        if not 0 <= frames <= MAX_PREFIX_FRAMES:
            raise DondoError(f"prefix_frames ({frames}) is out of range. Use 0 to {MAX_PREFIX_FRAMES}.")
        if not frames and self.prefix_frames and not self.prefix_optional:
            raise DondoError("prefix_frames is 0, but this model was never trained without a prefix. Use 1 or more.")
        if frames and not self.languages:
            return replace(self, languages=dict(DONDO_IDS), prefix_frames=frames, prefix_optional=False)
        return replace(self, prefix_frames=frames)

    def get_stored_names(self) -> dict[str, str]:
        """Map canonical language codes to the names that the model stores, where they differ: `lug` to `lg`."""
        codes = {resolve_language_code(name): name for name in self.languages}
        return {code: name for code, name in codes.items() if code not in self.languages}

    def resolve_language(self, language: str | None) -> str | None:
        """Convert a language name or code to the model's code for it.

        Returns:
            The code, or None if no language is specified and the model does not need one.

        Raises:
            DondoError: If the model was not trained on `language`, or needs a language and none is specified.
        """
        code = language if language and language in self.languages else resolve_language_code(language or UNDETERMINED)
        code = code if code in self.languages else self.get_stored_names().get(code, code)
        supported = ", ".join(sorted(self.languages))
        if code == UNDETERMINED:
            if len(self.languages) == 1 and UNDETERMINED not in self.languages:
                return next(iter(self.languages))
            if self.prefix_frames and not self.prefix_optional:
                raise DondoError(f"This model must be told the language. Name one of: {supported}.")
            return None
        if code not in self.languages and self.languages.keys() - {UNDETERMINED}:
            raise DondoError(f"This model was not trained on '{code}'. Choose among its languages: {supported}.")
        return code

    def add_language_prefix(self, features: Features, code: str | None) -> Features:
        """Prepend the language prefix for `code`, if the model has one."""
        if code not in self.languages or not self.prefix_frames:
            return features
        return prepend_language_prefix(features, self.languages[code], self.prefix_frames)

    def get_prefix_s(self, code: str | None) -> float:
        """The duration of the language prefix for `code`, by which output frames are offset from the audio."""
        return self.prefix_frames / FRAMES_PER_S if code in self.languages else 0.0


def read_config(directory: Path) -> dict[str, Any]:
    """Read config.json. Raises DondoError if the model is not a w2v-BERT."""
    config = read_json(directory / CONFIG_FILE)
    if (model_type := config.get("model_type")) not in MODEL_TYPES:
        raise DondoError(f"{directory} holds a '{model_type}' model. Pass a w2v-BERT checkpoint.")
    return config


def is_baseline(directory: Path) -> bool:
    """Whether the model has another architecture, which only `dondo eval` runs."""
    return read_json(directory / CONFIG_FILE).get("model_type") not in MODEL_TYPES


def has_ctc_head(config: dict[str, Any]) -> bool:
    return any(name.endswith("ForCTC") for name in config.get("architectures") or ())
