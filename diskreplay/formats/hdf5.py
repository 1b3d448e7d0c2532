"""Readers of the HDF5 formats: D4RL, d3rlpy, robomimic and ManiSkill."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay import _extras, _nested
from diskreplay.errors import FormatError
from diskreplay.formats import sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import (
    FLAT_NAMES,
    OWN_ATTRIBUTE,
    Columns,
    Mapped,
    last_row_flag,
    renamed,
    require,
)
from diskreplay.formats.files import in_natural_order
from diskreplay.formats.flattening import unflattened

# For each open dataset. HDF5 2 would keep 8 MiB of chunks that are not read again.
CHUNK_CACHE_BYTES = 2 << 20
_LONGEST_ATTRIBUTE = 10_000


@contextlib.contextmanager
def opened(file: Path) -> Iterator[Any]:
    """The file, read only. Refused if any part of it lies in another file."""
    h5py = _extras.require("h5py", "hdf5")
    with h5py.File(file, "r", rdcc_nbytes=CHUNK_CACHE_BYTES) as root:

        def outside(name: str, link: Any) -> str | None:
            return name if isinstance(link, h5py.ExternalLink) else None

        if name := root.visititems_links(outside):
            raise _leads_outside(root, name)
        yield root


def datasets(group: Any) -> dict[str, Any]:
    """Every dataset under a group, by its path."""
    found: dict[str, Any] = {}
    file = group.file.filename
    for name in group:
        if hasattr(node := group[name], "keys"):
            found |= {f"{name}/{path}": leaf for path, leaf in datasets(node).items()}
        elif node.is_virtual or node.external:
            raise _leads_outside(group, node.name)
        else:
            # Only a chunk that has been through a filter must be read whole.
            chunks = node.chunks if node.id.get_create_plist().get_nfilters() else None
            sizes.check_array(f"{node.name!r} in {file}", node, chunks)
            found[name] = node
    return found


def attributes(node: Any, assembler: Assembler) -> dict[str, Any]:
    """A node's attributes, as JSON."""
    found = {}
    for name, value in node.attrs.items():
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        found[name] = json.loads(
            json.dumps(
                value,
                default=lambda v: v.decode("utf-8", "replace") if isinstance(v, bytes) else str(v),
            )
        )
        if len(str(found[name])) > _LONGEST_ATTRIBUTE and name != OWN_ATTRIBUTE:
            assembler.note(f"The long attribute {name!r} was left out.")
            del found[name]
    return found


def layout_of(file: Path) -> str | None:
    """Which format an HDF5 file has."""
    with opened(file) as root:
        if "episode_terminals" in root or "num_episodes" in root:
            return "d3rlpy"
        if "observations" in root:
            return "d4rl"
        if "data" in root and hasattr(root["data"], "keys"):
            return "robomimic"
        prefixes = {name.rpartition("_")[0] for name in root}
        return "maniskill" if "traj" in prefixes else "minari" if "episode" in prefixes else None


def read_d4rl(source: Path, assembler: Assembler) -> None:
    """Flat arrays, cut by `terminals` and `timeouts`."""
    with opened(source) as root:
        leaves = datasets(root)
        metas = json.loads(leaves.pop("episode_metas")[()]) if "episode_metas" in leaves else ()
        columns = renamed(unflattened(leaves), FLAT_NAMES)
        require(columns, source, "obs", "actions", "terminateds")
        if "truncateds" not in columns:
            assembler.note(
                "There are no timeouts, so only terminals end episodes; they may be time limits."
            )
        assembler.note_if_no_final_obs(columns)
        columns = assembler.rows_only(columns, len(columns["terminateds"]))
        assembler.flat(columns, str(source), None, metas)


def read_d3rlpy(source: Path, assembler: Assembler) -> None:
    """Version 1 is flat, and version 2 has datasets for each episode."""
    with opened(source) as root:
        leaves = datasets(root)
        assembler.note_if_no_final_obs({})
        if "episode_terminals" in leaves:
            ends, terminal = (
                sizes.whole(leaves, name).reshape(-1) != 0
                for name in ("episode_terminals", "terminals")
            )
            if (terminal & ~ends).any():
                assembler.note(
                    "Episodes end at episode_terminals; terminals elsewhere were cleared."
                )
            columns = assembler.rows_only(renamed(unflattened(leaves), FLAT_NAMES), len(ends))
            flags = {"terminateds": ends & terminal, "truncateds": ends & ~terminal}
            assembler.flat(columns | flags, str(source))
            return
        episodes: dict[int, dict[str, Any]] = {}
        for name, leaf in leaves.items():
            if match := re.fullmatch(r"(\D+?)_(\d+)(?:_(\d+))?", name):
                path = match[1] + (f"/_index_{match[3]}" if match[3] else "")
                episodes.setdefault(int(match[2]), {})[path] = leaf
        stated = int(leaves["num_episodes"][()])
        if stated != len(episodes) or sorted(episodes) != list(range(stated)):
            raise FormatError(
                f"{source} has {len(episodes)} episodes, not the num_episodes it states."
            )
        for number in sorted(episodes):
            columns = renamed(unflattened(episodes[number]), FLAT_NAMES)
            terminal, count = bool(columns.pop("terminated")[()]), len(columns["rewards"])
            if columns["actions"].dtype.kind in "iu" and columns["actions"].shape[1:] == (1,):
                columns["actions"] = Mapped(columns["actions"], lambda rows: rows[:, 0])
            flags = {
                "terminateds": last_row_flag(count, terminal),
                "truncateds": last_row_flag(count, not terminal),
            }
            assembler.episode(columns | flags, {}, f"episode {number} of {source}")


def read_robomimic(source: Path, assembler: Assembler) -> None:
    """A group for each demonstration, as in robomimic, LIBERO and raw robosuite."""
    with opened(source) as root:
        lists = datasets(root["mask"]) if "mask" in root else {}
        masks = {name: set(map(bytes.decode, sizes.whole(lists, name))) for name in list(lists)}
        assembler.describe(attributes(root["data"], assembler))
        for name in sorted(root["data"], key=in_natural_order):
            columns, where = unflattened(datasets(root["data"][name])), f"{name} of {source}"
            require(columns, where, "actions")
            count = len(next(_nested.leaves(columns["actions"])))
            if "dones" in columns:
                assembler.note(
                    "Each demo is one episode. Its last `dones` is `terminateds`; all are kept too."
                )
                columns["terminateds"] = last_row_flag(
                    count, columns["dones"][count - 1 : count].any()
                )
            if "obs" not in columns:
                assembler.note("There are no observations, so there is no `obs` column.")
            elif "next_obs" not in columns:
                assembler.note(
                    "Rows were kept as they are. In LIBERO, obs[t] was recorded after actions[t]."
                )
                assembler.note_if_no_final_obs(columns)
            meta = attributes(root["data"][name], assembler) | {"name": name}
            meta |= (
                {"masks": [mask for mask, names in masks.items() if name in names]} if masks else {}
            )
            assembler.episode(without_final_rows(columns, count, assembler), meta, where)


def read_maniskill(source: Path, assembler: Assembler) -> None:
    """A group for each trajectory, and a JSON file beside it."""
    beside = source.with_suffix(".json")
    about = sizes.json_file(beside) if beside.is_file() else {}
    metas = {f"traj_{each.get('episode_id')}": each for each in about.pop("episodes", ())}
    assembler.describe({"id": about.get("env_info", {}).get("env_id"), **about})
    with opened(source) as root:
        for name in sorted(root, key=in_natural_order):
            columns, where = unflattened(datasets(root[name])), f"{name} of {source}"
            require(columns, where, "actions")
            columns = renamed(columns, {"terminated": "terminateds", "truncated": "truncateds"})
            count = len(next(_nested.leaves(columns["actions"])))
            assembler.episode(
                without_final_rows(columns, count, assembler), metas.get(name, {}), where
            )


def without_final_rows(columns: Columns, count: int, assembler: Assembler) -> Columns:
    """Only `obs` can keep a row for after the last step."""

    def cut(name: str, leaf: Any) -> Any:
        if name == "obs" or leaf.shape[:1] != (count + 1,):
            return leaf
        assembler.note(
            f"{name!r} has one row more than the steps; each episode's last was left out."
        )
        return Mapped(leaf, rows=range(count))

    return {
        name: _nested.mapped(lambda leaf, name=name: cut(name, leaf), c)
        for name, c in columns.items()
    }


def _leads_outside(node: Any, name: str) -> FormatError:
    return FormatError(
        f"{name!r} in {node.file.filename} leads to another file, which is not followed. Import "
        "that file itself, or repack them into one."
    )
