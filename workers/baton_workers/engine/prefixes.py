"""Names for prefixes of a request's tokens, the same on every worker and gateway.

The name of a prefix of n tokens covers token n too, since the MTP layer's last row depends on it.
"""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from blake3 import blake3

from baton_store.client import Prefix
from baton_store.snapshot.schema import WIRE_PAGE_TOKENS as BLOCK

Value = TypeVar("Value")


class Chain:
    """Link k names the first k blocks of `tokens`, which may grow. For one thread at a time."""

    def __init__(self, root: bytes, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self._links = [root]

    def links(self, length: int | None = None) -> list[bytes]:
        """From the root up to the last whole block of `length` tokens, or of the longest prefix that has a name."""
        blocks = (len(self.tokens) - 1 if length is None else length) // BLOCK
        self._link(blocks)
        return self._links[: blocks + 1]

    def name(self, length: int) -> bytes:
        link, start = self._link(length // BLOCK), length - length % BLOCK
        return link if start == length else self._hash(link, start, length)

    def prefix(self, length: int) -> Prefix:
        return Prefix(self._link(length // BLOCK), self.name(length), length)

    def family(self, length: int) -> str:
        """Chooses a snapshot's shard. It changes only as the length doubles, so a chat's turns share their blobs."""
        blocks = length // BLOCK
        return (self._link(1 << blocks.bit_length() - 1) if blocks else self.name(length))[:8].hex()

    def _link(self, blocks: int) -> bytes:
        while len(self._links) <= blocks:
            end = len(self._links) * BLOCK
            self._links.append(self._hash(self._links[-1], end - BLOCK, end))
        return self._links[blocks]

    def _hash(self, link: bytes, start: int, length: int) -> bytes:
        return blake3(link + struct.pack(f"<{length + 1 - start}i", *self.tokens[start : length + 1])).digest()


class PrefixIndex(Generic[Value]):
    """Finds the longest known prefix of a chain, with at most one hash for each length in a block."""

    def __init__(self) -> None:
        self._entries: dict[bytes, tuple[Prefix, Value]] = {}  # By name.
        self._lengths: dict[bytes, Counter[int]] = {}  # By anchor.

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: bytes) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[Value]:
        return (value for _, value in self._entries.values())

    def add(self, prefix: Prefix, value: Value) -> None:
        self.discard(prefix.name)
        self._entries[prefix.name] = prefix, value
        self._lengths.setdefault(prefix.anchor, Counter())[prefix.tokens] += 1

    def discard(self, name: bytes) -> None:
        if entry := self._entries.pop(name, None):
            anchor, length = entry[0].anchor, entry[0].tokens
            self._lengths[anchor] -= Counter([length])
            if not self._lengths[anchor]:
                del self._lengths[anchor]

    def longest(self, chain: Chain) -> Value | None:
        for anchor in reversed(chain.links() if self._entries else ()):
            for length in sorted(self._lengths.get(anchor, ()), reverse=True):
                if 0 < length < len(chain.tokens) and (entry := self._entries.get(chain.name(length))):
                    return entry[1]
        return None
