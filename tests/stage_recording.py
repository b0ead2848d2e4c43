"""Recording what each training stage did to the model, to check that a recipe's settings took effect."""

import math
import re
from dataclasses import dataclass

import torch
from transformers import Trainer


@dataclass
class StageTrace:
    learning_rates: dict[str, float]  # The peak learning rate of each trainable parameter, by name.
    changed_parameters: set[str]
    betas: tuple[float, float]
    scheduler: str
    losses: list[float]  # One for each microbatch.


def record_stages(monkeypatch):
    """Return a list that receives a StageTrace whenever a stage finishes training."""
    traces, losses = [], []
    original_train, original_training_step = Trainer.train, Trainer.training_step

    def training_step(self, *arguments, **options):
        loss = original_training_step(self, *arguments, **options)
        losses.append(float(loss))
        return loss

    def train(self, *arguments, **options):
        parameters = dict(self.model.named_parameters())
        initial = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        losses.clear()
        output = original_train(self, *arguments, **options)
        groups = self.optimizer.param_groups
        rates_by_id = {id(parameter): group["initial_lr"] for group in groups for parameter in group["params"]}
        traces.append(
            StageTrace(
                {name: rates_by_id[id(value)] for name, value in parameters.items() if id(value) in rates_by_id},
                {name for name, parameter in parameters.items() if not torch.equal(parameter, initial[name])},
                tuple(groups[0]["betas"]),
                self.args.lr_scheduler_type.value,
                list(losses),
            )
        )
        return output

    monkeypatch.setattr(Trainer, "train", train)
    monkeypatch.setattr(Trainer, "training_step", training_step)
    return traces


def get_layer_indices(parameter_names):
    """Return the conformer layers that the parameters belong to."""
    return {int(match[1]) for name in parameter_names if (match := re.search(r"encoder\.layers\.(\d+)\.", name))}


def assert_stages_follow_recipe(traces, recipe, run_record, has_adapter=True):
    """Check each stage's step count, optimizer settings, frozen layers, weight updates and losses."""
    assert run_record["finished"]
    for trace, stage, stage_record in zip(traces, recipe.stages, run_record["stages"], strict=True):
        assert (stage_record["name"], stage_record["step"]) == (stage.name, stage.steps)
        assert stage_record["skipped_steps"] == []
        assert len(trace.losses) >= stage.steps
        assert 0 < sum(trace.losses) < math.inf  # A step with fewer rows than microbatches has some zero losses.
        assert (trace.betas, trace.scheduler.removesuffix("_with_warmup")) == (stage.betas, stage.schedule)

        head_rate = stage.head_learning_rate or stage.learning_rate
        rates = trace.learning_rates
        assert rates["lm_head.weight"] == (stage.output_learning_rate or head_rate)
        assert {rate for name, rate in rates.items() if ".adapter." in name} == ({head_rate} if has_adapter else set())
        encoder_rates = {rate for name, rate in rates.items() if ".encoder." in name}
        assert encoder_rates == (set() if stage.head_only else {stage.learning_rate})

        trained_layers = set() if stage.head_only else set(range(recipe.model.frozen_layers, recipe.model.layers))
        assert get_layer_indices(trace.changed_parameters) == trained_layers
        assert {"lm_head.weight"} <= trace.changed_parameters <= rates.keys()
