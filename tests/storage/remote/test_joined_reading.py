"""Ranges that lie close together share a request, whatever the protocol."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diskreplay.storage.remote.joined_reading import JoiningRangeReader
from tests.helpers import read_pieces

FILES = {"small": b"0123456789", "large": np.random.default_rng(0).bytes(5 << 20)}


def read(ranges):
    """Return the bytes of each (name, offset, size), and the requests that were sent."""
    requests = []

    def fetch(name, start, stop):
        requests.append((name, start, stop))
        return FILES[name][start:stop]

    pieces = read_pieces(JoiningRangeReader(fetch, connections=4), *zip(*ranges, strict=True))
    return pieces, sorted(requests)


offsets = st.integers(0, 20) | st.integers(0, 6 << 20)


@given(
    st.lists(st.tuples(st.sampled_from(list(FILES)), offsets, st.integers(0, 99_000)), min_size=1)
)
def test_ranges_come_back_in_their_order_and_short_where_the_file_ends(ranges):
    pieces, _ = read(ranges)
    assert pieces == [FILES[name][offset : offset + size] for name, offset, size in ranges]


@pytest.mark.parametrize(
    ("ranges", "requests"),
    [
        ([("large", 900, 10), ("large", 0, 10)], [("large", 0, 910)]),
        ([("large", 0, 1), ("large", 99_000, 1)], [("large", 0, 1), ("large", 99_000, 99_001)]),
        ([("large", 0, 1), ("small", 1, 1)], [("large", 0, 1), ("small", 1, 2)]),
        (
            [("large", 0, 4 << 20), ("large", 4 << 20, 1)],
            [("large", 0, 4 << 20), ("large", 4 << 20, (4 << 20) + 1)],
        ),
        ([("small", 3, 0)], []),
    ],
    ids=["near", "far", "other file", "too long", "empty"],
)
def test_only_nearby_ranges_of_one_file_are_joined(ranges, requests):
    assert read(ranges)[1] == requests
