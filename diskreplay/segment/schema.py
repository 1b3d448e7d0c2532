"""A table's schema: its columns and their nesting, and the check of users' input against them.

A table's first add fixes its schema (`Schema.infer`). Every add is then checked by
`Schema.check_row` or `check_rows`, which turn nested input into `Columns`, a flat dict by path:

    {"obs": {"arm": a}, "rewards": r}   ->   {"obs/arm": a, "rewards": r}

`paths.py` defines keys, paths, parts and trees.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay._util.cached_property import cached_property
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError, UsageError, corruption
from diskreplay.segment import column_json
from diskreplay.segment.column import (
    TEXT_LAYOUT,
    Column,
    EncodedJson,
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
from diskreplay.segment.schema_inference import (
    DEEPEST_NESTING,
    MOST_COLUMNS,
    SchemaInference,
    text_keys,
    within_limits,
    within_limits_for_writing,
)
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

# The path under which a timeslice's meta is read. No column's path begins with a slash.
META = "/meta"

# Input that a schema has checked: the values of each column, by its path. If the input came with
# `next_obs`, the paths of the columns in `Schema.next_obs` are there too.
Columns = Mapping[str, Any]


class Schema:
    """The columns of a table. A schema never changes; the `with_` methods return another.

    Attributes:
        tree: The nesting of the stored columns, with their paths as leaves. `next_obs` is not in
            it, because it is stored as part of `obs`.
        columns: Each stored column by its path, in the order of the leaves of `tree`.
        holds_items: Whether the table holds items, which are an RLlib buffer's batches. An item may
            be padded or span episodes, so its observations and flags are plain data to the store,
            and a `next_obs` is a column like any other.
        obs: The paths of the leaves of `obs`; empty in a table of items.
        readable: `tree`, with `next_obs` added if there is an `obs`. Its leaves are those of `obs`.
        rewards: The path of the column with this role, or None if the table has none. Likewise
            `terminateds`, `truncateds` and `priorities`.
        step_bytes: The size of one step of all columns in arrays.
        lossy: The codec of each lossy column, by its path.
        frame_bytes: The size of one step's lossy frames when they are decoded.
        next_obs: For the path of each leaf of `obs`, the matching column of `next_obs`.
        slice_columns: The columns with a row for each timeslice, by the path under which they are
            read: the meta, and the observation after the timeslice's last step. That observation
            is read as `obs` at the timeslice's `slice_address`. Any other step's next observation
            is `obs` at the next address.
    """

    def __init__(self, tree: dict[str, Tree], columns: Sequence[Column], *, items: bool) -> None:
        self.tree = tree
        self.columns = {column.path: column for column in columns}
        self.holds_items = items
        self.obs = leaves(tree[OBS]) if OBS in tree and not items else []
        self.readable = tree | ({NEXT_OBS: tree[OBS]} if self.obs else {})
        self.rewards = self._special_column(REWARDS, scalar=False)
        self.terminateds = None if items else self._special_column(TERMINATEDS, scalar=True)
        self.truncateds = None if items else self._special_column(TRUNCATEDS, scalar=True)
        self.priorities = self._special_column(ITEM_PRIORITY if items else PRIORITIES, scalar=True)
        self.step_bytes = self.row_bytes(self.columns)
        self.lossy = {
            path: column.lossy for path, column in self.columns.items() if column.lossy is not None
        }
        self.frame_bytes = sum(math.prod(codec.shape) for codec in self.lossy.values())
        self.next_obs = {
            path: replace(self.columns[path], keys=(NEXT_OBS, *self.columns[path].keys[1:]))
            for path in self.obs
        }
        self.slice_columns = {**self.next_obs, META: Column(("meta",), TEXT_LAYOUT, "json")}
        self._json = _as_json(tree, self.columns)
        if self.step_bytes > fields.LARGEST_STEP:
            raise SchemaError(f"A step can have at most 256 MiB, got {self.step_bytes:,} bytes.")
        lookalikes = LIKE_TRUNCATEDS.intersection(map(str.lower, tree))
        infos = self.columns.get("infos")
        self._has_json_infos = infos is not None and infos.encoding == "json"
        self._has_truncation_lookalike = self.truncateds is None and bool(lookalikes)
        # The columns of an input in the order of `_flatten`. Those of `next_obs` come last.
        self._input_columns = [*columns, *self.next_obs.values()]
        self._input_paths = [column.path for column in self._input_columns]

    @classmethod
    def infer(cls, values: object, *, one_step: bool = False, items: bool = False) -> "Schema":
        """Return the schema that a table's first input fixes.

        With `one_step`, the values are one step's and have no time axis.
        """
        values = _as_mapping(values)
        if TERMINATEDS not in values and not items:
            _refuse_lookalikes(values, TERMINATEDS, LIKE_TERMINATEDS)
        if NEXT_OBS in values and OBS not in values and not items:
            raise SchemaError("Got 'next_obs' without 'obs'. Pass both, or call it 'obs'.")
        inference = SchemaInference(one_step=one_step, items=items)
        stored_names = [key for key in text_keys((), values) if items or key != NEXT_OBS]
        tree = {name: inference.tree((name,), values[name]) for name in stored_names}
        schema = cls(tree, within_limits_for_writing(inference.columns), items=items)
        if schema.obs and NEXT_OBS in values:
            return _with_obs_widened(schema, values, one_step=one_step)
        return schema

    @classmethod
    def from_json(cls, content: Mapping[str, Any], *, items: bool) -> "Schema":
        """Parse the schema in an index or a header. Raises one of `fields.MALFORMED` if invalid."""
        columns: list[Column] = []

        def walk(keys: Keys, node: Mapping[str, Any]) -> Tree:
            fields.count(len(keys), DEEPEST_NESTING)
            if "dict" in node:
                return {key: walk((*keys, key), child) for key, child in node["dict"].items()}
            if "tuple" in node:
                return tuple(
                    walk((*keys, index), child) for index, child in enumerate(node["tuple"])
                )
            fields.count(len(columns), MOST_COLUMNS)
            columns.append(column_json.decode(keys, node))
            return columns[-1].path

        tree = {key: walk((key,), node) for key, node in content.items()}
        return cls(tree, within_limits(columns), items=items)

    def to_json(self) -> dict[str, Any]:
        """Return the schema as the index and the segments hold it. Do not change the result."""
        return self._json

    def with_columns(self, columns: Mapping[str, Column]) -> "Schema":
        """Return a schema in which these columns replace the columns with the same paths."""
        return Schema(self.tree, [*(self.columns | dict(columns)).values()], items=self.holds_items)

    def with_part(self, keys: Keys, rows: object) -> "Schema":
        """Return a schema with the part at `keys` added or replaced, as `add_column` does.

        The part's columns are inferred from `rows`, and get a new revision.
        """
        inference, revision = SchemaInference(one_step=False, items=False), names.unique()
        tree = grafted(self.tree, keys, inference.tree(keys, rows))
        if not inference.columns:
            raise SchemaError(f"{label_of(keys)} must have at least one array, got {rows!r}.")
        columns = self.columns | {
            column.path: replace(column, revision=revision) for column in inference.columns
        }
        in_order = [columns[path] for path in leaves(tree)]
        return Schema(tree, within_limits_for_writing(in_order), items=False)

    def has_same_column(self, other: "Schema", path: str) -> bool:
        """Whether `other` also has our column `path`, stored alike and of the same revision."""
        if path not in other.columns:
            return False
        return column_json.encode(other.columns[path]) == column_json.encode(self.columns[path])

    def check_part(self, keys: Keys, values: object) -> dict[str, Array]:
        """Check rows for the part at `keys` alone, and return them by path, in the stored form."""
        node = part_at(self.tree, keys)
        leaf_values: list[object] = []
        _flatten(keys, node, values, leaf_values)
        return {
            path: self.columns[path].rows(rows)
            for path, rows in zip(leaves(node), leaf_values, strict=True)
        }

    def codecs_by_path(self, codecs: Codecs) -> dict[str, Lossy | None]:
        """Resolve the names in a `codecs` argument to the options for each column under them.

        A deeper name wins, so "obs/depth" overrides "obs".
        """
        chosen: dict[str, Lossy | None] = {}
        parts = zip(self.keys_of(codecs, stored_only=True), codecs.values(), strict=True)
        for keys, options in sorted(parts, key=lambda part: len(part[0])):
            chosen |= dict.fromkeys(leaves(part_at(self.tree, keys)), options)
        return chosen

    def check_codecs(self, table: str, codecs: Codecs) -> None:
        """Raise SchemaError unless the columns that `codecs` names are stored as it says."""
        for path, asked in self.codecs_by_path(codecs).items():
            stored = self.lossy[path].options if path in self.lossy else None
            if stored != asked:
                raise SchemaError(
                    f"Table {table!r} stores {self.columns[path].label} "
                    f"{f'as {stored}' if stored else 'without loss'}, but `codecs` has {asked}. "
                    "The first add fixes that. Leave `codecs` out, or use another table."
                )

    def raw_bytes(self, segments: Iterable[Segment]) -> int:
        """Return the size of these segments' steps when they are decoded, lossy frames included."""
        return sum(entry.raw_bytes + entry.steps * self.frame_bytes for entry in segments)

    def keys_of(
        self, names: Iterable[str], others: Sequence[str] = (), *, stored_only: bool = False
    ) -> list[Keys]:
        """Return the keys of the part that each of a user's `names` means.

        Names in `others` are allowed too, and are left out of the result. Any other name raises
        SchemaError. With `stored_only`, `next_obs` is not a part, since it is stored as `obs`.
        """
        trees = self.tree if stored_only else self.readable
        keys_by_known_name = keys_by_name(trees) if stored_only else self._keys_by_name
        names = list(names)
        if unknown := [
            name for name in names if name not in keys_by_known_name and name not in others
        ]:
            nested_names = [
                shown_path(column.keys) for column in self.columns.values() if len(column.keys) > 1
            ]
            raise SchemaError(
                f"There is no column {listed(unknown)}. Choose from "
                f"{listed([*trees, *others, *nested_names])}."
            )
        return [keys_by_known_name[name] for name in names if name in keys_by_known_name]

    def row_bytes(self, paths: Iterable[str]) -> int:
        """Return the size of one step of these columns in arrays."""
        return sum(self.columns[path].layout.row_bytes for path in paths)

    def check_row(self, values: object) -> dict[str, Any]:
        """Check one step, and return it as `Columns` in the stored form."""
        return self._check(values, Column.row)

    def check_rows(self, values: object) -> dict[str, Array]:
        """Check steps with a leading time axis, and return them as `Columns` in the stored form.

        The columns' lengths are not compared with each other.
        """
        return self._check(values, Column.rows)

    def has_next_obs(self, columns: Columns) -> bool:
        """Whether checked input came with `next_obs`."""
        return len(columns) > len(self.columns)

    def check_stream_flags(self) -> None:
        """Raise SchemaError unless the table has flags that say where a stream's episodes end."""
        if self.terminateds is None and self.truncateds is None:
            raise SchemaError(
                "Rows of a stream need 'terminateds' or 'truncateds', which say where episodes "
                f"end; got {listed(list(self.tree))}. Without flags, use add_episode."
            )
        if self._has_truncation_lookalike:
            _refuse_lookalikes(self.tree, TRUNCATEDS, LIKE_TRUNCATEDS)

    def _check(self, values: object, convert: Callable[[Column, object], Any]) -> dict[str, Any]:
        """Check the names and the nesting of `values`, and `convert` each column's value."""
        values = _as_mapping(values)
        has_next_obs = NEXT_OBS in values and not self.holds_items
        trees = self.readable if has_next_obs else self.tree
        if values.keys() != trees.keys():
            raise self._wrong_names_error(values)
        if not self._has_json_infos and type(infos := values.get("infos")) is EncodedJson:
            values = {**values, "infos": infos.decoded()}
        leaf_values: list[object] = []
        for name, node in trees.items():
            if type(node) is str:  # This saves a call for each column that is not nested.
                leaf_values.append(values[name])
            else:
                _flatten((name,), node, values[name], leaf_values)
        # Without `next_obs`, `leaf_values` is shorter than the columns, and `zip` stops early.
        columns = dict(zip(self._input_paths, map(convert, self._input_columns, leaf_values)))  # noqa: B905
        if self.priorities is not None:
            check_priorities("The 'priorities' column", columns[self.priorities])
        return columns

    def _wrong_names_error(self, values: Mapping[Any, object]) -> SchemaError:
        """Return the error for wrong top-level names, or raise a better one for a misnamed flag."""
        if TERMINATEDS not in values and not self.holds_items:
            _refuse_lookalikes(values, TERMINATEDS, LIKE_TERMINATEDS)
        given_names = [name for name in values if not (name == NEXT_OBS and self.obs)]
        return _wrong_keys_error("This table", list(self.tree), given_names)

    @cached_property
    def _keys_by_name(self) -> dict[str, Keys]:
        return keys_by_name(self.readable)

    def _special_column(self, name: str, *, scalar: bool) -> str | None:
        """Return the path of a column that has a role, such as `rewards`, or None if it is absent.

        Raises SchemaError unless it is one array of real numbers, with one value a step if
        `scalar`.
        """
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
    """Return the number of rows in checked input, going by its first column."""
    return len(next(iter(columns.values())))


def stored_schema(location: str, index: Index, table: str) -> Schema:
    """Parse a table's schema from `index`. Raises CorruptionError if it is malformed or absent."""
    state = index.table(table)
    try:
        return Schema.from_json(state.schema or {}, items=state.holds_items)
    except fields.MALFORMED as error:
        problem = f"the schema of table {table!r} is malformed ({error!s:.200})"
        raise corruption(location, names.index_file(index.version), problem) from error


def with_schema(index: Index, table: str, schema: Schema) -> Index:
    """Return `index` with this schema for a table, and with the features that reading it needs."""
    encodings = {
        column.lossy.name if column.lossy else column.encoding for column in schema.columns.values()
    }
    has_revisions = any(column.revision for column in schema.columns.values())
    schema_features = (features.ENCODINGS & encodings) | (
        {features.COLUMNS} if has_revisions else set()
    )
    needed = features.including(index.read_features, schema_features)
    state = replace(index.table(table), schema=schema.to_json(), holds_items=schema.holds_items)
    return replace(index.with_table(table, state), read_features=needed)


def refuse_items(location: str, table: str) -> NoReturn:
    """Raise the error for using a table of items directly. Only its RLlib buffer understands it."""
    raise UsageError(
        f"Table {table!r} of {location} holds the items of an RLlib buffer. To sample or change "
        "it, open it with diskreplay.rllib."
    )


def check_priorities(label: str, priorities: Array | float) -> None:
    """Raise SchemaError unless all priorities are finite and not negative."""
    if not isinstance(priorities, np.ndarray) and 0 <= priorities < math.inf:
        return
    priorities = np.asarray(priorities)
    bad = ~((priorities >= 0) & np.isfinite(priorities))
    if bad.any():
        raise SchemaError(f"{label} must be finite and 0 or more, got {priorities[bad][0]}.")


def _with_obs_widened(schema: Schema, values: Mapping[str, object], *, one_step: bool) -> Schema:
    """Return the schema with dtypes for `obs` that also hold the first input's `next_obs`.

    Both are stored as one column, and a reset often gives integers where steps give floats.
    """
    next_values: list[object] = []
    _flatten((NEXT_OBS,), schema.tree[OBS], values[NEXT_OBS], next_values)
    widened = {}
    for (path, next_column), value in zip(schema.next_obs.items(), next_values, strict=True):
        column = schema.columns[path]
        if column.layout.is_variable:
            continue
        array, dtype = numeric(next_column.label, value), column.layout.dtype
        if array.size and not _dtype_suffices(dtype, array[None] if one_step else array):
            inferred = infer_column(next_column.keys, value, one_step=one_step, is_rewards=False)
            wider, obs = inferred.layout.dtype, numeric(column.label, part_at(values, column.keys))
            # Prefer the float that `next_obs` alone would get, if `obs` keeps its values in it.
            if wider.kind not in "fc" or cast_keeping_meaning(obs, wider) is None:
                wider = np.promote_types(dtype, wider)
            widened[path] = number_column(column.keys, wider, column.layout.shape)
    return schema.with_columns(widened) if widened else schema


def _dtype_suffices(dtype: np.dtype[Any], rows: Array) -> bool:
    """Whether a column of `dtype` can take these rows, and later rows like them."""
    if rows.dtype.kind == "f":
        narrows_float64 = rows.itemsize == 8 and dtype.itemsize < 8
        if dtype.kind == "b" or (narrows_float64 and needs_float64(rows)):
            return False
    return cast_keeping_meaning(rows, dtype) is not None


def _as_mapping(values: object) -> Mapping[Any, object]:
    """Return `values`, or raise SchemaError if it is not a mapping."""
    if type(values) is not dict and not isinstance(values, Mapping):
        raise SchemaError(
            f"Columns must be a dict from names to values, got a {type(values).__name__}."
        )
    return values


def _refuse_lookalikes(
    values: Mapping[Any, object], right_name: str, lookalikes: frozenset[str]
) -> None:
    """Raise SchemaError if a name in `values` is one of the `lookalikes` of a missing flag."""
    for name in values:
        if isinstance(name, str) and name.lower() in lookalikes:
            raise SchemaError(
                f"Got {name!r} but no {right_name!r}, so episodes would run into each other. "
                "Rename it: 'terminateds' is for terminal states, and 'truncateds' for time limits."
            )


def _flatten(keys: Keys, node: Tree, value: object, leaf_values: list[object]) -> None:
    """Append the leaves of `value` to `leaf_values`, in the order of the leaves of `node`.

    Raises SchemaError unless `value` is nested like `node`, which is the tree at `keys`. This is
    not one of the walks in `_util/nested.py`, because it follows the schema rather than the value:
    a dict is a leaf if its column holds JSON.
    """
    if isinstance(node, str):
        leaf_values.append(value)
    elif isinstance(node, dict) and isinstance(value, Mapping):
        if value.keys() != node.keys():
            raise _wrong_keys_error(label_of(keys), list(node), list(value))
        for key, child in node.items():
            _flatten((*keys, key), child, value[key], leaf_values)
    elif isinstance(node, tuple) and isinstance(value, tuple) and len(value) == len(node):
        for index, child in enumerate(node):
            _flatten((*keys, index), child, value[index], leaf_values)
    else:
        size = len(node or ())
        expected = (
            f"a dict of {listed(list(node))}" if isinstance(node, dict) else f"a {size}-tuple"
        )
        got = f"{len(value)}-tuple" if isinstance(value, tuple) else type(value).__name__
        raise SchemaError(f"{label_of(keys)} is {expected} in this table, got a {got}.")


def _wrong_keys_error(owner: str, expected: list[str], got: list[Any]) -> SchemaError:
    """Return the error that lists the missing and the unknown names of a table or a part."""
    problems = {
        "missing": [name for name in expected if name not in got],
        "unknown": [name for name in got if name not in expected],
    }
    summary = "; ".join(
        f"{kind}: {listed(problem_names)}"
        for kind, problem_names in problems.items()
        if problem_names
    )
    return SchemaError(
        f"{owner} has the columns {listed(expected)} ({summary}). The first add fixes the names: "
        "pass the same ones, or use another table."
    )


def _as_json(tree: Mapping[str, Tree], columns: Mapping[str, Column]) -> dict[str, Any]:
    """Return the JSON of a schema, in which each dict and each tuple is tagged as such."""

    def walk(node: Any) -> dict[str, object]:
        if isinstance(node, dict):
            return {"dict": {key: walk(child) for key, child in node.items()}}
        if isinstance(node, tuple):
            return {"tuple": list(map(walk, node))}
        return column_json.encode(columns[node])

    return {key: walk(node) for key, node in tree.items()}
