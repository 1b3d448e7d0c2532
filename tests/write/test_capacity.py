"""Capacities, and their estimates against the disk and the memory."""

import logging
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import episode, files, stored

GB = 10**9


def frames(count, noisy=True):
    random = np.random.default_rng(0)
    return {"obs": random.integers(256 if noisy else 1, size=(count, 100, 100), dtype=np.uint8)}


@pytest.fixture
def small_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=GB))


def test_the_capacity_is_stored_and_changed_only_by_resize(path):
    dr.open(path, "a", capacity=3).close()
    with pytest.raises(dr.CapacityError, match="has capacity 3, got capacity=4"):
        dr.open(path, "a", capacity=4)
    with dr.open(path, "a") as store:
        with pytest.raises(dr.CapacityError, match="episode of 4 steps cannot fit"):
            store.add_episode(episode(range(5)))
        store.add_episode(episode(range(4)))
        store.resize(2)
        store.resize(10)
    with dr.open(path) as store:
        assert (store.capacity, stored(store)) == (10, [[1, 2]])


@pytest.mark.usefixtures("small_disk")
def test_more_than_the_disk_is_refused_with_a_capacity_that_fits(path):
    message = r"10\.0 GB of disk \(1\.0 GB free\) and .* of RAM \(.* may be used\)\. A capacity of"
    with dr.open(path, "a", capacity=10**6, cache=0) as store:
        before = files(path)
        with pytest.raises(dr.CapacityError, match=message) as caught:
            store.add_episode(frames(8))
    assert files(path) == before
    fits = int(str(caught.value).split("capacity of ")[2].split()[0].replace(",", ""))
    assert 70_000 < fits < 100_000
    with dr.open(path, "a", capacity=fits, cache=0) as store:
        with pytest.warns(dr.CapacityWarning) as warned:
            store.add_episode(frames(8))
        assert [warning.filename for warning in warned] == [__file__]
        store.flush()
        store.add_episode(frames(8))
        with pytest.raises(dr.CapacityError):
            store.resize(10**6)
        assert store.capacity == fits


@pytest.mark.usefixtures("small_disk")
def test_the_estimate_is_of_compressed_data(path, caplog):
    with caplog.at_level(logging.INFO), dr.open(path, "a", capacity=10**6, cache=0) as store:
        store.add_episode(frames(100, noisy=False))
    assert "capacity of 1,000,000 steps" in caplog.text


@pytest.mark.usefixtures("small_disk")
def test_a_rough_estimate_only_warns_until_a_commit_confirms_it(path):
    store = dr.open(path, "a", capacity=300_000, cache=0)
    with pytest.warns(dr.CapacityWarning):
        store.add_episode(frames(1))
    store.add_episode(frames(20))
    with pytest.raises(dr.CapacityError):
        store.flush()
    store.resize(1000)
    store.add_episode(frames(1))
    assert len(store) == 22
    store.close()


@pytest.mark.usefixtures("small_disk")
def test_the_check_can_warn_or_be_off(tmp_path):
    with dr.open(tmp_path / "off", "a", capacity=10**6, capacity_check="off") as store:
        store.add_episode(frames(8))
    with (
        dr.open(tmp_path / "warn", "a", capacity=10**6, capacity_check="warn") as store,
        pytest.warns(dr.CapacityWarning, match="would fit"),
    ):
        store.add_episode(frames(8))


def test_a_prioritized_sampler_is_checked_against_the_memory_of_the_job(path, monkeypatch):
    with dr.open(path, "a", capacity=10**8, capacity_check="off") as store:
        store.add_episode({"x": np.zeros(100_000, bool)})
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    with dr.open(path) as store:
        dr.Sampler(store)
        with pytest.raises(dr.CapacityError, match=r"of RAM \(1\.0 GB may be used\)"):
            dr.Sampler(store, selector=dr.Prioritized())


def test_without_a_capacity_a_nearly_full_disk_warns(store, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**7))
    with pytest.warns(dr.CapacityWarning, match=r"Only 10\.0 MB of disk is free"):
        store.add_episode(frames(1))
