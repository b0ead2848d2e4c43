"""Timing tasks and commands."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Task = Callable[[], object]
# A small process starts the command, since a child's peak memory counts what it was forked from.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float  # The peak of its largest process.


def measure_command(command: Sequence[str]) -> ResourceUsage:
    started_at = time.perf_counter()
    kilobytes = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, *command], check=True, stdout=subprocess.PIPE)
    return ResourceUsage(time.perf_counter() - started_at, int(kilobytes.stdout) / 1000)


def measure_median_seconds(tasks: Sequence[Task], repeats: int, *, warm_up: bool = True) -> list[float]:
    """Runs the tasks round-robin, so that load on the machine affects all equally."""
    times = np.zeros((warm_up + repeats, len(tasks)))
    for repeat, index in np.ndindex(times.shape):
        start = time.perf_counter()
        tasks[index]()
        times[repeat, index] = time.perf_counter() - start
    return np.median(times[-repeats:], axis=0).tolist()
