"""Vector observations: sampling and adding."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from bench import peers, workloads
from bench.timing import Result, Work, against, medians, race, seconds, told
from bench.workloads import Columns

_RANDOM = np.random.default_rng(0)
_ERRORS = _RANDOM.random(256)


def transitions(folder: Path) -> Iterator[Result]:
    """Batches of 256, uniform and prioritized, cached and not."""
    import torch

    data, columns = _loaded(folder)
    count, errors = len(data["obs"]), torch.from_numpy(_ERRORS).float()
    storage = peers.torchrl_storage(columns, folder / "torchrl")
    with dr.open(folder / "cheetah") as store, dr.open(folder / "cheetah", cache=0) as uncached:
        ours, cpprb = workloads.warmed(dr.Sampler(store)), peers.cpprb_buffer(columns)
        torchrl, ids = peers.torchrl_buffer(storage, 256), ours.ids()

        def take() -> Columns:
            rows = _RANDOM.integers(count, size=256)
            return {name: column.take(rows, axis=0) for name, column in columns.items()}

        lance_take = peers.lance_take(columns, folder / "lance")
        peers.assert_equal(ours.get(ids[::999]), lance_take(np.arange(count)[::999]))
        peers.assert_equal(ours.get(ids), columns)
        peers.assert_equal(ours.get(ids), cpprb.get_all_transitions())
        peers.assert_equal(ours.get(ids[(batch := torchrl.sample())["index"]]), batch.to_dict())
        times = race(
            {
                "ours": lambda: ours.sample(256),
                "cpprb": lambda: cpprb.sample(256),
                "TorchRL": torchrl.sample,
                "Lance": lambda: lance_take(np.sort(_RANDOM.integers(count, size=256))),
                "take": take,
            }
        )
        yield from against("cheetah, 256 transitions", times)

        ranked, cpprb_ranked = (
            dr.Sampler(store, selector=dr.Prioritized()),
            peers.cpprb_buffer(columns, prioritized=True),
        )
        torchrl_ranked = peers.torchrl_buffer(storage, 256, prioritized=True)
        times = race(
            {
                "ours": lambda: _draw_and_update(ranked),
                "cpprb": lambda: cpprb_ranked.update_priorities(
                    cpprb_ranked.sample(256)["indexes"], _ERRORS
                ),
                "TorchRL": lambda: torchrl_ranked.update_priority(
                    torchrl_ranked.sample()["index"], errors
                ),
            }
        )
        yield from against("the same, prioritized, with update", times)

        arrays, cold = peers.zarr_group(columns, folder / "zarr"), dr.Sampler(uncached)

        def from_zarr(rows: Any) -> Columns:
            return {name: array.oindex[rows] for name, array in arrays.items()}

        peers.assert_equal(cold.get(ids[::9999]), from_zarr(np.arange(count)[::9999]))
        timers = {
            "ours": lambda: race({"": lambda: cold.sample(256)})[""],
            "cpprb": lambda: race({"": lambda: cpprb.sample(256)})[""],
            "zarr": lambda: seconds(lambda: from_zarr(np.sort(_RANDOM.integers(count, size=256)))),
        }
        yield from against("the same, uniform, `cache=0`", medians(timers, 3))


def windows(folder: Path) -> Iterator[Result]:
    """64 whole windows of 20. The peers have their returns-to-go stored."""
    data, columns = _loaded(folder)
    del columns["next_obs"]
    rewards = data["rewards"].reshape(-1, 1000)
    columns["returns_to_go"] = (
        rewards[:, ::-1].cumsum(1, np.float64)[:, ::-1].astype(np.float32).ravel()
    )
    storage = peers.torchrl_storage(
        columns | {"episode": np.arange(rewards.size) // 1000}, folder / "slices"
    )
    torchrl, minari = (
        peers.torchrl_buffer(storage, 64, slice_len=20),
        peers.minari_dataset(data, folder / "minari"),
    )
    steps = np.arange(20)

    def take() -> Columns:
        starts = _RANDOM.integers(len(rewards), size=64) * 1000 + _RANDOM.integers(981, size=64)
        rows = starts[:, None] + steps
        return {name: column.take(rows, axis=0) for name, column in columns.items()}

    def from_minari() -> list[Any]:
        starts = _RANDOM.integers(981, size=64)
        return [
            each.observations[t : t + 20]
            for each, t in zip(minari.sample_episodes(64), starts, strict=True)
        ]

    with dr.open(folder / "cheetah") as store:
        ours = workloads.warmed(dr.Sampler(store, dr.Windows(20, pad=None, returns_to_go=True)))
        batch = torchrl.sample()
        own = ours.get(dr.Sampler(store).ids()[batch["index"].ravel()[::20]])
        np.testing.assert_allclose(
            own.pop("returns_to_go").ravel(), batch["returns_to_go"], atol=1e-4
        )
        peers.assert_equal(own, batch.to_dict())
        peers.assert_equal(store.episode(3), {"obs": minari[3].observations[:-1]})
        times = race(
            {
                "ours": lambda: ours.sample(64),
                "TorchRL": torchrl.sample,
                "take": take,
                "Minari": from_minari,
            }
        )
    yield from against("cheetah, 64 windows of 20", times)


def adding(folder: Path) -> Iterator[Result]:
    """Single steps, the online loop, and vector steps. Commits run meanwhile."""
    _, columns = _loaded(folder)
    count = len(columns["obs"])
    steps = [{name: column[t] for name, column in columns.items()} for t in range(100_000)]
    own_steps, their_steps = itertools.cycle(steps), itertools.cycle(steps)
    with dr.open(folder / "steps", "a", capacity=count) as store:
        cpprb = peers.cpprb_buffer(columns)
        times = race(
            {
                "ours": lambda: store.add_step(next(own_steps)),
                "cpprb": lambda: cpprb.add(**next(their_steps)),
            }
        )
        peers.assert_equal(
            store.episode(0), {name: column[:1000] for name, column in columns.items()}
        )
        yield from against("`add_step`", times)

        store.add(columns, stream=1)
        store.flush()
        sampler = workloads.warmed(dr.Sampler(store, selector=dr.Prioritized()))
        cpprb = peers.cpprb_buffer(columns, prioritized=True)

        def ours() -> None:
            store.add_step(next(own_steps))
            _draw_and_update(sampler)

        def theirs() -> None:
            cpprb.add(**next(their_steps))
            cpprb.update_priorities(cpprb.sample(256)["indexes"], _ERRORS)

        yield from against("add a step, draw 256, update", race({"ours": ours, "cpprb": theirs}))

    vector_steps, cpprb = workloads.vector_steps(columns, 1024), peers.cpprb_buffer(columns)

    def own_run() -> float:
        shutil.rmtree(folder / "vector", ignore_errors=True)
        with dr.open(folder / "vector", "a", capacity=count) as store:
            taken = seconds(lambda: list(map(store.add_vector_step, 2 * vector_steps)))
            return (taken + seconds(store.flush)) / (2 * len(vector_steps))

    def their_run() -> float:
        return seconds(lambda: [cpprb.add(**step) for step in 2 * vector_steps]) / (
            2 * len(vector_steps)
        )

    times = medians({"ours": own_run, "cpprb": their_run}, 5)
    yield from against("`add_vector_step`, 1,024 environments, synced", times)


def simulator(folder: Path) -> Iterator[Result | str]:
    """Many environments on a full table, with a large draw after each step."""
    yield from _simulate(folder, 1000, 8192)
    yield from _simulate(folder, 4096, 32_768)


def _simulate(folder: Path, environments: int, batch_size: int) -> Iterator[Result | str]:
    _, columns = _loaded(folder)
    steps, cpprb = workloads.vector_steps(columns, environments), peers.cpprb_buffer(columns)
    own_steps, their_steps, calls = itertools.cycle(steps), itertools.cycle(steps), []
    with dr.open(folder / f"simulator {environments}", "a", capacity=len(columns["obs"])) as store:
        sampler = dr.Sampler(store)

        def ours() -> None:
            calls.append(seconds(lambda: store.add_vector_step(next(own_steps))))
            calls.append(seconds(lambda: sampler.sample(batch_size)))

        def theirs() -> None:
            cpprb.add(**next(their_steps))
            cpprb.sample(batch_size)

        def mean(work: Work) -> float:
            """Over a turn of the whole table, so that every commit and eviction counts."""
            return seconds(lambda: [work() for _ in steps]) / len(steps)

        times = medians({"ours": lambda: mean(ours), "cpprb": lambda: mean(theirs)}, 6, skipped=1)
    yield from against(f"{environments:,} environments, a draw of {batch_size:,} each step", times)
    slow, slowest = np.percentile(calls, [99, 100])
    yield f"Of those {len(calls):,} calls: 99th percentile {told(slow)}, slowest {told(slowest)}"


def rllib(folder: Path) -> Iterator[Result]:
    """`LocalReplayBuffer` with single-step items, beside our own sampler."""
    from diskreplay.rllib import LocalReplayBuffer

    _, columns = _loaded(folder)
    columns["new_obs"] = columns.pop("next_obs")
    count = len(columns["obs"])
    with (
        LocalReplayBuffer(1, 0, count, 256, path=folder / "rllib") as buffer,
        dr.open(folder / "cheetah") as store,
    ):
        for start in range(0, count, 1000):
            buffer.add_batch(
                {name: column[start : start + 1000] for name, column in columns.items()}
            )
        buffer.flush()
        sampler = workloads.warmed(dr.Sampler(store, selector=dr.Prioritized()))

        def replay() -> Any:
            batch: Any = buffer.replay()
            indexes = batch["default_policy"]["batch_indexes"]
            buffer.update_priorities({"default_policy": (indexes, _ERRORS)})
            return batch["default_policy"]

        batch = [replay() for _ in range(1500)][-1]
        peers.assert_equal(batch, {name: c[batch["batch_indexes"]] for name, c in columns.items()})
        times = race({"ours": replay, "`Sampler`": lambda: _draw_and_update(sampler)})
    yield from against("`LocalReplayBuffer`, replay 256 and update", times)


def _loaded(folder: Path) -> tuple[Columns, Columns]:
    data = workloads.stored("cheetah", folder)
    return data, {name: data[name] for name in workloads.STEP_COLUMNS} | {
        "next_obs": workloads.next_obs(data)
    }


def _draw_and_update(sampler: dr.Sampler) -> None:
    sampler.update_priorities(sampler.sample(256)["ids"], _ERRORS)
