"""Exports are used as training code uses them, by the libraries that they are for."""

import json
import os
import subprocess
import warnings

import gymnasium as gym
import minari
import numpy as np
import pyarrow.parquet
import pytest
import zarr
from minari.data_collector import EpisodeBuffer

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from diskreplay.integrations.gymnasium import Recorder, spaces_of
from tests.cameras.common import frames, numbers_of
from tests.formats.common import episode, fill, held, plain
from tests.formats.test_samples import SAMPLES
from tests.helpers import ROOT, unavailable

PEERS = ROOT / ".cache/lerobot"


def run_peer(code, *arguments):
    """Run code beside LeRobot and Zarr 2. Gives the arrays that it has put into `found`."""
    if not (PEERS / "ready").exists():
        unavailable("LeRobot is missing; `make test-all` installs it")
    folder = arguments[0].parent
    program = f"import sys, numpy as np\nfound = {{}}\n{code}\nnp.savez('found.npz', **found)"
    settings = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(folder)}
    command = [PEERS / "bin/python", "-c", program, *arguments]
    subprocess.run(command, check=True, cwd=folder, env=os.environ | settings)
    with np.load(folder / "found.npz") as found:
        return dict(found)


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder := tmp_path / "minari"))
    folder.mkdir()
    return folder


def test_minari_recovers_a_recorded_environment_and_replays_an_episode(path, datasets):
    with dr.open(path, "a") as store:
        env = Recorder(gym.make("Taxi-v4", max_episode_steps=7, is_rainy=True), store)
        for seed in (3, 4):
            env.reset(seed=seed)
            while not any(env.step(seed - 2)[2:4]):
                pass
        store.update_attrs({"ref_min_score": -10.0, "ref_max_score": 10.0, "description": "Rain"})
    export_dataset(path, datasets / "ours/taxi-v0", format="minari")
    assert list(minari.list_local_datasets()) == ["ours/taxi-v0"]
    dataset = minari.load_dataset("ours/taxi-v0")
    assert dataset.action_space == env.action_space == gym.spaces.Discrete(6)
    assert dataset.observation_space == env.observation_space
    assert minari.get_normalized_score(dataset, np.zeros(1)).tolist() == [0.5]
    recovered = dataset.recover_environment()
    assert (recovered.spec.max_episode_steps, recovered.spec.kwargs["is_rainy"]) == (7, True)
    for theirs, ours in zip(dataset, held(path), strict=True):
        (about,) = dataset.storage.get_episode_metadata([theirs.id])
        outcomes = [recovered.reset(seed=int(about["seed"]))]
        outcomes += [recovered.step(int(action)) for action in theirs.actions]
        assert [each[0] for each in outcomes] == theirs.observations.tolist()
        assert theirs.infos["prob"][1:].tolist() == [info["prob"] for info in ours["infos"]]


def test_minari_sees_the_end_of_an_episode_that_no_flag_ends(store, path, datasets, tmp_path):
    flags = {"terminateds": [False, False], "truncateds": [False, False]}
    steps = {"obs": [0.0, 1.0], "next_obs": [1.0, 2.0], "actions": [0, 1], "rewards": [1.0, 1.0]}
    store.add_episode(steps | flags | {"terminateds": [False, True]})
    store.add_episode(steps | flags)
    store.add(steps | flags)
    store.flush()
    notes = export_dataset(path, datasets / "ours-v0", format="minari")["notes"]
    assert any("given a truncation" in note for note in notes)
    found = [each.truncations.tolist() for each in minari.load_dataset("ours-v0")]
    assert found == [[False, False], [False, True], [False, True]]
    import_dataset(datasets / "ours-v0", tmp_path / "back")
    assert plain(held(tmp_path / "back")) == plain(held(path))


def test_a_name_that_would_break_minaris_listing_is_refused(path, datasets):
    fill(path, [episode(2)])
    with pytest.raises(dr.DiskReplayError, match="'my_data-v0'"):
        export_dataset(path, datasets / "my data", format="minari")
    assert minari.list_local_datasets() == {}


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_a_dataset_of_minari_comes_back_with_its_spaces_and_metadata(path, datasets, data_format):
    spaces = {
        "observation_space": gym.spaces.Dict(
            grid=gym.spaces.MultiDiscrete([[3, 4, 5], [6, 7, 8]]),
            pair=gym.spaces.Tuple([gym.spaces.Discrete(3, start=1), gym.spaces.Box(-1, 2, (2,))]),
        ),
        "action_space": gym.spaces.Discrete(2),
    }
    obs = {
        "grid": np.arange(18).reshape(3, 2, 3) % 3,
        "pair": (np.array([1, 2, 3]), np.ones((3, 2), np.float32)),
    }
    steps = {"rewards": [1.0, 2.0], "terminations": [False, True], "truncations": [False] * 2}
    about = {"description": "Two steps", "ref_min_score": 1.0, "ref_max_score": 5.0}
    with warnings.catch_warnings(action="ignore"):  # Of the metadata that is left out.
        minari.create_dataset_from_buffers(
            "theirs-v0",
            [EpisodeBuffer(seed=5, observations=obs, actions=np.array([0, 1]), **steps)],
            env="CartPole-v1",
            data_format=data_format,
            **spaces,
            **about,
        )
    import_dataset(datasets / "theirs-v0", path)
    assert held(path)[0]["obs"]["grid"].tolist() == obs["grid"][:2].tolist()
    with dr.open(path) as store:
        assert spaces_of(store) == tuple(spaces.values())
        assert store.attrs.items() >= about.items()
        assert store.attrs["env_spec"]["id"] == "CartPole-v1"
    export_dataset(path, datasets / "ours-v0", format="minari")
    dataset = minari.load_dataset("ours-v0")
    assert (dataset.observation_space, dataset.action_space) == tuple(spaces.values())
    assert dataset.storage.metadata.items() >= about.items()
    assert dataset.recover_environment().spec.id == "CartPole-v1"
    assert plain(dataset[0].observations) == plain(obs)


def with_slashes(random, rows):
    return {"walker/joints": random.random((rows, 2)), "a%2Fb": {"c/d": random.random(rows)}}


@pytest.mark.parametrize("format", ["minari", "d4rl", "zarr", "npz", "parquet", "lerobot"])
def test_keys_with_slashes_and_attrs_come_back(tmp_path, path, format):
    columns = episode(3, obs=with_slashes) | {"log/p": np.arange(3)}
    with dr.open(source := fill(tmp_path / "source", [columns]), "a") as store:
        store.update_attrs(attrs := {"fps": 5, "licence": "CC0 é"})
    export_dataset(source, tmp_path / "out", format=format)
    import_dataset(tmp_path / "out", path)
    (expected,) = held(source)
    if format == "lerobot":
        del expected["next_obs"]
    assert plain(held(path)) == [plain(expected)]
    with dr.open(path) as store:
        assert store.attrs == attrs


def test_minari_reads_keys_with_slashes(path, datasets):
    fill(path, [columns := episode(3, obs=with_slashes)])
    export_dataset(path, datasets / "ours-v0", format="minari")
    found = minari.load_dataset("ours-v0")[0].observations["walker%2Fjoints"]
    assert found.tolist() == columns["obs"]["walker/joints"].tolist()


@pytest.mark.parametrize(
    ("parts", "names"),
    [
        (["img", "actions"], {"img", "next_img", "actions", "next_actions"}),
        (["img", "rewards"], {"obs_img", "next_obs_img", "obs_rewards", "next_obs_rewards"}),
    ],
)
def test_the_parts_of_obs_lie_right_under_zarrs_data(tmp_path, path, parts, names):
    columns = episode(3, obs=lambda random, rows: {name: random.random(rows) for name in parts})
    export_dataset(source := fill(tmp_path / "source", [columns]), tmp_path / "a.zarr")
    others = {"action", "rewards", "terminateds", "truncateds"}
    assert set(zarr.open_group(tmp_path / "a.zarr/data", mode="r").array_keys()) == names | others
    import_dataset(tmp_path / "a.zarr", path)
    assert plain(held(path)) == plain(held(source))


@pytest.mark.heavy
def test_zarr_2_opens_an_export_as_diffusion_policy_does(tmp_path, path):
    def obs(random, rows):
        return {"img": frames(range(rows)), "state": random.random((rows, 2), np.float32)}

    episodes = [episode(3, 0, obs=obs), episode(5, 1, obs=obs)]
    export_dataset(fill(path, episodes), tmp_path / "out.zarr")
    code = """
import zarr
source, copy = zarr.open(sys.argv[1], "r"), zarr.MemoryStore()
for name in ("meta", "data"):
    zarr.copy_store(source.store, copy, f"/{name}", f"/{name}")
    found |= {key: array[:] for key, array in zarr.group(copy)[name].items()}
"""
    found = run_peer(code, tmp_path / "out.zarr")
    assert found.pop("episode_ends").tolist() == [3, 8]
    assert {len(array) for array in found.values()} == {8}
    assert found["action"].tolist() == [a for each in episodes for a in each["actions"]]
    for name in ("img", "state"):
        assert np.array_equal(found[name], np.concatenate([e["obs"][name][:-1] for e in episodes]))


CAMERAS = {"video": dr.Video(keyframe_every=4), "jpeg": dr.Jpeg(), "exact": None}
LOADING = """
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader

chunks = {"action": [0, 0.05]}
for backend in ("pyav", "torchcodec"):
    dataset = LeRobotDataset(
        "ours/any", sys.argv[1], delta_timestamps=chunks, video_backend=backend, return_uint8=True
    )
    (batch,) = DataLoader(dataset, len(dataset), shuffle=True)
    order = batch["index"].argsort().numpy()
    found |= {f"{backend} {key}": np.array(values)[order] for key, values in batch.items()}
found |= {f"mean {key}": stats["mean"] for key, stats in dataset.meta.stats.items()}
found["names"] = dataset.meta.features["observation.state"]["names"]
"""


def robot(path):
    """Its first episode has lost its start, in the middle of a group of frames."""
    codecs = {f"obs/images/{name}": codec for name, codec in CAMERAS.items()}
    with dr.open(path, "a", codecs=codecs, capacity=31) as store:
        store.update_attrs({"fps": 20, "names": {"obs/state": ["n", "half"]}})
        for first, length, task in [(0, 11, "pick"), (100, 9, "öffne"), (200, 17, "pick")]:
            numbers = np.arange(first, first + length)
            images = dict.fromkeys(CAMERAS, frames(numbers, (32, 48, 3)))
            obs = {"images": images, "state": np.float32([numbers, numbers / 2]).T}
            columns = {"obs": obs, "actions": np.float32([-numbers, numbers]).T}
            more = {"rewards": np.float32(numbers), "terminateds": numbers == numbers[-1]}
            store.add_episode(columns | more | {"grid": np.ones((length, 2, 3))}, {"task": task})
            store.flush()
    return [*range(6, 11), *range(100, 109), *range(200, 217)]


@pytest.mark.heavy
def test_lerobot_loads_an_export_with_the_right_frame_at_every_step(tmp_path, path):
    numbers = robot(path)
    export_dataset(path, tmp_path / "out", format="lerobot")
    found, ours = run_peer(LOADING, tmp_path / "out"), held(path)
    for backend in ("pyav", "torchcodec"):
        batch = {key.removeprefix(f"{backend} "): values for key, values in found.items()}
        assert batch["observation.state"].tolist() == [[n, n / 2] for n in numbers]
        assert batch["action"][:, 0].tolist() == [[-n, n] for n in numbers]
        assert batch["action_is_pad"][:, 1].tolist() == [n in (10, 108, 216) for n in numbers]
        assert batch["next.done"].tolist() == [n in (10, 108, 216) for n in numbers]
        assert batch["next.reward"].tolist() == numbers
        assert batch["grid"].shape == (31, 2, 3)
        assert batch["task"].tolist() == ["öffne" if n // 100 == 1 else "pick" for n in numbers]
        for name in CAMERAS:
            theirs = batch[f"observation.images.{name}"].transpose(0, 2, 3, 1)
            theirs = theirs if theirs.dtype == np.uint8 else np.round(theirs * 255)
            assert numbers_of(theirs, (32, 48, 3)) == numbers
            own = np.concatenate([each["obs"]["images"][name] for each in ours])
            assert abs(theirs - own.astype(int)).mean() <= (1.5 if name == "video" else 0)
    assert found["mean action"] == pytest.approx([-np.mean(numbers), np.mean(numbers)])
    assert found["mean observation.images.video"].shape == (3, 1, 1)
    assert found["names"].tolist() == ["n", "half"]


def test_an_export_for_lerobot_comes_back_with_the_same_frames(tmp_path, path):
    robot(source := tmp_path / "source")
    export_dataset(source, tmp_path / "out", format="lerobot")
    import_dataset(tmp_path / "out", path, codecs={"obs/images/video": None})
    assert plain(held(path)) == plain(held(source))


def test_tasks_that_were_changed_after_the_export_count(tmp_path, path):
    robot(source := tmp_path / "source")
    export_dataset(source, tmp_path / "out", format="lerobot")
    table = pyarrow.parquet.read_table(file := tmp_path / "out/meta/tasks.parquet")
    pyarrow.parquet.write_table(table.set_column(1, "task", [["place", "öffne"]]), file)
    import_dataset(tmp_path / "out", path)
    assert [each["meta"]["task"] for each in held(path)] == ["place", "öffne", "place"]


def test_a_dataset_of_lerobot_keeps_its_features_and_tasks(tmp_path, path):
    import_dataset(SAMPLES / "lerobot_v2", path)
    export_dataset(path, tmp_path / "out", format="lerobot")
    ours, theirs = (
        json.loads((folder / "meta/info.json").read_text())
        for folder in (tmp_path / "out", SAMPLES / "lerobot_v3")
    )
    for info in (ours, theirs):
        info["features"] = {
            n: (f["dtype"], f["shape"], f["names"]) for n, f in info["features"].items()
        }
    assert ours == theirs
