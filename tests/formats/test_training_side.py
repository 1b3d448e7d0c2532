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
from diskreplay.integrations.gymnasium import Recorder, VectorRecorder, spaces_of
from tests.formats.common import column, episode, fill, held, minari_reads_frames, plain
from tests.formats.test_samples import SAMPLES
from tests.helpers import IS_NUMPY_1, ROOT, unavailable
from tests.segment.frames.common import frames, numbers_of

PEERS = ROOT / ".cache/lerobot"


def run_peer(code, *arguments):
    """Run code beside LeRobot and Zarr 2. Gives the arrays that it has put into `found`."""
    if not (PEERS / "ready").exists():
        unavailable("LeRobot is missing; `make test-all` installs it")
    folder = arguments[0].parent
    program = f"import os, sys, numpy as np\nfound = {{}}\n{code}\nnp.savez('found.npz', **found)"
    # A native thread of LeRobot's libraries sometimes aborts the interpreter's shutdown.
    program += "\nos._exit(0)"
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
        env = Recorder(gym.make("FrozenLake-v1", max_episode_steps=7, map_name="8x8"), store)
        for seed in (3, 4):
            env.reset(seed=seed)
            while not any(env.step(seed - 2)[2:4]):
                pass
        store.update_attrs({"ref_min_score": -10.0, "ref_max_score": 10.0, "description": "Ice"})
    export_dataset(path, datasets / "ours/lake-v0", format="minari")
    assert list(minari.list_local_datasets()) == ["ours/lake-v0"]
    dataset = minari.load_dataset("ours/lake-v0")
    assert dataset.action_space == env.action_space == gym.spaces.Discrete(4)
    assert dataset.observation_space == env.observation_space
    assert minari.get_normalized_score(dataset, np.zeros(1)).tolist() == [0.5]
    recovered = dataset.recover_environment()
    assert (recovered.spec.max_episode_steps, recovered.spec.kwargs["map_name"]) == (7, "8x8")
    for theirs, ours in zip(dataset, held(path), strict=True):
        (about,) = dataset.storage.get_episode_metadata([theirs.id])
        outcomes = [recovered.reset(seed=int(about["seed"]))]
        outcomes += [recovered.step(int(action)) for action in theirs.actions]
        assert [each[0] for each in outcomes] == theirs.observations.tolist()
        assert theirs.infos["prob"][1:].tolist() == [info["prob"] for info in ours["infos"]]


def record(path, env, steps=6):
    is_vector = isinstance(env, gym.vector.VectorEnv)
    with dr.open(path, "a") as store:
        env = (VectorRecorder if is_vector else Recorder)(env, store)
        env.reset(seed=0)
        for _ in range(steps):
            if np.any(env.step(env.action_space.sample())[2:4]) and not is_vector:
                env.reset()
        env.close()


def exported_to_minari(path, datasets, name="ours-v0", **options):
    export_dataset(path, datasets / name, format="minari", **options)
    return minari.load_dataset(name)


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
def test_minari_recovers_one_of_a_vector_of_environments(path, datasets, mode):
    record(
        path, gym.make_vec("CartPole-v1", 2, mode, max_episode_steps=4, sutton_barto_reward=True)
    )
    env = exported_to_minari(path, datasets).recover_environment()
    env.reset()
    assert [env.step(n % 2)[1:4:2] for n in range(4)] == [(0, False)] * 3 + [(0, True)]


def pendulum(gravity):
    return gym.make("Pendulum-v1", g=gravity)


@pytest.mark.parametrize(
    "makers",
    [
        [lambda: pendulum(np.float32(3))],
        [lambda: pendulum(3.0), lambda: pendulum(4.0)],
        [lambda: gym.vector.SyncVectorEnv([lambda: pendulum(3.0), lambda: pendulum(4.0)])],
        [lambda: gym.wrappers.vector.ClipReward(gym.make_vec("Pendulum-v1", 2), -1, 1)],
    ],
    ids=["not JSON", "two runs", "two in a vector", "a vector's wrapper"],
)
def test_minari_recovers_no_environment_rather_than_another(path, datasets, makers):
    for make in makers:
        record(path, make())
    with pytest.raises(ValueError, match="cannot be recovered"):
        exported_to_minari(path, datasets).recover_environment()


def test_minari_samples_filters_splits_and_combines_exports(path, datasets, tmp_path):
    for mode in (None, "ansi"):
        record(path, gym.make("FrozenLake8x8-v1", max_episode_steps=4, render_mode=mode))
    with dr.open(path, "a") as store:
        store.update_attrs({"author": "Ada", "author_email": ["ada@example.org"]})
    dataset, ours = exported_to_minari(path, datasets), held(path)
    for theirs in dataset.sample_episodes(4):
        assert theirs.observations[1:].tolist() == ours[theirs.id]["next_obs"].tolist()
        assert theirs.rewards.tolist() == ours[theirs.id]["rewards"].tolist()
    short = dataset.filter_episodes(lambda each: len(each) < 4)
    assert (short.episode_indices.tolist(), short.total_steps) == ([1, 3], 4)
    assert sum(each.total_steps for each in minari.split_dataset(dataset, [3, 1], seed=0)) == 12
    both = minari.combine_datasets([short, exported_to_minari(path, datasets, "b-v0")], "both-v0")
    assert both.recover_environment().spec.max_episode_steps == 4
    assert both.storage.metadata["author"] == {"Ada"}
    import_dataset(datasets / "both-v0", back := tmp_path / "back")
    # Minari 0.5.3, the last for NumPy 1, ignores a filter when it combines datasets.
    of_short = slice(None) if IS_NUMPY_1 else slice(1, None, 2)
    for name in ("obs", "next_obs", "actions", "rewards"):
        assert column(back, name) == column(path, name)[of_short] + column(path, name)


@minari_reads_frames
def test_an_export_with_frames_names_a_minari_that_reads_them(path, datasets):
    fill(path, [columns := episode(2, obs=lambda _, rows: frames(range(rows), (32, 48, 3)))])
    dataset = exported_to_minari(path, datasets)
    assert dataset.minari_version == "0.5.4"
    both = minari.combine_datasets([dataset, dataset], "both-v0")
    assert np.array_equal(both[1].observations, columns["obs"])


@pytest.mark.parametrize("format", ["minari", "d4rl"])
def test_text_that_hdf5_cannot_hold_is_refused(tmp_path, path, format):
    fill(path, [episode(2) | {"said": ["a", "b\0c"]}])
    with pytest.raises(dr.DiskReplayError, match="NUL in a text of 'said'"):
        export_dataset(path, tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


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
import torch
from lerobot.configs import NormalizationMode
from lerobot.datasets import dataset_tools as tools
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.processor import NormalizerProcessorStep, TransitionKey
from lerobot.utils.feature_utils import dataset_to_policy_features
from torch.utils.data import DataLoader

def keep(label, dataset):
    (batch,) = DataLoader(dataset, len(dataset), shuffle=True)
    order = batch["index"].argsort().numpy()
    found.update({f"{label} {key}": np.array(values)[order] for key, values in batch.items()})
    features = dataset_to_policy_features(dataset.meta.features)
    for mode in ("MEAN_STD", "QUANTILES"):
        modes = {feature.type: NormalizationMode[mode] for feature in features.values()}
        step = NormalizerProcessorStep(features, modes, dataset.meta.stats)
        obs = {key: batch[key] for key in features if key != "action"}
        obs = {k: v / 255 if v.dtype == torch.uint8 else v for k, v in obs.items()}
        normalized = step({TransitionKey.OBSERVATION: obs})[TransitionKey.OBSERVATION]
        found.update({f"{label} {mode} {key}": value for key, value in normalized.items()})

for backend in ("pyav", "torchcodec"):
    options = {"video_backend": backend, "return_uint8": True}
    chunks = {"action": [0, 0.05]}
    keep(backend, LeRobotDataset("ours/any", "out", delta_timestamps=chunks, **options))
    long = LeRobotDataset("ours/long", "long", **options)
    found[f"long {backend}"] = [long[row]["observation.image"] for row in range(-1, -241, -20)]

# LeRobot's tools fail on a feature of several axes, also in datasets that it recorded itself.
dataset = LeRobotDataset("ours/any", "flat")
found["names"] = dataset.meta.features["observation.state"]["names"]
keep("deleted", tools.delete_episodes(dataset, [1], "deleted"))
splits = tools.split_dataset(dataset, {"train": [0, 1], "test": [2]}, "split")
keep("split", splits["test"])
last = LeRobotDataset("ours/last", "last")
keep("merged", tools.merge_datasets([last, dataset], "ours/merged", "merged"))

for root in ("out", "flat"):
    dataset = LeRobotDataset("ours/any", root)
    resumed = LeRobotDataset.resume("ours/any", root)
    for row in range(5, 14):
        step = {key: np.array(value) for key, value in dataset[row].items()}
        frame = {
            key: step[key].transpose(1, 2, 0) if key in dataset.meta.camera_keys else
            step[key].astype(feature["dtype"]).reshape(feature["shape"])
            for key, feature in dataset.meta.features.items()
            if key != "timestamp" and not key.endswith("index")
        }
        resumed.add_frame(frame | {"task": "again"})
    resumed.save_episode()
    resumed.finalize()
keep("resumed", LeRobotDataset("ours/any", "out"))
resumed = LeRobotDataset("ours/any", "flat")
keep("resumed and deleted", tools.delete_episodes(resumed, [0, 1], "both"))
"""


def robot(path, *, has_grid=True):
    """Its first episode has lost its start, in the middle of a group of frames."""
    codecs = {f"obs/images/{name}": codec for name, codec in CAMERAS.items()}
    with dr.open(path, "a", codecs=codecs, capacity=31) as store:
        store.update_attrs({"fps": 20, "names": {"obs/state": ["n", "half"]}})
        for first, length, task in [(0, 11, "pick"), (100, 9, "öffne"), (200, 17, "pick")]:
            numbers = np.arange(first, first + length)
            images = dict.fromkeys(CAMERAS, frames(numbers, (32, 48, 3)))
            images["first"] = images["exact"].transpose(0, 3, 1, 2)
            obs = {"images": images, "state": np.float32([numbers, numbers / 2]).T}
            columns = {"obs": obs, "actions": np.float32([-numbers, numbers]).T}
            more = {"rewards": np.float32(numbers), "terminateds": np.isin(numbers, (10, 216))}
            more["truncateds"] = np.isin(numbers, (108, 216))
            more |= {"grid": np.ones((length, 2, 3))} if has_grid else {}
            store.add_episode(columns | more, {"task": task})
            store.flush()


NUMBERS = [range(6, 11), range(100, 109), range(200, 217)]
# At 1.3 frames a second, these end where float32 is far coarser than LeRobot's tolerance.
# They are read backwards, so that each takes a seek.
LONG = 6000


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """What LeRobot got from exports in `LOADING`, and the folder of all datasets."""
    folder = tmp_path_factory.mktemp("lerobot")
    robot(folder / "store")
    export_dataset(folder / "store", folder / "out", format="lerobot")
    robot(folder / "without grid", has_grid=False)
    export_dataset(folder / "without grid", folder / "flat", format="lerobot")
    with dr.open(folder / "without grid") as store:
        last = store.episodes()["id"][-1:]
    export_dataset(folder / "without grid", folder / "last", format="lerobot", episodes=last)
    with dr.open(folder / "slow", "a", codecs={"obs": dr.Video()}) as store:
        store.update_attrs({"fps": 1.3})
        for length in (5, LONG):
            store.add_episode({"obs": frames(np.arange(length) % 1000)})
    export_dataset(folder / "slow", folder / "long", format="lerobot")
    return run_peer(LOADING, folder / "out"), folder


def with_lerobot(test):
    return pytest.mark.heavy(pytest.mark.xdist_group("lerobot")(test))


def batch_of(found, label):
    return {key.removeprefix(f"{label} "): values for key, values in found.items()}


def pixels_of(batch, camera):
    pixels = batch[f"observation.images.{camera}"].transpose(0, 2, 3, 1)
    return pixels if pixels.dtype == np.uint8 else np.round(pixels * 255)


@with_lerobot
@pytest.mark.parametrize("backend", ["pyav", "torchcodec"])
def test_lerobot_loads_an_export_with_the_right_frame_at_every_step(used, backend):
    found, folder = used
    batch, ours = batch_of(found, backend), held(folder / "store")
    numbers = np.concatenate(NUMBERS).tolist()
    assert batch["observation.state"].tolist() == [[n, n / 2] for n in numbers]
    assert batch["action"][:, 0].tolist() == [[-n, n] for n in numbers]
    assert batch["action_is_pad"][:, 1].tolist() == [n in (10, 108, 216) for n in numbers]
    assert batch["next.done"].tolist() == [n in (10, 108, 216) for n in numbers]
    assert batch["next.truncated"].tolist() == [n == 108 for n in numbers]
    assert batch["next.reward"].tolist() == numbers
    assert batch["grid"].shape == (31, 2, 3)
    assert batch["task"].tolist() == ["öffne" if n // 100 == 1 else "pick" for n in numbers]
    for name in CAMERAS:
        own = np.concatenate([each["obs"]["images"][name] for each in ours]).astype(int)
        assert abs(pixels_of(batch, name) - own).mean() <= (1.5 if name == "video" else 0)
    assert np.array_equal(pixels_of(batch, "first"), pixels_of(batch, "exact"))
    assert found["names"].tolist() == ["n", "half"]
    last = numbers_of(found[f"long {backend}"].transpose(0, 2, 3, 1))
    assert last == [row % 1000 for row in range(LONG - 1, LONG - 241, -20)]


@with_lerobot
@pytest.mark.parametrize(
    ("label", "episodes"),
    {
        "pyav": [0, 1, 2],
        "deleted": [0, 2],
        "split": [2],
        "merged": [2, 0, 1, 2],
        "resumed": [0, 1, 2, 1],
        "resumed and deleted": [2, 1],
    }.items(),
)
def test_lerobots_tools_keep_the_frames_and_the_normalising(used, label, episodes):
    batch, numbers = batch_of(used[0], label), [n for each in episodes for n in NUMBERS[each]]
    assert batch["observation.state"][:, 0].tolist() == numbers
    state = batch["MEAN_STD observation.state"]
    assert [*state.mean(axis=0), *state.std(axis=0)] == pytest.approx([0, 0, 1, 1], abs=1e-4)
    state = batch["QUANTILES observation.state"]
    assert [state.min(), state.max()] == pytest.approx([-1, 1], abs=0.03)
    for name in [*CAMERAS, "first"]:
        assert numbers_of(pixels_of(batch, name), (32, 48, 3)) == numbers
        pixels = batch[f"MEAN_STD observation.images.{name}"]
        assert pixels.mean(axis=(0, 2, 3)) == pytest.approx([0] * 3, abs=0.05)
        assert pixels.std(axis=(0, 2, 3)) == pytest.approx([1] * 3, abs=0.05)


@with_lerobot
@pytest.mark.parametrize(
    ("name", "episodes"), {"out": [0, 1, 2, 1], "merged": [2, 0, 1, 2]}.items()
)
def test_what_lerobot_made_of_an_export_can_be_imported(used, path, name, episodes):
    import_dataset(used[1] / name, path)
    for ours, number in zip(held(path), episodes, strict=True):
        assert numbers_of(ours["obs"]["images"]["video"], (32, 48, 3)) == list(NUMBERS[number])
        assert ours["terminateds"][-1] == (number != 1)


def test_a_table_with_only_time_limits_has_next_done(tmp_path, path):
    fill(path, [{"obs": np.zeros((2, 2)), "truncateds": [0.0, 1.0]}])
    export_dataset(path, tmp_path / "out", format="lerobot")
    assert pyarrow.parquet.read_table(tmp_path / "out/data")["next.done"].to_pylist() == [0, 1]
    import_dataset(tmp_path / "out", back := tmp_path / "back")
    assert (column(back, "terminateds"), column(back, "truncateds")) == ([[0, 0]], [[0, 1]])


def test_lerobots_statistics_of_many_episodes_and_of_a_long_one(tmp_path, path):
    random = np.random.default_rng(0)
    states = [random.normal(5, 2, (length, 2)) for length in [1] * 260 + [300_000]]
    states[-1][7, 0] = np.nan
    export_dataset(fill(path, [{"obs": s} for s in states]), tmp_path / "out", format="lerobot")
    listed = pyarrow.parquet.read_table(tmp_path / "out/meta/episodes")
    means = listed["stats/observation.state/mean"].to_pylist()
    np.testing.assert_allclose(means, [np.nanmean(each, axis=0) for each in states])
    stats = json.loads((tmp_path / "out/meta/stats.json").read_text())["observation.state"]
    rows = np.concatenate(states)
    np.testing.assert_allclose(stats["std"], np.nanstd(rows, axis=0))
    np.testing.assert_allclose(stats["q10"], np.nanquantile(rows, 0.1, axis=0), atol=0.03)


def test_lerobots_statistics_of_pixels_are_not_rounded_to_float16(tmp_path, path):
    fill(path, [{"obs": {"images": {"camera": np.full((3, 32, 48, 3), 200, np.uint8)}}}])
    export_dataset(path, tmp_path / "out", format="lerobot")
    stats = json.loads((tmp_path / "out/meta/stats.json").read_text())
    np.testing.assert_allclose(stats["observation.images.camera"]["mean"], 200 / 255, rtol=1e-6)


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
