"""Reading audio that may have no transcripts, with the languages, speakers and splits of its manifest if it has one."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dondo.data.readers.columns import SPLIT_NAMES, LayoutError, ReadOptions, format_column_hint
from dondo.data.readers.sources import is_corpus_source, list_audio_files, read_corpus, select_languages
from dondo.data.utterance import Utterance
from dondo.errors import DondoError
from dondo.hub import DownloadError

log = logging.getLogger(__name__)


def read_untranscribed(source: str, options: ReadOptions) -> list[Utterance]:
    """Read an audio file, a directory of them or any corpus. `options.languages` is not applied.

    Raises:
        DondoError: If `source` is missing, has no audio, or has an invalid manifest.
    """
    path = Path(source).expanduser()
    if not is_corpus_source(source):
        if not path.is_file():
            raise DondoError(f"{path} does not exist. Give an audio file, a directory, a manifest or a Hub id.")
        return [Utterance(path.name, str(path.absolute()), source=source)]
    rows = read_corpus([source], replace(options, languages=(), requires_text=False, is_untranscribed=True))
    for row in rows if path.is_dir() else ():
        row.split = row.split or SPLIT_NAMES.get(path.resolve().name.lower())
    listed_count = len({row.audio for row in rows if isinstance(row.audio, str)})
    if path.is_dir() and (file_count := len(list_audio_files(path))) > listed_count:
        log.warning("%s has %d audio files, and only the %d in its manifests are read.", path, file_count, listed_count)
    return rows


def read_corpus_or_audio(sources: Sequence[str], options: ReadOptions) -> list[Utterance]:
    """`read_corpus`, except that a source without any transcript is read by `read_untranscribed`."""
    rows = []
    for source in sources:
        try:
            rows += read_corpus([source], replace(options, languages=()))
        except (DownloadError, LayoutError):
            raise
        except DondoError:
            recordings = read_untranscribed(source, options)
            if any(row.text for row in recordings):
                raise
            if recordings[0].line:
                log.warning("%s has no transcript column. If it should: %s", source, format_column_hint("text"))
            rows += recordings
    return select_languages(rows, options.languages)
