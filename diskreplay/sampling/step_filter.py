"""A sampler's `where` and `newest`."""

from typing import Any, NamedTuple


class StepFilter(NamedTuple):
    """The checked arguments. Its `repr` is the same in every process."""

    where: Any = None
    newest: int | None = None
