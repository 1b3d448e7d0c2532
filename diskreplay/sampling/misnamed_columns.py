"""Columns that mean a reward, a next observation or an episode's end, but have another name.

The store takes them for plain data, so `Transitions` reads them at the first step only.
"""

import re
from collections.abc import Collection, Sequence

from diskreplay._util.spelling import snake_case
from diskreplay._util.validation import listed
from diskreplay.errors import SchemaError
from diskreplay.segment.reward_names import is_reward, stands_for_rewards
from diskreplay.segment.schema import NEXT_OBS, OBS, REWARDS, TERMINATEDS, TRUNCATEDS, Schema

# These match names in `snake_case`.
_OBSERVATION = re.compile(r"o|s|obs?|obses|observations?|states?")
_NEXT = re.compile(
    r"(next|new|nxt)_?(?P<a>.+)|(?P<b>.+?)_?(next|new|prime|tp1|t1|t_1|p|'|2|_)|n_?(?P<c>obs|s)"
)
_FLAG = re.compile(
    r"((next|is|not|non|episode)_?)?"
    r"(dones?|terminals?|terminateds?|terminations?|truncs?|truncateds?|truncations?|time_?outs?"
    r"|time_?limit_truncated|continues?|discount)(_(t|tp1|n|float|no_max))?|is_last"
)
# Beside `terminateds`, these more likely mean something else.
_SHORT_FLAGS = ("d", "term", "terms", "cont", "last")


def refuse_for_n_step(schema: Schema, names: Sequence[str], n_step: int) -> None:
    """Raise if one of `names` would be of the first step while the rest of a transition is not.

    Another reward beside `rewards` is an extra, and comes as that of the first step.
    """
    remedies, lacks_rewards = {}, REWARDS not in schema.tree
    for name, top in _top_level(schema, names).items():
        if top in (OBS, NEXT_OBS, REWARDS, TERMINATEDS, TRUNCATEDS):
            continue
        words = snake_case(top)
        if _FLAG.fullmatch(words) or (words in _SHORT_FLAGS and schema.terminateds is None):
            remedies[name] = "flags as 'terminateds' and 'truncateds'"
        elif stands_for_rewards(top) if lacks_rewards else is_reward(top):
            if REWARDS not in names:
                remedies[name] = "the reward as 'rewards'"
        elif words == "next" or _preceding(top, schema.tree):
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
        if top != NEXT_OBS and _preceding(top, schema.tree) == OBS
    ]
    if unstacked:
        raise SchemaError(
            f"frame_stack stacks 'obs' and 'next_obs', but {listed(unstacked)} would be a single "
            f"frame. Store it as 'next_obs', or {_advice_to_leave_out(names, unstacked)}."
        )


def _top_level(schema: Schema, names: Sequence[str]) -> dict[str, str]:
    return {name: str(keys[0]) for name, keys in zip(names, schema.keys_of(names), strict=True)}


def _preceding(name: str, columns: Collection[str]) -> str | None:
    """What `name` seems to be the next value of: "obs" for "obs_tp1". It need not be a column."""
    if (match := _NEXT.fullmatch(words := snake_case(name))) is None:
        return None
    base = match["a"] or match["b"] or match["c"]
    is_observation = _OBSERVATION.fullmatch(base) is not None
    others = {snake_case(column): column for column in columns if column != name}
    # "camera2" is another camera, and "state_2" one of a series if there is a "state_3".
    is_numbered = words.endswith("2") and not others.keys().isdisjoint(words[:-1] + n for n in "03")
    if is_numbered or not (is_observation or re.search("next|nxt|tp1", words)):
        return None
    for partner in (base, f"{base}_t", f"{base}_1", f"{base}1"):
        if partner in others:
            return others[partner]
    if is_observation:
        return OBS if len(words) > 2 else None  # Alone, "o2" and "ns" could be anything.
    return base if _OBSERVATION.fullmatch(base.partition("_")[0]) else None


def _advice_to_leave_out(names: Sequence[str], unwanted: Collection[str]) -> str:
    return f"pass columns=[{', '.join(repr(name) for name in names if name not in unwanted)}]"
