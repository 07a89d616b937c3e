"""A mixture of experts, one expert after another."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_workers.models.ops import ExpertWeights, Routing


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, [token, chosen]."""
    scores = logits.softmax(1) if bias is None else logits.sigmoid()
    merits = logits if bias is None else scores + bias
    if routing.chosen_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        chosen_groups = best(grouped.topk(2).values.sum(2), routing.chosen_groups)
        excluded = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, chosen_groups, False)
        merits = grouped.masked_fill(excluded[..., None], -torch.inf).flatten(1)
    experts = best(merits, routing.chosen)
    weights = scores.gather(1, experts)
    if routing.normalises:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return experts, weights * routing.scale


def best(scores: Tensor, count: int) -> Tensor:
    """The indices of each row's highest. Ties go to the lowest index."""
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :count]


def moe(x: Tensor, shared: Tensor, weights: ExpertWeights, routing: Routing) -> Tensor:
    logits = F.linear(x.float(), weights.router)
    experts, shares = route(logits[:, : routing.experts], weights.bias, routing)
    gate_up, down = (matrices.unflatten(0, (routing.experts, -1)) for matrices in (weights.gate_up, weights.down))
    out = shared * (logits[:, -1:].sigmoid() if logits.shape[1] > routing.experts else torch.ones_like(logits[:, :1]))
    for expert in experts.unique().tolist():
        tokens, places = torch.nonzero(experts == expert, as_tuple=True)
        gate, up = F.linear(x[tokens], gate_up[expert]).float().chunk(2, dim=1)
        out[tokens] += F.linear((F.silu(gate) * up).to(x.dtype), down[expert]) * shares[tokens, places, None]
    return out.to(x.dtype)
