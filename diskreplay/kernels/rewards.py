"""Kernels that add up discounted rewards."""

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels.indexing import refuse_negative
from diskreplay.kernels.steps import spread


def discounted_sums(rewards: Array, gamma_powers: Array) -> Array:
    """Weight rewards of the shape (transitions, steps, ...) by step, and sum over the steps."""
    if len(gamma_powers) < rewards.shape[1]:
        raise IndexError("there are too few powers")
    weights = gamma_powers[: rewards.shape[1]].reshape(-1, *[1] * (rewards.ndim - 2))
    dtype = np.promote_types(rewards.dtype, np.float32)  # Sums overflow float16.
    sums: Array = (rewards * weights).sum(axis=1).astype(dtype)
    return sums


def sum_to_episode_ends(values: Array, lengths: Array, factors: Array) -> None:
    """Turn the joined float64 rewards of episodes that have these lengths into returns, in place.

    Before pass k, a step's sum covers `reach = 2**k` rewards. Adding `factors[k]` times the sum of
    the step `reach` further on doubles that, so log2(length) passes suffice. Unlike differences of
    one running sum, this lets no episode's large rewards or NaNs spoil another's returns.
    """
    refuse_negative(lengths)
    if lengths.sum(dtype=np.float64) != len(values):
        raise IndexError("the episodes have other steps")
    # For each step, how many steps its episode has from there on: 3, 2, 1 for a length of 3.
    steps_left = spread(lengths, lengths, -1).reshape(-1, *[1] * (values.ndim - 1))
    with np.errstate(all="ignore"):
        for number, factor in enumerate(factors):
            reach = 2**number
            values[:-reach] += np.where(steps_left[:-reach] > reach, factor * values[reach:], 0)
