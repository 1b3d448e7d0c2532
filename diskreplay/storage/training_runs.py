"""Records in the index which training run's replay buffer fills a table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from diskreplay.storage import fields
from diskreplay.storage.index import COPIED, Index

# The record is the attribute `run/<table>`. It describes the present, so a restore leaves it alone.
KIND = "run"


class RunMember(NamedTuple):
    """A handle that adds steps for a training run.

    Attributes:
        process: The name of its process, as `_runtime/processes.py` makes it.
        path_digest: A digest of the path under which it opened the store.
        version: The version at which it joined the run.
    """

    process: str
    path_digest: str
    version: int


class TrainingRun(NamedTuple):
    """The training run that fills a table, or several runs that all said `shared=True`.

    Attributes:
        id: A random id. A run that takes the table over sets a new id, by which the earlier members
            learn that they must stop.
        is_shared: Whether it said `shared=True`.
        members: The handles that add for the run, by their keys in `Index.writers`. A member that
            is killed stays listed, but blocks nobody.
        trial: Under Ray Tune, the trial that this run is.
        capacity: The capacity that the run gave the table.
        source_id: The id of the store whose saved steps the run began with.
        sweep: Under Ray Tune, the sweep that the trial belongs to.
        lineage: An id that stays the same when the run is resumed. Its model's checkpoints name it.
    """

    id: str
    is_shared: bool
    members: Mapping[str, RunMember]
    trial: str | None = None
    capacity: int | None = None
    source_id: str | None = None
    sweep: str | None = None
    lineage: str | None = None


def run_of(index: Index, table: str) -> TrainingRun | None:
    """Return the table's run; None if no buffer has added to it, or the record is unreadable."""
    note: Any = index.attributes.get(f"{KIND}/{table}")
    if note is None:
        return None
    try:
        members = {
            str(writer): RunMember(str(process), str(digest), int(version))
            for writer, (process, digest, version) in note["members"].items()
        }
        if note["copy"] != index.attributes.get(COPIED):
            members = {}  # This store is a copy, and the members add to the original.
        return TrainingRun(
            id=str(note["id"]),
            is_shared=bool(note["shared"]),
            members=members,
            trial=None if note["trial"] is None else str(note["trial"]),
            capacity=note["capacity"],
            source_id=note["source"],
            sweep=note["sweep"],
            lineage=None if note.get("lineage") is None else str(note["lineage"]),
        )
    except fields.MALFORMED:
        return None


def with_run(index: Index, table: str, run: TrainingRun) -> Index:
    """Return `index` with `run` as the table's run."""
    note = {
        "id": run.id,
        "shared": run.is_shared,
        "members": {writer: list(member) for writer, member in run.members.items()},
        "trial": run.trial,
        "capacity": run.capacity,
        "sweep": run.sweep,
        "lineage": run.lineage,
        "source": run.source_id,
        "copy": index.attributes.get(COPIED),
    }
    return index.with_attribute(f"{KIND}/{table}", note)


def without_member(index: Index, table: str, writer: str) -> Index:
    """Return `index` with this writer removed from the members of the table's run."""
    run = run_of(index, table)
    if run is None or writer not in run.members:
        return index
    members = {other: member for other, member in run.members.items() if other != writer}
    return with_run(index, table, run._replace(members=members))
