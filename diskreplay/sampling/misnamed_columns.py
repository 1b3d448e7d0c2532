"""Refuses to sample where a column's unusual name would silently give wrong data.

The store knows the meaning of `rewards`, `next_obs`, `terminateds` and `truncateds`. A column such
as `reward`, `new_obs` or `dones` is plain data to it. `Transitions` would read that column at
the first step only, and would neither sum it, nor take it from the last step, nor stack it.
"""

from collections.abc import Collection, Sequence

from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError
from diskreplay.segment.lookalike_names import (
    is_end_flag,
    is_next_value,
    is_reward,
    present_name,
    stands_for_rewards,
)
from diskreplay.segment.schema import NEXT_OBS, OBS, REWARDS, TERMINATEDS, TRUNCATEDS, Schema


def next_columns(schema: Schema) -> list[str]:
    """Return the columns named `next_X` beside a column `X`, which go with `next_obs`.

    A table without `obs` has none, because nothing checks there that one row led to the next.
    """
    return [
        name
        for name in (f"next_{present}" for present in schema.tree if schema.obs)
        if name in schema.tree and not (is_reward(name) or is_end_flag(name, has_terminateds=True))
    ]


def refuse_for_n_step(schema: Schema, names: Sequence[str], n_step: int) -> None:
    """Raise if one of the columns `names` looks like a reward, a next observation or an end flag.

    A second reward is allowed if `rewards` is read too. It comes as that of the first step.
    """
    # Without `rewards`, more names are suspect: most that merely mention a reward.
    looks_like_reward = is_reward if REWARDS in schema.tree else stands_for_rewards
    remedies = {}  # By misnamed column: how the user should store it instead.
    understood = OBS, NEXT_OBS, REWARDS, TERMINATEDS, TRUNCATEDS, *next_columns(schema)
    for name, top_name in _top_level_names(schema, names).items():
        if top_name in understood:
            continue
        if is_end_flag(top_name, has_terminateds=schema.terminateds is not None):
            remedies[name] = "flags as 'terminateds' and 'truncateds'"
        elif looks_like_reward(top_name):
            if REWARDS not in names:
                remedies[name] = "the reward as 'rewards'"
        elif is_next_value(top_name, schema.tree):
            remedies[name] = "observations as 'obs' and 'next_obs', in a dict if they have parts"
    if remedies:
        raise SchemaError(
            f"With n_step={n_step}, {listed(list(remedies))} would be of the first step alone, "
            f"while the transition spans several. Store "
            f"{'; '.join(dict.fromkeys(remedies.values()))}. Or use n_step=1 or Windows, or "
            f"{_advice_to_leave_out(names, remedies)}."
        )


def refuse_for_zero_rewards(columns: Collection[str]) -> None:
    """Raise if a table without `rewards` seems to have its rewards under another name.

    This is for an adapter that would otherwise fill in zeros for the missing rewards.
    """
    if REWARDS in columns:
        return
    for name in columns:
        if stands_for_rewards(name):
            raise SchemaError(
                f"The table has {name!r} but no 'rewards', so all rewards would be 0. Call "
                f"store.add_column('rewards', lambda episode: episode[{name!r}])."
            )


def refuse_for_frame_stack(schema: Schema, names: Sequence[str]) -> None:
    """Raise if one of `names` looks like the next observation, which would not be stacked."""
    # `present_name` gives the column whose next value a name suggests: "obs" for "obs_tp1".
    unstacked = [
        name
        for name, top_name in _top_level_names(schema, names).items()
        if top_name != NEXT_OBS and present_name(top_name, schema.tree) == OBS
    ]
    if unstacked:
        raise SchemaError(
            f"frame_stack stacks 'obs' and 'next_obs', but {listed(unstacked)} would be a single "
            f"frame. Store it as 'next_obs', or {_advice_to_leave_out(names, unstacked)}."
        )


def _top_level_names(schema: Schema, names: Sequence[str]) -> dict[str, str]:
    """Map each name, such as "obs/wrist", to its top-level column, such as "obs"."""
    return {name: str(keys[0]) for name, keys in zip(names, schema.keys_of(names), strict=True)}


def _advice_to_leave_out(names: Sequence[str], unwanted: Collection[str]) -> str:
    """Return the end of an error message, which suggests `columns` without the unwanted ones."""
    return f"pass columns=[{', '.join(repr(name) for name in names if name not in unwanted)}]"
