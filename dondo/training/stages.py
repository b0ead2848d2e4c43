"""Training one stage: its model, dataset, Trainer, validation and checkpoints."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from transformers import TrainerCallback, TrainingArguments

from dondo.artifacts.run import SHARDED_WEIGHTS_FILE, StageRecord
from dondo.decoding.language_model import choose_language_models
from dondo.errors import DondoError, JobInterrupted
from dondo.evaluation.report import Report
from dondo.inference.backends.pytorch import TorchBackend
from dondo.inference.recognizer import Recognizer
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.training.adaptation import TrainingModules
from dondo.training.callbacks import StageMonitor
from dondo.training.checkpointing import CheckpointWriter
from dondo.training.context import RunContext
from dondo.training.data.activation_cache import ActivationCache, ActivationCacheBackend
from dondo.training.data.dataset import MicrobatchDataset
from dondo.training.data.soft_targets import SoftTargets
from dondo.training.distributed import StopRequest, gather_full_model, get_dataloader_worker_count, is_sharded
from dondo.training.execution import ExecutionPlanner
from dondo.training.model_init import build_processor
from dondo.training.plan import StageConfig
from dondo.training.recipe.schema import Stage
from dondo.training.run_directory import RunDirectory
from dondo.training.self_training import PseudoLabels, report_dev_selection, set_dev_tolerance
from dondo.training.tracking import WandbLogger
from dondo.training.trainer import CtcTrainer, build_training_arguments
from dondo.training.validation import DISTORTED, ValidationCondition, Validator

LOGGING_STEPS = 10

log = logging.getLogger(__name__)


class _SaveOnEvaluation(TrainerCallback):
    """Runs after the caller's callbacks: an evaluation that they request may be the best, and needs its checkpoint."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= control.should_evaluate


@dataclass
class StageRunner:
    """Trains the stages of one run, each from the run's latest checkpoint."""

    run: RunDirectory
    context: RunContext
    planner: ExecutionPlanner
    wandb_run: Any  # None without Weights & Biases.
    callbacks: Sequence[TrainerCallback]
    stop_request: StopRequest = field(default_factory=StopRequest)
    validators: dict[str, Validator] = field(default_factory=dict)  # At most one, by its dev set's fingerprint.

    def run_stage(self, index: int, stage: Stage) -> None:
        """Start or resume the stage at `index`, and train it to its end.

        Raises:
            JobInterrupted: After saving a checkpoint, if SIGTERM or a callback stopped the stage.
        """
        run, context, config = self.run, self.context, self.context.stages[index]
        labels = PseudoLabels(run, context)
        pseudo_labeled = labels.load(config, partial(self._load_labeler, config))
        soft_targets = self._cache_soft_targets(config)
        with run.timer.measure("kernel_setup"):
            self.planner.fit_to_memory(index, lambda index: self._load_model(index).model)
        adaptation = self._load_model(index)
        model, dataset = adaptation.model, context.build_dataset(index, self.planner.get_accumulation(index))
        dataset.soft_targets = soft_targets
        cache = self._build_activation_cache(config, model)
        if cache:
            self._fill_activation_cache(cache, model, dataset)
        if index == len(run.record.stages):
            run.record.stages.append(StageRecord(stage.name, dataset.step_count, pseudo_labeled=pseudo_labeled))
            if stage.pseudo_label and pseudo_labeled:
                set_dev_tolerance(run.record.stages[index], context.recipe, context.corpora[index])
        record = run.record.stages[index]
        with run.timer.measure("kernel_setup"):
            execution = self.planner.configure(index, model, dataset)
        record.execution = execution._asdict()
        log.info("%s: %s.", stage.name, ", ".join(f"{key}={value}".lower() for key, value in record.execution.items()))
        conditions: list[ValidationCondition] = [*context.streaming.get_validation_chunk_sizes(index)]
        if context.recipe.augment.applies_to_dev:
            conditions.append(DISTORTED)
        score_dev, writer = partial(self.score_dev, model, cache, index), CheckpointWriter(run, adaptation)
        monitor = StageMonitor(
            run,
            stage,
            record,
            score_dev,
            labels.build_collapse_check(config, partial(self._build_recognizer, model, cache, index)),
            conditions,
            context.distributed_state,
            self.stop_request,
            writer,
            dataset.sampler,
        )
        loggers = [WandbLogger(self.wandb_run, monitor)] if self.wandb_run else []
        trainer = CtcTrainer(
            model,
            self._build_training_arguments(stage, dataset, execution.gradient_checkpointing),
            dataset,
            first_step=record.step,
            start_layer=cache.layer_count if cache else config.start_layer,
            head_learning_rate=stage.head_learning_rate,
            output_learning_rate=stage.output_learning_rate,
            validate=monitor.validate,
            save_checkpoint=monitor.save_checkpoint,
            skipped_steps=record.skipped_steps,
            timer=run.timer,
            callbacks=[monitor, *loggers, *self.callbacks, _SaveOnEvaluation()],
            processing_class=build_processor(config.info.vocabulary),
        )
        self._run_trainer(config, record, monitor, trainer)
        if self.stop_request.is_requested() or not record.finished:
            raise JobInterrupted(
                f"Stopped in {stage.name}, and saved at step {record.step}. The same command resumes it."
            )
        log.info("%s: %.1f audio seconds per second.", stage.name, record.audio_seconds / record.step_seconds)
        if stage.pseudo_label and pseudo_labeled:
            report_dev_selection(record)

    def _load_labeler(self, config: StageConfig) -> Recognizer:
        """The best model so far in a round of self-training, and otherwise the teacher."""
        context = self.context
        if context.teacher and not config.stage.pseudo_label:
            return context.teacher.load_recognizer(
                context.distributed_state.device,
                self.run.cache_directory,
                stores_outputs=context.recipe.model.teacher_weight > 0,
            )
        model, paths = self._load_model(config.index).model, context.recipe.self_training.language_model
        cache = self._build_activation_cache(config, model)
        # Half of the limit is left for the training rows.
        max_bytes = context.recipe.cache_gb * 1e9 / 2
        backend = ActivationCacheBackend(model, cache, max_bytes) if cache else TorchBackend(model, context.dtype)
        return Recognizer(
            backend, config.info, choose_language_models(paths or True, context.base.directory, config.info)
        )

    def _cache_soft_targets(self, config: StageConfig) -> SoftTargets | None:
        context, vocabulary = self.context, config.info.vocabulary
        if not (context.teacher and (weight := context.recipe.model.teacher_weight)):
            return None
        rows = context.corpora[config.index].train + context.pseudo_labeled_rows.get(config.index, [])
        with self.run.timer.measure("teacher"):
            store = context.teacher.cache_posteriors(
                rows, vocabulary, self.run.cache_directory, context.distributed_state
            )
        return SoftTargets(store, vocabulary.blank_id, weight)

    def _run_trainer(
        self, config: StageConfig, record: StageRecord, monitor: StageMonitor, trainer: CtcTrainer
    ) -> None:
        run, streaming = self.run, self.context.streaming
        checkpoint = run.path / record.checkpoint if record.checkpoint else None
        if checkpoint and (checkpoint / SHARDED_WEIGHTS_FILE).exists() != is_sharded():
            preposition = "without" if is_sharded() else "with"
            raise DondoError(
                f"The stage {config.name} was begun {preposition} FSDP. "
                f"Resume it {preposition} FSDP, on any number of processes."
            )
        # The SIGTERM handler outlasts the writer, whose exit waits for the last checkpoint.
        with ExitStack() as signal_handler, run.timer.measure("checkpoints"), monitor.writer:
            if checkpoint:
                log.info("Resuming %s at step %d.", config.name, record.step)
            elif not record.evaluations and streaming.get_chunk_training(config.index) == streaming.get_chunk_training(
                config.index - 1
            ):
                # An initial model with other streaming settings could win on dev, and so discard the stage's purpose.
                self._evaluate_initial_model(config, monitor, trainer)
            signal_handler.enter_context(self.stop_request.handle_sigterm())
            with run.timer.measure("steps"):
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            if record.step < trainer.state.global_step:  # A callback stopped the Trainer between two checkpoints.
                monitor.save_checkpoint(trainer)

    def _load_model(self, index: int) -> TrainingModules:
        with self.run.timer.measure("model_loading"):
            return self.context.load_stage_model(index, self.run.latest_checkpoint)

    def _build_activation_cache(self, config: StageConfig, model: Wav2Vec2BertForCTC) -> ActivationCache | None:
        depths = config.cached_depths
        return ActivationCache(self.run.cache_directory, model, depths, self.context.dtype) if depths else None

    def _fill_activation_cache(
        self, cache: ActivationCache, model: Wav2Vec2BertForCTC, dataset: MicrobatchDataset
    ) -> None:
        """Attach `cache` to `dataset`, unless its rows differ at each use or, with the pseudo-labelled, do not fit."""
        context = self.context
        frame_count = dataset.sampler.frames.sum() * max(1, dataset.augmented_copies)
        byte_count = frame_count * model.config.hidden_size * context.dtype.itemsize
        if (dataset.augmenter and not dataset.augmented_copies) or byte_count > context.recipe.cache_gb * 1e9:
            return
        with self.run.timer.measure("activation_cache"):
            cache.fill(model, dataset.list_distinct_examples(), context.distributed_state)
        dataset.get_cached = cache.store.load

    def _evaluate_initial_model(self, config: StageConfig, monitor: StageMonitor, trainer: CtcTrainer) -> None:
        """Enter the stage's initial model into model selection as step 0, so that no stage worsens the dev score."""
        run, base = self.run, self.context.base
        if config.reuses_dev_set:
            monitor.record.evaluations.append(replace(run.record.stages[config.index - 1].best, step=0))
        elif config.index or base.has_head:
            monitor.validate()
            if not config.index:
                checkpoint = run.get_checkpoint_directory(config.name, 0)
                # Before any training, the model requires its prefix exactly if the base does.
                entry = trainer.model.config.dondo
                trainer.model.config.dondo = entry | {"prefix_optional": base.info.prefix_optional}
                monitor.writer.save(trainer, checkpoint, resumable=False)
                monitor.writer.wait()
                trainer.model.config.dondo = entry
                run.set_best_checkpoint(checkpoint)
            monitor.writer.commit(run.best_checkpoint, monitor.dev_rows)

    def _build_training_arguments(
        self, stage: Stage, dataset: MicrobatchDataset, gradient_checkpointing: bool
    ) -> TrainingArguments:
        recipe, device = self.context.recipe, self.context.distributed_state.device
        # Transformers' TensorBoard callback reads its directory only from the environment.
        os.environ["TENSORBOARD_LOGGING_DIR"] = str(self.run.path / "tensorboard" / stage.name)
        return build_training_arguments(
            str(self.run.get_stage_directory(stage.name)),
            device,
            self.context.dtype,
            max_steps=dataset.step_count,
            learning_rate=stage.learning_rate,
            lr_scheduler_type="constant_with_warmup" if stage.schedule == "constant" else stage.schedule,
            warmup_steps=int(stage.warmup_share * dataset.step_count),
            adam_beta1=stage.betas[0],
            adam_beta2=stage.betas[1],
            weight_decay=recipe.weight_decay,
            max_grad_norm=recipe.max_grad_norm,
            gradient_accumulation_steps=dataset.accumulation,
            activation_checkpointing=gradient_checkpointing,
            dataloader_num_workers=get_dataloader_worker_count(device)
            if recipe.batch.workers is None
            else recipe.batch.workers,
            ddp_find_unused_parameters=recipe.model.layerdrop > 0,
            logging_steps=LOGGING_STEPS,
            report_to="tensorboard" if "tensorboard" in recipe.report_to else "none",
            run_name=self.run.path.name,
            seed=recipe.seed,
        )

    def score_dev(
        self, model: Wav2Vec2BertForCTC, cache: ActivationCache | None, index: int, condition: ValidationCondition
    ) -> Report:
        """Score `model` on the dev set of stage `index`: offline, augmented, or streaming at a chunk size in ms."""
        context, corpus, config = self.context, self.context.corpora[index], self.context.stages[index]
        recognizer = self._build_recognizer(model, None if isinstance(condition, int) else cache, index)
        fingerprint = config.corpus.dev_fingerprint
        if fingerprint not in self.validators:
            augment = context.augmenter.augment_validation_waveform if context.augmenter else None
            utterances = [row.utterance for row in corpus.dev]
            self.validators = {
                fingerprint: Validator(utterances, config.corpus.dev_seconds, augment, context.distributed_state)
            }
        return self.validators[fingerprint].score(recognizer, condition)

    def _build_recognizer(self, model: Wav2Vec2BertForCTC, cache: ActivationCache | None, index: int) -> Recognizer:
        """A recogniser of the weights that stage `index` is training. All processes must call this."""
        model = gather_full_model(model)
        backend = ActivationCacheBackend(model, cache) if cache else TorchBackend(model, self.context.dtype)
        backend.batch_frames = self.planner.limit_validation_frames(index, backend.batch_frames)
        return Recognizer(backend, self.context.stages[index].info)
