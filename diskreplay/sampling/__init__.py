"""Samplers: views say what is read, selectors which steps."""
