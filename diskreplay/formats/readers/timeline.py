"""Puts a log's rows in time order, and tells its steps from its final observations."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS, how_to_map
from diskreplay.formats.columns import Mapped
from diskreplay.formats.readers import boundaries
from diskreplay.formats.readers.boundaries import changes, rises

_LeadsTo = Callable[[Array, Array], Array]
_ReadObs = Callable[[Array], Any]

_IF_REUSED = "If a run restarts and uses its ids again, pass gaps='split' or --gaps split."


class LogRows(NamedTuple):
    """What tells the order of a log's rows. Files, environments and episodes are numbered.

    `numbers` counts the rows as the log has them, and `ids` has the log's own names for episodes.
    `steps` is NaN where a row has none, and `flags` has a column for each of `FLAGS`. A row that
    `is_final` has no action.
    """

    numbers: Array
    episodes: Array
    envs: Array
    ids: Array
    steps: Array
    files: Array
    is_final: Array
    lacks_next_obs: Array
    flags: Array

    def sorted(self, *keys: Array) -> "LogRows":
        """By episode, and within an episode by these keys, of which the last counts most."""
        order = np.lexsort((*keys, self.episodes))
        return LogRows(*(column[order] for column in self))

    @property
    def precedes_final(self) -> Array:
        """Whether the next row has no action."""
        return np.append(self.is_final[1:], False)

    @property
    def may_go_on(self) -> Array:
        """Whether the next row can be of the same episode."""
        return ~changes(self.episodes) & ~self.is_final


class LogSteps(NamedTuple):
    """The rows that are steps, in time order. An episode that `is_cut` stays unfinished."""

    rows: Array
    next_rows: Array
    ids: Array
    flags: Array
    has_next_obs: Array
    is_finished: Array
    is_cut: Array


class Timeline:
    """The rows of a log that has columns for these `roles`. `where` gives a row's line.

    The role "time" is for a step column that does not count steps. It never sorts the rows.
    """

    def __init__(
        self,
        rows: LogRows,
        roles: Collection[str],
        assembler: Assembler,
        where: Callable[[int], str],
    ) -> None:
        self._roles, self._assembler, self._where = roles, assembler, where
        self._gaps, self._rows = assembler.choices.gaps, rows.sorted()
        if "episode" in roles and "step" in roles:
            by_step = rows.sorted(rows.is_final, rows.steps)
            twice = by_step.may_go_on & (rises(by_step.steps) == 0) & ~by_step.precedes_final
            if twice.any() and self._gaps == "split":
                return  # Only the order of the log tells the runs apart.
            self._rows = by_step
            if twice.any():
                raise FormatError(
                    f"An episode has one step number twice, {self._locate(twice)}. Remove one. "
                    + _IF_REUSED
                )

    def steps(
        self, hints: Mapping[str, Array], leads_to: _LeadsTo, obs: _ReadObs | None
    ) -> LogSteps:
        """Raises where it is in doubt whether one row led to the next.

        `leads_to` says whether the `next_obs` of some rows are the `obs` of some others. `obs`
        reads some rows' observations, if the log's flags may lack its time limits.
        """
        rows, ends = self._rows, self._ends(hints, leads_to, obs)
        self._check_final_rows(ends)
        steps = np.flatnonzero(~rows.is_final)
        after, flags = np.minimum(steps + 1, len(ends) - 1), rows.flags[steps]
        has_final_row = rows.is_final[after] & ~ends[steps]
        is_last = ends[steps] | has_final_row
        takes_final_flags = has_final_row & ~flags.any(axis=1)
        flags[takes_final_flags] = rows.flags[after[takes_final_flags]]
        has_next_obs = has_final_row[is_last][np.cumsum(is_last) - is_last]
        if "next_obs" in self._roles:
            has_next_obs = ~rows.lacks_next_obs[steps]
            if len(empty := rows.numbers[steps[~has_next_obs & ~is_last]]):
                raise FormatError(
                    f"The next observation is empty in {self._where(empty[0])}, though the episode "
                    "goes on. Fill it in, or leave the column out with drop= or --drop."
                )
        is_over = has_final_row | flags.any(axis=1) | set(FLAGS).isdisjoint(self._roles)
        endings = has_next_obs, is_last & is_over, is_last & ~is_over
        return LogSteps(rows.numbers[steps], rows.numbers[after], rows.ids[steps], flags, *endings)

    def _ends(self, hints: Mapping[str, Array], leads_to: _LeadsTo, obs: _ReadObs | None) -> Array:
        rows, roles = self._rows, self._roles
        is_last = ~rows.may_go_on | (rows.flags.any(axis=1) & ~rows.precedes_final)
        if "step" in roles and "episode" not in roles and self._gaps is None:
            self._check_first_steps(is_last)
        only_files_tell = {"episode", "step", "time", *FLAGS}.isdisjoint(roles)
        only_files_tell &= not rows.is_final.any()
        if only_files_tell and self._gaps != "join":
            is_last |= changes(rows.files)
        is_compared = ~is_last & ~rows.lacks_next_obs & ("next_obs" in roles)
        matches = np.zeros_like(is_last)
        if len(compared := np.flatnonzero(is_compared)):
            matches[compared] = leads_to(rows.numbers[compared], rows.numbers[compared + 1])
        doubts = {} if "step" in roles else {"a new file begins": changes(rows.files)}
        if "episode" in roles and "step" not in roles:
            doubts["the episode's id comes back after others"] = self._is_out_of_turn(is_last)
        if obs:
            resets = boundaries.hidden_resets(Mapped(rows.numbers, obs), is_last)
            doubts["`obs` leaps as at a reset, and no flag is set"] = resets
        evidence = boundaries.Evidence(
            is_last,
            rows.precedes_final,
            has_ids="episode" in roles,
            has_flags=bool(is_last[:-1].any() or rows.flags.any()),
            steps=rows.steps if "step" in roles or "time" in roles else None,
            are_step_numbers="step" in roles,
            hints={name: values[rows.numbers] for name, values in hints.items()},
            jumps=is_compared & ~matches,
            matches=matches,
            doubts=doubts,
        )
        ends, splits = boundaries.find(evidence, self._assembler, self._locate)
        is_told = rows.files.any() or ends.any() or "next_obs" in roles or self._gaps
        if only_files_tell and not is_told:
            raise FormatError(
                f"Nothing tells episodes apart, from {self._where(0)} on. Map a column to "
                f"'episode' or 'terminateds', as in {how_to_map('episode')}. If the file is one "
                "episode, pass gaps='split' or --gaps split."
            )
        return np.asarray(is_last | ends | splits)

    def _check_first_steps(self, is_last: Array) -> None:
        """If most episodes begin at the first step, one that begins later suggests several runs."""
        rows = self._rows
        starts = np.roll(is_last, 1)
        is_first_step = rows.steps == np.fmin.reduce(rows.steps)
        falls = is_last & rows.may_go_on & (rises(rows.steps) < 0) & ~np.roll(is_first_step, -1)
        if falls.any() and is_first_step[starts].mean() >= 0.5:
            raise boundaries.doubt_error("the steps go back part of the way", self._locate(falls))

    def _is_out_of_turn(self, is_last: Array) -> Array:
        """Whether an episode comes back other than as it does when environments take turns.

        Then each episode has one step at a time, and no other episode has two while it waits.
        """
        rows = self._rows
        # A row's turn is its place among the steps of its environment, in the order of the log.
        order = np.lexsort((rows.numbers, rows.envs))
        turns = np.empty_like(order)
        turns[order] = np.cumsum(~rows.is_final[order]) - 1
        next_turns = np.roll(turns, -1) + rows.precedes_final
        # For each turn: the first turn by which an episode has had two, counting from there.
        has_next_step = ~is_last & ~rows.precedes_final
        second_turns = np.full(len(turns) + 1, len(turns))
        second_turns[turns[has_next_step]] = next_turns[has_next_step]
        second_turns = np.minimum.accumulate(second_turns[::-1])[::-1]
        is_overtaken = second_turns[turns + 1] < next_turns
        had_two_turns = np.roll((rises(turns) == 1) & ~is_last, 1)
        return np.asarray((next_turns > turns + 1) & (is_overtaken | had_two_turns))

    def _check_final_rows(self, ends: Array) -> None:
        """Anywhere else, such a row could be a reset's, or a step's that has lost its action."""
        rows, distances = self._rows, rises(self._rows.steps)
        # If steps are missing before a final row, that row is left out with them.
        is_followed = (~ends | (rows.may_go_on & (distances > 0))) & ~(distances < 0)
        is_in_place = np.roll(is_followed, 1)
        if "episode" in self._roles and self._gaps != "split":
            is_in_place &= changes(rows.episodes)
        if len(misplaced := rows.numbers[rows.is_final & ~is_in_place]):
            raise FormatError(
                f"{self._where(misplaced[0])} has no action, but does not follow its episode's "
                "last step. If it is the final observation, put it there, with the next step "
                "number or none. If it is the first, move the actions, rewards and flags up by one "
                f"row. {_IF_REUSED}"
            )

    def _locate(self, marked: Array) -> str:
        first, second = self._rows.numbers[np.argmax(marked) :][:2]
        return f"in {self._where(first)} and {self._where(second)}"
