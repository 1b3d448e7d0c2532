"""Finds resets and missing rows within what a LeRobot dataset calls one episode."""

from collections.abc import Mapping

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS, NESTED_ROLES
from diskreplay.formats.columns import Columns
from diskreplay.formats.flattening import top_of
from diskreplay.formats.readers import boundaries, roles


def may_end_episodes(name: str, path: str) -> bool:
    """Whether `find` looks at the feature of this name, which is stored at `path`."""
    is_hint = roles.is_like(boundaries.HINT_NAMES, name) and not roles.is_like(roles.LIKE_ENV, name)
    return path in FLAGS or (is_hint and top_of(path) not in NESTED_ROLES)


def find(
    features: Columns, paths: Mapping[str, str], where: str, assembler: Assembler
) -> tuple[Array, Array]:
    """`boundaries.find` for one episode's indexes, and its features that `may_end_episodes`."""
    count = len(features["episode_index"])
    scalars = {n: c.ravel() for n, c in features.items() if getattr(c, "size", 0) == count}
    timestamps, frame_indexes = scalars.pop("timestamp", None), scalars.get("frame_index")
    hints, doubts = {}, {}
    for name in (name for name in scalars if name in paths):
        values, is_flag = scalars[name], paths[name] in FLAGS
        if is_flag or roles.is_like(roles.LIKE_LAST, name):
            # Recorders go on for some rows after a flag, which then stays set up to the end.
            is_set = values == (not assembler.choices.inverts(paths[name]))
            values = is_set & ~np.logical_and.accumulate(is_set[::-1])[::-1]
        if is_flag:
            doubts[f"{name!r} is set within the episode"] = values
        else:
            hints[name] = values
    nowhere = np.zeros(count, bool)
    evidence = boundaries.Evidence(
        is_last=np.arange(count) == count - 1,
        precedes_final=nowhere,
        has_ids=True,
        has_flags=True,
        steps=timestamps if frame_indexes is None else frame_indexes,
        are_step_numbers=frame_indexes is not None,
        hints=hints,
        jumps=nowhere,
        matches=nowhere,
        doubts=doubts,
    )
    return boundaries.find(
        evidence, assembler, lambda rows: f"in {where} after row {rows.argmax():,}", has_envs=False
    )
