import sys
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.rllib import LocalReplayBuffer, MultiAgentBatch
from diskreplay.write.appender import Appender


def rows(count, first=0, index=0, **more):
    steps = np.arange(first, first + count)
    return {
        "obs": steps + 1,
        "t": steps,
        "eps_id": [1] * count,
        "agent_index": [index] * count,
        **more,
    }


def pair(count, first=0):
    return MultiAgentBatch({"a": rows(count, first), "b/c": rows(count, first, 1)}, count)


def items(buffer, policy="default_policy"):
    return [item["obs"].tolist() for item in buffer.replay_buffers[policy]]


def test_a_shard_starts_replaying_after_its_share_of_steps():
    with LocalReplayBuffer(2, 9, 11, 3) as buffer:
        assert (buffer.capacity, buffer.replay_starts) == (5, 4)
        assert LocalReplayBuffer.get_instance_for_testing() is buffer
        buffer.add_batch(pair(3))
        assert (next(buffer), buffer.stats()["replay_time_ms"]) == (None, 0.0)
        buffer.add_batch(pair(3, 3))
        batch = buffer.replay()
        assert (batch.env_steps(), batch.agent_steps(), buffer.num_added) == (3, 6, 6)
        assert items(buffer, "b/c") == [[2], [3], [4], [5], [6]]
        stats = buffer.stats()
        assert stats["policy_b/c"]["added_count_wrapped"] == 1
        assert min(stats["add_batch_time_ms"], stats["replay_time_ms"]) > 0


@pytest.mark.parametrize("mode", ["independent", "lockstep"])
def test_replay_gives_none_while_nothing_is_stored(mode):
    with LocalReplayBuffer(learning_starts=0, replay_mode=mode) as buffer:
        assert buffer.replay() is None


def test_without_seq_lens_episodes_are_cut_into_runs():
    with LocalReplayBuffer(replay_sequence_length=3, replay_burn_in=1) as buffer:
        buffer.add_batch({"obs": [1, 2, 3, 4, 5], "dones": [0, 0, 1, 0, 0]})
        assert items(buffer) == [[0, 1, 2], [2, 3, 0], [0, 4, 5]]
    with pytest.raises(ValueError, match="must be below"):
        LocalReplayBuffer(replay_sequence_length=3, replay_burn_in=3)


def test_single_steps_are_stored_from_sequences_unless_they_have_states():
    with LocalReplayBuffer() as buffer:
        with pytest.raises(ValueError, match="replay_sequence_length"):
            buffer.add_batch(rows(3, seq_lens=[2, 1], state_in_0=[0, 0]))
        buffer.add_batch(rows(3, seq_lens=[2, 1]))
        assert items(buffer) == [[1], [2], [3]]


def test_capacity_and_env_steps_count_steps_not_sequences():
    with LocalReplayBuffer(1, 0, 8, 8, replay_sequence_length=4) as buffer:
        buffer.add_batch(rows(12, seq_lens=[4] * 3, state_in_0=np.ones((3, 5))))
        batch = buffer.replay()
        assert (len(items(buffer)), batch.env_steps()) == (2, 8)
        assert (
            batch["default_policy"]["obs"].shape,
            batch["default_policy"]["state_in_0"].shape,
        ) == ((8,), (2, 5))
    with pytest.raises(ValueError, match="leaves nothing"):
        LocalReplayBuffer(num_shards=3, capacity=2)


def test_a_first_priority_is_the_mean_weight_of_the_real_rows():
    with LocalReplayBuffer(replay_sequence_length=4, replay_burn_in=1) as buffer:
        buffer.add_batch(rows(4, weights=[1, 2, 3, 7]))
        assert buffer.get_state()["replay_buffers"]["default_policy"]["priorities"].tolist() == [
            2,
            5,
        ]


def test_an_unknown_policy_is_a_key_error_and_changes_nothing():
    with LocalReplayBuffer(1, 0, replay_batch_size=50) as buffer:
        buffer.add_batch(pair(2))
        with pytest.raises(KeyError, match="no policy 'x'"):
            buffer.update_priorities({"a": ([0], [9.0]), "x": ([0], [1.0])})
        assert list(buffer.replay_buffers) == ["a", "b/c"]
        assert set(buffer.replay()["a"]["weights"]) == {1}


def test_loading_a_state_drops_the_policies_that_it_lacks(path):
    with LocalReplayBuffer() as source, LocalReplayBuffer(path=path) as target:
        source.add_batch(MultiAgentBatch({"a": rows(2, 7)}, 2))
        target.add_batch(pair(5))
        with (
            LocalReplayBuffer(replay_sequence_length=2) as other,
            pytest.raises(ValueError, match="length=2"),
        ):
            target.set_state(other.get_state())
        target.set_state(source.get_state())
    with LocalReplayBuffer(learning_starts=0, path=path) as target:
        assert (list(target.replay_buffers), target.num_added) == (["a"], 2)
        assert items(target, "a") == [[8], [9]]
        target.add_batch(pair(1))
        assert target.replay()["b/c"]["batch_indexes"] == [0]


@pytest.mark.parametrize("mode", ["independent", "lockstep"])
def test_a_batch_is_added_for_all_its_policies_or_none(path, mode):
    def interrupted(appender, *arguments):
        if "b%2Fc" in appender._table:
            raise KeyboardInterrupt
        add_items(appender, *arguments)

    add_items = Appender.add_items
    with LocalReplayBuffer(replay_mode=mode, path=path) as buffer:
        buffer.add_batch(pair(2))
        with pytest.raises(dr.SchemaError):
            buffer.add_batch(MultiAgentBatch({"a": rows(1), "b/c": rows(1, 0, 1, extra=[1])}, 1))
        with (
            mock.patch.object(Appender, "add_items", interrupted),
            pytest.raises(KeyboardInterrupt),
        ):
            buffer.add_batch(pair(3))
        assert buffer.num_added == 2
    with dr.open(path) as store:
        tables, last = store.tables, store.version
    for version in range(1, last + 1):
        with dr.open(path, version=version) as store:
            steps = {len(store.table(name)) if name in store.tables else 0 for name in tables}
            assert steps in ({0}, {2})


def test_lockstep_replays_the_policies_together_after_reopening(path):
    with LocalReplayBuffer(replay_mode="lockstep", replay_sequence_length=2, path=path) as buffer:
        buffer.add_batch(pair(6))
    with pytest.raises(ValueError, match="has replay_mode='lockstep'"):
        LocalReplayBuffer(replay_mode="independent", path=path)
    with LocalReplayBuffer(1, 6, replay_batch_size=20, path=path) as buffer:
        batch = buffer.replay()
        assert batch.env_steps() == 20
        assert np.array_equal(batch["a"]["t"], batch["b/c"]["t"])
        assert "weights" not in batch["a"]
        assert buffer.stats()["policy___all__"]["num_entries"] == 3


@pytest.mark.heavy
@pytest.mark.parametrize(
    "options", [{}, {"replay_sequence_length": 4}, {"replay_mode": "lockstep"}], ids=str
)
def test_adding_makes_no_python_call_or_object_for_each_step(options):
    def cost(count):
        batch = {name: np.array(column) for name, column in rows(count).items()}
        calls, blocks = [0], [sys.getallocatedblocks()] * 2

        def watch(*_):
            calls[0] += 1
            blocks[1] = max(blocks[1], sys.getallocatedblocks())

        sys.setprofile(watch)
        buffer.add_batch(batch)
        sys.setprofile(None)
        return calls[0], blocks[1] - blocks[0]

    with LocalReplayBuffer(**options) as buffer:
        cost(4000)
        (few_calls, few_objects), (calls, objects) = cost(8), cost(1000)
        assert calls <= few_calls + 20
        assert objects <= few_objects + 50
