"""Stable-Baselines3's SAC on Pendulum. With the FOLDER "ram", it uses its own buffer instead.

python sac.py FOLDER [STEPS] [SEED]
"""

import sys
import time

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy

from diskreplay.integrations.sb3 import DiskReplayBuffer


def main(folder, steps=5000, seed=0):
    torch.set_num_threads(1)
    on_disk = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": {"path": folder}}
    options = {"learning_rate": 2e-3, "gamma": 0.98}
    model = SAC(
        "MlpPolicy", "Pendulum-v1", seed=seed, **options, **({} if folder == "ram" else on_disk)
    )
    started = time.perf_counter()
    model.learn(steps)
    seconds = time.perf_counter() - started
    model.get_env().seed(1000)
    print(f"{seconds:.1f} s, mean return {evaluate_policy(model, model.get_env(), 20)[0]:.1f}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
