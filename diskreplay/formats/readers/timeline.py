"""Puts a log's rows in time order, and finds where its episodes end."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay._arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import blocks
from diskreplay.formats.choices import FLAGS, how_to_map
from diskreplay.formats.files import in_natural_order
from diskreplay.formats.readers.integers import FIRST_INEXACT
from diskreplay.formats.readers.records import Place


class Run(NamedTuple):
    """Rows that follow each other. Without a final observation, flags may cut them further."""

    key: int | str | None
    rows: Array
    has_final_obs: bool
    # The flags that the last step takes from the row of its final observation.
    late_flags: list[str]


class _Rows(NamedTuple):
    """Episodes and files are numbered as they come. `flags` has a column for each of `FLAGS`."""

    episodes: Array
    steps: Array
    files: Array
    is_final: Array
    flags: Array


class Timeline:
    """For a log that has columns of these `roles`, and begins at `start`."""

    def __init__(self, roles: Collection[str], start: Place, note: Callable[[str], None]) -> None:
        self._roles, self._start, self._note = roles, start, note
        # Step numbers count from here, so that float64 tells nanoseconds apart.
        self._origin: int | None = None
        self._episode_numbers: dict[Any, int] = {}
        self._file_numbers: dict[str, int] = {}
        self._blocks: list[_Rows] = []

    def take(
        self, places: Sequence[Place], columns: Mapping[str, Array], rests: Array, is_final: Array
    ) -> None:
        """A block's episodes, steps and flags, by role. `rests` is what its steps are short by."""
        count, files = len(places), self._file_numbers
        episodes, steps = np.zeros(count, np.int64), np.zeros(count)
        if "episode" in columns:
            numbers = self._episode_numbers
            episodes[:] = [numbers.setdefault(_key(c), len(numbers)) for c in columns["episode"]]
        if "step" in columns:
            if self._origin is None:
                first = np.nan_to_num(columns["step"].flat[0])
                self._origin = int(first) if abs(first) >= FIRST_INEXACT else 0
            steps = _offsets(columns["step"], self._origin) + rests
        own = np.array([files.setdefault(place.file, len(files)) for place in places], np.int32)
        flags = np.column_stack([columns.get(name, np.zeros(count, bool)) for name in FLAGS])
        self._blocks.append(_Rows(episodes, steps, own, is_final, flags))

    def runs(self) -> Iterator[Run]:
        """All rows. Raises first if their order, or what they belong to, is in doubt."""
        rows = _Rows(*map(np.concatenate, zip(*self._blocks, strict=True)))
        keys, order = list(self._episode_numbers) or [None], np.arange(len(rows.steps))
        if "episode" in self._roles:
            ranks = np.argsort(sorted(range(len(keys)), key=lambda n: in_natural_order(keys[n])))
            # Without step numbers, an episode's rows keep their order.
            within = (rows.is_final, rows.steps) if "step" in self._roles else ()
            order = np.lexsort((*within, ranks[rows.episodes]))
            rows = _Rows(*(each[order] for each in rows))
        for start, stop in blocks.pieces(np.append(self._cuts(rows, keys), True)):
            has_final_obs, late = bool(rows.is_final[stop - 1]), []
            if has_final_obs and rows.flags[stop - 1].any() and not rows.flags[stop - 2].any():
                self._note("A flag in a final observation's row was given to the step before it.")
                late = list(itertools.compress(FLAGS, rows.flags[stop - 1]))
            yield Run(keys[rows.episodes[start]], order[start:stop], has_final_obs, late)

    def _cuts(self, rows: _Rows, keys: list[Any]) -> Array:
        """For each row but the last, whether a run ends with it."""
        cuts: Array = (np.diff(rows.episodes) != 0) | rows.is_final[:-1]
        flag_cuts = rows.flags[:-1].any(axis=1) & ~rows.is_final[1:]
        if "step" in self._roles:
            cuts |= self._restarts(rows, np.where(cuts, np.nan, np.diff(rows.steps)), keys)
        elif np.diff(rows.files)[~cuts & ~flag_cuts].any():
            self._note(
                "Episodes were taken to go on from one file into another. If each file is a run "
                "of its own, import them one by one."
            )
        if rows.is_final.any():
            self._check_final_rows(rows, keys)
            self._note("A row without an action is its episode's final observation.")
            # Or the first observation of the next episode would pass for a flagged step's next.
            return np.logical_or(cuts, flag_cuts)
        if {"episode", "step", *FLAGS}.isdisjoint(self._roles):
            raise FormatError(
                f"Nothing tells episodes apart, from {self._start} on. Map a column to "
                f"'episode' or 'terminateds', as in {how_to_map('episode')}."
            )
        if "next_obs" not in self._roles:
            self._note(
                "There are no final observations, so a last step is a transition only if it is "
                "terminal."
            )
        return cuts

    def _restarts(self, rows: _Rows, distances: Array, keys: list[Any]) -> Array:
        """Where the step numbers begin again. A final observation may repeat the last one."""
        restarts: Array = (distances <= 0) & ~rows.is_final[1:]
        if "episode" in self._roles and restarts.any():
            row = int(np.argmax(restarts))
            raise FormatError(
                f"Episode {keys[rows.episodes[row]]!r} has step "
                f"{rows.steps[row] + (self._origin or 0):g} twice. Remove one; or if each file is "
                "a run of its own, import them one by one."
            )
        if restarts.any() and (rows.steps[1:][restarts] > np.nanmin(rows.steps) + 1).any():
            raise FormatError(
                "The rows are out of order, and no column tells episodes apart. Map one with "
                f"{how_to_map('episode')}."
            )
        if len(np.unique(distances[distances > 0])) > 1:
            self._note(
                "Step numbers have gaps. The rows around a gap were taken to follow each other."
            )
        return restarts

    def _check_final_rows(self, rows: _Rows, keys: list[Any]) -> None:
        """Anywhere else, such a row could be a reset's, or a step's that has lost its action."""
        goes_on = np.diff(rows.episodes) == 0
        is_in_place = np.append(False, goes_on & ~rows.is_final[:-1] & ~(np.diff(rows.steps) < 0))
        if "episode" in self._roles:
            is_in_place[:-1] &= ~goes_on
        if len(misplaced := np.flatnonzero(rows.is_final & ~is_in_place)):
            key = keys[rows.episodes[misplaced[0]]]
            row = f"Row {misplaced[0] + 1:,}" if key is None else f"A row of episode {key!r}"
            raise FormatError(
                f"{row} has no action, but does not follow its episode's last step. If it is the "
                "final observation, put it there, with the next step number or none. If it is the "
                "first, move the actions, rewards and flags up by one row. If the log holds "
                "several runs, import them one by one."
            )


def _offsets(numbers: Array, origin: int) -> Array:
    signed = numbers.view(np.int64) if numbers.dtype == np.uint64 else numbers
    start = np.array(origin).astype(signed.dtype) if origin else 0
    return np.asarray(signed - start, np.float64)


def _key(text: str) -> int | str:
    """An episode's name. A spreadsheet may have saved 7 as 7.0."""
    whole, _, fraction = text.replace(",", ".").partition(".")
    return int(whole) if whole.isdecimal() and len(whole) < 30 and not fraction.strip("0") else text
