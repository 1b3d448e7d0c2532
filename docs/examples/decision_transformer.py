"""A small Decision Transformer, trained offline on CartPole episodes of mixed quality.

python decision_transformer.py FOLDER [UPDATES] [SEED]
"""

import itertools
import sys

import gymnasium
import numpy as np
import torch
from torch import nn

import diskreplay as dr
from diskreplay.integrations.gymnasium import Recorder
from diskreplay.offline import column_stats

CONTEXT, WIDTH, BEST_RETURN = 8, 32, 500


class DecisionTransformer(nn.Module):
    """A token has a step's return-to-go and observation, and the action before it."""

    def __init__(self, stats):
        super().__init__()
        self.mean, self.std = torch.tensor(stats.mean).float(), torch.tensor(stats.std).float()
        self.embed, self.head = nn.Linear(6, WIDTH), nn.Linear(WIDTH, 2)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0, batch_first=True)

    def forward(self, obs, actions, returns, mask):
        before = ((2 * actions - 1) * mask).roll(1, 1) * (torch.arange(CONTEXT) > 0)
        extra = torch.stack([before, returns / BEST_RETURN], -1)
        tokens = torch.cat([(obs - self.mean) / self.std, extra], -1) * mask[..., None]
        causal = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.layer(self.embed(tokens) + self.places, causal))


def record(store, episodes, random):
    env = Recorder(gymnasium.make("CartPole-v1"), store, infos=False)
    for _ in range(episodes):
        obs, noise, over = (
            env.reset(seed=int(random.integers(2**31)))[0],
            random.uniform(0.2, 1),
            False,
        )
        while not over:
            action = (
                random.integers(2)
                if random.random() < noise
                else int(obs @ [0.02, 0.1, 1, 0.3] > 0)
            )
            obs, _, terminated, truncated, _ = env.step(action)
            over = terminated or truncated


@torch.no_grad()
def play(model, seed):
    env = gymnasium.make("CartPole-v1")
    obs, total, over = env.reset(seed=seed)[0], 0.0, False
    window = [torch.zeros(1, CONTEXT, 4), *torch.zeros(3, 1, CONTEXT)]
    while not over:
        window = [each.roll(-1, 1) for each in window]
        for each, value in zip(window, (obs, 0, BEST_RETURN - total, 1), strict=True):
            each[0, -1] = torch.as_tensor(value)
        window[1][0, -1] = action = int(model(*window)[0, -1].argmax())
        obs, reward, terminated, truncated, _ = env.step(action)
        total, over = total + reward, terminated or truncated
    return total


def main(folder, updates=1000, seed=0):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    with dr.open(folder, "a") as store:
        record(store, max(updates // 5, 5), np.random.default_rng(seed))
    with dr.open(folder) as store:
        model = DecisionTransformer(column_stats(store, ["obs"], quantiles=[])["obs"])
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        sampler = dr.Sampler(store, dr.Windows(CONTEXT, returns_to_go=True), seed=seed)
        for batch in itertools.islice(sampler.batches(64), updates):
            obs, actions, returns, mask = (
                torch.from_numpy(batch[name])
                for name in ("obs", "actions", "returns_to_go", "mask")
            )
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model(obs, actions, returns, mask)[mask], actions[mask]
            ).backward()
            optimizer.step()
        print(f"dataset's mean return {store.episodes()['return'].mean():.1f}")
    print(f"mean return {np.mean([play(model, seed) for seed in range(10)]):.1f}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
