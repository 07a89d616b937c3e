"""Chooses how many drafts a step verifies, from measured acceptance and the measured cost of steps at this load."""

import math
from collections import Counter
from collections.abc import Sequence

from baton_workers.config import Speculation
from baton_workers.engine.plan import Emitted

_PROBE_STEPS = 3  # The first step at a longer length only writes the drafts that the next ones verify.
_PROBE_EVERY = 128  # Steps at one load.
_FIRST_PROBE_EVERY = 12  # While some length has never been timed at that load.
_COST_MEMORY = 0.7
_ACCEPTANCE_MEMORY = 200  # Drafts.


class DraftPolicy:
    def __init__(self, speculation: Speculation) -> None:
        self._most = speculation.drafts
        self._adaptive = speculation.adaptive
        self._accepted, self._judged = 3.0, 4.0  # A hopeful start, which a few steps outweigh.
        self._seconds: dict[tuple[int, int], float] = {}  # By load and draft length.
        self._steps: Counter[int] = Counter()  # By load.

    def choose(self, rows: int) -> int:
        if not self._adaptive or not rows:
            return self._most
        load = _load(rows)
        lengths = range(self._most + 1)
        timed = [length for length in lengths if (load, length) in self._seconds]
        untimed = [length for length in lengths if length not in timed]
        best = max(
            timed, key=lambda length: self._expected_tokens(length) / self._seconds[load, length], default=self._most
        )

        # Costs and acceptance drift, and with no drafts acceptance cannot be seen at all: so try the others in turn.
        period = _FIRST_PROBE_EVERY if untimed else _PROBE_EVERY
        turn, step = divmod(self._steps[load], period)
        if step < period - _PROBE_STEPS:
            return best
        others = untimed or [length for length in lengths if length != best]
        return others[turn % len(others)]

    def observe(self, drafts: int, rows: Sequence[Emitted], seconds: float) -> None:
        """Takes in one step's decoded rows."""
        if not self._adaptive or not rows:
            return
        load = _load(len(rows))
        self._steps[load] += 1
        earlier = self._seconds.get((load, drafts), seconds)
        # A step can be delayed but not hurried, so one slow step is believed only so far.
        self._seconds[load, drafts] = _COST_MEMORY * earlier + (1 - _COST_MEMORY) * min(seconds, 2 * earlier)

        accepted = sum(len(row.tokens) - 1 for row in rows)
        judged = accepted + sum(len(row.tokens) <= row.drafted for row in rows)  # Those after a rejection say nothing.
        memory = math.exp(-judged / _ACCEPTANCE_MEMORY)
        self._accepted, self._judged = memory * self._accepted + accepted, memory * self._judged + judged

    def _expected_tokens(self, drafts: int) -> float:
        return sum((self._accepted / self._judged) ** depth for depth in range(drafts + 1))


def _load(rows: int) -> int:
    """Batch sizes within about 25% of each other share their timings."""
    return round(3 * math.log2(rows))
