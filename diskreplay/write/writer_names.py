"""The names under which writers reserve step ids. The index keeps them with each reservation.

A name tells what kind of writer added to a table. That matters when a training run goes back to a
saved state, which must not cut off the steps of a data collector that is still running.

    3f2a9c1e              the replay buffer of a training library
    draft-3f2a9c1e        a transaction, called a *draft* here, as in the stored name
    3f2a9c1e@<process>    any other writer, called a *collector* here
"""

import weakref
from typing import Protocol

from diskreplay._runtime import processes
from diskreplay.storage import names

_TRANSACTION_PREFIX = "draft-"
_UNKNOWN_PROCESS = "unknown"


class _Closable(Protocol):
    @property
    def is_closed(self) -> bool: ...


# This process's collectors, by name.
_local_collectors: weakref.WeakValueDictionary[str, _Closable] = weakref.WeakValueDictionary()


def for_buffer() -> str:
    """Return a new name for a replay buffer. Versions 1.0 and 1.1 named every writer like this."""
    return names.unique()[:8]


def for_draft() -> str:
    """Return a new name for the writer of a transaction, which ends with its one commit."""
    return _TRANSACTION_PREFIX + for_buffer()


def for_collector(writer: _Closable) -> str:
    """Return a new name for any other writer. The name identifies the writer's process."""
    name = f"{for_buffer()}@{_this_process()}"
    _local_collectors[name] = writer
    return name


def is_draft(name: str) -> bool:
    """Whether the name belongs to the writer of a transaction."""
    return name.startswith(_TRANSACTION_PREFIX)


def live_collector(name: str) -> str | None:
    """Describe the process of the named writer, for an error message, if it may still be adding.

    Returns None if the writer is not a collector, or is known to have ended.
    """
    process = name.partition("@")[2]
    if not process:
        return None
    is_running: bool | None
    if process != _UNKNOWN_PROCESS and process == _this_process():
        writer = _local_collectors.get(name)
        is_running = writer is not None and not writer.is_closed
    else:
        is_running = processes.is_running(process)
    if is_running is None:
        return "a process on another host"
    return f"process {process.split('-')[1]}" if is_running else None


def _this_process() -> str:
    """Return this process's name, or a placeholder in a sandbox without /proc.

    Adding must work there too. A writer with the placeholder never counts as ended.
    """
    try:
        return processes.own_name()
    except OSError:
        return _UNKNOWN_PROCESS
