"""Deltas of priorities, their merges and their files, against dicts."""

import zlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diskreplay.kernels import spread
from diskreplay.sampling.priorities import delta, delta_file
from diskreplay.sampling.priorities.delta import Delta
from diskreplay.sampling.priorities.range_map import RangeMap

ids, values = st.integers(0, 15), st.sampled_from([0.0, 0.1, 2.0, np.nan])
changes = st.tuples(
    st.sets(ids),
    st.dictionaries(ids, values),
    st.lists(st.tuples(ids, values)),
    st.sampled_from([False, False, False, True]),
)
HEADER = delta_file.SaveHeader(1, "id", "series", 1.0, "store", "name")


def runs_of(mapping):
    steps = np.array(list(mapping), np.int64)
    return RangeMap.of(steps, np.ones_like(steps), np.array(list(mapping.values())))


def delta_of(dropped, added, updates, is_complete):
    block = np.array([step for step, _ in updates], np.int64), np.array([v for _, v in updates])
    dropped = runs_of(dict.fromkeys(dropped, np.nan))
    return Delta(dropped, runs_of(added), lambda: delta.in_blocks([block]), is_complete)


def through_a_file(change):
    return delta_file.decode(b"".join(delta_file.encode(HEADER, change)), 1)[1]


@given(st.lists(changes, min_size=1, max_size=6), st.data())
def test_any_merge_of_deltas_does_what_they_do_in_turn(history, data):
    expected = {}
    for dropped, added, updates, is_complete in history:
        kept = {} if is_complete else {k: v for k, v in expected.items() if k not in dropped}
        expected = added | kept | dict(updates)
    with mock.patch.object(delta, "BLOCK_ROWS", 3):
        deltas = [delta_of(*each) for each in history]
        stop = data.draw(st.integers(1, len(deltas)))
        start = data.draw(st.integers(0, stop))  # Merges by two processes can overlap.
        parts = [through_a_file(delta.merged(part)) for part in (deltas[:stop], deltas[start:])]
        for form in (deltas, parts, [through_a_file(delta.merged(parts))]):
            ranges, found = delta.priorities_after(form)
            assert spread(ranges.starts, ranges.lengths).tolist() == sorted(expected)
            np.testing.assert_array_equal(found, [expected[step] for step in sorted(expected)])


def block(steps, priorities):
    return np.array(steps), np.array(priorities, float)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (Delta(updates=lambda: [block([1], [-1])]), "negative"),
        (Delta(updates=lambda: [block([1], [np.inf])]), "infinite"),
        (Delta(updates=lambda: [block([1, 1], [1, 1])]), "do not rise"),
        (Delta(updates=lambda: [block([2], [1]), block([1], [1])]), "do not rise"),
        (Delta(updates=lambda: [block([2, 1], [1, 1])]), "too large"),
        (Delta(added=RangeMap(np.array([3]), np.array([3]), np.ones(1))), "no ids"),
    ],
)
def test_nonsense_with_a_good_checksum_is_refused(change, problem):
    with pytest.raises(ValueError, match=problem):
        list(through_a_file(change).updates())


def test_a_table_that_is_cut_short_is_refused():
    header, *tables, _ = delta_file.encode(HEADER, Delta(updates=lambda: [block([1], [1])]))
    body = b"".join(tables)[:-1]
    with pytest.raises(ValueError, match="past its end"):
        delta_file.decode(header + body + zlib.crc32(body).to_bytes(4, "little"), 1)
