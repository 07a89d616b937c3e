"""A mixture of experts as grouped matrix products, with launches whose shapes depend on the number of tokens alone.

A pair is a token and one of its experts. `_route` lists each expert's pairs. `_grouped` has a program for as many tiles
of pairs as there can be, and each finds from the lists' lengths which expert's tile it has, if any. The order within
a list varies from run to run, but no pair's result depends on it. Padding tokens get no experts.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import Pointer, block_for, blocks_in, dot_precision, silu
from baton_workers.backends.cuda.kernels.fp8 import tile_product
from baton_workers.models.batch import PADDING_SLOT, Layout
from baton_workers.models.ops import ExpertWeights, Fp8Weight, Routing

_PADDING_SLOT = tl.constexpr(PADDING_SLOT)
_EXCLUDED = tl.constexpr(-float("inf"))
_WORST = tl.constexpr(-1e30)


def moe(x: Tensor, shared: Tensor, weights: ExpertWeights, routing: Routing, layout: Layout) -> Tensor:
    (tokens, width), (experts, chosen) = x.shape, routing[:2]
    pairs, logits = tokens * chosen, F.linear(x.float(), weights.router)
    sizes = x.new_zeros(experts, dtype=torch.int32)
    lists, shares = sizes.new_empty(experts, tokens), logits.new_empty(pairs)
    _route[(tokens,)](
        logits, weights.bias, layout.token_slots, sizes, lists, shares, tokens, logits.shape[1], *routing,
        block_for(routing.groups), block_for(experts // routing.groups), block_for(chosen), num_warps=1,
    )  # fmt: skip

    few = pairs <= 16 * experts  # Then the time goes to reading matrices, which narrow programs do sooner.
    rows, columns, depth, warps, stages = (16, 32, 128, 4, 4) if few else (64, 64, 64, 4, 3)
    if x.dtype == torch.float32:
        depth //= 2
    tiles = min(pairs, pairs // rows + experts)

    def grouped(source: Tensor, weight: Tensor | Fp8Weight, gated: bool) -> Tensor:
        matrices, scales, group = weight[:3] if isinstance(weight, Fp8Weight) else (weight, None, depth)
        outputs, inputs = len(matrices) // experts // (2 if gated else 1), source.shape[1]
        out = x.new_empty(pairs, outputs)
        _grouped[(tiles * blocks_in(outputs, columns),)](
            source, matrices, scales, out, sizes, lists, tokens, experts, block_for(experts), chosen if gated else 1,
            inputs, outputs, group, gated, rows, columns, min(depth, group, block_for(inputs, 16)),
            dot_precision(x.dtype), num_warps=warps, num_stages=stages,
        )  # fmt: skip
        return out

    results = grouped(grouped(x, weights.gate_up, True), weights.down, False)
    out, block = torch.empty_like(shared), 512
    _mix[tokens, blocks_in(width, block)](
        results, shares, shared, logits, layout.token_slots, out,
        logits.shape[1], experts, chosen, width, block_for(chosen), block,
    )  # fmt: skip
    return out


@triton.jit
def _first_best(values: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values), indices, 1 << 30))


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: Pointer, bias: Pointer, token_slots: Pointer, sizes: Pointer, lists: Pointer, shares: Pointer, tokens: int,
    STRIDE: tl.constexpr, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, NORMALISES: tl.constexpr, SCALE: tl.constexpr,
    GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, MEMBER_BLOCK: tl.constexpr, CHOSEN_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    if tl.load(token_slots + token) == _PADDING_SLOT:
        return
    groups, members = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, MEMBER_BLOCK)[None, :]
    experts, real = groups * (EXPERTS // GROUPS) + members, (groups < GROUPS) & (members < EXPERTS // GROUPS)
    merits = tl.load(logits + token.to(tl.int64) * STRIDE + experts, real, _EXCLUDED)
    if bias is None:
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(merits)
        merits = scores + tl.load(bias + experts, real, 0)
    # Even a token whose logits are not finite must get distinct experts, or a list could overflow.
    merits = tl.where(real, tl.where(tl.abs(merits) < -_WORST, merits, _WORST), _EXCLUDED)
    experts = tl.where(real, experts, -1)

    if CHOSEN_GROUPS < GROUPS:
        top = tl.max(merits, 1, keep_dims=True)
        first = tl.min(tl.where(merits == top, members, MEMBER_BLOCK), 1, keep_dims=True)
        group_merits = top + tl.max(tl.where(members == first, _EXCLUDED, merits), 1, keep_dims=True)
        for _ in tl.static_range(CHOSEN_GROUPS):
            group_merits = tl.where(groups == _first_best(group_merits, groups), _EXCLUDED, group_merits)
        merits = tl.where(group_merits == _EXCLUDED, merits, _EXCLUDED)

    places = tl.arange(0, CHOSEN_BLOCK)
    chosen, weights = tl.zeros([CHOSEN_BLOCK], tl.int32), tl.zeros([CHOSEN_BLOCK], tl.float32)
    for place in range(CHOSEN):
        expert = _first_best(merits, experts)
        chosen = tl.where(places == place, expert, chosen)
        weights = tl.where(places == place, tl.sum(tl.where(experts == expert, scores, 0)), weights)
        merits = tl.where(experts == expert, _EXCLUDED, merits)
    if NORMALISES:
        weights /= tl.sum(weights) + 1e-20
    pairs, live = token * CHOSEN + places, places < CHOSEN
    tl.store(shares + pairs, weights * SCALE, live)
    tl.store(lists + chosen * tokens + tl.atomic_add(sizes + chosen, 1, live, sem="relaxed"), pairs, live)


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    source: Pointer, matrices: Pointer, scales: Pointer, out: Pointer, sizes: Pointer, lists: Pointer, tokens: int,
    EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, PAIRS_A_ROW: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """If `GATED`, an expert's matrix is a gate and then an up projection, and the result is their SwiGLU."""
    tile, experts = tl.program_id(0) // tl.cdiv(OUTPUTS, COLUMNS), tl.arange(0, EXPERT_BLOCK)
    tiles = tl.cdiv(tl.load(sizes + experts, experts < EXPERTS, 0), ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
    live = places < tl.load(sizes + expert)
    pairs = tl.load(lists + expert * tokens + places, live, 0).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(OUTPUTS, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows, real = expert.to(tl.int64) * (2 if GATED else 1) * OUTPUTS + columns, columns < OUTPUTS
    source += pairs // PAIRS_A_ROW * INPUTS

    result, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        inputs = first + tl.arange(0, DEPTH)
        x = tl.load(source + inputs[None, :], live & (inputs[None, :] < INPUTS), 0)
        result = tile_product(x, result, matrices, scales, rows, real, first, INPUTS, GROUP, DEPTH, PRECISION)
        if GATED:
            up = tile_product(x, up, matrices, scales, rows + OUTPUTS, real, first, INPUTS, GROUP, DEPTH, PRECISION)
    if GATED:
        result = silu(result) * up
    tl.store(out + pairs * OUTPUTS + columns, result, live & real)


@triton.jit
def _mix(
    results: Pointer, shares: Pointer, shared: Pointer, logits: Pointer, token_slots: Pointer, out: Pointer,
    STRIDE: tl.constexpr, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, WIDTH: tl.constexpr,
    CHOSEN_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns, places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, CHOSEN_BLOCK)[:, None]
    total = tl.load(shared + token * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    if STRIDE > EXPERTS:
        total *= tl.sigmoid(tl.load(logits + token * STRIDE + EXPERTS))
    pairs = token * CHOSEN + places
    live = places < tl.where(tl.load(token_slots + token) == _PADDING_SLOT, 0, CHOSEN)
    routed = tl.load(results + pairs * WIDTH + columns, live & (columns < WIDTH), 0).to(tl.float32)
    total += tl.sum(routed * tl.load(shares + pairs, live, 0), 0, keep_dims=True)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
