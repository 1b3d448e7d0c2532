import shutil
import threading
import zipfile

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.rllib import LocalReplayBuffer, MultiAgentBatch
from diskreplay.storage.posix import PosixBackend
from faults.episodes import check_store, episode
from tests import cli
from tests.helpers import files, newest_index, rows, segment_files, stored


@pytest.fixture
def three_segments(path):
    with dr.open(path, "a") as store:
        for first in (0, 10, 20):
            for number in range(first, first + 10):
                store.add_episode(episode(number))
            store.flush()
    return segment_files(path)


def flip_in(file, entry, offset):
    with zipfile.ZipFile(file) as archive:
        place = file.read_bytes().index(archive.read(entry)) + offset
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)


def numbers(path):
    assert dr.verify(path, deep=True)["ok"]
    with dr.open(path) as store:
        return check_store(store, [])


@pytest.mark.usefixtures("three_segments")
def test_a_sound_store_needs_nothing(path):
    before = files(path)
    for flags in ([], ["--quick"], ["--deep"]):
        assert "is sound" in cli.run("verify", path, *flags)
    assert "nothing to repair" in cli.run("repair", path, "--apply")
    assert files(path) == before


def test_a_damaged_chunk_costs_only_its_episodes(path, three_segments):
    flip_in(three_segments[1], "steps/wide/c/0/0", 40)  # Its 16 steps are of episodes 10 to 13.
    damaged, before = three_segments[1].read_bytes(), files(path)
    assert dr.verify(path, quick=True)["ok"]
    shown = cli.run("verify", path, status=1)
    assert three_segments[1].name in shown
    assert "4 episodes: 10, 11, 12, 13." in shown
    assert "--apply" in cli.run("repair", path, status=1)
    assert files(path) == before
    with dr.open(path) as reader:
        cli.run("repair", path, "--apply")
        reader.refresh()
        assert check_store(reader, []) == numbers(path) == set(range(30)) - {10, 11, 12, 13}
    dr.gc(path, grace=0)
    assert list(files(path / "damaged").values()) == [damaged]


def test_damage_outside_the_chunks_costs_nothing(path, three_segments):
    flip_in(three_segments[0], "steps/wide/zarr.json", 5)
    assert [each["episodes"] for each in dr.verify(path)["damage"]] == [[]]
    dr.repair(path, apply=True)
    assert numbers(path) == set(range(30))


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda file: file.write_bytes(b"PK")])
def test_a_lost_file_is_named_with_its_episodes(path, three_segments, quick, harm):
    harm(three_segments[1])
    (damage,) = dr.verify(path, quick=quick)["damage"]
    assert (damage["file"], damage["episodes"]) == (
        f"segments/{three_segments[1].name}",
        list(range(10, 20)),
    )
    assert dr.repair(path, apply=True)["steps"] == {"default": 72}
    assert numbers(path) == set(range(30)) - set(range(10, 20))


def test_an_episode_that_loses_its_middle_goes_whole_with_the_tags_that_need_it(store, path):
    for t in range(3):
        store.add(rows([t, t + 1]))
        store.add(rows([t + 10, 0], end="terminateds"), stream=1)
        store.tag(f"after {t}")
    segment_files(path)[1].unlink()
    plan = dr.repair(path, apply=True)
    assert plan["damage"][0]["tags"] == ["after 1", "after 2"]
    store.add(rows([3, 4]))
    store.flush()
    assert (stored(store)[:2], list(store.tags)) == ([[10], [12]], ["after 0"])
    assert dr.verify(path)["ok"]
    store.delete_episodes(store.episodes()["id"])
    dr.compact(path)
    dr.gc(path, grace=0)
    assert dr.verify(plan["kept_tags"])["ok"]
    for tag, whole in {"after 1": [[10]], "after 2": [[10], [12]]}.items():
        with dr.open(plan["kept_tags"], version=tag) as kept:
            assert stored(kept) == whole


def test_a_repair_lands_beside_a_writer_that_keeps_committing(path, three_segments, monkeypatch):
    flip_in(three_segments[1], "steps/wide/c/0/0", 40)
    later, real = [30, 31, 32], PosixBackend.create

    def create(backend, name, pieces):
        if later and threading.current_thread() is threading.main_thread():
            writer.add_episode(episode(later.pop()))
            writer.flush()
        return real(backend, name, pieces)

    with dr.open(path, "a") as writer:
        monkeypatch.setattr(PosixBackend, "create", create)
        dr.repair(path, apply=True)
        assert not later
    assert numbers(path) == set(range(33)) - {10, 11, 12, 13}


def damage_newest_index(path):
    max((path / "index").iterdir()).write_bytes(b"{}")


LOSSES = {
    "the folder": lambda path: shutil.rmtree(path / "index"),
    "all but segments": lambda path: [
        shutil.rmtree(path / name) for name in ("index", "floor", "head")
    ],
    "the newest": lambda path: max((path / "index").iterdir()).unlink(),
    "the newest's content": damage_newest_index,
    "all but the index and segments": lambda path: [
        shutil.rmtree(path / name) for name in ("pages", "head")
    ],
    "the floor": lambda path: shutil.rmtree(path / "floor"),
    "a page": lambda path: shutil.rmtree(path / "pages"),
}


@pytest.mark.heavy
@pytest.mark.parametrize("collected", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_index_is_rebuilt_from_the_segments(path, monkeypatch, loss, collected):
    monkeypatch.setattr("diskreplay.storage.paging.PAGE_SEGMENTS", 1)
    with dr.open(path, "a", capacity=40) as store:
        for number in range(30):
            store.add(rows([number, number + 1], end="truncateds" if number % 7 == 6 else None))
            store.add(rows([100, 101, 102], end="terminateds"), stream=1)
            store.table("other").add_episode({"text": [str(number)]}, {"n": number})
            store.flush()
            if number == 25:
                store.delete_episodes(store.episodes()["id"][-1:])
    monkeypatch.setattr("diskreplay.write.compaction._MOST_MERGED", 2)
    dr.compact(path)
    if collected:
        dr.gc(path, grace=0)

    def content():
        with dr.open(path) as store:
            samplers = [dr.Sampler(store.table(name)) for name in store.tables]
            return (
                store.capacity,
                [each.get(each.ids()) for each in samplers],
                store.table("other").episodes(),
            )

    expected = content()
    LOSSES[loss](path)
    for mode in "ra":
        with pytest.raises(dr.DiskReplayError):
            dr.open(path, mode)
    assert not dr.verify(path)["ok"]
    cli.run("repair", path, "--apply", *["--guess"] * loss.endswith("segments"))
    np.testing.assert_equal(content(), expected)
    with dr.open(path, "a") as store:
        assert store.add_episode(rows([1, 2])) > store.episodes()["id"][:-1].max()
    assert dr.verify(path, deep=True)["ok"]


def test_damaged_priorities_are_set_aside(store, path):
    store.add_episode(episode(1))
    with dr.Sampler(store, selector=dr.Prioritized(name="run")) as sampler:
        sampler.update_priorities([0], [2])
    next(path.glob("priorities/*/*/*")).write_bytes(b"?")
    assert "priorities/run" in cli.run("verify", path, status=1)
    dr.repair(path, apply=True)
    assert len(dr.Sampler(store, selector=dr.Prioritized(name="run"))) == 2


@pytest.mark.parametrize("loses_index", [False, True])
def test_an_rllib_item_that_loses_a_part_goes_whole(path, loses_index):
    with LocalReplayBuffer(replay_mode="lockstep", path=path) as buffer:
        for t in range(3):
            step = {"t": [t], "eps_id": [1], "agent_index": [0]}
            buffer.add_batch(MultiAgentBatch({"a": step, "b": step}, 1))
            buffer.flush()
    part = [file for file in segment_files(path) if b'"__all__/policies/b"' in file.read_bytes()][1]
    flip_in(part, "steps/t/c/0", 12)
    if loses_index:
        shutil.rmtree(path / "index")
    dr.repair(path, apply=True)
    with LocalReplayBuffer(path=path) as buffer:
        assert [item["b"]["t"].tolist() for item in buffer.replay_buffers["__all__"]] == [[0], [2]]


def test_a_rebuild_keeps_out_deleted_episodes_that_the_index_forgot(store, path, monkeypatch):
    monkeypatch.setattr("diskreplay.storage.deletions.MOST_UNFINISHED_RANGES", 1)
    for number in range(600):
        store.add_episode({"obs": [number]})
    store.flush()
    store.delete_episodes(store.episodes()["id"][::2])
    dr.compact(path)
    assert len(newest_index(path)["tables"]["default"]["deleted"]) < 300
    store.add_episode({"obs": [601]})
    store.close()
    for folder in ("index", "head"):
        max((path / folder).iterdir()).write_bytes(b"")
    assert dr.repair(path, apply=True, guess=True)["rebuilds_index"]
    with dr.open(path) as repaired:
        assert sorted(stored(repaired)) == [[number] for number in range(1, 602, 2)]
