"""Modules that exist only during training: LoRA layers, int8 quantization of the base and LAU's semantic head.

Hooks keep the `state_dict` that of the unmodified architecture with LoRA merged, so every checkpoint can be used for
inference. The unmerged weights that exact resumption needs are in a separate file, deleted when the run finishes.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from dondo.model.layers import Linear
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC
from dondo.training.recipe.schema import LoraSection
from dondo.training.run_directory import TRAINING_WEIGHTS_FILE

TARGET_PATTERNS = {
    "attention": r"self_attn\.linear_(q|k|v|out)",
    "feed_forward": r"ffn[12]\.(intermediate|output)_dense",
}
OUTLIER_THRESHOLD = 6.0  # LLM.int8() computes activations above this magnitude in floating point.
_TRAINING_ONLY_NAME_PARTS = (".lora_", "semantic_head.")


class TrainingModules:
    """Adds the training-only modules to a model, in place."""

    def __init__(
        self, model: Wav2Vec2BertForCTC, lora: LoraSection, first_layer: int, semantic_dim: int, checkpoint: Path | None
    ) -> None:
        """
        Args:
            model: On the CPU, with the stage's layers already frozen.
            lora: The recipe's `lora` section. A rank of 0 adds no LoRA layers.
            first_layer: The index of the lowest conformer layer that gets LoRA.
            semantic_dim: The output size of the semantic head, or 0 for no such head.
            checkpoint: The checkpoint of this run that `model` was loaded from, or None if it is the base model.
        """
        self.model = model
        self.lora_layers: dict[str, Any] = {}  # By module name.
        self.unquantized_weights: dict[str, Tensor] = {}  # Of the int8 layers, by their Transformers parameter names.
        if semantic_dim:
            hidden_size = model.lm_head.in_features
            model.semantic_head = nn.Sequential(
                nn.Linear(hidden_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, semantic_dim)
            )
        if lora.rank:
            self._add_lora(lora, first_layer)
        if not (self.lora_layers or semantic_dim):
            return
        if checkpoint:
            model.load_state_dict(load_file(checkpoint / TRAINING_WEIGHTS_FILE), strict=False)
        if lora.int8_base:
            self._quantize()
        model.register_state_dict_post_hook(lambda _, state, *__: self._merge_state_dict(state))
        model.register_load_state_dict_pre_hook(lambda _, state, *__: self._drop_quantized_keys(state))

    def get_training_weights(self) -> dict[str, Tensor]:
        """Return the weights that resumption needs besides the `state_dict`; empty if there are none."""
        added = {name: weight for name, weight in self.model.named_parameters() if _is_training_only(name)}
        unmerged = {f"{name}.base_layer.weight": self._get_base_weight(name) for name in self.lora_layers}
        return {name: weight.detach().contiguous() for name, weight in (added | unmerged).items()}

    def _add_lora(self, lora: LoraSection, first_layer: int) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from peft.tuners.lora import LoraLayer

        encoder = self.model.wav2vec2_bert
        layer_indices = "|".join(map(str, range(first_layer, len(encoder.encoder.layers))))
        targets = rf"layers\.({layer_indices})\.({'|'.join(TARGET_PATTERNS[name] for name in lora.targets)})"
        config = LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha or 2 * lora.rank, lora_dropout=lora.dropout, target_modules=targets
        )
        # PEFT freezes every other parameter of the module passed to it, so pass only the conformer layers.
        inject_adapter_in_model(config, encoder.encoder)
        for module in (encoder.feature_projection, *self.model.frozen_modules):
            module.requires_grad_(False)
        self.lora_layers = {
            name: module for name, module in self.model.named_modules() if isinstance(module, LoraLayer)
        }

    def _quantize(self) -> None:
        """bitsandbytes converts the weights when the model moves to its device. Float copies stay on the CPU."""
        from bitsandbytes.nn import Int8Params, Linear8bitLt

        for name, module in list(self.model.named_modules()):
            if isinstance(module, Linear) and ".encoder.layers." in name:
                base_name = name.removesuffix(".base_layer")
                self.unquantized_weights |= {
                    f"{base_name}.{part}": weight.data for part, weight in module.named_parameters()
                }
                sizes = (module.in_features, module.out_features)
                quantized = Linear8bitLt(*sizes, has_fp16_weights=False, threshold=OUTLIER_THRESHOLD, device="meta")
                quantized.weight = Int8Params(module.weight.data, requires_grad=False, has_fp16_weights=False)
                quantized.bias = nn.Parameter(module.bias.data, requires_grad=False)
                self.model.set_submodule(name, quantized)

    def _get_base_weight(self, name: str) -> Tensor:
        return self.unquantized_weights.get(f"{name}.weight", self.lora_layers[name].base_layer.weight)

    def _merge_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the Transformers parameter names, with LoRA merged and the training-only entries removed."""
        for name in list(state):
            weight = state.pop(name)
            if not (_is_training_only(name) or name.endswith((".SCB", ".weight_format"))):
                state[name.replace(".base_layer.", ".")] = weight
        state.update(self.unquantized_weights)
        with torch.no_grad():
            for name, layer in self.lora_layers.items():
                state[f"{name}.weight"] = self._get_base_weight(name).cpu() + layer.get_delta_weight("default").cpu()

    def _drop_quantized_keys(self, state: dict[str, Tensor]) -> None:
        """Trainer loads the merged checkpoint on resumption, and floats must not be copied into int8 weights."""
        for name in self.unquantized_weights:
            state.pop(name, None)


def _is_training_only(name: str) -> bool:
    return any(part in name for part in _TRAINING_ONLY_NAME_PARTS)
