"""Names for processes, by which another process can tell whether they still run."""

import contextlib
import hashlib
import os
import platform
import re
from pathlib import Path

import psutil

# The host, the process id and the start time. It is safe in file names and tags.
NAME = r"[0-9a-f]{12}-[0-9]{1,8}-[0-9a-f]{12}"


def name_of(pid: int) -> str:
    """The name of a running process of this host. A later one with the same id has another."""
    return f"{_host()}-{pid}-{_start_of(pid)}"


def own_name() -> str:
    """The name of this process."""
    return name_of(os.getpid())


def is_running(name: str) -> bool | None:
    """None if that cannot be seen from here, as for a process of another host or container."""
    if re.fullmatch(NAME, name) is None:
        return None
    host, pid, start = name.split("-")
    if host != _host():
        return None
    try:
        is_zombie = psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        return not is_zombie and _start_of(int(pid)) == start
    except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        # Some systems hide other users' processes, except from signals.
        return None if psutil.pid_exists(int(pid)) else False
    except (psutil.AccessDenied, PermissionError):
        return None


def _host() -> str:
    """Equal for the processes that see each other's ids. Containers may share a host name."""
    parts = [platform.node()]
    with contextlib.suppress(OSError):  # Only Linux has these.
        parts.append(str(os.stat("/proc/self/ns/pid").st_ino))
        parts.append(Path("/etc/machine-id").read_text())
    return _digest(parts)


def _start_of(pid: int) -> str:
    if not psutil.LINUX:
        return _digest(psutil.Process(pid).create_time())
    # The ticks since the boot: psutil's start time moves when the clock is set.
    ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    return _digest([Path("/proc/sys/kernel/random/boot_id").read_text(), ticks])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
