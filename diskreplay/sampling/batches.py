"""Which keys a sampler's batches have, and the reading of them."""

from collections.abc import Sequence
from typing import Any, Protocol

from diskreplay._arrays import Array
from diskreplay._options import listed
from diskreplay.errors import SchemaError
from diskreplay.read.drawable import Bounds
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling.transitions import TransitionPlan, Transitions
from diskreplay.sampling.windows import WindowPlan, Windows
from diskreplay.segment.schema import Schema

IDS = "ids"
EPISODE_IDS = "episode_ids"
WEIGHTS = "weights"

View = Transitions | Windows


class Plan(Bounds, Protocol):
    """A view, bound to a table's schema and to the columns that are wanted.

    It is made from `(view, schema, names)`, and its `own_keys(view)` are the keys that it adds.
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
        self, schema: Schema, view: View, columns: Sequence[str] | None, *, weighted: bool = False
    ) -> None:
        kind: Any = TransitionPlan if isinstance(view, Transitions) else WindowPlan
        own = [*kind.own_keys(view), IDS, EPISODE_IDS, *([WEIGHTS] if weighted else [])]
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
        self.plan: Plan = kind(view, schema, stored)
        self._has_episode_ids = EPISODE_IDS in names

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """The batch for these drawable steps."""
        batch = self.plan.read(steps, slice_rows, timesteps)
        batch[IDS] = steps.step_ids(slice_rows, timesteps)
        if self._has_episode_ids:
            batch[EPISODE_IDS] = steps.episode_ids(steps.episodes_of(slice_rows))
        return batch
