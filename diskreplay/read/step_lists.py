"""A list of steps for each group, in 4 bytes a step. `kernels/members.py` describes the lists."""

from collections.abc import Iterable

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array
from diskreplay.kernels.members import MEMBER_BYTES, view_of
from diskreplay.read.step_codes import FIRST_GROUP


class StepLists:
    """The positions of each group's steps, in the order of their ranks.

    Attributes:
        members: The lists, by code. A code that stands for no group has None.
        total: The number of steps in all lists.
        touched: The owner empties this set. It then gains the codes of all lists that become empty
            or cease to be, and perhaps some more.
    """

    def __init__(self) -> None:
        self.members: list[bytearray | None] = [None] * FIRST_GROUP
        self.total = 0
        self.touched: set[int] = set()

    def toggle(
        self, code_count: int, codes: Array, positions: Array, stage: tuple[int, Array]
    ) -> None:
        """Remove those of the steps that are listed, and insert the others."""
        while len(self.members) < code_count:
            self.members.append(bytearray())
        gained, has_emptiness_changed = kernels.toggle_members(
            self.members, codes, positions, stage
        )
        self.total += gained
        if has_emptiness_changed:
            self.touched.update(codes.tolist())

    def drop_from(self, position: int, codes: Iterable[int]) -> None:
        """Remove the steps of a truncation, which begin at `position`, from these codes' lists."""
        for code in codes:
            if code < len(self.members) and (members := self.members[code]):
                kept = _count_below(members, position)
                self.total -= len(members) // MEMBER_BYTES - kept
                del members[kept * MEMBER_BYTES :]
                self.touched.add(code)

    def lower_positions(self, count: int) -> None:
        """Follow a trim, which has taken off the first `count` positions."""
        for members in filter(None, self.members):
            trimmed = _count_below(members, count)
            self.total -= trimmed
            del members[: trimmed * MEMBER_BYTES]
            view_of(members)[:] -= np.uint32(count)


def _count_below(members: bytearray, position: int) -> int:
    """How many members lie below a position, which must not be in the middle of a stage."""
    return int(view_of(members).searchsorted(np.uint32(position)))
