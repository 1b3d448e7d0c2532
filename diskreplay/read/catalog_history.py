"""What has changed in a catalog lately, so that a sampler need only follow the changes."""

import bisect
import collections
from typing import NamedTuple

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array, distinct
from diskreplay.read.catalog_arrays import EpisodeArrays, SliceArrays

# `changed_since` can look back this many revisions.
_CHANGES_KEPT = 64


class CatalogTruncation(NamedTuple):
    """At `revision`, the timeslices from `slice_row` on were dropped.

    Their steps had the positions from `position` on.
    """

    revision: int
    slice_row: int
    position: int


class CatalogOrigin(NamedTuple):
    """How many timeslices and positions all trims have taken off, since a catalog was built.

    `build` is the same object for all catalogs that trims have made of one another.
    """

    build: object
    slice_row: int
    position: int


class CatalogHistory:
    """A catalog's arrays and their latest changes. `Catalog` extends this, and makes the changes.

    Attributes:
        revision: Counts the changes, so that a sampler can ask what changed since it last looked.
        episodes_revision: No episode has become live or dead since this revision.
        origin: Relates the slice rows and positions to those before a trim.
    """

    def __init__(self) -> None:
        self.slices = SliceArrays()
        self.episodes = EpisodeArrays()
        self.revision = self.episodes_revision = 0
        self.origin = CatalogOrigin(object(), 0, 0)
        # The slice rows that each of the latest revisions changed, oldest first.
        self._changes: list[Array | int] = []
        # Revisions and positions both rise along this list, because a truncation removes the
        # earlier ones that cut no deeper. Slice rows can repeat, since a timeslice may grow.
        self.truncations: list[CatalogTruncation] = []
        # For the latest truncations: the revision, and the episode rows that lost timeslices.
        self._truncated_episodes: collections.deque[tuple[int, Array]] = collections.deque(
            maxlen=_CHANGES_KEPT
        )

    def changed_since(self, revision: int) -> Array | None:
        """The sorted slice rows that gained or lost live steps, or ended their episode, since then.

        Returns None if `revision` is too old to tell. Rows that no longer exist are left out.
        """
        missed = self.revision - revision
        if missed > len(self._changes):
            return None
        return kernels.united(self._changes[len(self._changes) - missed :], self.slices.count)

    def episodes_changed_since(self, revision: int) -> Array | None:
        """Like `changed_since`, but episode rows, truncated ones too. Rows may repeat."""
        slice_rows = self.changed_since(revision)
        if slice_rows is None:
            return None
        rows = self.slices.episode.take(slice_rows)
        if not self._truncated_episodes or self._truncated_episodes[-1][0] < revision:
            return rows
        truncated = [part for when, part in self._truncated_episodes if when >= revision]
        return distinct(np.concatenate([rows, *truncated]))

    def truncation_since(self, revision: int) -> CatalogTruncation | None:
        """The truncation since `revision` that cut furthest back, or None if there was none."""
        first_later = bisect.bisect_left(self.truncations, (revision,))
        return self.truncations[first_later] if first_later < len(self.truncations) else None

    def _note_change(self, slice_rows: Array | int, *, stays_live: bool = False) -> None:
        """Begin a new revision, for which `changed_since` reports these timeslices.

        `stays_live` promises that their episode was live before, and still is.
        """
        self._changes.append(slice_rows)
        del self._changes[:-_CHANGES_KEPT]
        self.revision += 1
        if not stays_live:
            self.episodes_revision = self.revision

    def _note_truncation(self, first_row: int, position: int, episode_rows: Array) -> None:
        """Record that these episodes have lost the timeslices from this row and position on."""
        while self.truncations and self.truncations[-1].position >= position:
            self.truncations.pop()
        self.truncations.append(CatalogTruncation(self.revision, first_row, position))
        self._truncated_episodes.append((self.revision, episode_rows))

    def _continue_history(self, old: "CatalogHistory", slice_row: int, count: int) -> None:
        """Go on from a catalog that had `slice_row` more rows, and `count` more positions."""
        self.revision = self.episodes_revision = old.revision + 1
        build, earlier_rows, earlier_count = old.origin
        self.origin = CatalogOrigin(build, earlier_rows + slice_row, earlier_count + count)
        for revision, row, position in old.truncations:
            if position <= count:
                self.truncations = [CatalogTruncation(revision, 0, 0)]
            else:
                self.truncations.append(
                    CatalogTruncation(revision, row - slice_row, position - count)
                )
