"""How far a data loader has come with a sampler, so that `state_dict()` can save that too.

The torch integration's `BatchDataset` counts its own epochs and batches, but users checkpoint the
sampler. The two meet in the sampler's `LoaderRegistry`.
"""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

from diskreplay.errors import UsageError
from diskreplay.sampling.epoch import decode_id_ranges, encode_id_ranges
from diskreplay.sampling.step_list import IdRanges
from diskreplay.storage import fields


class LoaderProgress(NamedTuple):
    """Where a dataset resumes: after the first `batches_done` batches of `epoch`.

    Attributes:
        epoch: The epoch's number, from 0.
        batches_done: How many of the epoch's batches the loader has handed out.
        batch_count: In the middle of an epoch, how many batches it has for each rank.
        batch_size: The dataset's batch size, or 0 if it is not known.
        world_size: In the middle of an epoch, how many ranks share it.
        id_ranges: In the middle of a shuffled epoch, the steps that it began with.
    """

    epoch: int = 0
    batches_done: int = 0
    batch_count: int = 0
    batch_size: int = 0
    world_size: int = 0
    id_ranges: IdRanges | None = None

    def after(self, batches_done: int) -> "LoaderProgress":
        """Return the progress after so many batches of the same epoch."""
        return LoaderProgress(self.epoch, batches_done, *self[2:])  # Quicker than `_replace`.

    def to_json(self) -> dict[str, Any]:
        """Return the progress as JSON. The key of `id_ranges` there is "runs"."""
        saved = self._asdict()
        id_ranges = saved.pop("id_ranges")
        saved["runs"] = None if id_ranges is None else encode_id_ranges(id_ranges)
        return saved

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Invert `to_json`. Raises one of `fields.MALFORMED` if `saved` is malformed."""
        counts = {name: fields.count(saved[name]) for name in cls._fields if name != "id_ranges"}
        id_ranges = None if saved["runs"] is None else decode_id_ranges(saved["runs"])
        return cls(**counts, id_ranges=id_ranges)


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
        furthest, *others = started
        if not furthest.batches_done and any(other.batches_done for other in others):
            raise UsageError(
                "Several datasets use this sampler, and its state has room for the position of "
                "one. Give each BatchDataset a sampler of its own."
            )
        return furthest
