"""Locks, threads and processes that stay correct across signals, forks and exit."""
