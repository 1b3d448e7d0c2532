"""What a model's checkpoints note about its steps, by which a loaded model finds its own.

The steps that one model began, and that its checkpoints went on with, have one *lineage*. That is
a random name in the table's run, which stays when the store is moved or copied.

| Key | Value |
|---|---|
| `lineages` | Those that it may go on with. If it begins a table, that gets the last one. |
| `path`, `table` | As they were given |
| `location`, `folder` | Where that path led, and the folder within it that got the steps |
| `priorities` | The name that SB3's buffer saves its priorities under |
"""

from collections.abc import Collection
from typing import Any

from diskreplay.integrations._buffer_place import Place
from diskreplay.storage import names, training_runs
from diskreplay.storage.index import Index

Note = dict[str, Any]

# Versions 1.0 and 1.1 noted nothing, so any of their checkpoints may go on with any such table.
UNNOTED = "unnoted"


def note_for(place: Place, earlier: Note | None, *, has_taken_steps: bool) -> Note:
    """A model's note, given the one in the checkpoint that it was loaded from, if any.

    Two models from one untrained checkpoint are two runs, so each gets a lineage of its own. A
    trained one branches at a new path, so that it can start there again after a kill.
    """
    given = {"path": place.path, "table": place.table}
    if earlier is None:
        earlier = {"lineages": [UNNOTED] if has_taken_steps else [], **given}
    note = {"folder": "", **earlier, **given}
    if any(earlier[name] != value for name, value in given.items()):
        note.pop("location", None)
    is_moved = "location" in earlier and "location" not in note
    new = branch_of(earlier["lineages"][-1]) if has_taken_steps and is_moved else names.unique()
    return note | {"lineages": [*earlier["lineages"], new]}


def branch_of(lineage: str) -> str:
    """A new lineage, which the checkpoints of this one may go on with, but not other branches'."""
    return f"{lineage}>{names.unique()}"


def descends(lineage: str, ancestor: str) -> bool:
    """Whether it is that lineage, or a branch of it at any depth."""
    return f"{lineage}>".startswith(f"{ancestor}>")


def lineage_of(index: Index, table: str) -> str | None:
    """None for a table that has neither steps nor a run."""
    run = training_runs.run_of(index, table)
    if run is not None and run.lineage is not None:
        return run.lineage
    return f"{UNNOTED}/{index.store_id}" if index.table(table).live else None


def is_among(lineages: Collection[str], index: Index, table: str) -> bool:
    """Whether a model with these lineages may take the table's steps for its own."""
    lineage = lineage_of(index, table)
    if lineage is None:
        return False
    return lineage.partition("/")[0] in lineages or any(descends(lineage, n) for n in lineages)
