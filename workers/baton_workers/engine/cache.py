"""A worker's prefix cache. A checkpoint is a spare slot with the state after some tokens, and those tokens' pages.

Eviction is GreedyDual-Size-Frequency: what saves the fewest tokens for its bytes goes first, and each eviction raises
the bar that unused checkpoints fall below in the end.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from baton_protos.v1.worker_pb2 import CacheChange
from baton_store.client import Prefix
from baton_workers.engine.capacity import Capacity
from baton_workers.engine.pages import Pages
from baton_workers.engine.plan import Copy
from baton_workers.engine.prefixes import Chain, PrefixIndex


@dataclass(eq=False)
class Checkpoint:
    prefix: Prefix
    slot: int
    pages: list[int]  # The last may be partly filled.
    worth: float  # Tokens for each byte, both beyond the checkpoint before it.
    priority: float
    uses: int = 1
    pins: int = 0  # Unfinished copies and transfers that read it.
    lasting: bool = False  # Or it is the newest of a running answer.
    dropped: bool = False


class Cache:
    def __init__(self, capacity: Capacity, pages: Pages, shares_pages: bool) -> None:
        self.changes: list[CacheChange] = []  # To the lasting checkpoints, until the loop has announced them.
        self.vacated: set[int] = set()  # Slots, until a plan has told the runner.
        self._capacity, self._pages, self._shares_pages = capacity, pages, shares_pages
        self._free_slots = list(range(capacity.slots + capacity.spare_slots, capacity.slots, -1))
        self._index = PrefixIndex[Checkpoint]()
        self._bar = 0.0

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, prefix: Prefix) -> bool:
        return prefix.name in self._index

    def find(self, chain: Chain) -> Checkpoint | None:
        return self._index.longest(chain)

    def find_pages(self, chain: Chain, length: int) -> list[int]:
        """Full pages of the first `length` tokens, as far as they are all here."""
        pages, size = [], self._capacity.page_tokens
        for end in range(size, min(length, len(chain.tokens) - 1) + 1, size):
            if not (page := self._pages.named(chain.name(end))):
                break
            pages.append(page)
        return pages

    def pages_to_share(self, checkpoint: Checkpoint) -> list[int]:
        return checkpoint.pages[: checkpoint.prefix.tokens // self._capacity.page_tokens] if self._shares_pages else []

    def page_copies(self, checkpoint: Checkpoint, pages: Sequence[int]) -> list[Copy]:
        """A request that starts from it goes on writing in its last page, and so needs its own."""
        place, filled = divmod(checkpoint.prefix.tokens, self._capacity.page_tokens)
        return [Copy(checkpoint.pages[place], pages[place])] if filled and self._shares_pages else []

    def take_slot(self) -> int | None:
        if self._free_slots or self.evict(lambda checkpoint: checkpoint.lasting):
            return self._free_slots.pop()
        return None

    def return_slot(self, slot: int) -> None:
        self._free_slots.append(slot)
        self.vacated.add(slot)

    def add(self, chain: Chain, length: int, slot: int, pages: Sequence[int], worth: float) -> Checkpoint | None:
        """`slot` comes from `take_slot`, and `pages` are the request's. None if there is no room."""
        size, count = self._capacity.page_tokens, self._capacity.pages_for(length)
        if self._shares_pages:
            kept = list(pages[:count])
            for place in range(length // size):
                kept[place] = self._pages.name(kept[place], chain.name((place + 1) * size))
            self._pages.keep(kept)
        elif self.free_pages(count):  # The slot holds a copy of the rows, which these pay for.
            self._pages.keep(kept := self._pages.take(count))
            self._pages.stop_using(kept)
        else:
            return None
        checkpoint = Checkpoint(chain.prefix(length), slot, kept, worth, self._bar + worth)
        self._index.add(checkpoint.prefix, checkpoint)
        return checkpoint

    def make_lasting(self, checkpoint: Checkpoint) -> None:
        checkpoint.lasting, checkpoint.priority = True, self._bar + checkpoint.worth
        self.changes.append(CacheChange(**asdict(checkpoint.prefix)))

    def count_hit(self, checkpoint: Checkpoint) -> None:
        checkpoint.uses += 1
        checkpoint.priority = self._bar + checkpoint.uses * checkpoint.worth

    def unpin(self, checkpoint: Checkpoint) -> None:
        checkpoint.pins -= 1
        self._free_if_unwanted(checkpoint)

    def drop(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.dropped:
            checkpoint.dropped = True
            self._index.discard(checkpoint.prefix.name)
            if checkpoint.lasting:
                self.changes.append(CacheChange(name=checkpoint.prefix.name, removed=True))
            self._free_if_unwanted(checkpoint)

    def free_pages(self, count: int) -> bool:
        """Evicts until that many pages are free. Those of a running answer go last, as they seldom free any."""
        while self._pages.free < count:
            if not self.evict(lambda checkpoint: checkpoint.lasting) and not self.evict(lambda _: True):
                return False
        return True

    def evict(self, may_go: Callable[[Checkpoint], bool]) -> bool:
        candidates = (checkpoint for checkpoint in self._index if not checkpoint.pins and may_go(checkpoint))
        if victim := min(candidates, key=lambda checkpoint: checkpoint.priority, default=None):
            self._bar = max(self._bar, victim.priority)
            self.drop(victim)
        return victim is not None

    def _free_if_unwanted(self, checkpoint: Checkpoint) -> None:
        if checkpoint.dropped and not checkpoint.pins:
            self._pages.stop_keeping(checkpoint.pages)
            self.return_slot(checkpoint.slot)
