"""Where a prompt's checkpoints go: the places from which a later prompt is likely to go on."""

from collections import OrderedDict
from collections.abc import Sequence

from baton_store.snapshot.schema import WIRE_PAGE_TOKENS as BLOCK
from baton_workers.engine.checkpoints import SMALLEST_GAIN

INTERVAL = 8192  # Tokens, so that a long document that is edited near its end is not read again from its start.
_REMEMBERED_BLOCKS = 1 << 18  # 16 million tokens, in about 40 MB.


class Sightings:
    """The blocks of recent prompts, by which a gateway sees where two of them part."""

    def __init__(self) -> None:
        self._seen: OrderedDict[bytes, None] = OrderedDict()

    def record(self, links: Sequence[bytes]) -> int:
        """Returns how many of the tokens an earlier prompt began with, in whole blocks."""
        shared = 0
        for block in reversed(range(1, len(links))):  # So that a prompt is forgotten from its end.
            if not shared and links[block] in self._seen:
                shared = block * BLOCK
            self._seen[links[block]] = None
            self._seen.move_to_end(links[block])
        while len(self._seen) > _REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)
        return shared


def checkpoint_lengths(prompt_length: int, boundaries: Sequence[int], shared: int) -> list[int]:
    """A checkpoint ends a token before its boundary, since its name covers that token too."""
    ends = {min(boundary, prompt_length) - 1 for boundary in boundaries or [prompt_length]}
    lengths = {*ends, shared, *range(INTERVAL, prompt_length, INTERVAL)}
    return sorted(length for length in lengths if length >= SMALLEST_GAIN)
