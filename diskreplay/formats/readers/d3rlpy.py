"""Reads d3rlpy's HDF5: version 1 is flat, and version 2 has datasets for each episode."""

import re
from pathlib import Path
from typing import Any

from diskreplay.errors import FormatError
from diskreplay.formats import blocks, hdf5, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.columns import FLAT_NAMES, Mapped, end_flags


def read(source: Path, assembler: Assembler) -> None:
    """Neither version has final observations."""
    with hdf5.opened(source) as root:
        leaves = hdf5.datasets(root)
        assembler.note_if_no_final_obs({})
        (_read_flat if "episode_terminals" in leaves else _read_episodes)(leaves, source, assembler)


def _read_flat(leaves: dict[str, Any], source: Path, assembler: Assembler) -> None:
    ends, terminal = (
        sizes.pop_whole(leaves, name).reshape(-1) != 0
        for name in ("episode_terminals", "terminals")
    )
    if (terminal & ~ends).any():
        assembler.note("Episodes end at episode_terminals; terminals elsewhere were cleared.")
    columns = assembler.rows_only(assembler.naming.columns(leaves, FLAT_NAMES, source), len(ends))
    flags = {"terminateds": ends & terminal, "truncateds": ends & ~terminal}
    assembler.flat(columns | flags, str(source))


def _read_episodes(leaves: dict[str, Any], source: Path, assembler: Assembler) -> None:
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
        flags = end_flags(
            blocks.length(own["rewards"]), terminated=terminal, truncated=not terminal
        )
        assembler.episode(assembler.naming.columns(own, FLAT_NAMES, where) | flags, {}, where)
