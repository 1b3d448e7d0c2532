"""Reads the batch for steps that have been picked, and decides which keys a batch has.

A batch holds stored columns and *added keys*. Some keys are added to every batch, such as `ids`,
some by the view, such as `discounts` or `mask`, and the *extras* only on request.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from diskreplay._util.arrays import Array
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError, UsageError
from diskreplay.read.drawable import DrawBounds, EpisodeFilter
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling import meta_values
from diskreplay.sampling.episodes import EpisodePlan, Episodes, GroupPlan
from diskreplay.sampling.fragmentation import FragmentationCheck
from diskreplay.sampling.goals import GoalPlan
from diskreplay.sampling.transitions import TransitionPlan, Transitions
from diskreplay.sampling.windows import AcrossEpisodesPlan, WindowPlan, Windows
from diskreplay.segment.schema import NEXT_OBS, Schema

IDS = "ids"
EPISODE_IDS = "episode_ids"
WEIGHTS = "weights"
META = "meta"

View = Transitions | Windows | Episodes


class ViewPlan(DrawBounds, Protocol):
    """A view, bound to a table's schema and to the columns that the user wants.

    It says which steps can be drawn (`DrawBounds`), and reads what lies around them. Each class of
    plan is constructed from `(view, schema, column_names, extras)`, and also has:

    - `added_keys(view)`, a static method that returns the keys which it always adds;
    - `extras`, the names of the keys that it can add on request.

    Attributes:
        steps_per_draw: How many steps are read for each drawn step, for the limits on a batch.
        bytes_per_draw: How many bytes of the batch each drawn step takes, for the same limits.
    """

    steps_per_draw: int
    bytes_per_draw: int

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """Return the stored columns and the view's keys for these drawable steps."""


class BatchReader:
    """Reads batches with a view's plan, and adds the ids and the episodes' meta.

    The constructor raises if the columns or the extras do not suit the view or the schema.

    Args:
        schema: The table's schema. After it has changed, the caller needs a new reader.
        view: What is read around each step.
        columns: The names of columns, of parts of them, or of added keys. None means all columns.
        extras: The further keys that the user asked for.
        with_overlay: Gives the steps through which columns are read, if there is an overlay.
        has_weights: Whether the caller adds `weights`, so that no column may have that name.
        episode_filter: Says which episodes the sampler draws from; None for all.

    Attributes:
        plan: The view, bound to the schema.
        groups: The groups of episodes, if the view has `group_by`.
        goals: The plan for the view's goals, if it has any. The caller reads those, since they
            need random numbers.
        steps_per_draw: As in `ViewPlan`, but including the goals.
        bytes_per_draw: Likewise.
    """

    def __init__(
        self,
        schema: Schema,
        view: View,
        columns: Sequence[str] | None,
        extras: Sequence[str] = (),
        *,
        with_overlay: Callable[[LiveSteps], LiveSteps] | None = None,
        has_weights: bool = False,
        episode_filter: EpisodeFilter | None = None,
    ) -> None:
        self.schema = schema
        self._with_overlay = with_overlay
        names = list(schema.tree) if columns is None else columns
        stored_names = _stored_names(
            schema, names, added_keys(view, extras, has_weights=has_weights)
        )
        self._wants_episode_ids = EPISODE_IDS in names

        plan_class = _plan_class(view)
        view_extras = [name for name in extras if name in plan_class.extras]
        self.plan: ViewPlan = plan_class(view, schema, stored_names, view_extras)
        if isinstance(self.plan, AcrossEpisodesPlan | GroupPlan):
            self.plan.episode_filter = episode_filter
        self.groups = self.plan.groups if isinstance(self.plan, GroupPlan) else None
        self.steps_per_draw = self.plan.steps_per_draw
        self.bytes_per_draw = self.plan.bytes_per_draw

        self.goals: GoalPlan | None = None
        if isinstance(view, Transitions) and view.goals:
            self.goals = GoalPlan(view.goals, schema, with_overlay)
            self.steps_per_draw += len(view.goals)
            self.bytes_per_draw += self.goals.bytes_per_draw

        meta_keys = [
            name.removeprefix(meta_values.PREFIX) for name in extras if name not in view_extras
        ]
        self._meta_keys = {key: meta_values.MetaColumn(key) for key in meta_keys}

        # Wrongly cut episodes matter only to a view that reads more than a single step.
        reach = max(self.steps_per_draw, view.n_step if isinstance(view, Transitions) else 1)
        reads_later_steps = (
            isinstance(view, Episodes)
            or (isinstance(view, Windows) and view.returns_to_go)
            or "returns_to_go" in extras
            or "next_actions" in extras
        )
        self._fragmentation: FragmentationCheck | None = None
        if reach > 1 or reads_later_steps:
            self._fragmentation = FragmentationCheck(view, reach, episode_filter)

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """Return the batch for these drawable steps, without goals and weights."""
        if self._fragmentation is not None:
            self._fragmentation.check(steps)
        overlaid = steps if self._with_overlay is None else self._with_overlay(steps)
        batch = self.plan.read(overlaid, slice_rows, timesteps)
        batch[IDS] = steps.step_ids(slice_rows, timesteps)
        if self._wants_episode_ids:
            batch[EPISODE_IDS] = steps.episode_ids(steps.episodes_of(slice_rows))
        if self._meta_keys:
            episode_rows = steps.episodes_of(slice_rows)
            batch[META] = {
                key: cache.values_of(steps, episode_rows) for key, cache in self._meta_keys.items()
            }
        return batch


def added_keys(view: View, extras: Sequence[str], *, has_weights: bool) -> list[str]:
    """Return the keys that a sampler may add to the stored columns, apart from `next_obs`.

    Raises for an extra that the view does not have, and for a goal that is named like another key.
    """
    plan_class = _plan_class(view)
    for name in extras:
        if name not in plan_class.extras and not name.startswith(meta_values.PREFIX):
            raise UsageError(
                f"{type(view).__name__} has no extra {name!r}. Choose from "
                f"{listed([*plan_class.extras, 'meta/KEY'])}."
            )
    # All extras of the form "meta/KEY" go under the one key "meta".
    extra_keys = dict.fromkeys(name if name in plan_class.extras else META for name in extras)
    keys = [*plan_class.added_keys(view), *extra_keys, IDS, EPISODE_IDS]
    if has_weights:
        keys.append(WEIGHTS)
    if clashing := [key for key in keys if keys.count(key) > 1 or key == NEXT_OBS]:
        raise UsageError(f"A batch has {clashing[0]!r} anyway. Give the goal another name.")
    return keys


def _stored_names(schema: Schema, names: Sequence[str], added: Sequence[str]) -> list[str]:
    """Return the `names` that mean stored columns or parts of them, as opposed to `added` keys.

    Raises for a name that means neither, and for a wanted column that is named like an added key.
    """
    schema.keys_of(names, added)  # This raises for an unknown name.
    stored_names = [name for name in names if name in schema.tree or name not in added]
    if clashing := [keys[0] for keys in schema.keys_of(stored_names) if keys[0] in added]:
        other_columns = [name for name in schema.tree if name not in added]
        raise SchemaError(
            f"The stored column {listed(clashing)} has the name of one of this sampler's own "
            f"keys. Leave it out, as with columns=[{listed(other_columns)}]."
        )
    return stored_names


def _plan_class(view: View) -> Any:
    if isinstance(view, Transitions):
        return TransitionPlan
    if isinstance(view, Episodes):
        return EpisodePlan if view.group_by is None else GroupPlan
    return AcrossEpisodesPlan if view.across_episodes else WindowPlan
