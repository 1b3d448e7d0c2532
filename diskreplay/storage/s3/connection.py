"""A botocore client, with the credentials that it found when it was made."""

import functools
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

from diskreplay import _extras
from diskreplay.storage.s3.options import S3Options

CONNECTIONS = 32

_CONNECT_SECONDS, _READ_SECONDS = 10, 30

# While its `is_requesting` is true, botocore and urllib3 log nothing in that thread.
this_thread = threading.local()


class Connection:
    """For one process. Without any credentials, requests are unsigned, as for a public bucket."""

    def __init__(self, options: S3Options) -> None:
        botocore = _extras.require("botocore", "s3")
        sessions = _extras.require("botocore.session", "s3")
        loader = _prepared_loader()
        session = sessions.Session(profile=options.profile_name)
        session.register_component("data_loader", loader)
        if keys := list(options.keys.values.values()):
            session.set_credentials(*keys)
        self._credentials = None if options.anonymous else session.get_credentials()
        self.lacks_credentials = self._credentials is None and not options.anonymous
        self.attempts: int | None = session.get_config_variable("max_attempts")
        self.process = os.getpid()
        config = _extras.require("botocore.config", "s3").Config(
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
        """`text`, with stars for the credentials."""
        # These attributes never refresh, which could fail in its turn.
        found = vars(self._credentials) if self._credentials else {}
        for name in ("access_key", "secret_key", "token"):
            key = found.get(name) or found.get(f"_{name}") or ""
            for part in key.split():
                text = text.replace(part, "***")
        return text


@functools.cache
def _prepared_loader() -> Any:
    """One for all clients, because reading S3's description is most of the cost of making one."""
    # These loggers repeat keys and tokens, so they are silenced during our requests. A filter would
    # do that too, but `isEnabledFor` runs first and may take logging's lock. A flush from a signal
    # handler that has interrupted `setLevel` or `getLogger` would then wait for it for good.
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] in ("botocore", "urllib3") and isinstance(logger, logging.Logger):
            vars(logger)["isEnabledFor"] = functools.partial(_is_enabled, logger.isEnabledFor)
    return _extras.require("botocore.loaders", "s3").create_loader()


def _is_enabled(usual: Callable[[int], bool], level: int) -> bool:
    return not getattr(this_thread, "is_requesting", False) and usual(level)
