"""Tells the layouts of `.npz` apart, and reads ours, imitation's and OGBench's."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import FormatError
from diskreplay.formats import blocks, npy, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import IF_STEPS, KEY_ROLES
from diskreplay.formats.columns import (
    OWN_ATTRIBUTE,
    USUAL_NAMES,
    Columns,
    end_flags,
    last_row_flag,
    our_names,
    rows_between,
)
from diskreplay.formats.files import data_files
from diskreplay.formats.readers import arrays, dreamer


def read(source: Path, assembler: Assembler) -> None:
    """A file, or a folder of them."""
    chunks = []
    for file in data_files(source):
        if source.is_dir() and file.suffix != ".npz":
            assembler.note(f"Files that are no .npz, such as {file.name!r}, were left out.")
        elif dreamer.is_chunk_name(file) and not assembler.choices.axes:
            chunks.append(file)
        else:
            with npy.members(file, assembler) as leaves:
                if dreamer.has_moments(leaves, assembler) and dreamer.is_chunk(leaves):
                    chunks.append(file)
                else:
                    _read_file(leaves, file, assembler)
    if chunks:
        dreamer.read_chunks(chunks, assembler)


def _read_file(leaves: dict[str, Any], file: Path, assembler: Assembler) -> None:
    where, meta = str(file), {"file": file.name}
    assembler.done_flags.watch(None)  # An earlier file may have had another layout.
    if "episode_ends" in leaves and "episode_metas" in leaves:
        _read_own(leaves, where, assembler)
    elif "indices" in leaves and "acts" in leaves and not assembler.choices.axes:
        _read_imitation(leaves, where, assembler)
    elif dreamer.has_moments(leaves, assembler):
        dreamer.read_with_dummy_rows(leaves, where, assembler, meta)
    elif _is_like_ogbench(leaves, assembler):
        _read_ogbench(arrays.named(leaves, where, assembler, "obs", "actions"), where, assembler)
    else:
        arrays.read(leaves, where, assembler, meta, is_one_of_many=False)


def _read_own(leaves: dict[str, Any], where: str, assembler: Assembler) -> None:
    stops, metas = sizes.pop_whole(leaves, "episode_ends"), leaves.pop("episode_metas")
    own = sizes.pop_whole(leaves, OWN_ATTRIBUTE)[0] if OWN_ATTRIBUTE in leaves else "{}"
    assembler.keep_own(json.loads(own))
    columns = assembler.naming.columns(leaves, {}, where)
    texts = (metas[row : row + 1][0] for row in range(len(metas)))
    assembler.flat(columns, where, stops, map(json.loads, texts))


def _read_imitation(leaves: dict[str, Any], where: str, assembler: Assembler) -> None:
    assembler.watch_done_flag("imitation", "terminal")
    bounds = [0, *sizes.pop_whole(leaves, "indices").tolist(), len(leaves["acts"])]
    columns = assembler.naming.columns(leaves, USUAL_NAMES, where, "obs", "actions", "terminateds")
    obs, terminal = columns.pop("obs"), sizes.pop_whole(columns, "terminateds")
    if blocks.length(obs) != bounds[-1] + len(terminal) or len(terminal) != len(bounds) - 1:
        raise FormatError(f"In {where}, obs must have one row more for each episode than acts.")
    limit = assembler.choices.max_episode_steps
    if assembler.done_flags.is_watching and not limit:
        assembler.note("'terminal' is taken to mark only terminal states.")
    columns = assembler.rows_only(columns, bounds[-1])
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        steps = rows_between(columns, start, stop)
        steps["obs"] = rows_between(obs, start + number, stop + number + 1)
        steps["terminateds"] = last_row_flag(stop - start, bool(terminal[number]))
        if limit:
            steps |= end_flags(stop - start, is_terminal=bool(terminal[number]))
        assembler.episode(steps, {}, f"episode {number} of {where}")


def _is_like_ogbench(leaves: dict[str, Any], assembler: Assembler) -> bool:
    """It has `terminals`, but neither rewards nor anything else that tells of an episode's end."""
    ours = our_names(leaves) | assembler.choices.mapping.keys()
    others = {"rewards", "next_obs", "next_states", "truncateds", "episode_ends", *KEY_ROLES}
    is_left_alone = set(assembler.choices.in_use()) <= {"mapping", "drop"}
    is_flat = "terminals" in leaves and leaves["terminals"].shape[1:] in ((), (1,))
    return is_flat and is_left_alone and ours.isdisjoint(others)


def _read_ogbench(columns: Columns, where: str, assembler: Assembler) -> None:
    assembler.note(
        f"As in OGBench, a row with `terminals` is only the final observation. {IF_STEPS}"
    )
    is_final = sizes.pop_whole(columns, "terminateds").ravel() != 0
    if "valids" in columns:  # In the compact form, `terminals` marks the last step too.
        is_final &= sizes.pop_whole(columns, "valids").ravel() == 0
    ends, count = np.flatnonzero(is_final) + 1, blocks.length(columns["actions"])
    for start, stop in itertools.pairwise([0, *ends.tolist(), count]):
        is_whole = stop in ends
        steps = {
            n: rows_between(c, start, stop - (n != "obs" and is_whole)) for n, c in columns.items()
        }
        if start < stop:
            assembler.episode(steps, {}, where, finished=is_whole)
