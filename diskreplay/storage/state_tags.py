"""Names the tags that keep a saved state's files, and removes the tags of dead processes.

While a process holds or pickles the state of a replay buffer, a tag keeps the files of that version
from garbage collection. The tag's name includes the process, so that other processes can remove the
tag if its owner is killed.
"""

import platform
import re
from collections.abc import Collection

import psutil

from diskreplay._runtime import processes
from diskreplay.storage import names
from diskreplay.storage.index import Index

_STATE_TAG = re.compile(rf"state-of-({processes.NAME})-[0-9a-f]{{16}}")
# Stores of releases 1.0 and 1.1 may have tags that name the host and the process id.
_STATE_TAG_OF_1_1 = re.compile(r"state-(.*)-([0-9]{1,8})-[0-9a-f]{16}")


def new_name() -> str:
    """Return a fresh tag name for a state that this process holds."""
    return f"state-of-{processes.own_name()}-{names.unique()}"


def without_orphans(index: Index, replaced: Collection[str] = ()) -> Index:
    """Return `index` without the state tags that killed processes have left.

    Whether a process is alive can be seen only on its own host. `replaced` names processes of other
    hosts that count as killed, because their training run goes on elsewhere.
    """

    def is_orphan(tag: str) -> bool:
        if match := _STATE_TAG.fullmatch(tag):
            return match[1] in replaced or processes.is_running(match[1]) is False
        if match := _STATE_TAG_OF_1_1.fullmatch(tag):
            return match[1] == platform.node() and not psutil.pid_exists(int(match[2]))
        return False

    orphans = list(filter(is_orphan, index.tags))
    return index.without_tags(orphans) if orphans else index
