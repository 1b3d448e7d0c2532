"""`PrioritizedDQN` learns CartPole, beside SB3's DQN. `pytest -s` shows the returns and times."""

import time

import numpy as np
import pytest

from bench.training import ZOO_CARTPOLE
from tests.helpers import extra

STEPS, STEPS_PER_EVALUATION, EPISODES = 50_000, 2_500, 20
SOLVED = 475  # Gymnasium's threshold for CartPole-v1.


def trained(kind, seed, **options):
    """The greedy policy's mean return at each evaluation, and the training's wall and CPU time."""
    model = kind("MlpPolicy", "CartPole-v1", seed=seed, **ZOO_CARTPOLE, **options)
    envs = extra("stable_baselines3.common.env_util").make_vec_env("CartPole-v1", EPISODES, 1000)
    evaluate = extra("stable_baselines3.common.evaluation").evaluate_policy
    returns, evaluating = [], []

    def clocks():
        return np.array([time.perf_counter(), time.process_time()])

    def callback(*_):
        if model.num_timesteps % STEPS_PER_EVALUATION == 0:
            started = clocks()
            returns.append(evaluate(model, envs, EPISODES)[0])
            evaluating.append(clocks() - started)
        return True

    started = clocks()
    model.learn(STEPS, callback)
    return returns, clocks() - started - sum(evaluating)


@pytest.mark.soak
@pytest.mark.filterwarnings("default")
def test_prioritized_dqn_learns_cartpole_at_least_as_well_as_dqn(tmp_path, request):
    """DQN finds and loses CartPole's solution as it trains, so a run counts by its best policy."""
    torch, ours = extra("torch"), extra("diskreplay.integrations.sb3").PrioritizedDQN
    threads, theirs = torch.get_num_threads(), extra("stable_baselines3").DQN
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    scores, seconds = {ours: [], theirs: []}, {ours: 0, theirs: 0}
    for seed in range(3):
        place = {"replay_buffer_kwargs": {"path": tmp_path / str(seed)}}
        for kind, options in ((ours, place), (theirs, {})):
            returns, taken = trained(kind, seed, **options)
            scores[kind].append(min(max(returns), SOLVED))
            seconds[kind] += taken
            print(
                f"{kind.__name__}, seed {seed}: best {max(returns):.0f}, mean "
                f"{np.mean(returns):.0f}, last {returns[-1]:.0f}, {taken[1]:.0f} s of CPU"
            )
    print("Ratios of wall and of CPU time:", (seconds[ours] / seconds[theirs]).round(2))
    assert np.mean(scores[ours]) >= np.mean(scores[theirs])
