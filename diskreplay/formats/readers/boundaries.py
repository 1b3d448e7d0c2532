"""Decides whether each row of a source led to the next one. Logs and flat arrays share these rules.

Every array here has one entry for each row, in time order. An entry of a boolean array is about
the gap between its row and the next.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import blocks, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import how_to_map
from diskreplay.formats.readers import roles
from diskreplay.formats.readers.roles import is_like

# The names of columns that have no role, but may tell where episodes end.
HINT_NAMES = "|".join(
    (roles.LIKE_ENV, roles.LIKE_FIRST, roles.LIKE_LAST, roles.LIKE_LENGTH, roles.LIKE_COUNTER)
)
_JUMP = "next_obs is not the next obs"
_SHORTEST_TIME_LIMIT = 10


class Evidence(NamedTuple):
    """What a source shows about its episodes.

    Attributes:
        is_last: The rows that are known to end an episode, such as those with a flag.
        precedes_final: The rows that only their episode's final observation follows.
        has_ids: Whether the source delimits its episodes, by ids or by a list of their ends.
        has_flags: Whether anything else, a flag or the end of a group, has ended an episode.
        steps: The step column, if there is one.
        are_step_numbers: Whether `steps` counts steps. Otherwise it may be a clock or a measure.
        hints: The columns with one of the `HINT_NAMES`.
        jumps: The rows whose `next_obs` is not the next row's `obs`.
        matches: The rows whose `next_obs` is the next row's `obs`, which leaves no doubt.
        doubts: More rows that may not have led to the next one, by reason.
    """

    is_last: Array
    precedes_final: Array
    has_ids: bool
    has_flags: bool
    steps: Array | None
    are_step_numbers: bool
    hints: Mapping[str, Array]
    jumps: Array
    matches: Array
    doubts: Mapping[str, Array]


def find(
    evidence: Evidence,
    assembler: Assembler,
    locate: Callable[[Array], str],
    *,
    has_envs: bool = True,
) -> tuple[Array, Array]:
    """The further rows that end an episode, and those where `gaps="split"` breaks one off.

    Raises for a doubtful row, unless the user has passed `gaps`. `locate` says where the first of
    some marked rows is in the source, and `has_envs` whether its format can map environments.
    """
    gaps, goes_on = assembler.choices.gaps, ~evidence.is_last
    has_next_step = goes_on & ~evidence.precedes_final
    ends, hinted = _read_hints(evidence.hints, goes_on)
    ends = (ends | _restarts(evidence, gaps)) & has_next_step
    splits = np.zeros_like(ends)
    if gaps == "join":
        return ends, splits
    jumps = evidence.jumps & has_next_step
    is_told_otherwise = evidence.has_ids or evidence.are_step_numbers or ends.any()
    # If most rows jump between flags, they may be shuffled, or `next_obs` may be noisy.
    are_resets = not evidence.has_flags or 2 * jumps.sum() < has_next_step.sum()
    if jumps.any() and are_resets and not is_told_otherwise:
        assembler.note(f"An episode ends where {_JUMP}.")
        ends = jumps
    goes_on &= ~ends
    doubts = {
        **evidence.doubts,
        **_step_doubts(evidence, goes_on),
        **{reason: rows & has_next_step for reason, rows in hinted.items()},
        _JUMP: jumps,
    }
    for reason, rows in doubts.items():
        doubtful = rows & goes_on & ~evidence.matches
        if doubtful.any() and gaps is None:
            raise doubt_error(reason, locate(doubtful), has_envs=has_envs)
        splits |= doubtful
    return ends, splits


def doubt_error(reason: str, place: str, *, has_envs: bool = True) -> FormatError:
    """The refusal of a row that may not have led to the next one."""
    if_envs = f"; and if environments take turns, {how_to_map('env')}" if has_envs else ""
    return FormatError(
        f"A row may not have led to the next: {reason}, {place}. If an episode ends at such "
        "places, pass gaps='split' or --gaps split; if its rows do follow each other, gaps='join' "
        f"or --gaps join{if_envs}."
    )


def is_step_number(name: str, values: Array) -> bool:
    """Fractions may be a measure, and so may a `t` that is neither a count nor a timestamp."""
    if not are_whole(values):
        return False
    return not is_like(r"(.*\.)?t", name) or values.min() in (0, 1) or abs(values[0] / 1e9) > 1


def counts_time(name: str, values: Array) -> bool:
    """Whether a step column counts steps or is a clock. Otherwise it may be a temperature.

    A clock is lowest where it begins, or mostly moves one way.
    """
    if values.dtype.kind not in "iuf":
        return False
    if is_step_number(name, values) or values.min() in (0, values[0]):
        return True
    directions = np.sign(rises(values[~np.isnan(values)])[:-1])
    return bool(len(directions) and abs(directions.sum()) >= np.count_nonzero(directions) / 2)


def hidden_resets(obs: Any, is_last: Array) -> Array:
    """The rows that end no episode, but after which a smooth `obs` leaps as at a reset.

    `obs` is a leaf in time order. Only vectors of floats are looked at.
    """
    goes_on = ~is_last
    if not is_vector(obs) or goes_on[:-1].sum() < 2 * _SHORTEST_TIME_LIMIT:
        return np.zeros_like(is_last)
    moves = np.zeros(len(is_last))
    for rows in blocks.slices(len(moves) - 1, sizes.row_bytes(obs)):
        differences = np.diff(obs[rows.start : rows.stop + 1], axis=0)
        moves[rows] = np.nansum(np.abs(differences).reshape(len(differences), -1), axis=1)
    usual_move, known_resets = np.quantile(moves[goes_on], 0.9), moves[:-1][is_last[:-1]]
    reset_move = np.median(known_resets) if len(known_resets) else 8 * usual_move
    if reset_move <= usual_move:
        return np.zeros_like(is_last)  # The known resets do not show either.
    leaps = goes_on & (moves > max(reset_move / 2, 4 * usual_move)) & (reset_move > 4 * usual_move)
    # Smaller leaps count if they come at every multiple of some time limit. The largest ones may
    # come after several limits in a row.
    steps = _steps_since_end(is_last)
    candidates = steps[np.argsort(moves * goes_on)[-5:]]
    limits = np.arange(_SHORTEST_TIME_LIMIT, candidates.max() + 1)
    for limit in limits[(candidates[:, None] % limits == 0).any(axis=0)]:
        at_limit = goes_on & (steps % limit == 0)
        at_limit[-1] = False
        if at_limit.sum() > 2 and np.quantile(moves[at_limit], 0.25) > 1.5 * usual_move:
            return np.asarray(leaps | at_limit)
    return np.asarray(leaps)


def is_vector(column: Any) -> bool:
    """Whether a column is one leaf, with a float or a vector of floats in each row."""
    return hasattr(column, "dtype") and column.dtype.kind == "f" and len(column.shape) <= 2


def _steps_since_end(is_last: Array) -> Array:
    """How many steps its episode has had with each row, from 1."""
    counts = np.arange(1, len(is_last) + 1)
    return np.asarray(counts - np.append(0, np.maximum.accumulate(counts * is_last)[:-1]))


def are_whole(values: Array) -> bool:
    """Whether all are numbers, and none is a fraction."""
    return values.dtype.kind in "biuf" and not (values % 1 > 0).any()


def changes(values: Array) -> Array:
    """Whether each row differs from the next. The last row does."""
    return np.append(values[1:] != values[:-1], True)[: len(values)]


def rises(values: Array) -> Array:
    """By how much the next row is higher. After the last row, that is NaN."""
    signed = values.astype(float if values.dtype.kind == "f" else np.int64)
    return np.append(np.diff(signed), np.nan)[: len(values)]


def precedes_first_step(steps: Array, are_step_numbers: bool) -> Array:
    """The rows that are followed by the lowest step number, or by a clock that reads 0."""
    first = np.fmin.reduce(steps) if are_step_numbers else 0
    return np.asarray(np.roll(steps == first, -1))


def _restarts(evidence: Evidence, gaps: str | None) -> Array:
    """The rows after which the step column begins anew."""
    if evidence.steps is None or (gaps == "join" and not evidence.are_step_numbers):
        return np.zeros_like(evidence.is_last)
    before_first = precedes_first_step(evidence.steps, evidence.are_step_numbers)
    distances = rises(evidence.steps)
    # Two first steps in a row are two episodes, unless environments take turns. Then later steps
    # repeat too, or there are none.
    later_repeats = (distances == 0) & ~before_first & ~evidence.precedes_final
    may_take_turns = later_repeats.any() or not (distances > 0).any()
    return np.asarray(before_first & ((distances < 0) | (not may_take_turns)))


def _step_doubts(evidence: Evidence, goes_on: Array) -> dict[str, Array]:
    if evidence.steps is None:
        return {}
    distances = rises(evidence.steps)
    # A clock may stand still, and a final observation may have the last step's number.
    repeats = (distances == 0) & ~evidence.precedes_final & evidence.are_step_numbers
    return {
        "the steps repeat or go back": (distances < 0) | repeats,
        "steps are missing": _skips(distances, goes_on, evidence.are_step_numbers),
    }


def _skips(distances: Array, goes_on: Array, are_step_numbers: bool) -> Array:
    """Where step numbers rise by more than elsewhere, or a steady clock by more than one tick."""
    usual = distances[goes_on & (distances > 0)]
    if not len(usual):
        return np.zeros_like(goes_on)
    if are_whole(usual) and (are_step_numbers or usual.min() == 1):
        # Milliseconds may rise by 33 or by 34.
        return np.asarray(distances >= 1.5 * (usual.min() if len(usual) > 1 else 1))
    tick = np.median(usual)
    is_steady = np.isclose(usual, tick, rtol=0.05, atol=0).mean() > 0.5
    return np.asarray((distances > 1.5 * tick) & is_steady)


def _read_hints(hints: Mapping[str, Array], goes_on: Array) -> tuple[Array, dict[str, Array]]:
    """The rows that these columns mark as an episode's last, and by reason those that may be."""
    ends, doubts = np.zeros_like(goes_on), {}
    for name, values in hints.items():
        if is_like(roles.LIKE_ENV, name):
            if values.dtype.kind != "f" or are_whole(values):
                remedy = f"if it tells runs apart, pass {how_to_map('env', name)}"
                doubts[f"{name!r} changes ({remedy})"] = changes(values)
        elif values.dtype.kind not in "biuf":
            continue
        elif is_like(roles.LIKE_COUNTER, name):
            distances = rises(values)
            counts_rows = are_whole(values) and 2 * (distances[goes_on] == 1).sum() >= goes_on.sum()
            doubts[f"{name!r} skips or goes back"] = (distances < 0) | (distances > 1) & counts_rows
        elif is_like(roles.LIKE_LENGTH, name):  # The episode's whole length, or its length so far.
            distances = rises(values)
            doubts[f"{name!r} changes"] = (values > 0) & ((distances < 0) | (distances > 1))
        elif np.isin(values[~np.isnan(values)], (0, 1)).all():
            marks_first = is_like(roles.LIKE_FIRST, name)
            marked = np.roll(values == 1, -1) if marks_first else values == 1
            if is_like(f"{roles.FIRST}|{roles.LAST}", name):
                ends |= marked
            elif marks_first:
                doubts[f"{name!r} marks a first step"] = marked
            else:
                remedy = f"if it is a flag, pass {how_to_map('terminateds', name)}, or 'truncateds'"
                doubts[f"{name!r} marks a last step ({remedy} for a time limit)"] = marked
    return ends, doubts
