"""What a sampler needs of a view."""

from typing import Any, Protocol

from diskreplay._arrays import Array
from diskreplay.read.drawable import Bounds
from diskreplay.read.live_steps import LiveSteps
from diskreplay.segment.schema import NEXT_OBS, OBS, Schema


class Plan(Bounds, Protocol):
    """A view, bound to a table's schema and to the columns that are wanted."""

    # How many steps are read for each drawn one, and how many bytes that gives.
    steps_per_draw: int
    bytes_per_draw: int

    def read(self, steps: LiveSteps, slice_rows: Array, timesteps: Array) -> dict[str, Any]:
        """The batch for these drawable steps."""


def step_bytes(schema: Schema, name: str) -> int:
    """What one step of a stored column, or of `next_obs`, takes in a batch."""
    return schema.row_bytes(schema.leaves(OBS if name == NEXT_OBS else name))
