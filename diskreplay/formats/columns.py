"""A source's columns before they are read: their names, and leaves that are sliced lazily."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay._util import nested
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats.flattening import top_of

Columns = dict[str, Any]
FLAT_NAMES = {
    "observations": "obs",
    "next_observations": "next_obs",
    "terminals": "terminateds",
    "timeouts": "truncateds",
}
# These may mark time limits too, so they count only without a plainer name.
DONE_NAMES = ("dones", "done")
USUAL_NAMES = FLAT_NAMES | {
    **dict.fromkeys(["observation", "obs_old"], "obs"),
    **dict.fromkeys(["obs_new", "new_obs", "next_observation"], "next_obs"),
    **dict.fromkeys(["action", "act", "acts"], "actions"),
    **dict.fromkeys(["reward", "rew", "rews"], "rewards"),
    **dict.fromkeys(["terminated", "terminations", "terminal", "is_terminal"], "terminateds"),
    **dict.fromkeys(["truncated", "truncations", "timeout"], "truncateds"),
    **dict.fromkeys(DONE_NAMES, "terminateds"),
}
# Beside observations, these are often a simulator's states. So they count only without those.
STATE_NAMES = {
    **dict.fromkeys(["state", "states"], "obs"),
    **dict.fromkeys(["next_state", "next_states"], "next_obs"),
}
# The most numbers of one array that go to an episode's meta.
MOST_VALUES_IN_META = 1000
# The attribute in which our own exports keep what the format has no place for.
OWN_ATTRIBUTE = "diskreplay"
# The column in which they keep each episode's meta, where the format is a table.
OWN_META = "episode_meta"
# The column that is false where their `next_obs` only repeats `obs`, for want of a final one.
HAS_NEXT_OBS = "has_next_obs"


class Mapped:
    """Rows that are made, when they are sliced, from those of another leaf."""

    def __init__(
        self, leaf: Any, function: Callable[[Any], Array] = np.asarray, rows: range | None = None
    ) -> None:
        self._leaf, self._function = leaf, function
        self._rows = range(len(leaf)) if rows is None else rows
        empty = self[:0]
        self.shape, self.dtype = (len(self), *empty.shape[1:]), empty.dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: slice) -> Array:
        own = self._rows[rows]
        return self._function(self._leaf[own.start : max(own.stop, own.start)])


def inverted(flag: str, leaf: Any) -> Mapped:
    """A flag that is set where the leaf is 0. Reading it raises for NaN, and for words."""

    def is_zero(rows: Array) -> Array:
        with contextlib.suppress(TypeError, ValueError):
            if not np.isnan(numbers := np.asarray(rows, np.float64)).any():
                return np.logical_not(numbers)
        raise FormatError(
            f"The source of {flag!r} must be one number a step, got {rows[:5]!r:.80}."
        )

    return Mapped(leaf, is_zero)


class Joined:
    """The rows of several leaves, one after another."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self._leaves = leaves
        self._starts = [0, *itertools.accumulate(map(len, leaves))]
        self.shape, self.dtype = (len(self), *leaves[0].shape[1:]), leaves[0].dtype

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, rows: slice) -> Array:
        own = range(len(self))[rows]
        parts = [
            leaf[max(own.start - start, 0) : own.stop - start]
            for leaf, start in zip(self._leaves, self._starts, strict=False)
            if max(start, own.start) < min(start + len(leaf), own.stop)
        ]
        return np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *parts])


def rows_between(column: Any, start: int, stop: int) -> Any:
    """Some rows of each leaf, still unread."""
    return nested.mapped(lambda leaf: Mapped(leaf, rows=range(len(leaf))[start:stop]), column)


def end_flags(count: int, *, is_terminal: bool, is_over: bool = True) -> Columns:
    """Both flags of an episode of `count` steps. One that is over otherwise was truncated."""
    return {
        "terminateds": last_row_flag(count, is_terminal),
        "truncateds": last_row_flag(count, is_over and not is_terminal),
    }


def last_row_flag(count: int, is_set: bool) -> Mapped:
    """A leaf of `count` flags, of which only the last can be set."""
    return Mapped(
        range(count), lambda rows: (np.arange(rows.start, rows.stop) == count - 1) & is_set
    )


def renamed(columns: Columns, names: Mapping[str, str]) -> Columns:
    """The columns under our names, where those are not taken. The first of `names` goes first."""
    taken, new = {name for name in columns if names.get(name, name) == name}, {}
    for name, ours in names.items():
        if name in columns and ours not in taken:
            taken.add(ours)
            new[name] = ours
    return {new.get(name, name): column for name, column in columns.items()}


def our_names(names: Iterable[str]) -> set[str]:
    """What the top levels of these names usually stand for."""
    return {USUAL_NAMES.get(top, top) for top in map(top_of, names)}


def require(columns: Mapping[str, Any], where: object, *names: str) -> None:
    """Raise unless the source had these columns."""
    if missing := [name for name in names if name not in columns]:
        raise FormatError(f"{where} has nothing for {missing}; it has {sorted(columns)!s:.200}.")
