"""A sampler's state for drawing uniformly, and for drawing shuffled."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import EmptyError
from diskreplay.read.drawable import DrawableSteps, IntervalChange
from diskreplay.sampling.batch_limits import refuse_many_epochs
from diskreplay.sampling.epoch import Epoch, IdRanges, decode_id_ranges, encode_id_ranges
from diskreplay.sampling.randomness import SHUFFLED, Randomness
from diskreplay.sampling.rank_shares import RankShare
from diskreplay.sampling.selectors import Shuffled
from diskreplay.storage import fields

# The timeslices and the timesteps of some steps; and their positions, if those are at hand.
PickedSteps = tuple[Array, Array, Array | None]


class Picker:
    """Draws uniformly, which needs no state. The other selectors build on it."""

    # The steps that the state agrees with. It is None during every change of that state, so after
    # one that was cut short, the engine begins anew.
    drawable: DrawableSteps | None = None

    def follow(self, drawable: DrawableSteps, change: IntervalChange) -> None:
        """Apply a change of the drawable steps."""

    def draw(self, drawable: DrawableSteps, count: int, randomness: Randomness) -> PickedSteps:
        """`count` steps. There is at least one to draw from."""
        shares = randomness.generator.random(count)  # A third of the time of `integers`.
        shares *= drawable.total
        return *drawable.at_ranks(shares.astype(np.int64)), None

    def place(self) -> Any:
        """Where the draws stand, apart from the generator."""

    def go_back_to(self, place: Any) -> None:
        """Draw again from an earlier `place`."""

    def state(self, randomness: Randomness) -> Any:
        """What `restore` needs, as JSON; None if it does not depend on the store."""
        return None

    def restore(self, state: Any, randomness: Randomness) -> None:
        """Change all, or raise one of `fields.MALFORMED` and change nothing."""


class ShuffledPicker(Picker):
    """Draws the rank's share of the steps, in one epoch after another."""

    def __init__(self, selector: Shuffled) -> None:
        self._selector = selector
        self._stride = 1
        self._epoch: Epoch | None = None
        self._number = 0
        self._lineage: tuple[int, ...] = ()

    def follow(self, drawable: DrawableSteps, change: IntervalChange) -> None:
        self._stride = drawable.stride

    def draw(self, drawable: DrawableSteps, count: int, randomness: Randomness) -> PickedSteps:
        epoch, found = self._own_epoch(randomness), []
        while count:
            if epoch is None or not epoch.left:
                number = 0 if epoch is None else self._number + 1
                epoch = self._begin(drawable.id_ranges(), number, randomness)
                if not epoch.size:
                    raise EmptyError(
                        f"None of the {drawable.total:,} drawable steps belongs to "
                        f"{self._selector}. Add steps, or use Uniform()."
                    )
                refuse_many_epochs(count, epoch.size)
            found.append(epoch.take_drawable(drawable, count))
            count -= len(found[-1][0])
        slice_rows, timesteps = map(np.concatenate, zip(*found, strict=True))
        return slice_rows, timesteps, None

    def place(self) -> Any:
        return self._epoch, self._number, self._lineage, self._epoch and self._epoch.cursor

    def go_back_to(self, place: Any) -> None:
        self._epoch, self._number, self._lineage, cursor = place
        if self._epoch is not None:
            self._epoch.go_back_to(cursor)

    def state(self, randomness: Randomness) -> Any:
        if (epoch := self._own_epoch(randomness)) is None:
            return None
        # Earlier releases, whose ranks took turns in one order, must not take this for their own.
        is_share = self._selector.world_size > epoch.step
        place = {"share_cursor" if is_share else "cursor": epoch.cursor}
        return {"number": self._number, **place, "runs": encode_id_ranges(epoch.runs)}

    def restore(self, state: Mapping[str, Any] | None, randomness: Randomness) -> None:
        if state is None:
            self._epoch = None
            return
        runs, number = decode_id_ranges(state["runs"]), fields.count(state["number"])
        is_share = "share_cursor" in state
        cursor = fields.count(state["share_cursor" if is_share else "cursor"])
        self._begin(runs, number, randomness, takes_turns=not is_share).go_back_to(cursor)

    def _own_epoch(self, randomness: Randomness) -> Epoch | None:
        """A forked child does not go on with its parent's epoch."""
        return self._epoch if self._lineage == randomness.lineage else None

    def _begin(
        self, runs: IdRanges, number: int, randomness: Randomness, *, takes_turns: bool = False
    ) -> Epoch:
        rank, world_size = self._selector.rank, self._selector.world_size
        generator = randomness.generator_for(SHUFFLED, number)
        if takes_turns or world_size == 1:
            epoch = Epoch(runs, self._stride, generator, step=world_size)
        else:
            share = RankShare.of(rank, world_size, randomness.seed)
            epoch = Epoch(runs, self._stride, generator, share)
        self._epoch, self._number, self._lineage = epoch, number, randomness.lineage
        return epoch
