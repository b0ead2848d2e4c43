"""A teacher's cached posteriors, resampled to the student's output frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dondo.training.data.tensor_store import TensorStore


@dataclass(frozen=True)
class SoftTargets:
    """The targets of the distillation loss, and its weight relative to the CTC loss."""

    posteriors: TensorStore  # [frames, labels] by audio key.
    blank_id: int
    weight: float

    def load(self, audio_keys: Sequence[str], frame_count: int, prefix_length: int) -> Tensor:
        """Return [frame_count, labels] targets for the concatenated audio. Zeros exempt the prefix from the loss."""
        posteriors = torch.cat([self.posteriors.load(key) for key in audio_keys]).float()
        resampled = resample_posteriors(posteriors, frame_count - prefix_length, self.blank_id)
        return torch.nn.functional.pad(resampled, (0, 0, prefix_length, 0))


def resample_posteriors(posteriors: Tensor, frame_count: int, blank_id: int) -> Tensor:
    """Stretch [frames, labels] to `frame_count` frames, for another frame rate or an augmented tempo.

    Of the frames that merge into one, the least blank is kept, because a CTC model emits a token in a single frame.
    """
    edges = torch.arange(frame_count + 1) * len(posteriors) // frame_count
    starts, ends = edges[:-1], torch.maximum(edges[1:], edges[:-1] + 1)
    candidates = torch.minimum(starts[:, None] + torch.arange(-(-len(posteriors) // frame_count)), ends[:, None] - 1)
    return posteriors[candidates.gather(1, posteriors[candidates, blank_id].argmin(dim=1, keepdim=True))[:, 0]]
