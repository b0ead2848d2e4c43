"""Preparing a corpus: clean manifests, and a ledger with the outcome for every input row."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from dondo.artifacts.prepared_corpus import (
    AUDIO_DIRECTORY,
    CACHE_DIRECTORY,
    LEDGER_FILE,
    OTHER_MANIFEST,
    HubAudioReference,
    PreparedRecord,
    get_manifest_path,
    has_edited_manifests,
    is_prepared_corpus,
    read_prepared_record,
    write_prepared_record,
)
from dondo.data.audio_info import AudioInfo, inspect_all_audio
from dondo.data.audit import Audit, TranscriptMismatch
from dondo.data.checks import RowLimits, check_rows
from dondo.data.findings import CheckedRow, explain_dropped_rows
from dondo.data.index import write_index
from dondo.data.overlap import mark_cross_row_conflicts
from dondo.data.readers import ReadOptions, read_corpus
from dondo.data.readers.channels import CHANNEL_INDEX_COLUMN
from dondo.data.readers.columns import get_known_columns, normalize_column_name
from dondo.data.segments import AlignedSegment, build_segment_rows, describe_span
from dondo.data.splitting import hold_out_rows, limit_hours
from dondo.data.utterance import SPLITS, EmbeddedAudio, Utterance
from dondo.errors import DondoError
from dondo.files import is_nonempty, lock_directory, write_json_lines
from dondo.text.languages import UNDETERMINED
from dondo.text.normalizer import TextRules

OVER_MAX_HOURS = "over_max_hours"
_LONG_KINDS = ("over_limit", "too_long")
# These are checked again for each segment, so that they do not drop a whole long row.
_KINDS_RESOLVED_BY_SEGMENTATION = (
    *_LONG_KINDS,
    *("damaged_text", "question_marks", "typed_letters", "unknown_marker", "digits", "foreign_script"),
    *("too_dense", "speaking_rate"),
)


class CorpusSegmenter(Protocol):
    """A model that segments long rows and transcribes rows for comparison with their text."""

    identity: str  # A cache key that changes with the model and its settings.

    def segment(self, rows: Sequence[Utterance], cache_directory: Path) -> Iterator[list[AlignedSegment]]:
        """Yield the accepted and rejected segments of each row, of which there is at least one."""

    def compare(self, rows: Sequence[CheckedRow], cache_directory: Path) -> list[TranscriptMismatch]:
        """Return the model's hypothesis and CER for each row in a language that it supports."""


@dataclass(frozen=True)
class PrepareSettings:
    """The options of `dondo prepare`. Field names are keys in prepared.json."""

    sources: list[str]
    max_duration_s: float
    keep: list[str]
    dev_share: float
    test_share: float
    max_hours: float | None = None  # Stored only if it is set.

    def to_stored(self, rules: TextRules, options: ReadOptions, model_identity: str | None) -> dict[str, Any]:
        """Return the `settings` of prepared.json."""
        return {name: value for name, value in asdict(self).items() if value is not None} | {
            "sources": list(map(resolve_source, self.sources)),
            "languages": list(options.languages),
            "columns": dict(options.columns),
            "policy": rules.policy,
            "model": model_identity,
        }


def prepare_corpus(
    settings: PrepareSettings,
    output: Path,
    rules: TextRules,
    options: ReadOptions,
    *,
    segmenter: CorpusSegmenter | None = None,
    workers: int | None = None,
    copy_audio: bool = False,
) -> dict[str, Any]:
    """Audit a corpus, and write its usable rows as train, dev and test manifests. Repeating the call resumes.

    Args:
        settings: The sources, the maximum duration, the findings to keep and the ratios of the created splits.
        output: A new or empty directory, or one prepared earlier with the same settings.
        rules: The text policy.
        options: How to read the sources.
        segmenter: If given, segments long rows and drops rows whose text it contradicts.
        workers: The number of decoding processes; by default, one per usable core.
        copy_audio: Whether to extract the audio of Hub shards to `output`, instead of referring to the Hub cache.

    Returns:
        The content of prepared.json.

    Raises:
        DondoError: If `output` overlaps a source or holds other data, or if no row is usable.
    """
    stored_settings = settings.to_stored(rules, options, segmenter.identity if segmenter else None)
    _validate_output(output, stored_settings)
    max_duration_s = math.inf if segmenter else settings.max_duration_s
    options = replace(options, max_hours=settings.max_hours, max_duration_s=max_duration_s)
    utterances = read_corpus(settings.sources, options)
    with open_output(output, stored_settings) as record:
        cache_directory, limits = output / CACHE_DIRECTORY, RowLimits(settings.max_duration_s)
        audit = audit_rows(utterances, output, settings, rules, workers)
        if segmenter:
            usable = [
                row
                for row in audit.rows
                if row.utterance.split not in SPLITS[1:] and not row.get_drop_reason(audit.drop_kinds)
            ]
            audit.add_mismatches(segmenter.compare(usable, cache_directory / segmenter.identity))
        segments = _segment_long_rows(audit, segmenter, rules, limits, cache_directory, workers) if segmenter else {}
        return write_corpus(output, record, audit, settings, rules, segments, copy_audio=copy_audio)


@contextmanager
def open_output(
    output: Path, stored_settings: dict[str, Any], adjustable: Collection[str] = ()
) -> Iterator[PreparedRecord]:
    """Lock `output` and mark it unfinished. A finished corpus may differ only in the `adjustable` settings.

    Raises:
        DondoError: If `output` overlaps a source, holds other data, or has edited manifests.
    """
    _validate_output(output, stored_settings, adjustable)
    with lock_directory(output):
        write_prepared_record(output, record := PreparedRecord(finished=False, settings=stored_settings))
        yield record


def audit_rows(
    utterances: Sequence[Utterance], output: Path, settings: PrepareSettings, rules: TextRules, workers: int | None
) -> Audit:
    """Check the rows, with the cache in `output`, and assign those without a split to train."""
    limits, cache_directory = RowLimits(settings.max_duration_s), output / CACHE_DIRECTORY
    audit = Audit.from_utterances(
        utterances, rules, limits, keep=settings.keep, workers=workers, cache_directory=cache_directory
    )
    for row in audit.rows:
        row.utterance.split = row.utterance.split or "train"
    return audit


def write_corpus(
    output: Path,
    record: PreparedRecord,
    audit: Audit,
    settings: PrepareSettings,
    rules: TextRules,
    segments: dict[int, list[CheckedRow]],
    *,
    copy_audio: bool = False,
) -> dict[str, Any]:
    """Create the splits, write the ledger, manifests and index, and return the content of prepared.json.

    `record` is from `open_output`. `segments` replace the rows of `audit` at their indices. `copy_audio` is implied if
    `output` already holds extracted audio.

    Raises:
        DondoError: If no row is usable.
    """
    row_segments = [segments.get(index, [row]) for index, row in enumerate(audit.rows)]
    kept = [[segment for segment in group if not segment.get_drop_reason(audit.drop_kinds)] for group in row_segments]
    if not any(kept):
        write_json_lines(output / LEDGER_FILE, _iter_ledger_entries(audit, segments, kept))
        reasons = explain_dropped_rows(_iter_ledger_entries(audit, segments, kept))
        raise DondoError(f"No row is usable.\n{reasons}\nEvery row is listed in {output / LEDGER_FILE}.")
    # Assign splits to whole rows, so that the segments of one row stay in one split.
    split_methods = _create_splits([row for row, group in zip(audit.rows, kept, strict=True) if group], settings)
    if settings.max_hours:
        _drop_excess_hours(audit.rows, kept, settings.max_hours)
    manifests: dict[str, list[CheckedRow]] = defaultdict(list)
    for row, group in zip(audit.rows, kept, strict=True):
        manifests[str(row.utterance.split)] += group
    copy_audio = copy_audio or (output / AUDIO_DIRECTORY).is_dir()
    statistics = _write_ledger_and_manifests(output, manifests, _iter_ledger_entries(audit, segments, kept), copy_audio)
    record = replace(record, finished=True, splits_made_by=split_methods, **statistics)
    write_prepared_record(output, record)
    if audio_infos := [row.audio_info for split in SPLITS for row in manifests[split]]:
        write_index(output, audio_infos, rules)
    return record.to_dict()


def resolve_source(source: str) -> str:
    """Return the absolute path of a local source, or a Hub id unchanged."""
    return str(path.resolve()) if (path := Path(source).expanduser()).exists() else source


def require_outside_sources(path: Path, sources: Sequence[str]) -> None:
    """Raise `DondoError` if `path` is inside a local source or contains one, where its files would be read as input."""
    target = path.resolve()
    for source in map(Path, map(resolve_source, sources)):
        if source.is_absolute() and (target.is_relative_to(source) or source.is_relative_to(target)):
            raise DondoError(f"{path} overlaps the source {source}, which is never written to. Choose another output.")


def _validate_output(output: Path, settings: dict[str, Any], adjustable: Collection[str] = ()) -> None:
    require_outside_sources(output, settings["sources"])
    if is_prepared_corpus(output):
        previous = read_prepared_record(output)
        names = [name for name in dict.fromkeys([*settings, "max_hours"]) if name not in adjustable]
        changed = [name for name in names if previous.settings.get(name) != settings.get(name)]
        if changed and previous.finished:
            raise DondoError(f"{output} was prepared with other {' and '.join(changed)}. Choose another output.")
        if previous.finished and has_edited_manifests(output):
            raise DondoError(f"The manifests in {output} were edited after they were prepared. Choose another output.")
    elif is_nonempty(output):
        raise DondoError(f"{output} exists and is not a prepared corpus. Choose another output.")


def _segment_long_rows(
    audit: Audit,
    segmenter: CorpusSegmenter,
    rules: TextRules,
    limits: RowLimits,
    cache_directory: Path,
    workers: int | None,
) -> dict[int, list[CheckedRow]]:
    """Return the checked segments of each long row that has no other reason to be dropped, by row index."""
    other_drop_kinds = tuple(kind for kind in audit.drop_kinds if kind not in _KINDS_RESOLVED_BY_SEGMENTATION)
    long_rows = {
        index: row
        for index, row in enumerate(audit.rows)
        if row.get_drop_reason(_LONG_KINDS) in _LONG_KINDS and not row.get_drop_reason(other_drop_kinds)
    }
    parents = [row.utterance for row in long_rows.values()]
    groups = list(map(build_segment_rows, parents, segmenter.segment(parents, cache_directory / segmenter.identity)))
    utterances = [utterance for group in groups for utterance in group]
    checked = check_rows(utterances, inspect_all_audio(utterances, workers, cache_directory), rules, limits)
    # A row over the clip limit has no fingerprint, so only its segments can reveal dev or test audio.
    mark_cross_row_conflicts([*checked, *(row for row in audit.rows if row.utterance.split in SPLITS[1:])])
    remaining = iter(checked)
    segments = {index: list(islice(remaining, len(group))) for index, group in zip(long_rows, groups, strict=True)}
    for index, row in long_rows.items():
        if "over_limit" in row.findings:  # It was not decoded, and splits are sized by duration.
            row.audio_info = AudioInfo(_count_samples(segments[index]))
    return segments


def _create_splits(rows: Sequence[CheckedRow], settings: PrepareSettings) -> dict[str, dict[str, str]]:
    existing_splits = {row.utterance.split for row in rows}
    methods = {}
    # A corpus with a dev split was split deliberately, so it gets no test split either.
    for split, ratio in (("test", settings.test_share), ("dev", settings.dev_share)):
        if ratio and not existing_splits & {split, "dev"}:
            methods[split] = hold_out_rows(rows, split, ratio)
    return methods


def _drop_excess_hours(rows: Sequence[CheckedRow], kept: list[list[CheckedRow]], max_hours: float) -> None:
    """Empty the entries of `kept` for the training rows beyond `max_hours`. A row keeps all its segments or none."""
    # A segmented row counts with the duration of its usable segments.
    sized_rows = {
        index: replace(row, audio_info=group[0].audio_info._replace(sample_count=_count_samples(group)))
        for index, (row, group) in enumerate(zip(rows, kept, strict=True))
        if group and row.utterance.split == "train"
    }
    selected_ids = set(map(id, limit_hours(list(sized_rows.values()), max_hours)))
    for index, row in sized_rows.items():
        if id(row) not in selected_ids:
            rows[index].findings[OVER_MAX_HOURS], kept[index] = "To keep it, raise --max-hours.", []


def _count_samples(rows: Sequence[CheckedRow]) -> int:
    return sum(row.audio_info.sample_count for row in rows)


def _iter_ledger_entries(
    audit: Audit, segments: dict[int, list[CheckedRow]], kept: list[list[CheckedRow]]
) -> Iterator[dict[str, Any]]:
    for index, row in enumerate(audit.rows):
        reason = None if kept[index] else "unaligned" if index in segments else row.get_drop_reason(audit.drop_kinds)
        reason = row.find_first((OVER_MAX_HOURS,)) or reason
        entry = row.build_ledger_entry(reason) | {"findings": list(row.findings)} | describe_span(row.utterance)
        if index in segments and reason != OVER_MAX_HOURS:
            segment_reasons = Counter(segment.get_drop_reason(audit.drop_kinds) for segment in segments[index])
            counts = ", ".join(f"{count} {kind}" for kind, count in segment_reasons.most_common())
            entry["detail"] = reason and f"No segment is usable ({counts})."
            entry["pieces"] = [
                {"id": segment.utterance.id, "text": segment.text, "reason": segment.get_drop_reason(audit.drop_kinds)}
                | describe_span(segment.utterance)
                for segment in segments[index]
            ]
        yield entry


def _write_ledger_and_manifests(
    output: Path, manifests: dict[str, list[CheckedRow]], ledger: Iterator[dict[str, Any]], copy_audio: bool
) -> dict[str, Any]:
    counts: Counter[str | None] = Counter()
    segment_counts: Counter[str | None] = Counter()

    def count_entry(entry: dict[str, Any]) -> dict[str, Any]:
        counts[entry["reason"]] += 1
        segment_counts.update(segment["reason"] for segment in entry.get("pieces", ()))
        return entry

    write_json_lines(output / LEDGER_FILE, map(count_entry, ledger))
    # Other split names are user input, and are unsafe as file names.
    files: dict[str, list[dict[str, Any]]] = {name: [] for name in (*SPLITS, OTHER_MANIFEST)}
    reserved = get_known_columns(ReadOptions()) | {normalize_column_name(CHANNEL_INDEX_COLUMN)}
    for split, rows in manifests.items():
        extra = {} if split in SPLITS else {"split": split}
        files[split if split in SPLITS else OTHER_MANIFEST] += (
            _build_manifest_entry(row, output, reserved, copy_audio) | extra for row in rows
        )
    for name, entries in files.items():
        if entries:
            write_json_lines(get_manifest_path(output, name), entries)
        else:
            get_manifest_path(output, name).unlink(missing_ok=True)
    references = (HubAudioReference.from_text(entry["audio_filepath"]) for each in files.values() for entry in each)
    return {
        "uses_hub_cache": any(references) or None,
        "rows": counts.total(),
        "kept": counts.pop(None, 0),
        "dropped": dict(counts.most_common()),
        "pieces": {"kept": segment_counts.pop(None, 0), "dropped": dict(segment_counts.most_common())},
        "splits": {
            name: {"rows": len(entries), "hours": round(sum(entry.get("duration", 0) for entry in entries) / 3600, 4)}
            for name, entries in files.items()
            if entries
        },
    }


def _build_manifest_entry(row: CheckedRow, output: Path, reserved: set[str], copy_audio: bool) -> dict[str, Any]:
    utterance = row.utterance
    audio = utterance.audio
    if isinstance(audio, EmbeddedAudio):
        audio = (None if copy_audio else audio.get_reference()) or audio.extract(output)
    entry = {
        "id": utterance.id,
        "audio_filepath": audio,
        "offset": utterance.offset_s,
        "duration": utterance.duration_s if row.audio_info.error_kind else row.audio_info.duration_s,
        CHANNEL_INDEX_COLUMN: utterance.channel if row.audio_info.channel_count > 1 else None,
        "text": row.text or utterance.text,
        "language": None if utterance.language == UNDETERMINED else utterance.language,
        "speaker": utterance.speaker,
        **{
            name: value
            for name, value in (utterance.metadata or {}).items()
            if normalize_column_name(name) not in reserved
        },
    }
    return {name: value for name, value in entry.items() if value is not None}
