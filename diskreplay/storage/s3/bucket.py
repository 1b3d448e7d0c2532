"""Sends requests to one bucket, with retries, renewal of credentials, and errors without keys."""

import errno
import functools
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from diskreplay._util import extras
from diskreplay.errors import StorageError, StoreNotFoundError
from diskreplay.storage.remote.off_main_thread import off_main_thread
from diskreplay.storage.s3 import log_silencing
from diskreplay.storage.s3.options import S3Options

T = TypeVar("T")

# The most requests that one read sends at once.
CONNECTIONS = 32

_CONNECT_SECONDS = 10
_READ_SECONDS = 30
_ATTEMPTS = 9
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
# A timeout, a conditional put that collided with another put, and "slow down".
_TRANSIENT_STATUSES = (408, 409, 429)
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest")
# Expired credentials give 400 or 403. Only the status can tell, since a HEAD's reply has no code.
_CREDENTIAL_STATUSES = (400, 401, 403)
# The errno by which callers recognise each HTTP status. Any other status becomes EIO.
_ERRNOS = {
    403: errno.EACCES,
    404: errno.ENOENT,
    412: errno.EEXIST,
    413: errno.EFBIG,
    416: errno.ERANGE,
    501: errno.ENOTSUP,
}

# Not the global generator, whose stream belongs to the user.
_jitter = random.SystemRandom()


class TryAgain(Exception):  # noqa: N818
    """Raised inside a request whose reply is inconclusive, so that the request is sent again."""


class _S3Connection:
    """One process's botocore client. Without credentials it sends unsigned requests.

    Attributes:
        client: The S3 client. Its own retries are off, because `Bucket.request` does the retrying.
        lacks_credentials: No credentials were found, although the user did not ask for `anonymous`.
        max_attempts: The number of attempts that the user's AWS settings ask for, if any.
        process_id: The process that made the client. A forked child must not share its sockets.
    """

    def __init__(self, options: S3Options) -> None:
        botocore = extras.require("botocore", "s3")
        sessions = extras.require("botocore.session", "s3")
        loader = _set_up_botocore()
        session = sessions.Session(profile=options.profile_name)
        session.register_component("data_loader", loader)
        if options.keys.values:
            session.set_credentials(*options.keys.values.values())
        self._credentials = None if options.anonymous else session.get_credentials()
        self.lacks_credentials = self._credentials is None and not options.anonymous
        self.max_attempts: int | None = session.get_config_variable("max_attempts")
        self.process_id = os.getpid()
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
        """Return `text` with stars in place of the credentials."""
        # Read through `vars`, because the properties may refresh the credentials, and fail.
        attributes = vars(self._credentials) if self._credentials else {}
        for name in ("access_key", "secret_key", "token"):
            key = attributes.get(name) or attributes.get(f"_{name}") or ""
            for part in key.split():
                text = text.replace(part, "***")
        return text


class _FailedAttempt(NamedTuple):
    """A failed attempt. It holds no exception, because an exception may refer to a secret key.

    Attributes:
        connection: The connection that was used; None if connecting failed.
        errno: The errno of the `OSError` to raise.
        text: The message.
        is_transient: Whether sending the request again may succeed.
        status: The HTTP status; 0 if there was no reply.
        code: S3's name for the error, such as "NoSuchBucket".
    """

    connection: _S3Connection | None
    errno: int
    text: str
    is_transient: bool
    status: int = 0
    code: str | None = None


class Bucket:
    """Sends requests to a bucket. Safe for threads, forks and pickle: each process reconnects.

    Attributes:
        name: The bucket's name.
        options: The user's `storage_options`.
        has_conditional_puts: True once the server has been seen to refuse a conditional put of a
            key that exists.
        takes_md5: False once the server has refused an MD5 checksum and accepted a CRC32.
    """

    def __init__(self, name: str, options: S3Options) -> None:
        self.name = name
        self.options = options
        self.has_conditional_puts = False
        self.takes_md5 = True
        # Guards connecting. Each process id has its own, because a fork may copy a held lock.
        self._locks: dict[int, threading.Lock] = {}
        self._connection: _S3Connection | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.name, self.options)

    def request(self, send: Callable[[Any], T]) -> T:
        """Return `send(client)`. Transient failures are retried, and others raise an `OSError`.

        If the server refuses the credentials, they are looked up anew, once.
        """
        attempt, has_renewed = 1, False
        while True:
            result = off_main_thread(lambda: self._attempt(send))
            if not isinstance(result, _FailedAttempt):
                return result
            connection = result.connection
            if result.is_transient:
                configured_attempts = connection.max_attempts if connection else None
                if attempt >= (configured_attempts or _ATTEMPTS):
                    raise OSError(result.errno, f"{result.text} ({attempt} attempts)")
                time.sleep(_jitter.uniform(0.5, 1) * min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE))
                attempt += 1
            elif result.status in _CREDENTIAL_STATUSES and not has_renewed:
                has_renewed = True
                if self._connection is connection:  # Unless another thread has reconnected.
                    self._connection = None
            else:
                raise self._final_error(result)

    def _attempt(self, send: Callable[[Any], T]) -> T | _FailedAttempt:
        """Call `send(client)` once, and return its result or a description of its failure."""
        errors = extras.require("botocore.exceptions", "s3")
        transient_errors = (
            TryAgain,
            errors.ConnectionError,
            errors.HTTPClientError,
            errors.IncompleteReadError,
            extras.require("urllib3.exceptions", "s3").HTTPError,
        )
        connection = None
        log_silencing.this_thread.is_silenced = True
        try:
            connection = self._connect()
            return send(connection.client)
        except errors.ClientError as error:
            failure = _failure_from_reply(connection, error.response)
        except transient_errors as error:
            failure = _FailedAttempt(connection, errno.EIO, str(error), is_transient=True)
        except (errors.BotoCoreError, ValueError) as error:
            failure = _FailedAttempt(connection, errno.EINVAL, str(error), is_transient=False)
        finally:
            log_silencing.this_thread.is_silenced = False
        if connection is None:
            return failure
        return failure._replace(text=connection.without_keys(failure.text))

    def _connect(self) -> _S3Connection:
        """Return this process's connection, making it if there is none."""
        process_id = os.getpid()
        with self._locks.setdefault(process_id, threading.Lock()):
            connection = self._connection
            if connection is None or connection.process_id != process_id:
                connection = self._connection = _S3Connection(self.options)
        return connection

    def _final_error(self, failure: _FailedAttempt) -> OSError:
        """Return the exception to raise for a failure that will not be retried."""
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


def _failure_from_reply(connection: _S3Connection | None, reply: Any) -> _FailedAttempt:
    """Classify an error reply of the server."""
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    details = reply.get("Error", {})
    code, message = details.get("Code"), details.get("Message")
    text = f"{status} {code}: {message}"
    if code == "EntityTooLarge" or "larger than the maximum allowable size" in text:
        status = 413  # Servers report an object that is too large in different ways.
    is_transient = status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES
    is_transient |= status >= 500 and status not in _ERRNOS
    return _FailedAttempt(
        connection, _ERRNOS.get(status, errno.EIO), text, is_transient, status, code
    )


@functools.cache
def _set_up_botocore() -> Any:
    """Once per process: wrap the loggers, and return a data loader for all clients to share.

    Loading the description of S3's API is most of the cost of making a client.
    """
    log_silencing.wrap_loggers()
    return extras.require("botocore.loaders", "s3").create_loader()
