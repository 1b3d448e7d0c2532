"""Prioritized 3-step DQN on CartPole. Kill it at any time: run again, it goes on.

python dqn.py FOLDER [STEPS] [SEED]
"""

import copy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import diskreplay as dr
from diskreplay.integrations.gymnasium import Recorder

ROUND = 250


def greedy(q, obs):
    return int(q(torch.as_tensor(obs)).argmax())


def learn(q, target, optimizer, sampler, beta):
    batch = {
        name: torch.from_numpy(array) for name, array in sampler.sample(128, beta=beta).items()
    }
    with torch.no_grad():
        best = q(batch["next_obs"]).argmax(1, keepdim=True)
        goal = (
            batch["rewards"] + batch["discounts"] * target(batch["next_obs"]).gather(1, best)[:, 0]
        )
    value = q(batch["obs"]).gather(1, batch["actions"][:, None])[:, 0]
    optimizer.zero_grad()
    (batch["weights"] * nn.functional.huber_loss(value, goal, reduction="none")).mean().backward()
    optimizer.step()
    sampler.update_priorities(batch["ids"], (value - goal).abs())


def mean_return(q, episodes=20):
    env, total = gymnasium.make("CartPole-v1"), 0.0
    for seed in range(episodes):
        obs, over = env.reset(seed=1000 + seed)[0], False
        while not over:
            obs, reward, terminated, truncated, _ = env.step(greedy(q, obs))
            total, over = total + reward, terminated or truncated
    return total / episodes


def main(folder, steps=30_000, seed=0):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    q = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    optimizer, checkpoint = torch.optim.Adam(q.parameters(), fused=True), folder / "model.pt"
    if checkpoint.exists():
        for part, state in zip((q, optimizer), torch.load(checkpoint), strict=True):
            part.load_state_dict(state)
    with dr.open(folder / "replay", "a", capacity=100_000) as store:
        print(f"starting with {len(store)} steps", flush=True)
        sampler = dr.Sampler(store, dr.Transitions(n_step=3), dr.Prioritized(name="dqn"), seed=seed)
        env = Recorder(gymnasium.make("CartPole-v1"), store, infos=False)
        random = np.random.default_rng([seed, len(store)])
        obs, _ = env.reset(seed=int(random.integers(2**31)))
        while (progress := len(store) / steps) < 1:
            for _ in range(ROUND):
                explores = random.random() < max(1 - 5 * progress, 0.05)
                obs, _, terminated, truncated, _ = env.step(
                    random.integers(2) if explores else greedy(q, obs)
                )
                obs = env.reset()[0] if terminated or truncated else obs
            optimizer.param_groups[0]["lr"], target = 2e-3 * (1 - progress), copy.deepcopy(q)
            for _ in range(ROUND // 2):
                learn(q, target, optimizer, sampler, beta=0.4 + 0.6 * progress)
            store.flush()
            torch.save((q.state_dict(), optimizer.state_dict()), folder / "model.new")
            (folder / "model.new").replace(checkpoint)
            print(f"saved at {len(store)} steps", flush=True)
    print(f"mean return {mean_return(q):.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
