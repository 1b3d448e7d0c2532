"""Tells the layouts of HDF5 apart, and reads D4RL's and those of no particular tool."""

import json
from pathlib import Path
from typing import Any

from diskreplay._arrays import Array
from diskreplay.formats import blocks, hdf5
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import TIME
from diskreplay.formats.columns import FLAT_NAMES, OWN_ATTRIBUTE, Columns
from diskreplay.formats.files import data_files, in_natural_order, start_of
from diskreplay.formats.flattening import top_of
from diskreplay.formats.readers import arrays, batched
from diskreplay.segment.schema import like_terminateds

# ManiSkill has `obs`, or no observations.
_OTHER_OBS = {"observations", "observation", "states", "state"}


def files_in(source: Path) -> list[Path]:
    """The file itself if it is HDF5, or those of a folder that are."""
    return [file for file in data_files(source) if start_of(file, 4) == b"\x89HDF"]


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
        mapped = set(map(top_of, assembler.choices.mapping.get("actions", ())))
        others = parent.keys() - groups.keys()
        if not groups or any("action" in name.lower() or name in mapped for name in others):
            leaves = hdf5.datasets(parent, assembler.naming.opening)
            meta = hdf5.attributes(root, assembler) | {"file": source.name}
            arrays.read(leaves, str(source), assembler, meta, is_one_of_many=False)
            return
        assembler.keep_attrs(hdf5.attributes(root, assembler) | hdf5.attributes(parent, assembler))
        for name in others:
            assembler.note(f"{name!r} is no episode, and was left out.")
        for name, group in groups.items():
            leaves = hdf5.datasets(group, assembler.naming.opening)
            meta = hdf5.attributes(group, assembler) | {"name": name}
            arrays.read(leaves, f"{name} of {source}", assembler, meta, is_one_of_many=True)


def read_d4rl(source: Path, assembler: Assembler) -> None:
    """Flat arrays, cut by `terminals` and `timeouts`."""
    with hdf5.opened(source) as root:
        leaves, where = hdf5.datasets(root, assembler.naming.opening), str(source)
        is_own = "episode_metas" in leaves
        metas = json.loads(leaves.pop("episode_metas")[()]) if is_own else ()
        if is_own:
            assembler.keep_own(json.loads(root.attrs.get(OWN_ATTRIBUTE, "{}")))
        stops = arrays.stated_stops(leaves, where, assembler)
        columns = assembler.naming.columns(
            leaves, FLAT_NAMES, where, "obs", "actions", "terminateds"
        )
        is_flat = is_own or len(columns["terminateds"].shape) == 1
        if (axes := batched.axes_of(columns, where, assembler, has_stops=is_flat)) != TIME:
            batched.read(columns, axes, where, assembler, {})
            return
        if not is_own and stops is None:
            _note_doubtful_ends(columns, where, assembler)
        arrays.read_flat(columns, len(columns["terminateds"]), where, assembler, stops, metas)


def _note_doubtful_ends(columns: Columns, where: str, assembler: Assembler) -> None:
    if "truncateds" not in columns and not assembler.choices.max_episode_steps:
        assembler.note(
            "There are no timeouts, so only terminals end episodes; they may be time limits. If "
            "the environment was also reset at a step limit, pass it as max_episode_steps= or "
            "--max-episode-steps."
        )
    flags = map(
        blocks.ends,
        map(blocks.with_flags, blocks.of({"terminateds": columns["terminateds"]}, where)),
    )
    if not assembler.choices.ignore_terminals and any(map(_has_a_run, flags)):
        assembler.note(
            "Terminals follow one another, and each ends an episode. If they only mark a goal, as "
            "in AntMaze, pass ignore_terminals=True or --ignore-terminals."
        )


def _has_a_run(flags: Array) -> bool:
    return bool((flags[1:] & flags[:-1]).any())


def _groups(parent: Any) -> dict[str, Any]:
    names = sorted(parent if hasattr(parent, "keys") else (), key=in_natural_order)
    return {name: node for name in names if hasattr(node := parent[name], "keys")}


def _numbered_groups(parent: Any) -> dict[str, Any]:
    return {name: group for name, group in _groups(parent).items() if name[-1].isdecimal()}
