"""Datasets that other tools wrote, against a manifest. They are not part of the project."""

import json
from collections import Counter

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.helpers import ROOT, files

FOLDER = ROOT.parent / "shared" / "datasets"
MANIFEST = FOLDER / "manifest.json"
DATASETS = json.loads(MANIFEST.read_bytes())["datasets"] if MANIFEST.exists() else []
WITH_PYARROW_BYTES = "rllib_json/cartpole_2019_pyarrow_packed.json"
# By policy, and by ids as numbers.
IN_ANOTHER_ORDER = ["rllib_json/multi_agent_cartpole.json", "table_logs/reagent_dqn_workflow"]
WITH_TIME_LIMIT = {"npz_flat/imitation_cartpole.npz": 500}
KEPT_OTHERWISE = {
    # The manifest counts its time limits as terminal, as its one flag does.
    "npz_flat/imitation_cartpole.npz": {"terminated": 42, "truncated": 15},
    # d3rlpy gives discrete actions an axis that the environment's do not have.
    "d3rlpy/cartpole_v2.h5": {"action": {"shape": [], "dtype": "int64"}},
    # It has next states. Those after a terminal are zeros, which the manifest does not count.
    "table_logs/reagent_dqn_workflow": {"final_obs_stored": True},
}

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not DATASETS, reason=f"There is no {MANIFEST}."),
]


def declared(about):
    """The shape and the dtype of each leaf that the manifest describes."""
    if "shape" in about:
        return [(tuple(about["shape"]), about["dtype"])]
    return sorted(leaf for child in about.values() for leaf in declared(child))


def found(column):
    if isinstance(column, dict):
        return sorted(leaf for child in column.values() for leaf in found(child))
    return [(column.shape[1:], column.dtype.name)]


@pytest.mark.parametrize("dataset", DATASETS or [None], ids=lambda each: each and each["path"])
def test_a_sample_is_as_its_manifest_says(path, dataset):
    source = FOLDER / dataset["path"]
    expected = dataset["expected"] | KEPT_OTHERWISE.get(dataset["path"], {})
    if dataset["path"] == WITH_PYARROW_BYTES:
        with pytest.raises(dr.DiskReplayError, match=r"pyarrow\.serialize"):
            import_dataset(source, path)
        return
    if limit := WITH_TIME_LIMIT.get(dataset["path"]):
        with pytest.raises(dr.DiskReplayError, match=f"max_episode_steps={limit} "):
            import_dataset(source, path)
    import_dataset(source, path, max_episode_steps=limit)
    with dr.open(path) as store:
        tables = [store.table(name) for name in store.tables]
        listings = [table.episodes() for table in tables]
        listed = {key: np.concatenate([each[key] for each in listings]) for key in listings[0]}
        episodes = [table.episode(each) for table in tables for each in table.episodes()["id"]]
    lengths = expected["first_episode_lengths"]
    terminated, truncated = (
        np.array([each.get(flag, [False])[-1] for each in episodes])
        for flag in ("terminateds", "truncateds")
    )
    first, truncated = episodes[0], truncated & ~terminated
    assert listed["length"].sum() == expected["steps"]
    assert len(listed["id"]) == expected["episodes"]
    if dataset["path"] in IN_ANOTHER_ORDER:
        assert Counter(lengths) <= Counter(listed["length"].tolist())
    else:
        assert listed["length"][: len(lengths)].tolist() == lengths
    assert listed["return"].sum() == pytest.approx(expected["reward_sum"] or 0, abs=1e-3)
    assert (terminated.sum(), truncated.sum()) == (expected["terminated"], expected["truncated"])
    assert all("next_obs" in each for each in episodes) == expected["final_obs_stored"]
    assert found(first.get("obs", first.get("states"))) == declared(expected["obs"])
    assert found(first["actions"]) == declared(expected["action"])


def test_the_store_of_a_robots_video_is_little_larger_than_its_source(path):
    source = FOLDER / "lerobot/gr00t_pick_n_place_v2"
    import_dataset(source, path)
    ours, theirs = (sum(map(len, files(each).values())) for each in (path, source))
    assert ours <= 1.4 * theirs
