"""One writer for each format that is exported to. Columns come flat, with "/" in their paths."""

import asyncio
import contextlib
import itertools
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from diskreplay import _extras, _nested, _threads
from diskreplay._arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import logs, minari
from diskreplay.formats.columns import (
    FLAT_NAMES,
    OWN_ATTRIBUTE,
    require,
)
from diskreplay.formats.flattening import unflattened

_BLOCK_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20
# What Python takes for an array or a text, besides its values.
_OBJECT_BYTES = 200
_LONGEST_ZARR_WAIT = 30.0
# The version whose layout is written.
_MINARI_VERSION = "0.5.3"

T = TypeVar("T")
Leaves = dict[str, Array]


class Piece(NamedTuple):
    """Some `rows` of an episode of `length` steps. `own` is what formats have no place for.

    Without a final observation, the one before it repeats.
    """

    episode_id: int
    length: int
    rows: slice
    leaves: Leaves
    own: dict[str, Any]


class Export(NamedTuple):
    """What is to be written. `listed` is `Store.episodes()`, and writers add to `notes`."""

    pieces: Iterator[Piece]
    listed: Mapping[str, Array]
    all_have_final_obs: bool
    notes: list[str]


def write_minari(export: Export, target: Path) -> None:
    """A dataset folder in Minari's HDF5 form. Frames stay lossless."""
    h5py, theirs = (
        _extras.require("h5py", "hdf5"),
        {ours: name for name, ours in minari.NAMES.items()},
    )
    (target / "data").mkdir(parents=True)
    spaces: dict[str, Any] = {}
    with h5py.File(target / "data/main_data.hdf5", "w", track_order=True) as root:
        episodes = itertools.groupby(export.pieces, lambda piece: piece.episode_id)
        for number, (_, pieces) in enumerate(episodes):
            group, led_to = root.create_group(f"episode_{number}"), Leaves()
            for _, length, rows, leaves, own in pieces:
                leaves = _with_rewards_and_flags(leaves, rows.stop - rows.start, export)
                led_to = _join_observations(leaves, led_to)
                require(columns := unflattened(leaves), "The table", "obs", "actions")
                spaces = spaces or {
                    "observation_space": _space(columns["obs"]),
                    "action_space": _space(columns["actions"]),
                }
                if not rows.start:
                    group.attrs.update(
                        {"id": number, "total_steps": length, OWN_ATTRIBUTE: json.dumps(own)}
                    )
                for path, leaf in _renamed(leaves, theirs).items():
                    total = length + (_top(path) == theirs["obs"])
                    _write_hdf5(group, path, leaf, rows.start, total)
    if not export.all_have_final_obs:
        export.notes.append("Where a final observation is unknown, the one before it is repeated.")
    about = {
        "total_episodes": len(export.listed["id"]),
        "total_steps": int(export.listed["length"].sum()),
    }
    more = {
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "dataset_id": target.name,
        "minari_version": _MINARI_VERSION,
    }
    (target / "data/metadata.json").write_text(
        json.dumps(about | more | {k: json.dumps(v) for k, v in spaces.items()})
    )


def write_d4rl(export: Export, target: Path) -> None:
    """Flat HDF5. An episode that no flag ends gets a timeout, by which D4RL's readers cut."""
    h5py, theirs = (
        _extras.require("h5py", "hdf5"),
        {ours: name for name, ours in FLAT_NAMES.items()},
    )
    stops = export.listed["length"].cumsum()
    with h5py.File(target, "w") as root:
        for start, leaves in _blocks(export):
            length = len(next(iter(leaves.values())))
            leaves = _with_rewards_and_flags(leaves, length, export)
            require(unflattened(leaves), "The table", "obs", "actions")
            _refuse_names(leaves, "episode_metas", "episode_terminals", "num_episodes")
            is_last = np.zeros(length, bool)
            first, last = stops.searchsorted([start, start + length], "right")
            is_last[stops[first:last] - start - 1] = True
            if (unflagged := is_last & ~(leaves["terminateds"] | leaves["truncateds"])).any():
                _note(export, "Episodes that no flag ends were given a timeout.")
            leaves["truncateds"] |= unflagged
            for path, leaf in _renamed(leaves, theirs).items():
                chunks = _chunk_shape(leaf, stops[-1])
                _write_hdf5(root, path, leaf, start, stops[-1], chunks=chunks, compression="gzip")
        root["episode_metas"] = json.dumps(export.listed["meta"].tolist())


def write_zarr(export: Export, target: Path) -> None:
    """The layout of diffusion_policy, in the Zarr version that it reads."""
    import zarr

    stops = export.listed["length"].cumsum()
    arrays: dict[str, Any] = {}

    def begin() -> zarr.Group:
        root = zarr.open_group(target, mode="w", zarr_format=2)
        root.attrs[OWN_ATTRIBUTE] = {"metas": export.listed["meta"].tolist()}
        root.create_array("meta/episode_ends", data=stops)
        return root

    def write(path: str, leaf: Array, start: int) -> None:
        if not start:
            dtype: Any = str if leaf.dtype.kind == "O" else leaf.dtype
            arrays[path] = root.create_array(
                f"data/{path}",
                shape=(int(stops[-1]), *leaf.shape[1:]),
                dtype=dtype,
                chunks=_chunk_shape(leaf, stops[-1]),
            )
        arrays[path][start : start + len(leaf)] = leaf

    root = _whole_zarr_call(begin)
    for start, leaves in _blocks(export):
        for path, leaf in _renamed(leaves, {"actions": "action"}).items():
            _whole_zarr_call(partial(write, path, leaf, start))


def _whole_zarr_call(call: Callable[[], T]) -> T:
    """Zarr's threads go on after an interrupt or an error, and would make removed folders again."""
    from zarr.core.sync import sync

    async def wait_for_other_writes() -> None:
        # The loop is shared, and two exports that fail at once would wait for each other.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=_LONGEST_ZARR_WAIT)

    def whole() -> T:
        try:
            return call()
        except Exception:
            sync(wait_for_other_writes())
            raise

    return _threads.uninterrupted(whole)


def write_npz(export: Export, target: Path) -> None:
    """An array for each column, and `episode_ends`."""
    with contextlib.ExitStack() as stack:
        spools: dict[str, _Spool] = {}

        def add(leaves: Leaves) -> None:
            for path, leaf in leaves.items():
                if path not in spools:
                    file = stack.enter_context(tempfile.TemporaryFile(dir=target.parent))
                    spools[path] = _Spool(file, leaf)
                spools[path].add(leaf)

        for _, leaves in _blocks(export):
            _refuse_names(leaves, "episode_ends", "episode_metas")
            add(leaves)
        metas = np.array(list(map(json.dumps, export.listed["meta"])), object)
        add({"episode_ends": export.listed["length"].cumsum(), "episode_metas": metas})
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path, spool in sorted(spools.items(), key=lambda each: each[1].is_text):
                with archive.open(f"{path}.npy", "w", force_zip64=True) as member:
                    spool.write_npy(member)


class _Spool:
    """An array that waits in a file. Text waits as JSON lines, until its width is known."""

    def __init__(self, file: IO[bytes], like: Array) -> None:
        self._file = file
        self._dtype, self._shape = like.dtype, like.shape[1:]
        self.is_text = like.dtype.kind == "O"
        self._rows, self._width = 0, 1

    def add(self, rows: Array) -> None:
        self._rows += len(rows)
        if not self.is_text:
            self._file.write(rows.tobytes())
            return
        self._width = max(self._width, max(map(len, rows)))
        self._file.write(json.dumps(rows.tolist()).encode() + b"\n")

    def write_npy(self, member: IO[bytes]) -> None:
        dtype = np.dtype(f"<U{self._width}") if self.is_text else self._dtype
        header = {"descr": dtype.str, "fortran_order": False, "shape": (self._rows, *self._shape)}
        np.lib.format.write_array_header_1_0(member, header)
        self._file.seek(0)
        if not self.is_text:
            shutil.copyfileobj(self._file, member)
            return
        size = max(_BLOCK_BYTES // dtype.itemsize, 1)
        for texts in map(json.loads, self._file):
            for start in range(0, len(texts), size):
                member.write(np.array(texts[start : start + size], dtype).tobytes())


def write_parquet(export: Export, target: Path) -> None:
    """A row a step, with `episode_id` and `timestep`. Tensors are flat lists with their shape."""
    pyarrow, parquet = (_extras.require(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))

    def with_places(piece: Piece) -> Leaves:
        timesteps = np.arange(piece.rows.start, piece.rows.stop)
        own = np.full(len(timesteps), "", object)
        own[0] = "" if piece.rows.start else json.dumps(piece.own)
        added = {
            "episode_id": np.full(len(timesteps), piece.episode_id),
            "timestep": timesteps,
            logs.OWN_META: own,
        }
        _refuse_names(piece.leaves, *added)
        return added | piece.leaves

    if not export.all_have_final_obs:
        export.notes.append("Where a final observation is unknown, the one before it is repeated.")
    with contextlib.ExitStack() as stack:
        writer = None
        for _, leaves in _joined(map(with_places, export.pieces)):
            arrays, fields = [], []
            for path, leaf in leaves.items():
                flat = pyarrow.array(leaf.reshape(-1))
                arrays.append(
                    flat
                    if leaf.ndim == 1
                    else pyarrow.FixedSizeListArray.from_arrays(flat, leaf[0].size)
                )
                shape = {"shape": ",".join(map(str, leaf.shape[1:]))} if leaf.ndim > 2 else None
                fields.append(pyarrow.field(path, arrays[-1].type, metadata=shape))
            schema = pyarrow.schema(fields)
            writer = writer or stack.enter_context(
                parquet.ParquetWriter(target, schema, compression="zstd")
            )
            writer.write_table(pyarrow.Table.from_arrays(arrays, schema=schema))


def _blocks(export: Export) -> Iterator[tuple[int, Leaves]]:
    """For a flat format, which has next observations for all steps or for none."""

    def kept(piece: Piece) -> Leaves:
        leaves = {
            p: leaf
            for p, leaf in piece.leaves.items()
            if export.all_have_final_obs or _top(p) != "next_obs"
        }
        if piece.own["has_final_obs"] and not export.all_have_final_obs:
            _note(export, "Some episodes lack their final observation, so all were left out.")
        if not piece.own["finished"]:
            _note(export, "This format does not mark unfinished episodes.")
        return leaves

    return _joined(map(kept, export.pieces))


def _joined(pieces: Iterator[Leaves]) -> Iterator[tuple[int, Leaves]]:
    start = 0
    while True:
        parts, size = [], 0
        while size < _BLOCK_BYTES and (leaves := next(pieces, None)) is not None:
            parts.append(leaves)
            size += sum(_size(leaf) + _OBJECT_BYTES for leaf in leaves.values())
        if not parts:
            return
        yield start, (block := _nested.joined(parts, "The columns"))
        start += len(next(iter(block.values())))


def _size(leaf: Array) -> int:
    """The bytes in memory."""
    return (
        sum(map(len, leaf)) + _OBJECT_BYTES * len(leaf) if leaf.dtype.kind == "O" else leaf.nbytes
    )


def _chunk_shape(leaf: Array, total_rows: int) -> tuple[int, ...]:
    """Whole rows, so that a block of steps touches few chunks."""
    return int(np.clip(_CHUNK_BYTES * len(leaf) // _size(leaf), 1, total_rows)), *leaf.shape[1:]


def _write_hdf5(
    group: Any, path: str, leaf: Array, start: int, total_rows: int, **options: Any
) -> None:
    """Write rows from `start` on. Row 0 makes the dataset."""
    dtype = _extras.require("h5py", "hdf5").string_dtype() if leaf.dtype.kind == "O" else leaf.dtype
    if len(leaf) == total_rows:  # One call is quicker, which counts where episodes are short.
        group.create_dataset(path, data=leaf, dtype=dtype, **options)
        return
    if not start:
        group.create_dataset(path, (total_rows, *leaf.shape[1:]), dtype, **options)
    group[path][start : start + len(leaf)] = leaf


def _join_observations(leaves: Leaves, led_to: Leaves) -> Leaves:
    """Replace `next_obs` by one more row of `obs`, and return that row.

    `led_to` is what was returned for the episode's piece before this one, if there is one.
    """
    last = {}
    for path in [path for path in leaves if _top(path) == "obs"]:
        obs, following = leaves[path], leaves.pop(f"next_{path}")
        pairs = (following[:-1], obs[1:]), (led_to.get(path, obs[:1]), obs[:1])
        if not all(np.array_equal(*pair, equal_nan=obs.dtype.kind == "f") for pair in pairs):
            raise FormatError("Minari cannot hold a next_obs that is not the next step's obs.")
        last[path] = following[-1:].copy()
        leaves[path] = np.concatenate([obs, last[path]])
    return last


def _with_rewards_and_flags(leaves: Leaves, length: int, export: Export) -> Leaves:
    if "rewards" not in leaves:
        _note(export, "The table has no rewards, so they were written as zeros.")
    flags = {
        name: leaves.get(name, np.zeros(length)).reshape(-1) != 0
        for name in ("terminateds", "truncateds")
    }
    return {"rewards": np.zeros(length, np.float32)} | leaves | flags


def _space(column: Any) -> dict[str, Any]:
    """Minari's description of the widest space for these values."""
    if isinstance(column, dict):
        return {"type": "Dict", "subspaces": {key: _space(each) for key, each in column.items()}}
    if isinstance(column, tuple):
        return {"type": "Tuple", "subspaces": list(map(_space, column))}
    if column.dtype.kind == "O":
        return {"type": "Text", "min_length": 0, "max_length": 1 << 22, "charset": ""}
    shape, kind = column.shape[1:], column.dtype.kind
    low, high = (
        (np.iinfo(column.dtype).min, np.iinfo(column.dtype).max)
        if kind in "iu"
        else (0, 1)
        if kind == "b"
        else (-np.inf, np.inf)
    )
    bounds = {"low": np.full(shape, low).tolist(), "high": np.full(shape, high).tolist()}
    return {"type": "Box", "dtype": column.dtype.name, "shape": list(shape), **bounds}


def _refuse_names(leaves: Leaves, *names: str) -> None:
    if taken := set(names) & set(map(_top, leaves)):
        raise FormatError(f"This format needs the column name {taken.pop()!r} itself.")


def _renamed(leaves: Leaves, names: Mapping[str, str]) -> Leaves:
    _refuse_names(leaves, *names.values())
    return {names.get(_top(p), _top(p)) + p[len(_top(p)) :]: leaf for p, leaf in leaves.items()}


def _top(path: str) -> str:
    return path.partition("/")[0]


def _note(export: Export, text: str) -> None:
    if text not in export.notes:
        export.notes.append(text)
