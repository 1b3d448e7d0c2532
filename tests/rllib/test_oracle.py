"""Against outputs of the real RLlib (Ray 1.9.0 and 2.5.1), which `oracle/` holds."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import chisquare

from diskreplay import rllib
from diskreplay.rllib import MultiAgentBatch, SampleBatch


def cases(family):
    def decode(node):
        if node.keys() == {"dtype", "shape", "data"}:
            return np.array(node["data"], node["dtype"]).reshape(node["shape"])
        return node

    text = (Path(__file__).parent / "oracle" / f"{family}.json").read_text()
    found = json.loads(text, object_hook=decode)["cases"]
    return pytest.mark.parametrize("case", found, ids=[case["name"] for case in found])


def exact(batch, ignoring=()):
    arrays = {name: array for name, array in batch.items() if name not in ignoring}
    return tuple(sorted((name, a.dtype.str, a.shape, a.tobytes()) for name, a in arrays.items()))


def assert_pieces(found, expected):
    assert [(piece.count, exact(piece)) for piece in found] == [
        (piece["count"], exact(piece["columns"])) for piece in expected
    ]


def assert_chances(counts, chances):
    assert counts.keys() <= chances.keys()
    expected = np.array(list(chances.values())) * counts.total()
    observed = np.array([counts[key] for key in chances])
    assert len(chances) == 1 or chisquare(observed, expected).pvalue > 1e-4


@cases("sequence_slicing")
def test_sequence_slicing(case):
    length, burn_in, zero = (
        case["params"][key] for key in ("sequence_length", "burn_in", "zero_init_states")
    )
    batch = SampleBatch(case["input"])
    pieces = rllib.timeslice_along_seq_lens_with_overlap(batch, None, length, burn_in, zero)
    assert_pieces(pieces, case["expected"])
    if length:
        options = {"replay_sequence_length": length, "replay_burn_in": burn_in}
        with rllib.LocalReplayBuffer(**options, replay_zero_init_states=zero) as buffer:
            buffer.add_batch(batch)
            buffer.flush()
            assert_pieces(buffer.replay_buffers["default_policy"], case["expected"])


@cases("split_by_episode")
def test_split_by_episode(case):
    assert_pieces(SampleBatch(case["input"]).split_by_episode(**case["params"]), case["expected"])


@cases("lockstep_timeslices")
def test_lockstep_timeslices(case):
    def told(env_steps, agent_steps, policy_batches):
        return (
            env_steps,
            agent_steps,
            {p: exact(b, ["unroll_id"]) for p, b in policy_batches.items()},
        )

    batch, k = MultiAgentBatch(**case["input"]), case["params"]["k"]
    with rllib.LocalReplayBuffer(replay_mode="lockstep", replay_sequence_length=k) as buffer:
        buffer.add_batch(batch)
        buffer.flush()
        for pieces in (batch.timeslices(k), buffer.replay_buffers["__all__"]):
            found = [told(p.env_steps(), p.agent_steps(), p.policy_batches) for p in pieces]
            assert found == [told(**piece) for piece in case["expected"]]


@pytest.mark.parametrize("weighting", ["length", "uniform"])
@cases("segmentation_windows")
def test_segmentation_windows(case, weighting):
    with rllib.SegmentationBuffer(**case["params"], episode_weighting=weighting, seed=0) as buffer:
        buffer.add(case["input"])
        batch, episodes = buffer.sample(3000), len(buffer)
    chances = {}
    for window in case["expected"]:
        by_episode = np.divide(*window["probability_within_episode"]) / episodes
        chance = by_episode if weighting == "uniform" else 1 / len(case["expected"])
        assert window["probability"] is None or chance == pytest.approx(
            np.divide(*window["probability"])
        )
        chances[exact(window["columns"])] = chance
    assert batch.count == 3000
    assert_chances(collections.Counter(map(exact, batch.rows())), chances)


@pytest.mark.parametrize("reopening", [False, True])
@cases("priorities")
def test_priorities(case, path, reopening):
    params, added = case["params"], 0
    is_local = params["buffer"] == "local"

    def opened():
        if not is_local:
            return rllib.PrioritizedReplayBuffer(
                params["capacity"], params["alpha"], path=path, seed=0
            )
        options = params["alpha"], params["beta"], params["eps"]
        return rllib.LocalReplayBuffer(1, 0, params["capacity"], 1, *options, path=path, seed=0)

    buffer = opened()
    for step in case["steps"]:
        if step["op"] == "update_priorities":
            buffer.update_priorities(step["items"], step["priorities"])
        elif step["op"] == "update_td_errors":
            buffer.update_priorities({"default_policy": (step["items"], step["td_errors"])})
        elif is_local:
            weights = {} if None in step["weights"] else {"weights": step["weights"]}
            buffer.add_batch({"item": added + np.arange(len(step["weights"])), **weights})
        else:
            for number, weight in enumerate(step["weights"], added):
                buffer.add({"item": [number] * step["steps_per_item"]}, weight)
        added += len(step.get("weights", ()))
        if reopening:
            buffer.close()
            buffer = opened()

        own = buffer.replay_buffers["default_policy"] if is_local else buffer
        expected = {item["item"]: item for item in step["expected"]["items"]}
        assert own.stats().items() >= step["expected"]["stats"].items()
        batch = own.sample(20_000, params["beta"])
        assert np.array_equal(batch["batch_indexes"], batch["item"])
        assert batch["weights"].dtype == np.float64
        weights = [expected[item]["weight"] for item in batch["item"]]
        np.testing.assert_allclose(batch["weights"], weights, rtol=1e-9)
        rows = collections.Counter(batch["item"].tolist())
        draws = collections.Counter({i: n // expected[i]["rows"] for i, n in rows.items()})
        assert draws.total() == 20_000
        assert_chances(draws, {number: item["probability"] for number, item in expected.items()})
        state = own.get_state()
        tree = state["sum_segment_tree"]
        for number, item in expected.items():
            assert state["_storage"][item["slot"]]["item"][0] == number
            chance = tree[len(tree) // 2 + item["slot"]] / tree[1]
            assert chance == pytest.approx(item["probability"], rel=1e-9)
    buffer.close()
