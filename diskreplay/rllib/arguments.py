"""A buffer's arguments, which its store keeps and holds every later buffer to."""

import warnings
from collections.abc import Mapping
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.storage.index import Index

ATTRIBUTE = "rllib"

# By name: what was passed, and its checked value.
Arguments = Mapping[str, tuple[object, Any]]

_defaults: list[object] = []


def default(value: Any) -> Any:
    """A default argument that gives way to what a store was made with."""
    kind = int if isinstance(value, int) else type(value)
    _defaults.append(type("Default", (kind,), {"__repr__": lambda _: repr(value)})(value))
    return _defaults[-1]


CAPACITY = default(10_000)


def renamed(old_name: str, old: int | None, capacity: int) -> int:
    """The capacity, for which a deprecated argument wins. RLlib passes -1 for none."""
    if old is None or old == -1:
        return capacity
    warnings.warn(f"{old_name} is deprecated: use capacity.", DeprecationWarning, stacklevel=3)
    return old


def with_arguments(index: Index, path: str, kind: str, arguments: Arguments) -> Index:
    """A new store gets the buffer's class and arguments. Any other must have them already."""
    stored = index.attributes.get(ATTRIBUTE)
    if stored is None and not any(table.exists for table in index.tables.values()):
        values = {name: value for name, (_, value) in arguments.items()}
        return index.with_attribute(ATTRIBUTE, {"class": kind, **values})
    holds = stored.get("class") if isinstance(stored, dict) else None
    if stored is None or holds != kind:
        what = f"a {holds!s:.40}" if holds else "episodes for diskreplay.open"
        raise UsageError(f"{path} holds {what}, not a {kind}. Use another path.")
    for name, (given, value) in arguments.items():
        is_default = any(given is each for each in _defaults)
        if type(stored.get(name)) is not type(value) or not (is_default or stored[name] == value):
            raise UsageError(
                f"The {kind} at {path} has {name}={stored.get(name)!r:.40}, got "
                f"{value!r}. Pass what is stored, or use another path."
            )
    return index
