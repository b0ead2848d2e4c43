"""`dondo.evaluate`: transcribe a corpus and score it. `dondo eval` calls it."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dondo.artifacts.checkpoint import ModelInfo, is_baseline
from dondo.data.noise import MAX_ABS_SNR_DB, NoiseMixer
from dondo.data.parallel import ProcessGroup
from dondo.data.readers import ReadOptions, read_corpus, select_split
from dondo.data.readers.columns import SPLIT_NAMES
from dondo.data.readers.dataset import is_dataset, materialize_dataset
from dondo.data.readers.sources import select_languages
from dondo.data.utterance import Utterance, list_files
from dondo.decoding.options import read_hotwords, resolve_lm_options
from dondo.errors import DondoError
from dondo.evaluation.hypotheses import score_hypotheses
from dondo.evaluation.leakage import RowSelection, select_unseen_rows
from dondo.evaluation.offline import (
    Transcriber,
    WaveformTransform,
    label_rows,
    load_transcriber,
    score_transcripts,
    transcribe_and_score,
    transcribe_rows,
)
from dondo.evaluation.report import Report, require_references, require_scorable_lengths
from dondo.evaluation.result import (
    EvaluationResult,
    describe_failed_rows,
    log_excluded_rows,
    write_outputs,
)
from dondo.evaluation.run_record import record_evaluation
from dondo.evaluation.sharding import is_main_process
from dondo.evaluation.streaming import DEFAULT_STREAM_COUNT, MAX_STREAM_COUNT, evaluate_streaming
from dondo.inference.backends.base import is_accelerated
from dondo.inference.checkpoint import find_checkpoint
from dondo.inference.recognizer import Recognizer
from dondo.outputs import check_outputs, list_model_files
from dondo.text.normalizer import TextRules
from dondo.text.policy import load_policy

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

StrPath = str | os.PathLike[str]

__all__ = ["EvaluationResult", "evaluate"]

DEFAULT_SNR_DB = (20, 10, 5)

log = logging.getLogger(__name__)


def evaluate(
    model: StrPath | Recognizer,
    data: "StrPath | Dataset | DatasetDict",
    *,
    split: str = "test",
    language: str | Sequence[str] | None = None,
    prefix: bool = True,
    prefix_frames: int | Sequence[int] | None = None,
    chunk_ms: int | Sequence[int] | None = None,
    look_ahead_ms: int | None = None,
    streams: int = DEFAULT_STREAM_COUNT,
    noise: StrPath | Sequence[StrPath] | None = None,
    snr_db: int | Sequence[int] | None = None,
    against: StrPath | Recognizer | None = None,
    lm: StrPath | Sequence[StrPath] | None = None,
    no_lm: bool = False,
    hotwords: str | Iterable[str] | None = None,
    hotwords_file: StrPath | None = None,
    hotword_weight: float | None = None,
    vad: bool = True,
    policy: StrPath | None = None,
    column: Mapping[str, str] | None = None,
    audio_root: StrPath | None = None,
    device: str | None = None,
    precision: str | None = None,
    processes: ProcessGroup | None = None,
    output: StrPath | None = None,
    html: StrPath | None = None,
    plot: StrPath | None = None,
    overwrite: bool = False,
    on_result: Callable[[EvaluationResult], None] | None = None,
) -> EvaluationResult:
    """Transcribe a corpus and score it, as `dondo eval` does. Keyword arguments are named after its flags.

    If the model belongs to a run, the rows are checked against its training audio, and the evaluation is recorded in
    the run directory for the model card. Progress and warnings go to stderr, and nothing to stdout.

    Args:
        model: A run directory, a checkpoint directory, an export, a Hub id or a loaded `Recognizer`. Other
            Transformers speech models, such as Whisper and MMS, are scored offline only.
        data: A manifest, a corpus directory, a Hub id, a `datasets.Dataset` or a `datasets.DatasetDict`.
        split: The split to score, if `data` has several.
        language: Score only these languages. A single one also labels the rows that have none.
        prefix: Whether to condition the model on each row's language. If False, language ID is scored too.
        prefix_frames: The language prefix length, or several to compare.
        chunk_ms: Also score streaming inference at these chunk sizes.
        look_ahead_ms: The look-ahead of the streams.
        streams: The number of rows to stream concurrently.
        noise: Also score with additive noise from these files, directories or Hub data sets.
        snr_db: The signal-to-noise ratios for `noise`. By default 20, 10 and 5.
        against: Another model, or a file of hypotheses, for a paired comparison.
        lm: ARPA files, one per language, in place of the language models stored with `model`.
        no_lm: Ignore the stored language models.
        hotwords: Words to boost.
        hotwords_file: A text file of words to boost, one per line.
        hotword_weight: The strength of the boost.
        vad: Whether to skip audio in which voice activity detection finds no speech.
        policy: A text policy's name or YAML file, in place of the model's text rules.
        column: Column names by role, such as `{"text": "sentence"}`.
        audio_root: The directory that relative audio paths are resolved against.
        device: `cpu` or `cuda`. By default a GPU if there is one.
        precision: `fp32`, `bf16`, `fp16` or `auto`. By default `auto` on a GPU, and `fp32` on a CPU.
        processes: An `accelerate.PartialState` whose processes share the rows. All must call this, and all get the
            result. Only the main process records it, calls `on_result` and writes files.
        output: Write each row's hypotheses and error counts to this JSON Lines file.
        html: Write an HTML report to this file.
        plot: Plot error rate against latency in this PNG, SVG or PDF file. Requires `chunk_ms`.
        overwrite: Whether to replace an output file that dondo did not write, or that was edited since.
        on_result: Called with the result before the output files are written, in place of the warnings about
            excluded and failed rows. The files are written even if it raises.

    Returns:
        The scores. A row whose audio cannot be read counts as an empty hypothesis, and is listed in `failed`.

    Raises:
        DondoError: An argument is invalid, the model was trained on some of the rows, an output would replace an
            input, or `lm`, `no_lm`, `vad`, `device` or `precision` is given for a model that is already loaded.
    """
    chunk_sizes = sorted(_to_integers("chunk_ms", chunk_ms))
    prefix_lengths = _to_integers("prefix_frames", prefix_frames)
    noise_sources = _to_strings(noise)
    snr_levels = _to_integers("snr_db", snr_db) or list(DEFAULT_SNR_DB if noise_sources else ())
    lm_files = [Path(name) for name in _to_strings(lm)]
    output, html, plot, hotwords_file = map(_to_path, (output, html, plot, hotwords_file))
    policy = os.fspath(policy) if policy else None
    if plot:
        from dondo.evaluation.plot import get_plot_format  # Matplotlib is slow to import.

        get_plot_format(plot)
    if not chunk_sizes and (plot or look_ahead_ms is not None):
        raise DondoError("--plot and --look-ahead-ms apply to streaming evaluation. Add --chunk-ms 320,1120.")
    if snr_levels and (not noise_sources or max(map(abs, snr_levels)) > MAX_ABS_SNR_DB):
        raise DondoError(f"--snr-db takes values from -{MAX_ABS_SNR_DB} to {MAX_ABS_SNR_DB}, and needs --noise SOURCE.")
    if prefix_lengths and not prefix:
        raise DondoError("--prefix-frames and --no-prefix contradict each other. Give one.")
    if not 1 <= streams <= MAX_STREAM_COUNT:
        raise DondoError(f"streams ({streams}) is out of range. Use 1 to {MAX_STREAM_COUNT}.")
    if not isinstance(model, str | os.PathLike | Recognizer):
        raise DondoError(f"model is of type {type(model).__name__}. Give a path, a Hub id or a dondo.Recognizer.")
    hypothesis_file = Path(against) if isinstance(against, str | os.PathLike) and Path(against).is_file() else None
    other_model = None if hypothesis_file else against or None
    if isinstance(model, Recognizer):
        loads_other = isinstance(other_model, str | os.PathLike)
        if lm_files or no_lm or not vad or (not loads_other and (device or precision not in (None, "fp32"))):
            raise DondoError(
                "lm, no_lm, vad, device and precision cannot be changed for a loaded Recognizer. Pass them to "
                "Recognizer.from_pretrained(), or give the model's path."
            )
        vad = model.vad

    with _open_source(data) as source:
        corpus = read_corpus([source], ReadOptions(dict(column or {}), (), _to_path(audio_root), splits=[split]))
        requested_rows = select_split(select_languages(corpus, _to_strings(language)), split, source)
        require_references(row.text for row in requested_rows)
        require_scorable_lengths(requested_rows)
        model_files = list_model_files(model.checkpoint if isinstance(model, Recognizer) else os.fspath(model))
        inputs = [hypothesis_file, policy, hotwords_file, *lm_files, *model_files, *list_files(corpus)]
        check_outputs([output, plot, html], inputs, overwrite)
        background = NoiseMixer.from_sources(noise_sources) if noise_sources else None

        systems = [_locate_system(item) for item in (model, other_model) if item is not None]
        system = systems[0]
        rules = _resolve_rules_and_languages(systems, requested_rows, policy, prefix)
        boosted_words = read_hotwords(_to_strings(hotwords), hotwords_file)
        if not system.info and (chunk_sizes or prefix_lengths or lm_files or boosted_words):
            raise DondoError(
                f"{system.name} is not a w2v-BERT model, so it supports no language prefix, streaming or beam search. "
                "Remove --prefix-frames, --chunk-ms, --lm and --hotwords."
            )
        selection = _select_rows(systems, requested_rows, corpus, rules, split)
        rows = list(selection.rows)
        other_rows = score_hypotheses(rows, [requested_rows, corpus], hypothesis_file, rules) if hypothesis_file else []

        transcriber = system.load(device, precision, lm=resolve_lm_options(lm_files, no_lm), vad=vad)
        if isinstance(transcriber, Recognizer):
            transcriber = transcriber.with_hotwords(boosted_words, hotword_weight)
        conditions = _Conditions(prefix, prefix_lengths, chunk_sizes, look_ahead_ms, streams, background, snr_levels)
        result = _score_conditions(transcriber, rows, rules, conditions, processes)
        if other_model:
            other = systems[1].load(device, precision, vad=vad)
            other_rows = transcribe_and_score(other, rows, rules, prefix=prefix, processes=processes)
        if other_rows:
            result = result.with_other(other_rows)
        if not is_main_process(processes):
            return result

        if system.checkpoint:
            # The caller may have changed a loaded recognizer's prefix length, and the model card has to know.
            loaded_lengths = [model.info.prefix_frames] if isinstance(model, Recognizer) else []
            record_evaluation(
                system.checkpoint,
                result,
                source,
                corpus,
                selection,
                prefix=prefix,
                prefix_frames=prefix_lengths[:1] or loaded_lengths,
                precision=None if isinstance(model, Recognizer) else precision or _get_default_precision(transcriber),
                vad=vad,
            )
    try:
        (on_result or _log_unscored_rows)(result)
    finally:
        title = f"{system.name} on {type(data).__name__ if is_dataset(data) else source}"
        write_outputs(result, rows, title, output=output, html=html, plot=plot, overwrite=overwrite)
    return result


class _System(NamedTuple):
    """A model to evaluate, as far as it is known without loading weights."""

    name: str
    checkpoint: Path | None  # None for a recognizer that was not loaded from a directory.
    info: ModelInfo | None  # None for a baseline.
    recognizer: Recognizer | None = None

    def load(self, device: str | None, precision: str | None, **decoding: Any) -> Transcriber:
        if self.recognizer:
            return self.recognizer
        assert self.checkpoint
        return load_transcriber(self.name, self.checkpoint, device, precision, **decoding)


class _Conditions(NamedTuple):
    prefix: bool
    prefix_lengths: Sequence[int]
    chunk_sizes: Sequence[int]
    look_ahead_ms: int | None
    stream_count: int
    noise: NoiseMixer | None
    snr_levels: Sequence[int]


def _locate_system(model: StrPath | Recognizer) -> _System:
    if isinstance(model, Recognizer):
        return _System(str(model.checkpoint or "Recognizer"), model.checkpoint, model.info, model)
    checkpoint = find_checkpoint(model if isinstance(model, str) else Path(model))
    return _System(
        os.fspath(model), checkpoint, None if is_baseline(checkpoint) else ModelInfo.from_directory(checkpoint)
    )


@contextmanager
def _open_source(data: Any) -> Iterator[str]:
    """Yield a path or Hub id for the corpus readers. A `datasets` object is written to a temporary directory."""
    if isinstance(data, str | os.PathLike):
        yield os.fspath(data)
    elif is_dataset(data):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            yield str(materialize_dataset(data, Path(directory)))
    else:
        raise DondoError(f"data is of type {type(data).__name__}. Give a path, a Hub id, a Dataset or a DatasetDict.")


def _resolve_rules_and_languages(
    systems: Sequence[_System], rows: Sequence[Utterance], policy: str | None, prefix: bool
) -> TextRules:
    """Return the text rules, label the rows that have no language, and reject unknown languages before inference.

    A baseline has no text rules or languages, so it takes those of the model that it is compared with.
    """
    infos = [system.info for system in systems if system.info]
    rules = load_policy(policy) if policy else infos[0].rules if infos else load_policy()
    for info in infos:
        label_rows(rows, info)
        for code in {row.language for row in rows}:
            info.resolve_language(code if prefix else None)
    return rules


def _select_rows(
    systems: Sequence[_System], rows: Sequence[Utterance], corpus: Sequence[Utterance], rules: TextRules, split: str
) -> RowSelection:
    """Select the rows by the first system's training set, and check that the other was not trained on them."""
    select = partial(select_unseen_rows, rules=rules, allow_training=SPLIT_NAMES.get(split.lower()) == "train")
    selection = select(systems[0].checkpoint, rows, is_unsplit=len({row.split for row in corpus}) == 1)
    for other in systems[1:]:
        select(other.checkpoint, selection.rows, is_unsplit=False)
    return selection


def _score_conditions(
    transcriber: Transcriber,
    rows: Sequence[Utterance],
    rules: TextRules,
    conditions: _Conditions,
    processes: ProcessGroup | None,
) -> EvaluationResult:
    prefix, look_ahead_ms = conditions.prefix, conditions.look_ahead_ms
    recognizer, by_prefix = None, {}
    if isinstance(transcriber, Recognizer):
        by_prefix = {frames: transcriber.with_prefix_frames(frames) for frames in conditions.prefix_lengths}
        transcriber = recognizer = next(iter(by_prefix.values()), transcriber)
        for chunk_ms in conditions.chunk_sizes:  # Rejects an invalid chunk size before inference.
            recognizer.stream(rows[0].language if prefix else None, chunk_ms, look_ahead_ms=look_ahead_ms)

    def build_report(variant: Transcriber, transform: WaveformTransform | None = None) -> Report:
        return Report.from_rows(
            transcribe_and_score(variant, rows, rules, prefix=prefix, transform=transform, processes=processes),
            rules.policy,
        )

    transcripts = list(transcribe_rows(transcriber, rows, prefix=prefix, processes=processes))
    report = Report.from_rows(score_transcripts(transcriber, rows, transcripts, rules), rules.policy)
    result = EvaluationResult(report, decoding=recognizer.decoder.get_settings() if recognizer else {})
    if len(by_prefix) > 1:
        for frames, variant in by_prefix.items():
            result.prefixes[frames] = report if variant is recognizer else build_report(variant)
    if conditions.noise:
        for snr_db in conditions.snr_levels:
            result.noise[snr_db] = build_report(transcriber, partial(conditions.noise.add_noise, snr_db=snr_db))
    if recognizer:
        for chunk_ms in conditions.chunk_sizes:
            result.streaming[chunk_ms] = evaluate_streaming(
                recognizer,
                rows,
                transcripts,
                rules,
                chunk_ms,
                look_ahead_ms=look_ahead_ms,
                stream_count=conditions.stream_count,
                prefix=prefix,
                processes=processes,
            )
    return result


def _get_default_precision(transcriber: Transcriber) -> str:
    return "auto" if isinstance(transcriber, Recognizer) and is_accelerated(transcriber.backend) else "fp32"


def _log_unscored_rows(result: EvaluationResult) -> None:
    log_excluded_rows(result, "result.report.excluded")
    if message := describe_failed_rows(result, "result.failed"):
        log.warning("%s", message)


def _to_integers(name: str, value: Any) -> list[int]:
    """Convert None, an integer or several to a list without duplicates."""
    items = [] if value is None else list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(item, Integral) and not isinstance(item, bool) for item in items):
        raise DondoError(f"{name} ({value!r}) must be an integer or a list of integers.")
    return list(dict.fromkeys(map(int, items)))


def _to_strings(value: StrPath | Iterable[StrPath] | None) -> list[str]:
    return [os.fspath(item) for item in ([value] if isinstance(value, str | os.PathLike) else value or ())]


def _to_path(value: StrPath | None) -> Path | None:
    return Path(value) if value else None
