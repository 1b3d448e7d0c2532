"""`diskreplay.repair`.

A repair first finds the damage, as `verify` does. Then it plans, and with `apply` carries out:

1. Put back damaged index files and pages from their spare copies (`spare_copies.py`).
2. If the newest index is still unusable, rebuild it (`rebuild_index.py`).
3. Rewrite damaged segments without the episodes that they lose (`salvaging.py`), and move the tags
   that need damaged files to a store of their own (`broken_tags.py`).
4. Commit, and then move the damaged files to `damaged/`.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from diskreplay.errors import CorruptionError, StorageError, UsageError, reporting
from diskreplay.maintenance import broken_tags, rebuild_index, spare_copies, survey
from diskreplay.maintenance.salvaging import RepairWorkbench, SalvagedVersion
from diskreplay.maintenance.survey import DamagedFile
from diskreplay.maintenance.verification import find_damage
from diskreplay.storage import features, index_file, log, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import BelowHorizon, CommitConflict, Committer, refuse_below_horizon
from diskreplay.storage.index import Index, TableState, Tag
from diskreplay.storage.locations import Location, StorageOptions, backend_for
from diskreplay.storage.log import Log
from diskreplay.storage.readable_backend import ReadableBackend

_INDEX_FOLDERS = (names.INDEX, names.PAGES)
# How often the repair's commit is tried while writers change the damaged tables. A further attempt
# is cheap, since it checks only the segments that writers have added since the last.
_ATTEMPTS = 100


def repair(
    path: Location,
    *,
    apply: bool = False,
    guess: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Plan, and with `apply` make, the changes after which the store is sound. Writers may go on.

    A damaged index is put back from its second copy. Damaged files are moved to `damaged/` in the
    store, after the episodes in them that are whole have been copied out.

    If an index is lost together with its copy, it is rebuilt from the last sound one and the
    segments. Where those cannot tell what was deleted or restored, `apply` needs `guess`.

    Returns `needed`, `applied`, `rebuilds_index`, sentences on what is `unknown`, the `steps` that
    each table has afterwards, and `damage` as in `verify`. The tags in it are moved, with their
    whole episodes, to a store of their own: `kept_tags` is its path once that is done.
    """
    backend = backend_for(path, storage_options)
    with (
        reporting(f"Repairing {backend.location} failed", "Nothing is lost. Try again."),
        contextlib.ExitStack() as open_readers,
    ):
        newest_seen = max(log.versions(backend), default=0)
        _, damage = find_damage(backend)
        if not damage:
            return {
                "needed": False,
                "applied": False,
                "rebuilds_index": False,
                "unknown": [],
                "steps": {},
                "damage": [],
                "kept_tags": None,
            }
        if apply:
            _drop_cached_listings(backend)
        copies: dict[str, bytes] = {}
        mended_by_copies: list[DamagedFile] = []
        if any(damaged.file.startswith(_INDEX_FOLDERS) for damaged in damage):
            copies, mended_by_copies = spare_copies.find(backend)
        # Plan on the store as it will be once the copies are put back. Writes to `preview`, as in
        # `plan.apply`, go to the real store.
        preview = spare_copies.as_if_put_back(backend, copies)
        if copies:
            _, damage = find_damage(preview)
        plan = _RepairPlan(RepairWorkbench(preview, open_readers), damage)
        if plan.rebuilds_index:
            _refuse_if_newer_index(backend, newest_seen)
        if apply and plan.unknown and not guess:
            raise UsageError(
                f"The index of {backend.location} cannot be rebuilt for certain, so nothing was "
                f"changed. {' '.join(plan.unknown)} Put back index/ from a backup; or accept that "
                "with repair(..., apply=True, guess=True) or `diskreplay repair --apply --guess`."
            )
        if apply:
            _put_back(backend, copies, plan.index)
            plan.apply()
    return {
        "needed": True,
        "applied": apply,
        "rebuilds_index": plan.rebuilds_index or bool(copies),
        "unknown": plan.unknown,
        "steps": {
            table: plan.salvaged.step_count(table) for table in plan.salvaged.segments_by_table
        },
        "damage": [damaged._asdict() for damaged in (*mended_by_copies, *plan.damage.values())],
        "kept_tags": plan.kept_tags_location,
    }


def _drop_cached_listings(backend: Backend) -> None:
    """Make this host list `index/` and `segments/` afresh, as an NFS client otherwise may not.

    Creating and deleting a file in a folder does that on any system.
    """
    for folder in (names.INDEX, names.SEGMENTS):
        probe = f"{folder}/{names.TEMPORARY}{names.unique()}"
        backend.touch(probe)
        backend.delete(probe)


def _refuse_if_newer_index(backend: ReadableBackend, newest_seen: int) -> None:
    """Raise if there is an index above the version `newest_seen`, which the check began with.

    A rebuild would undo that index's deletions. A listing can be out of date, so the next version
    is also asked for by name.
    """
    marked_versions = names.numbers_in(backend.list(names.HEAD))
    for version in {newest_seen + 1, *marked_versions, *log.versions(backend)}:
        if version > newest_seen:
            try:
                backend.read(names.index_file(version), 1)
            except FileNotFoundError:
                continue
            raise StorageError(
                f"{backend.location} has a version {version} that the check did not see, so "
                "nothing was changed. Either a writer has just committed, or this host's listing "
                "of the folder was out of date. Run `diskreplay verify` again."
            )


def _put_back(backend: Backend, copies: Mapping[str, bytes], newest: Index) -> None:
    """Replace damaged pages and index files by their spare copies.

    The newest index comes last. Writers go on as soon as it is back, and their GC relies on the
    other files.
    """
    features.require_for_writing(backend.location, newest.write_features)
    for name in sorted(copies, key=lambda name: (name.startswith(names.INDEX), name)):
        _set_aside(backend, name, newest)
        backend.create(name, [copies[name]])


def _set_aside(backend: Backend, name: str, newest: Index) -> None:
    """Move a file to `damaged/<version>/`, unless it is missing."""
    with contextlib.suppress(FileNotFoundError):
        backend.move(name, f"{names.DAMAGED}/{newest.version}/{name}")


def _with_reserved_ids(state: TableState, *, of: TableState) -> TableState:
    """Return `state` with the next ids and the reservations of another state of the table."""
    return replace(
        state,
        next_step_id=of.next_step_id,
        next_episode_id=of.next_episode_id,
        reservations=of.reservations,
    )


def _sound_newest_index(backend: Backend, damage: list[DamagedFile]) -> Index | None:
    """Return the newest index, or None if it has to be rebuilt."""
    # Tags are checked only if the newest index loads. So a damaged index or page that is reported
    # with `tags` is needed only by those tags.
    if any(damaged.file.startswith(_INDEX_FOLDERS) and not damaged.tags for damaged in damage):
        return None
    if all(damaged.file != names.FLOOR for damaged in damage):
        return log.load_newest(backend)
    # `load_newest` refuses a store whose floor is damaged, so load the index by its number.
    try:
        return index_file.load(backend, max([log.read_head(backend), *log.versions(backend)]))
    except (FileNotFoundError, CorruptionError):
        return None


class _RepairPlan:
    """What is left to do once the spare copies are put back. Only `apply` changes the store.

    Args:
        workbench: Reads the store as it will be with the copies put back.
        damage: The damage that the store will still have then.

    Attributes:
        rebuilds_index: Whether the newest index is lost.
        unknown: Sentences on what the rebuilt index may get wrong.
        salvaged: The version that is repaired, with its checked segments.
        damage: All damaged files, by name.
        kept_tags_location: Where `apply` has made a store for the broken tags, if it has.
    """

    def __init__(self, workbench: RepairWorkbench, damage: list[DamagedFile]) -> None:
        self._workbench = workbench
        self._backend = workbench.backend
        self._is_needed = bool(damage)
        self.unknown: list[str] = []
        self.kept_tags_location: str | None = None
        # The tags in that store, so that a further attempt to commit need not make it again.
        self._kept_tags: dict[str, Tag] = {}
        index = _sound_newest_index(self._backend, damage)
        self.rebuilds_index = index is None
        # `_other_damage` is the damage that `_plan_for` does not find again by itself.
        if index is None:
            rebuilt = rebuild_index.rebuild(workbench, [damaged.file for damaged in damage])
            self.unknown = rebuilt.unknown
            self._other_damage = [*damage, *rebuilt.damage]
            self._plan_for(rebuilt.salvaged)
        else:
            # Take over only the damage to the floor. All other files are checked again, so that a
            # file is not given up because of one bad read.
            self._other_damage = [damaged for damaged in damage if damaged.file == names.FLOOR]
            self._plan_for(SalvagedVersion(workbench, index, workbench.survey_tables(index)))

    @property
    def index(self) -> Index:
        """The index of the version that is repaired."""
        return self.salvaged.index

    def apply(self) -> None:
        """Commit the repaired version, and then set the damaged files aside.

        In this order, an interruption never leaves the index listing a file that was moved away.
        """
        if not self._is_needed:
            return
        backend = self._backend
        store_log = Log(backend, self.index)
        if not names.numbers_in(backend.list(names.FLOOR)):
            # The floor marks the versions that GC may have deleted. Any floor from the lost one
            # up to the newest version is safe.
            backend.write(names.numbered(names.FLOOR, self.index.version - 1), [])
        if self.rebuilds_index:
            repaired = self._repaired_index(self._write_files(), self.index)
            if not store_log.publish(repaired):
                raise StorageError(f"Another repair of {backend.location} was quicker.")
        else:
            self._commit_beside_writers(store_log)
        # A file stays if the newest version or one of its tags still needs it.
        needed = store_log.index.files()
        for tag in store_log.index.tags.values():
            with contextlib.suppress(CorruptionError):  # The tag has been removed meanwhile.
                needed |= log.load_tagged(backend, tag, store_log.index).files()
                needed.add(names.index_file(tag.version))
        # A lost floor is reported under the name of its folder, which must not be moved.
        for file in self.damage.keys() - set(names.FOLDERS) - needed:
            _set_aside(backend, file, self.index)

    def _plan_for(self, salvaged: SalvagedVersion) -> None:
        """Make `salvaged` the version to repair, and work out `damage` and the broken tags anew.

        That checks the files of the version's tags, the saved priorities and the overlays too.
        """
        self.salvaged = salvaged
        self.damage = {damaged.file: damaged for damaged in self._other_damage} | salvaged.damage
        problems = {file: damaged.problem for file, damaged in salvaged.damage.items()}
        check = self._workbench.check
        for damaged in survey.damage_to_tags(self._backend, self.index, problems, check):
            earlier = self.damage.get(damaged.file, damaged)
            self.damage[damaged.file] = earlier._replace(tags=damaged.tags)
        for damaged in survey.damage_to_runs(self._backend):
            self.damage[damaged.file] = damaged
        self._broken_tags = {tag for damaged in self.damage.values() for tag in damaged.tags}

    def _commit_beside_writers(self, store_log: Log) -> None:
        """Commit the repair. Whenever a writer's commit gets in its way, plan it again."""
        committer, workbench = Committer(store_log), self._workbench
        for _ in range(_ATTEMPTS):
            tables = self._write_files()
            with contextlib.suppress(CommitConflict, BelowHorizon):
                committer.commit(partial(self._repaired_index, tables))
                return
            newest = store_log.index
            self._plan_for(SalvagedVersion(workbench, newest, workbench.survey_tables(newest)))
        raise StorageError(
            f"Writers changed the damaged tables of {self._backend.location} at each of "
            f"{_ATTEMPTS} attempts, so the repair was not applied. Pause them, and try again."
        )

    def _write_files(self) -> dict[str, TableState]:
        """Write all files that the repair needs, and return the tables that it changes."""
        backend, salvaged = self._backend, self.salvaged
        folder = f"{names.DAMAGED}/{self.index.version}"
        # A damaged segment's sound files are dropped with it. Keep them from GC, since they may
        # hold all that is left of some episodes.
        for segments in salvaged.segments_by_table.values():
            for checked in (segment.checked for segment in segments):
                if checked.problems:
                    sound = {file.name for file in checked.entry.files} - checked.problems.keys()
                    broken_tags.link_files(backend, sound, folder)
        tags = {name: self.index.tags[name] for name in self._broken_tags}
        if tags and tags != self._kept_tags:
            tags_folder = f"{folder}/tags-{names.unique()}"
            broken_tags.save_as_store(self._workbench, self.index, tags, tags_folder)
            self._kept_tags, self.kept_tags_location = tags, backend.under(tags_folder).location
        tables = salvaged.segments_by_table if self.rebuilds_index else salvaged.damaged_tables()
        return salvaged.write_tables(backend, tables)

    def _repaired_index(self, tables: Mapping[str, TableState], newest: Index) -> Index:
        """Return `newest` with the repaired tables, and without the broken tags.

        Raises CommitConflict if the tags or those tables have changed since the plan was made. A
        writer's reservation of ids does not count as a change. Raises BelowHorizon if GC may have
        deleted the repair's new segments. The result makes every handle read its tables anew.
        """
        planned = self.index
        if newest.tags != planned.tags:
            raise CommitConflict
        for name, repaired in tables.items():
            current = newest.table(name)
            if _with_reserved_ids(planned.table(name), of=current) != current:
                raise CommitConflict
            newest = newest.with_table(name, _with_reserved_ids(repaired, of=current))
        if not self.rebuilds_index:
            listed = {entry.file.name for state in tables.values() for entry in state.segments}
            refuse_below_horizon(newest, listed - planned.files())
        return newest.without_tags(self._broken_tags).with_reload_mark()
