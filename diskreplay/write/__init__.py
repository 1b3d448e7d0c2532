"""What a handle has added, and when that is committed."""
