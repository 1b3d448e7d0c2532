def relay(number: int, descriptor: int, seconds: int) -> None:
    """Write the signal's number to a pipe, before its Python handler, until that is replaced.

    The deadline after a signal becomes at least `seconds`.
    """

def wait(descriptor: int) -> int:
    """Read a number from the pipe. Unless it is 0, the process dies of it at the deadline.

    Neither needs the GIL.
    """

def set_seconds_left(seconds: int) -> None:
    """Move that deadline."""

def die(number: int) -> None:
    """End the process by a signal, from any thread."""
