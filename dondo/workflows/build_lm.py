"""Building an n-gram language model without the dev and test sentences, and tuning its shallow-fusion weights."""

import logging
import math
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dondo.artifacts.checkpoint import ModelInfo
from dondo.artifacts.language_model import LM_FILE_TEMPLATE, FusionWeights, LanguageModel
from dondo.artifacts.run import read_run_record
from dondo.data.readers import ReadOptions, read_corpus, select_split
from dondo.data.readers.sources import is_corpus_source
from dondo.data.utterance import SPLITS, Utterance, list_files
from dondo.decoding.decoder import CtcDecoder, require_beam_decoder
from dondo.decoding.ngrams import generate_arpa_lines
from dondo.errors import DondoError
from dondo.evaluation.leakage import read_dev_references
from dondo.evaluation.metrics import compute_error_rates
from dondo.evaluation.report import ScoredRow
from dondo.files import read_text
from dondo.inference.checkpoint import find_checkpoint, find_run_directory
from dondo.inference.recognizer import Recognizer
from dondo.outputs import check_outputs, list_model_files, writing_output
from dondo.progress import create_progress_bar
from dondo.resources import get_cpu_count
from dondo.text.languages import UNDETERMINED
from dondo.text.normalizer import TextRules

HELD_OUT_SPLITS = ("dev", "test")
MIN_OVERLAP_WORDS = 4  # A shorter sentence inside another is a common phrase, not leakage.

WEIGHT_GRID = {
    "beta": (0.0, 1.0, 2.5, 4.0, 6.0),
    "alpha": (0.1, 0.2, 0.35, 0.5, 0.7, 1.0),
    "unknown": (0.0, -1.0, -2.0, -4.0, -7.0),
}
TUNING_ROUNDS = 2
MAX_TUNING_ROWS = 200  # Enough to fit three weights.
TUNING_BATCH_SIZE = 16
MAX_TUNING_THREADS = 3  # Each holds a copy of the language model.

log = logging.getLogger(__name__)


class TuningResult(NamedTuple):
    weights: FusionWeights
    row_count: int
    greedy_wer: float
    wer: float

    @property
    def is_worse_than_greedy(self) -> bool:
        return self.wer > self.greedy_wer


class BuildResult(NamedTuple):
    language: str | None
    sentence_count: int
    excluded_count: int  # Sentences that overlap dev or test.
    weights: FusionWeights
    tuning: TuningResult | None  # None without a model or without dev rows.
    files: list[Path]

    def as_json(self) -> dict[str, Any]:
        """Return what `dondo lm --json` prints."""
        record: dict[str, Any] = {
            "language": self.language,
            "sentences": self.sentence_count,
            "left_out": self.excluded_count,
        }
        if tuning := self.tuning:
            record |= {"dev_rows": tuning.row_count, "dev_wer_greedy": tuning.greedy_wer, "dev_wer": tuning.wer}
        return record | {"weights": self.weights._asdict(), "files": list(map(str, self.files))}


def build_language_model(
    texts: Sequence[str],
    *,
    output: Path | None = None,
    model: str | None = None,
    store: bool = False,
    data: Sequence[str] = (),
    language: str | None = None,
    order: int = 3,
    overwrite: bool = False,
    read_options: ReadOptions | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> BuildResult:
    """Build an n-gram language model, tune it on dev rows if there is a model, and write it as an ARPA file.

    Args:
        texts: Text files with one sentence per line, and corpora.
        output: The ARPA file to write.
        model: The acoustic model whose text rules apply, without capitals or punctuation, and for which the weights
            are tuned.
        store: Whether to save it in the model's directory too. Skipped if it is worse on dev than greedy decoding.
        data: Sources of dev and test rows. By default those in `texts`, or those of the model's run.
        language: Required for a multilingual model.
        order: The n-gram order.
        overwrite: Whether to replace a file that dondo did not write, or that was edited since.
        read_options: Column names and the audio root for the corpora. `language` replaces its languages.
        device: The device for tuning.
        precision: The precision for tuning.

    Raises:
        DondoError: There is no destination, the language is ambiguous, or no training sentence remains.
    """
    if not output and not store:
        raise DondoError("The language model has no destination. Give -o FILE, or --model MODEL --store.")
    if store and not (model and Path(model).expanduser().is_dir()):
        raise DondoError("--store needs a --model that is a local directory. For a model on the Hub, give -o FILE.")
    checkpoint = find_checkpoint(model) if model else None
    info = ModelInfo.from_directory(checkpoint) if checkpoint else ModelInfo()
    if not (code := info.resolve_language(language)) and len(info.languages) > 1:
        raise DondoError(f"A language model is for one language. Give --language, one of: {', '.join(info.languages)}.")
    if checkpoint:
        require_beam_decoder()
    # A stored file with dondo's header is replaced. One from another toolkit is protected like any user's file.
    stored_path = checkpoint / LM_FILE_TEMPLATE.format(code or UNDETERMINED) if checkpoint and store else None
    if stored_path and stored_path.exists() and LanguageModel.from_file(stored_path).policy is None:
        check_outputs([stored_path], texts, overwrite)
    read_options = replace(read_options or ReadOptions(), languages=[code] if code else [])
    run_directory = find_run_directory(checkpoint) if checkpoint else None
    rules = info.rules.unformatted  # Beam search takes capitals and punctuation from the acoustic model.
    text = TrainingText.from_sources(texts, data, run_directory, rules, read_options)
    check_outputs([output], [*text.input_files, *list_model_files(checkpoint)], overwrite)
    if not text.held_out_count:
        log.warning("No dev or test sentences are known, so none were left out. Name them with --data.")

    with tempfile.TemporaryDirectory() as directory:
        language_model = LanguageModel(Path(directory, "draft.arpa"), code or UNDETERMINED, policy=rules.policy)
        language_model.write(generate_arpa_lines(text.sentences, order))
        tuning = None
        if checkpoint and text.dev_rows:
            recognizer = Recognizer.from_pretrained(checkpoint, device=device, precision=precision, lm=False)
            tuning = tune_weights(recognizer, language_model, text.dev_rows)
            language_model = replace(language_model, weights=tuning.weights)
        paths = [path for path in (output, None if tuning and tuning.is_worse_than_greedy else stored_path) if path]
        for path in paths:
            with writing_output(path, overwrite or path == stored_path):
                language_model.copy_to(path)
    return BuildResult(code, len(text.sentences), text.excluded_count, language_model.weights, tuning, paths)


class HeldOutSentences:
    """Normalised dev and test sentences. A line is a member if it equals, contains or is contained in one."""

    def __init__(self, sentences: Iterable[str]) -> None:
        self.sentences = set(sentences) - {""}
        self.by_first_ngram: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self.by_ngram: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for sentence in self.sentences:
            for index, ngram in enumerate(_list_ngrams(sentence)):
                self.by_ngram[ngram].append(f" {sentence} ")
                if index == 0:
                    self.by_first_ngram[ngram].append(f" {sentence} ")

    def __contains__(self, line: str) -> bool:
        ngrams, padded = _list_ngrams(line), f" {line} "
        return (
            line in self.sentences
            or any(sentence in padded for ngram in ngrams for sentence in self.by_first_ngram.get(ngram, ()))
            or any(padded in sentence for ngram in ngrams[:1] for sentence in self.by_ngram.get(ngram, ()))
        )


def _list_ngrams(sentence: str) -> list[tuple[str, ...]]:
    words = sentence.split()
    return list(zip(*(words[offset:] for offset in range(MIN_OVERLAP_WORDS)), strict=False))


@dataclass(frozen=True)
class TrainingText:
    """The normalised sentences to train on, and the dev rows to tune on."""

    sentences: list[str]
    excluded_count: int
    dev_rows: list[Utterance]
    held_out_count: int  # Known dev and test sentences.
    input_files: set[str]  # Text files, manifests and audio files.

    @classmethod
    def from_sources(
        cls,
        texts: Sequence[str],
        data: Sequence[str],
        run_directory: Path | None,
        rules: TextRules,
        options: ReadOptions,
    ) -> "TrainingText":
        """`texts` are text files and corpora. `data` and the run contribute only dev and test rows."""
        code = options.languages[0] if options.languages else None
        lines = [line for text in texts if not is_corpus_source(text) for line in read_text(Path(text)).splitlines()]
        corpus_rows = read_corpus(corpora, options) if (corpora := list(filter(is_corpus_source, texts))) else []
        extra_rows = [replace(row, split=row.split or "dev") for row in read_corpus(data, options)] if data else []
        if run_directory and not data and not any(row.split == "test" for row in corpus_rows):
            extra_rows = list(_read_run_data(run_directory, options.languages))
        all_rows = [*corpus_rows, *extra_rows]
        # A run without a dev split held out some of its training rows.
        run_dev = read_dev_references(run_directory) if run_directory else set()
        for row in all_rows:
            if run_dev and (row.id, rules.normalize(row.text or "", code)) in run_dev:
                row.split = "dev"
        held_out_rows = [row for row in all_rows if row.split in HELD_OUT_SPLITS and row.text]
        held_out = HeldOutSentences(
            [*(rules.normalize(row.text or "", code) for row in held_out_rows), *(text for _, text in run_dev)]
        )
        lines += [row.text for row in corpus_rows if row.text and row.split not in HELD_OUT_SPLITS]
        candidates = [sentence for line in lines if (sentence := rules.normalize(line, code))]
        if not (sentences := [sentence for sentence in candidates if sentence not in held_out]):
            cause = "only dev and test sentences" if candidates or corpus_rows else "no words"
            raise DondoError(f"{', '.join(texts)} contains {cause}. Give text with one sentence per line, or a corpus.")
        dev_rows = {row.get_audio_version(): row for row in held_out_rows if row.split == "dev"}
        return cls(
            sentences,
            len(candidates) - len(sentences),
            list(dev_rows.values()),
            len(held_out.sentences),
            {*texts, *list_files(all_rows)},
        )


def _read_run_data(run_directory: Path, languages: Sequence[str]) -> Iterator[Utterance]:
    """Yield the rows of every source in the run's recipe. Of a Hub source, only dev and test are downloaded."""
    recipe = read_run_record(run_directory).recipe
    for data in [recipe["data"], *filter(None, (stage["data"] for stage in recipe["stages"]))]:
        options = ReadOptions(data["columns"], (), Path(data["audio_root"]) if data["audio_root"] else None)
        for split, source in [(name, source) for name in SPLITS for source in data[name]]:
            splits = HELD_OUT_SPLITS if split == "train" else [split]
            max_hours = data.get("max_hours") if split == "train" else None
            try:
                rows = read_corpus([source], replace(options, splits=splits, max_hours=max_hours))
            except DondoError as error:
                raise DondoError(
                    f"Cannot read the run's data. {error} Name its dev and test rows with --data."
                ) from None
            if split != "train":
                rows = [replace(row, split=split) for row in select_split(rows, split, source)]
            yield from (row for row in rows if not languages or row.language in (*languages, UNDETERMINED))


def tune_weights(recognizer: Recognizer, language_model: LanguageModel, dev_rows: Sequence[Utterance]) -> TuningResult:
    """Minimise WER, then CER, by coordinate descent over `WEIGHT_GRID`. The audio is encoded once."""
    info, code = recognizer.info, recognizer.info.resolve_language(language_model.language)
    rows = sorted(dev_rows, key=lambda row: zlib.crc32(row.id.encode()))[:MAX_TUNING_ROWS]
    rows = [replace(row, language=language_model.language) for row in rows]
    log_probs: list[np.ndarray] = []
    with create_progress_bar("encoding dev", len(rows), "clip") as bar:
        for start in range(0, len(rows), TUNING_BATCH_SIZE):
            clips = [row.decode().samples for row in rows[start : start + TUNING_BATCH_SIZE]]
            log_probs += recognizer.log_probs(clips, code, windowed=True)
            bar.update(len(clips))

    @cache
    def score_weights(weights: FusionWeights | None) -> tuple[float, ...]:
        """The error rates under `weights`; None is greedy decoding."""
        language_models = [replace(language_model, weights=weights)] if weights else []
        decoder = CtcDecoder(info, recognizer.backend.frame_s, language_models)
        texts = (
            " ".join(word.text for word in decoder.decode_words(frames, code, 0, math.inf)) for frames in log_probs
        )
        scored = [ScoredRow.from_utterance(row, text, info.rules) for row, text in zip(rows, texts, strict=True)]
        totals = np.sum([row.counts * (not row.left_out) for row in scored], axis=0)
        return tuple(compute_error_rates(totals).round(2).tolist())

    best = language_model.weights
    with (
        create_progress_bar("tuning", TUNING_ROUNDS * len(WEIGHT_GRID), "weight") as bar,
        ThreadPoolExecutor(min(get_cpu_count(), MAX_TUNING_THREADS)) as pool,
    ):
        for name, values in TUNING_ROUNDS * list(WEIGHT_GRID.items()):
            candidates = list(dict.fromkeys([best, *(best._replace(**{name: value}) for value in values)]))
            error_rates = list(pool.map(score_weights, candidates))
            best = candidates[error_rates.index(min(error_rates))]
            bar.update()
    return TuningResult(best, len(rows), score_weights(None)[0], score_weights(best)[0])
