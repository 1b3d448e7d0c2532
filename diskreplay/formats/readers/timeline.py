"""Puts a log's rows in time order, and finds where episodes end. Arrays share the functions."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from diskreplay._arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats.choices import FLAGS, how_to_map
from diskreplay.formats.readers import roles as names

_LeadsOn = Callable[[Array, Array], Array]
JUMP = "next_obs is not the next obs"
# The names of the columns that `hints` looks at.
HINTS = "|".join(
    (names.LIKE_ENV, names.LIKE_FIRST, names.LIKE_LAST, names.LIKE_LENGTH, names.LIKE_COUNTER)
)
_REUSE = "If a run restarts and uses its ids again, pass gaps='split' or --gaps split."


class Rows(NamedTuple):
    """What tells the order of a log's rows. Files, environments and episodes are numbered.

    `steps` is NaN where a row has none, and `flags` has a column for each of `FLAGS`.
    """

    numbers: Array
    episodes: Array
    envs: Array
    ids: Array
    steps: Array
    files: Array
    is_final: Array
    lacks_next: Array
    flags: Array

    def sorted(self, *within: Array) -> "Rows":
        """By episode, and within each by these, the last first."""
        order = np.lexsort((*within, self.episodes))
        return Rows(*(each[order] for each in self))


class Steps(NamedTuple):
    """The rows that are steps, in time order. An episode that `is_cut` stays unfinished."""

    rows: Array
    following: Array
    ids: Array
    flags: Array
    has_next: Array
    is_finished: Array
    is_cut: Array


class Timeline:
    """For a log with columns of these `roles`.

    A "time" is a step column that is not `is_step_number`. It is checked, but orders nothing.
    """

    def __init__(
        self, rows: Rows, roles: Collection[str], gaps: str | None, where: Callable[[int], str]
    ) -> None:
        self._roles, self._gaps, self._where = roles, gaps, where
        is_sorted = "episode" in roles and "step" in roles
        self.rows = rows.sorted(*((rows.is_final, rows.steps) if is_sorted else ()))
        if is_sorted and (twice := self._goes_on() & self._goes_back()).any():
            if gaps != "split":
                raise FormatError(
                    f"An episode has one step number twice, {self._at(twice)}. Remove one. {_REUSE}"
                )
            self.rows = rows.sorted()

    def steps(self, others: Mapping[str, Array], leads_on: _LeadsOn) -> Steps:
        """Raises where it is in doubt whether one row led to the next.

        `others` are columns that may give `hints`, and `leads_on` says whether rows have the
        observations of some other rows as their next ones.
        """
        rows, ends = self.rows, np.append(self._ends(others, leads_on), True)
        own = np.flatnonzero(~rows.is_final)
        after, flags = np.minimum(own + 1, len(ends) - 1), rows.flags[own]
        has_final = rows.is_final[after] & ~ends[own]
        is_last = ends[own] | has_final
        late = has_final & ~flags.any(axis=1)  # Then the final observation's flags count.
        flags[late] = rows.flags[after[late]]
        has_next = has_final[is_last][np.cumsum(is_last) - is_last]
        if "next_obs" in self._roles:
            has_next = ~rows.lacks_next[own]
            for row in rows.numbers[own[~has_next & ~is_last]]:
                raise FormatError(
                    f"The next observation is empty in {self._where(row)}, though the episode goes "
                    "on. Fill it in, or leave the column out with drop= or --drop."
                )
        is_over = has_final | flags.any(axis=1) | set(FLAGS).isdisjoint(self._roles)
        ending = has_next, is_last & is_over, is_last & ~is_over
        return Steps(rows.numbers[own], rows.numbers[after], rows.ids[own], flags, *ending)

    def _ends(self, others: Mapping[str, Array], leads_on: _LeadsOn) -> Array:
        rows = self.rows
        is_flagged = rows.flags[:-1].any(axis=1) & ~rows.is_final[1:]
        ends = ~self._goes_on() | is_flagged
        marked, hinted = hints({n: own[rows.numbers] for n, own in others.items()}, ~ends)
        is_pair = ~ends & ~rows.is_final[1:]
        marked, jumps = marked & is_pair, np.zeros_like(ends)
        if "next_obs" in self._roles and self._gaps != "join":
            at = np.flatnonzero(is_pair & ~marked & ~rows.lacks_next[:-1])
            jumps[at] = ~leads_on(rows.numbers[at], rows.numbers[at + 1])
        if "episode" not in self._roles:
            # Steps that stay at the first, or go back only part of the way, suggest several runs.
            falls = self._goes_on() & (np.diff(rows.steps) < 0) & ~rows.is_final[1:]
            is_first = is_start(rows.steps, "step" in self._roles, self._gaps)[1:]
            ends[falls] = (is_first | (is_flagged & ("time" in self._roles)))[falls]
        if {"episode", "step", "time", *FLAGS}.isdisjoint(self._roles) and not rows.is_final.any():
            if not (rows.files.any() or marked.any()) and self._gaps is None:
                raise FormatError(
                    f"Nothing tells episodes apart, from {self._where(0)} on. Map a column to "
                    f"'episode' or 'terminateds', as in {how_to_map('episode')}. If the file is "
                    "one episode, pass gaps='split' or --gaps split."
                )
            ends |= (np.diff(rows.files) != 0) & (self._gaps != "join")
        ends |= marked
        if {"episode", "step"}.isdisjoint(self._roles) and are_resets(jumps, is_pair):
            ends |= jumps
        doubts = self._doubts(ends) | {why: own & ~rows.is_final[1:] for why, own in hinted.items()}
        for reason, doubtful in (doubts | {JUMP: jumps}).items() if self._gaps != "join" else ():
            doubtful &= ~ends
            if "next_obs" in self._roles and len(at := np.flatnonzero(doubtful)):
                doubtful[at] = ~leads_on(rows.numbers[at], rows.numbers[at + 1])
            if doubtful.any() and self._gaps is None:
                raise FormatError(
                    f"One row may not have led to the next, {self._at(doubtful)}: {reason}. If an "
                    "episode ends at such places, pass gaps='split' or --gaps split; if it goes "
                    "on, gaps='join' or --gaps join."
                )
            ends |= doubtful
        self._check_final_rows(ends := ends | is_flagged)
        return np.asarray(ends)

    def _goes_on(self) -> Array:
        """For each row but the last, whether the following one can be of its episode."""
        return np.asarray((np.diff(self.rows.episodes) == 0) & ~self.rows.is_final[:-1])

    def _goes_back(self) -> Array:
        """A time may repeat, and a final observation may have the last step's number."""
        distances = np.diff(self.rows.steps)
        repeats = (distances == 0) & ~self.rows.is_final[1:] & ("step" in self._roles)
        return np.asarray((distances < 0) | repeats)

    def _doubts(self, ends: Array) -> dict[str, Array]:
        """By reason, the rows that may not have led to the following one."""
        rows, has_steps = self.rows, "step" in self._roles
        how_to_sort = f"{how_to_map('episode')}, and likewise 'step'"
        doubts = {
            f"the steps go back (to sort the rows, pass {how_to_sort})": self._goes_back(),
            "steps are missing": skips(np.diff(rows.steps), ~ends, has_steps),
        }
        if not has_steps:
            doubts["a new file begins"] = np.diff(rows.files) != 0
            if "episode" in self._roles:
                doubts["the episode's id comes back after others"] = self._is_out_of_turn(ends)
        return doubts

    def _is_out_of_turn(self, ends: Array) -> Array:
        """Whether an episode comes back other than as it does when environments take turns.

        Then each has one step at a time, and no other has two while it waits.
        """
        rows = self.rows
        # Where each row is among the steps of its environment, and where its episode goes on.
        order = np.lexsort((rows.numbers, rows.envs))
        places = np.empty_like(order)
        places[order] = np.cumsum(~rows.is_final[order]) - 1
        pairs = np.flatnonzero(~ends & ~rows.is_final[1:])
        following = np.full(len(places) + 1, len(places))
        following[places[pairs]] = places[pairs + 1]
        soonest = np.minimum.accumulate(following[::-1])[::-1]
        waits = np.diff(places) > 1 - rows.is_final[1:]
        had_two = np.append(False, (np.diff(places) == 1) & ~ends)[:-1]
        stop = places[1:] + rows.is_final[1:]
        is_overtaken = soonest[places[:-1] + 1] < stop
        return np.asarray(waits & (is_overtaken | had_two))

    def _check_final_rows(self, ends: Array) -> None:
        """Anywhere else, such a row could be a reset's, or a step's that has lost its action."""
        rows = self.rows
        # Where steps are missing before it, it goes with them.
        follows = ~ends | (self._goes_on() & (np.diff(rows.steps) > 0))
        is_in_place = np.append(False, follows & ~self._goes_back())
        if "episode" in self._roles and self._gaps != "split":
            is_in_place[:-1] &= np.diff(rows.episodes) != 0
        if len(misplaced := rows.numbers[rows.is_final & ~is_in_place]):
            raise FormatError(
                f"{self._where(misplaced[0])} has no action, but does not follow its episode's "
                "last step. If it is the final observation, put it there, with the next step "
                "number or none. If it is the first, move the actions, rewards and flags up by one "
                f"row. {_REUSE}"
            )

    def _at(self, marks: Array) -> str:
        first, second = self.rows.numbers[np.argmax(marks) :][:2]
        return f"in {self._where(first)} and {self._where(second)}"


def is_step_number(name: str, values: Array) -> bool:
    """Fractions may be a measure, and so may a `t` that is neither a count nor a timestamp."""
    is_t = names.is_like(r"(.*\.)?t", name)
    return are_whole(values) and (not is_t or values.min() in (0, 1) or abs(values[0] / 1e9) > 1)


def are_whole(values: Array) -> bool:
    """Whether all are numbers, and none is a fraction."""
    return values.dtype.kind in "biuf" and not (values % 1 > 0).any()


def is_start(steps: Array, are_numbers: bool, gaps: str | None) -> Array:
    """The rows where an episode begins, if the step falls there. A clock begins at 0."""
    return np.asarray(
        steps == np.fmin.reduce(steps) if are_numbers else (steps == 0) & (gaps != "join")
    )


def are_resets(jumps: Array, is_inside: Array) -> bool:
    """If most rows jump, they may be shuffled, or `next_obs` may only be measured otherwise."""
    return bool(2 * jumps.sum() < is_inside.sum())


def hints(columns: Mapping[str, Array], is_inside: Array) -> tuple[Array, dict[str, Array]]:
    """For each row but the last: whether these end an episode, and by reason, if they may."""
    ends, doubts = np.zeros_like(is_inside), {}
    for name, values in columns.items():
        if names.is_like(names.LIKE_ENV, name):
            if values.dtype.kind != "f" or are_whole(values):
                how = f"if it tells runs apart, pass {how_to_map('env', name)}"
                doubts[f"{name!r} changes ({how})"] = values[1:] != values[:-1]
        elif values.dtype.kind not in "biuf":
            continue
        elif names.is_like(names.LIKE_COUNTER, name):
            rises = np.diff(values.astype(float))
            counts = 2 * (rises[is_inside] == 1).sum() >= is_inside.sum() and are_whole(values)
            doubts[f"{name!r} skips or goes back"] = (rises < 0) | ((rises > 1) & counts)
        elif names.is_like(names.LIKE_LENGTH, name):  # The episode's whole length, or that so far.
            rises = np.diff(values.astype(float))
            doubts[f"{name!r} changes"] = (values[:-1] > 0) & ((rises < 0) | (rises > 1))
        elif np.isin(values[values == values], (0, 1)).all():
            is_first = names.is_like(names.LIKE_FIRST, name)
            marks = (values[1:] if is_first else values[:-1]) == 1
            if names.is_like(f"{names.FIRST}|{names.LAST}", name):
                ends |= marks
            elif is_first:
                doubts[f"{name!r} marks a first step"] = marks
            else:
                how = f"if it is a flag, pass {how_to_map('terminateds', name)}, or 'truncateds'"
                doubts[f"{name!r} marks a last step ({how} for a time limit)"] = marks
    return ends, doubts


def skips(distances: Array, is_inside: Array, are_numbers: bool) -> Array:
    """Where step numbers rise by more than elsewhere, or a steady clock by more than one tick."""
    if not len(rises := distances[is_inside & (distances > 0)]):
        return np.zeros(len(distances), bool)
    if are_whole(rises) and (are_numbers or rises.min() == 1):  # Milliseconds may be 33 or 34.
        return np.asarray(distances >= 1.5 * (rises.min() if len(rises) > 1 else 1))
    tick = np.median(rises)
    return np.asarray((distances > 1.5 * tick) & (np.isclose(rises, tick, 0.05, 0).mean() > 0.5))
