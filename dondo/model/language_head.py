"""Language identification, and self-conditioning on its result."""

import torch
from torch import Tensor, nn

from dondo.model.attention_metadata import AttentionMetadata, Bound, StreamMetadata
from dondo.model.cache import LayerState


class LanguageHead(nn.Module):
    """Classifies each output frame. The head is linear, so the mean of its logits is the logit of the mean frame."""

    def __init__(self, hidden_size: int, language_count: int, stride: int, *, self_conditioned: bool) -> None:
        super().__init__()
        self.stride = stride
        self.classifier = nn.Linear(hidden_size, language_count)
        self.feedback = nn.Linear(language_count, hidden_size, bias=False) if self_conditioned else None

    def forward(
        self, hidden: Tensor, metadata: AttentionMetadata, state: LayerState
    ) -> tuple[Tensor, Tensor, LayerState]:
        """Return the conditioned hidden states, [batch, output frames, languages] logits and the new state."""
        logits = self.classifier(nn.functional.layer_norm(hidden[:, :: self.stride], hidden.shape[2:])).float()
        if self.feedback is None:
            return hidden, logits, state
        logits_and_count = nn.functional.pad(logits, (0, 1), value=1.0)  # The last column accumulates the frame count.
        if isinstance(metadata, StreamMetadata):
            sums = logits_and_count.cumsum(dim=1) if state.conv is None else logits_and_count.cumsum(dim=1) + state.conv
            committed = -(-(hidden.shape[1] - metadata.lookahead_frames) // self.stride)
            totals, state = sums[:, -1, None], LayerState(conv=sums[:, committed - 1 : committed])
        else:
            # From the clip's start to the end of the frame's chunk. In fp64, earlier clips cancel out.
            sums = nn.functional.pad(logits_and_count.double().cumsum(dim=1), (0, 0, 1, 0))
            starts = metadata.bounds[:, Bound.CLIP_START] // self.stride
            ends = (metadata.bounds[:, Bound.KEY_END] + self.stride - 1) // self.stride
            totals = (sums.index_select(1, ends) - sums.index_select(1, starts)).float()
        language_posterior = (totals[..., :-1] / totals[..., -1:]).softmax(dim=-1)
        return hidden + self.feedback(language_posterior), logits, state

    def init_from(self, source: "LanguageHead | None") -> None:
        """Copy the weights of the languages in `source`, and zero the rest."""
        source_parameters = dict(source.named_parameters()) if source else {}
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                parameter.zero_()
                if (copied := source_parameters.get(name)) is not None:
                    parameter[tuple(map(slice, copied.shape))] = copied
