"""Named arrays of no particular tool, from `.npz`, HDF5 or Zarr: where do their episodes end?"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from diskreplay import _nested
from diskreplay._arrays import NO_INDEXES, Array
from diskreplay.errors import FormatError, UsageError
from diskreplay.formats import blocks, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS, TIME
from diskreplay.formats.columns import (
    DONE_NAMES,
    EPISODE_NAMES,
    STATE_NAMES,
    USUAL_NAMES,
    Columns,
    rows_between,
)
from diskreplay.formats.flattening import top_of
from diskreplay.formats.readers import batched, dreamer


def read(
    leaves: dict[str, Any],
    where: str,
    assembler: Assembler,
    meta: Mapping[str, Any],
    *,
    is_one_of_many: bool,
) -> None:
    """`meta` is for an episode that is all of these arrays. One of many groups ends its last."""
    if "step_type" in leaves and dreamer.has_moments(leaves, assembler):
        dreamer.read_with_dummy_rows(leaves, where, assembler, meta)
        return
    stops = stated_stops(leaves, where, assembler)
    columns = named(leaves, where, assembler, *(("obs", "actions") if stops is None else ()))
    if (axes := batched.axes_of(columns, where, assembler, has_stops=stops is not None)) != TIME:
        batched.read(columns, axes, where, assembler, meta if is_one_of_many else {})
        return
    count = blocks.length(next(_nested.leaves(columns.get("actions", columns))))
    if blocks.length(columns.get("obs", ())) == count + 1:
        obs = {"obs": columns.pop("obs")}
        ends = stops
        if ends is None:
            ends = _implied_stops(dict(columns), count, where, assembler, is_one_of_many=True)
        has_inner_flags = not is_one_of_many and np.logical_or(*_flags(columns, count))[:-1].any()
        if not (
            assembler.choices.max_episode_steps or has_inner_flags or (ends % max(count, 1)).any()
        ):
            assembler.episode(obs | assembler.rows_only(columns, count), meta, where)
            return
        # What follows an episode's last row is the next one's first.
        assembler.note("The last row of `obs` belongs to no step, and was left out.")
        columns = rows_between(obs, 0, count) | columns
    if stops is None:
        stops = _implied_stops(columns, count, where, assembler, is_one_of_many=is_one_of_many)
    if is_one_of_many:
        stops = np.append(stops, count)
    metas = itertools.repeat(meta) if stops[:1].tolist() == [count] else ()
    read_flat(columns, count, where, assembler, stops, metas)


def named(leaves: Mapping[str, Any], where: str, assembler: Assembler, *needs: str) -> Columns:
    """By any of the names that people give these arrays."""
    has_obs = any(USUAL_NAMES.get(top, top) == "obs" for top in map(top_of, leaves))
    usual = USUAL_NAMES if has_obs else USUAL_NAMES | STATE_NAMES
    columns = assembler.naming.columns(leaves, usual, where, *needs)
    sources = {path: name for name, path in assembler.naming.paths(leaves, usual, where).items()}
    # `done` marks any end. With one of the two flags, it tells the other.
    if sources.get("terminateds", "").endswith(DONE_NAMES) and "truncateds" in sources:
        done, known, other = "terminateds", "truncateds", "terminateds"
    else:
        done, known, other = next(filter(sources.get, DONE_NAMES), ""), "terminateds", "truncateds"
        done = "" if "truncateds" in sources or "terminateds" not in sources else done
    if done:
        ends, others = (sizes.whole(name, columns[name]) for name in (done, known))
        if ends.size == others.size:
            assembler.note(f"`{other}` is {sources[done]!r} where {sources[known]!r} is not set.")
            columns[other] = ends * (others.reshape(ends.shape) == 0)
    return columns


def stated_stops(leaves: dict[str, Any], where: str, assembler: Assembler) -> Array | None:
    """The row after each episode, by the arrays that the user mapped, or by `episode_ends`."""
    episodes, steps = (assembler.naming.key(role, leaves, where) for role in ("episode", "step"))
    if assembler.choices.axes not in (None, TIME):
        return None
    stops = None if episodes is None else _stops_by_ids(episodes, where)
    if steps is not None:
        numbers = _one_a_row(steps, where)
        falls = np.append(np.flatnonzero(numbers[1:] <= numbers[:-1]) + 1, len(numbers))
        if stops is not None and not np.isin(falls, stops).all():
            raise _out_of_order(where)
        stops = falls if stops is None else stops
    if stops is None and "episode_ends" in leaves:
        return _rows_marked(sizes.pop_whole(leaves, "episode_ends"), 1)
    return stops


def read_flat(
    columns: Columns,
    count: int,
    where: str,
    assembler: Assembler,
    stops: Array | None,
    metas: Iterable[Any],
) -> None:
    """Episodes one after another, cut as the user has chosen."""
    assembler.note_if_no_final_obs(columns)
    columns, choices = assembler.rows_only(columns, count), assembler.choices
    stops = NO_INDEXES if stops is None else np.asarray(stops, np.int64)
    if choices.ignore_terminals or choices.max_episode_steps:
        columns = _with_chosen_ends(columns, count, stops, assembler)
    assembler.flat(columns, where, stops, metas)


def _with_chosen_ends(columns: Columns, count: int, stops: Array, assembler: Assembler) -> Columns:
    choices, columns = assembler.choices, dict(columns)
    terminal, timeout = _flags(columns, count)
    is_last = timeout.copy() if choices.ignore_terminals else timeout | terminal
    is_last[stops[(stops > 0) & (stops <= count)] - 1] = True
    if limit := choices.max_episode_steps:
        for start, stop in blocks.pieces(is_last):
            timeout[start + limit - 1 : stop : limit] = True
        timeout &= ~(is_last & terminal) | choices.ignore_terminals
    elif not is_last.any():
        raise UsageError(
            "Without its terminals, nothing would end the source's episodes. Also pass "
            "max_episode_steps= or --max-episode-steps."
        )
    if choices.ignore_terminals:
        assembler.note("Only an episode's last terminal is in `terminateds`; `terminals` has all.")
        columns["source_terminateds" if "terminals" in columns else "terminals"] = terminal
    return columns | {"terminateds": terminal & (is_last | timeout), "truncateds": timeout}


def _flags(columns: Columns, count: int) -> list[Array]:
    """Both flags. One that has no row for each step counts as not there."""
    return [
        blocks.flags(name, sizes.whole(name, columns[name]))
        if blocks.length(columns.get(name, ())) == count > 0
        else np.zeros(count, bool)
        for name in FLAGS
    ]


def _implied_stops(
    columns: Columns, count: int, where: str, assembler: Assembler, *, is_one_of_many: bool
) -> Array:
    if "episode_starts" in columns:
        return np.append(_rows_marked(sizes.pop_whole(columns, "episode_starts"), 0), count)
    has_flags = not columns.keys().isdisjoint(FLAGS)
    for name in EPISODE_NAMES:
        if getattr(columns.get(name), "shape", ()) in ((count,), (count, 1)):
            ids = _one_a_row(columns[name], where)
            if has_flags and np.logical_or(*_flags(columns, count))[:-1][ids[1:] != ids[:-1]].all():
                break
            assembler.note(f"An episode ends where {name!r} changes.")
            return _stops_by_ids(columns[name], where)
    if has_flags or is_one_of_many or assembler.choices.max_episode_steps:
        return NO_INDEXES
    assembler.note(
        "There are no flags: episodes end with their file, or where next_obs is not the next obs."
    )
    return _jumps(columns, where) if "next_obs" in columns else np.array([count])


def _stops_by_ids(leaf: Any, where: str) -> Array:
    ids = _one_a_row(leaf, where)
    stops = np.append(np.flatnonzero(ids[1:] != ids[:-1]) + 1, len(ids))
    if len(ids) and len(np.unique(ids[stops - 1])) < len(stops):
        raise _out_of_order(where)
    return stops


def _out_of_order(where: str) -> FormatError:
    return FormatError(
        f"In {where}, the rows of an episode do not lie together and in order. Sort them, or save "
        "them as a Parquet or CSV log, whose rows may come in any order."
    )


def _rows_marked(marks: Array, shift: int) -> Array:
    """Numbers of rows; or a flag for each row, which stands for its number plus `shift`."""
    is_flag = marks.dtype == bool or (len(marks) > 2 and np.isin(marks, (0, 1)).all())
    return np.flatnonzero(marks) + shift if is_flag else marks.reshape(-1)


def _one_a_row(leaf: Any, where: str) -> Array:
    if not leaf.shape or leaf.shape[1:] not in ((), (1,)):
        raise FormatError(
            f"In {where}, 'episode' and 'step' need one value a row, got the shape {leaf.shape}."
        )
    return sizes.whole("episode", leaf).reshape(-1)


def _jumps(columns: Columns, where: str) -> Array:
    count, stops, start = blocks.length(columns["obs"]), [], 1
    pairs = {
        "obs": rows_between(columns["obs"], 1, count),
        "next_obs": rows_between(columns["next_obs"], 0, count - 1),
    }
    for block in blocks.of(pairs, where):
        differs = _nested.mapped(
            lambda after, led_to: (after != led_to).reshape(len(after), -1).any(axis=1),
            block["obs"],
            block["next_obs"],
        )
        stops.append(start + np.flatnonzero(np.any(list(_nested.leaves(differs)), axis=0)))
        start += blocks.length(block)
    return np.concatenate([*stops, [count]])
