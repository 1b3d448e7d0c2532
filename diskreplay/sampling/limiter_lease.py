"""The samples that a learner has had counted in the index, and has yet to draw."""

import os
from functools import partial

from diskreplay._runtime import threads
from diskreplay.errors import ignoring_os_errors
from diskreplay.sampling.limiter_ledger import LimiterAccount
from diskreplay.storage import restoring
from diskreplay.storage.commit import Change, Committer
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log


class SampleLease:
    """One process's lease. A handle treats it as a saver, so what is left goes back when it ends.

    It takes no lock, which a signal handler could find held: `left` changes atomically.
    """

    # The samples that it still has, and those that this process has drawn.
    left: int
    taken: int
    _restored: object

    def __init__(self, log: Log, account: LimiterAccount) -> None:
        self.account = account
        self._log = log
        self._begin()

    def take(self, count: int) -> bool:
        """Use up this many samples, if as many are left."""
        self._forget_if_void()
        # Atomic (see _runtime/atomic.py): the check and the subtraction must not be separated.
        self.left -= count * (is_enough := self.left >= count)
        self.taken += count * is_enough
        return is_enough

    def commit(self, change: Change) -> Index:
        """Commit for a handle that has no writer."""
        self._forget_if_void()
        return threads.uninterrupted(partial(self._committer.commit, change))

    def flush(self) -> None:
        """Give back what is left. If that fails, those samples stay counted, as after a kill."""
        self._forget_if_void()
        # Atomic (see _runtime/atomic.py), so that no sample is both taken and given back.
        left, self.left, restored = self.left, 0, self._restored

        def change(index: Index) -> Index:
            if restoring.mark(index, self.account.table) != restored:
                return index
            samples = self.account.ledger(index).samples
            return self.account.updated(index, samples=max(samples - left, 0))

        if left:
            with ignoring_os_errors():
                self.commit(change)

    finish = close = flush

    def _begin(self) -> None:
        self.left = self.taken = 0
        self._process, self._committer = os.getpid(), Committer(self._log)
        self._restored = restoring.mark(self._log.index, self.account.table)

    def _forget_if_void(self) -> None:
        """A forked child has no share in its parent's lease, and a restore undoes it."""
        restored = restoring.mark(self._log.index, self.account.table)
        if self._process != os.getpid() or restored != self._restored:
            self._begin()
