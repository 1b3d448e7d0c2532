"""What the commit of a sealed batch does to the index."""

from dataclasses import replace

from diskreplay.segment.schema import with_schema
from diskreplay.segment.schema_changes import generation_of
from diskreplay.storage import ancestry, step_count
from diskreplay.storage.commit import CommitConflict, refuse_below_horizon
from diskreplay.storage.index import Index
from diskreplay.write.pending import PendingCommit


def with_tables(batch: PendingCommit, index: Index) -> Index:
    """`index` with the tables that the batch makes. Raises `CommitConflict` if it needs a
    rebase."""
    for table, buffer in batch.buffers.items():
        state, (generation, like, _) = index.table(table), batch.targets[table]
        if generation is not None and (
            generation_of(index, table) != generation
            or (state.deleted and state.deleted.contains(buffer.records["episode_id"]).any())
        ):
            raise CommitConflict
        records = buffer.records
        if state.schema is None or generation is None:
            state = replace(
                state,
                capacity=state.capacity if state.exists else like.capacity,
                next_step_id=max(
                    state.next_step_id, int((records["first_id"] + records["length"]).max())
                ),
                next_episode_id=max(state.next_episode_id, int(records["episode_id"].max()) + 1),
            )
            index = with_schema(index.with_table(table, state), table, buffer.schema)
    return index


def with_batch(batch: PendingCommit, index: Index) -> Index:
    """The change itself, once the segments are written."""
    index = with_tables(batch, index)
    refuse_below_horizon(index, (entry.file.name for entry in batch.written.values()))
    for table, entry in batch.written.items():
        state, records = index.table(table).with_segment(entry), batch.buffers[table].records
        stop = int(((records["first_id"] + records["length"]) * (records["length"] > 0)).max())
        stored = ancestry.with_stored(state.reservations, stop)
        index = index.with_table(table, replace(state, reservations=stored))
        index = step_count.with_added(index, table, entry.steps)
    return replace(with_counts(index, batch), batches=index.batches + 1)


def with_counts(index: Index, batch: PendingCommit) -> Index:
    """`index` with what the batch adds to counters."""
    counted = {name: index.counters.get(name, 0) + more for name, more in batch.counts.items()}
    return replace(index, counters={**index.counters, **counted})


def set_aside_messages(batch: PendingCommit, location: str) -> list[str]:
    """Tells the user where each table's steps are that did not go where they were added."""
    return [
        f"{batch.buffers[table].steps.count:,} steps were not flushed yet when {target.cause}, and "
        f"no longer fit there. They are stored in table {table!r} of {location}: read them with "
        "store.table(name), and add them again as they should be."
        for table, target in batch.targets.items()
        if target.cause and batch.buffers[table].steps.count
    ]
