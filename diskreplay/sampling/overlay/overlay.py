"""The public `Overlay`. It checks the user's arguments, and leaves the work to `OverlayValues`."""

import multiprocessing.context
import multiprocessing.reduction
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from diskreplay._runtime.locks import at_safe_point
from diskreplay._util import validation
from diskreplay.errors import UsageError, reporting
from diskreplay.sampling.overlay import places
from diskreplay.sampling.overlay.file import OverlayFile
from diskreplay.sampling.overlay.values import OverlayValues
from diskreplay.storage.locations import Location, backend_for, is_url
from diskreplay.store.store import Store, handle_of


class _PickledOverlay(NamedTuple):
    """What a copy needs. A process that is being spawned gets the open file, as `passed_file`."""

    store: Store
    folder: str
    path: str
    file_id: str
    passed_file: Any


class Overlay:
    """Values by step id that a learner writes back, such as latent states, kept in a file.

    `Sampler(..., overlay=overlay)` reads each of its names like a column. A step that was never
    updated has the stored column's value, or zeros. The table and other runs see no change.

    The file follows the steps that are live or that a tag holds. After a kill or a power loss, each
    row is a value that was once written for that step, or the default. A copy, made by a fork or by
    pickle, sees all updates and cannot make any.

    Args:
        store: The table. It may be open only to read.
        name: With a name, the values come back on the next open, and only one live run can use
            them. Without one, nothing is left behind.
        path: A folder for the file, instead of the store's own. A store on S3 needs one.
    """

    def __init__(self, store: Store, name: str | None = None, path: Location | None = None) -> None:
        handle = handle_of(store)
        if is_url(path):
            raise UsageError(
                f"path must be a folder, where a file can change in place, got {path}."
            )
        self._store = store
        self._values = OverlayValues.open(
            handle,
            None if name is None else validation.label("name", name),
            None if path is None else backend_for(path).location,
        )

    def update(self, ids: Any, values: Mapping[str, Any]) -> None:
        """Set the values of steps, such as `update(batch["step_ids"], {"deter": deter})`.

        `ids` has any shape, and each array, list or tensor in `values` begins with that shape.
        Dicts may be nested. An id of -1, or of a step that is gone, is skipped, and the last of a
        repeated id wins. A step that another handle has added is refused until this one sees it. A
        call that is refused changes nothing.

        The first update of a name fixes its dtype and shape, unless the table has that column.
        Later values are cast as in `add`. Batches have a name from its first update on, which may
        be of no steps: `update([], {"deter": np.zeros((0, 8192), np.float32)})`.
        """
        self._values.update(ids, values)

    def flush(self) -> None:
        """Flush the store, and then a named overlay's values. On return both survive a power loss.

        It may be called from a signal handler, whatever call that interrupts.
        """
        values = self._values
        values.require_open()
        values.handle.flush_if_writing()
        values.flush()
        if not values.handle.is_in_a_call():
            values.free_if_due()

    def close(self) -> None:
        """Flush a named overlay, and end this one. The store stays open; closing it closes this."""
        values = self._values
        if values.file.is_closed:
            return
        if values.path is not None:
            values.handle.flush_if_writing()
        if values.handle.is_in_a_call():  # A signal handler has interrupted another call.
            values.flush()
            at_safe_point(self.close)
        else:
            values.finish()
            values.handle.read_lock.run(values.close)

    def __enter__(self) -> Self:
        self._values.require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        name = self._values.file.header.name
        return f"<diskreplay.Overlay {f'{name!r} ' if name else ''}of {self._store.path!r}>"

    def __getstate__(self) -> _PickledOverlay:
        values, file = self._values, self._values.file
        values.require_open()
        is_spawning = multiprocessing.context.get_spawning_popen() is not None
        passed_file = multiprocessing.reduction.DupFd(file.descriptor) if is_spawning else None
        path = values.path or f"/proc/{os.getpid()}/fd/{file.descriptor}"
        return _PickledOverlay(self._store, values.folder, path, file.header.id, passed_file)

    def __setstate__(self, state: _PickledOverlay) -> None:
        store, folder, path, file_id, passed_file = state
        remedy = "Keep the original open, or give the overlay a name and a path that all can reach."
        with reporting(f"Opening a copy of an overlay at {path} failed", remedy):
            if passed_file is None:
                file = places.open_to_read(path)
            else:
                file = OverlayFile(passed_file.detach(), path)
        if file.header.id != file_id:
            raise UsageError(f"{path} is no longer the overlay that was pickled. {remedy}")
        self._store = store
        self._values = OverlayValues(handle_of(store), file, folder, None)


def values_of(overlay: Overlay) -> OverlayValues:
    """Return what is behind an overlay."""
    return overlay._values  # noqa: SLF001


def checked_overlay(overlay: Overlay | None, store: Store) -> Overlay | None:
    """Return the `overlay` argument of a sampler of `store`, or raise if it does not suit."""
    if overlay is None:
        return None
    validation.instance("overlay", overlay, Overlay, "an Overlay")
    values, handle = values_of(overlay), handle_of(store)
    values.require_open()
    # Updates and draws must share a lock, and the overlay must know which steps samplers can see.
    if values.handle.reader is not handle.reader:
        raise UsageError(
            f"The overlay belongs to a handle on table {values.handle.name!r} of "
            f"{values.handle.location}, and the sampler to another, on table {handle.name!r} of "
            f"{handle.location}. Pass the same store to both."
        )
    return overlay
