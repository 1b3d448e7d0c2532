"""Commits that land exactly once, whatever fails on the way and whoever else is writing."""

import operator
import random
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from diskreplay._runtime import lifecycle
from diskreplay.errors import StrandedError
from diskreplay.storage import features, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index, LastCommit
from diskreplay.storage.log import Log, load_newest

T = TypeVar("T")

# Given the newest index, returns the changed one, or the same object if there is nothing to do.
# It is called again at every attempt, so what it checks holds for the version that it becomes.
Change = Callable[[Index], Index]

REMEMBERED_WRITERS = 256
_LONGEST_PAUSE = 0.25
# Not the global generator, whose stream belongs to the user.
_jitter = random.SystemRandom()


class CommitConflict(Exception):  # noqa: N818
    """Raised by a change that no longer fits the store, and has to be worked out again."""


class BelowHorizon(Exception):  # noqa: N818
    """Raised by a change whose new files may have been collected, and need new names."""


def refuse_below_horizon(index: Index, files: Iterable[str]) -> None:
    """For a change that adds these files."""
    if any(names.version_seen(name) < index.horizon for name in files):
        raise BelowHorizon


def retry_with_new_names(
    log: Log,
    write_and_commit: Callable[[Index, int], T],
    *,
    catch_up: Callable[[], object] | None = None,
    also_on: tuple[type[Exception], ...] = (),
) -> T:
    """Call `write_and_commit(seen, lead)` until it raises neither `BelowHorizon` nor `also_on`.

    `seen` is the newest index in `log`, after a call of `catch_up` if one is given.
    `write_and_commit` names its new files for a version that is `lead` ahead of the newest one.
    The lead is 0 at first. After a failure it is twice the number of versions that appeared during
    the failed attempt, so that even a slow writer gets ahead of a horizon that keeps rising.
    """
    retried_errors: tuple[type[Exception], ...] = (BelowHorizon, *also_on)
    lead = 0
    while True:
        if catch_up is not None:
            catch_up()
        seen = log.index
        try:
            return write_and_commit(seen, lead)
        except retried_errors:
            lead = 2 * (log.index.version - seen.version)


@dataclass
class Commit:
    """One commit's identity, which stays the same over all its attempts."""

    writer: str
    number: int
    # The version and the id of each index that it has tried to publish.
    attempts: list[tuple[int, str]] = field(default_factory=list)

    def is_in(self, index: Index) -> bool:
        """Whether `index` is known to contain this commit."""
        last = index.writers.get(self.writer)
        return last is not None and last.number >= self.number


class Committer:
    """One writer's sequence of commits. A commit that is passed over is never tried again."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self.id = names.unique()
        self._count = 0
        self._lock = threading.RLock()

    def begin(self) -> Commit:
        """The identity of the next commit."""
        self._count += 1
        return Commit(self.id, self._count)

    def commit(
        self, change: Change, retrying: Callable[[Callable[[], Index]], Index] = operator.call
    ) -> Index:
        """Commit `change`. After an `OSError` it may or may not have landed.

        `retrying` is given the attempt, and may call it again after an error: it lands only once.
        """
        with self._lock:
            return retrying(partial(self.finish, self.begin(), change))

    def finish(self, commit: Commit, change: Change) -> Index:
        """Land `commit`, unless it has landed. After an error, calling again is safe."""
        pause = 0.0
        while True:
            started = time.monotonic()
            base = self._log.refresh()
            if self._has_landed(commit, base):
                # The attempt that made it may have failed before its sync.
                self._log.backend.sync(names.INDEX)
                return base
            features.require_for_writing(self._log.backend.location, base.write_features)
            changed = change(base)
            if changed is base:
                return base
            draft = _next_version(changed, commit)
            commit.attempts.append((draft.version, draft.id))
            if self._log.publish(draft):
                return draft
            pause = min(max(2 * pause, time.monotonic() - started), _LONGEST_PAUSE)
            time.sleep(_jitter.uniform(0, pause))

    def _has_landed(self, commit: Commit, index: Index) -> bool:
        if not commit.attempts:
            return commit.is_in(index)  # A repair may have taken in its segments.
        if commit.writer in index.writers or index.pruned < commit.attempts[0][0]:
            if commit.is_in(index):
                return True
            # These have lost for good, which a later index may no longer be able to tell.
            commit.attempts[:] = [each for each in commit.attempts if each[0] > index.version]
            return False
        outcomes = {self._log.holds(*attempt) for attempt in commit.attempts}
        if outcomes != {False}:
            raise StrandedError(
                f"The outcome of a commit to {self._log.backend.location} is unknown: so many "
                "other writers have committed since its first attempt that the index no longer "
                "tells. It is not repeated, because that could store it twice. Open the store "
                "again, and check for its episodes."
            )
        commit.attempts.clear()  # Each is known to have lost.
        return False


def commit_cleanup(backend: Backend, change: Change, what: str) -> None:
    """Commit the removal of `what`, which does no harm if it stays.

    It has a log of its own, so a finalizer may call it while any lock is held.
    """
    try:
        Committer(Log(backend, load_newest(backend))).commit(change)
    except FileNotFoundError:  # The store is gone.
        pass
    except OSError as error:
        lifecycle.log.warning("%s stays in %s: %s", what, backend.location, error)


def _next_version(index: Index, commit: Commit) -> Index:
    version = index.version + 1
    writers = {**index.writers, commit.writer: LastCommit(commit.number, version)}
    pruned = index.pruned
    while len(writers) > REMEMBERED_WRITERS:
        oldest = min(writers, key=lambda writer: writers[writer].version)
        pruned = max(pruned, writers.pop(oldest).version)
    return replace(
        index, id=names.unique(), parent=index.id, version=version, writers=writers, pruned=pruned
    )
