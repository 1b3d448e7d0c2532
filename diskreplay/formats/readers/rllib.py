"""Reads RLlib's offline data: JSON lines of batches or of steps, and Parquet."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay._util import nested, packed_arrays
from diskreplay._util.arrays import objects
from diskreplay.errors import FormatError
from diskreplay.formats import arrow, blocks, sizes
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import FLAGS
from diskreplay.formats.columns import Columns
from diskreplay.formats.files import data_files
from diskreplay.formats.flattening import flattened
from diskreplay.formats.readers import records, rllib_recordings
from diskreplay.rllib import columns as batch_columns

_NAMES = {"new_obs": "next_obs", "dones": "terminateds"}
# Today's recorder leaves these empty for a single agent.
_AGENT_NAMES = ("agent_id", "module_id")
_AT_LIMIT = "TimeLimit.truncated"
_MARK_OF_TODAY = "module_id"
_REPEATS = "The recorder wrote some steps again in later files. Each was imported once."
_ROWS_AT_ONCE = 2000
_BYTES_AT_ONCE = 8 << 20


def read_json(source: Path, assembler: Assembler) -> None:
    """A line is a batch, a multi-agent batch, or one step."""
    steps: list[dict[str, Any]] = []
    size, gaps = 0, rllib_recordings.Gaps(assembler.note)
    first = next((record for _, record, _ in records.json_lines(source)), {})
    files = _without_repeats(source, first, assembler)

    def add_steps() -> None:
        if steps:
            if any(step.keys() != steps[0].keys() for step in steps):
                raise FormatError(f"The lines up to {where} do not all have the same keys.")
            _add(
                {name: [step[name] for step in steps] for name in steps[0]},
                None,
                where,
                assembler,
                gaps,
            )
            steps.clear()

    for place, record, length in itertools.chain.from_iterable(map(records.json_lines, files)):
        where, kind = str(place), record.pop("type", None)
        if kind == "MultiAgentBatch" or "policy_batches" in record:
            for policy, batch in record["policy_batches"].items():
                _add(
                    {k: v for k, v in batch.items() if k != "type"}, policy, where, assembler, gaps
                )
        elif kind == "SampleBatch" or isinstance(record.get("rewards"), list):
            _add(record, None, where, assembler, gaps)
        else:
            steps.append(record)
            length += sum(map(_unpacked_size, record.values()))
            size = length if len(steps) == 1 else size + length
            if len(steps) >= _ROWS_AT_ONCE or size > _BYTES_AT_ONCE:
                add_steps()
    add_steps()


def read_parquet(source: Path, assembler: Assembler) -> None:
    """A row is a step, or a piece of an episode."""
    names = arrow.parquet_schema(data_files(source)[0]).names
    if rllib_recordings.ITEM in names:
        _read_items(source, assembler)
        return
    gaps = rllib_recordings.Gaps(assembler.note)
    for file in _without_repeats(source, names, assembler):
        for where, block in arrow.parquet_blocks(
            file, lambda n: n == "eps_id" or not assembler.naming.is_dropped(n)
        ):
            block.pop("type", None)
            for rows in _small_parts(block):
                _add(nested.rows_of(block, rows), None, where, assembler, gaps)


def _without_repeats(source: Path, names: Collection[str], assembler: Assembler) -> list[Path]:
    files = data_files(source)
    kept = rllib_recordings.without_repeats(files) if _MARK_OF_TODAY in names else files
    if len(kept) < len(files):
        assembler.note(_REPEATS)
    return kept


def _read_items(source: Path, assembler: Assembler) -> None:
    assembler.choices.refuse_cuts("RLlib")
    pieces = rllib_recordings.Pieces()
    for where, block in arrow.parquet_blocks(source):
        for item in block[rllib_recordings.ITEM]:
            state = rllib_recordings.unpacked(item, where)
            if (count := state["t"] - state["t_started"]) <= 0:
                continue
            if (run := pieces.run_of(state)) is None:
                assembler.note(_REPEATS)
                continue
            leaves = flattened(rllib_recordings.steps_of(state))
            columns = assembler.naming.columns(leaves, _NAMES, where, "obs", "actions")
            assembler.keyed(columns, [(state["id_"], None, run)] * count, _meta)


def _small_parts(block: Columns) -> Iterator[slice]:
    """Runs of rows that stay small when they are unpacked."""
    leaves = list(nested.leaves(block))
    row_bytes = np.zeros(len(leaves[0]), np.int64)
    for leaf in leaves:
        if leaf.dtype.kind == "O":
            row_bytes += [min(_unpacked_size(row), packed_arrays.LARGEST_PIECE) for row in leaf]
    parts = (row_bytes.cumsum() - row_bytes) // _BYTES_AT_ONCE
    starts = (np.flatnonzero(np.diff(parts)) + 1).tolist()
    return map(slice, [0, *starts], [*starts, len(parts)])


def _unpacked_size(value: Any) -> int:
    return packed_arrays.unpacked_size(value) if packed_arrays.is_packed(value) else 0


def _add(
    batch: Mapping[str, Any],
    policy: str | None,
    where: str,
    assembler: Assembler,
    gaps: rllib_recordings.Gaps,
) -> None:
    columns: Columns = {}
    for name, value in batch.items():
        if assembler.naming.is_dropped(name) or (
            name in _AGENT_NAMES and (value is None or all(each is None for each in value))
        ):
            continue
        if (
            batch_columns.is_per_sequence(name, batch)
            or value is None
            or (np.isscalar(value) and not packed_arrays.is_packed(value))
        ):
            assembler.note_no_rows(name)
        else:
            columns[name] = _column(name, value, where)
    has_only_dones = "dones" in columns and columns.keys().isdisjoint(FLAGS)
    columns = assembler.naming.columns(flattened(columns), _NAMES, where, "obs", "actions")
    if "rewards" in columns and columns["rewards"].dtype.kind != "f":
        columns["rewards"] = columns["rewards"].astype(np.float64)
    count = blocks.row_count(columns, where)
    ids = [
        _ids(batch[name], count) if name in batch else [None] * count
        for name in ("eps_id", "agent_index" if "agent_index" in batch else "agent_id")
    ]
    if "t" in columns or "next_obs" in columns:
        ids.append(gaps.runs_of([(policy, *key) for key in zip(*ids, strict=True)], columns))
    at_limit = np.zeros(count, bool)
    has_done_flag = has_only_dones and "terminateds" in columns
    assembler.watch_done_flag("RLlib", "dones" if has_done_flag else None, timestep_column="t")
    if has_done_flag:
        assembler.note("`dones` became `terminateds`, except where `infos` show a time limit.")
        for row, info in enumerate(columns.get("infos", ())):
            if isinstance(info, dict) and _AT_LIMIT in info:
                at_limit[row] = info[_AT_LIMIT]
                assembler.trust_done_flag(policy)
        columns["terminateds"] = blocks.flags("terminateds", columns["terminateds"]) & ~at_limit
        if assembler.choices.max_episode_steps:
            columns["truncateds"] = at_limit
    keys = list(zip(*ids, strict=True))
    for rows in itertools.starmap(slice, blocks.pieces(at_limit) if count else ()):
        assembler.keyed(nested.rows_of(columns, rows), keys[rows], _meta, table=policy)
        if at_limit[rows][-1]:
            assembler.finish(keys[rows][-1], policy)


def _ids(value: Any, count: int) -> list[Any]:
    ids = packed_arrays.unpack("An id", value) if packed_arrays.is_packed(value) else value
    return list(np.broadcast_to(ids, count).tolist())


def _column(name: str, value: Any, where: str) -> Any:
    label = f"{name!r} in {where}"
    if packed_arrays.is_packed(value):
        value = packed_arrays.unpack(label, value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        value = value.tolist()
    if name == "infos":
        rows = (
            [nested.rows_of(value, row) for row in range(batch_columns.length(value))]
            if isinstance(value, dict)
            else value
        )
        return objects((row or {} for row in rows), len(rows))
    if isinstance(value, list) and value:
        sizes.check_piece(label, sum(map(_unpacked_size, value)))
        rows = [
            packed_arrays.unpack(label, row) if packed_arrays.is_packed(row) else row
            for row in value
        ]
        return nested.mapped(lambda *leaves: _array(label, list(leaves)), *rows, label=label)
    return nested.mapped(lambda leaf: _array(label, leaf), value)


def _array(label: str, value: Any) -> Any:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise FormatError(f"{label} has steps of different shapes.") from error
    return array.astype(object) if array.dtype.kind == "U" else array


def _meta(key: tuple[Any, ...]) -> dict[str, Any]:
    return {
        name: value
        for name, value in zip(("eps_id", "agent_index"), key, strict=False)
        if value is not None
    }
