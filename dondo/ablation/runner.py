"""Training the runs of a study in sequence. Each is an ordinary run, and resumes like one."""

import logging
from contextlib import ExitStack

from dondo.ablation.report import write_report
from dondo.ablation.results import StudyResults
from dondo.ablation.study import Study
from dondo.files import lock_directory
from dondo.training.api import require_packages, run_recipe
from dondo.training.distributed import init_distributed
from dondo.training.model_init import BaseCheckpoint
from dondo.training.run_directory import RunDirectory

log = logging.getLogger(__name__)


def run_study(study: Study) -> StudyResults | None:
    """Train or resume every run of `study`, and write the report to `study.directory`.

    Returns:
        The results in the main process, and None in the others.

    Raises:
        DondoError: A run cannot start. Packages, run directories and base models are checked before any training.
    """
    runs = [(name, recipe) for seed in study.seeds for name, arm in study.arms.items() for recipe in arm[seed]]
    for _, recipe in runs:  # Fail before training, even if only the last arm is invalid.
        require_packages(recipe)
    # New runs of a study that has begun take its defaults, so that the arms differ only as the study says.
    defaults_version = min(RunDirectory(recipe, is_writer=False).record.defaults_version for _, recipe in runs)
    for recipe in (arm[study.seeds[0]][0] for arm in study.arms.values()):
        BaseCheckpoint.from_recipe(recipe)
    state = init_distributed()
    with ExitStack() as stack:
        if state.is_main_process:
            stack.enter_context(lock_directory(study.shared_directory))
        for run_number, (name, recipe) in enumerate(runs, 1):
            log.info("Run %d of %d: %s, seed %d.", run_number, len(runs), name, recipe.seed)
            run_recipe(
                recipe, study.shared_directory, study=study.directory.name, arm=name, defaults_version=defaults_version
            )
        if not state.is_main_process:
            return None
        results = StudyResults.from_study(study)
        write_report(results, study.directory)
        return results
