"""The rules by which a replay buffer may begin to add to a table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from diskreplay._util import validation
from diskreplay.errors import CapacityError, OtherRunError
from diskreplay.integrations import _notes
from diskreplay.integrations._action_scale import NORMALIZED
from diskreplay.integrations._going_back import Saved, refuse_cutting_collectors
from diskreplay.storage import names, training_runs
from diskreplay.storage.index import Index
from diskreplay.storage.training_runs import TrainingRun
from diskreplay.store import attrs
from diskreplay.store.handle import Handle
from diskreplay.store.live_buffers import Membership
from diskreplay.store.store import ENVIRONMENT

_OWN_PATH = "give this run a path of its own"


@dataclass(frozen=True)
class Joining:
    """One buffer's terms.

    Attributes:
        is_shared: It may add beside other buffers that say so too.
        resumes: It may go on with the steps of any run that has ended.
        lineages: Those in its model's note, whose steps it may go on with anyway.
        capacity: The steps that it is to draw from.
        slack: By how many steps the table's capacity may differ and still count as that.
        draws_newest: It can keep to the newest steps of a larger table.
        trial: Under Tune, the name of the run's trial.
        sweep: The name of that trial's sweep.
        replaces: The table is this trial's own, so an earlier process of it has to stop.
    """

    is_shared: bool
    resumes: bool
    lineages: Sequence[str]
    capacity: int
    slack: float
    draws_newest: bool = False
    trial: str | None = None
    sweep: str | None = None
    replaces: bool = False

    def join(
        self,
        membership: Membership,
        handle: Handle,
        saved: Saved | None,
        earlier_id: str | None,
        first_attrs: Mapping[str, Any],
    ) -> tuple[str, bool]:
        """Join or take over the table's run in one commit, or raise.

        Returns the run's id, and whether the table has yet to go back to the `saved` steps.
        `earlier_id` is that of the run which the buffer was in before it was closed.
        """
        table, outcomes = handle.name, list[tuple[str, bool]]()

        def cuts(index: Index) -> bool:
            return saved is not None and not saved.is_held_by(handle.location, index)

        def change(index: Index) -> tuple[Index, TrainingRun]:
            run = training_runs.run_of(index, table)
            is_own = run is not None and run.id == earlier_id
            lineage = self._lineage(index, table, saved, is_own=is_own)
            if saved is not None and cuts(index):
                _refuse_other_store(index, run, saved, handle.location)
                refuse_cutting_collectors(saved, handle.location, index)
            if not self.replaces:
                is_entitled = is_own or saved is not None or self.may_go_on(index, table)
                self._check(membership, handle, index, cuts=cuts(index), is_entitled=is_entitled)
            if saved is None:
                self._refuse_eviction(index, handle)
            if run is None or not (run.is_shared and self.is_shared) or cuts(index):
                run = _successor(run, index, table)._replace(is_shared=self.is_shared)
            run = run._replace(trial=self.trial or run.trial, sweep=self.sweep or run.sweep)
            run = run._replace(lineage=lineage)
            if saved is not None and saved.is_copied:
                run = run._replace(source_id=saved.index.store_id)
            if not index.table(table).exists:
                index = index.with_table(table, index.table(table).with_capacity(self.capacity))
                run = run._replace(capacity=self.capacity)
            outcomes.append((run.id, cuts(index)))
            if ENVIRONMENT + table not in index.attributes:  # A recording is as it was taken.
                index = attrs.updated(index, table, {**first_attrs, **attrs.of(index, table)})
            return index, run

        membership.find_active_members(
            should_wait=partial(self._depends_on_unseen, table, cuts, saved)
        )
        membership.join(change)
        return outcomes[-1]

    def may_go_on(self, index: Index, table: str) -> bool:
        """Whether it has a right to the steps that other buffers have added to the table."""
        run = training_runs.run_of(index, table)
        shares = self.is_shared and run is not None and run.is_shared
        return self.resumes or shares or _notes.is_among(self.lineages, index, table)

    def set_capacity(self, handle: Handle) -> None:
        """Give the table this capacity, unless someone else chose one, or steps would go."""
        writer, table = handle.writer().writer, handle.name

        def change(index: Index) -> Index:
            state, run = index.table(table), training_runs.run_of(index, table)
            if run is None or self._fits(state.capacity):
                return index
            if state.exists and not self._may_resize(run, state.capacity, state.live):
                return index
            index = index.with_table(table, state.with_capacity(self.capacity))
            return training_runs.with_run(index, table, run._replace(capacity=self.capacity))

        stored = writer.commit(change).table(table).capacity
        is_larger = stored is None or stored > self.capacity
        if not self._fits(stored) and not (is_larger and self.draws_newest):
            validation.warn(
                f"{handle.location} keeps the capacity that it was given, {stored}, though the "
                f"buffer's is {self.capacity:,}. To change it, call the buffer's store.resize()."
            )

    def _lineage(self, index: Index, table: str, saved: Saved | None, *, is_own: bool) -> str:
        """That of the steps which it goes on with. Another trial or model begins its own."""
        run, lineage = training_runs.run_of(index, table), _notes.lineage_of(index, table)
        is_other_trials = run is not None and self.trial not in (None, run.trial)
        origin = saved and _notes.lineage_of(saved.index, saved.table)
        if saved is not None and origin and self.trial is None:
            # The checkpoints that were saved with these steps must find them again after a kill.
            if saved.is_copied:
                return _notes.branch_of(origin)
            return lineage if lineage and _notes.descends(lineage, origin) else origin
        is_branch = is_other_trials or (saved is not None and saved.is_copied)
        goes_on = is_own or (self.replaces and run is not None) or self.may_go_on(index, table)
        if lineage is not None and goes_on and not is_branch:
            return lineage
        return self.lineages[-1] if self.lineages else names.unique()

    def _depends_on_unseen(
        self, table: str, cuts: Callable[[Index], bool], saved: Saved | None, index: Index
    ) -> bool:
        """Whether it matters if members on other hosts are alive. Often `_check` refuses anyway."""
        if self.replaces or (run := training_runs.run_of(index, table)) is None:
            return False
        if run.is_shared and (self.is_shared or cuts(index)):
            return False
        return saved is not None or self.may_go_on(index, table)

    def _fits(self, capacity: int | None) -> bool:
        return capacity is not None and abs(capacity - self.capacity) <= self.slack

    def _may_resize(self, run: TrainingRun, capacity: int | None, live: int) -> bool:
        if capacity is None or run.capacity != capacity:
            return False
        return self.capacity > capacity or (live <= self.capacity and not self.is_shared)

    def _refuse_eviction(self, index: Index, handle: Handle) -> None:
        state, run = index.table(handle.name), training_runs.run_of(index, handle.name)
        is_buffers = (
            run is not None and state.capacity is not None and run.capacity == state.capacity
        )
        if is_buffers and state.live > self.capacity + self.slack and not self.draws_newest:
            raise CapacityError(
                f"{handle.location} holds {state.live:,} steps, and this buffer's capacity is "
                f"{self.capacity:,}. Nothing was changed. Raise it to {state.capacity:,}, or "
                f"evict the oldest steps with the buffer's store.resize({self.capacity})."
            )

    def _check(
        self, membership: Membership, handle: Handle, index: Index, *, cuts: bool, is_entitled: bool
    ) -> None:
        run, where = training_runs.run_of(index, handle.name), _where(handle.location, handle.name)
        live, unseen = membership.live_processes(index), membership.unseen_members(index)
        if run is not None and self.trial is not None and run.trial not in (None, self.trial):
            raise OtherRunError(f"The trial {run.trial!r:.40} has {where}. Try again.")
        if cuts and (live or (run is not None and run.is_shared and unseen)):
            raise OtherRunError(
                f"Another run ({(live or ['on another host'])[0]}) is adding to {where}, and going "
                "back to the loaded buffer would cut its steps. Nothing was changed. To branch, "
                f"{_OWN_PATH}, to which the loaded steps are copied. Or end the other run first."
            )
        if live and not (self.is_shared and run is not None and run.is_shared):
            raise OtherRunError(
                f"Another run ({live[0]}) is adding to {where}. Nothing was changed. End it or "
                f"close its buffer, or {_OWN_PATH}. To train on each other's steps, give both "
                "buffers shared=True."
            )
        if not is_entitled and (unseen or is_filled_by_buffer(index, handle.name)):
            refuse_filled(handle.location, handle.name)


def is_filled_by_buffer(index: Index, table: str) -> bool:
    """Whether a model's buffer has added steps to the table, rather than only a recording."""
    has_run = training_runs.run_of(index, table) is not None
    return bool(index.table(table).live) and (has_run or _is_of_earlier_buffer(index, table))


def refuse_filled(location: str, table: str) -> NoReturn:
    """For a model at a table that another has filled."""
    raise OtherRunError(
        f"Another model's run has filled {_where(location, table)}, and this model comes from "
        f"none of that run's checkpoints. Nothing was changed. Either {_OWN_PATH}, or pass the "
        "buffer resume=True to go on with those steps."
    )


def _is_of_earlier_buffer(index: Index, table: str) -> bool:
    """Version 1.1 noted no run, but its buffers gave a new table a capacity and this attr."""
    is_recorded = ENVIRONMENT + table in index.attributes
    is_imported = any(name.startswith("imported/") for name in index.attributes)
    is_marked = NORMALIZED in attrs.of(index, table) and index.table(table).capacity is not None
    return is_marked and not (is_recorded or is_imported)


def _successor(run: TrainingRun | None, index: Index, table: str) -> TrainingRun:
    if run is not None:
        return run._replace(id=names.unique(), members={})
    is_buffers = _is_of_earlier_buffer(index, table)
    return TrainingRun(
        names.unique(), False, {}, None, index.table(table).capacity if is_buffers else None
    )


def _refuse_other_store(index: Index, run: TrainingRun | None, saved: Saved, location: str) -> None:
    if saved.index.store_id not in (index.store_id, run and run.source_id):
        raise OtherRunError(
            f"{location} holds another store than the one that the loaded buffer was saved from. "
            f"Nothing was changed. To go on with the loaded steps, {_OWN_PATH}, to which they are "
            "copied. To go on with the steps that are there, do not load a buffer."
        )


def _where(location: str, table: str) -> str:
    return f"table {table!r} of {location}"
