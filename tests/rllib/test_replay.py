import copy
import gc
import os
import pickle
import shutil
import tempfile
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay import rllib
from diskreplay.rllib import (
    LocalReplayBuffer,
    MultiAgentBatch,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    SegmentationBuffer,
)
from tests import cli
from tests.helpers import run_python, start_python


def item(number, rows=1):
    return {"obs": np.full(rows, number, np.float32), "dones": np.arange(rows) == rows - 1}


def numbers(items):
    return [int(each["obs"][0]) for each in items]


def filled(buffer, weights, rows=1):
    for number, weight in enumerate(weights):
        buffer.add(item(number, rows), weight)
    return buffer


def weights(buffer):
    batch = buffer.sample(2000, 1.0)
    return dict(zip(batch["batch_indexes"].tolist(), batch["weights"].round(9), strict=True))


actions = st.sampled_from(["flush", "reopen", "look"]) | st.tuples(
    st.sampled_from(["own", "own", "rival"]),
    st.integers(1, 7),
    st.lists(st.integers(0, 9), min_size=2, max_size=2),
)


@given(st.lists(actions, max_size=25), st.sampled_from([0, 1000]))
@pytest.mark.heavy
def test_multi_agent_items_of_two_handles_agree_with_a_list(actions, dead_steps):
    def newest(items):
        while sum(cost for _, cost, _ in items) > 10:
            items = items[1:]
        return items

    def told(batch):
        rows = {p: b["obs"].tolist() for p, b in batch.policy_batches.items()}
        return batch.env_steps(), rows

    def expected(number, cost, rows):
        return cost, {p: [number] * n for p, n in zip("ab", rows, strict=True) if n}

    committed, buffered = [], []
    with (
        tempfile.TemporaryDirectory() as path,
        mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", dead_steps),
    ):
        buffer, rival = ReplayBuffer(10, path=path), ReplayBuffer(10, path=path)
        for number, action in enumerate([*actions, "look", "reopen", "look"]):
            if action == "look":
                assert list(map(told, buffer)) == [
                    expected(*each) for each in newest(committed + buffered)
                ]
            elif action in ("flush", "reopen"):
                buffer.flush()
                committed, buffered = committed + buffered, []
                if action == "reopen":
                    buffer.close()
                    buffer = ReplayBuffer(path=path)
            else:
                who, cost, rows = action
                batches = {p: item(number, n) for p, n in zip("ab", rows, strict=True)}
                if who == "rival":
                    buffer.flush()
                    committed, buffered = committed + buffered, []
                (rival if who == "rival" else buffer).add(MultiAgentBatch(batches, cost), None)
                buffered.append((number, cost, rows))
                if who == "rival":
                    rival.flush()
                    buffer.flush()
        assert buffer.stats()["added_count"] == sum(cost for _, cost, _ in committed)
        buffer.close()
        rival.close()


def test_every_buffer_and_every_retry_is_checked_against_the_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    noise = {"obs": np.random.default_rng(0).random((8, 10_000))}
    for _ in range(2):
        with ReplayBuffer(10**6) as buffer:
            for _ in range(2):
                with pytest.raises(dr.CapacityError, match="GB of disk"):
                    buffer.add(noise, None)
            assert len(buffer) == 0
    with pytest.raises(ValueError, match="10,000 items of 8 steps and 640,000 bytes"):
        rllib.warn_replay_capacity(item=noise, num_items=10_000)
    with pytest.warns(dr.CapacityWarning):
        rllib.warn_replay_capacity(item=noise, num_items=500)
    with pytest.deprecated_call():
        rllib.warn_replay_buffer_size(item=noise, num_items=1)


def test_whole_items_are_evicted_oldest_first_within_the_capacity():
    with filled(ReplayBuffer(4), [None] * 4) as buffer:
        assert (len(buffer), buffer.stats()["eviction_started"]) == (4, True)
        buffer.add(item(4, 3), None)
        assert numbers(buffer) == [3, 4]
        buffer.add(item(5, 2), None)
        assert (numbers(buffer), buffer.stats()["added_count_wrapped"]) == ([5], 0)
        for bad in (item(6, 5), item(6, 0)):
            with pytest.raises(ValueError, match=r"cannot fit|at least one"):
                buffer.add(bad, None)
        assert numbers(buffer[-1:]) == [5]
        with pytest.raises(IndexError):
            buffer[1]


def test_uniform_sampling_works_and_counts_steps():
    with filled(ReplayBuffer(seed=0), [None] * 3, rows=2) as buffer:
        batch = buffer.sample(300)
        assert (batch.count, buffer.stats()["sampled_count"]) == (600, 600)
        assert np.array_equal(batch["obs"][::2], batch["obs"][1::2])
        assert np.bincount(batch["obs"].astype(int)).min() > 150


def test_an_empty_buffer_raises_clearly_and_zero_items_are_an_empty_batch():
    with PrioritizedReplayBuffer() as buffer:
        with pytest.raises(dr.EmptyError):
            buffer.sample(1, 0.4)
        assert buffer.sample(0, 0.4).count == 0
        assert filled(buffer, [1]).sample(0, 0.4).count == 0


def test_the_size_estimate_is_of_the_items_now_stored():
    with filled(PrioritizedReplayBuffer(6), [1] * 9, rows=2) as buffer:
        assert buffer.stats()["est_size_bytes"] == 3 * buffer[0].size_bytes() == 30


def test_hits_are_counted_and_pushed_on_eviction():
    with filled(ReplayBuffer(2), [None]) as buffer:
        buffer.sample(5)
        buffer.add(item(1), None)
        stats = buffer.stats(debug=True)
        assert (stats["evicted_hit_count"], stats["evicted_hit_quantiles"]) == (0, [])
        assert np.isnan(stats["evicted_hit_mean"])
        filled(buffer, [None] * 4)
        stats = buffer.stats(debug=True)
        assert (stats["evicted_hit_count"], stats["evicted_hit_mean"]) == (4, 1.25)
        assert stats["evicted_hit_quantiles"] == pytest.approx([0, 0, 0, 3.5, 5])


def test_each_update_pushes_its_change():
    with filled(PrioritizedReplayBuffer(alpha=0.5), [1, 1]) as buffer:
        buffer.update_priorities([0, 1, 0], [4, 16, 1])
        stats = buffer.stats(debug=True)
        assert (stats["reprio_count"], stats["reprio_quantiles"][::2]) == (3, [-1, 1, 3])


def test_items_share_no_memory_with_their_source_or_a_sample():
    source = item(1)
    with ReplayBuffer() as buffer:
        buffer.add(source, None)
        source["obs"][0] = buffer.sample(1)["obs"][0] = buffer[0]["obs"][0] = 9
        assert numbers(buffer) == [1]


@pytest.mark.parametrize(
    "carry", [lambda s: s, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_state_is_an_immutable_snapshot_that_replaces_everything(path, carry):
    with filled(PrioritizedReplayBuffer(4), [1, 9, 1, 2, 4, 8]) as source:
        source.sample(3, 1)
        state, stats = source.get_state(), source.stats()
        source.update_priorities([2], [100])
        filled(source, [1] * 10).flush()
        source.set_state(state)
        assert source.stats() == stats
    state = carry(state)
    assert (numbers(state["_storage"]), state["_next_idx"]) == ([4, 5, 2, 3], 2)
    with filled(PrioritizedReplayBuffer(4, path=path), [50, 60]) as target:
        target.set_state(state)
    with PrioritizedReplayBuffer(path=path) as target:
        assert (target.stats(), numbers(target)) == (stats, [2, 3, 4, 5])
        assert weights(target) == {2: 1, 3: 0.5, 4: 0.25, 5: 0.125}
        target.add(item(6), None)
        assert weights(target) == {3: 1, 4: 0.5, 5: 0.25, 6: round(2 / 9, 9)}


def test_a_state_that_does_not_fit_changes_nothing():
    with (
        filled(PrioritizedReplayBuffer(4), [1, 2]) as buffer,
        filled(PrioritizedReplayBuffer(8), [1] * 8) as large,
    ):
        good = buffer.get_state()
        for state in (
            large.get_state(),
            good | {"_storage": [item(7, 3), item(8, 3)]},
            good | {"_storage": [item(7), {"other": [1]}]},
            good | {"priorities": [1, np.nan]},
            {name: value for name, value in good.items() if name != "added_count"},
        ):
            with pytest.raises(ValueError, match=r"capacity|columns|above 0|added_count"):
                buffer.set_state(state)
            assert (numbers(buffer), weights(buffer)) == ([0, 1], {0: 1, 1: 0.5})


def test_a_state_of_rllibs_own_form_loads():
    counts = {"added_count": 3, "added_count_wrapped": 1, "sampled_count": 0, "_next_idx": 1}
    trees = {"sum_segment_tree": [0, 5, 3, 2], "max_priority": 9}
    with PrioritizedReplayBuffer(2, 0.5) as buffer:
        buffer.set_state({"_storage": [item(2), item(1)], **counts, **trees})
        assert numbers(buffer) == [1, 2]
        assert weights(buffer) == {0: 1, 1: round(2 / 3, 9)}


def test_taking_and_pickling_a_state_leaves_the_items_on_disk(path, tmp_path):
    random = np.random.default_rng(0)
    with ReplayBuffer(500, path=path) as buffer:
        for _ in range(50):
            buffer.add({"obs": random.integers(2**62, size=(10, 10_000))}, None)
        buffer.flush()
        tracemalloc.start()
        with (tmp_path / "state").open("wb") as file:
            pickle.dump(buffer.get_state(), file)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        last = buffer[-1]["obs"]
    assert peak < 4e6 < 4e7 < (tmp_path / "state").stat().st_size
    assert cli.facts("info", path)["tags"] == {}
    shutil.rmtree(path)
    assert np.array_equal(
        pickle.loads((tmp_path / "state").read_bytes())["_storage"][0 - 1]["obs"], last
    )


def test_alpha_zero_is_uniform():
    with filled(PrioritizedReplayBuffer(alpha=0), [1, 1000]) as buffer:
        assert weights(buffer) == {0: 1, 1: 1}


@pytest.mark.parametrize("bad", [0, -1, np.nan, np.inf])
def test_a_bad_priority_is_refused_before_anything_changes(bad):
    with filled(PrioritizedReplayBuffer(), [1, 1]) as buffer:
        with pytest.raises(ValueError, match="finite"):
            buffer.add(item(2), bad)
        with pytest.raises(ValueError, match="finite"):
            buffer.update_priorities([0, 1], [5, bad])
        assert weights(filled(buffer, [None])) == {0: 1, 1: 1, 2: 1}


def test_an_explicit_weight_raises_the_running_maximum_for_good(path):
    filled(PrioritizedReplayBuffer(2, path=path), [9, 1, 3]).close()
    with PrioritizedReplayBuffer(path=path) as buffer:
        assert weights(filled(buffer, [None])) == {2: 1, 3: round(1 / 3, 9)}


def test_a_stale_index_is_skipped_and_one_never_issued_is_refused():
    with filled(PrioritizedReplayBuffer(2), [1, 1, 1]) as buffer:
        buffer.update_priorities([0], [100])
        assert (weights(buffer), buffer.stats(True)["stale_updates"]) == ({1: 1, 2: 1}, 1)
        for index in (3, -1, 10**9):
            with pytest.raises(ValueError, match="No item has had the index"):
                buffer.update_priorities([index], [1])
        with pytest.raises(TypeError):
            buffer.update_priorities((1,), [1])


def test_only_live_items_are_drawn_whatever_the_rounding():
    with filled(PrioritizedReplayBuffer(3), [1e200, 1e-200, 1e-200, 1e-200], rows=1) as buffer:
        assert weights(buffer) == {1: 1, 2: 1, 3: 1}


def test_padded_items_with_sequences_and_objects_come_back_whole():
    padded = {
        "obs": {"image": np.arange(12, dtype=np.uint8).reshape(6, 2)},
        "infos": np.array([0, {"a": 1}, None, {}, {}, None]),
        "agent": list("abcdef"),
        "returns_to_go": np.arange(7.0),
        "seq_lens": np.int32([2, 2]),
        "state_in_0": np.float32([[1], [2]]),
    }
    with PrioritizedReplayBuffer(8) as buffer:
        buffer.add(padded, None)
        buffer.add(padded, None)
        buffer.flush()
        assert (len(buffer), buffer.stats()["added_count"]) == (2, 8)
        np.testing.assert_equal(dict(buffer[1]), padded)
        batch = buffer.sample(3, 0.4)
        assert (batch.count, len(batch["weights"]), len(batch["state_in_0"])) == (12, 18, 6)
        for name in ("returns_to_go", "infos"):
            with pytest.raises(dr.SchemaError, match=name):
                buffer.add({key: value for key, value in padded.items() if key != name}, None)


def test_reopening_restores_the_buffer_and_refuses_contradictions(path):
    code = """
        from diskreplay.rllib import PrioritizedReplayBuffer
        buffer = PrioritizedReplayBuffer(5, path=sys.argv[1])
        for number in range(3):
            buffer.add({"obs": np.float32([number] * 2), "dones": [False, True]}, None)
        buffer.sample(2, 1)
        buffer.update_priorities([2], [4])
    """
    run_python(code, path)
    for contradicting in (
        lambda: PrioritizedReplayBuffer(6, path=path),
        lambda: PrioritizedReplayBuffer(5, 0.5, path=path),
        lambda: ReplayBuffer(5, path=path),
    ):
        with pytest.raises(ValueError, match="another path"):
            contradicting()
    with PrioritizedReplayBuffer(5, path=path) as buffer:
        assert (buffer.stats()["added_count"], buffer.stats()["sampled_count"]) == (6, 4)
        buffer.add(item(3), None)
        assert weights(buffer) == {1: 1, 2: 0.25, 3: 0.25}
    table = cli.facts("info", path)["tables"]["default"]
    assert (table["steps"], table["episodes"], table["capacity"]) == (5, 3, 5)
    with dr.open(path, "a") as store:
        for use in (dr.Sampler, lambda s: s.add_episode({"obs": [1]}), lambda s: s.resize(9)):
            with pytest.raises(ValueError, match=r"open it with diskreplay\.rllib"):
                use(store)


def test_two_handles_lose_no_item_and_no_priority(path):
    one, two = PrioritizedReplayBuffer(path=path), PrioritizedReplayBuffer(path=path)
    for number, buffer in enumerate([one, two, one, two]):
        buffer.add(item(number), 1)
    for buffer, priority in ((one, 2), (two, 4)):
        buffer.update_priorities([buffer.sample(100, 1)["batch_indexes"].min()], [priority])
    two.close()
    one.close()
    with PrioritizedReplayBuffer(path=path) as buffer:
        batch = buffer.sample(500, 1)
        assert dict(zip(batch["obs"], batch["weights"], strict=True)) == {
            0: 0.5,
            1: 0.25,
            2: 1,
            3: 1,
        }
        assert buffer.stats()["added_count"] == 4


def test_a_temporary_folder_goes_on_close_or_with_its_buffer():
    closed, dropped = filled(ReplayBuffer(), [1]), filled(ReplayBuffer(), [1])
    paths = [closed.path, dropped.path]
    assert all(map(os.path.isdir, paths))
    closed.close()
    del dropped
    gc.collect()
    assert not any(map(os.path.exists, paths))
    with pytest.raises(ValueError, match="closed"):
        closed.sample(1)


def test_the_deprecated_capacity_names_warn_and_win():
    for make in (
        lambda: ReplayBuffer(9, 3),
        lambda: rllib.LocalReplayBuffer(capacity=9, buffer_size=3),
    ):
        with pytest.deprecated_call(), make() as buffer:
            assert buffer.capacity == 3


def test_a_merge_keeps_the_priority_of_an_item_that_this_handle_had_not_seen(path):
    early, late = PrioritizedReplayBuffer(1000, path=path), PrioritizedReplayBuffer(path=path)
    early.add(item(0), 1)
    late.add(item(1), 1)
    own = late.sample(1, 1)["batch_indexes"]
    early.update_priorities([0], [4])
    late.update_priorities(own, [2])
    early.close()
    late._table.selector_state.saver.flush()  # As a background save would, before it has refreshed.
    late.close()
    with PrioritizedReplayBuffer(path=path) as buffer:
        assert weights(buffer) == {0: 0.5, own[0]: 1}


def test_indexes_go_on_from_a_state_that_another_handle_loaded(path):
    with (
        filled(PrioritizedReplayBuffer(path=path), [1]) as one,
        PrioritizedReplayBuffer(path=path) as two,
    ):
        state = one.get_state()
        one.add(item(5), 1)
        one.flush()
        two.flush()
        assert len(weights(two)) == 2
        one.set_state(state)
        two.flush()
        indexes = list(weights(two))
        two.update_priorities(indexes, [2] * len(indexes))
        two.add(item(6), 2)
        assert (set(weights(two).values()), max(weights(two))) == ({1}, 1)


def test_the_tag_of_a_killed_process_goes_at_the_next_open(path):
    code = """
        from diskreplay.rllib import ReplayBuffer
        state = ReplayBuffer(path=sys.argv[1]).get_state()
        os._exit(0)
    """
    run_python(code, path)
    assert len(cli.facts("info", path)["tags"]) == 1
    ReplayBuffer(path=path).close()
    assert cli.facts("info", path)["tags"] == {}


@pytest.mark.parametrize("kind", [ReplayBuffer, LocalReplayBuffer, SegmentationBuffer])
def test_loading_a_state_can_be_undone(path, kind):
    def add(buffer):
        episode = {"obs": [1], "actions": [0], "rewards": [1.0], "terminateds": [True]}
        (buffer.add_batch if kind is LocalReplayBuffer else buffer.add)(episode)

    def entries(buffer):
        stats = buffer.stats()
        return stats.get("policy_default_policy", stats)["num_entries"]

    with kind(path=path) as buffer, kind(path=path) as other:
        add(buffer)
        state = buffer.get_state()
        add(buffer)
        add(other)
        with pytest.raises(dr.errors.OtherRunError, match="close the other buffer"):
            buffer.set_state(state)
        other.close()
        buffer.set_state(state)
        assert entries(buffer) == 1
    for _ in range(2):  # The second time, it is the undo that has brought the items.
        with kind(path=path) as buffer:
            buffer.set_state(state)
        cli.run("restore", path, "before-restore")
        with kind(path=path) as buffer:
            assert entries(buffer) == 3
    add(kind(path=path))  # It is dropped without `close`.
    with kind(path=path) as buffer:
        assert entries(buffer) == 4
        buffer.set_state(state)
        add(buffer)
        buffer.set_state(state)
    cli.run("restore", path, "before-restore")
    with kind(path=path) as buffer:
        assert entries(buffer) == 2


def test_a_state_cuts_no_live_process_and_sigterm_keeps_its_items_and_priorities(path):
    code = """
        from diskreplay.rllib import PrioritizedReplayBuffer
        buffer = PrioritizedReplayBuffer(path=sys.argv[1], flush_every=None)
        for number in range(2):
            buffer.add({"obs": [number]})
        buffer.update_priorities([1], [4])
        print(flush=True)
        time.sleep(60)
    """
    with PrioritizedReplayBuffer(path=path) as buffer:
        state = buffer.get_state()
        with start_python(code, path) as process:
            process.stdout.readline()
            try:
                with pytest.raises(dr.errors.OtherRunError, match=f"process {process.pid}"):
                    buffer.set_state(state)
            finally:
                process.terminate()
        with PrioritizedReplayBuffer(path=path) as later:
            assert weights(later) == {0: 1, 1: 0.25}
        buffer.set_state(state)
        assert len(buffer) == 0
