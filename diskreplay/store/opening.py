"""`diskreplay.open`: checks the arguments, loads the index, and builds a session and a handle."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from diskreplay._util import memory, validation
from diskreplay.errors import UsageError, reporting
from diskreplay.segment.frames.options import Codecs, checked_codecs
from diskreplay.storage import features, garbage_collection, log
from diskreplay.storage.locations import Location, StorageOptions, backend_for
from diskreplay.store import signals
from diskreplay.store.handle import Handle
from diskreplay.store.session import OpenOptions, Session
from diskreplay.store.store import DEFAULT_TABLE, Store, open_table
from diskreplay.write.capacity import CapacityCheck
from diskreplay.write.writer import Writer


def open(
    path: Location,
    mode: Literal["r", "a"] = "r",
    *,
    table: str = DEFAULT_TABLE,
    capacity: int | None = None,
    capacity_check: CapacityCheck = "raise",
    version: int | str | None = None,
    follow: float | None = None,
    cache: int | str | None = None,
    flush_every: float | None = 5.0,
    storage_options: StorageOptions = None,
    grace: float = garbage_collection.GRACE_SECONDS,
    flush_on: Iterable[int] | None = None,
    codecs: Codecs | None = None,
) -> Store:
    """Open one table of the store at `path`.

    Args:
        path: A folder, or an s3:// URL. One with other things in it is not made a store.
        mode: "r" never changes data. "a" creates or appends. No mode destroys data.
        table: The table's name.
        capacity: The newest this many steps are kept. It is stored with the table: None means
            what is stored, and another value is refused (use `Store.resize`).
        capacity_check: What an estimate above the disk or the RAM does.
        version: A number or a tag: the store as it was then. Mode "r" only.
        follow: Seconds between looks for other writers' commits. Without it, a reader sees one
            version until `Store.refresh`.
        cache: Bytes, or "2GB", for decoded chunks; 0 is none. The default is a tenth of the
            memory that this process may use, at most 4 GiB. In mode "r" it grows to a fifth for
            chunks that the host's processes share.
        flush_every: Seconds between background commits. With None, they come only when the
            buffer is full.
        storage_options: For S3, in place of the usual AWS settings: `endpoint_url`, `region_name`,
            `profile_name`, `aws_access_key_id`, `aws_secret_access_key`, `aws_session_token` and
            `anonymous`. For its cache on the local disk: `cache_dir` and `cache_size`.
        grace: The seconds for which this writer leaves dropped files to readers.
        flush_on: Signals, such as `[signal.SIGTERM]`. On one, every add that has returned is
            flushed and named priorities are saved. Then the signal does what it would have done:
            the earlier handler runs, between calls of the store, or the process dies of it.
            A writer that the main thread opens has SIGTERM and SIGHUP by default, unless the
            program handles them itself. `()` is none.
        codecs: The columns of frames to store with loss, such as `{"obs/wrist": Video()}`. They are
            stored with the table at its first add, and other ones are refused after that.
    """
    validation.choice("mode", mode, ("r", "a"))
    validation.label("table", table)
    if capacity is not None:
        capacity = validation.whole("capacity", capacity, 1)
    if version is not None:
        if mode != "r" or follow is not None:
            raise UsageError(
                'version opens the store as it was, so it needs mode "r" and no follow.'
            )
        version = version if isinstance(version, str) else validation.whole("version", version)
    options = checked_options(
        capacity_check=capacity_check,
        follow=follow,
        cache=cache,
        flush_every=flush_every,
        grace=grace,
        flush_on=flush_on,
        codecs=codecs,
    )
    settings = OpenOptions(
        cache=memory.default_cache() if options.cache is None else options.cache,
        capacity_check=options.capacity_check,
        follow=options.follow,
        pinned=version is not None,
        shared_cache=memory.default_shared_cache() if cache is None and mode == "r" else 0,
    )
    backend = backend_for(path, storage_options)
    with reporting(f"Opening {backend.location} failed", "Check the path, and your access to it."):
        if mode == "a":
            log.create_if_absent(backend)
        index = log.load_newest(backend) if version is None else log.load_version(backend, version)
    log.require_finished(backend.location, index)
    store_log = log.Log(backend, index)
    writer = None
    if mode == "a":
        features.require_for_writing(backend.location, index.write_features)
        writer = Writer(store_log, options.flush_every, options.grace)
    session = Session(store_log, settings, writer)
    try:
        store = open_table(Handle(session, table), capacity, options.codecs)
    except BaseException:
        session.store_reader.files.close()
        raise
    signals.watch(session, options.flush_on)
    return store


class CheckedOptions(NamedTuple):
    """Those arguments of `open` that depend on neither the store nor the mode."""

    capacity_check: CapacityCheck
    follow: float | None
    cache: int | None
    flush_every: float | None
    grace: float
    flush_on: list[int] | None
    codecs: Codecs


def checked_options(
    *,
    capacity_check: CapacityCheck = "raise",
    follow: float | None = None,
    cache: int | str | None = None,
    flush_every: float | None = None,
    grace: float = garbage_collection.GRACE_SECONDS,
    flush_on: Iterable[int] | None = None,
    codecs: Codecs | None = None,
) -> CheckedOptions:
    """Check these arguments of `open`, which a replay buffer does long before it opens a store."""
    is_never_due = flush_every is None or flush_every == math.inf
    return CheckedOptions(
        flush_every=None if is_never_due else validation.real("flush_every", flush_every),
        grace=validation.real("grace", grace),
        codecs=checked_codecs(codecs),
        flush_on=None if flush_on is None else signals.checked(flush_on),
        cache=None if cache is None else validation.byte_count("cache", cache),
        capacity_check=validation.choice(
            "capacity_check", capacity_check, ("raise", "warn", "off")
        ),
        follow=None if follow is None else validation.real("follow", follow),
    )
