"""Latent attention and its indexer for one request. A cache is [page, token, dim], and `pages` its table."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_workers.backends.reference.experts import best
from baton_workers.models.batch import Batch
from baton_workers.models.ops import MOST_SCORES, Selection


def rotate(x: Tensor, rope: Tensor, batch: Batch, adjacent: bool) -> Tensor:
    cos, sin = rope[batch.positions, None].chunk(2, dim=-1)
    turning, still = x[..., : rope.shape[1]].float(), x[..., rope.shape[1] :].float()
    first, second = (turning[..., 0::2], turning[..., 1::2]) if adjacent else turning.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, still], dim=-1).to(x.dtype)


def write(rows: Tensor, cache: Tensor, batch: Batch) -> None:
    page_tokens = cache.shape[1]
    cache[batch.pages[batch.layout.token_slots, batch.positions // page_tokens], batch.positions % page_tokens] = rows


def top_k(q: Tensor, head_weights: Tensor, positions: Tensor, cache: Tensor, pages: Tensor, count: int) -> Tensor:
    everything = _up_to(positions)
    keys, chosen = _read(cache, pages, everything), []
    for part in _parts(q, q.shape[1] * len(keys)):
        scores = (head_weights[part, None].float() @ (q[part].float() @ keys.T).relu())[:, 0]
        ranked = best(scores.masked_fill(everything > positions[part, None], -torch.inf), count).sort().values
        chosen.append(ranked.masked_fill(ranked > positions[part, None], -1))
    return F.pad(torch.cat(chosen), (0, max(count - len(keys), 0)), value=-1)


def page_list(chosen: Tensor, position: int, pages: Tensor, page_tokens: int) -> tuple[Tensor, int]:
    """For one token: its pages, and how many of their rows are written."""
    touched, current = (chosen[chosen >= 0] // page_tokens).unique().tolist(), position // page_tokens
    earlier = [index for index in touched if index != current]
    return pages[[*earlier, current]], len(earlier) * page_tokens + position % page_tokens + 1


def attend(
    q: Tensor, positions: Tensor, cache: Tensor, pages: Tensor, rank: int, selection: Selection | None
) -> Tensor:
    """q is scaled float32 [token, head, latent and rotary]. The selection is of the same tokens."""

    def weigh(q: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        return (q @ rows.mT).masked_fill(~visible[..., None, :], -torch.inf).softmax(-1) @ rows[..., :rank]

    if selection is None:
        everything = _up_to(positions)
        rows, parts = _read(cache, pages, everything), _parts(q, q.shape[1] * len(everything))
        return torch.cat([weigh(q[part], rows, everything <= positions[part, None]) for part in parts])

    chosen = selection.positions[:, : int(positions[-1]) + 1]
    parts = _parts(q, chosen.shape[1] * cache.shape[2])
    out = torch.cat([weigh(q[p], _read(cache, pages, chosen[p].clamp(min=0)), chosen[p] >= 0) for p in parts])
    if selection.pages is None or selection.lengths is None:
        return out
    for token, length in enumerate(selection.lengths.tolist()):
        if length:
            listed = torch.arange(length, device=q.device)
            out[token] = weigh(q[token], _read(cache, selection.pages[token], listed), listed >= 0)
    return out


def _up_to(positions: Tensor) -> Tensor:
    return torch.arange(int(positions[-1]) + 1, device=positions.device)


def _read(cache: Tensor, pages: Tensor, positions: Tensor) -> Tensor:
    return cache[pages[positions // cache.shape[1]], positions % cache.shape[1]].float()


def _parts(q: Tensor, values_a_token: int) -> list[slice]:
    size = max(MOST_SCORES // values_a_token, 1)
    return [slice(start, start + size) for start in range(0, len(q), size)]
