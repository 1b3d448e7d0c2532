import collections
import contextlib
import gc
import json
import mmap
import os
import sys
import tracemalloc
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.diagnostics import check_memory_leaks, find_leaks, leaks
from diskreplay.rllib import PrioritizedReplayBuffer
from diskreplay_cli.leak_workloads import WORKLOADS
from tests import cli
from tests.helpers import ROOT


def test_a_python_leak_is_found_where_it_is_made():
    kept = []
    worst, *_ = find_leaks(lambda: kept.append(bytes(500)), 20)
    assert worst.traceback[-1].filename == __file__
    assert (len(worst.hist), len(kept)) == (60, 120)
    assert worst.slope == pytest.approx(540, rel=0.05)


def test_a_leak_of_small_tuples_is_found():
    kept = [None]

    def code():
        kept[0] = kept[0], None

    (suspect,) = find_leaks(code, 40, 1)
    assert suspect.slope == pytest.approx(sys.getsizeof(kept[0]), rel=0.05)


def nested(depth, action):
    return nested(depth - 1, action) if depth else action()


@pytest.mark.heavy
def test_a_leak_that_the_screening_finds_is_reported_in_full():
    kept = []
    (suspect,) = find_leaks(lambda: nested(30, lambda: kept.append(bytes(500))), 100, 2)
    assert (len(suspect.traceback), len(suspect.hist)) == (20, 200)


@pytest.mark.heavy
def test_the_screening_tells_a_leak_from_noise_that_the_same_helper_allocates():
    kept, noise, random = [], {}, np.random.default_rng(0)

    def code():
        noise["now"] = np.ones(random.integers(100_000))
        kept.append(np.ones(1))

    worst, *_ = find_leaks(code, 100, 1)
    assert worst.traceback[-2].lineno == code.__code__.co_firstlineno + 2


@pytest.mark.heavy
def test_the_screening_sees_a_leak_whose_innermost_frames_make_noise_too():
    kept, noise, random = [], {}, np.random.default_rng(0)

    def code():
        kept.append(json.dumps(["x" * 1000]))
        noise[random.integers(8)] = json.dumps(["x" * random.integers(200_000)])

    worst, *_ = find_leaks(code, 100, 1, warmup=60)
    assert worst.slope == pytest.approx(1050, rel=0.05)


def test_clean_code_is_only_screened():
    depths = []
    assert find_leaks(lambda: depths.append(tracemalloc.get_traceback_limit()), 100) == []
    assert depths == [3] * 100


def test_sizes_are_those_of_tracemallocs_own_statistics():
    tracemalloc.start(20)
    kept = [nested(depth % 7, lambda: bytes(100)) for depth in range(300)]
    snapshot = tracemalloc.take_snapshot()
    tracemalloc.stop()
    sizes = {frames: sum(each) for frames, each in leaks._blocks_by_traceback(snapshot).items()}
    assert sum(sizes.values()) > 100 * len(kept)
    assert {tracemalloc.Traceback(frames): size for frames, size in sizes.items()} == {
        group.traceback: group.size for group in snapshot.statistics("traceback")
    }


def test_names_in_the_interpreters_cache_are_no_leak():
    def code():
        for _ in range(20):
            getattr(code, "".join(["miss", "ing"]), None)

    assert find_leaks(code, 30, 1) == []


def test_a_native_leak_is_found():
    kept = []

    def leak():
        kept.append(mmap.mmap(-1, 100_000))
        kept[-1].write(b"x" * 100_000)

    worst, *_ = find_leaks(leak, 20)
    assert "resident memory" in str(worst.traceback)
    assert worst.slope == pytest.approx(100_000, rel=0.1)


def test_a_descriptor_leak_is_found():
    kept = []
    (suspect,) = find_leaks(lambda: kept.append(os.open(os.devnull, os.O_RDONLY)), 10)
    for descriptor in kept:
        os.close(descriptor)
    assert "descriptors" in str(suspect.traceback)
    assert suspect.slope == pytest.approx(1)


@pytest.mark.heavy
def test_a_small_leak_among_many_large_allocations_is_found():
    kept, large = [], {}
    source = "\n".join(f"large[{line}] = bytes(50_000)" for line in range(150))
    fill = compile(source, "large.py", "exec")

    def code():
        exec(fill, {"large": large})  # noqa: S102
        kept.append(bytes(100))

    assert [s.traceback[-1].filename for s in find_leaks(code, 20, 2)] == [__file__]


def test_garbage_cycles_are_no_leak():
    def code():
        cycle = [bytes(5000)]
        cycle.append(cycle)

    gc.disable()
    try:
        assert find_leaks(code, 50, 1) == []
    finally:
        gc.enable()


@pytest.mark.heavy
@pytest.mark.parametrize(("size", "options"), [(20, {}), (90, {}), (500, {"warmup": 500})])
def test_a_cache_that_is_still_filling_is_no_leak(size, options):
    cache = collections.deque(maxlen=size)
    assert find_leaks(lambda: cache.append(bytes(1000)), 30, **options) == []


@pytest.mark.heavy
def test_a_cache_that_each_trial_empties_is_no_leak():
    cache = collections.deque(maxlen=55)
    assert find_leaks(lambda: cache.append(bytes(1000)), 30, 3, cache.clear) == []


@pytest.mark.heavy
def test_a_filling_store_cache_is_no_leak(store):
    store.add_episode({"obs": np.ones((20_000, 1000), np.float32)})
    store.flush()
    assert not check_memory_leaks(SimpleNamespace(buffer=store), repeats=20)


@pytest.mark.parametrize("was_tracing", [False, True])
def test_the_tracing_state_is_restored_after_an_error(was_tracing):
    if was_tracing:
        tracemalloc.start()
    with pytest.raises(ZeroDivisionError):
        find_leaks(lambda: 1 / 0, 5)
    assert tracemalloc.is_tracing() == was_tracing
    tracemalloc.stop()


class OldGymEnv:
    action_space = observation_space = gymnasium.spaces.Box(0, 1, (2,))

    def __init__(self):
        self.kept = []

    def reset(self):
        self.kept.append(bytes(1000))

    def step(self, action):
        return action, 0.0, False, {}


class Policy:
    observation_space = OldGymEnv.observation_space

    def __init__(self):
        self.kept, self.shapes = [], set()

    def model(self, batch):
        self.shapes.add(batch["obs"].shape)

    compute_actions_from_input_dict = model

    def learn_on_batch(self, batch):
        self.kept.append(bytes(100 * batch.count))


@pytest.mark.heavy
def test_the_categories_of_an_rllib_algorithm():
    env, policy = OldGymEnv(), Policy()
    worker = SimpleNamespace(
        async_env=SimpleNamespace(get_sub_environments=lambda: [env]),
        policy_map={"default_policy": policy},
        sample=list,
        get_metrics=list,
    )
    algorithm = SimpleNamespace(
        workers=SimpleNamespace(local_worker=lambda: worker), config={"horizon": 3}
    )
    assert list(check_memory_leaks(algorithm, repeats=10)) == ["env", "policy"]
    assert policy.shapes == {(10, 2), (1, 2)}
    worker.async_env = None
    with pytest.raises(ValueError, match="no 'env'"):
        check_memory_leaks(algorithm)


def test_a_clean_plain_object():
    with PrioritizedReplayBuffer() as buffer:
        buffer.add({"obs": [1]}, None)
        target = SimpleNamespace(env=gymnasium.make("CartPole-v1"), buffer=buffer, model=np.sum)
        assert not check_memory_leaks(target, repeats=30)


@pytest.mark.parametrize(
    ("to_check", "message"), [(["evn"], "must be one of"), (["model"], "no 'model'")]
)
def test_a_misspelt_or_missing_category_is_refused(to_check, message):
    with pytest.raises(dr.DiskReplayError, match=message):
        check_memory_leaks(SimpleNamespace(env=OldGymEnv()), to_check)


EXPERIMENTS = """
import os, types
kept = []
def clean(config):
    assert (config["env"], config["create_env_on_driver"]) == ("Env-v0", True)
    return types.SimpleNamespace(buffer=list, stop=lambda: print("stopped"))
def leaky(config):
    return types.SimpleNamespace(buffer=lambda: kept.append(bytes(1000)))
def raises(config):
    raise RuntimeError
def dies(config):
    os._exit(1)
"""


def experiments(folder, **runs):
    (folder / "planted.py").write_text(EXPERIMENTS)
    for name, factory in runs.items():
        text = f"{name}:\n  run: planted:{factory}\n  env: Env-v0\n"
        (folder / name.replace("_", ".")).write_text(text)
    return "leaks", "--yaml-dir", folder, "--repeats", 10


def test_the_command_goes_backwards_and_stops_at_the_first_leak(tmp_path):
    command = experiments(tmp_path, c_yml="clean", b_yaml="leaky", a_yaml="clean")
    shown = cli.run(*command, "--local-mode", "--to-check", "buffer", "buffer", status=1)
    verdicts = [
        line for line in shown.splitlines() if line.startswith(("PASSED", "FAILED", "stop"))
    ]
    assert verdicts == ["stopped", f"PASSED: {tmp_path}/c.yml", f"FAILED: {tmp_path}/b.yaml"]


@pytest.mark.parametrize(("factory", "status"), [("leaky", 1), ("raises", 2), ("dies", 2)])
@pytest.mark.heavy
def test_status_one_is_for_leaks_only(tmp_path, factory, status):
    shown = cli.run(*experiments(tmp_path, a_yaml=factory), "--framework", "tf2", status=status)
    assert "'eager_tracing': True" in shown


def test_no_files_and_bad_files_are_errors(tmp_path):
    assert "no .yaml" in cli.run("leaks", "--yaml-dir", tmp_path, status=2)
    for text in (
        "",
        "a: {run: PPO}",
        "a: {run: store}\nb: {run: store}",
        "a: [",
        "a: !!python/name:os.system",
    ):
        (tmp_path / "a.yaml").write_text(text)
        assert "a.yaml: " in cli.run("leaks", "--yaml-dir", tmp_path, status=2)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["store", pytest.param("rllib", marks=pytest.mark.soak)])
def test_our_own_loops_do_not_leak(name):
    assert "PASSED" in cli.run("leaks", "--yaml-dir", ROOT / f"docs/examples/leaks/{name}.yaml")


@pytest.mark.soak
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_small_leak_planted_in_our_own_loops_is_the_only_suspect(name):
    workload, kept = WORKLOADS[name]({}), [None]

    def code():
        workload.buffer()
        kept[0] = kept[0], None

    with contextlib.closing(workload):
        (suspect,) = find_leaks(code, 200)
    assert suspect.traceback[-1].filename == __file__
