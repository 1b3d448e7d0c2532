"""Rows that are moments, not steps: each has an observation, and the reward that came with it.

Row                       0       1       2
observation               o0      o1      o2
reward                    -       r0      r1
action, with dummy rows   -       a0      a1      DreamerV2, Crafter, ExORL, V-D4RL
action, in chunks         a0      a1      -       DreamerV3
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import nested
from diskreplay._util.arrays import Array
from diskreplay.errors import FormatError
from diskreplay.formats import blocks, npy, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS, IF_STEPS
from diskreplay.formats.columns import USUAL_NAMES, Columns, end_flags, require, rows_between
from diskreplay.formats.flattening import top_of

_CHUNK_NAME = re.compile(r"\d{8}T\d{6}F\d+-(?P<id>\w+)-(?P<successor>\w+)-(?P<length>\d+)\.npz")
_NAMES = {"action": "actions", "reward": "rewards"}
_BOUNDS = ("is_first", "is_last", "is_terminal")
_OUTCOMES = {*_NAMES, *_BOUNDS, "discount", "done", "step_type"}
_MAIN_OBS = ("observation", "image")
# What DreamerV3 keeps for its own training: ids, and the state of its world model.
_INTERNAL = {"id", "stepid", "reset", "consec", "dyn", "enc", "dec", "deter", "stoch"}


def is_chunk_name(file: Path) -> bool:
    """Whether DreamerV3 has named it."""
    return _CHUNK_NAME.fullmatch(file.name) is not None


def has_moments(leaves: Mapping[str, Any], assembler: Assembler) -> bool:
    """Whether the arrays are named as in these layouts. Steps would have next observations."""
    if "action" not in leaves or assembler.choices.axes or "next_obs" in assembler.choices.mapping:
        return False
    is_marked = any(
        name in leaves and blocks.length(leaves[name]) == blocks.length(leaves["action"])
        for name in ("discount", "is_first", "step_type")
    )
    return is_marked and not any(
        re.match(r"(next|new)_(obs|state|step_type|image)", n) for n in leaves
    )


def is_chunk(leaves: Mapping[str, Any]) -> bool:
    """Whether the action of a row was chosen at that row. If not, first rows have blank actions."""
    if "stepid" in leaves or "discount" in leaves or "is_first" not in leaves:
        return "stepid" in leaves
    firsts = _firsts(leaves)
    if not len(firsts) or firsts[0]:
        return True
    if not _are_blank(leaves["action"], firsts):
        return True
    return len(firsts) > 1 and _are_blank(leaves["action"], firsts[1:] - 1)


def _check_layout(leaves: Mapping[str, Any], where: str, *, as_chunk: bool) -> None:
    """Raise if arrays that only have these layouts' names seem to have a step in every row."""
    count, firsts = len(leaves["action"]), _firsts(leaves)
    is_first = np.isin(np.arange(count), firsts)
    is_end = np.zeros(count, bool)
    for name in leaves:
        is_flag = name in ("discount", "is_last") or USUAL_NAMES.get(name, name) in FLAGS
        if is_flag and leaves[name].shape in ((count,), (count, 1)):
            is_end |= (sizes.whole(name, leaves[name]).ravel() == 0) == (name == "discount")
    # Where first rows are marked, programs also draw the dummy action at random.
    has_random_dummies = "is_first" in leaves or "step_type" in leaves
    if as_chunk:
        dummy_actions = np.union1d(np.flatnonzero(is_end), firsts[firsts > 0] - 1)
    else:
        dummy_actions = firsts[:0] if has_random_dummies else firsts
    is_inside = ~is_first & ~np.append(is_first[1:], True)
    reasons = {
        "a first row has a reward": not _are_blank(leaves.get("reward", ()), firsts),
        "a row that should have no action has one": not _are_blank(leaves["action"], dummy_actions),
        "an episode ends between first rows": (is_end & is_inside).any(),
    }
    for reason in (reason for reason, holds in reasons.items() if holds):
        raise FormatError(
            f"{where} has the names of Dreamer's files, whose rewards are a row late, but "
            f"{reason}. {IF_STEPS} Otherwise save zeros in the rows that are dummies."
        )


def read_with_dummy_rows(
    leaves: dict[str, Any], where: str, assembler: Assembler, meta: Mapping[str, Any]
) -> None:
    """One episode; or several, if `is_first` or `step_type` says where they begin."""
    assembler.choices.refuse_cuts("Dreamer")
    _check_layout(leaves, where, as_chunk=False)
    assembler.note(
        f"Each episode's first action and reward are dummies, and were left out. {IF_STEPS}"
    )
    starts = sorted({0, *_firsts(leaves).tolist()})
    leaves = assembler.rows_only(leaves, len(leaves["action"]))
    observed = [name for name in leaves if name not in _OUTCOMES]
    main = next((name for name in _MAIN_OBS if name in observed), None)
    usual = _NAMES | ({main: "obs"} if main else {top_of(n): f"obs/{top_of(n)}" for n in observed})
    if main and len(observed) > 1 and "obs" not in assembler.choices.mapping:
        assembler.note(f"{main!r} is `obs`. The other arrays are as they were after each action.")
    columns = assembler.naming.columns(leaves, usual, where, "obs", "actions")
    for start, stop in itertools.pairwise([*starts, len(leaves["action"])]):
        steps = {n: rows_between(c, start + (n != "obs"), stop) for n, c in columns.items()}
        last = {n: leaves[n][stop - 1 : stop] for n in _OUTCOMES - {*_NAMES} if n in leaves}
        terminal = bool(
            np.all(last["is_terminal"] if "is_terminal" in last else last.get("discount", 1) == 0)
        )
        is_over = bool(np.all(last.get("step_type", 2) == 2))
        flags = end_flags(stop - start - 1, is_terminal=terminal, is_over=is_over)
        assembler.episode(
            steps | flags | {n: steps[n] for n in flags if n in steps},
            meta,
            where,
            finished=is_over,
        )


def read_chunks(files: Sequence[Path], assembler: Assembler) -> None:
    """Each chunk names the one that goes on with the same environment."""
    assembler.choices.refuse_cuts("DreamerV3")
    assembler.note("As in DreamerV3, a step has the action of its row, and the reward of the next.")
    for chain in _chains(files):
        held: Columns | None = None
        episode = 0
        for file, block in _blocks_of(chain, assembler):
            rows = block if held is None else nested.joined([held, block], f"The arrays of {file}")
            held = nested.rows_of(rows, slice(-1, None))
            first, last, terminal = (blocks.flags(name, rows.pop(name)) for name in _BOUNDS)
            last |= terminal
            numbers = episode + (first[1:] | last[:-1]).cumsum()
            (now,) = (~first[1:] & ~last[:-1]).nonzero()
            episode = numbers[-1] if len(numbers) else episode
            steps = {n: nested.rows_of(c, now + (n == "rewards")) for n, c in rows.items()}
            steps["next_obs"] = nested.rows_of(rows["obs"], now + 1)
            steps |= {"terminateds": terminal[now + 1], "truncateds": (last & ~terminal)[now + 1]}
            keys = [(chain[0], number) for number in numbers[now].tolist()]
            assembler.keyed(steps, keys, lambda _, name=file.name: {"file": name})  # type: ignore[misc]


def _are_blank(leaf: Any, rows: Array) -> bool:
    return not any(np.nan_to_num(leaf[row : row + 1]).any() for row in rows)


def _firsts(leaves: Mapping[str, Any]) -> Array:
    name = "is_first" if "is_first" in leaves else "step_type"
    if name not in leaves:
        return np.zeros(1, np.int64)
    return np.flatnonzero((sizes.whole(name, leaves[name]) != 0) == (name == "is_first"))


def _chains(files: Sequence[Path]) -> Iterator[list[Path]]:
    """A chunk that is saved while it fills leaves several files, of which the longest counts."""
    named = [(found, file) for file in files if (found := _CHUNK_NAME.fullmatch(file.name))]
    yield from ([file] for file in files if not is_chunk_name(file))
    chunks = {
        found["id"]: (found["successor"], file)
        for found, file in sorted(named, key=lambda each: int(each[0]["length"]))
    }
    successors = {successor for successor, _ in chunks.values()}
    for link in sorted(chunks, key=lambda link: (link in successors, chunks[link][1].name)):
        chain = []
        while link in chunks:
            link, file = chunks.pop(link)
            chain.append(file)
        if chain:
            yield chain


def _blocks_of(chain: Sequence[Path], assembler: Assembler) -> Iterator[tuple[Path, Columns]]:
    for file in chain:
        with npy.members(file, assembler) as leaves:
            require(leaves, file, "is_first")
            if not (is_chunk_name(file) or "stepid" in leaves):
                _check_layout(leaves, str(file), as_chunk=True)
            count = len(leaves["is_first"])
            # Early versions save all the room that a chunk has.
            if (found := _CHUNK_NAME.fullmatch(file.name)) and int(found["length"]) > count:
                raise FormatError(f"{file} has {count:,} rows, and fewer than its name says.")
            count = int(found["length"]) if found else count
            bounds = {name: leaves.pop(name, np.zeros(count, bool)) for name in _BOUNDS}
            if internal := sorted(_INTERNAL.intersection(map(top_of, leaves))):
                assembler.note(f"DreamerV3's own {', '.join(map(repr, internal))} were left out.")
            kept = {name: leaf for name, leaf in leaves.items() if top_of(name) not in _INTERNAL}
            columns = assembler.naming.columns(kept, _usual_names(kept), file, "obs", "actions")
            for block in blocks.of(rows_between(columns | bounds, 0, count), str(file)):
                yield file, block


def _usual_names(leaves: Mapping[str, Any]) -> dict[str, str]:
    tops = dict.fromkeys(map(top_of, leaves))
    observed = [n for n in tops if n not in _OUTCOMES and not re.match(r"log(_|$)", n)]
    is_plain = len(observed) == 1 and observed[0] in _MAIN_OBS
    return _NAMES | {name: "obs" if is_plain else f"obs/{name}" for name in observed}
