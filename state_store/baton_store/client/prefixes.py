"""The prefix index, as its users see it. The store gives the hashes no meaning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prefix:
    anchor: bytes  # What the entry is found under, along with others.
    name: bytes  # Its own. A shard has one entry of each name: the newest.
    tokens: int


@dataclass(frozen=True)
class Found:
    key: str
    anchor: bytes
    name: bytes
    tokens: int
    size_bytes: int  # Of all its blobs and its manifest.
