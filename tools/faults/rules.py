"""Takes each guard of the commit protocol out of a copy of the source, and sees its test fail."""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from faults.episodes import WrongDataError

_ROOT = Path(__file__).parents[2]
_LOG, _COMMIT, _COLLECTION = "storage/log.py", "storage/commit.py", "storage/garbage_collection.py"
_WRITER, _RECLAIMING = "write/writer.py", "storage/early_deletion.py"
_COMMIT_RUNNER = "write/commit_runner.py"
_PYTEST = [
    sys.executable,
    "-B",
    "-m",
    "pytest",
    "-p",
    "timeout",
    "tests/storage/test_protocol.py",
    "-xq",
]
# Importing them would take most of each run.
_NO_PLUGINS = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

# The start of a test's name, a file, the guard in it, and what is left without the guard.
_GUARDS = [
    ("the_floor_only_rises", _LOG, "[-1] >= floor", "[-1] == floor"),
    (
        "a_listing_without",
        _LOG,
        "    for _ in range(_LISTING_ATTEMPTS):\n        if markers",
        "    for _ in [0]:\n        if markers",
    ),
    ("a_reader_trusts", _LOG, "read_floor(backend) >= listed_versions[-1] or ", ""),
    ("an_old_version", _LOG, "if read_floor(backend) < version:", "if True:"),
    ("a_link_below", _LOG, "if read_floor(self.backend) >= draft.version:", "if False:"),
    ("a_commit_that_landed", _COMMIT, "if self._has_landed(commit, base):", "if False:"),
    ("a_commit_that_landed", _COMMIT, "self._log.backend.sync(names.INDEX)", "pass"),
    ("a_forgotten_commit", _COMMIT, "if outcomes != {False}:", "if False:"),
    (
        "a_forgotten_commit",
        _COMMIT,
        "pruned = max(pruned, writers.pop(oldest).version)",
        "writers.pop(oldest)",
    ),
    ("a_writer_that_keeps", _COMMIT, " if tried[0] > index.version]", "]"),
    ("the_horizon_never", _COLLECTION, "max(horizon, index.horizon)", "horizon"),
    (
        "files_stay",
        _COLLECTION,
        "needed = gc_index.files() | history.files",
        "needed = gc_index.files()",
    ),
    (
        "a_segment_below",
        "write/index_change.py",
        "refuse_below_horizon(index, (segment",
        "(index, (segment",
    ),
    ("a_segment_below", _COMMIT_RUNNER, ">= self._log.refresh().horizon:", ">= 0:"),
    ("a_commit_that_landed", _COMMIT_RUNNER, ".finish, pending.commit,", ".commit,"),
    (
        "a_failed_batch",
        _WRITER,
        "self.stats = self._runner.stats",
        "self.stats = self._runner.stats; self._runner.committer = self._committer",
    ),
    (
        "a_batch_that_landed",
        "write/pending.py",
        "not pending.commit.is_in(index)",
        "not pending.has_landed",
    ),
    ("a_merge_below", "write/compaction.py", ">= newest.horizon", ">= 0"),
    ("a_page_below", "storage/paging.py", "if newest.horizon > index.version:", "if False:"),
    (
        "a_transaction_below",
        "store/uncommitted_files.py",
        "refuse_below_horizon(index, final_names.values())",
        "pass",
    ),
    ("a_stalled_collector", _COLLECTION, " and names.version_seen(name) < horizon", ""),
    ("only_the_version", _COLLECTION, "if gc_index.gc_version != gc_index.version:", "if False:"),
    ("the_floor_rises_before", _COLLECTION, "log.raise_floor(backend, floor)", "pass"),
    ("a_tag_keeps", _COLLECTION, " | {tag.version for tag in newest.tags.values()}", ""),
    ("a_tag_keeps", _COLLECTION, "needed |= log.load_tagged", "log.load_tagged"),
    ("an_unreadable_tag", _COLLECTION, "name, error)\n            return", "name, error)"),
    (
        "a_tag_that_loses",
        "store/edits.py",
        "index.with_tag(name, tables or default_tables)",
        "replace(index, tags=vars(handle).setdefault("
        "'first', index.with_tag(name, own_tables).tags))",
    ),
    ("a_tag_checks", _LOG, "if index.id != tag.index_id:", "if False:"),
    (
        "a_merge_checks_that",
        "write/compaction.py",
        "listed[first : first + len(inputs)] == tuple(inputs)",
        "True",
    ),
    ("a_lost_newest", _LOG, " or listed_versions[-1] < head", ""),
    (
        "saved_priorities_under",
        "sampling/priorities/saver.py",
        "self._folder.newest_number() > header.number",
        "False",
    ),
    ("reclaiming_spares_a_segment", _RECLAIMING, "(name) >= index.horizon", "(name) < 0"),
    ("reclaiming_spares_a_segment", _RECLAIMING, " if version > floor}", "}"),
    ("reclaiming_spares_a_tag", _RECLAIMING, "needed |= log.load_tagged", "log.load_tagged"),
    ("reclaiming_spares_a_tag", _COLLECTION, " if version not in kept", ""),
    ("reclaiming_raises", _RECLAIMING, "log.raise_floor(self._backend, floor)", "pass"),
]


def misplaced() -> list[tuple[str, str]]:
    """Each file and guard of which the source does not have exactly one."""
    return [
        (file, guard)
        for _, file, guard, _ in _GUARDS
        if (_ROOT / "diskreplay" / file).read_text().count(guard) != 1
    ]


def run() -> dict[str, int]:
    """Raises if a test passes without its guard."""
    if found := misplaced():
        raise WrongDataError(f"the source does not have these guards once: {found}")
    with tempfile.TemporaryDirectory() as folder:
        for part in ("diskreplay", "tests", "tools"):
            shutil.copytree(
                _ROOT / part, Path(folder) / part, ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copy(_ROOT / "pyproject.toml", folder)
        compileall.compile_dir(folder, quiet=1)
        for test, file, guard, rest in _GUARDS:
            source = (path := Path(folder) / "diskreplay" / file).read_text()
            path.write_text(source.replace(guard, rest))
            result = subprocess.run(
                [*_PYTEST, "-k", test], cwd=folder, env=_NO_PLUGINS, capture_output=True, text=True
            )
            if result.returncode != 1:
                raise WrongDataError(f"{test} does not fail without {guard!r}:\n{result.stdout}")
            path.write_text(source)
    return {"guards": len(_GUARDS)}
