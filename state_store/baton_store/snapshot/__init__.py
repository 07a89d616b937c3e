"""A snapshot is a protobuf manifest plus raw blobs. `schema` says what the blobs are; `codec` reads and writes them."""
