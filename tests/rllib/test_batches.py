import base64
import os
import pickle

import lz4.frame
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.rllib import MultiAgentBatch, ReplayBuffer, SampleBatch, Trajectory, concat_samples
from diskreplay.rllib import timeslice_along_seq_lens_with_overlap as sequences_of


def column(pieces, name="obs"):
    return [piece[name].tolist() for piece in pieces]


def recurrent(eps_id, seq_lens):
    """Row i has obs i + 1, and leaves the state 10 * (i + 1)."""
    obs = np.arange(1, len(eps_id) + 1)
    states = {
        "state_in_0": [[-1.0 - n] for n in range(len(seq_lens))],
        "state_out_0": 10.0 * obs[:, None],
    }
    return SampleBatch(obs=obs, eps_id=eps_id, seq_lens=seq_lens, **states)


def agent(t, index=0, **more):
    return SampleBatch(t=t, eps_id=[1] * len(t), agent_index=[index] * len(t), **more)


def packed(value, protocol=pickle.HIGHEST_PROTOCOL):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


def test_a_batch_is_a_dict_of_arrays_that_counts_steps():
    batch = SampleBatch({SampleBatch.OBS: {"a": [1, 2], "b": ([3.0, 4.0],)}}, infos=[{}, {"x": 1}])
    assert (len(batch), batch.size_bytes()) == (2, 48)
    assert list(batch.rows())[1] == {"obs": {"a": 2, "b": (4,)}, "infos": {"x": 1}}
    for copy in (batch.copy(), pickle.loads(pickle.dumps(batch))):
        copy["obs"]["a"][0], copy["infos"][1]["x"] = 9, 9
        assert (batch["obs"]["a"][0], batch["infos"][1]["x"]) == (1, 1)


def test_columns_of_unequal_length_are_refused():
    for columns in (
        {"obs": [1, 2], "actions": [1]},
        {"obs": {"a": [1, 2], "b": [1]}},
        {"obs": [1, 2, 3], "seq_lens": [1, 1]},
        {"obs": [1, 2], "seq_lens": [2], "state_in_0": [0, 0]},
    ):
        with pytest.raises(dr.SchemaError):
            SampleBatch(columns)
    assert SampleBatch(returns_to_go=[3, 1, 0], obs=[1, 2]).slice(1, 2)["returns_to_go"] == [1]


def test_concatenation_drops_no_column():
    small, large = {"obs": [1]}, {"obs": [2], "extra": [3]}
    for batches in ([small, large], [large, small]):
        with pytest.raises(ValueError, match="extra"):
            concat_samples(batches)
    assert concat_samples([small, {}, SampleBatch(other=[]), small])["obs"].tolist() == [1, 1]
    mixed = concat_samples([small, MultiAgentBatch({"a": large, "default_policy": small}, 5)])
    assert (mixed.env_steps(), mixed.agent_steps()) == (6, 3)


def test_padded_batches_join_only_at_one_length():
    short, full = {"obs": [1, 0, 0], "seq_lens": [1]}, {"obs": [1, 2, 3], "seq_lens": [3]}
    joined = concat_samples([short, full])
    assert (joined.count, joined[1:4]["obs"].tolist()) == (4, [1, 2, 3])
    assert joined.slice(0, 2)["obs"].tolist() == [1, 1]
    for other in ({"obs": [1, 2], "seq_lens": [2]}, {"obs": range(6), "seq_lens": [1, 5]}):
        with pytest.raises(ValueError, match="padded length"):
            concat_samples([short, other])


def test_the_last_timeslice_is_short_and_an_empty_slice_is_empty():
    batch = SampleBatch(obs=range(5))
    assert column(batch.timeslices(2)) == [[0, 1], [2, 3], [4]]
    assert (batch[0:0].count, batch[3:1].count, batch[-2:].count) == (0, 0, 2)


def test_slices_keep_states_with_their_sequences():
    batch = recurrent([1] * 6, [3, 2, 1])
    assert (batch[4:6]["obs"].tolist(), batch[4:6]["state_in_0"].tolist()) == (
        [4, 5, 6],
        [[-2], [-3]],
    )
    assert batch.slice(4, 6)["state_in_0"].tolist() == [[40], [-3]]
    assert batch["state_in_0"].tolist() == [[-1], [-2], [-3]]


def test_splitting_needs_its_column():
    for key in (None, "eps_id", "dones", "other"):
        with pytest.raises(KeyError):
            SampleBatch(obs=[1]).split_by_episode(key)


def test_lockstep_slices_keep_dtypes_and_omit_absent_policies():
    batch = MultiAgentBatch({"a": agent([0, 1], obs=[0.1, 0.2]), "b": agent([0], 1)}, 2)
    first, second = batch.timeslices(1)
    assert (first["a"]["obs"].tolist(), list(second.policy_batches)) == ([0.1], ["a"])


def test_lockstep_slicing_refuses_duplicates_and_sequences():
    for rows, message in [
        (agent([0, 0]), "duplicate"),
        (agent([0], seq_lens=[1]), "sequences"),
        (agent([]), "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            MultiAgentBatch({"a": rows}, 1).timeslices(1)


def test_sequences_of_nested_and_object_columns():
    batch = SampleBatch(obs={"a": ([1, 2],)}, infos=[{"n": 1}, {"n": 2}], eps_id=[7, 7])
    (piece,) = sequences_of(batch, [2], 4, 1)
    assert piece["obs"]["a"][0].tolist() == [0, 1, 2, 0]
    assert piece["infos"].tolist() == [0, {"n": 1}, {"n": 2}, None]
    with pytest.raises(ValueError, match="includes the burn-in"):
        sequences_of(batch, [2], 2, 1)
    with pytest.raises(ValueError, match="needs seq_lens"):
        sequences_of(batch)


def test_a_short_history_is_kept_as_burn_in():
    assert column(sequences_of(recurrent([1] * 3, [1, 2]), None, 5, 3))[1] == [0, 0, 1, 2, 3]


def test_a_sequence_over_two_episodes_is_refused():
    with pytest.raises(ValueError, match="spans two episodes"):
        sequences_of(recurrent([1, 1, 2], [3]), None, 4, 1)


def test_stored_states_at_the_start_of_a_batch_and_of_an_episode():
    batch = recurrent([1, 1, 1, 1, 2, 2, 2], [2, 2, 2, 1])
    assert column(sequences_of(batch, None, 2, 0, False), "state_in_0") == [
        [[-1]],
        [[20]],
        [[0]],
        [[60]],
    ]
    assert column(sequences_of(batch, None, 4, 2, False), "state_in_0") == [
        [[0]],
        [[-1]],
        [[0]],
        [[0]],
    ]


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_packed_observations_are_unpacked(protocol):
    obs = np.arange(6, dtype=">f4").reshape(3, 2).T
    batch = SampleBatch(
        obs=packed({"x": obs}, protocol), new_obs=[packed(row, protocol) for row in obs]
    )
    assert batch["obs"]["x"].tolist() == batch["new_obs"].tolist() == obs.tolist()


def test_a_packed_column_runs_nothing(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for value in (Hostile(), np.array([Hostile()])):
        with pytest.raises(dr.SchemaError, match="mkdir"):
            SampleBatch(obs=packed(value))
    assert not (tmp_path / "ran").exists()


def started(size=None, obs=0.0):
    trajectory = Trajectory(size)
    trajectory.add_init_obs(0, "agent", "policy", obs)
    return trajectory


def step(trajectory, obs, done=False, **more):
    values = {"actions": 1, "rewards": 0.5, "new_obs": obs, "dones": done, **more}
    trajectory.add_action_reward_next_obs(0, "agent", "policy", values)


def test_a_trajectory_hands_out_the_rows_since_the_last_call():
    trajectory = started()
    step(trajectory, 1.0)
    first = trajectory.get_sample_batch_and_reset()
    step(trajectory, 2.0)
    step(trajectory, 3.0, done=True)
    assert trajectory.timestep == 3
    second = trajectory.get_sample_batch_and_reset()
    assert (second["new_obs"].tolist(), second["new_obs"].dtype) == ([2, 3], np.float32)
    assert second["unroll_id"].tolist() == [first["unroll_id"][0] + 1] * 2
    assert first._initial_inputs == {first["unroll_id"][0]: {"new_obs": 0}}
    assert "obs" not in second
    assert trajectory.timestep == 0


def test_a_trajectory_copies_values_and_demands_the_same_columns():
    obs = np.zeros(2)
    trajectory = started(obs=obs)
    with pytest.raises(ValueError, match="'dones' or 'terminateds'"):
        trajectory.add_action_reward_next_obs(
            0, "agent", "policy", {"actions": 1, "rewards": 1, "new_obs": obs}
        )
    for _ in range(2):
        obs += 1
        step(trajectory, obs, value=1)
    for more in ({}, {"value": 1, "new": 1}):
        with pytest.raises(KeyError, match="columns of the first"):
            step(trajectory, obs, **more)
    with pytest.raises(ValueError, match="had shape"):
        step(trajectory, 1.0, value=1)
    with pytest.raises(ValueError, match="one Trajectory for each agent"):
        trajectory.add_action_reward_next_obs(0, "other", "policy", {})
    batch = trajectory.get_sample_batch_and_reset(with_obs=True)
    assert (batch["obs"][:, 0].tolist(), batch["new_obs"][:, 0].tolist()) == ([0, 1], [1, 2])


def test_a_trajectory_knows_what_came_before_each_row_without_t():
    trajectory = started(2)
    step(trajectory, 1.0)
    trajectory.get_sample_batch_and_reset()
    step(trajectory, 2.0, done=True)
    trajectory.add_init_obs(0, "agent", "policy", 100.0)
    for obs in (101.0, 102.0, 103.0):
        step(trajectory, obs)
    batch = trajectory.get_sample_batch_and_reset(with_obs=True)
    assert batch["obs"].tolist() == [1, 100, 101, 102]
    assert [before["new_obs"] for before in batch._initial_inputs.values()] == [1]
    assert trajectory.timestep == 3
    assert trajectory.get_sample_batch_and_reset().count == 0


@pytest.mark.parametrize(("first_episode", "size"), [(1, 8), (2, 4), (3, 4)])
def test_a_full_trajectory_drops_finished_episodes_or_grows(first_episode, size):
    trajectory = started(4)
    for t in range(1, 5):
        step(trajectory, t, done=t == first_episode)
        if t == first_episode:
            trajectory.get_sample_batch_and_reset()
    positions = trajectory.cursor, trajectory.trajectory_offset, trajectory.sample_batch_offset
    assert (trajectory.buffer_size, *positions) == (size, 4 - first_episode, 0, 0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.uint8([255]), np.float32([1])),
        (np.int64([2**53 + 1]), np.float64([0])),
        (np.float32([1]), np.float64([1])),
        (["a"], [1]),
    ],
)
def test_concatenation_promotes_no_dtype(first, second):
    for nest in (lambda column: column, lambda column: {"part": (column,)}):
        batches = [{"obs": nest(first)}, {"obs": nest(second)}]
        for given in (batches, [MultiAgentBatch({"a": batch}, 1) for batch in batches]):
            with pytest.raises(dr.SchemaError, match="'obs' must have one dtype"):
                concat_samples(given)
    assert concat_samples([{"obs": ["a"]}, {"obs": ["bc"]}])["obs"].tolist() == ["a", "bc"]


def test_joined_returns_to_go_stay_with_their_steps():
    batches = [{"obs": [n, n], "returns_to_go": [2 * n, n, 0]} for n in (1, 10)]
    assert concat_samples(batches)["returns_to_go"].tolist() == [2, 1, 20, 10]
    assert concat_samples(batches[:1])["returns_to_go"].tolist() == [2, 1, 0]
    with ReplayBuffer() as buffer:
        for batch in batches:
            buffer.add(batch)
        drawn = buffer.sample(9)
        assert drawn["returns_to_go"].tolist() == (drawn["obs"] * ([2, 1] * 9)).tolist()
