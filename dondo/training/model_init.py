"""Model initialisation: from a base checkpoint and a corpus to the model that a run starts with.

The prefix length and homoglyph tokens that a base's files leave open are calibrated on the dev set.
"""

import json
import logging
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from accelerate import PartialState
from transformers import SeamlessM4TFeatureExtractor, Wav2Vec2BertConfig, Wav2Vec2BertProcessor, Wav2Vec2CTCTokenizer

from dondo.artifacts.checkpoint import CONFIG_KEY, ModelInfo, has_ctc_head, read_config
from dondo.artifacts.export import require_weights
from dondo.artifacts.released import REGIONAL_PREFIX_FRAMES
from dondo.artifacts.run import DEFAULTS_VERSION
from dondo.data.utterance import Utterance
from dondo.errors import AudioError, DondoError
from dondo.evaluation.offline import score_transcripts, transcribe_rows
from dondo.evaluation.report import Report
from dondo.evaluation.sharding import distributed_map
from dondo.inference.backends.pytorch import TorchBackend
from dondo.inference.checkpoint import find_checkpoint
from dondo.inference.recognizer import Recognizer
from dondo.inference.transcript import Transcript
from dondo.model.config import SelfConditionedConfig, build_config
from dondo.model.layers import AdapterLayer
from dondo.model.loading import load_model
from dondo.model.ops import KernelSet
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.text.languages import UNDETERMINED, assign_language_ids
from dondo.text.normalizer import TextRules
from dondo.text.policy import load_policy
from dondo.text.vocabulary import Vocabulary
from dondo.training.recipe.migration import has_default_adapter
from dondo.training.recipe.schema import Recipe

ADAPTER_PREFIX = "wav2vec2_bert.adapter."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BaseCheckpoint:
    """The checkpoint that a run starts from, with its config changed as the recipe asks."""

    directory: Path
    config: Wav2Vec2BertConfig
    info: ModelInfo
    new_modules: tuple[str, ...]  # Name prefixes of the weights that the checkpoint lacks.
    self_conditioned: bool  # Of the model to be trained; the checkpoint itself may not be.

    @classmethod
    def from_recipe(cls, recipe: Recipe, defaults_version: int = DEFAULTS_VERSION) -> "BaseCheckpoint":
        """Locate or download `model.base`, and raise `DondoError` if the recipe conflicts with its architecture."""
        model = recipe.model
        directory = require_weights(find_checkpoint(model.base))
        config_entries = read_config(directory)
        has_head, config = has_ctc_head(config_entries), build_config(config_entries)
        self_conditioned = recipe.language_id.self_conditioning
        if self_conditioned is False and isinstance(config, SelfConditionedConfig):
            raise DondoError(f"{model.base} was trained with language_id.self_conditioning=true. Keep that setting.")
        if (model.layers or 0) > config.num_hidden_layers:
            raise DondoError(
                f"model.layers={model.layers}, but {model.base} has {config.num_hidden_layers} layers. Lower it."
            )
        layer_count = config.num_hidden_layers = model.layers or config.num_hidden_layers
        if (
            frozen_layers := max(recipe.get_frozen_layer_count(stage, layer_count) for stage in recipe.stages)
        ) > layer_count:
            raise DondoError(f"frozen_layers={frozen_layers}, but the model has {layer_count} layers. Lower it.")
        if recipe.lora.rank and all(
            recipe.get_frozen_layer_count(stage, layer_count) == layer_count for stage in recipe.stages
        ):
            raise DondoError(
                f"lora.rank={recipe.lora.rank}, but every layer is frozen in every stage. Lower frozen_layers."
            )
        if recipe.stages[0].pseudo_label and not has_head:
            raise DondoError(
                f"The first stage has pseudo_label, but {model.base} has no CTC head to label audio with. "
                "Set model.base to a trained model, or put a stage before it."
            )
        if has_head and model.adapter not in (None, config.add_adapter):
            raise DondoError(
                f"The head of {model.base} was trained with model.adapter={config.add_adapter}. Keep that setting."
            )
        new_modules = () if has_head else ("lm_head.",) if config.add_adapter else ("lm_head.", ADAPTER_PREFIX)
        if not has_head:
            config.add_adapter = has_default_adapter(defaults_version) if model.adapter is None else model.adapter
        config.layerdrop = model.layerdrop
        if model.dropout is not None:
            config.conformer_conv_dropout = config.final_dropout = model.dropout
        info = ModelInfo.from_directory(directory) if has_head else ModelInfo()
        info.vocabulary.require_characters("Fine-tuning a CTC checkpoint")
        if model.text_policy:
            info = replace(info, rules=load_policy(model.text_policy))
        self_conditioned = bool(self_conditioned) or isinstance(config, SelfConditionedConfig)
        return cls(directory, config, info, new_modules, self_conditioned)

    @property
    def has_head(self) -> bool:
        return not self.new_modules

    def is_prefix_optional(self, recipe: Recipe, languages: set[str]) -> bool:
        """Whether the trained model runs without a prefix. One language's data cannot remove the need in the others."""
        return recipe.model.unprefixed_share > 0 and (self.info.prefix_optional or len(languages) > 1)

    def build_model_info(self, recipe: Recipe, texts: Sequence[str], languages: set[str]) -> ModelInfo:
        """Extend the vocabulary and the language ids to the training `texts` and `languages`."""
        model, language_ids = recipe.model, assign_language_ids(languages, self.info.languages)
        prefix_frames = model.prefix_frames
        if prefix_frames is None:
            prefix_frames = self.info.prefix_frames or int(len(language_ids.keys() - {UNDETERMINED}) > 1)
        vocabulary, characters = self.info.vocabulary, set().union(*texts)
        rules = self.info.rules
        if rules.keeps_formatting and not any(mark.isupper() or mark in rules.punctuation for mark in characters):
            log.warning(
                "The text policy is %s, but the training text has no capitals or punctuation. "
                "If the corpus is prepared, run `dondo prepare` again with that --policy.",
                rules.policy,
            )
        for token, canonical in find_homoglyphs(vocabulary, rules, language_ids).items():
            if token not in characters and canonical not in vocabulary.ids:
                vocabulary = vocabulary.rename_tokens({token: canonical})
        head_languages = (
            *self.info.language_id_classes,
            *sorted(languages - {UNDETERMINED, *self.info.language_id_classes}),
        )
        if len(head_languages) < 2 or not recipe.language_id.weight or (prefix_frames and not model.unprefixed_share):
            head_languages = ()
            if self.self_conditioned:
                raise DondoError(
                    "Self-conditioning needs a language head: two languages or more, language_id.weight above 0, "
                    "and training rows without a prefix. Check those, or remove language_id.self_conditioning."
                )
        return replace(
            self.info,
            vocabulary=vocabulary.add_characters(texts),
            languages=language_ids,
            prefix_frames=prefix_frames,
            prefix_optional=self.is_prefix_optional(recipe, languages),
            language_id_classes=head_languages,
        )

    def initialize_model(self, info: ModelInfo, recipe: Recipe) -> Wav2Vec2BertForCTC:
        """Load the weights, and add or resize the heads for `info`. New weights are drawn from the recipe's seed."""
        vocab_size = len(info.vocabulary.tokens)
        config = build_config(self.config.to_dict())
        if not self.has_head:
            config.vocab_size = vocab_size
        config.update(
            {
                "pad_token_id": info.vocabulary.blank_id,
                "bos_token_id": None,
                "eos_token_id": None,
                CONFIG_KEY: info.to_config_entry(),
            }
        )
        torch.manual_seed(recipe.seed)
        model = load_model(self.directory, config, self.new_modules)
        if recipe.model.adapter_start == "mean" and ADAPTER_PREFIX in self.new_modules:
            for layer in model.wav2vec2_bert.modules():
                if isinstance(layer, AdapterLayer):
                    layer.init_as_mean_pooling()
        if vocab_size > (base_vocab_size := config.vocab_size):
            # A token that is a homoglyph in only some languages keeps its row, which also initialises the new token.
            ids = info.vocabulary.ids
            source_rows = {
                ids[canonical]: ids[token]
                for code in info.languages
                for token, canonical in find_homoglyphs(info.vocabulary, info.rules, [code]).items()
                if ids[token] < base_vocab_size <= ids.get(canonical, 0)
            }
            model.resize_lm_head(vocab_size, source_rows)
        model.resize_language_head(len(info.language_id_classes), self_conditioned=self.self_conditioned)
        return model


def find_homoglyphs(vocabulary: Vocabulary, rules: TextRules, languages: Collection[str]) -> dict[str, str]:
    """Map each token that `rules` fold to one other character in all of `languages` to that character."""
    homoglyphs = {}
    for token, token_text in zip(vocabulary.tokens, vocabulary.token_texts, strict=True):
        if len(token_text.strip()) == 1:
            canonical, *others = {
                rules.clean_text(token).translate(rules.get_orthography(code).folds) for code in languages
            }
            if not others and len(canonical.strip()) == 1 and canonical != token:
                homoglyphs[token] = canonical
    return homoglyphs


def build_processor(vocabulary: Vocabulary) -> Wav2Vec2BertProcessor:
    """The tokenizer and feature extractor that Transformers loads. It adds no <s> or </s> that the head lacks."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "vocab.json")
        path.write_text(json.dumps(vocabulary.ids), encoding="utf-8")
        tokenizer = Wav2Vec2CTCTokenizer(
            str(path),
            bos_token="<s>" if "<s>" in vocabulary.ids else None,
            eos_token="</s>" if "</s>" in vocabulary.ids else None,
            unk_token=vocabulary.unknown_token if vocabulary.unknown_token in vocabulary.ids else None,
            pad_token=vocabulary.blank_token,
            word_delimiter_token=vocabulary.delimiter,
            clean_up_tokenization_spaces=False,
        )
    return Wav2Vec2BertProcessor(SeamlessM4TFeatureExtractor(padding_value=1), tokenizer)


def calibrate_base(
    base: BaseCheckpoint,
    recipe: Recipe,
    dev: Sequence[Utterance],
    dtype: torch.dtype,
    kernels: KernelSet,
    state: PartialState,
) -> tuple[BaseCheckpoint, dict[int, float]]:
    """Transcribe `dev` with the base model, if its prefix length is ambiguous or its vocabulary has homoglyph pairs.

    Returns:
        The base with the best prefix length and with each pair's more frequent token as the canonical character, and
        the dev score of each prefix length, which is empty unless several were compared.
    """
    info = base.info
    is_ambiguous = info.is_prefix_ambiguous and recipe.model.prefix_frames is None
    homoglyphs = find_homoglyphs(info.vocabulary, info.rules, {*info.languages, *(row.language for row in dev)})
    homoglyph_pairs = {
        token: canonical
        for token, canonical in homoglyphs.items()
        if canonical in info.vocabulary.ids and not (info.rules.keeps_case and token != token.lower())
    }
    rows = [row for row in dev if row.language in info.languages or not info.prefix_frames]
    if not (rows and (is_ambiguous or homoglyph_pairs)):
        return base, {}

    def transcribe_shard(recognizer: Recognizer, shard: Sequence[Utterance]) -> list[Transcript | AudioError]:
        return list(transcribe_rows(recognizer, shard, prefix=bool(info.prefix_frames), progress=state.is_main_process))

    model = load_model(base.directory, base.config).to(state.device)
    model.set_kernels(kernels)
    backend = TorchBackend(model, dtype)
    hypotheses, scores = {}, {}
    for prefix_frames in REGIONAL_PREFIX_FRAMES if is_ambiguous else (info.prefix_frames,):
        recognizer = Recognizer(backend, replace(info, prefix_frames=prefix_frames))
        results = hypotheses[prefix_frames] = distributed_map(state, partial(transcribe_shard, recognizer), rows)
        report = Report.from_rows(
            score_transcripts(recognizer, rows, results, info.rules), info.rules.policy, resamples=0
        )
        scores[prefix_frames] = report.macro.get_error_rates()[recipe.select_by]
    best_frames = min(scores, key=scores.__getitem__)  # On a tie the first, which is the model card's.
    if is_ambiguous:
        summary = ", ".join(f"{score:.1f} with {prefix_frames}" for prefix_frames, score in scores.items())
        log.info("Prefix frames: %d. The base's dev %s is %s.", best_frames, recipe.select_by.upper(), summary)

    # Where the head has a row for both tokens of a pair, the row that it emits more often becomes the canonical one.
    counts = Counter("".join(result.text for result in hypotheses[best_frames] if isinstance(result, Transcript)))
    vocabulary = info.vocabulary
    for token, canonical in homoglyph_pairs.items():
        if counts[token] > counts[canonical]:
            vocabulary = vocabulary.rename_tokens({token: canonical, canonical: token})
            counts[token], counts[canonical] = counts[canonical], counts[token]
    calibrated = replace(base, info=replace(info, prefix_frames=best_frames, vocabulary=vocabulary))
    return calibrated, scores if is_ambiguous else {}
