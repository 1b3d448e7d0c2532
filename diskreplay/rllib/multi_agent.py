"""Pickles of the first release name `MultiAgentBatch` in this module."""

from diskreplay.rllib.sample_batch import MultiAgentBatch

__all__ = ["MultiAgentBatch"]
