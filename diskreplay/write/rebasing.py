"""Carries unflushed steps over a deletion, a restore or a change of columns. No step is dropped.

| The change | The unflushed steps |
|---|---|
| Deleted the episode that they continue, or restored the table | Begin a new episode |
| Added or replaced a column | Go to a table of their own, since they lack its values |

An open episode that has no unflushed steps goes on after a change of columns.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from diskreplay._runtime import threads
from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import CorruptionError
from diskreplay.memtable.buffer import Buffer
from diskreplay.memtable.tails import NO_META, Tail, exact_row_for_schema
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.store_reader import StoreReader
from diskreplay.read.table_reader import TableReader
from diskreplay.segment import timeslices
from diskreplay.segment.schema import Schema, stored_schema
from diskreplay.segment.schema_changes import change_since, generation_of
from diskreplay.segment.timeslices import FIRST_ON_STREAM
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log
from diskreplay.write.appender import Appender
from diskreplay.write.pending import PendingWrites


def is_due(pending: PendingWrites, index: Index) -> bool:
    """Whether `index` has a change that some table's appender has not followed."""
    return any(appender.is_behind(index) for appender in pending.appenders.values())


def rebase(draft: PendingWrites, log: Log, committer: Committer) -> None:
    """Make all unflushed rows, and the streams' tails, fit the newest version that `log` has."""
    draft.forget_landed()
    index = log.index
    behind = [name for name, appender in draft.appenders.items() if appender.is_behind(index)]
    for table in behind:
        draft.append(table, Appender.close_stage)
    schemas = {table: _schema_now(draft.appenders[table], log, index, table) for table in behind}
    misfits = [table for table in behind if schemas[table] is not draft.appenders[table].schema]
    if any(draft.appenders[table].schema.holds_items for table in misfits):
        # An item has parts in several tables, and must not be stored with only some of them.
        misfits = [name for name, each in draft.appenders.items() if each.schema.holds_items]
    moved: dict[str, list[Buffer]] = {}
    if misfits:
        cause = change_since(draft.appenders[misfits[0]].generation, index, misfits[0])
        draft.seal(committer)
        moved = draft.set_aside(misfits, index, cause)
    for table in behind:
        _rebase_table(draft, log, committer, index, table, schemas[table], moved.get(table, ()))


def _schema_now(appender: Appender, log: Log, index: Index, table: str) -> Schema:
    """A table that a restore has removed gets its columns again from the next commit of rows."""
    if index.table(table).schema in (None, appender.schema.to_json()):
        return appender.schema
    return stored_schema(log.backend.location, index, table)


def _rebase_table(
    draft: PendingWrites,
    log: Log,
    committer: Committer,
    index: Index,
    table: str,
    schema: Schema,
    set_aside: Sequence[Buffer],
) -> None:
    appender, generation = draft.appenders[table], generation_of(index, table)
    buffers, tails = [*draft.pending_buffers(table, index), appender.buffer], appender.tails()
    starts = _first_unflushed_steps(buffers, tails.values())
    continued = {episode for episode, timestep in starts.items() if timestep}
    is_restored = generation.restored != appender.generation.restored

    # These episodes lack steps that came before the unflushed ones, so they cannot go on.
    ids = np.fromiter(starts, np.int64)
    broken = set(ids[index.table(table).deleted.contains(ids)].tolist())
    broken |= continued if is_restored else set()
    broken |= starts.keys() & _episodes_in(set_aside)
    returns: dict[int, float] = {}
    if schema.rewards and not schema.has_same_column(appender.schema, schema.rewards):
        try:
            returns = _stored_returns(log, index, table, continued - broken)
        except CorruptionError:  # Damage to other steps must not keep these from being stored.
            broken |= continued

    unflushed = _episodes_in(buffers)
    # A stream that has nothing to keep, neither rows nor meta, needs no id before its next step.
    kept = unflushed | {tail.episode_id for tail in tails.values() if tail.meta != NO_META}
    renamed = sorted(broken & kept)
    first_id = draft.append(table, Appender.take_episode_ids, len(renamed)) if renamed else 0
    episodes = _Episodes(
        new_ids={old: first_id + place for place, old in enumerate(renamed)},
        shifts={old: starts[old] for old in renamed},
        returns=returns | dict.fromkeys(renamed, 0.0),
        linkable=unflushed if is_restored else None,
    )
    if generation != appender.generation or not broken.isdisjoint(unflushed):
        draft.seal(committer)
        draft.rewrite(table, index, episodes.in_buffer)
    changed: dict[int, Tail] = {}
    for stream, tail in tails.items():
        if tail.is_open and tail.episode_id in broken and tail.episode_id not in kept:
            changed[stream] = Tail()
        else:
            next_obs = exact_row_for_schema(tail.next_obs, appender.schema, schema)
            has_no_step = tail.episode_id in broken and tail.episode_id not in unflushed
            changed[stream] = episodes.in_tail(tail)._replace(
                next_obs=() if has_no_step else next_obs
            )
    draft.append(table, Appender.rebase, schema, index, changed)
    if set_aside and not is_restored:
        for tail in _ended_without_steps(set_aside):
            if not index.table(table).deleted.contains(np.array([tail.episode_id])).any():
                draft.append(table, Appender.finish_episode, tail)
        draft.seal(committer)


class _Episodes:
    """New ids, timesteps and returns for some episodes, by their old ids.

    Buffers are passed in order, and the tails last. With `linkable`, no other episode may be named
    as the one that came before.
    """

    def __init__(
        self,
        new_ids: Mapping[int, int],
        shifts: Mapping[int, int],
        returns: Mapping[int, float],
        linkable: Collection[int] | None,
    ) -> None:
        self._new_ids, self._shifts, self._linkable = new_ids, shifts, linkable
        # Of each episode's steps that have been passed so far.
        self._returns = dict(returns)

    def in_buffer(self, buffer: Buffer) -> Buffer:
        schema, records = buffer.schema, buffer.records.copy()
        for row in np.flatnonzero(np.isin(records["episode_id"], list(self._new_ids))).tolist():
            record = records[row]
            episode = int(record["episode_id"])
            if schema.rewards is not None:
                start = record["address"] - buffer.first_address
                rewards = buffer.steps.arrays[schema.rewards][start : start + record["length"]]
                with np.errstate(all="ignore"):
                    self._returns[episode] += float(rewards.sum(dtype=np.float64))
            record["reward_sum"] = self._returns[episode]
            record["episode_id"] = self._new_ids[episode]
            record["first_step"] -= self._shifts[episode]
            record["jumps"] &= record["first_step"] > 0
        links = (buffer.records[name].tolist() for name in ("previous_episode", "episode_id"))
        records["previous_episode"] = list(map(self._link, *links))
        return buffer.with_records(records)

    def in_tail(self, tail: Tail) -> Tail:
        if not tail.is_open:
            return tail._replace(episode_id=self._link(tail.episode_id))
        return tail._replace(
            episode_id=self._new_ids.get(tail.episode_id, tail.episode_id),
            length=tail.length - self._shifts.get(tail.episode_id, 0),
            reward_sum=self._returns.get(tail.episode_id, tail.reward_sum),
            previous_episode=self._link(tail.previous_episode, tail.episode_id),
        )

    def _link(self, previous: int, episode: int | None = None) -> int:
        """What an episode names as the one before it. Nothing comes before a broken one."""
        if previous < 0:
            return previous
        is_unlinked = self._linkable is not None and previous not in self._linkable
        if is_unlinked or episode in self._new_ids:
            return FIRST_ON_STREAM
        return self._new_ids.get(previous, previous)


def _first_unflushed_steps(buffers: Sequence[Buffer], tails: Collection[Tail]) -> dict[int, int]:
    """For each episode that has unflushed rows or is open: the first timestep not committed."""
    starts = {tail.episode_id: tail.length for tail in tails if tail.is_open}
    for buffer in reversed(buffers):
        records = buffer.records[::-1]
        starts |= zip(records["episode_id"].tolist(), records["first_step"].tolist(), strict=True)
    return starts


def _ended_without_steps(buffers: Sequence[Buffer]) -> list[Tail]:
    """Where the episodes stand that these buffers only finish. All their steps are committed."""
    records = timeslices.joined([buffer.records for buffer in buffers])
    with_steps = records["episode_id"][records["length"] > 0]
    return [
        Tail(int(each["episode_id"]), is_open=True, length=int(each["first_step"]))
        for each in records[~np.isin(records["episode_id"], with_steps)]
    ]


def _episodes_in(buffers: Sequence[Buffer]) -> set[int]:
    ids: list[Array] = [NO_INDEXES, *(buffer.records["episode_id"] for buffer in buffers)]
    return set(np.concatenate(ids).tolist())


def _stored_returns(log: Log, index: Index, table: str, episodes: set[int]) -> dict[int, float]:
    """The sum of each episode's committed rewards, which is 0 once all those steps are evicted."""

    def returns(steps: LiveSteps) -> dict[int, float]:
        rows = steps.find_episodes(ids := np.fromiter(episodes, np.int64))
        sums = steps.returns(rows[rows >= 0]).tolist()
        return dict.fromkeys(episodes, 0.0) | dict(zip(ids[rows >= 0].tolist(), sums, strict=True))

    def read() -> dict[int, float]:
        store_reader = StoreReader(Log(log.backend, index), 0, follow=None, is_pinned=False)
        with contextlib.closing(store_reader.files):
            return TableReader(store_reader, table).read(returns)

    return threads.uninterrupted(read) if episodes else {}
