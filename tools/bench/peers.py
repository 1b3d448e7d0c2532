"""The other buffers and stores, each set up as its own documentation advises."""

import logging
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bench import workloads
from bench.workloads import Columns
from diskreplay._util import extras


def assert_equal(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """Raise unless the peer's batch has our values in each of its columns that we have too."""
    shared = [name for name in ours if name in theirs and name != "ids"]
    if "obs" not in shared:
        raise ValueError("there is nothing to compare")
    for name in shared:
        if not np.array_equal(np.ravel(ours[name]), np.ravel(theirs[name])):
            raise ValueError(f"the peer gives other values for {name}")


def cpprb_buffer(columns: Columns, *, prioritized: bool = False) -> Any:
    """In RAM, with `next_obs` as a column of its own, which is its quickest form."""
    import cpprb

    spec = {name: {"shape": c.shape[1:] or 1, "dtype": c.dtype} for name, c in columns.items()}
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    buffer = kind(len(columns["obs"]), spec)
    buffer.add(**columns)
    return buffer


def torchrl_storage(columns: Columns, folder: Path) -> Any:
    """A `LazyMemmapStorage`, filled a few thousand steps at a time."""
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

    # TorchRL logs to the standard output, where the table of results goes.
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    count = len(columns["obs"])
    storage = LazyMemmapStorage(count, scratch_dir=folder)
    buffer = TensorDictReplayBuffer(storage=storage)
    for start in range(0, count, 5000):
        rows = {name: torch.from_numpy(c[start : start + 5000]) for name, c in columns.items()}
        buffer.extend(TensorDict(rows, [len(rows["obs"])]))
    return storage


def torchrl_buffer(
    storage: Any, batch_size: int, *, prioritized: bool = False, slice_len: int = 0
) -> Any:
    """A buffer over `storage`. Slices are cut by its `episode` column, whose bounds are cached."""
    import torch
    from torchrl.data import PrioritizedSampler, SliceSampler, TensorDictReplayBuffer

    sampler = None
    if prioritized:
        sampler = PrioritizedSampler(len(storage), alpha=0.6, beta=0.4)
    elif slice_len:
        sampler = SliceSampler(
            slice_len=slice_len, traj_key="episode", cache_values=True, truncated_key=None
        )
    buffer = TensorDictReplayBuffer(
        storage=storage, sampler=sampler, batch_size=batch_size * (slice_len or 1)
    )
    if prioritized:
        buffer.update_priority(torch.arange(len(storage)), torch.ones(len(storage)))
    return buffer


def zarr_group(columns: Columns, folder: Path) -> Any:
    """Sharded arrays with zstd, in chunks of as many rows as our observations have."""
    import zarr

    group = zarr.open_group(folder, mode="w")
    for name, column in columns.items():
        rows = 32 if column.ndim > 1 else 1024
        chunks, shards = (rows, *column.shape[1:]), (1 << 17, *column.shape[1:])
        group.create_array(name, data=column, chunks=chunks, shards=shards)
    return {name: group[name] for name in columns}


def lance_take(columns: Columns, folder: Path) -> Callable[[Any], Columns]:
    """Reads rows by Lance's `take`. A row is one packed struct, its form for random access.

    That is four times as quick as plain columns. It holds no bits, so flags are bytes.
    """
    import lance

    pyarrow = extras.require("pyarrow", "parquet")

    fields = [
        pyarrow.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
        if column.ndim > 1
        else pyarrow.array(column.view(np.uint8) if column.dtype == bool else column)
        for column in columns.values()
    ]
    steps = pyarrow.StructArray.from_arrays(fields, list(columns))
    encoding = {"lance-encoding:packed": "true", "lance-encoding:structural-encoding": "fullzip"}
    schema = pyarrow.schema([pyarrow.field("step", steps.type, metadata=encoding)])
    dataset = lance.write_dataset(pyarrow.table([steps], schema=schema), folder)

    def take(rows: Any) -> Columns:
        taken = dataset.take(rows)["step"].combine_chunks().flatten()
        return {
            name: np.asarray(values.flatten() if column.ndim > 1 else values)
            .view(column.dtype)
            .reshape(-1, *column.shape[1:])
            for (name, column), values in zip(columns.items(), taken, strict=True)
        }

    return take


def minari_dataset(data: Columns, folder: Path) -> Any:
    """In its default HDF5 form."""
    import gymnasium
    import minari
    from minari.data_collector import EpisodeBuffer

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    buffers = [
        EpisodeBuffer(
            observations=each["obs"],
            actions=each["actions"],
            rewards=each["rewards"],
            terminations=each["terminateds"],
            truncations=each["truncateds"],
        )
        for each in workloads.episodes(data)
    ]
    obs, actions = (
        gymnasium.spaces.Box(-np.inf, np.inf, data[n].shape[1:]) for n in ("obs", "actions")
    )
    with warnings.catch_warnings(action="ignore"):  # About an author and a description.
        return minari.create_dataset_from_buffers(
            "bench/cheetah-v0", buffers, observation_space=obs, action_space=actions
        )


def sync(folder: Path) -> None:
    """Put a peer's files on the disk."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


def make_cold(folder: Path) -> None:
    """Drop the files from the page cache. Nothing may have them mapped."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
