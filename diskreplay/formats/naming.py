"""Which of a source's named arrays becomes which column: by the format's habit, or by the user."""

import contextlib
import fnmatch
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._util.validation import listed
from diskreplay.errors import DiskReplayError, FormatError
from diskreplay.formats.choices import FLAGS, KEY_ROLES, NESTED_ROLES, Choices, how_to_map
from diskreplay.formats.columns import Columns, inverted, renamed
from diskreplay.formats.files import in_natural_order
from diskreplay.formats.flattening import top_of, unflattened

# What comes before an observation's name in that of the next one.
_NEXT = ("next_", "new_")
_MOST_LISTED = 60


class Naming:
    """A source's *names* have "/" between the levels of their nesting, as our *paths* have.

    `usual` maps top-level names to paths, and `needs` are the roles that the source must have.
    """

    def __init__(self, choices: Choices, note: Callable[[str], None]) -> None:
        self._choices, self._note = choices, note
        self._mapped = [each.lstrip("!") for own in choices.mapping.values() for each in own]
        self._unused_drops = dict.fromkeys(choices.drop)

    def is_dropped(self, name: str, *aliases: str) -> bool:
        """Whether the user wants it left out. An array that is mapped stays."""
        found = [p for p in self._choices.drop if any(_covers(p, n) for n in (name, *aliases))]
        for pattern in found:
            self._unused_drops.pop(pattern, None)
        return bool(found) and not any(
            _covers(pattern, own) for pattern in self._mapped for own in (name, _present(name))
        )

    @contextlib.contextmanager
    def opening(self, name: str) -> Iterator[None]:
        """Lets a dropped array be unreadable. If it is not, list it: it may tell the layout."""
        is_dropped = self.is_dropped(name)
        try:
            yield
        except DiskReplayError:
            if not is_dropped:
                raise

    def columns(
        self, leaves: Mapping[str, Any], usual: Mapping[str, str], where: object, *needs: str
    ) -> Columns:
        """The leaves, nested under their paths."""
        paths = self.paths(leaves.keys(), usual, where, *needs)
        columns = unflattened({path: leaves[name] for name, path in paths.items()})
        for flag in filter(self._choices.inverts, FLAGS):
            inverse = inverted(flag, leaf := columns[flag])
            columns[flag] = inverse[:] if isinstance(leaf, np.ndarray) else inverse
        return columns

    def paths(
        self, names: Collection[str], usual: Mapping[str, str], where: object, *needs: str
    ) -> dict[str, str]:
        """The path of each name that is kept."""
        mapped = self._mapped_paths(names, where)
        roles = set(map(top_of, mapped.values()))
        roles |= {"next_obs"} if "obs" in roles else set()
        paths = {}
        for name, path in _usual_paths(names, usual).items():
            twins = [_present(name), _present(path)] if top_of(path) == "next_obs" else []
            if self.is_dropped(name, path, *twins) and name not in mapped:
                continue
            if name not in mapped and top_of(path) in roles:
                path = f"source_{name}" if top_of(name) in roles else name
                self._note(f"{name!r} was not mapped, and is kept as {path!r}.")
            paths[name] = mapped.get(name, path)
        for pattern in self._unused_drops:
            raise _no_such(pattern, names, where)
        for role in (role for role in needs if role not in map(top_of, paths.values())):
            raise FormatError(
                f"{where} has no array with a usual name for {role!r}; it has "
                f"{listed(list(paths), _MOST_LISTED)}. Name one, as in {how_to_map(role)}."
            )
        return paths

    def key(self, role: str, leaves: Mapping[str, Any], where: object) -> Any:
        """The array that is mapped to "episode" or "step", or None."""
        return (
            leaves[self._matches(role, leaves, where)[0]] if role in self._choices.mapping else None
        )

    def _mapped_paths(self, names: Collection[str], where: object) -> dict[str, str]:
        found: dict[str, str] = {}
        for role in (role for role in self._choices.mapping if role not in KEY_ROLES):
            own = self._matches(role, names, where)
            if twice := found.keys() & set(own):
                raise FormatError(f"{twice.pop()!r} is mapped to two roles. Choose one.")
            is_whole = len(own) == 1 and any(
                _is_called(pattern.lstrip("!"), own[0]) for pattern in self._choices.mapping[role]
            )
            parts = _parts([_present(name) if role == "next_obs" else name for name in own])
            found |= {
                n: role if is_whole else f"{role}/{p}" for n, p in zip(own, parts, strict=True)
            }
        obs = {name: path for name, path in found.items() if top_of(path) == "obs"}
        for prefix in _NEXT if "next_obs" not in self._choices.mapping else ():
            if obs and all(prefix + name in names for name in obs):
                return {prefix + name: f"next_{path}" for name, path in obs.items()} | found
        return found

    def _matches(self, role: str, names: Collection[str], where: object) -> list[str]:
        found: dict[str, None] = {}
        for pattern in (each.lstrip("!") for each in self._choices.mapping[role]):
            own = [pattern] if pattern in names else [n for n in names if _covers(pattern, n)]
            if not own:
                raise _no_such(pattern, names, where)
            found |= dict.fromkeys(sorted(own, key=in_natural_order))
        if len(found) != 1 and role not in NESTED_ROLES:
            raise FormatError(f"{role!r} takes one array, got {listed(list(found))}.")
        return list(found)


def _usual_paths(names: Collection[str], usual: Mapping[str, str]) -> dict[str, str]:
    tops = {top_of(name): top_of(name) for name in names}
    ours = {theirs: own for own, theirs in renamed(tops, usual).items()}
    return {name: ours[top_of(name)] + name[len(top_of(name)) :] for name in names}


def _is_called(pattern: str, name: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _covers(pattern: str, name: str) -> bool:
    """Whether it matches the name, or a group that the name lies in."""
    return any(_is_called(pattern, name[: end.start()]) for end in re.finditer(r"[/.]|\Z", name))


def _present(name: str) -> str:
    """The name of the observation that this is the next one of."""
    return next((name[len(prefix) :] for prefix in _NEXT if name.startswith(prefix)), name)


def _parts(names: Sequence[str]) -> list[str]:
    """The names, without the groups that all of them lie in."""
    groups = (names[0][: end.end()] for end in re.finditer(r"\A|[/.]", names[0]))
    shared = max(len(group) for group in groups if all(name.startswith(group) for name in names))
    return [name[shared:] for name in names]


def _no_such(pattern: str, names: Collection[str], where: object) -> FormatError:
    return FormatError(
        f"No array of {where} is called {pattern!r}. There are: "
        f"{listed(list(names), _MOST_LISTED)}."
    )
