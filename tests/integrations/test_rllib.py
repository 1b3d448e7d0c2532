"""Against the real algorithms of RLlib's new API stack."""

import copy
import json
import os
import pickle
import shutil
import signal
import time
from collections import Counter

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.diagnostics import check_memory_leaks
from tests import cli
from tests.helpers import ROOT, extra, files, start_python
from tests.integrations.test_ray import ray  # noqa: F401
from tests.integrations.test_sb3 import recorded
from tests.test_docs import program

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.xdist_group("rllib"),
    pytest.mark.usefixtures("ray"),
    pytest.mark.filterwarnings("ignore"),
]

NAME = "diskreplay.integrations.rllib.DiskEpisodeReplayBuffer"
SMALL = {"fcnet_hiddens": [16], "head_fcnet_hiddens": [16]}


def ours():
    return extra("diskreplay.integrations.rllib")


def config_of(name, env="CartPole-v1"):
    config = extra("ray.rllib.algorithms.registry").ALGORITHMS[name]()[1].environment(env)
    config.reporting(min_sample_timesteps_per_iteration=40, min_time_s_per_iteration=0)
    return config.env_runners(num_env_runners=0).rl_module(model_config=SMALL).debugging(seed=0)


def dqn(path, buffer_options=(), **options):
    buffer = {"type": NAME, "path": str(path), "capacity": 100} | dict(buffer_options)
    options = {"num_steps_sampled_before_learning_starts": 20} | options
    return config_of("DQN").training(replay_buffer_config=buffer, **options)


def fragments(seed, lengths=(9, 1, 14, 6, 11)):
    """Three episodes run at once. An observation tells its episode and timestep."""
    kind = extra("ray.rllib.env.single_agent_episode").SingleAgentEpisode
    random, waiting, running = np.random.default_rng(seed), list(enumerate(lengths)), []

    def obs(number, t):
        return {"place": np.float32([number, t]), "pair": (np.int64(t), np.float32([number]))}

    while waiting or running:
        while waiting and len(running) < 3:
            running.append([*waiting.pop(0), kind()])
            running[-1][2].add_env_reset(obs(running[-1][0], 0))
        number, length, episode = entry = running[random.integers(len(running))]
        for t in range(episode.t, min(episode.t + random.integers(4), length)):
            flags = {("truncated", "terminated")[number % 2]: t + 1 == length}
            outputs = {"state_out": {"h": np.float32([number, t])}}
            episode.add_env_step(
                obs(number, t + 1), t, t + 1.0, **flags, extra_model_outputs=outputs
            )
        if episode.is_done:
            running.remove(entry)
        else:
            entry[2] = episode.cut(1)
        if episode.t:
            yield episode.to_numpy() if len(episode) and seed % 2 else episode


def filled(seed=1, **options):
    buffer = ours().DiskEpisodeReplayBuffer(**options)
    for fragment in fragments(seed):
        buffer.add(fragment)
    return buffer


def told(episode):
    """All that a learner's connectors read."""
    whole = {"indices": slice(-episode.observations.lookback, None), "neg_index_as_lookback": True}
    episode = episode if episode.is_numpy else episode.to_numpy()
    states = episode.extra_model_outputs.get("state_out")
    return json.dumps(
        [
            episode.get_observations(**whole),
            episode.get_actions(**whole),
            episode.get_rewards(**whole),
            states and states.get(**whole),
            episode.get_extra_model_outputs("n_step").astype(int),
            [episode.is_terminated, episode.is_truncated, episode.t_started, len(episode)],
        ],
        default=lambda array: array.tolist(),
        sort_keys=True,
    )


def places(episodes):
    return [tuple(each.get_observations(0)["place"].astype(int).tolist()) for each in episodes]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("PrioritizedEpisodeReplayBuffer", {"n_step": 1, "include_extra_model_outputs": True}),
        ("PrioritizedEpisodeReplayBuffer", {"n_step": (1, 4), "gamma": 0.5}),
        ("EpisodeReplayBuffer", {"n_step": 1, "batch_length_T": 4, "lookback": 1}),
        (
            "EpisodeReplayBuffer",
            {"n_step": 1, "batch_length_T": 4, "lookback": 1, "min_batch_length_T": 2},
        ),
    ],
)
def test_it_can_draw_just_what_rllibs_own_buffers_can(kind, options, seed):
    buffer, own = filled(seed), getattr(extra("ray.rllib.utils.replay_buffers"), kind)()
    whole = {}
    for each in filter(len, fragments(0)):
        whole[each.id_].concat_episode(each) if each.id_ in whole else whole.update(
            {each.id_: each}
        )
    own.add(list(whole.values()))
    found, expected = (
        set(map(told, each.sample(3000, sample_episodes=True, **options))) for each in (buffer, own)
    )
    assert found == expected
    assert (len(buffer), buffer.get_num_episodes()) == (41, 5)


def test_a_transition_near_the_end_is_shorter_and_says_so():
    drawn = filled().sample(2000, n_step=3, gamma=0.5)
    last = drawn[places(drawn).index((3, 4))]
    assert (last.get_rewards(0), last.get_extra_model_outputs("n_step", 0)) == (5 + 6 / 2, 2)
    assert last.is_terminated


def test_priorities_are_for_the_last_sample():
    buffer = filled(alpha=1)
    drawn = places(buffer.sample(2000))
    buffer.update_priorities([40.0 if place == (2, 3) else 1.0 for place in drawn])
    with pytest.raises(ValueError, match="last sample"):
        buffer.update_priorities([1.0] * 2000)
    episodes = buffer.sample(2000, beta=1)
    assert Counter(places(episodes))[2, 3] == pytest.approx(1000, abs=100)
    weights = [each.get_extra_model_outputs("weights", 0) for each in episodes]
    assert weights == pytest.approx([1 / 40 if p == (2, 3) else 1 for p in places(episodes)], 1e-4)


def test_a_sequences_priority_leaves_out_padding_and_burn_in():
    buffer, options = filled(alpha=1), {"batch_length_T": 4, "lookback": 1, "min_batch_length_T": 1}
    episodes = buffer.sample(3000, **options)
    errors = np.full((len(episodes), 4), 1e6)
    for row, episode in zip(errors, episodes, strict=True):
        row[1 : len(episode)] = 1
    buffer.update_priorities(errors)
    weights = [each.get_extra_model_outputs("weights") for each in buffer.sample(300, **options)]
    assert np.concatenate(weights) == pytest.approx(1)


def test_no_sequence_begins_where_its_state_is_lost():
    buffer, late = filled(capacity=20), list(fragments(1, [12]))[2:]
    for _ in range(2):
        for episode in buffer.sample(500, batch_length_T=3, lookback=1):
            number, t = places([episode])[0]
            assert episode.t_started == t
            if t:
                state = episode.get_extra_model_outputs("state_out", -1, neg_index_as_lookback=True)
                assert state["h"].tolist() == [number, t - 1]
        buffer.add(copy.deepcopy(late))


@pytest.mark.parametrize("is_temporary", [False, True])
def test_a_state_takes_steps_and_priorities_back(path, is_temporary):
    options = {"path": None if is_temporary else path, "alpha": 1}
    buffer = filled(**options)
    buffer.update_priorities([float(place == (2, 3)) for place in places(buffer.sample(2000))])
    state = buffer.get_state()
    for saved, other in (
        (state, buffer),
        (pickle.loads(pickle.dumps(state)), type(buffer)(**options)),
    ):
        buffer.add(list(fragments(0, [30])))
        other.set_state(saved)
        assert (len(other), other.get_added_timesteps()) == (41, 41)
        assert set(places(other.sample(50))) == {(2, 3)}


def test_a_state_changes_no_store_until_an_add_which_can_be_undone(path):
    np.random.seed(0)  # Seeds the buffers. With `eps`, a priority of 0 is drawn now and then.
    buffer = filled(path=path, alpha=1)
    buffer.update_priorities([float(place == (2, 3)) for place in places(buffer.sample(2000))])
    state = pickle.loads(pickle.dumps(buffer.get_state()))
    buffer.add(list(fragments(0, [30])))
    buffer.close()
    before, other = files(path), type(buffer)(path=path, alpha=1)
    assert len(other.sample(5)) == 5
    other.set_state(state)
    drawn = places(other.sample(50))
    other.update_priorities([9.0] * 50)
    assert (len(other), set(drawn), files(path)) == (41, {(2, 3)}, before)
    other.add(list(fragments(0, [1])))
    assert set(places(other.sample(99))) == {(2, 3), (0, 0)}
    other.close()
    assert (len(dr.open(path)), len(dr.open(path, version="before-restore"))) == (42, 71)
    assert set(places(type(buffer)(path=path, alpha=1).sample(99))) == {(2, 3), (0, 0)}


def test_a_resumed_buffer_gets_its_capacity_unless_that_would_evict(path):
    filled(path=path, capacity=50).close()
    with pytest.raises(dr.CapacityError, match="holds 41 steps"):
        filled(path=path, capacity=9, resume=True)
    assert len(filled(path=path, capacity=70, resume=True)) == 70


def test_sac_draws_recorded_actions_in_its_own_scale(store, path):
    recorded(store, "Pendulum-v1", [np.float32([2])] * 3).close()
    store.resize(99)

    def on_disk(algorithm, **_):
        algorithm.local_replay_buffer = ours().DiskEpisodeReplayBuffer(99, path=path)

    config = config_of("SAC", "Pendulum-v1").callbacks(on_algorithm_init=on_disk)
    algorithm = config.training(replay_buffer_config={"capacity": 1}).build_algo()
    buffer = algorithm.local_replay_buffer
    assert {each.get_actions(0).item() for each in buffer.sample(9)} == {1}
    buffer.add(episodes := algorithm.env_runner.sample(num_timesteps=1))
    action = episodes[0].get_actions(0).item()
    assert buffer.store.episode(buffer.store.episodes()["id"][-1])["actions"].item() == 2 * action
    assert {each.get_actions(0).item() for each in buffer.sample(99)} == {1, action}
    algorithm.stop()


def test_a_relative_path_is_found_again_or_refused(tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    monkeypatch.chdir(tmp_path / "first")
    algorithm = dqn("replay").build_algo()
    algorithm.train()
    saved = algorithm.save_to_path(tmp_path / "checkpoint")
    monkeypatch.chdir(tmp_path)
    again = type(algorithm).from_checkpoint(saved)
    again.train()
    assert len(again.local_replay_buffer) == 80
    rebuilt = dqn("replay").build_algo()
    rebuilt.restore_from_path(saved)
    assert len(rebuilt.local_replay_buffer) == 80
    again.local_replay_buffer.close()
    (tmp_path / "first").rename(tmp_path / "moved")
    rebuilt.restore_from_path(saved)
    with pytest.raises(dr.StoreNotFoundError, match="relative path 'replay'"):
        rebuilt.train()


def test_each_trial_of_a_sweep_has_its_own_steps_also_after_a_restore(path, tmp_path):
    tune, gymnasium = extra("ray.tune"), extra("gymnasium")
    (marks := tmp_path / "marks").mkdir()

    def marked_cartpole(options):
        """Each observation tells its trial."""
        space, mark = gymnasium.spaces.Box(-np.inf, np.inf, (5,)), options["mark"]
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformObservation(env, lambda o: np.float32([mark, *o]), space)

    def report(algorithm, result, **_):
        buffer, mark = algorithm.local_replay_buffer, algorithm.config.env_config["mark"]
        drawn = {each.get_observations(0)[0].item() for each in buffer.sample(300)}
        result |= {"drawn": sorted(drawn), "steps": len(buffer), "store": buffer.store.path}
        if algorithm.iteration == 2 and not (marks / str(mark)).exists():
            (marks / str(mark)).touch()
            # Steps that no iteration's end flushes, and then a pre-emption.
            buffer.add(algorithm.env_runner.sample(num_timesteps=7))
            os.kill(os.getpid(), signal.SIGTERM)

    tune.register_env("marked", marked_cartpole)
    config = dqn(path, {"capacity": 1000}).callbacks(on_train_result=report)
    config.environment("marked", env_config={"mark": tune.grid_search([1, 2])})
    run = tune.RunConfig(
        "sweep",
        str(tmp_path),
        stop={"training_iteration": 3},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        verbose=0,
    )
    assert len(tune.Tuner("DQN", param_space=config, run_config=run).fit().errors) == 2
    results = tune.Tuner.restore(str(tmp_path / "sweep"), "DQN", resume_errored=True).fit()
    assert not results.errors
    assert str(path) in [result.metrics["store"] for result in results]
    for result in results:
        mark = result.config["env_config"]["mark"]
        assert (result.metrics["drawn"], result.metrics["steps"]) == ([mark], 4 * 40 + 7)
        with dr.open(result.metrics["store"]) as store:
            assert len(store) == 4 * 40 + 7
        algorithm = config.algo_class.from_checkpoint(result.checkpoint.path)
        assert algorithm.local_replay_buffer.store.path == result.metrics["store"]
        algorithm.stop()
        algorithm = dqn(path).environment("marked", env_config={"mark": mark}).build_algo()
        algorithm.restore(result.checkpoint.path)
        assert algorithm.local_replay_buffer.store.path == result.metrics["store"]
        algorithm.stop()


def test_trials_that_are_functions_each_begin_with_a_copy_of_a_recording(store, path, tmp_path):
    recorded(store, "CartPole-v1", [0, 1, 0]).close()
    store.resize(100)
    tune, config = extra("ray.tune"), dqn(path)

    def train(options):
        algorithm = config.build_algo()
        for _ in range(options["iterations"]):
            algorithm.train()
        return {"steps": len(algorithm.local_replay_buffer)}

    space = {"iterations": tune.grid_search([1, 2])}
    run = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    results = tune.Tuner(train, param_space=space, run_config=run).fit()
    assert sorted(result.metrics["steps"] for result in results) == [43, 83]
    dr.gc(path, grace=0)
    assert (len(dr.open(path)), dr.verify(path)["ok"]) == (3, True)
    assert sorted(len(dr.open(each)) for each in (path / "trials").iterdir()) == [43, 83]


def test_dqn_trains_with_priorities_ranges_metrics_and_checkpoints(path, tmp_path):
    algorithm = dqn(path, n_step=(1, 4)).env_runners(num_envs_per_env_runner=2).build_algo()
    assert not path.exists()
    metrics = [algorithm.train()["replay_buffer"] for _ in range(4)][-1]
    assert (
        metrics["num_env_steps_added_lifetime"] == metrics["num_env_steps_evicted_lifetime"] + 100
    )
    assert 1 < metrics["actual_n_step"] < 3
    buffer = algorithm.local_replay_buffer
    assert buffer.get_num_episodes() == len(buffer.store.episodes()["id"]) < 15
    assert len({each.get_extra_model_outputs("weights", 0) for each in buffer.sample(99)}) > 9
    saved = algorithm.save_to_path(tmp_path / "checkpoint")
    algorithm.stop()
    again = type(algorithm).from_checkpoint(saved)
    assert len(again.local_replay_buffer) == 100
    assert again.train()["training_iteration"] == 5
    again.local_replay_buffer.close()
    shutil.rmtree(path)
    with pytest.raises(dr.StoreNotFoundError, match="has taken steps before"):
        again.train()
    again.stop()


def test_a_killed_run_resumes_with_its_steps_and_priorities(path):
    code = """
        from tests.integrations.test_rllib import dqn
        algorithm = dqn(sys.argv[1]).build_algo()
        for _ in range(3):
            algorithm.train()
        print("stored", flush=True)
        while True:
            algorithm.train()
    """
    with start_python(code, path) as process:
        assert "stored\n" in process.stdout
        process.kill()
    with pytest.raises(dr.errors.OtherRunError, match="resume=True"):
        dqn(path).build_algo().train()
    algorithm = dqn(path, {"resume": True}).build_algo()
    episodes = algorithm.local_replay_buffer.sample(300)
    assert len(algorithm.local_replay_buffer) == 100
    assert len({each.get_extra_model_outputs("weights", 0) for each in episodes}) > 9
    assert np.isfinite(algorithm.train()["learners"]["default_policy"]["total_loss"])
    algorithm.stop()


def test_a_callback_may_look_and_a_checkpoint_resumes_only_its_own_steps(path, tmp_path):
    def look(algorithm, **_):
        buffer = ours().DiskEpisodeReplayBuffer()
        buffer.set_state(algorithm.local_replay_buffer.get_state())
        buffer.sample(2)

    first = dqn(path).callbacks(on_train_result=look).build_algo()
    callbacks = list(first.callbacks)
    first.train()
    assert first.callbacks == callbacks
    checkpoint = first.save_to_path(tmp_path / "checkpoint")
    first.local_replay_buffer.close()
    moved = path.rename(tmp_path / "moved")
    (second := dqn(path).build_algo()).train()
    with pytest.raises(dr.errors.OtherRunError, match="resume=True"):
        type(first).from_checkpoint(checkpoint).train()
    (resumed := dqn(moved).build_algo()).restore_from_path(checkpoint)
    resumed.train()
    assert (len(resumed.local_replay_buffer), len(second.local_replay_buffer)) == (80, 40)


def test_a_checkpoint_without_a_note_needs_its_store_or_a_table_made_for_it(path, tmp_path):
    first = dqn(tmp_path / "unused").build_algo()
    first.train()
    state = first.get_state()
    del state["diskreplay"]  # As versions 1.0 and 1.1 wrote it.
    first.stop()

    def restored(path):
        (algorithm := dqn(path).build_algo()).set_state(copy.deepcopy(state))
        return algorithm

    algorithm = restored(path)
    with pytest.raises(dr.StoreNotFoundError, match="has taken steps before") as raised:
        algorithm.train()
    assert not path.exists()
    assert f"diskreplay.open({str(path)!r}, 'a', capacity=100).close()" in str(raised.value)
    dr.open(path, "a", capacity=100).close()
    algorithm.train()
    assert 0 < len(algorithm.local_replay_buffer) <= 80
    algorithm.stop()
    with dr.open(tmp_path / "earlier", "a", capacity=100) as store:  # It has no run either.
        store.update_attrs({"actions_normalized": True})
        for episode in map(dr.open(path).episode, dr.open(path).episodes()["id"]):
            store.add_episode(episode)
        count = len(store)
    algorithm = restored(tmp_path / "earlier")
    assert len(algorithm.local_replay_buffer) == count
    algorithm.train()
    assert len(algorithm.local_replay_buffer) > count
    algorithm.stop()


def test_a_config_that_went_through_a_dict_as_in_tune_works(path):
    config = dqn(path)
    algorithm = config.algo_class(config.to_dict())
    algorithm.train()
    assert len(dr.open(path)) == 40
    algorithm.stop()


def test_priorities_with_several_learners_are_refused(path):
    with pytest.raises(ValueError, match="Set alpha to 0"):
        dqn(path).learners(num_learners=2).build_algo()


def multi_agent(config):
    examples = extra("ray.rllib.examples.envs.classes.multi_agent")
    config.environment(examples.MultiAgentCartPole, env_config={"num_agents": 2})
    return config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p")


def recurrent(config):
    return config.rl_module(model_config=SMALL | {"use_lstm": True}).training(n_step=3)


@pytest.mark.parametrize("is_swapped_in", [False, True])
@pytest.mark.parametrize(("change", "cause"), [(multi_agent, "one agent"), (recurrent, "n_step=1")])
def test_an_unsupported_set_up_is_refused_when_it_is_built(path, change, cause, is_swapped_in):
    def on_disk(algorithm, **_):
        algorithm.local_replay_buffer = ours().DiskEpisodeReplayBuffer(path=path)

    config = config_of("DQN").callbacks(on_algorithm_init=on_disk) if is_swapped_in else dqn(path)
    with pytest.raises(dr.errors.UsageError, match=cause):
        change(config).build_algo()
    assert not path.exists()


def test_the_old_api_stack_is_refused(path):
    config = dqn(path).api_stack(False, False)
    with pytest.raises(ValueError, match="API stack"):
        config.build_algo()


def test_states_are_not_dropped_by_a_table_that_was_recorded_without(store, path):
    store.add_episode({"obs": [0, 1], "actions": [0]})
    store.resize(99)
    with pytest.raises(dr.SchemaError, match="without a module's states"):
        filled(path=path, capacity=99)


def test_dqn_trains_a_recurrent_module(path):
    model = SMALL | {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 6}
    algorithm = dqn(path, burn_in_len=2).rl_module(model_config=model).build_algo()
    results = [algorithm.train() for _ in range(3)]
    assert np.isfinite(results[-1]["learners"]["default_policy"]["total_loss"])
    assert algorithm.local_replay_buffer.store.schema["model_outputs"]["state_out"]["h"].shape == (
        1,
        8,
    )
    algorithm.stop()


def test_the_manuals_dqn_sac_and_bc_train(tmp_path):
    code = program(ROOT / "docs/rllib.md") + (
        "\nwhile 'learners' not in sac.train(): pass"
        "\ndrawn = sac.local_replay_buffer.sample(999)"
        "\nprint(len({each.get_extra_model_outputs('weights', 0) for each in drawn}))"
    )
    with start_python(code, cwd=tmp_path) as process:
        assert int(process.communicate()[0].split()[-1]) > 9


def offline(name, store, action_space, **options):
    spaces = extra("gymnasium.spaces")
    config = config_of(name, None).training(lr=0.02, train_batch_size_per_learner=64)
    config.environment(observation_space=spaces.Box(-1, 1, (2,)), action_space=action_space)
    config.reporting(min_sample_timesteps_per_iteration=0)
    kind = ours().DiskOfflineData
    return config.offline_data(input_=store.path, offline_data_class=kind, **options)


def outputs_of(algorithm, obs):
    module = algorithm.learner_group._learner.module["default_policy"]
    found = module.forward_inference({"obs": extra("torch").tensor(obs)})
    return found["action_dist_inputs"].detach().numpy()


@pytest.mark.parametrize("updates", [1, 20])
def test_bc_learns_the_chosen_episodes_actions_in_rllibs_scale(store, updates):
    obs = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    for action in (3.0, -9.0):
        store.add_episode({"obs": obs, "actions": action + obs[:, 0] / 10})
    store.flush()
    options = {"dataset_num_iters_per_learner": updates}
    options["input_read_method_kwargs"] = {"episodes": [0], "cache": "10MB"}
    config = offline("BC", store, extra("gymnasium.spaces").Box(0, 4, (1,)), **options)
    # At a higher rate, the mean can jump away late in training.
    algorithm = config.training(lr=0.002).build_algo()
    while (
        algorithm.train()["learners"]["default_policy"]["num_module_steps_trained_lifetime"] < 6400
    ):
        pass
    assert outputs_of(algorithm, [[0.0, 0.0]])[0, 0] == pytest.approx(0.5, abs=0.15)
    algorithm.stop()


def bandit(store):
    """Both actions are as frequent, and only action 1 is rewarded."""
    for action in [0, 1] * 20:
        steps = {"actions": [[action]], "rewards": [float(action)], "terminateds": [True]}
        store.add_episode({"obs": np.zeros((2, 2))} | steps)
    store.flush()
    return store, extra("gymnasium.spaces").Discrete(2)


def test_marwil_prefers_what_was_rewarded(store):
    config = offline("MARWIL", *bandit(store), dataset_num_iters_per_learner=100)
    algorithm = config.training(moving_average_sqd_adv_norm_start=0.25).build_algo()
    algorithm.train()
    assert np.diff(outputs_of(algorithm, [[0.0, 0.0]])).item() > 1
    algorithm.stop()


@pytest.mark.parametrize("change", ["remote", "recurrent"])
def test_other_learners_train_offline(store, change):
    config = offline("MARWIL", *bandit(store), dataset_num_iters_per_learner=2)
    if change == "remote":
        config.learners(num_learners=1)
    else:
        config.rl_module(model_config={"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3})
    algorithm = config.build_algo()
    assert np.isfinite(algorithm.train()["learners"]["default_policy"]["total_loss"])
    algorithm.stop()


@pytest.mark.parametrize("count", [1, 2])
def test_offline_batches_have_no_axis_for_the_evaluations_environments(store, count):
    store.add_episode({"obs": np.zeros((9, 4)), "actions": [0] * 8, "rewards": [1] * 8})
    store.flush()
    config = config_of("MARWIL").env_runners(num_envs_per_env_runner=count)
    config.evaluation(evaluation_interval=1, evaluation_duration=1)
    options = {"offline_data_class": ours().DiskOfflineData, "dataset_num_iters_per_learner": 1}
    algorithm = config.offline_data(input_=store.path, **options).build_algo()
    batch = algorithm.offline_data.sample(5)["default_policy"]
    assert [batch[name].shape[1:] for name in ("obs", "actions", "advantages")] == [(4,), (), ()]
    algorithm.stop()


def test_data_that_does_not_fit_the_spaces_is_refused(store):
    space = extra("gymnasium.spaces").Box(0, 1, (3,))
    algorithm = offline("BC", bandit(store)[0], space, dataset_num_iters_per_learner=1).build_algo()
    with pytest.raises(dr.SchemaError, match=r"'actions' has int64 of shape \(1,\)"):
        algorithm.train()
    algorithm.stop()


def test_marwil_refuses_a_table_without_rewards(store):
    store.add_episode({"obs": np.zeros((3, 2)), "actions": [0, 1], "reward": [1, 1]})
    store.flush()
    space = extra("gymnasium.spaces").Discrete(2)
    algorithm = offline("MARWIL", store, space, dataset_num_iters_per_learner=1).build_algo()
    with pytest.raises(dr.SchemaError, match="needs the column 'rewards'"):
        algorithm.train()
    algorithm.stop()


def test_a_leak_in_an_offline_algorithm_is_found(store):
    algorithm, kept = (
        offline("BC", *bandit(store), dataset_num_iters_per_learner=1).build_algo(),
        [],
    )
    module = algorithm.learner_group._learner.module["default_policy"]
    next(module.children()).register_forward_hook(lambda *_: kept.append(bytes(50_000)))
    found = check_memory_leaks(algorithm, repeats=6, max_num_trials=1, warmup=3)
    assert 50_000 in [round(suspect.slope, -3) for suspect in found["policy"]]
    algorithm.stop()


def test_a_leak_in_an_algorithms_module_is_found_and_training_goes_on(path):
    algorithm, kept = dqn(path).build_algo(), []
    module = algorithm.env_runner.module
    module.encoder.register_forward_hook(lambda *_: kept.append(bytes(5000)))
    found = check_memory_leaks(algorithm, ["env", "model", "buffer"], 12, warmup=20)
    assert list(found) == ["model"]
    assert found["model"][0].slope == pytest.approx(5000, rel=0.05)
    algorithm.train()
    assert len(algorithm.local_replay_buffer) == 32 + 40
    algorithm.stop()


@pytest.mark.parametrize(("name", "part"), [("dqn", "rollout_worker"), ("ppo", "policy")])
def test_experiment_files_name_rllibs_algorithms(name, part):
    file = ROOT / f"docs/examples/leaks/{name}.yaml"
    assert "PASSED" in cli.run("leaks", "--yaml-dir", file, "--repeats=6", "--to-check", part)


def best_return_and_seconds(kind, seed):
    extra("torch").set_num_threads(1)
    buffer = {"type": kind, "capacity": 50_000, "alpha": 0.6, "beta": 0.4}
    config = config_of("DQN").debugging(seed=seed)
    config.training(replay_buffer_config=buffer, n_step=(2, 5), lr=5e-4)
    config.training(epsilon=[(0, 1.0), (10_000, 0.02)], train_batch_size_per_learner=32)
    config.rl_module(model_config={"fcnet_hiddens": [256], "head_fcnet_hiddens": [256]})
    algorithm = config.reporting(min_sample_timesteps_per_iteration=1000).build_algo()
    start = time.perf_counter()
    returns = [algorithm.train()["env_runners"]["episode_return_mean"] for _ in range(30)]
    return [float(max(returns)), time.perf_counter() - start]


@pytest.mark.soak
def test_dqn_learns_cartpole_as_well_as_with_its_own_buffer():
    code = """
        from tests.integrations.test_rllib import best_return_and_seconds
        print([best_return_and_seconds(sys.argv[1], seed) for seed in range(3)])
    """
    runs = [start_python(code, kind) for kind in (NAME, "PrioritizedEpisodeReplayBuffer")]
    disk, own = (np.array(json.loads(run.communicate()[0].splitlines()[-1])) for run in runs)
    print(disk.round().tolist(), own.round().tolist())
    assert disk[:, 0].mean() >= 0.85 * own[:, 0].mean() > 100
