"""`RateLimiter`. Both of its counts are in the index, so each commit keeps them consistent.

Writers count the steps that they commit. A learner commits a *lease* of samples before it draws
them, so that it commits seldom, and several learners cannot pass the limit together.
"""

import math
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from diskreplay import _options, _threads
from diskreplay.errors import UsageError, corruption, reporting
from diskreplay.sampling import waiting
from diskreplay.storage import counting, fields, names, restoring
from diskreplay.storage.commit import Change, Committer
from diskreplay.storage.index import Index
from diskreplay.store.store import Store, handle_of

# Of the slack: the most that a learner leases beyond its need, and that a collector holds back.
_SHARE_UNSEEN = 0.5


class _Settings(NamedTuple):
    samples_per_step: float
    min_steps: int
    slack: float


class _Counts(NamedTuple):
    """Since the name was first used."""

    steps: int
    samples: int


class RateLimiter:
    """Keeps learners and collectors at a ratio of samples to added steps, through the store alone.

    With the steps that were added since its name was first used, the samples stay within `slack` of
    `samples_per_step * (steps - min_steps)`. Each process makes its own, with the same arguments.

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
        self._settings = settings = _Settings(
            _options.real("samples_per_step", samples_per_step),
            _options.whole("min_steps", min_steps),
            _options.real("slack", slack),
        )
        if not 0 < settings.samples_per_step <= settings.slack:
            raise UsageError(
                "samples_per_step must be above 0, and slack at least as large, or no step could "
                f"be added. Got {samples_per_step} and {slack}."
            )
        self._name = _options.label("name", name)
        self._attribute = f"limiter/{names.escaped(name)}/{self._handle.name}"
        self._handle.require_open()
        self._handle.refuse_items()
        waiting.refuse_pinned(self._handle)
        self._process = 0
        self._restored = restoring.mark(self._handle.index, self._handle.name)
        self._flush()
        self._commit(self._registered)

    def wait_to_sample(self, n: int, timeout: float | None = None) -> None:
        """Return once `n` more steps may be drawn, and count them as drawn.

        It moves the handle to the newest version whenever it asks the store. After `timeout`
        seconds it raises `TimeoutError`, and counts nothing.
        """
        n, seconds = _options.whole("n", n, 1), waiting.checked_timeout(timeout)
        ratio, _, slack = self._settings
        if n + ratio > 2 * slack:
            raise UsageError(
                f"With a slack of {slack:g}, a batch of {n:,} could wait for collectors that wait "
                f"for it. The slack must be at least {(n + ratio) / 2:g}."
            )
        self._handle.require_open()
        if not self._take(n):
            told = partial(self._told, f"{n:,} more samples are not allowed yet")
            waiting.until(self._handle, partial(self._lease_and_take, n), seconds, told)

    def wait_to_add(self, timeout: float | None = None) -> None:
        """Return once one more step may be added. What is added counts by itself.

        It flushes before it waits, and before the handle holds back much from the learners. After
        `timeout` seconds it raises `TimeoutError`.
        """
        seconds, (ratio, _, slack) = waiting.checked_timeout(timeout), self._settings
        self._handle.writer()
        if self._unflushed() * ratio >= _SHARE_UNSEEN * slack:
            self._flush()
        if not self._may_add():
            told = partial(self._told, "no more steps are allowed yet")
            self._flush()
            waiting.until(self._handle, self._may_add, seconds, told)

    def stats(self) -> dict[str, int]:
        """The committed `steps`, and the `samples` that learners have drawn or are about to."""
        self._handle.require_open()
        self._handle.source.gate.run(self._handle.source.refresh)
        return self._counts(self._current())._asdict()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(RateLimiter, **self._settings._asdict(), name=self._name), (self._store,)

    def _notice_fork(self) -> None:
        """A forked child has neither its parent's lease, nor its place among the committers."""
        if self._process != os.getpid():
            self._lock, self._committer = threading.RLock(), Committer(self._handle.source.log)
            self._process, self._lease = os.getpid(), 0

    def _take(self, n: int) -> bool:
        self._notice_fork()
        with self._lock:
            restored = restoring.mark(self._handle.source.log.index, self._handle.name)
            if restored != self._restored:
                self._restored, self._lease = restored, 0
            self._lease -= n * (is_enough := self._lease >= n)
        return is_enough

    def _lease_and_take(self, n: int) -> bool:
        self._flush()
        if self._take(n):
            return True
        leased = 0

        def change(index: Index) -> Index:
            nonlocal leased
            index, missing = self._registered(index), n - self._lease
            most = max(missing, int(_SHARE_UNSEEN * self._settings.slack))
            leased = min(self._allowed(index), most)
            if leased < missing or missing <= 0:
                leased = 0
                return index
            own = index.attributes[self._attribute]
            return index.with_attribute(self._attribute, own | {"samples": own["samples"] + leased})

        if self._allowed(self._current()) >= n - self._lease:
            self._commit(change)
            with self._lock:
                self._lease += leased
        return self._take(n)

    def _allowed(self, index: Index) -> int:
        """How many more samples may be leased."""
        (ratio, min_steps, slack), (steps, samples) = self._settings, self._counts(index)
        if steps < min_steps or not index.table(self._handle.name).live:
            return 0
        return math.floor(ratio * (steps - min_steps) + slack) - samples

    def _may_add(self) -> bool:
        (ratio, min_steps, slack), index = self._settings, self._current()
        steps, samples = self._counts(index)
        unflushed, live = self._unflushed(), index.table(self._handle.name).live
        # Nothing is drawn from an empty table, so waiting for samples would never end.
        return (
            ratio * (steps + unflushed + 1 - min_steps) <= samples + slack or not live + unflushed
        )

    def _unflushed(self) -> int:
        return self._handle.reader.unflushed(self._handle.source.now()).step_count

    def _flush(self) -> None:
        if self._handle.session.writer is not None and self._unflushed():
            self._store.flush()

    def _current(self) -> Index:
        """The handle's version. After a restore to before its first use, it begins again."""
        index = self._handle.source.log.index
        return index if self._attribute in index.attributes else self._commit(self._registered)

    def _counts(self, index: Index) -> _Counts:
        try:
            own = index.attributes[self._attribute]
            steps = counting.added(index, self._handle.name) - fields.count(own["start"])
            return _Counts(steps, fields.count(own["samples"]))
        except fields.MALFORMED as error:
            problem = f"the counts of the limiter {self._name!r} are malformed"
            raise corruption(
                self._handle.location, names.index_file(index.version), problem
            ) from error

    def _registered(self, index: Index) -> Index:
        settings, table = self._settings._asdict(), self._handle.name
        index = counting.started(index, table)
        if self._attribute not in index.attributes:
            own = settings | {"start": counting.added(index, table), "samples": 0}
            return index.with_attribute(self._attribute, own)
        self._counts(index)
        if (
            stored := {key: index.attributes[self._attribute].get(key) for key in settings}
        ) != settings:
            raise UsageError(
                f"The limiter {self._name!r} has {stored}, got {settings}. Give all its users the "
                "same, or choose another name."
            )
        return index

    def _commit(self, change: Change) -> Index:
        self._notice_fork()
        writer = self._handle.session.writer
        commit: Callable[[], Index] = partial(self._committer.commit, change)
        with reporting(f"A commit to {self._handle.location} failed", "Try again."):
            return (
                _threads.uninterrupted(commit) if writer is None else writer.commit_in_flush(change)
            )

    def _told(self, what: str) -> str:
        steps, samples = self._counts(self._current())
        return (
            f"{what}: the limiter {self._name!r} has counted {steps:,} steps and {samples:,} "
            "samples. Check that the other side is running, and that min_steps is enough to draw."
        )
