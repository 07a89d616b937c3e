"""The snapshot format, and the store and catalog that carry snapshots between workers."""
