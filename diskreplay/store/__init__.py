"""The public `Store`, and the session that joins its readers and writers."""
