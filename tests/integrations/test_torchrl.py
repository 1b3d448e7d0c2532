"""Against the real TorchRL: its buffers, and the targets that its losses work out."""

from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import episode, everything, extra

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("default")]


def buffer_of(sampler, size=64, /, **more):
    storage = extra("diskreplay.integrations.torchrl").SamplerStorage(sampler)
    options = {"storage": storage, "batch_size": size, "collate_fn": storage.collate}
    return extra("torchrl.data").TensorDictReplayBuffer(**options, **more)


def value_is_the_observation():
    module = extra("tensordict.nn").TensorDictModule
    return module(lambda obs: obs[..., None], ["observation"], ["state_value"])


def test_torchrl_reads_a_store(store):
    for first in range(0, 200, 20):
        store.add_episode(episode(range(first, first + 11), actions=np.arange(10)))
    torch, data = extra("torch"), extra("torchrl.data")
    storage = extra("diskreplay.integrations.torchrl").SamplerStorage(dr.Sampler(store))
    options = {"sampler": data.SamplerWithoutReplacement(), "collate_fn": storage.collate}
    buffer = data.TensorDictReplayBuffer(storage=storage, batch_size=25, **options)
    steps = torch.cat(list(buffer))
    assert len(buffer) == len(steps["observation"].unique()) == 100
    assert (steps["next", "observation"] == steps["observation"] + 1).all()
    assert torch.equal(steps["next", "done"], steps["action"][:, None] == 9)
    assert (storage[11]["observation"], storage[2:4].shape) == (21, (2,))
    with pytest.raises(PermissionError):
        buffer.extend(steps)


@pytest.mark.parametrize("end", ["terminateds", "truncateds"])
@pytest.mark.parametrize("n_step", [1, 3])
def test_td_targets_are_those_of_our_discounts(store, n_step, end):
    store.add_episode(episode([10, 20, 30, 40, 50], [1, 2, 4, 8], end=end))
    batch = buffer_of(dr.Sampler(store, dr.Transitions(n_step=n_step, gamma=0.5))).sample()
    estimator = extra("torchrl.objectives.value").TD0Estimator
    found = estimator(gamma=0.5, value_network=value_is_the_observation())(batch)["value_target"]
    right = batch["next", "reward"][:, 0] + batch["discounts"] * batch["next", "observation"]
    assert found[:, 0].tolist() == right.tolist()


def test_the_dqn_loss_has_the_n_step_errors_and_the_weights(store):
    torch, modules, objectives = map(extra, ("torch", "torchrl.modules", "torchrl.objectives"))
    obs = np.float32([[10], [20], [30], [40]])
    store.add_episode({"obs": obs, "actions": [0, 1, 0], "rewards": np.float32([1, 2, 4])})
    selector = dr.Prioritized(alpha=1, beta=1, eps=0)
    sampler = dr.Sampler(store, dr.Transitions(n_step=2, gamma=0.5), selector, seed=0)
    sampler.update_priorities(sampler.ids(), [1, 0, 4])
    batch, network = buffer_of(sampler, 2000).sample(), torch.nn.Linear(1, 2, bias=False)
    torch.nn.init.ones_(network.weight)
    actor = modules.QValueActor(network, action_space="categorical")
    loss = objectives.DQNLoss(actor, action_space="categorical", delay_value=False)
    loss.make_value_estimator(gamma=0.5)
    found, is_last = loss(batch)["loss"].item(), (batch["index"] == 2).numpy()
    errors, weights = np.where(is_last, 24 - 30, 2 + 7.5 - 10), np.where(is_last, 0.25, 1)
    assert is_last.mean() == pytest.approx(0.8, abs=0.03)
    assert found == pytest.approx((errors**2 * weights).sum() / weights.sum(), rel=1e-4)
    assert "weights" not in buffer_of(sampler)[:2]


@pytest.mark.parametrize(
    "view",
    [dr.Windows(4, pad="right"), dr.Windows(4), dr.Windows(4, across_episodes=True)],
    ids=["right", "left", "across"],
)
def test_returns_over_sequences_stop_where_their_episodes_do(store, view):
    for first, end in ((10, None), (20, "terminateds"), (30, "truncateds"), (40, None)):
        store.add_episode(episode(range(first, first + 4), end=end), {"task": f"from {first}"})
    columns = ["obs", "next_obs", "rewards", "terminateds", "truncateds"]
    batch = buffer_of(dr.Sampler(store, view, columns=columns, extras=["meta/task"])).sample()
    assert (batch.shape, batch.names[1]) == ((64, 4), "time")
    estimator = extra("torchrl.objectives.value").TD1Estimator
    targets = estimator(gamma=1, value_network=value_is_the_observation())(batch)["value_target"]
    for row, found in zip(batch, targets[..., 0], strict=True):
        obs, mask = row["observation"][row["mask"]].numpy(), row["collector", "mask"]
        ends = np.array([obs[obs // 10 == each // 10].max() + 1 for each in obs])
        assert found[mask].tolist() == (ends - obs + ends * (ends != 23)).tolist()
        assert row["is_init"][mask, 0].tolist() == (obs % 10 == 0).tolist()


def test_the_storage_follows_a_store_that_grows_and_evicts(path):
    with dr.open(path, "a", capacity=4) as store:
        buffer = buffer_of(dr.Sampler(store), 200)
        with pytest.raises(PermissionError):
            buffer.extend(extra("tensordict").TensorDict({"x": [1]}, [1]))
        for first, live in ((0, {0, 1, 2}), (10, {2, 10, 11, 12})):
            store.add_episode(episode(range(first, first + 4)))
            assert (len(buffer), set(buffer.sample()["observation"].tolist())) == (len(live), live)


EXACT = dr.Prioritized(alpha=1, beta=1, eps=0)


def priorities(sampler):
    """If the least is 1."""
    return (1 / everything(sampler)["weights"]).round().tolist()


@pytest.mark.parametrize("call", ["update_tensordict_priority", "update_priority"])
def test_the_buffers_updates_reach_their_steps_after_an_eviction(path, call):
    with dr.open(path, "a", capacity=4) as store:
        store.add_episode(episode([9, 1, 2, 3, 0]))
        buffer = buffer_of(sampler := dr.Sampler(store, selector=EXACT, seed=0))
        batch = buffer.sample()
        batch["td_error"] = batch["observation"][:, None]
        store.add_episode(episode([7, 0]))
        arguments = [batch["index"], batch["td_error"]] if call == "update_priority" else [batch]
        getattr(buffer, call)(*arguments)
        assert priorities(sampler) == [1, 2, 3, 1]
        buffer.update_priority(batch["index"][batch["observation"] == 3][:1], 5.0)
        assert priorities(sampler) == [1, 2, 5, 1]
        with pytest.raises(ValueError, match="needs its 'ids' and 'td_error'"):
            buffer.update_tensordict_priority(buffer.sample())


def test_an_index_that_has_meant_two_steps_is_refused(path):
    with dr.open(path, "a", capacity=1) as store:
        buffer = buffer_of(dr.Sampler(store, selector=EXACT))
        for first in (1, 2):
            store.add_episode(episode([first, 0]))
            batch = buffer.sample()
        with pytest.raises(ValueError, match="has meant several steps"):
            buffer.update_priority(batch["index"][:1].clone(), 5.0)
        with mock.patch.object(dr.Sampler, "update_priorities", autospec=True) as update:
            buffer.update_priority(batch["index"][:1], 5.0)  # A view tells which draw it is of.
        assert update.call_args.args[1].tolist() == batch["ids"][:1].tolist()


def test_a_window_gets_the_greatest_error_of_its_steps(store):
    store.add_episode(episode([2, 4, 1, 0]))
    sampler = dr.Sampler(store, dr.Windows(2, pad="right"), EXACT, seed=0)
    batch = (buffer := buffer_of(sampler, priority_key="error")).sample()
    batch["error"] = batch["observation"].where(batch["mask"], 99)
    buffer.update_tensordict_priority(batch)
    assert priorities(sampler) == [4, 4, 1]


def test_a_buffers_checkpoint_holds_the_priorities(store, tmp_path):
    store.add_episode(episode(range(4)))
    samplers = [dr.Sampler(store, selector=EXACT) for _ in range(3)]
    samplers[0].update_priorities([1, 2], [2, 3])
    first, second, third = map(buffer_of, samplers)
    second.load_state_dict(first.state_dict())
    first.dumps(tmp_path / "buffer")
    third.loads(tmp_path / "buffer")
    assert list(map(priorities, samplers)) == [[1, 2, 3]] * 3


@pytest.mark.parametrize("selector", [EXACT, dr.Weighted("episode")])
def test_a_selector_that_another_sampler_would_ignore_is_refused(store, selector):
    store.add_episode(episode(range(4)))
    theirs = extra("torchrl.data").SamplerWithoutReplacement()
    with pytest.raises(ValueError, match="would have no effect"):
        buffer_of(dr.Sampler(store, selector=selector), 2, sampler=theirs).sample()
