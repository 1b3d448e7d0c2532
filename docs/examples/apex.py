"""Ape-X on CartPole: two collectors, two shards, and a learner that sends priorities back.

python apex.py FOLDER [UPDATES]

Run it again, and the shards go on with their steps and priorities.
"""

import os
import sys

import gymnasium
import numpy as np
import ray

from diskreplay.rllib import ReplayActor

GAMMA, POLICY = 0.95, "default_policy"
# Q is linear in fixed random features of the observation.
_RANDOM = np.random.default_rng(0)
_WAVES = _RANDOM.normal(size=(4, 256)) / np.array([[4], [2], [0.15], [1.5]])
_PHASES = _RANDOM.uniform(0, 2 * np.pi, 256)


def features(obs):
    return np.cos(obs @ _WAVES + _PHASES) / 11


def td_errors(q, batch):
    goal = batch["rewards"] + GAMMA * ~batch["dones"] * (features(batch["new_obs"]) @ q).max(1)
    return goal - (features(batch["obs"]) @ q)[np.arange(len(goal)), batch["actions"]]


@ray.remote(num_cpus=0)
class Collector:
    def __init__(self, seed, epsilon):
        self.env, self.epsilon = gymnasium.make("CartPole-v1"), epsilon
        self.random = np.random.default_rng(seed)

    def play(self, q, shard):
        """One episode, with its TD errors as first priorities. Returns its length."""
        (obs, _), rows, is_over = self.env.reset(seed=int(self.random.integers(2**31))), [], False
        while not is_over:
            explores = self.random.random() < self.epsilon
            action = self.random.integers(2) if explores else (features(obs) @ q).argmax()
            new_obs, reward, done, truncated, _ = self.env.step(action)
            rows.append((obs, action, reward, new_obs, done))
            obs, is_over = new_obs, done or truncated
        names = "obs", "actions", "rewards", "new_obs", "dones"
        batch = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
        ray.get(shard.add_batch.remote(batch | {"weights": abs(td_errors(q, batch)) + 1e-6}))
        return len(rows)


def main(folder, updates=1500):
    ray.init(include_dashboard=False)
    shards = [
        ReplayActor.remote(2, 500, 200_000, 128, path=os.path.abspath(f"{folder}/shard-{number}"))
        for number in range(2)
    ]
    collectors = [Collector.remote(0, epsilon=0.02), Collector.remote(1, epsilon=0.4)]
    q, lengths, done = np.zeros((256, 2)), [], 0
    while done < updates:
        order = shards if len(lengths) % 2 else shards[::-1]
        episodes = [each.play.remote(q, to) for each, to in zip(collectors, order, strict=True)]
        for shard in shards * 10:
            if (drawn := ray.get(shard.replay.remote())) is None:
                break
            batch = drawn[POLICY]
            errors = td_errors(q, batch)
            chosen = np.eye(2)[batch["actions"]] * (batch["weights"] * errors)[:, None]
            q = q + features(batch["obs"]).T @ chosen / batch["weights"].sum()
            shard.update_priorities.remote({POLICY: (batch["batch_indexes"], errors)})
            done += 1
        lengths.append(ray.get(episodes)[0])
    stats = ray.get([shard.stats.remote() for shard in shards])
    ray.get([shard.close.remote() for shard in shards])
    steps = [each[f"policy_{POLICY}"]["num_entries"] for each in stats]
    print(f"the shards hold {steps} steps; mean return {np.mean(lengths[-20:]):.0f}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
