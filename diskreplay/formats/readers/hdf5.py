"""Tells the layouts of HDF5 apart, and reads D4RL's and those of no particular tool."""

import fnmatch
import json
import re
from pathlib import Path
from typing import Any

from diskreplay.formats import hdf5
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import FLAT_NAMES, OWN_ATTRIBUTE
from diskreplay.formats.files import data_files, in_natural_order, start_of
from diskreplay.formats.flattening import top_of
from diskreplay.formats.readers import arrays
from diskreplay.segment.lookalike_names import like_terminateds

# ManiSkill has `obs`, or no observations.
_OTHER_OBS = {"observations", "observation", "states", "state"}
# The attributes of a flat file that say what its values mean. Others may be one episode's.
_MEANINGS = ("fps", "names")


def files_in(source: Path) -> list[Path]:
    """Those of a folder's files that are HDF5, or should be by their names."""
    return [file for file in data_files(source) if is_hdf5(file)]


def is_hdf5(file: Path) -> bool:
    """Whether it is named like HDF5, or begins like it."""
    return file.suffix in (".h5", ".hdf5") or start_of(file, 4) == b"\x89HDF"


def layout_of(file: Path) -> str:
    """The name of an HDF5 file's format."""
    with hdf5.opened(file) as root:
        if "episode_terminals" in root or "num_episodes" in root:
            return "d3rlpy"
        if "observations" in root and "terminals" in root:
            return "d4rl"
        for demo in _groups(root.get("data")).values():
            if "actions" in demo:
                return (
                    "hdf5"
                    if set(like_terminateds(demo)) - {"dones", "terminateds"}
                    else "robomimic"
                )
        for name, group in _numbered_groups(root).items():
            if set(like_terminateds(group)) - {"terminated", "terminations"}:
                break
            if name.startswith("traj_") and "actions" in group and _OTHER_OBS.isdisjoint(group):
                return "maniskill"
            if name.startswith("episode_") and {"observations", "actions", "rewards"} <= set(group):
                return "minari"
        return "hdf5"


def read(source: Path, assembler: Assembler) -> None:
    """A file's arrays, or those of each of its numbered groups."""
    with hdf5.opened(source) as root:
        parent = root["data"] if list(root) == ["data"] and hasattr(root["data"], "keys") else root
        groups = _numbered_groups(parent)
        mapped = map(top_of, assembler.choices.mapping.get("actions", ()))
        others = parent.keys() - groups.keys()
        is_mapped_at_top = any(fnmatch.filter(parent, pattern) for pattern in mapped)
        if not groups or is_mapped_at_top or any("action" in name.lower() for name in others):
            leaves = hdf5.datasets(parent, assembler.naming.opening)
            meta = hdf5.attributes(root, assembler) | {"file": source.name}
            assembler.keep_attrs({key: meta[key] for key in _MEANINGS if key in meta})
            arrays.read(leaves, str(source), assembler, meta, is_one_of_many=False)
            return
        assembler.keep_attrs(hdf5.attributes(root, assembler) | hdf5.attributes(parent, assembler))
        arrays.leave_out(sorted(others), str(source), assembler)
        for name, group in groups.items():
            leaves = hdf5.datasets(group, assembler.naming.opening)
            meta = hdf5.attributes(group, assembler) | {"name": name}
            arrays.read(leaves, f"{name} of {source}", assembler, meta, is_one_of_many=True)


def read_d4rl(source: Path, assembler: Assembler) -> None:
    """Flat arrays, cut by `terminals` and `timeouts`."""
    with hdf5.opened(source) as root:
        leaves, where = hdf5.datasets(root, assembler.naming.opening), str(source)
        if (metas := leaves.pop("episode_metas", None)) is None:
            arrays.read(leaves, where, assembler, {}, is_one_of_many=False)
            return
        assembler.keep_own(json.loads(root.attrs.get(OWN_ATTRIBUTE, "{}")))
        columns = assembler.naming.columns(leaves, FLAT_NAMES, where)
        assembler.flat(columns, where, metas=json.loads(metas[()]))


def _groups(parent: Any) -> dict[str, Any]:
    names = sorted(parent if hasattr(parent, "keys") else (), key=in_natural_order)
    return {name: node for name in names if hasattr(node := parent[name], "keys")}


def _numbered_groups(parent: Any) -> dict[str, Any]:
    """The groups whose names end in a number, and those like them, such as `ep_2_failed`."""

    def kind(name: str, group: Any) -> tuple[str, frozenset[str]]:
        first_word = re.split(r"[\W\d_]", name)[0]
        return first_word, frozenset(group)

    groups = _groups(parent)
    kinds = {kind(name, group) for name, group in groups.items() if name[-1].isdecimal()}
    return {name: group for name, group in groups.items() if kind(name, group) in kinds}
