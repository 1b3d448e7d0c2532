"""`Sampler.wait` and `RateLimiter`, between handles and between processes."""

import contextlib
import pickle
import threading
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from tests.helpers import episode, newest_index, run_python, start_python, wait_until

STEP = {"obs": 0.0, "next_obs": 0.0, "terminateds": False}
COLLECTOR = """
    store = dr.open(sys.argv[1], "a", flush_every=None)
    limiter = dr.RateLimiter(store, 8, min_steps=100, slack=512)
    while True:
        limiter.wait_to_add()
        store.add_step({"obs": 0.0, "next_obs": 0.0, "terminateds": False})
"""


def count_allowed(wait, then=lambda: None):
    """Call `wait` and `then` in turn until `wait` times out. Returns how often it did not."""
    count = 0
    with contextlib.suppress(TimeoutError):
        while wait() is None:
            then()
            count += 1
    return count


def test_wait_sees_other_handles_and_holds_up_no_other_call(store, path):
    with dr.open(path) as reader:
        sampler = dr.Sampler(reader)
        with pytest.raises(TimeoutError, match="only 0 of 3 steps"):
            sampler.wait(3, timeout=0.01)
        waiting = threading.Thread(target=sampler.wait, args=(3, 30))
        waiting.start()
        for count in (2, 4):
            store.add_episode(episode([0, 1, 2]))
            store.flush()
            wait_until(lambda: len(sampler) == count)  # noqa: B023
            assert sampler.sample(1)
        waiting.join()
        store.add_episode(episode([0, 1]))
        store.flush()
        sampler.wait(1)
        assert len(sampler) == 5


def test_collectors_go_on_when_the_table_is_emptied(store, path):
    limiter = dr.RateLimiter(store, 1, slack=3)
    assert "counting" in newest_index(path)["write_features"]
    assert count_allowed(lambda: limiter.wait_to_add(0), lambda: store.add_step(STEP)) == 3
    store.delete_episodes(store.episodes()["id"])
    assert count_allowed(lambda: limiter.wait_to_add(0), lambda: store.add_step(STEP)) == 1
    limiter.wait_to_sample(4, 0)


def test_a_wait_that_could_never_end_is_refused(store, path):
    store.add_episode(episode([0, 1]))
    store.resize(5)
    with pytest.raises(ValueError, match="capacity 5 never has 6"):
        dr.Sampler(store).wait(6)
    with (
        dr.open(path, version=store.version) as pinned,
        pytest.raises(ValueError, match="for ever"),
    ):
        dr.Sampler(pinned).wait(2)
    with pytest.raises(ValueError, match="slack must be at least 52"):
        dr.RateLimiter(store, 4, slack=10).wait_to_sample(100)


def test_both_sides_stop_at_the_slack_and_prefilled_steps_count_up_to_min_steps(location):
    with dr.open(location, "a", flush_every=None) as store, dr.open(location) as reader:
        store.add_episode({"obs": np.zeros(501), "terminateds": np.zeros(500, bool)})
        collector, learner = (dr.RateLimiter(h, 4, min_steps=10, slack=40) for h in (store, reader))

        def add():
            return count_allowed(lambda: collector.wait_to_add(0), lambda: store.add_step(STEP))

        def draw():
            return count_allowed(lambda: learner.wait_to_sample(8, 0))

        assert (add(), draw(), add(), draw()) == (10, 10, 20, 10)
        assert pickle.loads(pickle.dumps(learner)).stats() == {"steps": 40, "samples": 160}
        assert dr.RateLimiter(reader, 1, slack=1, name="new").stats() == {
            "steps": 530,
            "samples": 0,
        }
        with pytest.raises(ValueError, match="Give all its users the same"):
            dr.RateLimiter(reader, 5, min_steps=10, slack=40)


def test_one_handle_can_be_both_sides_whatever_is_evicted_or_restored(path):
    with dr.open(path, "a", capacity=5, flush_every=None) as store:
        store.tag("before")
        limiter = dr.RateLimiter(store, 2, slack=8)
        for _ in range(30):
            limiter.wait_to_add(0)
            store.add_step(STEP)
            limiter.wait_to_sample(2, 0)
        store.tag("after")
        counts = limiter.stats()
        assert counts["steps"] == 30
        limiter.wait_to_sample(1, 0)
        store.restore("before")
        assert not count_allowed(lambda: limiter.wait_to_sample(1, 0))
        assert limiter.stats() == {"steps": 0, "samples": 0}
        store.restore("after")
        assert limiter.stats() == counts


def test_a_learner_that_comes_after_the_steps_draws_on_them(store, path):
    store.add_episode({"obs": np.zeros(101), "terminateds": np.zeros(100, bool)})
    store.flush()
    with dr.open(path) as reader:
        learner, collector = (dr.RateLimiter(h, 4, min_steps=10, slack=40) for h in (reader, store))
        assert count_allowed(lambda: learner.wait_to_sample(8, 0)) == (4 * 90 + 40) // 8
        assert count_allowed(lambda: collector.wait_to_add(0), lambda: store.add_step(STEP)) == 20


def test_a_collector_that_joins_owes_nothing_for_prefilled_steps(store, path):
    store.add_episode({"obs": np.zeros(1001), "terminateds": np.zeros(1000, bool)})
    limiter = dr.RateLimiter(store, 4, min_steps=10, slack=40)
    limiter.wait_to_sample(40, 0)
    assert count_allowed(lambda: limiter.wait_to_add(0), lambda: store.add_step(STEP)) == 10
    assert count_allowed(lambda: limiter.wait_to_sample(8, 0)) == 10


LEARNER = """
    limiter = dr.RateLimiter(dr.open(sys.argv[1]), 8, slack=1000)
    for _ in range(5):
        limiter.wait_to_sample(1, 0)
"""


# Leases grow with use (1, 1, 2, 4), so a learner that is killed after 5 samples has leased 8.
@pytest.mark.parametrize(
    ("ending", "counted"), [("close", 5), ("drop", 5), ("exit", 5), ("kill", 8)]
)
def test_a_learner_that_ends_is_charged_what_it_drew(store, path, ending, counted):
    store.add_episode(episode(range(9)))
    observer = dr.RateLimiter(store, 8, slack=1000)
    if ending in ("exit", "kill"):
        last_line = "    os._exit(0)" if ending == "kill" else ""
        run_python(LEARNER + last_line, path)
    else:
        limiter = dr.RateLimiter(reader := dr.open(path), 8, slack=1000)
        for _ in range(5):
            limiter.wait_to_sample(1, 0)
        if ending == "close":
            reader.close()
        else:
            del limiter
    assert observer.stats()["samples"] == counted


@pytest.mark.parametrize("has_limiter", [False, True])
def test_collectors_go_on_until_a_waiting_sampler_can_draw(store, path, has_limiter):
    collector = dr.RateLimiter(store, 1, slack=4)
    with dr.open(path) as reader:
        sampler = dr.Sampler(reader, dr.Windows(10, pad=None))
        learner = dr.RateLimiter(reader, 1, slack=4) if has_limiter else None
        for added in (4, 4, 4, 0):
            assert (
                count_allowed(lambda: collector.wait_to_add(0), lambda: store.add_step(STEP))
                == added
            )
            with contextlib.suppress(TimeoutError):
                sampler.wait(1, 0)
        learner = learner or dr.RateLimiter(reader, 1, slack=4)
        assert (len(sampler), count_allowed(lambda: learner.wait_to_sample(1, 0))) == (3, 16)


def test_a_sampler_that_only_looks_on_does_not_lift_a_learners_limit(store, path):
    limiter = dr.RateLimiter(store, 1, slack=4)
    store.add_step(STEP)
    limiter.wait_to_sample(1, 0)
    count_allowed(lambda: limiter.wait_to_add(0), lambda: store.add_step(STEP))
    with dr.open(path) as reader, pytest.raises(TimeoutError):
        dr.Sampler(reader).wait(100, 0)
    assert not count_allowed(lambda: limiter.wait_to_add(0), lambda: store.add_step(STEP))


def test_a_wait_ends_once_a_full_table_has_turned_over_in_vain(path):
    def add_instead_of_sleeping(seconds):
        store.add_episode(episode(range(4)))

    with (
        dr.open(path, "a", capacity=6) as store,
        mock.patch("diskreplay.sampling.polling.time.sleep", add_instead_of_sleeping),
        pytest.raises(ValueError, match="can draw only 4 of its 6"),
    ):
        dr.Sampler(store, dr.Windows(2, pad=None)).wait(5)


@pytest.mark.heavy
def test_four_collectors_and_a_learner_hold_the_ratio_through_kills(path):
    dr.open(path, "a").close()
    collectors = [start_python(COLLECTOR, path) for _ in range(4)]
    drawn = 0
    try:
        for _ in range(3):
            with dr.open(path) as store:
                limiter = dr.RateLimiter(store, 8, min_steps=100, slack=512)
                sampler = dr.Sampler(store)
                for _ in range(200):
                    limiter.wait_to_sample(64, timeout=60)
                    drawn += len(sampler.sample(64)["ids"])
                    assert drawn <= 8 * (len(store) - 100) + 512
                steps = limiter.stats()["steps"]
                assert steps == len(store)
            with collectors.pop(0) as killed:
                killed.kill()
            collectors.append(start_python(COLLECTOR, path))
    finally:
        for collector in collectors:
            with collector:
                collector.kill()
    assert drawn / (steps - 100) == pytest.approx(8, rel=0.05)
