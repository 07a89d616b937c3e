"""What one forward pass works on: packed tokens, and the per-request table that stays on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

Array = Any
"""A back end's own array. Shared code only indexes, slices, reshapes, adds and compares it."""

# No request owns slot 0 or page 0. Padding points there, so it can harm nothing.
PADDING_SLOT = 0

# A row's tokens are cut into tiles of this many, which is also the chunk of the chunked delta rule.
TILE_TOKENS = 64

MAX_DRAFTS = 7
MAX_TOP_LOGPROBS = 20
NGRAM_LENGTHS = range(2, 5)  # Of the suffix that the n-gram drafter looks for. The longest match wins.

# Bits of Table.marks. Above them is the number of times that the token has been generated.
IN_PROMPT = 1
STOPS = 2
COUNT_SHIFT = 2

MASK_BITS = 32  # Tokens in each word of a mask.


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // MASK_BITS)


def mask_of(tokens: slice | list[int], vocab_size: int) -> np.ndarray:
    """uint32 [word]: allows these tokens."""
    allowed = np.zeros(mask_words(vocab_size) * MASK_BITS, bool)
    allowed[tokens] = True
    return np.packbits(allowed, bitorder="little").view("<u4")


class Phase(Enum):
    PREFILL = "prefill"  # Any number of known tokens a row.
    DECODE = "decode"  # One token a row.
    VERIFY = "verify"  # The pending token and its drafts. Slot state stays as it is until the commit.


class Table(NamedTuple):
    """Everything about a request but its model state, by slot. The next step finds its inputs here, not on the host."""

    tokens: Array  # [slot, position]: the known tokens, then the drafts.
    pages: Array  # [slot, index]
    marks: Array  # [slot, vocab]; valid only where `adjusted`.
    bias: Array  # [slot, vocab]; likewise.
    masks: Array  # int32 [slot, 1 + MAX_DRAFTS, word]: the tokens allowed at `known`, and at each position after it.

    # int64 [slot]
    consumed: Array  # Tokens that the state covers.
    known: Array  # Tokens given or sampled.
    drafts: Array
    masked: Array  # How many of its masks hold. They last for one step: `advance` drops them, so drafting is free.
    adjusted: Array  # Whether penalties, bias or min_tokens apply.
    min_length: Array  # No stop token is sampled at an earlier position.
    top_k: Array
    seed: Array
    logprobs: Array  # Alternatives wanted; -1 for no log-probabilities at all.

    # float32 [slot]
    temperature: Array
    top_p: Array
    min_p: Array
    repetition_penalty: Array
    presence_penalty: Array
    frequency_penalty: Array


@dataclass(frozen=True)
class Layout:
    """Which packed token belongs to which request: the part of a batch that the host knows."""

    phase: Phase
    width: int  # No row has more tokens.
    slots: Array  # [row]
    counts: Array  # [row]; 0 for a padding row.
    starts: Array  # [row]: its first token.
    first_tiles: Array  # [row]
    token_slots: Array  # [token]
    offsets: Array  # [token]: its index within its row.
    tile_rows: Array  # [tile]; even an empty row has one.
    tile_offsets: Array  # [tile]: the index of its first token within its row.


@dataclass(frozen=True)
class PackedLayout:
    """A layout as one host buffer, so that it takes one upload."""

    phase: Phase
    width: int
    buffer: np.ndarray
    sections: tuple[slice, ...]

    def on(self, device_buffer: Array) -> Layout:
        return Layout(self.phase, self.width, *(device_buffer[section] for section in self.sections))


def pack_layout(
    phase: Phase, slots: Sequence[int], counts: Sequence[int], *, rows: int | None = None, width: int | None = None
) -> PackedLayout:
    """Packs rows of any lengths end to end. With `rows` and `width`, pads to the fixed shape of a compiled step."""
    padding_rows = (rows or len(slots)) - len(slots)
    if padding_rows < 0 or (width and max(counts, default=0) > width):
        raise ValueError(f"rows of {list(counts)} tokens do not fit {rows} rows of {width}")
    row_slots = np.array([*slots] + [PADDING_SLOT] * padding_rows, np.int64)
    row_counts = np.array([*counts] + [0] * padding_rows, np.int64)
    starts, token_rows, offsets = _spread(row_counts)
    first_tiles, tile_rows, tile_indices = _spread(np.maximum(-(-row_counts // TILE_TOKENS), 1))
    padding_tokens = np.zeros(rows * width - len(offsets) if rows and width else 0, np.int64)
    arrays = (
        row_slots,
        row_counts,
        starts,
        first_tiles,
        np.concatenate([row_slots[token_rows], padding_tokens + PADDING_SLOT]),
        np.concatenate([offsets, padding_tokens]),
        tile_rows,
        tile_indices * TILE_TOKENS,
    )

    # Each section starts on a 16-byte boundary: kernels are compiled for their arguments' alignment.
    buffer = np.zeros(sum(len(array) + len(array) % 2 for array in arrays), np.int64)
    sections, start = [], 0
    for array in arrays:
        sections.append(slice(start, start + len(array)))
        buffer[sections[-1]] = array
        start += len(array) + len(array) % 2
    return PackedLayout(phase, width or max(counts), buffer, tuple(sections))


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: each run's start, and each element's run and index within it."""
    starts = np.cumsum(counts) - counts
    runs = np.repeat(np.arange(len(counts)), counts)
    return starts, runs, np.arange(len(runs)) - starts[runs]


@dataclass(frozen=True)
class Batch:
    """A layout, joined on the device with where each request stands."""

    layout: Layout
    positions: Array  # [token]
    pages: Array  # Table.pages
    mask: Array | None = None  # [token]; a false token leaves the recurrence alone and outputs zero there.

    @classmethod
    def of(cls, layout: Layout, table: Table, shift: int = 0) -> "Batch":
        positions = table.consumed[layout.token_slots] + layout.offsets
        mask = layout.offsets <= table.drafts[layout.token_slots] if layout.phase is Phase.VERIFY else None
        return cls(layout, positions + shift if shift else positions, table.pages, mask)


Pools = dict[str, list[Array]]
"""By state name and layer. Paged: [page, token, *axes]. Slot: [slot, *axes]."""

Commit = Callable[[Array], None]
"""Advances one layer's slot state past the first `kept[row]` tokens of a verified batch."""
