"""`import_dataset`."""

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from diskreplay._util import validation
from diskreplay.errors import (
    DiskReplayError,
    EmptyError,
    FormatError,
    StoreNotFoundError,
    UsageError,
)
from diskreplay.formats import archives, detecting, files
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.choices import Choices
from diskreplay.formats.fingerprints import Fingerprints
from diskreplay.formats.readers import known, stores
from diskreplay.offline import scanning
from diskreplay.segment.frames.options import Codecs
from diskreplay.storage.index import COPIED, Index
from diskreplay.storage.locations import Location, StorageOptions, backend_for, is_url
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, Store, handle_of
from diskreplay.store.transaction import transaction

_STORE = "diskreplay"
# With a digest of the content, the attribute that remembers an import.
_IMPORTED = "imported/"
_EPISODES = "/episodes"


def import_dataset(
    source: Location,
    store: Location,
    *,
    format: str | None = None,
    table: str = DEFAULT_TABLE,
    mapping: Mapping[str, str | Sequence[str]] | None = None,
    drop: str | Sequence[str] = (),
    encoding: str | None = None,
    decimal: str | None = None,
    axes: str | None = None,
    gaps: str | None = None,
    max_episode_steps: int | None = None,
    ignore_terminals: bool | None = None,
    keep_last_row: bool | None = None,
    codecs: Codecs | None = None,
    again: bool = False,
    evict: bool = False,
    ignore_attrs: bool = False,
    progress: Callable[[int], object] | None = None,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Add a dataset to the store at a path, in bounded memory and in one commit.

    Returns its `format`; the `steps`, `episodes` and `unfinished` episodes of each of the `tables`;
    and `notes` on all that was assumed or left out. Each episode's meta gets the name of the
    `source`, unless that is a store or an export of one, whose meta comes back as it was.

    Args:
        source: A file, a folder or a ZIP of one, or the URL of another store.
        store: The store, which is made if it is not there.
        format: By default it is detected.
        table: Where the steps go. Policies and a store's other tables keep their own names.
        mapping: The source's arrays or columns for "obs", "next_obs", "actions", "rewards",
            "terminateds", "truncateds", "episode", "step" and "env", if they lack usual names.
        drop: Names or patterns of the arrays or columns to leave out.
        encoding: That of CSV or JSON, if it is not UTF-8 and has no byte order mark.
        decimal: The decimal mark of CSV, "." or ",". The other may stand between thousands.
        axes: What the arrays' first axes count: "time", "episode,time" or "time,env". It is needed
            only where their shapes leave a doubt.
        gaps: Where a row may not follow the one before, as when step numbers skip: "split" ends the
            episode there, and "join" goes on. It is needed only where the source leaves a doubt.
        max_episode_steps: For arrays and Dopamine: end an episode, as truncated, after so many.
            Where one flag marks every end, it is a time limit in an episode of so many steps:
            LeRobot's `next.done`, imitation's `terminal`, and the `dones` or `done` of RLlib,
            robomimic, arrays and logs.
        ignore_terminals: For flat arrays whose terminals follow one another, as in D4RL's AntMaze:
            leave out the rows that repeat a terminal. If False, each is an episode of one step.
        keep_last_row: For RLDS: whether the row with `is_last` is a step, or only the final
            observation. It is needed only where such a row has a reward.
        codecs: As in `diskreplay.open`, for `table`. Another store's columns keep their codecs and
            their bytes, and videos become `Video()`, unless this names others; None is lossless.
        again: Import it even if the same content, or a part of it, has been imported before.
        evict: Let a table with a capacity drop its oldest steps to make room.
        ignore_attrs: Import it even if its attrs, such as `fps`, contradict the table's.
        progress: Called with the number of steps that were just added.
        storage_options: As in `diskreplay.open`, for the source and the store if they are URLs.
    """
    validation.choice("format", format, [None, *known.FORMATS, _STORE])
    flags = {"ignore_terminals": ignore_terminals, "keep_last_row": keep_last_row}
    flags |= {"again": again, "evict": evict, "ignore_attrs": ignore_attrs}
    choices = Choices.checked(
        mapping, drop, encoding, decimal, axes, gaps, max_episode_steps, **flags
    )
    with contextlib.ExitStack() as stack:
        found = _source(source, format, encoding, stack, storage_options)
        known.refuse_others(choices, found.kind)
        options = None if is_url(source) and not is_url(store) else storage_options
        location = backend_for(store, options).location
        if Path(location).is_relative_to(found.location):
            raise UsageError(f"The store {store} lies within the source. Choose another folder.")
        is_new = not is_url(store) and not os.path.lexists(location)
        target = stack.enter_context(
            open_store(store, "a", table=table, storage_options=options, codecs=codecs)
        )
        try:
            assembler = _add(found, target, choices, progress)
        except BaseException:
            _remove_if_unused(target, is_new)
            raise
    if any(counts["unfinished"] for counts in assembler.counts.values()):
        assembler.note("No flag ends the unfinished episodes, so they have no returns-to-go.")
    return {"format": found.kind, "tables": assembler.counts, "notes": list(assembler.notes)}


class _Source(NamedTuple):
    """`digests` tell its content, so that a renamed copy is noticed too."""

    location: str
    kind: str
    digests: Iterable[bytes]
    read: Callable[[Assembler], None]


def _source(
    given: Location,
    kind: str | None,
    encoding: str | None,
    stack: contextlib.ExitStack,
    options: StorageOptions,
) -> _Source:
    if is_url(given):
        if kind not in (None, _STORE):
            raise UsageError(f"Only a store is imported from a URL. Download the {kind} dataset.")
        return _store_source(
            stack.enter_context(
                open_store(given, cache=scanning.CACHE_BYTES, storage_options=options)
            )
        )
    path = Path(given).expanduser()
    if not path.exists():
        raise StoreNotFoundError(f"There is no {path} to import.")
    location = str(path.resolve())
    path = _reading(location, "a ZIP", lambda: stack.enter_context(archives.unpacked(path)))
    with _explaining_pointers(path):
        kind = kind or _reading(location, "a dataset", lambda: detecting.detect(path, encoding))
    if kind == _STORE:
        root = stack.enter_context(open_store(path, cache=scanning.CACHE_BYTES))
        return _store_source(root)._replace(location=location)

    def read(assembler: Assembler) -> None:
        if skipped := files.skipped_files(path):
            assembler.note(f"Names that begin with _ were left out: {validation.listed(skipped)}.")
        with _explaining_pointers(path):
            _reading(location, kind, lambda: known.FORMATS[kind].read(path, assembler))

    return _Source(location, kind, _digests(path), read)


@contextlib.contextmanager
def _explaining_pointers(path: Path) -> Iterator[None]:
    """Not beforehand, since a dropped camera's files need not have been fetched."""
    try:
        yield
    except FormatError:
        files.refuse_pointers(path)
        raise


def _store_source(root: Store) -> _Source:
    index = handle_of(root).index

    def read(assembler: Assembler) -> None:
        _reading(root.path, _STORE, lambda: stores.read(root, assembler))

    content = f"{index.store_id} {index.batches}{index.attributes.get(COPIED, '')}"
    return _Source(root.path, _STORE, [content.encode()], read)


def _add(
    source: _Source, target: Store, choices: Choices, progress: Callable[[int], object] | None
) -> Assembler:
    @functools.cache
    def mark() -> str:
        digest = hashlib.sha256(handle_of(target).name.encode("utf-8", "surrogatepass"))
        digest.update(_reading(source.location, source.kind, lambda: b"".join(source.digests)))
        return _IMPORTED + digest.hexdigest()[:32]

    def refuse_repeat(content: str, earlier: str | None) -> None:
        if earlier is not None and not choices.again:
            raise UsageError(
                f"{content} of {source.location} was imported before, as {earlier!r}. Import only "
                "what is new, or into another table. To add it a second time, pass again=True or "
                "--again."
            )

    def with_marks(index: Index) -> Index:
        refuse_repeat("The content", index.attributes.get(mark()))
        index = assembler.checked(index).with_attribute(mark(), name)
        return index.with_attribute(mark() + _EPISODES, remembered)

    def report(steps: int) -> None:
        try:
            if progress is not None:
                progress(steps)
        except Exception as error:
            raise _CallersError(error) from None

    # The digest takes a pass over the source. It comes first only if it could refuse the import.
    name, before = os.path.basename(source.location), handle_of(target).index.attributes
    marks = {key: value for key, value in before.items() if key.startswith(_IMPORTED)}
    if marks and not choices.again:
        refuse_repeat("The content", marks.get(mark()))
    fingerprints = Fingerprints([marks[key] for key in marks if key.endswith(_EPISODES)])
    with transaction(target, with_marks) as draft:
        assembler = Assembler(draft, name, choices, report, fingerprints)
        source.read(assembler)
        if not assembler.counts:
            raise EmptyError(f"{source.location} holds no step.")
        assembler.done_flags.refuse_doubts(source.location)
        refuse_repeat("A part", fingerprints.repeated_source())
        if assembler.writer().codecs and (table := handle_of(target).name) not in assembler.counts:
            raise UsageError(
                f"codecs is for table {table!r}, but the steps go to "
                f"{validation.listed(list(assembler.counts))}. Name one of those as `table`."
            )
        mark()  # Not while the commit waits for them.
        remembered = fingerprints.remembered(name)
    return assembler


class _CallersError(Exception):
    """Carries an error of the `progress` callback, which says nothing about the source."""


def _reading(path: str, kind: str, work: Callable[[], Any]) -> Any:
    try:
        return work()
    except _CallersError as carrier:
        raise carrier.args[0] from None
    except DiskReplayError:
        raise
    except Exception as error:  # On a malformed file, other libraries raise all sorts.
        raise FormatError(
            f"{path} cannot be read as {kind} ({type(error).__name__}: {error!s:.300}). Check that "
            "it is whole, or name its format."
        ) from error


def _digests(path: Path) -> Iterator[bytes]:
    for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
        with file.open("rb") as opened:
            yield hashlib.file_digest(opened, "sha256").digest()


def _remove_if_unused(store: Store, is_new: bool) -> None:
    if is_new:
        store.refresh()
        if not store.tables:
            store.close()
            shutil.rmtree(store.path, ignore_errors=True)
