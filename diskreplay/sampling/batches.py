"""Which keys a sampler's batches have, and the reading of them."""

from collections.abc import Sequence
from typing import Any

from diskreplay._arrays import Array
from diskreplay._options import listed
from diskreplay.errors import SchemaError
from diskreplay.read.catalog import Catalog
from diskreplay.read.selection import refuse_unknown_columns
from diskreplay.sampling.limits import refuse_large_batch
from diskreplay.sampling.view import Plan, View
from diskreplay.segment.schema import NEXT_OBS
from diskreplay.store.table import Table

IDS = "ids"
EPISODE_IDS = "episode_ids"
WEIGHTS = "weights"


class BatchReader:
    """A view's plan for the wanted columns of a table, and the ids that go with each batch."""

    def __init__(
        self, table: Table, view: View, columns: Sequence[str] | None, *, weighted: bool = False
    ) -> None:
        self._table = table
        self._view = view
        self._columns = columns
        self._own_keys = [*view._keys, IDS, EPISODE_IDS, *([WEIGHTS] if weighted else [])]
        self._has_episode_ids = EPISODE_IDS in (columns or ())
        self._plan: Plan | None = None

    def bind(self) -> Plan | None:
        """The plan, once the table has a schema. Raises if the columns do not suit the view."""
        if self._plan is not None or (schema := self._table.schema) is None:
            return self._plan
        self._table.refuse_items()
        own, names = self._own_keys, list(schema.tree) if self._columns is None else self._columns
        refuse_unknown_columns(names, schema, own)
        if clashing := [name for name in names if name in own and name in schema.tree]:
            rest = [name for name in schema.tree if name not in own]
            raise SchemaError(
                f"The stored column {listed(clashing)} has the name of one of this sampler's own "
                f"keys. Leave it out, as with columns=[{listed(rest)}]."
            )
        stored = [name for name in names if name in schema.tree or name == NEXT_OBS]
        self._plan = self._view._plan(schema, stored)
        return self._plan

    def refuse_large(self, draws: int) -> None:
        """Before a draw: raise if its batch would be past the limits."""
        if (plan := self._plan or self.bind()) is not None:
            refuse_large_batch(draws, plan.steps_per_draw, plan.bytes_per_draw)

    def read(self, catalog: Catalog, which: Array, t: Array) -> dict[str, Any]:
        """The batch for drawable steps, given by their timeslices and timesteps."""
        if (plan := self._plan or self.bind()) is None:
            raise LookupError("a table without a schema has nothing to read")
        refuse_large_batch(len(t), plan.steps_per_draw, plan.bytes_per_draw)
        batch = plan.read(catalog, self._table.reader, which, t)
        batch[IDS] = catalog.slices.id0.take(which) + t
        if self._has_episode_ids:
            batch[EPISODE_IDS] = catalog.episodes.id.take(catalog.slices.episode.take(which))
        return batch
