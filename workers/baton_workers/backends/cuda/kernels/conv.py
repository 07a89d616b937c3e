"""The short causal convolution before the delta rule, and its window of earlier inputs."""

import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import Pointer, Scalar, block_for, blocks_in, silu
from baton_workers.models.batch import TILE_TOKENS, Layout, Phase

_PREFILL_CHANNELS = 128
_PREFILL_STEP = 16  # Tokens of a tile that a program holds at a time.
_DECODE_CHANNELS = 256


def conv(x: Tensor, weight: Tensor, windows: Tensor, layout: Layout) -> Tensor:
    channels, taps = x.shape[1], weight.shape[-1]
    out, prefill = x.new_empty(x.shape), layout.phase is Phase.PREFILL
    tile = TILE_TOKENS if prefill else block_for(layout.width)
    block = _PREFILL_CHANNELS if prefill else _DECODE_CHANNELS
    _conv[blocks_in(channels, block), len(layout.tile_rows)](
        x, weight, windows, out, layout.slots, layout.starts, layout.counts, layout.tile_rows, layout.tile_offsets,
        x.stride(0), channels, taps, block_for(taps - 1), tile, min(tile, _PREFILL_STEP), block,
        ADVANCE=layout.phase is Phase.DECODE,
    )  # fmt: skip
    if prefill:  # A launch of its own: a row's first tile reads the window that its last would write.
        accept_window(x, windows, layout, layout.counts)
    return out


def accept_window(x: Tensor, windows: Tensor, layout: Layout, kept: Tensor) -> None:
    _, held, channels = windows.shape
    _accept_window[blocks_in(channels, _DECODE_CHANNELS), len(kept)](
        x, windows, layout.slots, layout.starts, layout.counts, kept,
        x.stride(0), channels, held, block_for(held), _DECODE_CHANNELS,
    )  # fmt: skip


@triton.jit
def _conv(
    x: Pointer, weight: Pointer, windows: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, counts: Pointer, tile_rows: Pointer, tile_offsets: Pointer,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, HELD_BLOCK: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr, ADVANCE: tl.constexpr,
) -> None:  # fmt: skip
    row, first = tl.load(tile_rows + tl.program_id(1)), tl.load(tile_offsets + tl.program_id(1)).to(tl.int32)
    start, count = tl.load(starts + row), tl.load(counts + row).to(tl.int32)
    window = windows + tl.load(slots + row) * (TAPS - 1) * CHANNELS
    x += start * STRIDE
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    for step in tl.static_range(0, TILE, STEP):
        tokens = first + step + tl.arange(0, STEP)[:, None]
        live = (tokens < count) & (channels < CHANNELS)
        total = tl.zeros([STEP, BLOCK], tl.float32)
        for tap in tl.static_range(TAPS):
            sources = tokens + tap - (TAPS - 1)
            if step + tap >= TAPS - 1:  # Known at compile time to lie within the row.
                inputs = tl.load(x + sources.to(tl.int64) * STRIDE + channels, live, 0)
            else:
                inputs = _inputs(x, window, sources, channels, live, STRIDE, CHANNELS, TAPS - 1)
            total += inputs.to(tl.float32) * tl.load(weight + channels * TAPS + tap, channels < CHANNELS, 0)
        tl.store(out + (start + tokens) * CHANNELS + channels, silu(total), live)
    if ADVANCE:
        _advance(x, window, count, channels, STRIDE, CHANNELS, TAPS - 1, HELD_BLOCK)


@triton.jit
def _accept_window(
    x: Pointer, windows: Pointer, slots: Pointer, starts: Pointer, counts: Pointer, kept: Pointer,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, HELD: tl.constexpr, HELD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1)
    taken = tl.load(kept + row)
    taken = tl.where(taken <= tl.load(counts + row), taken, 0)
    window = windows + tl.load(slots + row) * HELD * CHANNELS
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    _advance(x + tl.load(starts + row) * STRIDE, window, taken, channels, STRIDE, CHANNELS, HELD, HELD_BLOCK)


@triton.jit
def _advance(
    x: Pointer, window: Pointer, taken: Scalar, channels: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, HELD: tl.constexpr, HELD_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.arange(0, HELD_BLOCK)[:, None]
    live = (places < tl.where(taken > 0, HELD, 0)) & (channels < CHANNELS)
    inputs = _inputs(x, window, taken - HELD + places, channels, live, STRIDE, CHANNELS, HELD)
    tl.debug_barrier()  # Other threads may still be reading the window.
    tl.store(window + places * CHANNELS + channels, inputs, live)


@triton.jit
def _inputs(
    x: Pointer, window: Pointer, tokens: tl.tensor, channels: tl.tensor, live: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, HELD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A row's inputs by index. Negative indices lie in its window."""
    fresh = tl.load(x + tokens.to(tl.int64) * STRIDE + channels, live & (tokens >= 0), 0)
    held = tl.load(window + (HELD + tokens) * CHANNELS + channels, live & (tokens < 0), 0)
    return tl.where(tokens >= 0, fresh, held)
