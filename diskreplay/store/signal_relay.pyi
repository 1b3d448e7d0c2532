def relay(number: int, descriptor: int) -> None:
    """Write the signal's number to a pipe, before its Python handler, until that is replaced."""

def wait(descriptor: int, seconds: int) -> int:
    """Read a number from the pipe. Unless it is 0, the process dies of it after `seconds`.

    Neither needs the GIL.
    """

def set_seconds_left(seconds: int) -> None:
    """Move that deadline."""

def die(number: int) -> None:
    """End the process by a signal, from any thread."""
