import collections
import pickle
import threading

import numpy as np
import pytest
from scipy.stats import chisquare

import diskreplay as dr
from diskreplay.rllib import MultiAgentBatch, MultiAgentSegmentationBuffer, SegmentationBuffer
from diskreplay.rllib.rllib_store import RllibStore
from tests import cli
from tests.helpers import run_python


def rows(values, ends=True, flag="terminateds", **more):
    flags = [False] * (len(values) - 1) + [ends]
    return {"obs": values, "actions": values, "rewards": values, flag: flags, **more}


def stored(buffer):
    return [episode["obs"].tolist() for episode in buffer]


def test_an_episode_keeps_its_columns_and_gets_three():
    source = rows(np.array([1, 2]), extra=[5, 6], t=[7, 7], returns_to_go=[0, 0])
    with SegmentationBuffer() as buffer:
        with pytest.raises(dr.EmptyError):
            buffer.sample(1)
        buffer.add(source)
        source["obs"][0] = 9
        episode = buffer[0]
    assert {name: episode[name].tolist() for name in ("obs", "extra", "t", "returns_to_go")} == {
        "obs": [1, 2], "extra": [5, 6], "t": [0, 1], "returns_to_go": [[3], [2], [0]]
    }  # fmt: skip


def test_a_newcomer_replaces_a_uniformly_random_episode(path):
    places = collections.Counter()
    with SegmentationBuffer(4, path=path, seed=0) as buffer:
        before = []
        for number in range(300):
            buffer.add(rows([number]))
            after = stored(buffer)
            assert (len(after), after[-1]) == (min(number + 1, 4), [number])
            places.update(place for place, old in enumerate(before) if old not in after)
            before = after
    assert chisquare([places[place] for place in range(4)]).pvalue > 0.001
    with SegmentationBuffer(path=path) as buffer:
        assert (stored(buffer), buffer.stats()["added_count"]) == (after, 300)
    assert cli.facts("info", path)["tables"]["default"]["episodes"] == 4


def test_fragments_are_joined_by_id_and_held_back_until_they_end(path):
    with SegmentationBuffer(path=path) as buffer:
        buffer.add(rows([1, 10, 2], False, "dones", eps_id=[1, 2, 1]))
        assert (len(buffer), buffer.stats()["num_unfinished"]) == (0, 2)
        buffer.add(rows([3], True, "dones", eps_id=[1]))
    with SegmentationBuffer(path=path) as buffer:
        buffer.add(rows([20], True, "dones", eps_id=[2]))
        buffer.add(rows([7], True, "dones", eps_id=[1]))
        assert stored(buffer) == [[1, 2, 3], [10, 20], [7]]
        assert buffer[1]["returns_to_go"][:, 0].tolist() == [30, 20, 0]


def test_a_tail_without_an_id_is_continued_only_by_its_own_handle(path):
    with SegmentationBuffer(path=path) as buffer:
        for values, ends in (([1], False), ([2], True), ([3], False)):
            buffer.add(rows(values, ends))
    with SegmentationBuffer(path=path) as buffer:
        buffer.add(rows([4]))
        assert stored(buffer) == [[1, 2], [4]]


def test_after_a_crash_no_fragment_is_joined_twice_and_the_capacity_holds(path):
    code = """
        from diskreplay.rllib import SegmentationBuffer
        buffer = SegmentationBuffer(2, path=sys.argv[1])
        for eps_id, done in [(1, True), (2, True), (3, False), (3, True)]:
            step = {"obs": [1], "actions": [1], "rewards": [1]}
            buffer.add(step | {"terminateds": [done], "eps_id": [eps_id]})
        buffer._rllib_store.store.flush()  # As a background commit would.
        os._exit(0)
    """
    run_python(code, path)
    with SegmentationBuffer(path=path) as buffer:
        assert len(buffer) == 2
        buffer.add(rows([5], eps_id=[3]))
        assert stored(buffer)[-1] == [5]


def test_a_call_with_one_too_long_episode_adds_nothing():
    with MultiAgentSegmentationBuffer(max_ep_len=2) as buffer:
        too_long = rows([1, 2, 3, 4]) | {"terminateds": [True, False, False, True]}
        with pytest.raises(ValueError, match="max_ep_len"):
            buffer.add(MultiAgentBatch({"a": rows([1]), "b": too_long}, 4))
        assert (buffer.buffers, buffer.sample(3).policy_batches) == ({}, {})
        buffer.add(MultiAgentBatch({"a": rows([1, 2]), "b": rows([1, 2], False)}, 2))
        with pytest.raises(ValueError, match="has 3 steps"):
            buffer.add(MultiAgentBatch({"b": rows([3])}, 1))
        batch = buffer.sample(3)
        assert (batch.env_steps(), list(batch.policy_batches), batch["a"].count) == (3, ["a"], 3)


@pytest.mark.parametrize(("weighting", "share"), [("length", 0.1), ("uniform", 0.5)])
def test_all_windows_are_equally_likely_unless_rllibs_weighting_is_asked_for(weighting, share):
    with SegmentationBuffer(max_seq_len=1, episode_weighting=weighting, seed=0) as buffer:
        buffer.add(rows([1]))
        buffer.add(rows([2] * 9))
        assert (buffer.sample(10_000)["obs"] == 1).mean() == pytest.approx(share, abs=0.02)


def test_a_state_replaces_all_policies_with_their_fragments(path):
    with MultiAgentSegmentationBuffer(2) as source:
        source.add(rows([1, 2], eps_id=[1, 1]))
        source.add(rows([3], False, eps_id=[2]))
        state = pickle.loads(pickle.dumps(source.get_state()))
    with MultiAgentSegmentationBuffer(2, path=path) as target:
        target.add(
            MultiAgentBatch({"other": rows([8]), "default_policy": rows([9], eps_id=[9])}, 1)
        )
        target.set_state(state)
        target.add(rows([4], eps_id=[2]))
    with MultiAgentSegmentationBuffer(path=path) as target:
        assert {policy: stored(each) for policy, each in target.buffers.items()} == {
            "default_policy": [[1, 2], [3, 4]]
        }


@pytest.mark.parametrize("capacity", [3, 4, 20])
def test_two_handles_leave_the_buffer_full(path, capacity):
    with SegmentationBuffer(capacity, path=path) as one, SegmentationBuffer(path=path) as two:
        for number in range(5):
            one.add(rows([number]))
            two.add(rows([number + 10]))
    with SegmentationBuffer(path=path) as buffer:
        assert len({obs for (obs,) in stored(buffer)}) == min(capacity, 10)


@pytest.mark.parametrize(("t", "expected"), [([0, 1], [[8, 9]]), ([2, 3], [[1, 2, 8, 9]])])
def test_after_a_restart_an_id_continues_its_episode_only_if_t_does(path, t, expected):
    with SegmentationBuffer(path=path) as buffer:
        buffer.add(rows([1, 2], False, eps_id=[0, 0], t=[0, 1]))
    with SegmentationBuffer(path=path) as buffer:
        buffer.add(rows([8, 9], flag="dones", eps_id=[0, 0], t=t))
        assert stored(buffer) == expected
    assert cli.facts("info", path)["tables"]["default/unfinished"]["steps"] == 0


def test_a_handle_leaves_the_fragments_of_a_live_one_alone(path):
    with SegmentationBuffer(path=path) as one:
        one.add(rows([1], False, eps_id=[0]))
        with SegmentationBuffer(path=path) as two:
            two.add(rows([9], eps_id=[0]))
        one.add(rows([2], eps_id=[0]))
        one.flush()
        assert stored(one) == [[9], [1, 2]]


def test_a_state_keeps_a_tail_without_an_id():
    with SegmentationBuffer() as buffer:
        buffer.add(rows([1], False))
        buffer.set_state(buffer.get_state())
        buffer.add(rows([2]))
        assert stored(buffer) == [[1, 2]]


def test_a_multi_agent_state_loads_though_a_thread_adds_meanwhile(monkeypatch):
    steps = {"obs": [0], "actions": [0], "rewards": [1], "terminateds": [True]}
    flush = RllibStore.flush

    def flush_and_add(rllib_store):
        flush(rllib_store)
        (thread := threading.Thread(target=buffer.add, args=[steps])).start()
        thread.join()

    with MultiAgentSegmentationBuffer(2, 2, 10) as buffer, monkeypatch.context() as patch:
        buffer.add(steps)
        buffer.add(steps)
        patch.setattr(RllibStore, "flush", flush_and_add)
        state = buffer.get_state()
        patch.undo()
        buffer.set_state(state)
        assert len(state["buffers"]["default_policy"]["_storage"]) == 2


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        ({}, {"t": [0]}, [[8]]),
        ({}, {"t": [2]}, [[1, 2, 8]]),
        ({"new_obs": [2, 3]}, {"new_obs": [9]}, [[8]]),
        ({"new_obs": [2, 8]}, {"new_obs": [9]}, [[1, 2, 8]]),
    ],
)
def test_a_reused_id_continues_no_episode_that_its_rows_contradict(path, earlier, later, expected):
    with SegmentationBuffer(path=path) as buffer:
        buffer.add(rows([1, 2], False, eps_id=[0, 0], **earlier))
    with SegmentationBuffer(path=path) as buffer:
        buffer.add(rows([8], eps_id=[0], **later))
        assert stored(buffer) == expected


@pytest.mark.parametrize("later", [([7, 7], [2, 3]), ([7, 8, 7], [2, 0, 3])])
def test_an_overlong_episode_of_an_earlier_run_is_dropped(path, later):
    def fragment(eps_ids, times):
        columns = dict.fromkeys(["obs", "actions", "rewards", "t"], np.array(times))
        return columns | {"eps_id": eps_ids, "dones": [False] * len(times)}

    with SegmentationBuffer(max_ep_len=3, path=path) as buffer:
        buffer.add(fragment([7, 7], [0, 1]))
    with SegmentationBuffer(path=path) as buffer:
        with pytest.raises(dr.DiskReplayError, match="It is dropped"):
            buffer.add(fragment(*later))
        assert buffer.stats()["num_unfinished"] == 0
    with SegmentationBuffer(path=path) as buffer:
        assert buffer.stats()["num_unfinished"] == 0
