"""The gated delta rule for one request, in its two forms. Everything here is float32 and [token, value head, ...]."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_workers.models.batch import TILE_TOKENS
from baton_workers.models.ops import DeltaInputs


class Terms(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor

    @classmethod
    def of(cls, inputs: DeltaInputs, mask: Tensor | None) -> "Terms":
        sharing = inputs.v.shape[1] // inputs.k.shape[1]
        q, k = (_unit(x.float()).repeat_interleave(sharing, dim=1) for x in (inputs.q, inputs.k))
        log_decay = -inputs.a_log.exp() * F.softplus(inputs.a.float() + inputs.dt_bias)
        terms = cls(q * q.shape[-1] ** -0.5, k, inputs.v.float(), log_decay, inputs.b.float().sigmoid())
        if mask is None:
            return terms
        return cls(*(torch.where(mask.view(-1, *[1] * (term.ndim - 1)), term, 0) for term in terms))

    def at(self, tokens: int | slice) -> "Terms":
        return Terms(*(term[tokens] for term in self))


def step(token: Terms, state: Tensor) -> tuple[Tensor, Tensor]:
    """One token's output, and the next state, [head, key, value]."""
    state = state * token.log_decay.exp()[:, None, None]
    update = token.beta[:, None, None] * (token.v[:, None] - token.k[:, None] @ state)
    state = state.addcmul_(token.k[:, :, None], update)
    return (token.q[:, None] @ state)[:, 0], state


def chunked(terms: Terms, state: Tensor) -> tuple[Tensor, Tensor]:
    """The same for many tokens: each chunk's updates come from one triangular system."""
    outputs = []
    for start in range(0, len(terms.q), TILE_TOKENS):
        q, k, v, log_decay, beta = (term.transpose(0, 1) for term in terms.at(slice(start, start + TILE_TOKENS)))
        total = log_decay.cumsum(-1)[..., None]  # [head, token, 1]: log-decay since the chunk began.
        decay = (total - total.mT).tril().exp().tril()  # From token j to token i ≥ j.
        system = beta[..., None] * (k @ k.mT) * decay
        residual = beta[..., None] * (v - total.exp() * (k @ state))
        updates = torch.linalg.solve_triangular(system, residual, upper=False, unitriangular=True)
        outputs.append(total.exp() * (q @ state) + ((q @ k.mT) * decay) @ updates)
        state = total[:, -1:].exp() * state + ((total[:, -1:] - total).exp() * k).mT @ updates
    return torch.cat(outputs, dim=1).transpose(0, 1), state


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
