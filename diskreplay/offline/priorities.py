"""Reads the priorities that named samplers have saved under a store."""

from collections.abc import Iterator

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import reporting
from diskreplay.kernels.blockwise import spread_in_blocks
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling.priorities.save_folder import SaveFolder
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot
from diskreplay.storage import names
from diskreplay.store.store import Store, handle_of

_IDS_AT_ONCE = 1 << 18


def saved_priorities(store: Store) -> dict[str, dict[str, Array]]:
    """For each run with priorities saved under the store: live steps' `ids` and `priorities`."""
    found = {}
    for saved in _runs(store):
        nothing = (NO_INDEXES, NO_INDEXES, np.zeros(0))
        blocks = zip(nothing, *_live_blocks(store, saved), strict=True)
        positions, ids, values = map(np.concatenate, blocks)
        order = positions.argsort(kind="stable")
        found[saved.name] = {"ids": ids[order], "priorities": values[order]}
    return found


def live_priorities(store: Store) -> Iterator[tuple[str, Array]]:
    """Each run's name and its live steps' priorities, in any order, at 8 bytes of memory a step."""
    for saved in _runs(store):
        kept = 0
        for _, _, values in _live_blocks(store, saved):
            saved.values[kept : kept + len(values)] = values
            kept += len(values)
        yield saved.name, saved.values[:kept]


def _runs(store: Store) -> Iterator[PrioritySnapshot]:
    handle = handle_of(store)
    handle.require_open()
    backend, table = handle.backend, names.folder_for(handle.name)
    with reporting(f"Reading the priorities in {store.path} failed", "Try again."):
        for run in sorted(backend.list(names.PRIORITIES)):
            _, saved = SaveFolder(backend, f"{names.PRIORITIES}/{run}/{table}").load()
            if saved is not None:
                yield saved


def _live_blocks(store: Store, saved: PrioritySnapshot) -> Iterator[tuple[Array, Array, Array]]:
    """The live ones among the saved steps: their positions in the table, ids and priorities."""
    done = 0
    for ids in spread_in_blocks(saved.first_ids, saved.lengths, 1, _IDS_AT_ONCE):
        values = saved.values[done : done + len(ids)]
        yield handle_of(store).read(_live, ids, values, saved.highest)
        done += len(ids)


def _live(
    steps: LiveSteps, ids: Array, values: Array, highest: float
) -> tuple[Array, Array, Array]:
    positions = steps.id_map.find(ids)
    is_live = steps.are_live(positions)
    positions, ids, values = positions[is_live], ids[is_live], values[is_live]
    # NaN marks a step that still has the priority that it was added with.
    if (is_unchanged := np.isnan(values)).any():
        if (path := steps.schema.priorities) is None:
            values[is_unchanged] = highest
        else:
            addresses = steps.addresses(*steps.at_positions(positions[is_unchanged]))
            values[is_unchanged] = steps.scan([path], addresses)[0].reshape(-1)
    return positions, ids, values
