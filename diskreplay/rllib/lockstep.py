"""Cuts the batches of several policies at the same environment steps."""

import itertools
from collections.abc import Mapping

import numpy as np

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.rllib import columns
from diskreplay.rllib.columns import Columns

_SORT_COLUMNS = ("eps_id", "t", "agent_index")
_unroll_ids = itertools.count()


def next_unroll_id() -> int:
    """Return a value for RLlib's `unroll_id` column that is new in this process."""
    return next(_unroll_ids)


def cut(
    policy_batches: Mapping[str, Columns], k: int
) -> tuple[Array, dict[str, tuple[Columns, Array]]]:
    """Cut into slices of `k` environment steps, where a step is one pair of `eps_id` and `t`.

    Returns the number of environment steps in each slice; and for each policy, its columns sorted
    by `eps_id`, `t` and `agent_index`, and how many of those rows each slice has.
    If policy "a" acts at t = 0, 1, 2 and "b" only at t = 2, then `k` = 2 gives

        [2, 1], {"a": (columns, [2, 1]), "b": (columns, [0, 1])}
    """
    row_counts = {policy: columns.row_count(batch) for policy, batch in policy_batches.items()}
    batches = {policy: batch for policy, batch in policy_batches.items() if row_counts[policy]}
    if not batches:
        raise SchemaError("Lockstep slicing needs at least one row, got an empty batch.")
    for policy, batch in batches.items():
        _check_columns(policy, batch)

    # Sort the rows of all policies together. `policies` has each row's policy, as a number.
    eps_ids, t, agents = (
        np.concatenate([columns.one_per_step(name, batch[name]) for batch in batches.values()])
        for name in _SORT_COLUMNS
    )
    sizes = [row_counts[policy] for policy in batches]
    policies = np.arange(len(sizes)).repeat(sizes)
    order = np.lexsort((policies, agents, t, eps_ids))
    eps_ids, t, agents, policies = eps_ids[order], t[order], agents[order], policies[order]

    # Both compare each row with the next.
    is_same_step = (eps_ids[1:] == eps_ids[:-1]) & (t[1:] == t[:-1])
    is_same_agent = (agents[1:] == agents[:-1]) & (policies[1:] == policies[:-1])
    duplicates = np.flatnonzero(is_same_step & is_same_agent)
    if len(duplicates):
        row = duplicates[0]
        raise SchemaError(
            f"Policy {list(batches)[policies[row]]!r} has duplicate rows for eps_id "
            f"{eps_ids[row]}, t {t[row]} and agent_index {agents[row]}. "
            "Give each agent its own agent_index."
        )

    step_of_row = np.append(0, (~is_same_step).cumsum())
    steps_per_slice = np.bincount(np.arange(step_of_row[-1] + 1) // k)
    by_policy = {}
    for number, (policy, batch) in enumerate(batches.items()):
        is_of_policy = policies == number
        rows_of_earlier_policies = sum(sizes[:number])
        sorted_columns = nested.rows_of(batch, order[is_of_policy] - rows_of_earlier_policies)
        if "unroll_id" not in sorted_columns:
            sorted_columns["unroll_id"] = np.full(row_counts[policy], next_unroll_id())
        rows_per_slice = np.bincount(step_of_row[is_of_policy] // k, minlength=len(steps_per_slice))
        by_policy[policy] = sorted_columns, rows_per_slice
    return steps_per_slice, by_policy


def _check_columns(policy: str, batch: Columns) -> None:
    """Raise unless a policy's rows can be sorted into environment steps."""
    missing = [name for name in _SORT_COLUMNS if name not in batch]
    if missing:
        raise SchemaError(
            f"Lockstep slicing needs the columns {validation.listed(_SORT_COLUMNS)}, but policy "
            f"{policy!r} lacks {validation.listed(missing)}."
        )
    if "seq_lens" in batch:
        raise SchemaError(
            f"Lockstep slicing reorders rows, which would garble the sequences of policy "
            f"{policy!r}. Leave out seq_lens and its states, or replay independently."
        )
