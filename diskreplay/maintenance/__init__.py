"""Checking, repairing and tidying a whole store, by its path."""
