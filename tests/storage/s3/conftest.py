import pytest

from tests.storage.s3.proxy import serving


@pytest.fixture
def proxy(url, endpoint, monkeypatch):
    with serving(endpoint) as found, monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", found.url)
        patch.setattr("diskreplay.storage.s3.bucket._LONGEST_PAUSE", 0.002)
        yield found
