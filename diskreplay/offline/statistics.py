"""Statistics of whole columns, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay import _options
from diskreplay._arrays import Array, spread_in_blocks
from diskreplay.errors import EmptyError, SchemaError
from diskreplay.offline.quantiles import exact_quantiles
from diskreplay.store.changes import find_episodes
from diskreplay.store.schema import nest
from diskreplay.store.selection import column_names
from diskreplay.store.store import Store, require_store
from diskreplay.store.table import Table

_VALUES_AT_ONCE = 1 << 20


class ColumnStats(NamedTuple):
    """Float64 arrays in the shape of one step; `quantiles` has one more axis in front.

    `steps` counts the values that are not NaN, which are all that the others go by. `std` is that
    of the population.
    """

    steps: Array
    mean: Array
    std: Array
    min: Array
    max: Array
    quantiles: Array


def column_stats(
    store: Store,
    columns: Iterable[str] | None = None,
    *,
    episodes: Any = None,
    quantiles: Sequence[float] = (0.01, 0.5, 0.99),
) -> dict[str, Any]:
    """A `ColumnStats` over all live steps for each column, nested as the columns are.

    By default it covers each column of real numbers; nested text gets None. `episodes` limits it
    to some ids. Quantiles are exact, and cost a pass over the column for each byte of its dtype.
    """
    require_store(store)
    shares = np.array(
        [_options.real("quantiles", each, 1) for each in _options.vector("quantiles", quantiles)]
    )
    names = column_names(columns)
    ids = None if episodes is None else np.unique(_options.id_array("episodes", episodes))
    with store._session.lock:
        store._require_open()
        return store._session.patiently(lambda: _of_table(store._table, names, ids, shares))


def _of_table(
    table: Table, names: list[str] | None, ids: Array | None, shares: Array
) -> dict[str, Any]:
    catalog = table.sync()
    which = np.arange(catalog.slices.count)
    if ids is not None:
        which = catalog.live_slices_of(find_episodes(table, catalog, ids))
    first, counts = catalog.live_steps(which)
    if not counts.any():
        raise EmptyError(f"There is no step in table {table.name!r} to take statistics of.")
    starts, reader = catalog.slices.address0[which] + first, table.reader
    schema = reader.schema
    real = {n for n, column in enumerate(schema.columns) if column.layout.dtype.kind in "biuf"}
    known = [name for name in schema.tree if real.intersection(schema.leaves(name))]
    if unknown := [name for name in names or () if name not in known]:
        raise SchemaError(
            f"There is no column of numbers {_options.listed(unknown)}. Choose from "
            f"{_options.listed(known)}."
        )

    def of_column(number: int) -> ColumnStats | None:
        layout = schema.columns[number].layout
        rows = max(_VALUES_AT_ONCE * layout.dtype.itemsize // layout.row_bytes, 1)

        def blocks() -> Iterator[Array]:
            for addresses in spread_in_blocks(starts, counts, 1, rows):
                yield reader.read([number], addresses)[0].reshape(len(addresses), -1)

        return _of_blocks(blocks, layout.shape, shares) if number in real else None

    return {
        name: nest(schema.tree[name], of_column) for name in (known if names is None else names)
    }


def _of_blocks(
    blocks: Callable[[], Iterator[Array]], shape: tuple[int, ...], shares: Array
) -> ColumnStats:
    """Squares are summed around each block's own mean, so a large mean cancels nothing."""
    steps, mean, squares = np.zeros((3, int(np.prod(shape))))
    least, most = np.full((2, len(steps)), np.nan)
    with np.errstate(all="ignore"):
        for block in blocks():
            values, is_number = block.astype(np.float64), block == block
            more = is_number.sum(axis=0)
            own_mean = values.sum(axis=0, where=is_number) / np.maximum(more, 1)
            own_squares = np.square(values - own_mean).sum(axis=0, where=is_number)
            distance, share = own_mean - mean, more / np.maximum(steps + more, 1)
            squares += own_squares + distance**2 * steps * share
            mean += distance * share
            steps += more
            least, most = (
                np.fmin(least, np.fmin.reduce(values)),
                np.fmax(most, np.fmax.reduce(values)),
            )
        infinite = np.where(np.isinf(least), least, 0) + np.where(np.isinf(most), most, 0)
        mean = np.where(infinite == 0, mean, infinite)
        mean, std = np.where(steps > 0, mean, np.nan), np.sqrt(squares / steps)
        quantiles = exact_quantiles(blocks, steps, shares).reshape(len(shares), *shape)
    steps, mean, std, least, most = (
        each.reshape(shape) for each in (steps, mean, std, least, most)
    )
    return ColumnStats(steps, mean, std, least, most, quantiles)
