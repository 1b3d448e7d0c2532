"""Starts S3 and Ray so that they neither listen on, nor call, any address but loopback."""

import contextlib
import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

KEYS = {"aws_access_key_id": "testkey", "aws_secret_access_key": "testsecret"}
# Ray remembers the token of a process's first cluster, so a second one must have the same.
_RAY_TOKEN = secrets.token_hex(32)
# Keeps the user's own AWS settings, and the instance metadata service, out of reach.
NO_AWS = {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
    **{name.upper(): value for name, value in KEYS.items()},
}

_SCRIPT = Path(__file__).with_name("s3.sh")


@contextlib.contextmanager
def s3() -> Iterator[str]:
    """The endpoint of a server with the bucket "test". Raises CalledProcessError without MinIO."""
    with tempfile.TemporaryDirectory() as folder:
        endpoint = subprocess.check_output([_SCRIPT, "start", folder], text=True).strip()
        try:
            yield endpoint
        finally:
            subprocess.run([_SCRIPT, "stop", folder], check=True)


@contextlib.contextmanager
def aws_settings(endpoint: str, cache: str | os.PathLike[str]) -> Iterator[None]:
    """Point this process and its children at that server."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    own |= NO_AWS | {"AWS_ENDPOINT_URL": endpoint, "DISKREPLAY_CACHE_DIR": os.fspath(cache)}
    with mock.patch.dict(os.environ, own, clear=True):
        yield


@contextlib.contextmanager
def ray_cluster(cpus: int) -> Iterator[Any]:
    """The `ray` module, connected to a new cluster that child processes join too."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata addresses, even with usage statistics off.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "TMPDIR": home,
            "RAY_AUTH_TOKEN": _RAY_TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            # The only way to have its servers bind to loopback, on Linux too.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
        }
        with mock.patch.dict(os.environ, settings):
            import ray

            context = ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=0,
                include_dashboard=False,
                object_store_memory=1 << 30,
                _temp_dir=f"{home}/ray",
            )
            try:
                os.environ["RAY_ADDRESS"] = context.address_info["gcs_address"]
                yield ray
            finally:
                ray.shutdown()
