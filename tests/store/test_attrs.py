"""A table's own JSON."""

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests import cli
from tests.helpers import episode


def test_entries_merge_and_belong_to_their_table(store, path):
    store.update_attrs({"fps": 30, "mean": np.float32([1, 2]), "licence": "CC0"})
    store.update_attrs({"fps": 15})
    store.table("other").add_episode(episode([0, 1]))
    store.table("other").update_attrs({"fps": 1})
    store.attrs["mean"].append(3)
    expected = {"fps": 15, "mean": [1, 2], "licence": "CC0"}
    assert store.attrs == expected
    with dr.open(path) as reader:
        assert (reader.attrs, reader.table("other").attrs) == (expected, {"fps": 1})
        with pytest.raises(dr.DiskReplayError, match='mode "r"'):
            reader.update_attrs({"fps": 2})


def test_two_writers_keep_each_others_entries(store, path):
    with dr.open(path, "a") as other:
        store.update_attrs({"a": 1})
        other.update_attrs({"b": 2})
        assert other.attrs == {"a": 1, "b": 2}


def test_a_tag_has_the_entries_of_its_time(store, path):
    store.update_attrs({"fps": 30})
    store.tag("before")
    store.update_attrs({"fps": 15})
    with dr.open(path, version="before") as old:
        assert old.attrs == {"fps": 30}


@pytest.mark.parametrize(
    ("entries", "told"),
    [([1], "a dict"), ({"a": object()}, "JSON"), ({"a": "x" * 300_000}, "256 KiB")],
)
def test_bad_entries_change_nothing(store, entries, told):
    store.update_attrs({"a": 1})
    with pytest.raises(dr.DiskReplayError, match=told):
        store.update_attrs(entries)
    assert store.attrs == {"a": 1}


def test_an_import_adds_entries_but_replaces_none(store, path, tmp_path):
    store.add_episode(episode([0, 1]))
    store.update_attrs({"fps": 30, "robot": "arm"})
    with dr.open(tmp_path / "target", "a") as target:
        target.update_attrs({"fps": 15})
    store.flush()
    with pytest.raises(dr.DiskReplayError, match="'fps' is 30, but table 'default' has 15"):
        import_dataset(path, tmp_path / "target")
    notes = import_dataset(path, tmp_path / "target", ignore_attrs=True)["notes"]
    assert any("keep their 'fps'" in note for note in notes)
    table = cli.facts("info", tmp_path / "target")["tables"]["default"]
    assert table["attrs"] == {"fps": 15, "robot": "arm"}


def test_a_repair_without_any_index_finds_small_entries_again(store, path):
    store.update_attrs({"fps": 30})
    store.add_episode(episode([0, 1]))
    store.close()
    for file in [*(path / "index").iterdir(), *(path / "head").glob("*")]:
        file.unlink()
    cli.run("repair", path, "--apply", "--guess")
    with dr.open(path) as repaired:
        assert repaired.attrs == {"fps": 30}
