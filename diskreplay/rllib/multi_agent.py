"""`MultiAgentBatch`, and what applies to both kinds of batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay import _nested, _options
from diskreplay._arrays import Array
from diskreplay.errors import SchemaError, WrongTypeError
from diskreplay.rllib import columns, lockstep
from diskreplay.rllib.sample_batch import SampleBatch, checked_batch

DEFAULT_POLICY_ID = "default_policy"


class MultiAgentBatch:
    """A `SampleBatch` for each policy, and the number of environment steps that they came from."""

    def __init__(self, policy_batches: Mapping[str, Any], env_steps: int) -> None:
        _options.instance("policy_batches", policy_batches, Mapping, "a dict of batches")
        self.policy_batches = {
            policy: batch if type(batch) is SampleBatch else _plain(batch)
            for policy, batch in policy_batches.items()
        }
        self.count = _options.whole("env_steps", env_steps)

    def env_steps(self) -> int:
        """The same as `count`."""
        return self.count

    def agent_steps(self) -> int:
        """The steps of all policies."""
        return sum(batch.count for batch in self.policy_batches.values())

    def size_bytes(self) -> int:
        """The size of all arrays."""
        return sum(batch.size_bytes() for batch in self.policy_batches.values())

    def copy(self) -> "MultiAgentBatch":
        """A batch with copies of the arrays."""
        return MultiAgentBatch({p: b.copy() for p, b in self.policy_batches.items()}, self.count)

    def timeslices(self, k: int) -> list["MultiAgentBatch"]:
        """Pieces of `k` environment steps, in the order of `eps_id` and `t`.

        Each policy needs `eps_id`, `t` and `agent_index`. One without rows in a piece is absent.
        """
        env_steps, cuts = lockstep.cut(self.policy_batches, _options.whole("k", k, 1))
        pieces = [MultiAgentBatch({}, count) for count in env_steps]
        for policy, (batch, lengths) in cuts.items():
            for piece, length, stop in zip(pieces, lengths, lengths.cumsum(), strict=True):
                if length:
                    piece.policy_batches[policy] = batch.slice(stop - length, stop)
        return pieces

    def as_multi_agent(self) -> "MultiAgentBatch":
        """This batch."""
        return self

    @staticmethod
    def wrap_as_needed(
        policy_batches: Mapping[str, Any], env_steps: int
    ) -> "SampleBatch | MultiAgentBatch":
        """The default policy's batch if it is the only one, else a `MultiAgentBatch`."""
        batch = MultiAgentBatch(policy_batches, env_steps)
        return batch[DEFAULT_POLICY_ID] if list(policy_batches) == [DEFAULT_POLICY_ID] else batch

    @staticmethod
    def concat_samples(samples: Iterable[Any]) -> "MultiAgentBatch":
        """Join batches policy by policy. A plain batch is the default policy's."""
        batches = list(map(as_multi_agent, samples))
        by_policy: dict[str, list[SampleBatch]] = {}
        for batch in batches:
            for policy, rows in batch.policy_batches.items():
                by_policy.setdefault(policy, []).append(rows)
        joined = {policy: _joined(parts) for policy, parts in by_policy.items()}
        return MultiAgentBatch(joined, sum(batch.count for batch in batches))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, policy: str) -> SampleBatch:
        return self.policy_batches[policy]

    def __contains__(self, policy: object) -> bool:
        return policy in self.policy_batches

    def __repr__(self) -> str:
        return f"MultiAgentBatch({self.policy_batches}, env_steps={self.count})"


Batch = SampleBatch | MultiAgentBatch


def concat_samples(samples: Iterable[Any]) -> Batch:
    """Join batches into a new one, skipping empty ones. All need the same columns."""
    _options.instance("samples", samples, Iterable, "a list of batches")
    batches = list(map(as_batch, samples))
    plain = [batch for batch in batches if isinstance(batch, SampleBatch)]
    return _joined(plain) if len(plain) == len(batches) else MultiAgentBatch.concat_samples(batches)


def as_batch(given: Any) -> Batch:
    """A checked batch from one of ours, one of Ray's, or a dict. It shares their arrays."""
    if hasattr(given, "policy_batches"):
        batches = {policy: _plain(batch) for policy, batch in given.policy_batches.items()}
        return MultiAgentBatch(batches, given.count)
    return _plain(given)


def as_multi_agent(given: Any) -> MultiAgentBatch:
    """Like `as_batch`, with a plain batch as that of the default policy."""
    batch = as_batch(given)
    if isinstance(batch, MultiAgentBatch):
        return batch
    return MultiAgentBatch({DEFAULT_POLICY_ID: batch}, batch.count)


def refuse_mixed_padding(rows: Array, sequences: Array, seq_lens: Array) -> None:
    """Raise unless batches with these numbers of rows and sequences can be joined."""
    if rows.sum() == seq_lens.sum():
        return
    padded = rows[0] // sequences[0]
    if (rows != sequences * padded).any() or seq_lens.max() > padded:
        lengths = _options.listed(np.unique(rows / sequences).tolist(), 5)
        raise SchemaError(
            f"Padded batches must agree on the padded length, but have {lengths} rows a sequence, "
            f"and up to {seq_lens.max()} steps."
        )


def _plain(given: Any) -> SampleBatch:
    if not hasattr(given, "items"):
        raise WrongTypeError(f"A batch must be a SampleBatch or a dict, got {given!r:.60}.")
    return SampleBatch(given)


def _joined(batches: Sequence[SampleBatch]) -> SampleBatch:
    batches = [batch for batch in batches if batch.count]
    if not batches:
        return SampleBatch()
    joined = checked_batch(_nested.joined(batches, "The batches' columns"))
    if "seq_lens" in joined:
        rows = np.array(list(map(columns.row_count, batches)))
        refuse_mixed_padding(
            rows, np.array([len(b["seq_lens"]) for b in batches]), joined["seq_lens"]
        )
    return joined
