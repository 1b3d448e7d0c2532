"""Files and bytes: backends, segments, the index and its commits. Knows nothing of RL."""
