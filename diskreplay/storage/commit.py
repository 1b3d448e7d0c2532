"""Commits that land exactly once, whatever fails on the way and whoever else is writing.

A commit loads the newest index, applies a `Change` to it, and tries to publish the result as the
next version. If another writer has taken that version, the commit starts over. A commit has
*landed* once it is part of the store's history.

An attempt can land although it reports an error, as when a reply is lost. So each writer numbers
its commits, and `Index.writers` records each writer's latest number. Before every attempt the
writer looks there to see whether its commit has already landed.
"""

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

# A change takes the newest index and returns the changed index, or the same object if there is
# nothing to do. It is called again at every attempt, so whatever it checks is true of the very
# version that the commit builds on.
Change = Callable[[Index], Index]

# The most writers in `Index.writers`. Those whose last commits are oldest are dropped first.
REMEMBERED_WRITERS = 256
_LONGEST_PAUSE = 0.25
# Not the global generator, whose stream belongs to the user.
_jitter = random.SystemRandom()


class CommitConflict(Exception):  # noqa: N818
    """Raised by a change that no longer fits the newest index, and must be prepared again."""


class BelowHorizon(Exception):  # noqa: N818
    """Raised by a change whose new files are named for a version below the GC horizon.

    Garbage collection may have deleted those files, so they must be written again under new names.
    """


def refuse_below_horizon(index: Index, files: Iterable[str]) -> None:
    """Raise `BelowHorizon` if a change may not add these new files to `index`."""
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
    """One commit's identity, which stays the same over all its attempts.

    Attributes:
        writer: The id of the `Committer`.
        number: The position among that committer's commits, from 1.
        attempts: The version and the id of each index that the commit has tried to publish, oldest
            first. Attempts that are known to have lost are removed.
    """

    writer: str
    number: int
    attempts: list[tuple[int, str]] = field(default_factory=list)

    def is_in(self, index: Index) -> bool:
        """Whether `index` is known to contain this commit."""
        last_commit = index.writers.get(self.writer)
        return last_commit is not None and last_commit.number >= self.number


class Committer:
    """Makes one writer's commits, in order.

    Only the writer's latest number is recorded, so a commit must not be tried again once a later
    commit has landed: it would seem to have landed too.

    Attributes:
        id: The writer's random key in `Index.writers`.
    """

    def __init__(self, log: Log) -> None:
        self._log = log
        self.id = names.unique()
        self._commits_begun = 0
        self._lock = threading.RLock()

    def begin(self) -> Commit:
        """Return the identity of the next commit, which `finish` can then land."""
        self._commits_begun += 1
        return Commit(self.id, self._commits_begun)

    def commit(
        self, change: Change, retrying: Callable[[Callable[[], Index]], Index] = operator.call
    ) -> Index:
        """Commit `change`, and return the resulting index.

        After an `OSError` the commit may or may not have landed. To retry such errors, pass
        `retrying`. It is given a function that tries to land the commit, and may call that function
        several times: the commit still lands only once.
        """
        with self._lock:
            return retrying(partial(self.finish, self.begin(), change))

    def finish(self, commit: Commit, change: Change) -> Index:
        """Land `commit` unless it has already landed. After an error, calling again is safe.

        Returns an index that contains the commit, or the newest index if `change` had nothing to
        do.
        """
        pause = 0.0
        while True:
            started = time.monotonic()
            base = self._log.refresh()
            if self._has_landed(commit, base):
                # The attempt that landed may have failed before it synced the folder.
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
            # Back off for about as long as an attempt takes, and longer after each further loss.
            pause = min(max(2 * pause, time.monotonic() - started), _LONGEST_PAUSE)
            time.sleep(_jitter.uniform(0, pause))

    def _has_landed(self, commit: Commit, index: Index) -> bool:
        """Whether `commit` is in `index`. Raises `StrandedError` if that can no longer be told.

        Attempts that are known to have lost are removed from `commit.attempts`.
        """
        if not commit.attempts:
            # A repair may have found the commit's segments, and committed them in its name.
            return commit.is_in(index)
        first_version_tried, _ = commit.attempts[0]
        # `index.writers` has the answer, unless a record of this commit may have been dropped.
        # `index.pruned` is the highest version among the dropped records.
        if commit.writer in index.writers or index.pruned < first_version_tried:
            if commit.is_in(index):
                return True
            # The attempts up to this version have lost for good. Forget them now, because a later
            # index may no longer be able to tell.
            commit.attempts[:] = [tried for tried in commit.attempts if tried[0] > index.version]
            return False
        # Look at the index files that were tried. Only if all are other writers' is a retry safe.
        # An outcome is True for our own file, and None if GC may have deleted the file.
        outcomes = {self._log.version_has_id(*attempt) for attempt in commit.attempts}
        if outcomes != {False}:
            raise StrandedError(
                f"The outcome of a commit to {self._log.backend.location} is unknown: so many "
                "other writers have committed since its first attempt that the index no longer "
                "tells. It is not repeated, because that could store it twice. Open the store "
                "again, and check for its episodes."
            )
        commit.attempts.clear()
        return False


def commit_cleanup(backend: Backend, change: Change, what: str) -> None:
    """Commit a change that removes something harmless. A storage error is only logged.

    `what` names the thing for that warning. This function makes its own `Log` and `Committer`, so a
    finalizer may call it while any lock is held.
    """
    try:
        Committer(Log(backend, load_newest(backend))).commit(change)
    except FileNotFoundError:  # The store is gone.
        pass
    except OSError as error:
        lifecycle.log.warning("%s stays in %s: %s", what, backend.location, error)


def _next_version(index: Index, commit: Commit) -> Index:
    """Return `index` as the next version, with `commit` recorded as its writer's latest."""
    version = index.version + 1
    writers = {**index.writers, commit.writer: LastCommit(commit.number, version)}
    pruned = index.pruned
    while len(writers) > REMEMBERED_WRITERS:
        oldest = min(writers, key=lambda writer: writers[writer].version)
        pruned = max(pruned, writers.pop(oldest).version)
    return replace(
        index, id=names.unique(), parent=index.id, version=version, writers=writers, pruned=pruned
    )
