"""A dataset's state goes on as an uninterrupted run does, and `drop_last` gives equal batches."""

import io
import itertools
import json
import multiprocessing
import re
import tempfile
import traceback

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diskreplay as dr
from diskreplay.offline import Mixture
from tests.helpers import ROOT, episode, extra, start_python

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("default", "ignore:'set_vital'", "ignore:This DataLoader will"),
]

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = FORKED | {"persistent_workers": True}
SPAWNED = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
SOURCES = {
    "shuffled": lambda store, seed: dr.Sampler(store, selector=dr.Shuffled(), seed=seed),
    "uniform": lambda store, seed: dr.Sampler(store, seed=seed),
    "weighted": lambda store, seed: dr.Sampler(store, selector=dr.Weighted("episode"), seed=seed),
    "mixture": lambda store, seed: Mixture([dr.Sampler(store, seed=seed), dr.Sampler(store)]),
}


def add(store, *lengths):
    for length in lengths:
        store.add_episode(episode(range(length + 1)))
    store.flush()


def dataset_of(source, size=3, **options):
    return extra("diskreplay.integrations.torch").BatchDataset(source, size, **options)


def shuffled(store, size=3, rank=0, ranks=1, **options):
    selector = dr.Shuffled(rank=rank, world_size=ranks)
    return dataset_of(dr.Sampler(store, selector=selector, seed=0), size, **options)


def plain(dataset, **options):
    return extra("torch.utils.data").DataLoader(dataset, None, **options)


def stateful(dataset, size=None, **options):
    return extra("torchdata.stateful_dataloader").StatefulDataLoader(dataset, size, **options)


def ids(batches, count=None):
    return [batch["ids"].tolist() for batch in itertools.islice(batches, count)]


def flat(batches):
    return sorted(itertools.chain(*batches))


def saved(state):
    """The state as a checkpoint gives it back."""
    torch, file = extra("torch"), io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_refused(loader, message):
    with pytest.raises(dr.DiskReplayError, match=message) as raised:
        iter(loader)
    # The traceback holds the iterator. Left to the collector, each worker takes 5 s to end.
    traceback.clear_frames(raised.tb)
    del raised


def run(loader, holder, first_epoch=0, sets_epoch=False):
    """Train until epoch 3. Return each batch with its epoch, and a checkpoint for each moment."""
    batches, checkpoints = [], []
    for epoch in range(first_epoch, 3):
        if sets_epoch:
            loader.dataset.set_epoch(epoch)
        for batch in loader:
            batches.append((epoch, batch["ids"].tolist()))
            checkpoints.append((len(batches), epoch, holder.state_dict()))
        checkpoints.append((len(batches), epoch + 1, holder.state_dict()))
    return batches, checkpoints


@given(
    lengths=st.lists(st.integers(4, 9), min_size=1, max_size=3),
    size=st.integers(1, 4),
    kind=st.sampled_from(list(SOURCES)),
    seed=st.sampled_from([None, 0]),
    flags=st.tuples(*[st.booleans()] * 4),
    data=st.data(),
)
def test_restarts_give_the_batches_of_an_uninterrupted_run(lengths, size, kind, seed, flags, data):
    def start():
        dataset = dataset_of(SOURCES[kind](store, seed), size, drop_last=drop_last)
        loader = (stateful if is_stateful else plain)(dataset)
        return loader, loader if is_stateful else dataset

    drop_last, is_stateful, sets_epoch, saves_at_once = flags
    with tempfile.TemporaryDirectory() as folder, dr.open(folder, "a") as store:
        add(store, *lengths)
        loader, holder = start()
        first = 0, 0, holder.state_dict()
        expected, checkpoints = run(loader, holder, 0, sets_epoch)
        for _ in range(3):
            done, epoch, state = data.draw(st.sampled_from([first, *checkpoints]))
            loader, holder = start()
            holder.load_state_dict(json.loads(json.dumps(state)))
            first = 0, epoch, holder.state_dict() if saves_at_once else state
            batches, checkpoints = run(loader, holder, epoch, sets_epoch)
            assert batches == (expected := expected[done:])


def check_restarts(store, kind, before, after, moments):
    """Restart at these of the checkpoints, and then again at the first one after the restart."""

    def start(options):
        dataset = dataset_of(SOURCES[kind](store, None))
        loader = (stateful if "snapshot_every_n_steps" in options else plain)(dataset, **options)
        return loader, loader if "snapshot_every_n_steps" in options else dataset

    def restart(checkpoint, expected, sets_epoch):
        done, epoch, state = checkpoint
        extra("torch").manual_seed(0)  # So loaders get the base seeds of earlier ones.
        loader, holder = start(after)
        holder.load_state_dict(saved(state))
        batches, checkpoints = run(loader, holder, epoch, sets_epoch)
        assert batches == expected[done:]
        return checkpoints, batches

    add(store, 6, 7)
    extra("torch").manual_seed(0)
    expected, checkpoints = run(*start(before))
    for moment in moments:
        later, batches = restart(checkpoints[moment], expected, sets_epoch=moment % 2)
        for checkpoint in later[:1]:
            restart(checkpoint, batches, sets_epoch=False)


def snapshots(options, interval=1):
    return options | {"snapshot_every_n_steps": interval}


# An epoch has 5 batches and so 6 checkpoints: 10 is at the second's last batch, and 11 after it.
@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("shuffled", FORKED, PERSISTENT | {"num_workers": 3}),
        ("weighted", PERSISTENT, {}),
        ("shuffled", snapshots(FORKED), snapshots(FORKED)),
        ("uniform", snapshots(PERSISTENT), snapshots(PERSISTENT)),
        ("mixture", snapshots(PERSISTENT, 3), snapshots(PERSISTENT, 3)),
    ],
    ids=str,
)
def test_restarts_with_workers(store, kind, before, after):
    check_restarts(store, kind, before, after, [6, 10, 11])


@pytest.mark.soak
@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("interval", ["plain", None, 1, 2, 5])
@pytest.mark.parametrize("options", [FORKED, PERSISTENT | {"num_workers": 3}], ids=str)
def test_restarts_with_workers_at_every_batch(store, kind, interval, options):
    options = options if interval == "plain" else snapshots(options, interval)
    check_restarts(store, kind, options, options, range(18))


@pytest.mark.parametrize("make", [pytest.param(plain, marks=pytest.mark.soak), stateful])
def test_spawned_workers_resume(store, make):
    add(store, 13)
    loader = make(dataset_of(dr.Sampler(store)), **SPAWNED | {"multiprocessing_context": "fork"})
    expected, checkpoints = run(loader, loader if make is stateful else loader.dataset)
    loader = make(dataset_of(dr.Sampler(store)), **SPAWNED)
    holder = loader if make is stateful else loader.dataset
    holder.load_state_dict(checkpoints[1][2])
    assert run(loader, holder)[0] == expected[2:]


def test_the_dataset_counts_the_batches_of_a_resumed_stateful_loader(store):
    add(store, 30)
    expected, first = ids(shuffled(store)), stateful(shuffled(store), **FORKED)
    ids(first, 3)
    (second := stateful(shuffled(store), **FORKED)).load_state_dict(first.state_dict())
    second.state_dict()  # This starts the workers.
    assert second.dataset.state_dict()["batches_done"] == 3
    ids(second, 2)
    (third := shuffled(store)).load_state_dict(second.dataset.state_dict())
    assert ids(third) == expected[5:]


@pytest.mark.parametrize("kind", ["shuffled", "uniform"])
def test_a_resumed_epoch_keeps_its_batches_in_a_store_that_has_changed(store, path, kind):
    for _ in range(4):
        add(store, 10)
    batches = iter(dataset := dataset_of(SOURCES[kind](store, None), 8))
    next(batches)
    state, rest = dataset.state_dict(), ids(batches)
    lost = dr.Sampler(store, episodes=[1]).ids()
    add(store, 10, 10)
    store.delete_episodes([1])
    dr.compact(path)
    with dr.open(path) as reader:
        (dataset := dataset_of(SOURCES[kind](reader, None), 8)).load_state_dict(state)
        assert ids(dataset) == [[i for i in batch if i not in lost] for batch in rest]
        assert len(ids(dataset)) == 7


def test_a_resumed_weighted_sampler_goes_on_without_a_group_that_is_gone(store):
    add(store, 5, 5)
    selector = dr.Weighted("episode", {0: 1, 1: 1})
    first, second = (dataset_of(dr.Sampler(store, selector=selector)) for _ in range(2))
    ids(first, 1)
    store.delete_episodes([1])
    second.load_state_dict(first.state_dict())
    assert set(flat(ids(second))) <= set(range(5))


def test_two_datasets_over_one_sampler_keep_their_own_positions(store):
    add(store, 30)
    sampler, resumed = dr.Sampler(store), dr.Sampler(store)
    datasets, copies = ([dataset_of(source) for _ in range(2)] for source in (sampler, resumed))
    iterators = list(map(iter, datasets))
    ids(iterators[0], 2), ids(iterators[1], 5)
    for copy, dataset in zip(copies, datasets, strict=True):
        copy.load_state_dict(dataset.state_dict())
    resumed.load_state_dict(sampler.state_dict())
    assert list(map(ids, copies)) == list(map(ids, iterators))
    assert list(map(ids, copies)) == list(map(ids, datasets))


@pytest.mark.parametrize(("epoch", "count"), [(None, 2), (0, 0), (1, 2)])
def test_a_samplers_state_at_the_last_batch_repeats_no_epoch(store, epoch, count):
    add(store, 6)
    sampler, resumed = dr.Sampler(store), dr.Sampler(store)
    first = ids(dataset_of(sampler), 2)
    resumed.load_state_dict(sampler.state_dict())
    dataset = dataset_of(resumed)
    if epoch is not None:
        dataset.set_epoch(epoch)
    assert len(batches := ids(dataset)) == count
    assert batches != first


@given(
    lengths=st.lists(st.integers(20, 40), min_size=2, max_size=3),
    cuts=st.lists(st.tuples(st.integers(1, 4), st.integers(2, 5)), min_size=2, max_size=4),
    data=st.data(),
)
def test_other_ranks_and_batch_sizes_give_each_remaining_step_once(lengths, cuts, data):
    with tempfile.TemporaryDirectory() as folder, dr.open(folder, "a") as store:
        add(store, *lengths)
        left, state = set(dr.Sampler(store).ids().tolist()), None
        for number, (ranks, size) in enumerate(cuts, 1):
            is_last = number == len(cuts)
            drop_last = data.draw(st.booleans())
            count = None if is_last else data.draw(st.integers(1, 6))
            datasets = [shuffled(store, size, r, ranks, drop_last=drop_last) for r in range(ranks)]
            for dataset in datasets if state else []:
                dataset.load_state_dict(state)
            shares = [ids(dataset, count) for dataset in datasets]
            assert len(set(map(len, shares))) == 1
            for batch in itertools.chain(*shares):
                assert len(batch) == size if drop_last else 0 < len(batch) <= size
                for step in batch:
                    left.remove(step)
            state = data.draw(st.sampled_from(datasets)).state_dict()
            if not is_last and state["batches_done"] < state["epoch_plan"][0]["batch_count"]:
                add(store, 3)
                continue
            # A rank's first share may be a step short at each end of an episode.
            assert len(left) < ranks * (size + 2 * len(lengths) if drop_last else 1)
            break


def test_a_large_epoch_is_shared_out_again(store):
    add(store, 40_000)
    early = [ids(dataset := shuffled(store, 1000, rank, 2), 3) for rank in range(2)]
    for rank in range(3):
        (resumed := shuffled(store, 700, rank, 3)).load_state_dict(dataset.state_dict())
        early.append(ids(resumed))
    assert flat(itertools.chain(*early)) == list(range(40_000))


@pytest.mark.parametrize("kind", ["uniform", "weighted", "mixture"])
def test_another_batch_size_repeats_no_draws(store, kind):
    add(store, 1000)
    early = ids(dataset := dataset_of(SOURCES[kind](store, 0), 10), 4)
    (resumed := dataset_of(SOURCES[kind](store, 0), 20)).load_state_dict(dataset.state_dict())
    rest = ids(resumed)
    assert len(rest) == len(resumed) - 2
    assert len(set(flat(early)) & set(flat(rest[:2]))) < 10


def test_a_stateful_loaders_workers_go_on_with_other_ranks(store):
    add(store, 60)
    batches, state = [], {}
    for ranks, size, count in ((2, 3, 3), (3, 2, 1), (1, 4, None)):
        for rank in range(ranks):
            loader = stateful(shuffled(store, size, rank, ranks), **FORKED)
            loader.load_state_dict(state)
            batches += ids(loader, count)
        state = loader.state_dict()
    assert flat(batches) == list(range(60))


def test_a_stateful_loader_refuses_what_it_cannot_resume(store):
    add(store, 60)
    ids(loader := stateful(shuffled(store), **snapshots(FORKED, 2)), 3)
    for size, workers, message in ((4, 2, "only go on with"), (3, 3, "num_workers=2")):
        other = stateful(shuffled(store, size), **snapshots(FORKED, 2) | {"num_workers": workers})
        other.load_state_dict(loader.state_dict())
        assert_refused(other, message)


def test_another_datasets_state_is_refused_and_changes_nothing(store, tmp_path):
    add(store, 5, 5)
    expected, dataset = ids(shuffled(store)), shuffled(store)
    with dr.open(tmp_path / "other", "a") as other:
        add(other, 5, 5)
        sources = {
            "another store": dr.Sampler(other, selector=dr.Shuffled()),
            "selector='Uniform'": dr.Sampler(store),
            "n_step=2": dr.Sampler(store, dr.Transitions(n_step=2), dr.Shuffled()),
            "other `episodes`": dr.Sampler(store, selector=dr.Shuffled(), episodes=[0]),
            "of 2 samplers": SOURCES["mixture"](store, 0),
        }
        for message, source in sources.items():
            with pytest.raises(ValueError, match=message):
                dataset.load_state_dict(dataset_of(source).state_dict())
    for state in (None, dr.Sampler(store).state_dict(), dataset.state_dict() | {"epoch": -1}):
        with pytest.raises(ValueError, match="Nothing was changed"):
            dataset.load_state_dict(state)
    assert ids(dataset) == expected


@pytest.mark.parametrize("options", [{}, FORKED], ids=str)
def test_a_step_dataset_resumes_only_with_the_same_steps(store, path, options):
    def loader_at(state):
        steps = extra("diskreplay.integrations.torch").StepDataset(dr.Sampler(store))
        (loader := stateful(steps, 4, shuffle=True, **options)).load_state_dict(state)
        return loader

    add(store, 10), add(store, 10)
    next(batches := iter(loader := loader_at({})))
    state = saved(loader.state_dict())
    dr.compact(path)
    store.refresh()
    assert ids(loader_at(state)) == ids(iter(batches.__next__, None))
    add(store, 1)
    assert_refused(loader_at(state), "indexes would mean other steps")


@pytest.mark.parametrize("kind", SOURCES)
def test_drop_last_gives_full_batches_though_steps_are_deleted(store, kind):
    add(store, 7, 43)
    batches = iter(dataset := dataset_of(SOURCES[kind](store, 0), 4, drop_last=True))
    count, early = len(dataset), ids(batches, 1)
    store.delete_episodes([1])
    rest = ids(batches)
    assert count == (25 if kind == "mixture" else 12)
    assert list(map(len, early + rest)) == [4] * count
    assert max(flat(rest)) < (14 if kind == "mixture" else 7)


def test_drop_last_leaves_out_other_steps_in_each_epoch(store):
    add(store, 23)
    ranks = [shuffled(store, 5, rank, 2, drop_last=True) for rank in range(2)]
    epochs = [flat(ids(ranks[0]) + ids(ranks[1])) for _ in range(8)]
    assert {(len(steps), len(set(steps))) for steps in epochs} == {(20, 20)}
    assert set(flat(epochs)) == set(range(23))


@pytest.mark.parametrize("kind", SOURCES)
def test_drop_last_refuses_fewer_steps_than_a_batch(store, kind):
    add(store, 3)
    dataset = dataset_of(SOURCES[kind](store, 0), 7, drop_last=True)
    for use in (len, ids):
        with pytest.raises(dr.EmptyError, match="an epoch needs 7 steps"):
            use(dataset)
    add(store, 4)
    assert set(map(len, ids(dataset))) == {7}


RANK = """
    import itertools, json, torch
    from diskreplay.integrations.torch import BatchDataset
    from torchdata.stateful_dataloader import StatefulDataLoader
    rank, report = int(sys.argv[3]), {}
    torch.distributed.init_process_group("gloo", sys.argv[2], rank=rank, world_size=2)

    def start(version, state=None, size=4, workers=0):
        sampler = dr.Sampler(dr.open(sys.argv[1], version=version), selector=dr.Shuffled(), seed=0)
        dataset = BatchDataset(sampler, size, drop_last=True)
        if state:
            dataset.load_state_dict(state)
        loader = torch.utils.data.DataLoader(dataset, None, num_workers=workers)
        return dataset, (batch["ids"].tolist() for batch in loader)

    def attempt(*arguments, **options):
        try:
            return list(start(*arguments, **options)[1])
        except ValueError as error:
            return str(error)

    for name, last in (("grown", "later"), ("deleted", "deleted")):
        dataset, batches = start(["earlier", last][rank], workers=2 * rank)
        early = list(itertools.islice(batches, 3))
        states = [None, None]
        torch.distributed.all_gather_object(states, dataset.state_dict())
        report[name] = {"early": early, "rest": list(batches), "state": states[0]}
        report[name]["own"] = attempt("later", states[rank])
        report[name]["resized"] = attempt("later", states[0], size=2)
        if name == "grown":
            report[name]["first"] = attempt("later", states[0], workers=1)
    state = None if rank else report["grown"]["state"]
    report["partly loaded"] = attempt("later", state, size=2)
    first, second = (StatefulDataLoader(start("later")[0], None, num_workers=2) for _ in range(2))
    list(itertools.islice(batches := iter(first), 3))
    torch.distributed.all_gather_object(states, first.state_dict())
    second.load_state_dict(states[0])
    report["stateful"] = [
        [batch["ids"].tolist() for loop in loops for batch in loop]
        for loops in ([iter(batches.__next__, None), first], [second, second])
    ]
    print(json.dumps(report))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""


def test_distributed_ranks_resume_from_their_own_states_or_the_firsts(
    store, path, tmp_path, monkeypatch
):
    extra("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for tag, lengths in (("earlier", [8, 40]), ("later", [9])):
        add(store, *lengths)
        store.tag(tag)
    store.delete_episodes([0])
    store.tag("deleted")
    ranks = [start_python(RANK, path, (tmp_path / "meet").as_uri(), rank) for rank in range(2)]
    reports = [json.loads(rank.communicate()[0]) for rank in ranks]
    grown, deleted = ([report[name] for report in reports] for name in ("grown", "deleted"))
    for rank in grown:
        assert np.shape(rank["rest"]) == (3, 4)
        assert rank["own"] == rank["first"] == rank["rest"]
    for rank in deleted:
        assert rank["own"] == rank["rest"]
        assert "fits only rank 0" in rank["resized"]
    assert all("Only some of the 2 ranks" in report["partly loaded"] for report in reports)
    for expected, resumed in (report["stateful"] for report in reports):
        assert (resumed, len(resumed)) == (expected, 4 + 7)
    early = grown[0]["early"] + grown[1]["early"]
    assert flat(early + grown[0]["resized"] + grown[1]["resized"]) == list(range(48))
    with dr.open(path, version="later") as reader:
        (alone := shuffled(reader)).load_state_dict(grown[0]["state"])
        assert flat(early + ids(alone)) == list(range(48))


@pytest.mark.parametrize("number", [0, 1])
def test_the_manuals_loops_go_on_after_a_stop(store, tmp_path, number):
    def train_until(stop, file):
        def train(batch):
            if len(batches) == stop:
                raise InterruptedError
            batches.append(batch["ids"].tolist())

        batches = []
        names = {"dr": dr, "store": store, "checkpoint": tmp_path / file, "train": train}
        try:
            exec(code, names)  # noqa: S102
        except InterruptedError:
            assert len(batches) == stop
        return batches

    extra("torchdata")
    add(store, 800)
    code = re.findall(r"```py\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.S)[number]
    expected = train_until(None, "whole")
    assert np.shape(expected) == (9, 256)
    assert [batch for stop in (2, 1, None) for batch in train_until(stop, "parts")] == expected


def test_loaders_with_one_base_seed_are_counted_apart(store):
    add(store, 30)
    seeded = (extra("torch").Generator().manual_seed(0) for _ in range(2))
    train, other = (plain(shuffled(store), generator=each, **PERSISTENT) for each in seeded)
    ids(train), ids(other), ids(train, 4)
    state = train.dataset.state_dict()
    assert (state["epoch"], state["batches_done"]) == (1, 4)


def test_a_load_in_worker_init_fn_is_refused(store):
    def load_in_first(worker):
        if worker == 0:
            dataset.load_state_dict(dataset_state)

    add(store, 30)
    ids(first := stateful(shuffled(store), **FORKED), 2)
    dataset_state = first.dataset.state_dict() | {"workers": 2}
    loader = stateful(
        dataset := shuffled(store), worker_init_fn=load_in_first, timeout=20, **FORKED
    )
    assert_refused(loader, "Call it in the training process")


@pytest.mark.parametrize("options", [{}, FORKED, PERSISTENT], ids=str)
def test_a_look_at_one_batch_keeps_the_loaded_position(store, options):
    add(store, 15)
    expected = ids(shuffled(store))
    ids(first := shuffled(store), 2)
    (dataset := shuffled(store)).load_state_dict(first.state_dict())
    next(iter(loader := plain(dataset, **options)))
    for rest in (expected[2:], expected):
        dataset.set_epoch(0)
        assert ids(loader) == rest


@pytest.mark.parametrize("options", [{}, FORKED], ids=str)
def test_an_iterator_that_is_dropped_unused_skips_nothing(store, options):
    add(store, 15)
    ids(batches := iter(first := shuffled(store)), 2)
    (dataset := shuffled(store)).load_state_dict(first.state_dict())
    iter(loader := plain(dataset, **options))
    assert ids(loader) == ids(batches)


def test_a_new_iterator_leaves_an_abandoned_epoch_before_its_workers_ask(store):
    add(store, 15)
    may_start = multiprocessing.get_context("fork").Event()
    may_start.set()
    ids(loader := plain(shuffled(store), worker_init_fn=lambda _: may_start.wait(20), **FORKED), 2)
    may_start.clear()
    batches, state = iter(loader), loader.dataset.state_dict()
    may_start.set()
    (resumed := shuffled(store)).load_state_dict(state)
    assert ids(resumed) == ids(batches)


def test_a_mixture_resumes_only_with_the_same_shares(store):
    def mixed(*shares):
        return dataset_of(Mixture([dr.Sampler(store), dr.Sampler(store)], shares))

    add(store, 10)
    state = saved(mixed(1, 3).state_dict())
    mixed(0.1, 0.3).load_state_dict(state)
    with pytest.raises(ValueError, match=r"shares=\[0.25, 0.75\]"):
        mixed(3, 1).load_state_dict(state)
