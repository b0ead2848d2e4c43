"""`dondo align`: long recordings and their text files, to a prepared corpus."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from dondo.artifacts.prepared_corpus import CACHE_DIRECTORY
from dondo.data.findings import get_drop_kinds
from dondo.data.prepare import PrepareSettings, audit_rows, open_output, write_corpus
from dondo.data.readers import ReadOptions
from dondo.data.segments import build_segment_rows
from dondo.data.utterance import Utterance
from dondo.outputs import check_outputs, writing_output
from dondo.workflows.align import CtcSegmenter
from dondo.workflows.alignment_formats import write_ctm, write_textgrid

FORMAT_SUFFIXES = {"ctm": ".ctm", "textgrid": ".TextGrid"}
# A rerun may change these, and reuses the cached alignments.
_ADJUSTABLE_SETTINGS = ("max_duration_s", "min_confidence", "keep")


def align_corpus(
    recordings: Sequence[Utterance],
    output: Path,
    segmenter: CtcSegmenter,
    settings: PrepareSettings,
    *,
    formats: Collection[str] = (),
    overwrite: bool = False,
    workers: int | None = None,
) -> dict[str, Any]:
    """Align each recording, and write the segments as the rows of a prepared corpus. Repeating the call resumes.

    Args:
        recordings: The rows from `read_pairs`.
        output: A new or empty directory, or one aligned earlier from the same sources with the same model.
        segmenter: The model, the text policy and the segment limits.
        settings: The audio and text paths as `sources`, the findings to keep and the ratios of the splits.
        formats: Keys of FORMAT_SUFFIXES. Each gets a subdirectory with a file per recording.
        overwrite: Whether to replace such files if they were edited.
        workers: The number of processes that check the segments' audio; by default, one per usable core.

    Returns:
        The content of prepared.json.

    Raises:
        DondoError: If the model cannot run on the language, `output` is unsafe to write, or no segment is usable.
    """

    def get_path(row: Utterance, name: str) -> Path:
        return output / name / f"{row.id}{FORMAT_SUFFIXES[name]}"

    get_drop_kinds(settings.keep)  # Rejects an invalid kind before any audio is encoded.
    languages = sorted({row.language for row in recordings})
    model_languages = list(map(segmenter.choose_model_language, languages))
    stored_settings = settings.to_stored(segmenter.rules, ReadOptions(languages=languages), segmenter.model_identity)
    stored_settings |= {"model_languages": model_languages, "min_confidence": segmenter.limits.min_confidence}
    check_outputs((get_path(row, name) for row in recordings for name in formats), (), overwrite)
    with open_output(output, stored_settings, _ADJUSTABLE_SETTINGS) as record:
        rows = []
        for recording, alignment in zip(recordings, segmenter.align(recordings, output / CACHE_DIRECTORY), strict=True):
            rows += build_segment_rows(recording, alignment.segments)
            for name in formats if alignment.timeline else ():
                with writing_output(get_path(recording, name), overwrite) as path:
                    if name == "ctm":
                        write_ctm(path, recording.id, alignment)
                    else:
                        write_textgrid(path, alignment)
        audit = audit_rows(rows, output, settings, segmenter.rules, workers)
        return write_corpus(output, record, audit, settings, segmenter.rules, {})
