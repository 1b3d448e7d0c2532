"""The public `Store`, and what joins it to the reading and writing sides.

A user's `Store` wraps a `Handle`, which is one table of a `Session`, which is one opened store.
"""
