"""Has the real libraries write the samples in this folder.

Their pins conflict, so run `python -m tests.formats.samples.write NAME` in an environment that has
the package which the function of that name gives.
"""

import importlib.util
import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.formats.samples.scene import (
    ARE_TERMINAL,
    EPISODES,
    SIDE,
    TASKS,
    action,
    frame,
    reward,
    state,
)


def lerobot_v2(target):
    """lerobot 0.3.3"""
    _lerobot(target, lambda dataset, row, task: dataset.add_frame(row, task))


def lerobot_v3(target):
    """lerobot 0.7.1"""
    _lerobot(target, lambda dataset, row, task: dataset.add_frame(row | {"task": task})).finalize()


def _lerobot(target, add):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    pixels = {"shape": (SIDE, SIDE, 3), "names": ["height", "width", "channels"]}
    features = {
        "observation.images.top": {"dtype": "video", **pixels},
        "observation.images.wrist": {"dtype": "image", **pixels},
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]},
        "action": {"dtype": "float32", "shape": (1,), "names": ["push"]},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    }
    dataset = LeRobotDataset.create("samples/scene", 10, features, target, robot_type="arm")
    for numbers, is_terminal, task in zip(EPISODES, ARE_TERMINAL, TASKS, strict=True):
        for n in numbers[:-1]:
            is_done = is_terminal and n == numbers[-2]
            values = frame(n), frame(n), state(n), action(n), np.float32([reward(n)])
            row = dict(zip(features, [*values, np.array([is_done])], strict=True))
            add(dataset, row, "let go" if n >= 33 else task)
        dataset.save_episode()
    shutil.rmtree(target / "images", ignore_errors=True)
    return dataset


def rlds(target):
    """tensorflow-datasets 4.9.10, with tensorflow-cpu"""
    import tensorflow_datasets as tfds

    f = tfds.features
    observation = {
        "top": f.Image(shape=(SIDE, SIDE, 3), encoding_format="jpeg"),
        "wrist": f.Image(shape=(SIDE, SIDE, 3), encoding_format="png"),
        "depth": f.Image(shape=(SIDE, SIDE, 1), dtype=np.uint16, encoding_format="png"),
        "range": f.Image(shape=(SIDE, SIDE, 1), dtype=np.float32, encoding_format="png"),
        "state": f.Tensor(shape=(2,), dtype=np.float32),
        "packed": f.Tensor(shape=(2,), dtype=np.float64, encoding="zlib"),
        "natural_language_instruction": f.Text(),
    }
    step = {
        "observation": observation,
        "action": {"arm": f.Tensor(shape=(1,), dtype=np.float32), "grip": np.int32},
        "reward": f.Scalar(np.float32),
        "points": f.Tensor(shape=(None, 2), dtype=np.float32, encoding="bytes"),
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
    }

    def steps(numbers, is_terminal, task):
        for n in numbers:
            plane, is_last = np.ones((SIDE, SIDE, 1)), n == numbers[-1]
            depths = (plane * 1000 * n).astype(np.uint16), (plane * n / 8).astype(np.float32)
            values = frame(n), frame(n), *depths, state(n), state(n) / np.float64(3), task
            yield {
                "observation": dict(zip(observation, values, strict=True)),
                "action": {"arm": action(n) * (not is_last), "grip": -n * (not is_last)},
                "reward": reward(n) * (not is_last),
                "points": np.ones((n % 3, 2), np.float32),
                "is_first": n == numbers[0],
                "is_last": is_last,
                "is_terminal": is_last and is_terminal,
            }

    class Scene(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"steps": f.Dataset(step), "episode_metadata": {"number": np.int64}}
            return tfds.core.DatasetInfo(
                builder=self, features=f.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples([0, 1]), "val": self._generate_examples([2])}

        def _generate_examples(self, chosen):
            for n in chosen:
                own = list(steps(EPISODES[n], ARE_TERMINAL[n], TASKS[n]))
                yield n, {"steps": own, "episode_metadata": {"number": n}}

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    with tempfile.TemporaryDirectory() as folder:
        (builder := Scene(data_dir=folder)).download_and_prepare()
        shutil.copytree(builder.data_dir, target)


def dopamine(target):
    """dopamine-rl 4.1.2, with tensorflow-cpu and gin-config. The second checkpoint has wrapped."""
    from dopamine.tf.replay_memory.circular_replay_buffer import OutOfGraphReplayBuffer

    target.mkdir()
    buffer = OutOfGraphReplayBuffer((4, 4), 4, 15, 1, checkpoint_duration=10)
    for numbers, is_terminal in zip(EPISODES, ARE_TERMINAL, strict=True):
        for n in numbers[:-1]:
            is_last = n == numbers[-2]
            obs = np.full((4, 4), n, np.uint8)
            buffer.add(obs, n, reward(n), is_last and is_terminal, episode_end=is_last)
            if n in (20, 34):
                buffer.save(str(target), int(n == 34))


def dreamerv3(target):
    """dreamerv3 1.5.0, with its own folder on the path. Episode 1 has another environment."""
    import embodied

    class Scene(embodied.Env):
        obs_space = property(lambda _: {})
        act_space = property(lambda _: {"action": embodied.Space(np.float32, (1,))})

        def __init__(self, chosen):
            self.rows = (
                {
                    "image": frame(n),
                    "state": state(n),
                    "reward": np.float32(reward(n - 1) * (n != EPISODES[e][0])),
                    "is_first": n == EPISODES[e][0],
                    "is_last": n == EPISODES[e][-1],
                    "is_terminal": n == EPISODES[e][-1] and ARE_TERMINAL[e],
                }
                for e in chosen
                for n in EPISODES[e]
            )

        def step(self, _):
            return next(self.rows)

    def policy(obs, carry):
        return {"action": np.array([action(number) for number in obs["state"][:, 0]])}, carry

    replay = embodied.replay.Uniform(2, 100, target, chunks=4)
    for worker, chosen in enumerate([[0, 2], [1]]):
        driver = embodied.Driver(embodied.BatchEnv([Scene(chosen)], parallel=False))
        driver.on_step(lambda row, _, worker=worker: replay.add(row, worker))
        for _ in range(sum(len(EPISODES[e]) for e in chosen)):
            driver(policy, steps=1)
            if replay.metrics["inserts"] == 4:
                replay.save(wait=True)
    replay.save(wait=True)


def isaac_lab(target):
    """isaaclab 2.3.2, with torch and h5py. Its file handler does not need the simulator."""
    import torch

    package = Path(importlib.util.find_spec("isaaclab").origin).parent
    sys.path.append(str(package / "source/isaaclab/isaaclab/utils"))
    from datasets import EpisodeData, HDF5DatasetFileHandler

    (handler := HDF5DatasetFileHandler()).create(str(target / "demos.hdf5"), "Scene-v0")
    for numbers, is_terminal in zip(EPISODES, ARE_TERMINAL, strict=True):
        episode = EpisodeData()
        episode.add("initial_state", {"robot": {"pose": torch.tensor(state(numbers[0]))}})
        for n in numbers[:-1]:
            episode.add("obs", {"state": torch.tensor(state(n))})
            episode.add("actions", torch.tensor(action(n)))
            episode.add("states", {"robot": {"pose": torch.tensor(state(n + 1))}})
        episode.success = is_terminal
        episode.pre_export()
        handler.write_episode(episode)
    handler.close()


def umi(target):
    """imagecodecs 2026.3.6, with zarr 2.18"""
    import zarr
    from imagecodecs.numcodecs import Jpegxl, register_codecs

    register_codecs()
    target.mkdir()
    numbers = [n for each in EPISODES for n in each[:-1]]
    with zarr.ZipStore(target / "scene.zarr.zip", mode="w") as store:
        root = zarr.group(store)
        root.array("meta/episode_ends", np.cumsum([len(each) - 1 for each in EPISODES]))
        root.array("data/robot0_eef_pos", list(map(state, numbers)))
        frames, codec = np.array(list(map(frame, numbers))), Jpegxl(level=99, numthreads=1)
        root.array("data/camera0_rgb", frames, chunks=(1, SIDE, SIDE, 3), compressor=codec)


def rllib_episodes(target):
    """ray[rllib] 2.61, with torch"""
    _rllib(target, output_write_episodes=True)


def rllib_columns(target):
    """ray[rllib] 2.61, with torch"""
    _rllib(target, output_write_episodes=False)


def rllib_json(target):
    """ray[rllib] 2.61, with torch"""
    _rllib(target, output_write_episodes=False, output_write_method="write_json")


def _rllib(target, **options):
    """Its actions are random, so an environment of one action pays by the state alone."""
    import gymnasium as gym
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

    from servers.local import ray_cluster

    class Scene(gym.Env):
        observation_space = gym.spaces.Box(-99, 99, (2,))
        action_space = gym.spaces.Discrete(1)

        def __init__(self, _=None):
            self.episodes = itertools.cycle(zip(EPISODES, ARE_TERMINAL, strict=True))

        def reset(self, *, seed=None, options=None):
            self.numbers, self.is_terminal = next(self.episodes)
            self.number = self.numbers[0]
            return state(self.number), {}

        def step(self, _):
            self.number += 1
            is_last, n = self.number == self.numbers[-1], self.number
            flags = is_last and self.is_terminal, is_last and not self.is_terminal
            return state(n), reward(n - 1), *flags, {"number": n}

    with ray_cluster(2), tempfile.TemporaryDirectory() as folder:
        config = PPOConfig().environment(Scene, disable_env_checking=True)
        config.offline_data(output=f"local://{folder}", **options)
        runner = OfflineSingleAgentEnvRunner(config=config)
        for steps in (4, 3, 3):
            runner.sample(num_timesteps=steps)
        runner.stop()
        shutil.copytree(next(Path(folder).iterdir()), target)


def ray_tensors(target):
    """ray[data] 2.52, which pickles the shapes of tensors"""
    import pyarrow.parquet
    from ray.air.util.tensor_extensions.arrow import ArrowTensorArray

    target.mkdir()
    numbers = [n for each in EPISODES for n in each[:-1]]
    columns = {
        "episode": [n // 10 for n in numbers],
        "obs": ArrowTensorArray.from_numpy(np.array([frame(n)[:4, :4] for n in numbers])),
        "action": numbers,
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), target / "steps.parquet")


if __name__ == "__main__":
    folder = Path(__file__).with_name(sys.argv[1])
    shutil.rmtree(folder, ignore_errors=True)
    globals()[sys.argv[1]](folder)
