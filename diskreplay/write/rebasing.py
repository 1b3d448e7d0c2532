"""Makes unflushed steps fit a table that was changed after they were added. No step is dropped.

As in git, a *rebase* moves uncommitted work onto a newer version.

| The change | The unflushed steps |
|---|---|
| Deleted the episode that they continue, or restored the table | Begin a new episode |
| Added or replaced a column | Are *set aside* in a new table, since they lack its values |

An episode is *broken* if it cannot go on under its id: it was deleted, a restore may have removed
its earlier steps, or some of its steps were set aside. What is left of it gets a new episode id,
and its timesteps and its return count from 0 again. An open episode that has no unflushed steps
simply goes on after a change of columns.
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
    """Whether `index` has a change that some table's appender has not followed yet."""
    return any(appender.needs_rebase(index) for appender in pending.appenders.values())


def rebase(draft: PendingWrites, log: Log, committer: Committer) -> None:
    """Make all unflushed rows, and the streams' tails, fit the newest version that `log` has.

    Only sealed rows can be rewritten or set aside, so this may seal, with `committer`.
    """
    draft.forget_landed()
    index, appenders = log.index, draft.appenders
    changed_tables = [table for table in appenders if appenders[table].needs_rebase(index)]
    for table in changed_tables:
        draft.update_appender(table, Appender.close_stage)
    schemas = {
        table: _current_schema(appenders[table], log, index, table) for table in changed_tables
    }
    to_set_aside = [
        table for table in changed_tables if schemas[table] is not appenders[table].schema
    ]
    if any(appenders[table].schema.holds_items for table in to_set_aside):
        # An item has parts in several tables, and must not be stored with only some of them.
        to_set_aside = [table for table in appenders if appenders[table].schema.holds_items]
    set_aside: dict[str, list[Buffer]] = {}
    if to_set_aside:
        first_table = to_set_aside[0]
        cause = change_since(appenders[first_table].generation, index, first_table)
        draft.seal(committer)
        set_aside = draft.set_aside(to_set_aside, index, cause)
    for table in changed_tables:
        _rebase_table(draft, log, committer, index, table, schemas[table], set_aside.get(table, ()))


def _current_schema(appender: Appender, log: Log, index: Index, table: str) -> Schema:
    """Return the table's schema in `index`; the very object that the appender has, if it is equal.

    A table that a restore has removed also keeps the appender's schema, since the next commit of
    rows creates the table again.
    """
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
    """Rebase one table's remaining rows and its tails. `set_aside` has the buffers it has lost."""
    appender, generation = draft.appenders[table], generation_of(index, table)
    deleted = index.table(table).deleted
    is_restored = generation.restored != appender.generation.restored
    buffers, tails = [*draft.pending_buffers(table, index), appender.buffer], appender.tails()
    first_timesteps = _first_unflushed_timesteps(buffers, tails.values())
    # The episodes that have earlier steps, which are not in `buffers`.
    continued = {episode for episode, timestep in first_timesteps.items() if timestep}

    # Find the broken episodes.
    episode_ids = np.fromiter(first_timesteps, np.int64)
    broken = set(episode_ids[deleted.contains(episode_ids)].tolist())
    if is_restored:
        broken |= continued
    broken |= first_timesteps.keys() & _episodes_in(set_aside)

    # If the rewards were replaced, the episodes that go on need their returns so far anew.
    stored_returns: dict[int, float] = {}
    if schema.rewards and not schema.has_same_column(appender.schema, schema.rewards):
        try:
            stored_returns = _read_returns(log, index, table, continued - broken)
        except CorruptionError:  # Damage to stored steps must not keep new ones from being stored.
            broken |= continued

    # A broken episode gets its new id now if it has unflushed rows, or a meta to hand on. Any other
    # is just forgotten, and its stream's next step begins an episode in the usual way.
    with_rows = _episodes_in(buffers)
    with_meta = {tail.episode_id for tail in tails.values() if tail.meta != NO_META}
    worth_keeping = with_rows | with_meta
    renumbered = sorted(broken & worth_keeping)
    first_id = 0
    if renumbered:
        first_id = draft.update_appender(table, Appender.take_episode_ids, len(renumbered))
    rewriter = _EpisodeRewriter(
        new_ids={old_id: first_id + offset for offset, old_id in enumerate(renumbered)},
        lost_steps={old_id: first_timesteps[old_id] for old_id in renumbered},
        returns=stored_returns | dict.fromkeys(renumbered, 0.0),
        # A restore may have removed any episode that has no unflushed rows.
        linkable=with_rows if is_restored else None,
    )

    # Rewrite the rows, and then the tails.
    if generation != appender.generation or not broken.isdisjoint(with_rows):
        draft.seal(committer)
        draft.rewrite_buffers(table, index, rewriter.rewrite_buffer)
    new_tails: dict[int, Tail] = {}
    for stream, tail in tails.items():
        is_broken = tail.episode_id in broken
        if is_broken and tail.is_open and tail.episode_id not in worth_keeping:
            new_tails[stream] = Tail()
            continue
        next_obs = exact_row_for_schema(tail.next_obs, appender.schema, schema)
        if is_broken and tail.episode_id not in with_rows:
            next_obs = ()  # The new episode has no step yet, so any `obs` may come next.
        new_tails[stream] = rewriter.rewrite_tail(tail)._replace(next_obs=next_obs)
    draft.update_appender(table, Appender.rebase, schema, index, new_tails)

    # An `end_episode` for an episode whose steps are all committed still belongs in this table.
    if set_aside and not is_restored:
        for tail in _finished_without_steps(set_aside):
            if not deleted.contains(np.array([tail.episode_id])).any():
                draft.update_appender(table, Appender.finish_episode, tail)
        draft.seal(committer)  # A flush that is under way stores only what is sealed.


class _EpisodeRewriter:
    """Gives episodes new ids, timesteps and returns, in buffers and in tails.

    Pass it the buffers oldest first, and the tails last, because it adds up rewards as it goes.

    Args:
        new_ids: The new id of each broken episode. All mappings here are keyed by the old id.
        lost_steps: How many steps each broken episode has lost from its start.
        returns: For each episode whose return changes, the return before its unflushed steps.
        linkable: If given, the only episodes that may still be named as a `previous_episode`.
    """

    def __init__(
        self,
        new_ids: Mapping[int, int],
        lost_steps: Mapping[int, int],
        returns: Mapping[int, float],
        linkable: Collection[int] | None,
    ) -> None:
        self._new_ids = new_ids
        self._lost_steps = lost_steps
        self._returns_so_far = dict(returns)
        self._linkable = linkable

    def rewrite_buffer(self, buffer: Buffer) -> Buffer:
        """Return a buffer with the same steps, and with corrected records."""
        schema, records = buffer.schema, buffer.records.copy()
        for row in np.flatnonzero(np.isin(records["episode_id"], list(self._new_ids))).tolist():
            record = records[row]  # A view, so the assignments below change `records`.
            old_id = int(record["episode_id"])
            if schema.rewards is not None:
                start = record["address"] - buffer.first_address
                rewards = buffer.steps.arrays[schema.rewards][start : start + record["length"]]
                with np.errstate(all="ignore"):
                    self._returns_so_far[old_id] += float(rewards.sum(dtype=np.float64))
            record["reward_sum"] = self._returns_so_far[old_id]
            record["episode_id"] = self._new_ids[old_id]
            record["first_step"] -= self._lost_steps[old_id]
            record["jumps"] &= record["first_step"] > 0  # A first step is no discontinuity.
        old_previous_ids = buffer.records["previous_episode"].tolist()
        old_ids = buffer.records["episode_id"].tolist()
        records["previous_episode"] = list(map(self._new_link, old_previous_ids, old_ids))
        return buffer.with_records(records)

    def rewrite_tail(self, tail: Tail) -> Tail:
        """Return the tail as it is after the rewritten buffers."""
        if not tail.is_open:  # Its id will only serve as the next episode's `previous_episode`.
            return tail._replace(episode_id=self._new_link(tail.episode_id))
        return tail._replace(
            episode_id=self._new_ids.get(tail.episode_id, tail.episode_id),
            length=tail.length - self._lost_steps.get(tail.episode_id, 0),
            reward_sum=self._returns_so_far.get(tail.episode_id, tail.reward_sum),
            previous_episode=self._new_link(tail.previous_episode, tail.episode_id),
        )

    def _new_link(self, previous_id: int, episode_id: int | None = None) -> int:
        """Return the new `previous_episode` of an episode that came after `previous_id`.

        Both arguments are old ids. A broken episode counts as the first on its stream.
        """
        if previous_id < 0:  # It is a marker such as `FIRST_ON_STREAM`, and no id.
            return previous_id
        is_unlinkable = self._linkable is not None and previous_id not in self._linkable
        if is_unlinkable or episode_id in self._new_ids:
            return FIRST_ON_STREAM
        return self._new_ids.get(previous_id, previous_id)


def _first_unflushed_timesteps(
    buffers: Sequence[Buffer], tails: Collection[Tail]
) -> dict[int, int]:
    """Return the first timestep in `buffers` of each episode there, by episode id.

    An open episode that has no rows in `buffers` gets the timestep that its next step will have.
    """
    timesteps = {tail.episode_id: tail.length for tail in tails if tail.is_open}
    # Go from the newest record to the oldest, so that each episode's oldest record wins.
    for buffer in reversed(buffers):
        records = buffer.records[::-1]
        episode_ids, first_steps = records["episode_id"].tolist(), records["first_step"].tolist()
        timesteps.update(zip(episode_ids, first_steps, strict=True))
    return timesteps


def _finished_without_steps(buffers: Sequence[Buffer]) -> list[Tail]:
    """Return an open tail for each episode that `buffers` finish without having a step of it."""
    records = timeslices.joined([buffer.records for buffer in buffers])
    episodes_with_steps = records["episode_id"][records["length"] > 0]
    return [
        Tail(int(record["episode_id"]), is_open=True, length=int(record["first_step"]))
        for record in records[~np.isin(records["episode_id"], episodes_with_steps)]
    ]


def _episodes_in(buffers: Sequence[Buffer]) -> set[int]:
    """Return the ids of the episodes that have a record in `buffers`."""
    ids: list[Array] = [NO_INDEXES, *(buffer.records["episode_id"] for buffer in buffers)]
    return set(np.concatenate(ids).tolist())


def _read_returns(log: Log, index: Index, table: str, episodes: set[int]) -> dict[int, float]:
    """Read the sum of each episode's committed rewards. It is 0 if all its steps are evicted.

    It uses a reader of its own, since the caller holds the writer's lock, and so may not wait for
    the lock of the handle's reader.
    """

    def returns_in(steps: LiveSteps) -> dict[int, float]:
        ids = np.fromiter(episodes, np.int64)
        rows = steps.find_episodes(ids)
        is_live = rows >= 0
        returns = dict.fromkeys(episodes, 0.0)
        sums = steps.returns(rows[is_live]).tolist()
        returns.update(zip(ids[is_live].tolist(), sums, strict=True))
        return returns

    def read() -> dict[int, float]:
        store_reader = StoreReader(Log(log.backend, index), 0, follow=None, is_pinned=False)
        with contextlib.closing(store_reader.files):
            return TableReader(store_reader, table).read(returns_in)

    return threads.uninterrupted(read) if episodes else {}
