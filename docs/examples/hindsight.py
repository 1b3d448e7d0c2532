"""DQN on bit flipping, with hindsight goals and without. A reward comes only at the goal.

python hindsight.py FOLDER [ROUNDS] [SEED]
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import diskreplay as dr

BITS = 20


def values(q, bits, goals):
    return q(torch.from_numpy(np.concatenate([bits, goals], axis=1)).float())


def play(q, random, episodes, exploring):
    """Each episode's bits after each flip, its flips, and its goal."""
    bits, goals = random.integers(2, size=(2, episodes, BITS), dtype=np.uint8)
    seen, flips = [bits], []
    for _ in range(BITS):
        best = values(q, seen[-1], goals).argmax(1).numpy()
        explores = random.random(episodes) < exploring
        flips.append(np.where(explores, random.integers(BITS, size=episodes), best))
        seen.append(seen[-1] ^ np.eye(BITS, dtype=np.uint8)[flips[-1]])
    return np.stack(seen, 1), np.stack(flips, 1), goals


def learn(q, target, optimizer, batch, hindsight):
    # The first rows pretend that what was reached later had been the goal all along.
    goals, count = batch["meta"]["goal"], int(hindsight * len(batch["ids"]))
    goals[:count] = batch["reached"][:count]
    goes_on = torch.from_numpy((batch["next_obs"] != goals).any(1))
    with torch.no_grad():
        later = values(target, batch["next_obs"], goals).amax(1).clamp(max=0)
        wanted = goes_on * (torch.from_numpy(batch["discounts"]) * later - 1)
    found = values(q, batch["obs"], goals).gather(1, torch.from_numpy(batch["actions"])[:, None])
    optimizer.zero_grad()
    nn.functional.mse_loss(found[:, 0], wanted).backward()
    optimizer.step()


def success_rate(folder, rounds, seed, hindsight):
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    q = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))
    optimizer = torch.optim.Adam(q.parameters(), fused=True)
    with dr.open(folder, "a") as store:
        view = dr.Transitions(gamma=0.98, goals={"reached": dr.Goals("obs")})
        sampler = dr.Sampler(store, view, extras=["meta/goal"], seed=seed)
        for _ in range(rounds):
            for bits, flips, goal in zip(*play(q, random, 16, exploring=0.2), strict=True):
                store.add_episode({"obs": bits, "actions": flips}, meta={"goal": goal})
            target = copy.deepcopy(q)
            for _ in range(40):
                learn(q, target, optimizer, sampler.sample(128), hindsight)
    bits, _, goals = play(q, random, 500, exploring=0)
    return (bits == goals[:, None]).all(2).any(1).mean()


def main(folder, rounds=400, seed=0):
    torch.set_num_threads(1)
    for name, hindsight in (("with", 0.8), ("without", 0)):
        print(f"{name} hindsight: {success_rate(folder / name, rounds, seed, hindsight):.0%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
