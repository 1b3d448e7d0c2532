"""Which steps exist, and what their values are. Nothing here writes."""
