"""The names that users give to a reward, an end flag or a next observation in place of ours.

Only `rewards`, `terminateds`, `truncateds` and `next_obs` have a meaning for the store. A column
with a *lookalike* name, such as `done`, `rew` or `obs_tp1`, is plain data, and that can silently
give wrong episodes or returns. This module recognizes such names, and its callers decide what to
refuse. The importers in `formats/` have their own tables, for the habits of each file format.
"""

import re
from collections.abc import Collection, Iterable

from diskreplay._util.spelling import snake_case

# End flags. An add is refused for a name in these two sets, so they hold only names that can
# hardly mean anything else. They are compared with names in lower case.
LIKE_TERMINATEDS = frozenset(
    {"done", "dones", "is_done", "terminal", "terminals", "is_terminal", "terminated"}
    | {"is_terminated", "termination", "terminations", "terminateds", "episode_terminals"}
)
LIKE_TRUNCATEDS = frozenset(
    {"truncated", "is_truncated", "truncation", "truncations", "truncateds"}
    | {"timeout", "timeouts", "time_out", "time_outs"}
)

# All that follows is compared with names in `snake_case`.

# Anything that says whether an episode goes on, also inverted as in "not_done" or "discount".
_END_FLAG = re.compile(
    r"((next|is|not|non|episode)_?)?"
    r"(dones?|terminals?|terminateds?|terminations?|truncs?|truncateds?|truncations?|time_?outs?"
    r"|time_?limit_truncated|continues?|discount)(_(t|tp1|n|float|no_max))?|is_last"
)
# In a table that has `terminateds`, these more likely mean something else.
_AMBIGUOUS_END_FLAGS = ("d", "term", "terms", "cont", "last")

# A whole name for a step's reward, and single words that suggest a reward within a longer name.
_REWARD = re.compile(
    r"((next|env|step|task|raw|shaped|clipped|scaled|dense|sparse|extrinsic|intrinsic|ext|int)_?)?"
    r"(r|rs|rews?|rwds?|rewards?)(_(t|tp1|n))?"
)
_REWARD_WORDS = frozenset({"rew", "rews", "reward", "rewards"})
_OUTCOME_WORDS = frozenset({"score", "scores", "payoff", "payoffs", "return", "returns"})
# "prev_reward" and "reward_to_go" are not the reward of their own step.
_OTHER_STEP_MARKERS = ("prev", "last", "to_go")

_OBSERVATION = re.compile(r"o|s|obs?|obses|observations?|states?")
# The next value of something. The one named group that matches is the name of that something.
_NEXT_VALUE = re.compile(
    r"(next|new|nxt)_?(?P<after_prefix>.+)"
    r"|(?P<before_suffix>.+?)_?(next|new|prime|tp1|t1|t_1|p|'|2|_)"
    r"|n_?(?P<after_n>obs|s)"
)
# Of the affixes above, only these are enough for a name that is not an observation's.
_CLEAR_NEXT_MARKER = re.compile("next|nxt|tp1")


def like_terminateds(names: Iterable[str]) -> list[str]:
    """Return the names that look like `terminateds`, which an add refuses if it lacks that flag."""
    return [name for name in names if name.lower() in LIKE_TERMINATEDS]


def is_end_flag(name: str, *, has_terminateds: bool) -> bool:
    """Whether the name seems to say if an episode ends, in a table with or without that flag."""
    words = snake_case(name)
    if _END_FLAG.fullmatch(words):
        return True
    return words in _AMBIGUOUS_END_FLAGS and not has_terminateds


def is_reward(name: str) -> bool:
    """Whether the name means a step's whole reward, even beside a column `rewards`."""
    return _REWARD.fullmatch(snake_case(name)) is not None


def stands_for_rewards(name: str) -> bool:
    """Whether the name means a step's reward in a table that has no column `rewards`."""
    is_of_other_steps = any(marker in snake_case(name) for marker in _OTHER_STEP_MARKERS)
    return is_reward(name) or (mentions_reward(name) and not is_of_other_steps)


def mentions_reward(name: str) -> bool:
    """Whether a word of the name is "reward" or short for it, as in "forward_reward"."""
    return _has_word(name, _REWARD_WORDS)


def mentions_outcome(name: str) -> bool:
    """Whether a word of the name is "score", "payoff" or "return"."""
    return _has_word(name, _OUTCOME_WORDS)


def is_next_value(name: str, columns: Collection[str]) -> bool:
    """Whether the name seems to hold the next step's values, in a table with these columns."""
    return snake_case(name) == "next" or bool(present_name(name, columns))


def present_name(name: str, columns: Collection[str]) -> str | None:
    """Return the name whose next value `name` seems to hold, such as "obs" for "obs_tp1", or None.

    `columns` are the table's top-level names. The result is one of them if one fits, but a name
    for an observation is also returned if the table has no such column.
    """
    words = snake_case(name)
    match = _NEXT_VALUE.fullmatch(words)
    if match is None:
        return None
    base = match["after_prefix"] or match["before_suffix"] or match["after_n"]
    is_observation = _OBSERVATION.fullmatch(base) is not None
    others = {snake_case(column): column for column in columns if column != name}
    # "state_2" is one of a series if there is a "state_0" or a "state_3".
    if words.endswith("2") and any(words[:-1] + digit in others for digit in "03"):
        return None
    # "camera2" is just another camera.
    if not (is_observation or _CLEAR_NEXT_MARKER.search(words)):
        return None
    for partner in (base, f"{base}_t", f"{base}_1", f"{base}1"):
        if partner in others:
            return others[partner]
    if is_observation:
        return "obs" if len(words) > 2 else None  # Alone, "o2" and "ns" could be anything.
    return base if _OBSERVATION.fullmatch(base.partition("_")[0]) else None


def _has_word(name: str, words: frozenset[str]) -> bool:
    """Whether one of the name's words, without its trailing digits, is among `words`."""
    return any(word.rstrip("0123456789") in words for word in snake_case(name).split("_"))
