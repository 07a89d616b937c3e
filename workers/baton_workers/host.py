"""What this machine, or the container that we are in, lets us use."""

import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_memory_bytes() -> int:
    limits = [_cgroup_numbers(name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit[0] for limit in limits if limit)])


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    match _cgroup_numbers("cpu.max"):
        case [quota, period]:
            return min(cores, max(quota // period, 1))
    return cores


def _cgroup_numbers(name: str) -> list[int]:
    """Empty where the file is missing or sets no limit."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
