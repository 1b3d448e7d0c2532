"""One column of a table, and the conversion of its values from what users pass to what is stored.

A column's first values fix its dtype and shape (`infer_column`). Later values are cast to that
dtype only if they keep their meaning. Floats may be rounded, unless `precision.py` finds that the
rounding does harm.
"""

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

# A "raw" column holds numbers, and a "bytes" column one bytes value in each row. "text" and "json"
# columns both hold a JSON document in each row; in "text" that document is always a string.
# Code in other folders also tests for "raw" to tell numbers from the rest. A new encoding must be
# parsed in `column_json.py`, and named in `storage/features.py` so that older versions refuse it.
Encoding = Literal["raw", "text", "json", "bytes"]

PADDING_ADVICE = (
    "If its length changes from step to step, pad it to one length and store the count beside it: "
    'see "Lengths that change" in docs/storing.md.'
)

MOST_AXES = 32
MOST_CHUNK_ROWS = 1024
# The most bytes in a chunk of several rows, and the row size from which a row may be an image.
_VECTOR_CHUNK_BYTES = 3072
_IMAGE_CHUNK_BYTES = 65536
_SMALLEST_IMAGE = 1024
TEXT_LAYOUT = Layout(np.dtype(object), (), 32)
# A bytes value may be as large as an image, and is not compressed, so each is a chunk of its own.
BYTES_LAYOUT = Layout(np.dtype(object), (), 1)
_CODECS: Mapping[Encoding, Callable[[Layout], Codec]] = {
    "raw": NumberCodec,
    "text": TextCodec,
    "json": TextCodec,
    "bytes": BytesCodec,
}

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(slots=True)
class EncodedJson:
    """Input for a JSON column, encoded and within limits: one document, or an array of them."""

    documents: Any

    def decoded(self) -> Any:
        """Return the document's value, or a list with that of each document."""
        documents = self.documents
        return json.loads(documents) if type(documents) is str else list(map(json.loads, documents))


@dataclass
class Column:
    """One leaf of a schema.

    A lossy column has two forms. Users add and read frames, and this is the form that a schema
    holds. Segments hold packets, and `as_stored` returns that form.

    Attributes:
        keys: The keys that lead to the column, such as ("obs", "arm").
        layout: The dtype and shape of a step, and the rows in a chunk.
        encoding: What a row holds; see `Encoding`.
        lossy: The codec that turns frames into packets; None for a lossless column.
        revision: Empty for a column of the table's first add. A column that was added or replaced
            later has a random string, which tells its files from those of a column it replaced.
        codec: The lossless codec for the column's chunks.
        path: The column's name in segments and inside the library, such as "obs/arm".
        label: The column's name in error messages, such as 'obs'['arm'].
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
        # The rest serves the checks of input. `_raw_shape` is None unless the column has numbers.
        self._raw_shape = self.layout.shape if self.encoding == "raw" else None
        self._unchecked_scalars = _unchecked_scalars(dtype) if self._raw_shape == () else {}
        # Only float16 and float32 columns round their input, and so need guards.
        is_narrow = dtype in precision.COARSE_FROM
        self._rounding_guard = precision.RoundingGuard(self.label, dtype) if is_narrow else None
        # Observations, actions and rewards get no second guard: a velocity may round to 0, or to
        # the value before it. In another column, such as a p-value or a latitude, that is a loss.
        self._collapse_guard = None
        if is_narrow and self.keys[0] not in precision.FLOAT32_NAMES:
            size = math.prod(self.layout.shape)
            self._collapse_guard = precision.CollapseGuard(self.label, dtype, size)
        self._coarse_from = precision.COARSE_FROM.get(dtype, 0.0)
        self._largest = float(np.finfo(dtype).max) if is_narrow else 0.0
        self._smallest = float(np.finfo(dtype).tiny) if is_narrow else 0.0
        if self._collapse_guard is not None:  # That guard must see every float that is rounded.
            self._unchecked_scalars = (
                {bool: True, dtype.type: True} if self._unchecked_scalars else {}
            )

    @property
    def blank(self) -> object:
        """The stored value of a row that holds nothing, such as padding."""
        return {"text": '""', "json": "{}"}.get(self.encoding, self.codec.padding)

    @property
    def frame_codec(self) -> FrameCodec | None:
        """The lossy codec if the rows are frames; None if they are packets or lossless."""
        return self.lossy if self.encoding == "raw" else None

    def as_stored(self) -> "Column":
        """Return the column as segments hold it: itself, or for a lossy column its packets."""
        if self.lossy is None:
            return self
        layout = replace(BYTES_LAYOUT, chunk_rows=self.lossy.chunk_rows)
        return replace(self, layout=layout, encoding="bytes")

    def with_codec(self, options: Lossy) -> "Column":
        """Return a lossy column for the same values. Raises SchemaError unless they are frames."""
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
        """Check `value`, which has a leading time axis, and return it in the stored form.

        The result may share memory with `value`. Raises SchemaError if the value does not fit.
        """
        untyped: Any = value
        layout = self.layout
        try:
            if self.encoding != "raw":
                return self._variable_rows(value)
            has_right_dtype = type(value) is np.ndarray and untyped.dtype is layout.dtype
            array: Array = untyped if has_right_dtype else numeric(self.label, value)
            if not (shape := array.shape):
                raise SchemaError(_no_time_axis_message(self.label))
            count = shape[0]
            if shape[1:] != layout.shape and count:
                raise self._wrong_shape_error(shape[1:])
            if count > fields.MOST_STEPS:
                raise SchemaError(
                    f"{self.label} has {count:,} rows, and one call takes at most "
                    f"{fields.MOST_STEPS:,}. Pass them to add() in parts."
                )
            require_memory(count * layout.row_bytes)
            return array if has_right_dtype else self._cast(array, one_step=False)
        except MemoryError as error:
            raise _out_of_memory_error(self.label, error) from error

    def _variable_rows(self, value: object) -> Array:
        """Like `rows`, for a column of text, JSON or bytes."""
        if type(value) is EncodedJson:
            documents: Array = value.documents
            return documents
        items = _as_list(self.label, value)
        return objects(map(self.row, items), len(items))

    def row(self, value: object) -> object:
        """Check one step's `value`, and return what to assign to a row of the column's array.

        The result may be `value` itself, or share memory with it. Raises SchemaError if the value
        does not fit.
        """
        # Every `add_step` calls this for every column. So three fast paths come first, which make
        # no array: an array that is right already, a scalar that needs no check, and a Python float
        # in the normal range of a narrower column, which only the guards need to see.
        untyped: Any = value
        if type(value) is np.ndarray:
            if untyped.dtype is self.layout.dtype and untyped.shape == self._raw_shape:
                return value
        elif (bound := self._unchecked_scalars.get(type(value))) and (
            bound is True or -bound < untyped < bound
        ):
            return value
        elif (
            isinstance(value, float)
            and self._rounding_guard is not None
            and self._raw_shape == ()
            and (self._smallest <= (magnitude := abs(value)) < self._largest or not magnitude)
        ):
            if magnitude >= self._coarse_from:
                self._rounding_guard.check_step(value, magnitude)
            if self._collapse_guard is not None:
                self._collapse_guard.check_number(float(value))
            return value
        if self.encoding == "json":
            return untyped.documents if type(value) is EncodedJson else to_json(self.label, value)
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
            raise self._wrong_shape_error(array.shape)
        if array.dtype == self.layout.dtype:
            return array
        return self._cast(numeric(self.label, array) if array is value else array, one_step=True)

    def _wrong_shape_error(self, shape: tuple[int, ...]) -> SchemaError:
        remedy = "Reshape it, or use another table."
        if len(shape) == len(self.layout.shape):
            remedy += f" {PADDING_ADVICE}"
        return SchemaError(
            f"{self.label} has shape {self.layout.shape} a step in this table, got {shape}. "
            + remedy
        )

    def _cast(self, array: Array, *, one_step: bool) -> Array:
        """Cast numbers to the column's dtype. Floats that are rounded must also pass the guards."""
        dtype = self.layout.dtype
        if array.dtype == dtype or not array.size:
            return array.astype(dtype, copy=False)
        if (
            self._rounding_guard is None
            or array.dtype.kind != "f"
            or array.itemsize < dtype.itemsize
        ):
            return self._cast_keeping_meaning(array)
        peak = precision.peak(array)
        cast = array.astype(dtype) if peak < self._largest else self._cast_keeping_meaning(array)
        if self._collapse_guard is not None:
            precision.refuse_underflow(self.label, array, cast)
            if not one_step:
                self._collapse_guard.check_rows(array)
            elif array.ndim:
                self._collapse_guard.check_array(array)
            else:
                self._collapse_guard.check_number(float(array))
        if peak < self._coarse_from:
            return cast
        if one_step:
            self._rounding_guard.check_step(array, peak)
        else:
            self._rounding_guard.check_rows(array)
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
    """Return a lossy column of frames. A chunk is one row, so each frame is cached by itself."""
    return Column(keys, Layout(np.dtype(np.uint8), codec.shape, 1), "raw", codec)


def label_of(keys: Keys) -> str:
    """Return a column's name for messages: as Python would index it, with escapes as in `repr`."""
    return repr(keys[0]) + "".join(f"[{key!r}]" for key in keys[1:])


def infer_column(keys: Keys, value: object, *, one_step: bool, is_rewards: bool) -> Column:
    """Return the column at `keys` whose first values are `value`.

    With `one_step`, `value` has no time axis. Numbers keep their dtype, with two exceptions that
    become float32: Python floats under one of `precision.FLOAT32_NAMES`, unless they need float64;
    and rewards that are integers or booleans.
    """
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
        raise SchemaError(_no_time_axis_message(label))
    dtype = array.dtype.newbyteorder("=")
    are_python_floats = dtype == np.float64 and type(first) in (float, int, bool)
    if are_python_floats and keys[0] in precision.FLOAT32_NAMES:
        is_wide = precision.needs_float64(array[None] if one_step else array)
        dtype = np.dtype(np.float64 if is_wide else np.float32)
    elif is_rewards and dtype.kind in "biu":
        dtype = np.dtype(np.float32)
    return number_column(keys, dtype, array.shape if one_step else array.shape[1:])


def number_column(keys: Keys, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Column:
    """Return a column of numbers whose steps have this dtype and shape, and choose its chunks."""
    label = label_of(keys)
    if len(shape) > MOST_AXES:
        raise SchemaError(f"{label} has {len(shape)} axes a step, and the most is 32. Reshape it.")
    row_bytes = Layout(dtype, shape, 1).row_bytes
    if not 0 < row_bytes <= fields.LARGEST_STEP:
        remedy = "Leave it out, or split it." if row_bytes else f"Leave it out. {PADDING_ADVICE}"
        raise SchemaError(
            f"{label} has shape {shape} a step, which is {row_bytes:,} bytes; a column takes 1 "
            f"byte to 256 MiB a step. {remedy}"
        )
    # Neighbouring images are alike, so they compress better in large chunks. For vectors, large
    # chunks would only make reads slower. The rows of a chunk are rounded down to a power of two.
    is_image = row_bytes >= _SMALLEST_IMAGE and (len(shape) > 1 or dtype.itemsize == 1)
    rows_that_fit = (_IMAGE_CHUNK_BYTES if is_image else _VECTOR_CHUNK_BYTES) // row_bytes
    chunk_rows = min(1 << max(rows_that_fit.bit_length() - 1, 0), MOST_CHUNK_ROWS)
    return Column(keys, Layout(np.dtype(dtype.name), shape, chunk_rows))


def numeric(label: str, value: object) -> Array:
    """Return `value` as an array of numbers, or raise a SchemaError that names it by `label`."""
    if isinstance(value, np.ma.MaskedArray):
        raise SchemaError(f"{label} is a masked array, whose mask would be lost. Pass .filled().")
    try:
        array = as_array(value)
    except MemoryError as error:
        raise _out_of_memory_error(label, error) from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise SchemaError(
            f"{label} is ragged, or not an array ({error}). Every step needs the same shape. "
            + PADDING_ADVICE
        ) from error
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":  # "gG" are long doubles.
        first = array.flat[0] if array.size else None
        remedy = (
            "Pass a dict of arrays, not a list of dicts; only 'infos' takes those."
            if isinstance(first, Mapping)
            else "A column holds numbers of up to 64 bits, booleans, or one str or bytes a step."
        )
        if isinstance(first, np.ndarray | list):
            remedy = f"Stack the steps into one array. {PADDING_ADVICE}"
        raise SchemaError(
            f"{label} should hold numbers, got {brief(first)} ({array.dtype}). {remedy}"
        )
    if isinstance(value, list):
        precision.refuse_rounded_integers(label, value, array)
    return array


def to_json(label: str, value: object, *, lenient: bool = False, depth: int = 0) -> str:
    """Return the JSON for a value made of dicts, lists, text and numbers. Arrays become lists.

    See `json_values.in_json_types` for the options.
    """
    if type(value) is dict and not value:
        return "{}"
    plain = json_values.in_json_types(label, value, lenient=lenient, depth=depth)
    try:
        document = _dumps(plain)
    except ValueError as error:
        raise SchemaError(
            f"{label} holds an integer too long for JSON. Pass it as text."
        ) from error
    return _within_limit(label, document)


def from_json(documents: Array) -> Array:
    """Parse an array of JSON documents into an object array of new Python values.

    Raises ValueError on damage. The documents are joined, so that the parser is called only once.
    """
    try:
        parsed = json.loads(f"[{','.join(documents.flat)}]")
    except RecursionError as error:
        raise ValueError("a JSON value is nested too deeply") from error
    if len(parsed) != documents.size:
        raise ValueError("a row holds more than one JSON value")
    return objects(parsed, len(parsed)).reshape(documents.shape)


def _unchecked_scalars(dtype: np.dtype[Any]) -> dict[type, float]:
    """Return the types of scalar that a column of `dtype` takes without further checks.

    Each type maps to True if any value will do, or else to a bound that `abs(value)` must be below.
    """
    bounds: dict[type, float] = {bool: True}
    if dtype.kind == "f":
        bounds[float] = bounds[np.float64] = precision.COARSE_FROM.get(dtype, True)
    elif dtype.kind == "i":
        bounds[int] = np.iinfo(dtype).max
    return bounds | {dtype.type: True}


def _within_limit(label: str, document: str) -> str:
    """Return the JSON document, or raise SchemaError if it is too long to store."""
    if len(document) > fields.LARGEST_TEXT:
        raise json_values.too_large(label)
    return document


def _as_bytes(label: str, value: object) -> bytes:
    """Return one step's value of a bytes column as `bytes`, or raise SchemaError."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, bytes | bytearray | memoryview):
        raise SchemaError(f"{label} holds bytes, got {brief(value)}. Pass one bytes value a step.")
    if (size := memoryview(value).nbytes) > fields.LARGEST_STEP:
        raise SchemaError(f"{label} has a value of {size:,} bytes, and the most is 256 MiB.")
    return value if type(value) is bytes else memoryview(value).tobytes()


def _as_list(label: str, value: object) -> list[Any]:
    """Return the steps' values of a column of text, JSON or bytes as a list."""
    if isinstance(value, np.ndarray) and value.ndim:
        return list(value)
    if not isinstance(value, list | tuple):
        raise SchemaError(
            f"{label} needs a list with one entry a step, got a {type(value).__name__}."
        )
    return list(value)


def _out_of_memory_error(label: str, error: MemoryError) -> SchemaError:
    reason = f" ({error})" if str(error) else ""
    return SchemaError(f"{label} does not fit in memory{reason}. Pass it to add() in parts.")


def _no_time_axis_message(label: str) -> str:
    return (
        f"{label} is a single value, but needs one row a step. Use add_step for one step; and "
        "pass steps as a list or an array, because a tuple means nested columns."
    )


def cast_keeping_meaning(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """Return the values as `dtype`; None if that changes them by more than a float's rounding.

    Floats never become integers, and complex numbers never become real, whatever their values.
    """
    source_kind, target_kind = array.dtype.kind, dtype.kind
    if (source_kind == "c" and target_kind != "c") or (source_kind == "f" and target_kind in "iu"):
        return None
    if source_kind in "iu" and target_kind in "iu":
        limits = np.iinfo(dtype)
        fits = limits.min <= int(array.min()) and int(array.max()) <= limits.max
        return array.astype(dtype) if fits else None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if source_kind in "fc" and target_kind in "fc":  # Rounding is fine; overflow is not.
            is_kept = np.isinf(cast) == np.isinf(array)
        else:
            is_kept = (cast.real.astype(array.dtype) == array) & np.isfinite(cast)
    return cast if is_kept.all() else None
