"""Arrays whose first two axes count steps: episodes and time, or time and environments."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from diskreplay._util import nested
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import blocks, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import EPISODE_TIME, FLAGS, NESTED_ROLES, TIME
from diskreplay.formats.columns import Columns, Mapped, rows_between
from diskreplay.formats.flattening import flattened, top_of, unflattened
from diskreplay.formats.readers import flat

_LENGTHS = ("lengths", "length", "episode_lengths", "ep_lengths", "seq_lens", "traj_lengths")
_MASKS = ("mask", "masks", "valid", "valids")


def axes_of(columns: Columns, where: str, assembler: Assembler, *, has_stops: bool) -> str:
    """As the user says, or as the shapes prove. Raises if they only suggest two axes."""
    if assembler.choices.axes or has_stops or not {"obs", "actions"} <= columns.keys():
        return assembler.choices.axes or TIME
    obs, actions = ([leaf.shape for leaf in nested.leaves(columns[n])] for n in ("obs", "actions"))
    if len(lead := actions[0][:2]) < 2 or lead[1] == 1 or any(a[:2] != lead for a in actions):
        return TIME
    (outer, inner), leads = lead, {shape[:2] for shape in obs}
    longer = {(outer, inner + 1), (outer + 1, inner)}
    outcomes = {n: columns[n] for n in ("rewards", *FLAGS) if n in columns}
    wide = {
        n: {leaf.shape[:2] for leaf in nested.leaves(c)} & {lead, *longer}
        for n, c in outcomes.items()
    }
    are_vectors = all(len(shape) == 2 for shape in obs + actions if shape[:2] in (lead, *longer))
    if leads == {(outer, inner + 1)} and wide.get("rewards") == {lead} and not are_vectors:
        return EPISODE_TIME
    # Channels come first in images, and may be as many as the action has numbers.
    are_images = len(actions[0]) == 2 and inner <= 4 and any(len(shape) == 4 for shape in obs)
    is_hinted = (
        not outcomes or (leads & longer and len(actions[0]) > 2) or columns.keys() & _LENGTHS
    )
    if leads & {lead, *longer} and (
        any(wide.values()) or (is_hinted and not are_vectors and not are_images)
    ):
        raise FormatError(
            f"In {where}, 'obs' has the shape {obs[0]} and 'actions' {actions[0]}. That may be "
            f'{outer} episodes (axes="episode,time"), steps of {inner} environments '
            f'(axes="time,env"), or {outer} single steps (axes="time"). Say which, with axes= or '
            "--axes."
        )
    return TIME


def read(
    columns: Columns, axes: str, where: str, assembler: Assembler, meta: Mapping[str, Any]
) -> None:
    """The actions' shape says how many steps there are."""
    if axes == EPISODE_TIME:
        limit = ["max_episode_steps"] if assembler.done_flags.is_watching else []
        assembler.choices.refuse_cuts(f'axes="{axes}"', "axes", "gaps", *limit)
    lead = next(nested.leaves(columns.get("actions", columns))).shape[:2]
    longer = (lead[0], lead[-1] + 1) if axes == EPISODE_TIME else (lead[0] + 1, lead[-1])
    steps, per_episode = {}, {}
    for path, leaf in flattened(columns).items():
        if len(lead) == 2 and leaf.shape[:2] in (lead, *[longer] * (top_of(path) == "obs")):
            steps[path] = leaf
        elif axes == EPISODE_TIME and leaf.shape == lead[:1] and top_of(path) not in NESTED_ROLES:
            per_episode[path] = sizes.whole(path, leaf).tolist()
        elif top_of(path) in (*NESTED_ROLES, "rewards", *FLAGS):
            raise FormatError(
                f"{path!r} in {where} has the shape {leaf.shape}, which does not begin with the "
                f"axes {axes} of the actions. Choose other axes, or drop it."
            )
        else:
            assembler.note_no_rows(path)
    if axes == EPISODE_TIME:
        assembler.note(f"The first axis was taken to count {lead[0]:,} episodes.")
        for number in range(lead[0]):
            rows = {path: np.asarray(leaf[number : number + 1])[0] for path, leaf in steps.items()}
            own = {path: values[number] for path, values in per_episode.items()}
            _read_row(unflattened(rows), own, f"episode {number} of {where}", assembler, meta)
    else:
        _read_environments(unflattened(steps), lead, where, assembler, meta)


def _read_row(
    columns: Columns, own: dict[str, Any], where: str, assembler: Assembler, meta: Mapping[str, Any]
) -> None:
    """One entry of the first axis. `own` are its single values."""
    columns = blocks.with_flags(columns)
    count = _unpadded_length(columns, own, where, assembler)
    extra = blocks.length(columns.get("obs", ())) > blocks.length(columns.get("actions", columns))
    columns |= {
        flag: (np.arange(count) == count - 1) & bool(own.pop(flag)) for flag in FLAGS if flag in own
    }
    meta = {**meta, **{k: v.decode() if isinstance(v, bytes) else v for k, v in own.items()}}
    rows = flat.FlatRows(rows_between(columns, 0, count), count, where, assembler, is_group=True)
    if rows.is_reordered:
        rows.read(meta)
        return
    for start, stop in blocks.pieces(rows.is_last()):
        if start:
            assembler.note("Rows that follow a flag, and are no padding, are further episodes.")
        # Before the last, what follows an end may be its final observation or a reset's.
        has_final_obs = extra and stop == count
        steps = {
            name: rows_between(column, start, stop + (name == "obs" and has_final_obs))
            for name, column in columns.items()
        }
        if not has_final_obs:
            assembler.note_if_no_final_obs(steps)
        assembler.episode(steps, meta, where)


def _unpadded_length(
    columns: Columns, own: Mapping[str, Any], where: str, assembler: Assembler
) -> int:
    ends = blocks.ends(columns)
    for name in filter(own.__contains__, _LENGTHS):
        if own[name] not in range(len(ends) + 1):
            raise FormatError(f"{name!r} is {own[name]!r} for {where}, of {len(ends)} rows.")
        assembler.note(f"Each episode was cut to its {name!r}.")
        return int(own[name])
    for name in _MASKS:
        mask = columns.get(name)
        if isinstance(mask, np.ndarray) and mask.size == len(ends):
            count = int(np.count_nonzero(mask))
            # A mask that is 0 only where a flag is set tells where not to bootstrap.
            if mask[:count].all() and not (count == len(ends) - 1 and ends[-1]):
                assembler.note(f"Each episode was cut where its {name!r} ends.")
                return count
    count = int(ends.argmax()) + 1
    outcomes = nested.leaves((columns.get("actions", ()), columns.get("rewards", ())))
    is_blank = not any(leaf[count:].any() for leaf in outcomes)
    # Padding is zeros, or repeats the flag. One more flag could also be an episode of one step.
    if ends[:-1].any() and (is_blank or (ends[count:].all() and count < len(ends) - 1)):
        assembler.note("The rows after an episode's flag were taken for padding, and left out.")
        return count
    return len(ends)


def _read_environments(
    columns: Columns,
    lead: tuple[int, ...],
    where: str,
    assembler: Assembler,
    meta: Mapping[str, Any],
) -> None:
    count, width = lead
    if blocks.length(columns) > count:
        assembler.note("The last row of `obs` belongs to no step, and was left out.")

    def merged(leaf: Any, rows: range) -> Array:
        steps = np.asarray(leaf[rows.start // width : -(-rows.stop // width)])
        return steps.reshape(-1, *leaf.shape[2:])[rows.start % width :][: len(rows)]

    total, envs = count * width, np.tile(np.arange(width, dtype=np.int32), count)
    columns = nested.mapped(lambda leaf: Mapped(range(total), partial(merged, leaf)), columns)
    flat.FlatRows(columns, total, where, assembler, envs, is_group=True).read(meta)
