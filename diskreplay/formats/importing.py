"""`import_dataset`."""

import hashlib
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from diskreplay import _options
from diskreplay.errors import (
    DiskReplayError,
    EmptyError,
    FormatError,
    StoreNotFoundError,
    UsageError,
)
from diskreplay.formats import arrays, detecting, hdf5, logs, minari, rllib
from diskreplay.formats.assembler import Assembler
from diskreplay.formats.roles import Roles
from diskreplay.storage.index import Index
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import DEFAULT_TABLE, Store
from diskreplay.store.transaction import transaction


def _read_store(source: Path, assembler: Assembler) -> None:
    with open_store(source, cache="64MB") as root:
        for name in root.tables:
            table, own = root.table(name), None if name == DEFAULT_TABLE else name
            table._table.refuse_items()
            if table.environment:
                assembler.describe(table.environment, own)
            episodes = table.episodes()
            for number, finished, meta in zip(
                episodes["id"], episodes["finished"], episodes["meta"], strict=True
            ):
                assembler.episode(
                    table.episode(number), meta, f"episode {number}", table=own, finished=finished
                )
        assembler.note(
            "Episodes and steps have new ids. Tags and saved priorities were not copied."
        )


_READERS = {
    "rllib": rllib.read_json,
    "rllib-parquet": rllib.read_parquet,
    "d4rl": hdf5.read_d4rl,
    "d3rlpy": hdf5.read_d3rlpy,
    "robomimic": hdf5.read_robomimic,
    "maniskill": hdf5.read_maniskill,
    "minari": minari.read,
    "zarr": arrays.read_zarr,
    "npz": arrays.read_npz,
    "diskreplay": _read_store,
}
_LOG_READERS = {"csv": logs.read_csv, "jsonl": logs.read_json_lines, "parquet": logs.read_parquet}


def import_dataset(
    source: str | os.PathLike[str],
    store: str | os.PathLike[str],
    *,
    format: str | None = None,
    table: str = DEFAULT_TABLE,
    mapping: Mapping[str, str | Sequence[str]] | None = None,
    again: bool = False,
    progress: Callable[[int], object] | None = None,
) -> dict[str, Any]:
    """Add a dataset to the store at a path, in bounded memory and in one commit.

    Returns its `format`; the `steps`, `episodes` and `unfinished` episodes of each of the `tables`;
    and `notes` on all that was assumed or left out.

    Args:
        source: A file or a folder.
        store: The store, which is made if it is not there.
        format: By default it is detected.
        table: Where the steps go. Policies and a store's other tables keep their own names.
        mapping: For logs: the columns for "obs", "next_obs", "actions", "rewards", "terminateds",
            "truncateds", "episode" and "step", where they do not have usual names.
        again: Import it even if the same content has been imported before.
        progress: Called with the number of steps after each few.
    """
    path, roles = Path(source).expanduser(), Roles(mapping or {})
    _options.choice("format", format, [None, *_READERS, *_LOG_READERS])
    if not path.exists():
        raise StoreNotFoundError(f"There is no {path} to import.")
    if Path(store).expanduser().resolve().is_relative_to(path.resolve()):
        raise UsageError(f"The store {store} lies within the source. Choose another folder.")
    kind = format or _reading(path, "a dataset", lambda: detecting.detect(path))
    if mapping and kind not in _LOG_READERS:
        raise UsageError(f"A mapping is for CSV, JSON Lines and Parquet logs, and this is {kind}.")
    mark = "imported/" + _reading(path, kind, lambda: _fingerprint(path, kind, table))

    def unless_imported(index: Index) -> Index:
        if mark in index.attributes and not again:
            raise UsageError(
                f"The content of {path} was imported before, as {index.attributes[mark]!r}. To add "
                "it a second time, pass again=True or --again."
            )
        return index.with_attribute(mark, path.name)

    def report(steps: int) -> None:
        try:
            if progress is not None:
                progress(steps)
        except Exception as error:
            raise _CallersError(error) from None

    is_new = not os.path.lexists(os.path.expanduser(store))
    with open_store(store, "a", table=table) as target:
        try:
            unless_imported(target._session.log.index)
            with transaction(
                target, lambda index: assembler.with_environments(unless_imported(index))
            ) as draft:
                assembler = Assembler(draft, report)
                if kind in _LOG_READERS:
                    _reading(path, kind, lambda: _LOG_READERS[kind](path, assembler, roles))
                else:
                    _reading(path, kind, lambda: _READERS[kind](path, assembler))
                if not assembler.counts:
                    raise EmptyError(f"{path} holds no step.")
        except BaseException:
            _remove_if_unused(target, is_new)
            raise
        for name, counts in assembler.counts.items():
            if len(own := target.table(name)) == own.capacity:
                assembler.note(
                    f"Table {name!r} is at its capacity, so its oldest steps were evicted."
                )
            if counts["unfinished"]:
                assembler.note(
                    "No flag ends the unfinished episodes, so they have no returns-to-go."
                )
    return {"format": kind, "tables": assembler.counts, "notes": list(assembler.notes)}


class _CallersError(Exception):
    """Carries an error of the `progress` callback, which says nothing about the source."""


def _reading(path: Path, kind: str, work: Callable[[], Any]) -> Any:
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


def _fingerprint(path: Path, kind: str, table: str) -> str:
    """Of the content, so that a renamed copy is noticed too."""
    digest = hashlib.sha256(table.encode("utf-8", "surrogatepass"))
    if kind == "diskreplay":
        with open_store(path, cache=0) as store:
            digest.update(
                f"{store._session.log.index.store_id} {store._session.log.index.batches}".encode()
            )
    else:
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            with file.open("rb") as opened:
                digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()[:32]


def _remove_if_unused(store: Store, is_new: bool) -> None:
    if is_new:
        store.refresh()
        if not store.tables:
            store.close()
            shutil.rmtree(store.path, ignore_errors=True)
