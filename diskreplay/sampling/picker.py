"""Pickers choose the steps of a batch. Here are those for `Uniform` and for `Shuffled`.

A selector is only options. Each sampler makes a picker from its selector, and the picker holds what
changes from draw to draw. See also `weighted_picker.py` and the folder `priorities/`.
"""

from collections.abc import Mapping
from typing import Any

from diskreplay import kernels
from diskreplay._util.arrays import Array
from diskreplay.errors import EmptyError
from diskreplay.read.drawable import DrawableSteps, IntervalChange
from diskreplay.sampling.batch_limits import refuse_many_epochs
from diskreplay.sampling.epoch import Epoch, decode_id_ranges, encode_id_ranges, joined_steps
from diskreplay.sampling.randomness import SHUFFLED, Randomness
from diskreplay.sampling.rank_shares import RankShare
from diskreplay.sampling.selectors import Shuffled
from diskreplay.sampling.step_list import StepList
from diskreplay.storage import fields

# The slice rows, timesteps and catalog positions of the picked steps. The positions are None
# unless the picker had them anyway.
PickedSteps = tuple[Array, Array, Array | None]


class Picker:
    """Picks steps uniformly, which needs no state. It is also the base of the other pickers.

    Attributes:
        drawable: The drawable steps that the picker's state is up to date with. It is set to None
            while that state changes. So if an exception interrupts the change, `SelectorState`
            finds None and rebuilds the drawable steps.
    """

    drawable: DrawableSteps | None = None

    def follow(self, drawable: DrawableSteps, change: IntervalChange) -> None:
        """Update the picker's state after the drawable steps have changed."""

    def draw(self, drawable: DrawableSteps, count: int, randomness: Randomness) -> PickedSteps:
        """Pick `count` steps. The caller has checked that at least one step is drawable."""
        # These ranks number the drawable steps. `random` takes a third of the time of `integers`.
        ranks = kernels.scale_to_ranks(randomness.generator.random(count), drawable.total)
        slice_rows, timesteps = drawable.at_ranks(ranks)
        return slice_rows, timesteps, None

    def bookmark(self) -> Any:
        """Return what `rewind` needs to undo later draws. It leaves out the random generator."""

    def rewind(self, bookmark: Any) -> None:
        """Undo the draws that were made since `bookmark` was taken."""

    def state(self, randomness: Randomness) -> Any:
        """Return the picker's part of a `state_dict()`, as JSON.

        It is None if the picker holds nothing about particular steps. Only then can the state be
        loaded on another store.
        """
        return None

    def restore(self, state: Any, randomness: Randomness) -> None:
        """Load all of a `state`, or raise one of `fields.MALFORMED` and change nothing."""


class ShuffledPicker(Picker):
    """Picks each step once in an epoch, and starts a new epoch when that one is used up.

    With several data-parallel ranks, an epoch holds only this rank's share of the steps.
    """

    def __init__(self, selector: Shuffled) -> None:
        self._selector = selector
        self._stride = 1
        self._epoch: Epoch | None = None
        self._epoch_number = 0
        # The `Randomness.lineage` of the copy of the sampler that started `_epoch`.
        self._epoch_lineage: tuple[int, ...] = ()

    def follow(self, drawable: DrawableSteps, change: IntervalChange) -> None:
        self._stride = drawable.stride

    def draw(self, drawable: DrawableSteps, count: int, randomness: Randomness) -> PickedSteps:
        epoch = self._current_epoch(randomness)
        parts = []
        while count:
            if epoch is None or epoch.cursor >= epoch.size:
                number = 0 if epoch is None else self._epoch_number + 1
                epoch = self._start_epoch(StepList.of(drawable), number, randomness)
                if not epoch.size:
                    raise EmptyError(
                        f"None of the {drawable.total:,} drawable steps belongs to "
                        f"{self._selector}. Add steps, or use Uniform()."
                    )
                refuse_many_epochs(count, epoch.size)
            parts.append(epoch.take_drawable(drawable, count))
            count -= len(parts[-1][0])
        return *joined_steps(parts), None

    def bookmark(self) -> Any:
        cursor = None if self._epoch is None else self._epoch.cursor
        return self._epoch, self._epoch_number, self._epoch_lineage, cursor

    def rewind(self, bookmark: Any) -> None:
        self._epoch, self._epoch_number, self._epoch_lineage, cursor = bookmark
        if self._epoch is not None:
            self._epoch.cursor = cursor

    def state(self, randomness: Randomness) -> Any:
        epoch = self._current_epoch(randomness)
        if epoch is None:
            return None
        # A "cursor" counts in the order of all steps, and a "share_cursor" in the order of this
        # rank's share. The keys differ so that a release without shares cannot misread the latter.
        ranks_take_turns = epoch.cursor_step > 1
        is_share = self._selector.world_size > 1 and not ranks_take_turns
        return {
            "number": self._epoch_number,
            "share_cursor" if is_share else "cursor": epoch.cursor,
            "runs": encode_id_ranges(epoch.steps.id_ranges),
        }

    def restore(self, state: Mapping[str, Any] | None, randomness: Randomness) -> None:
        if state is None:
            self._epoch = None
            return
        steps = StepList(decode_id_ranges(state["runs"]), self._stride)
        number = fields.count(state["number"])
        is_share = "share_cursor" in state
        cursor = fields.count(state["share_cursor" if is_share else "cursor"])
        epoch = self._start_epoch(steps, number, randomness, ranks_take_turns=not is_share)
        epoch.cursor = cursor

    def _current_epoch(self, randomness: Randomness) -> Epoch | None:
        """Return the epoch in progress, if any. A forked child does not continue its parent's."""
        return self._epoch if self._epoch_lineage == randomness.lineage else None

    def _start_epoch(
        self,
        steps: StepList,
        number: int,
        randomness: Randomness,
        *,
        ranks_take_turns: bool = False,
    ) -> Epoch:
        """Make a new epoch over `steps` the current one. The seed and `number` fix its order.

        `ranks_take_turns` finishes an epoch from the saved state of an earlier release. There all
        ranks shuffled all steps alike, and each took every `world_size`-th step.
        """
        rank, world_size = self._selector.rank, self._selector.world_size
        generator = randomness.generator_for(SHUFFLED, number)
        if ranks_take_turns or world_size == 1:
            epoch = Epoch(steps, generator, cursor_step=world_size)
        else:
            share = RankShare.of(rank, world_size, randomness.seed)
            epoch = Epoch(steps, generator, share)
        self._epoch, self._epoch_number, self._epoch_lineage = epoch, number, randomness.lineage
        return epoch
