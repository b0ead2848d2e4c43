"""Mapping a function over rows in chunks, with worker processes and a cache for resumption."""

import gc
import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from dondo.data.utterance import Utterance
from dondo.files import read_json, write_json
from dondo.progress import create_progress_bar


class ProcessGroup(Protocol):
    """The processes of a distributed job. `accelerate.PartialState` implements it."""

    num_processes: int
    process_index: int

    def wait_for_everyone(self) -> None: ...


@contextmanager
def open_process_map(workers: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a `map` that runs in `workers` processes, or in this one if `workers` is at most 1."""
    if workers <= 1:
        yield map
        return
    with ExitStack() as stack:
        # Garbage collection of inherited objects in a forked worker copies every row, and can hang in FFmpeg.
        if not gc.get_freeze_count():  # gc.unfreeze() would also release what the caller has frozen.
            stack.callback(gc.unfreeze)
        gc.freeze()
        pool = ProcessPoolExecutor(workers)
        stack.callback(pool.shutdown, cancel_futures=True)
        yield pool.map


def map_rows(
    function: Callable[[Any], Any],
    rows: Sequence[Utterance],
    description: str,
    *,
    chunk_rows: int,
    workers: int = 1,
    cache_directory: Path | None = None,
    progress: bool = True,
    is_batched: bool = False,
) -> Iterator[Any]:
    """Apply `function` to each row, and yield the results in order.

    Args:
        function: Takes a row or, with `is_batched`, a chunk of rows for which it returns a list.
        rows: The input rows.
        description: The label of the progress bar.
        chunk_rows: The number of rows per task and per cache file.
        workers: The number of processes.
        cache_directory: Where to cache the results, which must be JSON-serializable. A chunk is recomputed only if
            its rows change.
        progress: Whether to show a progress bar.
        is_batched: Whether `function` takes a chunk.
    """
    chunks = [rows[start : start + chunk_rows] for start in range(0, len(rows), chunk_rows)]
    with open_process_map(min(workers, len(chunks))) as mapper:
        results = mapper(
            partial(_process_chunk, function if is_batched else partial(map, function), cache_directory), chunks
        )
        with create_progress_bar(description, len(rows), "row", enabled=progress) as bar:
            for chunk in results:
                bar.update(len(chunk))
                yield from chunk


def map_rows_distributed(
    function: Callable[[Any], Any],
    rows: Sequence[Utterance],
    description: str,
    *,
    chunk_rows: int,
    cache_directory: Path | None,
    processes: ProcessGroup | None,
    workers: int = 1,
    is_batched: bool = False,
) -> list[Any]:
    """`map_rows`, with the chunks sharded over `processes`. Each must call this, and gets all results.

    Results are exchanged through `cache_directory`, whose content is therefore valid for any number of processes.
    """
    map_chunks = partial(map_rows, chunk_rows=chunk_rows, cache_directory=cache_directory, is_batched=is_batched)
    if not processes or processes.num_processes == 1:
        return list(map_chunks(function, rows, description, workers=workers))
    rank, count = processes.process_index, processes.num_processes
    local_rows = [row for index, row in enumerate(rows) if index // chunk_rows % count == rank]
    list(map_chunks(function, local_rows, description, workers=workers, progress=not rank))
    processes.wait_for_everyone()
    return list(map_chunks(function, rows, description, progress=False))


def _process_chunk(
    function: Callable[[Sequence[Utterance]], Any], cache_directory: Path | None, rows: Sequence[Utterance]
) -> list[Any]:
    if cache_directory is None:
        return list(function(rows))
    key = hashlib.sha256(ascii([(row.get_audio_version(), row.text, row.language) for row in rows]).encode())
    path = cache_directory / f"{key.hexdigest()[:32]}.json"
    if not path.exists():
        write_json(path, list(function(rows)))
    return read_json(path)
