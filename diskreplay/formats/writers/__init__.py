"""A writer for each format that is exported to. Columns come flat, with "/" in their paths."""
