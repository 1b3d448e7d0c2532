"""Reads d3rlpy's HDF5: version 1 is flat, and version 2 has datasets for each episode."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import blocks, hdf5, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import FLAT_NAMES, Mapped, end_flags, rows_between

# In early files, the columns of which a step needs the next row.
_NEXT_ROW = ("obs", "rewards")


def read(source: Path, assembler: Assembler) -> None:
    """A file of either version."""
    with hdf5.opened(source) as root:
        leaves = hdf5.datasets(root)
        (_read_flat if "episode_terminals" in leaves else _read_episodes)(leaves, source, assembler)


def _read_flat(leaves: dict[str, Any], source: Path, assembler: Assembler) -> None:
    ends, terminal = (
        sizes.pop_whole(leaves, name).reshape(-1) != 0
        for name in ("episode_terminals", "terminals")
    )
    if (terminal & ~ends).any():
        assembler.note("Episodes end at episode_terminals; terminals elsewhere were cleared.")
    columns = assembler.rows_only(assembler.naming.columns(leaves, FLAT_NAMES, source), len(ends))
    if not _has_late_rewards(leaves, ends):
        assembler.note_if_no_final_obs({})
        flags = {"terminateds": ends & terminal, "truncateds": ends & ~terminal}
        assembler.flat(columns | flags, str(source))
        return
    assembler.note("As before d3rlpy 1.1, a step has the next row's reward and observation.")
    for start, stop in blocks.pieces(ends):
        steps = {
            name: rows_between(column, start + (name == "rewards"), stop - (name not in _NEXT_ROW))
            for name, column in columns.items()
        }
        steps |= end_flags(stop - start - 1, is_terminal=terminal[stop - 1], is_over=ends[stop - 1])
        assembler.episode(steps, {}, str(source), finished=ends[stop - 1])


def _has_late_rewards(leaves: dict[str, Any], ends: Array) -> bool:
    """Before version 1.1, which added `version`, a row had the reward for arriving at it."""
    if "version" in leaves or not {"discrete_action", "rewards"} <= leaves.keys():
        return False
    return not sizes.whole("rewards", leaves["rewards"])[np.append(True, ends[:-1])].any()


def _read_episodes(leaves: dict[str, Any], source: Path, assembler: Assembler) -> None:
    assembler.note_if_no_final_obs({})
    episodes: dict[int, dict[str, Any]] = {}
    for name, leaf in leaves.items():
        if match := re.fullmatch(r"(\D+?)_(\d+)(?:_(\d+))?", name):
            path = match[1] + (f"/_index_{match[3]}" if match[3] else "")
            episodes.setdefault(int(match[2]), {})[path] = leaf
    stated = int(leaves["num_episodes"][()])
    if stated != len(episodes) or sorted(episodes) != list(range(stated)):
        raise FormatError(f"{source} has {len(episodes)} episodes, not the num_episodes it states.")
    for number, own in sorted(episodes.items()):
        terminal, where = bool(own.pop("terminated")[()]), f"episode {number} of {source}"
        if own["actions"].dtype.kind in "iu" and own["actions"].shape[1:] == (1,):
            own["actions"] = Mapped(own["actions"], lambda rows: rows[:, 0])
        flags = end_flags(blocks.length(own["rewards"]), is_terminal=terminal)
        assembler.episode(assembler.naming.columns(own, FLAT_NAMES, where) | flags, {}, where)
