"""A copy of a store that has diverged is not mistaken for the original."""

import shutil

import pytest

import diskreplay as dr
from diskreplay.errors import SetAsideError, StrandedError
from tests.helpers import episode, rows, stored


def add_and_close(path, numbers):
    with dr.open(path, "a") as store:
        for number in numbers:
            store.add_episode(episode([number, number + 1]))
            store.flush()


@pytest.mark.parametrize("commits", [0, 1, 2, 3, 6])
def test_a_writer_whose_store_is_replaced_keeps_its_steps_apart(path, tmp_path, commits):
    add_and_close(path, [10])
    shutil.copytree(path, tmp_path / "backup")
    old = dr.open(path, "a", flush_every=None)
    for t in range(2):
        old.add(rows([t, t + 1]))
        old.flush()
    reader = dr.open(path)
    old.add(rows([2, 3]))
    shutil.rmtree(path)
    shutil.move(tmp_path / "backup", path)
    add_and_close(path, range(20, 20 + commits))
    with pytest.raises(SetAsideError, match="now holds a copy") as raised:
        old.flush()
    for call in (reader.refresh, lambda: old.add(rows([3, 4]))):
        with pytest.raises(OSError, match="Open it again"):
            call()
    old.close()
    (refuge,) = (path / "damaged").iterdir()
    assert (str(refuge) in str(raised.value), stored(dr.open(refuge))) == (True, [[2]])
    assert stored(dr.open(path)) == [[10], *([20 + n] for n in range(commits))]
    assert dr.verify(path)["ok"]


def test_a_handle_knows_its_store_after_it_is_forgotten_as_a_writer(path, tmp_path, monkeypatch):
    monkeypatch.setattr("diskreplay.storage.commit.REMEMBERED_WRITERS", 2)
    add_and_close(path, [0])
    shutil.copytree(path, tmp_path / "backup")
    add_and_close(path, [1])
    early, late = dr.open(path), dr.open(path)
    for number in range(3):
        add_and_close(path, [number])
        add_and_close(tmp_path / "backup", [number, number])
    early.refresh()
    shutil.rmtree(path)
    shutil.move(tmp_path / "backup", path)
    with pytest.raises(StrandedError):
        late.refresh()


@pytest.mark.parametrize("copy", [shutil.copytree, dr.copy])
@pytest.mark.parametrize("selector", [dr.Prioritized(), dr.Shuffled()])
def test_a_state_loads_into_a_copy_unless_its_ids_differ_there(path, tmp_path, copy, selector):
    def state_of(place):
        sampler = dr.Sampler(dr.open(place), selector=selector)
        sampler.sample(1)
        return sampler.state_dict()

    add_and_close(path, [0])
    copy(path, twin := tmp_path / "twin")
    common = state_of(path)
    add_and_close(path, [10])
    add_and_close(twin, [20])
    for place, other in [(path, twin), (twin, path)]:
        sampler = dr.Sampler(dr.open(place), selector=selector)
        sampler.load_state_dict(common)
        with pytest.raises(ValueError, match="other steps added"):
            sampler.load_state_dict(state_of(other))


def test_priorities_in_a_folder_of_their_own_are_refused_there_too(path, tmp_path):
    selector = dr.Prioritized(name="run", path=tmp_path / "priorities")
    add_and_close(path, [0])
    shutil.copytree(path, twin := tmp_path / "twin")
    add_and_close(path, [10])
    add_and_close(twin, [20])
    for _ in range(2):
        with dr.Sampler(dr.open(path), selector=selector) as sampler:
            sampler.update_priorities(sampler.ids(), [1, 9])
    with pytest.raises(ValueError, match="other steps added"):
        dr.Sampler(dr.open(twin), selector=selector)
