"""Progress bars, always on stderr."""

import logging
import sys
from typing import Any

from tqdm import tqdm

LOG_FILE_INTERVAL_S = 30


def create_progress_bar(
    description: str, total: int, unit: str, *, enabled: bool = True, initial: int = 0
) -> "tqdm[Any]":
    """Create a tqdm bar. If stderr is not a terminal, it first appears and then updates every 30 s."""
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        disable=not enabled,
        leave=not is_terminal,
        dynamic_ncols=True,
        mininterval=0.2 if is_terminal else LOG_FILE_INTERVAL_S,
        maxinterval=2 * LOG_FILE_INTERVAL_S,
        delay=0.5 if is_terminal else LOG_FILE_INTERVAL_S,
    )


class LogHandler(logging.Handler):
    """Writes log records to stderr without corrupting an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stderr)
