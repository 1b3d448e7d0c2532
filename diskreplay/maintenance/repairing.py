"""`diskreplay.repair`."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from diskreplay.errors import CorruptionError, StorageError, UsageError, reporting
from diskreplay.maintenance import broken_tags, rebuild_index, spare_copies, survey
from diskreplay.maintenance.salvaging import Salvage, Workbench
from diskreplay.maintenance.survey import Damage
from diskreplay.maintenance.verification import find_damage
from diskreplay.storage import features, index_file, log, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import BelowHorizon, CommitConflict, Committer, refuse_below_horizon
from diskreplay.storage.index import Index, TableState
from diskreplay.storage.locations import Location, StorageOptions, backend_for
from diskreplay.storage.log import Log
from diskreplay.storage.readable_backend import ReadableBackend

_INDEX_FOLDERS = (names.INDEX, names.PAGES)
# Each further attempt checks only the segments that writers have added since the last.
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
        contextlib.ExitStack() as readers,
    ):
        newest_seen = max(log.versions(backend), default=0)
        if not (found := find_damage(backend)[1]):
            nothing = dict.fromkeys(("needed", "applied", "rebuilds_index"), False)
            return nothing | {"unknown": [], "steps": {}, "damage": [], "kept_tags": None}
        if apply:
            _renew_listings(backend)
        copies, replaced = dict[str, bytes](), list[Damage]()
        if any(each.file.startswith(_INDEX_FOLDERS) for each in found):
            copies, replaced = spare_copies.find(backend)
        preview = spare_copies.previewing(backend, copies)
        plan = _Plan(Workbench(preview, readers), find_damage(preview)[1] if copies else found)
        if plan.rebuilds:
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
        "rebuilds_index": plan.rebuilds or bool(copies),
        "unknown": plan.unknown,
        "steps": {table: plan.salvage.steps(table) for table in plan.salvage.holdings},
        "damage": [each._asdict() for each in (*replaced, *plan.damage.values())],
        "kept_tags": plan.kept_tags,
    }


def _renew_listings(backend: Backend) -> None:
    """A host that changes a folder drops the listing that it has cached, on any system."""
    for folder in (names.INDEX, names.SEGMENTS):
        backend.touch(probe := f"{folder}/{names.TEMPORARY}{names.unique()}")
        backend.delete(probe)


def _refuse_if_newer_index(backend: ReadableBackend, newest_seen: int) -> None:
    """Rebuilding would undo that index's deletions. So ask by name too, which needs no listing."""
    marks = names.numbers_in(backend.list(names.HEAD))
    for version in {newest_seen + 1, *marks, *log.versions(backend)}:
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
    """The newest index comes last: writers wait for it, and then collect by the others."""
    features.require_for_writing(backend.location, newest.write_features)
    for name in sorted(copies, key=lambda name: (name.startswith(names.INDEX), name)):
        _set_aside(backend, name, newest)
        backend.create(name, [copies[name]])


def _set_aside(backend: Backend, name: str, newest: Index) -> None:
    with contextlib.suppress(FileNotFoundError):
        backend.move(name, f"{names.DAMAGED}/{newest.version}/{name}")


def _with_ids_of(now: TableState, state: TableState) -> TableState:
    return replace(
        state,
        next_step_id=now.next_step_id,
        next_episode_id=now.next_episode_id,
        reservations=now.reservations,
    )


class _Plan:
    """What is left to do once the second copies are put back. `found` is the damage then."""

    def __init__(self, bench: Workbench, found: list[Damage]) -> None:
        self._bench, self._backend = bench, bench.backend
        self.unknown: list[str] = []
        self.kept_tags: str | None = None
        self._kept_tags: object = None
        index = self._sound_index(found)
        self.rebuilds = index is None
        if index is None:
            rebuilt = rebuild_index.rebuild(bench, [each.file for each in found])
            self.unknown, self._other_damage = rebuilt.unknown, [*found, *rebuilt.damage]
            self._survey(rebuilt.salvage)
        else:  # All else is checked again, and may only have read wrongly once.
            self._other_damage = [each for each in found if each.file == names.FLOOR]
            self._survey(Salvage(bench, index, bench.holdings(index)))
        self._is_needed = bool(found)

    @property
    def index(self) -> Index:
        """The version that is repaired."""
        return self.salvage.index

    def apply(self) -> None:
        """Commit first, so that an interruption leaves no listed file out of its place."""
        if not self._is_needed:
            return
        backend, store_log = self._backend, Log(self._backend, self.index)
        if not names.numbers_in(backend.list(names.FLOOR)):
            # Any floor from the lost one up to the newest version is safe.
            backend.write(names.numbered(names.FLOOR, self.index.version - 1), [])
        if not self.rebuilds:
            self._commit_beside_writers(store_log)
        elif not store_log.publish(self._repaired(self._prepare(), self.index)):
            raise StorageError(f"Another repair of {backend.location} was quicker.")
        needed = store_log.index.files()
        for tag in store_log.index.tags.values():
            with contextlib.suppress(CorruptionError):  # It has been removed since.
                needed |= log.load_tagged(backend, tag, store_log.index).files()
                needed.add(names.index_file(tag.version))
        for file in self.damage.keys() - set(names.FOLDERS) - needed:
            _set_aside(backend, file, self.index)

    def _survey(self, salvage: Salvage) -> None:
        self.salvage, backend = salvage, self._backend
        self.damage = {each.file: each for each in self._other_damage} | salvage.damage
        problems = {file: each.problem for file, each in salvage.damage.items()}
        for each in survey.damage_to_tags(backend, self.index, problems, self._bench.check):
            self.damage[each.file] = self.damage.get(each.file, each)._replace(tags=each.tags)
        self.damage |= {each.file: each for each in survey.damage_to_priorities(backend)}
        self._broken_tags = {tag for each in self.damage.values() for tag in each.tags}

    def _commit_beside_writers(self, store_log: Log) -> None:
        committer, bench = Committer(store_log), self._bench
        for _ in range(_ATTEMPTS):
            tables = self._prepare()
            with contextlib.suppress(CommitConflict, BelowHorizon):
                committer.commit(partial(self._repaired, tables))
                return
            self._survey(Salvage(bench, store_log.index, bench.holdings(store_log.index)))
        raise StorageError(
            f"Writers changed the damaged tables of {self._backend.location} at each of "
            f"{_ATTEMPTS} attempts, so the repair was not applied. Pause them, and try again."
        )

    def _prepare(self) -> dict[str, TableState]:
        """Write all files that the repaired version needs, and return its changed tables."""
        backend, salvage = self._backend, self.salvage
        folder = f"{names.DAMAGED}/{self.index.version}"
        # A damaged segment's other files are dropped, and may hold all that is left of episodes.
        for checked in (each.checked for own in salvage.holdings.values() for each in own):
            if checked.problems:
                sound = {file.name for file in checked.entry.files} - checked.problems.keys()
                broken_tags.link(backend, sound, folder)
        tags = {name: self.index.tags[name] for name in self._broken_tags}
        if tags and tags != self._kept_tags:
            folder = f"{folder}/tags-{names.unique()}"
            broken_tags.keep(self._bench, self.index, tags, folder)
            self._kept_tags, self.kept_tags = tags, backend.under(folder).location
        return salvage.tables(
            backend, salvage.holdings if self.rebuilds else salvage.damaged_tables()
        )

    def _repaired(self, tables: Mapping[str, TableState], newest: Index) -> Index:
        """Raises unless what was surveyed still holds for `newest`."""
        seen = self.index
        if newest.tags != seen.tags:
            raise CommitConflict
        for name, repaired in tables.items():
            now = newest.table(name)
            if _with_ids_of(now, seen.table(name)) != now:
                raise CommitConflict
            newest = newest.with_table(name, _with_ids_of(now, repaired))
        if not self.rebuilds:
            written = {entry.file.name for state in tables.values() for entry in state.segments}
            refuse_below_horizon(newest, written - seen.files())
        return newest.without_tags(self._broken_tags).with_reload_mark()

    def _sound_index(self, found: list[Damage]) -> Index | None:
        if any(each.file.startswith(_INDEX_FOLDERS) and not each.tags for each in found):
            return None
        backend = self._backend
        if all(each.file != names.FLOOR for each in found):
            return log.load_newest(backend)
        try:
            return index_file.load(backend, max([log.read_head(backend), *log.versions(backend)]))
        except (FileNotFoundError, CorruptionError):
            return None
