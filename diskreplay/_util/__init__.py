"""Helpers for arrays, arguments and optional packages, which know nothing of a store."""
