"""Reading the transcript tiers of ELAN and Praat TextGrid files, as one row for each annotation."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from dondo.data.readers.audio_tree import AudioTree, get_name_key, select_single_file
from dondo.data.readers.columns import LayoutError, ReadOptions, build_default_id, build_utterance, get_cell_text
from dondo.data.utterance import ReadFailure, Utterance

ANNOTATION_SUFFIXES = (".eaf", ".textgrid")
_COLUMNS = {role: role for role in ("text", "speaker", "language", "offset", "end")}
_TRANSCRIPT_TIER = re.compile(r"(transcript(ion)?|sentence|utterance)s?|text|tx|orth(ography)?", re.IGNORECASE)
_OTHER_TIER = re.compile(r"translat|tradu|gloss|comment|note|(^|[\W_])(ft\w?|ref|gls|words?|phones?)$", re.IGNORECASE)
_UNALIGNED = ReadFailure("malformed_row", "The annotation has no times of its own. Use a tier of whole utterances.")


class _Tier(NamedTuple):
    name: str
    annotations: list[tuple[float | None, float | None, str]]  # Start and end in seconds, and non-empty text.
    participant: str | None = None
    language: str | None = None

    @property
    def base_name(self) -> str:
        """The name without a speaker suffix: `tx` for `tx@Amina`."""
        return self.name.partition("@")[0].strip()


def read_annotations(path: Path, tree: AudioTree, options: ReadOptions) -> list[Utterance]:
    """Read an .eaf or .TextGrid file. `options.columns["text"]` holds tier names or patterns, separated by commas.

    Raises:
        LayoutError: If the file cannot be parsed, or the transcript tier is missing or ambiguous.
    """
    try:
        tiers, media = _parse_elan(path) if path.suffix.lower() == ".eaf" else (_parse_textgrid(path), [])
    except ImportError:
        raise
    except Exception as error:  # pympi raises a bare `Exception`, and praatio any error of its parser.
        raise LayoutError(f"Cannot parse {path} ({error}). Open it in ELAN or Praat, and save it again.") from None
    if not (tiers := [tier for tier in tiers if tier.annotations]):
        return []
    tiers = _select_tiers(path, tiers, options.columns.get("text"))
    audio, origin_s = _find_media(path, media, tree)
    rows: list[Utterance] = []
    audio_name = os.path.relpath(audio, tree.root) if isinstance(audio, str) else path.name
    for tier in tiers:
        speaker = tier.participant or tier.name.partition("@")[2] or (tier.name if len(tiers) > 1 else None)
        span_counts = Counter((start, end) for start, end, _ in tier.annotations)
        for start, end, text in tier.annotations:
            record: dict[str, Any] = {
                "text": re.sub(r"\s*[\r\n]\s*", " ", text),
                "speaker": speaker,
                "language": tier.language,
            }
            if start is not None and end is not None and span_counts[start, end] == 1:
                record |= {"offset": max(0, round(start + origin_s, 6)), "end": max(0, round(end + origin_s, 6))}
            row = build_utterance(record, _COLUMNS, audio if "end" in record else _UNALIGNED, str(path), len(rows) + 1)
            row.id = build_default_id(audio_name, row) + (f":{tier.name}" if len(tiers) > 1 else "")
            rows.append(row)
    return rows


def _parse_elan(path: Path) -> tuple[list[_Tier], list[dict[str, str]]]:
    from pympi import Eaf  # type: ignore[import-untyped]

    document = Eaf(str(path), suppress_version_warning=True)

    def get_times(annotation_id: str) -> list[float | None]:
        # `Eaf.get_annotation_data_for_tier` fails for a reference to a dependent tier that has its own times.
        for _ in document.tiers:
            aligned, references, *_ = document.tiers[document.annotations[annotation_id]]
            if annotation_id in aligned:
                times_ms = [document.timeslots[slot] for slot in aligned[annotation_id][:2]]
                return [time_ms and time_ms / 1000 for time_ms in times_ms]
            annotation_id = references[annotation_id][0]
        return [None, None]

    tiers = []
    for name, (aligned, references, attributes, _) in document.tiers.items():
        texts = {key: value[2] for key, value in aligned.items()} | {key: value[1] for key, value in references.items()}
        annotations: list[Any] = [(*get_times(key), text) for key, text in texts.items() if text.strip()]
        annotations.sort(key=lambda annotation: annotation[0] or 0)
        tiers.append(_Tier(name, annotations, get_cell_text(attributes.get("PARTICIPANT")), attributes.get("LANG_REF")))
    return tiers, document.media_descriptors


def _parse_textgrid(path: Path) -> list[_Tier]:
    from praatio.textgrid import IntervalTier, openTextgrid  # type: ignore[import-untyped]

    grid = openTextgrid(str(path), includeEmptyIntervals=False, reportingMode="silence", duplicateNamesMode="rename")
    if not grid.tiers:
        raise ValueError("it has no tiers")
    return [_Tier(tier.name, list(tier.entries)) for tier in grid.tiers if isinstance(tier, IntervalTier)]


def _select_tiers(path: Path, tiers: list[_Tier], requested: str | None) -> list[_Tier]:
    if requested:
        patterns = [requested, *map(str.strip, requested.split(","))]
        selected = [
            tier
            for tier in tiers
            if any(tier.name == each or tier.base_name == each or fnmatchcase(tier.name, each) for each in patterns)
        ]
        cause = f"has no annotated tier named '{requested}'"
    else:
        selected = [tier for tier in tiers if _TRANSCRIPT_TIER.fullmatch(tier.base_name)] or tiers
        if len({tier.base_name for tier in selected}) > 1 or _OTHER_TIER.search(selected[0].base_name):
            selected = []
        cause = "has no tier that is clearly the transcript"
    if not selected:
        raise LayoutError(
            f"{path} {cause}. Its tiers are: {', '.join(tier.name for tier in tiers)}. Name one or several with "
            "--column text=TIER,TIER, or data.columns.text=TIER in a recipe."
        )
    return selected


def _find_media(path: Path, media: Sequence[dict[str, str]], tree: AudioTree) -> tuple[str | ReadFailure, float]:
    """Return the recording, and the time in it at which the annotations' timeline starts."""
    media = [each for each in media if each.get("MIME_TYPE", "").startswith("audio")] or media
    media = [each for each in media if _get_stem(each) == get_name_key(path.stem)] or media
    if len(media) > 1:
        return ReadFailure("ambiguous_audio", f"{path} links {len(media)} recordings. Name it after one of them."), 0
    link = media[0] if media else {}
    origin_s = int(origin) / 1000 if re.fullmatch(r"-?\d{1,12}", origin := link.get("TIME_ORIGIN", "")) else 0
    if (relative := link.get("RELATIVE_MEDIA_URL")) and os.path.isfile(linked := path.parent / unquote(relative)):  # noqa: PTH113
        return os.path.normpath(linked), origin_s
    # The link may be from another machine, and both files may have been renamed since.
    for name in filter(None, [unquote(link.get("MEDIA_URL", "")).rpartition("/")[2], f"{path.stem}.wav"]):
        scope = tree.find_scope(path)
        if files := [file for file in tree.find_files(name) if file.is_relative_to(scope)]:
            files = [file for file in files if file.parent == path.parent] or files
            same_suffix = [file for file in files if file.suffix.lower() == Path(name).suffix.lower()]
            return select_single_file(same_suffix or files, name, scope), origin_s
    return select_single_file([], _get_stem(link) or path.stem, tree.find_scope(path)), origin_s


def _get_stem(link: dict[str, str]) -> str:
    return get_name_key(unquote(link.get("MEDIA_URL", ""))).rpartition("/")[2]
