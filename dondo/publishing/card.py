"""A model card from a run's records. It contains only numbers, language codes, Hub ids and `PublisherInfo`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from dondo.artifacts.checkpoint import ModelInfo, read_config
from dondo.artifacts.evaluation import EvaluationRecord, load_evaluations
from dondo.artifacts.language_model import LanguageModel
from dondo.artifacts.released import HUB_OWNER
from dondo.artifacts.run import Origins, RunRecord, read_run_record
from dondo.audio.chunking import FRAME_MS
from dondo.inference.stream import get_default_chunk_ms, get_default_lookahead_ms
from dondo.model.config import build_config
from dondo.model.wav2vec2_bert import get_subsampling_factor
from dondo.publishing.card_rendering import PublisherInfo, list_iso_codes, render_card
from dondo.text.languages import UNDETERMINED, get_language_name

METRIC_NAMES = {"wer": "WER", "cer": "CER"}


@dataclass(frozen=True)
class StreamingExample:
    """The settings in the card's streaming snippet, and the word delay percentiles if they were measured with them."""

    chunk_ms: int
    look_ahead_ms: int
    word_delay_ms: dict[str, int | None] | None = None


@dataclass
class DatasetScores:
    """The latest scores on one set of rows, for each decoding configuration that the published files support."""

    name: str | None
    split: str | None
    evaluation_count: int = 0
    speaker_overlap_ratio: float | None = None
    language_id_accuracy: float | None = None
    is_leak_checked: bool = False
    dev_row_count: int = 0
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)


def render_model_card(
    repo_id: str,
    checkpoint_directory: Path,
    run_directory: Path | None,
    publisher_info: PublisherInfo,
    language_models: Sequence[LanguageModel],
    *,
    has_export: bool,
) -> str:
    """Render a repository's README.md, with its YAML metadata.

    Args:
        repo_id: OWNER/NAME on the Hub.
        checkpoint_directory: The checkpoint that is published.
        run_directory: Its training run. With None, the card has no scores or training details.
        publisher_info: The licence, credits and domain.
        language_models: The language models that are published with it.
        has_export: Whether an ONNX export is published with it.
    """
    info, config = ModelInfo.from_directory(checkpoint_directory), read_config(checkpoint_directory)
    record = read_run_record(run_directory) if run_directory else None
    origins = _get_origins(record)
    evaluations = _exclude_leaks(load_evaluations(run_directory), record) if run_directory and record else []
    datasets = _collect_scores(evaluations, info, language_models)
    codes = sorted(info.languages.keys() - {UNDETERMINED})
    amounts = _get_training_amounts(record, "languages")
    untrained_codes = [code for code in codes if amounts and code not in dict(amounts)]
    metadata = ModelCardData(
        language=list_iso_codes(codes),
        license=publisher_info.licence,
        library_name="transformers" if config["model_type"] == "wav2vec2-bert" else "dondo",
        pipeline_tag="automatic-speech-recognition",
        tags=["dondo", "wav2vec2-bert", *["streaming"] * bool(info.streaming), *["onnx"] * has_export],
        base_model=origins.base,
        datasets=sorted({name.partition(":")[0] for name in origins.data}) or None,
        model_name=repo_id.rpartition("/")[2],
        eval_results=list(_build_eval_results(datasets)) or None,
    )
    return render_card(
        "card.md",
        metadata,
        publisher_info,
        origins.data + origins.noise,
        repo_id=repo_id,
        info=info,
        codes=codes,
        untrained_codes=untrained_codes,
        example_language=min(codes, key=untrained_codes.__contains__, default=None),
        config=config,
        frame_ms=FRAME_MS * get_subsampling_factor(build_config(config)),
        streaming_example=_choose_streaming_example(info, datasets),
        is_transformers_compatible=metadata.library_name == "transformers",
        record=record,
        amounts=amounts,
        pseudo_labeled_amounts=_get_training_amounts(record, "pseudo_labeled"),
        stages=list(_summarize_stages(record)) if record else [],
        silent_tokens=sorted(
            {info.vocabulary.unknown_token, *info.vocabulary.special_tokens} & set(info.vocabulary.tokens)
        ),
        origins=origins,
        datasets=datasets,
        language_models=language_models,
        has_export=has_export,
    )


def _choose_streaming_example(info: ModelInfo, datasets: Sequence[DatasetScores]) -> StreamingExample:
    """Prefer the evaluated settings that are closest to the defaults, so that the card has scores for its snippet."""
    chunk_ms = get_default_chunk_ms(info)
    default = StreamingExample(chunk_ms, get_default_lookahead_ms(info, chunk_ms))
    evaluated = [
        StreamingExample(scores["chunk_ms"], scores["look_ahead_ms"], scores.get("word_delay_ms"))
        for dataset in datasets
        for scores in dataset.scores.values()
        if "chunk_ms" in scores
    ]
    return min(
        evaluated,
        key=lambda each: (abs(each.chunk_ms - default.chunk_ms), abs(each.look_ahead_ms - default.look_ahead_ms)),
        default=default,
    )


def _get_origins(record: RunRecord | None) -> Origins:
    if record and record.origins:
        return record.origins
    base = record.recipe["model"]["base"] if record else ""
    return Origins(base=base if base == "facebook/w2v-bert-2.0" or base.startswith(f"{HUB_OWNER}/w2v-bert-") else None)


def _get_training_amounts(record: RunRecord | None, key: str) -> list[tuple[str, dict[str, float]]]:
    """Return the rows and hours by language under `key`. Data that several stages train on is counted once."""
    corpora = [corpus["train"].get(key, {}) for corpus in record.data] if record else []
    corpora += [stage.pseudo_labeled for stage in record.stages] if record else []
    distinct = {(code, *amount.values()): (code, amount) for corpus in corpora for code, amount in corpus.items()}
    return [distinct[key] for key in sorted(distinct)]


def _summarize_stages(record: RunRecord) -> Iterator[dict[str, Any]]:
    for stage_config, stage in zip(record.recipe["stages"], record.stages, strict=True):
        mean_error_rates = {
            name: fmean(error_rates[name] for error_rates in stage.best.languages.values()) for name in METRIC_NAMES
        }
        yield {
            "name": stage.name,
            "learning_rate": stage_config["learning_rate"],
            "steps": stage.step,
            "best_step": stage.best.step,
        } | mean_error_rates


def _exclude_leaks(evaluations: list[EvaluationRecord], run_record: RunRecord) -> list[EvaluationRecord]:
    """Drop evaluations with training rows, and unchecked ones on an unsplit source if the run trained on one."""
    return [
        record
        for record in evaluations
        if not (
            (count := record.get("training_row_count"))
            or (count is None and run_record.has_held_out_dev_rows and not record["split"])
        )
    ]


def _collect_scores(
    records: list[EvaluationRecord], info: ModelInfo, language_models: Sequence[LanguageModel]
) -> list[DatasetScores]:
    published_lm_weights = {model.language: model.weights._asdict() for model in language_models}
    # Evaluations can share rows, as when one language is scored alone, so they are counted by split.
    split_counts = Counter(record["split"] for record in records)
    datasets: dict[str, DatasetScores] = {}
    for record in records:
        used_lm_weights = record["decoding"].get("language_models", {})
        uses_published_lms = all(published_lm_weights.get(code) == weights for code, weights in used_lm_weights.items())
        has_overrides = record["decoding"].get("hotwords") or record["prefix_frames"] not in ([], [info.prefix_frames])
        if (
            not record["final_model"]
            or record["failed"]
            or has_overrides
            or not uses_published_lms
            or record["split"] == "train"
        ):
            continue
        dataset = datasets.setdefault(
            record["rows"], DatasetScores(record["data"], record["split"], split_counts[record["split"]])
        )
        if record["training_speaker_share"] is not None:
            dataset.speaker_overlap_ratio = record["training_speaker_share"]
        dataset.is_leak_checked |= record.get("training_row_count") == 0
        dataset.dev_row_count = record.get("dev_row_count") or dataset.dev_row_count
        dataset.language_id_accuracy = record["language_id"] or dataset.language_id_accuracy
        decoding = ", language model" * bool(used_lm_weights) + ", no language named" * (not record["prefix"])
        decoding += ", no speech detection" * (not record.get("vad", True))
        conditions = {f"offline{decoding}": record["offline"]}
        for scores in record["streaming"]:
            look_ahead = f" with {scores['look_ahead_ms']} ms of look-ahead" * bool(scores["look_ahead_ms"])
            conditions[f"streamed at {scores['chunk_ms']} ms{look_ahead}{decoding}"] = scores
        for condition, scores in conditions.items():
            for variant in filter(None, (scores, scores.get("standard"))):
                policy = variant.get("policy", record["policy"])
                dataset.scores[condition + f", text policy {policy}" * (policy != info.rules.policy)] = variant
    return sorted(datasets.values(), key=lambda dataset: dataset.split != "test")


def _build_eval_results(datasets: Sequence[DatasetScores]) -> Iterator[EvalResult]:
    for dataset in (dataset for dataset in datasets if dataset.split != "dev"):
        repo_id, _, subset = (dataset.name or "").partition(":")
        for decoding, scores in dataset.scores.items():
            for code, error_rates in scores["languages"].items():
                for metric, label in METRIC_NAMES.items():
                    yield EvalResult(
                        task_type="automatic-speech-recognition",
                        dataset_type=repo_id or "local",
                        dataset_name=f"{repo_id or 'Local data'}, {get_language_name(code)}",
                        dataset_config=subset or code,
                        dataset_split=dataset.split,
                        metric_type=metric,
                        metric_name=f"{label} ({decoding})",
                        metric_value=round(error_rates[metric], 2),
                    )
