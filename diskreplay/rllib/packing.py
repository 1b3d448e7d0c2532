"""Converts batches to the store's items, and back.

An *item* is a batch that is added, drawn and evicted whole. Its *cost* is the number of steps that
it counts against the capacity. All columns of a table have the same number of rows, so an item is
split into *parts*, which lie in several tables under one episode id. A part's table is named by
adding a *suffix* to the name of the buffer's main table:

    Suffix               In a plain item                In a multi-agent item
    ""                   The per-step columns           One row, with `item_rows`
    "/sequences"         `seq_lens`, `state_in_<i>`
    "/returns"           `returns_to_go`
    "/policies/<id>..."                                 That policy's parts, as in a plain item

The `Items` that this module makes and takes have their parts under these suffixes.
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

MAIN = ""
SEQUENCES = "/sequences"
RETURNS = "/returns"
POLICIES = "/policies/"
# A column with the number of rows that a multi-agent item has in the other tables. It lets a read
# notice a lost part.
ITEM_ROWS = "item_rows"


class DividedBatch(NamedTuple):
    """One policy's batch, and how it divides into consecutive items."""

    batch: SampleBatch
    rows_per_item: Array
    sequences_per_item: Array


def table_for(policy: object) -> str:
    """Return a policy's id as it appears in table names: quoted, so that it has no slash."""
    return urllib.parse.quote(validation.label("A policy id", policy), safe="")


def policy_of(table: str) -> str:
    """Return the policy's id for a name that `table_for` gave."""
    return urllib.parse.unquote(table)


def one_item(batch: Batch) -> Items:
    """Pack the whole batch as a single item."""
    if not batch.count:
        raise SchemaError("An item needs at least one step, got an empty batch.")
    costs = np.array([batch.count])
    if isinstance(batch, SampleBatch):
        return plain_items(costs, _undivided(batch))
    by_policy = {
        policy: _undivided(policy_batch)
        for policy, policy_batch in batch.policy_batches.items()
        if policy_batch.count
    }
    return multi_agent_items(costs, by_policy)


def plain_items(costs: Array, divided: DividedBatch) -> Items:
    """Pack one policy's batch as items with these costs."""
    batch, rows_per_item, sequences_per_item = divided
    reserved = [name for name in (ITEM_PRIORITY, ITEM_ROWS) if name in batch]
    if reserved:
        raise SchemaError(f"The buffer needs the column name {reserved[0]!r} itself. Rename yours.")
    per_step = {name: batch[name] for name in columns.step_names(batch)}
    parts = {MAIN: ItemPart(per_step, rows_per_item)}
    per_sequence = {
        name: column for name, column in batch.items() if columns.is_per_sequence(name, batch)
    }
    if per_sequence:
        parts[SEQUENCES] = ItemPart(per_sequence, sequences_per_item)
    returns = batch.get(columns.RETURNS_TO_GO)
    if returns is not None:
        # The column may have rows beyond the last step. They go to the last item.
        lengths = rows_per_item.copy()
        lengths[-1] += columns.length(returns) - rows_per_item.sum()
        parts[RETURNS] = ItemPart({columns.RETURNS_TO_GO: returns}, lengths)
    return Items(costs, parts)


def multi_agent_items(costs: Array, by_policy: Mapping[str, DividedBatch]) -> Items:
    """Pack several policies' batches as items with these costs. Each item spans all policies."""
    policy_parts = {
        POLICIES + table_for(policy) + suffix: part
        for policy, divided in by_policy.items()
        for suffix, part in plain_items(costs, divided).parts.items()
    }
    item_rows = sum((part.lengths for part in policy_parts.values()), np.zeros_like(costs))
    main_part = ItemPart({ITEM_ROWS: item_rows}, np.ones_like(costs))
    return Items(costs, {MAIN: main_part, **policy_parts})


def with_priorities(items: Items, priorities: Array) -> Items:
    """Return the items with a column of their first priorities, so that one commit stores both."""
    main_columns, lengths = items.parts[MAIN]
    main_part = ItemPart({**main_columns, ITEM_PRIORITY: priorities.repeat(lengths)}, lengths)
    return Items(items.costs, {**items.parts, MAIN: main_part})


def as_one_batch(items: Items) -> Batch:
    """Unpack items into one batch, in which they follow each other."""
    if ITEM_ROWS not in items.parts[MAIN].columns:
        return _plain_batch(items.parts, MAIN)
    # A policy's per-step part is "/policies/<id>". Its other parts have one more slash.
    batches = {
        policy_of(suffix.removeprefix(POLICIES)): _plain_batch(items.parts, suffix)
        for suffix in items.parts
        if suffix.count("/") == POLICIES.count("/")
    }
    return MultiAgentBatch(batches, int(items.costs.sum()))


def _undivided(batch: SampleBatch) -> DividedBatch:
    """Describe the batch as a single item."""
    row_count = columns.row_count(batch)
    sequence_count = len(batch.get("seq_lens", ()))
    return DividedBatch(batch, np.array([row_count]), np.array([sequence_count]))


def _plain_batch(parts: Mapping[str, ItemPart], suffix: str) -> SampleBatch:
    """Join one policy's parts into a batch. `suffix` is that of its per-step part."""
    arrays: dict[str, Any] = {**parts[suffix].columns}
    rows_per_item = parts[suffix].lengths
    for further_suffix in (SEQUENCES, RETURNS):
        if suffix + further_suffix in parts:
            arrays |= parts[suffix + further_suffix].columns
    if suffix + RETURNS in parts and np.count_nonzero(rows_per_item) > 1:
        # Drop the returns beyond each item's last step, which would misalign the next item's.
        returns_per_item = parts[suffix + RETURNS].lengths
        kept_rows = spread(returns_per_item.cumsum() - returns_per_item, rows_per_item)
        arrays[columns.RETURNS_TO_GO] = nested.rows_of(arrays[columns.RETURNS_TO_GO], kept_rows)
    if suffix + SEQUENCES in parts:
        has_rows = rows_per_item > 0
        sequences_per_item = parts[suffix + SEQUENCES].lengths
        columns.refuse_mixed_padding(
            rows_per_item[has_rows], sequences_per_item[has_rows], arrays["seq_lens"]
        )
    return wrap_columns(arrays)
