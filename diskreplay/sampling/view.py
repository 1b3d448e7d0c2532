"""What a sampler needs of a view."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from diskreplay._arrays import Array
from diskreplay.read.catalog import Catalog
from diskreplay.read.rows import Reader
from diskreplay.segment import timeslices as slices
from diskreplay.segment.schema import NEXT_OBS, OBS, Schema


class Bounds(Protocol):
    """Which steps can be drawn: those within the bounds whose timesteps `stride` divides."""

    stride: int

    def bounds(self, catalog: Catalog, episodes: Array) -> tuple[Array, Array]:
        """For each episode, the timesteps from and up to which steps can be drawn.

        Neither bound may ever fall, and the lower one is never below the first live step.
        """


class Plan(Bounds, Protocol):
    """A view, bound to a table's schema and to the columns that are wanted."""

    # How many steps are read for each drawn one, and how many bytes that gives.
    steps_per_draw: int
    bytes_per_draw: int

    def read(self, catalog: Catalog, reader: Reader, which: Array, t: Array) -> dict[str, Any]:
        """The batch for drawable steps, given by their timeslices and timesteps."""


class View(ABC):
    """What is read around a drawn step."""

    @property
    @abstractmethod
    def _keys(self) -> tuple[str, ...]:
        """The keys that this view adds to the stored columns, apart from `next_obs`."""

    @abstractmethod
    def _plan(self, schema: Schema, names: Sequence[str]) -> Plan:
        """Bind the view. `names` are stored columns, and perhaps `next_obs`."""


def step_bytes(schema: Schema, name: str) -> int:
    """What one step of a stored column, or of `next_obs`, takes in a batch."""
    numbers = schema.leaves(OBS if name == NEXT_OBS else name)
    return sum(schema.columns[number].layout.row_bytes for number in numbers)


def stop_of_known_steps(catalog: Catalog, episodes: Array) -> Array:
    """Where each episode stops, without a last step that led to an unknown observation.

    A terminal step stays, because nothing is learned from what follows it.
    """
    rows = catalog.episodes
    unknown = catalog.slices.after.take(rows.last_slice.take(episodes)) == 0
    unknown &= rows.end.take(episodes) != slices.TERMINATED
    stop: Array = rows.stop.take(episodes) - unknown
    return stop
