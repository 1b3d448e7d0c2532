"""`RateLimiter`, which keeps learners and collectors in step through the store's index.

Both of its counts are in the index, so each commit keeps them consistent. Writers count the steps
that they commit. A learner commits a *lease* of samples before it draws them, so that it commits
seldom, and so that several learners cannot pass the limit together.

`limiter_ledger.py` has the counts and the rules, and `limiter_lease.py` a process's lease.
"""

import math
import multiprocessing.util
from functools import partial
from typing import Any

from diskreplay._util import validation
from diskreplay.errors import UsageError, reporting
from diskreplay.sampling import polling
from diskreplay.sampling.limiter_lease import SampleLease
from diskreplay.sampling.limiter_ledger import LimiterAccount, LimiterLedger, LimiterSettings
from diskreplay.storage.commit import Change
from diskreplay.storage.index import Index
from diskreplay.store.handle import Handle
from diskreplay.store.store import Store, handle_of

# The fraction of the slack that one process may hide from the others: a learner by leasing samples
# before it needs them, and a collector by not flushing its steps.
_HIDDEN_FRACTION = 0.5


class RateLimiter:
    """Keeps learners and collectors at a ratio of samples to added steps, through the store alone.

    The samples stay within `slack` of `samples_per_step * (steps - min_steps)`. Each process makes
    its own, with the same arguments. Steps that were there when its name was first used count until
    a collector first calls `wait_to_add`, and then up to `min_steps`, or as far as they were drawn.

    Args:
        store: The table. A learner's handle may have mode "r", but needs the right to write there.
        samples_per_step: How often a step is to be drawn, on average.
        min_steps: Nothing is drawn before so many steps were added.
        slack: In samples. It must be at least half a batch; more means fewer commits.
        name: Another one counts from the start again.
    """

    def __init__(
        self,
        store: Store,
        samples_per_step: float,
        *,
        min_steps: int = 0,
        slack: float,
        name: str = "default",
    ) -> None:
        self._store = store
        self._handle = handle_of(store)
        self._settings = settings = LimiterSettings(
            validation.real("samples_per_step", samples_per_step),
            validation.whole("min_steps", min_steps),
            validation.real("slack", slack),
        )
        if not 0 < settings.samples_per_step <= settings.slack:
            raise UsageError(
                "samples_per_step must be above 0, and slack at least as large, or no step could "
                f"be added. Got {samples_per_step} and {slack}."
            )
        self._name = validation.label("name", name)
        self._account = LimiterAccount.named(self._handle.location, self._handle.name, self._name)
        self._handle.require_open()
        self._handle.refuse_items()
        polling.refuse_pinned(self._handle)
        self._lease = SampleLease(self._handle.log, self._account)
        # The index that was last parsed, and its ledger.
        self._cached_ledger: tuple[Index, LimiterLedger] | None = None
        self._flush()  # A new entry must count this handle's steps so far among `earlier_steps`.
        self._commit(self._with_entry)
        # Unused samples are given back when the handle closes, this object is freed, or at exit.
        self._handle.keep_saved(self._lease)
        multiprocessing.util.Finalize(self, self._lease.flush, exitpriority=100)

    def wait_to_sample(self, n: int, timeout: float | None = None) -> None:
        """Return once `n` more steps may be drawn, and count them as drawn.

        It moves the handle to the newest version whenever it asks the store. After `timeout`
        seconds it raises `TimeoutError`, and counts nothing.
        """
        n = validation.whole("n", n, 1)
        seconds = polling.checked_timeout(timeout)
        ratio, _, slack = self._settings
        if n + ratio > 2 * slack:
            raise UsageError(
                f"With a slack of {slack:g}, a batch of {n:,} could wait for collectors that wait "
                f"for it. The slack must be at least {(n + ratio) / 2:g}."
            )
        self._handle.require_open()
        if not self._lease.take(n):
            describe = partial(self._describe_timeout, f"{n:,} more samples are not allowed yet")
            polling.wait_until(self._handle, partial(self._lease_and_take, n), seconds, describe)

    def wait_to_add(self, timeout: float | None = None) -> None:
        """Return once one more step may be added. What is added counts by itself.

        It flushes before it waits, and before the handle holds back much from the learners. After
        `timeout` seconds it raises `TimeoutError`.
        """
        seconds = polling.checked_timeout(timeout)
        ratio, _, slack = self._settings
        self._handle.writer()  # This raises if the handle is closed, or only reads.
        if not self._ledger().has_collector:
            self._commit(self._with_collector)
        if self._unflushed_steps() * ratio >= _HIDDEN_FRACTION * slack:
            self._flush()
        if not self._may_add():
            describe = partial(self._describe_timeout, "no more steps are allowed yet")
            self._flush()
            polling.wait_until(self._handle, self._may_add, seconds, describe)

    def stats(self) -> dict[str, int]:
        """The committed `steps`, and the `samples` that learners have drawn or are about to."""
        self._handle.require_open()
        self._handle.store_reader.lock.run(self._handle.store_reader.refresh)
        ledger = self._ledger()
        return {"steps": ledger.steps, "samples": ledger.samples}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(RateLimiter, **self._settings._asdict(), name=self._name), (self._store,)

    def _lease_and_take(self, n: int) -> bool:
        """Try once to take `n` samples, extending the lease if need be. Returns whether it did."""
        self._flush()  # This process may be a collector too, and only committed steps count.
        lease = self._lease
        if lease.take(n):
            return True
        granted = 0

        def extend_lease(index: Index) -> Index:
            # This is called again if another process commits first. The last call's grant counts.
            nonlocal granted
            index = self._with_entry(index)
            missing = n - lease.left
            ledger = self._account.ledger(index)
            # Leases grow with use, so a kill wastes no more samples than the process has drawn.
            generous = min(lease.taken, int(_HIDDEN_FRACTION * self._settings.slack))
            granted = min(ledger.samples_left, max(missing, generous))
            # Either too little is allowed, or another thread has extended the lease meanwhile.
            if granted < missing or missing <= 0:
                granted = 0
                return index
            return self._account.with_counts(index, samples=ledger.samples + granted)

        if self._ledger().samples_left >= n - lease.left:
            self._commit(extend_lease)
            lease.left += granted
        return lease.take(n)

    def _may_add(self) -> bool:
        return self._ledger().allows_step(self._unflushed_steps())

    def _unflushed_steps(self) -> int:
        return self._handle.reader.unflushed(self._handle.store_reader.latest_point()).step_count

    def _flush(self) -> None:
        """Flush the handle if this table has unflushed steps."""
        if self._handle.session.writer is not None and self._unflushed_steps():
            self._store.flush()

    def _ledger(self) -> LimiterLedger:
        """Return the counts at the handle's version.

        A restore to before the limiter's first use removes its entry. This then commits a new one.
        """
        index, cached = self._handle.store_reader.log.index, self._cached_ledger
        if cached is None or cached[0] is not index:
            if self._account.key not in index.attributes:
                index = self._commit(self._with_entry)
            self._cached_ledger = cached = index, self._account.ledger(index)
        return cached[1]

    def _with_entry(self, index: Index) -> Index:
        """Return `index` with this limiter's entry. Raises if that has other settings."""
        index = self._account.with_entry(index, self._settings)
        stored = self._account.ledger(index).settings
        if stored != self._settings:
            raise UsageError(
                f"The limiter {self._name!r} has {stored._asdict()}, got "
                f"{self._settings._asdict()}. Give all its users the same, or choose another name."
            )
        return index

    def _with_collector(self, index: Index) -> Index:
        """Return `index` with the note that a collector has arrived, if it is the first."""
        index = self._with_entry(index)
        ledger = self._account.ledger(index)
        if ledger.has_collector:
            return index
        earlier_steps = ledger.earlier_steps_to_keep
        return self._account.with_counts(index, has_collector=True, earlier_steps=earlier_steps)

    def _commit(self, change: Change) -> Index:
        return _commit(self._handle, self._lease, change)

    def _describe_timeout(self, problem: str) -> str:
        ledger = self._ledger()
        return (
            f"{problem}: the limiter {self._name!r} has counted {ledger.steps:,} steps and "
            f"{ledger.samples:,} samples. Check that the other side is running."
        )


def unblock_collectors(handle: Handle) -> None:
    """Let blocked collectors add more steps, for a learner that is in `Sampler.wait`.

    Otherwise the learner would wait for steps while the collectors wait for its samples. This
    applies to each of the table's limiters that this handle uses, or that has no samples yet. The
    further steps count like any others, so the learners catch up with them later.
    """
    if handle.session.settings.pinned:
        return
    log = handle.log
    own_leases = {
        saver.account: saver for saver in handle.session.savers if isinstance(saver, SampleLease)
    }

    def allow_more_steps(account: LimiterAccount, index: Index) -> Index:
        if account.key not in index.attributes:
            return index
        ledger = account.ledger(index)
        awaits_this_learner = account in own_leases or not ledger.samples
        if not ledger.has_collector or ledger.allows_step(0) or not awaits_this_learner:
            return index
        slack_in_steps = math.ceil(ledger.settings.slack / ledger.settings.samples_per_step)
        return account.with_counts(index, needed_steps=ledger.steps + slack_in_steps)

    index = log.index
    for account in LimiterAccount.all_in(index, handle.location, handle.name):
        if allow_more_steps(account, index) is not index:
            lease = own_leases.get(account) or SampleLease(log, account)
            _commit(handle, lease, partial(allow_more_steps, account))


def _commit(handle: Handle, lease: SampleLease, change: Change) -> Index:
    """Commit a change to the index, and report the storage's errors as ours.

    The handle's writer is preferred, because it can make room on a full disk. A handle that has no
    writer commits through the lease.
    """
    writer = handle.session.writer
    with reporting(f"A commit to {handle.location} failed", "Try again."):
        return lease.commit(change) if writer is None else writer.commit_unwrapped(change)
