"""Streams: shards are counted once, ordered by a pure function, and read only when due."""
