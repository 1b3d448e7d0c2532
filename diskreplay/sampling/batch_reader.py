"""Which keys a sampler's batches have, and the reading of them."""

from collections.abc import Sequence
from typing import Any, Protocol

from diskreplay._util.arrays import Array
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError, UsageError
from diskreplay.read.drawable import DrawBounds, EpisodeFilter
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling import meta_values
from diskreplay.sampling.fragmentation import FragmentationCheck
from diskreplay.sampling.goals import GoalPlan
from diskreplay.sampling.transitions import TransitionPlan, Transitions
from diskreplay.sampling.windows import AcrossEpisodesPlan, WindowPlan, Windows
from diskreplay.segment.schema import NEXT_OBS, Schema

IDS = "ids"
EPISODE_IDS = "episode_ids"
WEIGHTS = "weights"
META = "meta"

View = Transitions | Windows


class ViewPlan(DrawBounds, Protocol):
    """A view, bound to a table's schema and to the columns that are wanted.

    It is made from `(view, schema, names, extras)`. Its `own_keys(view)` are the keys that it adds,
    and its `extras` those that it can add on request.
    """

    # How many steps are read for each drawn one, and how many bytes that gives.
    steps_per_draw: int
    bytes_per_draw: int

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """The batch for these drawable steps."""


class BatchReader:
    """A view's plan for the wanted columns of a table, and the ids that go with each batch.

    Raises if the columns do not suit the view.
    """

    def __init__(
        self,
        schema: Schema,
        view: View,
        columns: Sequence[str] | None,
        extras: Sequence[str] = (),
        *,
        weighted: bool = False,
        among: EpisodeFilter | None = None,
    ) -> None:
        kind, own = _kind_of(view), own_keys(view, extras, weighted=weighted)
        names = list(schema.tree) if columns is None else columns
        schema.keys_of(names, own)
        stored = [name for name in names if name in schema.tree or name not in own]
        if clashing := [keys[0] for keys in schema.keys_of(stored) if keys[0] in own]:
            rest = [name for name in schema.tree if name not in own]
            raise SchemaError(
                f"The stored column {listed(clashing)} has the name of one of this sampler's own "
                f"keys. Leave it out, as with columns=[{listed(rest)}]."
            )
        self.schema = schema
        self.plan: ViewPlan = kind(view, schema, stored, [n for n in extras if n in kind.extras])
        if isinstance(self.plan, AcrossEpisodesPlan):
            self.plan.among = among
        goals = view.goals if isinstance(view, Transitions) else None
        self.goals = GoalPlan(goals, schema) if goals else None
        self.steps_per_draw = self.plan.steps_per_draw + len(goals or ())
        self.bytes_per_draw = self.plan.bytes_per_draw + (
            self.goals.bytes_per_draw if self.goals else 0
        )
        keys = (name.removeprefix(meta_values.PREFIX) for name in extras if name not in kind.extras)
        self._metas = {key: meta_values.MetaKey(key) for key in keys}
        self._has_episode_ids = EPISODE_IDS in names
        reads_on = isinstance(view, Windows) and view.returns_to_go
        reads_on |= not {"returns_to_go", "next_actions"}.isdisjoint(extras)
        reach = max(self.steps_per_draw, view.n_step if isinstance(view, Transitions) else 1)
        self._fragmentation = (
            FragmentationCheck(view, reach, among) if reach > 1 or reads_on else None
        )

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """The batch for these drawable steps."""
        if self._fragmentation is not None:
            self._fragmentation.check(steps)
        batch = self.plan.read(steps, slice_rows, timesteps)
        batch[IDS] = steps.step_ids(slice_rows, timesteps)
        if self._has_episode_ids:
            batch[EPISODE_IDS] = steps.episode_ids(steps.episodes_of(slice_rows))
        if self._metas:
            rows = steps.episodes_of(slice_rows)
            batch[META] = {key: each.of(steps, rows) for key, each in self._metas.items()}
        return batch


def own_keys(view: View, extras: Sequence[str], *, weighted: bool) -> list[str]:
    """The keys that a sampler adds to the stored columns. Raises for extras that its view lacks."""
    kind = _kind_of(view)
    for name in extras:
        if name not in kind.extras and not name.startswith(meta_values.PREFIX):
            raise UsageError(
                f"{type(view).__name__} has no extra {name!r}. Choose from "
                f"{listed([*kind.extras, 'meta/KEY'])}."
            )
    asked = dict.fromkeys(name if name in kind.extras else META for name in extras)
    keys = [*kind.own_keys(view), *asked, IDS, EPISODE_IDS, *[WEIGHTS] * weighted]
    if twice := [key for key in keys if keys.count(key) > 1 or key == NEXT_OBS]:
        raise UsageError(f"A batch has {twice[0]!r} anyway. Give the goal another name.")
    return keys


def _kind_of(view: View) -> Any:
    if isinstance(view, Transitions):
        return TransitionPlan
    return AcrossEpisodesPlan if view.across_episodes else WindowPlan
