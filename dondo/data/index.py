"""The index of a prepared corpus: each row's audio statistics and findings, so that training need not recompute them.

It is a cache. An index that is missing, or that no longer matches the manifests or the audio, is ignored.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dondo.artifacts.prepared_corpus import (
    INDEX_AUDIO_COLUMNS,
    INDEX_FILE,
    INDEX_UTTERANCE_COLUMNS,
    IndexKey,
    hash_manifests,
    list_manifests,
    read_index_table,
    write_index_table,
)
from dondo.audio.decoding import MAX_CLIP_S
from dondo.data.audio_info import AudioInfo, inspect_all_audio, inspect_audio
from dondo.data.checks import RowLimits, check_duration, check_row, check_rows
from dondo.data.findings import CheckedRow
from dondo.data.readers import read_corpus
from dondo.data.readers.hub_audio import fetch_hub_audio, resolve_hub_audio
from dondo.data.utterance import EmbeddedAudio, Utterance
from dondo.text.normalizer import TextRules

CHECKSUM_SAMPLE_COUNT = 16
_LIMITS = RowLimits(max_duration_s=MAX_CLIP_S)

log = logging.getLogger(__name__)


def write_index(directory: Path, audio_infos: Sequence[AudioInfo], rules: TextRules) -> None:
    """Write the index of a finished prepared corpus. `audio_infos` correspond to its rows, in order."""
    utterances = read_corpus([directory])
    rows = check_rows(utterances, audio_infos, rules, _LIMITS)
    columns: dict[str, Any] = {name: [getattr(row, name) for row in utterances] for name in INDEX_UTTERANCE_COLUMNS}
    # Store extracted audio relative to the directory, so that the directory can be moved.
    names = [str(audio.get_reference() if isinstance(audio, EmbeddedAudio) else audio) for audio in columns["audio"]]
    columns["audio"] = [name.removeprefix(f"{directory.absolute()}{os.sep}") for name in names]
    columns["metadata"] = [json.dumps(row.metadata) if row.metadata else None for row in utterances]
    columns["normal"] = [None if row.text == row.utterance.text else row.text for row in rows]
    columns["findings"] = [json.dumps(row.findings) if row.findings else None for row in rows]
    columns |= dict(zip(INDEX_AUDIO_COLUMNS, zip(*audio_infos, strict=True), strict=True))
    columns["channel"] = [row.channel for row in utterances]
    columns["file_version"] = list(map(_get_file_version, names))  # 0 for a Hub reference, which never changes.
    write_index_table(directory, columns, _compute_key(directory, rules))


def read_index(
    source: str,
    rules: TextRules,
    limits: RowLimits,
    inspect_rows: Callable[[list[Utterance]], list[AudioInfo]] = inspect_all_audio,
) -> list[CheckedRow] | None:
    """Return the checked rows of a prepared corpus or of one of its manifests.

    Args:
        source: The directory or the manifest.
        rules: The text policy. If it differs from the index's, the row checks run again without decoding.
        limits: The maximum duration and the model's subsampling factor.
        inspect_rows: Decodes the rows whose audio file has changed in size or modification time.

    Returns:
        None if there is no valid index, in which case the caller must decode and check all rows.
    """
    path = Path(source).expanduser()
    directory = path if path.is_dir() else path.parent
    if not (directory / INDEX_FILE).is_file() or not (path == directory or path in list_manifests(directory)):
        return None
    if (index := read_index_table(directory)) is None:
        return _warn_stale_index(directory)
    (table, saved_key), current_key = index, _compute_key(directory, rules)
    if saved_key.manifests != current_key.manifests:
        return _warn_stale_index(directory)
    pairs = zip(_build_rows(table, directory), _find_changed_files(table, directory), strict=True)
    selected = [pair for pair in pairs if path == directory or pair[0].utterance.split == path.stem]
    rows, changed = [row for row, _ in selected], [row for row, is_changed in selected if is_changed]
    if len(changed) == len(rows):
        return _warn_stale_index(directory)
    fetch_hub_audio([row.utterance for row in rows])
    audio_infos = inspect_rows([row.utterance for row in changed]) if changed else []
    for row, audio_info in zip(changed, audio_infos, strict=True):
        row.audio_info, row.findings = audio_info, check_row(row.utterance, audio_info, rules, _LIMITS).findings
    sampled_rows = rows[:: len(rows) // CHECKSUM_SAMPLE_COUNT + 1]
    if any(inspect_audio(row.utterance).checksum != row.audio_info.checksum for row in sampled_rows):
        return _warn_stale_index(directory)
    if saved_key.checks != current_key.checks or limits.subsampling_factor != _LIMITS.subsampling_factor:
        return [check_row(row.utterance, row.audio_info, rules, limits) for row in rows]
    for row in rows:
        row.findings.update(check_duration(row.audio_info, limits))
    return rows


def _get_file_version(path: str) -> int:
    """A hash of the size and the modification time, which `rsync -a` and `cp -p` keep; 0 for a missing file."""
    try:
        status = os.stat(path)  # noqa: PTH116 (pathlib is too slow for millions)
    except OSError:
        return 0
    return (status.st_mtime_ns * 1_000_003 + status.st_size) % 2**63


def _find_changed_files(table: Any, directory: Path) -> list[bool]:
    """Return a flag per row. If the index has no file versions, any file newer than it counts as changed."""
    root, index_time = str(directory.absolute()), (directory / INDEX_FILE).stat().st_mtime_ns
    names = table["audio"].to_numpy().tolist()
    paths = {name: os.path.join(root, name) for name in set(names)}  # noqa: PTH118
    if "file_version" not in table.column_names:
        is_newer = {
            name: not (file := Path(path)).exists() or file.stat().st_ctime_ns > index_time
            for name, path in paths.items()
        }
        return [is_newer[name] for name in names]
    versions = {name: _get_file_version(path) for name, path in paths.items()}
    return [
        versions[name] != saved for name, saved in zip(names, table["file_version"].to_numpy().tolist(), strict=True)
    ]


def _build_rows(table: Any, directory: Path) -> list[CheckedRow]:
    def read_column(name: str) -> list[Any]:
        # Through NumPy, which is many times faster, unless that would turn nulls into NaN.
        values = table[name]
        return values.to_pylist() if values.null_count else values.to_numpy().tolist()

    root = f"{directory.absolute()}{os.sep}"
    sources = {path.stem: str(path) for path in list_manifests(directory)}
    audio_infos = map(AudioInfo._make, zip(*map(read_column, INDEX_AUDIO_COLUMNS), strict=True))
    fields = zip(*(read_column(name) for name in INDEX_UTTERANCE_COLUMNS if name != "audio"), strict=True)
    cells = zip(audio_infos, fields, *map(read_column, ("audio", "normal", "findings", "metadata")), strict=True)
    rows = []
    for audio_info, values, audio, normalized, findings, metadata in cells:
        utterance_id, text, language, speaker, split, offset_s, duration_s, line = values
        if not os.path.isabs(audio):  # noqa: PTH117 (pathlib is too slow for millions)
            audio = resolve_hub_audio(audio) or root + audio
        utterance = Utterance(utterance_id, audio, text, language, speaker, split, offset_s, duration_s)
        utterance.source, utterance.line, utterance.metadata = sources[split], line, metadata and json.loads(metadata)
        normalized = text if normalized is None else normalized
        rows.append(CheckedRow(utterance, audio_info, normalized, json.loads(findings) if findings else {}))
    if "channel" in table.column_names and table["channel"].null_count < len(rows):
        for row, channel in zip(rows, table["channel"].to_pylist(), strict=True):
            row.utterance.channel = channel
    return rows


def _compute_key(directory: Path, rules: TextRules) -> IndexKey:
    checks = json.dumps([version("dondo"), rules.table], sort_keys=True)
    return IndexKey(hash_manifests(directory), hashlib.sha256(checks.encode()).hexdigest())


def _warn_stale_index(directory: Path) -> Any:
    log.warning("%s has changed since it was prepared, so all of it is checked again.", directory)
