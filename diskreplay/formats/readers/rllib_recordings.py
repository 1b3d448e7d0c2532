"""What is particular to the recorder of today's RLlib: packed episodes, repeats and gaps."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import extras, nested
from diskreplay._util.arrays import Array, objects
from diskreplay.errors import FormatError
from diskreplay.formats import arrow
from diskreplay.formats.columns import Columns
from diskreplay.formats.files import start_of
from diskreplay.formats.readers import records

# The column that holds an episode, or a piece of one, in each row.
ITEM = "item"
# A folder for each write of each worker.
_WRITE = re.compile(r"run-\w+-\d+")
_COMPARED = ("eps_id", "obs", "actions")


class Pieces:
    """Tells, for the pieces of all files in their order, which episode each belongs to."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, int]] = set()
        # By id: the timestep at which an unbroken run of its pieces began, and the next one.
        self._runs: dict[str, tuple[int, int]] = {}

    def run_of(self, state: Mapping[str, Any]) -> int | None:
        """The timestep from which on the episode is unbroken; None if this piece came before."""
        name, start = state["id_"], state["t_started"]
        if (name, start) in self._seen:
            return None
        first, following = self._runs.get(name, (start, start))
        first = first if following == start else start
        self._seen.add((name, start))
        self._runs[name] = first, state["t"]
        return first


class Gaps:
    """A recorder can leave steps out, or restart with the same ids. `t` or observations show it."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        # By episode: the gaps so far, and the `t`, or a hash of the `obs`, that is to come next.
        self._ends: dict[object, tuple[int, int]] = {}

    def runs_of(self, ids: Sequence[object], columns: Columns) -> list[int]:
        """For each row, how many gaps its episode has had before it."""
        found = []
        if "t" in columns:
            obs, following = columns["t"].tolist(), (columns["t"] + 1).tolist()
        else:
            both = (nested.mapped(_in_one_dtype, columns[name]) for name in ("obs", "next_obs"))
            obs, following = (map(hash, _exact_rows(column)) for column in both)
        for name, own, led_to in zip(ids, obs, following, strict=True):
            gaps, expected = self._ends.get(name, (0, own))
            if expected != own:
                self._note(
                    "Where the recorder left steps out, or restarted, another episode begins."
                )
            found.append(gaps + (expected != own))
            self._ends[name] = found[-1], led_to
        return found


def unpacked(item: bytes, where: str) -> dict[str, Any]:
    """The state of a `SingleAgentEpisode`."""

    def array(node: dict[Any, Any]) -> Any:
        if b"nd" not in node:
            return node
        if node.get(b"kind") == b"O" or np.dtype(node[b"type"]).hasobject:
            raise FormatError(f"{where} holds a pickled array, which could run code.")
        values = np.frombuffer(node[b"data"], node[b"type"])
        return values.reshape(node[b"shape"]) if node[b"nd"] else values[0]

    state = extras.require("msgpack", "msgpack").unpackb(
        item, object_hook=array, strict_map_key=False
    )
    if not isinstance(state, dict) or "observations" not in state:
        raise FormatError(f"An `item` of {where} is no single-agent episode of RLlib.")
    return state


def steps_of(state: Mapping[str, Any]) -> Columns:
    """The columns of a piece, under the names that RLlib's other form has."""
    obs, count = _rows(state["observations"]), state["t"] - state["t_started"]
    infos, is_last = state["infos"], np.arange(count) == count - 1
    outputs = state.get("extra_model_outputs") or {}
    return {
        "obs": nested.rows_of(obs, slice(-1)),
        "actions": _rows(state["actions"]),
        "rewards": _rows(state["rewards"]),
        "new_obs": nested.rows_of(obs, slice(1, None)),
        "terminateds": is_last & bool(state["is_terminated"]),
        "truncateds": is_last & bool(state["is_truncated"]),
        "infos": objects((_plain(each or {}) for each in infos["data"][-count:]), count),
        **{name: _rows(buffer) for name, buffer in outputs.items() if buffer},
    }


def without_repeats(files: Sequence[Path]) -> list[Path]:
    """Unless it has a limit of rows a file, each write of the recorder repeats all before it."""
    writes = [
        list(own)
        for _, own in itertools.groupby(
            files, lambda f: f.parent if _WRITE.fullmatch(f.parent.name) else f
        )
    ]
    pairs = itertools.zip_longest(writes, writes[1:], fillvalue=list[Path]())
    return [file for own, later in pairs if not _begins_with(later, own) for file in own]


def _begins_with(later: Sequence[Path], earlier: Sequence[Path]) -> bool:
    following = _compared_rows(later)
    return all(row == next(following, None) for row in _compared_rows(earlier))


def _compared_rows(files: Sequence[Path]) -> Iterator[tuple[Any, ...]]:
    for file in files:
        if start_of(file, 4) == b"PAR1":
            for _, block in arrow.parquet_blocks(file, _COMPARED.__contains__):
                yield from _exact_rows(block)
        else:
            yield from (tuple(map(row.get, _COMPARED)) for _, row, _ in records.json_lines(file))


def _in_one_dtype(leaf: Array) -> Array:
    """JSON gives equal observations as integers in one line, and as floats in another."""
    return leaf.astype(np.float32) if leaf.dtype.kind in "if" else leaf


def _exact_rows(column: Any) -> Iterator[tuple[Any, ...]]:
    for row in zip(*nested.leaves(column), strict=True):
        yield tuple(v.tobytes() if isinstance(v, np.ndarray | np.generic) else v for v in row)


def _rows(buffer: Mapping[str, Any]) -> Any:
    """A buffer begins with `lookback` rows of the piece before."""
    if buffer["finalized"]:
        return nested.rows_of(_with_tuples(buffer["data"]), slice(buffer["lookback"], None))
    return nested.mapped(_stacked, *map(_with_tuples, buffer["data"][buffer["lookback"] :]))


def _stacked(*rows: Any) -> Array:
    return np.array(rows, object if isinstance(rows[0], str) else None)


def _with_tuples(node: Any) -> Any:
    """The values of a Tuple space come as lists."""
    if isinstance(node, dict):
        return {key: _with_tuples(child) for key, child in node.items()}
    return tuple(map(_with_tuples, node)) if isinstance(node, list) else node


def _plain(info: Any) -> Any:
    """With text for the keys, as JSON has them."""
    return (
        {str(key): _plain(each) for key, each in info.items()} if isinstance(info, dict) else info
    )
