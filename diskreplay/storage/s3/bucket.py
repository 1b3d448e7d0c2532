"""Requests to one bucket: a client for each process, retries, and errors without credentials."""

import errno
import functools
import logging
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from diskreplay import _extras
from diskreplay.errors import StorageError, StoreNotFoundError
from diskreplay.storage.s3.options import S3Options

T = TypeVar("T")

CONNECTIONS = 32

_ATTEMPTS = 9
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_CONNECT_SECONDS, _READ_SECONDS = 10, 30
# A time-out, a conditional put that met another, and "slow down".
_PASSING_STATUSES = (408, 409, 429)
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest")
_ERRNOS = {
    403: errno.EACCES,
    404: errno.ENOENT,
    412: errno.EEXIST,
    416: errno.ERANGE,
    501: errno.ENOTSUP,
}
# At the level DEBUG, these repeat headers and replies that hold the key's id and the token.
_TALKATIVE_LOGGERS = ("auth", "endpoint", "hooks", "httpsession", "parsers", "regions")

_jitter = random.SystemRandom()
_thread = threading.local()


class TryAgain(Exception):  # noqa: N818
    """Raised by a request whose reply settles nothing."""


class Bucket:
    """Safe for threads, forks and pickle: no process uses another's connections."""

    def __init__(self, name: str, options: S3Options) -> None:
        self.name = name
        self.options = options
        # Whether the server was seen to refuse a conditional put.
        self.is_checked = False
        self._pid = 0
        # One for each process, because a fork may copy a lock that is held.
        self._locks: dict[int, threading.Lock] = {}
        self._attempts = _ATTEMPTS
        self._client: Any = None
        self._credentials: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.name, self.options)

    def request(self, send: Callable[[Any], T]) -> T:
        """`send(client)`, again after a failure that may pass. Others are `OSError`s."""
        errors = _extras.require("botocore.exceptions", "s3")
        transport = _extras.require("urllib3.exceptions", "s3")
        passing = (
            TryAgain,
            errors.ConnectionError,
            errors.HTTPClientError,
            errors.IncompleteReadError,
            transport.HTTPError,
        )
        attempt = 0
        while True:
            attempt += 1
            _thread.is_requesting = True
            try:
                return send(self._own_client())
            except errors.ClientError as error:
                status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                code, message = map(error.response.get("Error", {}).get, ("Code", "Message"))
                number, told = _ERRNOS.get(status, errno.EIO), f"{status} {code}: {message}"
                may_pass = status in _PASSING_STATUSES or code in _PASSING_CODES
                may_pass |= status >= 500 and status not in _ERRNOS
            except passing as error:
                code, number, told, may_pass = None, errno.EIO, str(error), True
            except (errors.BotoCoreError, ValueError) as error:
                code, number, told, may_pass = None, errno.EINVAL, str(error), False
            finally:
                _thread.is_requesting = False
            # Outside the handlers, so that no reply with a key in it hangs on the error.
            if code == "NoSuchBucket":
                raise StoreNotFoundError(
                    f"There is no bucket {self.name!r}. Make it, or check its name and endpoint."
                )
            if not may_pass:
                raise OSError(number, self._without_keys(told))
            if attempt >= self._attempts:
                raise OSError(number, f"{self._without_keys(told)} ({attempt} attempts)")
            time.sleep(_jitter.uniform(0.5, 1) * min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE))

    def _own_client(self) -> Any:
        with self._locks.setdefault(pid := os.getpid(), threading.Lock()):
            if self._pid != pid:
                self._connect()
                self._pid = pid
        return self._client

    def _connect(self) -> None:
        botocore, options = _extras.require("botocore", "s3"), self.options
        session = _extras.require("botocore.session", "s3").Session(profile=options.profile_name)
        session.register_component("data_loader", _prepared_loader())
        if keys := list(options.keys.values.values()):
            session.set_credentials(*keys)
        if not options.anonymous:
            self._credentials = session.get_credentials()
            if self._credentials is None:
                raise StorageError(
                    f"There are no credentials for the bucket {self.name!r}. Set AWS_ACCESS_KEY_ID "
                    "and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or pass storage_options. A pickled "
                    "handle carries no keys."
                )
        self._attempts = session.get_config_variable("max_attempts") or _ATTEMPTS
        config = _extras.require("botocore.config", "s3").Config(
            signature_version=botocore.UNSIGNED if options.anonymous else None,
            retries={"mode": "standard", "total_max_attempts": 1},
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=_READ_SECONDS,
            max_pool_connections=2 * CONNECTIONS,
            # Not every server knows the newer checksums. Uploads carry an MD5, and files their own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self._client = session.create_client(
            "s3", options.region_name, endpoint_url=options.endpoint_url, config=config
        )

    def _without_keys(self, text: str) -> str:
        # These attributes never refresh, which could fail in its turn.
        found = vars(self._credentials) if self._credentials else {}
        for name in ("access_key", "secret_key", "token"):
            key = found.get(name) or found.get(f"_{name}") or ""
            for part in key.split():
                text = text.replace(part, "***")
        return text


@functools.cache
def _prepared_loader() -> Any:
    """One for all clients, because reading S3's description is most of the cost of making one."""
    for name in _TALKATIVE_LOGGERS:
        logging.getLogger(f"botocore.{name}").addFilter(
            lambda _: not getattr(_thread, "is_requesting", False)
        )
    return _extras.require("botocore.loaders", "s3").create_loader()
