"""`diskreplay.copy`.

The target first becomes an empty store that is marked as an unfinished copy. Then the files of all
tables are written, and one commit lists them and removes the mark.
"""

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
from diskreplay.maintenance import overlays, rewrite_segments
from diskreplay.maintenance.dead_data import WasteInspector
from diskreplay.maintenance.rewrite_segments import EVERYTHING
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

# Prefixes of the attributes that tell what happened to the source, and not what it holds. They are
# not copied.
_HISTORY_ATTRIBUTES = ("deleted/", "imported/", "restored/", REPAIRED, COPYING)
# The key in the recorded environment that describes each column.
_SPACE_BY_COLUMN = {"obs": "observation_space", "actions": "action_space"}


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

    Meta, attrs, the environment, saved priorities and named overlays come along, and tags do not.
    Returns the `version` that was copied, and the `steps` and `episodes` of each of the `tables`.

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
    choice = rewrite_segments.CopyChoice(ids, column_names(columns), checked_codecs(codecs))
    source_options = storage_options if is_url(source) else None
    # If neither is a URL, the target gets the options, so that `backend_for` can refuse them.
    target_options = None if source_options and not is_url(target) else storage_options
    target_backend = backend_for(target, target_options)
    counter = _CopyProgress(progress or (lambda _: None))

    def attempt(version: int | str | None) -> dict[str, Any]:
        opened_table = DEFAULT_TABLE if table is None else table
        with open_store(
            source, table=opened_table, version=version, cache=0, storage_options=source_options
        ) as store:
            counter.begin_again()
            return _copy_opened(store, target_backend, table, choice, counter.advance)

    try:
        return attempt(version)
    except GoneError:
        if version is not None:
            raise
    # A writer's GC deleted files under us, so hold a version with a tag. We did not begin with
    # that, because a tag changes the source, which a copy otherwise only reads.
    with _temporary_tag(backend_for(source, source_options)) as tag:
        return attempt(tag)


def _copy_opened(
    source: Store,
    target: Backend,
    table: str | None,
    choice: rewrite_segments.CopyChoice,
    progress: Callable[[int], object],
) -> dict[str, Any]:
    """Copy `table`, or all tables if it is None. `choice` is for the table that `source` is on."""
    handle = handle_of(source)
    index = handle.index
    target_path = Path(target.location)
    # The stores of a Tune sweep's further trials are the only ones that belong inside another.
    is_trial = target_path.parent == Path(source.path, names.TRIALS)
    if target_path.is_relative_to(source.path) and not is_trial:
        raise UsageError(f"The copy {target.location} lies within its source. Put it elsewhere.")
    if handle.name not in source.tables and (table is not None or choice.changes_anything):
        raise UnknownError(
            f"{source.path} has no table {handle.name!r}. Name one of "
            f"{validation.listed(source.tables)}."
        )
    copiers = [
        _TableCopier(source.table(name), choice if name == handle.name else EVERYTHING, target)
        for name in (source.tables if table is None else [table])
    ]
    # A handle moves to a newer version if files are gone at its first read.
    if source.version != index.version:
        raise _gone_error(source.path)
    with (
        reporting(f"Copying to {target.location} failed", "It holds no step. Try again."),
        _new_store(target, index.store_id) as target_log,
    ):
        _write_and_commit(target_log, index, copiers, progress)
    return {"version": source.version, "tables": {copier.name: copier.counts for copier in copiers}}


class _CopyProgress:
    """Reports each step to the user's callback only once, even if the copy has to begin again."""

    def __init__(self, report: Callable[[int], object]) -> None:
        self._report = report
        self._written = 0
        self._reported = 0

    def begin_again(self) -> None:
        self._written = 0

    def advance(self, steps: int) -> None:
        self._written += steps
        if self._written > self._reported:
            self._report(self._written - self._reported)
            self._reported = self._written


@contextlib.contextmanager
def _temporary_tag(source: Backend) -> Iterator[str | None]:
    """Tag the newest version for the duration. Yields the tag, or None if it cannot be set."""
    tag = state_tags.new_name()
    committer = Committer(Log(source, log.load_newest(source)))
    try:
        committer.commit(lambda index: index.with_tag(tag, ()))
    except OSError:  # The source may be read-only.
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


def _gone_error(location: str) -> GoneError:
    return GoneError(
        f"A writer of {location} collected files of this version before they were copied. Tag "
        "the store, and copy that version."
    )


class _TableCopier:
    """Copies one table. The constructor raises if the choice or the target does not fit it.

    Attributes:
        name: The table's name.
        counts: The numbers of `steps` and `episodes` that the copy will have.
    """

    def __init__(self, store: Store, choice: rewrite_segments.CopyChoice, target: Backend) -> None:
        handle = handle_of(store)
        self.name = handle.name
        self._source = handle.backend
        self._source_index = handle.index
        self._overlay_paths = overlays.paths_to_copy(
            self._source, self._source_index, self.name, target
        )
        self._choice = choice
        if choice.changes_anything:
            handle.refuse_items()
        # Both are None for a table to which nothing was ever added.
        self._source_schema = handle.schema
        self._target_schema = self._source_schema and rewrite_segments.schema_for(
            self._source_schema, choice
        )
        self.counts, self._label_layers = handle.read(self._counts_and_labels)

    def write(self, draft: Index, target: Backend, progress: Callable[[int], object]) -> Index:
        """Write the table's files to `target`, and return `draft` with the table added."""
        source_state = self._source_index.table(self.name)
        empty = TableState(
            capacity=source_state.capacity,
            next_step_id=source_state.next_step_id,
            next_episode_id=source_state.next_episode_id,
            # Mark all reserved ids as stored: no writer of the source will flush into the copy.
            reservations=tuple(
                reservation._replace(stored=reservation.stop)
                for reservation in source_state.reservations
            ),
        )
        draft = draft.with_table(self.name, empty)
        if step_count.is_counted(draft, self.name):
            # This sets the feature that keeps out writers which would not update the count.
            draft = step_count.with_counting(draft, self.name)
        if self._source_schema is None or self._target_schema is None:
            return draft
        draft = with_schema(draft, self.name, self._target_schema)
        draft = _without_stale_spaces(draft, self.name, self._source_schema, self._target_schema)
        page = self._write_segments(draft, target, self._target_schema, progress)
        state = draft.table(self.name).with_pages([page], min(page.kept, source_state.live))
        state = replace(state, labels=self._write_labels(draft, target))
        new_features = [features.LABELS] if state.labels else []
        read_features = features.including(draft.read_features, new_features)
        draft = replace(draft.with_table(self.name, state), read_features=read_features)
        _copy_priorities(self._source, target, draft, self.name)
        dropped_paths = self._source_schema.columns.keys() - self._target_schema.columns.keys()
        overlays.copy_overlays(self._overlay_paths, target, draft, self.name, dropped_paths)
        return draft

    def _write_segments(
        self, draft: Index, target: Backend, schema: Schema, progress: Callable[[int], object]
    ) -> Page:
        """Write the table's segments, and return the list of their entries."""
        all_labels = labels.combined(self._label_layers)
        segments = rewrite_segments.encode_segments(
            self._source, self._source_index, self.name, self._choice, schema, draft, all_labels
        )
        entries = []
        try:
            for data, unnamed_entry in segments:
                entry = unnamed_entry.renamed(names.new_segment(draft.version))
                target.write(entry.file.name, data)
                entries.append(entry)
                progress(entry.steps)
        except CorruptionError as error:
            if error.file in log.load_newest(self._source).files():
                raise
            raise _gone_error(self._source.location) from error
        return Page(tuple(entries))

    def _write_labels(self, draft: Index, target: Backend) -> tuple[LabelFile, ...]:
        """Write a label file for each layer that has any labels, and return their entries."""
        files = []
        for layer in filter(None, self._label_layers):
            name, data = names.new_labels(draft.version), labels.encode(draft, self.name, layer)
            target.write(name, [data])
            files.append(LabelFile(name, len(data)))
        return tuple(files)

    def _counts_and_labels(self, steps: LiveSteps) -> tuple[dict[str, int], list[labels.Labels]]:
        """Count the chosen steps and episodes, and return their labels from each label file.

        Entries that a later file replaces are left out. So no entry is in two files of the copy,
        and a repair need not know the files' order.
        """
        ids = self._choice.episodes
        rows = steps.live_episodes() if ids is None else steps.require_episodes(ids)
        first, stop = steps.bounds(rows)
        copied_ids = set(steps.episode_ids(rows).tolist())
        layers: list[labels.Labels] = []
        for file in reversed(steps.labels.layers()):
            chosen = {episode: file.labels[episode] for episode in copied_ids & file.labels.keys()}
            visible = labels.without_replaced(chosen, labels.combined(layers))
            layers.insert(0, {episode: entries for episode, entries in visible.items() if entries})
        return {"steps": int((stop - first).sum()), "episodes": len(rows)}, layers


def _without_stale_spaces(draft: Index, table: str, old: Schema, new: Schema) -> Index:
    """Remove the recorded Gymnasium space of `obs` or `actions`, if the copy lacks parts of it."""
    environment = draft.attributes.get(ENVIRONMENT + table)
    if not isinstance(environment, dict):
        return draft
    stale_spaces = {
        space
        for column, space in _SPACE_BY_COLUMN.items()
        if leaves(old.tree.get(column)) != leaves(new.tree.get(column))
    }
    kept = {key: value for key, value in environment.items() if key not in stale_spaces}
    return draft.with_attribute(ENVIRONMENT + table, kept)


@contextlib.contextmanager
def _new_store(backend: Backend, store_id: str) -> Iterator[Log]:
    """Yield the log of an empty store that is marked as an unfinished copy, so nobody can open it.

    The target may be absent, an empty store, or what an earlier unfinished copy has left. After an
    error, the files that were copied are deleted, and so is a folder that this call made.
    """
    is_new_folder = not is_url(backend.location) and not os.path.lexists(backend.location)
    log.create_if_absent(backend, store_id)
    target_log = Log(backend, log.load_newest(backend))
    if target_log.index.tables:
        raise UsageError(
            f"{backend.location} is a store already. Choose a new folder; or, to add to that store "
            "under new ids, use `diskreplay import`."
        )
    was_empty_store = COPYING not in target_log.index.attributes
    try:
        if was_empty_store:
            Committer(target_log).commit(lambda index: index.with_attribute(COPYING, True))
        # An unfinished copy may have left some.
        _delete_files(backend, [names.PRIORITIES, names.OVERLAYS])
        yield target_log
    except BaseException:
        with contextlib.suppress(OSError):  # GC deletes the segments and labels that stay.
            if not target_log.refresh().tables:  # The commit may have landed despite the error.
                _delete_files(
                    backend, [names.SEGMENTS, names.LABELS, names.PRIORITIES, names.OVERLAYS]
                )
                if is_new_folder:
                    shutil.rmtree(backend.location)
                elif was_empty_store:
                    Committer(target_log).commit(_without_copying_mark)
        raise


def _without_copying_mark(index: Index) -> Index:
    attributes = {name: value for name, value in index.attributes.items() if name != COPYING}
    return replace(index, attributes=attributes)


def _write_and_commit(
    target_log: Log,
    source_index: Index,
    copiers: list[_TableCopier],
    progress: Callable[[int], object],
) -> None:
    """Write all tables, and commit them together with the source's attributes and counters."""
    skipped_tables = source_index.tables.keys() - {copier.name for copier in copiers}
    attributes = {
        name: value
        for name, value in source_index.attributes.items()
        if table_of(name) not in skipped_tables and not name.startswith(_HISTORY_ATTRIBUTES)
    }
    counters = {
        name: value
        for name, value in source_index.counters.items()
        if table_of(name) not in skipped_tables
    }
    draft = replace(target_log.index, attributes=attributes, counters=counters, batches=1)
    draft = draft.with_attribute(COPIED, names.unique())
    for copier in copiers:
        draft = copier.write(draft, target_log.backend, progress)

    def change(index: Index) -> Index:
        if index.id != draft.id:
            raise UsageError(
                f"Another process has meanwhile changed {target_log.backend.location}."
            )
        refuse_below_horizon(index, draft.files())
        return draft

    Committer(target_log).commit(change)


def _copy_priorities(source: Backend, target: Backend, draft: Index, table: str) -> None:
    """Copy each run's priorities of the steps that `draft` has, as one complete save."""
    inspector = WasteInspector(target)
    for run in source.list(names.PRIORITIES):
        folder = f"{names.PRIORITIES}/{run}/{names.folder_for(table)}"
        _, saved = SaveFolder(source, folder).load()
        if saved is None:
            continue
        complete = delta.from_snapshot(saved)
        not_copied = Delta(dropped=complete.added.without(inspector.live_steps(draft, table)))
        header = SaveHeader(
            number=1,
            id=names.unique(),
            series=names.unique(),
            highest=saved.highest,
            store_id=draft.store_id,
            name=saved.name,
        )
        SaveFolder(target, folder).write(1, header, delta.merged([complete, not_copied]))


def _delete_files(backend: Backend, folders: Iterable[str]) -> None:
    for folder in folders:
        for name in backend.find(folder):
            backend.delete(name)
