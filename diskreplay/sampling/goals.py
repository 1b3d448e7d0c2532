"""Goals for goal-conditioned learning: observations from later in the episode, or from anywhere."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError, UsageError, WrongTypeError
from diskreplay.read.drawable import DrawableSteps
from diskreplay.sampling.batch_limits import MOST_GOALS
from diskreplay.segment.paths import leaves, nest, part_at
from diskreplay.segment.schema import OBS, Schema

_KINDS = ("future", "final", "current", "random")


@dataclass(frozen=True)
class Goals:
    """How a goal is drawn for the step t: as the observation t + d of its episode, or as any.

    The four shares add up to 1. With none given, all goals are from the future.

    Args:
        column: "obs", or a part of it such as "obs/achieved_goal".
        future: d is 1 or more, up to the last known observation. With 1, the goal is `next_obs`.
            Only a terminal step whose next observation is unknown gets 0.
        current: d is 0.
        random: The observation of any step that can be drawn; d is given as -1.
        final: The last known observation, which is the one after the last step if that is stored.
        discount: Makes d of future goals geometric, with the mean 1 / (1 - discount) before it is
            cut off at the last observation. Without it, d is uniform.
    """

    column: str
    _: KW_ONLY
    future: float | None = None
    current: float = 0.0
    random: float = 0.0
    final: float = 0.0
    discount: float | None = None

    def __post_init__(self) -> None:
        given = {kind: getattr(self, kind) for kind in _KINDS}
        if self.future is None:
            given["future"] = float(not (self.current or self.random or self.final))
        shares = {kind: validation.real(kind, share, 1) for kind, share in given.items()}
        if not math.isclose(sum(shares.values()), 1, abs_tol=1e-6):
            raise UsageError(f"The shares of Goals must add up to 1, got {shares}.")
        discount = None if self.discount is None else validation.real("discount", self.discount, 1)
        if discount == 1:
            raise UsageError("discount must be below 1. For the last observation, use final=.")
        vars(self).update(shares, column=validation.label("column", self.column), discount=discount)


def checked_goals(goals: object) -> dict[str, Goals] | None:
    """The option of a view, sorted by name."""
    if goals is None:
        return None
    if isinstance(goals, Mapping) and len(goals) > MOST_GOALS:
        raise UsageError(
            f"A view can have at most {MOST_GOALS:,} goals, got {len(goals):,}. For more goals of "
            "each step, pass its id to get() several times."
        )
    if not isinstance(goals, Mapping) or not all(
        isinstance(name, str) and isinstance(each, Goals) for name, each in goals.items()
    ):
        raise WrongTypeError(
            f'goals must be a dict such as {{"goal": Goals("obs")}}, got {goals!r:.80}.'
        )
    if len(set(keys := goal_keys(goals))) < len(keys):
        raise UsageError(f"The goals need distinct keys, but would add {validation.listed(keys)}.")
    return dict(sorted(goals.items())) or None


def goal_keys(goals: Mapping[str, Goals] | None) -> list[str]:
    """The keys that they add to a batch."""
    return [key for name in goals or () for key in (name, f"{name}_distance")]


class GoalPlan:
    """Draws and reads all of a view's goals together. Its arrays have a row for each of them."""

    def __init__(self, goals: Mapping[str, Goals], schema: Schema) -> None:
        parts = schema.keys_of([each.column for each in goals.values()])
        if others := [
            each.column for each, keys in zip(goals.values(), parts, strict=True) if keys[0] != OBS
        ]:
            raise SchemaError(
                f"A goal is an observation, but {others[0]!r} is no part of 'obs'. Store it there."
            )
        self._trees = {
            name: part_at(schema.tree, keys) for name, keys in zip(goals, parts, strict=True)
        }
        # By path: the goals that need it.
        self._users: dict[str, list[int]] = {}
        for row, tree in enumerate(self._trees.values()):
            for path in leaves(tree):
                self._users.setdefault(path, []).append(row)
        self.bytes_per_draw = schema.row_bytes(leaves(self._trees))
        shares = np.array([[getattr(each, kind) for kind in _KINDS] for each in goals.values()])
        # A draw from 0 to 1 that is not below a kind's start is of that kind, or of a later one.
        ends = shares.cumsum(axis=1)
        discounts = np.array([[each.discount] for each in goals.values()], np.float64)
        with np.errstate(divide="ignore"):
            self._rules = np.hstack([ends[:, :3] / ends[:, 3:], 1 / np.log(discounts)])

    def chances(self, generator: np.random.Generator, count: int) -> Array:
        """All that is random in the goals of `count` steps."""
        return generator.random((2, len(self._trees), count))

    def read(
        self, drawable: DrawableSteps, slice_rows: Array, timesteps: Array, chances: Array
    ) -> dict[str, Any]:
        """The keys for these drawable steps."""
        steps = drawable.steps
        addresses, distances, random, ranks = steps.draw_goals(
            slice_rows, timesteps, self._rules, chances, drawable.total
        )
        if len(ranks):
            addresses.put(random, steps.addresses(*drawable.at_ranks(ranks)))
        found = steps.gather_each(
            {
                path: addresses if len(rows) == len(addresses) else addresses[rows]
                for path, rows in self._users.items()
            }
        )
        batch = {}
        for row, (name, tree) in enumerate(self._trees.items()):
            batch[name] = nest(tree, lambda p: found[p][self._users[p].index(row)])  # noqa: B023
            batch[f"{name}_distance"] = distances[row]
        return batch
