"""What the index notes about the training run whose replay buffer fills a table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from diskreplay.storage import fields
from diskreplay.storage.index import COPIED, Index

# The attribute is `run/<table>`. It tells of the present, so a restore leaves it alone.
KIND = "run"


class RunMember(NamedTuple):
    """A handle that adds for the run: its process, a digest of its path, and when it joined."""

    process: str
    path_digest: str
    version: int


class TrainingRun(NamedTuple):
    """One run, or several that said `shared=True`.

    Whoever takes the table over gives it a new `id`, by which the earlier members learn that they
    must stop. `members` go by their key in `Index.writers`. One that is killed stays listed, and
    holds nobody up. Under Tune it is a `trial` of a `sweep`. `capacity` is the one that it gave
    the table, and `source_id` that of the store whose saved steps it began with. `lineage` stays
    when a run is resumed, and the checkpoints of its model name it.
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
    """None if no buffer has added to the table, or if the note cannot be read."""
    note: Any = index.attributes.get(f"{KIND}/{table}")
    if note is None:
        return None
    try:
        members = {
            str(writer): RunMember(str(process), str(digest), int(version))
            for writer, (process, digest, version) in note["members"].items()
        }
        if note["copy"] != index.attributes.get(COPIED):
            members = {}  # They add to the store that this one was copied from.
        trial = None if note["trial"] is None else str(note["trial"])
        lineage = None if note.get("lineage") is None else str(note["lineage"])
        optional = trial, note["capacity"], note["source"], note["sweep"], lineage
        return TrainingRun(str(note["id"]), bool(note["shared"]), members, *optional)
    except (*fields.MALFORMED, AttributeError):
        return None


def with_run(index: Index, table: str, run: TrainingRun) -> Index:
    """`index` with this as the table's run."""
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
    """`index` after this handle has stopped adding."""
    if (run := run_of(index, table)) is None or writer not in run.members:
        return index
    members = {other: member for other, member in run.members.items() if other != writer}
    return with_run(index, table, run._replace(members=members))
