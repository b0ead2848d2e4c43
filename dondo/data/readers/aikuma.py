"""Reading LIG-Aikuma's text elicitation: a linker file pairs each recording with a line of a prompt file."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dondo.data.readers.audio_tree import AudioTree
from dondo.data.readers.columns import LayoutError, get_cell_text, parse_split_name
from dondo.data.readers.transcript_files import read_lines
from dondo.data.utterance import ReadFailure, Utterance
from dondo.errors import DondoError
from dondo.files import read_json
from dondo.text.languages import UNDETERMINED, resolve_language_code

MERGED_PROMPT_FILE = "raw_text_file.txt"
_APP_LINK = re.compile(r"(?P<prompt>.+?)\s*\(line\s+(?P<number>\d{1,9})\)\s*;\s*(?P<audio>[^;]*[^;\s]).*")
_MERGED_LINK = re.compile(r"(?P<audio>.+\.\w{3,4})\s*:\s*(line\s*)?(?P<number>\d{1,9})")
_SEPARATOR = "##"

log = logging.getLogger(__name__)


class Link(NamedTuple):
    line: int  # In the linker file.
    audio_name: str
    prompt_name: str | None  # None in a merged linker, which a corpus's author wrote for all sittings.
    prompt_line: int


def parse_linker(lines: Sequence[str]) -> list[Link]:
    """Return the links of a linker file, or none if most of `lines` are not links."""
    links = [
        Link(line, match["audio"], _get_file_name(match.groupdict().get("prompt")), int(match["number"]))
        for line, text in enumerate(lines, 1)
        if (match := _APP_LINK.fullmatch(text) or _MERGED_LINK.fullmatch(text))
    ]
    return links if 2 * len(links) >= sum(map(bool, lines)) else []


def read_linkers(linkers: dict[Path, list[Link]], text_files: Sequence[Path], tree: AudioTree) -> list[Utterance]:
    """Read the app's linkers or, only if there is none, the merged ones. Prompts are searched for in `text_files`.

    Raises:
        LayoutError: If a prompt file is missing or ambiguous, or if a merged linker does not fit its prompt file.
    """
    app_linkers = {path: links for path, links in linkers.items() if links[0].prompt_name}
    prompt_files, rows = [path for path in text_files if path not in linkers], []
    for path, links in (app_linkers or linkers).items():
        names = {link.prompt_name for link in links}
        is_only_prompt = len(names) == 1 == sum(other.parent == path.parent for other in app_linkers)
        files = {name: _find_prompt_file(path, name, prompt_files, is_only_prompt) for name in names}
        prompts = {name: _read_prompts(file) for name, file in files.items()}
        if None in names:
            _validate_merged_linker(path, links, len(prompts[None]))
        locate = tree.create_locator((link.audio_name for link in links), path)
        for link in {link[1:]: link for link in links}.values():  # A sentence that was recorded again is listed again.
            row = Utterance(_get_file_name(link.audio_name) or "", locate(link.audio_name), source=str(path))
            row.line, texts = link.line, prompts[link.prompt_name]
            row.text = texts[link.prompt_line - 1] if 0 < link.prompt_line <= len(texts) else None
            if row.text is None:
                row.audio = ReadFailure(
                    "malformed_row",
                    f"Line {link.prompt_line} of {files[link.prompt_name]} is missing or ambiguous: it or an earlier "
                    f"line is blank or lacks {_SEPARATOR}. Check the numbering, and remove or complete such lines.",
                )
            elif isinstance(row.audio, str):
                row.speaker, row.language = _read_speaker_and_language(Path(row.audio), tree.root)
            rows.append(row)
    return rows


def _get_file_name(path: str | None) -> str | None:
    return path and PurePosixPath(path.replace("\\", "/")).name


def _find_prompt_file(linker: Path, name: str | None, files: Sequence[Path], is_only_prompt: bool) -> Path:
    """Prefer the file of that name beside the linker, then one elsewhere, then a renamed one beside the linker."""
    name = name or MERGED_PROMPT_FILE
    named = [path for path in files if path.name == name]
    for directory in linker.parents:
        # A file in another sitting's directory is not this sitting's, whatever its name.
        nearby = [path for path in named if path.is_relative_to(directory)]
        if directory != linker.parent:
            nearby = [path for path in nearby if not any(path.parent.glob("*_linker.txt"))]
        if len({tuple(read_lines(path)) for path in nearby}) > 1:
            raise LayoutError(f"{linker} names {name}, which could be {nearby[0]} or {nearby[1]}. Put it beside it.")
        if nearby:
            return nearby[0]
    siblings = [path for path in files if is_only_prompt and path.parent == linker.parent]
    if len(renamed := [path for path in siblings if _SEPARATOR.encode() in path.read_bytes()]) != 1:
        raise LayoutError(f"{linker} pairs recordings with the lines of {name}, which is missing. Put it beside it.")
    log.warning("%s is missing, so %s is used, the only prompt file beside its linker.", name, renamed[0])
    return renamed[0]


def _read_prompts(path: Path) -> list[str]:
    """Return the sentences up to the first irregular line, after which the app's numbering is unknown."""
    lines = read_lines(path)
    has_separators, prompts = any(_SEPARATOR in line for line in lines), []
    while lines and not lines[-1]:
        lines.pop()
    for number, line in enumerate(lines, 1):
        # Any text after the sentence is its translation.
        sentence = next(filter(None, map(str.strip, line.split(_SEPARATOR))), None)
        if not sentence or (has_separators and _SEPARATOR not in line and number < len(lines)):
            break
        prompts.append(sentence)
    return prompts


def _validate_merged_linker(path: Path, links: Sequence[Link], prompt_count: int) -> None:
    numbers = [link.prompt_line for link in links]
    if len(set(numbers)) < len(numbers):
        cause = "its line numbers repeat, as if they restarted at each sitting"
    elif min(numbers) < 1 or max(numbers) != prompt_count:
        cause = f"it counts from {min(numbers)} to {max(numbers)}, and that file has {prompt_count} regular lines"
    else:
        return
    raise LayoutError(
        f"{path} cannot be paired with {MERGED_PROMPT_FILE}: {cause}. "
        "Add each sitting's own linker and prompt file, or write a manifest."
    )


def _read_speaker_and_language(audio: Path, root: Path) -> tuple[str | None, str]:
    """From the app's metadata file. Without one, the speaker is the directory that holds the sitting."""
    directory = audio.parent.parent if audio.parent.name.endswith("_elicit") else audio.parent
    is_speaker = root in directory.parents and not parse_split_name(directory.name)
    speaker, language = directory.name if is_speaker else None, UNDETERMINED
    with suppress(DondoError, AttributeError):
        metadata = read_json(audio.with_name(f"{audio.stem}-metadata.json"))
        speaker = get_cell_text(metadata.get("speaker_name")) or speaker
        language = resolve_language_code(get_cell_text(metadata.get("recording_lang")) or UNDETERMINED)
    return speaker, language
