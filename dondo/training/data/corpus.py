"""The rows that a stage trains and validates on, filtered by the audit's checks."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from accelerate import PartialState

from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.fingerprints import ROLE_DEV, ROLE_HELD_OUT, ROLE_TEST, ROLE_TRAIN
from dondo.data.audio_info import CHUNK_ROWS, AudioInfo, inspect_all_audio
from dondo.data.checks import RowLimits, check_across_rows, check_row, check_rows
from dondo.data.findings import CheckedRow, explain_dropped_rows, get_drop_kinds
from dondo.data.fingerprints import Fingerprints
from dondo.data.index import read_index
from dondo.data.overlap import mark_cross_row_conflicts
from dondo.data.readers import ReadOptions, read_corpus, select_split
from dondo.data.readers.sources import select_languages
from dondo.data.splitting import hold_out_rows, limit_hours
from dondo.data.utterance import SPLITS, Utterance
from dondo.errors import DondoError
from dondo.evaluation.sharding import distributed_map
from dondo.model.wav2vec2_bert import get_subsampling_factor
from dondo.text.languages import UNDETERMINED
from dondo.training.distributed import get_cores_per_process
from dondo.training.model_init import BaseCheckpoint
from dondo.training.plan import CorpusSummary
from dondo.training.recipe.schema import DataSection

OTHER_SPLIT = "other_split"

log = logging.getLogger(__name__)


@dataclass
class Corpus:
    """The usable training and dev rows of one `data` section, and a ledger entry for each dropped row."""

    train: list[CheckedRow]
    dev: list[CheckedRow]
    dropped: list[dict[str, Any]]
    held_out_by: dict[str, str]  # By language, the grouping of the automatic dev split; empty if dev rows were given.
    replay_row_count: int = 0  # The number of rows at the end of `train` that are from `data.replay`.
    test: list[CheckedRow] = field(default_factory=list)  # Only fingerprinted.

    @cached_property
    def summary(self) -> CorpusSummary:
        return CorpusSummary(
            train_fingerprint=_hash_rows(self.train),
            dev_fingerprint=_hash_rows(self.dev),
            train_seconds=_sum_durations(self.train),
            dev_seconds=_sum_durations(self.dev),
            replay_row_count=self.replay_row_count,
        )

    def with_replay(self, replay: "Corpus") -> "Corpus":
        """Append `replay`, its dev rows included, so that the dev score measures forgetting."""
        dev_keys = {(row.audio_info.checksum, row.utterance.offset_s) for row in self.dev}
        dev = self.dev + [
            row for row in replay.dev if (row.audio_info.checksum, row.utterance.offset_s) not in dev_keys
        ]
        held_out_by = replay.held_out_by | self.held_out_by
        train, dropped, test = self.train + replay.train, self.dropped + replay.dropped, self.test + replay.test
        return Corpus(train, dev, dropped, held_out_by, len(replay.train), test)

    def compute_fingerprints(self) -> Fingerprints:
        dev_role = ROLE_HELD_OUT if self.held_out_by else ROLE_DEV
        parts = [(self.train, ROLE_TRAIN), (self.dev, dev_role), (self.test, ROLE_TEST)]
        return Fingerprints.concatenate(
            [
                Fingerprints.from_rows([row.utterance for row in rows], [row.audio_info for row in rows], role)
                for rows, role in parts
            ]
        )

    def to_json(self) -> dict[str, Any]:
        """The entry under `data` in `run.json`."""
        speakers = {row.utterance.speaker for row in self.train} - {None}
        return {
            "train": {
                "fingerprint": self.summary.train_fingerprint,
                "languages": _summarize_languages(self.train),
                "pseudo_labeled": _summarize_languages([row for row in self.train if row.utterance.is_pseudo_labeled]),
                "speakers": len(speakers),
            },
            "dev": {
                "fingerprint": self.summary.dev_fingerprint,
                "languages": _summarize_languages(self.dev),
                "held_out_by": self.held_out_by,
                "rows_with_a_training_speaker": sum(row.utterance.speaker in speakers for row in self.dev),
            },
            "dropped": dict(Counter(row["reason"] for row in self.dropped)),
        }

    def validate_dev_languages(self, info: ModelInfo) -> None:
        allowed = info.languages.keys() | ({UNDETERMINED} if info.prefix_optional else set())
        if unknown := {row.utterance.language for row in self.dev} - allowed:
            raise DondoError(
                f"The dev data has {', '.join(sorted(unknown))}, which no training row has. "
                "Add training data for it, or choose languages with data.languages."
            )


def load_corpora(
    sections: Sequence[DataSection],
    base: BaseCheckpoint,
    state: PartialState,
    cache_directory: Path,
    *,
    text_info: ModelInfo,
    drops_dev_rows: bool,
) -> list[Corpus]:
    """Read, validate and split the data of each section. All processes must call this.

    Args:
        sections: The distinct `data` sections of a recipe.
        base: Gives the model's subsampling factor, and the languages to replay.
        state: The processes that share the decoding.
        cache_directory: Stores each row's audio metadata, so that a resumed run does not decode it again.
        text_info: Gives the text rules and the language names.
        drops_dev_rows: The flag of that name in the run's record.

    Raises:
        DondoError: If a split has no usable rows, or if dev or test audio is also in another split.
    """
    replay_sections = {index: _build_replay_section(data, base) for index, data in enumerate(sections) if data.replay}
    all_sections = [*sections, *replay_sections.values()]
    # A run that drops dev rows also chose its `max_hours` from all shards, and must get the same rows when it resumes.
    download_hours = {} if drops_dev_rows else _get_download_hours(all_sections)
    section_rows = [
        _read_and_check_rows(data, base, text_info, state, cache_directory, not drops_dev_rows, download_hours)
        for data in all_sections
    ]
    corpora = [_build_corpus(data, rows, drops_dev_rows) for data, rows in zip(all_sections, section_rows, strict=True)]
    for count, reasons in dict.fromkeys(
        (len(corpus.dropped), _format_drop_reasons(corpus.dropped)) for corpus in corpora
    ):
        if count:
            log.warning("Dropped %d rows, listed in dropped.jsonl: %s.", count, reasons)
    if len(corpora) > 1:  # No stage may train on another stage's dev or test audio.
        all_rows = [
            replace(row, findings={})
            for rows in section_rows
            for row in rows
            if row.findings.keys().isdisjoint(("silent_audio", OTHER_SPLIT))
        ]
        mark_cross_row_conflicts(all_rows)
        _raise_on_leakage(all_rows)
    for index, replay in zip(replay_sections, corpora[len(sections) :], strict=True):
        if base.info.prefix_frames and any(row.utterance.language == UNDETERMINED for row in replay.train):
            raise DondoError("Some rows of data.replay have no language, and so no prefix. Add a language column.")
        corpora[index] = corpora[index].with_replay(replay)
    return corpora[: len(sections)]


def _build_replay_section(data: DataSection, base: BaseCheckpoint) -> DataSection:
    """The section that reads `data.replay`. Its columns and audio root are inferred, not taken from `data`."""
    base_languages = sorted(base.info.languages.keys() - {UNDETERMINED})
    values = {"train": data.replay, "languages": base_languages if len(base_languages) == 1 else []}
    return DataSection.model_validate(
        values | data.model_dump(include={"dev_share", "max_duration_s", "max_hours", "keep"})
    )


def _get_download_hours(sections: Sequence[DataSection]) -> dict[str, float | None]:
    """The largest `max_hours` of each training source, so that all sections have the same shards and dev rows."""
    limits = defaultdict(list)
    for data in sections:
        for source in data.train:
            limits[source].append(data.max_hours or 0)
    return {source: max(hours) if all(hours) else None for source, hours in limits.items()}


def _read_and_check_rows(
    data: DataSection,
    base: BaseCheckpoint,
    text_info: ModelInfo,
    state: PartialState,
    cache_directory: Path,
    checks_pairing: bool,
    download_hours: Mapping[str, float | None],
) -> list[CheckedRow]:
    get_drop_kinds(data.keep)  # Raises for an unknown kind before any audio is decoded.
    rules, limits = text_info.rules, RowLimits(data.max_duration_s, get_subsampling_factor(base.config))
    checked_by_id: dict[int, CheckedRow] = {}
    inspect_rows = partial(_inspect_distributed, state=state, cache_directory=cache_directory)

    def read_source(source: str, split: str) -> list[Utterance]:
        if not (data.columns or data.audio_root) and (indexed := read_index(source, rules, limits, inspect_rows)):
            undetermined = [row for row in indexed if row.utterance.language == UNDETERMINED]
            selected = select_languages([row.utterance for row in indexed], data.languages)
            # A row that `data.languages` has assigned a language is checked again under that language's rules.
            rechecked = (
                check_row(row.utterance, row.audio_info, rules, limits) for row in undetermined if data.languages
            )
            checked_by_id.update((id(row.utterance), row) for row in chain(indexed, rechecked))
            return selected
        audio_root = Path(data.audio_root) if data.audio_root else None
        options = ReadOptions(data.columns, data.languages, audio_root, splits=[split])
        if split == "train":
            splits = [name for name in SPLITS if name == split or not getattr(data, name)]
            max_hours = download_hours.get(source)
            options = replace(options, splits=splits, max_hours=max_hours, max_duration_s=data.max_duration_s)
        with state.main_process_first():  # One process downloads and indexes; the others read its cache.
            return read_corpus([source], options)

    utterances, unused = _read_splits(data, read_source)
    unchecked = [row for row in utterances if id(row) not in checked_by_id]
    new_rows = check_rows(unchecked, inspect_rows(unchecked), rules, limits)
    checked_by_id.update((id(row.utterance), row) for row in new_rows)
    rows = [checked_by_id[id(row)] for row in utterances]
    set_languages_and_checksums(rows, text_info)
    check_across_rows(rows, new_rows if checks_pairing else [])  # `dondo prepare` has checked the pairing of the rest.
    _raise_on_leakage(rows)
    detail = "To train on it, set its split to train, or name its file in data.train."
    return rows + [CheckedRow(row, AudioInfo(), "", {OTHER_SPLIT: detail}) for row in unused]


def set_languages_and_checksums(rows: Sequence[CheckedRow], info: ModelInfo) -> None:
    """Give each row the model's name for its language, and the checksum that decoding verifies.

    Audio that is modified after the checks then cannot bypass them.
    """
    stored_names = info.get_stored_names()
    for row in rows:
        row.utterance.language = stored_names.get(row.utterance.language, row.utterance.language)
        row.utterance.checksum = None if row.audio_info.error_kind else row.audio_info.checksum


def _read_splits(
    data: DataSection, read_source: Callable[[str, str], list[Utterance]]
) -> tuple[list[Utterance], list[Utterance]]:
    """The rows of train, dev and test, and those of the training sources' other splits."""
    rows, unused = [], []
    for split, sources in zip(SPLITS, (data.train, data.dev, data.test), strict=True):
        for source in sources:
            source_rows = read_source(source, split)
            selected = select_split(source_rows, split, source)
            # A training source with splits also supplies the dev and test rows that the recipe does not name.
            held_out = []
            if split == "train" and len(selected) < len(source_rows):
                held_out = [row for row in source_rows if row.split in SPLITS[1:] and not getattr(data, row.split)]
                unused += [row for row in source_rows if row.split not in (None, *SPLITS)]
            for row in selected:
                row.split = split
            rows += selected + held_out
    if missing := set(data.languages) - {row.language for row in rows if row.split == "train"}:
        raise DondoError(f"data.languages names {', '.join(sorted(missing))}, which no training row has. Remove it.")
    return rows, unused


def _inspect_distributed(rows: Sequence[Utterance], state: PartialState, cache_directory: Path) -> list[AudioInfo]:
    """Sharded by whole cache chunks, so that the cache is valid for any number of processes."""

    def inspect_chunks(chunks: Sequence[Sequence[Utterance]]) -> list[list[AudioInfo]]:
        local_rows = [row for chunk in chunks for row in chunk]
        audio_infos = iter(
            inspect_all_audio(local_rows, get_cores_per_process(), cache_directory, progress=state.is_main_process)
        )
        return [list(islice(audio_infos, len(chunk))) for chunk in chunks]

    chunks = [rows[start : start + CHUNK_ROWS] for start in range(0, len(rows), CHUNK_ROWS)]
    return [info for chunk in distributed_map(state, inspect_chunks, chunks) for info in chunk]


def _raise_on_leakage(rows: Sequence[CheckedRow]) -> None:
    if leaks := [row for row in rows if "audio_overlap" in row.findings]:
        first = leaks[0]
        raise DondoError(
            f"Dev or test audio is in another split ({len(leaks)} rows), which would bias the scores. For example "
            f"{first.utterance.source_location} is {first.findings['audio_overlap']}. Remove it with `dondo prepare`."
        )


def _build_corpus(data: DataSection, rows: Sequence[CheckedRow], drops_dev_rows: bool) -> Corpus:
    dropped_kinds = (OTHER_SPLIT, *get_drop_kinds(data.keep))
    kept, dropped = [], []
    for row in rows:
        if row.utterance.split != "test":
            if reason := row.find_first(dropped_kinds) if drops_dev_rows else row.get_drop_reason(dropped_kinds):
                dropped.append(row.build_ledger_entry(reason))
            else:
                kept.append(row)
    has_dev_rows = any(row.utterance.split == "dev" for row in rows)
    held_out_by = {} if has_dev_rows else hold_out_rows(kept, "dev", data.dev_share)
    train, dev = ([row for row in kept if row.utterance.split == split] for split in ("train", "dev"))
    for split, split_rows in (("train", train), ("dev", dev)):
        if not split_rows:
            cause = "Add rows."
            if entries := [entry for entry in dropped if entry["split"] == split] or dropped:
                cause = f"Dropped:\n{explain_dropped_rows(entries)}"
            if split == "dev" and not has_dev_rows and any(row.utterance.is_pseudo_labeled for row in train):
                cause = "Model-written text is never held out: name human transcripts in data.dev."
            raise DondoError(f"No usable {split} rows. {cause}\n`dondo audit` shows more.")
    train = limit_hours(train, data.max_hours) if data.max_hours else train
    corpus = Corpus(train, dev, dropped, held_out_by, test=[row for row in rows if row.utterance.split == "test"])
    origin = "" if has_dev_rows else f", held out by {' and '.join(sorted(set(held_out_by.values())))}"
    log.info("Training on %d rows (%.2f h); %d dev rows%s.", len(train), _sum_durations(train) / 3600, len(dev), origin)
    return corpus


def _format_drop_reasons(dropped: Sequence[dict[str, Any]]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in Counter(row["reason"] for row in dropped).most_common())


def _hash_rows(rows: Sequence[CheckedRow]) -> str:
    """A fingerprint of the rows' content and order, independent of file paths."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(
            f"{row.audio_info.checksum} {row.utterance.offset_s} {row.utterance.language} {row.text}\n".encode()
        )
    return digest.hexdigest()[:16]


def _summarize_languages(rows: Sequence[CheckedRow]) -> dict[str, dict[str, float]]:
    rows_by_language = defaultdict(list)
    for row in rows:
        rows_by_language[row.utterance.language].append(row)
    return {
        language: {"rows": len(group), "hours": round(_sum_durations(group) / 3600, 4)}
        for language, group in sorted(rows_by_language.items())
    }


def _sum_durations(rows: Sequence[CheckedRow]) -> float:
    return sum(row.audio_info.duration_s for row in rows)
