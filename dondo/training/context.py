"""Loading what a run needs before its first step, and building each stage's model and dataset from it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.fingerprints import ROLE_TRAIN
from dondo.artifacts.prepared_corpus import is_prepared_corpus, read_prepared_record
from dondo.artifacts.run import Origins
from dondo.audio.fbank import FRAMES_PER_S
from dondo.data.findings import CheckedRow
from dondo.data.fingerprints import Fingerprints
from dondo.data.noise import NoiseMixer
from dondo.evaluation.leakage import find_fingerprints
from dondo.hub import get_public_hub_id
from dondo.inference.checkpoint import list_weight_versions
from dondo.model.loading import load_model
from dondo.model.ops import KernelSet
from dondo.model.ops.selection import select_kernels
from dondo.model.precision import choose_dtype
from dondo.model.wav2vec2_bert import get_subsampling_factor
from dondo.training.adaptation import TrainingModules
from dondo.training.data.augmentation import Augmenter
from dondo.training.data.corpus import Corpus, load_corpora
from dondo.training.data.dataset import AuxiliaryLosses, MicrobatchDataset
from dondo.training.data.examples import ExampleSequence, join_rows
from dondo.training.data.sampler import Batching, DurationBatchSampler
from dondo.training.data.semantic_targets import SemanticTargets
from dondo.training.data.spec_augment import SpecAugment
from dondo.training.distillation import Teacher
from dondo.training.distributed import pause_gc
from dondo.training.model_init import BaseCheckpoint, calibrate_base
from dondo.training.plan import StageConfig, compute_stage_key, plan_stages
from dondo.training.recipe.schema import Recipe
from dondo.training.run_directory import RunDirectory
from dondo.training.streaming_plan import StreamingPlan

MAX_JOINED_S = 30


@dataclass(frozen=True)
class RunContext:
    """The loaded inputs of a run, and the configuration of its stages."""

    recipe: Recipe
    distributed_state: PartialState
    dtype: torch.dtype
    kernels: KernelSet
    batching: Batching
    base: BaseCheckpoint
    info: ModelInfo
    stages: tuple[StageConfig, ...]
    corpora: list[Corpus]  # One for each stage.
    streaming: StreamingPlan
    augmenter: Augmenter | None
    semantic_targets: SemanticTargets | None
    teacher: Teacher | None
    # By stage index, once that stage has begun.
    pseudo_labeled_rows: dict[int, list[CheckedRow]] = field(default_factory=dict)

    @property
    def start_layer(self) -> int:
        """The layers below this index are frozen in every stage."""
        return self.stages[0].start_layer

    def load_stage_model(self, index: int, checkpoint: Path | None) -> TrainingModules:
        """The model for stage `index` on its device, from a `checkpoint` of this run or else from the base."""
        config = self.stages[index]
        model = load_model(checkpoint) if checkpoint else self.base.initialize_model(self.info, self.recipe)
        model.config.dondo = config.info.to_config_entry()
        model.freeze_layers(config.frozen_layers)
        adaptation = TrainingModules(model, self.recipe.lora, config.start_layer, self._semantic_dim, checkpoint)
        model.to(self.distributed_state.device)
        model.set_kernels(self.kernels)
        return adaptation

    def build_dataset(self, index: int, accumulation: int) -> MicrobatchDataset:
        """This process's microbatches for stage `index`, with `accumulation` of them in each optimiser step."""
        recipe, config = self.recipe, self.stages[index]
        get_embedding = self.semantic_targets.get_embedding if self.semantic_targets else None
        rows = self.corpora[index].train
        replay_start = len(rows) - config.corpus.replay_row_count
        joined_ratio = recipe.streaming.joined_share if config.info.streaming else 0.0
        max_joined_s = min(MAX_JOINED_S, config.data.max_duration_s, recipe.batch.seconds)
        transcribed, pseudo_labeled, replay = (
            join_rows(part, joined_ratio, max_joined_s, recipe.seed)
            for part in (rows[:replay_start], self.pseudo_labeled_rows.get(index, []), rows[replay_start:])
        )
        clips = transcribed + pseudo_labeled + replay
        examples = ExampleSequence(clips, config.info, config.unprefixed_ratio, recipe.seed, get_embedding)
        sampler = DurationBatchSampler(
            examples.frame_counts,
            examples.languages,
            recipe.batch.seconds * FRAMES_PER_S,
            config.data.balance,
            (recipe.seed, index),
            len(replay),
            config.data.replay_share,
            pseudo_row_count=len(pseudo_labeled),
            pseudo_ratio=config.data.unlabeled_share,
            stride=get_subsampling_factor(self.base.config),
            batching=self.batching,
        )
        return MicrobatchDataset(
            examples,
            sampler,
            config.stage.get_step_count(sampler.steps_per_epoch),
            SpecAugment(config.time_mask_ratio, config.time_mask_frames, config.frequency_mask_bins),
            accumulation,
            self.distributed_state.process_index,
            self.distributed_state.num_processes,
            self.kernels.capacity_multiple,
            chunk_sampler=self.streaming.build_chunk_sampler(index),
            augmenter=self.augmenter,
            augmented_copies=config.augmented_copies,
            auxiliary=AuxiliaryLosses(
                config.language_id_weight, recipe.semantic.weight, recipe.semantic.distance, self._semantic_dim
            ),
        )

    def compute_stage_key(self, index: int) -> str | None:
        """The key of stage `index` in a `StageCache`, or None if it depends on this run's pseudo-labels."""
        if any(config.labeling_stage is not None for config in self.stages[: index + 1]):
            return None
        run_inputs = {
            "batching": self.batching,
            "adapter": self.base.config.add_adapter,
            "teacher": self.teacher and list_weight_versions(self.teacher.directory),
            "base": list_weight_versions(self.base.directory),
            "noise": self.augmenter and self.augmenter.noise and list(self.augmenter.noise.checksums),
            "dtype": str(self.dtype),
        }
        return compute_stage_key(self.recipe, self.stages[: index + 1], run_inputs)

    @property
    def _semantic_dim(self) -> int:
        return self.semantic_targets.embedding_size if self.semantic_targets else 0


def prepare_run(run: RunDirectory, state: PartialState) -> RunContext:
    """Load and validate the base model and the data, plan the stages, and only then record the launch in `run`.

    Raises:
        DondoError: If the recipe does not fit the base model, the data or the hardware.
    """
    recipe = run.recipe
    dtype = choose_dtype(recipe.precision, state.device)
    base = BaseCheckpoint.from_recipe(recipe, run.record.defaults_version)
    augmenter = _load_augmenter(run, base, state)
    saved_info = ModelInfo.from_directory(run.latest_checkpoint) if run.latest_checkpoint else None
    # A resumed run reads its data under the text rules and the language names that it started with.
    stage_corpora, corpora = _load_stage_corpora(run, base, saved_info or base.info, state)
    train_rows = [row for corpus in corpora for row in corpus.train]
    languages = {row.utterance.language for row in train_rows}
    teacher = Teacher.from_recipe(recipe, languages) if recipe.model.teacher and not run.record.finished else None
    with run.timer.measure("kernel_setup"):
        kernels = select_kernels(base.config, state.device, dtype, recipe.kernels, training=True)
    if saved_info:  # A resumed run keeps its vocabulary, language ids and prefix length.
        prefix_optional = base.is_prefix_optional(recipe, languages)
        info = replace(saved_info, prefix_optional=prefix_optional, streaming=base.info.streaming)
    else:
        dev_utterances = [row.utterance for corpus in corpora for row in corpus.dev]
        base, run.record.prefix_scores = calibrate_base(base, recipe, dev_utterances, dtype, kernels, state)
        info = base.build_model_info(recipe, [row.text for row in train_rows], languages)
    for corpus in corpora:
        corpus.validate_dev_languages(info)
    streaming = StreamingPlan.from_recipe(recipe, base, stage_corpora)
    stages = plan_stages(
        recipe,
        [corpus.summary for corpus in stage_corpora],
        [replace(info, streaming=streaming.get_chunk_training(index)) for index in range(len(recipe.stages))],
        layer_count=base.config.num_hidden_layers,
        activation_bytes_per_frame=base.config.hidden_size * dtype.itemsize,
    )
    needs_targets = recipe.semantic.weight and not run.record.finished
    targets = SemanticTargets(recipe.semantic, train_rows, state) if needs_targets else None

    if not run.record.stages:
        sources = dict.fromkeys(
            source for stage in stages for source in (*stage.data.train, *stage.data.replay, *stage.data.unlabeled)
        )
        run.record.origins = find_origins(recipe.model.base, sources, recipe.augment.noise)
        run.record.origins.teacher = recipe.model.teacher and get_public_hub_id(recipe.model.teacher)
    dropped_rows = [row for corpus in corpora for row in corpus.dropped]
    run.record_launch([corpus.to_json() for corpus in corpora], dropped_rows, _describe_hardware(state, dtype))
    run.write_fingerprints(_compute_fingerprints([base.directory, *([teacher.directory] if teacher else [])], corpora))
    batching = run.record.batching
    return RunContext(
        recipe,
        state,
        dtype,
        kernels,
        batching,
        base,
        info,
        stages,
        stage_corpora,
        streaming,
        augmenter,
        targets,
        teacher,
    )


def find_origins(base: str, data_sources: Iterable[str], noise_sources: Iterable[str]) -> Origins:
    """The Hub ids among a run's inputs. Resolved at launch, because elsewhere a relative path can look like one."""
    names = [name for source in data_sources for name in _find_public_names(source)]
    return Origins(
        base=get_public_hub_id(base),
        data=sorted(set(filter(None, names))),
        noise=sorted(set(filter(None, map(get_public_hub_id, noise_sources)))),
        has_local_data=None in names,
    )


def _find_public_names(source: str) -> list[str | None]:
    """A prepared corpus stands for the sources that it was prepared from, whose stored paths are absolute."""
    path = Path(source).expanduser()
    if path.exists() and is_prepared_corpus(directory := path if path.is_dir() else path.parent):
        return [get_public_hub_id(name) for name in read_prepared_record(directory).sources]
    return [get_public_hub_id(source)]


def _load_augmenter(run: RunDirectory, base: BaseCheckpoint, state: PartialState) -> Augmenter | None:
    augment, noise = run.recipe.augment, None
    if not augment.is_enabled:
        return None
    if augment.noise:
        with state.main_process_first():
            noise = NoiseMixer.from_sources(augment.noise, run.audio_info_directory, progress=state.is_main_process)
    return Augmenter(augment, noise, get_subsampling_factor(base.config))


def _load_stage_corpora(
    run: RunDirectory, base: BaseCheckpoint, text_info: ModelInfo, state: PartialState
) -> tuple[list[Corpus], list[Corpus]]:
    """The corpus of each stage, and the distinct corpora. Stages with equal `data` sections share one object."""
    stage_sections = [run.recipe.get_stage_data(stage) for stage in run.recipe.stages]
    sections = {section.model_dump_json(): section for section in stage_sections}
    with run.timer.measure("data_checks"), pause_gc():
        corpora = load_corpora(
            list(sections.values()),
            base,
            state,
            run.audio_info_directory,
            text_info=text_info,
            drops_dev_rows=run.record.drops_dev_rows,
        )
    corpus_by_section = dict(zip(sections, corpora, strict=True))
    return [corpus_by_section[section.model_dump_json()] for section in stage_sections], corpora


def _describe_hardware(state: PartialState, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name() if state.device.type == "cuda" else state.device.type,
        "processes": state.num_processes,
        "precision": str(dtype).removeprefix("torch."),
    }


def _compute_fingerprints(checkpoints: Iterable[Path], corpora: Iterable[Corpus]) -> Iterator[Fingerprints]:
    """Those of the training audio of `checkpoints`, where it is known, and of each corpus."""
    for path in filter(None, map(find_fingerprints, checkpoints)):
        yield Fingerprints.from_file(path).select_role(ROLE_TRAIN)
    for corpus in corpora:
        yield corpus.compute_fingerprints()
