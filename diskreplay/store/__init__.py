"""Tables of episodes: their schema, the catalog, the writer, the reader and the cache."""
