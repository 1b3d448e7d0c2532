"""The names under which writers reserve step ids. They tell who has added to a table."""

import weakref
from typing import Protocol

from diskreplay._runtime import processes
from diskreplay.storage import names

_DRAFT = "draft-"
_UNKNOWN = "unknown"


class _Closable(Protocol):
    @property
    def is_closed(self) -> bool: ...


_collectors_here: weakref.WeakValueDictionary[str, _Closable] = weakref.WeakValueDictionary()


def for_buffer() -> str:
    """For a training library's buffer. Versions 1.0 and 1.1 gave every writer such a name."""
    return names.unique()[:8]


def for_draft() -> str:
    """For a transaction, which ends with its one commit."""
    return _DRAFT + for_buffer()


def for_collector(writer: _Closable) -> str:
    """For any other writer. The name has its process."""
    name = f"{for_buffer()}@{_own_process()}"
    _collectors_here[name] = writer
    return name


def is_draft(name: str) -> bool:
    """Whether the name is a transaction's."""
    return name.startswith(_DRAFT)


def live_collector(name: str) -> str | None:
    """For a message: the process of this writer, if it is a collector that may not have ended."""
    if not (process := name.partition("@")[2]):
        return None
    if process == _own_process() != _UNKNOWN:
        writer = _collectors_here.get(name)
        is_running: bool | None = writer is not None and not writer.is_closed
    else:
        is_running = processes.is_running(process)
    if is_running is None:
        return "a process on another host"
    return f"process {process.split('-')[1]}" if is_running else None


def _own_process() -> str:
    """Adding must also work in a sandbox without /proc. Such a writer never counts as ended."""
    try:
        return processes.own_name()
    except OSError:
        return _UNKNOWN
