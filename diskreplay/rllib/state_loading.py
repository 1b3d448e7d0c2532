"""What loading a state is for all buffers: its checks, and one commit that replaces all."""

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


def replacing(
    home: RllibStore, tables: Collection[str], counters: Mapping[str, int]
) -> AbstractContextManager[Store]:
    """A transaction that replaces these tables and those under them, and sets `counters`.

    The version until then gets the tag "before-restore", unless it has only an earlier state.
    """
    check = home.before_replacing()
    log = home.store_reader.log
    undo_tag = log.index.tags.get(restoring.UNDO_TAG)
    undone = None if undo_tag is None else load_version(log.backend, restoring.UNDO_TAG)

    def change(index: Index) -> Index:
        check(index)
        is_same_tag = index.tags.get(restoring.UNDO_TAG) == undo_tag
        if undone is None or not is_same_tag or _has_own_items(index, undone):
            index = restoring.with_undo_tag(index, index.tables)
        old = {n: t.emptied() for n, t in index.tables.items() if n.partition("/")[0] in tables}
        return replace(
            index, tables={**index.tables, **old}, counters={**index.counters, **counters}
        )

    return transaction(home.store, change)


def _has_own_items(index: Index, old: Index) -> bool:
    """Whether an add or a restore has come since `old`. States come in drafts."""
    return any(
        restoring.mark(index, table) != restoring.mark(old, table)
        or not all(map(writer_names.is_draft, ancestry.writers_since(old, index, table)))
        for table in index.tables
    )


def entry(state: object, name: str) -> Any:
    """One entry of a state that a user passed."""
    if not isinstance(state, Mapping) or name not in state:
        raise UsageError(f"A state needs {name!r}. Pass what get_state() of this class returned.")
    return state[name]


def whole_entry(state: object, name: str) -> int:
    """One of the counters in a state."""
    return validation.whole(f"state[{name!r}]", entry(state, name))


def refuse_other_capacity(state: Mapping[str, Any], capacity: int, needed: int) -> None:
    """Raise unless a state, whose content needs that much, is for a buffer of this capacity."""
    saved = max(whole_entry(state, "capacity") if "capacity" in state else capacity, needed)
    if saved != capacity:
        raise UsageError(
            f"This state needs a buffer of capacity {saved:,}, and this one has {capacity:,}. "
            "Nothing was changed."
        )
