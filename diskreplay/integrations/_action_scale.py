"""Converts bounded actions between a table's scale and a model's.

An environment takes them within its bounds. SB3, and by default RLlib, learn them from -1 to 1.
A table keeps the scale of its first actions, so that it never holds both.
"""

from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError
from diskreplay.integrations import _spaces
from diskreplay.sampling.sampler import Sampler
from diskreplay.store.store import Store

# In the table's attrs: whether bounded actions are stored between -1 and 1.
NORMALIZED = "actions_normalized"
_STEPS_LOOKED_AT = 10_000


class ActionScale(NamedTuple):
    """How a table stores its actions. `middle` and `half_width` are of the space's bounds."""

    is_table_normalized: bool
    middle: Array
    half_width: Array

    def to_model(self, actions: Array) -> Array:
        """Stored actions in the other scale."""
        return self._converted(actions, normalizes=not self.is_table_normalized)

    def to_table(self, actions: Array) -> Array:
        """The inverse of `to_model`."""
        return self._converted(actions, normalizes=self.is_table_normalized)

    def _converted(self, actions: Array, *, normalizes: bool) -> Array:
        rows = actions.reshape(-1, self.middle.size)
        if normalizes:  # A bound of no width leaves only one action, which becomes 0.
            rows = (rows - self.middle) / np.where(self.half_width, self.half_width, 1)
        else:
            rows = rows * self.half_width + self.middle
        converted: Array = rows.astype(np.result_type(actions, np.float32))
        return converted.reshape(actions.shape)


def has_own_scale(space: Any) -> bool:
    """Whether actions of this space differ from their normalized form."""
    is_bounded = isinstance(space, _spaces.spaces.Box) and space.is_bounded()
    is_real = is_bounded and space.dtype.kind == "f"
    return is_real and bool((space.low != -1).any() or (space.high != 1).any())


def conversion(store: Store, space: Any, *, normalizes: bool, resumes: bool) -> ActionScale | None:
    """None if the table has the scale of a model that `normalizes` or not, or will get it."""
    recorded = store.environment.get("action_space")
    if recorded is not None and normalizes:
        space = _spaces.from_json(recorded)  # The model's may be of a wrapper that rescales.
    if not has_own_scale(space):
        return None
    if NORMALIZED in store.attrs:
        is_normalized = bool(store.attrs[NORMALIZED])
    elif recorded is not None:
        is_normalized = False
    elif "actions" not in store.schema:
        return None
    else:
        is_normalized = _look_normalized(store, space, normalizes if resumes else None)
    if is_normalized == normalizes:
        return None
    low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
    return ActionScale(is_normalized, (high + low) / 2, (high - low) / 2)


def _look_normalized(store: Store, space: Any, if_in_doubt: bool | None) -> bool:
    """For a table that does not say: one that a user filled, or a buffer of version 1.0."""
    if not len(store):
        return False  # A collector has yet to flush them.
    with Sampler(store, columns=["actions"], seed=0) as sampler:
        actions = sampler.sample(_STEPS_LOOKED_AT)["actions"].reshape(-1, space.low.size)
    if (np.abs(actions) > 1).any():
        return False
    if ((actions < space.low.ravel()) | (actions > space.high.ravel())).any():
        return True
    if if_in_doubt is None:
        raise SchemaError(
            f"The actions in {store.path} fit both the space {space} and the range from -1 to 1 "
            "in which this algorithm learns them. Nothing was changed. If they are as the "
            f"environment took them, call update_attrs({{{NORMALIZED!r}: False}}) on the store; "
            "otherwise pass True."
        )
    return if_in_doubt
