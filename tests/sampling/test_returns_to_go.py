"""A sampler keeps its returns-to-go while the table changes, and they stay right."""

import contextlib
import itertools
import tempfile
from unittest import mock

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.sampling import returns
from tests.helpers import episode
from tests.sweeping import Sweep, interrupt

VIEW = dr.Windows(2, returns_to_go=True, gamma=0.5)
rebuilding_often = mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", 0)
changes = st.lists(
    st.sampled_from(["go on", "end", "end", "flush", "delete", "tag", "restore", "relabel"]),
    max_size=12,
)


@given(changes=changes, capacity=st.sampled_from([None, 7, 20]))
@example(changes=["go on", "tag", "end", "restore", "end"], capacity=None)
@example(changes=["end", "end", "tag", "go on", "restore"], capacity=7)
@example(changes=["tag", "relabel", "relabel", "restore", "relabel"], capacity=None)
def test_kept_returns_equal_those_of_a_new_sampler(changes, capacity):
    numbers, tags = itertools.count(), []
    with (
        rebuilding_often,
        tempfile.TemporaryDirectory() as folder,
        dr.open(folder, "a", capacity=capacity) as store,
    ):
        sampler = dr.Sampler(store, VIEW)
        for change in ["end", *changes]:
            if change in ("go on", "end"):
                for is_last in (False, False, change == "end"):
                    number = float(next(numbers))
                    store.add_step({"obs": number, "rewards": number, "terminateds": is_last})
            elif change == "flush":
                store.flush()
            elif change == "delete":
                store.delete_episodes(store.episodes()["id"][:1])
            elif change == "relabel":
                if len(store):
                    store.add_column("rewards", lambda steps: steps["rewards"] + 1, replace=True)
            elif change == "tag":
                tags.append(f"tag{len(tags)}")
                store.tag(tags[-1])
            elif tags:
                store.restore(tags[-1])
            if len(ids := sampler.ids()):
                expected = dr.Sampler(store, VIEW).get(ids)["returns_to_go"]
                assert np.array_equal(sampler.get(ids)["returns_to_go"], expected)


@rebuilding_often
def test_each_episode_is_summed_once_while_the_table_turns_over(tmp_path):
    counting = mock.patch.object(returns, "_discounted_sums", wraps=returns._discounted_sums)
    with dr.open(tmp_path / "store", "a", capacity=50) as store, counting as sums:
        sampler = dr.Sampler(store, VIEW)
        for _ in range(60):
            store.add_episode(episode(range(5)))
            sampler.get(sampler.ids())
        summed_steps = sum(len(call.args[0]) for call in sums.call_args_list)
        assert summed_steps == 60 * store.episodes()["length"][-1]
        assert len(sampler._batcher._batch_reader.plan._returns._returns) < 3 * store.capacity


@rebuilding_often
def test_an_interrupt_anywhere_in_the_cache_leaves_the_returns_right(tmp_path):
    with dr.open(tmp_path / "store", "a", capacity=8) as store:
        sampler, cache = dr.Sampler(store, VIEW), returns.ReturnsToGo.at
        store.add_episode({"rewards": np.ones(8)})
        for point in itertools.count():  # Each add evicts enough to move the cache.
            store.add_episode({"rewards": np.full(3, float(point))})
            store.flush()
            ids, sweep = sampler.ids(), Sweep(point, interrupt, lines=True)

            def swept(*arguments, sweep=sweep):
                return sweep.run(lambda: cache(*arguments))

            with (
                mock.patch.object(returns.ReturnsToGo, "at", swept),
                contextlib.suppress(KeyboardInterrupt),
            ):
                sampler.get(ids)
            expected = dr.Sampler(store, VIEW).get(ids)["returns_to_go"]
            assert np.array_equal(sampler.get(ids)["returns_to_go"], expected)
            if not sweep.has_fired:
                break
        assert point > 50
