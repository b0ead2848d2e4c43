"""Evaluation: error rates, reports, paired comparisons, baselines and leakage checks."""

from pathlib import Path

METRIC_PATH = str(Path(__file__).with_name("dondo_wer.py"))  # The argument of `evaluate.load`.
