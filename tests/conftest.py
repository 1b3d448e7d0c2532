import itertools
import multiprocessing
import os
import signal
import subprocess

import pytest
from hypothesis import HealthCheck, settings

import diskreplay as dr
from servers import local
from tests.helpers import unavailable

# No test may reach AWS, whatever URL it opens.
os.environ.update(local.NO_AWS)
_prefixes = itertools.count()

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("brief", settings.get_profile("quick"), max_examples=10)
settings.register_profile(
    "thorough", settings.get_profile("quick"), derandomize=False, max_examples=800
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_runtest_setup():
    """A shell starts background jobs with Ctrl-C ignored, and Tune leaves its own handlers."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    # Importing TorchRL makes "spawn" the default, and each worker of later tests takes seconds.
    multiprocessing.set_start_method(None, force=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(path):
    with dr.open(path, "a", flush_every=None) as opened:
        yield opened


@pytest.fixture(scope="session")
def endpoint():
    try:
        with local.s3() as found:
            yield found
    except subprocess.CalledProcessError as error:
        unavailable(f"{error} `make test-all` installs MinIO.")


@pytest.fixture
def url(endpoint, tmp_path):
    """A new place on a real S3 server, which the AWS settings point at."""
    with local.aws_settings(endpoint, tmp_path / "cache"):
        yield f"s3://test/runs/{next(_prefixes)} é+%20"


@pytest.fixture(params=["path", pytest.param("url", marks=pytest.mark.heavy)])
def location(request):
    return str(request.getfixturevalue(request.param))
