"""Stores on a real S3 server."""

import itertools
import json
import logging
import multiprocessing
import os
import pickle
import random
import threading
import time
import traceback
import urllib.parse

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from diskreplay.rllib import PrioritizedReplayBuffer, warn_replay_capacity
from diskreplay.storage.locations import backend_for
from faults.episodes import check_batch, check_store, episode
from servers.local import KEYS
from tests import cli
from tests.helpers import ROOT, extra, files, run_python
from tests.storage.s3.proxy import admin, error
from tests.test_docs import program

pytestmark = pytest.mark.heavy


@pytest.fixture
def options(url, endpoint):
    """The keys are only here, and not in the environment."""
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    return {"endpoint_url": endpoint, **KEYS}


def fill(url, numbers, **options):
    with dr.open(url, "a", **options) as store:
        for number in numbers:
            store.add_episode(episode(number))
            store.flush()


def fill_with_noise(url, megabytes):
    obs = np.random.default_rng(0).integers(2**62, size=(megabytes, 1001, 125))
    with dr.open(url, "a") as store:
        for rows in obs:
            store.add_episode({"obs": rows, "rewards": np.ones(1000)})
            store.flush()
    return obs[:, :-1].reshape(-1, 125)


def check_epoch(url, obs, **options):
    with dr.open(url, cache=0, storage_options=options) as store:
        sampler = dr.Sampler(store, seed=0)
        ids = sampler.ids()
        for batch in sampler.epoch(500):
            assert np.array_equal(batch["obs"], obs[ids.searchsorted(batch["ids"])])


def test_every_command(url, tmp_path):
    with dr.open(tmp_path / "local", "a") as store:
        for number in range(4):
            store.add_episode(episode(number))
    assert cli.facts("import", tmp_path / "local", url)["tables"]["default"]["steps"] == 10
    assert "imported before" in cli.run("import", tmp_path / "local", url, status=2)
    fill(url, [4])
    assert cli.facts("info", url)["tables"]["default"]["steps"] == 15
    assert "5" in cli.run("episodes", url)
    assert "17" in cli.run("show", url, 1)
    cli.run("report", url, "-o", tmp_path / "report.html")
    assert cli.facts("estimate", url, "--capacity", 1000)["raw_bytes"] > 160_000
    assert list(cli.facts("tag", url, "first")["tags"]) == ["first"]
    cli.run("delete", url, 0)
    assert cli.facts("compact", url)["segments_after"] == 1
    assert cli.facts("gc", url, "--grace", 0)["files"] == []
    cli.run("tag", url, "first", "--delete")
    assert cli.facts("gc", url)["files"] == []
    assert len(cli.facts("gc", url, "--grace", 0)["files"]) == 2
    cli.run("verify", url, "--deep")
    assert cli.facts("export", url, tmp_path / "all.npz")["episodes"] == 4
    assert "local target" in cli.run("export", url, f"{url}.npz", status=2)
    cli.run("import", url, tmp_path / "back")
    with dr.open(tmp_path / "back") as store:
        assert check_store(store, []) == {1, 2, 3, 4}
    assert backend_for(url).find("staging") == {}
    assert "no store" in cli.run("info", f"{url}/typo", status=2)
    assert "no bucket 'typo'" in cli.run("info", "s3://typo/x", status=2)
    assert "holds other things" in cli.run("import", tmp_path / "back", "s3://test/runs", status=2)


def test_verify_and_repair_see_the_server_and_not_the_cache(url):
    fill(url, range(3))
    with dr.open(url) as store:
        check_store(store, range(3))
    backend = backend_for(url)
    name = sorted(backend.find("segments"))[1]
    backend.write(name, [bytes(len(backend.read(name, 10**6)))])
    assert [each["file"] for each in cli.facts("verify", url, status=1)["damage"]] == [name]
    for index in backend.find("index"):
        backend.delete(index)
    cli.run("repair", url, "--apply")
    with dr.open(url) as store:
        assert check_store(store, []) == {0, 2}


def test_priorities_and_rllib_buffers_come_back(url):
    fill(url, [2])
    for expected in ([1, 1, 1], [1, 0.5, 0.25]):
        with dr.open(url) as store:
            sampler = dr.Sampler(store, selector=dr.Prioritized(alpha=1, beta=1, eps=0, name="A/b"))
            assert sampler.get(sampler.ids())["weights"].tolist() == expected
            sampler.update_priorities(sampler.ids(), [1, 2, 4])
    warn_replay_capacity(item={"obs": [1]}, num_items=10, path=url)
    with PrioritizedReplayBuffer(10, path=f"{url}-items") as buffer:
        buffer.add({"obs": [7]}, 3.0)
    with PrioritizedReplayBuffer(path=f"{url}-items") as buffer:
        state = pickle.loads(pickle.dumps(buffer.get_state()))
    assert (state["_storage"][0]["obs"].tolist(), state["priorities"].tolist()) == ([7], [3])


def test_a_second_epoch_in_another_process_reads_no_segment_from_the_server(url, proxy):
    obs = fill_with_noise(url, 4)
    check_epoch(url, obs)
    proxy.requests.clear()
    code = "print(sum(len(b['ids']) for b in dr.Sampler(dr.open(sys.argv[1])).epoch(99)))"
    assert run_python(code, url) == "4000\n"
    assert proxy.requests
    assert [path for _, path in proxy.requests if "/segments/" in path] == []


def test_ranges_are_requested_at_once(url, proxy):
    obs, together = fill_with_noise(url, 4), threading.Barrier(4, timeout=30)

    def wait_for_the_others(request):
        together.wait()

    with dr.open(url, cache=0, storage_options={"cache_size": 0}) as store:
        sampler = dr.Sampler(store, dr.Windows(1), columns=["obs"])
        sampler.get(ids := sampler.ids()[::1000])
        proxy.fault = wait_for_the_others
        assert np.array_equal(sampler.get(ids)["obs"][:, 0], obs[::1000])


def test_the_cache_stays_within_its_size_and_heals(url, tmp_path):
    obs = fill_with_noise(url, 6)
    check_epoch(url, obs, cache_size="3MB")
    copies = list((tmp_path / "cache").glob("*.blocks"))
    assert 1.5e6 < sum(copy.stat().st_blocks * 512 for copy in copies) <= 3e6
    for copy in copies:  # As after a power loss: marked, but never written.
        size = copy.stat().st_size
        os.truncate(copy, min(size, 1 << 20))
        os.truncate(copy, size)
    check_epoch(url, obs, cache_size="3MB")


def test_a_cache_folder_that_cannot_be_used_costs_only_a_warning(url, tmp_path, caplog):
    obs = fill_with_noise(url, 1)
    (tmp_path / "file").touch()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    for folder in ("file", "open"):
        caplog.clear()
        check_epoch(url, obs, cache_dir=tmp_path / folder)
        assert caplog.text.count("is read without it") == 1
    assert files(tmp_path / "open") == {}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers_after_the_parent_has_made_requests(url, options, method):
    torch = extra("torch")
    from diskreplay.integrations.torch import BatchDataset

    fill(url, range(9), storage_options=options)
    with dr.open(url, cache=0, storage_options=options | {"cache_size": 0}) as store:
        sampler = dr.Sampler(store, selector=dr.Shuffled(), columns=["obs"], seed=0)
        expected = sorted(sampler.get(sampler.ids())["obs"].tolist())
        loader = torch.utils.data.DataLoader(
            BatchDataset(sampler, 4),
            batch_size=None,
            num_workers=2,
            multiprocessing_context=multiprocessing.get_context(method),
        )
        assert sorted(obs for batch in loader for obs in batch["obs"].tolist()) == expected
        check_store(store, range(9))


def test_spoiled_requests_lose_and_repeat_nothing(url, proxy):
    chance, spoiled = random.Random(0), set()

    def fault(request):
        kinds = [500, 503, "drop", "cut", "lose", "lose as 500"]
        kind = chance.choice(kinds + [409] * ("If-None-Match" in request.headers))
        return (spoiled.add(kind) or kind) if chance.random() < 0.15 else None

    proxy.fault = fault
    fill(url, range(30))
    with dr.open(url) as store, dr.Sampler(store, selector=dr.Prioritized(name="a")) as sampler:
        for _ in range(20):
            check_batch(batch := sampler.sample(9))
            sampler.update_priorities(batch["ids"], batch["obs"])
            sampler.flush()
        assert check_store(store, []) == set(range(30))
    dr.compact(url)
    dr.gc(url, grace=0)
    assert dr.verify(url)["ok"]
    assert len(spoiled) == 7


@pytest.mark.parametrize("first", ["lose", "lose as 500", 409, 412])
def test_a_conditional_put_knows_its_own_write(url, proxy, first):
    backend = backend_for(url)
    backend.check_writable()
    for name, is_taken in (("a/new", False), ("a/new", True)):
        faults = iter([first])
        proxy.fault = lambda request, faults=faults: next(faults, None)
        assert backend.create(name, [b"the same"]) is not is_taken


@pytest.mark.parametrize("kind", [503, "drop", "lose"])
@pytest.mark.parametrize("folder", ["segments", "index"])
def test_an_outage_is_reported_and_a_later_flush_stores_the_steps_once(url, proxy, kind, folder):
    with dr.open(url, "a", flush_every=None) as store:
        store.add_episode(episode(5))
        proxy.fault = lambda r: kind if r.command == "PUT" and f"/{folder}/" in r.path else None
        with pytest.raises(dr.DiskReplayError, match=r"s3://test/.*9 attempts.*still buffered"):
            store.flush()
        proxy.fault = lambda request: None
    with dr.open(url) as store:
        assert check_store(store, []) == {5}


def test_an_outage_is_no_damage(url, proxy):
    fill(url, [5])
    with dr.open(url, storage_options={"cache_size": 0}) as store:
        sampler = dr.Sampler(store)
        proxy.fault = lambda request: "cut" if "/segments/" in request.path else None
        for call in (lambda: sampler.sample(9), lambda: dr.repair(url, apply=True)):
            with pytest.raises(dr.DiskReplayError, match="9 attempts") as caught:
                call()
            assert not isinstance(caught.value, dr.CorruptionError)
        proxy.fault = lambda request: error(404, "NoSuchBucket")
        with pytest.raises(dr.StoreNotFoundError, match="no bucket"):
            sampler.sample(9)
        proxy.fault = lambda request: None
        check_batch(sampler.sample(9))


@pytest.mark.parametrize("ignores", [True, False])
def test_a_server_without_conditional_puts_is_only_read(url, endpoint, proxy, ignores):
    fill(url, [1, 2])
    client, backend = admin(endpoint), backend_for(url)

    def fault(request):
        if "If-None-Match" not in request.headers:
            return None
        if ignores:
            key = urllib.parse.unquote(request.path).removeprefix("/test/")
            client.put_object(Bucket="test", Key=key, Body=request.body)
        return (200, {}, b"") if ignores else error(501, "NotImplemented")

    proxy.fault, before = fault, [*backend.find("index"), *backend.find("segments")]
    for call in (
        lambda: dr.open(url, "a"),
        lambda: dr.open(f"{url}-new", "a"),
        lambda: dr.compact(url),
        lambda: dr.gc(url, grace=0),
    ):
        with pytest.raises(dr.DiskReplayError, match="ignores or rejects conditional puts"):
            call()
    assert [*backend.find("index"), *backend.find("segments")] == before
    assert backend_for(f"{url}-new").list("") == []
    with dr.open(url) as store:
        check_store(store, [1, 2])


def test_a_server_that_ignores_ranges_gives_an_error(url, proxy):
    fill(url, [1])
    proxy.fault = lambda request: (200, {}, bytes(99)) if "Range" in request.headers else None
    with pytest.raises(dr.DiskReplayError, match="range requests"):
        dr.open(url, storage_options={"cache_size": 0})


def test_the_grace_period_goes_by_the_servers_clock(url, monkeypatch):
    fill(url, range(3))
    dr.compact(url)
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 600)
    assert dr.gc(url)["files"] == []


def test_credentials_reach_no_store_state_log_or_error(url, options, proxy, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    options |= {"endpoint_url": proxy.url}
    fill(url, range(3), storage_options=options)
    export_dataset(url, tmp_path / "all.npz", storage_options=options)
    import_dataset(url, f"{url}-copy", storage_options=options)
    with dr.open(url, storage_options=options) as store:
        sampler = dr.Sampler(store)
        pickled = pickle.dumps(sampler)
        check_batch(pickle.loads(pickled).sample(9))
        seen = [pickled, json.dumps([sampler.state_dict(), store.stats(), repr(store)]).encode()]
    backend = backend_for(url, options)
    names = itertools.chain(*map(backend.find, backend.list("")))
    seen += [backend.read(name, 10**6) for name in names]
    seen += files(tmp_path).values()
    (tmp_path / "pickle").write_bytes(pickled)
    code = """
        import pickle
        try:
            pickle.load(open(sys.argv[1], "rb"))._arguments.store.refresh()
        except dr.DiskReplayError as error:
            print(error)
    """
    assert "no credentials" in run_python(code, tmp_path / "pickle")
    for wrong, fault in (
        ({"aws_secret_access_key": "testsecret2"}, None),
        ({"aws_session_token": "testtoken"}, None),
        ({"aws_session_token": "testtoken\nmore"}, None),
        ({}, error(400, message="testkey is malformed")),
    ):
        proxy.fault = lambda request, fault=fault: fault
        with pytest.raises(dr.DiskReplayError, match="Opening s3://") as caught:
            dr.open(url, storage_options=options | wrong)
        seen.append("".join(traceback.format_exception(caught.value)).encode())
    seen.append(caplog.text.encode())
    for secret in (b"testkey", b"testsecret", b"testtoken"):
        assert [
            each[max(at - 200, 0) : at + 20] for each in seen if (at := each.find(secret)) >= 0
        ] == []


def test_a_public_store_is_read_without_keys(url, endpoint, options, tmp_path):
    client = admin(endpoint)
    client.create_bucket(Bucket="public")
    statement = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": ["arn:aws:s3:::public", "arn:aws:s3:::public/*"],
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    client.put_bucket_policy(Bucket="public", Policy=policy)
    fill("s3://public", [3], storage_options=options)
    with dr.open("s3://public/", storage_options={"anonymous": True}) as store:
        assert check_store(store, []) == {3}
    with pytest.raises(dr.DiskReplayError, match="AccessDenied"):
        dr.open("s3://public", "a", storage_options={"anonymous": True})
    assert cli.facts("info", "s3://public")["tables"]["default"]["steps"] == 4
    cli.run("import", "s3://public", tmp_path / "copy")
    with dr.open(tmp_path / "copy") as store:
        assert check_store(store, []) == {3}
    assert "no credentials" in cli.run("tag", "s3://public", "mine", status=2)
    assert "no credentials" in cli.run("info", url, status=2)


def test_the_manual(url, endpoint):
    admin(endpoint).create_bucket(Bucket="my-bucket")
    run_python(program(ROOT / "docs/s3.md"))
    assert dr.verify("s3://my-bucket/cheetah")["ok"]
