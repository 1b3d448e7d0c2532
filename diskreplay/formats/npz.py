"""Reads the several layouts of `.npz`."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from diskreplay import _memory, _nested
from diskreplay._arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import (
    USUAL_NAMES,
    Columns,
    Mapped,
    last_row_flag,
    renamed,
    require,
)
from diskreplay.formats.files import data_files, open_zip
from diskreplay.formats.flattening import unflattened


def read(source: Path, assembler: Assembler) -> None:
    """Flat, imitation, Stable-Baselines, OGBench, or a file for each episode."""
    for file in data_files(source):
        if source.is_dir() and file.suffix != ".npz":
            assembler.note(f"Files that are no .npz, such as {file.name!r}, were left out.")
            continue
        with _members(file, assembler) as leaves:
            if "episode_ends" in leaves and "episode_metas" in leaves:
                _read_own(leaves, file, assembler)
            elif "indices" in leaves and "acts" in leaves:
                _read_imitation(leaves, file, assembler)
            elif "action" in leaves and ("discount" in leaves or "is_first" in leaves):
                _read_episode_file(leaves, file, assembler)
            else:
                _read_flat(leaves, file, assembler)


def _read_own(leaves: dict[str, Any], file: Path, assembler: Assembler) -> None:
    stops, metas = sizes.whole(leaves, "episode_ends"), leaves.pop("episode_metas")
    assembler.note_if_no_final_obs(columns := unflattened(leaves))
    texts = (metas[row : row + 1][0] for row in range(len(metas)))
    assembler.flat(columns, str(file), stops, map(json.loads, texts))


def _read_imitation(leaves: dict[str, Any], file: Path, assembler: Assembler) -> None:
    bounds = [0, *sizes.whole(leaves, "indices").tolist(), len(leaves["acts"])]
    terminal, obs = sizes.whole(leaves, "terminal"), leaves.pop("obs")
    if len(obs) != bounds[-1] + len(terminal) or len(terminal) != len(bounds) - 1:
        raise FormatError(f"In {file}, obs must have one row more for each episode than acts.")
    assembler.note("`terminal` became `terminateds`, though imitation sets it for time limits too.")
    steps = assembler.rows_only(renamed(leaves, USUAL_NAMES), bounds[-1])
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        columns: Columns = {name: _rows(leaf, start, stop) for name, leaf in steps.items()}
        columns["obs"] = _rows(obs, start + number, stop + number + 1)
        columns["terminateds"] = last_row_flag(stop - start, bool(terminal[number]))
        assembler.episode(columns, {}, f"episode {number} of {file}")


def _read_episode_file(leaves: dict[str, Any], file: Path, assembler: Assembler) -> None:
    assembler.note("Each file's first action and reward are dummies, and were left out.")
    count = len(leaves["action"]) - 1
    name = next((name for name in ("observation", "image") if name in leaves), None)
    outcomes = {"action", "reward", "discount", "done", "is_first", "is_last", "is_terminal"}
    observed = {key: leaf for key, leaf in leaves.items() if key not in outcomes}
    columns = {
        key: Mapped(leaves[key], rows=range(1, count + 1))
        for key in sorted(outcomes & leaves.keys())
    }
    if name is not None and len(observed) > 1:
        assembler.note(f"{name!r} is `obs`. The other arrays are as they were after each action.")
        columns |= {
            key: Mapped(leaf, rows=range(1, count + 1))
            for key, leaf in observed.items()
            if key != name
        }
    terminal = (
        leaves["is_terminal"][count:] != 0
        if "is_terminal" in leaves
        else leaves["discount"][count:] == 0
    )
    flags = {
        "terminateds": last_row_flag(count, terminal.all()),
        "truncateds": last_row_flag(count, not terminal.all()),
    }
    steps = renamed(columns, {"action": "actions", "reward": "rewards"})
    assembler.episode(
        {"obs": observed[name] if name else observed, **steps, **flags},
        {"file": file.name},
        str(file),
    )


def _read_flat(leaves: dict[str, Any], file: Path, assembler: Assembler) -> None:
    stops = sizes.whole(leaves, "episode_ends") if "episode_ends" in leaves else None
    columns = renamed(unflattened(leaves), USUAL_NAMES)
    if stops is None:
        require(columns, file, "obs", "actions")
    count = len(next(_nested.leaves(columns.get("actions", columns))))
    if (
        "terminals" in leaves
        and not {"rewards", "next_obs", "truncateds"} & columns.keys()
        and stops is None
    ):
        assembler.note("As in OGBench, a row with `terminals` is only the final observation.")
        ends = np.flatnonzero(sizes.whole(columns, "terminateds")) + 1
        for start, stop in itertools.pairwise([0, *ends.tolist(), count]):
            steps = {
                n: _rows(c, start, stop - (n != "obs" and stop in ends)) for n, c in columns.items()
            }
            if start < stop:
                assembler.episode(steps, {}, str(file), finished=stop in ends)
        return
    if "obs" in columns and len(next(_nested.leaves(columns["obs"]))) == count + 1:
        assembler.episode(columns, {"file": file.name}, str(file))
        return
    if "episode_starts" in columns:
        stops = np.append(np.flatnonzero(sizes.whole(columns, "episode_starts")), count)
    elif stops is None and not {"terminateds", "truncateds"} & columns.keys():
        assembler.note(
            "There are no flags: episodes end with their file, or where next_obs is not the next "
            "obs."
        )
        stops = (
            _jumps(columns["obs"], columns["next_obs"])
            if "next_obs" in columns
            else np.array([count])
        )
    assembler.note_if_no_final_obs(columns)
    assembler.flat(assembler.rows_only(columns, count), str(file), stops)


def _rows(leaf: Any, start: int, stop: int) -> Mapped:
    return Mapped(leaf, rows=range(len(leaf))[start:stop])


def _jumps(obs: Any, next_obs: Any) -> Array:
    stops, size = [], max((1 << 24) // sizes.row_bytes(obs), 1)
    for start in range(1, len(obs), size):
        after = obs[start : start + size]
        differs = (next_obs[start - 1 : start - 1 + len(after)] != after).reshape(len(after), -1)
        stops.append(start + np.flatnonzero(differs.any(axis=1)))
    return np.concatenate([*stops, [len(obs)]])


class _Member:
    """An array in an archive, read as it is sliced. Reading forwards is quick."""

    def __init__(self, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self._stream, self._start = stream, stream.tell()
        self._row_bytes = sizes.row_bytes(self)
        # The last row read, since a block of observations begins with the last of the one before.
        self._last_row = b""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        own = range(len(self))[rows]
        place, known = self._start + own.start * self._row_bytes, b""
        if self._stream.tell() - place == len(self._last_row) and len(own):
            known = self._last_row
        else:
            self._stream.seek(place)
        data = known + self._stream.read(len(own) * self._row_bytes - len(known))
        self._last_row = data[-self._row_bytes :]
        return np.frombuffer(data, self.dtype).reshape(len(own), *self.shape[1:])


@contextlib.contextmanager
def _members(file: Path, assembler: Assembler) -> Iterator[dict[str, Any]]:
    npy, found = np.lib.format, dict[str, Any]()
    with open_zip(file) as archive, contextlib.ExitStack() as streams:
        for entry in archive.namelist():
            name, stream = entry.removesuffix(".npy"), streams.enter_context(archive.open(entry))
            is_old = npy.read_magic(stream) == (1, 0)
            shape, is_fortran, dtype = (
                npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            )(stream)
            if dtype.hasobject:
                assembler.note(f"{name!r} is a pickle, which could run code, and was left out.")
                continue
            found[name] = _Member(stream, shape, dtype)
            sizes.check_array(f"{name!r} in {file}", found[name])
            if is_fortran:
                found[name] = _fortran_array(f"{name!r} in {file}", stream, shape, dtype)
        yield found


def _fortran_array(
    label: str, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Array:
    """Each of its rows is spread over all of it, so it is read whole."""
    size, most = math.prod(shape) * dtype.itemsize, _memory.memory_limit() // 4
    if size > most:
        raise FormatError(
            f"{label} is in Fortran order, so its {size:,} bytes would be read whole, and the most "
            f"is a quarter of the memory ({most:,}). Save np.ascontiguousarray of it."
        )
    return np.frombuffer(stream.read(size), dtype).reshape(shape, order="F")
