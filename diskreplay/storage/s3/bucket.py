"""Requests to one bucket: retries, renewed credentials, and errors that hold none."""

import errno
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from diskreplay import _extras, _threads
from diskreplay.errors import StorageError, StoreNotFoundError
from diskreplay.storage.s3.connection import Connection, this_thread
from diskreplay.storage.s3.options import S3Options

T = TypeVar("T")

_ATTEMPTS = 9
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# A time-out, a conditional put that met another, and "slow down".
_PASSING_STATUSES = (408, 409, 429)
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest")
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


class TryAgain(Exception):  # noqa: N818
    """Raised by a request whose reply settles nothing."""


class _Failure(NamedTuple):
    """A failed attempt, without its exception, on which a reply with a key in it may hang."""

    connection: Connection | None
    number: int
    text: str
    may_pass: bool
    status: int = 0
    code: str | None = None


class Bucket:
    """Safe for threads, forks and pickle: no process uses another's connections."""

    def __init__(self, name: str, options: S3Options) -> None:
        self.name = name
        self.options = options
        # Whether the server was seen to refuse a conditional put.
        self.is_checked = False
        self.takes_md5 = True
        # One for each process, because a fork may copy a lock that is held.
        self._locks: dict[int, threading.Lock] = {}
        self._connection: Connection | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.name, self.options)

    def request(self, send: Callable[[Any], T]) -> T:
        """`send(client)`, again after a failure that may pass. Others are `OSError`s.

        After a refusal, the credentials are looked up anew, once.
        """
        attempt, has_renewed = 1, False
        while isinstance(result := off_main_thread(lambda: self._attempt(send)), _Failure):
            connection = result.connection
            if result.may_pass:
                if attempt >= ((connection and connection.attempts) or _ATTEMPTS):
                    raise OSError(result.number, f"{result.text} ({attempt} attempts)")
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
        errors = _extras.require("botocore.exceptions", "s3")
        passing = (
            TryAgain,
            errors.ConnectionError,
            errors.HTTPClientError,
            errors.IncompleteReadError,
            _extras.require("urllib3.exceptions", "s3").HTTPError,
        )
        connection, this_thread.is_requesting = None, True
        try:
            connection = self._own_connection()
            return send(connection.client)
        except errors.ClientError as error:
            failure = _refusal(connection, error.response)
        except passing as error:
            failure = _Failure(connection, errno.EIO, str(error), may_pass=True)
        except (errors.BotoCoreError, ValueError) as error:
            failure = _Failure(connection, errno.EINVAL, str(error), may_pass=False)
        finally:
            this_thread.is_requesting = False
        return (
            failure._replace(text=connection.without_keys(failure.text)) if connection else failure
        )

    def _own_connection(self) -> Connection:
        with self._locks.setdefault(process := os.getpid(), threading.Lock()):
            connection = self._connection
            if connection is None or connection.process != process:
                connection = self._connection = Connection(self.options)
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
        return OSError(failure.number, failure.text)


def off_main_thread(action: Callable[[], T]) -> T:
    """Call `action` in any thread but the main one. A Ctrl-C ends only the wait for it.

    So no signal handler runs inside botocore, or while one of its locks is held. A request that is
    left behind may still arrive, as one that the network has delayed may.
    """
    if not _threads.is_main():
        return action()
    task = _threads.Task(action)
    return task.result() if task.start() else action()


def _refusal(connection: Connection | None, reply: Any) -> _Failure:
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code, message = map(reply.get("Error", {}).get, ("Code", "Message"))
    text = f"{status} {code}: {message}"
    if code == "EntityTooLarge" or "larger than the maximum allowable size" in text:
        status = 413
    may_pass = status in _PASSING_STATUSES or code in _PASSING_CODES
    may_pass |= status >= 500 and status not in _ERRNOS
    return _Failure(connection, _ERRNOS.get(status, errno.EIO), text, may_pass, status, code)
