"""Backends, the index and its commits. It counts steps, and never looks inside a segment."""
