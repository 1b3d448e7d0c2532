"""What a source says of itself and of its environment, and whether the table can take that.

Steps whose values mean something else, such as joints in another order, must not be merged.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from diskreplay.errors import FormatError
from diskreplay.offline import redaction
from diskreplay.storage.index import Index
from diskreplay.store import attrs
from diskreplay.store.store import ENVIRONMENT

# Attrs that tell where a dataset comes from, and nothing of what its values mean.
_PROVENANCE = re.compile(
    r"(config)?name|description|citation|licen[cs]e|redistributioninfo|requirements|code_permalink"
    r"|(.*_)?(version|date|seed|timestamp)|(algorithm|author|created|total|ref)(_.*)?"
    r"|dataset(_(id|name|size|path))?|(num|n)_(episodes|demos|traj|samples|steps|frames).*",
    re.IGNORECASE,
)
# The arguments of a robomimic or ManiSkill environment that say what an action means.
_CONTROLS = ("control_freq", "controller_configs", "control_mode")


class Descriptions:
    """Collects the attrs and the environments of one import, until they go into its commit."""

    def __init__(self, note: Callable[[str], None], *, ignores_conflicts: bool) -> None:
        self._note, self._ignores_conflicts = note, ignores_conflicts
        self._environments: dict[str, Mapping[str, Any]] = {}
        self._controls: dict[str, Any] = {}
        self._attrs: list[tuple[str, Mapping[str, Any]]] = []

    def add_environment(self, index: Index, table: str, environment: Mapping[str, Any]) -> None:
        """Keep an environment; of several files, what all agree on. Raises for other controls."""
        stored, controls = index.attributes.get(ENVIRONMENT + table, {}), _controls(environment)
        for key, kept in (_controls(stored) | self._controls).items():
            self._refuse_conflict(table, key, controls.get(key, kept), kept)
        self._controls |= controls
        earlier = self._environments.get(table, environment)
        shared = {key: value for key, value in earlier.items() if environment.get(key) == value}
        if self._controls and not _controls(shared):  # Later imports are checked against them.
            shared["env_args"] = {"env_kwargs": self._controls}
        self._environments[table] = shared

    def add_attrs(self, index: Index, table: str, entries: Mapping[str, Any]) -> None:
        """Keep attrs. Raises at once if they contradict the table's."""
        self._with_attrs(index, table, entries)
        self._attrs.append((table, entries))

    def applied_to(self, index: Index) -> Index:
        """`index` with all that was kept. A table that has an environment keeps its own."""
        for table, environment in self._environments.items():
            if ENVIRONMENT + table not in index.attributes:
                index = index.with_attribute(ENVIRONMENT + table, environment)
            index = redaction.without_screening(index, table)
        for table, entries in self._attrs:
            index = self._with_attrs(index, table, entries)
        return index

    def _with_attrs(self, index: Index, table: str, entries: Mapping[str, Any]) -> Index:
        for key, value in entries.items():
            kept = attrs.of(index, table)
            if kept.get(key, value) != value:
                self._refuse_conflict(table, key, value, kept[key])
                self._note(f"The table's attrs keep their {key!r}; the source has another.")
            elif not attrs.fit(kept | {key: value}):
                self._note(f"The source's {key!r} is too large for attrs, and was left out.")
            else:
                index = attrs.updated(index, table, {key: value})
        return index

    def _refuse_conflict(self, table: str, key: str, value: Any, kept: Any) -> None:
        if value != kept and not (self._ignores_conflicts or _PROVENANCE.fullmatch(key)):
            raise FormatError(
                f"The source's {key!r} is {value!r:.300}, but table {table!r} has {kept!r:.300}. "
                "Import it into another table; or, if its values mean the same, pass "
                "ignore_attrs=True or --ignore-attrs."
            )


def json_object(value: Any) -> Mapping[str, Any]:
    """A source's attribute that should be a JSON object, or its text. Any other gives nothing."""
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, Mapping) else {}


def _controls(environment: Mapping[str, Any]) -> dict[str, Any]:
    settings = json_object(environment.get("env_args") or environment.get("env_info"))
    arguments = json_object(settings.get("env_kwargs"))
    return {key: arguments[key] for key in _CONTROLS if key in arguments}
