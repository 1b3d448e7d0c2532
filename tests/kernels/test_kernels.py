"""Each compiled kernel against its NumPy twin, on sound input and with forged indexes."""

import copy
import importlib
import itertools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import Zstd

from diskreplay.kernels import plain
from diskreplay.kernels.files import RAW_FRAME_SIZES
from diskreplay.kernels.rows import ABSENT, AddressRanges
from diskreplay.kernels.views import TO_FINAL_OBS, TO_LAST_STEP, TO_LAST_TRANSITION, CatalogArrays
from diskreplay.segment import timeslices
from tests.helpers import ROOT, run_python, start_python, unavailable

seeds = st.integers(0, 2**32).map(np.random.default_rng)
counts = st.sampled_from([0, 1, 2, 7, 64, 65, 300])
rows_kinds = st.sampled_from(
    [("?", ()), ("f2", ()), ("f4", ()), ("i8", ()), ("f4", (17,)), ("u1", (3, 50)), ("c16", (1,))]
)
FORGED = [-1, -(2**63), 2**31, 2**63 - 1]


@pytest.fixture(scope="module")
def compiled():
    try:
        module = importlib.import_module("diskreplay.kernels.compiled")
    except ImportError:
        unavailable("diskreplay was installed without a C compiler")
    if "asan" in os.environ.get("LD_PRELOAD", ""):
        assert b"__asan_init" in Path(module.__file__).read_bytes()
    return module


def comparable(value):
    if isinstance(value, np.ndarray) and value.dtype.names:  # The padding may hold anything.
        return [comparable(value[name]) for name in value.dtype.names]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return list(map(comparable, value)) if isinstance(value, tuple | list) else value


def agreed(compiled, name, *arguments):
    """The kernel's result. Both must give the same bits, and change their arguments alike."""
    outcomes = []
    for module, own in ((compiled, copy.deepcopy(arguments)), (plain, arguments)):
        result = getattr(module, name)(*own)
        outcomes.append(comparable([result, [each for each in own if not is_regions(each)]]))
    assert outcomes[0] == outcomes[1]
    return result


def is_regions(argument):
    return isinstance(argument, list) and any(isinstance(each, tuple) for each in argument)


def refuse_forged(compiled, name, arguments, *indexes):
    """With one entry of any of `indexes` outside its array, both raise."""
    for array in filter(np.size, indexes):
        sound = array.flat[-1]
        for array.flat[-1] in FORGED:
            for module in (compiled, plain):
                with pytest.raises(IndexError):
                    getattr(module, name)(*copy.deepcopy(arguments))
        array.flat[-1] = sound


def noise(random, count, kind):
    dtype, shape = np.dtype(kind[0]), kind[1]
    size = count * dtype.itemsize * int(np.prod(shape))
    values = random.integers(2 if dtype.kind == "b" else 256, size=size, dtype=np.uint8)
    return values.view(dtype).reshape(count, *shape)


def test_both_have_the_same_kernels(compiled):
    def functions(module):
        modules = {name: getattr(value, "__module__", "") for name, value in vars(module).items()}
        own = [name for name in modules if modules[name].startswith("diskreplay.kernels.")]
        return {name for name in own if name.islower() and name[0] != "_"}

    tested = {name.removeprefix("test_") for name in globals()}
    assert functions(compiled) == functions(plain) <= tested


@given(seeds, counts, st.integers(-2, 3))
def test_spread(compiled, random, count, step):
    starts, lengths = random.integers(-9, 99, count), random.integers(5, size=count)
    expected = [a + k * step for a, n in zip(starts, lengths, strict=True) for k in range(n)]
    assert agreed(compiled, "spread", starts, lengths, step).tolist() == expected
    for module in (compiled, plain):
        for absurd in ([1, -1], [2**62, 2**62, 2**62, 2**62 + 1]):
            with pytest.raises(ValueError, match=r"negative|absurd|too big|overflow"):
                module.spread(np.zeros(len(absurd), int), np.array(absurd), step)


@given(seeds, counts)
def test_add_at(compiled, random, count):
    rows = random.integers(9, size=(count, 6))[:, ::2]
    arguments = random.integers(2**62, size=9), rows, random.integers(99, size=rows.shape)
    agreed(compiled, "add_at", *arguments)
    agreed(compiled, "add_at", arguments[0], rows[:, 0], arguments[2])
    refuse_forged(compiled, "add_at", arguments, rows)


@given(seeds, counts, st.integers(1, 2**52))
def test_scale_to_ranks(compiled, random, count, total):
    fractions = np.append(random.random(count), [0, np.nextafter(1, 0)])
    ranks = agreed(compiled, "scale_to_ranks", fractions, total)
    assert (ranks.min(), ranks.max()) == (0, total - 1)


@given(seeds, counts, st.integers(0, 5))
def test_encipher(compiled, random, count, low_bits):
    tables = random.integers(-(2**63), 2**63, size=(3, 1 << low_bits))
    numbers = random.integers(-(2**63), 2**63, size=count)
    agreed(compiled, "encipher", numbers, tables, low_bits)
    for module, forged in itertools.product((compiled, plain), [low_bits + 1, 64, *FORGED]):
        with pytest.raises(IndexError):
            module.encipher(numbers, tables, forged)


def latest_records(random, lane_count):
    """The last record of each lane. Some lanes have had no row yet."""
    latest = timeslices.blank(lane_count)
    for name in ("first_id", "episode_id", "first_step", "address", "reward_sum"):
        latest[name] = random.integers(999, size=lane_count)
    latest["length"], latest["end"] = random.integers(3, size=(2, lane_count))
    latest["slice_address"] = np.where(latest["length"], random.integers(50, size=lane_count), -1)
    return latest


@given(seeds, counts, st.integers(1, 9), st.lists(rows_kinds | st.just(("O", ())), max_size=2))
def test_lane_discontinuities(compiled, random, count, lane_count, kinds):
    latest, lanes = latest_records(random, lane_count), random.integers(lane_count, size=count)
    leaves = []
    for kind in kinds:
        values = np.array(["a", "b"], object) if kind[0] == "O" else noise(random, 2, kind)
        leaves.append(tuple(values[random.integers(2, size=(2, 50 + count))]))
    last_rows, expected = latest["slice_address"].copy(), []
    for row, lane in enumerate(lanes, 50):
        last, last_rows[lane] = last_rows[lane], row
        same = (old[[last]].tobytes() == new[[row]].tobytes() for old, new in leaves)
        expected.append(bool(last >= 0 and not all(same)))
    for module in (compiled, plain):
        assert module.lane_discontinuities(latest, lanes, 50, leaves).tolist() == expected
    refuse_forged(compiled, "lane_discontinuities", (latest, lanes, 50, leaves), lanes)
    for last_row, first_row in ((50 + count, 50), (0, 51), (0, -1)) if leaves and count else ():
        latest["slice_address"] = last_row
        for module in (compiled, plain):
            with pytest.raises(IndexError):
                module.lane_discontinuities(latest, lanes, first_row, leaves)


@given(seeds, counts, st.sampled_from(["?", "u8", "i2", "f2", "f4", "f8"]))
def test_add_reward_sums(compiled, random, count, dtype):
    records, sums = latest_records(random, count), noise(random, count, (dtype, ()))
    if sums.dtype.kind == "f":
        sums[np.isnan(sums)] = -np.inf
        records["reward_sum"][::3] = np.inf
    agreed(compiled, "add_reward_sums", records, sums)
    for module in (compiled, plain):
        with pytest.raises(ValueError, match="differ in size"):
            module.add_reward_sums(records, np.zeros(count + 1))


@given(seeds, counts)
def test_extend_slices(compiled, random, count):
    records, episode_rows = latest_records(random, count), random.permutation(count + 3)[:count] - 1
    records["has_next_obs"] = random.random(count) < 0.5
    slices = tuple(random.integers(99, size=(3, count + 3)))
    last_slices, first_slice = random.permutation(count + 3) - 1, count // 4
    episodes = last_slices, *(np.zeros(count + 3, dtype) for dtype in ("i8", "u1", "f8"))
    arguments = records, episode_rows, first_slice, slices, episodes
    rows, extended_rows, step_count = agreed(compiled, "extend_slices", *arguments)
    is_extended = (episode_rows >= 0) & (last_slices[episode_rows] >= first_slice)
    assert rows.tolist() == np.where(is_extended, last_slices[episode_rows], -1).tolist()
    assert extended_rows.tolist() == rows[is_extended].tolist()
    assert step_count == records["length"][is_extended].sum()
    last_slices[0] = count + 3
    for module, episode_row in itertools.product((compiled, plain), (0, count + 3, 2**63 - 1)):
        with pytest.raises(IndexError):
            module.extend_slices(timeslices.blank(1), np.array([episode_row]), 0, slices, episodes)


@given(st.lists(st.text() | st.binary()))
def test_total_length(compiled, values):
    every_other = np.array(values, object)[::2]
    for module in (compiled, plain):
        assert module.total_length(every_other) == sum(map(len, values[::2]))


@given(seeds, st.lists(counts, min_size=1, max_size=4), rows_kinds, rows_kinds)
def test_join_alike(compiled, random, lengths, kind, other_kind):
    def batch(count, kind):
        rows, texts = noise(random, count, kind), np.full(count, "text", object)
        return {"rows": rows, "inner": {"reversed": rows[::-1], "texts": texts}, "empty": {}}

    parts = [batch(count, kind) for count in lengths]
    rows = np.concatenate([part["rows"] for part in parts])
    reversed_rows = np.concatenate([part["rows"][::-1] for part in parts])
    last, swapped = batch(2, kind), rows.astype(rows.dtype.newbyteorder())
    unlike = [last | {"more": rows}, last | {"empty": last}, last | {"rows": rows[:, None]}, rows]
    unlike += [{"other": rows, "inner": last["inner"], "empty": {}}, last | {"rows": None}]
    unlike += [batch(2, other_kind)] * (other_kind != kind)
    unlike += [last | {"rows": swapped}] * (rows.itemsize > 1)
    for module in (compiled, plain):
        joined = module.join_alike([*parts, dict(reversed(batch(0, kind).items()))])
        assert list(joined) == list(last)
        assert comparable(joined["rows"]) == comparable(rows)
        assert comparable(joined["inner"]["reversed"]) == comparable(reversed_rows)
        assert joined["inner"]["texts"].tolist() == ["text"] * len(rows)
        for part in unlike:
            assert module.join_alike([*parts, part]) is None
            assert module.join_alike([part, *parts]) is None


@given(seeds, counts)
def test_enter_steps(compiled, random, count):
    records = timeslices.blank(count)
    records["first_id"] = 100 + 4 * random.permutation(count)
    records["length"], records["first_step"] = random.integers(1, 5, (2, count))
    stage_rows, slice_rows = random.permutation(records["length"].sum()), np.arange(count) + 9
    tables = np.zeros(4 * count + 1, np.int32), *np.zeros((3, len(stage_rows)), np.int64)
    arguments = records, slice_rows, stage_rows, 100, tables
    id_limit = agreed(compiled, "enter_steps", *arguments)
    assert id_limit == (records["first_id"] + records["length"]).max(initial=0)
    assert tables[0][tables[1]].tolist() == list(range(1, len(stage_rows) + 1))
    refuse_forged(compiled, "enter_steps", arguments, stage_rows, records["first_id"])
    for module in (compiled, plain):
        with pytest.raises(ValueError, match="differ in size"):
            module.enter_steps(records, slice_rows, np.append(stage_rows, 0), 100, tables)


@given(seeds, counts, st.booleans(), st.integers(1, 400))
def test_evict(compiled, random, count, has_costs, excess):
    episode_rows, lengths = random.integers(5, size=count), random.integers(1, 5, count)
    firsts = np.array(
        [lengths[:row][episode_rows[:row] == episode_rows[row]].sum() for row in range(count)], int
    )
    costs = random.integers(1, 9, count) if has_costs else None
    live_from, front = random.integers(9, size=5), int(random.integers(count // 4 + 1))
    slices, expected_live_from = (episode_rows, firsts, firsts + lengths), live_from.copy()
    expected_rows, step_count, cost = [], 0, 0
    for row in range(front, count):
        live_steps = range(max(firsts[row], live_from[episode_rows[row]]), slices[2][row])
        lost_steps = live_steps if has_costs else live_steps[: excess - step_count]
        if lost_steps and cost < excess:
            expected_live_from[episode_rows[row]] = lost_steps.stop
            expected_rows.append(row)
            step_count += len(lost_steps)
            cost += costs[row] if has_costs else 0
    rows, *totals = agreed(compiled, "evict", slices, costs, live_from, (front, count), excess)
    assert [rows.tolist(), *totals] == [expected_rows, step_count, cost]
    assert live_from.tolist() == expected_live_from.tolist()
    refuse_forged(compiled, "evict", (slices, costs, live_from, (0, count), 2**40), episode_rows)
    for module, rows in itertools.product((compiled, plain), ((-1, 0), (0, count + 1))):
        with pytest.raises(IndexError):
            module.evict(slices, costs, live_from, rows, 1)


@given(seeds, counts, st.integers(1, 9))
def test_cut_lanes(compiled, random, count, lane_count):
    latest, lanes = latest_records(random, lane_count), random.integers(lane_count, size=count)
    ends = random.choice(np.array([0, 0, 0, 0, 1, 2], np.uint8), count)
    arguments = latest, lanes, 50, ends, random.random(count) < 0.2, 1000
    records, record_lanes, rows, _ = agreed(compiled, "cut_lanes", *arguments)
    rows = np.arange(count) if rows is None else rows - 50
    assert sorted(rows) == list(range(count))
    assert lanes[rows].tolist() == record_lanes.repeat(records["length"]).tolist()
    refuse_forged(compiled, "cut_lanes", arguments, lanes)
    for module in (compiled, plain):
        with pytest.raises(ValueError, match="differ in size"):
            module.cut_lanes(latest, np.append(lanes, 0), *arguments[2:])


@given(seeds, counts, st.integers(1, 200))
def test_find_ranges(compiled, random, count, ranges):
    sizes = np.append(random.integers(4, size=ranges - 1), 1)
    starts, firsts = sizes.cumsum() - sizes - 50, random.integers(99, size=ranges)
    low = int(random.integers(ranges))
    values = [(row, firsts[row] + k) for row in range(low, ranges) for k in range(sizes[row])]
    numbers = random.integers(len(values), size=count)
    found = agreed(compiled, "find_ranges", starts, firsts, low, ranges, numbers)
    assert list(zip(*found, strict=True)) == [values[number] for number in numbers]
    agreed(compiled, "find_ranges", starts, firsts, low, ranges, np.array(FORGED))
    for bounds in ((-1, 1), (0, 0), (0, ranges + 1)):
        for module in (compiled, plain):
            with pytest.raises(IndexError):
                module.find_ranges(starts, firsts, *bounds, np.zeros(1, int))


@given(seeds, counts, st.integers(8000, 70_000))
def test_a_search_among_more_ranges_than_stay_cached(compiled, random, count, ranges):
    starts = random.integers(3, size=ranges).cumsum()
    numbers = random.integers(starts[-1] + 2, size=count)
    agreed(compiled, "find_ranges", starts, starts, 5, ranges, numbers)


@given(seeds, counts, st.integers(1, 100))
def test_map_runs(compiled, random, count, run_count):
    edges = np.sort(random.choice(400, 2 * run_count, replace=False)).reshape(-1, 2)
    runs = np.column_stack([edges, random.integers(1000, size=run_count)])
    known = {each: each + shift for first, stop, shift in runs for each in range(first, stop)}
    ids = np.append(random.integers(-5, 405, count), FORGED)
    assert agreed(compiled, "map_runs", runs, ids).tolist() == [known.get(n, -1) for n in ids]


@given(seeds, counts)
def test_following(compiled, random, count):
    rows, timesteps, addresses = random.integers(4, size=(3, count, 2))
    arguments = random.integers(4, size=4), random.integers(99, size=4), rows, timesteps, addresses
    agreed(compiled, "following", *arguments)
    refuse_forged(compiled, "following", arguments, rows)


def catalog_and_steps(random, count):
    """Four episodes of 20 steps, whose timeslices of 4 take turns; and steps before their last.

    An address is 100 * (episode + 1) + timestep. The odd episodes are terminated, and only the
    first two know their final observations.
    """
    rows = np.arange(20)
    first, episodes = rows // 4 * 4, rows % 4
    links = first, first + 4, np.maximum(rows - 4, -1), np.where(rows < 16, rows + 4, -1)
    address0 = 100 * (episodes + 1)
    ends = np.where(rows < 18, address0 + first + 4, 0)
    live_from, end_codes = random.integers(10, size=4), np.uint8([0, 2, 1, 2])
    by_episode = live_from, np.full(4, 20), np.arange(16, 20), end_codes
    drawn = random.integers(4, size=count)
    timesteps = random.integers(live_from[drawn], np.array([20, 20, 19, 20])[drawn])
    catalog = CatalogArrays(*links, episodes, address0, ends, *by_episode, 2)
    return catalog, timesteps // 4 * 4 + drawn, timesteps


@given(seeds, counts)
def test_episode_stops(compiled, random, count):
    catalog, episodes = catalog_and_steps(random, 0)[0], random.integers(4, size=count)
    catalog.episode_stop[0], catalog.last_slice[0] = 0, -1
    stops = {TO_LAST_TRANSITION: [0, 20, 19, 20], TO_LAST_STEP: [0, 20, 20, 20]}
    for extent, expected in (stops | {TO_FINAL_OBS: [0, 21, 20, 20]}).items():
        arguments = tuple(catalog), episodes, extent
        assert agreed(compiled, "episode_stops", *arguments).tolist() == [
            expected[n] for n in episodes
        ]
    refuse_forged(compiled, "episode_stops", arguments, episodes)


@given(seeds, counts)
def test_locate_episodes(compiled, random, count):
    catalog, rows = catalog_and_steps(random, 0)[0], random.integers(4, size=count)
    lengths = random.integers(1, 21, size=count)
    arguments = tuple(catalog), rows, lengths, 20
    slice_rows, first, sizes, places, mask = agreed(compiled, "locate_episodes", *arguments)
    assert np.array_equal(mask, np.arange(20) < lengths[:, None])
    assert np.array_equal(plain.spread(places, sizes), np.flatnonzero(mask))
    addresses = plain.spread(catalog.address0[slice_rows] + first, sizes)
    assert np.array_equal(addresses, (100 * (rows[:, None] + 1) + np.arange(20))[mask])
    refuse_forged(compiled, "locate_episodes", arguments, rows, lengths)
    one_episode = tuple(catalog), np.array([0]), np.array([20]), 20
    refuse_forged(compiled, "locate_episodes", one_episode, catalog.next[:1])


@given(seeds, counts, st.lists(st.integers(-22, 22), min_size=1, max_size=9), st.booleans())
def test_locate_windows(compiled, random, count, offsets, blanks):
    catalog, rows, timesteps = catalog_and_steps(random, count)
    episodes, wanted = rows[:, None] % 4, timesteps[:, None] + offsets
    lasts = {TO_LAST_TRANSITION: [19, 19, 18, 19], TO_LAST_STEP: [19] * 4}
    for extent, last in (lasts | {TO_FINAL_OBS: [20, 20, 19, 19]}).items():
        arguments = tuple(catalog), rows, timesteps, np.array(offsets), extent, blanks
        addresses, _, reached, mask, _ = agreed(compiled, "locate_windows", *arguments)
        bounds = catalog.episode_first[episodes], np.array(last)[episodes]
        assert np.array_equal(reached, wanted.clip(*bounds))
        assert np.array_equal(mask, reached == wanted)
        assert np.array_equal(addresses, (100 * (episodes + 1) + reached) * (mask | (not blanks)))
    refuse_forged(compiled, "locate_windows", arguments, rows)
    last_step = tuple(catalog), *np.array([[19], [19]]), *arguments[3:]
    refuse_forged(compiled, "locate_windows", last_step, catalog.episode)


@pytest.mark.parametrize(
    ("array", "row", "forgeries"),
    [
        ("previous", 9, [9, 19, *FORGED]),
        ("next", 9, [9, 0, *FORGED]),
        ("last_slice", 1, [20, 2**62]),
    ],
)
def test_forged_links_are_refused(compiled, array, row, forgeries):
    catalog = catalog_and_steps(np.random.default_rng(0), 0)[0]
    catalog.episode_first[:] = 0
    step = tuple(catalog), np.array([9]), np.array([9])
    for getattr(catalog, array)[row] in forgeries:
        for module in (compiled, plain):
            with pytest.raises(IndexError):
                module.locate_windows(*step, np.array([-5, 5]), TO_FINAL_OBS, False)
            with pytest.raises(IndexError):
                module.locate_transitions(*step, np.ones(6), TO_LAST_TRANSITION, 6, False)


@given(seeds, counts, st.sampled_from([1, 2, 3, 9, 30]), st.integers(1, 6), st.booleans())
def test_locate_transitions(compiled, random, count, n_step, frames, blanks):
    catalog, rows, timesteps = catalog_and_steps(random, count)
    powers, episodes = 0.9 ** np.arange(n_step + 1), rows % 4
    for extent, stops in ((TO_LAST_TRANSITION, [20, 20, 19, 20]), (TO_LAST_STEP, [20] * 4)):
        arguments = tuple(catalog), rows, timesteps, powers, extent, frames, blanks
        first, last, _, _, spans, discounts = agreed(compiled, "locate_transitions", *arguments)
        assert np.array_equal(spans, np.minimum(np.array(stops)[episodes] - timesteps, n_step))
        assert np.array_equal([first % 100, last - first], [timesteps, spans - 1])
        assert np.array_equal(discounts == 0, (timesteps + spans == 20) & (episodes % 2 == 1))
    refuse_forged(compiled, "locate_transitions", arguments, rows)
    last_step = tuple(catalog), *np.array([[19], [19]]), *arguments[3:]
    refuse_forged(compiled, "locate_transitions", last_step, catalog.episode)


@given(seeds, counts, st.integers(1, 20) | st.integers(120, 135), st.sampled_from("efdi"))
def test_discounted_sums(compiled, random, count, length, dtype):
    powers = 0.97 ** np.arange(length + 1)
    for shape in ((), (1, 1), (2,)):
        rewards = random.normal(0, 9, (count, length, *shape)).astype(dtype)
        rewards[:1] = -0.0
        agreed(compiled, "discounted_sums", rewards, powers)
        for module in (compiled, plain):
            with pytest.raises(IndexError):
                module.discounted_sums(rewards, powers[:-2])


@given(seeds, counts, st.sampled_from([(), (1,), (2, 3)]), st.integers(0, 7))
def test_sum_to_episode_ends(compiled, random, count, shape, pass_count):
    lengths = random.integers(20, size=count)
    rewards = random.choice([-0.0, 1, 0.3, -7e9, np.inf], (lengths.sum(), *shape))
    arguments = rewards, lengths, 0.9**2 ** np.arange(pass_count)
    agreed(compiled, "sum_to_episode_ends", *arguments)
    refuse_forged(compiled, "sum_to_episode_ends", arguments, lengths)


@given(seeds, counts, st.integers(0, 5), st.booleans())
def test_draw_goals(compiled, random, count, sorted_rounds, knows_the_end):
    # Three episodes of 20 steps, whose ranges of 4 take turns. An address is 100 * episode + t.
    first, owners, rows = np.arange(15) // 3 * 4, np.arange(15) % 3, np.arange(15)
    links = first, first + 4, np.maximum(rows - 3, -1), np.where(rows < 12, rows + 3, -1)
    ends = np.where(knows_the_end | (rows < 12), 100 * owners + first + 4, 0)
    ranges, episodes = (*links, owners, 100 * owners, ends), (np.full(3, 20), np.arange(12, 15))
    known = owners[: 3 * sorted_rounds].argsort(kind="stable")
    bases = np.arange(3 * bool(sorted_rounds)) * 4 * sorted_rounds
    order = np.arange(len(known)) * 4, known, bases, bases + 4 * sorted_rounds - 1
    rows = random.integers(15, size=count)
    steps = rows, first[rows] + random.integers(4, size=count)
    rules = np.array([[0.4, 0.6, 0.8, np.nan], [1, 1, 1, 1 / np.log(0.9)], [1, 1, 1, -0.0]])
    rules = np.column_stack([rules, [np.inf, random.integers(1, 30), np.inf]])
    arguments = ranges, episodes, order, steps, rules, random.random((2, 3, count)), 7
    addresses, distances, indexes, ranks = agreed(compiled, "draw_goals", *arguments)
    assert np.array_equal(addresses, 100 * owners[rows] + steps[1] + np.maximum(distances, 0))
    assert (addresses % 100 < 20 + knows_the_end).all()
    assert np.array_equal(indexes, np.flatnonzero(distances < 0))
    assert set(ranks) <= set(range(7))
    assert (distances <= rules[:, 4:]).all()
    refuse_forged(compiled, "draw_goals", arguments, rows)
    far = (*arguments[:3], np.array([[2, 14], [0, 16]]), rules[:1], np.full((2, 1, 2), 0.5), 7)
    refuse_forged(compiled, "draw_goals", far, owners, episodes[1], known[: 15 * (len(known) > 14)])


@given(seeds, counts, st.integers(1, 50))
def test_chase(compiled, random, count, length):
    # Three chains of 19 steps in ranges of 4, which follow one another in a circle.
    owners, stops, later = np.arange(15) % 3, np.arange(15) // 3 * 4 + 4, np.arange(15) + 3
    ranges = owners, stops, np.where(later < 15, later, -1)
    chains = np.full(3, 19), np.array([1, 2, 0]), np.zeros(3, int)
    starts = random.integers(57, size=count)
    rows, timesteps = starts % 19 // 4 * 3 + starts // 19, starts % 19
    arguments = ranges, chains, rows, timesteps, length
    found, reached, begins = agreed(compiled, "chase", *arguments)
    places = (starts[:, None] + np.arange(length)) % 57
    assert np.array_equal(reached, places % 19)
    assert np.array_equal(found, reached // 4 * 3 + places // 19)
    assert np.array_equal(begins, (reached == 0) & (np.arange(length) > 0))
    refuse_forged(compiled, "chase", arguments, rows, timesteps)
    refuse_forged(
        compiled, "chase", (ranges, chains, *np.array([[2], [0]]), 20), owners, *chains[1:]
    )


@given(st.lists(st.integers(0, 20) | st.lists(st.integers(0, 20))), st.integers(0, 25))
def test_united(compiled, parts, limit):
    expected = sorted({number for part in parts for number in np.ravel(part) if number < limit})
    parts = [part if isinstance(part, int) else np.array(part, int) for part in parts]
    assert agreed(compiled, "united", parts, limit).tolist() == expected


@given(seeds, st.integers(0, 6))
def test_affected_ranges(compiled, random, count):
    every_row = np.arange(30)  # Three episodes take turns, in ranges of 4 steps.
    first = every_row // 3 * 4
    links = first, first + 4, np.maximum(every_row - 3, -1), np.where(first < 36, every_row + 3, -1)
    (old_high, live_from), rows = random.integers(40, size=(2, 3)), random.integers(30, size=count)
    owners, (low, high) = rows % 3, random.integers(40, size=(2, count))
    arguments = links, (old_high, live_from), rows, (owners, low, high), 30
    expected = []
    for row, owner, row_low, row_high in zip(rows, owners, low, high, strict=True):
        if row_high != old_high[owner]:
            lesser = min(row_high, old_high[owner])
            expected += [other for other in range(owner, row, 3) if first[other] + 4 > lesser]
        if first[row] + 4 >= live_from[owner]:
            expected += [other for other in range(row + 3, 30, 3) if first[other] < row_low]
    assert agreed(compiled, "affected_ranges", *arguments).tolist() == sorted(expected)
    refuse_forged(compiled, "affected_ranges", arguments, rows, owners)
    links[2][:], links[3][:] = random.integers(-40, 40, size=(2, 30))
    agreed(compiled, "affected_ranges", *arguments[:-1], random.integers(30))


@given(seeds, st.integers(1, 40), st.integers(1, 3))
def test_set_intervals(compiled, random, count, stride):
    first = random.integers(9, size=count)
    ranges = first, first + random.integers(1, 9, count), np.arange(count) * 10
    intervals, bounds, inside = np.zeros((2, count), int), np.zeros((2, count), int), set()
    for _ in range(4):
        (rows,) = random.integers(2, size=count).nonzero()
        bounds[:, rows] += random.integers(-3, [[5], [9]], size=(2, len(rows)))
        arguments = tuple(intervals), ranges, rows, *bounds[:, rows], stride
        inside ^= set(plain.spread(*agreed(compiled, "set_intervals", *arguments), stride))
        assert inside == {
            10 * row + t - first[row]
            for row in range(count)
            for t in range(max(first[row], bounds[0, row]), min(ranges[1][row], bounds[1, row]))
            if t % stride == 0
        }
    refuse_forged(compiled, "set_intervals", arguments, rows)


@given(seeds, st.floats(0, 1))
def test_renew_prefix_sums(compiled, random, share):
    sums, sizes, front, count = np.zeros(41, int), np.zeros(40, int), 0, 0
    for more in random.integers(9, size=5).tolist():
        changed = np.flatnonzero(np.append(random.random(count) < share, np.ones(more)))
        sizes[changed], count = random.integers(3, size=len(changed)), count + more
        arguments = sums, (np.full(40, 5), sizes + 5), front, count, changed
        front = agreed(compiled, "renew_prefix_sums", *arguments)
        assert np.diff(sums[front : count + 1]).tolist() == sizes[front:count].tolist()
        assert not sizes[:front].any()
    refuse_forged(compiled, "renew_prefix_sums", arguments, changed)


def planted(compiled, random):
    """A forest of count trees, and the counts at its places."""
    sizes = 1 << random.integers(7, size=5)
    forest = np.zeros(sizes.sum(), int), sizes.cumsum() - sizes, sizes
    trees = np.append(np.arange(5), random.integers(5, size=99))
    indexes, amounts = random.integers(sizes[trees]), random.integers(1, 4, len(trees))
    agreed(compiled, "add_counts", forest, trees, indexes, amounts)
    return forest, np.bincount(forest[1][trees] + indexes, amounts, sizes.sum()).astype(int)


@given(seeds)
def test_add_counts(compiled, random):
    forest, amounts = planted(compiled, random)
    nodes, starts, sizes = forest
    assert nodes[starts + sizes - 1].tolist() == np.add.reduceat(amounts, starts).tolist()
    trees, indexes = np.array([4]), np.array([0])
    arguments = forest, trees, indexes, np.array([1])
    refuse_forged(compiled, "add_counts", arguments, trees, indexes, starts, sizes)


@given(seeds, counts)
def test_find_counts(compiled, random, count):
    forest, amounts = planted(compiled, random)
    _, starts, sizes = forest
    trees, fractions = np.append(random.integers(5, size=count), 4), random.random(count + 1)
    places, offsets = agreed(compiled, "find_counts", forest, trees, fractions)
    for tree, fraction, *step in zip(trees, fractions, places, offsets, strict=True):
        tree_places = range(starts[tree], starts[tree] + sizes[tree])
        items = [[place, offset] for place in tree_places for offset in range(amounts[place])]
        assert step == items[int(fraction * len(items))]
    refuse_forged(compiled, "find_counts", (forest, trees, fractions), trees, starts, sizes)


@given(seeds, counts)
def test_locate_staged(compiled, random, count):
    tables, positions = random.integers(99, size=(2, 20)), random.integers(30, size=count)
    out = np.full((2, count), -1)
    agreed(compiled, "locate_staged", (10, *tables), positions, tuple(out))
    assert out.tolist() == np.hstack([np.full((2, 10), -1), tables])[:, positions].tolist()
    for module, forged in itertools.product((compiled, plain), [30, 2**31, 2**63 - 1]):
        with pytest.raises(IndexError):
            module.locate_staged((10, *tables), np.array([forged]), tuple(np.zeros((2, 1), int)))


def ranked_positions(random):
    """A stage, and 400 positions in the order of their ranks."""
    staged_from = random.choice([0, 300, 400])
    slice_rows = random.integers(5, size=400 - staged_from)
    staged = staged_from + slice_rows.argsort(kind="stable")
    return (int(staged_from), slice_rows), np.append(np.arange(staged_from), staged)


def member_list(positions):
    return bytearray(positions.astype(np.uint32))


@given(seeds, counts, st.sampled_from([0, 0.01, 0.5, 1]))
def test_find_members(compiled, random, count, share):
    (stage, ranked), is_member = ranked_positions(random), random.random(400) < share
    ranks = random.integers(400, size=count)
    arguments = member_list(ranked[is_member]), ranked[ranks], stage
    expected = (is_member.cumsum() - is_member)[ranks]
    assert agreed(compiled, "find_members", *arguments).tolist() == expected.tolist()
    refuse_forged(compiled, "find_members", arguments, arguments[1])


@given(seeds)
def test_toggle_members(compiled, random):
    (stage, ranked), numbers = ranked_positions(random), random.integers(4, size=400)
    lists, is_member = [None, bytearray(), bytearray(), bytearray()], np.zeros(400, bool)
    for _ in range(8):
        is_toggled = random.random(400) < random.choice([0, 0.01, 0.3, 1])
        is_toggled = is_member.copy() if random.random() < 0.2 else is_toggled
        arguments, old = (lists, numbers[is_toggled], ranked[is_toggled], stage), lists[1:]
        old_lengths = np.array([len(members) // 4 for members in old])
        gained, has_emptiness_changed = agreed(compiled, "toggle_members", *arguments)
        is_member ^= is_toggled
        assert lists[1:] == [member_list(ranked[is_member & (numbers == n)]) for n in (1, 2, 3)]
        lengths = np.bincount(numbers[is_member], minlength=4)[1:]
        assert gained == (lengths - old_lengths).sum()
        assert has_emptiness_changed == ((lengths == 0) != (old_lengths == 0)).any()
    refuse_forged(compiled, "toggle_members", (lists, numbers, ranked, stage), numbers, ranked)
    for module in (compiled, plain):
        with pytest.raises(ValueError, match="out of order"):
            module.toggle_members(lists, numbers, ranked[::-1], stage)


@given(seeds, counts)
def test_members_at(compiled, random, count):
    members = [random.integers(2**32, size=size) for size in (1, 2, 99)]
    lists = [*map(member_list, members), bytearray(), None]
    numbers, fractions = random.integers(3, size=count), random.random(count)
    pairs = zip(numbers, fractions, strict=True)
    expected = [members[number][int(u * len(members[number]))] for number, u in pairs]
    assert agreed(compiled, "members_at", lists, numbers, fractions).tolist() == expected
    refuse_forged(compiled, "members_at", (lists, numbers, fractions), numbers)
    absurd = [(3, 0.5), (4, 0.5), (2, 1.0), (2, -0.5)]
    for module, (number, fraction) in itertools.product((compiled, plain), absurd):
        with pytest.raises(IndexError):
            module.members_at(lists, np.array([number]), np.array([fraction]))


@given(seeds, st.integers(0, 12))
def test_count_ahead(compiled, random, limit):
    chain, links = random.permutation(20), np.full((2, 20), -1)
    links[0, chain[1:]], links[1, chain[:-1]] = chain[:-1], chain[1:]
    own, ahead, rows = np.zeros((3, 20), int), np.zeros((3, 20), int), np.arange(20)
    own[0] = np.arange(20)
    for _ in range(4):
        own[1:, rows] = random.integers(4, size=(2, len(rows)))
        old_counts, arguments = ahead[2].copy(), (tuple(links), tuple(own), tuple(ahead), rows)
        recounted = agreed(compiled, "count_ahead", *arguments, limit)
        assert {*np.flatnonzero(ahead[2] != old_counts)} <= {*recounted}
        for place, row in enumerate(chain):
            steps = [(later, t) for later in chain[place + 1 :] for t in range(*own[1:, later])]
            assert tuple(ahead[:, row]) == (*[*steps, (-1, 0)][0], min(len(steps), limit))
        rows = random.integers(20, size=3)
    rows = np.array([19])
    refuse_forged(compiled, "count_ahead", (*arguments[:3], rows, limit), rows)
    for link, forged, module in itertools.product(links, FORGED[1:], (compiled, plain)):
        sound, link[-1] = link[-1], forged
        with pytest.raises(IndexError):
            module.count_ahead(*arguments[:3], rows, limit)
        link[-1] = sound


@given(seeds, counts, rows_kinds | st.just("bits"), st.integers(0, 4), st.integers(1, 5))
def test_gather(compiled, random, count, kind, shift, length):
    if is_packed := kind == "bits":
        kind, shift = ("?", ()), shift + 3
    cached, held = noise(random, 6 << shift, kind), {"x": noise(random, 9, kind)}
    chunks = np.zeros((12, 2), np.uint32)
    chunks[:, 0] = random.permutation([*range(6), *[ABSENT] * 6])
    rows = noise(random, 12 << shift >> 3, ("u1", ())) if is_packed else cached
    slab = SimpleNamespace(rows=rows, chunks=chunks, shift=shift, is_packed=is_packed, mapped=None)
    twin = copy.deepcopy(slab)
    numbers = np.int32(random.permutation(9) + 1)
    regions = [(2**60, 2**60 + 9, held, None), (2**61, 2**61 + 9, held, numbers)]
    known = [*range(13 << shift), *range(2**60, 2**60 + 10), *range(2**61, 2**61 + 10)]
    offsets = np.arange(length).repeat(random.integers(1, 3, length))  # Padding repeats a row.
    wanted = {"x": random.choice(known, (count, 1)) + offsets}
    outcomes = []
    for module, own in ((compiled, slab), (plain, twin)):
        arrays, misses = module.gather({"x": own, "unread": None}, wanted, 77, regions)
        arrays["x"].reshape(-1, *kind[1])[misses.get("x", [])] = 0
        outcomes.append(comparable([*arrays.items(), *misses.items(), own.chunks]))
    assert outcomes[0] == outcomes[1]

    slots, forgeries = chunks[:, 0], [([-1], 0, 1), ([0], 6, 1), ([2**61], 0, 0), ([2**61], 0, 10)]
    slab.rows = rows[:0] if is_packed else rows  # Bits have no slots to forge.
    for address, slots[0], numbers[0] in forgeries:
        for module in (compiled, plain):
            with pytest.raises(IndexError):
                module.gather({"x": slab}, {"x": np.array(address)}, 77, regions)


@given(seeds, counts, rows_kinds | st.just("bits"), st.integers(0, 3))
def test_gather_ranges(compiled, random, count, kind, shift):
    if is_packed := kind == "bits":
        kind, shift = ("?", ()), shift + 3
    chunks = np.zeros((12, 2), np.uint32)
    chunks[:, 0] = random.permutation([*range(10), *[ABSENT] * 2])
    rows = noise(random, *((12 << shift >> 3, ("u1", ())) if is_packed else (10 << shift, kind)))
    slab = SimpleNamespace(rows=rows, chunks=chunks, shift=shift, is_packed=is_packed, mapped=None)
    starts = random.choice([*range(13 << shift), *range(2**60, 2**60 + 9), 2**61], count)
    held = {"x": noise(random, 9, kind)}
    regions = [(2**60, 2**60 + 9, held, None), (2**61, 2**61 + 9, held, np.ones(9, np.int32))]
    lengths = random.integers(3 << shift, size=count)
    stops = (lengths + random.integers(3, size=count)).cumsum()
    ranges = AddressRanges(
        starts, lengths, stops - lengths, (2, int(stops.max(initial=0)) // 2 + 1)
    )
    outcomes = []
    for module, own in ((compiled, copy.deepcopy(slab)), (plain, slab)):
        out, missed = module.gather_ranges(own, ranges, 77, regions, "x")
        missed_places = plain.spread(ranges.places[missed], lengths[missed])
        out.reshape(-1, *kind[1])[missed_places] = 0
        outcomes.append(comparable([out, missed, own.chunks]))
    assert outcomes[0] == outcomes[1]

    slab.rows, chunks[0, 0], chunks[1, 0] = rows[: 1 << shift >> 3] if is_packed else rows, 0, 10
    sound = np.array([[0, 0], [1, 1], [0, 1]])
    regions = [(2**60, 2**60 + 10, held, None)]
    for entry, forged in (
        (0, -1),
        (0, 2**60 + 9),
        (0, 1 << shift),
        (1, -1),
        (1, 2**63 - 1),
        (2, 0),
        (2, 2),
    ):
        arrays = sound.copy()
        arrays[entry, 1] = forged
        for module in (compiled, plain):
            with pytest.raises(IndexError):
                module.gather_ranges(slab, AddressRanges(*arrays, (1, 2)), 77, regions, "x")


@given(seeds, counts, rows_kinds)
def test_copy_rows(compiled, random, count, kind):
    rows, places = random.integers(9, size=count), random.permutation(400)[:count]
    arguments = noise(random, 9, kind), rows, noise(random, 400, kind), places
    agreed(compiled, "copy_rows", *arguments)
    refuse_forged(compiled, "copy_rows", arguments, rows, places)


def test_rows_of_another_kind_are_refused(compiled):
    rows, good, frozen = np.zeros(1, int), np.zeros((2, 3)), np.zeros((2, 3))
    frozen.flags.writeable = False
    others = [good.astype("i8"), good.astype(">f8"), good.astype(object), np.zeros((2, 4)), good.T]
    for other in (*others, np.zeros(2), np.zeros(()), None, frozen):
        with pytest.raises((TypeError, ValueError)):
            compiled.copy_rows(good, rows, other, rows)
    with pytest.raises(ValueError, match="differ in size"):
        compiled.copy_rows(good, rows, good, np.zeros(2, int))


@given(seeds, counts, rows_kinds)
def test_rows_differ(compiled, random, count, kind):
    left = noise(random, 3, kind)
    right, (one, other) = left.copy(), random.integers(3, size=(2, count))
    right.reshape(-1).view(np.uint8)[-1] ^= 1
    expected = [left[a].tobytes() != right[b].tobytes() for a, b in zip(one, other, strict=True)]
    assert agreed(compiled, "rows_differ", left, one, right, other).tolist() == expected
    refuse_forged(compiled, "rows_differ", (left, one, right, other), one, other)


@given(seeds, counts, st.integers(0, 10), st.integers(1, 62), st.booleans())
def test_group(compiled, random, count, shift, bits, are_sorted):
    keys = random.choice(random.integers(1 << bits, size=40), (200, 2))
    keys, places = np.sort(keys, None) if are_sorted else keys, random.integers(400, size=count)
    arguments = keys, np.sort(places), shift
    agreed(compiled, "group", *arguments)
    refuse_forged(compiled, "group", arguments, arguments[1])


def tree_with(levels):
    sums = tuple(np.zeros(max(8**level, 8)) for level in range(levels, -1, -1))
    return sums, tuple(map(np.zeros_like, sums[1:]))


def masses(random, count):
    return random.random(count) * random.choice([0, 1e-300, 1e-9, 1, 1e17, 1e280], count)


@given(seeds, st.lists(counts, max_size=4), st.integers(1, 4))
def test_set_leaves(compiled, random, rounds, levels):
    sums, minima = tree_with(levels)
    for count in rounds:
        leaves = random.integers(8**levels, size=count)
        arguments = sums, minima, leaves, masses(random, count)
        agreed(compiled, "set_leaves", *arguments)
        assert minima[-1][0] == min(sums[0][sums[0] > 0], default=0)
        assert sums[-1][0] == pytest.approx(sums[0].sum())
        refuse_forged(compiled, "set_leaves", arguments, leaves)
    with pytest.raises(IndexError):
        compiled.set_leaves((np.zeros(128), *sums[-1:]), minima[-1:], np.array([127]), np.ones(1))


@given(seeds, st.integers(0, 64))
def test_toggle_leaves(compiled, random, count):
    (sums, minima), is_on, by_leaf = tree_with(2), np.zeros(64, bool), masses(random, 64)
    for _ in range(3):
        leaves, expected = random.permutation(64)[:count], is_on.copy()
        expected[leaves] ^= True
        arguments = sums, minima, is_on, leaves, by_leaf[leaves]
        agreed(compiled, "toggle_leaves", *arguments)
        assert np.array_equal(is_on, expected)
        assert np.array_equal(sums[0], by_leaf * expected)
    refuse_forged(compiled, "toggle_leaves", arguments, leaves)


@given(seeds, counts)
def test_mass_ratios(compiled, random, count):
    by_leaf, leaves = np.append(masses(random, 40), 1e-3), random.integers(41, size=count)
    least = by_leaf[by_leaf > 0].min()
    ratios = agreed(compiled, "mass_ratios", by_leaf, leaves, least)
    assert np.array_equal(ratios, least / np.maximum(by_leaf[leaves], least))
    refuse_forged(compiled, "mass_ratios", (by_leaf, leaves, least), leaves)


@given(seeds, counts, st.integers(1, 4))
def test_descend(compiled, random, count, levels):
    (sums, minima), leaves = tree_with(levels), random.integers(8**levels, size=count + 1)
    plain.set_leaves(sums, minima, leaves, np.append(masses(random, count), 1e-3))
    shares = np.append(random.random(count), [0, np.nextafter(1, 0), 1])
    for first_leaf in (0, random.integers(8**levels), 8**levels - 1):
        assert sums[0][agreed(compiled, "descend", sums, shares, first_leaf)].all()
    for module in (compiled, plain):
        with pytest.raises(IndexError):
            module.descend((np.ones(8), np.ones(8), np.full(8, 8.0)), np.array([0.9]), 0)
        for first_leaf in (-1, 8**levels):
            with pytest.raises(IndexError):
                module.descend(sums, shares, first_leaf)


@given(seeds, counts, st.sampled_from([3, 3000, 70_000]))
def test_read_ranges(compiled, tmp_path_factory, random, count, longest):
    contents, folder = [random.bytes(size) for size in (0, 200_000)], tmp_path_factory.mktemp("r")
    for number, content in enumerate(contents):
        (folder / str(number)).write_bytes(content)
    files, sizes = np.sort(random.integers(2, size=count)), random.integers(longest, size=count)
    offsets = (sizes + random.integers(-1, 3000, count)).cumsum() % 210_000
    out, starts = np.zeros(sizes.sum(), np.uint8), sizes.cumsum() - sizes
    with open(folder / "0") as empty, open(folder / "1") as full:
        arguments = np.array([empty.fileno(), full.fileno()])[files], offsets, sizes, out, starts
        got = agreed(compiled, "read_ranges", *arguments)
        refuse_forged(compiled, "read_ranges", arguments, sizes, starts)
    for file, offset, size, start, length in zip(files, offsets, sizes, starts, got, strict=True):
        assert out[start : start + length].tobytes() == contents[file][offset : offset + size]
    for module in (compiled, plain):
        with pytest.raises(OSError, match="Bad file descriptor"):
            module.read_ranges(*np.array([[-1], [0], [1]]), np.zeros(1, np.uint8), np.array([0]))


@given(seeds, st.integers(0, 3), st.integers(256, 9000) | st.just(RAW_FRAME_SIZES[-1]))
def test_raw_frames(compiled, random, count, size):
    chunks = random.integers(256, size=(count, size), dtype=np.uint8)
    for chunk, frame in zip(chunks, agreed(compiled, "raw_frames", chunks), strict=True):
        assert frame.tobytes() == Zstd(1, checksum=True).encode(chunk)


@given(seeds, st.integers(0, 70), st.sampled_from([0, 1, 2, 31, 64, 513, 1100]))
def test_yuv_to_rgb(compiled, random, height, width):
    rows, columns = (height + 1) // 2, (width + 1) // 2
    luma = random.integers(256, size=(2 * rows, 2 * columns + 5), dtype=np.uint8)
    blue, red = (random.integers(256, size=(rows, columns + n), dtype=np.uint8) for n in (0, 3))
    found = agreed(compiled, "yuv_to_rgb", luma, blue, red, height, width)
    y = (luma[:height, :width] - 16.0) * 255 / 219
    u, v = (
        (plane.repeat(2, axis=0).repeat(2, axis=1)[:height, :width] - 128.0) * 255 / 224
        for plane in (blue, red)
    )
    exact = np.stack([y + 1.402 * v, y - 0.344136 * u - 0.714136 * v, y + 1.772 * u], axis=-1)
    assert np.abs(found - exact.clip(0, 255)).max(initial=0) < 0.57
    for module in (compiled, plain):
        for sides in ((height + 2, width), (height, width + 2), (-1, width)):
            with pytest.raises(ValueError, match="smaller than the frame"):
                module.yuv_to_rgb(luma, blue, red, *sides)


def test_the_environment_chooses_the_kernels(compiled, monkeypatch):
    code = "from diskreplay import kernels; print(kernels.IN_USE, kernels.gather.__module__)"
    for value, expected in (("", "compiled"), ("compiled", "compiled"), ("numpy", "rows")):
        monkeypatch.setenv("DISKREPLAY_KERNELS", value)
        assert run_python(code).split() == [value or "compiled", f"diskreplay.kernels.{expected}"]
    monkeypatch.setenv("DISKREPLAY_KERNELS", "fast")
    with start_python(code) as process:
        assert process.wait() == 1


def test_a_seed_gives_the_same_batches_with_either_kind_and_any_numpy(
    compiled, tmp_path, monkeypatch
):
    code = """
        import hashlib, tempfile

        random, exact, portable = np.random.default_rng(0), hashlib.sha256(), hashlib.sha256()
        folder, obs = tempfile.mkdtemp(dir=sys.argv[1]), np.zeros((5, 40))
        with dr.open(folder, "a", capacity=900, cache=30_000, flush_every=None) as store:
            views = dr.Transitions(n_step=3, frame_stack=2), dr.Windows(6, offsets={"obs": [2, -3]})
            samplers = [dr.Sampler(store, view, dr.Prioritized(), seed=1) for view in views]
            for t in range(300):
                step = {"obs": obs, "next_obs": (obs := random.random((5, 40)))}
                store.add_vector_step(step | {"rewards": obs[:, 0], "terminateds": obs[:, 1] < 0.1})
                if t % 70 == 0:
                    store.flush()
                for sampler in samplers:
                    batch = sampler.sample(20)
                    sampler.update_priorities(batch["ids"], random.exponential(size=20))
                    for array in batch.values():
                        exact.update(array.tobytes())
                        # The last bit of a float64 power depends on the processor.
                        portable.update(array.dtype.str.encode() + array.astype("f4").tobytes())
        print(exact.hexdigest(), portable.hexdigest()[:16])
    """
    digests = set()
    for kind in ("compiled", "numpy"):
        monkeypatch.setenv("DISKREPLAY_KERNELS", kind)
        digests.add(run_python(code, tmp_path))
    # `make test` runs this on the newest NumPy, and `make test-twins` on the oldest.
    assert [both.split()[1] for both in digests] == ["77953115f8a3eda4"]


@pytest.mark.heavy
def test_it_installs_and_runs_without_a_compiler(tmp_path):
    site, settings = tmp_path / "site", {"CC": "/absent/cc", "DISKREPLAY_KERNELS": ""}
    environment = os.environ | settings | {"PYTHONPATH": str(site)}

    def run(*arguments):
        done = subprocess.run(
            arguments, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, ROOT)
    code = """if True:
        import diskreplay as dr
        with dr.open("store", "a") as store:
            store.add_episode({"obs": [3, 4], "rewards": [1.0]})
        print(dr.Sampler(dr.open("store"), selector=dr.Prioritized()).sample(2)["next_obs"])
    """
    assert run(sys.executable, "-c", code) == "[4 4]\n"
    assert "Kernels: NumPy" in run(site / "bin" / "diskreplay", "info", "store")
