"""`where`, `newest` and `Weighted` by a column: frequencies, refusals, states, and what is read."""

import contextlib
import enum
import gc
import itertools
import json
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.offline import Mixture
from diskreplay.read.row_reader import RowReader
from tests.helpers import assert_frequencies, extra
from tests.sweeping import Sweep, interrupt

STEP = dr.Windows(1)


def steps(start, stop):
    """Steps whose columns follow from their `obs`, in episodes of 10."""
    numbers = np.arange(start, stop)
    return {
        "obs": numbers.astype(np.float32),
        "terminateds": numbers % 10 == 9,
        "keep": numbers % 3 == 0,
        "source": (numbers % 4 // 2 + (numbers % 8 == 7)).astype(np.uint8),
        "info": {"who": ["human" if number % 5 == 0 else "robot" for number in numbers]},
        "pair": np.zeros((len(numbers), 2), int),
        "boxed": (numbers % 2)[:, None],
    }


@pytest.fixture(autouse=True, scope="module")
def _without_waiting_for_the_disk():
    with mock.patch("os.fsync"):
        yield


@pytest.fixture
def filled(store):
    store.add(steps(0, 40))
    return store


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The steps of `filled`, flushed, for the tests that change nothing."""
    with dr.open(tmp_path_factory.mktemp("stored"), "a") as store:
        store.add(steps(0, 40))
        store.flush()
        yield store


def drawable(sampler):
    return sampler.get(sampler.ids())["obs"].ravel().astype(int).tolist()


def drawn(source, count=4000):
    return source.sample(count)["obs"].ravel().astype(int).tolist()


def chances(masses):
    return {number: mass / sum(masses.values()) for number, mass in masses.items()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"where": "keep", "newest": 10}, [30, 33, 36, 39]),
        ({"where": {"keep": np.False_, "info/who": "human"}}, [5, 10, 20, 25, 35]),
        ({"where": {"source": np.array([2]), "boxed": {np.int8(1)}}}, [7, 15, 23, 31, 39]),
        ({"where": {"source": enum.IntEnum("Source", "A B").B}, "newest": 2.0}, [39]),
        ({"where": {"source": range(2, 9)}, "episodes": [0, 2], "newest": 30}, [23]),
        ({"where": {}, "newest": 99}, list(range(40))),
        ({"selector": dr.Weighted("info/who", {"human": 1}), "where": "keep"}, [0, 15, 30]),
    ],
)
def test_the_drawable_steps(stored, options, expected):
    sampler = dr.Sampler(stored, STEP, **options)
    assert drawable(sampler) == expected
    assert drawable(pickle.loads(pickle.dumps(sampler))) == expected


def test_any_byte_but_0_is_true_in_a_boolean_column(store):
    """A mask of 0 and 255 keeps those bytes when it is viewed as booleans."""
    store.add(steps(0, 300) | {"keep": np.uint8([0, 1, 255] * 100).view(bool)})
    for _ in ("unflushed", "flushed"):
        assert drawable(dr.Sampler(store, STEP, where="keep")) == [n for n in range(300) if n % 3]
        by_keep = dr.Sampler(store, STEP, dr.Weighted("keep"), seed=0)
        assert_frequencies([n % 3 for n in drawn(by_keep)], {0: 0.5, 1: 0.25, 2: 0.25})
        store.flush()


def test_frequencies(stored):
    kept = range(12, 40, 3)
    options = {"where": "keep", "newest": 30, "seed": 0}
    assert_frequencies(drawn(dr.Sampler(stored, STEP, **options)), chances(dict.fromkeys(kept, 1)))
    by_episode = dr.Sampler(stored, STEP, dr.Weighted("episode"), **options)
    assert_frequencies(drawn(by_episode), chances({n: 3 if n >= 30 else 4 for n in kept}))
    prioritized = dr.Sampler(stored, STEP, dr.Prioritized(alpha=1, eps=0), **options)
    prioritized.update_priorities(dr.Sampler(stored, STEP).ids(), np.arange(40))
    assert_frequencies(drawn(prioritized), chances({n: n for n in kept}))


@pytest.mark.parametrize("shares", [None, {0: 8, np.int64(1): 1, 2: 3}, {0: 1, 1: 0, 2: 1}])
def test_frequencies_of_groups(stored, shares):
    sources = steps(0, 40)["source"].tolist()
    masses = [(1 if shares is None else shares[s]) / sources.count(s) for s in sources]
    sampler = dr.Sampler(stored, STEP, dr.Weighted("source", shares), seed=0)
    assert_frequencies(drawn(sampler), chances(dict(enumerate(masses))))


def test_the_view_reads_steps_that_are_left_out_but_random_goals_are_drawable(stored):
    options = {"where": "keep", "newest": 7, "seed": 0}
    windows = dr.Sampler(stored, dr.Windows(2, pad=None, burn_in=1), **options)
    assert windows.get(windows.ids())["obs"].tolist() == [[32, 33, 34], [35, 36, 37]]
    goals = {"next": dr.Goals("obs", final=1), "any": dr.Goals("obs", random=1)}
    batch = dr.Sampler(
        stored, dr.Transitions(goals=goals), dr.Weighted("source"), **options
    ).sample(99)
    assert ({*batch["next"]}, {*batch["any"]}) == ({39}, {33, 36, 39})


def test_ranks_share_the_matching_steps(stored):
    selectors = [dr.Shuffled(rank=rank, world_size=2) for rank in range(2)]
    samplers = [dr.Sampler(stored, STEP, selector, where="keep", seed=0) for selector in selectors]
    batches = [batch["obs"] for sampler in samplers for batch in sampler.epoch(4)]
    assert sorted(np.concatenate(batches).ravel()) == list(range(0, 40, 3))


def test_a_mixture_of_filters_and_batches_that_are_read_ahead(filled):
    samplers = [dr.Sampler(filled, STEP, where={"source": 2}), dr.Sampler(filled, STEP, newest=2)]
    assert set(drawn(Mixture(samplers), 400)) == {7, 15, 23, 31, 38, 39}
    batches = dr.Sampler(filled, STEP, where="keep").batches(50)
    assert next(batches)["keep"].all()
    filled.add_column("keep", lambda episode: ~episode["keep"], replace=True)
    assert (next(batches)["obs"] % 3).all()


@pytest.mark.parametrize(
    "selector", [dr.Uniform(), dr.Shuffled(), dr.Prioritized(), dr.Weighted("info/who")]
)
def test_a_state_resumes_after_unflushed_streams_were_stored(filled, path, selector):
    sampler = dr.Sampler(filled, STEP, selector, where={"source": [1, 0]}, newest=50, seed=0)
    for start in range(40, 70, 3):
        filled.add_vector_step(steps(start, start + 3))
        sampler.sample(3)
    state, expected = json.loads(json.dumps(sampler.state_dict())), drawn(sampler, 99)
    filled.flush()
    with dr.open(path) as other:
        resumed = dr.Sampler(other, STEP, selector, where={"source": (0, 1, 1)}, newest=50)
        resumed.load_state_dict(state)
        assert drawn(resumed, 99) == expected


def test_a_state_needs_the_same_filter(stored):
    options = [{}, {"where": "keep"}, {"where": {"keep": False}}, {"newest": 5}]
    samplers = [dr.Sampler(stored, **chosen) for chosen in options]
    assert not {"where", "newest"} & samplers[0].state_dict()["options"].keys()
    for sampler in samplers:
        for other in set(samplers) - {sampler}:
            with pytest.raises(ValueError, match=r"of a sampler with (where|newest)="):
                sampler.load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "kept"}, "where needs a stored column. There is no column 'kept'"),
        ({"where": "next_obs"}, "no column 'next_obs'"),
        ({"where": {"meta/task": "a"}}, "pass their ids as episodes="),
        ({"where": {"episode_ids": 0}}, "pass their ids as episodes="),
        ({"where": "obs"}, "'obs' holds float32"),
        ({"where": {"pair": 0}}, r"'pair' holds int64 of shape \(2,\)"),
        ({"where": "info"}, "'info' consists of several"),
        ({"where": "source"}, "True in column 'source', which holds uint8"),
        ({"where": {"source": [1, True]}}, "True in column 'source'"),
        ({"where": {"source": "1"}}, "'1' in column 'source'"),
        ({"where": {"source": 256}}, "256 in column 'source'"),
        ({"where": {"keep": 1}}, "1 in column 'keep', which holds bool"),
        ({"where": {"info/who": 0}}, "0 in column 'info/who', which holds text"),
        ({"where": {"source": []}}, "is empty"),
        ({"where": {"source": 0.5}}, r"where\['source'\] must be an integer"),
        ({"where": {"source": [[1]]}}, "must be an integer"),
        ({"where": ["keep"]}, "where must be"),
        ({"where": {0: 1}}, "name in where must be text"),
        ({"newest": 0}, "newest must be at least 1"),
        ({"newest": True}, "newest must be a whole number"),
        ({"selector": dr.Weighted("task")}, "Weighted needs a stored column.*'task'"),
        ({"selector": dr.Weighted("episodes")}, 'pass "episode" or "meta/KEY"'),
        ({"selector": dr.Weighted("obs")}, "Weighted needs .* 'obs' holds float32"),
        ({"selector": dr.Weighted("source", {"0": 1})}, "'0' in column 'source'"),
        (
            {"selector": dr.Weighted("source", {0: 1, 1: 1}), "where": {"source": 1}},
            "share to 0 in column 'source', which where leaves out",
        ),
    ],
)
def test_refusals(stored, options, message):
    with pytest.raises(ValueError, match=message):
        dr.Sampler(stored, **options)


def test_a_sampler_that_is_older_than_the_columns_checks_them_later(store):
    wrong, right = (dr.Sampler(store, STEP, where=name) for name in ("kept", "keep"))
    assert len(wrong) == 0
    store.add(steps(0, 4))
    assert drawable(right) == [0, 3]
    for _ in range(2):
        with pytest.raises(dr.SchemaError, match="'kept'"):
            wrong.sample(1)


def test_episode_keeps_its_meaning_beside_a_column_of_that_name(store):
    store.add(steps(0, 11) | {"episode": np.zeros(11, int)})
    sampler = dr.Sampler(store, STEP, dr.Weighted("episode"), seed=0)
    assert_frequencies(drawn(sampler), chances(dict.fromkeys(range(10), 1) | {10: 10}))


def test_an_empty_selection_names_its_cause(stored):
    with pytest.raises(dr.EmptyError, match=r"with where=\{'source': \[0\]\} and newest=2 there"):
        dr.Sampler(stored, where={"source": 0}, newest=2).sample(1)
    with pytest.raises(dr.EmptyError, match=r"none with a share.*column 'source'"):
        dr.Sampler(stored, selector=dr.Weighted("source", {9: 1})).sample(1)
    with pytest.raises(dr.EmptyError, match='shares has "humna", of which no step'):
        dr.Sampler(stored, selector=dr.Weighted("info/who", {"humna": 1, "robot": 1})).sample(1)


def test_waiting_counts_the_matching_steps(stored):
    sampler = dr.Sampler(stored, STEP, where="keep", newest=10)
    sampler.wait(4, timeout=0)
    with pytest.raises(TimeoutError, match="only 4 of 5"):
        sampler.wait(5, timeout=0)
    with pytest.raises(ValueError, match="newest=10 never has 11"):
        sampler.wait(11)


def test_more_groups_than_a_byte_can_number_come_and_go(path):
    with dr.open(path, "a", capacity=1500) as store:
        sampler = dr.Sampler(store, STEP, dr.Weighted("group"), seed=0)
        for start, stop in ((0, 200), (200, 400), (400, 3000), (3000, 3002)):
            numbers = np.arange(start, stop)
            store.add({"obs": numbers, "group": -numbers // 2, "terminateds": numbers % 9 == 0})
            assert set(drawn(sampler, 30_000)) == set(range(max(stop - 1500, 0), stop))


@pytest.mark.parametrize("options", [{"where": "keep"}, {"selector": dr.Weighted("source")}])
def test_only_new_steps_are_read_through_commits_trims_and_merges(path, options):
    """They are read past the cache, too."""
    with (
        mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", 0),
        mock.patch.object(RowReader, "scan", autospec=True, side_effect=RowReader.scan) as scan,
        dr.open(path, "a", capacity=200, flush_every=None) as store,
    ):
        store.add(steps(0, 200))
        store.flush()
        sampler = dr.Sampler(store, STEP, **options)
        for start in range(200, 400, 20):
            store.add(steps(start, start + 20))
            store.flush()
            if start == 300:
                dr.compact(path)
                store.refresh()
            sampler.sample(1)
    assert sum(len(call.args[2]) for call in scan.call_args_list) == 400


@pytest.mark.heavy
@pytest.mark.parametrize("selector", [dr.Prioritized(), dr.Weighted("source")])
def test_an_interrupt_anywhere_in_catching_up_changes_no_draw(tmp_path, selector):
    for point in itertools.count(0, 3):
        with (
            mock.patch("diskreplay.read.catalog_updater.DEAD_STEPS_KEPT", 0),
            dr.open(tmp_path / str(point), "a", capacity=40, flush_every=None) as store,
        ):
            store.add(steps(0, 35))
            store.flush()
            store.add(steps(35, 40))
            sampler = dr.Sampler(store, STEP, selector, where="keep", newest=38, seed=0)
            store.add(steps(40, 60))
            store.flush()
            len(dr.Sampler(store))  # This trims the catalog.
            sweep = Sweep(point, interrupt, lines=True)
            with contextlib.suppress(KeyboardInterrupt):
                sweep.run(sampler.ids)
            store.add(steps(60, 63))
            assert sorted(set(drawn(sampler))) == drawable(sampler) == list(range(27, 63, 3))
        if not sweep.has_fired:
            break
    assert point > 100


@pytest.mark.heavy
@pytest.mark.parametrize("options", [{"where": "keep"}, {"selector": dr.Weighted("source")}])
def test_a_few_bytes_a_step(store, options):
    numbers = np.arange(4_000_000)
    store.add({"terminateds": numbers % 999 == 0, "keep": numbers % 9 > 0, "source": numbers % 50})
    store.flush()
    dr.Sampler(store, STEP)
    tracemalloc.start()
    try:
        dr.Sampler(store, STEP, **options).sample(256)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * len(numbers)


@pytest.mark.heavy
@pytest.mark.parametrize("workers", [0, 2])
def test_datasets(stored, workers):
    loader = extra("torch").utils.data.DataLoader
    datasets = extra("diskreplay.integrations.torch")

    def loaded(dataset, batch_size=None):
        batches = loader(dataset, batch_size=batch_size, num_workers=workers)
        return sorted(number for batch in batches for number in batch["obs"].ravel().tolist())

    def sampler(selector):
        return dr.Sampler(stored, STEP, selector, where="keep", newest=30, seed=0)

    kept = list(range(12, 40, 3))
    assert loaded(datasets.StepDataset(sampler(dr.Uniform())), 4) == kept
    assert loaded(datasets.BatchDataset(sampler(dr.Shuffled()), 4)) == kept
    assert set(loaded(datasets.BatchDataset(sampler(dr.Uniform()), 400))) == set(kept)
    by_source = sampler(dr.Weighted("source", {2: 1}))
    assert set(loaded(datasets.BatchDataset(by_source, 400))) == {15, 39}


@pytest.mark.heavy
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_go_on_without_a_group_that_has_lost_its_steps(filled, context):
    def loader(shares):
        sampler = dr.Sampler(filled, STEP, dr.Weighted("source", shares), newest=4, seed=0)
        dataset = extra("diskreplay.integrations.torch").BatchDataset(sampler, 99)
        options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": context}
        return extra("torch").utils.data.DataLoader(dataset, **options)

    def sources(batches):
        filled.flush()
        return {source for batch in batches for source in batch["source"].ravel().tolist()}

    batches = loader({0: 1, 2: 1})
    assert sources(batches) == {0, 2}
    filled.add(steps(40, 44))
    assert sources(batches) == {0}
    with pytest.raises(dr.EmptyError, match="shares has 2, of which no step"):
        sources(loader({0: 1, 2: 1}))


def add_rollout(store, first_time, length, envs, as_vector=True):
    for time in range(first_time, first_time + length):
        columns = {"time": np.full(envs, time), "terminateds": (np.arange(envs) + time) % 23 == 0}
        if as_vector:
            store.add_vector_step(columns)
        else:
            for env in range(envs):
                store.add_step({name: rows[env] for name, rows in columns.items()}, env)


@pytest.mark.parametrize(("envs", "length", "as_vector"), [(8, 33, True), (3, 7, False)])
def test_the_newest_steps_of_several_environments_are_the_last_rollout(
    store, envs, length, as_vector
):
    sampler = dr.Sampler(store, newest=envs * length)
    for first_time in range(0, 4 * length, length):
        add_rollout(store, first_time, 2, envs, as_vector)
        if first_time == length:
            store.flush()
        add_rollout(store, first_time + 2, length - 2, envs, as_vector)
        times = sampler.get(sampler.ids())["time"]
        assert sorted(times) == np.arange(first_time, first_time + length).repeat(envs).tolist()


def test_between_rollouts_the_newest_steps_are_off_by_at_most_a_tenth(store):
    sampler = dr.Sampler(store, newest=640)
    for time in range(0, 500, 7):
        add_rollout(store, time, 7, envs=4)
        assert sampler.get(sampler.ids())["time"].min() >= time + 7 - 176


def test_newest_shortens_no_timeslice_once_its_sampler_is_gone(store):
    closed = dr.Sampler(store, newest=1)
    closed.close()
    dr.Sampler(store, newest=1)
    gc.collect()
    add_rollout(store, 1, 15, envs=4)
    store.flush()
    assert store.stats()["timeslices"] == 4


def test_a_small_newest_makes_timeslices_no_shorter_than_a_rollout(store):
    sampler = dr.Sampler(store, newest=10)
    add_rollout(store, 1, 15, envs=2)
    store.flush()
    assert sorted(sampler.get(sampler.ids())["time"]) == np.arange(11, 16).repeat(2).tolist()
    assert store.stats()["timeslices"] == 6


def test_a_run_with_newest_resumes_from_a_tag_with_the_same_batches(path):
    def later_batches(store, sampler):
        batches = []
        for time in range(23, 70):
            add_rollout(store, time, 1, envs=4)
            batches.append(sampler.sample(8)["time"].tolist())
        return batches

    with dr.open(path, "a", flush_every=None) as store:
        sampler = dr.Sampler(store, newest=60, seed=0)
        add_rollout(store, 0, 23, envs=4)
        for env in range(4):
            store.end_episode(env)
        store.tag("checkpoint")
        state = sampler.state_dict()
        uninterrupted = later_batches(store, sampler)
        store.restore("checkpoint")
        sampler.load_state_dict(state)
        assert later_batches(store, sampler) == uninterrupted
    with dr.open(path, "a", flush_every=None) as store:
        store.restore("checkpoint")
        sampler = dr.Sampler(store, newest=60)
        sampler.load_state_dict(state)
        assert later_batches(store, sampler) == uninterrupted
