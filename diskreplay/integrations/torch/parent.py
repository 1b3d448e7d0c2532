"""Lets a `DataLoader`'s workers call the process that started them.

A loader tells its dataset nothing when an epoch begins, and persistent workers keep their copies
for good. So workers ask, through a Unix socket in a private folder, and a thread answers.
Workers ask before each batch, so each keeps its connection, and has such a thread of its own.
"""

import contextlib
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

import torch

from diskreplay._runtime import lifecycle, threads
from diskreplay.errors import UsageError
from diskreplay.integrations.torch.delivery import note_starting_loader
from diskreplay.storage import names

T = TypeVar("T")
R = TypeVar("R")

_BACKLOG = 1024
_CONNECTION_ERRORS = (OSError, EOFError, multiprocessing.AuthenticationError)


class InParent(Generic[T]):
    """Holds an object whose original, and not a worker's copy, is to answer the worker's calls."""

    def __init__(self, local: T) -> None:
        self.local = local
        self._process: int | None = os.getpid()
        # The socket of the last process that copied this, and the name that it has there.
        self._address, self._name = "", names.unique()
        # In a worker's copy: that of the iterator which started the worker.
        self.loader_number: int | None = None
        lifecycle.call_before_fork(self, InParent._expect_workers)

    @property
    def is_remote(self) -> bool:
        """Whether this is a worker's copy."""
        return torch.utils.data.get_worker_info() is not None and self._process != os.getpid()

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        """Return or raise what `method(original, *arguments)` does."""
        if not self.is_remote:
            return method(self.local, *arguments)
        result: R
        try:
            result, error = _client.ask(self._address, (self._name, method, arguments))
        except _CONNECTION_ERRORS as failure:
            raise UsageError(
                f"A worker cannot reach the process that made its dataset, at {self._address!r}. "
                "Give the DataLoader the dataset itself, or use num_workers=0."
            ) from failure
        if error is not None:
            raise error
        return result

    def __getstate__(self) -> tuple[T, str, str, int | None]:
        self._expect_workers()
        return self.local, self._address, self._name, self.loader_number

    def __setstate__(self, state: tuple[T, str, str, int | None]) -> None:
        (self.local, self._address, self._name, self.loader_number), self._process = state, None
        lifecycle.call_before_fork(self, InParent._expect_workers)

    def _expect_workers(self) -> None:
        """Before a copy is made. A copy that is no worker's becomes an original itself."""
        if not self.is_remote:
            if self._process != os.getpid():
                self._process, self._name = os.getpid(), names.unique()
            self._address = _server.offer(self._name, self)
            self.loader_number = note_starting_loader()


class _Client:
    """A worker's connections, which stay open between its calls."""

    def __init__(self) -> None:
        self._idle: dict[str, Connection] = {}
        lifecycle.call_in_child(self, _Client._forget)

    def ask(self, address: str, request: object) -> Any:
        """Send a request, and return the answer."""
        # A connection is put back only after its answer, so no call can get that of another.
        connection = self._idle.pop(address, None) or Client(address, "AF_UNIX", _authkey())
        connection.send(request)
        answer = connection.recv()
        self._idle[address] = connection
        return answer

    def _forget(self) -> None:
        self._idle = {}


class _Server:
    """One for the process, like that by which torch passes tensors. Its threads mostly sleep."""

    def __init__(self) -> None:
        self._originals: weakref.WeakValueDictionary[str, InParent[Any]]
        self._originals = weakref.WeakValueDictionary()
        self._listener: Listener | None = None
        self._connections: set[Connection] = set()
        self._lock = threading.RLock()
        # Calls are answered one at a time, so only one of a loader's workers begins an epoch.
        self._answering = threading.Lock()
        lifecycle.call_in_child(self, _Server._forget)

    def offer(self, name: str, original: InParent[Any]) -> str:
        """Answer calls for `name` while `original` exists. Returns the socket's address."""
        with self._lock:
            self._originals[name] = original
            if self._listener is None:
                listener = Listener(family="AF_UNIX", backlog=_BACKLOG, authkey=_authkey())
                threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
                self._listener = listener
            return str(self._listener.address)

    def _accept(self, listener: Listener) -> None:
        while True:
            # A loader may end a worker in the middle of its call.
            with contextlib.suppress(*_CONNECTION_ERRORS):
                self._start_serving(listener.accept())

    def _start_serving(self, connection: Connection) -> None:
        self._connections.add(connection)
        if not threads.start(lambda: self._serve(connection)):
            self._drop(connection)  # The worker then raises.

    def _serve(self, connection: Connection) -> None:
        """Answer one worker until it ends."""
        try:
            with contextlib.suppress(*_CONNECTION_ERRORS):
                while True:
                    request = connection.recv_bytes()
                    with self._answering:
                        answer = self._answer(request)
                    connection.send_bytes(answer)
        finally:
            self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        # In this order, or a fork in between would close a descriptor that has another use by now.
        self._connections.discard(connection)
        connection.close()

    def _answer(self, request: bytes) -> bytes:
        """A pickled result and error. Whatever fails, the worker raises it, and this goes on."""
        try:
            name, method, arguments = ForkingPickler.loads(request)
            result = method(self._originals[name].local, *arguments)
            return bytes(ForkingPickler.dumps((result, None)))
        except Exception as error:
            try:
                return bytes(ForkingPickler.dumps((None, error)))
            except Exception:
                return bytes(ForkingPickler.dumps((None, RuntimeError(repr(error)))))

    def _forget(self) -> None:
        """A child that kept a socket open would wait on it for ever once its parent has died."""
        if self._listener is not None:
            self._listener.close()
        for connection in list(self._connections):
            self._drop(connection)
        self._listener, self._lock, self._answering = None, threading.RLock(), threading.Lock()


def _authkey() -> bytes:
    return multiprocessing.current_process().authkey


_client, _server = _Client(), _Server()
