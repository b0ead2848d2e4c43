"""Makes `dondo serve` and its workers load the mock backend of `tones`. Python imports this module at startup.

The model argument lists the languages, as in `swh+tsn`. With `+prefixed`, the model must be told the language.
"""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tones import build_tone_recognizer

from dondo import Recognizer
from dondo.text.languages import assign_language_ids

# While this file exists, it holds the number of batches that run before the backend blocks, or "fail".
BATCH_BUDGET_FILE = Path(os.environ["MOCK_BATCH_BUDGET_FILE"])


def wait_for_batch_budget():
    with suppress(FileNotFoundError):
        while (budget := BATCH_BUDGET_FILE.read_text()) in ("", "0"):
            time.sleep(0.01)
        BATCH_BUDGET_FILE.write_text(str(int(budget) - 1))  # "fail" raises ValueError.


def load_tone_recognizer(model, **_):
    recognizer, codes = build_tone_recognizer(), model.removesuffix("+prefixed").split("+")
    recognizer.info = replace(recognizer.info, languages=assign_language_ids(codes, {}))
    if model.endswith("+prefixed"):
        recognizer.info = replace(recognizer.info, prefix_frames=1, prefix_optional=False)
    compute_log_probs = recognizer.backend.log_probs

    def compute_log_probs_within_budget(*arguments):
        wait_for_batch_budget()
        return compute_log_probs(*arguments)

    recognizer.backend.log_probs = compute_log_probs_within_budget
    return recognizer


Recognizer.from_pretrained = load_tone_recognizer
