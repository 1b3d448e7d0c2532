"""Named arrays of no particular tool, from `.npz`, HDF5 or Zarr: where do their episodes end?"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from diskreplay._util import nested
from diskreplay.errors import FormatError
from diskreplay.formats import blocks, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS, KEY_ROLES, TIME, how_to_map
from diskreplay.formats.columns import (
    DONE_NAMES,
    STATE_NAMES,
    USUAL_NAMES,
    Columns,
    inverted,
    our_names,
    rows_between,
)
from diskreplay.formats.flattening import flattened
from diskreplay.formats.readers import batched, dreamer, flat, roles

# As in TD3's replay buffer.
_INVERTED_FLAG = r"not_(dones?|terminals?)"
# Such as `states_0` and `episode_0/states`.
_NUMBERED = (r"(?P<name>.+?)[_/]?(?P<number>\d+)", r"[a-z_]*(?P<number>\d+)[_/](?P<name>.+)")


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
    if not is_one_of_many and (episodes := _by_numbers(leaves, where, assembler)):
        for number, own in sorted(episodes.items()):
            place = f"episode {number} of {where}"
            read(own, place, assembler, {**meta, "number": number}, is_one_of_many=True)
        return
    has_stops = "episode_ends" in leaves or bool(assembler.choices.mapping.keys() & KEY_ROLES)
    columns = named(leaves, where, assembler, *(() if has_stops else ("obs", "actions")))
    if (axes := batched.axes_of(columns, where, assembler, has_stops=has_stops)) != TIME:
        batched.read(columns, axes, where, assembler, meta if is_one_of_many else {})
        return
    steps = columns.get("actions", {n: c for n, c in columns.items() if n != "episode_ends"})
    count = blocks.length(next(nested.leaves(steps)))
    if blocks.length(obs := columns.get("obs", ())) == count + 1:
        columns["obs"] = rows_between(obs, 0, count)
    rows = flat.FlatRows(columns, count, where, assembler, is_group=is_one_of_many)
    if blocks.length(obs) == count + 1:
        has_cuts = rows.is_last(at_flags=not is_one_of_many)[:-1].any()
        if limit := assembler.choices.max_episode_steps:
            has_cuts |= count > limit or not assembler.done_flags.is_watching
        if not has_cuts:
            assembler.episode(assembler.rows_only(columns, count) | {"obs": obs}, meta, where)
            return
        # What follows an episode's last row is the next one's first.
        assembler.note("The last row of `obs` belongs to no step, and was left out.")
    rows.read(meta, leaves.keys())


def named(
    leaves: Mapping[str, Any],
    where: str,
    assembler: Assembler,
    *needs: str,
    usual: Mapping[str, str] | None = None,
) -> Columns:
    """By `usual`, or else by any of the names that people give these arrays."""
    if usual is None:
        usual = USUAL_NAMES if "obs" in our_names(leaves) else USUAL_NAMES | STATE_NAMES
    columns = assembler.naming.columns(leaves, usual, where, *needs)
    sources = {path: name for name, path in assembler.naming.paths(leaves, usual, where).items()}
    for path, leaf in flattened(columns).items():
        if "truncateds" not in columns and roles.is_like(roles.USUAL["truncateds"], path):
            columns["truncateds"], sources["truncateds"] = leaf, path
        if "terminateds" not in columns and leaf.shape and re.fullmatch(_INVERTED_FLAG, path):
            columns["terminateds"] = inverted("terminateds", leaf)
            sources["terminateds"] = f"!{path}"
    # `done` marks any end. With one of the two flags, it tells the other.
    has_done_flag = sources.get("terminateds", "").endswith(DONE_NAMES)
    is_only_flag = has_done_flag and "truncateds" not in sources
    assembler.done_flags.watch(sources["terminateds"] if is_only_flag else None)
    if has_done_flag and not is_only_flag:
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


def leave_out(others: Collection[str], where: str, assembler: Assembler) -> None:
    """Note what lies beside numbered episodes. Raises for rewards or flags that all may share."""
    for name in (name for name in others if not assembler.naming.is_dropped(name)):
        if our_names([name]) & {"rewards", *FLAGS}:
            raise FormatError(
                f"In {where}, {name!r} has no number, so the numbered parts may be agents and not "
                "episodes. If they are agents, map patterns such as 'obs_*' or 'robot*/obs' to "
                f"'obs' and 'actions'. Otherwise pass drop={name!r} or --drop {name}."
            )
        assembler.note(f"{name!r} is no episode, and was left out.")


def _by_numbers(leaves: Columns, where: str, assembler: Assembler) -> dict[int, Columns]:
    """The arrays of each episode, if only the numbers in their names tell episodes apart."""
    mapping = assembler.choices.mapping
    actions = mapping.get(
        "actions", ["actions", *(n for n, p in USUAL_NAMES.items() if p == "actions")]
    )
    for pattern in _NUMBERED:
        episodes: dict[int, Columns] = {}
        for name in leaves:
            if found := re.fullmatch(pattern, name):
                episodes.setdefault(int(found["number"]), {})[found["name"]] = leaves[name]
        others = [name for name in leaves if not re.fullmatch(pattern, name)]
        names = [own.keys() for own in episodes.values()]
        if not names or any(own != names[0] or own.isdisjoint(actions) for own in names):
            continue
        shapes = {leaf.shape for own in episodes.values() for leaf in own.values()}
        if len(shapes) == 1 and any(leaves[name].shape[:1] == min(shapes)[:1] for name in others):
            continue  # With the rewards or flags of the same rows, they are the parts of vectors.
        if len(shapes) == 1 == len(min(shapes)) and len(names[0]) < 3 and not mapping:
            raise FormatError(
                f"The numbered arrays of {where} may be episodes, or the parts of vectors. Pass "
                f"{how_to_map('actions', min(names[0] & actions))} for episodes, or "
                "patterns such as 'obs_*' and 'action_*' for parts."
            )
        leave_out(others, where, assembler)
        return episodes
    return {}
