"""From batches to the store's items, and back.

A plain item has its per-step columns in the buffer's own table, and other columns in tables under
that name. A multi-agent item has one row in the buffer's table, and a plain item for each policy.
"""

import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.kernels import spread
from diskreplay.rllib import columns
from diskreplay.rllib.sample_batch import Batch, MultiAgentBatch, SampleBatch, wrap_columns
from diskreplay.segment.schema import ITEM_PRIORITY
from diskreplay.write.items import ItemPart, Items

# In the parts of `Items` made here, these are added to the name of the buffer's table.
OWN, SEQUENCES, RETURNS, POLICIES = "", "/sequences", "/returns", "/policies/"
# How many rows a multi-agent item has in the other tables, so that a lost part is noticed.
ITEM_ROWS = "item_rows"


class Cut(NamedTuple):
    """A batch, and how many of its rows and of its sequences each item has."""

    batch: SampleBatch
    rows: Array
    sequences: Array


def table_for(policy: object) -> str:
    """The table, or the part of a table's name, for a policy."""
    return urllib.parse.quote(validation.label("A policy id", policy), safe="")


def policy_of(table: str) -> str:
    """The inverse of `table_for`."""
    return urllib.parse.unquote(table)


def one_item(batch: Batch) -> Items:
    """The whole batch as an item."""
    if not batch.count:
        raise SchemaError("An item needs at least one step, got an empty batch.")
    costs = np.array([batch.count])
    if isinstance(batch, SampleBatch):
        return plain_items(costs, _whole(batch))
    cuts = {policy: _whole(rows) for policy, rows in batch.policy_batches.items() if rows.count}
    return multi_agent_items(costs, cuts)


def plain_items(costs: Array, cut: Cut) -> Items:
    """Items of one policy."""
    batch, rows, sequences = cut
    if reserved := [name for name in (ITEM_PRIORITY, ITEM_ROWS) if name in batch]:
        raise SchemaError(f"The buffer needs the column name {reserved[0]!r} itself. Rename yours.")
    parts = {OWN: ItemPart({name: batch[name] for name in columns.step_names(batch)}, rows)}
    if per_sequence := {n: c for n, c in batch.items() if columns.is_per_sequence(n, batch)}:
        parts[SEQUENCES] = ItemPart(per_sequence, sequences)
    if (returns := batch.get(columns.RETURNS_TO_GO)) is not None:
        lengths = rows.copy()
        lengths[-1] += columns.length(returns) - rows.sum()
        parts[RETURNS] = ItemPart({columns.RETURNS_TO_GO: returns}, lengths)
    return Items(costs, parts)


def multi_agent_items(costs: Array, cuts: Mapping[str, Cut]) -> Items:
    """Items of several policies."""
    parts = {
        POLICIES + table_for(policy) + kind: part
        for policy, cut in cuts.items()
        for kind, part in plain_items(costs, cut).parts.items()
    }
    rows = sum((part.lengths for part in parts.values()), np.zeros_like(costs))
    return Items(costs, {OWN: ItemPart({ITEM_ROWS: rows}, np.ones_like(costs)), **parts})


def with_priorities(items: Items, priorities: Array) -> Items:
    """The items with their first priorities, which are committed with them."""
    own, lengths = items.parts[OWN]
    part = ItemPart({**own, ITEM_PRIORITY: priorities.repeat(lengths)}, lengths)
    return Items(items.costs, {**items.parts, OWN: part})


def as_one_batch(items: Items) -> Batch:
    """The items, joined."""
    if ITEM_ROWS not in items.parts[OWN].columns:
        return _plain_batch(items.parts, OWN)
    tables = [name for name in items.parts if name.count("/") == POLICIES.count("/")]
    batches = {
        policy_of(name.removeprefix(POLICIES)): _plain_batch(items.parts, name) for name in tables
    }
    return MultiAgentBatch(batches, int(items.costs.sum()))


def _whole(batch: SampleBatch) -> Cut:
    return Cut(
        batch, np.array([columns.row_count(batch)]), np.array([len(batch.get("seq_lens", ()))])
    )


def _plain_batch(parts: Mapping[str, ItemPart], name: str) -> SampleBatch:
    arrays: dict[str, Any] = {**parts[name].columns}
    for kind in (SEQUENCES, RETURNS):
        if name + kind in parts:
            arrays |= parts[name + kind].columns
    if name + RETURNS in parts and np.count_nonzero(parts[name].lengths) > 1:
        # An item's further returns would lie beside the next item's steps.
        stored = parts[name + RETURNS].lengths
        kept = spread(stored.cumsum() - stored, parts[name].lengths)
        arrays[columns.RETURNS_TO_GO] = nested.rows_of(arrays[columns.RETURNS_TO_GO], kept)
    if name + SEQUENCES in parts:
        rows, sequences = parts[name].lengths, parts[name + SEQUENCES].lengths
        columns.refuse_mixed_padding(rows[rows > 0], sequences[rows > 0], arrays["seq_lens"])
    return wrap_columns(arrays)
