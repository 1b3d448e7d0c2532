"""`PrioritizedDQN`, against the real Stable-Baselines3."""

import copy
import pickle
import re
import shutil
import signal
from unittest import mock

import gymnasium
import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import ROOT, assert_frequencies, extra, files, start_python, wait_until
from tests.integrations.test_sb3 import on_disk, short_cartpole

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("default")]


@pytest.fixture(autouse=True)
def torch():
    torch = extra("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(threads)


class Counter(gymnasium.Env):
    """Step n has the observation n, and the reward 1 + n % 5. Episodes have 10 steps."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    count = 0

    def reset(self, *, seed=None, options=None):
        return np.float32([self.count]), {}

    def step(self, action):
        reward, self.count = 1 + self.count % 5, self.count + 1
        return np.float32([self.count]), reward, self.count % 10 == 0, False, {}


def prioritized_dqn():
    return extra("diskreplay.integrations.sb3").PrioritizedDQN


def made(path=None, env=None, *, kind=None, buffer=(), policy="MlpPolicy", **options):
    small = {"learning_starts": 8, "buffer_size": 999, "policy_kwargs": {"net_arch": [8]}}
    options = {"seed": 0, **small, **on_disk(path, **dict(buffer)), **options}
    return (kind or prioritized_dqn())(policy, env or Counter(), **options)


def frozen(path=None, **options):
    """A model whose Q-values are 0 for good, so that a step's TD error is its reward."""
    model = made(path, learning_rate=0, **{"alpha": 1, **options})
    for parameter in model.policy.parameters():
        parameter.detach().zero_()
    return model


def drawn(model, count):
    """Takes a gradient step, and returns the first number of each observation in its batch."""
    model.set_logger(extra("stable_baselines3.common.logger").Logger(None, []))
    batches = []
    with model.q_net.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0])):
        model.train(1, count)
    return batches[0][:, 0].int().tolist()


def settled(model):
    """A frozen model with 20 steps, whose priorities are their rewards."""
    drawn(model.learn(20), 2000)
    return model


def assert_draws_by_reward(model, steps=range(20)):
    total = sum(1 + step % 5 for step in steps)
    assert_frequencies(drawn(model, 3000), {step: (1 + step % 5) / total for step in steps})


def stored(path):
    """The saved priorities, oldest step first, under each name."""
    with dr.open(path) as store:
        return {
            name: run["priorities"].tolist() for name, run in dr.saved_priorities(store).items()
        }


def flushed(model):
    model.replay_buffer.flush()
    return stored(model.replay_buffer.store.path)


def weights_of(model):
    return model.q_net.parameters_to_vector()


REWARDS = [1, 2, 3, 4, 5] * 4


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    section = (ROOT / "docs/sb3.md").read_text().partition("## Prioritized replay")[2]
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```py\n(.*?)```", section, re.S)[1], names := {})  # noqa: S102
    assert len(set(flushed(names["model"])["sb3"])) > 100


def vector_env(name, count=1):
    vec = extra("stable_baselines3.common.vec_env")

    def with_dicts():
        env = short_cartpole()
        space = gymnasium.spaces.Dict(state=env.observation_space)
        return gymnasium.wrappers.TransformObservation(env, lambda obs: {"state": obs}, space)

    env = vec.DummyVecEnv([with_dicts if name == "dicts" else short_cartpole] * count)
    if name == "normalized":
        return vec.VecNormalize(env)
    return vec.VecFrameStack(env, 3) if name == "stacks" else env


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain", {"max_grad_norm": 0.01, "optimize_memory_usage": True}),
        ("dicts", {"policy": "MultiInputPolicy", "n_steps": 2}),
        ("normalized", {"n_steps": 3}),
        ("stacks", {"buffer": {"frame_stack": 3}, "n_steps": 3}),
    ],
)
def test_with_an_alpha_of_0_it_trains_as_dqn_does(name, options, torch):
    """With one environment both draw the same batches. SGD shows any change of scale."""
    network = {"net_arch": [8], "optimizer_class": torch.optim.SGD}
    options = {**options, "policy_kwargs": network, "learning_rate": 0.1, "gradient_steps": 2}
    ours = made(None, vector_env(name), alpha=0, target_update_interval=20, **options)
    before = weights_of(ours)
    ours.learn(80)
    kind = extra("stable_baselines3").DQN
    theirs = made(None, vector_env(name), kind=kind, target_update_interval=20, **options).learn(80)
    assert np.abs(weights_of(ours) - before).max() > 1e-3
    np.testing.assert_allclose(weights_of(ours), weights_of(theirs), atol=1e-5)
    assert ours.logger.name_to_value["train/n_updates"] == 36


def test_the_loss_is_weighted_and_the_drawn_steps_get_their_errors(path, torch):
    network = {"net_arch": [8], "optimizer_class": torch.optim.SGD}
    model = made(path, beta=0.7, gamma=0.5, policy_kwargs=network, learning_rate=0.01).learn(40)
    model.max_grad_norm, before = np.inf, np.array(flushed(model)["sb3"])
    twin = copy.deepcopy(model.policy)
    steps = np.array(drawn(model, 16))

    observations = torch.tensor(steps[:, None], dtype=torch.float32)
    sampler = dr.Sampler(model.replay_buffer.store)
    actions = torch.tensor(sampler.get(sampler.ids()[steps])["actions"])
    later = twin.q_net_target(observations + 1).max(1).values.detach().numpy()
    targets = torch.tensor(1 + steps % 5 + 0.5 * (steps % 10 < 9) * later).float()
    values = twin.q_net(observations).gather(1, actions)[:, 0]
    weights = torch.tensor(((before.min() + 1e-6) / (before[steps] + 1e-6)) ** (0.6 * 0.7))
    loss = (weights * torch.nn.functional.huber_loss(values, targets, reduction="none")).mean()
    twin.optimizer.zero_grad()
    loss.backward()
    twin.optimizer.step()

    assert weights.min() < 0.5 * weights.max()
    assert model.logger.name_to_value["train/loss"] == pytest.approx(loss.item(), 1e-5)
    np.testing.assert_allclose(weights_of(model), twin.q_net.parameters_to_vector(), atol=1e-6)
    before[steps] = (values - targets).abs().detach().numpy()
    np.testing.assert_allclose(flushed(model)["sb3"], before, atol=1e-5)


@pytest.mark.parametrize("has_path", [False, True])
def test_draws_follow_the_priorities_through_closing_copying_and_other_options(path, has_path):
    model = settled(frozen(path if has_path else None))
    assert_draws_by_reward(model)
    uniform = model.replay_buffer.sample(3000).observations[:, 0].tolist()
    assert_frequencies(uniform, dict.fromkeys(range(20), 1 / 20))
    model.alpha = 2
    assert_frequencies(drawn(model, 3000), {n: REWARDS[n] ** 2 / 220 for n in range(20)})
    model.alpha = 1
    model.replay_buffer.close()
    assert_draws_by_reward(model)
    model.replay_buffer = copy.deepcopy(model.replay_buffer)
    assert_draws_by_reward(model)
    model.replay_buffer.reset()
    assert_draws_by_reward(settled(model), range(20, 40))


def test_errors_reach_their_steps_with_several_environments_stacks_and_evictions(path):
    vec = extra("stable_baselines3.common.vec_env")
    env = vec.VecFrameStack(vec.DummyVecEnv([Counter] * 3), 2)
    buffer = {"frame_stack": 2, "flush_every": 0.001}
    model = frozen(path, env=env, buffer=buffer, buffer_size=300, n_steps=2, gamma=0.5, seed=None)
    model.learn(600).replay_buffer.flush()
    store = model.replay_buffer.store
    saved = dr.saved_priorities(store)["sb3"]
    sampler = dr.Sampler(store, dr.Transitions(n_step=2, gamma=0.5))
    returns = sampler.get(saved["ids"])["rewards"]
    # A step may never have been drawn, or only before the next one was there.
    others = sampler.get(saved["ids"])["obs"][:, 0] % 5 + 1, saved["priorities"].max()
    assert np.any(saved["priorities"] == np.broadcast_arrays(returns, *others), axis=0).all()
    assert np.mean(saved["priorities"] == returns) > 0.7


def test_only_buffer_size_steps_of_a_larger_table_are_drawn(path):
    dr.open(path, "a", capacity=1000).close()
    model = settled(frozen(path, buffer_size=10))
    assert_draws_by_reward(model, range(10, 20))
    assert len(model.replay_buffer.store) == 20


def test_beta_follows_the_progress_of_a_resumed_run(path, tmp_path):
    def last_beta(model, steps, stop=None):
        model.learn(steps, lambda *_: model.num_timesteps != stop, reset_num_timesteps=False)
        return model.logger.name_to_value["train/beta"]

    model = made(path)
    assert last_beta(model, 40, stop=21) == pytest.approx(0.7)
    model.save(tmp_path / "model")
    model = prioritized_dqn().load(tmp_path / "model", Counter())
    assert last_beta(model, 19, stop=26) == pytest.approx(0.4 + 0.6 * 25 / 40)
    assert last_beta(model, 14) == 1
    assert last_beta(made(beta=0.5), 12) == 0.5
    assert last_beta(made(beta=lambda remaining: 1 - remaining / 2), 14) == 1  # It takes 16.


def test_a_seeded_run_repeats_whenever_it_commits(tmp_path):
    def run(name, flush_every):
        options = {"buffer": {"flush_every": flush_every}, "buffer_size": 200}
        return weights_of(made(tmp_path / name, vector_env("plain", 2), **options).learn(400))

    assert (run("often", 0.001) == run("never", None)).all()


def with_other_priorities(model):
    """Takes a frozen model on for 4 steps, and adds 10 to each TD error."""
    model.learn(4, reset_num_timesteps=False)
    model.q_net.q_net[-1].bias.detach().fill_(-10)
    drawn(model, 3000)
    return model


@pytest.mark.parametrize("is_included", [False, True])
def test_a_saved_buffer_has_the_priorities_of_its_time(path, tmp_path, is_included):
    def loaded(**options):
        model = prioritized_dqn().load(tmp_path / "model", Counter(), **options)
        if not is_included:
            model.load_replay_buffer(tmp_path / "buffer")
        return model

    model = settled(frozen(path))
    model.save(tmp_path / "model", include=["replay_buffer"] * is_included)
    model.save_replay_buffer(tmp_path / "buffer")
    with_other_priorities(model).replay_buffer.close()
    later, before = stored(path), files(path)
    assert min(later["sb3"]) == 11

    assert_draws_by_reward(looker := loaded())
    looker.replay_buffer.close()
    looker = prioritized_dqn().load(tmp_path / "model")
    drawn(looker, 99)
    looker.replay_buffer.close()
    assert files(path) == before

    for place in (tmp_path / "branch", path):
        model = loaded(gradient_steps=0, **on_disk(place)).learn(4, reset_num_timesteps=False)
        model.replay_buffer.close()
        assert stored(place)["sb3"][:20] == REWARDS
    with dr.open(path, "a") as store:
        store.restore("before-restore")
    assert stored(path)["sb3"][20:] == later["sb3"][20:]


def test_a_loaded_model_saves_its_stores_priorities_with_its_buffer(path, tmp_path):
    settled(frozen(path)).save(tmp_path / "model")
    (model := prioritized_dqn().load(tmp_path / "model")).save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert_draws_by_reward(model)


def test_buffers_go_from_dqn_to_prioritized_dqn_and_back(path, tmp_path):
    plain = made(path, kind=extra("stable_baselines3").DQN).learn(20)
    plain.save_replay_buffer(tmp_path / "plain")
    model = frozen(path, buffer={"resume": True})
    drawn(model.learn(4), 3000)
    model.save_replay_buffer(tmp_path / "prioritized")
    assert flushed(model)["sb3"][:20] == REWARDS

    model.load_replay_buffer(tmp_path / "plain")
    model.gradient_steps = 0
    model.learn(4).replay_buffer.close()
    with dr.open(path) as store, dr.Sampler(store, selector=dr.Prioritized(name="sb3")) as sampler:
        assert sampler.get(sampler.ids())["weights"].tolist() == [1] * 24
    model.load_replay_buffer(tmp_path / "plain")
    assert_frequencies(drawn(model, 3000), dict.fromkeys(range(20), 1 / 20))

    plain.load_replay_buffer(tmp_path / "prioritized")
    assert plain.learn(12).replay_buffer.size() == 36


def test_a_killed_run_gets_its_priorities_back(path, tmp_path):
    code = """
        from tests.integrations.test_sb3_priorities import drawn, frozen
        model = frozen(sys.argv[1], gradient_steps=0, buffer={"flush_every": 0.1}).learn(20)
        model.save(sys.argv[2])
        drawn(model, 2000)
        print(flush=True)
        time.sleep(600)
    """
    with start_python(code, path, tmp_path / "model") as process:
        try:
            process.stdout.readline()
            wait_until(lambda: stored(path) == {"sb3": REWARDS})
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert_draws_by_reward(prioritized_dqn().load(tmp_path / "model"))
    resumed = frozen(path, buffer={"resume": True}, gradient_steps=0).learn(4)
    drawn(resumed, 1)
    assert flushed(resumed)["sb3"][:20] == REWARDS


def test_steps_of_the_warm_up_that_were_never_drawn_keep_their_priority(path):
    model = frozen(path, gradient_steps=0).learn(20)
    steps = drawn(model, 8)
    assert flushed(model)["sb3"] == [REWARDS[n] if n in steps else 1 for n in range(20)]


def test_a_model_that_takes_over_in_one_process_has_the_last_updates(path):
    first = settled(frozen(path))
    second = frozen(path, buffer={"resume": True}).learn(4)
    drawn(second, 1)
    assert flushed(second)["sb3"][:20] == REWARDS
    with pytest.raises(dr.errors.OtherRunError):
        drawn(first, 1)


def test_each_shared_model_has_one_set_of_priorities_through_restarts(path, tmp_path):
    def resumed(name, **options):
        model = prioritized_dqn().load(tmp_path / name, Counter(), gradient_steps=0, **options)
        drawn(model.learn(4, reset_num_timesteps=False), 1)
        return model

    def lowest_of_each():
        return sorted(min(priorities[:20]) for priorities in stored(path).values())

    settled(frozen(path)).save(tmp_path / "alone")
    first = resumed("alone", **on_disk(path, shared=True))
    second = with_other_priorities(resumed("alone", **on_disk(path, shared=True)))
    for name, model in (("second", second), ("first", first)):
        model.save(tmp_path / name)
        drawn(model, 3000)
        model.replay_buffer.close()
    assert lowest_of_each() == [1, 1, 11]
    newcomer = frozen(path, buffer={"shared": True, "resume": True}, gradient_steps=0).learn(4)
    newcomer.q_net.q_net[-1].bias.detach().fill_(-10)
    drawn(newcomer, 1)
    for model in (newcomer, resumed("first"), resumed("second"), resumed("second")):
        model.replay_buffer.close()
    assert lowest_of_each() == [1, 1, 11, 11]


def test_a_shared_models_checkpoint_from_the_warm_up_leads_to_its_own_priorities(path, tmp_path):
    early = frozen(path, buffer={"shared": True}).learn(4)
    early.save(tmp_path / "early")
    drawn(early.learn(16, reset_num_timesteps=False), 2000)
    early.replay_buffer.close()
    later = frozen(path, buffer={"shared": True, "resume": True}, gradient_steps=0).learn(4)
    with_other_priorities(later).replay_buffer.close()
    before = stored(path)
    resumed = prioritized_dqn().load(tmp_path / "early", Counter(), gradient_steps=0)
    drawn(resumed.learn(4, reset_num_timesteps=False), 1)
    resumed.replay_buffer.close()
    assert stored(path).keys() == before.keys()
    assert sorted(min(priorities[:20]) for priorities in stored(path).values()) == [1, 11]


def test_a_tuple_space_is_refused_as_by_dqn():
    with pytest.raises(NotImplementedError, match="not supported"):
        made(env=gymnasium.make("Blackjack-v1"))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_errors_that_are_not_finite_change_nothing(path, value):
    model = made(path).learn(20)
    weights, priorities = weights_of(model), flushed(model)
    model.q_net_target.q_net[-1].bias.detach().fill_(value)
    with pytest.raises(dr.errors.UsageError, match="not all finite"):
        drawn(model, 32)
    assert (weights_of(model) == weights).all()
    assert flushed(model) == priorities


def test_a_subclasss_predict_chooses_the_actions():
    class AlwaysRight(prioritized_dqn()):
        def predict(self, *arguments, **options):
            return np.ones(1, int), None

    model = made(kind=AlwaysRight, learning_starts=0).learn(20)
    assert model.replay_buffer.sample(200).actions.all()


@pytest.mark.parametrize("custom", ["extractor", "policy", "optimizer", "predict"])
def test_custom_parts_count_as_they_do_in_dqn(custom, torch):
    sb3, layers = extra("stable_baselines3"), extra("stable_baselines3.common.torch_layers")

    class NoisyInPlace(layers.FlattenExtractor):
        def forward(self, observations):
            return observations.add_(torch.randn_like(observations))

    class Mirroring(sb3.dqn.MlpPolicy):
        def obs_to_tensor(self, observation):
            return super().obs_to_tensor(-100 * observation)

    class Accumulating(torch.optim.SGD):
        def zero_grad(self):
            pass

    def trained(**options):
        optimizer = Accumulating if custom == "optimizer" else torch.optim.SGD
        network = {"net_arch": [8], "optimizer_class": optimizer}
        if custom == "extractor":
            network["features_extractor_class"] = NoisyInPlace
        policy = Mirroring if custom == "policy" else "MlpPolicy"
        options |= {"policy": policy, "policy_kwargs": network, "learning_rate": 0.01}
        model = made(None, vector_env("plain"), **options)
        if custom == "predict":
            model.predict = lambda *_, **__: (np.array([model.num_timesteps % 2]), None)
        return weights_of(model.learn(40))

    np.testing.assert_allclose(trained(alpha=0), trained(kind=sb3.DQN), atol=1e-5)


def test_what_it_cannot_train_with_is_refused_when_it_is_built(path, tmp_path, torch):
    sb3, ours = extra("stable_baselines3"), extra("diskreplay.integrations.sb3")
    own_buffer = extra("stable_baselines3.common.buffers").ReplayBuffer
    augmenting = type("Augmenting", (ours.DiskReplayBuffer,), {"sample": mock.Mock()})
    for kind in (own_buffer, sb3.HerReplayBuffer, ours.DiskHerReplayBuffer, augmenting):
        with pytest.raises(ValueError, match=f"got {kind.__name__}. Pass replay_buffer_class=None"):
            made(path, replay_buffer_class=kind)
    for options, message in [
        ({"alpha": -1}, "alpha must be"),
        ({"alpha": "0.6"}, "alpha must be"),
        ({"beta": 1.5}, "beta must be from 0 to 1"),
        ({"beta": lambda remaining: 2 - remaining}, "beta must be from 0 to 1"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"n_steps": 2.5}, "n_steps must be"),
        ({"n_steps": 2, "gamma": 1.5}, "gamma must be"),
        ({"max_grad_norm": None}, "max_grad_norm must be"),
        ({"policy_kwargs": {"optimizer_class": torch.optim.LBFGS}}, "LBFGS needs one"),
        ({"buffer": {"alpha": 0.5}}, "no argument 'alpha'"),
        ({"buffer": {"cache": "lots"}}, "cache"),
        ({"buffer": {"flush_every": -1}}, "flush_every must be"),
        ({"buffer": {"frame_stack": 2}}, "cannot hold that many frames"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            made(path, **options)
    for name in ("action_space", "observation_space"):
        setattr(env := Counter(), name, gymnasium.spaces.Discrete(2, start=1))
        with pytest.raises(ValueError, match=f"start at 0, and the {name}"):
            made(path, env)
    assert not path.exists()
    made(max_grad_norm=np.inf)
    (tmp_path / "notes.txt").write_text("mine")
    for place, message in [(tmp_path, "holds other things"), (tmp_path / "notes.txt", "is a file")]:
        with pytest.raises(dr.StoreNotFoundError, match=message):
            made(place)

    model = settled(frozen())
    foreign = own_buffer(8, model.observation_space, model.action_space)
    (tmp_path / "foreign.pkl").write_bytes(pickle.dumps(foreign))
    with pytest.raises(ValueError, match="got ReplayBuffer"):
        model.load_replay_buffer(tmp_path / "foreign.pkl")
    assert_draws_by_reward(model)
    model.replay_buffer = foreign
    with pytest.raises(ValueError, match="got ReplayBuffer"):
        model.learn(4)


def test_a_checkpoint_without_a_note_loads_where_its_path_holds_other_things(path, tmp_path):
    dqn = extra("stable_baselines3").DQN
    model = made(path, kind=dqn).learn(4)
    model.save(tmp_path / "model", exclude=["_diskreplay"])
    model.replay_buffer.close()
    shutil.rmtree(path)
    path.write_text("mine")
    assert (weights_of(dqn.load(tmp_path / "model")) == weights_of(model)).all()


def test_hindsight_without_goals_or_their_rewards_is_refused_when_it_is_built():
    sb3, ours = extra("stable_baselines3"), extra("diskreplay.integrations.sb3")
    options = {"kind": sb3.DQN, "replay_buffer_class": ours.DiskHerReplayBuffer}
    with pytest.raises(ValueError, match="achieved_goal"):
        made(**options)
    env = Counter()
    goals = dict.fromkeys(["achieved_goal", "desired_goal"], env.observation_space)
    env.observation_space = gymnasium.spaces.Dict(goals)
    with pytest.raises(ValueError, match="compute_reward"):
        made(None, env, policy="MultiInputPolicy", **options)
