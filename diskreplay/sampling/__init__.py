"""Samplers: views say what is read, selectors which steps. This layer knows ids, never segments."""
