"""Knowledge distillation: a teacher's label posteriors, computed once for each row, as the student's soft targets."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.export import is_export
from dondo.audio.fbank import compute_frame_count
from dondo.data.findings import CheckedRow
from dondo.errors import DondoError
from dondo.inference.checkpoint import find_checkpoint, list_weight_versions
from dondo.inference.recognizer import Recognizer
from dondo.text.vocabulary import Vocabulary
from dondo.training.data.examples import get_audio_key
from dondo.training.data.output_cache import OutputCacheBackend
from dondo.training.data.tensor_store import TensorStore
from dondo.training.recipe.schema import Recipe

BATCH_FRAMES = 30_000  # Ten minutes of audio in each cache file.


@dataclass(frozen=True)
class Teacher:
    """The checkpoint that `model.teacher` names. Its weights are in memory only while it labels audio."""

    recipe: Recipe
    directory: Path
    info: ModelInfo

    @classmethod
    def from_recipe(cls, recipe: Recipe, languages: set[str]) -> "Teacher":
        """Locate or download the teacher, and raise `DondoError` unless it can transcribe all of `languages`."""
        directory = find_checkpoint(str(recipe.model.teacher))
        info = ModelInfo.from_directory(directory)
        info.vocabulary.require_characters("model.teacher")
        for code in sorted(languages):
            try:
                info.resolve_language(code)
            except DondoError as error:
                raise DondoError(f"model.teacher={recipe.model.teacher} cannot label the data. {error}") from None
        return cls(recipe, directory, info)

    def load_recognizer(self, device: torch.device, root: Path, *, stores_outputs: bool = False) -> Recognizer:
        """It decodes with `self_training.language_model`, or else with the language models stored with it.

        Args:
            device: The training device. An export runs on the CPU.
            root: The cache directory. Outputs that are stored under it are not computed again.
            stores_outputs: Whether to store new outputs, as in labelling the pool before `cache_posteriors`.
        """
        recognizer = Recognizer.from_pretrained(
            self.directory,
            device=None if is_export(self.directory) else str(device),
            precision="auto" if is_export(self.directory) else self.recipe.precision,
            lm=self.recipe.self_training.language_model or True,
        )
        store = self._open_store(root, self.recipe.precision)
        recognizer.backend = OutputCacheBackend(recognizer.backend, store, stores_outputs=stores_outputs)
        return recognizer

    def cache_posteriors(
        self, rows: Sequence[CheckedRow], vocabulary: Vocabulary, root: Path, state: PartialState
    ) -> TensorStore:
        """Return a store under `root` with the posteriors of `rows` by audio key. All processes must call this.

        Each is a [frames, labels] tensor over the student's `vocabulary`, without the teacher's prefix frames.
        """
        store, by_key = self._open_store(root, vocabulary.tokens), {get_audio_key(row): row for row in rows}
        projection = build_label_projection(self.info.vocabulary, vocabulary)
        get_recognizer = cache(lambda: self.load_recognizer(state.device, root))

        def compute_posteriors(keys: Sequence[str]) -> dict[str, Tensor]:
            recognizer, utterances = get_recognizer(), [by_key[key].utterance for key in keys]
            codes = [self.info.resolve_language(utterance.language) for utterance in utterances]
            outputs = recognizer.log_probs([utterance.decode().samples for utterance in utterances], codes)
            starts = [int(self.info.get_prefix_s(code) / recognizer.backend.frame_s + 1e-6) for code in codes]
            return {
                key: torch.from_numpy(np.exp(log_probs[start:]) @ projection).half()
                for key, log_probs, start in zip(keys, outputs, starts, strict=True)
            }

        frame_counts = {key: compute_frame_count(row.audio_info.sample_count) for key, row in by_key.items()}
        store.fill(frame_counts, compute_posteriors, BATCH_FRAMES, state, "teacher outputs")
        return store

    def _open_store(self, root: Path, settings: object) -> TensorStore:
        """Return the store for the teacher's current weights and for the `settings` that its tensors depend on."""
        identity = ascii((list_weight_versions(self.directory), settings))
        return TensorStore(root / f"teacher-{hashlib.sha256(identity.encode()).hexdigest()[:16]}")


def build_label_projection(teacher: Vocabulary, student: Vocabulary) -> np.ndarray:
    """A [teacher labels, student labels] one-hot matrix. A token that the student lacks in any case is its blank."""
    ids = {text: label for label, text in enumerate(student.token_texts) if text}
    labels = [ids.get(text, ids.get(text.lower(), student.blank_id)) for text in teacher.token_texts]
    return np.eye(len(student.tokens), dtype=np.float32)[labels]
