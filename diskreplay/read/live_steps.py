"""The reading interface: which steps a table has, and their values.

A step is named by two arrays: the *slice row* of its timeslice, and its *timestep* in the episode.
Its *address* is what `gather` takes. Within a timeslice, addresses and ids are consecutive.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, objects
from diskreplay._util.validation import listed
from diskreplay.errors import UnknownError
from diskreplay.kernels import spread
from diskreplay.read.catalog import Catalog
from diskreplay.read.episode_links import EpisodeLinks, link_episodes
from diskreplay.read.id_map import IdMap
from diskreplay.read.labels import LabelReader
from diskreplay.read.row_reader import RowReader
from diskreplay.read.timestep_index import TimestepIndex
from diskreplay.segment.schema import META
from diskreplay.segment.timeslices import OPEN, TERMINATED

# Reads as zeros or as empty text: for padding, and for an observation that is not known.
BLANK = 0

_HERE = np.zeros(1, np.int64)
_SEARCHED_PER_LINK = 256


class StepRanges(NamedTuple):
    """Run i is `counts[i]` steps of the timeslice `slice_rows[i]`, from timestep `first[i]` on."""

    slice_rows: Array
    first: Array
    counts: Array


class LiveSteps:
    """One table, as `TableReader.read` passes it to its action. Use it only in there.

    A later read passes the same object for as long as episode rows keep their meaning. Slice rows
    and positions can change between reads; a `DrawableSteps` follows them.
    """

    def __init__(self, table: str, catalog: Catalog, rows: RowReader, labels: LabelReader) -> None:
        self.table = table
        self.schema = rows.schema
        self.labels = labels
        self.gather = rows.gather
        self.gather_each = rows.gather_each
        self.gather_to_copy = rows.gather_to_copy
        self.scan = rows.scan
        self._catalog, self._slices, self._episodes = catalog, catalog.slices, catalog.episodes
        self._shortcuts = TimestepIndex(catalog)

    @property
    def count(self) -> int:
        """How many steps are live."""
        return self._catalog.live

    @property
    def revision(self) -> int:
        """Rises with every change."""
        return self._catalog.revision

    # Episodes

    @property
    def episode_count(self) -> int:
        """How many episode rows there are, those of dead episodes included."""
        return self._episodes.count

    @property
    def episode_id_limit(self) -> int:
        """One more than the highest episode id that has a row."""
        return self._catalog.episode_ids.id_limit

    def live_episodes(self) -> Array:
        """The rows of the episodes with live steps, in the order of their oldest ones."""
        return self.episodes_of(self._catalog.first_live_slices())

    def episodes_changed_since(self, revision: int) -> Array:
        """The rows of at least those episodes that have gained or lost steps since then."""
        changed = self._catalog.changed_since(revision)
        if changed is None or self._catalog.truncation_since(revision):
            return np.arange(self._episodes.count)
        return self.episodes_of(changed)

    def find_episodes(self, ids: Array) -> Array:
        """The row of each live episode id, or -1."""
        rows = self._catalog.episode_ids.find(ids)
        if not self._episodes.count:
            return rows
        return np.where(self._episodes.first[rows] < self._episodes.stop[rows], rows, -1)

    def require_episodes(self, ids: Array) -> Array:
        """The row of each episode id. Raises unless all are live."""
        rows = self.find_episodes(ids)
        if (rows < 0).any():
            raise UnknownError(
                f"Table {self.table!r} has no live episode with id "
                f"{listed(ids[rows < 0].tolist(), 5)}: it was evicted, deleted or never added. "
                "episodes()['id'] has the live ones."
            )
        return rows

    def episode_ids(self, episode_rows: Array) -> Array:
        """The permanent ids of these episodes."""
        return self._episodes.id.take(episode_rows)

    def bounds(self, episode_rows: Array, *, with_next_obs: bool = False) -> tuple[Array, Array]:
        """Each episode's live timesteps: from the first array up to the second.

        `with_next_obs` leaves out a last step that led to an unknown observation. A terminal step
        stays, because nothing is learned from what follows it.
        """
        first, stop = (
            self._episodes.first.take(episode_rows),
            self._episodes.stop.take(episode_rows),
        )
        if with_next_obs and np.count_nonzero(ends := self._final_obs(episode_rows)) < len(ends):
            stop -= (ends == BLANK) & (self._episodes.end.take(episode_rows) != TERMINATED)
        return first, stop

    def has_final_obs(self, episode_rows: Array) -> Array:
        """Whether the observation that each episode's last step led to is known."""
        known: Array = self._final_obs(episode_rows) != BLANK
        return known

    def are_terminated(self, episode_rows: Array) -> Array:
        """Whether each episode has ended in a terminal state."""
        terminated: Array = self._episodes.end.take(episode_rows) == TERMINATED
        return terminated

    def are_finished(self, episode_rows: Array) -> Array:
        """Whether each episode has ended."""
        finished: Array = self._episodes.end.take(episode_rows) != OPEN
        return finished

    def returns(self, episode_rows: Array) -> Array:
        """The sum of each episode's rewards, evicted ones too."""
        return self._episodes.reward_sum.take(episode_rows)

    def metas(self, episode_rows: Array) -> Array:
        """Each episode's meta, as a fresh dict."""
        if not len(episode_rows):
            return objects([], 0)
        addresses = self._slices.slice_address.take(self.last_slices(episode_rows))
        (metas,) = self.gather([META], addresses)
        self.labels.apply(self.episode_ids(episode_rows), metas)
        return metas

    def last_slices(self, episode_rows: Array) -> Array:
        """Each episode's newest timeslice, from which `locate` finds any of its steps."""
        return self._episodes.last_slice.take(episode_rows)

    def previous_episodes(self, episode_rows: Array) -> Array:
        """The row of the live episode that came before each on its stream, or -1."""
        return self.find_episodes(self._episodes.previous.take(episode_rows))

    def episode_links(self, stop: Array, allowed: Array, most_ahead: int) -> EpisodeLinks:
        """Which episode follows which, until the next change. See `link_episodes`."""
        return link_episodes(self._catalog, stop, allowed, most_ahead)

    # Steps

    def episodes_of(self, slice_rows: Array) -> Array:
        """The episode row of each timeslice."""
        return self._slices.episode.take(slice_rows)

    def step_ids(self, slice_rows: Array, timesteps: Array) -> Array:
        """The permanent ids of these steps."""
        return kernels.add_at(self._slices.id0, slice_rows, timesteps)

    def locate(self, slice_rows: Array, timesteps: Array) -> Array:
        """The timeslice that holds each live timestep, from any timeslice of its episode."""
        return self.around(slice_rows, timesteps, _HERE, timesteps, timesteps + 1)[0].reshape(-1)

    def around(
        self, slice_rows: Array, timesteps: Array, offsets: Array, first: Array, stop: Array
    ) -> tuple[Array, Array, Array]:
        """The steps at `offsets` from each given one, or the nearest from `first` up to `stop`.

        Those bounds are live timesteps of each step's episode. The results have a column for each
        offset: the timeslices, the timesteps, and whether those are the ones that were asked for.
        """
        slices = self._slices
        links = slices.first, slices.stop, slices.previous, slices.next
        return kernels.walk(links, slice_rows, timesteps, offsets, first, stop)

    def addresses(self, slice_rows: Array, timesteps: Array) -> Array:
        """The addresses of these steps."""
        return kernels.add_at(self._slices.address0, slice_rows, timesteps)

    def next_obs_addresses(
        self, slice_rows: Array, timesteps: Array, addresses: Array
    ) -> tuple[Array, Array]:
        """Where the observation is that each step led to, and the flat indexes of terminal steps.

        The address is `BLANK` if that observation is not known.
        """
        slices = self._slices
        following, lasts = kernels.following(
            slices.stop, slices.next_obs_address, slice_rows, timesteps, addresses
        )
        if not len(lasts):
            return following, lasts
        rows = slice_rows.take(lasts)
        is_terminal = self.are_terminated(slices.episode.take(rows))
        return following, lasts[is_terminal & (slices.next.take(rows) < 0)]

    def next_step_addresses(self, slice_rows: Array, timesteps: Array, addresses: Array) -> Array:
        """The address of the step that was taken at each one's next observation, or `BLANK`."""
        slices = self._slices
        following, lasts = kernels.following(
            slices.stop, slices.next_obs_address, slice_rows, timesteps, addresses
        )
        later = slices.next.take(slice_rows.take(lasts))
        following[lasts[(later < 0) | slices.jumps[later]]] = BLANK
        return following

    def draw_goals(
        self, slice_rows: Array, timesteps: Array, rules: Array, chances: Array, total: int
    ) -> tuple[Array, Array, Array, Array]:
        """For these steps: see `kernels.draw_goals`."""
        slices, episodes = self._slices, (self._episodes.stop, self._episodes.last_slice)
        links = slices.first, slices.stop, slices.previous, slices.next
        ranges = *links, slices.episode, slices.address0, slices.next_obs_address
        order, steps = self._shortcuts.order(), (slice_rows, timesteps)
        return kernels.draw_goals(ranges, episodes, order, steps, rules, chances, total)

    def final_obs_addresses(self) -> Array:
        """Where the known next observations of live steps are that are no step's `obs`."""
        slices, rows = self._slices, self._catalog.live_slices()
        following, addresses = slices.next[rows], slices.next_obs_address[rows]
        final: Array = addresses[(addresses != BLANK) & ((following < 0) | slices.jumps[following])]
        return final

    def costs(self, slice_rows: Array) -> Array:
        """What each of these items counts against the capacity."""
        return self._slices.cost.take(slice_rows)

    def item_addresses(self, slice_rows: Array) -> tuple[Array, Array]:
        """The addresses of all rows of these items, joined, and how many rows each has."""
        firsts = self._slices.address0.take(slice_rows)
        if self._catalog.positions == self._slices.count:  # Every item has one row.
            return firsts, np.ones(len(slice_rows), np.int64)
        lengths = self._slices.stop.take(slice_rows)
        return spread(firsts, lengths), lengths

    # Runs of steps

    def step_ranges(self, episode_rows: Array | None = None) -> StepRanges:
        """All live steps, oldest first; or those of distinct live episodes, by episode and time."""
        slices = self._slices
        if episode_rows is None:
            return self._live_runs(self._catalog.live_slices())
        current, live_from = self.last_slices(episode_rows), self._episodes.first[episode_rows]
        if not np.count_nonzero(slices.first[current] > live_from):
            return self._live_runs(current)
        found, places, place = [], [], np.arange(len(episode_rows))
        # Follow the episodes' links back, until that has cost as much as a search of all slices.
        for _ in range(16 + slices.count // _SEARCHED_PER_LINK):
            found.append(current)
            places.append(place)
            more = slices.first[current] > live_from
            current, place, live_from = slices.previous[current[more]], place[more], live_from[more]
            if not len(current):
                break
        else:
            place_of = np.full(self._episodes.count, -1)
            place_of[episode_rows] = np.arange(len(episode_rows))
            rows = self._catalog.live_slices()
            found = [rows[place_of[slices.episode[rows]] >= 0]]
            places = [place_of[slices.episode[found[0]]]]
        rows = np.concatenate(found)
        return self._live_runs(rows[np.lexsort((rows, np.concatenate(places)))])

    def step_ranges_between(self, episode_row: int, timesteps: range) -> StepRanges:
        """Some live steps of one episode."""
        rows, first, counts = self.step_ranges(np.array([episode_row]))
        stop, first = np.minimum(first + counts, timesteps.stop), np.maximum(first, timesteps.start)
        (inside,) = (first < stop).nonzero()
        return StepRanges(rows[inside], first[inside], (stop - first)[inside])

    def range_addresses(self, runs: StepRanges) -> Array:
        """The addresses of all steps of the runs, joined."""
        return spread(self.addresses(runs.slice_rows, runs.first), runs.counts)

    # Positions number the steps from 0 without gaps, dead ones too. New steps come last.

    @property
    def position_count(self) -> int:
        """How many positions there are."""
        return self._catalog.positions

    @property
    def id_map(self) -> IdMap:
        """From step ids to positions. It only grows: when positions change, this is another one."""
        return self._catalog.step_ids

    def at_positions(self, positions: Array) -> tuple[Array, Array]:
        """The timeslice and the timestep of each position."""
        return self._catalog.at_positions(positions)

    def positions_of(self, slice_rows: Array, timesteps: Array) -> Array:
        """The position of each step."""
        return self._catalog.positions_of(slice_rows, timesteps)

    def are_live(self, positions: Array) -> Array:
        """For each position, or -1, whether a live step is there."""
        live: Array = positions >= 0
        slice_rows, timesteps = self.at_positions(positions[live])
        live[live.copy()] = timesteps >= self._catalog.live_ranges(slice_rows)[0]
        return live

    def id_ranges_from(self, position: int) -> tuple[Sequence[int] | Array, Sequence[int] | Array]:
        """The ids of the steps from this position on: the first id and the length of each run."""
        slices, staged = self._slices, self.id_map.lane_positions
        last = slices.count - 1
        if staged is None and (offset := position - slices.position.item(last)) >= 0:
            first_id = slices.id0.item(last) + slices.first.item(last) + offset
            return [first_id], [self._catalog.positions - position]
        if staged is not None and position >= staged.first_position:
            ids = staged.ids_from(position - staged.first_position)
            return ids, np.ones_like(ids)
        count = slices.count if staged is None else staged.first_slice
        rows = slice(int(slices.position[:count].searchsorted(position, "right")) - 1, count)
        first = slices.first[rows] + np.maximum(position - slices.position[rows], 0)
        ids = NO_INDEXES if staged is None else staged.ids_from(0)
        lengths = np.concatenate([slices.stop[rows] - first, np.ones_like(ids)])
        return np.concatenate([slices.id0[rows] + first, ids]), lengths

    def _final_obs(self, episode_rows: Array) -> Array:
        return self._slices.next_obs_address.take(self._episodes.last_slice.take(episode_rows))

    def _live_runs(self, slice_rows: Array) -> StepRanges:
        return StepRanges(slice_rows, *self._catalog.live_ranges(slice_rows))
