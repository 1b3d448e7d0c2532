"""What the training process keeps for a loader's workers, which ask it one at a time."""

import collections

from diskreplay.integrations.torch.delivery import Loader
from diskreplay.integrations.torch.plan import EpochPlan

# A worker that was ended early never asks for its plan, so only so many are kept waiting.
_MOST_WAITING_PLANS = 16


class WaitingPlans:
    """The plans that one of a loader's workers has had made, and others have yet to ask for."""

    def __init__(self) -> None:
        self._entries: collections.deque[tuple[Loader, set[int], EpochPlan]]
        self._entries = collections.deque(maxlen=_MOST_WAITING_PLANS)

    def keep(self, plan: EpochPlan, loader: Loader, first_worker: int) -> None:
        """Keep the plan for the loader's other workers."""
        if others := set(range(loader.workers)) - {first_worker}:
            self._entries.append((loader, others, plan))

    def take(self, loader: Loader, worker: int) -> EpochPlan | None:
        """Return the oldest plan that this worker has not had."""
        for place, (owner, workers, plan) in enumerate(self._entries):
            if owner == loader and worker in workers:
                workers.remove(worker)
                if not workers:
                    del self._entries[place]
                return plan
        return None


class LoadedNumbers:
    """The number of the batch with which each worker's loaded state goes on."""

    def __init__(self) -> None:
        self._numbers: dict[Loader, dict[int, int]] = {}

    def note(self, loader: Loader, worker: int, number: int) -> None:
        """One worker has loaded its state."""
        if self.of(loader):  # They are those of an earlier load.
            del self._numbers[loader]
        self._numbers.setdefault(loader, {})[worker] = number

    def of(self, loader: Loader) -> list[int]:
        """The sorted numbers of all workers. Empty until each has its state."""
        numbers = sorted(self._numbers.get(loader, {}).values())
        return numbers if len(numbers) == loader.workers else []
