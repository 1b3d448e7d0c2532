"""Columns that seem to hold the reward, but are not called `rewards` and so are plain data."""

import re

from diskreplay._util.spelling import snake_case
from diskreplay.errors import SchemaError
from diskreplay.segment.paths import shown_path
from diskreplay.segment.schema import OBS, Schema

# Matches names in `snake_case`.
_REWARD = re.compile(
    r"((next|env|step|task|raw|shaped|clipped|scaled|dense|sparse|extrinsic|intrinsic|ext|int)_?)?"
    r"(r|rs|rews?|rwds?|rewards?)(_(t|tp1|n))?"
)
_REWARD_WORDS = frozenset({"rew", "rews", "reward", "rewards"})
_OUTCOME_WORDS = frozenset({"score", "scores", "payoff", "payoffs", "return", "returns"})
_OTHER_STEPS = ("prev", "last", "to_go")


def is_reward(name: str) -> bool:
    """Whether the name means a step's whole reward, even beside a column `rewards`."""
    return _REWARD.fullmatch(snake_case(name)) is not None


def stands_for_rewards(name: str) -> bool:
    """Whether the name means a step's reward in a table that has no column `rewards`."""
    is_of_other_steps = any(word in snake_case(name) for word in _OTHER_STEPS)
    return is_reward(name) or (_has_word(name, _REWARD_WORDS) and not is_of_other_steps)


def misnamed_reward(schema: Schema) -> str | None:
    """In a table without `rewards`, the path of a column from which its returns are not 0."""
    for column in schema.columns.values() if schema.rewards is None else ():
        # A part such as "r" or "score" of these is a radius, or what the agent sees.
        may_be_outcome = column.keys[0] not in (OBS, "actions")
        for name in map(str, column.keys):
            if _has_word(name, _REWARD_WORDS) or (
                may_be_outcome and (is_reward(name) or _has_word(name, _OUTCOME_WORDS))
            ):
                return shown_path(column.keys)
    return None


def require_returns(schema: Schema) -> None:
    """Raise unless the table has rewards, before episodes are chosen or sorted by their returns."""
    if schema.rewards is None:
        path = misnamed_reward(schema)
        part = "".join(f"[{key!r}]" for key in schema.keys_of([path])[0]) if path else "[NAME]"
        raise SchemaError(
            "The table has no column 'rewards', so the returns of its episodes are unknown. Call "
            f"store.add_column('rewards', lambda episode: episode{part})."
        )


def _has_word(name: str, words: frozenset[str]) -> bool:
    return any(word.rstrip("0123456789") in words for word in snake_case(name).split("_"))
