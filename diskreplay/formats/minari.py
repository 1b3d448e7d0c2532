"""Reads Minari datasets, in HDF5, Arrow or Parquet."""

import io
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay import _extras, _nested
from diskreplay._arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import arrow, hdf5, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import (
    OWN_ATTRIBUTE,
    Columns,
    Mapped,
    renamed,
    require,
)
from diskreplay.formats.files import in_natural_order
from diskreplay.formats.flattening import unflattened

NAMES = {"observations": "obs", "terminations": "terminateds", "truncations": "truncateds"}
_SPACES = {"obs": "observation_space", "actions": "action_space"}


def data_folder(source: Path) -> Path | None:
    """The folder with `metadata.json`, given the dataset, that folder, or its HDF5 file."""
    folders = (
        (source / "data", source)
        if source.is_dir()
        else (source.parent,) * (source.name == "main_data.hdf5")
    )
    return next((folder for folder in folders if (folder / "metadata.json").is_file()), None)


def read(source: Path, assembler: Assembler) -> None:
    """Each episode has one more observation than steps."""
    folder = data_folder(source)
    about = sizes.json_file(folder / "metadata.json") if folder else {}
    spaces = {name: json.loads(about[key]) for name, key in _SPACES.items() if key in about}
    described = {_SPACES[name]: _as_ours(space) for name, space in spaces.items()}
    assembler.describe({"id": json.loads(about.get("env_spec") or "{}").get("id"), **described})
    is_hdf5 = about.get("data_format", "hdf5") == "hdf5"
    file = folder / "main_data.hdf5" if folder else source
    for where, columns, meta in (
        _from_hdf5(file, assembler) if is_hdf5 else _from_arrow(file.parent)
    ):
        columns = {
            name: column
            for name, column in renamed(columns, NAMES).items()
            if list(_nested.leaves(column))
        }
        require(columns, where, "obs", "actions", "rewards")
        for name, space in spaces.items():
            columns[name] = _decoded(space, columns[name], assembler)
        count = len(next(_nested.leaves(columns["obs"]))) - 1
        if "infos" in columns and len(next(_nested.leaves(columns["infos"]))) > count:
            assembler.note("Each episode's first info, that of its reset, was left out.")
            columns["infos"] = _nested.mapped(
                lambda leaf: Mapped(leaf, rows=range(1, len(leaf))), columns["infos"]
            )
        own = json.loads(meta.pop(OWN_ATTRIBUTE, "{}"))
        for name in columns if not is_hdf5 or not own.get("has_final_obs", True) else ():
            if name != "obs" or is_hdf5:  # Arrow pads the other columns to the length of `obs`.
                columns[name] = _nested.mapped(
                    lambda leaf, count=count: Mapped(leaf, rows=range(count)), columns[name]
                )
        meta = own.get("meta", {k: v for k, v in meta.items() if not k.startswith("rewards_")})
        assembler.episode(columns, meta, where, finished=own.get("finished", True))


def _from_hdf5(file: Path, assembler: Assembler) -> Iterator[tuple[str, Columns, dict[str, Any]]]:
    with hdf5.opened(file) as root:
        for name in sorted(root, key=in_natural_order):
            yield (
                f"{name} of {file}",
                unflattened(hdf5.datasets(root[name])),
                hdf5.attributes(root[name], assembler),
            )


def _from_arrow(folder: Path) -> Iterator[tuple[str, Columns, dict[str, Any]]]:
    for episode in sorted(
        (each for each in folder.iterdir() if each.name.isdecimal()), key=in_natural_order
    ):
        parts = sorted(episode.glob("part-*"), key=in_natural_order)
        if not parts:
            raise FormatError(f"{episode} has no part file, so the dataset is incomplete.")
        about = episode / "metadata.json"
        yield (
            str(episode),
            arrow.whole_table(parts),
            sizes.json_file(about) if about.exists() else {},
        )


def _decoded(space: Mapping[str, Any], column: Any, assembler: Assembler) -> Any:
    if space["type"] == "Dict":
        return {
            key: _decoded(space["subspaces"][key], each, assembler) for key, each in column.items()
        }
    if space["type"] == "Tuple":
        parts = (
            column if isinstance(column, tuple) else [column[str(i)] for i in range(len(column))]
        )
        return tuple(
            _decoded(own, each, assembler)
            for own, each in zip(space["subspaces"], parts, strict=True)
        )
    shape = tuple(space.get("shape", column.shape[1:]))
    if space["type"] == "Box" and (
        column.dtype.kind == "O" or np.prod(column.shape[1:]) != np.prod(shape)
    ):
        sizes.check_step(f"The space of shape {shape}", math.prod(shape))
        assembler.note("Frames were stored as JPEG, so they differ slightly from the real ones.")
        return Mapped(column, lambda rows: _frames(rows, shape))
    return (
        column
        if column.shape[1:] == shape
        else Mapped(column, lambda rows: rows.reshape(-1, *shape))
    )


def _frames(rows: Any, shape: tuple[int, ...]) -> Array:
    image = _extras.require("PIL.Image", "images")
    frames = np.empty((len(rows), *shape), np.uint8)
    for frame, row in zip(frames, rows, strict=True):
        opened = image.open(io.BytesIO(bytes(row)), formats=["JPEG", "PNG"])
        if opened.width * opened.height > frame.size:
            raise FormatError(
                f"A frame has {opened.width} x {opened.height} pixels, but its space has the "
                f"shape {shape}. Correct the space in metadata.json."
            )
        frame[:] = np.asarray(opened).reshape(shape)
    return frames


def _as_ours(space: Any) -> Any:
    """Minari's description of a space, in the form that `Store.environment` has."""
    if isinstance(space, list):
        return list(map(_as_ours, space))
    if not isinstance(space, dict):
        return str(space) if isinstance(space, float) and np.isinf(space) else space
    if space.get("type") == "Box":
        bounds = {name: np.unique(space[name]).tolist() for name in ("low", "high")}
        space = space | {name: values[0] for name, values in bounds.items() if len(values) == 1}
    is_parent = space.get("type") in ("Dict", "Tuple")
    return {
        "spaces" if is_parent and k == "subspaces" else k: _as_ours(v) for k, v in space.items()
    }
