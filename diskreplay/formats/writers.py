"""One writer for each format that is exported to. Columns come flat, with "/" in their paths."""

import contextlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay import _extras, _nested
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
# The version whose layout is written.
_MINARI_VERSION = "0.5.3"

Leaves = dict[str, Array]


class Episode(NamedTuple):
    """`own` is what formats have no place for. Without a final observation, the last repeats."""

    id: int
    length: int
    leaves: Leaves
    own: dict[str, Any]


class Export(NamedTuple):
    """What is to be written. `listed` is `Store.episodes()`, and writers add to `notes`."""

    episodes: Callable[[], Iterator[Episode]]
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
        for number, (_, length, leaves, own) in enumerate(export.episodes()):
            leaves = _with_rewards_and_flags(leaves, length, export)
            for path in [path for path in leaves if _top(path) == "obs"]:
                following = leaves.pop(f"next_{path}")
                if not np.array_equal(
                    following[:-1], leaves[path][1:], equal_nan=following.dtype.kind == "f"
                ):
                    raise FormatError(
                        "Minari cannot hold a next_obs that is not the next step's obs."
                    )
                leaves[path] = np.concatenate([leaves[path], following[-1:]])
            require(columns := unflattened(leaves), "The table", "obs", "actions")
            if not spaces:
                spaces = {
                    "observation_space": _space(columns["obs"]),
                    "action_space": _space(columns["actions"]),
                }
            group = root.create_group(f"episode_{number}")
            group.attrs.update(
                {"id": number, "total_steps": length, OWN_ATTRIBUTE: json.dumps(own)}
            )
            for path, leaf in _renamed(leaves, theirs).items():
                group.create_dataset(
                    path, data=leaf, dtype=h5py.string_dtype() if leaf.dtype.kind == "O" else None
                )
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
            is_last = np.isin(np.arange(start, start + length) + 1, stops)
            if (unflagged := is_last & ~(leaves["terminateds"] | leaves["truncateds"])).any():
                _note(export, "Episodes that no flag ends were given a timeout.")
            leaves["truncateds"] |= unflagged
            for path, leaf in _renamed(leaves, theirs).items():
                if not start:
                    dtype = h5py.string_dtype() if leaf.dtype.kind == "O" else leaf.dtype
                    root.create_dataset(
                        path, (stops[-1], *leaf.shape[1:]), dtype, compression="gzip"
                    )
                root[path][start : start + length] = leaf
        root["episode_metas"] = json.dumps(export.listed["meta"].tolist())


def write_zarr(export: Export, target: Path) -> None:
    """The layout of diffusion_policy, in the Zarr version that it reads."""
    import zarr

    stops = export.listed["length"].cumsum()
    root = zarr.open_group(target, mode="w", zarr_format=2)
    root.attrs[OWN_ATTRIBUTE] = {"metas": export.listed["meta"].tolist()}
    root.create_array("meta/episode_ends", data=stops)
    arrays: dict[str, Any] = {}
    for start, leaves in _blocks(export):
        for path, leaf in _renamed(leaves, {"actions": "action"}).items():
            if not start:
                chunks = (
                    int(np.clip(_CHUNK_BYTES // leaf[:1].nbytes, 1, stops[-1])),
                    *leaf.shape[1:],
                )
                dtype: Any = str if leaf.dtype.kind == "O" else leaf.dtype
                arrays[path] = root.create_array(
                    f"data/{path}",
                    shape=(int(stops[-1]), *leaf.shape[1:]),
                    dtype=dtype,
                    chunks=chunks,
                )
            arrays[path][start : start + len(leaf)] = leaf


def write_npz(export: Export, target: Path) -> None:
    """An array for each column, and `episode_ends`. Text is held in memory until the end."""
    stops = export.listed["length"].cumsum()
    whole: dict[str, Any] = {
        "episode_ends": stops,
        "episode_metas": list(map(json.dumps, export.listed["meta"])),
    }
    with contextlib.ExitStack() as stack:
        spools: dict[str, Any] = {}
        for _, leaves in _blocks(export):
            _refuse_names(leaves, "episode_ends", "episode_metas")
            for path, leaf in leaves.items():
                if leaf.dtype.kind == "O":
                    whole.setdefault(path, []).extend(leaf)
                    continue
                if path not in spools:
                    spools[path] = stack.enter_context(tempfile.TemporaryFile(dir=target.parent))
                    header = {
                        "descr": leaf.dtype.str,
                        "fortran_order": False,
                        "shape": (int(stops[-1]), *leaf.shape[1:]),
                    }
                    np.lib.format.write_array_header_1_0(spools[path], header)
                spools[path].write(leaf.tobytes())
        archive = stack.enter_context(
            zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
        )
        for path in (*spools, *whole):
            with archive.open(f"{path}.npy", "w", force_zip64=True) as member:
                if path in whole:
                    np.save(member, np.array(whole[path]), allow_pickle=False)
                else:
                    spools[path].seek(0)
                    shutil.copyfileobj(spools[path], member)


def write_parquet(export: Export, target: Path) -> None:
    """A row a step, with `episode_id` and `timestep`. Tensors are flat lists with their shape."""
    pyarrow, parquet = (_extras.require(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))

    def with_places(episode: Episode) -> Leaves:
        own = np.array([json.dumps(episode.own), *[""] * (episode.length - 1)], object)
        added = {
            "episode_id": np.full(episode.length, episode.id),
            "timestep": np.arange(episode.length),
            logs.OWN_META: own,
        }
        _refuse_names(episode.leaves, *added)
        return added | episode.leaves

    if not export.all_have_final_obs:
        export.notes.append("Where a final observation is unknown, the one before it is repeated.")
    with contextlib.ExitStack() as stack:
        writer = None
        for _, leaves in _joined(map(with_places, export.episodes())):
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

    def kept(episode: Episode) -> Leaves:
        leaves = {
            p: leaf
            for p, leaf in episode.leaves.items()
            if export.all_have_final_obs or _top(p) != "next_obs"
        }
        if episode.own["has_final_obs"] and not export.all_have_final_obs:
            _note(export, "Some episodes lack their final observation, so all were left out.")
        if not episode.own["finished"]:
            _note(export, "This format does not mark unfinished episodes.")
        return leaves

    return _joined(map(kept, export.episodes()))


def _joined(episodes: Iterator[Leaves]) -> Iterator[tuple[int, Leaves]]:
    start = 0
    while True:
        parts, size = [], 0
        while size < _BLOCK_BYTES and (leaves := next(episodes, None)) is not None:
            parts.append(leaves)
            size += sum(leaf.nbytes + 200 for leaf in leaves.values())
        if not parts:
            return
        yield start, (block := _nested.joined(parts, "The columns"))
        start += len(next(iter(block.values())))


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
