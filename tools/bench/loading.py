"""Shuffled epochs, mixtures, and the datasets and adapters that training libraries draw through."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from bench import peers, workloads
from bench.timing import Result, Work, against, medians, race, seconds
from bench.workloads import Columns
from diskreplay.offline import Mixture

_BATCH_SIZE = 256


def epochs(folder: Path) -> Iterator[Result]:
    """The other ways to get batches from a sampler, each beside its plain draw."""
    workloads.stored("cheetah", folder)
    with dr.open(folder / "cheetah") as store:
        plain = workloads.warmed(dr.Sampler(store))
        shuffled = dr.Sampler(store, selector=dr.Shuffled())
        passes = (plain.epoch(_BATCH_SIZE) for _ in itertools.count())
        times = race(
            {
                "plain": partial(plain.sample, _BATCH_SIZE),
                "256 `Shuffled`": partial(shuffled.sample, _BATCH_SIZE),
                "256 from `epoch`": itertools.chain.from_iterable(passes).__next__,
                "256 from `batches`": dr.Sampler(store).batches(_BATCH_SIZE).__next__,
            }
        )
    plain_time = times.pop("plain")
    for work, time_taken in times.items():
        yield Result(work, "plain", time_taken, plain_time)


def mixtures(folder: Path) -> Iterator[Result]:
    """Each source is a table of its own, with a part of the episodes."""
    episodes = list(workloads.episodes(workloads.stored("cheetah", folder)))
    views: dict[str, tuple[int, Any]] = {
        "256 transitions": (_BATCH_SIZE, dr.Transitions()),
        "64 windows of 20": (64, dr.Windows(20)),
    }
    for sources in (2, 20):
        path = folder / f"{sources} tables"
        if not path.exists():
            with dr.open(path, "a") as parts:
                for number, episode in enumerate(episodes):
                    parts.table(f"part{number % sources}").add_episode(episode)
        with dr.open(folder / "cheetah") as whole, dr.open(path) as parts:
            tables = [parts.table(f"part{source}") for source in range(sources)]
            for work, (count, view) in views.items():
                plain = workloads.warmed(dr.Sampler(whole, view))
                mixture = Mixture([workloads.warmed(dr.Sampler(table, view)) for table in tables])
                times = race(
                    {"ours": partial(mixture.sample, count), "plain": partial(plain.sample, count)}
                )
                yield from against(f"a `Mixture` of {sources}, {work}", times)


def loaders(folder: Path) -> Iterator[Result]:
    """A batch from a `DataLoader`, beside the same loader over arrays in RAM."""
    import torch
    from torch.utils.data import DataLoader, IterableDataset, TensorDataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    from diskreplay.integrations.torch import BatchDataset, StepDataset

    columns = _columns(folder)
    count = len(columns["obs"])

    class TakingDataset(IterableDataset):  # type: ignore[misc]
        def __iter__(self) -> Iterator[Columns]:
            generator = np.random.default_rng()
            while True:
                rows = generator.integers(count, size=_BATCH_SIZE)
                yield {name: column.take(rows, axis=0) for name, column in columns.items()}

    with dr.open(folder / "cheetah") as store:
        uniform = workloads.warmed(dr.Sampler(store))
        samplers = {"uniform": uniform, "shuffled": dr.Sampler(store, selector=dr.Shuffled())}
        for workers, (order, sampler) in itertools.product((0, 2), samplers.items()):
            # Importing TorchRL, as other benchmarks do, makes "spawn" the default.
            forking = {"persistent_workers": True, "multiprocessing_context": "fork"}
            options = {"batch_size": None, "num_workers": workers, **(forking if workers else {})}
            ours = _next_batch(DataLoader(BatchDataset(sampler, _BATCH_SIZE), **options))
            times = race(
                {"ours": ours, "take": _next_batch(DataLoader(TakingDataset(), **options))}
            )
            yield from against(f"`BatchDataset`, {order}, 256, {workers} workers", times)
            if order == "shuffled":
                stateful = StatefulDataLoader(BatchDataset(sampler, _BATCH_SIZE), **options)
                times = race({"ours": _next_batch(stateful), "`DataLoader`": ours})
                yield from against(f"`StatefulDataLoader`, shuffled, 256, {workers} workers", times)

        steps = StepDataset(uniform)
        tensors = TensorDataset(*map(torch.from_numpy, columns.values()))
        own_batch, their_batch = (next(iter(DataLoader(d, 2000))) for d in (steps, tensors))
        peers.assert_equal(own_batch, dict(zip(columns, their_batch, strict=True)))
        times = race(
            {
                "ours": _next_batch(DataLoader(steps, _BATCH_SIZE, shuffle=True)),
                "`TensorDataset`": _next_batch(DataLoader(tensors, _BATCH_SIZE, shuffle=True)),
            }
        )
        yield from against("`StepDataset`, shuffled, 256", times)


def torchrl(folder: Path) -> Iterator[Result]:
    """TorchRL's buffer over `SamplerStorage`, beside the same buffer over its own storage."""
    import torch
    from torchrl.data import TensorDictReplayBuffer

    from diskreplay.integrations.torchrl import SamplerStorage

    def buffer_over(sampler: dr.Sampler, batch_size: int) -> Any:
        storage = SamplerStorage(workloads.warmed(sampler))
        return TensorDictReplayBuffer(
            storage=storage, batch_size=batch_size, collate_fn=storage.collate
        )

    def draw_and_update(buffer: Any) -> None:
        buffer.update_tensordict_priority(buffer.sample().set("td_error", errors))

    columns, errors = _columns(folder), torch.rand(_BATCH_SIZE)
    columns["episode"] = np.arange(len(columns["obs"])) // 1000
    storage = peers.torchrl_storage(columns, folder / "torchrl beside the adapter")
    with dr.open(folder / "cheetah") as store:
        ours = buffer_over(dr.Sampler(store), _BATCH_SIZE)
        theirs = peers.torchrl_buffer(storage, _BATCH_SIZE)
        batch = ours.sample()
        own_values = {"obs": batch["observation"], "next_obs": batch["next", "observation"]}
        peers.assert_equal(own_values, storage[batch["index"]].to_dict())
        times = race({"ours": ours.sample, "TorchRL": theirs.sample})
        yield from against("`SamplerStorage`, 256 transitions", times)

        ours = buffer_over(dr.Sampler(store, dr.Windows(20, pad=None)), 64)
        theirs = peers.torchrl_buffer(storage, 64, slice_len=20)
        times = race({"ours": ours.sample, "TorchRL": theirs.sample})
        yield from against("`SamplerStorage`, 64 windows of 20", times)

        ours = buffer_over(dr.Sampler(store, selector=dr.Prioritized()), _BATCH_SIZE)
        theirs = peers.torchrl_buffer(storage, _BATCH_SIZE, prioritized=True)
        times = race(
            {"ours": partial(draw_and_update, ours), "TorchRL": partial(draw_and_update, theirs)}
        )
        yield from against("`SamplerStorage`, 256 prioritized, with update", times)


def epoch_starts(folder: Path) -> Iterator[Result]:
    """The first batch of a shuffled epoch, beside drawing a permutation of as many steps."""
    from diskreplay.integrations.torch import BatchDataset

    count, generator = 10_000_000, np.random.default_rng(0)
    for length in (10, 1000):
        path = folder / f"10M steps in episodes of {length}"
        if not path.exists():
            with dr.open(path, "a") as store:
                rows = np.arange(count // 10)
                for _ in range(10):
                    store.add({"obs": rows, "terminateds": rows % length == length - 1})
        with dr.open(path) as store:
            sampler = dr.Sampler(store, selector=dr.Shuffled())
            starts: dict[str, Callable[[], Any]] = {
                "`epoch`": partial(sampler.epoch, _BATCH_SIZE),
                "`BatchDataset`": BatchDataset(sampler, _BATCH_SIZE).__iter__,
            }
            timers = {name: partial(_time_of_first_batch, start) for name, start in starts.items()}
            times = medians(
                timers | {"peer": partial(seconds, partial(generator.permutation, count))}, 3
            )
        for name in starts:
            work = f"the first batch of {name}, 10M steps in episodes of {length:,}"
            yield Result(work, "`permutation`", times[name], times["peer"])


def d3rlpy(folder: Path) -> Iterator[Result]:
    """`DiskReplayBuffer` beside d3rlpy's own buffer, in a process with d3rlpy's old Gymnasium."""
    workloads.stored("cheetah", folder)
    command = [sys.executable, "-m", "bench.d3rlpy_peer", str(folder / "cheetah")]
    paths = [str(workloads.CACHE / "d3rlpy"), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    for work, times in json.loads(output.splitlines()[-1]).items():
        yield from against(f"`DiskReplayBuffer`, {work}", times)


def _time_of_first_batch(start_epoch: Callable[[], Any]) -> float:
    return seconds(lambda: next(start_epoch()))


def _columns(folder: Path) -> Columns:
    data = workloads.stored("cheetah", folder)
    columns = {name: data[name] for name in workloads.STEP_COLUMNS}
    return columns | {"next_obs": workloads.next_obs(data)}


def _next_batch(loader: Iterable[Any]) -> Work:
    """A function that takes the loader's next batch, through one epoch after another."""
    return itertools.chain.from_iterable(itertools.repeat(loader)).__next__
