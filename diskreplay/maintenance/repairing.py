"""`diskreplay.repair`."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay._arrays import NO_INDEXES, Array
from diskreplay.errors import CorruptionError, StorageError, reporting
from diskreplay.maintenance import rebuilding, survey
from diskreplay.maintenance.leftovers import Described
from diskreplay.maintenance.losses import Holding, lost_episodes
from diskreplay.maintenance.survey import Damage
from diskreplay.maintenance.verification import verify
from diskreplay.read.rows import RowReader, uncached_reader
from diskreplay.segment.schema import stored_schema
from diskreplay.storage import index_file, log, names
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index, Page, TableState
from diskreplay.storage.locations import Location, StorageOptions, backend_for
from diskreplay.storage.log import Log
from diskreplay.write import compaction


def repair(
    path: Location, *, apply: bool = False, storage_options: StorageOptions = None
) -> dict[str, Any]:
    """Plan, and with `apply` make, the changes after which the store is sound. Stop writers first.

    A lost index is rebuilt from the segments; steps that were dropped, but not yet collected, may
    then come back. Damaged files are moved to `damaged/` in the store, after the episodes in them
    that are whole have been copied out.

    Returns `needed`, `applied`, `rebuilds_index`, the `steps` that each table has afterwards, and
    `damage` as in `verify`. The tags in it are removed.
    """
    backend = backend_for(path, storage_options)
    with reporting(f"Repairing {backend.location} failed", "Nothing is lost. Try again."):
        newest_seen = max(log.versions(backend), default=0)
        damage = verify(path, storage_options=storage_options)["damage"]
        if not damage:
            return {
                "needed": False,
                "applied": False,
                "rebuilds_index": False,
                "steps": {},
                "damage": [],
            }
        if apply:
            _renew_listings(backend)
        with contextlib.ExitStack() as readers:
            plan = _Plan(backend, readers, [Damage(**each) for each in damage])
            if plan.rebuilds:
                _refuse_if_newer_index(backend, newest_seen)
            if apply:
                plan.apply()
    return {
        "needed": True,
        "applied": apply,
        "rebuilds_index": plan.rebuilds,
        "steps": {table: plan.steps(table) for table in plan.holdings},
        "damage": [each._asdict() for each in plan.damage.values()],
    }


def _renew_listings(backend: Backend) -> None:
    """A host that changes a folder drops the listing that it has cached, on any system."""
    for folder in (names.INDEX, names.SEGMENTS):
        backend.touch(probe := f"{folder}/{names.TEMPORARY}{names.unique()}")
        backend.delete(probe)


def _refuse_if_newer_index(backend: Backend, newest_seen: int) -> None:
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
                "nothing was changed. Either a writer is running, or this host's listing of the "
                "folder was out of date. Stop the writers, and run `diskreplay verify` again."
            )


class _Plan:
    def __init__(
        self, backend: Backend, readers: contextlib.ExitStack, found: list[Damage]
    ) -> None:
        self._backend = backend
        self.damage = {each.file: each for each in found}
        index = self._sound_index(found)
        self.rebuilds = index is None
        described: dict[str, list[Described]] = {}
        if index is not None:  # These are checked again, and may only have read wrongly once.
            again = (names.SEGMENTS, names.LABELS, names.PRIORITIES)
            self.damage = {each.file: each for each in found if not each.file.startswith(again)}
        else:
            index, described, unreadable = rebuilding.outline(backend)
            self.damage |= {each.file: each for each in unreadable}
        self._index, check = index, survey.full_check(backend)
        self._readers: dict[str, RowReader] = {}
        self.holdings: dict[str, list[Holding]] = {}
        self._lost: dict[str, Array] = {}
        for table, state in index.tables.items():
            if state.schema is None:
                continue
            schema = stored_schema(backend.location, index, table)
            reader = self._readers[table] = readers.enter_context(uncached_reader(backend, schema))
            if self.rebuilds:
                checked = [check(reader, each.entry) for each in described.get(table, [])]
                holdings = rebuilding.holdings_from(
                    described.get(table, []), checked, state.deleted
                )
            else:
                holdings = survey.holdings_of(reader, state, check)
                checked = [each.checked for each in holdings]
            self.holdings[table] = holdings
            lost = lost_episodes(holdings, state.deleted)
            for file, problem in (pair for each in checked for pair in each.problems.items()):
                ids = lost.get(file, NO_INDEXES)
                self.damage[file] = Damage(file, problem, table, ids.tolist())
                # An item that loses a part goes from the table that has them all, too.
                for name in {table, table.partition("/")[0] if state.holds_items else table}:
                    self._lost[name] = np.union1d(self._lost.get(name, NO_INDEXES), ids)
        self.damage |= {each.file: each for each in survey.damage_to_labels(backend, index)}
        problems = {file: each.problem for file, each in self.damage.items()}
        for each in survey.damage_to_tags(backend, index, problems, check):
            self.damage[each.file] = self.damage.get(each.file, each)._replace(tags=each.tags)
        self.damage |= {each.file: each for each in survey.damage_to_priorities(backend)}

    def steps(self, table: str) -> int:
        """The steps that the table will have."""
        steps = sum(int(self._kept(table, each)["length"].sum()) for each in self.holdings[table])
        return min(steps, self._index.table(table).capacity or steps)

    def apply(self) -> None:
        """Commit first, so that an interruption leaves no listed file out of its place."""
        backend, index = self._backend, self._index
        store_log = Log(backend, index)
        if not names.numbers_in(backend.list(names.FLOOR)):
            # Any floor from the lost one up to the newest version is safe.
            backend.write(names.numbered(names.FLOOR, index.version - 1), [])
        tables = {table: self._repaired(store_log, table) for table in self.holdings}
        broken = {tag for each in self.damage.values() for tag in each.tags}

        def change(newest: Index) -> Index:
            if newest.id != index.id:
                raise StorageError(
                    f"{backend.location} changed during the repair, so it was not applied. Stop "
                    "its writers, and try again."
                )
            tags = {name: tag for name, tag in index.tags.items() if name not in broken}
            repaired = replace(index, tables={**index.tables, **tables}, tags=tags)
            return repaired.with_reload_mark()

        # A damaged segment's other files are dropped, and may hold all that is left of episodes.
        for checked in (each.checked for own in self.holdings.values() for each in own):
            for name, *_ in checked.entry.files if checked.problems else ():
                if name not in checked.problems:
                    with contextlib.suppress(FileNotFoundError, FileExistsError):
                        backend.copy(name, f"{names.DAMAGED}/{index.version}/{name}")
        if not self.rebuilds:
            Committer(store_log).commit(change)
        elif not store_log.publish(change(index)):
            raise StorageError(f"Another repair of {backend.location} was quicker.")
        for file in self.damage.keys() - set(names.FOLDERS) - store_log.index.files():
            with contextlib.suppress(FileNotFoundError):
                backend.move(file, f"{names.DAMAGED}/{index.version}/{file}")

    def _sound_index(self, found: list[Damage]) -> Index | None:
        if any(
            each.file.startswith((names.INDEX, names.PAGES)) and not each.tags for each in found
        ):
            return None
        if names.FLOOR not in self.damage:
            return log.load_newest(self._backend)
        version = max(
            log.versions(self._backend) + names.numbers_in(self._backend.list(names.HEAD))
        )
        try:
            data = index_file.read(self._backend, names.index_file(version))
            return index_file.decode(self._backend, version, data)
        except (FileNotFoundError, CorruptionError):
            return None

    def _kept(self, table: str, holding: Holding) -> Array:
        lost = self._lost.get(table, NO_INDEXES)
        return holding.records[~np.isin(holding.records["episode_id"], lost)]

    def _repaired(self, store_log: Log, table: str) -> TableState:
        state, entries, live = self._index.table(table), [], 0
        state = replace(state, labels=tuple(f for f in state.labels if f.name not in self.damage))
        for holding in self.holdings[table]:
            kept = self._kept(table, holding)
            if (
                holding.is_listed_as_is
                and not holding.checked.problems
                and len(kept) == len(holding.records)
            ):
                entries.append(holding.checked.entry)
                live += holding.live
            else:
                written = compaction.rewrite(
                    self._readers[table], store_log, self._index, table, kept
                )
                entries += written
                live += sum(entry.cost for entry in written)
        if not state.holds_items:
            # So that a writer which still has one of these episodes open cannot add to it.
            state = replace(
                state, deleted=state.deleted.with_ids(self._lost.get(table, NO_INDEXES))
            )
        return state.with_pages([Page(tuple(entries))], replace(state, live=0).live_after(live))
