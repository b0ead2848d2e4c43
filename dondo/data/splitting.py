"""Creating held-out splits, by speaker or by sentence, and limiting the hours of the training split."""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Sequence

from dondo.data.findings import CheckedRow, group_by_language

MIN_SPEAKER_COUNT = 8
MAX_HELD_OUT_S = 2 * 3600  # Per language. More would slow every evaluation for little gain in precision.


def hold_out_rows(rows: Sequence[CheckedRow], split: str, ratio: float) -> dict[str, str]:
    """Move about `ratio` of each language's training audio to `split`, in place. Pseudo-labelled rows never move.

    Returns:
        For each language that was split, the unit of the split: "speaker" or "sentence".
    """
    rows_by_language = group_by_language(
        row for row in rows if row.utterance.split == "train" and not row.utterance.is_pseudo_labeled
    )
    methods, held_out_speakers = {}, set()
    for language, language_rows in rows_by_language.items():
        speakers = {row.utterance.speaker for row in language_rows}
        by_speaker = None not in speakers and len(speakers) >= MIN_SPEAKER_COUNT
        groups = defaultdict(list)
        for row in language_rows:
            groups[str(row.utterance.speaker) if by_speaker else row.unformatted_text].append(row)
        if len(groups) < 2:
            continue
        durations_s = {key: sum(row.audio_info.duration_s for row in group) for key, group in groups.items()}
        target_s = min(ratio * sum(durations_s.values()), MAX_HELD_OUT_S)
        selected_keys: list[str] = []
        total_s = 0.0
        # Sort by hash, so that the selection does not depend on row order.
        for key in sorted(groups, key=lambda key: hashlib.sha256(ascii((split, key)).encode()).digest()):
            if (
                total_s < target_s
                and total_s + durations_s[key] <= 2 * target_s
                and len(selected_keys) + 1 < len(groups)
            ):
                selected_keys.append(key)
                total_s += durations_s[key]
        for key in selected_keys or [min(durations_s, key=lambda key: (durations_s[key], key))]:
            held_out_speakers |= {key} if by_speaker else set()
            for row in groups[key]:
                row.utterance.split = split
        methods[language] = "speaker" if by_speaker else "sentence"
    # A speaker of two languages is held out in both.
    for language, method in methods.items():
        train_rows = [row for row in rows_by_language[language] if row.utterance.split == "train"]
        moved_rows = [row for row in train_rows if method == "speaker" and row.utterance.speaker in held_out_speakers]
        for row in moved_rows if len(moved_rows) < len(train_rows) else ():
            row.utterance.split = split
    return methods


def limit_hours(rows: Sequence[CheckedRow], max_hours: float) -> list[CheckedRow]:
    """Keep `max_hours` of each language, ordered by a hash of the audio, so that a larger limit gives a superset."""
    seconds: dict[str, float] = defaultdict(float)
    kept_ids = set()
    for row in sorted(rows, key=lambda row: zlib.crc32(f"{row.audio_info.checksum} {row.utterance.offset_s}".encode())):
        if seconds[row.utterance.language] < max_hours * 3600:
            seconds[row.utterance.language] += row.audio_info.duration_s
            kept_ids.add(id(row))
    return [row for row in rows if id(row) in kept_ids]
