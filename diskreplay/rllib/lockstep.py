"""Cutting the batches of several policies at the same environment steps."""

import itertools
from collections.abc import Mapping

import numpy as np

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.rllib import columns
from diskreplay.rllib.columns import Columns

_KEYS = ("eps_id", "t", "agent_index")
_unroll_ids = itertools.count()


def next_unroll_id() -> int:
    """A number that no other call in this process returns."""
    return next(_unroll_ids)


def cut(
    policy_batches: Mapping[str, Columns], k: int
) -> tuple[Array, dict[str, tuple[Columns, Array]]]:
    """Cut into slices of `k` environment steps, where a step is one pair of `eps_id` and `t`.

    Returns the steps in each slice, and for each policy its sorted columns and its rows per slice.
    If policy "a" acts at t = 0, 1, 2 and "b" only at t = 2, then `k` = 2 gives

        [2, 1], {"a": (columns, [2, 1]), "b": (columns, [0, 1])}
    """
    counts = {policy: columns.row_count(batch) for policy, batch in policy_batches.items()}
    batches = {policy: batch for policy, batch in policy_batches.items() if counts[policy]}
    if not batches:
        raise SchemaError("Lockstep slicing needs at least one row, got an empty batch.")
    for policy, batch in batches.items():
        _check(policy, batch)
    episodes, t, agents = (
        np.concatenate([columns.one_per_step(key, batch[key]) for batch in batches.values()])
        for key in _KEYS
    )
    sizes = [counts[policy] for policy in batches]
    policies = np.arange(len(sizes)).repeat(sizes)
    order = np.lexsort((policies, agents, t, episodes))
    episodes, t, agents, policies = episodes[order], t[order], agents[order], policies[order]
    same_step = (episodes[1:] == episodes[:-1]) & (t[1:] == t[:-1])
    same_agent = (agents[1:] == agents[:-1]) & (policies[1:] == policies[:-1])
    if len(duplicates := np.flatnonzero(same_step & same_agent)):
        row = duplicates[0]
        raise SchemaError(
            f"Policy {list(batches)[policies[row]]!r} has duplicate rows for eps_id "
            f"{episodes[row]}, t {t[row]} and agent_index {agents[row]}. "
            "Give each agent its own agent_index."
        )
    step_of_row = np.append(0, (~same_step).cumsum())
    env_steps = np.bincount(np.arange(step_of_row[-1] + 1) // k)
    cuts = {}
    for number, (policy, batch) in enumerate(batches.items()):
        is_own = policies == number
        rows = nested.rows_of(batch, order[is_own] - sum(sizes[:number]))
        if "unroll_id" not in rows:
            rows["unroll_id"] = np.full(counts[policy], next_unroll_id())
        cuts[policy] = rows, np.bincount(step_of_row[is_own] // k, minlength=len(env_steps))
    return env_steps, cuts


def _check(policy: str, batch: Columns) -> None:
    if missing := [key for key in _KEYS if key not in batch]:
        raise SchemaError(
            f"Lockstep slicing needs the columns {validation.listed(_KEYS)}, but policy {policy!r} "
            f"lacks {validation.listed(missing)}."
        )
    if "seq_lens" in batch:
        raise SchemaError(
            f"Lockstep slicing reorders rows, which would garble the sequences of policy "
            f"{policy!r}. Leave out seq_lens and its states, or replay independently."
        )
