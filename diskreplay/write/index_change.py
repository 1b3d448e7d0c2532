"""What a pending commit changes in the index. These functions touch no file."""

from dataclasses import replace

from diskreplay.segment.schema import with_schema
from diskreplay.segment.schema_changes import generation_of
from diskreplay.storage import ancestry, step_count
from diskreplay.storage.commit import CommitConflict, refuse_below_horizon
from diskreplay.storage.index import Index
from diskreplay.write.pending import PendingCommit


def with_target_tables(pending_commit: PendingCommit, index: Index) -> Index:
    """Return `index` with every table that the commit stores rows in, creating the missing ones.

    A table is missing if a restore removed it, or if it is a new one for steps that were set aside.

    Raises `CommitConflict` if the rows need a rebase first: since they were buffered, their table
    got another schema, was restored, or deleted one of their episodes.
    """
    for table, buffer in pending_commit.buffers.items():
        state, target, records = index.table(table), pending_commit.targets[table], buffer.records
        if target.generation is not None:
            if generation_of(index, table) != target.generation:
                raise CommitConflict
            if state.deleted and state.deleted.contains(records["episode_id"]).any():
                raise CommitConflict
        if state.schema is None or target.generation is None:
            # The rows keep their ids, so the table's counters must be past those ids.
            step_id_stop = int((records["first_id"] + records["length"]).max())
            episode_id_stop = int(records["episode_id"].max()) + 1
            state = replace(
                state,
                capacity=state.capacity if state.exists else target.template.capacity,
                next_step_id=max(state.next_step_id, step_id_stop),
                next_episode_id=max(state.next_episode_id, episode_id_stop),
            )
            index = with_schema(index.with_table(table, state), table, buffer.schema)
    return index


def with_commit(pending_commit: PendingCommit, index: Index) -> Index:
    """Return `index` with the commit's segments, which must be written already, and its counts.

    Raises `CommitConflict` as `with_target_tables` does, and `BelowHorizon` if garbage collection
    may have deleted one of the segment files.
    """
    index = with_target_tables(pending_commit, index)
    segments = pending_commit.written_segments
    refuse_below_horizon(index, (segment.file.name for segment in segments.values()))
    for table, segment in segments.items():
        state = index.table(table).with_segment(segment)
        records = pending_commit.buffers[table].records
        # A record without steps only finishes an episode, and uses no step id.
        has_steps = records["length"] > 0
        step_id_stop = int(((records["first_id"] + records["length"]) * has_steps).max())
        reservations = ancestry.with_stored(state.reservations, step_id_stop)
        index = index.with_table(table, replace(state, reservations=reservations))
        index = step_count.with_added(index, table, segment.steps)
    return replace(with_counts(pending_commit, index), batches=index.batches + 1)


def with_counts(pending_commit: PendingCommit, index: Index) -> Index:
    """Return `index` with the commit's counts added to its counters."""
    totals = {
        name: index.counters.get(name, 0) + increment
        for name, increment in pending_commit.counts.items()
    }
    return replace(index, counters={**index.counters, **totals})
