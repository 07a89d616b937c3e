"""Prompt log-probabilities, from a prefill's hidden states. Logits exist for only one block of tokens at a time."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from baton_workers.engine.capacity import Capacity
from baton_workers.engine.plan import Row
from baton_workers.models.batch import PADDING_SLOT

_BLOCK_TOKENS = (16, 32, 64)


def block_tokens(capacity: Capacity) -> int:
    """A prefill step has room for a row of logits for each slot, and a few more once its activations are freed."""
    return max(size for size in _BLOCK_TOKENS if size <= max(capacity.slots, _BLOCK_TOKENS[0]))


def scored_tokens(row: Row) -> int:
    """No known token follows the last one of a chunk that samples."""
    return 0 if row.prompt_logprobs is None else row.tokens - row.samples


def score_blocks(rows: Sequence[Row], size: int, tile_tokens: int = 1) -> np.ndarray:
    """int64 [block, 5, size]: for each scored token, its index in the step's hidden states, then a `step.Scored`.

    Each row's hidden states begin at a multiple of `tile_tokens`.
    """
    starts = accumulate((row.tokens + -row.tokens % tile_tokens for row in rows), initial=0)
    tokens = [
        (start + offset, row.slot, row.tokens - 1 - offset, row.prompt_logprobs)
        for row, start in zip(rows, starts, strict=False)
        for offset in range(scored_tokens(row))
    ]
    tokens += [(0, PADDING_SLOT, 0, -1)] * (-len(tokens) % size)
    blocks = np.array(tokens, np.int64).reshape(-1, size, 4).swapaxes(1, 2)
    return np.ascontiguousarray(np.concatenate([blocks, np.tile(np.arange(size), (len(blocks), 1, 1))], axis=1))
