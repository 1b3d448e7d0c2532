"""Decoded chunks in memory, within one budget."""
