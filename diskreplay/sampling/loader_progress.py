"""How far a data loader has come with a sampler, so that `state_dict()` can save that too.

The torch integration's `BatchDataset` counts its own epochs and batches, and users may checkpoint
only the sampler. The two meet in the sampler's `LoaderRegistry`.
"""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

from diskreplay.errors import UsageError
from diskreplay.sampling.epoch import decode_id_ranges, encode_id_ranges
from diskreplay.sampling.step_list import IdRanges
from diskreplay.storage import fields


class Cut(NamedTuple):
    """How an epoch's steps were cut into each rank's batches, and how many were handed out."""

    batches_done: int
    batch_count: int
    batch_size: int
    world_size: int


class LoaderProgress(NamedTuple):
    """Where a dataset resumes: after the first `batches_done` batches of `epoch`.

    Attributes:
        epoch: The epoch's number, from 0.
        batches_done: How many of the epoch's batches the loader has handed out.
        batch_count: Once the epoch has begun, how many batches it has for each rank.
        batch_size: The dataset's batch size, or 0 if it is not known.
        world_size: How many ranks share the epoch, or 0 if it has not begun.
        id_ranges: The steps that the epoch began with, unless groups or sources decide.
        drop_last: The dataset's option.
        earlier_cuts: One for each restart in this epoch that changed how batches are cut. The
            counts above are of the steps that those left over.
        only_rank: The rank that `id_ranges` is of, if the ranks shuffle different steps.
        seed: That of a dataset's loaded state, which takes the place of the sampler's.
    """

    epoch: int = 0
    batches_done: int = 0
    batch_count: int = 0
    batch_size: int = 0
    world_size: int = 0
    id_ranges: IdRanges | None = None
    drop_last: bool = False
    earlier_cuts: tuple[Cut, ...] = ()
    only_rank: int | None = None
    seed: int | None = None

    @property
    def has_begun(self) -> bool:
        """Whether the epoch's steps and batches are fixed."""
        return self.world_size > 0

    @property
    def has_batches_left(self) -> bool:
        """Whether the epoch has begun, and its last batch is still to come."""
        return self.batches_done < self.batch_count

    def after(self, batches_done: int) -> "LoaderProgress":
        """Return the progress after so many batches of the same epoch."""
        return LoaderProgress(self.epoch, batches_done, *self[2:])  # Quicker than `_replace`.

    def before(self, epoch: int) -> "LoaderProgress":
        """Return the same dataset's progress before this epoch begins."""
        return LoaderProgress(epoch, batch_size=self.batch_size, seed=self.seed)

    def to_json(self) -> dict[str, Any]:
        """Return the progress as JSON. The key of `id_ranges` there is "runs"."""
        saved = self._asdict()
        id_ranges = saved.pop("id_ranges")
        saved["runs"] = None if id_ranges is None else encode_id_ranges(id_ranges)
        saved["earlier_cuts"] = list(map(list, self.earlier_cuts))
        saved["seed"] = None if self.seed is None else hex(self.seed)
        return saved

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Invert `to_json`. Raises one of `fields.MALFORMED` if `saved` is malformed."""
        return cls(
            **{name: fields.count(saved[name]) for name in ("epoch", *Cut._fields)},
            id_ranges=None if saved["runs"] is None else decode_id_ranges(saved["runs"]),
            drop_last=bool(saved["drop_last"]),
            earlier_cuts=tuple(Cut(*map(fields.count, cut)) for cut in saved["earlier_cuts"]),
            only_rank=None if saved["only_rank"] is None else fields.count(saved["only_rank"]),
            seed=None if saved["seed"] is None else int(saved["seed"], 16),
        )


class EpochCounter(Protocol):
    """The part of a dataset that counts its epochs and batches."""

    batch_size: int

    def progress(self) -> LoaderProgress | None:
        """Return the progress, or None before the first epoch. Raises if it cannot be known."""

    def batches_so_far(self) -> int:
        """Estimate how many batches the dataset has handed out in all its epochs."""


class LoaderRegistry:
    """The datasets that draw from one sampler. The sampler's state holds the progress of one.

    Attributes:
        last: The progress that was last recorded or loaded. It outlasts its dataset.
    """

    def __init__(self) -> None:
        self._datasets: weakref.WeakSet[EpochCounter] = weakref.WeakSet()
        # The progress from `load_state_dict`, until a dataset resumes from it.
        self._loaded: LoaderProgress | None = None
        self.last = LoaderProgress()

    def register(self, dataset: EpochCounter) -> None:
        """Include this dataset in `progress` for as long as it lives."""
        self._datasets.add(dataset)

    def record(self, progress: LoaderProgress) -> None:
        """Remember a dataset's progress, so that it outlasts the dataset."""
        self.last = progress

    def load(self, progress: LoaderProgress) -> None:
        """Keep the progress of a loaded state until a dataset resumes from it."""
        self._loaded = self.last = progress

    def loaded_for(self, dataset: EpochCounter) -> LoaderProgress | None:
        """Return the loaded progress that this dataset should resume from, if any.

        The progress is left for another dataset if that has the saved batch size, and this has not.
        """
        loaded = self._loaded
        other_sizes = {other.batch_size for other in self._datasets} - {dataset.batch_size}
        if loaded is None or loaded.batch_size in other_sizes:
            return None
        return loaded

    def forget_loaded(self) -> None:
        """Note that a dataset has resumed from the loaded progress."""
        self._loaded = None

    def progress(self) -> LoaderProgress:
        """Return the progress to save: that of the dataset which has handed out the most batches.

        That picks the training dataset over one that is used for evaluation. Raises if that dataset
        is between epochs while another is in the middle of one, whose position would be lost.
        """
        if self._loaded is not None:
            return self._loaded
        most_used_first = sorted(self._datasets, key=lambda dataset: -dataset.batches_so_far())
        reports = [dataset.progress() for dataset in most_used_first]
        started = [report for report in reports if report is not None]
        if not started:
            return self.last
        is_midway = [0 < report.batches_done < report.batch_count for report in started]
        if any(is_midway) and not is_midway[0]:
            raise UsageError(
                "Several datasets use this sampler, and its state has room for the position of "
                "one. Save each BatchDataset's own state_dict(), or give each a sampler."
            )
        return started[0]
