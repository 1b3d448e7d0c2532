"""Three collector processes feed one learner through a folder. They could be on other hosts.

python collectors.py FOLDER [STEPS]
"""

import multiprocessing
import sys

import gymnasium
import numpy as np

import diskreplay as dr
from diskreplay.integrations.gymnasium import VectorRecorder


def collect(folder, steps, seed):
    with dr.open(folder, "a", capacity=1_000_000, flush_every=0.5) as store:
        envs = VectorRecorder(gymnasium.make_vec("CartPole-v1", 8, "sync"), store, infos=False)
        envs.reset(seed=seed)
        envs.action_space.seed(seed)
        for _ in range(steps // 8):
            envs.step(envs.action_space.sample())


def features(obs):
    angle, speed = obs[:, 2], obs[:, 3]
    return np.stack([np.ones(len(obs)), 30 * angle**2, speed**2, 5 * angle * speed], axis=1)


def main(folder, steps=50_000):
    dr.open(folder, "a", capacity=1_000_000).close()
    context = multiprocessing.get_context("spawn")
    collectors = [context.Process(target=collect, args=(folder, steps, 100 * n)) for n in range(3)]
    for collector in collectors:
        collector.start()

    # The learner fits the random policy's value, on whatever has arrived so far.
    with dr.open(folder, follow=0.2) as store:
        sampler = dr.Sampler(store, dr.Transitions(n_step=5, gamma=0.95), dr.Prioritized())
        weights, updates = np.zeros(4), 0
        sampler.wait(256)
        while updates < 2000 or any(collector.is_alive() for collector in collectors):
            batch = sampler.sample(256)
            goal = batch["rewards"] + batch["discounts"] * (features(batch["next_obs"]) @ weights)
            errors = goal - features(batch["obs"]) @ weights
            weights += 0.05 * (batch["weights"] * errors) @ features(batch["obs"]) / 256
            sampler.update_priorities(batch["ids"], abs(errors))
            updates += 1
        store.refresh()
        print(f"{len(store)} steps from 3 collectors; an upright pole's value is {weights[0]:.1f}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
