"""Every kind of checkpoint loads whole, whether release 1.1 wrote it or today's code."""

import base64
import importlib
import json
import pickle
import pickletools
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from diskreplay import rllib
from diskreplay.store import frozen
from tests.format1 import checkpoints, contents
from tests.format1.test_format1 import plain
from tests.helpers import extra

RELEASED = contents.FOLDER / "released-1.1" / "checkpoints"

# All that the released checkpoints import from us. None of these may be moved or renamed.
PINNED_NAMES = {
    "diskreplay.integrations.rllib.buffer": {"DiskEpisodeReplayBuffer"},
    "diskreplay.integrations.rllib.offline": {"DiskOfflineData"},
    "diskreplay.integrations.sb3": {"DiskHerReplayBuffer", "DiskReplayBuffer"},
    "diskreplay.rllib.item_state": {"SavedItems"},
    "diskreplay.rllib.segmentation": {"_SavedEpisodes"},
    "diskreplay.sampling.goals": {"Goals"},
    "diskreplay.sampling.selectors": {"Prioritized", "Shuffled", "Uniform", "Weighted"},
    "diskreplay.sampling.transitions": {"Transitions"},
    "diskreplay.sampling.windows": {"Windows"},
    "diskreplay.segment.frames.options": {"Jpeg", "Video"},
    "diskreplay.store.frozen": {"_arriving"},
}


@pytest.fixture(params=["as released", "as written now"])
def written_by(request, tmp_path):
    """Gives the folder with the checkpoints of one of the script's `write_` functions."""

    def folder_of(write):
        if request.param == "as released":
            return RELEASED
        write(tmp_path)
        return tmp_path

    return folder_of


def unpickled(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def pickles_in(file):
    if file.suffix == ".pickle":
        yield file.read_bytes()
    elif file.suffix == ".zip":
        with zipfile.ZipFile(file) as archive:
            attributes = json.loads(archive.read("data"))
        for value in attributes.values():
            if isinstance(value, dict) and ":serialized:" in value:
                yield base64.b64decode(value[":serialized:"])


def names_imported_by(files):
    """Our names that these checkpoints import, by module. Nothing is imported to find them."""
    names = {}
    for data in (data for file in files for data in pickles_in(file)):
        pushed, memo = [], []
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name == "MEMOIZE":
                memo.append(pushed[-1])
            elif opcode.name != "FRAME":
                if opcode.name == "STACK_GLOBAL" and pushed[-2].startswith("diskreplay"):
                    names.setdefault(pushed[-2], set()).add(pushed[-1])
                pushed.append(memo[argument] if opcode.name.endswith("BINGET") else argument)
    return names


def test_the_list_has_all_names_that_released_checkpoints_hold():
    files = [*RELEASED.iterdir(), contents.FOLDER / "released" / "buffer.pickle"]
    assert names_imported_by(files) == PINNED_NAMES


@pytest.mark.parametrize(
    "module_name",
    [
        pytest.param(name, marks=[pytest.mark.heavy] if ".integrations." in name else [])
        for name in PINNED_NAMES
    ],
)
def test_the_names_in_released_checkpoints_can_be_imported(module_name):
    module = (extra if ".integrations." in module_name else importlib.import_module)(module_name)
    assert PINNED_NAMES[module_name] <= vars(module).keys()


def test_new_states_hold_no_name_but_the_loaders(tmp_path):
    checkpoints.write_rllib_classes(tmp_path)
    assert names_imported_by(tmp_path.iterdir()) == {"diskreplay.store.frozen": {"load"}}


@pytest.mark.parametrize("name", ["prioritized", "segmentation"])
def test_a_released_state_is_pickled_again_in_the_new_form(name, tmp_path):
    state = unpickled(RELEASED, name)
    (tmp_path / "again.pickle").write_bytes(pickle.dumps(state))
    assert names_imported_by(tmp_path.iterdir()) == {"diskreplay.store.frozen": {"load"}}
    entries = unpickled(tmp_path, "again")["_storage"]
    assert list(map(plain, entries)) == list(map(plain, state["_storage"])) != []


def test_a_state_loads_in_a_process_that_has_imported_nothing(tmp_path):
    checkpoints.write_rllib_classes(tmp_path)
    script = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb'))['_storage']))"
    for name, count in (("replay", 2), ("segmentation", 1)):
        command = [sys.executable, "-c", script, tmp_path / f"{name}.pickle"]
        assert int(subprocess.run(command, capture_output=True, check=True).stdout) == count


def test_a_checkpoint_with_an_unknown_part_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="Upgrade diskreplay"):
        frozen.load("something later")


def test_samplers_and_mixtures_go_on_with_the_same_batch(written_by):
    saved = json.loads((written_by(checkpoints.write_samplers) / "samplers.json").read_text())
    with checkpoints.open_ring() as ring:
        for name, sampler in checkpoints.samplers_of(ring, seed=2).items():
            sampler.load_state_dict(saved[name]["state"])
            assert sampler.sample(20)["ids"].tolist() == saved[name]["ids"], name


def test_views_selectors_and_codecs_keep_their_options(tmp_path):
    assert unpickled(RELEASED, "options") == checkpoints.write_options(tmp_path)


def test_the_states_of_item_buffers_load(written_by):
    folder = written_by(checkpoints.write_rllib_classes)
    items = [plain(contents.item(number)) for number in (1, 2)]
    with rllib.ReplayBuffer(6) as buffer:
        buffer.set_state(unpickled(folder, "replay"))
        assert list(map(plain, buffer)) == items
        assert (buffer.stats()["added_count"], buffer.stats()["sampled_count"]) == (9, 3)
    with rllib.PrioritizedReplayBuffer(6, alpha=0.5) as buffer:
        buffer.set_state(unpickled(folder, "prioritized"))
        assert list(map(plain, buffer)) == items
        batch = buffer.sample(200, beta=1)
        assert set(zip(batch["batch_indexes"], batch["weights"], strict=True)) == {(1, 1), (2, 0.5)}
    with rllib.LocalReplayBuffer() as buffer:
        buffer.set_state(unpickled(folder, "local-independent"))
        observations = {
            policy: [item["obs"].tolist() for item in policy_buffer]
            for policy, policy_buffer in buffer.replay_buffers.items()
        }
        assert (buffer.num_added, observations) == (2, {"a": [[1], [2]], "b/2": [[3]]})
    with rllib.LocalReplayBuffer(replay_mode="lockstep") as buffer:
        buffer.set_state(unpickled(folder, "local-lockstep"))
        first, second = buffer.replay_buffers["__all__"]
        assert (first["a"]["obs"], first["b/2"]["obs"], second["a"]["obs"]) == ([1], [3], [2])
        assert (buffer.num_added, "b/2" in second) == (2, False)


def test_the_states_of_segmentation_buffers_load_with_their_unfinished_episodes(written_by):
    folder = written_by(checkpoints.write_rllib_classes)
    last_step = contents.fragment(2, 6, True)
    with rllib.SegmentationBuffer() as buffer:
        buffer.set_state(unpickled(folder, "segmentation"))
        buffer.add(last_step)
        assert [episode["obs"].tolist() for episode in buffer] == [[0, 1], [5, 6]]
        assert buffer.stats()["added_count"] == 4
    with rllib.MultiAgentSegmentationBuffer() as buffer:
        buffer.set_state(unpickled(folder, "multi-agent-segmentation"))
        buffer.add(rllib.MultiAgentBatch({"b/2": last_step}, 1))
        assert [episode["obs"].tolist() for episode in buffer.buffers["b/2"]] == [[0, 1], [5, 6]]


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
def test_the_state_of_rllibs_episode_buffer_loads_with_its_priorities(written_by):
    integration = extra("diskreplay.integrations.rllib")
    folder = written_by(checkpoints.write_rllib_integration)
    config = unpickled(folder, "algorithm-config")
    assert config["offline_data_class"] is integration.DiskOfflineData
    buffer = config["replay_buffer_config"]["type"](10, alpha=1, beta=1)
    buffer.set_state(unpickled(folder, "episode-buffer"))
    assert (len(buffer), buffer.get_added_timesteps(), buffer.sampled_timesteps) == (3, 3, 60)
    steps = {
        (
            drawn.get_observations(0)[0],
            drawn.get_rewards(0),
            round(float(drawn.get_extra_model_outputs("weights", 0)), 3),
        )
        for drawn in buffer.sample(200)
    }
    assert steps == {(0, 10, 1), (1, 11, 0.5), (2, 12, 0.25)}


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
def test_sb3s_buffers_and_models_load(written_by):
    sb3, gymnasium = extra("stable_baselines3"), extra("gymnasium")
    folder = written_by(checkpoints.write_sb3)

    def check_two_step_returns(buffer):
        batch = buffer.sample(200)
        pairs = zip(batch.observations[:, 0].tolist(), batch.rewards[:, 0].tolist(), strict=True)
        assert set(pairs) == {(0, 0.5), (1, 2), (2, 3.5), (3, 5), (4, 6.5), (5, 5)}

    if folder != RELEASED:
        expected = {"diskreplay.store.frozen": {"load"}}
        expected["diskreplay.integrations.sb3"] = PINNED_NAMES["diskreplay.integrations.sb3"]
        assert names_imported_by(folder.iterdir()) == expected
    check_two_step_returns(unpickled(folder, "sb3-buffer"))
    model = sb3.DQN.load(folder / "sb3-model.zip", gymnasium.make("CartPole-v1"))
    assert model.replay_buffer_class is extra("diskreplay.integrations.sb3").DiskReplayBuffer
    assert model.replay_buffer_kwargs == checkpoints.SB3_KWARGS
    check_two_step_returns(model.replay_buffer)
    model.load_replay_buffer(folder / "sb3-buffer.pickle")
    model.learn(3)
    assert model.replay_buffer.size() > checkpoints.SB3_STEPS
    model.replay_buffer.close()

    her_buffer = unpickled(folder, "sb3-her-buffer")
    env = extra("stable_baselines3.common.envs").BitFlippingEnv(2)
    her_buffer.set_env(extra("stable_baselines3.common.vec_env").DummyVecEnv([lambda: env]))
    batch = her_buffer.sample(400)
    goals = batch.observations["desired_goal"][:, 0].numpy()
    np.testing.assert_array_equal(goals[:200], batch.rewards[:200, 0])
    assert set(goals[:200]) == set(range(checkpoints.SB3_STEPS))
    assert set(goals[200:]) == {checkpoints.SB3_STEPS}  # Half are given the final goal.
