"""`DiskReplayBuffer`, filled by the real TorchRL's collectors."""

import contextlib
import functools
import itertools
import pickle
import re
import tempfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import diskreplay as dr
from tests.helpers import ROOT, extra

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("default"),
    pytest.mark.xdist_group("torchrl"),
]

OF_THE_SAMPLER = {"ids", "discounts"}


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    torch = extra("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def buffer_on(store, *arguments, **options):
    return extra("diskreplay.integrations.torchrl").DiskReplayBuffer(store, *arguments, **options)


def cartpole(count=None, seed=0):
    envs = extra("torchrl.envs")
    make = functools.partial(envs.GymEnv, "CartPole-v1")
    env = envs.TransformedEnv(envs.SerialEnv(count, make) if count else make(), envs.StepCounter(9))
    env.set_seed(seed)
    return env


def collect(env, frames, batches, policy=None, **options):
    collector = extra("torchrl.collectors").Collector(
        env, policy, frames_per_batch=frames, total_frames=frames * batches, **options
    )
    return [batch if batch is None else batch.clone() for batch in collector]


def steps(obs, next_obs=None, done=None, ids=None, **more):
    """A batch in the shape of `obs`. By default each observation leads to the next number."""
    torch, obs = extra("torch"), np.float32(obs)
    next_obs = obs + 1 if next_obs is None else np.float32(next_obs)
    done = np.zeros(obs.shape, bool) if done is None else np.array(done, bool)
    following = {"observation": next_obs, "reward": np.ones_like(obs), "done": done}
    following = {key: torch.tensor(value)[..., None] for key, value in following.items()}
    entries = {"observation": torch.tensor(obs)[..., None], "next": following, **more}
    if ids is not None:
        entries["collector"] = {"traj_ids": torch.tensor(ids)}
    return extra("tensordict").TensorDict(entries, obs.shape)


def episodes_in(store, column=None):
    """The observations of each episode, or a part of its `extras`."""
    episodes = map(store.episode, store.episodes()["id"])
    values = (each["extras"][column] if column else each["obs"] for each in episodes)
    return sorted(each.ravel().tolist() for each in values)


def assert_same(drawn, given):
    assert drawn.shape == given.shape
    for key, value in given.items(True, True):
        assert (drawn[key].dtype, drawn[key].shape) == (value.dtype, value.shape), key
        assert (drawn[key] == value).all(), key


def assert_holds(buffer, batches):
    """Extends the buffer, which must then give back each row, and nothing else."""
    count = 0
    for batch in batches:
        rows = batch.reshape(-1)
        rows = rows[rows["collector", "mask"]] if ("collector", "mask") in rows.keys(True) else rows
        drawn = buffer[buffer.extend(batch)]
        assert_same(drawn, rows)
        assert set(drawn.keys()) == set(rows.keys()) | OF_THE_SAMPLER
        count += len(rows)
    assert len(buffer) == buffer.write_count == count


def assert_episodes_are_whole(store):
    for episode in map(store.episode, store.episodes()["id"]):
        counts = episode["obs"]["step_count"].ravel().tolist()
        assert counts == list(range(len(counts)))


SHAPES = {
    "as it comes": lambda batch: batch,
    "flat": lambda batch: batch.reshape(-1),
    "time first": lambda batch: batch.transpose(0, -1).reshape(-1),
}


@pytest.mark.parametrize(
    ("envs", "frames", "shape", "options"),
    [
        (None, 1, "as it comes", {}),
        (None, 20, "as it comes", {}),
        (3, 3, "flat", {}),
        (3, 12, "as it comes", {}),
        (3, 12, "time first", {}),
        (2, 40, "flat", {}),
        (3, 12, "as it comes", {"split_trajs": True}),
        (3, 12, "flat", {"split_trajs": True}),
    ],
)
def test_a_collectors_episodes_are_joined(store, envs, frames, shape, options):
    batches = collect(cartpole(envs), frames, max(3, 24 // frames), **options)
    assert_holds(buffer_on(store), map(SHAPES[shape], batches))
    assert_episodes_are_whole(store)
    assert {"obs", "actions", "rewards", "terminateds", "truncateds"} < set(store.schema)
    assert set(store.schema["obs"]) == {"observation", "step_count"}


def test_collectors_that_take_turns_with_the_same_ids_stay_apart(store):
    first, second = (collect(cartpole(2, seed), 8, 4) for seed in (0, 5))
    assert_holds(buffer_on(store), [b for pair in zip(first, second, strict=True) for b in pair])
    assert_episodes_are_whole(store)


def test_a_collector_that_resets_leaves_unfinished_episodes(store):
    assert_holds(buffer_on(store), collect(cartpole(2), 8, 3, reset_at_each_iter=True))
    assert store.episodes()["length"].tolist() == [4] * 6
    assert not store.episodes()["finished"].any()


def test_a_collector_that_truncates_ends_the_episodes(store):
    assert_holds(buffer_on(store), collect(cartpole(2), 8, 2, set_truncated=True))
    assert store.episodes()["length"].tolist() == [4] * 4
    assert store.episodes()["finished"].all()


@pytest.mark.parametrize("shape", ["as it comes", "flat"])
def test_rollouts_need_no_ids(store, shape):
    env = cartpole(2)
    batches = [env.rollout(12, break_when_any_done=False) for _ in range(2)]
    assert_holds(buffer_on(store), map(SHAPES[shape], batches))
    assert sorted(store.episodes()["length"]) == [3] * 4 + [9] * 4


def test_the_padding_of_a_split_rollout_is_left_out(store):
    split = extra("torchrl.collectors.utils").split_trajectories
    buffer_on(store).extend(split(cartpole().rollout(12, break_when_any_done=False)))
    assert store.episodes()["length"].tolist() == [9, 3]


@pytest.mark.parametrize("envs", [None, 2])
def test_single_steps_are_joined(store, envs):
    buffer = buffer_on(store)
    for step in cartpole(envs).rollout(12, break_when_any_done=False).unbind(-1):
        assert_same(buffer[buffer.add(step)].reshape(step.shape), step)
    assert sorted(set(store.episodes()["length"])) == [3, 9]


def test_a_collector_fills_the_buffer_itself(store):
    buffer = buffer_on(store)
    assert collect(cartpole(2), 8, 3, replay_buffer=buffer) == [None] * 3
    assert len(buffer) == 24
    assert_episodes_are_whole(store)


def test_a_collector_with_processes_is_refused_when_it_is_built(store):
    with pytest.raises(dr.errors.UsageError, match=r"buffer\.extend"):
        extra("torchrl.collectors").MultiSyncCollector(
            [cartpole] * 2, frames_per_batch=8, total_frames=8, replay_buffer=buffer_on(store)
        )
    assert not store.schema


@pytest.mark.soak
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("MultiSyncCollector", {"cat_results": "stack"}),
        ("MultiSyncCollector", {"cat_results": -1}),
        ("MultiAsyncCollector", {}),
    ],
)
def test_the_episodes_of_several_processes_are_joined(store, kind, options):
    makers = [functools.partial(cartpole, 2, seed) for seed in (0, 5)]
    collector = getattr(extra("torchrl.collectors"), kind)(
        makers, frames_per_batch=16, total_frames=160, **options
    )
    try:
        batches = [batch.clone() for batch in collector]
    finally:
        collector.shutdown()
    assert_holds(buffer_on(store), batches)
    # A worker drops a batch if the queue stays full, and the episode must then be cut at the gap.
    rows, right = extra("torch").cat([batch.reshape(-1) for batch in batches]), []
    for traj_id in rows["collector", "traj_ids"].unique():
        counts = rows["step_count"][rows["collector", "traj_ids"] == traj_id].ravel().numpy()
        right += [
            run.tolist() for run in np.split(counts, np.flatnonzero(np.diff(counts) != 1) + 1)
        ]
    stored = [store.episode(each)["obs"]["step_count"] for each in store.episodes()["id"]]
    assert sorted(counts.ravel().tolist() for counts in stored) == sorted(right)


def test_multi_step_rows_come_back_but_are_not_summed_again(store):
    postproc = extra("torchrl.data.postprocs").MultiStep(gamma=0.5, n_steps=3)
    batches = collect(cartpole(2), 12, 2, postproc=postproc)
    with pytest.raises(dr.SchemaError, match="Leave MultiStep out"):
        buffer_on(store, dr.Transitions(n_step=2)).extend(batches[0])
    assert_holds(buffer_on(store), batches)
    with pytest.raises(dr.SchemaError, match="first step alone"):
        dr.Sampler(store, dr.Transitions(n_step=2))
    with pytest.raises(dr.SchemaError, match="Leave MultiStep out"):
        buffer_on(store, dr.Windows(2))


def test_shuffled_rows_come_back(store):
    (batch,) = collect(cartpole(), 30, 1)
    assert_holds(buffer_on(store), [batch[np.random.default_rng(0).permutation(30)]])
    for episode in map(store.episode, store.episodes()["id"]):
        assert (np.diff(episode["obs"]["step_count"].ravel()) == 1).all()


def test_views_reach_across_batches(store):
    n_step = buffer_on(store, dr.Transitions(n_step=3, gamma=0.5))
    windows = buffer_on(store, dr.Windows(4, pad=None))
    for t in (0, 2):
        n_step.extend(steps([[t, t + 1], [t + 10, t + 11]], ids=[[0, 0], [1, 1]]))
    batch = n_step[:]
    assert batch["next", "observation"].ravel().tolist() == [3, 4, 4, 4, 13, 14, 14, 14]
    assert batch["next", "reward"].ravel().tolist() == [1.75, 1.75, 1.5, 1] * 2
    assert batch["steps_to_next_obs"].ravel().tolist() == [3, 3, 2, 1] * 2
    store.flush()
    for buffer in (windows, pickle.loads(pickle.dumps(windows))):
        batch = buffer[:]
        assert batch["next", "observation"][..., 0].tolist() == [[1, 2, 3, 4], [11, 12, 13, 14]]
        assert (batch.names, batch["collector", "mask"].all()) == ([None, "time"], True)
        assert batch["collector", "traj_ids"].tolist() == [[0] * 4, [1] * 4]


@pytest.mark.parametrize(
    ("batches", "right"),
    [
        # Another id, or no id and the observation that a reset gives.
        ([([0, 1], [1, 0], [0, 0]), ([0], [1], [1])], [[0], [0, 1]]),
        ([([0, 1], [1, 0], None), ([0], [1], None)], [[0], [0, 1]]),
        ([([0, 1, 0, 1], [1, 0, 1, 2], None)], [[0, 1], [0, 1]]),
        # No id, and a reset gives an observation for the first time.
        ([([0, 1], [1, 2], None), ([2], [3], None)], [[0, 1], [2]]),
        # A second collector's first episode has the same id.
        ([([0, 1], [1, 0], [0, 0]), ([0], [1], [0])], [[0], [0, 1]]),
        # A second collector has shown itself, and then resets to what the first has reached.
        ([([0, 0], [5, 0], [0, 1]), ([0], [6], [0]), ([0], [1], [1])], [[0]] * 4),
        ([([0, 0], [5, 7], [0, 1]), ([0], [6], [0]), ([7], [1], [1])], [[0]] * 3 + [[7]]),
        # Either of two episodes could go on.
        ([([1], [3], [0]), ([2], [3], [0]), ([3], [4], [0])], [[1], [2], [3]]),
    ],
)
def test_equal_observations_alone_join_nothing(store, batches, right):
    buffer = buffer_on(store)
    for obs, next_obs, ids in batches:
        buffer.extend(steps(obs, next_obs, ids=ids))
    assert episodes_in(store) == right


@pytest.mark.parametrize("has_counter", [False, True])
def test_a_second_collector_does_not_continue_the_first_in_a_grid_world(store, caplog, has_counter):
    view = dr.Transitions(n_step=3 if has_counter else 1)
    envs, buffer = extra("torchrl.envs"), buffer_on(store, view)
    env = envs.GymEnv("FrozenLake-v1", is_slippery=False, categorical_action_encoding=True)
    env = envs.TransformedEnv(env, envs.StepCounter()) if has_counter else env
    into_the_wall = extra("tensordict.nn").TensorDictModule(env.action_spec.zero, [], ["action"])
    for _ in range(2):
        for batch in collect(env, 2, 2, into_the_wall):
            buffer.extend(batch)
    assert store.episodes()["length"].tolist() == ([4, 4] if has_counter else [2] * 4)
    assert caplog.text.count("give the environment a StepCounter") == (not has_counter)


@pytest.mark.parametrize(
    ("view", "drawable"), [(dr.Episodes(), 0), (dr.Windows(2), 1), (dr.Transitions(n_step=3), 1)]
)
def test_views_of_several_steps_refuse_a_batch_that_may_follow_a_reset(store, view, drawable):
    buffer, zeros = buffer_on(store, view), np.zeros(1, np.int64)
    buffer.extend(steps(zeros, zeros, zeros, zeros))
    with pytest.raises(dr.SchemaError, match="Give the environment a StepCounter"):
        buffer.extend(steps(zeros, zeros, zeros + 1, zeros))
    assert (len(store), len(buffer)) == (1, drawable)


def test_one_collectors_episodes_in_a_grid_world_are_whole_once_one_has_ended(store):
    buffer = buffer_on(store, dr.Transitions(n_step=3))
    zeros = np.zeros(1, np.int64)
    buffer.extend(steps(zeros, zeros, zeros + 1, zeros))
    for is_done in (0, 0, 1):
        buffer.extend(steps(zeros, zeros, zeros + is_done, zeros + 1))
    assert store.episodes()["length"].tolist() == [1, 3]


@pytest.mark.parametrize("shape", [[4], [2, 2]])
def test_sequences_need_ids_or_a_time_dimension(store, shape):
    buffer, batch = buffer_on(store, dr.Windows(2)), steps(np.arange(4).reshape(shape))
    with pytest.raises(dr.SchemaError, match="dimension named 'time'"):
        buffer.extend(batch)
    assert not store.schema
    buffer.extend(batch.refine_names(..., "time"))
    assert len(store.episodes()["id"]) == len(shape)


def test_sequences_of_single_steps_need_ids_or_a_counter(store):
    buffer = buffer_on(store, dr.Transitions(n_step=2))
    with pytest.raises(dr.SchemaError, match="StepCounter"):
        buffer.add(steps(0))
    for step in cartpole().rollout(3):
        buffer.add(step)
    assert buffer[:]["steps_to_next_obs"].ravel().tolist() == [2, 2, 1]


def test_a_new_buffer_continues_no_episode(store):
    for t in (0, 1):
        buffer_on(store).extend(steps([t], ids=[0]))
    assert episodes_in(store) == [[0], [1]]


def test_observations_that_never_follow_each_other_are_noticed(store):
    buffer = buffer_on(store, dr.Transitions(n_step=3))
    with pytest.raises(dr.SchemaError, match="needs consecutive steps"):  # noqa: PT012
        for t in range(100):
            buffer.extend(steps([t], [t + 0.5], ids=[0]))
            buffer.sample(1)


@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_joining_is_that_of_a_slow_twin(data):
    """The twin is the simulation itself, which appends each row to its environment's episode.

    In a grid, which has two cells, episodes may be left unfinished, but must never be mixed.
    """
    torch, draw, random = extra("torch"), data.draw, data.draw(st.randoms(use_true_random=True))
    widths = draw(st.lists(st.integers(1, 4), min_size=1, max_size=2))
    has_ids, is_grid = draw(st.booleans()), draw(st.booleans())
    counter = draw(st.sampled_from([None, "step_count", "is_init"]))
    has_unique_ids = has_ids and len(widths) == 1
    # Without a counter, nothing shows a second collector that begins in a cell that is new.
    first_cells = [0] if has_ids and not has_unique_ids and not counter else [0, 1]
    episodes, row_count, next_ids = [], 0, [0] * len(widths)
    running = [[None] * width for width in widths]
    with tempfile.TemporaryDirectory() as folder, dr.open(folder, "a") as store:
        buffer = buffer_on(store)
        for _ in range(draw(st.integers(2, 12))):
            source = draw(st.integers(0, len(widths) - 1))
            envs, length = running[source], draw(st.sampled_from([1, 2, 5, 17]))
            ends = draw(st.sets(st.integers(0, len(envs) * length - 1), max_size=4))
            if draw(st.integers(0, 5)) == 5:
                envs[:] = [None] * len(envs)
            table = np.zeros((6, len(envs), length), np.int64)
            for t, env in np.ndindex(length, len(envs)):
                if envs[env] is None:
                    episodes.append([])
                    obs = random.choice(first_cells) if is_grid else 1000 * len(episodes)
                    envs[env] = next_ids[source], obs, episodes[-1]
                    next_ids[source] += 1
                traj_id, obs, rows = envs[env]
                next_obs = random.randrange(2) if is_grid else obs + 1
                is_done = env * length + t in ends
                table[:, env, t] = obs, next_obs, is_done, traj_id, row_count, len(rows)
                rows.append(row_count)
                row_count += 1
                envs[env] = None if is_done else (traj_id, next_obs, rows)
            batch = steps(*table[:3], table[3] if has_ids else None, row=torch.tensor(table[4]))
            if counter:
                for key, counts in ((counter, table[5]), (("next", counter), table[5] + 1)):
                    batch[key] = torch.tensor(counts == 0 if counter == "is_init" else counts)
            batch = batch.refine_names(None, "time")
            buffer.extend(SHAPES[draw(st.sampled_from(list(SHAPES)))](batch) if has_ids else batch)
            if draw(st.integers(0, 5)) == 5:
                store.flush()
        stored = episodes_in(store, "row")
    following = {row: after for rows in episodes for row, after in itertools.pairwise(rows)}
    joined = {row: after for rows in stored for row, after in itertools.pairwise(rows)}
    assert sorted(itertools.chain(*stored)) == list(range(row_count))
    assert joined.items() <= following.items()
    if (counter and has_unique_ids) or (not is_grid and (counter or has_unique_ids)):
        assert stored == sorted(episodes)


def many_keys(first):
    torch, tensordict = extra("torch"), extra("tensordict")

    def agents(t, **more):
        position = (t + torch.arange(4.0))[:, None, None].expand(4, 3, 2)
        return tensordict.TensorDict({"position": position, **more}, [4, 3])

    def state(t):
        times = t + torch.arange(4)
        pixels = times.to(torch.uint8)[:, None, None].expand(4, 2, 2)
        words = tensordict.NonTensorStack(*(tensordict.NonTensorData(f"at {t}") for t in times))
        return {
            "pixels": pixels,
            "memory": {"h": times.bfloat16()},
            "words": words,
            "step_count": times,
        }

    flags = {name: torch.zeros(4, 1, dtype=torch.bool) for name in ("done", "terminated")}
    root = {"agents": agents(first, action=torch.ones(4, 3, 5).long()), "weights": torch.rand(4)}
    following = {"agents": agents(first + 1, reward=torch.rand(4, 3, 1)), "bonus": torch.rand(4)}
    entries = root | state(first) | flags | {"next": following | state(first + 1) | flags}
    return tensordict.TensorDict(entries, [4])


def test_all_keys_come_back_from_a_store_that_is_opened_again(path):
    batches = [many_keys(0), many_keys(4)]
    with dr.open(path, "a") as store:
        buffer = buffer_on(store)
        for batch in batches:
            buffer.extend(batch)
    with dr.open(path) as store:
        assert store.episodes()["length"].tolist() == [8]
        assert set(store.schema["obs"]) == {"pixels", "memory", "words", "agents", "step_count"}
        assert dr.Sampler(store).sample(2)["rewards"].shape == (2, 3, 1)
        drawn = buffer_on(store, selector=dr.Prioritized())[4:]
        assert_same(drawn, batches[1])
        assert drawn["agents"].shape == (4, 3)
        assert drawn["next", "words"] == ["at 5", "at 6", "at 7", "at 8"]
        assert buffer_on(store, dr.Windows(2)).sample(5)["next", "agents"].shape == (5, 2, 3)
        with pytest.raises(PermissionError):
            buffer_on(store).extend(batches[0])


def test_a_policys_outputs_may_come_and_go(store):
    torch, buffer = extra("torch"), buffer_on(store, selector=dr.Prioritized(alpha=1, eps=0))
    buffer.extend(steps([0], ids=[0], td_error=torch.zeros(1)))
    buffer.extend(steps([1], ids=[0], action_value=torch.ones(1, 2), log={"p": torch.ones(1)}))
    buffer.extend(steps([2], ids=[0]))
    assert buffer[:]["action_value"].tolist() == [[0, 0], [1, 1], [0, 0]]
    assert buffer[:]["log", "p"].tolist() == [0, 1, 0]
    assert episodes_in(store) == [[0, 1, 2]]
    assert set(buffer.sample(100)["index"].tolist()) == {1, 2}


def test_rows_that_came_without_a_mask_are_not_masked(store):
    buffer, batches = buffer_on(store), [steps([t], ids=[0]) for t in range(3)]
    batches[1]["collector", "mask"] = extra("torch").tensor([True])
    for batch in batches:
        buffer.extend(batch)
    assert buffer[:]["collector", "mask"].tolist() == [True] * 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda batch: batch.exclude(("next", "observation")), "observation"),
        (lambda batch: batch.exclude(("next", "done")), "done"),
        (lambda batch: batch.set(("next", "done"), batch["observation"]), "done"),
        (lambda batch: batch.set("observation", batch["observation"].double()), "observation"),
        (lambda batch: batch.set("td_error", batch["observation"] - 9), "td_error"),
        (lambda batch: batch.set("ids", batch["observation"]), "'ids' of their own"),
        (lambda batch: batch.set(("next", "bonus"), batch["observation"]), "bonus"),
        (lambda batch: batch.set_non_tensor("info", {1}), "one str or bytes"),
    ],
)
def test_a_refused_batch_changes_nothing(store, spoil, message):
    buffer = buffer_on(store, dr.Transitions(n_step=2), dr.Prioritized())
    for t in (0, 1):
        batch = steps([[t], [t + 5]], ids=[[0], [1]])
        before = store.schema, store.attrs, len(store)
        with pytest.raises(dr.SchemaError, match=message):
            buffer.extend(spoil(batch.clone().set("new", batch["observation"])))
        assert (store.schema, store.attrs, len(store)) == before
        buffer.extend(batch)
    assert episodes_in(store) == [[0, 1], [5, 6]]


def test_a_recorded_table_is_drawn_and_extended(store):
    torch, gymnasium = extra("torch"), extra("gymnasium")
    env = extra("diskreplay.integrations.gymnasium").Recorder(gymnasium.make("CartPole-v1"), store)
    obs, _ = env.reset(seed=0)
    env.step(0)
    buffer, schema = buffer_on(store), store.schema
    assert torch.equal(buffer.sample(1)["observation"][0], torch.tensor(obs))
    env = extra("torchrl.envs").GymEnv("CartPole-v1", categorical_action_encoding=True)
    batches = collect(env, 3, 2)
    with pytest.raises(dr.SchemaError, match="extras"):
        buffer.extend(batches[0].clone().set("action_value", torch.ones(3, 2)))
    for batch in batches:
        assert_same(buffer[buffer.extend(batch)], batch.select("observation", "action", "next"))
    assert (store.episodes()["length"].tolist(), store.schema) == ([1, 6], schema)


def test_priorities_reach_their_steps_and_a_checkpoint_holds_them(path, tmp_path):
    torch, selector = extra("torch"), dr.Prioritized(alpha=1, eps=0)
    with dr.open(path, "a", capacity=4) as store:
        buffer = buffer_on(store, selector=selector, batch_size=64, seed=0)
        buffer.extend(steps(range(4)))
        batch = buffer.sample()
        buffer.update_priority(buffer.extend(steps([4])), torch.zeros(1))
        buffer.update_tensordict_priority(batch.set("td_error", (batch["observation"] == 2) * 1.0))
        buffer.dumps(tmp_path / "checkpoint")
        with dr.open(path) as reopened:
            resumed = buffer_on(reopened, selector=selector)
            resumed.loads(tmp_path / "checkpoint")
            assert next(iter(resumed))["observation"].unique().tolist() == [2]


@pytest.mark.parametrize("source", ["extend", "sample", "all"])
def test_the_indexes_of_another_extend_do_not_divert_priorities(path, source):
    torch = extra("torch")
    with dr.open(path, "a", capacity=4) as store:
        buffer = buffer_on(store, selector=dr.Prioritized(alpha=1, eps=0))
        buffer.update_priority(buffer.extend(steps(range(4))), torch.tensor([0, 0, 0, 1e-9]))
        if source == "all":
            index, right = torch.arange(4), 5
        elif source == "sample":
            index, right = buffer.sample(1)["index"], 3
        else:
            index, right = buffer.extend(steps([4])), 4
        buffer.extend(steps([5]))
        buffer.update_priority(index, (index == 3) * 1e9)
        assert buffer.sample(20)["observation"].unique().tolist() == [right]


@pytest.mark.parametrize(
    ("source", "drawn"), [("copy", 2), ("all", 2), ("mask", 200), ("copy", 200), ("part", 200)]
)
def test_an_earlier_draw_diverts_no_other_indexes(path, source, drawn):
    torch = extra("torch")
    with dr.open(path, "a", capacity=20) as store:
        buffer = buffer_on(store, selector=dr.Prioritized(alpha=1), seed=0)
        buffer.extend(steps(range(20)))
        buffer.update_priority([], 1.0)
        buffer.sample(drawn)
        added = buffer.extend(steps(range(20, 24))).clone()
        places = torch.arange(20)
        index = {"copy": added, "part": added[:2], "all": places, "mask": places >= 16}[source]
        if drawn == 200 and source != "mask":  # That draw had all these indexes too.
            with pytest.raises(dr.errors.UsageError, match="has meant several steps"):
                buffer.update_priority(index, 1e9)
        else:
            buffer.update_priority(index, 1e12 if source == "mask" else (index >= 16) * 1e12)
            assert buffer.sample(99)["observation"].unique().tolist() == [20, 21, 22, 23]


@pytest.mark.parametrize("view", [dr.Transitions(), dr.Windows(4)], ids=["steps", "windows"])
@pytest.mark.parametrize("parts", [1, 2])
def test_a_loop_on_a_full_table_updates_the_drawn_steps(path, view, parts):
    with dr.open(path, "a", capacity=1000) as store:
        buffer = buffer_on(store, view, selector=dr.Prioritized(), seed=0)
        buffer.extend(steps(range(1000), ids=[0] * 1000))
        for first in range(1000, 1100, 10):
            batch = buffer.sample(32)
            buffer.extend(steps(range(first, first + 10), ids=[0] * 10))
            with mock.patch.object(dr.Sampler, "update_priorities", autospec=True) as update:
                for index in batch["index"].chunk(parts):
                    buffer.update_priority(index, 1.0)
            updated = np.concatenate([call.args[1] for call in update.call_args_list])
            assert updated.tolist() == batch["ids"].ravel().tolist()


def test_joined_batches_and_copies_of_added_indexes_reach_their_steps(path):
    torch = extra("torch")
    with dr.open(path, "a", capacity=300) as store:
        buffer = buffer_on(store, selector=dr.Prioritized(), seed=0)
        buffer.extend(steps(range(300), ids=[0] * 300))
        for first in range(300, 600, 10):
            both = torch.cat([buffer.sample(32), buffer.sample(32)])
            added = buffer.extend(steps(range(first, first + 10), ids=[0] * 10))
            with mock.patch.object(dr.Sampler, "update_priorities", autospec=True) as update:
                for index in (both["index"], added.clone()):
                    buffer.update_priority(index, 1.0)
            updated = [call.args[1].tolist() for call in update.call_args_list]
            assert updated == [both["ids"].tolist(), buffer[added]["ids"].tolist()]


@pytest.mark.parametrize("view", [dr.Transitions(), dr.Windows(4)], ids=["steps", "windows"])
@pytest.mark.parametrize("size", [1, 32, 96])
def test_parts_of_joined_batches_reach_their_steps_or_are_refused(path, view, size):
    torch, updates = extra("torch"), 0
    with dr.open(path, "a", capacity=300) as store:
        buffer = buffer_on(store, view, selector=dr.Prioritized(), seed=0)
        buffer.extend(steps(range(300), ids=[0] * 300))
        buffer.sample(32)  # Its priorities never come back.
        for first in range(300, 360, 20):
            buffer.extend(steps(range(first, first + 10), ids=[0] * 10))
            both = torch.cat([buffer.sample(48), buffer.sample(48)])
            buffer.extend(steps(range(first + 10, first + 20), ids=[0] * 10))
            for part in both.split(size):
                spy = mock.patch.object(dr.Sampler, "update_priorities", autospec=True)
                with spy as update, contextlib.suppress(dr.errors.UsageError):
                    buffer.update_priority(part["index"], 1.0)
                    assert update.call_args.args[1].tolist() == part["ids"].ravel().tolist()
                    updates += 1
    assert updates >= 3


def test_a_seed_and_a_state_repeat_the_draws(store):
    buffer_on(store).extend(steps(range(100)))
    first, second, third = (buffer_on(store, batch_size=8, seed=seed) for seed in (1, 1, 2))
    assert first.sample()["ids"].tolist() == second.sample()["ids"].tolist()
    third.load_state_dict(first.state_dict())
    assert first.sample()["ids"].tolist() == third.sample()["ids"].tolist()


def test_transforms_run_on_the_way_in_and_out(store):
    envs, buffer = extra("torchrl.envs"), buffer_on(store)
    buffer.append_transform(envs.ExcludeTransform("large", inverse=True))
    buffer.append_transform(envs.RewardScaling(0, 3, in_keys=[("next", "reward")]))
    buffer.extend(steps([0], large=extra("torch").ones(1)))
    batch = buffer.sample(1)
    assert (batch["next", "reward"].item(), "large" in batch) == (3, False)


def test_an_emptied_buffer_starts_again(store):
    buffer = buffer_on(store)
    buffer.extend(steps([0, 1], ids=[0, 0]))
    buffer.empty()
    assert len(buffer) == buffer.write_count == 0
    with pytest.raises(dr.SchemaError, match="emptied"):
        buffer.extend(steps([2], ids=[0], value=extra("torch").ones(1)))
    buffer.extend(steps([2], ids=[0]))
    assert episodes_in(store) == [[2]]


@pytest.mark.parametrize(
    ("seed", "batches"),
    [(0, 6), *(pytest.param(seed, 250, marks=pytest.mark.soak) for seed in (1, 2, 3))],
)
def test_dqn_has_the_same_losses_as_from_torchrls_buffer(path, seed, batches):
    """Two learners train side by side, and TorchRL's buffer is read at the rows that ours draws."""
    torch, data, modules = map(extra, ("torch", "torchrl.data", "torchrl.modules"))
    objectives, envs = extra("torchrl.objectives"), extra("torchrl.envs")
    env = envs.SerialEnv(4, functools.partial(envs.GymEnv, "CartPole-v1"))
    env = envs.TransformedEnv(env, envs.StepCounter())
    env.set_seed(seed)

    def learner():
        torch.manual_seed(seed)
        actor = modules.QValueActor(modules.MLP(4, 2, num_cells=[64, 64]), spec=env.action_spec)
        loss = objectives.DQNLoss(actor, action_space="one-hot", delay_value=True)
        targets = objectives.SoftUpdate(loss, eps=0.95)
        optimiser = torch.optim.Adam(loss.parameters(), 1e-3)

        def learn(batch):
            value = loss(batch)["loss"]
            optimiser.zero_grad()
            value.backward()
            optimiser.step()
            targets.step()
            return value.item()

        return actor, learn

    (actor, learn_ours), (_, learn_theirs) = learner(), learner()
    explore = modules.EGreedyModule(env.action_spec, eps_init=0.2, eps_end=0.2)
    policy, total = extra("tensordict.nn").TensorDictSequential(actor, explore), 20 * batches
    collector = extra("torchrl.collectors").Collector(
        env, policy, frames_per_batch=20, total_frames=total, init_random_frames=40
    )
    theirs, losses = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(total)), []
    with dr.open(path, "a", capacity=total // 2) as store:
        ours = buffer_on(store, batch_size=64, seed=seed)
        for batch in collector:
            batch = batch.reshape(-1).set("row", len(theirs) + torch.arange(20))
            ours.extend(batch)
            theirs.extend(batch)
            for _ in range(2):
                drawn = ours.sample()
                losses.append((learn_ours(drawn), learn_theirs(theirs[drawn["row"]])))
    assert len(set(losses)) == 2 * batches
    assert [our_loss for our_loss, _ in losses] == [their_loss for _, their_loss in losses]


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    extra("torchrl")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/torchrl.md").read_text(), re.S | re.M)
    exec("\n".join(blocks), {})  # noqa: S102
    with dr.open("replay") as store:
        assert len(store) == 200
