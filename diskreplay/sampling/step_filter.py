"""Checks a sampler's `where` and `newest`, and the columns that it chooses steps by."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from diskreplay._util import validation
from diskreplay._util.arrays import from_tensor
from diskreplay.errors import SchemaError, UsageError, WrongTypeError
from diskreplay.read.step_codes import StepCodes
from diskreplay.sampling.selectors import Selector, Weighted, grouping_column, named_shares
from diskreplay.segment.paths import part_at
from diskreplay.segment.schema import Schema

Value = bool | int | str

_TYPE_BY_DTYPE_KIND = {"b": bool, "i": int, "u": int}
_EXAMPLES = 'a boolean column\'s name, or a dict such as {"source": [1, 2]}'
# By option, for a name that is no column: the user may have meant the episodes' meta or ids.
_FOR_WHOLE_EPISODES = {
    "where": "To choose episodes, as by their meta, pass their ids as episodes=.",
    "Weighted": 'To weigh whole episodes, pass "episode" or "meta/KEY".',
}


class StepFilter(NamedTuple):
    """The checked arguments. Equal filters have the same `repr`, in every process.

    Attributes:
        where: Pairs of a column's name and its allowed values, all in sorted order.
        newest: How many of the table's newest live steps may be drawn; None for all.
    """

    where: tuple[tuple[str, tuple[Value, ...]], ...] = ()
    newest: int | None = None

    @classmethod
    def checked(cls, where: object, newest: object) -> Self:
        """Check the user's arguments, as far as that is possible without the table's columns."""
        if where is None or isinstance(where, str):
            where = {} if where is None else {where: True}
        if not isinstance(where, Mapping):
            raise WrongTypeError(f"where must be {_EXAMPLES}, got {validation.brief(where)}.")
        entries = [
            (validation.label("A column's name in where", name), _checked_values(name, values))
            for name, values in where.items()
        ]
        count = None if newest is None else validation.whole("newest", newest, 1)
        return cls(tuple(sorted(entries)), count)

    def options(self) -> dict[str, Any]:
        """Return those of the two arguments that limit the steps, by name."""
        where = {name: list(values) for name, values in self.where}
        return {name: value for name, value in (("where", where), ("newest", self.newest)) if value}

    def describe(self) -> str:
        """Return the arguments for a message; empty if they limit nothing."""
        return " and ".join(f"{name}={value!r:.200}" for name, value in self.options().items())


NO_FILTER = StepFilter()


def new_step_codes(schema: Schema, step_filter: StepFilter, selector: Selector) -> StepCodes | None:
    """Return the codes by which a sampler chooses steps, or None if it goes by no column.

    Raises if a column or a value does not suit the schema. No step is read yet.
    """
    allowed: dict[str, frozenset[Value]] = {}
    for name, values in step_filter.where:
        path = _checked_path(schema, "where", name, values)
        allowed[path] = allowed.get(path, frozenset(values)).intersection(values)
    group_name = grouping_column(selector)
    if group_name is None or not isinstance(selector, Weighted):
        return StepCodes(allowed, None) if allowed else None
    shares = named_shares(selector)
    path = _checked_path(schema, "Weighted", group_name, [value for value, _ in shares])
    if with_share := frozenset(value for value, share in shares if share):
        if excluded := with_share - allowed.get(path, with_share):
            raise UsageError(
                f"Weighted gives a share to {validation.listed(sorted(excluded))} in column "
                f"{group_name!r}, which where leaves out. Drop that share, or allow the value."
            )
        allowed[path] = with_share
    return StepCodes(allowed, path)


def _checked_values(name: object, given: Any) -> tuple[Value, ...]:
    """Return one value, or a collection of them, as sorted and distinct Python values."""
    given = _as_python(given)
    is_collection = isinstance(given, Collection) and not isinstance(given, str | bytes | Mapping)
    values = list(map(_as_python, given if is_collection else [given]))
    if not values:
        raise UsageError(f"where[{name!r}] is empty, so no step could match. List some values.")
    for value in values:
        if type(value) not in (bool, int, str):
            raise WrongTypeError(
                f"where[{name!r}] must be an integer, a boolean or text, or a list of such, got "
                f"{validation.brief(value)}. For any other test, store its result with add_column."
            )
    # With its type beside it, True is not taken for 1.
    return tuple(value for _, value in sorted({(type(value).__name__, value) for value in values}))


def _as_python(value: Any) -> Any:
    """Convert arrays, tensors, NumPy's scalars and the members of enums to Python's own types."""
    value = from_tensor(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)
    return int(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _checked_path(schema: Schema, option: str, name: str, values: Iterable[Any]) -> str:
    """Return the path of the column that `option` names. It must be able to hold all `values`."""
    try:
        (keys,) = schema.keys_of([name], stored_only=True)
    except SchemaError as error:
        raise SchemaError(
            f"{option} needs a stored column. {error} {_FOR_WHOLE_EPISODES[option]}"
        ) from error
    needs = f"{option} needs a column with one integer, boolean or text per step, but {name!r}"
    if not isinstance(path := part_at(schema.tree, keys), str):
        raise SchemaError(f"{needs} consists of several columns. Name one of them.")
    column = schema.columns[path]
    dtype, shape = column.layout.dtype, column.layout.shape
    value_type = str if column.encoding == "text" else _TYPE_BY_DTYPE_KIND.get(dtype.kind)
    holds = dtype if column.encoding == "raw" else column.encoding
    if value_type is None or math.prod(shape) != 1:
        raise SchemaError(
            f"{needs} holds {holds}{f' of shape {shape}' if shape else ''}. Make such a column "
            "with add_column."
        )
    for value in values:
        fits = type(value) is value_type
        if fits and value_type is int:
            fits = np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
        if not fits:
            example = {bool: True, int: 1, str: "text"}[value_type]
            usage = {name: [example]} if option == "where" else {example: 0.5}
            raise SchemaError(
                f"{option} asks for {value!r:.80} in column {name!r}, which holds {holds}, so no "
                f"step could match. Give values of the column's kind, as in {usage}."
            )
    return path
