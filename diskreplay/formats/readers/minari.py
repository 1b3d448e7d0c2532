"""Reads Minari datasets, in HDF5, Arrow or Parquet."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import FormatError
from diskreplay.formats import arrow, blocks, hdf5, images, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import (
    OWN_ATTRIBUTE,
    Columns,
    Mapped,
    require,
    rows_between,
)
from diskreplay.formats.files import in_natural_order
from diskreplay.formats.flattening import INFOS_AS_TEXT, flat_path, flattened, unflattened
from diskreplay.offline.redaction import SPEC_KEYS

NAMES = {"observations": "obs", "terminations": "terminateds", "truncations": "truncateds"}
SPACES = {"observations": "observation_space", "actions": "action_space"}
# Marks an episode of our exports whose truncation the store did not have.
ADDED_TRUNCATION = "added_truncation"
# Of the metadata: what only describes these files.
_LAYOUT_KEYS = {
    *SPACES.values(),
    *("total_episodes", "total_steps", "dataset_size", "dataset_id"),
    *("data_format", "jpeg_encoding", "minari_version"),
}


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
    spaces = {
        name: json.loads(about[key], object_hook=_with_short_bounds)
        for name, key in SPACES.items()
        if key in about
    }
    _describe(about, spaces, assembler)
    is_hdf5 = about.get("data_format", "hdf5") == "hdf5"
    file = folder / "main_data.hdf5" if folder else source
    for where, stored, meta in _from_hdf5(file, assembler) if is_hdf5 else _from_arrow(file.parent):
        require(stored, where, "observations", "actions")
        if own := json.loads(meta.pop(OWN_ATTRIBUTE, "{}")):
            assembler.keep_own({})  # Early exports are marked only here.
        if own.get(ADDED_TRUNCATION):
            stored["truncations"] = Mapped(stored["truncations"], np.zeros_like)
        stored |= {name: _decoded(space, stored[name], assembler) for name, space in spaces.items()}
        count = blocks.length(stored["actions"]) - (not is_hdf5)
        if INFOS_AS_TEXT in stored:  # Ours has all of them, and its arrays only some.
            stored.pop("infos", None)
        if blocks.length(stored.get("infos", ())) > count:
            if not own:
                assembler.note("Each episode's first info, that of its reset, was left out.")
            stored["infos"] = rows_between(stored["infos"], 1, count + 1)
        for name in stored if not is_hdf5 or not own.get("has_final_obs", True) else ():
            if name != "observations" or is_hdf5:  # Arrow pads the other columns to its length.
                stored[name] = rows_between(stored[name], 0, count)
        columns = assembler.naming.columns(flattened(stored), NAMES, where, "obs", "actions")
        meta = own.get("meta", {k: v for k, v in meta.items() if not k.startswith("rewards_")})
        assembler.episode(columns, meta, where, finished=own.get("finished", True))


def space_shape(space: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The shape of a space's values, or None if they are no arrays."""
    match space.get("type"):
        case "Box":
            return tuple(space["shape"])
        case "Discrete":
            return ()
        case "MultiDiscrete":
            return tuple(np.shape(space["nvec"]))
        case "MultiBinary":
            return tuple(np.ravel(space["n"]).tolist())
    return None


def _describe(about: Mapping[str, Any], spaces: Mapping[str, Any], assembler: Assembler) -> None:
    if OWN_ATTRIBUTE in about:
        assembler.keep_own(about[OWN_ATTRIBUTE])
        return
    attrs = {
        key: value for key, value in about.items() if key not in _LAYOUT_KEYS and value is not None
    }
    attrs |= {key: json.loads(attrs[key]) for key in SPEC_KEYS if key in attrs}
    assembler.keep_attrs(attrs)
    # Where the user has chosen other arrays, the spaces do not describe them.
    is_whole = not assembler.choices.in_use()
    described = {SPACES[name]: _as_ours(space) for name, space in spaces.items() if is_whole}
    assembler.describe({"id": attrs.get("env_spec", {}).get("id"), **described})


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
        subspaces = space["subspaces"]
        return {
            key: _decoded(subspaces.get(key) or subspaces[flat_path([key])], each, assembler)
            for key, each in column.items()
        }
    if space["type"] == "Tuple":
        parts = (
            column if isinstance(column, tuple) else [column[str(i)] for i in range(len(column))]
        )
        return tuple(
            _decoded(own, each, assembler)
            for own, each in zip(space["subspaces"], parts, strict=True)
        )
    shape = space_shape(space) or column.shape[1:]
    if space["type"] == "Box" and (
        column.dtype.kind == "O" or np.prod(column.shape[1:]) != np.prod(shape)
    ):
        sizes.check_step(f"The space of shape {shape}", math.prod(shape))
        assembler.note("Frames were stored as JPEG, so they differ slightly from the real ones.")
        kind = images.Kind(shape, np.dtype(np.uint8), is_jpeg=True)
        return Mapped(column, lambda rows: images.decoded("the observations", rows, kind))
    return (
        column
        if column.shape[1:] == shape
        else Mapped(column, lambda rows: rows.reshape(-1, *shape))
    )


def _with_short_bounds(space: dict[str, Any]) -> dict[str, Any]:
    """A bound that is the same everywhere, as one number. A camera's lists take hundreds of MB."""
    if space.get("type") != "Box":
        return space
    bounds = {name: np.unique(space[name]).tolist() for name in ("low", "high")}
    return space | {name: values[0] for name, values in bounds.items() if len(values) == 1}


def _as_ours(space: Any) -> Any:
    """Minari's description of a space, in the form that `Store.environment` has."""
    if isinstance(space, list):
        return list(map(_as_ours, space))
    if not isinstance(space, dict):
        return str(space) if isinstance(space, float) and np.isinf(space) else space
    is_parent = space.get("type") in ("Dict", "Tuple")
    return {
        "spaces" if is_parent and k == "subspaces" else k: _as_ours(v) for k, v in space.items()
    }
