"""Targets of the semantic loss (LAU): a frozen sentence embedding of each row's transcript or translation."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from accelerate import PartialState

from dondo.data.findings import CheckedRow
from dondo.data.readers.columns import get_cell_text, normalize_column_name
from dondo.errors import DondoError
from dondo.evaluation.sharding import distributed_map
from dondo.hub import convert_hub_errors, is_hub_id
from dondo.training.recipe.schema import SemanticSection


class SemanticTargets:
    """Embeds the distinct texts of `rows`, split between the processes. All processes must construct it.

    Raises:
        DondoError: No row has text in `semantic.column`, or `semantic.model` cannot be loaded.
    """

    def __init__(self, settings: SemanticSection, rows: Sequence[CheckedRow], distributed_state: PartialState) -> None:
        self.column = settings.column
        texts = sorted({text for row in rows if (text := self._get_text(row))})
        if not texts:
            names = ", ".join(sorted({name for row in rows for name in row.utterance.metadata or ()})) or "none"
            raise DondoError(
                f"No training row has text in the column '{self.column}'. Set semantic.column to one of the other "
                f"columns ({names}), or to null for the transcript."
            )
        embeddings = distributed_map(
            distributed_state, lambda part: _embed_texts(settings.model, part, distributed_state), texts
        )
        self.embeddings = dict(zip(texts, embeddings, strict=True))
        self.embedding_size = len(embeddings[0])

    def get_embedding(self, row: CheckedRow) -> np.ndarray | None:
        """Return the sentence embedding of `row`, or None if it has no text."""
        return self.embeddings.get(self._get_text(row) or "")

    def _get_text(self, row: CheckedRow) -> str | None:
        if self.column is None:
            return row.text
        cells = {normalize_column_name(name): value for name, value in (row.utterance.metadata or {}).items()}
        return get_cell_text(cells.get(normalize_column_name(self.column)))


def _embed_texts(name: str, texts: Sequence[str], distributed_state: PartialState) -> list[np.ndarray]:
    from sentence_transformers import SentenceTransformer

    directory = Path(name).expanduser()
    if not (any((directory / file).is_file() for file in ("modules.json", "config.json")) or is_hub_id(name)):
        raise DondoError(
            f"There is no model at semantic.model={name}. Give a sentence embedding model's directory or Hub id."
        )
    with convert_hub_errors(name):
        model = SentenceTransformer(
            str(directory) if directory.is_dir() else name, device=str(distributed_state.device)
        )
    return list(model.encode(list(texts), show_progress_bar=False).astype(np.float16))
