"""Joining the processes of `accelerate launch`."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from accelerate import PartialState


def init_processes() -> "PartialState | None":
    """Return the process group and select this process's GPU; or None for a single process, which needs no torch."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    from dondo.training.distributed import init_distributed

    return init_distributed()
