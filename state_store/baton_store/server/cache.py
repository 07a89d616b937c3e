"""The cache entries of one tier, the blobs that they share, and the order in which they go.

The order is GreedyDual-Size. An entry's worth is the compute that it saves per byte, on top of a floor that rises to
the worth of each entry evicted; so one that is not used again sinks, however much it once saved.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from baton_protos.v1.store_pb2 import PrefixEntry


@dataclass(frozen=True, eq=False)
class Entry:
    prefix: PrefixEntry
    seconds_saved: float
    manifest_digest: bytes
    blobs: Mapping[bytes, int]  # Sizes by digest, the manifest's too.


_Rank = tuple[float, int, Entry]  # The worth, then the time of the last use.


class Cache:
    def __init__(self) -> None:
        self.holders: Counter[bytes] = Counter()  # Entries, by digest.
        self._ranks: dict[Entry, _Rank] = {}
        self._heap: list[_Rank] = []  # With outdated ranks too.
        self._floor = 0.0
        self._uses = itertools.count()

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._ranks

    def __len__(self) -> int:
        return len(self._ranks)

    def add(self, entry: Entry) -> None:
        self.holders.update(entry.blobs.keys())
        self._rank(entry)

    def use(self, entry: Entry) -> None:
        if entry in self:
            self._rank(entry)

    def remove(self, entry: Entry) -> list[bytes]:
        """Returns the digests that no entry holds any more."""
        if self._ranks.pop(entry, None) is None:
            return []
        self.holders.subtract(entry.blobs.keys())
        unheld = [digest for digest in entry.blobs if not self.holders[digest]]
        for digest in unheld:
            del self.holders[digest]
        return unheld

    def holding(self, digest: bytes) -> list[Entry]:
        return [entry for entry in self._ranks if digest in entry.blobs]

    def choose_victim(self, spared: Callable[[Entry], bool] = lambda _: False) -> Entry:
        """The entry worth least, which the caller removes. A spared one is chosen only if there is no other."""
        passed: list[_Rank] = []
        while self._heap:
            rank = heapq.heappop(self._heap)
            if self._ranks.get(rank[2]) is not rank:
                continue
            if not spared(rank[2]):
                break
            passed.append(rank)
        else:
            rank = passed.pop(0)
        for other in passed:
            heapq.heappush(self._heap, other)
        self._floor = max(self._floor, rank[0])
        return rank[2]

    def _rank(self, entry: Entry) -> None:
        share = sum(size / self.holders[digest] for digest, size in entry.blobs.items())
        self._ranks[entry] = rank = (self._floor + entry.seconds_saved / max(share, 1), next(self._uses), entry)
        heapq.heappush(self._heap, rank)
        if len(self._heap) > 2 * len(self._ranks):
            self._heap = sorted(self._ranks.values())
