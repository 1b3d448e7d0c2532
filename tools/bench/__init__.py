"""Benchmarks beside the peers. Not shipped."""
