"""Estimating how many concurrent streams a model can process in real time on this machine."""

import statistics
import time
from collections.abc import Callable

import numpy as np

from dondo.audio.chunking import LEFT_CONTEXT_MS
from dondo.audio.decoding import SAMPLE_RATE
from dondo.inference.recognizer import Recognizer
from dondo.inference.stream import Stream

TARGET_UTILIZATION = 0.7  # The rest is headroom for the HTTP process, beam search and clearing a backlog.
MAX_STREAMS = 256
TRIAL_BATCH_SIZE = 4
TRIAL_STEPS = 5


def measure_capacity(recognizer: Recognizer, create_stream: Callable[[], Stream]) -> int:
    """Extrapolate the stream capacity from the step times at batch sizes 1 and `TRIAL_BATCH_SIZE`.

    The fixed cost of a step is counted twice, because unsynchronized streams form two batches per chunk.

    Returns:
        The number of streams, or 0 if a single stream is slower than real time.
    """
    streams = [create_stream() for _ in range(TRIAL_BATCH_SIZE)]
    chunk_s = streams[0].chunk_ms / 1000
    noise = np.random.default_rng(0).normal(0, 0.1, round((LEFT_CONTEXT_MS / 1000 + chunk_s) * SAMPLE_RATE))

    def time_step(batch: list[Stream], cold_streams: list[Stream]) -> float:
        recognizer.accept(dict.fromkeys(cold_streams, noise))  # A step is slowest once the left context is full.
        durations_s = []
        for _ in range(TRIAL_STEPS):
            start_time = time.perf_counter()
            recognizer.accept(dict.fromkeys(batch, noise[: round(chunk_s * SAMPLE_RATE)]))
            durations_s.append(time.perf_counter() - start_time)
        return statistics.median(durations_s)

    budget_s = TARGET_UTILIZATION * chunk_s
    if (single_step_s := time_step(streams[:1], streams[:1])) > budget_s / 2:
        return int(single_step_s < chunk_s)
    batch_step_s = time_step(streams, streams[1:])
    per_stream_s = max((batch_step_s - single_step_s) / (TRIAL_BATCH_SIZE - 1), batch_step_s / TRIAL_BATCH_SIZE / 4)
    fixed_s = max(0, single_step_s - per_stream_s)
    return min(MAX_STREAMS, max(1, int((budget_s - 2 * fixed_s) / per_stream_s)))
