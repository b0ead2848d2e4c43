"""`transformers.Trainer` for CTC: packed microbatches, a loss normalised per step, and non-finite steps skipped."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from dondo.errors import DondoError
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.training.data.dataset import MicrobatchDataset
from dondo.training.data.microbatch import Microbatch
from dondo.training.distributed import PROCESS_GROUP_TIMEOUT, ignore_fsdp_view_warning, ignore_sigterm_in_worker
from dondo.training.losses import LOSS_NAMES, compute_loss_terms, sum_loss_terms
from dondo.training.timing import PhaseTimer

ENCODER_PREFIXES = ("wav2vec2_bert.feature_projection.", "wav2vec2_bert.encoder.")  # The rest is the head.
LANGUAGE_HEAD_LR_FACTOR = 10  # The classifier is zero-initialised, and only rows without a prefix train it.
MAX_CONSECUTIVE_SKIPS = 5
MAX_CONSECUTIVE_SKIPS_FP16 = 25  # The loss scaler skips one step each time it halves its scale.

log = logging.getLogger(__name__)


class NonFiniteGuard(TrainerCallback):
    """Skips a step whose gradient is not finite. Gradients are already all-reduced, so all processes agree.

    Fused AdamW skips the update when `found_inf` is set. Reading it at log time avoids a device sync.
    """

    def __init__(self, skipped_steps: list[int]) -> None:
        self.skipped_steps = skipped_steps
        self.consecutive_skips = 0
        self.pending_flags: dict[int, Tensor] = {}  # `found_inf` by step, still on the device.
        self.gradient_norm = torch.zeros(())  # Of the current step, set by the trainer.

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        norm = self.gradient_norm
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # A DTensor under FSDP.
        self.pending_flags[state.global_step + 1] = found_inf = (~norm.isfinite()).float()
        if not args.fp16:  # In fp16 the loss scaler sets it.
            optimizer.optimizer.found_inf = found_inf

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        flags, self.pending_flags = self.pending_flags, {}
        for step, found_inf in flags.items():
            self.consecutive_skips = self.consecutive_skips + 1 if found_inf else 0
            self.skipped_steps += [step] * bool(found_inf)
            if found_inf and not args.fp16:
                log.warning("Skipped step %d: its gradient is not finite.", step)
            if self.consecutive_skips >= (MAX_CONSECUTIVE_SKIPS_FP16 if args.fp16 else MAX_CONSECUTIVE_SKIPS):
                raise DondoError(
                    f"Training stopped: {self.consecutive_skips} steps in a row had a non-finite gradient. The "
                    "saved checkpoints are intact. Start a run with a lower learning_rate, or with precision=fp32."
                )


class _DeviceDataLoader(DataLoader[Any]):
    """Copies microbatches to the device without blocking. Trainer's own copy would wait for the previous step."""

    device: torch.device
    timer: PhaseTimer

    def __iter__(self) -> Any:
        batches = super().__iter__()
        for _ in range(len(self)):
            with self.timer.measure("data_loading", synchronize=False):
                batch = next(batches)
            if isinstance(batch, DondoError):
                raise batch
            yield {"microbatch": batch.to(self.device)}  # Trainer requires a mapping.


class CtcTrainer(Trainer):
    """Trains one stage on a `MicrobatchDataset`, and logs each loss term.

    Args:
        model: The model, on its device and with its frozen layers set.
        args: From `build_training_arguments`. Its `learning_rate` applies to the encoder.
        dataset: This process's microbatches.
        first_step: The number of optimiser steps already done, when resuming.
        start_layer: The layer at which time masks and cached activations enter.
        head_learning_rate: For parameters outside the encoder. By default the encoder's.
        output_learning_rate: For `lm_head`. By default `head_learning_rate`.
        validate: Returns the dev metrics.
        save_checkpoint: Replaces Trainer's own checkpoint saving.
        skipped_steps: Steps with a non-finite gradient are appended to this list.
        timer: Receives the data loading time.
        **options: Passed to `Trainer`.
    """

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: Wav2Vec2BertForCTC,
        args: TrainingArguments,
        dataset: MicrobatchDataset,
        *,
        first_step: int = 0,
        start_layer: int = 0,
        head_learning_rate: float | None = None,
        output_learning_rate: float | None = None,
        validate: Callable[[], dict[str, float]] = dict,
        save_checkpoint: Callable[[Trainer], None] = lambda _: None,
        skipped_steps: list[int] | None = None,
        timer: PhaseTimer | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model=model, args=args, train_dataset=dataset, **options)
        self.first_step = first_step
        self.start_layer = start_layer
        self.head_learning_rate = head_learning_rate or args.learning_rate
        self.output_learning_rate = output_learning_rate or self.head_learning_rate
        self.validate = validate
        self.save_checkpoint = save_checkpoint
        self.timer = timer or PhaseTimer()
        # Each loss term's total and item count since the last log.
        self.loss_sums = torch.zeros(len(LOSS_NAMES), 2, device=args.device)
        self.guard = NonFiniteGuard([] if skipped_steps is None else skipped_steps)
        self.add_callback(self.guard)
        self.remove_callback(PrinterCallback)

    def train(self, *arguments: Any, **options: Any) -> Any:
        with ignore_fsdp_view_warning():
            return super().train(*arguments, **options)

    def get_train_dataloader(self) -> DataLoader[Any]:
        # Not prepared by accelerate: the dataset holds only this process's microbatches.
        dataset = self.train_dataset
        loader = _DeviceDataLoader(
            dataset,
            batch_size=None,
            sampler=range(self.first_step * dataset.accumulation, len(dataset)),
            num_workers=self.args.dataloader_num_workers,
            pin_memory=self.args.device.type == "cuda",
            worker_init_fn=ignore_sigterm_in_worker,
        )
        loader.device, loader.timer = self.args.device, self.timer
        return loader

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                decay = self.args.weight_decay if parameter.ndim > 1 else 0.0
                groups[self._get_peak_learning_rate(name), decay].append(parameter)
        optimizer_class, options = self.get_optimizer_cls_and_kwargs(self.args, self.model)
        self.optimizer = optimizer_class(
            [{"params": params, "lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()],
            **options,
        )
        return self.optimizer

    def _get_peak_learning_rate(self, name: str) -> float:
        if name.startswith(ENCODER_PREFIXES):
            return self.args.learning_rate
        if name.startswith("lm_head."):
            return self.output_learning_rate
        return self.head_learning_rate * (LANGUAGE_HEAD_LR_FACTOR if ".language_head.classifier." in name else 1)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Microbatch], *_: Any, **__: Any) -> Tensor:
        """Return this microbatch's contribution to the step's loss."""
        batch = inputs["microbatch"]
        torch.manual_seed(batch.seed)  # Dropout then depends on the step alone, and a resumed run repeats it.
        terms = compute_loss_terms(model, self.model.config, batch, self.start_layer)
        for name, term in terms.items():
            if term.weight:
                self.loss_sums[LOSS_NAMES.index(name), 0] += term.total.detach()
                self.loss_sums[LOSS_NAMES.index(name), 1] += term.item_count
        return sum_loss_terms(terms)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        """Pass the norm to `NonFiniteGuard`: no callback receives it, and recomputing it would read every gradient."""
        self.guard.gradient_norm = super()._clip_grad_norm(model)
        return self.guard.gradient_norm

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        self.save_checkpoint(self)

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        if "loss" in logs:
            sums = zip(LOSS_NAMES, self.accelerator.reduce(self.loss_sums).tolist(), strict=True)
            logs |= {name: total / item_count for name, (total, item_count) in sums if item_count}
            self.loss_sums.zero_()
        super().log(logs, *arguments, **options)

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        metrics = {f"eval_{name}": value for name, value in self.validate().items()}
        self.log(metrics)
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


def build_training_arguments(
    output_directory: str, device: torch.device, dtype: torch.dtype, **options: Any
) -> TrainingArguments:
    """Build the `TrainingArguments` that `CtcTrainer` requires. Callbacks decide when to evaluate and save.

    Args:
        output_directory: The stage's checkpoint directory.
        device: The training device.
        dtype: The mixed-precision dtype, or `torch.float32`.
        **options: Further `TrainingArguments` fields.
    """
    arguments = TrainingArguments(
        output_dir=output_directory,
        use_cpu=device.type == "cpu",
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        optim="adamw_torch_fused",
        save_strategy="no",
        ignore_data_skip=True,
        ddp_timeout=int(PROCESS_GROUP_TIMEOUT.total_seconds()),
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        **{"report_to": "none", **options},
    )
    # With several visible GPUs and no launcher, Trainer would use DataParallel, which cannot split a packed batch.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments
