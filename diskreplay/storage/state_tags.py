"""The tags that keep a version's files while a process holds or pickles a buffer's state."""

import platform
import re
from collections.abc import Collection

import psutil

from diskreplay._runtime import processes
from diskreplay.storage import names
from diskreplay.storage.index import Index

_TAG = re.compile(rf"state-of-({processes.NAME})-[0-9a-f]{{16}}")
# Versions 1.0 and 1.1 named the host and the process id.
_EARLIER_TAG = re.compile(r"state-(.*)-([0-9]{1,8})-[0-9a-f]{16}")


def new_name() -> str:
    """For a state of this process."""
    return f"state-of-{processes.own_name()}-{names.unique()}"


def without_orphans(index: Index, replaced: Collection[str] = ()) -> Index:
    """`index` without the tags that killed processes have left.

    `replaced` are processes of other hosts whose run goes on elsewhere, and which count as killed.
    """

    def is_orphan(tag: str) -> bool:
        if match := _TAG.fullmatch(tag):
            return match[1] in replaced or processes.is_running(match[1]) is False
        if match := _EARLIER_TAG.fullmatch(tag):
            return match[1] == platform.node() and not psutil.pid_exists(int(match[2]))
        return False

    orphans = list(filter(is_orphan, index.tags))
    return index.without_tags(orphans) if orphans else index
