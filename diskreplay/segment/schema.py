"""A table's columns and their nesting, and the check of users' input against them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay._util.cached_property import cached_property
from diskreplay._util.validation import listed, stored_name
from diskreplay.errors import SchemaError, UsageError, corruption
from diskreplay.segment import column_json
from diskreplay.segment.column import (
    TEXT_LAYOUT,
    Column,
    cast_keeping_meaning,
    infer_column,
    label_of,
    number_column,
    numeric,
)
from diskreplay.segment.frames.options import Codecs, Lossy
from diskreplay.segment.lookalike_names import LIKE_TERMINATEDS, LIKE_TRUNCATEDS
from diskreplay.segment.paths import Keys, Tree, grafted, keys_by_name, leaves, part_at, shown_path
from diskreplay.segment.precision import needs_float64
from diskreplay.storage import features, fields, names
from diskreplay.storage.index import Index, Segment

OBS = "obs"
NEXT_OBS = "next_obs"
REWARDS = "rewards"
TERMINATEDS = "terminateds"
TRUNCATEDS = "truncateds"
PRIORITIES = "priorities"
INFOS = "infos"
ITEM_PRIORITY = "item_priority"

# No column's path begins with a slash.
META = "/meta"

# Checked input by path. It has the paths of `Schema.next_obs` too, or none of them.
Columns = Mapping[str, Any]

_DEEPEST = 32
_LONGEST_PATH = 4096
_MOST_COLUMNS = 10_000
# Columns, and the dicts and tuples around them.
_MOST_PARTS = 100_000
# Of all paths together. The index and each segment's header repeat them, and must stay readable.
_LONGEST_PATHS = 2 << 20


class Schema:
    """The columns of a table by path, in the order of a walk through their nesting.

    `obs` has the paths of the observation's leaves. `rewards`, the flags and `priorities` are each
    a path, or None. Items may be padded or span episodes, so their observations and flags mean
    nothing to the store.
    """

    def __init__(self, tree: dict[str, Tree], columns: Sequence[Column], *, items: bool) -> None:
        self.tree = tree
        self.columns = {column.path: column for column in columns}
        self.holds_items = items
        self.obs = leaves(tree[OBS]) if OBS in tree and not items else []
        # What can be read: the stored names, and `next_obs` with the paths of `obs`.
        self.readable = tree | ({NEXT_OBS: tree[OBS]} if self.obs else {})
        self.rewards = self._one_column(REWARDS, scalar=False)
        self.terminateds = None if items else self._one_column(TERMINATEDS, scalar=True)
        self.truncateds = None if items else self._one_column(TRUNCATEDS, scalar=True)
        self.priorities = self._one_column(ITEM_PRIORITY if items else PRIORITIES, scalar=True)
        self.step_bytes = self.row_bytes(self.columns)
        self.lossy = {path: c.lossy for path, c in self.columns.items() if c.lossy is not None}
        # Of a step's lossy frames, decoded.
        self.frame_bytes = sum(math.prod(codec.shape) for codec in self.lossy.values())
        # By the path of each leaf of `obs`: the same leaf of `next_obs`.
        self.next_obs = {
            path: replace(self.columns[path], keys=(NEXT_OBS, *self.columns[path].keys[1:]))
            for path in self.obs
        }
        # What has a row for each timeslice: its meta, and the observation after its last step.
        # That is read under the path of `obs`, at the timeslice's `slice_address`. Any other
        # step's next observation is `obs` at the next address.
        self.slice_columns = {**self.next_obs, META: Column(("meta",), TEXT_LAYOUT, "json")}
        self._json = _as_json(tree, self.columns)
        if self.step_bytes > fields.LARGEST_STEP:
            raise SchemaError(f"A step can have at most 256 MiB, got {self.step_bytes:,} bytes.")
        lookalikes = LIKE_TRUNCATEDS.intersection(map(str.lower, tree))
        self._has_truncation_lookalike = self.truncateds is None and bool(lookalikes)
        self._input_columns = [*columns, *self.next_obs.values()]
        self._input_paths = [column.path for column in self._input_columns]

    @classmethod
    def infer(cls, given: object, *, one_step: bool = False, items: bool = False) -> "Schema":
        """The schema that a table's first input fixes."""
        given = _as_mapping(given)
        if TERMINATEDS not in given and not items:
            _refuse_lookalikes(given, TERMINATEDS, LIKE_TERMINATEDS)
        if NEXT_OBS in given and OBS not in given and not items:
            raise SchemaError("Got 'next_obs' without 'obs'. Pass both, or call it 'obs'.")
        inference = _Inference(one_step=one_step, items=items)
        stored = [key for key in _text_keys((), given) if items or key != NEXT_OBS]
        tree = {name: inference.tree((name,), given[name]) for name in stored}
        schema = cls(tree, _within_limits_for_writing(inference.columns), items=items)
        if schema.obs and NEXT_OBS in given:
            return _with_obs_widened(schema, given, one_step=one_step)
        return schema

    @classmethod
    def from_json(cls, content: Mapping[str, Any], *, items: bool) -> "Schema":
        """The schema in an index. Raises one of `fields.MALFORMED` if it is not sound."""
        columns: list[Column] = []

        def walk(keys: Keys, node: Mapping[str, Any]) -> Tree:
            fields.count(len(keys), _DEEPEST)
            if "dict" in node:
                return {key: walk((*keys, key), child) for key, child in node["dict"].items()}
            if "tuple" in node:
                return tuple(walk((*keys, n), child) for n, child in enumerate(node["tuple"]))
            fields.count(len(columns), _MOST_COLUMNS)
            columns.append(column_json.decode(keys, node))
            return columns[-1].path

        tree = {key: walk((key,), node) for key, node in content.items()}
        return cls(tree, _within_limits(columns), items=items)

    def to_json(self) -> dict[str, Any]:
        """The schema as the index and the segments hold it."""
        return self._json

    def with_columns(self, columns: Mapping[str, Column]) -> "Schema":
        """With these in place of the columns that have their paths."""
        return Schema(self.tree, [*(self.columns | dict(columns)).values()], items=self.holds_items)

    def with_part(self, keys: Keys, rows: object) -> "Schema":
        """With a new revision of the part at `keys`, whose columns are those that `rows` fix."""
        inference, revision = _Inference(one_step=False, items=False), names.unique()
        tree = grafted(self.tree, keys, inference.tree(keys, rows))
        if not inference.columns:
            raise SchemaError(f"{label_of(keys)} must have at least one array, got {rows!r}.")
        columns = self.columns | {c.path: replace(c, revision=revision) for c in inference.columns}
        in_order = [columns[path] for path in leaves(tree)]
        return Schema(tree, _within_limits_for_writing(in_order), items=False)

    def has_same_column(self, other: "Schema", path: str) -> bool:
        """Whether `other` has this column too, stored alike and of the same revision."""
        if (theirs := other.columns.get(path)) is None:
            return False
        return column_json.encode(theirs) == column_json.encode(self.columns[path])

    def check_part(self, keys: Keys, given: object) -> dict[str, Array]:
        """Rows of the part at `keys`, by path and in the stored form."""
        node, flat = part_at(self.tree, keys), list[object]()
        _flatten(keys, node, given, flat)
        return {p: self.columns[p].rows(rows) for p, rows in zip(leaves(node), flat, strict=True)}

    def codecs_by_path(self, codecs: Codecs) -> dict[str, Lossy | None]:
        """The choice for each column under one of the names. That for a part wins."""
        chosen: dict[str, Lossy | None] = {}
        parts = zip(self.keys_of(codecs, stored_only=True), codecs.values(), strict=True)
        for keys, options in sorted(parts, key=lambda part: len(part[0])):
            chosen |= dict.fromkeys(leaves(part_at(self.tree, keys)), options)
        return chosen

    def check_codecs(self, table: str, codecs: Codecs) -> None:
        """Raise unless the columns that `codecs` names are stored as it says."""
        for path, asked in self.codecs_by_path(codecs).items():
            if (stored := self.lossy[path].options if path in self.lossy else None) != asked:
                raise SchemaError(
                    f"Table {table!r} stores {self.columns[path].label} "
                    f"{f'as {stored}' if stored else 'without loss'}, but `codecs` has {asked}. "
                    "The first add fixes that. Leave `codecs` out, or use another table."
                )

    def raw_bytes(self, segments: Iterable[Segment]) -> int:
        """What the steps of segments take once they are decoded."""
        return sum(entry.raw_bytes + entry.steps * self.frame_bytes for entry in segments)

    def keys_of(
        self, names: Iterable[str], others: Sequence[str] = (), *, stored_only: bool = False
    ) -> list[Keys]:
        """The part that each name means. Raises for one that is neither a part nor in `others`.

        With `stored_only`, `next_obs` is no part, since it is stored as `obs`.
        """
        trees = self.tree if stored_only else self.readable
        known = keys_by_name(trees) if stored_only else self._keys_by_name
        names = list(names)
        if unknown := [name for name in names if name not in known and name not in others]:
            nested = [shown_path(c.keys) for c in self.columns.values() if len(c.keys) > 1]
            raise SchemaError(
                f"There is no column {listed(unknown)}. Choose from "
                f"{listed([*trees, *others, *nested])}."
            )
        return [known[name] for name in names if name in known]

    def row_bytes(self, paths: Iterable[str]) -> int:
        """What one step of these columns takes in arrays."""
        return sum(self.columns[path].layout.row_bytes for path in paths)

    def check_row(self, given: object) -> dict[str, Any]:
        """One step as `Columns`, in the stored form."""
        return self._check(given, Column.row)

    def check_rows(self, given: object) -> dict[str, Array]:
        """`Columns` with a leading axis, in the stored form. Their lengths are not compared."""
        return self._check(given, Column.rows)

    def has_next_obs(self, columns: Columns) -> bool:
        """Whether checked input came with next observations."""
        return len(columns) > len(self.columns)

    def check_stream_flags(self) -> None:
        """Raise unless rows of this schema say where their episodes end."""
        if self.terminateds is None and self.truncateds is None:
            raise SchemaError(
                "Rows of a stream need 'terminateds' or 'truncateds', which say where episodes "
                f"end; got {listed(list(self.tree))}. Without flags, use add_episode."
            )
        if self._has_truncation_lookalike:
            _refuse_lookalikes(self.tree, TRUNCATEDS, LIKE_TRUNCATEDS)

    def _check(self, given: object, convert: Callable[[Column, object], Any]) -> dict[str, Any]:
        given = _as_mapping(given)
        has_next_obs = NEXT_OBS in given and not self.holds_items
        if given.keys() != (self.readable if has_next_obs else self.tree).keys():
            raise self._wrong_names(given)
        flat: list[object] = []
        for name, node in self.tree.items():
            if type(node) is str:
                flat.append(given[name])
            else:
                _flatten((name,), node, given[name], flat)
        if has_next_obs:
            _flatten((NEXT_OBS,), self.tree[OBS], given[NEXT_OBS], flat)
        columns = dict(zip(self._input_paths, map(convert, self._input_columns, flat)))  # noqa: B905
        if self.priorities is not None:
            check_priorities("The 'priorities' column", columns[self.priorities])
        return columns

    def _wrong_names(self, given: Mapping[Any, object]) -> SchemaError:
        if TERMINATEDS not in given and not self.holds_items:
            _refuse_lookalikes(given, TERMINATEDS, LIKE_TERMINATEDS)
        names_given = [name for name in given if not (name == NEXT_OBS and self.obs)]
        return _wrong_keys("This table", list(self.tree), names_given)

    @cached_property
    def _keys_by_name(self) -> dict[str, Keys]:
        return keys_by_name(self.readable)

    def _one_column(self, name: str, *, scalar: bool) -> str | None:
        node = self.tree.get(name)
        if node is None:
            return None
        if not isinstance(node, str) or self.columns[node].layout.dtype.kind not in "biuf":
            raise SchemaError(
                f"{name!r} must be one array or list of real numbers, not text or nested columns."
            )
        if scalar and (shape := self.columns[node].layout.shape) not in ((), (1,)):
            raise SchemaError(f"{name!r} must have one value a step, got shape {shape} a step.")
        return node


def row_count(columns: Columns) -> int:
    """How many rows checked input has."""
    return len(next(iter(columns.values())))


def stored_schema(location: str, index: Index, table: str) -> Schema:
    """The schema of a table that has one."""
    state = index.table(table)
    try:
        return Schema.from_json(state.schema or {}, items=state.holds_items)
    except fields.MALFORMED as error:
        problem = f"the schema of table {table!r} is malformed ({error!s:.200})"
        raise corruption(location, names.index_file(index.version), problem) from error


def with_schema(index: Index, table: str, schema: Schema) -> Index:
    """`index` with these columns for a table, and with the features that reading them needs."""
    encodings = {c.lossy.name if c.lossy else c.encoding for c in schema.columns.values()}
    revised = {features.COLUMNS for column in schema.columns.values() if column.revision}
    needed = features.including(index.read_features, features.ENCODINGS & encodings | revised)
    state = replace(index.table(table), schema=schema.to_json(), holds_items=schema.holds_items)
    return replace(index.with_table(table, state), read_features=needed)


def refuse_items(location: str, table: str) -> NoReturn:
    """For a table of items, which only their own buffer understands."""
    raise UsageError(
        f"Table {table!r} of {location} holds the items of an RLlib buffer. To sample or change "
        "it, open it with diskreplay.rllib."
    )


def check_priorities(label: str, priorities: Array | float) -> None:
    """Raise unless all are finite and not negative."""
    if not isinstance(priorities, np.ndarray) and 0 <= priorities < math.inf:
        return
    priorities = np.asarray(priorities)
    bad = ~((priorities >= 0) & np.isfinite(priorities))
    if bad.any():
        raise SchemaError(f"{label} must be finite and 0 or more, got {priorities[bad][0]}.")


class _Inference:
    """Collects the `columns` that first values fix."""

    def __init__(self, *, one_step: bool, items: bool) -> None:
        self.columns: list[Column] = []
        self._one_step, self._items = one_step, items
        self._parts = 0

    def tree(self, keys: Keys, value: object) -> Tree:
        """The tree for the first values of the part at `keys`."""
        if len(keys) > _DEEPEST:
            raise SchemaError(f"{label_of(keys[:1])} is nested more than {_DEEPEST} deep.")
        # Dicts that repeat a dict can be vast, so this cannot wait until the end.
        self._parts += 1
        if len(self.columns) >= _MOST_COLUMNS or self._parts > _MOST_PARTS:
            raise SchemaError(
                f"A table has 1 to {_MOST_COLUMNS:,} columns, and {label_of(keys[:1])} makes more. "
                "Join some of them into arrays."
            )
        is_infos = keys == (INFOS,) and (
            isinstance(value, Mapping) if self._one_step else _holds_dicts(value)
        )
        if is_infos or (self._items and isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
            column = Column(keys, TEXT_LAYOUT, "json")
        elif isinstance(value, Mapping):
            return {key: self.tree((*keys, key), value[key]) for key in _text_keys(keys, value)}
        elif isinstance(value, tuple):
            return tuple(self.tree((*keys, place), item) for place, item in enumerate(value))
        else:
            is_rewards = keys == (REWARDS,)
            column = infer_column(keys, value, one_step=self._one_step, is_rewards=is_rewards)
        if self._items and column.encoding == "bytes":
            raise SchemaError(
                f"{label_of(keys)} holds bytes, which a batch cannot. Pass text or uint8."
            )
        self.columns.append(column)
        return column.path


def _with_obs_widened(schema: Schema, given: Mapping[str, object], *, one_step: bool) -> Schema:
    """`obs` and `next_obs` are stored as one column, whose dtype must hold both.

    A reset often gives integers where steps give floats.
    """
    next_values: list[object] = []
    _flatten((NEXT_OBS,), schema.tree[OBS], given[NEXT_OBS], next_values)
    widened = {}
    for (path, following), value in zip(schema.next_obs.items(), next_values, strict=True):
        column = schema.columns[path]
        if column.layout.is_variable:
            continue
        array, dtype = numeric(following.label, value), column.layout.dtype
        if array.size and not _holds(dtype, array[None] if one_step else array):
            wanted = infer_column(following.keys, value, one_step=one_step, is_rewards=False)
            wider, obs = wanted.layout.dtype, numeric(column.label, part_at(given, column.keys))
            if wider.kind not in "fc" or cast_keeping_meaning(obs, wider) is None:
                wider = np.promote_types(dtype, wider)
            widened[path] = number_column(column.keys, wider, column.layout.shape)
    return schema.with_columns(widened) if widened else schema


def _holds(dtype: np.dtype[Any], rows: Array) -> bool:
    """Whether a column of `dtype` can take these rows, and later ones like them."""
    if rows.dtype.kind == "f" and (
        dtype.kind == "b" or (dtype.itemsize < rows.itemsize == 8 and needs_float64(rows))
    ):
        return False
    return cast_keeping_meaning(rows, dtype) is not None


def _as_mapping(given: object) -> Mapping[Any, object]:
    if type(given) is not dict and not isinstance(given, Mapping):
        raise SchemaError(
            f"Columns must be a dict from names to values, got a {type(given).__name__}."
        )
    return given


def _holds_dicts(value: object) -> bool:
    is_sequence = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim == 1
    )
    items: Any = value
    return is_sequence and any(item is None or isinstance(item, Mapping) for item in items)


def _text_keys(keys: Keys, value: Mapping[Any, object]) -> list[str]:
    for key in value:
        if not isinstance(key, str):
            where = f" under {label_of(keys)}" if keys else ""
            raise SchemaError(f"Column names must be text, got {key!r:.40}{where}. Use str().")
    return [stored_name("The column name", key) for key in value]


def _refuse_lookalikes(given: Mapping[Any, object], right: str, alike: frozenset[str]) -> None:
    for name in given:
        if isinstance(name, str) and name.lower() in alike:
            raise SchemaError(
                f"Got {name!r} but no {right!r}, so episodes would run into each other. Rename "
                "it: 'terminateds' is for terminal states, and 'truncateds' for time limits."
            )


def _within_limits(columns: list[Column]) -> list[Column]:
    if not 0 < len(columns) <= _MOST_COLUMNS:
        raise SchemaError(f"A table has 1 to {_MOST_COLUMNS:,} columns, got {len(columns)}.")
    for column in columns:
        if len(column.path) > _LONGEST_PATH:
            raise SchemaError(f"The name {column.label:.60}... is too long. Shorten it.")
    return columns


def _within_limits_for_writing(columns: list[Column]) -> list[Column]:
    if (length := sum(len(column.path) for column in columns)) > _LONGEST_PATHS:
        raise SchemaError(
            f"The paths of all columns can have {_LONGEST_PATHS:,} characters, got {length:,}. "
            "Shorten the names."
        )
    return _within_limits(columns)


def _flatten(keys: Keys, node: Tree, value: object, flat: list[object]) -> None:
    if isinstance(node, str):
        flat.append(value)
    elif isinstance(node, dict) and isinstance(value, Mapping):
        if value.keys() != node.keys():
            raise _wrong_keys(label_of(keys), list(node), list(value))
        for key, child in node.items():
            _flatten((*keys, key), child, value[key], flat)
    elif isinstance(node, tuple) and isinstance(value, tuple) and len(value) == len(node):
        for place, child in enumerate(node):
            _flatten((*keys, place), child, value[place], flat)
    else:
        size = len(node or ())
        expected = (
            f"a dict of {listed(list(node))}" if isinstance(node, dict) else f"a {size}-tuple"
        )
        got = f"{len(value)}-tuple" if isinstance(value, tuple) else type(value).__name__
        raise SchemaError(f"{label_of(keys)} is {expected} in this table, got a {got}.")


def _wrong_keys(owner: str, expected: list[str], got: list[Any]) -> SchemaError:
    problems = {
        "missing": [name for name in expected if name not in got],
        "unknown": [name for name in got if name not in expected],
    }
    found = "; ".join(f"{kind}: {listed(which)}" for kind, which in problems.items() if which)
    return SchemaError(
        f"{owner} has the columns {listed(expected)} ({found}). The first add fixes the names: "
        "pass the same ones, or use another table."
    )


def _as_json(tree: Mapping[str, Tree], columns: Mapping[str, Column]) -> dict[str, Any]:
    def walk(node: Any) -> dict[str, object]:
        if isinstance(node, dict):
            return {"dict": {key: walk(child) for key, child in node.items()}}
        if isinstance(node, tuple):
            return {"tuple": list(map(walk, node))}
        return column_json.encode(columns[node])

    return {key: walk(node) for key, node in tree.items()}
