"""Columns that mean a reward, a next observation or an episode's end, but have another name.

The store takes them for plain data, so `Transitions` reads them at the first step only.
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


def refuse_for_n_step(schema: Schema, names: Sequence[str], n_step: int) -> None:
    """Raise if one of `names` would be of the first step while the rest of a transition is not.

    Another reward beside `rewards` is an extra, and comes as that of the first step.
    """
    remedies, lacks_rewards = {}, REWARDS not in schema.tree
    for name, top in _top_level(schema, names).items():
        if top in (OBS, NEXT_OBS, REWARDS, TERMINATEDS, TRUNCATEDS):
            continue
        if is_end_flag(top, has_terminateds=schema.terminateds is not None):
            remedies[name] = "flags as 'terminateds' and 'truncateds'"
        elif stands_for_rewards(top) if lacks_rewards else is_reward(top):
            if REWARDS not in names:
                remedies[name] = "the reward as 'rewards'"
        elif is_next_value(top, schema.tree):
            remedies[name] = "observations as 'obs' and 'next_obs', in a dict if they have parts"
    if remedies:
        raise SchemaError(
            f"With n_step={n_step}, {listed(list(remedies))} would be of the first step alone, "
            f"while the transition spans several. Store "
            f"{'; '.join(dict.fromkeys(remedies.values()))}. Or use n_step=1 or Windows, or "
            f"{_advice_to_leave_out(names, remedies)}."
        )


def refuse_for_zero_rewards(columns: Collection[str]) -> None:
    """Raise if a table without `rewards` has them under another name."""
    for name in () if REWARDS in columns else columns:
        if stands_for_rewards(name):
            raise SchemaError(
                f"The table has {name!r} but no 'rewards', so all rewards would be 0. Call "
                f"store.add_column('rewards', lambda episode: episode[{name!r}])."
            )


def refuse_for_frame_stack(schema: Schema, names: Sequence[str]) -> None:
    """Raise if one of `names` is the observation after `obs`, which would not be stacked."""
    unstacked = [
        name
        for name, top in _top_level(schema, names).items()
        if top != NEXT_OBS and present_name(top, schema.tree) == OBS
    ]
    if unstacked:
        raise SchemaError(
            f"frame_stack stacks 'obs' and 'next_obs', but {listed(unstacked)} would be a single "
            f"frame. Store it as 'next_obs', or {_advice_to_leave_out(names, unstacked)}."
        )


def _top_level(schema: Schema, names: Sequence[str]) -> dict[str, str]:
    return {name: str(keys[0]) for name, keys in zip(names, schema.keys_of(names), strict=True)}


def _advice_to_leave_out(names: Sequence[str], unwanted: Collection[str]) -> str:
    return f"pass columns=[{', '.join(repr(name) for name in names if name not in unwanted)}]"
