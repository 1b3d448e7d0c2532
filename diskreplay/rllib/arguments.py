"""The arguments that define a buffer, such as its capacity, which its store records.

A buffer that opens an existing store must be given the recorded values, or leave them out. To tell
a left-out argument from one that equals the default, the defaults are marked objects.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.storage.index import Index

# The attribute of the index that holds the buffer's class name and arguments.
ATTRIBUTE = "rllib"

# By name: the object that the user passed, and the checked value to record.
Arguments = Mapping[str, tuple[object, Any]]

_marked_defaults: list[object] = []


def marked_default(value: Any) -> Any:
    """Return a default argument that acts and prints like `value`, but is known by its identity.

    It is an instance of a new subclass of the value's type. `bool` has none, so `int` stands in.
    """
    base = int if isinstance(value, int) else type(value)
    subclass = type("Default", (base,), {"__repr__": lambda _: repr(value)})
    default = subclass(value)
    _marked_defaults.append(default)
    return default


DEFAULT_CAPACITY = marked_default(10_000)


def capacity_or_deprecated(deprecated_name: str, deprecated: int | None, capacity: int) -> int:
    """Return `capacity`, unless its deprecated alias was given. RLlib passes -1 for "not given"."""
    if deprecated is None or deprecated == -1:
        return capacity
    message = f"{deprecated_name} is deprecated: use capacity."
    warnings.warn(message, DeprecationWarning, stacklevel=3)
    return deprecated


def with_arguments(index: Index, path: str, class_name: str, arguments: Arguments) -> Index:
    """Record the buffer's class and arguments in a new store. In any other, they must match."""
    stored = index.attributes.get(ATTRIBUTE)
    if stored is None and not any(table.exists for table in index.tables.values()):
        values = {name: value for name, (_, value) in arguments.items()}
        return index.with_attribute(ATTRIBUTE, {"class": class_name, **values})
    stored_class = stored.get("class") if isinstance(stored, dict) else None
    if stored is None or stored_class != class_name:
        content = f"a {stored_class!s:.40}" if stored_class else "episodes for diskreplay.open"
        raise UsageError(f"{path} holds {content}, not a {class_name}. Use another path.")
    for name, (passed, value) in arguments.items():
        is_left_out = any(passed is default for default in _marked_defaults)
        has_same_type = type(stored.get(name)) is type(value)
        if not has_same_type or not (is_left_out or stored[name] == value):
            raise UsageError(
                f"The {class_name} at {path} has {name}={stored.get(name)!r:.40}, got "
                f"{value!r}. Pass what is stored, or use another path."
            )
    return index
