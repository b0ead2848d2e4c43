"""Pseudo-labelling: untranscribed audio to a prepared corpus whose text is model-written."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.prepared_corpus import (
    CACHE_DIRECTORY,
    INDEX_FILE,
    LEDGER_FILE,
    MODEL_ORIGIN,
    TEXT_ORIGIN_COLUMN,
    PreparedRecord,
    get_manifest_path,
    has_edited_manifests,
    is_prepared_corpus,
    read_prepared_record,
    write_prepared_record,
)
from dondo.data.audio_info import AudioInfo, choose_chunk_rows, inspect_all_recordings
from dondo.data.checks import check_recording
from dondo.data.findings import CheckedRow
from dondo.data.fingerprints import Fingerprints
from dondo.data.index import write_index
from dondo.data.overlap import mark_duplicate_recordings
from dondo.data.parallel import ProcessGroup, map_rows_distributed
from dondo.data.prepare import require_outside_sources, resolve_source
from dondo.data.readers import ReadOptions
from dondo.data.readers.channels import CHANNEL_INDEX_COLUMN
from dondo.data.readers.untranscribed import read_untranscribed
from dondo.data.utterance import EmbeddedAudio, Utterance, assign_default_language, format_segment_name
from dondo.errors import DondoError
from dondo.evaluation.sharding import is_main_process
from dondo.files import is_nonempty, list_file_versions, lock_directory, write_json_lines
from dondo.inference.checkpoint import list_weight_versions
from dondo.inference.recognizer import Recognizer
from dondo.inference.segmentation import MAX_UNSEGMENTED_S
from dondo.resources import get_cpu_count
from dondo.text.languages import UNDETERMINED, resolve_language_code
from dondo.text.normalizer import TextRules
from dondo.workflows.pseudo_label_held_out import EVALUATION_SPLITS, collect_held_out_fingerprints, read_held_out_rows
from dondo.workflows.pseudo_label_segments import (
    HELD_OUT,
    NO_SPEECH,
    OTHER_LANGUAGE,
    ConfidenceFilter,
    LabeledSegment,
    apply_hypothesis,
    filter_segments,
    find_speech_spans,
    transcribe_segments,
)

SEGMENTS_PER_CHUNK = 32  # The unit of sharding, and the most that an interruption loses in each process.
_MATCH_DETAIL = "matches dev or test audio"
_FIXED_SETTINGS = ("sources", "languages", "columns", "model")  # A finished corpus is rewritten only if these match.


@dataclass(frozen=True)
class PseudoLabelResult:
    """The content of prepared.json, and every segment with its outcome, in the order of the ledger."""

    record: PreparedRecord
    segments: list[LabeledSegment]


def pseudo_label_audio(
    recognizer: Recognizer,
    sources: Sequence[str],
    output: Path,
    *,
    confidence_filter: ConfidenceFilter | None = None,
    options: ReadOptions | None = None,
    exclude: Sequence[str] = (),
    held_out: Fingerprints | None = None,
    model_id: str | None = None,
    cache_directory: Path | None = None,
    processes: ProcessGroup | None = None,
    workers: int | None = None,
) -> PseudoLabelResult:
    """Segment and transcribe audio, and write the reliable segments as a training corpus. Repeating the call resumes.

    Args:
        recognizer: The model. It decodes with its language models, if it has any.
        sources: Audio files, directories, manifests or Hub ids. Any transcripts in them are ignored.
        output: A new or empty directory, or one written earlier from the same sources with the same model.
        confidence_filter: Which segments to keep. Changing it does not transcribe the audio again.
        options: How to read the sources, and the languages to keep.
        exclude: Corpora whose dev and test audio must not be labelled, besides that of `sources` and the model's run.
        held_out: Fingerprints of more such audio. Those of training audio are ignored.
        model_id: A name that changes whenever the weights do. Required if `recognizer.checkpoint` is None.
        cache_directory: By default inside `output`. Calls that share one decode and segment the audio only once.
        processes: The processes to shard over. All must call this, on a shared file system, and all get the result.
        workers: The number of decoding processes of each; by default, the usable cores divided among `processes`.

    Raises:
        DondoError: If a source is unreadable, the language is needed and unknown, `output` overlaps a source or holds
            other data, or no segment is kept. In the last case the ledger is written.
    """
    options, confidence_filter = options or ReadOptions(), confidence_filter or ConfidenceFilter()
    settings: dict[str, Any] = asdict(confidence_filter) | {
        TEXT_ORIGIN_COLUMN: MODEL_ORIGIN,
        "sources": [resolve_source(source) for source in sources],
        "exclude": [resolve_source(source) for source in exclude],
        "languages": sorted(map(resolve_language_code, options.languages)),
        "columns": dict(options.columns),
        "policy": recognizer.info.rules.policy,
        "vad": recognizer.vad,
        "model": _hash_model(recognizer, model_id),
    }
    _validate_output(output, settings)
    recordings = [row for source in sources for row in read_untranscribed(source, options)]
    languages = _choose_languages(recordings, settings["languages"], recognizer.info)
    held_out_rows = read_held_out_rows(sources, exclude, options)
    held_out_rows += [row for row in recordings if row.split in EVALUATION_SPLITS]
    workers = workers or max(1, get_cpu_count() // (processes.num_processes if processes else 1))
    job = _Job(cache_directory or output / CACHE_DIRECTORY, processes, workers)
    with ExitStack() as stack:
        job.wait_for_everyone()  # Every process has validated `output` before it changes.
        if is_main_process(processes):
            stack.enter_context(lock_directory(output))
            if not (is_prepared_corpus(output) and read_prepared_record(output).finished):
                write_prepared_record(output, PreparedRecord(finished=False, settings=settings))
        job.wait_for_everyone()
        fingerprints = collect_held_out_fingerprints(recognizer.checkpoint, held_out_rows, held_out, job.inspect)
        checked_recordings = job.check_recordings(recordings, languages, fingerprints)
        segments = job.segment(checked_recordings, fingerprints, recognizer.vad)
        job.transcribe(recognizer, settings["model"], segments)
        filter_segments(segments, confidence_filter)
        record = _build_record(segments, settings)
        if is_main_process(processes):
            _write_corpus(output, segments, record, recognizer.info.rules)
        job.wait_for_everyone()
    if not record.kept:
        reasons = ", ".join(f"{count} {reason}" for reason, count in (record.dropped or {}).items())
        raise DondoError(f"No segment is kept ({reasons}). The details are in {output / LEDGER_FILE}.")
    return PseudoLabelResult(record, segments)


@dataclass(frozen=True)
class _Job:
    """The steps that read audio, each of which is cached and sharded."""

    cache_directory: Path
    processes: ProcessGroup | None
    workers: int

    def wait_for_everyone(self) -> None:
        if self.processes:
            self.processes.wait_for_everyone()

    def inspect(self, rows: Sequence[Utterance]) -> list[AudioInfo]:
        return inspect_all_recordings(rows, self.workers, self.cache_directory / "recordings", self.processes)

    def check_recordings(
        self, recordings: Sequence[Utterance], languages: set[str], held_out: Fingerprints
    ) -> list[CheckedRow]:
        audio_infos = self.inspect(recordings)
        # The file that a row is a part of may be a dev or test clip.
        files = {row.audio for row in recordings if row.offset_s is not None and isinstance(row.audio, str)}
        whole_files = [Utterance(path, path) for path in sorted(files)]
        file_roles = held_out.match_clips(self.inspect(whole_files))
        held_out_files = {file.audio for file, role in zip(whole_files, file_roles, strict=True) if role}
        rows = []
        for row, audio_info, role in zip(recordings, audio_infos, held_out.match_clips(audio_infos), strict=True):
            # A wrong stated duration or a damaged part is harmless, since the text will be of what is decoded.
            duration_s = None if row.offset_s is None else row.duration_s
            utterance = replace(row, text=None, split="train", duration_s=duration_s, metadata=None)
            rows.append(checked := check_recording(utterance, audio_info))
            checked.findings.pop("wrong_duration", None)
            if audio_info.duration_s > MAX_UNSEGMENTED_S:
                checked.findings.pop("damaged_audio", None)
            if role or row.split in EVALUATION_SPLITS or (isinstance(row.audio, str) and row.audio in held_out_files):
                checked.findings[HELD_OUT] = (
                    f"listed as {row.split}" if row.split in EVALUATION_SPLITS else _MATCH_DETAIL
                )
            if row.language not in languages:
                checked.findings[OTHER_LANGUAGE] = f"listed as {row.language}"
        return rows

    def segment(self, recordings: Sequence[CheckedRow], held_out: Fingerprints, use_vad: bool) -> list[LabeledSegment]:
        """Replace each usable long recording with its speech segments, and drop copies and held-out segments."""
        groups = [[LabeledSegment(row, row.utterance.id)] for row in recordings]
        usable = [group for group in groups if not group[0].drop_reason]
        results = map_rows_distributed(
            partial(find_speech_spans, use_vad=use_vad),
            [group[0].row.utterance for group in usable],
            "segmenting",
            chunk_rows=choose_chunk_rows(len(usable)),
            cache_directory=self.cache_directory / ("spans" if use_vad else "spans-no-vad"),
            processes=self.processes,
            workers=self.workers,
        )
        parts: list[LabeledSegment] = []
        for group, spans in zip(usable, results, strict=True):
            recording = group[0].row
            if isinstance(spans, str):
                recording.findings["undecodable_audio"] = spans
            elif not spans:
                recording.findings[NO_SPEECH] = ""
            elif recording.audio_info.duration_s > MAX_UNSEGMENTED_S:
                group[:] = [_build_segment(recording.utterance, *span) for span in spans]
                parts += group
        for part, audio_info in zip(parts, self.inspect([part.row.utterance for part in parts]), strict=True):
            part.row = check_recording(part.row.utterance, audio_info)

        segments = [segment for group in groups for segment in group]
        rows = [segment.row for segment in segments if not segment.drop_reason]
        utterances, audio_infos = [row.utterance for row in rows], [row.audio_info for row in rows]
        roles = held_out.match_clips(audio_infos) | held_out.match_time_ranges(utterances, audio_infos)
        for index in np.flatnonzero(roles):
            rows[index].findings[HELD_OUT] = _MATCH_DETAIL
        mark_duplicate_recordings(rows)
        return segments

    def transcribe(self, recognizer: Recognizer, model_hash: str, segments: Sequence[LabeledSegment]) -> None:
        usable = [segment for segment in segments if not segment.drop_reason]
        hypotheses = map_rows_distributed(
            partial(transcribe_segments, recognizer),
            [segment.row.utterance for segment in usable],
            "transcribing",
            chunk_rows=SEGMENTS_PER_CHUNK,
            cache_directory=self.cache_directory / model_hash,
            processes=self.processes,
            is_batched=True,
        )
        for segment, hypothesis in zip(usable, hypotheses, strict=True):
            apply_hypothesis(segment, hypothesis, recognizer.info.rules)


def _build_segment(recording: Utterance, offset_s: float, duration_s: float) -> LabeledSegment:
    segment_id = format_segment_name(recording.id, offset_s)
    utterance = replace(recording, id=segment_id, offset_s=offset_s, duration_s=duration_s)
    return LabeledSegment(CheckedRow(utterance, AudioInfo(), ""), recording.id)


def _hash_model(recognizer: Recognizer, model_id: str | None) -> str:
    """A cache key that changes with the weights and with the decoding settings."""
    decoder = recognizer.decoder
    versions = list_file_versions(model.path for model in decoder.language_models.values())
    if model_id is None:
        if not recognizer.checkpoint:
            raise DondoError("model_id is required for a Recognizer that was not loaded from a checkpoint. Pass one.")
        versions += list_weight_versions(recognizer.checkpoint)
    decoding = (decoder.get_settings(), decoder.hotwords, decoder.hotword_weight, recognizer.info.prefix_frames)
    return hashlib.sha256(ascii((model_id, versions, decoding)).encode()).hexdigest()[:16]


def _validate_output(output: Path, settings: dict[str, Any]) -> None:
    require_outside_sources(output, settings["sources"])
    previous = read_prepared_record(output) if is_prepared_corpus(output) else None
    if not (previous and previous.settings.get(TEXT_ORIGIN_COLUMN) == MODEL_ORIGIN):
        if is_nonempty(output):
            raise DondoError(f"{output} exists and is not a pseudo-labelled corpus. Choose another output.")
    elif previous.finished:
        if changed := [name for name in _FIXED_SETTINGS if previous.settings.get(name) != settings[name]]:
            raise DondoError(f"{output} was labelled with other {' and '.join(changed)}. Choose another output.")
        if has_edited_manifests(output):
            raise DondoError(f"The manifest in {output} was edited after it was written. Choose another output.")


def _choose_languages(recordings: Sequence[Utterance], requested: Sequence[str], info: ModelInfo) -> set[str]:
    """Give rows without a language the only possible one, in place, and return the codes of the rows to label."""
    for code in requested:
        info.resolve_language(code)  # Raises if the model lacks it.
    supported = {resolve_language_code(name) for name in info.languages} - {UNDETERMINED}
    if len(candidates := set(requested) or supported) == 1:
        assign_default_language(recordings, *candidates)
    present = {row.language for row in recordings}
    if UNDETERMINED in present and candidates and (requested or not info.language_id_classes):
        raise DondoError(f"Some audio has no language. Give one --language of: {', '.join(sorted(candidates))}.")
    return (candidates or present) | {UNDETERMINED}


def _build_record(segments: Sequence[LabeledSegment], settings: dict[str, Any]) -> PreparedRecord:
    dropped = Counter(reason for segment in segments if (reason := segment.drop_reason))
    durations_s = [segment.row.audio_info.duration_s for segment in segments if not segment.drop_reason]
    return PreparedRecord(
        finished=bool(durations_s),
        settings=settings,
        rows=len(segments),
        kept=len(durations_s),
        dropped=dict(dropped.most_common()),
        splits={"train": {"rows": len(durations_s), "hours": round(sum(durations_s) / 3600, 4)}},
    )


def _write_corpus(output: Path, segments: Sequence[LabeledSegment], record: PreparedRecord, rules: TextRules) -> None:
    kept = [segment for segment in segments if not segment.drop_reason]
    write_prepared_record(output, PreparedRecord(finished=False, settings=record.settings))
    (output / INDEX_FILE).unlink(missing_ok=True)  # With a stale index, the new manifest would appear edited.
    write_json_lines(output / LEDGER_FILE, map(_build_ledger_entry, segments))
    write_json_lines(get_manifest_path(output, "train"), iter_manifest_entries(kept, output))
    write_prepared_record(output, record)
    if kept:
        write_index(output, [segment.row.audio_info for segment in kept], rules)


def _build_ledger_entry(segment: LabeledSegment) -> dict[str, Any]:
    return segment.row.build_ledger_entry(segment.drop_reason) | {
        "recording": segment.recording_id,
        "offset": segment.row.utterance.offset_s,
        "duration": segment.row.audio_info.duration_s,
        "confidence": segment.confidence,
    }


def iter_manifest_entries(segments: Sequence[LabeledSegment], output: Path) -> Iterator[dict[str, Any]]:
    """Yield the manifest row of each segment. Embedded audio is extracted to `output`, with a path relative to it."""
    extracted: dict[tuple[int, int], str] = {}
    for segment in segments:
        utterance, audio_info = segment.row.utterance, segment.row.audio_info
        audio = utterance.audio
        if isinstance(audio, EmbeddedAudio):
            key = (id(audio.dataset), audio.row)
            audio = extracted[key] = extracted.get(key) or audio.extract(output)
        entry = {
            "id": utterance.id,
            "audio_filepath": audio,
            "offset": utterance.offset_s,
            "duration": utterance.duration_s or audio_info.duration_s,
            CHANNEL_INDEX_COLUMN: utterance.channel if audio_info.channel_count > 1 else None,
            "text": segment.row.text,
            "language": None if utterance.language == UNDETERMINED else utterance.language,
            "speaker": utterance.speaker,
            "confidence": segment.confidence,
            TEXT_ORIGIN_COLUMN: MODEL_ORIGIN,
        }
        yield {name: value for name, value in entry.items() if value is not None}
