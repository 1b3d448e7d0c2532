"""What the user tells an import about its source."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from diskreplay._util import validation
from diskreplay.errors import UsageError, WrongTypeError

FLAGS = ("terminateds", "truncateds")
# The roles that may have several parts, and those that only tell episodes apart.
NESTED_ROLES = ("obs", "next_obs", "actions")
KEY_ROLES = ("episode", "step", "env")
ROLES = (*NESTED_ROLES, "rewards", *FLAGS, *KEY_ROLES)
TIME, EPISODE_TIME, TIME_ENV = AXES = ("time", "episode,time", "time,env")
IF_STEPS = 'If every row is a step, pass axes="time" or --axes time.'
# These are about the store, so they go with any source.
_OF_STORE = ("again", "evict", "ignore_attrs")

Names = str | Sequence[str]


@dataclass(frozen=True)
class Choices:
    """The arguments of `import_dataset` with these names. Names are lists of patterns."""

    mapping: Mapping[str, list[str]]
    drop: list[str]
    encoding: str | None
    decimal: str | None
    axes: str | None
    gaps: str | None
    max_episode_steps: int | None
    ignore_terminals: bool | None
    keep_last_row: bool | None
    again: bool
    evict: bool
    ignore_attrs: bool

    @classmethod
    def checked(
        cls,
        mapping: Mapping[str, Names] | None,
        drop: Names,
        encoding: str | None,
        decimal: str | None,
        axes: str | None,
        gaps: str | None,
        max_episode_steps: int | None,
        **flags: Any,
    ) -> "Choices":
        """Raises for an argument of the wrong form."""
        validation.instance("mapping", mapping, Mapping | None, 'a dict such as {"obs": "states"}')
        for role in mapping or ():
            validation.choice("Each key of the mapping", role, ROLES)
        if max_episode_steps is not None:
            max_episode_steps = validation.whole("max_episode_steps", max_episode_steps, 1)
        return cls(
            {r: _patterns(f"The mapping of {r!r}", names) for r, names in (mapping or {}).items()},
            _patterns("drop", drop),
            None if encoding is None else _encoding(encoding),
            validation.choice("decimal", decimal, [None, ".", ","]),
            validation.choice("axes", axes, [None, *AXES]),
            validation.choice("gaps", gaps, [None, "split", "join"]),
            max_episode_steps,
            **{
                n: None if value is None else validation.flag(n, value)
                for n, value in flags.items()
            },  # type: ignore[arg-type]
        )

    def in_use(self) -> list[str]:
        """The arguments that were given, and the key roles that are mapped."""
        given = [f.name for f in fields(self) if getattr(self, f.name) and f.name not in _OF_STORE]
        return given + [role for role in KEY_ROLES if role in self.mapping]

    def refuse_cuts(self, layout: str, *heeded: str) -> None:
        """Raise for a choice that is for flat arrays, where a layout has its own episodes."""
        for name in self.in_use():
            if name not in ("mapping", "drop", *heeded):
                raise UsageError(
                    f"The source has the layout of {layout}, which says where episodes end. Leave "
                    f"out {name!r}."
                )

    def inverts(self, role: str) -> bool:
        """Whether a flag is mapped to a column that is true where the flag is not."""
        return role in FLAGS and "".join(self.mapping.get(role, ())).startswith("!")


def how_to_map(role: str, name: str = "NAME") -> str:
    """For a message: the argument and the flag that map a role."""
    value = name if name == "NAME" else repr(name)
    return f"mapping={{{role!r}: {value}}} or --map {shlex.quote(f'{role}={name}')}"


def _encoding(name: str) -> str:
    validation.instance("encoding", name, str, "a name such as 'cp1252'")
    try:
        "a".encode(name)
    except LookupError as error:
        raise UsageError(f"encoding must be a name such as 'cp1252', got {name!r:.80}.") from error
    return name


def _patterns(label: str, given: Any) -> list[str]:
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise WrongTypeError(f"{label} must be a name or a list of names, got {given!r:.80}.")
    if not all(name.strip() for name in names):
        raise UsageError(f"{label} has an empty name.")
    return [name.strip() for name in names]
