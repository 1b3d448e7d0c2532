"""Gives each trial of a Tune sweep a store of its own, though all have one `path`.

The first trial to add has `path` itself, as a run outside Tune does. Each further one has
`trials/<its name>` within that.
"""

import os
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ray import tune

from diskreplay._runtime import processes
from diskreplay.integrations import _notes
from diskreplay.integrations._buffer_place import Place
from diskreplay.integrations._joining import is_filled_by_buffer
from diskreplay.maintenance.copying import copy
from diskreplay.storage import names, training_runs
from diskreplay.storage.index import Index
from diskreplay.store.store import Store, handle_of

# Tune sets it in a trial's process, before it moves that to a folder which no restore finds again.
_FIRST_DIRECTORY = "TUNE_ORIG_WORKING_DIR"
# An algorithm discards the id that Tune passes it. So it goes by that folder, which ends with
# <start of the sweep>/<experiment>/working_dirs/<trial>. Only the start changes in a restore.
_TRIALS_PARENT = "working_dirs"

# By trial id, the first algorithm that it has built in this process.
_first_algorithms: dict[str, weakref.ref[Any]] = {}


class Trial(NamedTuple):
    """`is_first` is false for the further algorithms that a trial's function builds."""

    id: str
    sweep: str
    working_directory: str
    is_first: bool

    def locate(self, place: Place, lineages: Collection[str], *, is_loaded: bool) -> str:
        """Where its steps are, or will be. If it begins with those at `path`, it copies them."""
        base, table = place.location or "", place.table
        own = f"{base}/{names.TRIALS}/{names.folder_for(self.id)}"
        if (index := place.index_at(base)) is None:
            return base
        if (at_own := place.index_at(own)) is not None and at_own.tables:
            return own
        run, is_filled = training_runs.run_of(index, table), is_filled_by_buffer(index, table)
        if run is not None and run.trial == self.id:
            return base
        resumes = place.resume or is_loaded or _notes.is_among(lineages, index, table)
        # Version 1.1 noted no run, and had a path for each trial.
        is_earlier_own = run is None and is_filled and resumes and not place.resume
        if is_earlier_own or (run is None and not index.table(table).live):
            return base
        if not is_loaded and self._begins_with(index, place, resumes=resumes):
            copy(base, own, table=table, storage_options=place.storage_options)
        return own

    def owns(self, store: Store, place: Place) -> bool:
        """Whether no other trial can have a right to this table."""
        run = training_runs.run_of(handle_of(store).index, place.table)
        return store.path != place.location or (run is not None and run.trial == self.id)

    def _begins_with(self, index: Index, place: Place, *, resumes: bool) -> bool:
        """A recording is for every trial; an earlier run's steps, for those that resume."""
        if not index.table(place.table).live:
            return False
        if (run := training_runs.run_of(index, place.table)) is None or run.trial is None:
            return resumes or not is_filled_by_buffer(index, place.table)
        is_running = any(processes.is_running(member.process) for member in run.members.values())
        return place.resume and not (run.sweep == self.sweep or is_running)


def trial_of(algorithm: Any) -> Trial | None:
    """The trial that is the algorithm, or whose function has built it."""
    if (directory := os.environ.get(_FIRST_DIRECTORY)) is None:
        return None
    folder = Path(algorithm.logdir)
    if folder.parent.name == _TRIALS_PARENT:
        start, experiment, _, name = folder.parts[-4:]
    elif (name := tune.get_context().get_trial_id()) is not None:
        # Ids such as 1a2b3_00000 begin alike within a sweep.
        start, experiment = name.partition("_")[0], tune.get_context().get_experiment_name()
    else:
        return None
    trial_id = f"{name}-of-{experiment}"
    is_first = _first_algorithms.setdefault(trial_id, weakref.ref(algorithm))() is algorithm
    return Trial(trial_id, f"{start}/{experiment}", directory, is_first)
