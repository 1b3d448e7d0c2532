"""`restore`, and moving a tag. test_against_model.py has them under any history."""

import json
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.rllib import LocalReplayBuffer, MultiAgentBatch, SampleBatch
from diskreplay.write import compaction
from tests import cli
from tests.helpers import episode, everything, newest_index, rows, stored


def numbered(number, length=5):
    return episode(100 * number + np.arange(length + 1))


@pytest.mark.parametrize("is_reopened", [False, True])
@pytest.mark.parametrize("selector", [dr.Uniform(), dr.Shuffled(), dr.Prioritized(name="run")])
def test_with_a_samplers_state_it_repeats_the_batches(path, selector, is_reopened):
    def train(store, sampler):
        seen = []
        for number in range(20, 32):
            store.add_episode(numbered(number))
            batch = sampler.sample(16)
            if isinstance(selector, dr.Prioritized):
                sampler.update_priorities(batch["ids"], batch["obs"] % 7)
            seen.append({name: batch[name].tolist() for name in batch if name != "ids"})
        return seen

    store = dr.open(path, "a", capacity=53)
    sampler = dr.Sampler(store, dr.Transitions(n_step=2), selector, seed=1)
    train(store, sampler)
    store.tag("checkpoint", replace=True)
    state, ids = json.dumps(sampler.state_dict()), set(sampler.ids())
    expected, dropped = train(store, sampler), set(sampler.ids()) - ids
    store.flush()
    dr.compact(path)
    dr.gc(path, grace=0)
    if is_reopened:
        store.close()
        store = dr.open(path, "a")
        sampler = dr.Sampler(store, dr.Transitions(n_step=2), selector)
    store.restore("checkpoint")
    sampler.load_state_dict(json.loads(state))
    assert set(sampler.ids()) == ids
    assert train(store, sampler) == expected
    assert dropped.isdisjoint(sampler.ids())
    store.close()


def test_all_tables_and_all_about_them_go_back_and_forth(location):
    def contents(store):
        tables = {name: store.table(name) for name in store.tables}
        return {
            name: (t.capacity, t.attrs, t.schema, stored(t), t.episodes()["meta"].tolist())
            for name, t in tables.items()
        }

    with dr.open(location, "a") as store, dr.open(location, follow=0) as follower:
        for number in range(3):
            store.add_episode(numbered(number))
        store.update_attrs({"fps": 1})
        store.tag("early")
        early, sampler = contents(store), dr.Sampler(follower, selector=dr.Prioritized())
        store.delete_episodes([1])
        store.add_episode(numbered(3))
        store.resize(7)
        store.add_column("x", lambda ep: ep["obs"])
        store.update_meta([2], {"a": 1})
        store.update_attrs({"fps": 2})
        store.table("new", capacity=9).add_episode(numbered(4))
        store.tag("late")
        late, late_ids = contents(store), sampler.ids()
        assert store.restore("early") == store.version > store.tags["late"]
        dr.gc(location, grace=0)
        assert contents(store) == contents(follower) == early
        assert sorted(everything(sampler)["obs"] // 100) == [0] * 5 + [1] * 5 + [2] * 5
        sampler.update_priorities(late_ids, np.ones(7))
        assert sampler.stats()["skipped_updates"] == 5
        store.table("new").add_episode({"other": ["columns"]})
        store.restore("late")
        assert contents(store) == contents(follower) == late
    assert dr.verify(location)["ok"]


def test_a_tag_is_moved_only_when_asked(store):
    store.tag("a")
    store.add_episode(numbered(1))
    with pytest.raises(dr.DiskReplayError, match="replace=True"):
        store.tag("a")
    assert store.tag("a", replace=True) == store.tags["a"]
    with pytest.raises(KeyError, match=r"no tag 'b'.* 'a'"):
        store.restore("b")
    store.restore("a")
    assert len(store) == 5


def test_its_own_open_episode_is_not_continued_over_a_hole(store, path):
    store.add(rows([0, 1]))
    store.tag("a")
    store.add(rows([1, 2]))
    store.restore("a")
    store.add(rows([2, 3]))
    store.flush()
    assert (stored(store), dr.verify(path)["ok"]) == ([[0], [2]], True)


def test_a_merge_that_began_before_it_does_not_land(store, path):
    for number in range(2):
        store.add_episode(numbered(number))
        store.flush()
    store.tag("a")
    store.resize(7)
    rewrite = compaction.rewrite
    with mock.patch.object(compaction, "rewrite", lambda *a: (rewrite(*a), store.restore("a"))[0]):
        dr.compact(path)
    assert dr.verify(path)["ok"]
    with dr.open(path) as restored:
        assert len(dr.Sampler(restored)) == 10


def test_a_tag_whose_files_are_gone_is_not_restored(store, path):
    store.add_episode(numbered(0))
    store.tag("a")
    (file,) = (path / "segments").iterdir()
    store.resize(5)
    store.add_episode(numbered(1))
    store.flush()
    file.unlink()
    with pytest.raises(dr.CorruptionError, match=file.name):
        store.restore("a")
    assert stored(store)[0][0] == 100


def test_a_rebuilt_index_does_not_delete_what_was_restored(store, path):
    for number in range(2):
        store.add_episode(numbered(number))
    store.tag("a")
    store.delete_episodes([0])
    store.add_episode(numbered(2))
    store.restore("a")
    store.add_episode(numbered(3))
    store.close()
    max((path / "index").iterdir()).write_bytes(b"")
    dr.repair(path, apply=True)
    with dr.open(path) as rebuilt:
        assert {each[0] for each in stored(rebuilt)} >= {0, 100, 300}


def test_the_command(store, path):
    store.add_episode(numbered(0))
    store.tag("7")
    store.add_episode(numbered(1, 2))
    store.flush()
    sizes = {"before": {"steps": 7, "episodes": 2}, "after": {"steps": 5, "episodes": 1}}
    assert cli.facts("restore", path, "7", "--dry-run")["tables"] == {"default": sizes}
    assert newest_index(path)["version"] == store.version
    assert "Restored '7'" in cli.run("restore", path, "7")
    assert cli.facts("episodes", path)["matching"] == 1
    assert cli.facts("episodes", path, "--version", store.version)["matching"] == 2
    assert "no tag 'b'" in cli.run("restore", path, "b", status=2)
    assert cli.facts("tag", path, "7", "--replace")["tags"]["7"] > store.version
    assert (newest_index(path)["read_features"], newest_index(path)["write_features"]) == (
        [],
        ["restore"],
    )


@pytest.mark.parametrize("selector", [dr.Uniform(), dr.Prioritized()])
def test_batches_of_vector_steps_repeat_too(path, selector):
    def train(times):
        seen = []
        for t in times:
            obs, ends = 1e5 * np.arange(4) + t, np.full(4, t % 10 == 9)
            store.add_vector_step({"obs": obs, "next_obs": obs + 1, "terminateds": ends})
            seen += sampler.sample(4)["obs"].tolist()
        return seen

    with dr.open(path, "a", flush_every=None) as store:
        sampler = dr.Sampler(store, selector=selector, seed=1)
        train(range(800))
        store.tag("checkpoint")
        state, expected = sampler.state_dict(), train(range(800, 2000))
        store.restore("checkpoint")
        sampler.load_state_dict(state)
        assert train(range(800, 2000)) == expected


def test_readers_must_know_a_restore_that_takes_a_tables_columns_away(store, path):
    store.tag("empty")
    store.add_episode(numbered(0))
    store.tag("filled")
    store.restore("filled")
    assert "restore" not in newest_index(path)["read_features"]
    store.restore("empty")
    assert "restore" in newest_index(path)["read_features"]


def test_an_item_of_rllib_is_kept_with_all_its_parts(path):
    def item(number, policies):
        columns = {"obs": [number] * 2, "eps_id": [number] * 2, "t": [0, 1], "agent_index": [0, 0]}
        return MultiAgentBatch({policy: SampleBatch(columns) for policy in policies}, 2)

    options = {"learning_starts": 0, "replay_batch_size": 50, "replay_sequence_length": 2}
    buffer = LocalReplayBuffer(capacity=100, replay_mode="lockstep", path=path, **options)
    buffer.add_batch(item(0, "a"))
    buffer.flush()
    with dr.open(path, "a") as other:
        other.tag("a")
        buffer.add_batch(item(1, "ab"))
        buffer.flush()
        buffer.add_batch(item(2, "ab"))
        other.restore("a")
    buffer.flush()
    buffer.add_batch(item(3, "ab"))
    found = buffer.replay().policy_batches
    buffer.close()
    assert (set(found["a"]["obs"]), set(found["b"]["obs"])) == ({0, 2, 3}, {2, 3})


def test_going_back_can_be_undone_and_redone(store, path):
    store.add_episode(numbered(0, 1))
    store.tag("a")
    store.add_episode(numbered(1, 1))  # Not flushed.
    store.restore("a")
    dr.compact(path)
    dr.gc(path, grace=0)
    cli.run("restore", path, "before-restore")
    store.refresh()
    assert stored(store) == [[0], [100]]
    store.restore("before-restore")
    assert stored(store) == [[0]]


def test_another_runs_table_stays_through_a_restore_and_its_undo(path):
    with dr.open(path, "a") as run, dr.open(path, "a", table="other") as other:
        other.add_episode(numbered(5, 1))
        other.flush()
        run.add_episode(numbered(0, 1))
        run.table("notes").add_episode(numbered(9, 1))
        run.tag("checkpoint")
        for table in (run, run.table("notes"), other):
            table.add_episode(numbered(1, 1))
            table.update_attrs({"late": True})
        with pytest.raises(dr.DiskReplayError, match="another run's tag"):
            other.restore("checkpoint")
    with dr.open(path, "a") as resumed, dr.open(path, "a", table="other") as other:
        assert resumed.tagged_tables("checkpoint") == ["default", "notes"]
        resumed.restore("checkpoint")
        other.add_episode(numbered(6, 1))
        other.flush()
        assert (stored(resumed), resumed.attrs) == ([[0]], {})
        with dr.open(path, table="notes") as notes:
            assert stored(notes) == [[900]]
        assert cli.facts("restore", path, "before-restore")["restored"] == ["default", "notes"]
        other.refresh()
        assert (stored(other), other.attrs) == ([[500], [100], [600]], {"late": True})
        with pytest.raises(KeyError, match="no table 'oter'"):
            other.restore("checkpoint", tables=["oter"])
        other.restore("checkpoint", tables=["other"])
        assert (stored(other), len(other.table("default"))) == ([[500]], 2)


def test_a_restore_that_follows_a_repair_renews_the_catalog(path):
    with dr.open(path, "a") as store:
        store.add_episode(numbered(1, 3))
        store.tag("a")
        store.add_episode(numbered(2, 3))
    max((path / "index").iterdir()).write_bytes(b"")
    dr.repair(path, apply=True)
    with dr.open(path, "a") as store:
        sampler = dr.Sampler(store)
        len(sampler)
        store.restore("a")
        len(sampler)
        store.add_episode(numbered(5, 3))
        store.flush()
        assert everything(sampler)["obs"].tolist() == [100, 101, 102, 500, 501, 502]


def test_each_run_can_undo_its_own_restore_however_often_it_restores(path):
    with dr.open(path, "a", table="a") as first, dr.open(path, "a", table="b") as second:
        for run, tag in [(first, "start a"), (second, "start b")]:
            run.tag(tag)  # Before its table exists.
            run.add_episode(numbered(1, 1))
            run.flush()
        first.refresh()
        assert len(first.table("b")) == 1  # Looking does not make it its own.
        for _ in range(2):
            first.restore("start a")
        second.refresh()
        assert (len(first), len(second)) == (0, 1)
        second.restore("start b")
        for run in (first, second):
            run.restore("before-restore")
        assert stored(first) == stored(second) == [[100]]


def test_a_handle_on_no_table_tags_and_restores_them_all(store, path):
    with dr.open(path, "a", table="a") as run:
        run.add_episode(numbered(0, 1))
        run.flush()
        store.tag("v1")
        run.add_episode(numbered(1, 1))
    store.restore("v1")
    assert stored(store.table("a")) == [[0]]


@pytest.mark.parametrize("use", ["label", "way in"])
def test_a_table_that_another_run_adds_to_is_not_taken_for_ones_own(store, path, use):
    store.add_episode(numbered(0, 1))
    store.flush()
    with dr.open(path, "a") as root:
        run = root.table("eval")
        run.add_episode(numbered(5, 1))
        run.tag("a")
        store.add_episode(numbered(1, 1))
        store.flush()
        if use == "label":
            root.update_meta([0], {"seen": True})
            with pytest.raises(ValueError, match="another writer has added steps"):
                run.restore("a")
        else:
            run.restore("a")
    store.refresh()
    assert stored(store) == [[0], [100]]


def test_a_restore_of_a_later_tag_moves_the_undo_though_it_changes_nothing(store):
    store.tag("a")
    store.add_episode(numbered(0, 1))
    store.restore("a")
    store.add_episode(numbered(1, 1))
    store.tag("b")
    store.restore("b")
    store.restore("before-restore")
    assert stored(store) == [[100]]
    with pytest.raises(ValueError, match="made and removed by restore"):
        store.tag("before-restore/mine")
