"""HTML pages that need no other file, and load nothing."""
