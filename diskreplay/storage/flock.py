"""`flock` with a timeout, because the process that holds a lock may be stopped."""

import fcntl
import time


def lock_exclusively(descriptor: int, timeout: float) -> None:
    """Take an exclusive lock on an open file. Raises BlockingIOError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.001)
