import shutil

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import episode, everything, files, run_python, start_python, wait_until


def plain(**options):
    return dr.Prioritized(alpha=1, beta=1, eps=0, **options)


def relative(sampler):
    """The priorities, over the lowest."""
    return (1 / everything(sampler)["weights"]).round(3).tolist()


def reopened(store_path, **options):
    with dr.open(store_path) as store:
        return relative(dr.Sampler(store, selector=plain(**options)))


@pytest.fixture
def three(store):
    store.add_episode(episode(range(4)))
    store.flush()
    return store


def test_the_last_of_a_repeated_id_wins(three):
    sampler = dr.Sampler(three, selector=plain())
    a, b, _ = sampler.ids()
    sampler.update_priorities([[a], [b], [a]], [[0.25], [4], [2]])
    assert relative(sampler) == [2, 4, 1]


def test_beta_can_be_overridden_for_one_batch(three):
    sampler = dr.Sampler(three, selector=plain(), seed=0)
    sampler.update_priorities(sampler.ids(), [1, 4, 0])
    assert set(sampler.sample(100, beta=0.5)["weights"]) == {1, 0.5}
    assert set(sampler.sample(100)["weights"]) == {1, 0.25}
    assert set(next(sampler.epoch(3))["weights"]) == {1}


def test_with_no_priority_above_zero_there_is_nothing_to_draw(three):
    sampler = dr.Sampler(three, selector=plain())
    sampler.update_priorities(sampler.ids(), [0, 0, 0])
    with pytest.raises(dr.EmptyError, match="priority 0"):
        sampler.sample(1)


@pytest.mark.parametrize(
    ("ids", "priorities", "message"),
    [
        ([0, 1], [5], "2 ids, but 1 priorities"),
        ([0, 3], [5, 5], "has id 3"),
        ([0, -1], [5, 5], "has id -1"),
        ([True, False, True], [5, 5, 5], "boolean mask"),
        ([0.0], [5], "whole numbers"),
        ([0], ["5"], "real numbers"),
        ([0, 1], [[5, 5], [5, 5]], r"shape \(n,\) or \(n, 1\)"),
        ([0, 1], [5, 1e308], "at most"),
    ],
)
def test_a_bad_update_changes_nothing(three, ids, priorities, message):
    sampler = dr.Sampler(three, selector=plain())
    with pytest.raises(dr.DiskReplayError, match=message):
        sampler.update_priorities(ids, priorities)
    three.add_episode(episode([7, 8]))
    assert relative(sampler) == [1, 1, 1, 1]


def test_a_priorities_column_gives_first_priorities_and_saved_ones_win(store, path):
    sampler = dr.Sampler(store, selector=plain(name="run"))
    store.add_episode(episode(range(4), priorities=[1.0, 2.0, 3.0]))
    assert relative(sampler) == [1, 2, 3]
    sampler.update_priorities(sampler.ids()[1:2], [8])
    sampler.close()
    store.add_episode(episode([5, 6], priorities=[5.0]))
    store.flush()
    assert reopened(path, name="run") == [1, 8, 3, 5]


def test_saved_priorities_are_private_to_their_name_and_table(three, path):
    three.table("other").add_episode(episode(range(4)))
    names = ["run", "Run", "../run", "a/b", "." * 300]
    for number, name in enumerate(names, 2):
        with dr.Sampler(three, selector=plain(name=name)) as sampler:
            sampler.update_priorities(sampler.ids()[:1], [number])
    assert [reopened(path, name=name)[0] for name in names] == [2, 3, 4, 5, 6]
    assert reopened(path) == [1, 1, 1]
    assert relative(dr.Sampler(three.table("other"), selector=plain(name="run"))) == [1, 1, 1]
    assert len(list((path / "priorities").iterdir())) == len(names)


def test_saved_priorities_do_not_depend_on_alpha_or_the_view(three):
    with dr.Sampler(three, dr.Windows(3, pad=None), dr.Prioritized(name="run")) as sampler:
        sampler.update_priorities([0, 1, 2], [1, 2, 4])
    assert relative(dr.Sampler(three, selector=plain(name="run"))) == [1, 2, 4]


def test_with_a_path_the_store_is_left_as_it_is(three, path, tmp_path):
    before, elsewhere = files(path), {"name": "run", "path": tmp_path / "mine"}
    with dr.open(path) as store:
        dr.Sampler(store, selector=plain(**elsewhere)).update_priorities([2], [3])
    assert reopened(path, **elsewhere) == [1, 1, 3]
    assert files(path) == before
    with (
        dr.open(tmp_path / "other", "a") as other,
        pytest.raises(ValueError, match="another store"),
    ):
        dr.Sampler(other, selector=plain(**elsewhere))


def test_a_place_that_cannot_be_written_is_reported_at_once(three, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"cannot be saved in .*path="):
        dr.Sampler(three, selector=plain(name="run", path=tmp_path / "file"))


UPDATE = """
    sampler = dr.Sampler(dr.open(sys.argv[1]), selector=dr.Prioritized(name="run"))
    sampler.update_priorities([1], [7])
"""


def test_a_normal_exit_saves(three, path):
    run_python(UPDATE, path)
    assert reopened(path, name="run") == [1, 7, 1]


def test_priorities_are_saved_in_the_background(three, path):
    with start_python(UPDATE + "    time.sleep(100)", path) as process:
        wait_until(lambda: list(path.glob("priorities/run/*/*.bin")))
        process.kill()
    assert reopened(path, name="run") == [1, 7, 1]


def test_a_sampler_that_was_dropped_hands_its_priorities_on(three):
    dr.Sampler(three, selector=plain(name="run")).update_priorities([1], [7])
    assert relative(dr.Sampler(three, selector=plain(name="run"))) == [1, 7, 1]


def test_of_two_live_runs_with_one_name_the_second_to_save_is_told(three, path):
    sampler = dr.Sampler(three, selector=plain(name="run"))
    run_python(UPDATE, path)
    sampler.update_priorities([0], [3])
    with pytest.raises(dr.DiskReplayError, match="Another run is saving"):
        sampler.flush()
    sampler.close()
    assert reopened(path, name="run") == [1, 7, 1]


def test_a_failed_save_can_be_tried_again(three, path, tmp_path):
    options = {"name": "run", "path": tmp_path / "mine"}
    sampler = dr.Sampler(three, selector=plain(**options))
    shutil.rmtree(options["path"])
    options["path"].touch()
    sampler.update_priorities([0], [3])
    with pytest.raises(OSError, match="still in memory"):
        sampler.close()
    options["path"].unlink()
    sampler.close()
    assert reopened(path, **options) == [3, 1, 1]


@pytest.mark.heavy
def test_any_damage_to_saved_priorities_is_noticed(three, path, monkeypatch):
    monkeypatch.setattr("diskreplay.sampling.priorities.save_folder.PAUSES_IF_DAMAGED", [0])
    with dr.Sampler(three, selector=plain(name="run")) as sampler:
        for value in (2, 3):
            sampler.update_priorities([0], [value])
            sampler.flush()
    saved = files(path / "priorities")
    assert len(saved) == 2
    for file, sound in saved.items():
        for place in range(len(sound)):
            flipped = np.frombuffer(sound, np.uint8) ^ (np.arange(len(sound)) == place)
            for damaged in (flipped.tobytes(), sound[:place]):
                file.write_bytes(damaged)
                with pytest.raises(dr.CorruptionError, match=file.name):
                    dr.Sampler(three, selector=plain(name="run"))
        file.write_bytes(sound)
