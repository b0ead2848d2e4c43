"""Resolving the references to Hub audio in the manifests of a prepared corpus."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from dondo.artifacts.prepared_corpus import HubAudioReference
from dondo.data.utterance import EmbeddedAudio, Utterance
from dondo.hub import DatasetSnapshot, DownloadError

if TYPE_CHECKING:
    from dondo.data.parquet_shard import ParquetShard


def resolve_hub_audio(name: str | None) -> EmbeddedAudio | None:
    """Return the audio that `name` refers to, or None if it is not a reference. Nothing is downloaded."""
    if not (reference := HubAudioReference.from_text(name or "")):
        return None
    return EmbeddedAudio(_get_shard(reference.repo, reference.commit, reference.path), reference.column, reference.row)


def fetch_hub_audio(rows: Sequence[Utterance], splits: Sequence[str] = ()) -> None:
    """Download the shards that `rows` refer to and the cache lacks: those of `splits`, if any row is in them.

    Raises:
        DownloadError: If a shard cannot be downloaded.
    """
    if not (embedded := [(row, row.audio) for row in rows if isinstance(row.audio, EmbeddedAudio)]):
        return
    from dondo.data.parquet_shard import ParquetShard, fetch_shards

    selected = [pair for pair in embedded if (pair[0].split or "train") in splits] or embedded
    columns = [(audio.dataset, audio.column) for _, audio in selected if isinstance(audio.dataset, ParquetShard)]
    try:
        fetch_shards((shard, column) for shard, column in dict.fromkeys(columns) if shard.snapshot)
    except DownloadError as error:
        raise DownloadError(
            f"{selected[0][0].source} refers to audio in the Hub cache. {error} "
            "`dondo prepare --copy-audio` makes a corpus that does not depend on the cache."
        ) from None


@cache
def _get_shard(repo: str, commit: str, path: str) -> "ParquetShard":
    from dondo.data.parquet_shard import ParquetShard  # Imports pyarrow.

    return ParquetShard(path, DatasetSnapshot(repo, commit))
