"""Names for processes, by which another process can tell whether they still run.

A process id alone is not enough: ids are reused, and mean nothing on another host. So a name is
"<digest of the host>-<process id>-<digest of the start time>".
"""

import contextlib
import hashlib
import os
import platform
import re
from pathlib import Path

import psutil

# The regular expression for a name. Names are safe to use in file names and tags.
NAME = r"[0-9a-f]{12}-[0-9]{1,8}-[0-9a-f]{12}"


def name_of(pid: int) -> str:
    """Return the name of a running process of this host."""
    return f"{_host_digest()}-{pid}-{_start_digest(pid)}"


def own_name() -> str:
    """Return the name of this process."""
    return name_of(os.getpid())


def is_running(name: str) -> bool | None:
    """Return whether the named process still runs.

    Returns None if that cannot be seen from here, as for a process of another host or container.
    """
    if re.fullmatch(NAME, name) is None:
        return None
    host, pid, start = name.split("-")
    if host != _host_digest():
        return None
    try:
        is_zombie = psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        return not is_zombie and _start_digest(int(pid)) == start
    except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        # Some systems hide other users' processes, but `pid_exists` finds them with signal 0.
        return None if psutil.pid_exists(int(pid)) else False
    except (psutil.AccessDenied, PermissionError):
        return None


def _host_digest() -> str:
    """Return a digest that is equal for processes that see each other's ids.

    The host name is not enough, because containers may share it.
    """
    parts = [platform.node()]
    with contextlib.suppress(OSError):  # Only Linux has these.
        parts.append(str(os.stat("/proc/self/ns/pid").st_ino))
        parts.append(Path("/etc/machine-id").read_text())
    return _digest(parts)


def _start_digest(pid: int) -> str:
    if not psutil.LINUX:
        return _digest(psutil.Process(pid).create_time())
    # Use the start time in ticks since boot (field 22), since psutil's moves when the clock is set.
    ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    return _digest([Path("/proc/sys/kernel/random/boot_id").read_text(), ticks])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
