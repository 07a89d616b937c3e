"""Every operator in plain PyTorch, a request at a time. `models.ops` documents them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_workers.backends.reference import delta_rule, experts, gla, latent, sampling
from baton_workers.models.batch import COUNT_SHIFT, MAX_TOP_LOGPROBS, NGRAM_LENGTHS, Batch, Layout, Phase, Table
from baton_workers.models.ops import (
    DeltaInputs,
    ExpertWeights,
    GlaInputs,
    GlaRule,
    HeadNorms,
    Logprobs,
    Routing,
    Selection,
)


class ReferenceOps:
    keeps_fp8 = False

    def __init__(self, saves_states: bool = False) -> None:
        self.saves_states = saves_states

    def embed(self, table: Tensor, ids: Tensor) -> Tensor:
        return F.embedding(ids, table)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def head_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return (x.transpose(0, 1) @ weight.mT).transpose(0, 1).contiguous()

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], dim=-1)

    def put_rows(self, pool: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        return pool.index_copy_(0, slots, rows)

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _norm(total, weight, eps).to(x.dtype), total

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        return (_norm(x, weight, eps) * F.silu(gate.float())).to(x.dtype)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (F.silu(gate) * up).to(gate_up.dtype)

    def moe(self, x: Tensor, shared: Tensor, weights: ExpertWeights, routing: Routing, layout: Layout) -> Tensor:
        return experts.moe(x, shared, weights, routing)

    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        if norms:
            q, k = _norm(q, norms.q, norms.eps), _norm(k, norms.k, norms.eps)
        cos, sin = rope[batch.positions, None].chunk(2, dim=-1)
        half = cos.shape[-1]
        x = torch.cat([q, k], dim=1).float()
        first, second, unrotated = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        x = torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], dim=-1).to(v.dtype)
        q, k = x[:, : q.shape[1]], x[:, q.shape[1] :]

        page_tokens = cache.shape[1]
        pages = batch.pages[batch.layout.token_slots, batch.positions // page_tokens]
        cache[pages, batch.positions % page_tokens] = torch.stack([k, v], dim=1)
        return q, cache

    def attend(self, q: Tensor, gate: Tensor | None, cache: Tensor, batch: Batch) -> Tensor:
        out = q.new_zeros(q.shape)
        for slot, tokens in _rows(batch.layout):
            positions = batch.positions[tokens]
            length = int(positions[-1]) + 1
            pages = batch.pages[slot, : -(-length // cache.shape[1])]
            keys, values = cache.index_select(0, pages).flatten(0, 1)[:length].permute(1, 2, 0, 3)[:, None]
            visible = torch.arange(length, device=q.device) <= positions[:, None] if len(positions) > 1 else None
            queries = q[tokens].transpose(0, 1)[None]
            out[tokens] = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)[0].transpose(
                0, 1
            )
        return out if gate is None else (out * gate.float().sigmoid()).to(q.dtype)

    def rotate(self, x: Tensor, rope: Tensor, batch: Batch, adjacent: bool) -> Tensor:
        return latent.rotate(x, rope, batch, adjacent)

    def index_top_k(
        self, q: Tensor, head_weights: Tensor, keys: Tensor, cache: Tensor, batch: Batch, count: int
    ) -> tuple[Tensor, Tensor]:
        latent.write(keys, cache, batch)
        chosen = batch.positions.new_full((len(q), count), -1, dtype=torch.int32)
        for slot, tokens in _rows(batch.layout):
            pages, positions = batch.pages[slot], batch.positions[tokens]
            chosen[tokens] = latent.top_k(q[tokens], head_weights[tokens], positions, cache, pages, count)
        return chosen, cache

    def select_pages(self, positions: Tensor, cache: Tensor, batch: Batch, budget: int) -> Selection:
        lists, lengths = positions.new_zeros(len(positions), budget), positions.new_zeros(len(positions))
        for token, slot in enumerate(batch.layout.token_slots.tolist()):
            position = int(batch.positions[token])
            pages, length = latent.page_list(positions[token], position, batch.pages[slot], cache.shape[1])
            if len(pages) <= budget:
                lists[token, : len(pages)], lengths[token] = pages, length
        return Selection(positions, lists, lengths)

    def latent_attend(
        self,
        q_latent: Tensor,
        q_rotary: Tensor,
        rows: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        selection: Selection | None,
    ) -> tuple[Tensor, Tensor]:
        latent.write(rows, cache, batch)
        q, out = self.join(q_latent, q_rotary).float() * scale, q_latent.new_zeros(q_latent.shape)
        for slot, tokens in _rows(batch.layout):
            own = selection and Selection(*(part if part is None else part[tokens] for part in selection))
            out[tokens] = latent.attend(q[tokens], batch.positions[tokens], cache, batch.pages[slot], out.shape[2], own)
        return out, cache

    def conv(self, x: Tensor, weight: Tensor, windows: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        out = x.new_zeros(x.shape)
        for slot, tokens in _rows(batch.layout):
            history = torch.cat([windows[slot], x[tokens]]).float()
            out[tokens] = F.silu((history.unfold(0, weight.shape[-1], 1) * weight[:, 0]).sum(-1))
        if batch.layout.phase is not Phase.VERIFY:
            windows = self.accept_window(x, windows, batch.layout, batch.layout.counts)
        return out, windows

    def accept_window(self, x: Tensor, windows: Tensor, layout: Layout, kept: Tensor) -> Tensor:
        for slot, tokens in _rows(layout, kept):
            windows[slot] = torch.cat([windows[slot], x[tokens]])[-windows.shape[1] :]
        return windows

    def delta_rule(self, inputs: DeltaInputs, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        terms, out = delta_rule.Terms.of(inputs, batch.mask), inputs.v.new_zeros(inputs.v.shape)
        for slot, tokens in _rows(batch.layout):
            state = states[slot]
            if batch.layout.phase is Phase.PREFILL:
                out[tokens], state = delta_rule.chunked(terms.at(tokens), state)
            else:
                for token in range(tokens.start, tokens.stop):
                    out[token], state = delta_rule.step(terms.at(token), state)
            if batch.layout.phase is not Phase.VERIFY:
                states[slot] = state
        return out, states

    def verify_with_states(self, inputs: DeltaInputs, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        terms, out = delta_rule.Terms.of(inputs, batch.mask), inputs.v.new_zeros(inputs.v.shape)
        saved = states.new_empty(len(out), *states.shape[1:])
        for slot, tokens in _rows(batch.layout):
            state = states[slot]
            for token in range(tokens.start, tokens.stop):
                out[token], state = delta_rule.step(terms.at(token), state)
                saved[token] = state
        return out, saved

    def accept_state(self, saved: Tensor, states: Tensor, layout: Layout, kept: Tensor) -> Tensor:
        for slot, tokens in _rows(layout, kept):
            states[slot] = saved[tokens.stop - 1]
        return states

    def replay(self, inputs: DeltaInputs, states: Tensor, batch: Batch, kept: Tensor) -> Tensor:
        terms = delta_rule.Terms.of(inputs, batch.mask)
        for slot, tokens in _rows(batch.layout, kept):
            state = states[slot]
            for token in range(tokens.start, tokens.stop):
                _, state = delta_rule.step(terms.at(token), state)
            states[slot] = state
        return states

    def gla(self, inputs: GlaInputs, rule: GlaRule, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        terms, phase = gla.Terms.of(inputs, rule, batch.mask), batch.layout.phase
        out, form = inputs.v.new_zeros(terms.v.shape), gla.chunked if phase is Phase.PREFILL else gla.recurrent
        for slot, tokens in _rows(batch.layout):
            out[tokens], state = form(terms.at(tokens), states[slot])
            if phase is not Phase.VERIFY:
                states[slot] = state
        return out, states

    def replay_gla(self, inputs: GlaInputs, rule: GlaRule, states: Tensor, batch: Batch, kept: Tensor) -> Tensor:
        terms = gla.Terms.of(inputs, rule, batch.mask)
        for slot, tokens in _rows(batch.layout, kept):
            _, states[slot] = gla.recurrent(terms.at(tokens), states[slot])
        return states

    def sample(self, logits: Tensor, table: Table, slots: Tensor, positions: Tensor) -> Tensor:
        rows = zip(logits, slots.tolist(), positions.tolist(), strict=True)
        return table.tokens.new_tensor([sampling.sample(row, table, slot, position) for row, slot, position in rows])

    def logprobs(self, logits: Tensor, table: Table, slots: Tensor, sampled: Tensor) -> Logprobs:
        values = table.bias.new_zeros(len(logits), 1 + MAX_TOP_LOGPROBS)
        top_ids = table.tokens.new_zeros(len(logits), MAX_TOP_LOGPROBS)
        for row, wanted in enumerate(table.logprobs[slots].tolist()):
            if wanted >= 0:
                logprobs = logits[row].float().log_softmax(0)
                values[row, 0] = logprobs[sampled[row]]
                values[row, 1 : 1 + wanted], top_ids[row, :wanted] = logprobs.topk(wanted)
        return Logprobs(values, top_ids)

    def count_kept(self, table: Table, layout: Layout, sampled: Tensor) -> Tensor:
        kept = torch.zeros_like(layout.counts)
        for row, (slot, tokens) in enumerate(_rows(layout)):
            count, first = min(int(table.drafts[slot]), tokens.stop - tokens.start - 1), int(table.known[slot])
            kept[row] = 1 + (table.tokens[slot, first : first + count] == sampled[tokens][:count]).cumprod(0).sum()
        return kept

    def advance(self, table: Table, layout: Layout, sampled: Tensor, kept: Tensor) -> Table:
        for row, (slot, tokens) in enumerate(_rows(layout, kept)):
            table.consumed[slot] += tokens.stop - tokens.start
            table.drafts[slot] = table.masked[slot] = 0
            known = int(table.known[slot])
            if table.consumed[slot] < known:  # More of the prompt follows.
                continue
            new = sampled[row : row + 1] if layout.phase is Phase.PREFILL else sampled[tokens]
            for position, token in enumerate(new.clamp(min=0).tolist(), known):
                table.tokens[slot, position] = token
                table.marks[slot, token] += 1 << COUNT_SHIFT
            table.known[slot] += len(new)
        return table

    def add_draft(self, table: Table, slots: Tensor, index: int, tokens: Tensor) -> Table:
        table.tokens[slots, table.known[slots] + index] = tokens.clamp(min=0)
        table.drafts.index_fill_(0, slots, index + 1)
        return table

    def draft_ngrams(self, table: Table, slots: Tensor, count: int) -> Table:
        for slot in slots.tolist():
            known = int(table.known[slot])
            tokens = table.tokens[slot, :known]
            table.drafts[slot] = 0
            for length in (length for length in reversed(NGRAM_LENGTHS) if length < known):
                if len(starts := (tokens[:-1].unfold(0, length, 1) == tokens[-length:]).all(1).nonzero()):
                    following = tokens[int(starts[-1]) + length :]
                    # If they reach the end, the text is a loop, and goes round again.
                    table.tokens[slot, known : known + count] = following[:count].repeat(count)[:count]
                    table.drafts[slot] = count
                    break
        return table


def _rows(layout: Layout, kept: Tensor | None = None) -> Iterator[tuple[int, slice]]:
    """Each row's slot and its tokens, or the first `kept` of them. Leaves out rows with none, or with too few."""
    counts = layout.counts.tolist()
    wanted = counts if kept is None else kept.tolist()
    for slot, start, count, taken in zip(layout.slots.tolist(), layout.starts.tolist(), counts, wanted, strict=True):
        if 0 < taken <= count:
            yield slot, slice(start, start + taken)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight, eps)
