"""What `set_state` shares in all buffers: checks of a state, and the commit that loads it."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from diskreplay._util import validation
from diskreplay.errors import UsageError
from diskreplay.rllib.rllib_store import RllibStore
from diskreplay.storage import ancestry, restoring
from diskreplay.storage.index import Index
from diskreplay.storage.log import load_version
from diskreplay.store.store import Store
from diskreplay.store.transaction import transaction
from diskreplay.write import writer_names


def replacing_tables(
    rllib_store: RllibStore, tables: Collection[str], counters: Mapping[str, int]
) -> AbstractContextManager[Store]:
    """Return a transaction whose commit replaces the content of `tables` by what was added to it.

    The commit also empties the tables named `<one of tables>/...`, and sets `counters`. It reads
    `counters` only then, so the caller may still fill them in inside the `with` block.

    The previous version gets the tag "before-restore". But if that version holds only an earlier
    loaded state, the tag stays where it is, on the last items that the user added.
    """
    refuse_other_adders = rllib_store.before_set_state()
    log = rllib_store.handle.log
    undo_tag = log.index.tags.get(restoring.UNDO_TAG)
    tagged_index = None if undo_tag is None else load_version(log.backend, restoring.UNDO_TAG)

    def empty_tables(index: Index) -> Index:
        refuse_other_adders(index)
        has_tag_moved = index.tags.get(restoring.UNDO_TAG) != undo_tag
        if tagged_index is None or has_tag_moved or _was_added_to_or_restored(index, tagged_index):
            index = restoring.with_undo_tag(index, index.tables)
        emptied = {
            name: state.emptied()
            for name, state in index.tables.items()
            if name.partition("/")[0] in tables
        }
        return replace(
            index, tables={**index.tables, **emptied}, counters={**index.counters, **counters}
        )

    return transaction(rllib_store.store, empty_tables)


def _was_added_to_or_restored(index: Index, older: Index) -> bool:
    """Return whether any table has had an add or a restore since the version `older`.

    `set_state` does not count as an add. It is recognized by its writer's name, a transaction's.
    """
    return any(
        restoring.mark(index, table) != restoring.mark(older, table)
        or not all(map(writer_names.is_draft, ancestry.writers_since(older, index, table)))
        for table in index.tables
    )


def required_entry(state: object, name: str) -> Any:
    """Return `state[name]`. Raises if the user passed something that has no such entry."""
    if not isinstance(state, Mapping) or name not in state:
        raise UsageError(f"A state needs {name!r}. Pass what get_state() of this class returned.")
    return state[name]


def required_count(state: object, name: str) -> int:
    """Return `state[name]`, which must be a whole number."""
    return validation.whole(f"state[{name!r}]", required_entry(state, name))


def refuse_other_capacity(state: Mapping[str, Any], capacity: int, content_size: int) -> None:
    """Raise unless the state was saved with this capacity, and its content fits into that.

    RLlib's own states do not give their capacity, so only their content is checked.
    """
    saved_capacity = required_count(state, "capacity") if "capacity" in state else capacity
    needed = max(saved_capacity, content_size)
    if needed != capacity:
        raise UsageError(
            f"This state needs a buffer of capacity {needed:,}, and this one has {capacity:,}. "
            "Nothing was changed."
        )
