"""How each stage is executed: gradient accumulation, gradient checkpointing, compilation and CUDA graphs."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from accelerate.utils import gather_object

from dondo.audio.fbank import FRAMES_PER_S
from dondo.model.compilation import compile_layers, has_trained_layers
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.training import memory
from dondo.training.context import RunContext
from dondo.training.cuda_graphs import MAX_GRAPH_CAPACITY, enable_cuda_graphs
from dondo.training.data.dataset import MicrobatchDataset
from dondo.training.distributed import is_sharded
from dondo.training.memory import MemoryPlan


class Execution(NamedTuple):
    """The field names are stored in `run.json`."""

    kernels: str
    compile: bool
    cuda_graphs: bool
    accumulation: int
    gradient_checkpointing: bool


@dataclass
class ExecutionPlanner:
    """Chooses each stage's `Execution` from the recipe and the available memory."""

    context: RunContext
    _memory_plans: dict[int, MemoryPlan] = field(default_factory=dict)  # By stage index; empty on a CPU.
    _compilation_failed: bool = False

    def fit_to_memory(self, first_index: int, load_model: Callable[[int], Wav2Vec2BertForCTC]) -> None:
        """On a GPU, fit every remaining stage now, so that a later one cannot run out of memory hours into the run."""
        context, recipe = self.context, self.context.recipe
        # The length of the pseudo-labelled clips is not known before their stage begins.
        is_planned = self._memory_plans and first_index not in context.pseudo_labeled_rows
        if is_planned or not memory.raises_out_of_memory(context.distributed_state.device):
            return
        by_workload: dict[object, MemoryPlan] = {}
        for index in range(first_index, len(recipe.stages)):
            workload = (
                context.stages[index].frozen_layers,
                id(context.corpora[index]),
                index in context.pseudo_labeled_rows,
                bool(context.streaming.get_chunk_training(index)),
            )
            if workload not in by_workload:
                model, dataset = load_model(index), context.build_dataset(index, recipe.batch.accumulation)
                self._compile(model, dataset)
                memory_plan = memory.fit_by_trial(
                    model, dataset, context.dtype, context.start_layer, recipe.gradient_checkpointing
                )
                del model
                gc.collect()  # A model with LoRA is in a reference cycle.
                by_workload[workload] = MemoryPlan.merge(gather_object([memory_plan]))
            self._memory_plans[index] = by_workload[workload]

    def get_accumulation(self, index: int) -> int:
        return self._memory_plans[index].accumulation if self._memory_plans else self.context.recipe.batch.accumulation

    def limit_validation_frames(self, index: int, batch_frames: int) -> int:
        """If memory is limited, cap `batch_frames` at the size of a microbatch, which is known to fit."""
        if not (memory_plan := self._memory_plans.get(index)) or memory_plan.fits_cuda_graphs:
            return batch_frames
        microbatch_s = self.context.recipe.batch.seconds / (
            memory_plan.accumulation * self.context.distributed_state.num_processes
        )
        return min(batch_frames, int(microbatch_s * FRAMES_PER_S) + 1)

    def configure(self, index: int, model: Wav2Vec2BertForCTC, dataset: MicrobatchDataset) -> Execution:
        """Compile `model` and enable CUDA graphs where they apply. The trainer enables gradient checkpointing."""
        context, recipe, memory_plan = self.context, self.context.recipe, self._memory_plans.get(index)
        checkpointing = memory_plan.gradient_checkpointing if memory_plan else recipe.gradient_checkpointing
        if checkpointing is None:
            checkpointing = not memory.fits_in_host_memory(model, dataset, context.dtype)
        is_compiled = self._compile(model, dataset)
        uses_graphs = (
            recipe.cuda_graphs
            and self._is_traceable()
            and not (checkpointing or recipe.model.layerdrop or is_sharded())
            and dataset.typical_capacity <= MAX_GRAPH_CAPACITY
            and bool(memory_plan and memory_plan.fits_cuda_graphs)
            and enable_cuda_graphs(model, context.dtype, dataset.typical_capacity, context.start_layer)
        )
        return Execution(model.kernels.name, is_compiled, uses_graphs, dataset.accumulation, checkpointing)

    def _compile(self, model: Wav2Vec2BertForCTC, dataset: MicrobatchDataset) -> bool:
        """Compile the layers if the recipe and the hardware allow it. A failure is not retried in later stages."""
        is_requested = self._is_traceable() if self.context.recipe.compile is None else self.context.recipe.compile
        if not is_requested or self._compilation_failed or not has_trained_layers(model):
            return False
        self._compilation_failed = not compile_layers(model, self.context.dtype, dataset.typical_capacity)
        return not self._compilation_failed

    def _is_traceable(self) -> bool:
        """Whether the model can be traced. bitsandbytes' 8-bit matmul has data-dependent shapes."""
        context = self.context
        return (
            context.distributed_state.device.type == "cuda"
            and context.kernels.is_traceable
            and not context.recipe.lora.int8_base
        )
