"""Which columns of a log are the observation, the action, and so on."""

import fnmatch
import re
from collections.abc import Sequence

from diskreplay._util.validation import listed
from diskreplay.errors import FormatError
from diskreplay.formats.choices import FLAGS, NESTED_ROLES, Choices, how_to_map
from diskreplay.formats.files import in_natural_order
from diskreplay.formats.readers.records import plain_name
from diskreplay.segment.lookalike_names import stands_for_rewards

_STATE = r"(obs|observations?|states?|state_features?)"
# LeRobot and TorchRL put what an action has led to under "next".
_RESULT = r"(next[./])?"
# Gym sets it only in the rows where it is true.
TIME_LIMIT = r"(infos?[./])?timelimit[._]truncated"
# A number or a dotted key may follow those of the first three, each for one part.
USUAL = {
    "obs": _STATE,
    "next_obs": rf"(next|new)[_./]?{_STATE}",
    "actions": r"(actions?|acts?)",
    "rewards": rf"{_RESULT}(rewards?|rews?)",
    "terminateds": rf"{_RESULT}(terminateds?|terminations?|(is_|not_)?terminals?|(not_)?dones?)",
    "truncateds": rf"{_RESULT}((is_)?trunc(ated|ation)?s?|time_?outs?)|{TIME_LIMIT}",
    "episode": r"episode|episode_?id|eps?_id|episode_index|mdp_id|traj(ectory)?_id",
    "step": r"(sequence|transition)_number|t|(episode_|time_?)?step|step_(id|idx|index|number)"
    r"|frame_index",
    "env": r"(env|environment|worker)(_?(id|idx|index|num|number))?",
}
_EPISODE = r"(ep(isode)?|rollout|traj(ectory)?|game)"
_NUMBER = r"(_?(id|idx|index|num|number|name|count)s?)?"
# A column that may tell environments or runs apart, or may be plain data.
LIKE_ENV = (
    rf"(.*\.)?(env(ironment)?|worker|actor|agent|player|rank|run|seed|trial|session|{_EPISODE})"
    + _NUMBER
)
# Columns without a role that say where episodes begin or end, and those that only may.
FIRST, LAST = rf"is_first|{_EPISODE}_starts?", rf"is_last|{_EPISODE}_end"
LIKE_FIRST = rf"(.*\.)?(is_|{_EPISODE}_)?(first|start|begin|new|reset)s?(_step)?|new_{_EPISODE}"
LIKE_LAST = (
    rf"(.*\.)?(is_|{_EPISODE}_)?(last|final|end(ed)?|over|done|finished)s?(_step)?"
    r"|.*(trunc|time_?limit|timed?_?out).*"
)
LIKE_LENGTH = rf"(.*\.)?({_EPISODE}_?len(gth)?s?|lengths)"
LIKE_COUNTER = (
    rf"(infos?\.)?(({_EPISODE}|env|global|total|elapsed|sim|wall|num|n)_)?"
    rf"((time_?)?steps?|time(stamp)?s?|frames?|ticks?){_NUMBER}"
)
_PART = r"(_?\d+|\[\d+\]|[./].+)?"
# Where no column has such a name, a word may follow too; but not one of these.
_WORD = r"_(?!(log_?)?(p|probs?|probability)$|(mask|dist_inputs|logits|value|time(stamp)?|id)$)\w+"
# With one of these words, it may belong to another step.
_OTHER_STEP = re.compile(r"_(next|new|prime|tp1|prev(ious)?|last|old|after|before)(_|$)")


class Roles:
    """The user's choices, whose names match in any letter case."""

    def __init__(self, choices: Choices) -> None:
        self._given = {role: list(map(plain_name, own)) for role, own in choices.mapping.items()}
        self._drops = list(map(plain_name, choices.drop))
        self._unused_drops = dict.fromkeys(self._drops)

    def is_dropped(self, name: str) -> bool:
        """Whether the column is to be left out. One that is mapped stays."""
        names = name, re.sub(rf"^(next|new)[_./](?={_STATE})", "", name)
        found = [each for each in self._drops if any(_matches(own, each) for own in names)]
        for pattern in found:
            self._unused_drops.pop(pattern, None)
        return bool(found) and not self._is_mapped(name)

    def is_known(self, name: str) -> bool:
        """Whether a column of this name would have a role."""
        is_usual = any(_is_usual(name, role) or _has_word(name, role) for role in USUAL)
        return is_usual or self._is_mapped(name)

    def assign(self, names: Sequence[str]) -> dict[str, list[str]]:
        """The columns for each role that has any."""
        found: dict[str, list[str]] = {}
        for pattern in self._unused_drops:
            raise _no_such(pattern, names)
        for role, patterns in self._given.items():
            for pattern in patterns:
                matching = sorted(
                    (n for n in names if _matches(n, pattern.lstrip("!"))), key=in_natural_order
                )
                if not matching:
                    raise _no_such(pattern, names)
                found.setdefault(role, []).extend(matching)
        free = [name for name in names if not any(name in own for own in found.values())]
        twins = [f"next_{name}" for name in found.get("obs", ())]
        if twins and set(twins) <= set(free) and "next_obs" not in found:
            found["next_obs"] = twins
        for role in (role for role in USUAL if role not in found):
            matching = sorted(
                (name for name in free if _is_usual(name, role)), key=in_natural_order
            )
            if role == "step":  # ReAgent has a `step` that is no step number.
                matching = sorted(matching, key=lambda n: (not n.endswith("_number"), n == "t"))[:1]
            if role in FLAGS:  # `done` marks any end, and Gym's flag repeats one of our own.
                plain = [n for n in matching if "done" not in n and not is_like(TIME_LIMIT, n)]
                matching = plain or matching
            stems = {re.sub(_PART + "$", "", name, count=1) for name in matching}
            if len(stems if role in NESTED_ROLES else matching) > 1 and role != "env":
                raise FormatError(
                    f"Any of {matching} could be {role!r}. Choose, as in "
                    f"{how_to_map(role, max(matching, key=lambda name: 'next' in name))}."
                )
            found |= {role: matching} if matching else {}
        dones = [n for n in free if "done" in n and _is_usual(n, "terminateds")]
        if dones and not any("done" in name for name in found["terminateds"]):
            found.setdefault("truncateds", dones[:1])
        for role in (role for role in ("obs", "actions") if role not in found):
            found[role] = sorted((n for n in free if _has_word(n, role)), key=in_natural_order)
            twins = [f"next_{name}" for name in found[role] if role == "obs"]
            if twins and set(twins) <= set(free):
                found.setdefault("next_obs", twins)
            if not found[role] or any(map(_OTHER_STEP.search, found[role])):
                raise FormatError(
                    f"No column has a usual name for {role!r}; there are {listed(names)}. "
                    f"Name it, as in {how_to_map(role)}."
                )
        for name in () if "rewards" in found else filter(stands_for_rewards, free):
            raise FormatError(
                f"No column has a usual name for the rewards. If {name!r} has them, pass "
                f"{how_to_map('rewards', name)}; or else leave it out with drop= or --drop."
            )
        for role, own in found.items():
            if len(own) > 1 and role not in (*NESTED_ROLES, "env"):
                raise FormatError(f"{role!r} takes one column, got {own}.")
        return found

    def is_inverted(self, role: str, name: str) -> bool:
        """Whether the column is true where the flag is not."""
        return (
            self._given[role][0].startswith("!") if role in self._given else name.startswith("not_")
        )

    def _is_mapped(self, name: str) -> bool:
        return any(_matches(name, each.lstrip("!")) for own in self._given.values() for each in own)


def is_like(pattern: str, name: str) -> bool:
    """In any letter case, and with slashes or dots between the name's levels."""
    return re.fullmatch(pattern, name.lower().replace("/", ".")) is not None


def _no_such(pattern: str, names: Sequence[str]) -> FormatError:
    return FormatError(f"No column is called {pattern!r}. There are: {listed(names)}.")


def _has_word(name: str, role: str) -> bool:
    return role in NESTED_ROLES and re.fullmatch(f"({USUAL[role]}){_WORD}", name) is not None


def _matches(name: str, pattern: str) -> bool:
    """A nested object stands for all that is in it, and a slash for the dot between levels."""
    patterns = (own + rest for own in (pattern, pattern.replace("/", ".")) for rest in ("", ".*"))
    return name == pattern or any(fnmatch.fnmatchcase(name, own) for own in patterns)


def _is_usual(name: str, role: str) -> bool:
    parts = _PART if role in NESTED_ROLES else ""
    return re.fullmatch(f"({USUAL[role]}){parts}", name) is not None
