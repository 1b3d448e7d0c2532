"""How far a data loader has come with a sampler, which is a part of the sampler's state."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from diskreplay.sampling.epoch import IdRuns, decoded_runs, encoded_runs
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
    runs: IdRuns | None = None

    def to_json(self) -> dict[str, Any]:
        """What `from_json` takes."""
        return self._asdict() | {"runs": self.runs and encoded_runs(self.runs)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """Raises one of `fields.MALFORMED` if `saved` is not sound."""
        counts = {name: fields.count(saved[name]) for name in cls._fields if name != "runs"}
        return cls(**counts, runs=None if saved["runs"] is None else decoded_runs(saved["runs"]))
