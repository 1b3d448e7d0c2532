"""Reads HDF5 with a group for each demonstration: robomimic's layout, and ManiSkill's."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import nested
from diskreplay.formats import blocks, hdf5, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS
from diskreplay.formats.columns import (
    MOST_VALUES_IN_META,
    Columns,
    Mapped,
    last_row_flag,
    rows_between,
)
from diskreplay.formats.descriptions import json_object
from diskreplay.formats.files import in_natural_order
from diskreplay.formats.flattening import flattened, top_of, unflattened
from diskreplay.formats.readers import flat, roles

_MANISKILL_NAMES = {"terminated": "terminateds", "truncated": "truncateds"}
# Where these do not fit the steps of only some demonstrations, the file is damaged.
_ESSENTIAL = ("obs", "next_obs", "actions", "rewards")


def read_robomimic(source: Path, assembler: Assembler) -> None:
    """Also LIBERO, RoboCasa, Isaac Lab and raw robosuite."""
    with hdf5.opened(source) as root:
        lists = hdf5.datasets(root["mask"]) if "mask" in root else {}
        masks = {
            name: set(map(bytes.decode, sizes.whole(name, own))) for name, own in lists.items()
        }
        assembler.describe(about := hdf5.attributes(root["data"], assembler))
        # LIBERO has a file for each task.
        task = json_object(about.get("problem_info")).get("language_instruction")
        of_file = {"task": "".join(task).strip('"'), "file": source.name} if task else {}
        for name, columns, meta in _demos(root["data"], {}, assembler):
            count = blocks.length(columns["actions"])
            has_done_flag = "dones" in columns and "terminateds" not in columns
            is_only_flag = has_done_flag and "truncateds" not in columns
            assembler.watch_done_flag("robomimic", "dones" if is_only_flag else None, "gaps")
            if has_done_flag:
                assembler.note(
                    "Each demo is one episode. Its last `dones` is `terminateds`; all are kept too."
                )
                is_done = columns["dones"][count - 1 : count].any()
                columns["terminateds"] = last_row_flag(count, is_done)
            if "obs" not in columns:
                assembler.note("There are no observations, so there is no `obs` column.")
            elif "next_obs" not in columns:
                assembler.note(
                    "Rows were kept as they are. In LIBERO, obs[t] was recorded after actions[t]."
                )
                assembler.note_if_no_final_obs(columns)
            meta = of_file | hdf5.attributes(root["data"][name], assembler) | meta | {"name": name}
            if masks:
                meta["masks"] = [mask for mask, names in masks.items() if name in names]
            _add(columns, meta, f"{name} of {source}", assembler)


def read_maniskill(source: Path, assembler: Assembler) -> None:
    """A JSON file beside it describes the episodes."""
    beside = source.with_suffix(".json")
    about = sizes.json_file(beside) if beside.is_file() else {}
    metas = {f"traj_{each.get('episode_id')}": each for each in about.pop("episodes", ())}
    assembler.describe({"id": about.get("env_info", {}).get("env_id"), **about})
    with hdf5.opened(source) as root:
        for name, columns, meta in _demos(root, _MANISKILL_NAMES, assembler):
            _add(columns, metas.get(name, {}) | meta, f"{name} of {source}", assembler)


def _add(columns: Columns, meta: Mapping[str, Any], where: str, assembler: Assembler) -> None:
    """One episode, unless its steps have gaps. These tools go on recording after a flag."""
    count = blocks.length(columns["actions"])
    flags = "|".join((*FLAGS, roles.LIKE_LAST))
    steps = {p: leaf for p, leaf in flattened(columns).items() if not roles.is_like(flags, p)}
    is_last = np.zeros(count, bool)
    if count and all(blocks.length(leaf) >= count for leaf in steps.values()):
        rows = rows_between(unflattened(steps), 0, count)
        is_last = flat.FlatRows(rows, count, where, assembler, is_group=True).is_last()
    if not is_last[:-1].any():
        assembler.episode(columns, meta, where)
        return
    for start, stop in blocks.pieces(is_last):
        # The last piece keeps the final observation.
        assembler.episode(rows_between(columns, start, stop + (stop == count)), meta, where)


def _demos(
    parent: Any, usual: Mapping[str, str], assembler: Assembler
) -> Iterator[tuple[str, Columns, dict[str, Any]]]:
    """Each one's name, its steps, and what its other arrays give for its meta."""
    names = sorted(parent, key=in_natural_order)

    def each() -> Iterator[tuple[str, dict[str, Any], int]]:
        for name in names:
            group, where = parent[name], f"{name} of {parent.file.filename}"
            if not hasattr(group, "keys") or group.attrs.get("num_samples") == 0:
                assembler.note(f"What holds no step, such as {name!r}, was left out.")
                continue
            leaves = hdf5.datasets(group, assembler.naming.opening)
            columns = assembler.naming.columns(leaves, usual, where, "actions")
            yield name, flattened(columns), len(next(nested.leaves(columns["actions"])))

    # All must get the same columns, and one demonstration's lengths can agree by chance.
    fitting, unfit = set[str](), set[str]()
    for _, leaves, count in each():
        for path, leaf in leaves.items():
            (fitting if blocks.length(leaf) in (count, count + 1) else unfit).add(path)
    unfit -= {path for path in fitting if top_of(path) in _ESSENTIAL}
    for name, leaves, count in each():
        steps = {p: _cut(p, leaf, count, assembler) for p, leaf in leaves.items() if p not in unfit}
        others = {path: leaf for path, leaf in leaves.items() if path in unfit}
        yield name, unflattened(steps), unflattened(_as_meta(others, assembler))


def _cut(path: str, leaf: Any, count: int, assembler: Assembler) -> Any:
    """Only `obs` can keep a row for after the last step."""
    if top_of(path) == "obs" or blocks.length(leaf) != count + 1:
        return leaf
    assembler.note(
        f"{top_of(path)!r} has one row more than the steps; each episode's last was left out."
    )
    return Mapped(leaf, rows=range(count))


def _as_meta(leaves: Mapping[str, Any], assembler: Assembler) -> dict[str, Any]:
    found = {}
    for path, leaf in leaves.items():
        if blocks.length(leaf) <= 1 and math.prod(leaf.shape or ()) <= MOST_VALUES_IN_META:
            assembler.note(f"{top_of(path)!r} has no row for each step, and went to the meta.")
            found[path] = hdf5.as_json(leaf[()])
        else:
            assembler.note_no_rows(path)
    return found
