"""Re-exports. Old pickles name `MultiAgentBatch` in this module, so that name must stay."""

from diskreplay.rllib.columns import refuse_mixed_padding
from diskreplay.rllib.sample_batch import (
    DEFAULT_POLICY_ID,
    Batch,
    MultiAgentBatch,
    as_batch,
    as_multi_agent,
    concat_samples,
)

__all__ = [
    "DEFAULT_POLICY_ID",
    "Batch",
    "MultiAgentBatch",
    "as_batch",
    "as_multi_agent",
    "concat_samples",
    "refuse_mixed_padding",
]
