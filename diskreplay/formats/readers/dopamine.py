"""Reads the checkpoints of Dopamine's replay buffer, as the DQN Replay dataset has them.

A checkpoint is the whole ring. Counted from the first add, its rows are those from
`add_count - capacity` up to `add_count`, so the checkpoints of one run join into one sequence.
Before each episode come blank rows, one fewer than a stack has frames.
"""

import contextlib
import gzip
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import packed_arrays
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import blocks, npy, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import USUAL_NAMES, Joined, end_flags, require, rows_between
from diskreplay.formats.files import data_files
from diskreplay.formats.readers.flat import USUAL_TIME_LIMIT

_STORE = "$store$_"
_FILE = re.compile(r"(?P<name>.+)_ckpt\.(?P<number>\d+)\.gz")
_BASICS = ("observation", "action", "reward", "terminal")
_USUAL_STACK = 4
_NAME_THE_LIMIT = (
    "Pass the run's step limit, which is 27000 for Dopamine's Atari, as max_episode_steps= or "
    "--max-episode-steps."
)


@dataclass
class _Run:
    """The rows of checkpoints that follow one another, from add number `start` up to `stop`."""

    parts: list[dict[str, Any]]
    start: int
    stop: int
    padding: int
    # The add numbers of the episodes' last rows, which Dopamine lists since April 2022.
    ends: set[int] | None
    meta: dict[str, Any]

    def leaves(self) -> dict[str, Any]:
        return {name: Joined([part[name] for part in self.parts]) for name in self.parts[0]}


def is_checkpoint(file: Path) -> bool:
    """Whether it is named like one of a checkpoint's files."""
    return _FILE.fullmatch(file.name) is not None


def read(source: Path, assembler: Assembler) -> None:
    """A folder of checkpoints, or of such folders; or the one checkpoint that a file belongs to."""
    folders: dict[Path, dict[int, dict[str, Path]]] = {}
    given = _FILE.fullmatch(source.name) if source.is_file() else None
    for file in (
        sorted(source.parent.glob(f"*.{given['number']}.gz")) if given else data_files(source)
    ):
        if found := _FILE.fullmatch(file.name):
            checkpoints = folders.setdefault(file.parent, {})
            checkpoints.setdefault(int(found["number"]), {})[found["name"]] = file
    assembler.note_if_no_final_obs({})
    for folder, checkpoints in folders.items():
        meta = {"run": str(folder.relative_to(source))} if len(folders) > 1 else {}
        with contextlib.ExitStack() as streams:
            runs: list[_Run] = []
            for number, files in sorted(checkpoints.items()):
                run = _checkpoint(files, f"checkpoint {number} in {folder}", streams, meta)
                if runs and _extend(runs[-1], run):
                    assembler.note(
                        "Checkpoints were joined, and the rows that they share come once."
                    )
                else:
                    runs.append(run)
            for run in runs:
                _read_run(run, str(folder), assembler)


def _checkpoint(
    files: dict[str, Path], where: str, streams: contextlib.ExitStack, meta: dict[str, Any]
) -> _Run:
    def array(name: str) -> Any:
        stream: Any = streams.enter_context(gzip.GzipFile(files[name]))
        leaf = npy.leaf(str(files[name]), stream)
        if leaf is None:
            raise FormatError(f"{files[name]} is a pickle, which could run code, and is not read.")
        return leaf

    require(files, where, "add_count", *(_STORE + name for name in _BASICS))
    leaves = {name.removeprefix(_STORE): array(name) for name in files if name.startswith(_STORE)}
    added, capacity = int(array("add_count")), blocks.row_count(leaves, where)
    cursor, stack = added % capacity, _USUAL_STACK
    if "invalid_range" in files and added:
        # It reaches from the update horizon before the cursor to a stack after it.
        invalid = sizes.whole("invalid_range", array("invalid_range"))
        stack = len(invalid) - int((cursor - invalid[0]) % capacity)
    if added < 0 or stack < 1:
        raise FormatError(f"The add_count of {where} does not agree with its invalid_range.")
    spans = [(cursor, capacity)] * (added >= capacity) + [(0, cursor)]
    parts = [rows_between(leaves, *span) for span in spans]
    start, ends = max(added - capacity, 0), None
    if file := files.get("episode_end_indices"):
        with gzip.open(file) as stream:
            rows = packed_arrays.plain_data(stream.read(packed_arrays.LARGEST_PIECE))
        ends = {start + (int(row) - start) % capacity for row in rows}
    return _Run(parts, start, added, stack - 1, ends, meta)


def _extend(run: _Run, later: _Run) -> bool:
    """Add the new rows of a later checkpoint, if it goes on where the run stands."""
    if not run.start <= later.start <= run.stop <= later.stop or not run.stop:
        return False
    own, leaves, shared = run.leaves(), later.leaves(), run.stop - later.start
    if own.keys() != leaves.keys() or (run.ends is None) != (later.ends is None):
        return False
    for name in _BASICS[1:]:
        if not np.array_equal(own[name][later.start - run.start :], leaves[name][:shared]):
            return False
    run.parts.append(rows_between(leaves, shared, later.stop - later.start))
    run.stop, run.ends = later.stop, None if run.ends is None else run.ends | (later.ends or set())
    return True


def _read_run(run: _Run, where: str, assembler: Assembler) -> None:
    leaves = run.leaves()
    if run.start:
        assembler.note("The ring has wrapped, so its oldest episode may lack its start.")
    is_set = {name: np.zeros(run.stop - run.start, bool) for name in _BASICS}
    start = 0
    for block in blocks.of({name: leaves[name] for name in _BASICS}, where):
        rows = slice(start, start := start + blocks.length(block))
        for name, leaf in block.items():
            is_set[name][rows] = leaf.reshape(len(leaf), -1).any(axis=1)
    if "terminateds" not in assembler.choices.mapping:
        del leaves["terminal"]
    columns = assembler.naming.columns(leaves, USUAL_NAMES, where, "obs", "actions")
    # Before 2021, Dopamine marked a time limit as terminal.
    assembler.done_flags.watch("terminal" if run.ends is None else None)
    for start, stop, is_over in _episodes(run, is_set, assembler, where):
        flags = end_flags(stop - start, is_terminal=is_set["terminal"][stop - 1], is_over=is_over)
        steps = rows_between(columns, start, stop) | flags
        assembler.episode(steps, run.meta, where, finished=False)


def _episodes(
    run: _Run, is_set: dict[str, Array], assembler: Assembler, where: str
) -> Iterator[tuple[int, int, bool]]:
    """The start and the stop of each, and whether it is over."""
    is_blank, padding = ~np.any(list(is_set.values()), axis=0), run.padding
    limit = assembler.choices.max_episode_steps
    stops = set((np.flatnonzero(is_set["terminal"]) + 1).tolist())
    stops |= {end - run.start + 1 for end in run.ends or () if end < run.stop}
    start = int(np.append(is_blank[:padding], False).argmin())
    if run.ends is None and padding:
        # From January 2021 to April 2022, only its padding shows a time limit. That is clear,
        # unless the environment has blank observations of its own.
        edges = np.flatnonzero(np.diff(is_blank[start:], prepend=False, append=False)) + start
        gaps = {first for first, last in edges.reshape(-1, 2).tolist() if last - first >= padding}
        if np.count_nonzero(~is_set["observation"][start:]) == padding * len(gaps):
            stops |= gaps
        elif not limit and (doubtful := gaps - stops):
            raise FormatError(
                f"In {where}, the blank rows from {min(doubtful):,} on may be steps, or follow a "
                f"time limit. {_NAME_THE_LIMIT}"
            )
    elif run.ends is None:  # With a stack of one, nothing shows a time limit.
        if not (limit or stops) and len(is_blank) > USUAL_TIME_LIMIT:
            raise FormatError(
                f"{where} has no terminal in {len(is_blank):,} rows. {_NAME_THE_LIMIT}"
            )
        if limit and run.start:
            assembler.note(
                "The rows up to the first terminal were left out: their step is unknown."
            )
            start = min(stops, default=len(is_blank))
    for end in sorted({*stops, len(is_blank)}):
        while start < end:
            stop = min(end, start + limit) if limit else end
            yield start, stop, stop in stops or stop - start == limit
            if not is_blank[stop : (start := stop + padding)].all():
                raise FormatError(
                    f"In {where}, an episode is not followed by the {padding} blank rows that a "
                    f"stack of {padding + 1} frames has. Put the checkpoint's invalid_range file "
                    "beside it, and check any max_episode_steps."
                )
