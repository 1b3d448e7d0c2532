"""Arrays with a row for each step: which rows follow one another, and where episodes end."""

import itertools
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from diskreplay._util import nested
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import blocks, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS, KEY_ROLES, NESTED_ROLES
from diskreplay.formats.columns import DONE_NAMES, Columns, last_row_flag
from diskreplay.formats.flattening import flattened, top_of
from diskreplay.formats.readers import boundaries, roles
from diskreplay.formats.readers.boundaries import changes, precedes_first_step

# No task of D4RL has a longer one.
USUAL_TIME_LIMIT = 1000


class FlatRows:
    """Finds the episodes in `count` rows, or raises where they are in doubt.

    A *group* is rows that the source has set apart, as one or more whole episodes.
    The attributes have an entry for each row, in `_order`, where an environment's lie together.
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
        self._is_group, self._count = is_group, count
        self._where, self._assembler, self._choices = where, assembler, assembler.choices
        ends, starts = (columns.pop(name, None) for name in ("episode_ends", "episode_starts"))
        by_lengths = None
        if ends is None and starts is None:
            by_lengths = _ends_by_lengths(columns, count, where)
        for name in columns.keys() & FLAGS:  # A single flag is that of the last row.
            if getattr(flag := columns[name], "shape", None) in ((), (1,)):
                columns[name] = last_row_flag(count, bool(flag[:][0] if flag.shape else flag[()]))
        self._columns = columns = assembler.rows_only(columns, count)
        blocks.row_count(columns, where)
        (_, ids), (step_name, steps), (_, env_column) = map(self._key, KEY_ROLES)
        # Lengths tell no ends where environments take turns.
        if by_lengths is not None and (
            env_column is None or np.isin(np.flatnonzero(changes(env_column)) + 1, by_lengths).all()
        ):
            ends = by_lengths
        self._envs = envs = env_column if envs is None and ends is None else envs
        keys = [k for k in (ids if self._choices.gaps == "join" else None, envs) if k is not None]
        self._order: Any = np.lexsort(keys) if keys else slice(None)
        self.is_reordered = bool(keys)
        self._terminal, self._timeout = map(self._flag, FLAGS)
        # Besides flags: the rows that finish an episode, and those that break one off unfinished.
        self._finishes, self._breaks = np.zeros((2, count), bool)
        if envs is not None:
            self._breaks = changes(envs[self._order])
        if ends is not None:
            self._finishes = _marks(ends, 1, count, where)[self._order]
        elif starts is not None:
            self._finishes = np.roll(_marks(starts, 0, count, where)[self._order], -1)
            self._finishes &= ~self._breaks
        has_ids = any(each is not None for each in (ends, starts, ids))
        self._shows_resets = has_ids or steps is not None or "next_obs" in columns
        ids, steps = (None if key is None else key[self._order] for key in (ids, steps))
        self._cut(ids, step_name, steps, has_ids=has_ids)
        has_flags = not columns.keys().isdisjoint(FLAGS) or self._choices.max_episode_steps
        if ends is None and envs is None:
            # The last episode is unfinished only where flags end all the others.
            has_unflagged_end = (self._finishes & ~self._flags()).any()
            self._finishes[-1:] = is_group or not has_flags or has_unflagged_end

    def is_last(self, *, at_flags: bool = True) -> Any:
        """Whether each row ends an episode."""
        return self._finishes | self._breaks | (self._flags() & at_flags)

    def read(self, meta: Mapping[str, Any], source_names: Collection[str] = ()) -> None:
        """Add the episodes. `meta` is for a group's episodes, or for one that is all the rows.

        `source_names` are the arrays' own names, which tell what their flags mean.
        """
        self._assembler.note_if_no_final_obs(self._columns)
        meta = meta if self._is_group or (self._finishes.sum() == 1 and self._finishes[-1]) else {}
        is_left_out = self._repeated_terminals(is_d4rl="terminals" in source_names)
        self._refuse_hidden_resets(source_names)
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
            steps = nested.rows_of(block, rows - start)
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
        fitting = (pair for pair in found if role != "step" or boundaries.counts_time(*pair))
        return next(fitting, ("", None))

    def _changing(self, pattern: str) -> Iterator[tuple[str, Array]]:
        """The arrays with such a name that have one value a row, and not always the same."""
        for name, leaf in flattened(self._columns).items():
            is_plain = top_of(name) not in NESTED_ROLES and leaf.shape[1:] in ((), (1,))
            if is_plain and roles.is_like(pattern, name):
                values = _values(name, leaf)
                if (values != values[:1]).any():
                    yield name, values

    def _flag(self, name: str) -> Any:
        leaf = self._columns.get(name, np.zeros(self._count, bool))
        return blocks.flags(name, sizes.whole(name, leaf))[self._order]

    def _flags(self) -> Any:
        return self._terminal | self._timeout

    def _cut(
        self, ids: Array | None, step_name: str, steps: Array | None, *, has_ids: bool
    ) -> None:
        are_step_numbers = steps is not None and (
            not step_name or boundaries.is_step_number(step_name, steps)
        )
        if ids is not None:
            self._cut_by_ids(ids, steps, are_step_numbers=are_step_numbers)
        is_last = self.is_last()
        is_last[-1:] = True
        jumps, matches = self._compare_observations()
        hints = self._changing(boundaries.HINT_NAMES)
        evidence = boundaries.Evidence(
            is_last,
            precedes_final=np.zeros(self._count, bool),
            has_ids=has_ids,
            has_flags=self._flags().any() or self._is_group,
            steps=steps,
            are_step_numbers=are_step_numbers,
            hints={name: values[self._order] for name, values in hints if name != step_name},
            jumps=jumps,
            matches=matches,
            doubts={},
        )
        ends, splits = boundaries.find(evidence, self._assembler, self._locate)
        self._finishes |= ends
        self._breaks |= splits

    def _cut_by_ids(self, ids: Array, steps: Array | None, *, are_step_numbers: bool) -> None:
        """An id may come again if flags end its episodes, or if its steps begin anew each time."""
        ends_run, envs = changes(ids) | self._breaks, self._breaks.cumsum() - self._breaks
        runs = list(zip(envs[ends_run], ids[ends_run], strict=True))
        ends = ends_run & ~self._breaks
        ends[-1:] = False
        doubtful = ends & ~self.is_last()
        restarts = steps is not None and precedes_first_step(steps, are_step_numbers)[ends].all()
        if len(set(runs)) < len(runs) and doubtful.any() and not (restarts or self._choices.gaps):
            raise boundaries.doubt_error("episodes' ids come again", self._locate(doubtful))
        self._finishes |= ends

    def _locate(self, marked: Array) -> str:
        return f"in {self._where} after row {self._in_file_order(marked).argmax():,}"

    def _compare_observations(self) -> tuple[Array, Array]:
        """The rows whose `next_obs` is not the next row's `obs`, and those where it is."""
        if not {"obs", "next_obs"} <= self._columns.keys() or self._choices.gaps == "join":
            return np.zeros(self._count, bool), np.zeros(self._count, bool)
        pair = {name: self._columns[name] for name in ("obs", "next_obs")}
        checksums = [_checksums(**block) for block in blocks.of(pair, self._where)]
        obs, next_obs = np.hstack([np.zeros((2, 0), np.uint32), *checksums])[:, self._order]
        jumps = np.roll(obs, -1) != next_obs
        return jumps, ~jumps & (next_obs != 0)  # 0 is for rows in which nothing can be compared.

    def _repeated_terminals(self, *, is_d4rl: bool) -> Any:
        """The rows that `ignore_terminals` leaves out. Raises if the user has to choose."""
        ignores, terminals = self._choices.ignore_terminals, self._terminal.sum()
        goes_on = ~(self._timeout | self._finishes | self._breaks)
        is_repeat = self._terminal & np.append(False, self._terminal & goes_on)[:-1]
        repeats = is_repeat.sum()
        are_goals = 3 * repeats >= max(terminals, 4) and terminals < self._count
        if are_goals and ignores is None and (is_d4rl or self._timeout.any()):
            raise FormatError(
                f"In {self._where}, {repeats:,} of {terminals:,} terminals follow another, as in "
                "AntMaze, where every row near the goal has one. To leave those rows out, pass "
                "ignore_terminals=True or --ignore-terminals. To keep each as an episode of one "
                "step, as D4RL's loader does, pass ignore_terminals=False or --no-ignore-terminals."
            )
        if ignores:
            self._assembler.note(
                f"{repeats:,} rows that repeat a terminal were left out. If terminals end no "
                "episode at all, drop them instead."
            )
        return is_repeat & bool(ignores)

    def _refuse_hidden_resets(self, source_names: Collection[str]) -> None:
        """Where only terminals end episodes, raise if a time limit seems to have ended others."""
        is_settled = self._choices.max_episode_steps or self._choices.gaps == "join"
        is_shown = self._shows_resets or self._finishes.any()
        if is_settled or is_shown or self._columns.keys() & FLAGS != {"terminateds"}:
            return
        longest = max(stop - start for start, stop in blocks.pieces(self.is_last()))
        obs, resets = self._columns.get("obs"), np.zeros(0, bool)
        # A flag called `done` marks time limits too. Games that show frames have long episodes.
        may_lack_limits = boundaries.is_vector(obs) and set(DONE_NAMES).isdisjoint(source_names)
        is_d4rl, has_terminal = "terminals" in source_names, self._terminal.any()
        if has_terminal:
            is_too_long = longest > USUAL_TIME_LIMIT and (is_d4rl or may_lack_limits)
        else:
            is_too_long = longest > (1 if is_d4rl else USUAL_TIME_LIMIT)
        if may_lack_limits and not self.is_reordered:
            resets = boundaries.hidden_resets(obs, self.is_last())
        if is_too_long or resets.any():
            reason = f"no terminal in {longest:,} rows"
            if resets.any():
                reason = f"`obs` leaps as at a reset after row {resets.argmax():,}"
            raise FormatError(
                f"{self._where} has no timeouts, and {reason}. If the environment has a step "
                "limit, pass max_episode_steps= or --max-episode-steps. If only terminals reset "
                "it, pass gaps='join' or --gaps join."
            )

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


def _checksums(obs: Any, next_obs: Any) -> Any:
    """One for each row of both, so that rows far apart can be compared."""
    sums: Any = np.zeros((2, blocks.length(obs)), np.uint32)
    ours, theirs = flattened({"": obs}), flattened({"": next_obs})
    for pair in ((ours[path], theirs[path]) for path in ours.keys() & theirs.keys()):
        if pair[0].shape != pair[1].shape:  # Image files may be padded to other lengths.
            continue
        are_floats = all(leaf.dtype.kind == "f" for leaf in pair)
        narrowest = min((leaf.dtype for leaf in pair), key=lambda dtype: dtype.itemsize)
        both = np.stack(pair, dtype=narrowest if are_floats else None).reshape(sums.size, -1)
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
