"""How much memory this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """The least of the machine's RAM, the cgroup limits and Slurm's allocation.

    psutil alone reports the host's RAM, which a container or a job may not use.
    """
    return min(psutil.virtual_memory().total, *_cgroup_limits(), *_slurm_limits(), 2**62)


def default_cache() -> int:
    """A tenth of the memory, at most 4 GiB."""
    return min(memory_limit() // 10, 4 << 30)


def _cgroup_limits() -> Iterator[int]:
    for line in _text(_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, file = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, file = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if (limit := _text(root / folder / file).strip()).isdigit():
                yield int(limit)


def _slurm_limits() -> Iterator[int]:
    # Slurm sets its limit on an ancestor cgroup, which a container can hide. 0 means all memory.
    per_node, per_cpu, cpus = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if megabytes := per_node or per_cpu * cpus:
        yield megabytes << 20


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # No such file means no such limit.
        return ""
