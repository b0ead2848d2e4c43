"""The loss of one microbatch, as named terms."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import Wav2Vec2BertConfig

from dondo.model.attention_metadata import pad_clips
from dondo.model.wav2vec2_bert import CtcOutput, get_subsampling_factor
from dondo.training.data.microbatch import Microbatch, PackedInputs

LOSS_NAMES = ("ctc", "distance", "language", "semantic", "teacher")


class LossTerm(NamedTuple):
    total: Tensor  # A sum over `item_count` labels, frames or rows
    item_count: int
    weight: float


def compute_loss_terms(
    model: nn.Module, config: Wav2Vec2BertConfig, batch: Microbatch, start_layer: int
) -> dict[str, LossTerm]:
    """Run the forward pass, and return the loss terms that apply to `batch`, keyed by `LOSS_NAMES`.

    Args:
        model: The model, which DDP or FSDP may wrap.
        config: Its configuration.
        batch: A microbatch on the model's device.
        start_layer: The first trained layer, where SpecAugment's time masks and cached activations enter.
    """
    full_context_output = None
    if batch.full_context_inputs:  # First, so that its activations are freed before the chunked pass allocates its own.
        with torch.no_grad():
            full_context_output = _run_model(
                model.eval(), batch.full_context_inputs, None, start_layer
            ).conformer_output
        torch.clear_autocast_cache()  # Weights that were cast without gradients must not be reused.
        model.train()
    output = _run_model(model, batch.inputs, batch.time_mask, start_layer)
    metadata = batch.inputs.metadata.subsample(get_subsampling_factor(config))
    packed_log_probs = output.logits.squeeze(0).float().log_softmax(dim=-1)
    log_probs = pad_clips(metadata.unpack(packed_log_probs)).transpose(0, 1)
    lengths = (torch.tensor(metadata.lengths), torch.tensor(batch.label_lengths))
    ctc = nn.functional.ctc_loss(log_probs, batch.labels, *lengths, blank=config.pad_token_id, reduction="sum")
    terms = {"ctc": LossTerm(ctc, len(batch.labels), batch.ctc_weight)}
    if batch.full_context_inputs and full_context_output is not None:
        # On the last conformer layer and not the logits, since a stream may emit a token later than full context does.
        distances = 1 - nn.functional.cosine_similarity(
            output.conformer_output.float(), full_context_output.float(), dim=2
        )
        layout = batch.full_context_inputs.metadata
        total = (distances * layout.build_frame_mask()).sum()
        terms["distance"] = LossTerm(total, sum(layout.lengths), batch.distillation_weight)
    if targets := batch.soft_targets:
        total = nn.functional.kl_div(packed_log_probs, targets.values, reduction="sum")
        terms["teacher"] = LossTerm(total, len(batch.labels), targets.weight)
    # These two are computed even if no row has a target, because DDP expects a gradient for every parameter.
    if (targets := batch.language) and output.language_logits is not None:
        logits = metadata.compute_clip_means(output.language_logits.squeeze(0))
        total = nn.functional.cross_entropy(logits, targets.values, ignore_index=-1, reduction="sum")
        terms["language"] = LossTerm(total, targets.row_count, targets.weight)
    if (targets := batch.semantic) and output.semantic_embedding is not None:
        prediction = output.semantic_embedding.float()
        if batch.semantic_distance == "cosine":
            distances = 1 - nn.functional.cosine_similarity(prediction, targets.values)
        else:
            distances = (prediction - targets.values).square().mean(dim=1)
        terms["semantic"] = LossTerm((distances * targets.values.any(dim=1)).sum(), targets.row_count, targets.weight)
    return terms


def sum_loss_terms(terms: dict[str, LossTerm]) -> Tensor:
    return torch.stack([term.total * term.weight for term in terms.values()]).sum()


def _run_model(model: nn.Module, inputs: PackedInputs, time_mask: Tensor | None, start_layer: int) -> CtcOutput:
    return model(
        inputs.frames,
        inputs.metadata,
        time_mask=time_mask,
        time_mask_layer=start_layer,
        start_layer=start_layer if inputs.is_cached else 0,
    )
