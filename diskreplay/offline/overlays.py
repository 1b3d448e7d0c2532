"""Describes the named overlays under a store."""

import contextlib
from typing import Any

from diskreplay.errors import reporting
from diskreplay.sampling.overlay import places
from diskreplay.segment.paths import shown_path
from diskreplay.store.store import Store, handle_of


def saved_overlays(store: Store) -> list[dict[str, Any]]:
    """Return the `name`, the `table`, the `columns` and the `disk_bytes` of a table's overlays."""
    handle, overlays = handle_of(store), []
    handle.require_open()
    with reporting(f"Reading the overlays in {store.path} failed", "Try again."):
        for path in places.paths_in_store(handle.backend, handle.name):
            with contextlib.closing(places.open_to_read(path)) as file:
                columns = [
                    shown_path(placed.column.keys) for placed in file.header.columns.values()
                ]
                overlays.append(
                    {
                        "name": file.header.name,
                        "table": handle.name,
                        "columns": columns,
                        "disk_bytes": file.disk_bytes,
                    }
                )
    return overlays
