"""Splitting rows between the processes of `accelerate launch`."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from dondo.data.parallel import ProcessGroup

Item = TypeVar("Item")
Result = TypeVar("Result")


def is_main_process(processes: ProcessGroup | None) -> bool:
    return not processes or processes.process_index == 0


def distributed_map(
    processes: ProcessGroup, function: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]
) -> list[Result]:
    """Split `items` between the processes and gather the results. All processes must call this.

    Args:
        processes: The processes of the job.
        function: Maps one process's items to one result for each.
        items: The same sequence in every process.

    Returns:
        All results in the order of `items`, in every process.
    """
    from accelerate.utils import gather_object  # It imports torch.

    process_count = processes.num_processes
    shards = gather_object([list(function(items[processes.process_index :: process_count]))])
    return [shards[index % process_count][index // process_count] for index in range(len(items))]
