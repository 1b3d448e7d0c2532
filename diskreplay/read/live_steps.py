"""The interface for reading a table: which episodes and steps it has, and their values.

All methods work on int64 arrays, with an entry for each episode or step. A read goes like this:

    episode_rows = steps.require_episodes(ids)           # from permanent ids to episode rows
    slice_rows, first, counts = steps.step_ranges(episode_rows)
    addresses = steps.addresses(slice_rows, first)       # of the first step in each range
    (rewards,) = steps.gather(["rewards"], addresses)

A step is named by a pair: the *slice row* of its timeslice in the catalog, and its *timestep* in
its episode. Selectors draw such pairs, and views turn them into addresses. Within a timeslice,
addresses and ids are consecutive. Each coordinate is explained, with an example, where it is made:

    episode row, slice row, timestep    catalog_arrays.py
    position                            catalog.py
    rank                                drawable.py
    address                             row_reader.py
    cell                                lane_positions.py
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, objects
from diskreplay._util.validation import listed
from diskreplay.errors import UnknownError
from diskreplay.kernels import spread
from diskreplay.kernels.views import TO_LAST_STEP, TO_LAST_TRANSITION
from diskreplay.read.address_ids import AddressIds
from diskreplay.read.catalog import Catalog
from diskreplay.read.episode_links import EpisodeLinks
from diskreplay.read.episode_slices import live_slices_of
from diskreplay.read.id_map import IdMap
from diskreplay.read.labels import LabelReader
from diskreplay.read.row_reader import RowReader
from diskreplay.read.timestep_index import TimestepIndex
from diskreplay.segment.schema import META
from diskreplay.segment.timeslices import OPEN, TERMINATED
from diskreplay.storage.labels import Layers, changed_episodes

# The address that reads as zeros or as empty text: for padding, and for an unknown observation.
BLANK = 0
# A trim keeps the steps that were evicted last, as many as 1/8 of the live ones, and so do
# priorities. Steps that only made way for unflushed ones are live again after a crash.
EVICTED_KEPT_DIVISOR = 8

_ZERO_OFFSET = np.zeros(1, np.int64)


class StepRanges(NamedTuple):
    """Range i is `counts[i]` steps of timeslice `slice_rows[i]`, from timestep `first[i]` on."""

    slice_rows: Array
    first: Array
    counts: Array


class LiveSteps:
    """One table, as `TableReader.read` passes it to its action. Use it only inside that action.

    Later reads pass the same object, brought up to date, until the catalog is trimmed or rebuilt.
    Episode rows keep their meaning for as long as the object is the same. Slice rows, positions and
    addresses can change from one read to the next; a `DrawableSteps` keeps track of the first two.

    Attributes:
        table: The table's name.
        schema: The table's columns.
        labels: The changes that `update_meta` has made. `metas` applies them.
        gather, gather_each, gather_ranges, gather_to_copy, scan: Read columns at addresses. See
            `RowReader`.
        unmap_apart_from: For a pass over the table. See `RowReader`.
        ids_at: Finds the ids of the steps at addresses. See `AddressIds`.
    """

    def __init__(
        self, table: str, catalog: Catalog, row_reader: RowReader, labels: LabelReader
    ) -> None:
        self.table = table
        self.schema = row_reader.schema
        self.labels = labels
        self.gather = row_reader.gather
        self.gather_each = row_reader.gather_each
        self.gather_ranges = row_reader.gather_ranges
        self.gather_to_copy = row_reader.gather_to_copy
        self.scan = row_reader.scan
        self.unmap_apart_from = row_reader.unmap_apart_from
        self.ids_at = AddressIds(catalog, row_reader).ids_at
        self._catalog, self._slices, self._episodes = catalog, catalog.slices, catalog.episodes
        self._timestep_index = TimestepIndex(catalog)

    @property
    def count(self) -> int:
        """The number of live steps."""
        return self._catalog.live_count

    @property
    def revision(self) -> int:
        """A counter that rises whenever steps come or go, or an episode ends."""
        return self._catalog.revision

    @property
    def episodes_revision(self) -> int:
        """No episode has become live or dead since this `revision`."""
        return self._catalog.episodes_revision

    @property
    def build(self) -> object:
        """An object that a trim keeps, and a rebuild replaces.

        While it stays, an episode id means the same episode, with the same stored meta.
        """
        return self._catalog.origin.build

    # Episodes

    @property
    def episode_count(self) -> int:
        """The number of episode rows, those of dead episodes included."""
        return self._episodes.count

    @property
    def episode_id_limit(self) -> int:
        """One more than the highest episode id that has an episode row."""
        return self._catalog.episode_ids.id_limit

    def live_episodes(self) -> Array:
        """The episode rows that have live steps, in the order of their oldest live steps."""
        return self.episodes_of(self._catalog.first_live_slices())

    def episodes_changed_since(self, revision: int) -> Array:
        """The episode rows that have gained or lost steps since `revision`.

        The result may repeat a row, and may include episodes that have not changed.
        """
        rows = self._catalog.episodes_changed_since(revision)
        return np.arange(self._episodes.count) if rows is None else rows

    def episodes_relabelled_since(self, layers: Layers) -> Array:
        """The live episode rows whose labels have changed since `labels.layers()` gave these."""
        rows = self.find_episodes(changed_episodes(layers, self.labels.layers()))
        live_rows: Array = rows[rows >= 0]
        return live_rows

    def find_episodes(self, ids: Array) -> Array:
        """The episode row of each episode id, or -1 if the episode has no live step."""
        rows = self._catalog.episode_ids.find(ids)
        if not self._episodes.count:
            return rows
        return np.where(self._episodes.first[rows] < self._episodes.stop[rows], rows, -1)

    def require_episodes(self, ids: Array) -> Array:
        """The episode row of each episode id. Raises `UnknownError` unless all are live."""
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
        """The arrays `first` and `stop`: each episode's timesteps in that range are live.

        `with_next_obs` leaves out an episode's last step if the observation that it led to is
        unknown. A terminal step stays even then, because nothing is learned from what follows it.
        """
        first = self._episodes.first.take(episode_rows)
        if with_next_obs:
            return first, kernels.episode_stops(self._arrays(), episode_rows, TO_LAST_TRANSITION)
        return first, self._episodes.stop.take(episode_rows)

    def has_final_obs(self, episode_rows: Array) -> Array:
        """Whether the observation that each episode's last step led to is known."""
        is_known: Array = (
            self._slices.next_obs_address.take(self.last_slices(episode_rows)) != BLANK
        )
        return is_known

    def has_discontinuity(self, episode_rows: Array) -> Array:
        """Whether a live step of each episode led to another observation than the next step has."""
        slices = self._slices
        next_rows = slices.next.take(self.step_ranges(episode_rows).slice_rows)
        next_rows = next_rows[next_rows >= 0]
        return np.isin(
            episode_rows, self.episodes_of(next_rows[slices.is_discontinuous[next_rows]])
        )

    def are_terminated(self, episode_rows: Array) -> Array:
        """Whether each episode has ended in a terminal state."""
        terminated: Array = self._episodes.end.take(episode_rows) == TERMINATED
        return terminated

    def are_finished(self, episode_rows: Array) -> Array:
        """Whether each episode has ended, in a terminal state or otherwise."""
        finished: Array = self._episodes.end.take(episode_rows) != OPEN
        return finished

    def returns(self, episode_rows: Array) -> Array:
        """The sum of each episode's rewards, those of evicted steps included."""
        return self._episodes.reward_sum.take(episode_rows)

    def metas(self, episode_rows: Array) -> Array:
        """Each episode's meta with its labels applied, as a fresh dict that the caller may keep."""
        if not len(episode_rows):
            return objects([], 0)
        addresses = self._slices.slice_address.take(self.last_slices(episode_rows))
        (metas,) = self.gather([META], addresses)
        self.labels.apply(self.episode_ids(episode_rows), metas)
        return metas

    def last_slices(self, episode_rows: Array) -> Array:
        """The slice row of each episode's newest timeslice. `locate` finds any step from there."""
        return self._episodes.last_slice.take(episode_rows)

    def previous_episodes(self, episode_rows: Array) -> Array:
        """The episode row of the episode before each one on its stream; -1 if none is live."""
        return self.find_episodes(self._episodes.previous_id.take(episode_rows))

    def episode_links(self, most_ahead: int) -> EpisodeLinks:
        """A new `EpisodeLinks` over this table. It is empty until its `update`."""
        return EpisodeLinks(self._catalog, most_ahead)

    # Steps, each given by a slice row and a timestep

    def episodes_of(self, slice_rows: Array) -> Array:
        """The episode row of each timeslice."""
        return self._slices.episode.take(slice_rows)

    def step_ids(self, slice_rows: Array, timesteps: Array) -> Array:
        """The permanent ids of these steps."""
        return kernels.add_at(self._slices.id0, slice_rows, timesteps)

    def addresses(self, slice_rows: Array, timesteps: Array) -> Array:
        """The addresses of these steps, for `gather`."""
        return kernels.add_at(self._slices.address0, slice_rows, timesteps)

    def locate(self, slice_rows: Array, timesteps: Array) -> Array:
        """The slice row that holds each live timestep, given any slice row of the same episode."""
        return self.windows(slice_rows, timesteps, _ZERO_OFFSET, TO_LAST_STEP, False)[1].reshape(-1)

    def windows(
        self, slice_rows: Array, timesteps: Array, offsets: Array, extent: int, blanks_padding: bool
    ) -> tuple[Array, Array, Array, Array, bool]:
        """Find the steps at `offsets` from each step. See `kernels.views.locate_windows`."""
        return kernels.locate_windows(
            self._arrays(), slice_rows, timesteps, offsets, extent, blanks_padding
        )

    def whole_episodes(
        self, first_slices: Array, lengths: Array, width: int
    ) -> tuple[Array, Array, Array, Array, Array]:
        """Find the steps of episodes, from timestep 0 on. See `kernels.views.locate_episodes`."""
        return kernels.locate_episodes(self._arrays(), first_slices, lengths, width)

    def transitions(
        self,
        slice_rows: Array,
        timesteps: Array,
        gamma_powers: Array,
        extent: int,
        frames: int,
        blanks_padding: bool,
    ) -> tuple[Array, Array, Array, Array, Array, Array]:
        """Find the transition from each step. See `kernels.views.locate_transitions`."""
        return kernels.locate_transitions(
            self._arrays(), slice_rows, timesteps, gamma_powers, extent, frames, blanks_padding
        )

    def next_obs_addresses(self, slice_rows: Array, timesteps: Array, addresses: Array) -> Array:
        """Find the observation that each step led to. `addresses` are those of the steps.

        Returns the addresses at which to read the columns of `obs`, with `BLANK` for an unknown
        observation.
        """
        slices = self._slices
        return kernels.following(
            slices.stop, slices.next_obs_address, slice_rows, timesteps, addresses
        )[0]

    def next_step_addresses(self, slice_rows: Array, timesteps: Array, addresses: Array) -> Array:
        """The address of the step after each one. `addresses` are those of the given steps.

        It is `BLANK` after an episode's last step, and where the next step is a discontinuity.
        """
        slices = self._slices
        next_addresses, slice_ends = kernels.following(
            slices.stop, slices.next_obs_address, slice_rows, timesteps, addresses
        )
        next_rows = slices.next.take(slice_rows.take(slice_ends))
        next_addresses[slice_ends[(next_rows < 0) | slices.is_discontinuous[next_rows]]] = BLANK
        return next_addresses

    def draw_goals(
        self, slice_rows: Array, timesteps: Array, rules: Array, chances: Array, total: int
    ) -> tuple[Array, Array, Array, Array]:
        """Choose the goals of these steps for goal-conditioned learning, such as hindsight replay.

        Each of the `rules` gives each step a goal: an observation of the step's own episode, or one
        of `total` steps at random. `chances` are the random numbers that decide.
        `kernels.steps.draw_goals` has the shapes and the results.
        """
        slices = self._slices
        links = slices.first, slices.stop, slices.previous, slices.next
        ranges = *links, slices.episode, slices.address0, slices.next_obs_address
        episodes = self._episodes.stop, self._episodes.last_slice
        order = self._timestep_index.order()
        steps = slice_rows, timesteps
        return kernels.draw_goals(ranges, episodes, order, steps, rules, chances, total)

    def final_obs_addresses(self) -> Array:
        """The addresses of the observations that live steps led to, but that are no step's `obs`.

        Those come after an episode's last step, and before a discontinuity.
        """
        slices, rows = self._slices, self._catalog.live_slices()
        next_rows, addresses = slices.next[rows], slices.next_obs_address[rows]
        is_final = (next_rows < 0) | slices.is_discontinuous[next_rows]
        final_addresses: Array = addresses[(addresses != BLANK) & is_final]
        return final_addresses

    # Items, each of which is one whole timeslice

    def costs(self, slice_rows: Array) -> Array:
        """What each of these items counts against the capacity."""
        return self._slices.cost.take(slice_rows)

    def item_addresses(self, slice_rows: Array) -> tuple[Array, Array]:
        """The addresses of all rows of these items, concatenated, and each item's row count."""
        # An item begins at timestep 0, so `address0` is its first address and `stop` its length.
        first_addresses = self._slices.address0.take(slice_rows)
        if self._catalog.position_count == self._slices.count:  # Every item has one row.
            return first_addresses, np.ones(len(slice_rows), np.int64)
        lengths = self._slices.stop.take(slice_rows)
        return spread(first_addresses, lengths), lengths

    # Ranges of steps

    def step_ranges(self, episode_rows: Array | None = None) -> StepRanges:
        """The live steps, as one range for each timeslice.

        Without `episode_rows`, these are all live steps, oldest first. Otherwise they are the steps
        of these episodes, which must be live and distinct, episode by episode in the order given.
        """
        if episode_rows is None:
            return self._live_ranges(self._catalog.live_slices())
        return self._live_ranges(live_slices_of(self._slices, self._episodes, episode_rows))

    def step_ranges_between(self, episode_rows: Array, first: Array, stop: Array) -> StepRanges:
        """Like `step_ranges`, but only each episode's timesteps from `first` up to `stop`."""
        rows, starts, counts = self.step_ranges(episode_rows)
        episodes = self.episodes_of(rows)
        owners = (np.diff(episodes, prepend=episodes[:1]) != 0).cumsum()
        stops = np.minimum(starts + counts, stop.take(owners))
        starts = np.maximum(starts, first.take(owners))
        (inside,) = (starts < stops).nonzero()
        return StepRanges(rows[inside], starts[inside], (stops - starts)[inside])

    def range_addresses(self, ranges: StepRanges) -> Array:
        """The addresses of all steps in the ranges, concatenated."""
        return spread(self.addresses(ranges.slice_rows, ranges.first), ranges.counts)

    # Positions, which number all steps from 0 without gaps, dead ones too. New steps come last.

    @property
    def position_count(self) -> int:
        """The number of positions."""
        return self._catalog.position_count

    def evicted_count(self) -> int:
        """How many of the first positions eviction has passed. Their steps are all dead."""
        return self._catalog.evicted_count()

    @property
    def id_map(self) -> IdMap:
        """Maps step ids to positions.

        A map only ever grows. When steps change their positions, this becomes a new object, so a
        caller that has kept the old map can still tell which step had which position.
        """
        return self._catalog.step_ids

    def at_positions(self, positions: Array) -> tuple[Array, Array]:
        """The slice row and the timestep of the step at each position."""
        return self._catalog.at_positions(positions)

    def positions_of(self, slice_rows: Array, timesteps: Array) -> Array:
        """The position of each step."""
        return self._catalog.positions_of(slice_rows, timesteps)

    def are_live(self, positions: Array) -> Array:
        """Whether the step at each position is live. False for -1, an id that was not found."""
        exists = positions >= 0
        slice_rows, timesteps = self.at_positions(positions[exists])
        is_live: Array = exists.copy()
        is_live[exists] = timesteps >= self._catalog.live_ranges(slice_rows)[0]
        return is_live

    def id_ranges_from(self, position: int) -> tuple[Sequence[int] | Array, Sequence[int] | Array]:
        """The ids of all steps from this position on, in the order of their positions.

        Returns the first id and the length of each range of consecutive ids.
        """
        slices, lanes = self._slices, self.id_map.lane_positions
        if lanes is None:
            last = slices.count - 1
            offset = position - slices.position.item(last)
            if offset >= 0:  # The usual case in an online loop: all are in the newest timeslice.
                first_id = slices.id0.item(last) + slices.first.item(last) + offset
                return [first_id], [self._catalog.position_count - position]
        elif position >= lanes.first_position:
            staged_ids = lanes.ids_from(position - lanes.first_position)
            return staged_ids, np.ones_like(staged_ids)
        # A range for each timeslice, and then one for each step of a stage with several lanes.
        stop_row = slices.count if lanes is None else lanes.first_slice
        first_row = int(slices.position[:stop_row].searchsorted(position, "right")) - 1
        rows = slice(first_row, stop_row)
        first = slices.first[rows] + np.maximum(position - slices.position[rows], 0)
        staged_ids = NO_INDEXES if lanes is None else lanes.ids_from(0)
        lengths = np.concatenate([slices.stop[rows] - first, np.ones_like(staged_ids)])
        return np.concatenate([slices.id0[rows] + first, staged_ids]), lengths

    def _arrays(self) -> tuple[Any, ...]:
        """The catalog's arrays as of now, in the order of `kernels.views.CatalogArrays`."""
        slices, episodes = self._slices, self._episodes
        return (
            slices.first,
            slices.stop,
            slices.previous,
            slices.next,
            slices.episode,
            slices.address0,
            slices.next_obs_address,
            episodes.first,
            episodes.stop,
            episodes.last_slice,
            episodes.end,
            TERMINATED,
        )

    def _live_ranges(self, slice_rows: Array) -> StepRanges:
        """The live steps of each of these timeslices."""
        return StepRanges(slice_rows, *self._catalog.live_ranges(slice_rows))
