"""A dataset card for a prepared corpus. It contains only counts, language codes, Hub ids and `PublisherInfo`."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from huggingface_hub import DatasetCardData

from dondo.artifacts.prepared_corpus import PreparedRecord
from dondo.data.utterance import Utterance
from dondo.hub import get_public_hub_id
from dondo.publishing.card_rendering import PublisherInfo, list_iso_codes, render_card
from dondo.text.languages import UNDETERMINED

SHARD_PATTERN = "data/{split}-*.parquet"


def render_dataset_card(
    repo_id: str,
    record: PreparedRecord,
    splits: Mapping[str, Sequence[Utterance]],
    columns: Collection[str],
    metadata_columns: Sequence[str],
    publisher_info: PublisherInfo,
) -> str:
    """Render a dataset repository's README.md, with the YAML metadata that tells `datasets` its splits.

    Args:
        repo_id: OWNER/NAME on the Hub.
        record: The corpus's prepared.json.
        splits: The rows, by the Hub's split name.
        columns: The names of all published columns.
        metadata_columns: Those of `columns` that the publisher added.
        publisher_info: The licence, credits and domain.
    """
    hub_ids = [get_public_hub_id(source) for source in record.sources]
    codes = sorted({row.language for rows in splits.values() for row in rows} - {UNDETERMINED})
    speakers = {split: {row.speaker for row in rows} for split, rows in splits.items()}
    pseudo_labeled_count = sum(row.is_pseudo_labeled for rows in splits.values() for row in rows)
    data_files = [{"split": split, "path": SHARD_PATTERN.format(split=split)} for split in splits]
    metadata = DatasetCardData(
        language=list_iso_codes(codes),
        license=publisher_info.licence,
        annotations_creators=["machine-generated"] if pseudo_labeled_count else None,
        task_categories=["automatic-speech-recognition"],
        tags=["dondo", "audio"],
        configs=[{"config_name": "default", "data_files": data_files}],
    )
    return render_card(
        "dataset_card.md",
        metadata,
        publisher_info,
        sorted(set(filter(None, hub_ids))),
        repo_id=repo_id,
        codes=codes,
        sizes=list(_summarize_splits(splits)),
        shared_speaker_counts={
            split: len(names & speakers["train"])
            for split, names in speakers.items()
            if split != "train" and None not in names | speakers.get("train", {None})
        },
        pseudo_labeled_count=pseudo_labeled_count,
        policy=record.settings.get("policy"),
        columns=columns,
        metadata_columns=metadata_columns,
        has_local_data=None in hub_ids,
    )


def _summarize_splits(splits: Mapping[str, Sequence[Utterance]]) -> Iterator[dict[str, Any]]:
    for split, split_rows in splits.items():
        rows_by_language = defaultdict(list)
        for row in split_rows:
            rows_by_language[row.language].append(row)
        for language, rows in sorted(rows_by_language.items()):
            yield {
                "split": split,
                "language": language,
                "row_count": len(rows),
                "hours": sum(row.duration_s or 0 for row in rows) / 3600,
                "speaker_count": len({row.speaker for row in rows} - {None}),
            }
