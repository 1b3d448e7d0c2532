"""Gymnasium spaces as JSON, and their values in the stored form."""

import math
from typing import Any, Protocol

import numpy as np

from diskreplay._util import extras
from diskreplay._util.arrays import from_tensor
from diskreplay.errors import SchemaError
from diskreplay.segment import precision
from diskreplay.segment.column import label_of
from diskreplay.segment.paths import Keys

spaces = extras.require("gymnasium.spaces", "gymnasium")


def to_json(space: Any) -> dict[str, Any]:
    """A description from which `from_json` makes an equal space."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {name: to_json(each) for name, each in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": list(map(to_json, space))}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **lengths, "charset": "".join(space.character_list)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Discrete):
        return {
            "type": "Discrete",
            "n": int(space.n),
            "start": int(space.start),
            "dtype": _dtype_of(space).name,
        }
    if isinstance(space, spaces.MultiDiscrete):
        arrays = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **arrays, "dtype": _dtype_of(space).name}
    if isinstance(space, spaces.Box):
        dtype = _dtype_of(space)
        bounds = {"low": _bound(space.low, dtype), "high": _bound(space.high, dtype)}
        return {"type": "Box", **bounds, "shape": list(space.shape), "dtype": dtype.name}
    raise SchemaError(
        f"A {type(space).__name__} space has no fixed shape, so it cannot be stored. Wrap the "
        "environment to give Box, Discrete, MultiDiscrete, MultiBinary or Text spaces."
    )


def from_json(content: dict[str, Any]) -> Any:
    """The space that `to_json` described."""
    kind, options = content["type"], {k: v for k, v in content.items() if k != "type"}
    if kind == "Dict":
        return spaces.Dict([(name, from_json(each)) for name, each in options["spaces"].items()])
    if kind == "Tuple":
        return spaces.Tuple(list(map(from_json, options["spaces"])))
    if kind == "Box":
        for name in ("low", "high"):
            options[name] = np.full(options["shape"], np.array(options[name], options["dtype"]))
    if kind == "Discrete" and options["dtype"] == "int64":
        del options["dtype"]  # Older versions of Gymnasium have no such argument.
    if kind not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text"):
        raise SchemaError(f"The store describes a space of the unknown type {kind!r:.40}.")
    return getattr(spaces, kind)(**options)


def zeros(space: Any) -> Any:
    """A value in the stored form that is all zeros and empty texts, even if the space lacks it."""
    if isinstance(space, spaces.Dict):
        return {name: zeros(part) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(zeros, space))
    return "" if isinstance(space, spaces.Text) else np.zeros(space.shape, _dtype_of(space))


class Converter(Protocol):
    """Gives one environment's successive values of a column their stored form."""

    def __call__(self, value: Any, count: int | None = None) -> Any:
        """A copy of a value, or of a batch of `count`, as the space nests, shapes and types it."""


def converter(keys: Keys, space: Any) -> Converter:
    """The converter for the part of a step at `keys`, whose values are of this space."""
    if isinstance(space, spaces.Dict):
        by_name = {name: converter((*keys, name), part) for name, part in space.items()}
        return lambda value, count=None: {
            name: convert(value[name], count) for name, convert in by_name.items()
        }
    if isinstance(space, spaces.Tuple):
        in_order = [converter((*keys, index), part) for index, part in enumerate(space)]
        return lambda value, count=None: tuple(
            convert(part, count) for convert, part in zip(in_order, value, strict=True)
        )
    if isinstance(space, spaces.Text):
        return lambda value, count=None: value if count is None else np.array(value, object)
    return _ArrayConverter(keys, space).convert


class _ArrayConverter:
    """For a space whose values are single arrays or numbers."""

    def __init__(self, keys: Keys, space: Any) -> None:
        self._keys, self._space = keys, space
        self._dtype, self._shape = _dtype_of(space), tuple(space.shape)
        self._guards: dict[tuple[int, ...], precision.RoundingGuard] = {}

    def convert(self, value: Any, count: int | None = None) -> Any:
        """See `Converter`."""
        shape = self._shape if count is None else (count, *self._shape)
        if type(value) is np.ndarray and value.dtype == self._dtype and value.shape == shape:
            return value.copy()
        if type(value) is self._dtype.type and not shape:  # A scalar cannot change.
            return value
        space, array = self._space, np.array(from_tensor(value))
        cast = converted(array, self._dtype)
        if array.size != math.prod(shape) or not (
            cast is array or cast.dtype.kind == "f" or np.array_equal(cast, array)
        ):
            raise SchemaError(f"{array!r:.80} is not a value of the space {space}.")
        if array.shape != shape and not has_axes_of(array, shape):
            raise SchemaError(
                f"The space {space} needs the shape {shape}, got {array.shape}. Make the "
                "environment declare the shape that it gives."
            )
        if array.itemsize > cast.itemsize and cast.dtype in precision.COARSE_FROM and array.size:
            self._refuse_clock(array, cast.dtype)
        return cast.reshape(shape)

    def _refuse_clock(self, array: Any, dtype: np.dtype[Any]) -> None:
        if (size := precision.peak(array)) < precision.COARSE_FROM[dtype]:
            return
        if array.shape not in self._guards:
            remedy = (
                "Declare the space with dtype=np.float64 and record into another table, or "
                f"subtract an offset. If the rounding does no harm, make the values {dtype}"
            )
            self._guards[array.shape] = precision.RoundingGuard(label_of(self._keys), dtype, remedy)
        self._guards[array.shape].check_step(array.astype(np.float64), size)


def converted(array: Any, dtype: np.dtype[Any]) -> Any:
    """The array as `dtype`. Raises where a finite value would become infinite."""
    if array.dtype == dtype:
        return array
    try:
        with np.errstate(over="raise", under="ignore"):
            return array.astype(dtype)
    except FloatingPointError as error:
        raise SchemaError(
            f"{array!r:.80} is too large for {dtype}, as which it is recorded. Scale it down."
        ) from error


def has_axes_of(array: Any, shape: tuple[int, ...]) -> bool:
    """Whether it has that shape, but for axes of size 1 and for last axes that are flattened."""
    own, wanted = ([size for size in each if size != 1] for each in (array.shape, shape))
    return bool(array.size == math.prod(shape)) and own[:-1] == wanted[: max(len(own) - 1, 0)]


def _dtype_of(space: Any) -> np.dtype[Any]:
    """Programs set `space.dtype = np.float32`, which is a type and no dtype, on any space."""
    dtype: np.dtype[Any] = np.dtype(space.dtype)
    is_discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    return np.dtype(np.int64) if is_discrete and dtype.kind not in "iu" else dtype


def _bound(array: Any, dtype: np.dtype[Any]) -> Any:
    """One number if all are the same. JSON has no infinity, so that is text."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            array = np.where(np.isinf(cast := array.astype(dtype)), cast, array)
    values = array.astype(object)
    values[np.isinf(array)] = array[np.isinf(array)].astype(str)
    return values.item(0) if array.size and (array == array.flat[0]).all() else values.tolist()
