"""Statistics of whole columns, in bounded memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import Array, as_array
from diskreplay.errors import EmptyError, SchemaError
from diskreplay.kernels.blockwise import spread_in_blocks
from diskreplay.offline.images import pixel_axes
from diskreplay.offline.quantiles import Blocks, exact_quantiles
from diskreplay.read.column_selection import ColumnSelection, column_names
from diskreplay.read.live_steps import LiveSteps
from diskreplay.segment.paths import leaves, nest, part_at, shown_path
from diskreplay.store.store import Store, handle_of

_VALUES_AT_ONCE = 1 << 20
# More of lossy frames is read at once, so that groups are decoded side by side.
_FRAME_BYTES_AT_ONCE = 32 << 20
_SAMPLED_VALUES, _FEWEST_SAMPLED_ROWS, _MOST_SAMPLED_ROWS = 1 << 22, 64, 1 << 18
# The elements of a step from which on its own axis is long enough.
_NARROW_STEP = 256
_NO_QUANTILES = np.zeros(0)

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
# As a share of the standard deviation.
_TOLERATED_ERROR = 1e-3
# Float64 arithmetic on quantities near 1 leaves errors below this where the result should be 0.
_LEAST_STD = 1e-12
# A wider range is never taken for rounding noise, so distinct integers always count.
_WIDEST_NOISE = 1e-3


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

    def normalize(self, values: Any) -> Array:
        """`(values - mean) / std`, in float32 unless the values are float64.

        An element that varies by no more than rounding noise is only shifted, so it gives about 0.
        """
        array, scale = as_array(values), self._scale()
        if array.dtype.kind in "iu" and array.dtype.itemsize == 8:
            _refuse_rounded_integers(array, scale)
        # Float32 halves the time for images, but would round away what varies around a large mean.
        is_narrow = np.can_cast(array.dtype, np.float32) and _suit_float32(self.mean, scale)
        working = np.float32 if is_narrow else np.float64
        shifted = array.astype(working, copy=False) - self.mean.astype(working)
        normalized: Array = shifted / scale.astype(working)
        return normalized.astype(np.float64 if array.dtype == np.float64 else "f4", copy=False)

    def denormalize(self, values: Any) -> Array:
        """The inverse of `normalize`, as for the actions that a policy predicts.

        It gives float64 also for a column that float32 cannot resolve, such as one of times.
        """
        array, scale = as_array(values), self._scale()
        is_coarse = np.abs(self.mean) * _FLOAT32_EPSILON > _TOLERATED_ERROR * scale
        is_wide = ~self._ends_are_float32() | (np.abs(self.mean) * _FLOAT32_EPSILON > 1)
        dtype = np.float64 if array.dtype == np.float64 or (is_coarse & is_wide).any() else "f4"
        scaled = array.astype(dtype, copy=False) * scale.astype(dtype)
        restored: Array = scaled + self.mean.astype(dtype)
        return restored

    def _scale(self) -> Array:
        """`std`, or 1 for an element that only rounding errors move, such as a parked joint."""
        # All elements share a dtype, so one end that float32 cannot hold rules it out.
        is_float32 = (self._ends_are_float32() | np.isnan(self.min)).all()
        epsilon = _FLOAT32_EPSILON if is_float32 else float(np.finfo(np.float64).eps)
        sizes = np.maximum(np.abs(self.min), np.abs(self.max))
        # Errors around 0 are left by the neighbours' arithmetic, on sizes of about 1 at most.
        largest = min(np.max(sizes, where=np.isfinite(sizes), initial=0), 1.0)
        noise_around_zero = max(2 * epsilon * largest, _LEAST_STD)
        with np.errstate(invalid="ignore"):
            noise_around_mean = np.minimum(4 * epsilon * np.abs(self.mean), _WIDEST_NOISE)
            is_noise = (self.max - self.min <= noise_around_mean) | (self.std < noise_around_zero)
        return np.where(is_noise | (self.min == self.max), 1, self.std)

    def _ends_are_float32(self) -> Array:
        """Where the least and the greatest value suggest that the column is float32."""
        with np.errstate(over="ignore"):
            found: Array = (np.float32(self.min) == self.min) & (np.float32(self.max) == self.max)
        return found


class RunningStats:
    """Of rows of numbers that are seen only once, as they pass.

    Quantiles are exact up to 2**22 values and 2**18 rows, and then go by a random sample of rows.
    """

    def __init__(self) -> None:
        self._moments = _no_moments(0)
        self._sample: list[Array] = []
        self._seen = self._sampled = 0
        self._share = 1.0

    def add(self, rows: Array) -> None:
        """Take some more rows into account."""
        if not self._seen:
            self._moments = _no_moments(rows.shape[1])
        with np.errstate(all="ignore"):
            _accumulate(self._moments, _by_element(rows))
        self._keep(rows, self._share)
        fitting = max(_SAMPLED_VALUES // rows.shape[1], _FEWEST_SAMPLED_ROWS)
        while self._sampled > min(fitting, _MOST_SAMPLED_ROWS):
            sample, self._sample, self._sampled = np.concatenate(self._sample), [], 0
            self._share /= 2
            self._keep(sample, 0.5)

    def result(self, shares: Sequence[float]) -> ColumnStats:
        """With a quantile for each share."""
        moments, sample = self._moments.copy(), np.concatenate(self._sample, dtype=np.float64)
        sample.sort(axis=0)  # NaN comes last.
        places = np.outer(shares, np.maximum((sample == sample).sum(axis=0) - 1, 0))
        below, above = (
            np.take_along_axis(sample, rounded(places).astype(int), 0)
            for rounded in (np.floor, np.ceil)
        )
        with np.errstate(all="ignore"):
            _finish(moments)
            quantiles = np.where(below == above, below, below + (above - below) * (places % 1))
        steps, mean, std, least, most = moments
        return ColumnStats(steps, mean, std, least, most, quantiles)

    def _keep(self, rows: Array, share: float) -> None:
        self._seen += len(rows)
        if share < 1:
            rows = rows[np.random.default_rng(self._seen).random(len(rows)) < share]
        if len(rows):
            self._sample.append(rows.copy())
            self._sampled += len(rows)


def _suit_float32(mean: Array, scale: Array) -> bool:
    return bool(((np.abs(mean) <= 100 * scale) & (scale < 1e30)).all())


def _refuse_rounded_integers(integers: Array, scale: Array) -> None:
    """Raise if float64, in which the statistics are, cannot tell such integers apart."""
    sizes = np.abs(integers.astype(np.float64))
    if ((sizes > 2**53) & (np.spacing(sizes) > _TOLERATED_ERROR * scale)).any():
        raise SchemaError(
            f"Integers as large as {sizes.max():.3g} differ too little for the float64 of the "
            "statistics. Subtract an origin first, as with add_column, and normalize that column."
        )


def column_stats(
    store: Store,
    columns: Iterable[str] | None = None,
    *,
    episodes: Any = None,
    quantiles: Sequence[float] = (0.01, 0.5, 0.99),
    per_channel: bool = False,
) -> dict[str, Any]:
    """A `ColumnStats` over all live steps for each column, nested as the columns are.

    By default it covers each column of real numbers; nested text gets None. `episodes` limits it
    to some ids. Quantiles are exact, and mostly cost two more passes over the column.

    With `per_channel`, an image's pixels are pooled: its height and width become axes of length 1.
    An image is a lossy frame, or has sides of 8 or more, with up to 4 channels first or last;
    without channels, it must hold unsigned integers.
    """
    handle = handle_of(store)
    shares = np.array(
        [
            validation.real("quantiles", each, 1)
            for each in validation.vector("quantiles", quantiles)
        ]
    )
    names = column_names(columns)
    ids = None if episodes is None else np.unique(validation.id_array("episodes", episodes))
    return handle.read(_of_table, names, ids, shares, validation.flag("per_channel", per_channel))


def leaf_stats(store: Store, path: str, ids: Array | None = None) -> ColumnStats:
    """For the one column with this path, without quantiles."""
    return handle_of(store).read(
        lambda steps: _of_runs(steps, path, _live_runs(steps, ids), _NO_QUANTILES)
    )


def final_obs_stats(store: Store, path: str) -> tuple[int, ColumnStats]:
    """The next observations that are no step's `obs`: how many, and a leaf's statistics."""

    def read(steps: LiveSteps) -> tuple[int, ColumnStats]:
        addresses = steps.final_obs_addresses()
        runs = addresses, np.ones_like(addresses)
        return len(addresses), _of_runs(steps, path, runs, _NO_QUANTILES)

    return handle_of(store).read(read)


def _of_table(
    steps: LiveSteps, names: list[str] | None, ids: Array | None, shares: Array, per_channel: bool
) -> dict[str, Any]:
    runs, schema = _live_runs(steps, ids), steps.schema
    real = {path for path, column in schema.columns.items() if column.layout.dtype.kind in "biuf"}
    known = [name for name, tree in schema.tree.items() if real.intersection(leaves(tree))]

    def has_numbers(name: str) -> bool:
        parts = [keys for keys in schema.keys_of([name], [name]) if keys[0] in schema.tree]
        return any(real.intersection(leaves(part_at(schema.tree, keys))) for keys in parts)

    if unknown := [name for name in names or () if not has_numbers(name)]:
        keys = [column.keys for path, column in schema.columns.items() if path in real]
        nested = [shown_path(each) for each in keys if len(each) > 1]
        raise SchemaError(
            f"There is no column of numbers {validation.listed(unknown)}. Choose from "
            f"{validation.listed([*known, *nested])}."
        )

    def of_column(path: str) -> ColumnStats | None:
        return (
            _of_runs(steps, path, runs, shares, per_channel=per_channel) if path in real else None
        )

    chosen = ColumnSelection.named(schema, known if names is None else names)
    return {name: nest(tree, of_column) for name, tree in chosen.trees.items()}


def _live_runs(steps: LiveSteps, ids: Array | None) -> tuple[Array, Array]:
    """The first address and the length of each run of live steps."""
    runs = steps.step_ranges(None if ids is None else steps.require_episodes(np.sort(ids)))
    if not len(runs.counts):
        raise EmptyError(f"There is no step in table {steps.table!r} to take statistics of.")
    return steps.addresses(runs.slice_rows, runs.first), runs.counts


def _of_runs(
    steps: LiveSteps,
    path: str,
    runs: tuple[Array, Array],
    shares: Array,
    *,
    per_channel: bool = False,
) -> ColumnStats:
    column = steps.schema.columns[path]
    shape, dtype = column.layout.shape, column.layout.dtype
    rows = max(_VALUES_AT_ONCE // math.prod(shape), 1)
    # A matrix of floats is seldom a grey image.
    axes = pixel_axes(shape) if len(shape) == 3 or dtype.kind == "u" else None
    pooled = None if not per_channel else (0, 1) if column.lossy else axes

    def blocks() -> Iterator[Array]:
        size = max(rows, _FRAME_BYTES_AT_ONCE // math.prod(shape) if column.lossy else 1)
        for addresses in spread_in_blocks(*runs, 1, size):
            (values,) = steps.scan([path], addresses)
            for block in np.split(values, range(rows, len(values), rows)):
                yield _by_element(block) if pooled is None else _by_channel(block, pooled)

    kept = tuple(1 if axis in (pooled or ()) else size for axis, size in enumerate(shape))
    return _of_blocks(blocks, kept, dtype, shares)


def _by_element(steps: Array) -> Array:
    """A row for each element of a step. NumPy is quick only along a long, contiguous axis."""
    rows = steps.reshape(len(steps), -1).T
    return np.ascontiguousarray(rows) if len(rows) < _NARROW_STEP else rows


def _by_channel(images: Array, axes: tuple[int, int]) -> Array:
    """A contiguous row for each channel, with all pixels."""
    channels_first = np.moveaxis(images, (0, axes[0] + 1, axes[1] + 1), (-3, -2, -1))
    return np.ascontiguousarray(channels_first).reshape(-1, math.prod(channels_first.shape[-3:]))


def _of_blocks(
    blocks: Blocks, shape: tuple[int, ...], dtype: np.dtype[Any], shares: Array
) -> ColumnStats:
    moments, length = _no_moments(math.prod(shape)), 0
    steps = moments[0]
    # A step of many values is taken in parts, which bounds the temporary arrays.
    parts = [slice(at, at + _VALUES_AT_ONCE) for at in range(0, len(steps), _VALUES_AT_ONCE)]
    with np.errstate(all="ignore"):
        for block in blocks():
            length += block.shape[1]
            for part in parts:
                _accumulate(moments[:, part], block[part])
        for part in parts:
            _finish(moments[:, part])
        narrowest = _narrowest(dtype, moments[3].min(), moments[4].max())
        quantiles = exact_quantiles(blocks, narrowest, length, steps, shares)
    steps, mean, std, least, most = (each.reshape(shape) for each in moments)
    return ColumnStats(steps, mean, std, least, most, quantiles.reshape(len(shares), *shape))


def _narrowest(dtype: np.dtype[Any], least: float, most: float) -> np.dtype[Any]:
    """A dtype that holds all values of this one from `least` to `most`."""
    if dtype.kind in "iu":
        for name in ("u1", "i1", "u2", "i2", "u4", "i4"):
            if np.iinfo(name).min <= least and most <= np.iinfo(name).max:
                return np.dtype(name)
    return dtype


def _no_moments(width: int) -> Array:
    """Rows for the count, the mean, the sum of squares, the least value and the greatest."""
    moments = np.zeros((5, width))
    moments[3:] = np.nan
    return moments


def _accumulate(moments: Array, block: Array) -> None:
    """Squares are summed around each block's own mean, so a large mean cancels nothing."""
    steps, mean, squares, least, most = moments
    np.fmin(least, np.fmin.reduce(block, axis=1), out=least)
    np.fmax(most, np.fmax.reduce(block, axis=1), out=most)
    values, is_nan = block.astype(np.float64), block != block
    has_nan = is_nan.any()
    more = block.shape[1] - (is_nan.sum(axis=1) if has_nan else 0)
    if has_nan:
        values[is_nan] = 0
    own_mean = values.sum(axis=1) / np.maximum(more, 1)
    values -= own_mean[:, None]
    if has_nan:
        values[is_nan] = 0
    own_squares = np.einsum("ij,ij->i", values, values)
    distance, share = own_mean - mean, more / np.maximum(steps + more, 1)
    squares += own_squares + distance**2 * steps * share
    mean += distance * share
    steps += more


def _finish(moments: Array) -> None:
    """Settle the means that are infinite or unknown, and turn the squares into deviations."""
    steps, mean, squares, least, most = moments
    infinite = np.where(np.isinf(least), least, 0) + np.where(np.isinf(most), most, 0)
    mean[:] = np.where(steps > 0, np.where(infinite == 0, mean, infinite), np.nan)
    np.sqrt(squares / steps, out=squares)
