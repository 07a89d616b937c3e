"""Gated linear attention for one request, in its two forms. Everything here is float32 and [token, head, ...]."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_workers.models.ops import MOST_FORGOTTEN, GlaInputs, GlaRule

_CHUNK_TOKENS = 16  # A chunk's decays are [token, token, head, key].


class Terms(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor

    @classmethod
    def of(cls, inputs: GlaInputs, rule: GlaRule, mask: Tensor | None) -> "Terms":
        q, forget = inputs.q.float(), inputs.forget.float()
        if inputs.k is None:
            q, k = F.silu(q), torch.sigmoid(-forget) * (1 if inputs.lower_bound is None else 1 - inputs.lower_bound)
            log_decay = torch.log1p(-k.clamp(max=MOST_FORGOTTEN))
        else:
            k, log_decay = inputs.k.float(), (F.logsigmoid(forget) / rule.softness).clamp(min=rule.min_log_decay)
        shared = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, inputs.v.float(), log_decay))
        terms = cls(q * rule.scale, *shared)
        return terms if mask is None else cls(*(torch.where(mask[:, None, None], term, 0) for term in terms))

    def at(self, tokens: slice) -> "Terms":
        return Terms(*(term[tokens] for term in self))


def recurrent(terms: Terms, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs, and the last state, [head, key, value]."""
    outputs = []
    for q, k, v, log_decay in zip(*terms, strict=True):
        state = (state * log_decay.exp()[..., None]).addcmul_(k[..., None], v[:, None])
        outputs.append((q[:, None] @ state)[:, 0])
    return torch.stack(outputs), state


def chunked(terms: Terms, state: Tensor) -> tuple[Tensor, Tensor]:
    """The same for many tokens. Only differences of summed log-decays are raised, so nothing overflows."""
    outputs = []
    for start in range(0, len(terms.q), _CHUNK_TOKENS):
        q, k, v, log_decay = (term.transpose(0, 1) for term in terms.at(slice(start, start + _CHUNK_TOKENS)))
        total = log_decay.double().cumsum(1)  # Wide, so that a weak decay is not lost behind a strong one.
        decay = (total[:, :, None] - total[:, None]).float().clamp(max=0).exp()  # From token j to token i ≥ j.
        mixing = ((decay * k[:, None]) @ q[..., None])[..., 0].tril()
        grown = total.float().exp()
        outputs.append((grown * q) @ state + mixing @ v)
        state = grown[:, -1, :, None] * state + (decay[:, -1] * k).mT @ v
    return torch.cat(outputs, dim=1).transpose(0, 1), state
