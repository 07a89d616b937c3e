"""What is measured: greedy requests of random token ids, all sent at once, with no early stop."""

import random
import statistics
from collections.abc import Callable
from typing import NamedTuple

MAX_CONTEXT = 33_024


class Workload(NamedTuple):
    requests: int
    tokens_in: int
    tokens_out: int

    def prompts(self, seed: int) -> list[list[int]]:
        generator = random.Random(seed)
        return [generator.choices(range(1000, 100_000), k=self.tokens_in) for _ in range(self.requests)]

    def figure(self, seconds: float) -> float:
        """Milliseconds to the only token, or output tokens a second over the whole time."""
        return round(1000 * seconds if self.tokens_out == 1 else self.requests * self.tokens_out / seconds, 1)


WORKLOADS = {
    "solo": Workload(1, 128, 512),
    "chat64": Workload(64, 1024, 256),
    "decode256": Workload(256, 128, 512),
    "ttft8k": Workload(1, 8192, 1),
    "ttft32k": Workload(1, 32_768, 1),
}

Run = Callable[[list[list[int]], int], float]
"""Generates that many tokens for each prompt, and returns the seconds that it took."""


def measure(workload: Workload, run: Run, repeats: int) -> float:
    """The median of `repeats` runs, after a short one to warm up."""
    run(workload.prompts(seed=0), min(workload.tokens_out, 8))
    seconds = [run(workload.prompts(seed), workload.tokens_out) for seed in range(1, repeats + 1)]
    return workload.figure(statistics.median(seconds))
