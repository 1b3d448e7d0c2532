"""What an update takes and refuses, and how samplers read it."""

import pickle
import threading

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import episode, everything, extra, files, run_python
from tests.sampling.overlay.common import WIDTH, add_steps, latents, seen
from tests.sweeping import Sweep, interrupt


@pytest.fixture
def overlay(store):
    store.add_episode(episode(range(6), [1, 2, 3, 4, 5], source=np.arange(5), text=["a"] * 5))
    return dr.Overlay(store, "run")


def test_ids_of_any_shape_with_padding_and_repeats(store, overlay):
    overlay.update([[0, -1], [3, 0]], {"z": [[1.5, 9], [2, 4]]})
    overlay.update(4, {"z": 7})
    assert seen(store, overlay).tolist() == [4, 0, 0, 2, 7]
    assert "z" not in dr.Sampler(store).sample(1)


@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize("capacity", [None, 100])
def test_another_writers_step_is_refused_until_the_handle_sees_it(path, mode, capacity):
    with dr.open(path, "a", capacity=capacity, flush_every=None) as actor:
        step_id = actor.add_step({"obs": 0, "terminateds": True})
        with dr.open(path, "a") as other:  # So the step's id is not the highest.
            other.add_step({"obs": 1, "terminateds": True})
        learner = dr.open(path, mode, follow=None)
        overlay = dr.Overlay(learner)
        with pytest.raises(LookupError, match=r"flush.*refresh"):
            overlay.update(step_id, {"z": 7})
    with pytest.raises(LookupError, match=r"flush.*refresh"):
        overlay.update(step_id, {"z": 7})
    learner.refresh()
    overlay.update(step_id, {"z": 7})
    assert seen(learner, overlay).tolist() == [0, 7]
    learner.close()


def test_a_step_that_was_evicted_before_its_flush_is_skipped(path):
    with dr.open(path, "a", capacity=10, flush_every=None) as store:
        for _ in range(3):
            store.add_episode(episode(range(11)))
        overlay = dr.Overlay(store)
        overlay.update(range(30), {"z": np.arange(30)})
        assert seen(store, overlay).tolist() == list(range(20, 30))


@pytest.mark.heavy
def test_a_step_that_a_crash_has_lost_is_skipped(path):
    code = """
        store = dr.open(sys.argv[1], "a", flush_every=None)
        print(store.add_step({"obs": 0, "terminateds": True}), flush=True)
        os._exit(0)
    """
    lost_id = int(run_python(code, path))
    with dr.open(path, "a") as store, dr.Overlay(store) as overlay:
        overlay.update([store.add_step({"obs": 1, "terminateds": True}), lost_id], {"z": [7, 8]})
        assert seen(store, overlay).tolist() == [7]


def test_nested_values_and_parts(store, overlay):
    overlay.update([1], {"state": {"h": np.int8([[1, 2]]), "c": [True]}})
    overlay.update([2], {"state/h": [[3, 4]]})
    batch = dr.Sampler(store, columns=["state/h"], overlay=overlay).get([0, 1, 2])
    assert batch["state"].keys() == {"h"}
    assert batch["state"]["h"].dtype == np.int8
    assert batch["state"]["h"].tolist() == [[0, 0], [1, 2], [3, 4]]


def test_n_step_sums_the_updated_rewards(store, overlay):
    overlay.update([1], {"rewards": [20.0]})
    sampler = dr.Sampler(store, dr.Transitions(n_step=2, gamma=0.5), overlay=overlay)
    assert everything(sampler)["rewards"].tolist() == [11, 21.5, 5, 6.5, 5]


def test_a_refused_update_changes_nothing(path, store, overlay):
    overlay.update([0], {"z": np.int8([1]), "state": {"h": [1.0]}})
    before, endless = files(path), {}
    endless["again"] = endless
    for ids, values, message in [
        ([10**9], {}, r"no step with id 1000000000.*mixture\.update_overlays"),
        ([-2], {}, "no step with id -2"),
        ([0.0], {}, "whole numbers"),
        ([True], {}, "boolean mask"),
        ([[0], [1, 2]], {}, "ids must be an array"),
        ([0], [1], "values must be a dict"),
        ([0], {1: [1]}, "must be text"),
        ([0], {"": [1]}, "1 to 1,000 characters"),
        ([0], endless, "nested at most"),
        ([0, 1], {"z": [1]}, "must begin with the shape of the ids"),
        ([0], {"z": [[1, 2]]}, r"has shape \(\) a step"),
        ([0], {"z": [300]}, "would not keep their meaning"),
        ([0], {"z": [0.5]}, "would not keep their meaning"),
        ([0], {"source": [0.5]}, "would not keep their meaning"),
        ([0], {"rewards": [1e300]}, "would not keep their meaning"),
        ([0], {"other": ["a"]}, "should hold numbers"),
        ([0], {"text": [1]}, "An overlay holds numbers"),
        ([0], {"other": ([1], [2])}, "is in a tuple"),
        ([0], {"z/deeper": [1]}, "lie within an array"),
        ([0], {"state": [1]}, "would replace nested columns"),
        ([0], {"state": {"h": [1.0]}, "state/h": [2.0]}, "twice"),
        ([0], {"terminateds": [True]}, "where the table's episodes end"),
        ([0], {"next_obs": [1.0]}, "next step's 'obs'"),
        ([0], {"obs": {"latent": [1.0]}}, "cannot add to 'obs'"),
    ]:
        # A sound name comes first, and must not be written either.
        sound = {"sound": np.ones(np.shape(ids))} if len(ids) == 1 else {}
        with pytest.raises(dr.DiskReplayError, match=message):
            overlay.update(ids, sound | values if isinstance(values, dict) else values)
    assert files(path) == before


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rewards", {"view": dr.Windows(2, returns_to_go=True)}),
        ("rewards", {"extras": ["returns_to_go"]}),
        ("source", {"where": {"source": 1}}),
        ("priorities", {"selector": dr.Prioritized()}),
    ],
)
def test_a_column_that_a_sampler_remembers_cannot_be_shadowed(store, overlay, name, options):
    earlier = dr.Sampler(store, overlay=overlay, **options)
    overlay.update([0], {name: [1]})
    for call in (lambda: earlier.sample(1), lambda: dr.Sampler(store, overlay=overlay, **options)):
        with pytest.raises(ValueError, match=f"goes by the table's own '{name}'"):
            call()


def test_a_column_that_is_added_later_must_be_alike(store, overlay):
    overlay.update([0], {"z": np.float32([9])})
    sampler = dr.Sampler(store, overlay=overlay)
    store.add_column("z", lambda steps: steps["rewards"])
    assert everything(sampler)["z"].tolist() == [9, 2, 3, 4, 5]
    store.add_column("z", lambda steps: steps["source"], replace=True)
    with pytest.raises(dr.SchemaError, match=r"float32 of shape \(\) in the overlay, but int64"):
        sampler.sample(1)


def test_names_come_with_their_first_update(store, overlay):
    view = dr.Windows(2, offsets={"z": [-1]})
    sampler = dr.Sampler(store, view, columns=["obs", "z"], overlay=overlay)
    misspelt = dr.Sampler(store, columns=["zz"], overlay=overlay)
    batches = sampler.batches(3)
    assert "z" not in next(batches)
    overlay.update([0], {"z": [7]})
    assert next(batches)["z"].shape == (3, 1)
    assert sampler.get([0, 1, 2])["z"].tolist() == [[0], [7], [0]]
    with pytest.raises(dr.SchemaError, match="Neither the table nor the overlay has a column 'zz'"):
        misspelt.sample(1)


def test_a_new_name_disturbs_neither_an_epoch_nor_priorities(store, overlay):
    shuffled = dr.Sampler(store, selector=dr.Shuffled(), overlay=overlay)
    prioritized = dr.Sampler(store, selector=dr.Prioritized(), overlay=overlay)
    prioritized.update_priorities(range(5), [0, 0, 1e9, 0, 0])
    first = shuffled.sample(2)["ids"]
    overlay.update([2], {"z": [7]})
    assert sorted([*first, *shuffled.sample(3)["ids"]]) == list(range(5))
    assert prioritized.sample(9)["z"].tolist() == [7] * 9


def test_batches_that_are_read_ahead_lag_by_exactly_the_prefetch(store):
    ids, overlay = add_steps(store, 100), dr.Overlay(store)
    overlay.update(ids, {"z": latents(ids)})
    batches = dr.Sampler(store, overlay=overlay).batches(200, prefetch=2)
    for number in range(12):
        batch = next(batches)
        assert np.array_equal(batch["z"], latents(batch["ids"], max(number - 2, 0)))
        overlay.update(ids, {"z": latents(ids, number + 1)})


def test_only_an_open_overlay_of_the_same_handle_is_taken(path, store, overlay):
    with dr.open(path) as again:
        for other in (store.table("other"), again):
            with pytest.raises(ValueError, match="Pass the same store to both"):
                dr.Sampler(other, overlay=overlay)
    with pytest.raises(TypeError, match="overlay must be an Overlay"):
        dr.Sampler(store, overlay={})
    sampler = dr.Sampler(store.table("default"), overlay=overlay)
    overlay.close()
    overlay.close()
    for call in (lambda: sampler.sample(1), lambda: overlay.update([0], {}), overlay.flush):
        with pytest.raises(ValueError, match="This overlay is closed"):
            call()


@pytest.mark.parametrize("name", [None, "run"])
def test_a_copy_sees_updates_and_makes_none(store, name):
    ids, overlay = add_steps(store, 10), dr.Overlay(store, name)
    store.flush()
    sampler, copy = pickle.loads(pickle.dumps((dr.Sampler(store, overlay=overlay), overlay)))
    assert "z" not in sampler.sample(1)
    overlay.update(ids, {"z": latents(ids)})
    assert np.array_equal(everything(sampler)["z"], latents(ids))
    with pytest.raises(PermissionError, match="copies only read"):
        copy.update(ids, {"z": latents(ids)})


def test_a_copy_notices_rows_that_were_freed_after_another_writers_commit(path):
    with dr.open(path, "a", capacity=20, flush_every=None, follow=None) as store:
        ids, overlay = add_steps(store, 20), dr.Overlay(store)
        store.flush()
        sampler = pickle.loads(pickle.dumps(dr.Sampler(store, overlay=overlay)))
        overlay.update(ids, {"z": latents(ids)})
        new_ids = add_steps(store, 10)  # Only this handle knows that they evict any.
        with dr.open(path, "a") as other:
            add_steps(other, 10)
        overlay.update(new_ids, {"y": latents(new_ids)})  # The file grows, so it frees rows.
        with pytest.raises(OSError, match="has freed the values"):
            everything(sampler)


def test_a_copy_that_lags_never_takes_a_freed_row_for_the_default(store):
    ids, overlay = add_steps(store, 20), dr.Overlay(store)
    overlay.update(ids, {"z": latents(ids)})
    store.flush()
    sampler = pickle.loads(pickle.dumps(dr.Sampler(store, overlay=overlay)))
    store.resize(5)
    overlay.flush()
    with pytest.raises(OSError, match=r"has freed the values.*refresh"):
        everything(sampler)


@pytest.mark.heavy
def test_threads_never_see_a_torn_row_or_a_default(store):
    ids, overlay = add_steps(store, 100), dr.Overlay(store)
    overlay.update(ids, {"z": latents(ids)})
    store.flush()
    own = dr.Sampler(store, overlay=overlay)
    samplers = own, pickle.loads(pickle.dumps(own))
    learner = threading.Thread(
        target=lambda: [overlay.update(ids, {"z": latents(ids, n)}) for n in range(900)]
    )
    learner.start()
    while learner.is_alive():
        for sampler in samplers:
            assert_whole_rows(everything(sampler))


@pytest.mark.heavy
@pytest.mark.parametrize("name", [None, "run"])
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_see_the_learners_updates(store, name, start):
    torch = extra("torch")
    from diskreplay.integrations.torch import BatchDataset

    store.resize(400)
    ids, overlay = add_steps(store, 400), dr.Overlay(store, name)
    overlay.update(ids, {"z": latents(ids)})
    dataset = BatchDataset(dr.Sampler(store, overlay=overlay), 8)
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=2, multiprocessing_context=start
    )
    for number, batch in enumerate(loader, 1):
        assert_whole_rows({key: value.numpy() for key, value in batch.items()})
        newest_round = int(batch["z"].max(0)[0][0]) % 1000 - 1
        overlay.update(torch.as_tensor(ids), {"z": torch.as_tensor(latents(ids, number))})
    assert newest_round >= number - 6


@pytest.mark.heavy
def test_workers_skip_the_steps_whose_rows_were_freed(store):
    torch = extra("torch")
    from diskreplay.integrations.torch import BatchDataset

    ids, overlay = add_steps(store, 400), dr.Overlay(store)
    store.resize(400)
    overlay.update(ids, {"z": latents(ids)})
    dataset = BatchDataset(dr.Sampler(store, overlay=overlay), 20)
    for number, batch in enumerate(torch.utils.data.DataLoader(dataset, None, num_workers=2)):
        assert_whole_rows({key: value.numpy() for key, value in batch.items()})
        if number == 2:
            new_ids = add_steps(store, 200)
            overlay.update(new_ids, {"z": latents(new_ids)})
            overlay.flush()


@pytest.mark.heavy
def test_ctrl_c_anywhere_in_an_update_leaves_old_or_new_rows(path):
    with dr.open(path, "a", capacity=40, flush_every=None) as store:
        overlay = dr.Overlay(store, "run")
        sampler = dr.Sampler(store, overlay=overlay)
        for point in range(10_000):
            ids = add_steps(store, 20)
            overlay.update(ids[:5], {"z": latents(ids[:5])})
            sweep = Sweep(point, interrupt, lines=True)
            try:
                sweep.run(lambda: overlay.update(ids, {"z": latents(ids, 1)}))  # noqa: B023
            except KeyboardInterrupt:
                rows = sampler.get(ids)["z"]
                old = latents(ids) * (np.arange(20) < 5)[:, None]
                assert ((rows == old).all(1) | (rows == latents(ids, 1)).all(1)).all()
            overlay.update(ids, {"z": latents(ids, 2)})
            assert np.array_equal(sampler.get(ids)["z"], latents(ids, 2))
            if not sweep.has_fired:
                break
    assert 100 < point < 9_999


def assert_whole_rows(batch):
    assert batch["z"].shape[1] == WIDTH
    assert (batch["z"] == batch["z"][:, :1]).all()
    assert (batch["z"][:, 0] > 0).all()
    assert np.array_equal(batch["z"][:, 0] // 1000, batch["ids"])
