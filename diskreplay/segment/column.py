"""One column's values: from what users pass to what is stored, and back."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from diskreplay._util.arrays import Array, as_array, innermost, objects, require_memory
from diskreplay._util.validation import brief
from diskreplay.errors import SchemaError
from diskreplay.segment import json_values, precision
from diskreplay.segment.codecs import BytesCodec, Codec, NumberCodec, TextCodec
from diskreplay.segment.frames.choice import frame_codec
from diskreplay.segment.frames.codec import LONGEST_SIDE, FrameCodec, is_frame_shape
from diskreplay.segment.frames.options import Lossy
from diskreplay.segment.layout import Layout
from diskreplay.segment.paths import Keys, path_of
from diskreplay.storage import fields

# "text" and "json" columns both hold a JSON document a row; in "text" it is always a string.
Encoding = Literal["raw", "text", "json", "bytes"]

MOST_AXES = 32
MOST_CHUNK_ROWS = 1024
_VECTOR_CHUNK_BYTES = 3072
_IMAGE_CHUNK_BYTES = 65536
_SMALLEST_IMAGE = 1024
TEXT_LAYOUT = Layout(np.dtype(object), (), 32)
# A value may be as large as an image, and is not compressed along with its neighbours.
BYTES_LAYOUT = Layout(np.dtype(object), (), 1)
_CODECS: Mapping[Encoding, Callable[[Layout], Codec]] = {
    "raw": NumberCodec,
    "text": TextCodec,
    "json": TextCodec,
    "bytes": BytesCodec,
}

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass
class Column:
    """One leaf of a schema. With the `keys` ("obs", "arm"), its `path` is obs/arm.

    Its `label` for messages is 'obs'['arm'].

    A `lossy` column has two forms: frames, which users add and read, and packets, which are stored.
    A column that was added or replaced later has a random `revision`, which its values bear.
    """

    keys: Keys
    layout: Layout
    encoding: Encoding = "raw"
    lossy: FrameCodec | None = None
    revision: str = ""

    def __post_init__(self) -> None:
        dtype = self.layout.dtype
        self.codec = _CODECS[self.encoding](self.layout)
        self.label = label_of(self.keys)
        self.path = path_of(self.keys)
        self._raw_shape = self.layout.shape if self.encoding == "raw" else None
        self._plain_scalars = _plain_scalars(dtype) if self._raw_shape == () else {}
        is_narrow = dtype in precision.COARSE_FROM
        self._guard = precision.RoundingGuard(self.label, dtype) if is_narrow else None
        # A velocity may round to 0, or to the one before. A p-value or a latitude may not.
        self._collapse_guard = None
        if is_narrow and self.keys[0] not in precision.FLOAT32_NAMES:
            size = math.prod(self.layout.shape)
            self._collapse_guard = precision.CollapseGuard(self.label, dtype, size)
        self._coarse_from = precision.COARSE_FROM.get(dtype, 0.0)
        self._largest = float(np.finfo(dtype).max) if is_narrow else 0.0
        self._smallest = float(np.finfo(dtype).tiny) if is_narrow else 0.0
        if self._collapse_guard is not None:
            self._plain_scalars = {bool: True, dtype.type: True} if self._plain_scalars else {}

    @property
    def blank(self) -> object:
        """What a padded row holds."""
        return {"text": '""', "json": "{}"}.get(self.encoding, self.codec.padding)

    @property
    def frame_codec(self) -> FrameCodec | None:
        """What turns its rows into packets, if they are frames that have yet to be encoded."""
        return self.lossy if self.encoding == "raw" else None

    def as_stored(self) -> "Column":
        """The column that segments hold: this one, or that of its packets."""
        if self.lossy is None:
            return self
        layout = replace(BYTES_LAYOUT, chunk_rows=self.lossy.chunk_rows)
        return replace(self, layout=layout, encoding="bytes")

    def with_codec(self, options: Lossy) -> "Column":
        """The same values, stored with loss. Raises unless they are frames."""
        dtype, shape = self.layout.dtype, self.layout.shape
        if dtype != np.uint8 or not is_frame_shape(shape):
            got = self.encoding if self.layout.is_variable else f"{dtype} of shape {shape}"
            is_transposed = dtype == np.uint8 and is_frame_shape((*shape[1:], *shape[:1]))
            remedy = "Move the channels last" if is_transposed else "Convert it"
            raise SchemaError(
                f"{options} takes uint8 frames of shape (height, width) or (height, width, 1 or "
                f"3), with sides of up to {LONGEST_SIDE:,}, but a step of {self.label} is {got}. "
                f"{remedy}, or leave it out of `codecs`."
            )
        return lossy_column(self.keys, frame_codec(options, shape))

    def rows(self, value: object) -> Array:
        """`value`, which has a leading axis, in the stored form. May share its memory."""
        try:
            return self._rows(value)
        except MemoryError as error:
            raise _out_of_memory(self.label, error) from error

    def _rows(self, value: object) -> Array:
        if self.encoding != "raw":
            items = _items(self.label, value)
            return objects(map(self.row, items), len(items))
        array = numeric(self.label, value)
        if array.ndim == 0:
            raise SchemaError(_no_time_axis(self.label))
        if array.shape[1:] != self.layout.shape and len(array):
            raise self._wrong_shape(array.shape[1:])
        if len(array) > fields.MOST_STEPS:
            raise SchemaError(
                f"{self.label} has {len(array):,} rows, and one call takes at most "
                f"{fields.MOST_STEPS:,}. Pass them to add() in parts."
            )
        require_memory(len(array) * self.layout.row_bytes)
        return self._cast(array, one_step=False)

    def row(self, value: object) -> object:
        """One step's `value` in the stored form. May share its memory."""
        given: Any = value
        if type(value) is np.ndarray:
            if given.dtype is self.layout.dtype and given.shape == self._raw_shape:
                return value
        elif (bound := self._plain_scalars.get(type(value))) and (
            bound is True or -bound < given < bound
        ):
            return value
        elif (
            isinstance(value, float)
            and self._guard is not None
            and self._raw_shape == ()
            and (self._smallest <= (size := abs(value)) < self._largest or not size)
        ):
            if size >= self._coarse_from:
                self._guard.check_step(value, size)
            if self._collapse_guard is not None:
                self._collapse_guard.check_number(float(value))
            return value
        if self.encoding == "json":
            return to_json(self.label, value)
        if self.encoding == "bytes":
            return _as_bytes(self.label, value)
        if self.encoding == "text":
            if isinstance(value, np.ndarray) and value.ndim == 0:
                value = value.item()
            if not isinstance(value, str):
                raise SchemaError(f"{self.label} holds text, got {brief(value)}. Pass a str.")
            return _within_limit(self.label, _dumps(value))
        array = value if type(value) is np.ndarray else numeric(self.label, value)
        if array.shape != self.layout.shape:
            raise self._wrong_shape(array.shape)
        if array.dtype == self.layout.dtype:
            return array
        return self._cast(numeric(self.label, array) if array is value else array, one_step=True)

    def _wrong_shape(self, shape: tuple[int, ...]) -> SchemaError:
        return SchemaError(
            f"{self.label} has shape {self.layout.shape} a step in this table, got {shape}. "
            "Reshape it, or use another table."
        )

    def _cast(self, array: Array, *, one_step: bool) -> Array:
        dtype = self.layout.dtype
        if array.dtype == dtype or not array.size:
            return array.astype(dtype, copy=False)
        if self._guard is None or array.dtype.kind != "f" or array.itemsize < dtype.itemsize:
            return self._cast_keeping_meaning(array)
        size = precision.peak(array)
        cast = array.astype(dtype) if size < self._largest else self._cast_keeping_meaning(array)
        if self._collapse_guard is not None:
            precision.refuse_underflow(self.label, array, cast)
            if not one_step:
                self._collapse_guard.check_rows(array)
            elif array.ndim:
                self._collapse_guard.check_array(array)
            else:
                self._collapse_guard.check_number(float(array))
        if size < self._coarse_from:
            return cast
        if one_step:
            self._guard.check_step(array, size)
        else:
            self._guard.check_rows(array)
        return cast

    def _cast_keeping_meaning(self, array: Array) -> Array:
        if (cast := cast_keeping_meaning(array, self.layout.dtype)) is None:
            raise SchemaError(
                f"{self.label} has dtype {self.layout.dtype} in this table, and these "
                f"{array.dtype} values would not keep their meaning in it. Convert them yourself "
                f"if that loses nothing, or use a table whose first add has {array.dtype} values."
            )
        return cast


def lossy_column(keys: Keys, codec: FrameCodec) -> Column:
    """A column of frames. Each is cached by itself."""
    return Column(keys, Layout(np.dtype(np.uint8), codec.shape, 1), "raw", codec)


def label_of(keys: Keys) -> str:
    """The name of a nested column as Python would index it, with control characters escaped."""
    return repr(keys[0]) + "".join(f"[{key!r}]" for key in keys[1:])


def infer_column(keys: Keys, value: object, *, one_step: bool, is_rewards: bool) -> Column:
    """The column whose first values are `value`."""
    label = label_of(keys)
    first = innermost(value)[0]
    if isinstance(first, np.ndarray) and first.dtype.kind in "SUTO" and first.size:
        first = first.flat[0]
    if isinstance(first, str) and not is_rewards:
        return Column(keys, TEXT_LAYOUT, "text")
    if isinstance(first, bytes) and not is_rewards:
        return Column(keys, BYTES_LAYOUT, "bytes")
    array = numeric(label, value)
    if array.ndim == 0 and not one_step:
        raise SchemaError(_no_time_axis(label))
    dtype = array.dtype.newbyteorder("=")
    python_floats = dtype == np.float64 and type(first) in (float, int, bool)
    if python_floats and keys[0] in precision.FLOAT32_NAMES:
        is_wide = precision.needs_float64(array[None] if one_step else array)
        dtype = np.dtype(np.float64 if is_wide else np.float32)
    elif is_rewards and dtype.kind in "biu":
        dtype = np.dtype(np.float32)
    return number_column(keys, dtype, array.shape if one_step else array.shape[1:])


def number_column(keys: Keys, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Column:
    """A column whose steps have this dtype and shape."""
    label = label_of(keys)
    if len(shape) > MOST_AXES:
        raise SchemaError(f"{label} has {len(shape)} axes a step, and the most is 32. Reshape it.")
    row_bytes = Layout(dtype, shape, 1).row_bytes
    if not 0 < row_bytes <= fields.LARGEST_STEP:
        raise SchemaError(
            f"{label} has shape {shape} a step, which is {row_bytes:,} bytes; a column takes 1 "
            "byte to 256 MiB a step. Leave it out, or split it."
        )
    # Neighbouring frames are alike, so images gain from large chunks. Vectors only read slower.
    is_image = row_bytes >= _SMALLEST_IMAGE and (len(shape) > 1 or dtype.itemsize == 1)
    fitting = (_IMAGE_CHUNK_BYTES if is_image else _VECTOR_CHUNK_BYTES) // row_bytes
    chunk_rows = min(1 << max(fitting.bit_length() - 1, 0), MOST_CHUNK_ROWS)
    return Column(keys, Layout(np.dtype(dtype.name), shape, chunk_rows))


def numeric(label: str, value: object) -> Array:
    """`value` as an array of numbers."""
    if isinstance(value, np.ma.MaskedArray):
        raise SchemaError(f"{label} is a masked array, whose mask would be lost. Pass .filled().")
    try:
        array = as_array(value)
    except MemoryError as error:
        raise _out_of_memory(label, error) from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise SchemaError(
            f"{label} is ragged, or not an array ({error}). Every step needs the same shape."
        ) from error
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        first = array.flat[0] if array.size else None
        remedy = (
            "Pass a dict of arrays, not a list of dicts; only 'infos' takes those."
            if isinstance(first, Mapping)
            else "A column holds numbers of up to 64 bits, booleans, or one str or bytes a step."
        )
        raise SchemaError(
            f"{label} should hold numbers, got {brief(first)} ({array.dtype}). {remedy}"
        )
    if isinstance(value, list):
        precision.refuse_rounded_integers(label, value, array)
    return array


def to_json(label: str, value: object) -> str:
    """JSON for a value made of dicts, lists, text and numbers. Arrays become lists."""
    if type(value) is dict and not value:
        return "{}"
    plain = json_values.in_json_types(label, value)
    try:
        document = _dumps(plain)
    except ValueError as error:
        raise SchemaError(
            f"{label} holds an integer too long for JSON. Pass it as text."
        ) from error
    return _within_limit(label, document)


def from_json(documents: Array) -> Array:
    """Fresh Python values for an array of JSON documents. Raises ValueError on damage."""
    try:
        parsed = json.loads(f"[{','.join(documents.flat)}]")
    except RecursionError as error:
        raise ValueError("a JSON value is nested too deeply") from error
    if len(parsed) != documents.size:
        raise ValueError("a row holds more than one JSON value")
    return objects(parsed, len(parsed)).reshape(documents.shape)


def _plain_scalars(dtype: np.dtype[Any]) -> dict[type, float]:
    """The scalar types that need no check: True for any value, or a limit on `abs(value)`."""
    found: dict[type, float] = {bool: True}
    if dtype.kind == "f":
        found[float] = found[np.float64] = precision.COARSE_FROM.get(dtype, True)
    elif dtype.kind == "i":
        found[int] = np.iinfo(dtype).max
    return found | {dtype.type: True}


def _within_limit(label: str, document: str) -> str:
    if len(document) > fields.LARGEST_TEXT:
        raise json_values.too_large(label)
    return document


def _as_bytes(label: str, value: object) -> bytes:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, bytes | bytearray | memoryview):
        raise SchemaError(f"{label} holds bytes, got {brief(value)}. Pass one bytes value a step.")
    if (size := memoryview(value).nbytes) > fields.LARGEST_STEP:
        raise SchemaError(f"{label} has a value of {size:,} bytes, and the most is 256 MiB.")
    return value if type(value) is bytes else memoryview(value).tobytes()


def _items(label: str, value: object) -> list[Any]:
    if isinstance(value, np.ndarray) and value.ndim:
        return list(value)
    if not isinstance(value, list | tuple):
        raise SchemaError(
            f"{label} needs a list with one entry a step, got a {type(value).__name__}."
        )
    return list(value)


def _out_of_memory(label: str, error: MemoryError) -> SchemaError:
    reason = f" ({error})" if str(error) else ""
    return SchemaError(f"{label} does not fit in memory{reason}. Pass it to add() in parts.")


def _no_time_axis(label: str) -> str:
    return (
        f"{label} is a single value, but needs one row a step. Use add_step for one step; and "
        "pass steps as a list or an array, because a tuple means nested columns."
    )


def cast_keeping_meaning(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """The values as `dtype`; None if more than the rounding of floats would change them."""
    source, target = array.dtype.kind, dtype.kind
    if (source == "c" and target != "c") or (source == "f" and target in "iu"):
        return None
    if source in "iu" and target in "iu":
        limits = np.iinfo(dtype)
        fits = limits.min <= int(array.min()) and int(array.max()) <= limits.max
        return array.astype(dtype) if fits else None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if source in "fc" and target in "fc":  # Rounding is fine; overflow is not.
            kept = np.isinf(cast) == np.isinf(array)
        else:
            kept = (cast.real.astype(array.dtype) == array) & np.isfinite(cast)
    return cast if kept.all() else None
