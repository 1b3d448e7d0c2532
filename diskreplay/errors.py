"""The library's exceptions, and helpers that turn an `OSError` into one of them.

Every error derives from `DiskReplayError`, and from the built-in type a caller would expect.
"""

import contextlib
import dis
import io
from collections.abc import Iterator

_RAISE_OPCODE = bytes([dis.opmap["RAISE_VARARGS"]])


class DiskReplayError(Exception):
    """Base of every error that diskreplay raises."""


class SchemaError(DiskReplayError, ValueError):
    """Columns whose names, shapes, dtypes or lengths do not fit the table."""


class CapacityError(DiskReplayError, ValueError):
    """Data that cannot fit the capacity, or a capacity that cannot fit the machine."""


class EmptyError(DiskReplayError, ValueError):
    """There is nothing that the sampler can draw."""


class StoreNotFoundError(DiskReplayError, FileNotFoundError):
    """The path holds no store."""


class StorageError(DiskReplayError, OSError):
    """The storage failed, or cannot do what a store needs."""


class StrandedError(StorageError):
    """A handle that cannot go on, since the store no longer continues what the handle has seen."""


class SetAsideError(SchemaError, StorageError):
    """Unflushed steps no longer fit their table or their store. It names where they are instead."""


class NewerFormatError(StorageError):
    """A store that only a later diskreplay understands."""


class GoneError(StorageError):
    """Steps of the version being read that were dropped since, and whose files were collected."""


class CorruptionError(DiskReplayError, OSError):
    """A file of the store is missing or damaged. `file` is its name within the store."""

    def __init__(self, message: str, file: str = "", problem: str = "") -> None:
        super().__init__(message)
        self.file = file
        self.problem = problem


class UsageError(DiskReplayError, ValueError):
    """An argument or a call that makes no sense here."""


class WrongTypeError(UsageError, TypeError):
    """An argument of the wrong type."""


class UnknownError(UsageError, KeyError):
    """An id, table, tag or version that the store does not hold."""

    # KeyError would put the message in quotes.
    __str__ = Exception.__str__


class OtherRunError(UsageError):
    """A replay buffer would train on, evict or cut the steps of a run that it does not share."""


class WaitError(DiskReplayError, TimeoutError):
    """A wait for other processes has run out of time."""


class ReentryError(DiskReplayError, RuntimeError):
    """A call that cannot be served in the middle of another, as from a signal handler."""


class ReadOnlyError(DiskReplayError, PermissionError, io.UnsupportedOperation):
    """A change through a handle that only reads."""


class FormatError(DiskReplayError, ValueError):
    """A dataset that cannot be read, or a table that a format cannot hold."""


class MissingExtraError(DiskReplayError, ImportError):
    """An optional package is not installed, or cannot be imported."""


class CapacityWarning(UserWarning):
    """The store will take a large share of the disk or of the memory."""


def corruption(location: str, file: str, problem: str) -> CorruptionError:
    """Return the error for a damaged file, worded the same everywhere."""
    return CorruptionError(
        f"{location}/{file} is damaged: {problem}. Restore it from a copy, or run `diskreplay "
        "repair`.",
        file,
        problem,
    )


def closed_error(location: str) -> UsageError:
    """Return the error for a call on a store that was closed."""
    return UsageError(f"The store {location} is closed. Open it again.")


def storage_error(cause: Exception, what: str, remedy: str) -> StorageError:
    """Wrap `cause` in a `StorageError` with its errno, that reads "what: reason. remedy"."""
    reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else cause
    message = f"{what}: {str(reason).rstrip('.')}. {remedy}"
    number = getattr(cause, "errno", None)
    error = StorageError(message) if number is None else StorageError(number, message)
    error.__cause__ = cause
    return error


def is_alarm(error: BaseException) -> bool:
    """Whether `error` is the program's own timeout, rather than a failure of the storage.

    Programs limit the time of a call with a SIGALRM handler that raises `TimeoutError`. That error
    surfaces in whatever code is running, and is an `OSError`. So code that catches `OSError` must
    ask this function, and let an alarm through unchanged.

    Two kinds of `TimeoutError` are failures of the storage: the operating system's, which has an
    errno, and a socket's.
    """
    return isinstance(error, TimeoutError) and error.errno is None and not _is_socket_timeout(error)


def _is_socket_timeout(error: TimeoutError) -> bool:
    """Whether the C code of `socket` or `ssl` raised `error`.

    Their timeouts have no errno and no class of their own, and their messages end in "timed out".
    A signal handler may use the same words, but its error starts at a `raise` statement.
    """
    traceback = error.__traceback__
    if traceback is None or not str(error).endswith("timed out"):
        return False
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    bytecode = traceback.tb_frame.f_code.co_code
    is_raise_statement = bytecode.startswith(_RAISE_OPCODE, traceback.tb_lasti)
    return not is_raise_statement


@contextlib.contextmanager
def ignoring_os_errors() -> Iterator[None]:
    """Suppress any `OSError` but an alarm. This is for calls that may fail without harm."""
    try:
        yield
    except OSError as error:
        if is_alarm(error):
            raise


def reading_index(location: str) -> contextlib.AbstractContextManager[None]:
    """Like `reporting`, with the message for a failure to read a store's index."""
    return reporting(f"Reading the index of {location} failed", "Try again.")


@contextlib.contextmanager
def reporting(what: str, remedy: str) -> Iterator[None]:
    """Turn an `OSError` into a `StorageError` that says `what` failed, and gives a `remedy`.

    The library's own errors and alarms pass unchanged.
    """
    try:
        yield
    except OSError as error:
        if isinstance(error, DiskReplayError) or is_alarm(error):
            raise
        raise storage_error(error, what, remedy) from error
