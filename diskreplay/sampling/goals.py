"""Goals for goal-conditioned learning: observations from later in the episode, or from anywhere."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError, UsageError, WrongTypeError
from diskreplay.read.drawable import DrawableSteps
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling.batch_limits import MOST_GOALS
from diskreplay.segment.paths import leaves, nest, part_at
from diskreplay.segment.schema import OBS, Schema

# `kernels.draw_goals` relies on this order.
_KINDS = ("future", "final", "current", "random")


@dataclass(frozen=True)
class Goals:
    """How a goal is drawn for the step t: as the observation t + d of its episode, or as any.

    The four shares add up to 1. With none given, all goals are from the future, or `steps` ahead.

    Args:
        column: "obs", or a part of it such as "obs/achieved_goal".
        future: d is 1 or more, up to the last known observation. With 1, the goal is `next_obs`.
            Only a terminal step whose next observation is unknown gets 0.
        current: d is 0.
        random: The observation of any step that can be drawn; d is given as -1.
        final: The last known observation, which is the one after the last step if that is stored.
        discount: Makes d of future goals geometric, with the mean 1 / (1 - discount) before it is
            cut off at the last observation. Without it, d is uniform.
        steps: d is this number, or less if the last known observation comes sooner, as for HIQL's
            waypoint. It takes no shares and no discount.
    """

    column: str
    _: KW_ONLY
    future: float | None = None
    current: float = 0.0
    random: float = 0.0
    final: float = 0.0
    discount: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        steps = None if self.steps is None else validation.whole("steps", self.steps, 1)
        shares = {kind: getattr(self, kind) for kind in _KINDS}
        if self.future is None:
            shares["future"] = float(not (self.current or self.random or self.final or steps))
        shares = {kind: validation.real(kind, share, 1) for kind, share in shares.items()}
        if steps is not None:
            if any(shares.values()) or self.discount is not None:
                raise UsageError(
                    f"steps={steps} fixes the goal's distance, so Goals takes no shares and no "
                    "discount with it. For both kinds of goal, give the view two Goals."
                )
        elif not math.isclose(sum(shares.values()), 1, abs_tol=1e-6):
            raise UsageError(f"The shares of Goals must add up to 1, got {shares}.")
        discount = None if self.discount is None else validation.real("discount", self.discount, 1)
        if discount == 1:
            raise UsageError("discount must be below 1. For the last observation, use final=.")
        column = validation.label("column", self.column)
        vars(self).update(shares, column=column, discount=discount, steps=steps)


def checked_goals(goals: object) -> dict[str, Goals] | None:
    """Check the `goals` option of `Transitions`. Returns it sorted by name, or None if empty."""
    if goals is None:
        return None
    if isinstance(goals, Mapping) and len(goals) > MOST_GOALS:
        raise UsageError(
            f"A view can have at most {MOST_GOALS:,} goals, got {len(goals):,}. For more goals of "
            "each step, pass its id to get() several times."
        )
    if not isinstance(goals, Mapping) or not all(
        isinstance(name, str) and isinstance(goal, Goals) for name, goal in goals.items()
    ):
        raise WrongTypeError(
            f'goals must be a dict such as {{"goal": Goals("obs")}}, got {goals!r:.80}.'
        )
    keys = goal_keys(goals)
    if len(set(keys)) < len(keys):
        raise UsageError(f"The goals need distinct keys, but would add {validation.listed(keys)}.")
    return dict(sorted(goals.items())) or None


def goal_keys(goals: Mapping[str, Goals] | None) -> list[str]:
    """Return the keys that these goals add to a batch."""
    return [key for name in goals or () for key in (name, f"{name}_distance")]


class GoalPlan:
    """Draws and reads all of a view's named goals together.

    Its arrays have a row for each named goal, in the order of `goals`, and a column for each step.

    Attributes:
        bytes_per_draw: How many bytes of the batch the goals of one step take.
    """

    def __init__(
        self,
        goals: Mapping[str, Goals],
        schema: Schema,
        with_overlay: Callable[[LiveSteps], LiveSteps] | None = None,
    ) -> None:
        self._with_overlay = with_overlay
        key_paths = schema.keys_of([goal.column for goal in goals.values()])
        # By the goal's name: the part of `obs` that it consists of, as a tree of column paths.
        self._trees = {}
        for (name, goal), keys in zip(goals.items(), key_paths, strict=True):
            if keys[0] != OBS:
                raise SchemaError(
                    f"A goal is an observation, but {goal.column!r} is no part of 'obs'. Store it "
                    "there."
                )
            self._trees[name] = part_at(schema.tree, keys)
        # By column path: the rows of the goals that include that column.
        self._rows_by_path: dict[str, list[int]] = {}
        for row, tree in enumerate(self._trees.values()):
            for path in leaves(tree):
                self._rows_by_path.setdefault(path, []).append(row)
        self.bytes_per_draw = schema.row_bytes(leaves(self._trees))
        self._rules = _kernel_rules(list(goals.values()))

    def chances(self, generator: np.random.Generator, count: int) -> Array:
        """Draw the random numbers for the goals of `count` steps.

        Each goal gets two: one chooses its kind, and the other its distance or its random step.
        They are drawn apart from `read`, so that a read that is retried gives the same goals.
        """
        return generator.random((2, len(self._trees), count))

    def read(
        self, drawable: DrawableSteps, slice_rows: Array, timesteps: Array, chances: Array
    ) -> dict[str, Any]:
        """Return each goal's observations and distances for these drawable steps."""
        steps = drawable.steps if self._with_overlay is None else self._with_overlay(drawable.steps)
        addresses, distances, random_indexes, random_ranks = steps.draw_goals(
            slice_rows, timesteps, self._rules, chances, drawable.total
        )
        if len(random_ranks):
            # For each "random" goal, the kernel gives only its flat index in `addresses`, and its
            # rank among the drawable steps.
            addresses.put(random_indexes, steps.addresses(*drawable.at_ranks(random_ranks)))
        # Each column is read once, for just the goals that include it.
        values = steps.gather_each(
            {
                path: addresses if len(rows) == len(addresses) else addresses[rows]
                for path, rows in self._rows_by_path.items()
            }
        )
        batch = {}
        for row, (name, tree) in enumerate(self._trees.items()):
            batch[name] = nest(
                tree,
                lambda path: values[path][self._rows_by_path[path].index(row)],  # noqa: B023
            )
            batch[f"{name}_distance"] = distances[row]
        return batch


def _kernel_rules(goals: list[Goals]) -> Array:
    """Return the `rules` of `kernels.draw_goals`: a row of five numbers for each goal.

    The first three are thresholds for a random number from 0 to 1. Below the first, the goal is
    "future"; from there on "final", then "current", then "random". The fourth is 1 / log(discount):
    multiplied by the log of a uniform number, it gives a geometric distance. It is NaN without a
    discount. The fifth is the greatest distance: a goal with `steps` is a final goal that is cut
    off there.
    """
    shares = np.array([[getattr(goal, kind) for kind in _KINDS] for goal in goals])
    shares[[goal.steps is not None for goal in goals], _KINDS.index("final")] = 1
    greatest_distances = [[goal.steps or math.inf] for goal in goals]
    cumulative_shares = shares.cumsum(axis=1)
    thresholds = cumulative_shares[:, :3] / cumulative_shares[:, 3:]
    discounts = np.array([[goal.discount] for goal in goals], np.float64)  # None becomes NaN.
    with np.errstate(divide="ignore"):
        return np.hstack([thresholds, 1 / np.log(discounts), greatest_distances])
