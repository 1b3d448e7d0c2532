"""How much memory this process may use."""

import itertools
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from diskreplay.errors import ignoring_os_errors

_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """Return the least of the machine's RAM, the cgroup limits, Slurm's allocation and `ulimit`.

    psutil alone reports the host's RAM, which a container or a job may not use.
    """
    total = psutil.virtual_memory().total
    return min(total, *_cgroup_limits(), *_slurm_limits(), *_ulimits().values(), 2**62)


def default_cache() -> int:
    """Return the default cache budget in bytes: a tenth of the memory limit, at most 4 GiB."""
    return min(memory_limit() // 10, 4 << 30)


def default_shared_cache() -> int:
    """Return the default bound on the decoded chunks that processes share: a fifth of the limit."""
    return memory_limit() // 5


def address_space_left() -> int | None:
    """Return the bytes that `ulimit -v` and `ulimit -d` still let this process map, or None.

    Those limits count what is mapped, used or not: libraries, stacks and other handles' caches too.
    """
    if not (ulimits := _ulimits()):
        return None
    used = psutil.Process().memory_info()
    # Only Linux reports `data`.
    mapped = {resource.RLIMIT_AS: used.vms, resource.RLIMIT_DATA: getattr(used, "data", used.rss)}
    return max(min(limit - int(mapped[kind]) for kind, limit in ulimits.items()), 0)


def _ulimits() -> dict[int, int]:
    """Return the soft limits on memory that are set, by their `resource` constant."""
    kinds = resource.RLIMIT_AS, resource.RLIMIT_DATA
    soft = {kind: resource.getrlimit(kind)[0] for kind in kinds}
    return {kind: limit for kind, limit in soft.items() if limit != resource.RLIM_INFINITY}


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroups and of all their ancestors."""
    for line in _read_text_or_empty(_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroups v2
            # Above memory.high a process is not killed, but throttled until it all but stops.
            root, files = _CGROUP_ROOT, ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):  # cgroups v1
            root, files = _CGROUP_ROOT / "memory", ["memory.limit_in_bytes"]
        else:
            continue
        group_path = Path(group.lstrip("/"))
        for folder, file in itertools.product((group_path, *group_path.parents), files):
            if (limit := _read_text_or_empty(root / folder / file).strip()).isdigit():
                yield int(limit)


def _slurm_limits() -> Iterator[int]:
    """Yield the memory that Slurm gave the job on this node, if its variables name an amount.

    Slurm enforces the limit on an ancestor cgroup, which a container can hide. 0 means all memory.
    """
    if megabytes := (
        _slurm_number("MEM_PER_NODE")
        or _slurm_number("MEM_PER_GPU") * _slurm_gpus()
        or _slurm_number("MEM_PER_CPU") * _slurm_number("CPUS_ON_NODE")
    ):
        yield megabytes << 20


def _slurm_gpus() -> int:
    """Return the job's number of GPUs on this node, or else on all nodes, as an upper bound."""
    ids = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS")
    return (
        _slurm_number("GPUS_ON_NODE")
        or (len(ids.split(",")) if ids else 0)
        or _slurm_number("GPUS_PER_NODE")
        or _slurm_number("GPUS")
    )


def _slurm_number(name: str) -> int:
    """Return the number in `SLURM_<name>`, or 0. It may follow a GPU type, as in "a100:2"."""
    value = os.environ.get(f"SLURM_{name}", "").rpartition(":")[2]
    return int(value) if value.isdecimal() else 0


def _read_text_or_empty(path: Path) -> str:
    with ignoring_os_errors():  # No such file means no such limit.
        return path.read_text()
    return ""
