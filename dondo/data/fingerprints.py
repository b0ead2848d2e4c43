"""Fingerprints of a model's training, dev and test audio, which are used to detect leakage."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from dondo.artifacts.fingerprints import (
    FINGERPRINT_BYTES,
    ROLE_TEST,
    ROLE_UNSEEN,
    ROW_DTYPE,
    read_fingerprints,
    write_fingerprints,
)
from dondo.data.audio_info import AudioInfo, inspect_all_audio
from dondo.data.overlap import MAX_SEGMENT_OVERLAP_S
from dondo.data.spectral_fingerprint import group_matching_fingerprints
from dondo.data.utterance import Utterance

FILE_ID_BYTES = 2**16


@dataclass(frozen=True)
class Fingerprints:
    """One `ROW_DTYPE` record per clip: a spectral fingerprint and, for a segment, its times and a hash of its file."""

    rows: np.ndarray

    @classmethod
    def from_rows(cls, utterances: Sequence[Utterance], audio_infos: Sequence[AudioInfo], role: int) -> "Fingerprints":
        """Build the records of decoded utterances, all with `role`."""
        rows, get_file_id = _build_records(audio_infos, role), cache(_compute_file_id)
        for index, row in enumerate(utterances):
            if row.offset_s is not None and isinstance(row.audio, str):
                times = (row.offset_s, row.offset_s + audio_infos[index].duration_s)
                rows["file_id"][index], (rows["start_s"][index], rows["end_s"][index]) = get_file_id(row.audio), times
        return cls(rows)

    @classmethod
    def from_file(cls, path: Path) -> "Fingerprints":
        return cls(read_fingerprints(path))

    @classmethod
    def concatenate(cls, parts: Sequence["Fingerprints"]) -> "Fingerprints":
        return cls(np.concatenate([part.rows for part in parts]))

    def save(self, path: Path) -> None:
        write_fingerprints(path, self.rows)

    def select_role(self, *roles: int) -> "Fingerprints":
        return Fingerprints(self.rows[np.isin(self.rows["role"], roles)])

    def find_roles(self, utterances: Sequence[Utterance]) -> np.ndarray:
        """Decode each utterance and return its role (such as `ROLE_TRAIN`), whatever its file name or encoding."""
        # Also query each segment's whole file, which may have been a single row.
        files = {row.audio: row for row in utterances if row.offset_s is not None and isinstance(row.audio, str)}
        queries = [*utterances, *(replace(row, offset_s=None, duration_s=None) for row in files.values())]
        audio_infos = inspect_all_audio(queries)
        seen = Fingerprints(self.rows[self.rows["role"] != ROLE_TEST])
        roles, query_file_roles = np.split(seen.match_clips(audio_infos), [len(utterances)])
        file_roles = dict(zip(files, query_file_roles, strict=True))
        for index, row in enumerate(utterances):
            if isinstance(row.audio, str):
                roles[index] = max(roles[index], file_roles.get(row.audio, ROLE_UNSEEN))
        return np.maximum(roles, seen.match_time_ranges(utterances, audio_infos[: len(utterances)]))

    def match_time_ranges(self, utterances: Sequence[Utterance], audio_infos: Sequence[AudioInfo]) -> np.ndarray:
        """Return, for each utterance, the highest role among the stored segments of its file that overlap it."""
        roles = np.full(len(utterances), ROLE_UNSEEN, np.uint8)
        get_file_id, segments = cache(_compute_file_id), self._index_segments()
        for index, (row, audio_info) in enumerate(zip(utterances, audio_infos, strict=True)):
            if segments and isinstance(row.audio, str) and (known := segments.get(get_file_id(row.audio))) is not None:
                start_s = row.offset_s or 0.0
                # A clip over MAX_CLIP_S is not decoded.
                end_s = np.inf if audio_info.error_kind else start_s + audio_info.duration_s
                overlaps = np.minimum(known["end_s"], end_s) - np.maximum(known["start_s"], start_s)
                roles[index] = known["role"][overlaps > MAX_SEGMENT_OVERLAP_S].max(initial=ROLE_UNSEEN)
        return roles

    def match_clips(self, audio_infos: Sequence[AudioInfo]) -> np.ndarray:
        """Return, for each decoded clip, the highest role among the stored clips with a matching fingerprint."""
        rows = np.concatenate([_build_records(audio_infos, ROLE_UNSEEN), self.rows])
        pairs = zip(rows["signature"], rows["spread_s"].tolist(), strict=True)
        fingerprints = [fingerprint.tobytes() if spread_s else b"" for fingerprint, spread_s in pairs]
        roles = rows["role"].copy()
        for group in group_matching_fingerprints(fingerprints, rows["spread_s"].tolist()):
            roles[group] = roles[group].max()
        return roles[: len(audio_infos)]

    def _index_segments(self) -> dict[int, np.ndarray]:
        segments = self.rows[self.rows["file_id"] != 0]
        segments = segments[segments["file_id"].argsort()]
        file_ids, starts = np.unique(segments["file_id"], return_index=True)
        return dict(zip(file_ids.tolist(), np.split(segments, starts[1:]), strict=False))


def _build_records(audio_infos: Sequence[AudioInfo], role: int) -> np.ndarray:
    rows = np.zeros(len(audio_infos), ROW_DTYPE)
    fingerprints = bytes.fromhex("".join(info.fingerprint or "00" * FINGERPRINT_BYTES for info in audio_infos))
    rows["role"], rows["signature"] = role, np.frombuffer(fingerprints, np.uint8).reshape(-1, FINGERPRINT_BYTES)
    rows["spread_s"] = [audio_info.spread_s for audio_info in audio_infos]
    return rows


def _compute_file_id(path: str) -> int:
    """Hash a file's size and its middle bytes, which renaming does not change; 0 if it is unreadable."""
    try:
        with Path(path).open("rb") as file:
            size = file.seek(0, 2)
            file.seek(max(0, (size - FILE_ID_BYTES) // 2))
            return int.from_bytes(hashlib.sha256(b"%d " % size + file.read(FILE_ID_BYTES)).digest()[:8])
    except (OSError, ValueError):
        return 0
