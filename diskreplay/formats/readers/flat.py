"""Arrays with a row for each step: which rows follow one another, and where episodes end."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from diskreplay import _nested
from diskreplay._arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import blocks, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS, KEY_ROLES, how_to_map
from diskreplay.formats.columns import Columns, last_row_flag
from diskreplay.formats.flattening import flattened
from diskreplay.formats.readers import roles, timeline

_USUAL_TIME_LIMIT = 1000
_LIMIT = "If the environment has a step limit, pass max_episode_steps= or --max-episode-steps."


class Rows:
    """Finds the episodes, or raises where they are in doubt.

    A group is rows that the source has set apart, as one or more whole episodes.
    Its arrays have an entry for each row, in `_order`, in which each environment's lie together.
    """

    def __init__(
        self,
        columns: Columns,
        count: int,
        where: str,
        assembler: Assembler,
        envs: Any = None,
        *,
        is_group: bool = False,
    ) -> None:
        self._is_group = is_group
        self._where, self._assembler, self._choices = where, assembler, assembler.choices
        ends, starts = (columns.pop(name, None) for name in ("episode_ends", "episode_starts"))
        if ends is None and starts is None:
            ends = _ends_by_lengths(columns, count, where)
        for name in columns.keys() & FLAGS:  # A single flag is that of the last row.
            if getattr(flag := columns[name], "shape", None) in ((), (1,)):
                columns[name] = last_row_flag(count, bool(flag[:][0] if flag.shape else flag[()]))
        self._columns = columns = assembler.rows_only(columns, count)
        blocks.row_count(columns, where)
        (_, ids), (step_name, steps), (_, own_envs) = map(self._key, KEY_ROLES)
        self._envs = envs = own_envs if envs is None and ends is None else envs
        keys = [k for k in (ids if self._choices.gaps == "join" else None, envs) if k is not None]
        self._order: Any = np.lexsort(keys) if keys else slice(None)
        self.is_reordered = bool(keys)
        self._terminal, self._timeout = (self._flag(name, count) for name in FLAGS)
        # Besides flags: what finishes an episode, and what breaks it off unfinished.
        self._finishes, self._breaks = np.zeros((2, count), bool)
        if envs is not None:
            self._breaks = _is_last_of_run(envs[self._order])
        if ends is not None:
            self._finishes = _marks(ends, 1, count, where)[self._order]
        elif starts is not None:
            self._finishes = np.roll(_marks(starts, 0, count, where)[self._order], -1)
            self._finishes &= ~self._breaks
        others = {n: v[self._order] for n, v in self._changing(timeline.HINTS) if n != step_name}
        marked, doubts = timeline.hints(others, ~self.is_last()[:-1])
        self._finishes[:-1] |= marked & ~self._breaks[:-1]
        self._is_marked = marked.any() or any(k is not None for k in (ends, starts, ids, steps))
        ids, steps = (None if key is None else key[self._order] for key in (ids, steps))
        self._cut_by_keys(ids, steps, step_name)
        if {"obs", "next_obs"} <= columns.keys() and self._choices.gaps != "join":
            self._cut_at_jumps()
        for reason, doubtful in doubts.items():
            self._breaks |= self._settle(reason, np.append(doubtful, False) & ~self._breaks)
        has_flags = not columns.keys().isdisjoint(FLAGS) or self._choices.max_episode_steps
        if ends is None and envs is None:
            # The last episode is unfinished only where flags end all the others.
            self._finishes[-1:] = (
                is_group or not has_flags or (self._finishes & ~self._flags()).any()
            )

    def is_last(self, *, at_flags: bool = True) -> Any:
        """Whether each row ends an episode."""
        return self._finishes | self._breaks | (self._flags() & at_flags)

    def read(self, meta: Mapping[str, Any], *, is_d4rl: bool = False) -> None:
        """`meta` is for a group's episodes, or for one that is all the rows."""
        self._assembler.note_if_no_final_obs(self._columns)
        meta = meta if self._is_group or (self._finishes.sum() == 1 and self._finishes[-1]) else {}
        is_left_out = self._check_terminals(is_d4rl=is_d4rl)
        if limit := self._choices.max_episode_steps:
            self._cut_at_limit(limit)
        if not (self.is_reordered or (self._breaks | is_left_out).any()):
            stops = np.flatnonzero(self._finishes) + 1
            self._assembler.flat(self._columns, self._where, stops, itertools.repeat(meta))
            return
        is_last, start = self.is_last(), 0
        numbers, is_finished, is_kept = map(
            self._in_file_order, (is_last.cumsum() - is_last, self._finishes, ~is_left_out)
        )
        for block in blocks.of(self._columns, self._where):
            rows = start + np.flatnonzero(is_kept[start : start + blocks.length(block)])
            envs = [None] * len(rows) if self._envs is None else self._envs[rows].tolist()
            keys = list(zip(envs, numbers[rows].tolist(), itertools.repeat(self._where)))
            steps = _nested.rows_of(block, rows - start)
            self._assembler.keyed(
                steps, keys, lambda k: meta if k[0] is None else {**meta, "env": k[0]}
            )
            for key in itertools.compress(keys, is_finished[rows]):
                self._assembler.finish(key)
            start += blocks.length(block)

    def _key(self, role: str) -> tuple[str, Any]:
        """The array that is mapped to a role, or else one that fits, with its usual name."""
        leaves = flattened(self._columns)
        if (leaf := self._assembler.naming.key(role, leaves, self._where)) is not None:
            if leaf.shape[1:] not in ((), (1,)):
                raise FormatError(f"{role!r} needs one value a row, got the shape {leaf.shape}.")
            return "", _values(role, leaf) if len(leaf) else None
        found = self._changing(rf"(infos?\.)?({roles.USUAL[role]})((?<!t)s)?")
        return next((each for each in found if role != "step" or _counts_time(*each)), ("", None))

    def _changing(self, pattern: str) -> Iterator[tuple[str, Array]]:
        """The arrays with such a name that have one value a row, and not always the same."""
        for name, leaf in flattened(self._columns).items():
            if roles.is_like(pattern, name) and leaf.shape[1:] in ((), (1,)):
                values = _values(name, leaf)
                if (values != values[:1]).any():
                    yield name, values

    def _flag(self, name: str, count: int) -> Any:
        leaf = self._columns.get(name, np.zeros(count, bool))
        return blocks.flags(name, sizes.whole(name, leaf))[self._order]

    def _flags(self) -> Any:
        return self._terminal | self._timeout

    def _cut_by_keys(self, ids: Array | None, steps: Array | None, step_name: str) -> None:
        goes_on = np.append(~self._breaks[:-1], False)[: len(self._breaks)]
        are_numbers, before_first = True, np.zeros_like(goes_on)
        if steps is not None:
            are_numbers = not step_name or timeline.is_step_number(step_name, steps)
            is_first = timeline.is_start(steps, are_numbers, self._choices.gaps)
            before_first = goes_on & np.roll(is_first, -1)
        if ids is not None:
            lasts = _is_last_of_run(ids) | self._breaks
            runs = list(zip(self._breaks[::-1].cumsum()[::-1][lasts], ids[lasts], strict=True))
            # An id may come again if its steps begin anew each time.
            if len(set(runs)) < len(runs) and not before_first[lasts & goes_on].all():
                self._settle("episodes' ids come again, and one changes", lasts & goes_on)
            self._finishes |= lasts & goes_on
        if steps is not None:
            rises = np.append(np.diff(steps if steps.dtype.kind == "f" else steps.astype(int)), 0)
            # A first step may follow another, unless later steps repeat too.
            has_repeats = (goes_on & ~self._finishes & (rises == 0) & ~before_first).any()
            self._finishes |= before_first & ((rises < 0) | ~has_repeats)
            goes_on &= ~(self._finishes | self._flags())
            if rises[goes_on].any():
                doubtful = goes_on & ((rises <= 0) | timeline.skips(rises, goes_on, are_numbers))
                self._breaks |= self._settle("the step skips, repeats or goes back", doubtful)

    def _settle(self, reason: str, doubtful: Array) -> Any:
        """Of the rows that may not have led to the following one, those that end an episode."""
        doubtful = doubtful & ~(self._finishes | self._flags())
        if doubtful.any() and self._choices.gaps is None:
            raise FormatError(
                f"In {self._where}, {reason} after row {self._in_file_order(doubtful).argmax():,}. "
                "If an episode ends at such places, pass gaps='split' or --gaps split; if its rows "
                "do follow each other, gaps='join' or --gaps join; and if environments take turns, "
                f"{how_to_map('env')}."
            )
        return doubtful & (self._choices.gaps == "split")

    def _cut_at_jumps(self) -> None:
        """Where ids or steps tell the episodes, or most rows jump, a jump is only a doubt."""
        pair = {name: self._columns[name] for name in ("obs", "next_obs")}
        sums = [_checksums(**block) for block in blocks.of(pair, self._where)]
        obs, following = np.hstack([np.zeros((2, 0), np.uint32), *sums])[:, self._order]
        is_inside = ~self.is_last()[:-1]
        jumps = np.append((obs[1:] != following[:-1]) & is_inside, False)[: len(obs)]
        is_only_sign = not (self._flags().any() or self._is_group)
        if self._is_marked or not (is_only_sign or timeline.are_resets(jumps, is_inside)):
            self._breaks |= self._settle(timeline.JUMP, jumps)
        elif jumps.any():
            self._assembler.note(f"An episode ends where {timeline.JUMP}.")
            self._finishes |= jumps
        self._is_marked = True

    def _check_terminals(self, *, is_d4rl: bool) -> Any:
        """Raises where they leave the episodes in doubt. Returns which rows are left out."""
        choices, terminals, count = self._choices, self._terminal.sum(), len(self._terminal)
        is_repeat = self._terminal.copy()
        is_repeat[1:] &= (self._terminal & ~(self._timeout | self._finishes | self._breaks))[:-1]
        is_repeat[:1] = False
        are_goals = 3 * (repeats := is_repeat.sum()) >= max(terminals, 4) and terminals < count
        if are_goals and choices.ignore_terminals is None and (is_d4rl or self._timeout.any()):
            raise FormatError(
                f"In {self._where}, {repeats:,} of {terminals:,} terminals follow another, as in "
                "AntMaze, where every row near the goal has one. To leave those rows out, pass "
                "ignore_terminals=True or --ignore-terminals. To keep each as an episode of one "
                "step, as D4RL's loader does, pass ignore_terminals=False or --no-ignore-terminals."
            )
        if choices.ignore_terminals:
            self._assembler.note(
                f"{repeats:,} rows that repeat a terminal were left out. If terminals end no "
                "episode at all, drop them instead."
            )
        is_told = self._is_marked or self._finishes.any() or choices.max_episode_steps
        if not (is_told or choices.gaps) and self._columns.keys() & FLAGS == {"terminateds"}:
            if not terminals and count > (1 if is_d4rl else _USUAL_TIME_LIMIT):
                raise FormatError(
                    f"{self._where} has no timeouts, and no terminal in {count:,} rows. {_LIMIT} "
                    "If it was never reset, pass gaps='join' or --gaps join."
                )
            if is_d4rl:
                self._assembler.note(f"There are no timeouts, so only terminals cut. {_LIMIT}")
        return is_repeat & bool(choices.ignore_terminals)

    def _cut_at_limit(self, limit: int) -> None:
        terminal = self._terminal & (not self._choices.ignore_terminals)
        for start, stop in blocks.pieces(terminal | self._timeout | self._finishes | self._breaks):
            self._timeout[start + limit - 1 : stop : limit] = True
        flags = map(self._in_file_order, (self._terminal, self._timeout & ~self._terminal))
        self._columns |= dict(zip(FLAGS, flags, strict=True))

    def _in_file_order(self, values: Array) -> Array:
        (restored := np.empty_like(values))[self._order] = values
        return restored


def _ends_by_lengths(columns: Columns, count: int, where: str) -> Array | None:
    """From an array of the episodes' lengths, if there is one."""
    for name, leaf in columns.items():
        if roles.is_like(roles.LIKE_LENGTH, name) and len(getattr(leaf, "shape", ())) == 1:
            if (stops := sizes.whole(name, leaf).cumsum())[-1:].tolist() == [count]:
                return stops
            if 1 < len(stops) < count and columns.keys().isdisjoint(FLAGS):
                raise FormatError(
                    f"In {where}, {name!r} adds up to {stops[-1]}, but there are {count:,} rows. "
                    "Correct it, or leave it out with drop= or --drop."
                )
    return None


def _values(name: str, leaf: Any) -> Array:
    values = sizes.whole(name, leaf).reshape(-1)
    return values.astype(str) if values.dtype.kind in "OS" else values


def _counts_time(name: str, values: Array) -> bool:
    """What is no step number may as well be a temperature. A clock is lowest where it begins."""
    if values.dtype.kind not in "iuf":
        return False
    return timeline.is_step_number(name, values) or values.min() in (0, values[0])


def _is_last_of_run(values: Array) -> Array:
    return np.append(values[1:] != values[:-1], True)[: len(values)]


def _checksums(obs: Any, next_obs: Any) -> Any:
    """One for each row of both, so that rows far apart can be compared."""
    sums: Any = np.zeros((2, blocks.length(obs)), np.uint32)
    ours, theirs = flattened({"": obs}), flattened({"": next_obs})
    for pair in ((ours[path], theirs[path]) for path in ours.keys() & theirs.keys()):
        if pair[0].shape != pair[1].shape:  # Image files may be padded to other lengths.
            continue
        both = np.stack(pair).reshape(sums.size, -1)
        if both.dtype.kind == "f":  # Equal numbers get equal bytes.
            both = np.where(np.isnan(both), np.nan, both + 0)
        rows: Any = (repr(r.tolist()).encode() for r in both) if both.dtype.kind in "OT" else both
        sums = 31 * sums + np.fromiter(map(zlib.crc32, rows), np.uint32).reshape(2, -1)
    return sums


def _marks(leaf: Any, shift: int, count: int, where: str) -> Any:
    """A flag for each row, from such flags or from rows' numbers that are `shift` too high."""
    marks = sizes.whole("The episodes' ends", leaf).reshape(-1)
    if len(marks) == count and np.isin(marks, (0, 1)).all():
        return marks != 0
    blocks.check_stops(marks, count, where)
    return np.isin(np.arange(shift, count + shift), marks)
