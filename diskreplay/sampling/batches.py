"""Which keys a sampler's batches have, and the reading of them."""

from collections.abc import Sequence
from typing import Any

from diskreplay._arrays import Array
from diskreplay._options import listed
from diskreplay.errors import SchemaError
from diskreplay.sampling.view import View
from diskreplay.store.catalog import Catalog
from diskreplay.store.reader import Reader
from diskreplay.store.schema import NEXT_OBS, Schema
from diskreplay.store.selection import refuse_unknown_columns

IDS = "ids"
EPISODE_IDS = "episode_ids"
WEIGHTS = "weights"


class BatchReader:
    """A view's plan for the wanted columns, and the ids that go with each batch."""

    def __init__(
        self, schema: Schema, view: View, columns: Sequence[str] | None, *, weighted: bool
    ) -> None:
        own = [*view._keys, IDS, EPISODE_IDS, *([WEIGHTS] if weighted else [])]
        names = list(schema.tree) if columns is None else columns
        refuse_unknown_columns(names, schema, own)
        if clashing := [name for name in names if name in own and name in schema.tree]:
            rest = [name for name in schema.tree if name not in own]
            raise SchemaError(
                f"The stored column {listed(clashing)} has the name of one of this sampler's own "
                f"keys. Leave it out, as with columns=[{listed(rest)}]."
            )
        self.plan = view._plan(schema, [n for n in names if n in schema.tree or n == NEXT_OBS])
        self._has_episode_ids = EPISODE_IDS in names

    def read(self, catalog: Catalog, reader: Reader, which: Array, t: Array) -> dict[str, Any]:
        """The batch for drawable steps, given by their timeslices and timesteps."""
        batch = self.plan.read(catalog, reader, which, t)
        batch[IDS] = catalog.slices.id0.take(which) + t
        if self._has_episode_ids:
            batch[EPISODE_IDS] = catalog.episodes.id.take(catalog.slices.episode.take(which))
        return batch
