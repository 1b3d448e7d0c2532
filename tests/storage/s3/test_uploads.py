"""S3's limits and refusals, as it documents them, in front of a real server."""

import os

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.storage.locations import backend_for
from faults.episodes import check_store, episode
from tests.storage.s3.proxy import admin, error

pytestmark = pytest.mark.heavy

LIMIT = 6 << 20
DATA = np.random.default_rng(0).bytes(11 << 20)
TOO_LARGE = error(400, "EntityTooLarge", "Your proposed upload exceeds the maximum allowed size")
NO_MD5 = error(501, "NotImplemented", "This bucket does not support Content Md5 header.")


def limited(request):
    return TOO_LARGE if len(request.body) > LIMIT else None


def directory_bucket(request):
    return NO_MD5 if "Content-MD5" in request.headers else limited(request)


def is_completion(request):
    return request.command == "POST" and "uploadId" in request.path


def unfinished(endpoint):
    return admin(endpoint).list_multipart_uploads(Bucket="test").get("Uploads", [])


@pytest.mark.parametrize("server", [limited, directory_bucket])
def test_an_episode_that_is_too_large_for_one_put(url, proxy, server):
    proxy.fault, noise = server, np.frombuffer(DATA, np.uint8).reshape(-1, 1024)
    with dr.open(url, "a") as store:
        episode_id = store.add_episode({"noise": noise})
    assert any("partNumber=3" in path for _, path in proxy.requests)
    with dr.open(url) as store:
        assert np.array_equal(store.episode(episode_id)["noise"], noise)
    assert dr.verify(url)["ok"]


def test_priorities_that_are_too_large_for_one_put(url, proxy):
    proxy.fault, priorities = limited, 1 + np.random.default_rng(0).random(2_000_000)
    selector = dr.Prioritized(alpha=1, beta=1, eps=0, name="run")
    with dr.open(url, "a") as store:
        store.add_episode({"x": np.zeros(len(priorities), bool)})
        store.flush()
        with dr.Sampler(store, selector=selector) as sampler:
            sampler.update_priorities(sampler.ids(), priorities)
    assert any("partNumber" in path and "/priorities/" in path for _, path in proxy.requests)
    with dr.open(url) as store, dr.Sampler(store, selector=selector) as sampler:
        weights = sampler.get(sampler.ids()[::1000])["weights"]
    assert np.allclose(weights, priorities.min() / priorities[::1000])


def test_a_large_file_is_never_tried_as_one_put(url, proxy, monkeypatch):
    monkeypatch.setattr("diskreplay.storage.s3.upload._LARGEST_PUT", LIMIT)
    sizes, backend = [], backend_for(url)
    proxy.fault = lambda request: sizes.append(len(request.body))
    backend.write("a/file", [DATA])
    assert max(sizes) <= LIMIT
    assert backend.read("a/file", 10**9) == DATA


@pytest.mark.parametrize("first", [None, "lose", "lose as 500", 409])
def test_an_upload_in_parts_knows_its_own_write_and_replaces_none(url, endpoint, proxy, first):
    backend = backend_for(url)
    for data, is_new in ((DATA, True), (DATA[::-1], False)):
        faults = iter([first])
        proxy.fault = lambda r, faults=faults: (
            next(faults, None) if is_completion(r) else limited(r)
        )
        assert backend.create("a/file", [data]) is is_new
        assert backend.read("a/file", 10**9) == DATA
    assert unfinished(endpoint) == []


@pytest.mark.parametrize("fault", [503, error(404, "NoSuchUpload")])
def test_an_upload_that_fails_leaves_no_parts_and_the_steps_stay(url, endpoint, proxy, fault):
    proxy.fault = lambda request: fault if is_completion(request) else limited(request)
    with dr.open(url, "a", flush_every=None) as store:
        store.add_episode({"noise": np.frombuffer(DATA, np.int64).reshape(-1, 128)})
        with pytest.raises(dr.DiskReplayError, match="9 attempts"):
            store.flush()
        assert unfinished(endpoint) == []
        proxy.fault = limited
    with dr.open(url) as store:
        assert store.episode(store.episodes()["id"].item())["noise"].tobytes() == DATA


def test_a_file_that_is_too_large_for_one_copy(url, proxy):
    backend = backend_for(url)
    backend.write("a/old", [DATA])
    message = (
        "The specified copy source is larger than the maximum allowable size for a copy source"
    )

    def fault(request):
        is_whole_copy = "x-amz-copy-source" in request.headers and "partNumber" not in request.path
        return error(400, "InvalidRequest", f"{message}: 5368709120") if is_whole_copy else None

    proxy.fault = fault
    backend.move("a/old", "a/new")
    assert (backend.list("a"), backend.read("a/new", 10**9)) == (["new"], DATA)


def test_a_directory_bucket_gets_another_checksum(url, proxy):
    checksums = []

    def fault(request):
        if request.command == "PUT" and "x-amz-copy-source" not in request.headers:
            checksums.append("x-amz-checksum-crc32" in request.headers)
        return directory_bucket(request)

    proxy.fault = fault
    with dr.open(url, "a") as store:
        store.add_episode(episode(3))
    assert checksums == [False] + [True] * (len(checksums) - 1)
    with dr.open(url) as store:
        assert check_store(store, []) == {3}


def test_a_server_that_takes_no_put_is_not_blamed_for_conditions(url, proxy):
    proxy.fault = lambda r: error(501, message="No storage class") if r.command == "PUT" else None
    with pytest.raises(dr.DiskReplayError, match="No storage class") as caught:
        dr.open(url, "a")
    assert "conditional" not in str(caught.value)


@pytest.mark.parametrize("refusal", [error(400, "ExpiredToken"), error(403, "InvalidAccessKeyId")])
def test_a_renewed_credentials_file_is_read(url, proxy, tmp_path, refusal):
    def renew(key):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=testsecret\n")

    file = tmp_path / "credentials"
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    os.environ["AWS_SHARED_CREDENTIALS_FILE"] = str(file)
    renew("testkey")
    with dr.open(url, "a", flush_every=None) as store:
        store.add_episode(episode(4))
        renew("oldkey")
        signatures = []
        proxy.fault = lambda r: signatures.append(r.headers["Authorization"]) or refusal
        with pytest.raises(dr.DiskReplayError, match="still buffered"):
            store.flush()
        assert ["testkey" in signatures[0], "oldkey" in signatures[-1]] == [True, True]
        proxy.fault = lambda r: refusal if "oldkey" in r.headers["Authorization"] else None
        renew("testkey")
        store.flush()
    with dr.open(url) as store:
        assert check_store(store, []) == {4}
