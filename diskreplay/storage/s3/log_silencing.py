"""Silences botocore and urllib3 during our own requests, because they log keys and tokens.

A `logging.Filter` would hide the secrets too, but a filter runs only after `Logger.isEnabledFor`,
which takes the logging module's lock whenever its cache of levels is empty. A signal handler may
interrupt the main thread while that thread holds the lock, and then wait for a flush. The flush's
request would wait for the lock for ever. So `isEnabledFor` itself is wrapped, and answers False
without taking any lock. For requests that are not ours, the loggers behave as usual.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial

_SILENCED_PACKAGES = ("botocore", "urllib3")


class _ThreadState(threading.local):
    is_silenced = False


# Set `this_thread.is_silenced` for the duration of a request.
this_thread = _ThreadState()


def wrap_loggers() -> None:
    """Make the packages' existing loggers obey `is_silenced`. Call it after importing botocore."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] in _SILENCED_PACKAGES and isinstance(logger, logging.Logger):
            vars(logger)["isEnabledFor"] = partial(_is_enabled_for, logger.isEnabledFor)


def _is_enabled_for(original: Callable[[int], bool], level: int) -> bool:
    return not this_thread.is_silenced and original(level)
