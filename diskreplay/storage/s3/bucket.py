"""Requests to one bucket: retries, renewal of credentials, and errors that leak no keys."""

import errno
import functools
import logging
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from diskreplay._util import extras
from diskreplay.errors import StorageError, StoreNotFoundError
from diskreplay.storage.remote.off_main_thread import off_main_thread
from diskreplay.storage.s3.options import S3Options

T = TypeVar("T")

CONNECTIONS = 32

_CONNECT_SECONDS, _READ_SECONDS = 10, 30
_ATTEMPTS = 9
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# A time-out, a conditional put that met another, and "slow down".
_TRANSIENT_STATUSES = (408, 409, 429)
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest")
# Credentials that have expired give 400 or 403, and the reply to a HEAD has no code to go by.
_CREDENTIAL_STATUSES = (400, 401, 403)
_ERRNOS = {
    403: errno.EACCES,
    404: errno.ENOENT,
    412: errno.EEXIST,
    413: errno.EFBIG,
    416: errno.ERANGE,
    501: errno.ENOTSUP,
}

_jitter = random.SystemRandom()
# While its `is_requesting` is true, botocore and urllib3 log nothing in that thread.
_this_thread = threading.local()


class TryAgain(Exception):  # noqa: N818
    """Raised inside a request whose reply is inconclusive, so that it is sent again."""


class _Connection:
    """One process's client. Without credentials its requests are unsigned, for a public bucket."""

    def __init__(self, options: S3Options) -> None:
        botocore = extras.require("botocore", "s3")
        sessions = extras.require("botocore.session", "s3")
        loader = _prepared_loader()
        session = sessions.Session(profile=options.profile_name)
        session.register_component("data_loader", loader)
        if keys := list(options.keys.values.values()):
            session.set_credentials(*keys)
        self._credentials = None if options.anonymous else session.get_credentials()
        self.lacks_credentials = self._credentials is None and not options.anonymous
        self.attempts: int | None = session.get_config_variable("max_attempts")
        self.process = os.getpid()
        config = extras.require("botocore.config", "s3").Config(
            signature_version=botocore.UNSIGNED if self._credentials is None else None,
            retries={"mode": "standard", "total_max_attempts": 1},
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=_READ_SECONDS,
            max_pool_connections=2 * CONNECTIONS,
            # Not every server knows the newer checksums. Uploads and files carry their own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self.client = session.create_client(
            "s3", options.region_name, endpoint_url=options.endpoint_url, config=config
        )

    def without_keys(self, text: str) -> str:
        """`text`, with stars for the credentials."""
        # Read through `vars`, because the properties may refresh the credentials, and fail.
        attributes = vars(self._credentials) if self._credentials else {}
        for name in ("access_key", "secret_key", "token"):
            key = attributes.get(name) or attributes.get(f"_{name}") or ""
            for part in key.split():
                text = text.replace(part, "***")
        return text


class _Failure(NamedTuple):
    """A failed attempt. It keeps no exception, because that may refer to a reply with a key."""

    connection: _Connection | None
    errno: int
    text: str
    is_transient: bool
    status: int = 0
    code: str | None = None


class Bucket:
    """Sends requests to a bucket. Safe for threads, forks and pickle: each process reconnects."""

    def __init__(self, name: str, options: S3Options) -> None:
        self.name = name
        self.options = options
        # True once the server has refused a conditional put of a key that exists.
        self.has_conditional_puts = False
        self.takes_md5 = True
        # One for each process, because a fork may copy a lock that is held.
        self._locks: dict[int, threading.Lock] = {}
        self._connection: _Connection | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.name, self.options)

    def request(self, send: Callable[[Any], T]) -> T:
        """Call `send(client)`, and retry transient failures. Any other becomes an `OSError`.

        After a refusal, the credentials are looked up anew, once.
        """
        attempt, has_renewed = 1, False
        while isinstance(result := off_main_thread(lambda: self._attempt(send)), _Failure):
            connection = result.connection
            if result.is_transient:
                if attempt >= ((connection and connection.attempts) or _ATTEMPTS):
                    raise OSError(result.errno, f"{result.text} ({attempt} attempts)")
                time.sleep(_jitter.uniform(0.5, 1) * min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE))
                attempt += 1
            elif result.status in _CREDENTIAL_STATUSES and not has_renewed:
                has_renewed = True
                if self._connection is connection:  # Unless another thread was quicker.
                    self._connection = None
            else:
                raise self._error(result)
        return result

    def _attempt(self, send: Callable[[Any], T]) -> T | _Failure:
        errors = extras.require("botocore.exceptions", "s3")
        transient = (
            TryAgain,
            errors.ConnectionError,
            errors.HTTPClientError,
            errors.IncompleteReadError,
            extras.require("urllib3.exceptions", "s3").HTTPError,
        )
        connection, _this_thread.is_requesting = None, True
        try:
            connection = self._connect()
            return send(connection.client)
        except errors.ClientError as error:
            failure = _refusal(connection, error.response)
        except transient as error:
            failure = _Failure(connection, errno.EIO, str(error), is_transient=True)
        except (errors.BotoCoreError, ValueError) as error:
            failure = _Failure(connection, errno.EINVAL, str(error), is_transient=False)
        finally:
            _this_thread.is_requesting = False
        if connection is None:
            return failure
        return failure._replace(text=connection.without_keys(failure.text))

    def _connect(self) -> _Connection:
        with self._locks.setdefault(process := os.getpid(), threading.Lock()):
            connection = self._connection
            if connection is None or connection.process != process:
                connection = self._connection = _Connection(self.options)
        return connection

    def _error(self, failure: _Failure) -> OSError:
        if failure.code == "NoSuchBucket":
            return StoreNotFoundError(
                f"There is no bucket {self.name!r}. Make it, or check its name and endpoint."
            )
        is_unsigned = failure.connection is not None and failure.connection.lacks_credentials
        if is_unsigned and failure.status in _CREDENTIAL_STATUSES:
            return StorageError(
                f"There are no credentials for the bucket {self.name!r}, and it refuses this "
                f"without any ({failure.text}). Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or "
                "AWS_PROFILE, or pass storage_options. A pickled handle carries no keys."
            )
        return OSError(failure.errno, failure.text)


def _refusal(connection: _Connection | None, reply: Any) -> _Failure:
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code, message = map(reply.get("Error", {}).get, ("Code", "Message"))
    text = f"{status} {code}: {message}"
    if code == "EntityTooLarge" or "larger than the maximum allowable size" in text:
        status = 413
    is_transient = status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES
    is_transient |= status >= 500 and status not in _ERRNOS
    return _Failure(connection, _ERRNOS.get(status, errno.EIO), text, is_transient, status, code)


@functools.cache
def _prepared_loader() -> Any:
    """One loader for all clients, because reading S3's description is most of a client's cost."""
    # These loggers repeat keys and tokens, so they are silenced during our requests. A filter would
    # do that too, but `isEnabledFor` runs first and may take logging's lock. A flush from a signal
    # handler that has interrupted `setLevel` or `getLogger` would then deadlock.
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] in ("botocore", "urllib3") and isinstance(logger, logging.Logger):
            vars(logger)["isEnabledFor"] = functools.partial(_is_enabled, logger.isEnabledFor)
    return extras.require("botocore.loaders", "s3").create_loader()


def _is_enabled(usual: Callable[[int], bool], level: int) -> bool:
    return not getattr(_this_thread, "is_requesting", False) and usual(level)
