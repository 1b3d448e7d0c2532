"""Rows that were added and are not committed yet, which the writer's own samplers can read."""
