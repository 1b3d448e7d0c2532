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
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, grown
from diskreplay.read.drawable import EpisodeFilter
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling import meta_values
from diskreplay.sampling.batch_limits import refuse_large_batch
from diskreplay.storage.labels import Layers


class _Episode(NamedTuple):
    """A live episode. Its `group` is a name, or None if it has no value for the key."""

    row: int
    group: str | None
    has_first_step: bool
    is_ready: bool


class EpisodeGroups:
    """One sampler's groups by an option such as "meta/prompt". An update costs what has changed."""

    def __init__(self, group_by: str) -> None:
        self._key = meta_values.MetaKey(group_by.removeprefix(meta_values.PREFIX))
        # By episode id; and by name, the ids of a group's members.
        self._episodes: dict[int, _Episode] = {}
        self._members: dict[str, set[int]] = {}
        # For the groups that can be drawn: by name, the members' rows, with the leader's first.
        self._drawable_rows: dict[str | None, list[int]] = {}
        # By episode row: whether the episode leads such a group.
        self._is_leader: Array = np.zeros(0, bool)
        # The catalog's revision and the labels at the last update.
        self._followed: tuple[int, Layers] = 0, ()

    def follow(self, steps: LiveSteps, are_ready: EpisodeFilter, *, starts_over: bool) -> Array:
        """Catch up with the table, and return the live episodes that began or ceased to lead.

        The caller passes `starts_over` for new `steps`, and after an exception has ended an update
        halfway.
        """
        revision, labels = self._followed
        if starts_over:
            self._episodes, self._members, self._drawable_rows = {}, {}, {}
            self._is_leader = np.zeros(0, bool)
            rows = steps.live_episodes()
        else:
            rows = steps.episodes_changed_since(revision)
            if labels is not steps.labels.layers():
                rows = np.concatenate([rows, steps.episodes_relabelled_since(labels)])
        self._is_leader = grown(self._is_leader, steps.episode_count)
        changed_groups = self._apply(self._describe(steps, rows, are_ready(steps, rows)))
        moved_rows = self._choose_leaders(steps, changed_groups)
        self._followed = steps.revision, steps.labels.layers()
        return moved_rows

    def are_leaders(self, episode_rows: Array) -> Array:
        """Return whether each episode is the leader of a group that can be drawn."""
        return self._is_leader.take(episode_rows)

    def members_of(self, steps: LiveSteps, leader_slices: Array) -> tuple[Array, Array]:
        """Return the first slice row of each member of the drawn groups, and its group's index."""
        leader_ids = steps.episode_ids(steps.episodes_of(leader_slices)).tolist()
        groups = [self._drawable_rows[self._episodes[leader].group] for leader in leader_ids]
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
        indexes, episodes = self._find_members(steps, ids)
        groups = [self._drawable_rows.get(episode.group, [episode.row]) for episode in episodes]
        leader_ids[indexes] = _first_ids(steps, np.array([rows[0] for rows in groups], np.int64))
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
        indexes, episodes = self._find_members(steps, ids)
        latest = dict(zip(episodes, priorities.take(indexes).tolist(), strict=True))
        greatest: dict[str, float] = {}
        for episode, priority in latest.items():
            if episode.group is not None:
                greatest[episode.group] = max(priority, greatest.get(episode.group, 0))
        by_row = {
            member.row: priority
            for name, priority in greatest.items()
            for member in self._sorted_members(name)
            if member.has_first_step
        }
        member_ids = _first_ids(steps, np.array(list(by_row), np.int64))
        return np.append(ids, member_ids), np.append(priorities, list(by_row.values()))

    def require_key(self, steps: LiveSteps) -> None:
        """Raise if no live episode has the key in its meta."""
        self._key.require(steps)

    def _describe(
        self, steps: LiveSteps, rows: Array, are_ready: Array
    ) -> dict[int, _Episode | None]:
        """Return these episodes by id, with None for a dead one."""
        numbers = self._key.value_numbers(steps).take(rows).tolist()
        names: dict[int, str | None] = {}
        for number in set(numbers) - {meta_values.NO_VALUE}:
            value = self._key.values[number]
            names[number] = None if value is None else meta_values.canonical_json(value)
        ids, first_timesteps = steps.episode_ids(rows).tolist(), steps.bounds(rows)[0].tolist()
        columns = ids, rows.tolist(), numbers, first_timesteps, are_ready.tolist()
        return {
            episode_id: _Episode(row, names[number], not first, is_ready)
            if number in names
            else None
            for episode_id, row, number, first, is_ready in zip(*columns, strict=True)
        }

    def _apply(self, episodes: Mapping[int, _Episode | None]) -> set[str]:
        """Take over what `_describe` gave, and return the names of the groups that have changed."""
        changed_groups = set()
        for episode_id, new in episodes.items():
            old = self._episodes.get(episode_id)
            if new == old:
                continue
            if old is not None and old.group is not None:
                self._members[old.group].remove(episode_id)
                changed_groups.add(old.group)
            if new is None:
                del self._episodes[episode_id]
                continue
            self._episodes[episode_id] = new
            if new.group is not None:
                self._members.setdefault(new.group, set()).add(episode_id)
                changed_groups.add(new.group)
        return changed_groups

    def _choose_leaders(self, steps: LiveSteps, names: Iterable[str]) -> Array:
        """Decide anew whether these groups can be drawn. Returns the live rows that changed."""
        old_leaders, new_leaders = set(), set()
        for name in names:
            if old_rows := self._drawable_rows.pop(name, None):
                old_leaders.add(old_rows[0])
            members = self._sorted_members(name)
            if not members:
                del self._members[name]
            elif all(member.is_ready for member in members):
                self._drawable_rows[name] = [member.row for member in members]
                new_leaders.add(members[0].row)
        if old_leaders == new_leaders:
            return NO_INDEXES
        rows = np.array(list(old_leaders ^ new_leaders), np.int64)
        self._is_leader[rows] ^= True
        first, stop = steps.bounds(rows)
        live_rows: Array = rows[first < stop]
        return live_rows

    def _sorted_members(self, name: str) -> list[_Episode]:
        """Return a group's members in the order of their ids."""
        return [self._episodes[member] for member in sorted(self._members.get(name, ()))]

    def _find_members(self, steps: LiveSteps, ids: Array) -> tuple[Array, list[_Episode]]:
        """Return the indexes of those `ids` that are live first steps, and their episodes."""
        positions = steps.id_map.find(ids)
        (indexes,) = steps.are_live(positions).nonzero()
        slice_rows, timesteps = steps.at_positions(positions.take(indexes))
        episode_ids = steps.episode_ids(steps.episodes_of(slice_rows[timesteps == 0]))
        return indexes[timesteps == 0], [self._episodes[key] for key in episode_ids.tolist()]


def _first_slices(steps: LiveSteps, episode_rows: Array) -> Array:
    """Return the slice row of timestep 0 of each episode, which must be live."""
    return steps.locate(steps.last_slices(episode_rows), np.zeros(len(episode_rows), np.int64))


def _first_ids(steps: LiveSteps, episode_rows: Array) -> Array:
    """Return the id of each episode's timestep 0, which must be live."""
    return steps.step_ids(_first_slices(steps, episode_rows), np.zeros_like(episode_rows))
