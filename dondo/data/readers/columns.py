"""Mapping column names to roles (audio, text, speaker, ...), and converting a record to an `Utterance`."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from dondo.artifacts.prepared_corpus import CONFIRMED_COLUMN, DRAFT_COLUMN
from dondo.data.readers.review import resolve_reviewed_text
from dondo.data.utterance import EmbeddedAudio, ReadFailure, Utterance, format_segment_name
from dondo.errors import DondoError, format_suggestion
from dondo.text.languages import UNDETERMINED, resolve_language_code

# Accepted column names per role, in priority tiers. The first tier that matches wins; two matches in it are an error.
COLUMN_ROLES = {
    "audio": ("audio audiofilepath audiopath audiofile", "filename path file filepath wav wavfilename wavpath"),
    "text": ("text transcription transcript sentence actualsentence", "rawtranscription normalizedtext"),
    "language": ("audiolanguage", "language lang locale languagecode"),
    "speaker": ("speaker speakerid clientid recorderuuid",),
    "split": ("split",),
    "id": ("id", "uttid utteranceid audioid mediapathid"),
    "offset": (
        "onset onsettime",
        "offset offsets",
        "start starttime starts begin begintime startsec startseconds startms tmin",
    ),
    "duration": ("duration durations durationsec durationseconds",),
    "end": ("end endtime ends stop stoptime endsec endseconds endms tmax",),
}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "valid", "validation", "val", "development"), "dev"),
    **dict.fromkeys(("test", "testing", "devtest", "eval"), "test"),
}


class LayoutError(DondoError):
    """A source has transcripts, but they cannot be paired with its audio."""


@dataclass(frozen=True)
class ReadOptions:
    """How to read a corpus.

    Attributes:
        columns: Column names by role, overriding automatic detection.
        languages: Keep only these languages. With exactly one, rows without a language are assigned to it.
        audio_root: The base directory of relative audio paths.
        requires_text: Whether a missing transcript column is an error.
        is_untranscribed: Whether to read a Parquet split named `unlabeled`, and a directory's audio files only if it
            has no manifest.
        splits: The splits that the caller uses; by default all. Other splits are not downloaded from the Hub, so their
            rows may be absent or lack audio.
        max_hours: Download only enough Hub shards for this many training hours of each language.
        max_duration_s: Longer clips do not count towards `max_hours`.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    languages: Sequence[str] = ()
    audio_root: Path | None = None
    requires_text: bool = True
    is_untranscribed: bool = False
    splits: Sequence[str] = ()
    max_hours: float | None = None
    max_duration_s: float = math.inf

    def __post_init__(self) -> None:
        object.__setattr__(self, "splits", tuple(map(resolve_split_name, self.splits)))
        for role in self.columns.keys() - COLUMN_ROLES.keys():
            raise DondoError(
                f"'{role}' is not a column role.{format_suggestion(role, COLUMN_ROLES)} "
                f"Use one of: {', '.join(COLUMN_ROLES)}."
            )


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Lowercase a column name and remove its separators."""
    return re.sub(r"[\W_]", "", name.lower())


def resolve_split_name(name: str) -> str:
    """Return train, dev or test for any of their aliases, and another name in lower case."""
    return SPLIT_NAMES.get(normalize_column_name(name), name.lower())


def parse_split_name(name: str) -> str | None:
    """Return the split that a file or directory name such as `train_manifest` or `dev_test` denotes, if exactly one."""
    words = re.findall(r"[a-z]+", re.sub(r"dev[\W_]?test", "devtest", name.lower()))
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def get_known_columns(options: ReadOptions) -> set[str]:
    """Return the normalized names of all recognized columns, including those in `options.columns`."""
    return {name for tiers in COLUMN_ROLES.values() for name in " ".join(tiers).split()} | {
        normalize_column_name(name) for name in options.columns.values()
    }


def find_columns(names: Iterable[str], options: ReadOptions, source: object) -> dict[str, str]:
    """Map each role to its column, omitting roles that have none.

    Raises:
        DondoError: If a role is ambiguous, a requested column is absent, or there is no audio or id column.
    """
    names = list(names)
    requested_names = {normalize_column_name(name) for name in options.columns.values()}
    columns = {}
    for role, tiers in COLUMN_ROLES.items():
        requested = options.columns.get(role)
        for tier in (
            [{normalize_column_name(requested)}]
            if requested
            else [set(tier.split()) - requested_names for tier in tiers]
        ):
            matches = (
                [requested]
                if requested and requested in names
                else [name for name in names if normalize_column_name(name) in tier]
            )
            if len(matches) > 1:
                raise DondoError(
                    f"{source}: the {role} could be in column '{matches[0]}' or '{matches[1]}'. "
                    f"{format_column_hint(role)}"
                )
            if matches:
                columns[role] = matches[0]
                break
        if requested and role not in columns:
            raise DondoError(f"{source} has no column '{requested}'. Its columns are: {', '.join(names)}.")
    if (
        normalize_column_name(columns.get("offset", "")).startswith("onset") and "end" not in columns
    ):  # `offset` is then the end.
        columns.update(("end", name) for name in names if normalize_column_name(name) in ("offset", "offsettime"))
    if "end" in columns and "offset" not in columns:
        raise DondoError(
            f"{source} has end times in '{columns['end']}', but no start times. {format_column_hint('offset')}"
        )
    if not columns.keys() & {"audio", "id"}:
        raise DondoError(f"{source} has no audio column among: {', '.join(names)}. {format_column_hint('audio')}")
    return columns


def format_column_hint(role: str) -> str:
    return f"Name it with --column {role}=NAME, or data.columns.{role}=NAME in a recipe."


def get_cell_text(value: Any) -> str | None:
    """Return a cell as stripped text, or None if it is empty. The strings `null` and `nan` are ordinary text."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip() or None


def build_utterance(
    record: Mapping[str, Any],
    columns: Mapping[str, str],
    audio: str | EmbeddedAudio | ReadFailure,
    source: str,
    line: int,
) -> Utterance:
    """Convert `record`, whose roles `columns` gives. Inconsistent segment times make `audio` a `ReadFailure`."""
    cells = {role: get_cell_text(record.get(name)) for role, name in columns.items() if role != "audio"}
    draft_column, confirmed_column = review_columns = _find_review_columns(tuple(record))
    try:
        offset, duration, end = (_parse_seconds(cells.get(role), role) for role in ("offset", "duration", "end"))
        language = resolve_language_code(cells.get("language") or UNDETERMINED)
        if draft_column and (draft := get_cell_text(record[draft_column])):
            confirmation = confirmed_column and get_cell_text(record[confirmed_column])
            cells["text"] = resolve_reviewed_text(cells.get("text"), draft, confirmation)
    except DondoError as error:
        raise DondoError(f"{source}, line {line}: {error}") from None
    if offset and normalize_column_name(columns["offset"]).endswith("ms"):
        offset /= 1000
    if end and normalize_column_name(columns["end"]).endswith("ms"):
        end /= 1000
    if end is not None and offset is not None:
        duration = round(end - offset, 6)
    if offset is not None and duration is not None and duration <= 0:
        audio = ReadFailure("malformed_row", "The segment ends at or before its start. Correct its times.")
    if end is not None and offset is None:
        audio = ReadFailure("malformed_row", "The segment has an end but no start. Fill in its start.")
    split = cells.get("split")
    metadata = {
        name: value
        for name, value in record.items()
        if name not in columns.values() and name not in review_columns and _is_metadata_value(value)
    }
    return Utterance(
        id=cells.get("id") or "",
        audio=audio,
        text=cells.get("text"),
        language=language,
        speaker=cells.get("speaker"),
        split=split and resolve_split_name(split),
        offset_s=offset,
        duration_s=duration,
        source=source,
        line=line,
        metadata=metadata or None,
    )


@lru_cache(maxsize=256)
def _find_review_columns(names: tuple[str, ...]) -> tuple[str | None, str | None]:
    """Return the draft and confirmation columns of a review sheet, as its header spells them."""
    spellings = {normalize_column_name(name): name for name in names}
    return spellings.get(normalize_column_name(DRAFT_COLUMN)), spellings.get(normalize_column_name(CONFIRMED_COLUMN))


def _is_metadata_value(value: Any) -> bool:
    return (
        isinstance(value, str | int | float) and get_cell_text(value) is not None and value not in (math.inf, -math.inf)
    )


def _parse_seconds(text: str | None, role: str) -> float | None:
    if text is None:
        return None
    if not re.fullmatch(r"\+?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?", text):
        raise DondoError(f"the {role} '{text}' is not a number of seconds. Write it like 12.5.")
    return float(text.replace(",", "."))


def build_default_id(audio_name: str | None, row: Utterance) -> str:
    """Build the id of a row that has none from its audio name, offset and channel."""
    name = audio_name.replace("\\", "/") if audio_name else row.source_location
    name = format_segment_name(name, row.offset_s)
    return f"{name}:{row.channel}" if row.channel and row.channel > 0 else name
