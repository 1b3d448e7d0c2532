"""Atomic statements: changes that no other thread, signal handler or Ctrl-C can split.

State that a signal handler uses cannot be guarded by a lock. The handler runs on the main thread,
so it would either wait for ever for a lock that this thread holds, or walk into a re-entrant one.

Such state relies on a property of CPython instead. The interpreter switches threads and runs signal
handlers only at calls and at the backward jumps of loops. So a statement with neither is atomic:

    self.values, self.count = values, count          # Atomic: both change, or neither does.
    self.count = max(self.count, count)              # Not atomic: a call follows the read.

Hidden calls count too: a property, or an operator that is written in Python. So the statement may
use only plain attributes, built-in containers and numbers, and stores into numeric NumPy arrays.

Use `compare_and_set` where it fits. It cannot read or assign several attributes together, and a hot
path may not afford the call. There, write the statement out, and mark it with a comment that names
this file, so that nobody splits it. All of this needs the GIL, which is checked at import.
"""

import sys
from typing import TypeVar

T = TypeVar("T")


def compare_and_set(owner: object, name: str, expected: T, new: T) -> bool:
    """Set the instance attribute `name` to `new` if it still is the object `expected`, atomically.

    Returns whether the attribute was set. Using `__dict__` makes CPython look up all attributes of
    `owner` a little more slowly from then on, which matters on a hot path.
    """
    state = owner.__dict__  # `getattr` and `setattr` would be calls.
    state[name], is_set = (new, True) if state[name] is expected else (state[name], False)
    return is_set


def _require_gil() -> None:
    # Before 3.13, Python always has the GIL and lacks this function.
    is_gil_enabled = getattr(sys, "_is_gil_enabled", lambda: True)
    if not is_gil_enabled():
        raise ImportError(
            "diskreplay needs the GIL, and this Python runs without it, so threads could lose "
            "steps. Start Python with PYTHON_GIL=1 or -X gil=1, or use a build that is not "
            "free-threaded."
        )


_require_gil()
