"""The lowest layer: the backends that hold a store's files, the index, and commits.

This layer counts the steps of each segment, but never looks inside a segment. Start at index.py
for what a version holds, and at commit.py for how the next version is made.
"""
