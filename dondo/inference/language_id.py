"""Language identification: pooling the language ID head's frame logits into one prediction for a recording."""

from collections.abc import Sequence

import numpy as np

from dondo.artifacts.checkpoint import ModelInfo

# Only this much of a pause is pooled: all of an ordinary clip, as in training, but no long silence that would dominate.
MAX_POOLED_PAUSE_S = 2.0


class LanguageIdAccumulator:
    """Averages the language ID logits incrementally. A language that the caller specified is returned unchanged."""

    def __init__(self, info: ModelInfo, specified_language: str | None, frame_s: float) -> None:
        self.specified_language, self.codes = specified_language, info.language_id_classes
        self.is_text_label = np.array([bool(text.strip()) for text in info.vocabulary.token_texts])
        self.max_pause_frames = MAX_POOLED_PAUSE_S / frame_s
        self.last_token_index = -1  # Relative to the next frame.
        self.logit_sum, self.pooled_count = np.zeros(len(self.codes)), 0
        self.prediction: tuple[str | None, float | None] = specified_language, None

    def update(self, frames: np.ndarray) -> None:
        """Add a backend's next output frames."""
        update_language_ids([self], frames[None])

    def predict_language(self) -> tuple[str | None, float | None]:
        """The language and its probability. Nothing is predicted before any frame, or by an untrained head."""
        return self.prediction


def update_language_ids(accumulators: Sequence[LanguageIdAccumulator], frames: np.ndarray) -> None:
    """`LanguageIdAccumulator.update` for each row of [batch, frames, columns], all from one model."""
    rows = [row for row, each in enumerate(accumulators) if each.codes and not each.specified_language]
    if not rows or not frames.size:
        return
    accumulators, first = [accumulators[row] for row in rows], accumulators[rows[0]]
    log_probs, logits = np.split(frames[rows], [len(first.is_text_label)], axis=2)
    indices, previous_indices = np.arange(frames.shape[1]), [[each.last_token_index] for each in accumulators]
    has_token = first.is_text_label[log_probs.argmax(axis=2)]
    last_token_indices = np.maximum.accumulate(np.where(has_token, indices, previous_indices), axis=1)
    is_pooled = indices - last_token_indices <= first.max_pause_frames
    sums = logits.sum(axis=1, dtype=np.float64, where=is_pooled[..., None]) + [each.logit_sum for each in accumulators]
    counts = is_pooled.sum(axis=1) + [each.pooled_count for each in accumulators]
    means = sums / np.maximum(counts, 1)[:, None]
    probabilities = 1 / np.exp(means - means.max(axis=1, keepdims=True)).sum(axis=1)
    columns = (counts, last_token_indices[:, -1] - len(indices), sums.any(axis=1), means.argmax(axis=1), probabilities)
    for each, logit_sum, (count, last_token_index, is_trained, best_index, probability) in zip(
        accumulators, sums, zip(*(column.tolist() for column in columns), strict=True), strict=True
    ):
        each.logit_sum[:], each.pooled_count, each.last_token_index = logit_sum, count, last_token_index
        if is_trained:
            each.prediction = each.codes[best_index], round(probability, 4)
