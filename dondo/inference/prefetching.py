"""Running the stages of a generator pipeline in threads, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, repeat, takewhile
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, depth: int | None = None
) -> Iterator[Result]:
    """`map`, with up to `depth` calls (by default `thread_count`) submitted ahead. With 0 threads it is `map`."""
    if not thread_count:
        yield from map(function, items)
        return
    executor, futures = ThreadPoolExecutor(thread_count), deque[Future[Result]]()
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > (depth or thread_count):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)  # One of its own threads may be finalising this generator.


def map_rest_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """`map_in_threads`, with the first call made in this thread, so that a short recording starts no thread."""
    items = iter(items)
    yield from map(function, islice(items, 1))
    yield from map_in_threads(function, items, thread_count)


def prefetch_items(items: Iterator[Item]) -> Iterator[Item]:
    """Compute the next item in a thread while the caller uses the current one."""
    batches = map_in_threads(lambda iterator: list(islice(iterator, 1)), repeat(items), thread_count=1)
    return (item for (item,) in takewhile(bool, batches))
