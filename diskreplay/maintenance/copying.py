"""`diskreplay.copy`."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import validation
from diskreplay.errors import CorruptionError, GoneError, UnknownError, UsageError, reporting
from diskreplay.maintenance import rewrite_segments
from diskreplay.maintenance.dead_data import Inspector
from diskreplay.read.column_selection import column_names
from diskreplay.read.live_steps import LiveSteps
from diskreplay.sampling.priorities import delta
from diskreplay.sampling.priorities.delta import Delta
from diskreplay.sampling.priorities.delta_file import SaveHeader
from diskreplay.sampling.priorities.save_folder import SaveFolder
from diskreplay.segment.frames.options import Codecs, checked_codecs
from diskreplay.segment.paths import leaves
from diskreplay.segment.schema import Schema, with_schema
from diskreplay.storage import features, labels, log, names, state_tags, step_count
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import Committer, commit_cleanup, refuse_below_horizon
from diskreplay.storage.index import (
    COPIED,
    COPYING,
    REPAIRED,
    Index,
    LabelFile,
    Page,
    TableState,
    table_of,
)
from diskreplay.storage.locations import Location, StorageOptions, backend_for, is_url
from diskreplay.storage.log import Log
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, ENVIRONMENT, Store, handle_of

# The attributes that tell what happened to the source, and not what it holds.
_HISTORY = ("deleted/", "imported/", "restored/", REPAIRED, COPYING)
_SPACES = {"obs": "observation_space", "actions": "action_space"}


def copy(
    source: Location,
    target: Location,
    *,
    episodes: Any = None,
    columns: Iterable[str] | None = None,
    version: int | str | None = None,
    codecs: Codecs | None = None,
    table: str | None = None,
    progress: Callable[[int], object] | None = None,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Write a new store with the live steps of another, in one commit and with the same ids.

    Meta, attrs, the environment and saved priorities come along, and tags do not. Returns the
    `version` that was copied, and the `steps` and `episodes` of each of the `tables`.

    Args:
        source: A store. Its writers may go on.
        target: A new or empty folder, or a URL.
        episodes: Copy only the episodes with these ids.
        columns: Copy only these, or parts of them such as "obs/state". `terminateds` always comes.
        version: A tag or a number. By default it is the newest.
        codecs: Other codecs for some columns, as in `open`; None is lossless. Frames whose codec
            stays keep their bytes.
        table: Copy only this table. Without it all are copied, and the three choices above are
            for the table "default".
        progress: Called with the number of steps that were just written.
        storage_options: As in `open`, for those of the two that are URLs.
    """
    ids = None if episodes is None else np.unique(validation.id_array("episodes", episodes))
    choice = rewrite_segments.Choice(ids, column_names(columns), checked_codecs(codecs))
    options = [storage_options if is_url(each) else None for each in (source, target)]
    backend = backend_for(target, options[1] if any(options) else storage_options)
    counter = _Progress(progress or (lambda _: None))

    def attempt(version: int | str | None) -> dict[str, Any]:
        chosen = DEFAULT_TABLE if table is None else table
        with open_store(
            source, table=chosen, version=version, cache=0, storage_options=options[0]
        ) as root:
            counter.begin_again()
            return _copy(root, backend, table, choice, counter.advance)

    try:
        return attempt(version)
    except GoneError:
        if version is not None:
            raise
    # Only now, since a tag changes the source, which a copy otherwise only reads.
    with _newest_held(backend_for(source, options[0])) as tag:
        return attempt(tag)


def _copy(
    root: Store,
    backend: Backend,
    table: str | None,
    choice: rewrite_segments.Choice,
    progress: Callable[[int], object],
) -> dict[str, Any]:
    chosen, index = handle_of(root).name, handle_of(root).index
    place = Path(backend.location)
    if place.is_relative_to(root.path) and place.parent != Path(root.path, names.TRIALS):
        raise UsageError(f"The copy {backend.location} lies within its source. Put it elsewhere.")
    if chosen not in root.tables and (table is not None or choice.is_made):
        raise UnknownError(
            f"{root.path} has no table {chosen!r}. Name one of {validation.listed(root.tables)}."
        )
    parts = [
        _Table(root.table(name), choice if name == chosen else rewrite_segments.EVERYTHING)
        for name in (root.tables if table is None else [table])
    ]
    if root.version != index.version:  # A handle moves on if files are gone at its first read.
        raise _collected(root.path)
    with (
        reporting(f"Copying to {backend.location} failed", "It holds no step. Try again."),
        _new_store(backend, index.store_id) as new,
    ):
        _fill(new, index, parts, progress)
    return {"version": root.version, "tables": {each.name: each.counts for each in parts}}


class _Progress:
    """Reports each step once, even if the copy has to begin again."""

    def __init__(self, report: Callable[[int], object]) -> None:
        self._report, self._written, self._reported = report, 0, 0

    def begin_again(self) -> None:
        self._written = 0

    def advance(self, steps: int) -> None:
        self._written += steps
        if self._written > self._reported:
            self._report(self._written - self._reported)
            self._reported = self._written


@contextlib.contextmanager
def _newest_held(source: Backend) -> Iterator[str | None]:
    """A tag that keeps the newest version's files meanwhile; None if the source is read-only."""
    tag, committer = state_tags.new_name(), Committer(Log(source, log.load_newest(source)))
    try:
        committer.commit(lambda index: index.with_tag(tag, ()))
    except OSError:
        is_tagged = False
    else:
        is_tagged = True
    try:
        yield tag if is_tagged else None
    finally:
        if is_tagged:
            commit_cleanup(
                source, lambda index: index.without_tags([tag]), f"The tag {tag!r} of a copy"
            )


def _collected(location: str) -> GoneError:
    return GoneError(
        f"A writer of {location} collected files of this version before they were copied. Tag "
        "the store, and copy that version."
    )


class _Table:
    """One table of the source. Making it checks the choice."""

    def __init__(self, store: Store, choice: rewrite_segments.Choice) -> None:
        self._handle, self._choice = handle_of(store), choice
        self.name, self._index = self._handle.name, self._handle.index
        if choice.is_made:
            self._handle.refuse_items()
        self._old = self._handle.schema
        self._new = self._old and rewrite_segments.schema_for(self._old, choice)
        self.counts, self._labels = self._handle.read(self._survey)

    def written(self, draft: Index, backend: Backend, progress: Callable[[int], object]) -> Index:
        """`draft` with this table, whose files are now in `backend`."""
        old = self._index.table(self.name)
        empty = TableState(
            capacity=old.capacity,
            next_step_id=old.next_step_id,
            next_episode_id=old.next_episode_id,
            # No writer of the source will flush into the copy.
            reservations=tuple(each._replace(stored=each.stop) for each in old.reservations),
        )
        draft = draft.with_table(self.name, empty)
        if step_count.is_counted(draft, self.name):
            draft = step_count.with_counting(
                draft, self.name
            )  # Writers that cannot count must stay out.
        if self._old is None or self._new is None:
            return draft
        draft = self._without_stale_spaces(with_schema(draft, self.name, self._new), self._new)
        source, entries = self._handle.session.backend, []
        try:
            for data, entry in rewrite_segments.segments(
                source,
                self._index,
                self.name,
                self._choice,
                self._new,
                draft,
                labels.combined(self._labels),
            ):
                entries.append(entry.renamed(names.new_segment(draft.version)))
                backend.write(entries[-1].file.name, data)
                progress(entry.steps)
        except CorruptionError as error:
            if error.file in log.load_newest(source).files():
                raise
            raise _collected(source.location) from error
        page = Page(tuple(entries))
        state = draft.table(self.name).with_pages([page], min(page.kept, old.live))
        for own in filter(None, self._labels):
            data = [labels.encode(draft, self.name, own)]
            backend.write(name := names.new_labels(draft.version), data)
            state = replace(state, labels=(*state.labels, LabelFile(name, len(data[0]))))
        needed = features.including(draft.read_features, [features.LABELS] * bool(state.labels))
        draft = replace(draft.with_table(self.name, state), read_features=needed)
        _copy_priorities(source, backend, draft, self.name)
        return draft

    def _survey(self, steps: LiveSteps) -> tuple[dict[str, int], list[labels.Labels]]:
        ids = self._choice.episodes
        rows = steps.live_episodes() if ids is None else steps.require_episodes(ids)
        first, stop = steps.bounds(rows)
        kept = set(steps.episode_ids(rows).tolist())
        # No entry is in two of them, so a repair need not know their order.
        own: list[labels.Labels] = []
        for layer in (each.labels for each in reversed(steps.labels.layers())):
            chosen = {n: layer[n] for n in kept & layer.keys()}
            shown = labels.without_replaced(chosen, labels.combined(own))
            own.insert(0, {n: entries for n, entries in shown.items() if entries})
        return {"steps": int((stop - first).sum()), "episodes": len(rows)}, own

    def _without_stale_spaces(self, draft: Index, new: Schema) -> Index:
        """A space no longer describes a column that has lost parts."""
        described, old = draft.attributes.get(ENVIRONMENT + self.name), self._old or new
        if not isinstance(described, dict):
            return draft
        stale = {
            s for n, s in _SPACES.items() if leaves(old.tree.get(n)) != leaves(new.tree.get(n))
        }
        kept = {key: value for key, value in described.items() if key not in stale}
        return draft.with_attribute(ENVIRONMENT + self.name, kept)


@contextlib.contextmanager
def _new_store(backend: Backend, store_id: str) -> Iterator[Log]:
    """An empty store, which nobody can open until it is filled. After an error it holds no file."""
    is_new = not is_url(backend.location) and not os.path.lexists(backend.location)
    log.create_if_absent(backend, store_id)
    new = Log(backend, log.load_newest(backend))
    if new.index.tables:
        raise UsageError(
            f"{backend.location} is a store already. Choose a new folder; or, to add to that store "
            "under new ids, use `diskreplay import`."
        )
    was_empty_store = COPYING not in new.index.attributes
    try:
        if was_empty_store:
            Committer(new).commit(lambda index: index.with_attribute(COPYING, True))
        _delete_files(backend, [names.PRIORITIES])
        yield new
    except BaseException:
        with contextlib.suppress(OSError):  # What stays, a collection removes.
            if not new.refresh().tables:
                _delete_files(backend, [names.SEGMENTS, names.LABELS, names.PRIORITIES])
                if is_new:
                    shutil.rmtree(backend.location)
                elif was_empty_store:
                    Committer(new).commit(_unmarked)
        raise


def _unmarked(index: Index) -> Index:
    attributes = {name: value for name, value in index.attributes.items() if name != COPYING}
    return replace(index, attributes=attributes)


def _fill(new: Log, old: Index, tables: list[_Table], progress: Callable[[int], object]) -> None:
    left_out = old.tables.keys() - {each.name for each in tables}
    attributes = {
        name: value
        for name, value in old.attributes.items()
        if table_of(name) not in left_out and not name.startswith(_HISTORY)
    }
    counters = {name: n for name, n in old.counters.items() if table_of(name) not in left_out}
    draft = replace(new.index, attributes=attributes, counters=counters, batches=1)
    draft = draft.with_attribute(COPIED, names.unique())
    for each in tables:
        draft = each.written(draft, new.backend, progress)

    def change(index: Index) -> Index:
        if index.id != draft.id:
            raise UsageError(f"Another process has meanwhile changed {new.backend.location}.")
        refuse_below_horizon(index, draft.files())
        return draft

    Committer(new).commit(change)


def _copy_priorities(source: Backend, target: Backend, draft: Index, table: str) -> None:
    """Only those of the steps that `draft` has."""
    inspector = Inspector(target)
    for run in source.list(names.PRIORITIES):
        folder = f"{names.PRIORITIES}/{run}/{names.folder_for(table)}"
        if (saved := SaveFolder(source, folder).load()[1]) is not None:
            whole = delta.from_snapshot(saved)
            left_out = Delta(dropped=whole.added.without(inspector.live_steps(draft, table)))
            header = SaveHeader(
                1, names.unique(), names.unique(), saved.highest, draft.store_id, saved.name
            )
            SaveFolder(target, folder).write(1, header, delta.merged([whole, left_out]))


def _delete_files(backend: Backend, folders: Iterable[str]) -> None:
    for folder in folders:
        for name in backend.find(folder):
            backend.delete(name)
