"""Which column holds each key of TorchRL's batches.

    a key that is both at the root and under "next"      a part of `obs` and `next_obs`
    the action, and the reward under "next"              `actions`, `rewards`
    "terminated", "truncated" and "done" under "next"    `terminateds`, `truncateds`
    any other key under "next"                           a part of `next`
    any other key, such as a policy's output             a part of `extras`

The table's attrs hold that map, so that every process gives the keys back as they came.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import tensordict
import torch

from diskreplay._util.arrays import Array, from_tensor, objects
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError
from diskreplay.integrations.torchrl.storage import as_tensors
from diskreplay.segment.paths import part_at
from diskreplay.segment.schema import NEXT_OBS, OBS, REWARDS, TERMINATEDS, TRUNCATEDS

Key = tuple[str, ...]

EXTRAS, NEXT = "extras", "next"
FLAGS = ("done", "terminated", "truncated")
MASK = ("collector", "mask")
_TEXT = "text"
_USUAL_DTYPES = {torch.float32, torch.int64, torch.bool}
# A stored key wins over one of the sampler's, unless that describes this very draw.
_OF_THE_DRAW = {("is_init",), ("priority_weight",)}


class Leaf(NamedTuple):
    """A key's dtype as torch names it, its shape in one step, and the column that holds it."""

    dtype: str
    shape: tuple[int, ...]
    column: Key = ()


class Rows:
    """A batch as flat arrays by key, with one row for each step.

    Attributes:
        groups: The further batch axes of nested TensorDicts, such as the one over agents.
    """

    def __init__(self, batch: Any) -> None:
        self.arrays: dict[Key, Array] = {}
        self.leaves: dict[Key, Leaf] = {}
        self.groups: dict[Key, tuple[int, ...]] = {}
        self._collect(batch, (), batch.ndim, batch.shape.numel())

    def _collect(self, group: Any, prefix: Key, axes: int, count: int) -> None:
        if isinstance(group, tensordict.LazyStackedTensorDict):
            members = [set(member.keys()) for member in group.tensordicts]
            if partial_keys := set.union(*members) - set.intersection(*members):
                raise SchemaError(
                    f"Only some members of the stacked batch have {listed(sorted(partial_keys))}. "
                    "Give all of them the same keys, or extend with one member at a time."
                )
        if group.ndim > axes and not group.is_empty():
            self.groups[prefix] = tuple(group.shape[axes:])
        for name, value in group.items():
            key = (*prefix, name)
            if key == ("index",):  # As in TorchRL's own buffers, each draw sets this anew.
                continue
            if isinstance(value, torch.Tensor):
                is_native = value.dtype in _USUAL_DTYPES  # Those need none of the checks.
                array = value.numpy(force=True) if is_native else from_tensor(value)
                dtype, shape = str(value.dtype), array.shape[axes:]
                array = array.reshape(count, *shape)
            elif tensordict.is_non_tensor(value):
                dtype, shape, array = _TEXT, (), objects(value.reshape(-1).tolist(), count)
                if len(array) != value.numel() or {*map(type, array)} - {str, bytes}:
                    raise SchemaError(
                        f"{key} must be a tensor, or one str or bytes a step, got {array[0]!r:.60}."
                        " Convert it, or leave it out with batch.exclude()."
                    )
            else:
                self._collect(value, key, axes, count)
                continue
            self.arrays[key], self.leaves[key] = array, Leaf(dtype, shape)


class Layout(NamedTuple):
    """The keys of a table's batches. `groups` is as in `Rows`."""

    leaves: dict[Key, Leaf]
    groups: dict[Key, tuple[int, ...]]

    @classmethod
    def infer(cls, rows: Rows) -> Self:
        """Give each key of a table's first batch a column."""
        leaves = rows.leaves
        observed = [
            key
            for key, leaf in leaves.items()
            if leaves.get((NEXT, *key)) == leaf
            and key[0] not in FLAGS
            and key[-1] not in ("action", "reward")
        ]
        if not observed or not leaves.keys() & {(NEXT, "done"), (NEXT, "terminated")}:
            raise SchemaError(
                "A batch needs an observation both at its root and under 'next', and ('next', "
                f"'done'), but it has {listed(list(leaves), 20)}. Pass what the collector gives, "
                "without compact_obs: each observation is stored once anyway."
            )
        columns = {key: key if key[0] == NEXT else (EXTRAS, *key) for key in leaves}
        skipped = int(all(key[0] == "observation" for key in observed))
        for key in observed:
            columns[key], columns[NEXT, *key] = (OBS, *key[skipped:]), (NEXT_OBS, *key[skipped:])
        for name, usual in (("actions", ("action",)), (REWARDS, (NEXT, "reward"))):
            alike = [k for k in leaves if k[-1] == usual[-1] and (k[0] == NEXT) == (NEXT in usual)]
            if usual in leaves or len(alike) == 1:
                columns[usual if usual in leaves else alike[0]] = (name,)
        columns |= {(NEXT, flag): (flag,) for flag in FLAGS}
        placed = {key: leaf._replace(column=columns[key]) for key, leaf in leaves.items()}
        return cls(placed, rows.groups)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`."""
        leaves = {
            tuple(key): Leaf(dtype, tuple(shape), tuple(column))
            for key, dtype, shape, column in content["keys"]
        }
        return cls(leaves, {tuple(key): tuple(axes) for key, axes in content["groups"]})

    @property
    def has_text(self) -> bool:
        """Whether a key holds non-tensor data."""
        return any(leaf.dtype == _TEXT for leaf in self.leaves.values())

    def to_json(self) -> dict[str, Any]:
        """Return what the table's attrs hold."""
        keys = [[key, *leaf] for key, leaf in self.leaves.items()]
        return {"keys": keys, "groups": list(self.groups.items())}

    def including(self, rows: Rows) -> "Layout":
        """Return the layout with the batch's new keys, or raise if the batch does not fit.

        Only extras may come and go, as a policy's outputs do around the random frames.
        """
        new = {}
        for key in self.leaves.keys() | rows.leaves.keys():
            stored, given = self.leaves.get(key), rows.leaves.get(key)
            if stored and given:
                fits = stored[:2] == given[:2]
            elif given:
                fits = key[0] != NEXT and key[-1] != "action"
                new[key] = given._replace(column=(EXTRAS, *key))
            else:
                fits = self.leaves[key].column[0] == EXTRAS and key[-1] != "action"
            if not fits:
                raise SchemaError(
                    f"{key} is {_described(stored)} in the table, but {_described(given)} in this "
                    "batch. The first batch fixes that: pass the same, or use another table."
                )
        return Layout(self.leaves | new, rows.groups | self.groups) if new else self

    def columns(self, arrays: Mapping[Key, Array], count: int) -> dict[str, Any]:
        """Return the rows as the store takes them. Extras that they lack are blank."""
        columns = _nest(
            (leaf.column, arrays[key] if key in arrays else blank(leaf, count))
            for key, leaf in self.leaves.items()
        )
        flags = {flag: columns.pop(flag) for flag in FLAGS if flag in columns}
        if any(values.size != count or values.dtype != bool for values in flags.values()):
            raise SchemaError(
                f"{listed(list(flags))} under 'next' must each be one boolean a step. Keep the "
                "flags of single agents in their group, such as ('next', 'agents', 'done')."
            )
        given: list[Any] = [flags[flag].ravel() if flag in flags else None for flag in FLAGS]
        done, terminated, truncated = given
        if terminated is None:
            terminated = done if truncated is None else done & ~truncated
        if truncated is None:
            truncated = np.zeros(count, bool) if done is None else done & ~terminated
        if done is not None and (done != terminated | truncated).any():
            raise SchemaError(
                "('next', 'done') must be 'terminated' or 'truncated', but in this batch it "
                "differs from them. Where you set one of the three, set the others to match."
            )
        if REWARDS in columns and columns[REWARDS].size == count:
            columns[REWARDS] = columns[REWARDS].ravel()
        return columns | {TERMINATEDS: terminated, TRUNCATEDS: truncated}

    def tensordict(self, batch: dict[str, Any], following: Any, shape: tuple[int, ...]) -> Any:
        """Return a drawn batch under the keys that it came with, beside the sampler's own keys.

        `following` has the reward and the flags, each with an axis even if it is one number.
        """
        stored = batch | following | {REWARDS: following.pop("reward", None)}
        entries: dict[Key, Any] = {(NEXT, flag): values for flag, values in following.items()}
        for key, leaf in self.leaves.items():
            batch.pop(leaf.column[0], None)
            values = part_at(stored, leaf.column)
            if leaf.column[0] in (REWARDS, *FLAGS) and set(leaf.shape) <= {1}:
                values = values.reshape(values.shape[:-1] + leaf.shape)
            entries[key] = values
        own = {(name,): values for name, values in batch.items() if name != "collector"}
        entries = own | entries | {key: own[key] for key in own.keys() & _OF_THE_DRAW}
        if "collector" in batch:
            entries[MASK] = batch["collector"]["mask"]
        found = as_tensors(_nest(entries.items()), shape)
        for key, leaf in self.leaves.items():
            if leaf.dtype == "torch.bfloat16":
                found.set(key, found.get(key).bfloat16())
        for key, axes in self.groups.items():
            group = found.get(key)
            # Stacked frames, and offsets, put an axis of their own before the group's.
            if all(part.shape[len(shape) :][: len(axes)] == axes for part in group.values()):
                group.batch_size = shape + axes
        return found


def _nest(entries: Iterable[tuple[Key, Any]]) -> dict[str, Any]:
    """Return nested dicts that have each value at its key."""
    tree: dict[str, Any] = {}
    for key, value in entries:
        node = tree
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = value
    return tree


def blank(leaf: Leaf, count: int) -> Array:
    """Return rows of zeros, or of empty text. The mask is true, or losses would skip the rows."""
    if leaf.column == (EXTRAS, *MASK):
        return np.ones((count, *leaf.shape), bool)
    if leaf.dtype == _TEXT:
        return np.full(count, "", object)
    dtype = getattr(torch, leaf.dtype.removeprefix("torch."))
    zeros: Array = from_tensor(torch.zeros(count, *leaf.shape, dtype=dtype))
    return zeros


def _described(leaf: Leaf | None) -> str:
    return "missing" if leaf is None else f"{leaf.dtype} of shape {leaf.shape}"
