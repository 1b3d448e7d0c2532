def relay(number: int, descriptor: int, seconds: int) -> None:
    """Install a C handler that writes the signal's number to a pipe, and then notifies Python.

    It stays until another handler is installed. The countdown becomes at least `seconds` long.
    """

def wait(descriptor: int) -> int:
    """Return the next signal number from the pipe. Unless it is 0, start the countdown.

    When the countdown ends, the process dies of that signal. Neither wait needs the GIL.
    """

def set_seconds_left(seconds: int) -> None:
    """Set the time that remains on the countdown."""

def die(number: int) -> None:
    """Send this process the signal, with its default action restored. Any thread may call this."""
