"""What a shard accepts. Each is far above real use, and docs/store.md lists them."""

HASH_BYTES = 32  # Of a digest, an anchor and a name.
MAX_KEY_LENGTH = 256
MAX_LEASE_SECONDS = 24 * 3600
MAX_LEASES = 65_536
MAX_BLOBS_PER_LEASE = 131_072
MAX_ENTRIES = 65_536  # In each tier.
MAX_ENTRIES_PER_ANCHOR = 256
MAX_ANCHORS = 4096  # In one query.
