"""The CPU and memory limits of this process."""

import os
from pathlib import Path


def get_cpu_count() -> int:
    """The number of CPUs in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_total_memory() -> int:
    """Bytes of host memory, within any limit that a container or Slurm sets."""
    import psutil

    return min([psutil.virtual_memory().total, *_read_cgroup_limits()])


def get_available_memory() -> int:
    """Bytes that this process can still allocate."""
    import psutil

    return min(psutil.virtual_memory().available, get_total_memory() - psutil.Process().memory_info().rss)


def _read_cgroup_limits(
    cgroup_file: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> list[int]:
    """The memory limits of this process's control group and its ancestors, under cgroup v1 or v2."""
    files = []
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controllers, path = line.split(":", 2)
        group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
        files += [root / controllers / directory / name for directory in (group, *group.parents)]
    return [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
