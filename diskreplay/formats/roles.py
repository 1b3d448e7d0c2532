"""Which columns of a log are the observation, the action, and so on."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

from diskreplay import _options
from diskreplay.errors import FormatError, UsageError
from diskreplay.formats.files import in_natural_order
from diskreplay.formats.records import plain_name

_STATE = r"(obs|observations?|states?|state_features?)"
# A number or a dotted key may follow those of the first three, each for one part.
_USUAL = {
    "obs": _STATE,
    "next_obs": rf"(next|new)_?{_STATE}",
    "actions": r"(actions?|acts?)",
    "rewards": r"rewards?|rews?",
    "terminateds": r"terminateds?|terminals?|terminations?|is_terminal|dones?|not_(terminal|done)",
    "truncateds": r"truncateds?|truncations?|timeouts?",
    "episode": r"episode|episode_?id|eps?_id|episode_index|mdp_id|traj(ectory)?_id",
    "step": r"sequence_number|transition_number|t|time_?step|step|step_(id|index|number)",
}
_PART = r"(_?\d+|\[\d+\]|[./].+)?"


class Roles:
    """`given` maps a role to names or glob patterns, joined by commas. "!name" inverts a flag."""

    def __init__(self, given: Mapping[str, str | Sequence[str]]) -> None:
        self._given = {}
        for role, names in given.items():
            _options.choice("Each key of the mapping", role, list(_USUAL))
            self._given[role] = list(
                map(plain_name, names.split(",") if isinstance(names, str) else names)
            )
            if not all(self._given[role]):
                raise UsageError(f"The mapping of {role!r} has an empty name.")

    def is_known(self, name: str) -> bool:
        """Whether a column of this name would have a role."""
        patterns = [pattern.lstrip("!") for each in self._given.values() for pattern in each]
        return any(_matches(name, p) for p in patterns) or any(
            _is_usual(name, role) for role in _USUAL
        )

    def assign(self, names: Sequence[str]) -> dict[str, list[str]]:
        """The columns for each role that has any."""
        found: dict[str, list[str]] = {}
        for role, patterns in self._given.items():
            for pattern in patterns:
                matching = sorted(
                    (n for n in names if _matches(n, pattern.lstrip("!"))), key=in_natural_order
                )
                if not matching:
                    raise FormatError(
                        f"No column is called {pattern!r}. There are: {_options.listed(names)}."
                    )
                found.setdefault(role, []).extend(matching)
        free = [name for name in names if not any(name in own for own in found.values())]
        for role in (role for role in _USUAL if role not in found):
            matching = sorted(
                (name for name in free if _is_usual(name, role)), key=in_natural_order
            )
            if role == "step":  # ReAgent has a `step` that is no step number.
                matching = sorted(matching, key=lambda name: not name.endswith("_number"))[:1]
            if len({re.sub(_PART + "$", "", name, count=1) for name in matching}) > 1:
                raise FormatError(
                    f"Any of {matching} could be {role!r}. Choose, as in "
                    f"mapping={{{role!r}: {matching[0]!r}}} or --map {role}={matching[0]}."
                )
            found |= {role: matching} if matching else {}
        for role in ("obs", "actions"):
            if role not in found:
                raise FormatError(
                    f"No column has a usual name for {role!r}; there are {_options.listed(names)}. "
                    f"Name it, as in mapping={{{role!r}: NAME}} or --map {role}=NAME."
                )
        for role, own in found.items():
            if len(own) > 1 and role not in ("obs", "next_obs", "actions"):
                raise FormatError(f"{role!r} takes one column, got {own}.")
        return found

    def is_inverted(self, role: str, name: str) -> bool:
        """Whether the column is true where the flag is not."""
        return (
            self._given[role][0].startswith("!") if role in self._given else name.startswith("not_")
        )


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _is_usual(name: str, role: str) -> bool:
    parts = _PART if role in ("obs", "next_obs", "actions") else ""
    return re.fullmatch(f"({_USUAL[role]}){parts}", name) is not None
