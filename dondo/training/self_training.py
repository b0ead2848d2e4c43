"""Training on `data.unlabeled`: labelling the pool before a stage, and detecting a collapse of its transcripts."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from dondo.artifacts.run import StageRecord
from dondo.data.checks import RowLimits
from dondo.data.findings import get_drop_kinds
from dondo.data.fingerprints import Fingerprints
from dondo.data.index import read_index
from dondo.data.readers import ReadOptions
from dondo.errors import DondoError
from dondo.evaluation.report import Report
from dondo.inference.recognizer import Recognizer
from dondo.model.wav2vec2_bert import get_subsampling_factor
from dondo.text.languages import UNDETERMINED
from dondo.training.context import RunContext
from dondo.training.data.corpus import Corpus, set_languages_and_checksums
from dondo.training.plan import StageConfig
from dondo.training.recipe.schema import Recipe
from dondo.training.run_directory import RunDirectory
from dondo.training.validation import Validator
from dondo.workflows.pseudo_label import pseudo_label_audio
from dondo.workflows.pseudo_label_segments import ConfidenceFilter

PROBE_ROW_COUNT = 32
# A model has collapsed if, against the first round's labels, it writes this little or differs by this much.
MIN_LENGTH_RATIO = 0.7
MAX_CER = 60

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PseudoLabels:
    """The corpora under a run's `pseudo_labels`, one for each stage that labels the pool."""

    run: RunDirectory
    context: RunContext

    def load(self, config: StageConfig, load_labeler: Callable[[], Recognizer]) -> dict[str, dict[str, float]]:
        """Give the context the stage's pseudo-labelled rows, labelling them first if the stage is to.

        Returns:
            Their rows and hours by language; empty if the stage trains on transcribed data only.
        """
        run, rows_by_stage = self.run, self.context.pseudo_labeled_rows
        rows_by_stage.clear()
        if config.labeling_stage is None or run.record.has_collapsed:
            return {}
        # A stage that has begun may have a new best checkpoint, so it must keep the labels that it began with.
        is_labeling = config.labeling_stage == config.index == len(run.record.stages)
        with run.timer.measure("pseudo_labeling"):
            if is_labeling:
                self._write(config.index, load_labeler())
            corpus = self._read(config.labeling_stage)
        if is_labeling:
            run.add_fingerprints(corpus.compute_fingerprints())
        rows_by_stage[config.index] = corpus.train
        return corpus.to_json()["train"]["languages"]

    def build_collapse_check(
        self, config: StageConfig, get_recognizer: Callable[[], Recognizer]
    ) -> Callable[[], bool] | None:
        """In self-training, return a function that tells whether transcripts of a sample of the pool are degenerate.

        Dev rows cannot show this, since they may be from another domain. The reference is the first round's labels, so
        that a drift over several rounds adds up.
        """
        context = self.context
        rounds = [
            earlier.index
            for earlier in context.stages[: config.index + 1]
            if earlier.stage.pseudo_label and earlier.data.unlabeled == config.data.unlabeled
        ]
        if not (rounds and context.pseudo_labeled_rows):
            return None
        rows = context.pseudo_labeled_rows.get(rounds[0]) or self._read(rounds[0]).train
        probe = rows[:: -(-len(rows) // PROBE_ROW_COUNT)]
        duration_s = sum(row.audio_info.duration_s for row in probe)
        validator = Validator([row.utterance for row in probe], duration_s, None, context.distributed_state)
        return lambda: has_collapsed(validator.score(get_recognizer(), None))

    def _write(self, index: int, recognizer: Recognizer) -> None:
        """Label the pool of stage `index`, apart from any stage's dev and test audio. All processes must call this."""
        context, config = self.context, self.context.stages[index]
        languages = {row.utterance.language for row in context.corpora[index].train} - {UNDETERMINED}
        corpora = {id(corpus): corpus for corpus in context.corpora}.values()
        directory = self.run.get_pseudo_label_directory(config.name)
        log.info("%s: labelling %s.", config.name, ", ".join(config.data.unlabeled))
        pseudo_label_audio(
            recognizer,
            config.data.unlabeled,
            directory,
            confidence_filter=ConfidenceFilter(context.recipe.self_training.keep_share),
            options=ReadOptions(languages=sorted(languages) if len(languages) == 1 else []),
            held_out=Fingerprints.concatenate([corpus.compute_fingerprints() for corpus in corpora]),
            model_id=None if recognizer.checkpoint else f"{config.name} {self.run.record.best_checkpoint}",
            cache_directory=self.run.pseudo_label_cache_directory,
            processes=context.distributed_state,
        )

    def _read(self, index: int) -> Corpus:
        """Return, as `train`, the rows that stage `index` labelled and that the model can be trained on.

        Raises:
            DondoError: If the labels or their audio have changed, or if no row is usable.
        """
        config = self.context.stages[index]
        directory, info = self.run.get_pseudo_label_directory(config.name), config.info
        limits = RowLimits(config.data.max_duration_s, get_subsampling_factor(self.context.base.config))
        if (rows := read_index(str(directory), info.rules, limits)) is None:
            raise DondoError(
                f"The pseudo-labels in {directory}, or the audio of data.unlabeled, changed or moved after the stage "
                f"{config.name} began. Restore them, or choose another directory with output=PATH."
            )
        set_languages_and_checksums(rows, info)
        characters, drop_kinds = {" ", *info.vocabulary.tokens}, get_drop_kinds(config.data.keep)
        usable = [
            row
            for row in rows
            if not row.find_first(drop_kinds) and row.utterance.language in info.languages and characters >= {*row.text}
        ]
        if not usable:
            raise DondoError(
                f"None of the {len(rows)} pseudo-labelled rows in {directory} is within data.max_duration_s and has "
                "only the languages and characters of data.train. Check data.unlabeled and model.teacher."
            )
        return Corpus(usable, [], [], {})


def has_collapsed(report: Report) -> bool:
    """Whether the hypotheses of `report` are mostly empty, or unrelated to its references."""
    length_ratio = sum(len(row.hypothesis) for row in report.rows) / sum(len(row.reference) for row in report.rows)
    return length_ratio < MIN_LENGTH_RATIO or report.pooled.get_error_rates()["cer"] > MAX_CER


def set_dev_tolerance(record: StageRecord, recipe: Recipe, corpus: Corpus) -> None:
    """Let checkpoint selection keep a round whose dev score is slightly, or not significantly, worse."""
    record.dev_tolerance = recipe.self_training.dev_tolerance
    record.dev_token_count = sum(len(row.text.split() if recipe.select_by == "wer" else row.text) for row in corpus.dev)


def report_dev_selection(record: StageRecord) -> None:
    """Tell the user if dev rejected a finished round of self-training, or if the round made dev worse."""
    initial, *trained = record.evaluations
    if initial.step or not (scores := [evaluation.score for evaluation in trained if not evaluation.collapsed]):
        return
    change = f"the dev score went from {initial.score:.1f} to {min(scores):.1f}"
    if record.best is initial:
        log.warning(
            "%s was discarded, because %s. If dev is unlike data.unlabeled, that may have vetoed a gain: set data.dev "
            "to transcribed rows of the new domain, or raise self_training.dev_tolerance.",
            record.name,
            change,
        )
    elif record.best.score > initial.score:
        log.warning(
            "%s was kept although %s, which is within self_training.dev_tolerance or the sampling error of dev.",
            record.name,
            change,
        )
