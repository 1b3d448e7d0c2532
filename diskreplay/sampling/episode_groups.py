"""The groups of `Episodes(group_by=...)`: which episodes belong together, and which can be drawn.

A group's *members* are the live episodes with equal values for one key of their meta, and its
*name* is that value's canonical JSON. Its *leader* is the member with the lowest episode id, on
which all handles agree. The group's one drawable step is its leader's first, so selectors need to
know nothing of groups.

A group is drawn with all its members or not at all. So each member must be *ready*: drawable as an
episode of its own. An episode that was deleted or wholly evicted is no member. So the groups follow
from the table alone, and all samplers at one version agree on them.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, grown
from diskreplay.read.drawable import EpisodeFilter
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling import meta_values
from diskreplay.sampling.batch_limits import refuse_large_batch
from diskreplay.storage.labels import Layers


@dataclasses.dataclass(eq=False, slots=True)
class _Group:
    """The episode rows of a group's `members`.

    `drawn_rows` has them in the order of their ids if the group can be drawn, and is else empty.
    """

    name: str
    members: set[int] = dataclasses.field(default_factory=set)
    drawn_rows: list[int] = dataclasses.field(default_factory=list)


class EpisodeGroups:
    """One sampler's groups by an option such as "meta/prompt". An update costs what has changed."""

    def __init__(self, group_by: str) -> None:
        self._key = meta_values.MetaKey(group_by.removeprefix(meta_values.PREFIX))
        self._clear()

    def _clear(self) -> None:
        self._group_by_name: dict[str, _Group] = {}
        self._group_by_row: dict[int, _Group] = {}
        # By episode row: the index of its value in `_values`, whether it is ready, and whether it
        # leads a group that can be drawn.
        self._value_numbers: Array = np.zeros(0, np.int64)
        self._is_ready: Array = np.zeros(0, bool)
        self._is_leader: Array = np.zeros(0, bool)
        # The key's values, the catalog's revision and the labels at the last update.
        self._values: list[Any] | None = None
        self._followed: tuple[int, Layers] = 0, ()

    def follow(self, steps: LiveSteps, are_ready: EpisodeFilter, *, starts_over: bool) -> Array:
        """Catch up with the table, and return the live episodes that began or ceased to lead.

        The caller passes `starts_over` for new `steps`, and after an exception has ended an update
        halfway.
        """
        if starts_over:
            self._clear()
        changed_groups = self._regroup(self._changed_rows(steps, are_ready))
        return self._choose_leaders(steps, changed_groups)

    def are_leaders(self, episode_rows: Array) -> Array:
        """Return whether each episode is the leader of a group that can be drawn."""
        return self._is_leader.take(episode_rows)

    def members_of(self, steps: LiveSteps, leader_slices: Array) -> tuple[Array, Array]:
        """Return the first slice row of each member of the drawn groups, and its group's index."""
        leader_rows = steps.episodes_of(leader_slices).tolist()
        groups = [self._group_by_row[leader].drawn_rows for leader in leader_rows]
        sizes = list(map(len, groups))
        refuse_large_batch(sum(sizes), 1, 0)
        member_rows = np.array([row for group in groups for row in group], np.int64)
        return _first_slices(steps, member_rows), np.arange(len(groups)).repeat(sizes)

    def leader_ids(self, steps: LiveSteps, ids: Array) -> Array:
        """Return the drawable steps of the groups that a user names by members' first steps.

        A group comes as often as its most repeated id, so a batch's `ids` give that batch again.
        Any other id stays as it is.
        """
        leader_ids = ids.copy()
        indexes, rows = self._find_members(steps, ids)
        leader_rows = [(self._group_by_row[row].drawn_rows or [row])[0] for row in rows]
        leader_ids[indexes] = _first_ids(steps, np.array(leader_rows, np.int64))
        repeats: collections.Counter[int] = collections.Counter()
        copies = {}
        for step_id, leader_id in zip(ids.tolist(), leader_ids.tolist(), strict=True):
            repeats[step_id] += 1
            copies[leader_id, repeats[step_id]] = leader_id
        return np.array(list(copies.values()), np.int64)

    def shared_priorities(
        self, steps: LiveSteps, ids: Array, priorities: Array
    ) -> tuple[Array, Array]:
        """Extend an update, so that all members of a group get the greatest of their priorities.

        So the group keeps its priority if it loses its leader. The last of a repeated id wins.
        """
        indexes, rows = self._find_members(steps, ids)
        latest = dict(zip(rows, priorities.take(indexes).tolist(), strict=True))
        greatest: dict[_Group, float] = {}
        for row, priority in latest.items():
            group = self._group_by_row[row]
            greatest[group] = max(priority, greatest.get(group, 0))
        member_rows = np.array([row for group in greatest for row in group.members], np.int64)
        shared = np.repeat(list(greatest.values()), [len(group.members) for group in greatest])
        has_first_step = steps.bounds(member_rows)[0] == 0
        member_ids = _first_ids(steps, member_rows[has_first_step])
        return np.append(ids, member_ids), np.append(priorities, shared[has_first_step])

    def require_key(self, steps: LiveSteps) -> None:
        """Raise if no live episode has the key in its meta."""
        self._key.require(steps)

    def _changed_rows(self, steps: LiveSteps, are_ready: EpisodeFilter) -> Array:
        """Update the episodes' values and readiness, and return the rows where either is new.

        The catalog names all episodes if the last update is long ago. So they are compared as
        arrays here, and only those that differ go through Python's loops.
        """
        numbers, count = self._key.value_numbers(steps), steps.episode_count
        has_new_numbers = self._key.values is not self._values
        revision, labels = self._followed
        rows = np.arange(count) if has_new_numbers else steps.episodes_changed_since(revision)
        if not has_new_numbers and labels is not steps.labels.layers():
            rows = np.concatenate([rows, steps.episodes_relabelled_since(labels)])
        self._values, self._followed = self._key.values, (steps.revision, steps.labels.layers())
        if count > len(self._is_leader):
            self._value_numbers = grown(self._value_numbers, count, meta_values.NO_VALUE)
            self._is_ready = grown(self._is_ready, count)
            self._is_leader = grown(self._is_leader, count)

        numbers, is_ready = numbers.take(rows), are_ready(steps, rows)
        differs = numbers != self._value_numbers.take(rows)
        differs |= is_ready != self._is_ready.take(rows)
        self._value_numbers[rows], self._is_ready[rows] = numbers, is_ready
        return rows if has_new_numbers else rows[differs]

    def _regroup(self, rows: Array) -> set[_Group]:
        """Put these episodes into the groups of their values. Returns the groups they touch."""
        numbers = self._value_numbers.take(rows).tolist()
        group_by_number = {}
        for number in set(numbers) - {meta_values.NO_VALUE}:
            if (value := self._key.values[number]) is not None:
                name = meta_values.canonical_json(value)
                group_by_number[number] = self._group_by_name.setdefault(name, _Group(name))
        changed_groups = set(group_by_number.values())
        for row, number in zip(rows.tolist(), numbers, strict=True):
            if (old := self._group_by_row.pop(row, None)) is not None:
                old.members.remove(row)
                changed_groups.add(old)
            if (new := group_by_number.get(number)) is not None:
                new.members.add(row)
                self._group_by_row[row] = new
        return changed_groups

    def _choose_leaders(self, steps: LiveSteps, groups: Iterable[_Group]) -> Array:
        """Decide anew whether these groups can be drawn. Returns the live rows that changed."""
        old_leaders, new_leaders = set(), set()
        for group in groups:
            old_leaders.update(group.drawn_rows[:1])
            group.drawn_rows = []
            if not group.members:
                del self._group_by_name[group.name]
            elif all(map(self._is_ready.item, group.members)):
                rows = np.fromiter(group.members, np.int64)
                group.drawn_rows = rows.take(steps.episode_ids(rows).argsort()).tolist()
                new_leaders.add(group.drawn_rows[0])
        if old_leaders == new_leaders:
            return NO_INDEXES
        rows = np.array(list(old_leaders ^ new_leaders), np.int64)
        self._is_leader[rows] ^= True
        first, stop = steps.bounds(rows)
        live_rows: Array = rows[first < stop]
        return live_rows

    def _find_members(self, steps: LiveSteps, ids: Array) -> tuple[Array, list[int]]:
        """Return the indexes of those `ids` that are members' first steps, and their episodes."""
        positions = steps.id_map.find(ids)
        (indexes,) = steps.are_live(positions).nonzero()
        slice_rows, timesteps = steps.at_positions(positions.take(indexes))
        rows = steps.episodes_of(slice_rows)
        has_group = np.array([row in self._group_by_row for row in rows.tolist()], bool)
        is_found = has_group & (timesteps == 0)
        return indexes[is_found], rows[is_found].tolist()


def _first_slices(steps: LiveSteps, episode_rows: Array) -> Array:
    """Return the slice row of timestep 0 of each episode, which must be live."""
    return steps.locate(steps.last_slices(episode_rows), np.zeros(len(episode_rows), np.int64))


def _first_ids(steps: LiveSteps, episode_rows: Array) -> Array:
    """Return the id of each episode's timestep 0, which must be live."""
    return steps.step_ids(_first_slices(steps, episode_rows), np.zeros_like(episode_rows))
