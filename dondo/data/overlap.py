"""Checks between rows: duplicates, and audio, text or speakers that several splits share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from dondo.data.findings import CheckedRow
from dondo.data.spectral_fingerprint import group_matching_fingerprints
from dondo.data.utterance import SPLITS
from dondo.text.languages import UNDETERMINED

MAX_SEGMENT_OVERLAP_S = 0.5  # Neighbouring segments of one file may overlap by this much.


def mark_shared_metadata(rows: Sequence[CheckedRow]) -> None:
    """Add the findings `text_overlap`, `speaker_overlap` and `duplicate_id`, none of which drops a row."""
    _mark_shared(rows, "text_overlap", lambda row: row.text and (row.utterance.language, row.unformatted_text))
    _mark_shared(rows, "speaker_overlap", lambda row: row.utterance.speaker)
    first_with_id: dict[tuple[str, str], CheckedRow] = {}
    for row in rows:
        if (first := first_with_id.setdefault((row.utterance.source, row.utterance.id), row)) is not row:
            row.findings["duplicate_id"] = first.utterance.source_location


def mark_cross_row_conflicts(rows: Sequence[CheckedRow]) -> None:
    """Add the findings `audio_overlap`, `conflicting_text`, `duplicate_audio` and `no_language`, in place."""
    nonsilent = _select_nonsilent(rows)
    for copies in _group_copies(nonsilent):
        _mark_duplicates(copies)
    for pair in _find_overlapping_segments(nonsilent):
        _mark_leaks(pair)
    if len(unlabeled := [row for row in rows if row.utterance.language == UNDETERMINED]) < len(rows):
        for row in unlabeled:
            row.findings["no_language"] = ""


def mark_duplicate_recordings(rows: Sequence[CheckedRow]) -> None:
    """For untranscribed rows: add the finding `duplicate_audio` to each copy of a recording but the first."""
    for first, *others in _group_copies(_select_nonsilent(rows)):
        for row in others:
            row.findings["duplicate_audio"] = first.utterance.id


def _select_nonsilent(rows: Sequence[CheckedRow]) -> list[CheckedRow]:
    return [row for row in rows if row.audio_info.fingerprint and "silent_audio" not in row.findings]


def _group_copies(rows: Sequence[CheckedRow]) -> list[list[CheckedRow]]:
    fingerprints = [bytes.fromhex(row.audio_info.fingerprint) for row in rows]
    groups = group_matching_fingerprints(fingerprints, [row.audio_info.spread_s for row in rows])
    return [[rows[index] for index in group] for group in groups]


def _get_split_index(row: CheckedRow) -> int:
    split = row.utterance.split
    return SPLITS.index(split) if split in SPLITS else 0


def _mark_leaks(copies: Sequence[CheckedRow]) -> None:
    kept_row = max(copies, key=_get_split_index)
    for row in copies:
        if _get_split_index(row) < _get_split_index(kept_row):
            row.findings["audio_overlap"] = f"also in {kept_row.utterance.split}: {kept_row.utterance.source_location}"


def _mark_duplicates(copies: Sequence[CheckedRow]) -> None:
    _mark_leaks(copies)
    last_index = max(map(_get_split_index, copies))
    candidates = [row for row in copies if _get_split_index(row) == last_index and row.text]
    # A human transcript supersedes a pseudo-label of the same audio, and is not in conflict with it.
    if transcribed := [row for row in candidates if not row.utterance.is_pseudo_labeled]:
        for row in candidates:
            if row.utterance.is_pseudo_labeled:
                row.findings["duplicate_audio"] = transcribed[0].utterance.source_location
        candidates = transcribed
    conflicting = next((row for row in candidates if row.unformatted_text != candidates[0].unformatted_text), None)
    for row in candidates:
        if conflicting:
            row.findings["conflicting_text"] = (
                conflicting if row.unformatted_text == candidates[0].unformatted_text else candidates[0]
            ).utterance.source_location
        elif row is not candidates[0]:
            row.findings["duplicate_audio"] = candidates[0].utterance.source_location


def _find_overlapping_segments(rows: Sequence[CheckedRow]) -> Iterator[tuple[CheckedRow, CheckedRow]]:
    """Yield pairs of rows from different splits whose time ranges in one file overlap."""
    segments_by_file = defaultdict(list)
    segmented_files = {row.utterance.audio for row in rows if row.utterance.offset_s is not None and _is_file(row)}
    for row in rows:
        if _is_file(row) and row.utterance.audio in segmented_files:
            segments_by_file[row.utterance.audio].append(row)
    for segments in segments_by_file.values():
        if len({row.utterance.split for row in segments}) == 1:
            continue
        latest_ending: dict[int, CheckedRow] = {}
        for row in sorted(segments, key=_get_start_s):
            for split_index, earlier in latest_ending.items():
                if (
                    split_index != _get_split_index(row)
                    and min(_get_end_s(earlier), _get_end_s(row)) - _get_start_s(row) > MAX_SEGMENT_OVERLAP_S
                ):
                    yield earlier, row
            latest_ending[_get_split_index(row)] = max(
                row, latest_ending.get(_get_split_index(row), row), key=_get_end_s
            )


def _is_file(row: CheckedRow) -> bool:
    return isinstance(row.utterance.audio, str)


def _get_start_s(row: CheckedRow) -> float:
    return row.utterance.offset_s or 0.0


def _get_end_s(row: CheckedRow) -> float:
    return _get_start_s(row) + row.audio_info.duration_s


def _mark_shared(rows: Sequence[CheckedRow], kind: str, get_key: Callable[[CheckedRow], Hashable]) -> None:
    earliest: dict[Hashable, CheckedRow] = {}
    for row in sorted(rows, key=_get_split_index):
        if (value := get_key(row)) and _get_split_index(first := earliest.setdefault(value, row)) < _get_split_index(
            row
        ):
            row.findings[kind] = f"also in {first.utterance.split or 'train'}: {first.utterance.source_location}"
