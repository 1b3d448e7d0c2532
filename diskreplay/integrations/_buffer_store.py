"""The store behind a training library's replay buffer.

Until its first add a buffer only looks: at the steps that it was loaded with, or else at its path.
That add joins the table's run, or is refused, and takes the table back to loaded steps.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import FrameType
from typing import Any, ClassVar, NoReturn

from diskreplay._runtime.temporary_folders import TemporaryFolder
from diskreplay.errors import OtherRunError, SetAsideError, StoreNotFoundError
from diskreplay.integrations import _action_scale, _notes
from diskreplay.integrations._action_scale import NORMALIZED, ActionScale
from diskreplay.integrations._buffer_place import Place
from diskreplay.integrations._going_back import Saved, branch, go_back
from diskreplay.integrations._joining import Joining, is_filled_by_buffer, refuse_filled
from diskreplay.storage import restoring, training_runs
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log
from diskreplay.store.frozen import FrozenStore
from diskreplay.store.live_buffers import Membership, flush_members_at
from diskreplay.store.store import DEFAULT_TABLE, Store, handle_of


@dataclass
class Model:
    """What a buffer knows of the model that it serves.

    `reference` gives the model, for as long as it has this buffer. Its checkpoints hold `note`.
    """

    reference: Callable[[], Any]
    note: _notes.Note


class BufferStore:
    """The base class of the buffers for SB3 and RLlib: which store they use, and when they add."""

    # The cached properties that go with `store`.
    _DERIVED: ClassVar[tuple[str, ...]] = ("store", "_log", "_scale")

    _place: Place
    # The steps that it was loaded with, until its first add.
    _saved: Saved | None = None
    _folder: TemporaryFolder | None = None
    # The id of the run that it has joined, and the last version that was seen to have that run.
    _run_id: str | None = None
    _checked_index: Index | None = None
    _is_writing = False

    @cached_property
    def store(self) -> Store:
        """Its table, opened at the first use. A loaded buffer's is the saved one until an add."""
        if self._saved is not None:
            return self._saved.open()
        if self._place.location is not None:
            flush_members_at(location := self._locate())
            self._refuse_lost_steps(location)
            return self._place.open(location)
        return self._open_temporary()

    def flush(self) -> None:
        """On return, all that was added survives a power loss."""
        if "store" in vars(self):
            self.store.flush()

    def close(self) -> None:
        """Flush, close the store, and let other runs have it. The next use opens it again."""
        if "store" in vars(self):
            self.store.close()
        self._forget_store()

    # What each library's buffer tells.

    def _model(self) -> Model | None:
        raise NotImplementedError

    def _model_actions(self) -> tuple[Any, bool | None]:
        """The action space, and whether the model normalizes it. Each is None if unknown."""
        raise NotImplementedError

    def _must_repeat(self) -> bool:
        """Whether it may have a seed, and has several environments that take turns."""
        raise NotImplementedError

    def _step_capacity(self) -> int:
        """How many steps it is to keep."""
        raise NotImplementedError

    def _joining(self, store: Store) -> Joining:
        """The terms on which it joins the table's run."""
        raise NotImplementedError

    def _locate(self) -> str:
        """The store's path: where the model's checkpoint says that its steps went, if they did."""
        location, model = self._place.location or "", self._model()
        if model is None:
            return location
        note = model.note
        if "location" not in note and not note["folder"]:
            return location
        # The working directory's comes first, for a project that was moved or copied.
        for base in (location, note.get("location", location)):
            index = self._place.index_at(candidate := base + note["folder"])
            if index is not None and _notes.is_among(note["lineages"], index, self._place.table):
                return str(candidate)
        return location + str(note["folder"]) if "location" in note else location

    # What they call.

    def _stored_steps(self) -> int:
        """How many the table holds. Asking makes no store."""
        if "store" not in vars(self) and self._saved is None and self._place.location is not None:
            location = self._locate()
            if self._place.index_at(location) is None:
                self._refuse_lost_steps(location)
                return 0
        count = len(self.store)
        if self._is_writing:
            self._require_run()
        return count

    def _delete_steps(self) -> None:
        """Empty the table. The steps until now stay under the tag "before-restore"."""
        saved = self._saved
        self._before_add()
        handle = handle_of(self.store)
        if not len(ids := self.store.episodes()["id"]):
            return
        # If it has just gone back, the tag already has all that the table held.
        mark = restoring.mark(handle.index, handle.name)
        if saved is None or mark == restoring.mark(saved.index, handle.name):
            self.store.flush()
            handle.writer().writer.commit(partial(restoring.with_undo_tag, tables=[handle.name]))
        self.store.delete_episodes(ids)

    def _lineages(self) -> list[str]:
        return [] if (model := self._model()) is None else list(model.note["lineages"])

    def _before_add(self) -> None:
        if not self._is_writing:
            self._begin_writing()
        self._require_run()

    def _require_run(self) -> None:
        """Raise if another run has the table. Call it after a draw, which may have refreshed."""
        if (index := self._log.index) is self._checked_index:
            return
        if self._is_writing:
            if _is_superseded(self._place.table, self._run_id, index):
                self._refuse_superseded()
        elif self._is_other_models(index):
            refuse_filled(self.store.path, self._place.table)
        self._checked_index = index

    @cached_property
    def _log(self) -> Log:
        return handle_of(self.store).log

    @cached_property
    def _scale(self) -> ActionScale | None:
        space, normalizes = self._model_actions()
        if normalizes is None:
            return None
        resumes = self._model() is None or self._may_go_on(self._log.index)
        return _action_scale.conversion(self.store, space, normalizes=normalizes, resumes=resumes)

    def _save(self) -> Saved:
        if self._saved is not None:
            return self._saved
        frozen = FrozenStore(self.store, self._folder, self._place.table)
        self._require_run()
        return Saved(None if self._folder else self.store.path, frozen, self._place.table)

    def _forget_store(self) -> None:
        for name in self._DERIVED:
            vars(self).pop(name, None)
        self._is_writing, self._checked_index = False, None

    def _begin_writing(self) -> None:
        """Join the table's run, and take the table back to loaded steps. A refusal changes none."""
        model = self._model()  # First, since a loaded buffer takes over its model's place.
        saved, place, first_attrs = self._saved, self._place, self._first_attrs()
        if saved is None:
            self._join(store := self.store, None, first_attrs)
        else:
            self._folder = None
            if place.location is None:
                options = {**place.open_options, "table": saved.table}
                self._place = place = replace(place, open_options=options)
                self._folder = TemporaryFolder()
            location = self._folder.path if self._folder else self._locate()
            saved = branch(saved, place, location)
            store = self._open_temporary() if self._folder else place.open(location)
            try:
                self._join(store, saved, first_attrs)
            except BaseException:
                store.close()
                raise
        self._saved = None
        self._forget_store()
        self.store, self._is_writing = store, True
        # Otherwise the clock would decide the order of the steps, and so a seed's batches.
        handle_of(store).set_repeatable(self._must_repeat())
        if model is not None and place.location is not None:
            self._note_location(model.note)

    def _first_attrs(self) -> dict[str, Any]:
        """For a table that has none of these yet."""
        normalizes, scale = self._model_actions()[1], self._scale
        if normalizes is None:
            return {}
        return {NORMALIZED: normalizes if scale is None else scale.is_table_normalized}

    def _join(self, store: Store, saved: Saved | None, first_attrs: dict[str, Any]) -> None:
        handle, model, terms = handle_of(store), self._model(), self._joining(store)
        if self._folder is not None:  # No other run knows of it.
            store.resize(terms.capacity)
            store.update_attrs(first_attrs | store.attrs)
            self._run_id = None
            return
        membership = Membership(handle, partial(_is_busy, model), may_replace=model is not None)
        run_id, cuts = terms.join(membership, handle, saved, self._run_id, first_attrs)
        membership.leave_when_dropped(self)
        is_superseded = partial(_is_superseded, handle.name, run_id)
        handle.fence(is_superseded)
        self._run_id = run_id

        def check(index: Index) -> None:
            if is_superseded(index):
                raise _superseded_error(store, "Nothing was changed.")

        if saved is not None and cuts:
            go_back(handle, saved, check)
        terms.set_capacity(handle)
        membership.refresh_other_buffers()

    def _note_location(self, note: _notes.Note) -> None:
        location, base = self.store.path, self._place.location or ""
        if "location" not in note or location != note["location"] + note["folder"]:
            note["location"], note["folder"] = base, location.removeprefix(base)
        note["lineages"] = [_notes.lineage_of(self._log.index, self._place.table)]

    def _open_temporary(self) -> Store:
        self._folder = self._folder or TemporaryFolder()
        return self._place.open_temporary(self._folder, self)

    def _may_go_on(self, index: Index) -> bool:
        is_own = self._saved is not None or self._folder is not None
        return is_own or self._joining(self.store).may_go_on(index, self._place.table)

    def _is_other_models(self, index: Index) -> bool:
        """Whether it serves a model that has no right to the table's steps."""
        is_filled = is_filled_by_buffer(index, self._place.table)
        return is_filled and self._model() is not None and not self._may_go_on(index)

    def _refuse_superseded(self) -> NoReturn:
        where_steps_are = "All that it has added is stored."
        try:
            self.store.flush()
        except SetAsideError as error:
            where_steps_are = str(error)
        raise _superseded_error(self.store, where_steps_are)

    def _refuse_lost_steps(self, location: str) -> None:
        """Raise if the model has added steps before, and `location` has never seen any."""
        model, place = self._model(), self._place
        is_noted = model is not None and "location" in model.note
        if not is_noted and _notes.UNNOTED not in self._lineages():
            return
        index = place.index_at(location)
        if index and (training_runs.run_of(index, place.table) or index.table(place.table).schema):
            return
        if is_noted:
            start_empty = "To start empty, give the buffer a new path."
        elif index is not None and index.table(place.table).exists:
            return
        else:
            # Its checkpoint does not tell which path it had, so a new one shows no intent.
            table = "" if place.table == DEFAULT_TABLE else f", table={place.table!r}"
            start_empty = (
                f"To start empty, first make the table: diskreplay.open({location!r}, 'a'{table}, "
                f"capacity={self._step_capacity()}).close()"
            )
        if place.is_relative:
            raise StoreNotFoundError(
                f"This run has taken steps before, but its relative path {place.path!r} leads to "
                f"{location}, which has none. Run it from its first working directory, or give "
                f"the buffer an absolute path. {start_empty}"
            )
        raise StoreNotFoundError(
            f"This run has taken steps before, but {location} has none. Nothing was changed. "
            "Put its store back there, or give the buffer the path that the store has now, or "
            f"load a saved buffer. {start_empty}"
        )


def calling(kind: type) -> Any:
    """The nearest object of that kind whose method has led here, or None.

    Neither SB3 nor RLlib tells a buffer which model it is for. The caller may be a callback that
    merely looks at some other buffer, so a buffer serves the model only if that has it, or is
    making its first one.
    """
    callers = _objects_in_calls(inspect.currentframe())
    return next((caller for caller in callers if isinstance(caller, kind)), None)


def _objects_in_calls(frame: FrameType | None) -> Iterator[Any]:
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def _is_busy(model: Model | None) -> bool:
    """Whether the model is training right now: in another thread, or around a callback.

    Without a model, nothing tells that a buffer's work is over.
    """
    if model is None:
        return True
    if (owner := model.reference()) is None:
        return False
    frames = sys._current_frames().values()  # noqa: SLF001
    return any(caller is owner for frame in frames for caller in _objects_in_calls(frame))


def _is_superseded(table: str, run_id: str | None, index: Index) -> bool:
    run = training_runs.run_of(index, table)
    return run_id is not None and run is not None and run.id != run_id


def _superseded_error(store: Store, outcome: str) -> OtherRunError:
    handle = handle_of(store)
    if (undo_tag := restoring.undo_tag_of(handle.index, [handle.name])) in handle.index.tags:
        outcome += (
            " If the other run went back to a saved buffer, the later steps are under the tag "
            f"{undo_tag!r}, and `diskreplay restore {store.path} {undo_tag}` brings them back."
        )
    return OtherRunError(
        f"Another run has taken over table {handle.name!r} of {store.path}, so this one "
        "can neither add to it nor train on it. Give each run a path of its own, or give both "
        f"buffers shared=True. {outcome}"
    )
