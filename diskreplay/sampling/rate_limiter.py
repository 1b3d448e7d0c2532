"""`RateLimiter`. Both of its counts are in the index, so each commit keeps them consistent.

Writers count the steps that they commit. A learner commits a *lease* of samples before it draws
them, so that it commits seldom, and several learners cannot pass the limit together.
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

# Of the slack: the most that a learner leases beyond its need, and that a collector holds back.
_SHARE_UNSEEN = 0.5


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
        self._store, self._handle = store, handle_of(store)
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
        self._lease = SampleLease(self._handle.store_reader.log, self._account)
        self._parsed: tuple[Index, LimiterLedger] | None = None
        self._flush()
        self._commit(self._registered)
        # The rest of the lease goes back with the handle, with this object, or at exit.
        self._handle.keep_saved(self._lease)
        multiprocessing.util.Finalize(self, self._lease.flush, exitpriority=100)

    def wait_to_sample(self, n: int, timeout: float | None = None) -> None:
        """Return once `n` more steps may be drawn, and count them as drawn.

        It moves the handle to the newest version whenever it asks the store. After `timeout`
        seconds it raises `TimeoutError`, and counts nothing.
        """
        n, seconds = validation.whole("n", n, 1), polling.checked_timeout(timeout)
        ratio, _, slack = self._settings
        if n + ratio > 2 * slack:
            raise UsageError(
                f"With a slack of {slack:g}, a batch of {n:,} could wait for collectors that wait "
                f"for it. The slack must be at least {(n + ratio) / 2:g}."
            )
        self._handle.require_open()
        if not self._lease.take(n):
            told = partial(self._told, f"{n:,} more samples are not allowed yet")
            polling.until(self._handle, partial(self._lease_and_take, n), seconds, told)

    def wait_to_add(self, timeout: float | None = None) -> None:
        """Return once one more step may be added. What is added counts by itself.

        It flushes before it waits, and before the handle holds back much from the learners. After
        `timeout` seconds it raises `TimeoutError`.
        """
        seconds, (ratio, _, slack) = polling.checked_timeout(timeout), self._settings
        self._handle.writer()
        if not self._ledger().has_collector:
            self._commit(self._with_collector)
        if self._unflushed() * ratio >= _SHARE_UNSEEN * slack:
            self._flush()
        if not self._may_add():
            told = partial(self._told, "no more steps are allowed yet")
            self._flush()
            polling.until(self._handle, self._may_add, seconds, told)

    def stats(self) -> dict[str, int]:
        """The committed `steps`, and the `samples` that learners have drawn or are about to."""
        self._handle.require_open()
        self._handle.store_reader.lock.run(self._handle.store_reader.refresh)
        ledger = self._ledger()
        return {"steps": ledger.steps, "samples": ledger.samples}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(RateLimiter, **self._settings._asdict(), name=self._name), (self._store,)

    def _lease_and_take(self, n: int) -> bool:
        self._flush()
        lease, leased = self._lease, 0
        if lease.take(n):
            return True

        def change(index: Index) -> Index:
            nonlocal leased
            index, missing = self._registered(index), n - lease.left
            ledger = self._account.ledger(index)
            # Leases grow with use, so a kill wastes no more samples than the process has drawn.
            wanted = max(missing, min(lease.taken, int(_SHARE_UNSEEN * self._settings.slack)))
            leased = min(ledger.samples_left, wanted)
            if leased < missing or missing <= 0:
                leased = 0
                return index
            return self._account.updated(index, samples=ledger.samples + leased)

        if self._ledger().samples_left >= n - lease.left:
            self._commit(change)
            lease.left += leased
        return lease.take(n)

    def _may_add(self) -> bool:
        return self._ledger().allows_step(self._unflushed())

    def _unflushed(self) -> int:
        return self._handle.reader.unflushed(self._handle.store_reader.latest_point()).step_count

    def _flush(self) -> None:
        if self._handle.session.writer is not None and self._unflushed():
            self._store.flush()

    def _ledger(self) -> LimiterLedger:
        """At the handle's version. After a restore to before its first use, it begins again."""
        index, parsed = self._handle.store_reader.log.index, self._parsed
        if parsed is None or parsed[0] is not index:
            if self._account.key not in index.attributes:
                index = self._commit(self._registered)
            self._parsed = parsed = index, self._account.ledger(index)
        return parsed[1]

    def _registered(self, index: Index) -> Index:
        index = self._account.opened(index, self._settings)
        if (stored := self._account.ledger(index).settings) != self._settings:
            raise UsageError(
                f"The limiter {self._name!r} has {stored._asdict()}, got "
                f"{self._settings._asdict()}. Give all its users the same, or choose another name."
            )
        return index

    def _with_collector(self, index: Index) -> Index:
        index = self._registered(index)
        if (ledger := self._account.ledger(index)).has_collector:
            return index
        earlier_steps = ledger.earlier_steps_drawn_on
        return self._account.updated(index, has_collector=True, earlier_steps=earlier_steps)

    def _commit(self, change: Change) -> Index:
        return _commit(self._handle, self._lease, change)

    def _told(self, what: str) -> str:
        ledger = self._ledger()
        return (
            f"{what}: the limiter {self._name!r} has counted {ledger.steps:,} steps and "
            f"{ledger.samples:,} samples. Check that the other side is running."
        )


def let_collectors_on(handle: Handle) -> None:
    """For a sampler that waits for steps: allow more where a limiter holds collectors for its sake.

    That is a limiter which this handle uses, or which no learner has drawn on yet. The further
    steps count, so learners catch up with them.
    """
    if handle.session.settings.pinned:
        return
    log = handle.store_reader.log
    own = {each.account: each for each in handle.session.savers if isinstance(each, SampleLease)}

    def change(account: LimiterAccount, index: Index) -> Index:
        if account.key not in index.attributes:
            return index
        ledger = account.ledger(index)
        awaits_this_learner = account in own or not ledger.samples
        if not ledger.has_collector or ledger.allows_step(0) or not awaits_this_learner:
            return index
        more = math.ceil(ledger.settings.slack / ledger.settings.samples_per_step)
        return account.updated(index, needed_steps=ledger.steps + more)

    for account in LimiterAccount.all_in(index := log.index, handle.location, handle.name):
        if change(account, index) is not index:
            _commit(handle, own.get(account) or SampleLease(log, account), partial(change, account))


def _commit(handle: Handle, lease: SampleLease, change: Change) -> Index:
    writer = handle.session.writer
    with reporting(f"A commit to {handle.location} failed", "Try again."):
        return lease.commit(change) if writer is None else writer.commit_unwrapped(change)
