"""Datasets that other tools wrote, against a manifest. They are not part of the project."""

import json

import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.helpers import ROOT

FOLDER = ROOT.parent / "shared" / "datasets"
MANIFEST = FOLDER / "manifest.json"
DATASETS = json.loads(MANIFEST.read_bytes())["datasets"] if MANIFEST.exists() else []
REFUSED = {
    "lerobot/": "LeRobot",
    "dopamine/": "Dopamine",
    "rlds/": "RLDS",
    "rllib_json/cartpole_2019": "pyarrow.serialize",
}


@pytest.mark.heavy
@pytest.mark.skipif(not DATASETS, reason=f"There is no {MANIFEST}.")
@pytest.mark.parametrize("dataset", DATASETS or [None], ids=lambda each: each and each["path"])
def test_totals_are_those_of_the_manifest(path, dataset):
    source, expected = FOLDER / dataset["path"], dataset["expected"]
    for start in filter(dataset["path"].startswith, REFUSED):
        with pytest.raises(dr.DiskReplayError, match=REFUSED[start]):
            import_dataset(source, path)
        return
    import_dataset(source, path)
    with dr.open(path) as store:
        tables = [store.table(name).episodes() for name in store.tables]
    assert sum(each["length"].sum() for each in tables) == expected["steps"]
    assert sum(len(each["id"]) for each in tables) == expected["episodes"]
    total = sum(each["return"].sum() for each in tables)
    assert total == pytest.approx(expected["reward_sum"] or 0, abs=1e-3)
