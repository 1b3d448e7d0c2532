"""How far a data loader has come with a sampler, which is a part of the sampler's state."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

from diskreplay.errors import UsageError
from diskreplay.sampling.epoch import IdRanges, decode_id_ranges, encode_id_ranges
from diskreplay.storage import fields


class LoaderProgress(NamedTuple):
    """The next batch is that after the first `batches_done` of `epoch`.

    In the middle of an epoch, the other fields say how it was cut into batches. Only a shuffled
    one has `runs`, the steps that it began with.
    """

    epoch: int = 0
    batches_done: int = 0
    batch_count: int = 0
    batch_size: int = 0
    world_size: int = 0
    runs: IdRanges | None = None

    def to_json(self) -> dict[str, Any]:
        """What `from_json` takes."""
        return self._asdict() | {"runs": self.runs and encode_id_ranges(self.runs)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Raises one of `fields.MALFORMED` if `saved` is not sound."""
        counts = {name: fields.count(saved[name]) for name in cls._fields if name != "runs"}
        return cls(
            **counts, runs=None if saved["runs"] is None else decode_id_ranges(saved["runs"])
        )


class EpochCounter(Protocol):
    """What counts one dataset's epochs."""

    batch_size: int

    def progress(self) -> LoaderProgress | None:
        """None before its first epoch. Raises if it cannot be known."""

    def batches_so_far(self) -> int:
        """About how many batches all its epochs have had."""


class LoaderRegistry:
    """The datasets over one sampler, and whose progress the sampler's state holds."""

    def __init__(self) -> None:
        self.datasets: weakref.WeakSet[EpochCounter] = weakref.WeakSet()
        # That of a loaded state, until a dataset goes on from it.
        self.loaded: LoaderProgress | None = None
        # The last that any dataset has reported, which outlasts the dataset.
        self.last = LoaderProgress()

    def register(self, dataset: EpochCounter) -> None:
        """Include this dataset in `progress` for as long as it lives."""
        self.datasets.add(dataset)

    def record(self, progress: LoaderProgress) -> None:
        """Remember a dataset's progress, so that it outlasts the dataset."""
        self.last = progress

    def forget_loaded(self) -> None:
        """Note that a dataset has resumed from the loaded progress."""
        self.loaded = None

    def progress(self) -> LoaderProgress:
        """That of the dataset which has come furthest, so that an evaluation's does not count."""
        if self.loaded is not None:
            return self.loaded
        by_use = sorted(self.datasets, key=lambda dataset: -dataset.batches_so_far())
        found = [each for dataset in by_use if (each := dataset.progress()) is not None]
        if len(found) > 1 and not found[0].batches_done and any(p.batches_done for p in found):
            raise UsageError(
                "Several datasets use this sampler, and its state has room for the position of "
                "one. Give each BatchDataset a sampler of its own."
            )
        return found[0] if found else self.last

    def loaded_for(self, dataset: EpochCounter) -> LoaderProgress | None:
        """The loaded progress, unless its batch size shows that it is another dataset's."""
        loaded, sizes = self.loaded, {each.batch_size for each in self.datasets}
        is_anothers = loaded is not None and loaded.batch_size in sizes - {dataset.batch_size}
        return None if is_anothers else loaded
