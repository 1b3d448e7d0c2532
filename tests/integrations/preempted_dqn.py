"""Twenty runs of one DQN, each ended by SIGTERM, beside a process that loads their checkpoints.

All are forked from this process, which imports torch once. The buffers have default settings.
"""

import json
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN

import diskreplay as dr
from diskreplay.integrations.sb3 import DiskReplayBuffer
from tests.helpers import wait_until

RUNS = 20


def checkpoints(folder):
    """The names of the complete ones, which are the sizes of their buffers."""
    return sorted(int(file.stem) for file in folder.glob("*.done"))


def train(path, folder, is_learning):
    """Notes each observation whose add has returned, in a file that no buffering holds back."""
    env = gymnasium.make("CartPole-v1")
    if known := checkpoints(folder):
        model = DQN.load(folder / f"{known[-1]}.zip", env)
    else:
        options = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": {"path": path}}
        model = DQN("MlpPolicy", env, **options)
    added, buffer = os.open(folder / "added", os.O_WRONLY | os.O_APPEND), model.replay_buffer
    real_add = buffer.add

    def add(obs, *others):
        real_add(obs, *others)
        os.write(added, obs.tobytes())

    while True:
        with mock.patch.object(buffer, "add", add):
            model.learn(120, reset_num_timesteps=False)
        model.save(folder / f"{buffer.size()}.zip")
        model.save_replay_buffer(folder / f"{buffer.size()}.pkl")
        (folder / f"{buffer.size()}.done").touch()
        is_learning.touch()


def look(folder, is_over, looks):
    while not is_over.exists():
        if known := checkpoints(folder):
            size = random.choice(known)
            model = DQN.load(folder / f"{size}.zip")
            assert model.replay_buffer.size() >= size
            model.replay_buffer.sample(32)
            model.load_replay_buffer(folder / f"{size}.pkl")
            assert model.replay_buffer.size() == size
            model.replay_buffer.sample(32)
            looks.value += 1
        time.sleep(0.05)


def observations(path):
    with dr.open(path) as store:
        sampler = dr.Sampler(store)
        return list(map(bytes, sampler.get(sampler.ids())["obs"]))


def main(path, folder):
    folder, fork = Path(folder), multiprocessing.get_context("fork")
    torch.set_num_threads(1)  # OpenMP hangs in a child once its threads have run in the parent.
    DQN("MlpPolicy", "CartPole-v1", buffer_size=200).learn(104)  # Torch imports more at first.
    is_learning, is_over, looks = folder / "learning", folder / "over", fork.RawValue("q")
    looker = fork.Process(target=look, args=(folder, is_over, looks), daemon=True)
    looker.start()
    kept, steps = [], []
    for _ in range(RUNS):
        (folder / "added").write_bytes(b"")
        is_learning.unlink(missing_ok=True)
        run = fork.Process(target=train, args=(path, folder, is_learning), daemon=True)
        run.start()
        wait_until(lambda run=run: is_learning.exists() or not run.is_alive())
        time.sleep(random.uniform(0, 0.4))
        run.terminate()
        run.join()
        assert run.exitcode == -signal.SIGTERM
        kept += map(bytes, np.fromfile(folder / "added", np.float32).reshape(-1, 4))
        found = observations(path)
        # The signal may come after an add, and before its note.
        assert found[: len(kept)] == kept
        assert len(found) <= len(kept) + 1
        kept = found
        steps.append(len(found))
    is_over.touch()
    looker.join()
    assert looker.exitcode == 0
    dr.gc(path)
    with dr.open(path) as store:
        assert store.tags == {}
    print(json.dumps({"steps": steps, "looks": looks.value}))
