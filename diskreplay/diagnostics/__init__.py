"""Finds leaks of Python memory, native memory and file descriptors."""

from diskreplay.diagnostics.leaks import Suspect, find_leaks
from diskreplay.diagnostics.targets import check_memory_leaks

__all__ = ["Suspect", "check_memory_leaks", "find_leaks"]
