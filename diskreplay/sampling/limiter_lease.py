"""A learner's *lease*: samples that the index already counts, but that it has yet to draw."""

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
    """One process's lease from one rate limiter.

    It is a `Saver` (store/session.py), so the handle calls `flush` on a signal, and `finish` and
    `close` when it closes. All three give back the unused samples.

    It takes no lock, which a signal handler could find held. Instead, `left` changes atomically.

    Attributes:
        account: The limiter's entry in the index.
        left: The leased samples that have not been drawn yet.
        taken: The samples that this process has drawn so far.
    """

    left: int
    taken: int
    # Identifies the table's last restore at the time when the lease began.
    _restore_mark: object

    def __init__(self, log: Log, account: LimiterAccount) -> None:
        self.account = account
        self._log = log
        self._reset()

    def take(self, count: int) -> bool:
        """Use up `count` samples and return True; or, if fewer are left, take none."""
        self._reset_if_void()
        # Atomic (see _runtime/atomic.py): the check and the subtraction must not be separated.
        self.left -= count * (is_enough := self.left >= count)
        self.taken += count * is_enough
        return is_enough

    def commit(self, change: Change) -> Index:
        """Commit a change to the index. This works even if the handle has no writer."""
        self._reset_if_void()
        return threads.uninterrupted(partial(self._committer.commit, change))

    def flush(self) -> None:
        """Give back the unused samples. If that fails, they stay counted, as after a kill."""
        self._reset_if_void()
        # Atomic (see _runtime/atomic.py), so that no sample is both taken and given back.
        unused, self.left, restore_mark = self.left, 0, self._restore_mark

        def give_back(index: Index) -> Index:
            if restoring.mark(index, self.account.table) != restore_mark:
                return index  # A restore has undone the lease already.
            samples = self.account.ledger(index).samples
            return self.account.with_counts(index, samples=max(samples - unused, 0))

        if unused:
            with ignoring_os_errors():
                self.commit(give_back)

    finish = close = flush

    def _reset(self) -> None:
        """Start with an empty lease, for this process and the table's current history."""
        self.left = self.taken = 0
        # One statement, so that a signal handler never finds a child with its parent's committer.
        self._process_id, self._committer = os.getpid(), Committer(self._log)
        self._restore_mark = restoring.mark(self._log.index, self.account.table)

    def _reset_if_void(self) -> None:
        """Drop the lease in a forked child, as it is the parent's, and after a restore."""
        restore_mark = restoring.mark(self._log.index, self.account.table)
        if self._process_id != os.getpid() or restore_mark != self._restore_mark:
            self._reset()
