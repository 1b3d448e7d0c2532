"""`SampleBatch` and `MultiAgentBatch`, which share a module because each makes the other."""

import builtins
import copy
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from diskreplay._util import nested, validation
from diskreplay._util.arrays import Array
from diskreplay.errors import SchemaError, UnknownError, UsageError, WrongTypeError
from diskreplay.rllib import columns, lockstep, slicing

DEFAULT_POLICY_ID = "default_policy"

# Arguments of RLlib's constructor that are not columns. They are accepted and ignored.
_NOT_COLUMNS = ("_time_major", "_max_seq_len", "_zero_padded", "_is_training", "is_training")


class SampleBatch(dict[str, Any]):
    """A dict of columns whose first axis is time: arrays, or dicts and tuples of arrays.

    `seq_lens` cuts the rows into sequences, which may be padded on the right to one length: [2, 3]
    describes `a b c d e` or `a b 0 c d e`. With it, `state_in_<i>` has a row per sequence. `len()`
    is the number of steps. If there is no "dones" column, `batch["dones"]` is true where
    `terminateds` or `truncateds` is.
    """

    OBS = CUR_OBS = "obs"
    NEXT_OBS = "new_obs"
    ACTIONS = "actions"
    REWARDS = "rewards"
    PREV_ACTIONS = "prev_actions"
    PREV_REWARDS = "prev_rewards"
    DONES = "dones"
    TERMINATEDS = "terminateds"
    TRUNCATEDS = "truncateds"
    INFOS = "infos"
    T = "t"
    EPS_ID = "eps_id"
    ENV_ID = "env_id"
    AGENT_INDEX = "agent_index"
    UNROLL_ID = "unroll_id"
    SEQ_LENS = "seq_lens"
    RETURNS_TO_GO = "returns_to_go"
    ATTENTION_MASKS = "attention_masks"
    WEIGHTS = "weights"
    BATCH_INDEXES = "batch_indexes"
    ACTION_DIST_INPUTS = "action_dist_inputs"
    ACTION_PROB = "action_prob"
    ACTION_LOGP = "action_logp"
    VF_PREDS = "vf_preds"

    # RLlib's attribute, which `Trajectory` fills: {unroll id: the row before the batch's first}.
    _initial_inputs: Mapping[int, Mapping[str, Any]] = {}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if "_initial_inputs" in kwargs:
            self._initial_inputs = kwargs.pop("_initial_inputs")
        for arg in args:
            validation.instance("A batch", arg, Iterable, "a dict of columns")
        sources = (arg.items() if hasattr(arg, "items") else arg for arg in args)
        for name, value in dict(*sources, **kwargs).items():
            if not isinstance(name, str):
                raise SchemaError(f"Column names must be text, got {name!r:.40}. Use str().")
            if name not in _NOT_COLUMNS:
                self[name] = value
        columns.check_lengths(self)

    @property
    def count(self) -> int:
        """The number of steps, without right padding."""
        return int(np.sum(self["seq_lens"])) if "seq_lens" in self else columns.row_count(self)

    def env_steps(self) -> int:
        """The same as `count`."""
        return self.count

    def agent_steps(self) -> int:
        """The same as `count`."""
        return self.count

    def size_bytes(self) -> int:
        """The size of all arrays."""
        leaves = nested.leaves(self)
        return sum(
            leaf.nbytes if hasattr(leaf, "nbytes") else sys.getsizeof(leaf) for leaf in leaves
        )

    def rows(self) -> Iterator[dict[str, Any]]:
        """A dict for each step. Per-sequence columns are left out."""
        steps = slicing.without_padding(self)
        per_step = {
            name: column
            for name, column in steps.items()
            if not columns.is_per_sequence(name, steps)
        }
        return (nested.rows_of(per_step, row) for row in range(self.count))

    def copy(self, shallow: bool = False) -> "SampleBatch":
        """A batch with copies of the arrays, or with `shallow` the same arrays."""
        return wrap_columns(self if shallow else nested.mapped(copy.deepcopy, self))

    def slice(self, start: int, end: int) -> "SampleBatch":
        """The steps from `start` up to `end`, without padding.

        A sequence that is cut gets the `state_out` of the step before as its `state_in`.
        """
        return wrap_columns(slicing.take_steps(slicing.without_padding(self), start, end))

    def timeslices(self, k: int) -> list["SampleBatch"]:
        """Consecutive pieces of `k` steps, which may span episodes. The last may be short."""
        k = validation.whole("k", k, 1)
        steps = slicing.without_padding(self)
        starts = range(0, self.count, k)
        return [wrap_columns(slicing.take_steps(steps, start, start + k)) for start in starts]

    def split_by_episode(self, key: str | None = None) -> list["SampleBatch"]:
        """Consecutive pieces, cut where "eps_id" changes, or after each end flag.

        `key` is "eps_id", or "dones" for any end flag. The default is "eps_id" if there is one.
        """
        if key not in (None, "eps_id", "dones"):
            raise UnknownError(f'key must be None, "eps_id" or "dones", got {key!r}.')
        steps = slicing.without_padding(self)
        cuts = np.flatnonzero(columns.last_rows_of_episodes(steps, key)[:-1]) + 1
        count = self.count
        if not count:
            return []
        bounds = itertools.pairwise([0, *cuts.tolist(), count])
        return [wrap_columns(slicing.take_steps(steps, start, stop)) for start, stop in bounds]

    def concat(self, other: Any) -> "SampleBatch | MultiAgentBatch":
        """This batch, followed by `other`."""
        return self.concat_samples([self, other])

    @staticmethod
    def concat_samples(samples: Any) -> "SampleBatch | MultiAgentBatch":
        """See `diskreplay.rllib.concat_samples`."""
        return concat_samples(samples)

    def as_multi_agent(self) -> "MultiAgentBatch":
        """This batch as that of the default policy."""
        return as_multi_agent(self)

    def get(self, name: str, default: Any = None) -> Any:
        """What `batch[name]` gives, or `default`."""
        if name == "dones" and name not in self:
            ends = columns.episode_ends(self)
            return default if ends is None else ends
        return super().get(name, default)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, key: str | builtins.slice) -> Any:
        """A column, or a slice of steps. Its bounds round down to the starts of sequences."""
        if not isinstance(key, slice):
            return super().__getitem__(key)
        start, stop, step = key.indices(self.count)
        if step != 1:
            raise UsageError(f"A batch is sliced in steps of 1, got {step}.")
        if "seq_lens" not in self:
            return self.slice(start, stop)
        # The step at which each sequence begins, followed by the number of steps.
        first_steps = np.append(0, self["seq_lens"].cumsum())
        first_sequence, stop_sequence = (
            first_steps.searchsorted([start, max(start, stop)], "right") - 1
        )
        padded_length = columns.padded_length(self)
        first_rows = np.arange(len(first_steps)) * padded_length if padded_length else first_steps
        rows = slice(first_rows[first_sequence], first_rows[stop_sequence])
        return wrap_columns(slicing.select(self, rows, np.arange(first_sequence, stop_sequence)))

    def __missing__(self, name: str) -> Any:
        """Derive "dones" from the other end flags. `dict` calls this for a key that it lacks."""
        derived = self.get(name)
        if derived is None:
            raise KeyError(name)
        return derived

    def __setitem__(self, name: str, value: Any) -> None:
        """Convert and set a column. As in RLlib, `seq_lens` of None or [] means no sequences."""
        if name == "seq_lens" and (value is None or (isinstance(value, list) and not value)):
            self.pop(name, None)
        else:
            super().__setitem__(name, columns.as_column(name, value))

    def __repr__(self) -> str:
        return f"SampleBatch({self.count}: {list(self.keys())})"


class MultiAgentBatch:
    """A `SampleBatch` for each policy, and the number of environment steps that they came from."""

    def __init__(self, policy_batches: Mapping[str, Any], env_steps: int) -> None:
        validation.instance("policy_batches", policy_batches, Mapping, "a dict of batches")
        self.policy_batches = {
            policy: batch if type(batch) is SampleBatch else _as_sample_batch(batch)
            for policy, batch in policy_batches.items()
        }
        self.count = validation.whole("env_steps", env_steps)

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
        copies = {policy: batch.copy() for policy, batch in self.policy_batches.items()}
        return MultiAgentBatch(copies, self.count)

    def timeslices(self, k: int) -> list["MultiAgentBatch"]:
        """Pieces of `k` environment steps, in the order of `eps_id` and `t`.

        Each policy needs `eps_id`, `t` and `agent_index`. A piece omits policies without rows.
        """
        env_steps, by_policy = lockstep.cut(self.policy_batches, validation.whole("k", k, 1))
        pieces = [MultiAgentBatch({}, count) for count in env_steps]
        for policy, (sorted_columns, row_counts) in by_policy.items():
            for piece, row_count, stop in zip(pieces, row_counts, row_counts.cumsum(), strict=True):
                if row_count:
                    rows = slicing.take_steps(sorted_columns, stop - row_count, stop)
                    piece.policy_batches[policy] = wrap_columns(rows)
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
        joined = {policy: _concatenate(parts) for policy, parts in by_policy.items()}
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
    """Join batches into a new one, skipping empty ones. All need the same columns and dtypes.

    Of several batches, `returns_to_go` keeps only the rows that belong to steps.
    """
    validation.instance("samples", samples, Iterable, "a list of batches")
    batches = list(map(as_batch, samples))
    plain = [batch for batch in batches if isinstance(batch, SampleBatch)]
    if len(plain) == len(batches):
        return _concatenate(plain)
    return MultiAgentBatch.concat_samples(batches)


def as_batch(batch_like: Any) -> Batch:
    """Check and convert a dict, one of our batches or one of Ray's, without copying arrays."""
    if hasattr(batch_like, "policy_batches"):
        batches = {
            policy: _as_sample_batch(batch) for policy, batch in batch_like.policy_batches.items()
        }
        return MultiAgentBatch(batches, batch_like.count)
    return _as_sample_batch(batch_like)


def as_multi_agent(batch_like: Any) -> MultiAgentBatch:
    """Convert as `as_batch` does, and make a plain batch the default policy's."""
    batch = as_batch(batch_like)
    if isinstance(batch, MultiAgentBatch):
        return batch
    return MultiAgentBatch({DEFAULT_POLICY_ID: batch}, batch.count)


def wrap_columns(arrays: Mapping[str, Any]) -> SampleBatch:
    """Wrap columns that are already valid, skipping the constructor's conversion and checks."""
    batch = SampleBatch.__new__(SampleBatch)
    dict.update(batch, arrays)
    return batch


def _as_sample_batch(batch_like: Any) -> SampleBatch:
    """Check and convert one policy's batch."""
    if not hasattr(batch_like, "items"):
        raise WrongTypeError(f"A batch must be a SampleBatch or a dict, got {batch_like!r:.60}.")
    return SampleBatch(batch_like)


def _concatenate(batches: Sequence[SampleBatch]) -> SampleBatch:
    """Join plain batches. Raises if their columns, dtypes or padded lengths differ."""
    batches = [batch for batch in batches if batch.count]
    if not batches:
        return SampleBatch()
    parts: Sequence[Mapping[str, Any]] = batches
    if len(batches) > 1:
        parts = list(map(slicing.without_extra_returns, batches))
    joined = wrap_columns(nested.joined(parts, "The batches' columns"))
    for name in joined:
        nested.mapped(partial(_refuse_mixed_dtypes, name), *(batch[name] for batch in batches))
    if "seq_lens" in joined:
        rows = np.array(list(map(columns.row_count, batches)))
        sequences = np.array([len(batch["seq_lens"]) for batch in batches])
        columns.refuse_mixed_padding(rows, sequences, joined["seq_lens"])
    return joined


def _refuse_mixed_dtypes(name: str, *arrays: Array) -> None:
    """Raise if arrays that are being joined differ in dtype. Text and bytes may differ in width.

    NumPy would promote them silently, and so put a uint8 255 beside a float 1.0, or round an id.
    """
    dtypes = {"text" if array.dtype.kind == "U" else array.dtype.name for array in arrays}
    if len(dtypes) > 1 and not all(array.dtype.kind == "S" for array in arrays):  # "S" is bytes.
        raise SchemaError(
            f"The column {name!r} must have one dtype in all batches, got "
            f"{validation.listed(sorted(dtypes))}. Convert it with astype() before joining them."
        )
